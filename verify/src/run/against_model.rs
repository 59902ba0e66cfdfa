//! Runs a program on the model and a target, one statement at a time, under the oracles.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use shardcheck_model::{
    Cause, Checker, Counts, Evaluator, Family, Instruction, Name, Op, RuntimeLimits, Subject,
};
use shardcheck_report::base::text::shortened;

use super::op_history::{OpHistory, Placed};
use super::{Session, Stop, index_of};
use crate::contract::{Capabilities, Measure, Observation, Reply, Request, Work};
use crate::finding::{Judgement, Outcome, Verdict};
use crate::oracle::{bound, gradient, metadata, replay, traffic, value};
use crate::program::coverage::{Coverage, FeaturesSoFar};

/// The extra runs cover this many instructions from the start of a program.
pub const REPLAYED_INSTRUCTIONS: usize = 96;
const MOST_NAMED: usize = 3;

/// Which of a program's runs this is.
pub enum Role<'a> {
    /// The first run, of the whole program. It keeps a digest of each statement's results if a
    /// replay will follow.
    First { coverage: &'a mut Coverage, keeps_digests: bool },
    /// An extra run, of the program's start. Its results must match these digests, if there are
    /// any.
    Again(&'a [u64]),
}

/// What a run saw, however it ended.
#[derive(Default)]
pub struct Tally {
    pub counts: Counts,
    /// The first few computed subjects of which no element could be checked.
    pub unchecked_names: Vec<String>,
    pub instructions: u64,
    pub rejected: u64,
    /// Whether a statement was ill-shaped by its values, which a run without values cannot know.
    pub had_bad_index: bool,
    /// The most specs that a rank held, and its bound at that time.
    pub specs: (usize, usize),
    pub digests: Vec<u64>,
    /// If set, the run records its ops there.
    pub op_history: Option<OpHistory>,
}

impl Tally {
    pub fn outcome(&self, verdict: Verdict) -> Outcome {
        Outcome {
            verdict,
            checked: self.counts.checked,
            unchecked: self.counts.unchecked,
            unchecked_tensors: self.counts.unchecked_tensors,
            unchecked_names: self.unchecked_names.clone(),
            rejected: self.rejected,
            specs: self.specs.0,
            spec_bound: self.specs.1,
            steady_state: None,
            visible_period: None,
            is_unconfirmed: false,
        }
    }
}

struct Comparison<'a, 'role> {
    model: Evaluator,
    /// The placements that each tensor last had on the target.
    layouts: FxHashMap<Name, Placed>,
    features: FeaturesSoFar,
    capabilities: &'a Capabilities,
    role: &'a mut Role<'role>,
    tally: &'a mut Tally,
}

pub fn run(
    session: &mut Session<'_, '_>,
    role: &mut Role<'_>,
    tally: &mut Tally,
) -> Result<(), Stop> {
    let program = session.program;
    let limit = if matches!(role, Role::Again(_)) { REPLAYED_INSTRUCTIONS } else { usize::MAX };
    let mut model = Evaluator::new(&program.mesh);
    let (layouts, capabilities) = (FxHashMap::default(), session.context.capabilities);
    model.allow(capabilities.allowances);
    if capabilities.counts_steps {
        model.observe_step_counts();
    }
    let mut comparison = Comparison {
        model,
        layouts,
        features: FeaturesSoFar::default(),
        capabilities,
        role,
        tally,
    };
    let result = program.schedule().take(limit).try_for_each(|(statement, step)| {
        let instruction = session.bind(statement, step)?;
        if let Some(op_history) = &mut comparison.tally.op_history
            && let Some(index) = index_of(statement, program)
        {
            let (checker, dropped) = (comparison.model.checker(), &op_history.steering.dropped);
            if dropped.contains(&index) {
                return Ok(());
            }
            let is_orphan = !dropped.is_empty() && checker.preview(&instruction).is_err();
            if is_orphan
                || !op_history
                    .enter(index, &instruction, checker, |name| comparison.layouts.get(name))
            {
                let steering = &mut op_history.steering;
                steering.dropped.insert(index);
                steering.is_cut_short = step.is_some_and(|step| step.index > 0);
                let stop = || Stop::Unchecked("it would run into a known cause".to_owned());
                return if steering.is_cut_short { Err(stop()) } else { Ok(()) };
            }
        }
        comparison.tally.instructions += 1;
        // The operands are noted first, because the statement may reassign them.
        let operands = comparison.operands(&instruction);
        comparison.statement(session, instruction, &operands).inspect_err(|_| {
            session.operands = operands.iter().map(Operand::describe).collect();
            session.operands.dedup();
        })
    });
    comparison.tally.counts = comparison.model.counts();
    result
}

impl Comparison<'_, '_> {
    fn statement(
        &mut self,
        session: &mut Session<'_, '_>,
        instruction: Instruction,
        operands: &[Operand],
    ) -> Result<(), Stop> {
        let (mesh, limits) = (&session.program.mesh, &session.program.limits);
        let checker = self.model.checker();
        let reports_traffic = self.capabilities.reports_traffic;
        let expected =
            if reports_traffic { checker.owed_traffic_by_rank(&instruction) } else { Vec::new() };
        if let Role::First { coverage, .. } = self.role {
            coverage.record_features(&mut self.features, &instruction, checker);
        }
        // A deep net runs on the target first, since the model continues from each of the target's parts.
        let with_parts = self
            .capabilities
            .shows_parts
            .then(|| self.model.subjects_with_parts(&instruction))
            .flatten();
        let is_by_parts = with_parts.is_some();
        let subjects = match with_parts.map_or_else(|| self.model.apply(&instruction), Ok) {
            Ok(subjects) => subjects,
            Err(mistake) => {
                self.tally.rejected += 1;
                self.tally.had_bad_index |= mistake.cause == Cause::Index;
                let replies = &session.attempt(instruction, mistake, Request::default())?.replies;
                self.check_replay(replay::digest(replies))?;
                return Ok(self.check_census(limits, replies)?);
            }
        };
        if let Role::First { coverage, .. } = self.role {
            coverage.record_op(instruction.op);
            for operand in operands {
                coverage.record(
                    instruction.op,
                    &operand.placed.layout.placements,
                    &operand.shape,
                    mesh,
                );
            }
        }
        let work = vec![Work::new(instruction, mesh)?];
        let request =
            Arc::new(Request { work, subjects, wants_traffic: true, ..Request::default() });
        let replies = &mut session.execute(&request)?.replies[..];
        let digest = self.wants_digest().then(|| replay::digest(replies));
        if is_by_parts {
            self.apply_by_parts(&request, replies)?;
        }
        self.check_subjects(&request.work[0].instruction, &request.subjects, replies)?;
        for (rank, (reply, expected)) in replies.iter_mut().zip(&expected).enumerate() {
            traffic::check(mesh, rank, expected, &mut reply.traffic)?;
        }
        self.check_census(limits, replies)?;
        Ok(digest.map_or(Ok(()), |digest| self.check_replay(digest))?)
    }

    fn apply_by_parts(&mut self, request: &Request, replies: &mut [Reply]) -> Result<(), Stop> {
        let mesh = self.model.checker().mesh().clone();
        let mut shown = Vec::new();
        for (at, subject) in
            request.subjects.iter().enumerate().take_while(|(_, each)| is_part(each))
        {
            let take = |reply: &mut Reply| {
                std::mem::replace(&mut reply.observations[at], Observation::Absent)
            };
            let seen = metadata::assemble(&mesh, subject, replies.iter_mut().map(take));
            shown.extend(
                seen.map_err(|finding| finding.claiming(subject, None))?
                    .map(|seen| (subject, seen)),
            );
        }
        let observed =
            shown.iter().map(|(subject, seen)| ((*subject).clone(), seen.observed.clone()));
        let Some((wrong, mismatch)) =
            self.model.apply_by_parts(&request.work[0].instruction, observed)?
        else {
            return Ok(());
        };
        let seen = shown.iter().find(|(subject, _)| **subject == wrong).map(|(_, seen)| seen);
        Err(gradient::of_part(&mesh, &wrong, seen, mismatch).into())
    }

    fn check_census(&mut self, limits: &RuntimeLimits, replies: &[Reply]) -> Judgement {
        if self.capabilities.has_census {
            let (bound, census) = (self.model.checker().census_bound(limits), &replies[0].census);
            bound::check(&bound, replies)?;
            let specs = (census[Measure::Specs], bound::limits(&bound, census)[Measure::Specs]);
            self.tally.specs = self.tally.specs.max(specs);
        }
        Ok(())
    }

    fn check_subjects(
        &mut self,
        instruction: &Instruction,
        subjects: &[Subject],
        replies: &mut [Reply],
    ) -> Judgement {
        let input = match instruction.op {
            op if op.family() == Family::InPlace || matches!(op, Op::ToLocal | Op::FromLocal) => {
                self.layouts.get(instruction.name("input")).cloned()
            }
            _ => None,
        };
        if let Some(name) = instruction.written() {
            // The result of `to_local` is not observed, but its layout must reach `from_local`.
            match input.as_ref().filter(|_| instruction.op == Op::ToLocal) {
                Some(layout) => self.layouts.insert(name.clone(), layout.clone()),
                None => self.layouts.remove(name),
            };
        }
        for (at, subject) in subjects.iter().enumerate().skip_while(|(_, each)| is_part(each)) {
            let is_deferred =
                |reply: &Reply| matches!(reply.observations[at], Observation::Deferred);
            let is_of_a_net = !matches!(subject, Subject::Tensor(_) | Subject::LeafGradient(_));
            if is_of_a_net && replies.iter().all(is_deferred) {
                continue;
            }
            let take = |reply: &mut Reply| {
                std::mem::replace(&mut reply.observations[at], Observation::Absent)
            };
            let mesh = self.model.checker().mesh();
            let seen = metadata::assemble(mesh, subject, replies.iter_mut().map(take));
            let seen = seen.map_err(|finding| finding.claiming(subject, None))?;
            let check = if gradient::covers(subject) { gradient::check } else { value::check };
            let before = self.model.counts().unchecked_tensors;
            check(&mut self.model, subject, seen.as_ref())?;
            let names = &mut self.tally.unchecked_names;
            // Given data may be infinite on purpose, and an in-place op compares the other tensors again.
            let is_computed = match instruction.op.family() {
                Family::Create => false,
                Family::InPlace => {
                    matches!(subject, Subject::Tensor(name) if instruction.written() == Some(name))
                }
                _ => true,
            };
            if is_computed
                && self.model.counts().unchecked_tensors > before
                && names.len() < MOST_NAMED
            {
                let name = shortened(&subject.to_string());
                names.extend((!names.contains(&name)).then_some(name));
            }
            let Some(seen) = seen else { continue };
            let checker = self.model.checker();
            if self.capabilities.keeps_placements {
                metadata::check_layout(
                    checker,
                    instruction,
                    input.as_ref().map(|placed| &placed.layout),
                    subject,
                    &seen,
                )?;
            }
            if let Subject::Tensor(name) = subject {
                if let (Role::First { coverage, .. }, Family::Create) =
                    (&mut *self.role, instruction.op.family())
                {
                    let shape = &seen.observed.whole.shape;
                    coverage.record(instruction.op, &seen.layout.placements, shape, checker.mesh());
                }
                self.layouts
                    .insert(name.clone(), Placed { layout: seen.layout, unnamed: seen.unnamed });
            }
        }
        if instruction.op == Op::Expect {
            value::check_expectation(&self.model, instruction)?;
        }
        Ok(())
    }

    fn wants_digest(&self) -> bool {
        match &*self.role {
            Role::First { keeps_digests, .. } => {
                *keeps_digests && self.tally.digests.len() < REPLAYED_INSTRUCTIONS
            }
            Role::Again(digests) => !digests.is_empty(),
        }
    }

    fn check_replay(&mut self, digest: u64) -> Judgement {
        if !self.wants_digest() {
            return Ok(());
        }
        if let Role::Again(first_run) = self.role {
            replay::check(first_run[self.tally.digests.len()], digest)?;
        }
        self.tally.digests.push(digest);
        Ok(())
    }

    fn operands(&self, instruction: &Instruction) -> Vec<Operand> {
        let checker: &Checker = self.model.checker();
        let operand = |name: &Name| {
            let (info, placed) = (checker.tensor(name)?, self.layouts.get(name)?.clone());
            Some(Operand {
                name: name.clone(),
                dtype: info.dtype,
                shape: info.shape.clone(),
                placed,
            })
        };
        instruction.names_read().filter_map(operand).collect()
    }
}

fn is_part(subject: &Subject) -> bool {
    matches!(subject, Subject::Part(_) | Subject::PartGradient(_))
}

/// A distributed tensor as a statement found it.
struct Operand {
    name: Name,
    dtype: shardcheck_model::DType,
    shape: Vec<usize>,
    placed: Placed,
}

impl Operand {
    fn describe(&self) -> String {
        let Self { name, dtype, shape, placed: Placed { layout, unnamed } } = self;
        let at =
            if unnamed.is_empty() { metadata::describe(layout) } else { unnamed.join(" and ") };
        format!("{name} is {dtype}{shape:?} at {at}")
    }
}
