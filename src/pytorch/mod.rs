//! Judging PyTorch, which states no limits, keeps state between programs and has many faults.
//!
//! A failure is only a suspicion until [`triage`] has checked it against plain PyTorch, shrunk it and
//! seen it in fresh processes. So a finding from here carries its finished [`Case`].

mod causes;
mod history;
mod hunt;
mod repro;
mod soak;
mod triage;

use std::path::Path;
use std::sync::Arc;

use shardcheck_model::Program;

pub(crate) use causes::Causes;
pub use repro::Repro;

use crate::coverage::Coverage;
use crate::finding::Trial;
use crate::generate::repair;
use crate::runner::compare::{self, Role, Tally};
use crate::runner::trail::{Situation, Trail};
use crate::runner::{Launch, Stop};
use crate::target::torch::{Earlier, Processes, TorchTarget};
use crate::verifier::Judge;
use crate::{Case, Extras, Finding, LeakOutcome, Options, Outcome, Verdict};
use soak::Depth;

/// One program in this many is not steered, since a situation that once failed may hold other faults.
const UNSTEERED_ODDS: u64 = 4;
const MOST_DETOURS: usize = 4;
/// A leak seldom depends on the mesh, and fresh processes are dear.
const MOST_HUNTED_RANKS: usize = 2;

/// Runs programs on the PyTorch of some options.
#[derive(Clone, Copy)]
pub(crate) struct TorchJudge<'a>(pub &'a Options);

/// One run against the model.
struct Compared {
    result: Result<(), Stop>,
    tally: Tally,
    /// What its processes had run before.
    history: Vec<Earlier>,
}

impl Compared {
    fn trail(&self) -> &[(usize, Situation)] {
        self.tally.trail.as_ref().map_or(&[], |trail| &trail.met)
    }
}

impl Judge for TorchJudge<'_> {
    fn verify(&mut self, program: &Program, coverage: &mut Coverage) -> Outcome {
        let compared = self.compare(program, self.is_thorough(), coverage, Vec::new());
        self.conclude(program, compared, false)
    }

    /// Only the run itself tells which statements to drop, since the target chooses the placements.
    fn verify_steered(&mut self, program: &mut Program, coverage: &mut Coverage) -> Outcome {
        let is_steered = !self.0.seed.is_multiple_of(UNSTEERED_ODDS);
        for _ in 0..if is_steered { MOST_DETOURS } else { 0 } {
            let compared = self.compare(program, false, coverage, self.0.causes.to_avoid());
            let Some(statement) = compared.tally.trail.as_ref().and_then(|trail| trail.avoided_at)
            else {
                return self.conclude(program, compared, true);
            };
            repair::remove(program, statement);
            repair::drop_refused(program, |_| false);
        }
        self.conclude(program, self.compare(program, false, coverage, Vec::new()), false)
    }

    fn shrink(&mut self, program: &Program, finding: &Finding) -> Case {
        let unshrunk = || Case::new(program.clone(), finding.clone(), self.0);
        finding.case.as_deref().cloned().unwrap_or_else(unshrunk)
    }

    fn recurrence(&mut self, candidate: &Program, finding: &Finding) -> Option<Finding> {
        candidate.validate().ok()?;
        let outcome = self.verify(candidate, &mut Coverage::default());
        outcome.finding().filter(|found| found.kind == finding.kind).cloned()
    }

    fn leak(
        &mut self,
        program: &Program,
        _profile: Option<&Path>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> LeakOutcome {
        self.soak(program, Depth::ToCutoff, progress)
    }

    fn profile_start(&mut self, _: &Program, _: &Path) -> Verdict {
        Verdict::Unchecked("dhat cannot profile PyTorch".to_owned())
    }

    /// The trial tells the finding's script that any values will do.
    fn blame(&self, _: &Program, mut stop: Stop) -> Verdict {
        if let Stop::Finding(finding) = &mut stop {
            finding.trial = Trial::Soak;
        }
        stop.into()
    }
}

impl TorchJudge<'_> {
    /// A program that someone asked about gets processes of its own.
    fn is_thorough(self) -> bool {
        self.0.extras == Extras::Always
    }

    fn target(self, processes: Processes) -> TorchTarget {
        TorchTarget::new(self.0.torch.clone(), self.0.interrupt.clone(), processes)
    }

    fn compare(
        self,
        program: &Program,
        is_fresh: bool,
        coverage: &mut Coverage,
        avoided: Vec<Situation>,
    ) -> Compared {
        let processes =
            if is_fresh { Processes::Fresh } else { Processes::Reused(Arc::new(program.clone())) };
        let mut target = self.target(processes);
        let mut tally = Tally { trail: Some(Trail::avoiding(avoided)), ..Tally::default() };
        let mut role = Role::First { coverage, keeps_digests: false };
        let result = Launch::new(program, self.0)
            .run(&mut target, |session| compare::run(session, &mut role, &mut tally));
        Compared { result: result.map(drop), tally, history: target.history }
    }

    fn conclude(self, program: &Program, compared: Compared, is_steered: bool) -> Outcome {
        let mut outcome = Outcome::of(Verdict::Pass, &compared.tally);
        let verdict = match &compared.result {
            Ok(()) if self.hunts(program, is_steered) => {
                self.hunt(program, compared.trail(), &mut outcome)
            }
            Ok(()) => Some(Verdict::Pass),
            Err(Stop::Finding(finding)) => self.triage(program, finding, &compared),
            Err(stop) => Some(stop.clone().into()),
        };
        outcome.is_unconfirmed = verdict.is_none();
        outcome.verdict = match verdict {
            Some(Verdict::Fail(finding)) => Verdict::Fail(finding),
            _ if self.0.interrupt.is_raised() => Verdict::Unchecked("interrupted".to_owned()),
            None if self.is_thorough() => {
                Verdict::Unchecked("it failed once, and then passed".to_owned())
            }
            verdict => verdict.unwrap_or(Verdict::Pass),
        };
        outcome
    }

    fn hunts(self, program: &Program, is_steered: bool) -> bool {
        let is_sampled = || {
            let is_known = is_steered && self.0.causes.of_changing_loop(program).is_some();
            program.mesh.ranks() <= MOST_HUNTED_RANKS && soak::is_quick(program) && !is_known
        };
        let is_asked = self.is_thorough() || (self.0.extras == Extras::Sampled && is_sampled());
        is_asked && !self.0.torch.is_plain && !program.body().is_empty()
    }
}
