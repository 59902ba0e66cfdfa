//! Schedules the ops on the worker threads: each op once, and then always the one that has had the
//! least time.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use shardcheck_report::base::interrupt::Interrupt;
use shardcheck_verify::seed::derive_seed;

use super::case::Case;
use super::choose::Chooser;
use super::database::Database;
use super::results::{Cell, Ops, Row};
use super::runner::{Halt, Outcome};

/// After the first round, an op runs this many cases in a row, which keeps PyTorch's caches warm.
const TURN_CASES: u64 = 4;
/// An op with this many cases and no result probably has no sharding rule, and gets less time.
const UNSUPPORTED_CASES: u64 = 6;
const UNSUPPORTED_COST: f64 = 16.0;
/// An op that the user's job runs gets this many times the others' time.
const FAVOURED_SHARE: f64 = 8.0;

pub struct Sweep<'a> {
    pub database: Database<'a>,
    pub interrupt: &'a Interrupt,
    pub seed: u64,
    pub deadline: Option<Instant>,
    /// The most cases of one op.
    pub most_cases: u64,
    pub progress: &'a (dyn Fn(u64) + Sync),
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    ops: Vec<Op>,
    cases: u64,
    refusals: BTreeMap<String, u64>,
    /// The first wrong case of each op and form, for other ops to try.
    failures: Vec<Case>,
    halt: Option<Halt>,
}

struct Op {
    row: Row,
    /// Whether a worker is running the op, or it has no more cases.
    is_taken: bool,
    is_favoured: bool,
    chooser: Option<Chooser>,
    /// The number of cases so far, including those that plain PyTorch rejected.
    drawn: u64,
    spent: Duration,
}

/// A case's outcome, and the time spent on confirming and shrinking it, which is not charged to the op.
pub type Examined = (Outcome, Duration);

/// The results, the refusals by reason, and why the sweep stopped early, if it did.
pub type Finished = (Ops, BTreeMap<String, u64>, Option<Halt>);

impl Op {
    fn cost(&self) -> f64 {
        let seems_unsupported = !self.row.is_checked() && self.drawn >= UNSUPPORTED_CASES;
        let weight = if seems_unsupported { UNSUPPORTED_COST } else { 1.0 };
        weight * self.spent.as_secs_f64() / if self.is_favoured { FAVOURED_SHARE } else { 1.0 }
    }
}

