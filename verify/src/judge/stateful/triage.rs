//! Turns a failure into a finding that can be trusted: rules out the model, shrinks the program,
//! confirms it in fresh processes, and names its cause.

use std::sync::Arc;
use std::time::Duration;

use shardcheck_model::{Op, Program, RuntimeLimits};
use shardcheck_report::Kind;
use shardcheck_report::growth::Measured;

use super::causes::Signature;
use super::history::with_history;
use super::{Compared, Stateful};
use crate::finding::Blamed;
use crate::finding::{Case, Finding, Trial, Verdict};
use crate::program::coverage::Coverage;
use crate::program::shrink::shrink_slow_within;
use crate::run::Context;
use crate::run::Stop;
use crate::run::op_history::{Situation, Steering};

const MAX_SHRINK_TIME: Duration = Duration::from_secs(30);

/// A program with its finding.
#[derive(Clone)]
pub struct Failing {
    pub program: Program,
    pub finding: Finding,
    pub op_history: Vec<(usize, Situation)>,
}

/// The program's own finding, under the cause of the case.
pub fn filed_under(finding: &Finding, case: Arc<Case>) -> Verdict {
    filed_as(finding, case, None)
}

/// As [`filed_under`], and lists `variant`, the cause that the finding would have had if its root
/// were not known.
fn filed_as(finding: &Finding, case: Arc<Case>, variant: Option<String>) -> Verdict {
    let mut key = case.finding.key.clone();
    key.kind = finding.kind;
    key.add_forms(&variant);
    Verdict::Fail(Box::new(Finding { key, case: Some(case), ..finding.clone() }))
}

