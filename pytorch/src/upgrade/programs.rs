//! Compares one program on the old and the new version.

use std::time::Duration;

use shardcheck_model::Program;
use shardcheck_report::catalogue::Entry;
use shardcheck_report::{Kind, Root};
use shardcheck_verify::contract::Target;
use shardcheck_verify::finding::{Case, Finding, Replay, Trial, Verdict};
use shardcheck_verify::program::shrink::shrink_within;
use shardcheck_verify::{Extras, Settings, Verifier};

use super::installation::Installation;
use super::results::Transition;
use super::tracker::{Behavior, ChangeTracker, Difference};
use crate::ops::runner::Halt;

const MAX_SHRINK_TIME: Duration = Duration::from_secs(10);

/// One worker's means of running programs on both versions.
pub struct ProgramComparer<'a> {
    versions: &'a [Installation; 2],
    tracker: &'a ChangeTracker<'a>,
    seed: u64,
}

fn behavior(verdict: &Verdict) -> Option<Behavior> {
    match verdict {
        Verdict::Pass => Some(Behavior::Right),
        Verdict::Refused(_) => Some(Behavior::Refused),
        Verdict::Fail(finding) => Some(Behavior::Wrong(finding.kind)),
        Verdict::Invalid(_) | Verdict::Unchecked(_) => None,
    }
}

/// The cause of a newly refused program. The statement's op is left out of it, so that an op case with
/// the same refusal gets the same cause.
fn cause_of_refusal(reason: &str) -> String {
    format!("refused-{}", Root::of_refusal(reason.split_once(": ").map_or(reason, |parts| parts.1)))
}

impl<'a> ProgramComparer<'a> {
    pub fn new(versions: &'a [Installation; 2], tracker: &'a ChangeTracker<'a>) -> Self {
        Self { versions, tracker, seed: 0 }
    }

    /// A verifier for the old (0) or the new (1) version. With `Extras::Always` it uses fresh
    /// processes.
    fn verifier(&self, at: usize, extras: Extras) -> Verifier {
        let Installation { settings, target, causes, .. } = &self.versions[at];
        let mut verifier = Verifier::with_target(
            target.clone(),
            Settings { seed: self.seed, extras, ..settings.clone() },
        );
        verifier.causes = causes.clone();
        verifier
    }

    fn quick_checks(&self, program: &Program, extras: Extras) -> [Verdict; 2] {
        [0, 1].map(|at| self.verifier(at, extras).quick_check(program))
    }

    fn shows(&self, program: &Program, extras: Extras, transition: Transition) -> bool {
        Transition::of(self.quick_checks(program, extras).each_ref().map(behavior))
            == Some(transition)
    }

    /// Compares a program, and says whether both versions gave a verdict.
    pub fn compare(
        &mut self,
        program: &Program,
        seed: u64,
        entry: Option<&'static Entry>,
    ) -> Result<bool, Halt> {
        self.seed = seed;
        let verdicts = self
            .quick_checks(program, if entry.is_some() { Extras::Always } else { Extras::Sampled });
        for verdict in &verdicts {
            if let Verdict::Unchecked(reason) = verdict {
                return Err(reason.clone());
            }
        }
        self.record(program, &verdicts, entry);
        Ok(verdicts.iter().all(|verdict| behavior(verdict).is_some()))
    }

    fn record(
        &self,
        program: &Program,
        verdicts: &[Verdict; 2],
        entry: Option<&'static Entry>,
    ) -> Option<()> {
        let behaviors = verdicts.each_ref().map(behavior);
        let transition = Transition::of(behaviors)?;
        let is_confirmed = || entry.is_some() || self.shows(program, Extras::Always, transition);
        let case = match (transition, &verdicts[usize::from(transition != Transition::Fixed)]) {
            (Transition::NewlyWrong, _) => self.regression(program, entry.is_some())?,
            (Transition::NewlyRefused, Verdict::Refused(reason)) => {
                (self.tracker.is_first(transition, cause_of_refusal(reason)) && is_confirmed())
                    .then(|| self.refusal(program, reason))?
            }
            (_, Verdict::Fail(finding)) if entry.is_some() => self.case(program, finding),
            // A leak is not listed as fixed, since the old version's growth over a few steps may be a
            // cache that fills.
            (Transition::Fixed, Verdict::Fail(finding)) if finding.kind != Kind::Leak => {
                let mut case = self.case(program, finding);
                case.finding.blame(self.versions[0].target.blame(
                    &case,
                    false,
                    &self.tracker.settings.interrupt,
                )?);
                case.finding.cause = format!("{}-{}", finding.kind, case.finding.root.as_ref()?);
                (self.tracker.is_first(transition, case.finding.cause.clone()) && is_confirmed())
                    .then_some(case)?
            }
            _ => return None,
        };
        let settings = self.tracker.settings;
        let filed = || {
            case.filed(
                "shardcheck",
                Replay::Run,
                &settings.new.replay_flags(&case.finding),
                &settings.out,
            )
        };
        let filed = transition.is_regression().then(filed);
        self.tracker.add(
            Difference { transition, behaviors, finding: &case.finding, entry, op: None },
            filed,
        );
        Some(())
    }

    fn case(&self, program: &Program, finding: &Finding) -> Case {
        Case {
            seed: self.seed,
            ..Case::new(program.clone(), finding.clone(), &self.versions[1].settings)
        }
    }

    /// The smallest case that the old version does not fail too.
    fn regression(&self, program: &Program, is_confirmed: bool) -> Option<Case> {
        let mut verifier =
            self.verifier(1, if is_confirmed { Extras::Always } else { Extras::Sampled });
        let outcome = verifier.verify(program);
        let finding = outcome.finding()?;
        let small = verifier.shrink(program, finding);
        let is_first = self.tracker.is_first(Transition::NewlyWrong, finding.cause.clone());
        if small.finding.trial == Trial::Plain || !(is_first || is_confirmed) {
            return None;
        }
        let reseeded = Self { seed: small.seed, ..*self };
        if reseeded.shows(&small.program, Extras::Always, Transition::NewlyWrong) {
            return Some(small);
        }
        let mut whole = self.case(program, finding);
        whole.repro = self.versions[1].target.reproducer(&whole);
        (is_confirmed || self.shows(program, Extras::Always, Transition::NewlyWrong))
            .then_some(whole)
    }

    fn refusal(&self, program: &Program, reason: &str) -> Case {
        let holds = |candidate: &Program| {
            let is_refused = || match self.quick_checks(candidate, Extras::Never) {
                [Verdict::Pass, Verdict::Refused(again)] => again == reason,
                _ => false,
            };
            (candidate.validate_for_evaluation().is_ok() && is_refused()).then(|| candidate.clone())
        };
        let small =
            shrink_within(MAX_SHRINK_TIME, &self.tracker.settings.interrupt, program, holds);
        let op = reason.split(':').next().unwrap_or_default();
        let mut finding = Finding::new(Kind::Crash, format!("{op} is now refused")).note(reason);
        finding.cause = cause_of_refusal(reason);
        self.case(small.as_ref().unwrap_or(program), &finding)
    }
}