impl<'a> Sweep<'a> {
    /// A sweep of the ops with these names. The favoured ones run first and get more time.
    pub fn new(
        database: Database<'a>,
        interrupt: &'a Interrupt,
        names: Vec<String>,
        is_favoured: impl Fn(&str) -> bool,
    ) -> Self {
        let op = |name: String| Op {
            is_favoured: is_favoured(&name),
            row: Row::new(name),
            is_taken: false,
            chooser: None,
            drawn: 0,
            spent: Duration::ZERO,
        };
        let state =
            Mutex::new(State { ops: names.into_iter().map(op).collect(), ..State::default() });
        Self {
            database,
            interrupt,
            seed: 0,
            deadline: None,
            most_cases: u64::MAX,
            progress: &|_| {},
            state,
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_over(&self) -> bool {
        let is_late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        is_late || self.interrupt.is_raised() || self.state().halt.is_some()
    }

    /// Runs cases on `jobs` threads. Each thread calls `examiner` once, for the function that runs its
    /// cases.
    pub fn run<E>(&self, jobs: usize, examiner: impl Fn() -> E + Sync)
    where
        E: FnMut(&str, &Case) -> Result<Examined, Halt>,
    {
        let job = || {
            let mut examine = examiner();
            while !self.is_over()
                && let Some(at) = self.take()
            {
                if let Err(halt) = self.turn(at, &mut examine) {
                    self.state().halt.get_or_insert(halt);
                }
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..jobs {
                if let Err(error) = std::thread::Builder::new().spawn_scoped(scope, job) {
                    self.state().halt = Some(format!("cannot start a job: {error}"));
                }
            }
            job();
        });
    }

    fn take(&self) -> Option<usize> {
        let ops = &mut self.state().ops;
        // Ties are broken by the seed, or a short sweep would always see the same start of the
        // database.
        let order =
            |at: usize, op: &Op| (op.cost(), !op.is_favoured, derive_seed(self.seed, at as u64));
        let free = ops.iter_mut().enumerate().filter(|(_, op)| !op.is_taken);
        let (at, op) = free.min_by(|a, b| {
            order(a.0, a.1).partial_cmp(&order(b.0, b.1)).expect("costs are numbers")
        })?;
        op.is_taken = true;
        Some(at)
    }

    fn turn(
        &self,
        at: usize,
        examine: &mut impl FnMut(&str, &Case) -> Result<Examined, Halt>,
    ) -> Result<(), Halt> {
        let (name, drawn, chooser) = {
            let op = &mut self.state().ops[at];
            (op.row.name.clone(), op.drawn, op.chooser.take())
        };
        let Some(mut chooser) =
            chooser.map_or_else(|| self.open(at, &name), |chooser| Ok(Some(chooser)))?
        else {
            return Ok(());
        };
        let cases = if drawn == 0 { 1 } else { TURN_CASES.min(self.most_cases - drawn) };
        for turn in (0..cases).take_while(|_| !self.is_over()) {
            // Half of an op's cases stay its own, however many other ops fail. A number of cases is the
            // same on every run, so it takes nothing from the others.
            let follows = drawn > 0 && turn % 2 == 0 && self.most_cases == u64::MAX;
            let like = follows.then(|| chooser.like_next_of(&self.state().failures)).flatten();
            let (is_own, start) = (like.is_none(), Instant::now());
            let case = like.unwrap_or_else(|| chooser.next());
            let (outcome, triage_time) = examine(&name, &case)?;
            let mut state = self.state();
            let is_alike = |earlier: &Case| (earlier.op(), earlier.form) == (case.op(), case.form);
            if is_own
                && matches!(outcome, Outcome::Wrong(_))
                && !state.failures.iter().any(is_alike)
            {
                state.failures.push(case.clone());
            }
            state.record(at, &case, outcome, start.elapsed().saturating_sub(triage_time));
            (self.progress)(state.cases);
        }
        let op = &mut self.state().ops[at];
        (op.chooser, op.is_taken) = (Some(chooser), op.drawn >= self.most_cases);
        Ok(())
    }

    fn open(&self, at: usize, name: &str) -> Result<Option<Chooser>, Halt> {
        let seed = derive_seed(self.seed, rustc_hash::FxBuildHasher.hash_one(name));
        let found = self.database.samples(name, seed)?;
        let chooser = Chooser::new(found.samples, seed);
        self.state().ops[at].row.note = chooser.is_none().then_some(found.lack);
        Ok(chooser)
    }

    pub fn finish(self, unconfirmed: u64) -> Finished {
        let State { ops, refusals, halt, .. } = std::mem::take(&mut *self.state());
        let halt = self.interrupt.is_raised().then(|| "interrupted".to_owned()).or(halt);
        (
            Ops::new(self.seed, ops.into_iter().map(|op| op.row).collect(), unconfirmed),
            refusals,
            halt,
        )
    }
}

impl State {
    fn record(&mut self, at: usize, case: &Case, outcome: Outcome, time: Duration) {
        let op = &mut self.ops[at];
        op.drawn += 1;
        // Invalid cases cost an op nothing at first, so that it keeps its place until it has had a
        // valid one.
        let is_first = matches!(outcome, Outcome::Invalid(_))
            && op.row.cells.is_empty()
            && op.drawn < UNSUPPORTED_CASES;
        op.spent += if is_first { Duration::ZERO } else { time };
        let mut inputs = case.inputs();
        let cell = match outcome {
            Outcome::Invalid(_) => return,
            Outcome::Unjudged => return op.row.cases.unjudged += 1,
            Outcome::Right => Cell::Right,
            Outcome::Wrong(wrong) => {
                inputs.retain(|input| !wrong.needless.contains(input));
                Cell::Wrong
            }
            Outcome::Refused(refusal) => {
                *self.refusals.entry(refusal.reason.clone()).or_default() += 1;
                op.row.note.get_or_insert(refusal.reason);
                Cell::Refused
            }
        };
        self.cases += 1;
        op.row.add(&inputs, cell);
    }
}
