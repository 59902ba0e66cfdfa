//! Judges a target whose processes are slow to start, and keep state from one program to the next.
//!
//! A failure is only a suspicion until [`triage`] has checked it against the target's reference, shrunk
//! it and seen it in fresh processes. So a finding from here carries its finished [`Case`].

mod causes;
mod history;
mod leak;

mod refusals;
mod triage;

use std::path::Path;
use std::sync::Arc;

use shardcheck_model::Program;
use shardcheck_report::Kind;

pub use causes::Causes;

use super::Judge;
use crate::Extras;
use crate::contract::Earlier;
use crate::finding::{Case, Finding, LeakOutcome, Outcome, Trial, Verdict};
use crate::program::coverage::Coverage;
use crate::run::Context;
use crate::run::against_model::{self, Role, Tally};
use crate::run::op_history::{OpHistory, Situation, Steering};
use crate::run::{Launch, Stop};
use crate::soak::sampled::{self, Depth};

/// A search steers programs around known causes, by dropping the statements that would show them
/// again. One program in this many is not steered, since a situation that failed once may hide
/// other bugs.
const UNSTEERED_ODDS: u64 = 4;
/// One program in this many also retries what the target refused, in case the refusal was
/// attributed to the wrong traits.
const RETRYING_ODDS: u64 = 16;
/// Steering drops at most this many statements, and what depends on them, from one program.
const MOST_DROPPED: usize = 6;
/// Random programs with more ranks are not checked for leaks. A leak seldom depends on the mesh,
/// and fresh processes are slow to start.
const MOST_RANKS_FOR_LEAKS: usize = 2;

#[derive(Clone, Copy)]
pub struct Stateful<'a> {
    pub context: Context<'a>,
    pub causes: &'a Causes,
}

/// One run against the model.
struct Compared {
    result: Result<(), Stop>,
    tally: Tally,
    /// What its processes had run before.
    history: Vec<Earlier>,
}

impl Compared {
    fn op_history(&self) -> &[(usize, Situation)] {
        self.tally.op_history.as_ref().map_or(&[], |op_history| &op_history.met)
    }
}

impl Judge for Stateful<'_> {
    fn verify(&self, program: &Program, coverage: &mut Coverage) -> Outcome {
        let compared = self.compare(program, self.is_thorough(), coverage, Steering::default());
        self.conclude(program, compared, false)
    }

    /// Only the run itself tells which statements to drop, since the target chooses the placements.
    fn verify_steered(&self, program: &mut Program, coverage: &mut Coverage) -> Outcome {
        let is_steered = !self.context.seed.is_multiple_of(UNSTEERED_ODDS);
        let mut drops_left =
            if self.context.seed.is_multiple_of(RETRYING_ODDS) { 0 } else { MOST_DROPPED };
        loop {
            let mut avoided = self.causes.refusals.to_avoid();
            avoided.extend(is_steered.then(|| self.causes.to_avoid()).into_iter().flatten());
            let steering = Steering { avoided, drops_left, ..Steering::default() };
            let mut compared = self.compare(program, false, coverage, steering);
            self.learn_refusals(&compared);
            let op_history = compared.tally.op_history.get_or_insert_default();
            let steering = &op_history.steering;
            drops_left = steering.drops_left;
            if !steering.dropped.is_empty() {
                *program = steering.apply_to(program);
                // A finding must be of the program as it is saved, so that runs again.
                if steering.is_cut_short || matches!(compared.result, Err(Stop::Finding(_))) {
                    continue;
                }
                op_history.close_gaps();
            }
            return self.conclude(program, compared, is_steered && drops_left > 0);
        }
    }

    fn quick_check(&self, program: &Program) -> Verdict {
        match self
            .compare(program, self.is_thorough(), &mut Coverage::default(), Steering::default())
            .result
        {
            Ok(()) if self.checks_for_leak(program, false) => {
                match self.quick_leak_check(program).verdict {
                    Verdict::Fail(finding) if finding.kind == Kind::Leak => Verdict::Fail(finding),
                    _ => Verdict::Pass,
                }
            }
            Ok(()) => Verdict::Pass,
            Err(stop) => stop.into(),
        }
    }

    fn recall(&self, case: &Case) {
        self.learn_again(case);
    }

    fn shrink(&self, program: &Program, finding: &Finding) -> Case {
        let unshrunk = || self.context.case(program.clone(), finding.clone());
        finding.case.as_deref().cloned().unwrap_or_else(unshrunk)
    }

    fn leak(
        &self,
        program: &Program,
        _profile: Option<&Path>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> LeakOutcome {
        let mut outcome = self.soak(program, Depth::ToCutoff, progress);
        if let Verdict::Fail(finding) = &mut outcome.verdict {
            finding.gather_evidence(program);
            finding.name_known_fault(self.context.target.probe().ok().flatten().as_deref());
        }
        outcome
    }

    /// Marks the finding as from a run without values, so that its reproducer may use random ones.
    fn blame(&self, _: &Program, mut stop: Stop) -> Verdict {
        if let Stop::Finding(finding) = &mut stop {
            finding.trial = Trial::Soak;
        }
        stop.into()
    }
}