impl Stateful<'_> {
    /// The verdict on a failed run. `None` if fresh processes do not show the failure.
    pub(super) fn triage(
        self,
        program: &Program,
        finding: &Finding,
        run: &Compared,
    ) -> Option<Verdict> {
        // The model agrees with the target, and any shrinking would make the expectation fail.
        if finding.op(program) == Some(Op::Expect) {
            return Some(Verdict::Fail(Box::new(finding.clone())));
        }
        let first = Failing {
            program: program.clone(),
            finding: finding.clone(),
            op_history: run.op_history().to_vec(),
        };
        if self.context.capabilities.is_reference {
            return Some(self.model_mistake(first));
        }
        let explained = self.causes.explain(program, finding.kind, &first.op_history).flatten();
        if let Some(case) = explained.or_else(|| self.causes.raising_as(finding)) {
            return Some(filed_under(finding, case));
        }
        if let Some(verdict) = self.unsharded_failure(&first) {
            return Some(verdict);
        }
        // A program that the user gave skips this shortcut, so that its variant is named exactly.
        if !self.is_thorough()
            && let Some(case) = self.known_root(&mut first.clone(), false)
        {
            // Only shrinking can tell which op made a backward fail.
            let signature = Signature::of(program, finding, &first.op_history)
                .filter(|signature| matches!(signature, Signature::At(..)));
            let variant = signature
                .as_ref()
                .map(|signature| format!("{}-{}", finding.kind, signature.topic()));
            signature
                .into_iter()
                .for_each(|signature| self.causes.learn(signature, Some(Arc::clone(&case))));
            return Some(filed_as(finding, case, variant));
        }
        let alone = self.shrink_and_confirm(&first);
        let mut small = match alone.clone() {
            Some(small) => small,
            None => {
                let candidates = with_history(program, finding.op(program), &run.history);
                let whole = candidates.iter().find_map(|each| self.recurs(each, &first, true))?;
                self.shrunk(whole, |candidate| self.recurs(candidate, &first, true))
            }
        };
        if let Some(verdict) = self.unsharded_failure(&small) {
            return Some(verdict);
        }
        if alone.is_none() {
            let note =
                "it needs what an earlier program left behind, so it starts with that history";
            small.finding.notes.push(note.to_owned());
        }
        let mut signature = Signature::of(&small.program, &small.finding, &small.op_history)?;
        let variant = format!("{}-{}", finding.kind, signature.topic());
        small.finding.cause.clone_from(&variant);
        let is_reproduced =
            |case: &Arc<Case>| self.context.target.reproduces(case, self.context.interrupt);
        let case = self
            .causes
            .named(&variant)
            .or_else(|| self.known_root(&mut small, true))
            .or_else(|| Some(self.case(small, None)).filter(is_reproduced))?;
        signature.widen_to(&first.op_history);
        self.causes.learn(signature, Some(Arc::clone(&case)));
        Some(filed_as(finding, case, Some(variant)))
    }

    /// Learns the cause of an earlier search's case, by running its shrunk program once. `None` if
    /// that no longer fails.
    pub(super) fn learn_again(self, case: &Case) -> Option<()> {
        let (program, mut case) = (&case.program, case.clone());
        program.validate_for_evaluation().ok()?;
        let op_history = if case.finding.kind == Kind::Leak {
            self.op_history_of_loop(program).filter(|_| self.seems_to_grow(program))?
        } else {
            let again = self
                .failure(program, false)
                .ok()
                .filter(|again| again.finding.kind == case.finding.kind)?;
            (case.finding.statement, case.finding.step) =
                (again.finding.statement, again.finding.step);
            case.finding.raised = again.finding.raised;
            again.op_history
        };
        self.causes
            .learn(Signature::of(program, &case.finding, &op_history)?, Some(Arc::new(case)));
        Some(())
    }

    /// Sets the finding's root cause, and returns the known case with that root, if any.
    fn known_root(
        self,
        Failing { program, finding, .. }: &mut Failing,
        is_fresh: bool,
    ) -> Option<Arc<Case>> {
        let unflattened = || {
            let mut copy = program.clone();
            copy.flattened.clear();
            copy
        };
        let needs_flattening = !program.flattened.is_empty()
            && match self.failure(&unflattened(), is_fresh) {
                Ok(other) => {
                    (other.finding.step, other.finding.statement)
                        != (finding.step, finding.statement)
                }
                Err(verdict) => matches!(verdict, Verdict::Pass),
            };
        let case = self.context.case(program.clone(), finding.clone());
        let blame = || self.context.target.blame(&case, is_fresh, self.context.interrupt);
        finding.blame(needs_flattening.then(Blamed::flattening).or_else(blame)?);
        self.causes.rooted_as(finding)
    }

    /// Shrinks in reused processes, which is much faster, and confirms the result in fresh ones. If
    /// that fails, a cache stood in for part of the program, and it is shrunk again in fresh
    /// processes.
    fn shrink_and_confirm(self, first: &Failing) -> Option<Failing> {
        let small = self.shrunk(first.clone(), |candidate| self.recurs(candidate, first, false));
        self.recurs(&small.program, first, true).or_else(|| {
            let again = self.recurs(&first.program, first, true)?;
            Some(self.shrunk(again, |candidate| self.recurs(candidate, first, true)))
        })
    }

    pub(super) fn shrunk(
        self,
        mut best: Failing,
        recurs: impl Fn(&Program) -> Option<Failing>,
    ) -> Failing {
        // Drop the limits, which would need caches that start empty.
        best.program.limits = RuntimeLimits::default();
        let smaller = shrink_slow_within(
            MAX_SHRINK_TIME,
            self.context.interrupt,
            &best.program,
            |candidate| {
                let may_run = !self.context.interrupt.is_raised()
                    && candidate.validate_for_evaluation().is_ok();
                may_run.then(|| recurs(candidate)).flatten()
            },
        );
        smaller.unwrap_or(best)
    }

    fn failure(self, program: &Program, is_fresh: bool) -> Result<Failing, Verdict> {
        let run = self.compare(program, is_fresh, &mut Coverage::default(), Steering::default());
        let op_history = run.op_history().to_vec();
        match run.result {
            Err(Stop::Finding(finding)) => {
                Ok(Failing { program: program.clone(), finding: *finding, op_history })
            }
            Err(stop) => Err(stop.into()),
            Ok(()) => Err(Verdict::Pass),
        }
    }

    /// The candidate, if it fails as the first did and for no cause that was known before.
    fn recurs(self, candidate: &Program, first: &Failing, is_fresh: bool) -> Option<Failing> {
        let mark = |Failing { program, finding, .. }: &Failing| {
            let place = finding
                .raised
                .as_ref()
                .filter(|_| finding.kind == Kind::Crash)
                .map(|raised| raised.place.clone());
            (finding.kind, finding.op(program), place)
        };
        let is_known = |failing: &Failing| {
            self.causes
                .explain(&failing.program, failing.finding.kind, &failing.op_history)
                .is_some()
        };
        let found = self.failure(candidate, is_fresh).ok()?;
        // A maintainer would dismiss a reproducer that the target itself warns about.
        if found.finding.is_warned && !first.finding.is_warned {
            return None;
        }
        let has_strayed = found
            .op_history
            .last()
            .zip(first.op_history.last())
            .is_some_and(|(new, old)| new.1.goes_beyond(&old.1));
        (mark(&found) == mark(first) && !has_strayed && (!is_known(&found) || is_known(first)))
            .then_some(found)
    }

    /// Runs the program on unsharded tensors. If it does not pass there either, sharding is not to
    /// blame, and this gives the verdict instead.
    fn unsharded_failure(self, failing: &Failing) -> Option<Verdict> {
        let target = &*self.context.target.reference()?;
        let capabilities = &target.capabilities();
        let plain = Stateful { context: Context { target, capabilities, ..self.context }, ..self };
        // What follows the failure has no bearing on it.
        let reached = |failing: &Failing| (failing.finding.step, failing.finding.statement);
        let is_later =
            |other: &Failing| other.program.repeat.is_none() && reached(other) > reached(failing);
        match plain.failure(&failing.program, self.is_thorough()) {
            Err(Verdict::Pass) => None,
            Ok(unsharded)
                if is_later(&unsharded)
                    || unsharded.finding.op(&unsharded.program) == Some(Op::Expect) =>
            {
                None
            }
            Ok(unsharded) => Some(plain.model_mistake(unsharded)),
            Err(verdict) => Some(verdict),
        }
    }

    /// Files a failure on unsharded tensors, which is a bug in shardcheck's model.
    fn model_mistake(self, first: Failing) -> Verdict {
        let mut small =
            self.shrunk(first.clone(), |candidate| self.recurs(candidate, &first, false));
        let signature = Signature::of(&small.program, &small.finding, &small.op_history);
        let finding = &mut small.finding;
        finding.cause = format!(
            "model-{}-{}",
            finding.kind,
            signature.map(|signature| signature.topic()).unwrap_or_default()
        );
        let name = &self.context.capabilities.name;
        finding
            .notes
            .push(format!("this is a bug of shardcheck's: its model disagrees with plain {name}"));
        finding.trial = Trial::Plain;
        filed_under(&first.finding, Arc::new(self.context.case(small.program, small.finding)))
    }

    pub(super) fn case(
        self,
        Failing { program, finding, .. }: Failing,
        measured: Option<Measured>,
    ) -> Arc<Case> {
        let mut case = Case { measured, ..self.context.case(program, finding) };
        case.finding.gather_evidence(&case.program);
        case.repro = self.context.target.reproducer(&case);
        case.finding.name_known_fault(self.context.target.probe().ok().flatten().as_deref());
        Arc::new(case)
    }
}
