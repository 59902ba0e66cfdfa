//! Runs a loop without values, until it is known whether what the target holds is bounded.

use std::path::Path;
use std::sync::Arc;

use shardcheck_model::{CensusBound, Checker, Program, Repetition, Statement, Step};

use super::timeline::Timeline;
use super::{Session, Stop};
use crate::finding::Finding;
use crate::heap::Profiler;
use crate::oracle::bound;
use crate::oracle::steady::{History, SteadyState, Trend};
use crate::target::{Census, Measure, Request, Work};

/// Past a broken bound, the run goes on to this step, to measure the growth.
const STEPS_TO_MEASURE: u64 = 16;

/// How long a soak may be.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The steps to run, however early the state is steady.
    pub steps: u64,
    /// An open verdict doubles the run until it has reached this, if the shapes repeat.
    pub max_steps_repeating: u64,
    /// The same if they do not.
    pub max_steps_changing: u64,
    /// Growing shapes make each step dearer, so they also end the extension once the bytes that a
    /// rank held after each step add up to this.
    pub max_byte_steps: u64,
}

impl Budget {
    /// For a program that someone asked about. Its last window shows a leak of one block in 100 steps.
    pub fn thorough(program: &Program) -> Self {
        Self {
            steps: program.steps().max(256),
            max_steps_repeating: 2_000.max(program.steps().saturating_mul(2)),
            max_steps_changing: 16_000.max(program.steps().saturating_mul(2)),
            max_byte_steps: 1 << 32,
        }
    }

    /// For one of many generated programs.
    pub fn brief(program: &Program) -> Self {
        Self {
            steps: program.steps().max(8),
            max_steps_repeating: 2_000,
            max_steps_changing: 32,
            max_byte_steps: 1 << 20,
        }
    }
}

/// Profiles a soak up to the end of one of its windows.
#[derive(Clone, Copy)]
pub struct Profiling<'a> {
    pub until_step: u64,
    pub file: Option<&'a Path>,
}

/// A soak's state, which outlives the run however that ends.
pub struct Soak {
    pub history: History,
    /// Only a soak that will be reported keeps one.
    pub timeline: Option<Timeline>,
    pub repetition: Option<Repetition>,
    pub steps: u64,
    pub steady_state: Option<SteadyState>,
    /// The most that a rank held after the last step, and its bound.
    pub held: Census,
    pub bound: CensusBound,
    /// The bound after the first step, which does not depend on how long the run is.
    pub first_bound: CensusBound,
    budget: Budget,
    checker: Checker,
    /// The first broken bound.
    excess: Option<Box<Finding>>,
    byte_steps: u64,
}

impl Soak {
    pub fn new(program: &Program, budget: Budget) -> Self {
        let repetition = program.repetition();
        Self {
            history: History::new(repetition, program.mesh.ranks()),
            timeline: None,
            repetition,
            steps: 0,
            steady_state: None,
            held: Census::default(),
            bound: CensusBound::default(),
            first_bound: CensusBound::default(),
            budget,
            checker: Checker::new(&program.mesh),
            excess: None,
            byte_steps: 0,
        }
    }

    /// The step at which each window ends. All are whole periods, and one is the budget's `steps`.
    fn window_ends(&self) -> impl Iterator<Item = u64> + use<> {
        let period = self.repetition.map_or(1, |cycle| cycle.period);
        let periods = self.budget.steps.div_ceil(period);
        let halves = (1..=periods.ilog2()).rev().map(move |shift| periods >> shift);
        let doubles = std::iter::successors(Some(periods), |periods| periods.checked_mul(2));
        halves.chain(doubles).map(move |periods| periods.saturating_mul(period))
    }

