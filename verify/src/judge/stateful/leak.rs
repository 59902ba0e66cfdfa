//! Finds leaks in a loop from samples of the ranks' memory.

use std::sync::Arc;

use shardcheck_model::{Family, Op, Program};
use shardcheck_report::Kind;
use shardcheck_report::growth::{Account, SteadyState};

use super::Stateful;
use super::causes::{Change, Signature, changes};
use super::triage::{Failing, filed_under};
use crate::contract::Capabilities;
use crate::finding::{Finding, LeakOutcome, Outcome, Verdict};
use crate::judge::Judge;
use crate::program::coverage::Coverage;
use crate::run::Launch;
use crate::run::op_history::{IMPLEMENTATIONS, Situation, Steering};
use crate::soak::Soak;
use crate::soak::sampled::{Depth, SampledGauge};

impl Stateful<'_> {
    pub(super) fn soak(
        self,
        program: &Program,
        depth: Depth,
        progress: &(dyn Fn(u64) + Sync),
    ) -> LeakOutcome {
        let Capabilities { name, sampled_until, .. } = self.context.capabilities;
        let Some(cutoff_steps) = *sampled_until else {
            return LeakOutcome::unchecked(format!("the memory of {name} cannot be sampled"));
        };
        let mut gauge = SampledGauge::new(program, depth, cutoff_steps);
        let reuse = (depth == Depth::QuickInReused).then(|| Arc::new(program.clone()));
        let result = Launch { reuse: reuse.as_ref(), ..Launch::new(program, self.context) }
            .run(|session| Soak::new(program).run(session, &mut gauge, progress));
        let mut measured = gauge.measured();
        let verdict = match (result, &measured.python) {
            (Err(stop), _) => self.blame(program, stop),
            (Ok((Some(open), _)), _) => Verdict::Unchecked(open),
            (Ok(_), Some(memory)) if let Some(first) = memory.growing().next() => {
                let topic = [first.account.name()]
                    .into_iter()
                    .chain(changes(program).pop().map(Change::name));
                let message = format!(
                    "the growth of {} has not slowed after {} steps",
                    first.account.name(),
                    measured.steps
                );
                let mut finding =
                    Finding::new(Kind::Leak, message).about(&topic.collect::<Vec<_>>().join(" "));
                finding.notes = measured.describe_growth(&mut finding.key);
                finding.subject = Some(subject(program));
                Verdict::Fail(finding)
            }
            (Ok(_), _) => {
                measured.steady_state = Some(SteadyState::LevelsOff { step: gauge.flat_from() });
                Verdict::Pass
            }
        };
        LeakOutcome { verdict, measured }
    }

    /// Looks for growth in a few steps. A program that seems to grow is shrunk, and then run to the
    /// cutoff. `None` if that run fails for another reason.
    pub(super) fn find_leak(
        self,
        program: &Program,
        op_history: &[(usize, Situation)],
        outcome: &mut Outcome,
    ) -> Option<Verdict> {
        let suspect = |program: &Program| self.soak(program, Depth::Quick, &|_| {});
        let quick = self.quick_leak_check(program);
        let grown = first_growing(&quick);
        let finding = match quick.verdict {
            Verdict::Fail(finding) if finding.kind == Kind::Leak => finding,
            verdict => {
                let reason =
                    || format!("with more steps: {}", verdict.to_string().replace('\n', " "));
                outcome.steady_state = Some(quick.measured.steady_state.ok_or_else(reason));
                outcome.visible_period = quick.measured.visible_period;
                return Some(Verdict::Pass);
            }
        };
        let first = Failing {
            program: program.clone(),
            finding: *finding,
            op_history: op_history.to_vec(),
        };
        match self.causes.explain(program, Kind::Leak, op_history) {
            Some(Some(case)) => return Some(filed_under(&first.finding, case)),
            Some(None) if !self.is_thorough() => return Some(Verdict::Pass),
            _ => {}
        }
        let small = self.shrunk(first.clone(), |candidate| {
            // Each implementation of an optimizer has leaks of its own.
            let is_kept = |ops: &Vec<_>| {
                stepping(ops)
                    .is_none_or(|implementation| Some(implementation) == stepping(op_history))
            };
            let op_history = self.op_history_of_loop(candidate).filter(is_kept)?;
            let is_known =
                matches!(self.causes.explain(candidate, Kind::Leak, &op_history), Some(Some(_)));
            // Dropping a statement may start another leak, as dropping the backward does under FSDP2.
            let outcome = (!is_known)
                .then(|| suspect(candidate))
                .filter(|each| first_growing(each) == grown)?;
            let Verdict::Fail(found) = outcome.verdict else { return None };
            (found.kind == Kind::Leak).then(|| Failing {
                program: candidate.clone(),
                finding: *found,
                op_history,
            })
        });
        let mut signature = Signature::of(&small.program, &small.finding, &small.op_history)?;
        signature.widen_to(op_history);
        let soaked = self.soak(&small.program, Depth::ToCutoff, &|_| {});
        let Verdict::Fail(mut finding) = soaked.verdict else {
            self.causes.learn(signature, None);
            let reason = "it grows at first, and a smaller program that does so too levels off";
            outcome.steady_state = Some(Err(reason.to_owned()));
            return Some(Verdict::Pass);
        };
        if finding.kind != Kind::Leak {
            return None;
        } else if signature != Signature::Changing(Change::Shapes) {
            // `--known` may list a broader name: one for all ops, or for all of an optimizer's
            // implementations.
            let key = &mut finding.key;
            key.forms.extend(match &signature {
                Signature::Changing(_) => Some(key.cause.clone()),
                Signature::Repeated(situation) => situation
                    .topic_for_any_implementation()
                    .map(|topic| format!("{}-{topic}", key.cause)),
                Signature::At(..) | Signature::Upstream(..) => None,
            });
            key.cause += &format!("-{}", signature.topic());
        }
        let case = self.causes.named(&finding.cause).unwrap_or_else(|| {
            self.case(Failing { finding: *finding, ..small }, Some(soaked.measured))
        });
        self.causes.learn(signature, Some(Arc::clone(&case)));
        Some(filed_under(&first.finding, case))
    }

    /// Looks for growth in reused processes, which is faster, and confirms it in fresh ones.
    pub(super) fn quick_leak_check(self, program: &Program) -> LeakOutcome {
        let in_reused =
            (!self.is_thorough()).then(|| self.soak(program, Depth::QuickInReused, &|_| {}));
        let passed = in_reused.filter(|outcome| outcome.verdict == Verdict::Pass);
        passed.unwrap_or_else(|| self.soak(program, Depth::Quick, &|_| {}))
    }

    pub(super) fn seems_to_grow(self, program: &Program) -> bool {
        matches!(self.soak(program, Depth::Quick, &|_| {}).verdict, Verdict::Fail(_))
    }

    /// The op history of one step. `None` unless the program has a loop whose first step passes.
    pub(super) fn op_history_of_loop(self, program: &Program) -> Option<Vec<(usize, Situation)>> {
        let mut once = program.clone();
        once.repeat.as_mut()?.count = 1;
        let run = self.compare(&once, false, &mut Coverage::default(), Steering::default());
        run.result.is_ok().then(|| run.op_history().to_vec())
    }
}

fn first_growing(outcome: &LeakOutcome) -> Option<Account> {
    Some(outcome.measured.python.as_ref()?.growing().next()?.account)
}

/// The implementation of the optimizer that steps, if one does. The plain one has no name.
fn stepping(op_history: &[(usize, Situation)]) -> Option<Option<&'static str>> {
    let (_, step) = op_history.iter().rfind(|(_, situation)| situation.op == Op::Step)?;
    Some(IMPLEMENTATIONS.into_iter().find(|name| step.traits.contains(name)))
}

/// What leaks, for the title of an issue.
fn subject(program: &Program) -> String {
    let work =
        program.body().iter().rev().map(|each| each.op).find(|op| op.family() != Family::Create);
    match (changes(program).pop(), work) {
        (Some(Change::Shapes), _) => "An op whose shapes change in every step".to_owned(),
        (Some(Change::Numbers(op)), _) => {
            format!("`{}` with a scalar that changes in every step", op.name())
        }
        (None, Some(op)) if op.family() != Family::Training => format!("`{}`", op.name()),
        (None, _) => "A training loop".to_owned(),
    }
}