impl Stateful<'_> {
    /// Whether the user gave this program. It then runs in fresh processes.
    fn is_thorough(self) -> bool {
        self.context.extras == Extras::Always
    }

    fn compare(
        self,
        program: &Program,
        is_fresh: bool,
        coverage: &mut Coverage,
        steering: Steering,
    ) -> Compared {
        let (reuse, mut history) = ((!is_fresh).then(|| Arc::new(program.clone())), Vec::new());
        let mut tally =
            Tally { op_history: Some(OpHistory::of(program, steering)), ..Tally::default() };
        let mut role = Role::First { coverage, keeps_digests: false };
        let launch = Launch { reuse: reuse.as_ref(), ..Launch::new(program, self.context) };
        let mut is_warned = false;
        let mut result = launch.run(|session| {
            history = session.ranks.history().to_vec();
            let result = against_model::run(session, &mut role, &mut tally);
            is_warned = session.ranks.has_warned();
            let steering = tally.op_history.as_ref().map(|op_history| &op_history.steering);
            if let Some(steering) = steering.filter(|steering| !steering.dropped.is_empty()) {
                session.ranks.amend(steering.apply_to(program));
            }
            result
        });
        if let Err(Stop::Finding(finding)) = &mut result {
            finding.is_warned = is_warned;
        }
        Compared { result: result.map(drop), tally, history }
    }

    fn learn_refusals(self, compared: &Compared) {
        let mut met = compared.op_history().iter().map(|(_, situation)| situation);
        if let Err(stop) = &compared.result
            && let (Some(last), Stop::Refused(reason)) = (met.next_back(), stop)
        {
            self.causes.refusals.note_refused(reason, last);
        }
        self.causes.refusals.note_accepted(met);
    }

    fn conclude(self, program: &Program, compared: Compared, is_steered: bool) -> Outcome {
        let mut outcome = compared.tally.outcome(Verdict::Pass);
        let verdict = match &compared.result {
            Ok(()) if self.checks_for_leak(program, is_steered) => {
                self.find_leak(program, compared.op_history(), &mut outcome)
            }
            Ok(()) => Some(Verdict::Pass),
            Err(Stop::Finding(finding)) => self.triage(program, finding, &compared),
            Err(stop) => Some(stop.clone().into()),
        };
        outcome.is_unconfirmed = verdict.is_none();
        outcome.verdict = match verdict {
            Some(Verdict::Fail(finding)) => Verdict::Fail(finding),
            _ if self.context.interrupt.is_raised() => Verdict::Unchecked("interrupted".to_owned()),
            None if self.is_thorough() => {
                Verdict::Unchecked("it failed once, and then passed".to_owned())
            }
            verdict => verdict.unwrap_or(Verdict::Pass),
        };
        outcome
    }

    fn checks_for_leak(self, program: &Program, is_steered: bool) -> bool {
        let is_sampled = || {
            let is_known = is_steered && self.causes.of_changing_loop(program).is_some();
            program.mesh.ranks() <= MOST_RANKS_FOR_LEAKS && sampled::is_quick(program) && !is_known
        };
        let is_asked =
            self.is_thorough() || (self.context.extras == Extras::Sampled && is_sampled());
        is_asked
            && self.context.capabilities.sampled_until.is_some()
            && !self.context.capabilities.is_reference
            && !program.body().is_empty()
    }
}