    /// Runs until there is a verdict. Gives why there is none, if the budget ends first.
    pub fn run(
        &mut self,
        session: &mut Session<'_, '_>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Option<String>, Stop> {
        let verdict = self.judge_loop(session, progress);
        // A broken bound comes first, whatever went wrong after it.
        if let Some(excess) = self.excess.take() {
            return Err(session.conclude(excess));
        }
        let program = session.program;
        let open = verdict?;
        // The statements after the loop may rely on its count.
        if self.steps == program.steps() {
            self.statements(session, &program.after, None)?;
        }
        self.excess.take().map_or(Ok(open), |excess| Err(session.conclude(excess)))
    }

    fn judge_loop(
        &mut self,
        session: &mut Session<'_, '_>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Option<String>, Stop> {
        let program = session.program;
        self.statements(session, &program.before, None)?;
        self.timeline.iter_mut().for_each(Timeline::start);
        let mut reason = "there are too few steps";
        for end in self.window_ends() {
            while self.steps < end {
                if self.steps >= program.steps() && self.is_too_dear() {
                    return Ok(Some(format!(
                        "{reason} after {} steps of growing shapes",
                        self.steps
                    )));
                }
                match self.step(session) {
                    Err(Stop::Invalid(mistake)) if self.steps >= program.steps() => {
                        let why = mistake.message;
                        return Ok(Some(format!(
                            "{reason}, and the loop cannot be extended: {why}"
                        )));
                    }
                    result => result?,
                }
                progress(self.steps);
            }
            self.history.close_window();
            self.timeline.iter_mut().for_each(Timeline::close_window);
            match self.history.trend() {
                _ if self.excess.is_some() && end >= STEPS_TO_MEASURE => return Ok(None),
                Trend::Leaking(finding) => return Err(session.conclude(finding)),
                Trend::Steady(state) if end >= self.budget.steps => {
                    self.steady_state = Some(state);
                    return Ok(None);
                }
                Trend::Steady(_) => {}
                Trend::Open(why) => reason = why,
            }
            if end >= self.budget.steps.max(self.max_steps()) {
                break;
            }
        }
        Ok(Some(format!("{reason} after {} steps", self.steps)))
    }

    fn max_steps(&self) -> u64 {
        match self.repetition {
            Some(cycle) => {
                self.budget.max_steps_repeating.max(cycle.first_step + 32 * cycle.period)
            }
            None => self.budget.max_steps_changing,
        }
    }

    fn is_too_dear(&self) -> bool {
        self.repetition.is_none() && self.byte_steps > self.budget.max_byte_steps
    }

    /// Runs the same steps as [`run`](Self::run) under dhat, with no verdict. The profile ends while
    /// the ranks still hold everything.
    pub fn profile(
        &mut self,
        session: &mut Session<'_, '_>,
        profiling: Profiling<'_>,
    ) -> Result<(), Stop> {
        let _profiler = Profiler::start(profiling.file);
        self.statements(session, &session.program.before, None)?;
        for end in self.window_ends().take_while(|&end| end <= profiling.until_step) {
            while self.steps < end {
                self.step(session)?;
            }
            self.history.close_window();
        }
        Ok(())
    }

    fn step(&mut self, session: &mut Session<'_, '_>) -> Result<(), Stop> {
        let program = session.program;
        self.statements(session, program.body(), program.step(self.steps))?;
        self.steps += 1;
        self.byte_steps += self.held[Measure::BytesInUse] as u64;
        Ok(())
    }

    fn statements<'a>(
        &mut self,
        session: &mut Session<'a, '_>,
        statements: &'a [Statement],
        step: Option<Step<'_>>,
    ) -> Result<(), Stop> {
        let program = session.program;
        for (at, statement) in statements.iter().enumerate() {
            let instruction = session.bind(statement, step)?;
            let completes = step.filter(|_| at + 1 == statements.len()).map(|step| step.index + 1);
            let wants_fingerprint =
                completes.is_some_and(|steps| self.history.wants_fingerprint(steps));
            let request = Request { wants_fingerprint, ..Request::default() };
            let response = match self.checker.apply(&instruction) {
                Ok(()) => {
                    let work = vec![Work::new(instruction, &program.mesh)?];
                    session.execute(&Arc::new(Request { work, ..request }))?
                }
                Err(mistake) => session.attempt(instruction, mistake, request)?,
            };
            let bound = self.checker.census_bound(&program.limits);
            if let Some(steps) = completes {
                self.history.record(steps, response);
                self.timeline.iter_mut().for_each(|each| each.record(steps, response, &bound));
                let censuses = response.replies.iter().map(|reply| reply.census);
                self.held = censuses.fold(Census::default(), Census::max);
                self.bound = bound;
                if steps == 1 {
                    self.first_bound = bound;
                }
            }
            if self.excess.is_none() {
                let excess = bound::check(&bound, &response.replies).err();
                self.excess = excess.map(|finding| session.locate(finding));
            }
        }
        Ok(())
    }
}
