//! Making a failing program small.
//!
//! Each pass proposes edits of the program itself. A proposal loses the statements that its edit made
//! invalid, and is tried only if it is then smaller, so the search ends.

mod edit;
mod flow;
mod measure;
mod sizes;
mod statements;
mod values;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use shardcheck_model::{Cause, Evaluator, Expr, LayerKind, Op, Program, Step};
use shardcheck_report::base::interrupt::Interrupt;

pub(crate) use statements::at_step;

use crate::program::generate::repair;
use measure::Measure;

/// A pass proposes edits of a program.
type Pass = fn(&Program) -> Vec<Program>;

/// The passes. Those that can remove the most come first.
const PASSES: &[Pass] = &[
    statements::fewer_steps,
    statements::without_statements,
    statements::without_loop,
    sizes::smaller_mesh,
    flow::bypassed,
    flow::other_operands,
    flow::created_directly,
    sizes::without_layers,
    values::without_arguments,
    sizes::smaller_sizes,
    sizes::without_dimensions,
    values::simpler_arguments,
];
/// The passes that make every later candidate cheaper on a target whose time goes with its ranks and layers.
const CHEAPENING_PASSES: &[Pass] =
    &[statements::fewer_steps, sizes::smaller_mesh, sizes::without_layers];
/// The search gives the best so far after this many candidates.
const MAX_CANDIDATES: usize = 4000;
/// The steps of a loop over which a candidate's indices and expectations are checked.
const EVALUATED_STEPS: u64 = 8;

/// The smallest program found for which `still_fails` holds, or else `program` itself.
///
/// Every candidate is valid, except that an op which `program` misuses on purpose may stay misused.
/// The statements of the result keep their old positions: print and parse it to renumber them.
///
/// ```
/// use shardcheck_model::{Op, Program};
///
/// let program = Program::parse("mesh(dp=4)\nx = randn([7, 5])\ny = relu(x)\nz = exp(y)\nw = sum(z)")?;
/// let has_exp = |program: &Program| program.statements().any(|each| each.op == Op::Exp);
/// let small = shardcheck_verify::program::shrink::shrink(&program, has_exp);
/// assert_eq!(small.to_string(), "mesh(dp=1)\nx = randn([])\nz = exp(x)\n");
/// # Ok::<(), shardcheck_model::Diagnostic>(())
/// ```
pub fn shrink(program: &Program, mut still_fails: impl FnMut(&Program) -> bool) -> Program {
    let if_failing = |candidate: &Program| still_fails(candidate).then(|| candidate.clone());
    shrink_within(Duration::MAX, &Interrupt::default(), program, if_failing)
        .unwrap_or_else(|| program.clone())
}

/// Shrinks for at most `time`. `failure` returns `Some` for a candidate that still fails, and the
/// result is what it returned for the smallest one.
pub fn shrink_within<T>(
    time: Duration,
    interrupt: &Interrupt,
    program: &Program,
    failure: impl FnMut(&Program) -> Option<T>,
) -> Option<T> {
    run(Shrinker::new(program.clone()), time, interrupt, failure)
}

/// As [`shrink_within`], for a target that is slow for each rank and each layer.
pub(crate) fn shrink_slow_within<T>(
    time: Duration,
    interrupt: &Interrupt,
    program: &Program,
    failure: impl FnMut(&Program) -> Option<T>,
) -> Option<T> {
    let passes = [CHEAPENING_PASSES, PASSES].concat();
    run(Shrinker { passes, ..Shrinker::new(program.clone()) }, time, interrupt, failure)
}

fn run<T>(
    mut shrinker: Shrinker,
    time: Duration,
    interrupt: &Interrupt,
    mut failure: impl FnMut(&Program) -> Option<T>,
) -> Option<T> {
    let (start, mut smallest) = (Instant::now(), None);
    let is_over = || interrupt.is_raised() || start.elapsed() >= time;
    while let Some(candidate) = shrinker.propose(&is_over) {
        if let Some(found) = failure(&candidate) {
            smallest = Some(found);
            shrinker.accept(candidate);
        }
    }
    smallest
}

/// The search for a smaller program, one candidate at a time.
#[derive(Debug)]
pub(crate) struct Shrinker {
    best: Program,
    passes: Vec<Pass>,
    pass: usize,
    /// The edits of the current pass, once they are made, and how many of them are done with.
    edits: Option<Edits>,
    done: usize,
    /// The passes in a row that gained nothing.
    idle_passes: usize,
    tried: HashSet<String>,
}

/// The edits that one pass makes of the best program, and what a candidate is held to.
#[derive(Debug)]
struct Edits {
    programs: Vec<Program>,
    to_beat: Measure,
    misused: Vec<Op>,
    values_fit: bool,
}

impl Shrinker {
    pub fn new(program: Program) -> Self {
        Self {
            best: program,
            passes: PASSES.to_vec(),
            pass: 0,
            edits: None,
            done: 0,
            idle_passes: 0,
            tried: HashSet::new(),
        }
    }

    pub fn best(&self) -> &Program {
        &self.best
    }

    /// The next program to try. Proposing again without [`accept`](Self::accept) rejects it.
    pub fn propose(&mut self, is_over: &dyn Fn() -> bool) -> Option<Program> {
        while self.idle_passes <= self.passes.len()
            && self.tried.len() < MAX_CANDIDATES
            && !is_over()
        {
            let edits = self
                .edits
                .get_or_insert_with(|| Edits::new(&self.best, self.passes[self.pass], is_over));
            let Some(mut candidate) = edits.programs.get(self.done).cloned() else {
                self.pass = (self.pass + 1) % self.passes.len();
                (self.edits, self.done) = (None, 0);
                self.idle_passes += 1;
                continue;
            };
            self.done += 1;
            repair::drop_refused(&mut candidate, |statement| edits.misused.contains(&statement.op));
            if Measure::of(&candidate) < edits.to_beat
                && self.tried.insert(candidate.to_string())
                && (!edits.values_fit || values_fit(&candidate, is_over))
            {
                return Some(candidate);
            }
        }
        None
    }

    /// Goes on from the candidate last proposed, at the same place in the same pass.
    pub fn accept(&mut self, candidate: Program) {
        self.best = candidate;
        self.edits = None;
        self.done = self.done.saturating_sub(1);
        self.idle_passes = 0;
    }
}

impl Edits {
    fn new(best: &Program, pass: Pass, is_over: &dyn Fn() -> bool) -> Self {
        let mut misused = Vec::new();
        repair::first_refused(best, |statement, _| {
            if !misused.contains(&statement.op) {
                misused.push(statement.op);
            }
            true
        });
        let programs = pass(best);
        Self {
            programs,
            to_beat: Measure::of(best),
            misused,
            values_fit: values_fit(best, is_over),
        }
    }
}

/// Whether the indices are in range and each `expect` holds, which an edit of the data can break.
fn values_fit(program: &Program, is_over: &dyn Fn() -> bool) -> bool {
    let depends_on_values = program.statements().any(|statement| {
        let embeds = |value: &Expr| matches!(value, Expr::Layer(LayerKind::Embedding, _));
        matches!(statement.op, Op::Expect | Op::Embedding | Op::CrossEntropy)
            || statement.arguments.iter().any(|argument| embeds(&argument.value))
    });
    if !depends_on_values {
        return true;
    }
    let mut model = Evaluator::new(&program.mesh);
    let early =
        |(_, step): &(_, Option<Step<'_>>)| step.is_none_or(|step| step.index < EVALUATED_STEPS);
    program.schedule().take_while(early).all(|(statement, step)| {
        let Some(instruction) = statement.bind(step, 0).ok().filter(|_| !is_over()) else {
            return false;
        };
        match model.apply(&instruction) {
            Ok(_) => instruction.op != Op::Expect || model.expect(&instruction).is_ok(),
            Err(refusal) => refusal.cause != Cause::Index,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_candidate_follows_an_interrupt() {
        let program = Program::parse("mesh(dp=4)\nx = randn([7, 5])\ny = relu(x)").unwrap();
        let (interrupt, mut tried) = (Interrupt::default(), 0);
        shrink_within(Duration::MAX, &interrupt, &program, |_| {
            tried += 1;
            interrupt.raise();
            None::<()>
        });
        assert_eq!(tried, 1);
    }
}
