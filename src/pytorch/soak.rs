//! Runs a loop without values, and counts what the ranks hold, until that is flat or a cutoff is met.

use std::collections::HashSet;
use std::sync::Arc;

use shardcheck_model::{Checker, Family, Program, Statement, Step};

use super::TorchJudge;
use crate::finding::{Finding, Kind};
use crate::memory::{Account, Counts, Explanation, PythonMemory, Trend};
use crate::runner::{Launch, Session, Stop};
use crate::target::torch::Processes;
use crate::target::{Probe, Reply, Request};
use crate::verifier::Judge;
use crate::{LeakOutcome, Measured, SteadyState, Verdict};

/// A run has this many samples in its first length, and half as many in each doubling.
const SAMPLES: u64 = 8;
const GLANCE_STEPS: u64 = 16;
const FEWEST_STEPS: u64 = 64;
/// Growth by this much ends a run before the cutoff of steps. A cached spec has a few references.
const CUTOFFS: [(Account, i64); 2] = [(Account::Specs, 5_000), (Account::SpecReferences, 50_000)];
const FEWEST_TRACED_STEPS: u64 = 8;
/// Numbers count as ever new if none of this many steps has those of another.
const NOVEL_STEPS: u64 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// A few steps. A failure is a mere suspicion.
    Glance,
    ToCutoff,
}

struct Soak {
    checker: Checker,
    steps: u64,
    period: u64,
    /// For each rank.
    samples: Vec<Vec<(u64, Counts)>>,
    /// Of the rank with the most growth, and the steps that it covers.
    explanation: Option<(Explanation, [u64; 2])>,
}

fn period(program: &Program) -> u64 {
    program.repetition().map_or(1, |cycle| cycle.period.max(cycle.first_step))
}

/// Whether a glance at the loop takes few steps.
pub fn is_quick(program: &Program) -> bool {
    SAMPLES * period(program) <= 2 * GLANCE_STEPS
}

/// What is new in every step, and so fills any cache that has it in its keys.
pub fn what_changes(program: &Program) -> Option<&'static str> {
    let is_novel = |statement: &Statement| {
        let bound = |index| statement.bind(program.step(index), 0).ok();
        let arguments = (0..NOVEL_STEPS).filter_map(bound).map(|instruction| {
            format!("{:?}", instruction.arguments().map(|(_, value)| value).collect::<Vec<_>>())
        });
        arguments.collect::<HashSet<_>>().len() as u64 == NOVEL_STEPS
    };
    if program.repeat.is_some() && program.repetition().is_none() {
        return Some("changing-shapes");
    }
    let mut work = program.body().iter().filter(|each| each.op.family() != Family::Create);
    work.any(is_novel).then_some("changing-numbers")
}

impl TorchJudge<'_> {
    pub(super) fn soak(
        self,
        program: &Program,
        depth: Depth,
        progress: &(dyn Fn(u64) + Sync),
    ) -> LeakOutcome {
        let mut soak = Soak {
            checker: Checker::new(&program.mesh),
            steps: 0,
            period: period(program),
            samples: vec![Vec::new(); program.mesh.ranks()],
            explanation: None,
        };
        let launch = Launch::new(program, self.0);
        let result =
            launch.run(&mut self.target(Processes::Fresh), |it| soak.run(it, depth, progress));
        let mut measured = soak.measured();
        let verdict = match (result, &measured.python) {
            (Err(stop), _) => self.blame(program, stop),
            (Ok((Some(open), _)), _) => Verdict::Unchecked(open),
            (Ok(_), Some(memory)) if let Some(first) = memory.growing().next() => {
                let topic = [first.account.name()].into_iter().chain(what_changes(program));
                let message = format!(
                    "the growth of {} has not slowed after {} steps",
                    first.account.name(),
                    measured.steps
                );
                let mut finding =
                    Finding::new(Kind::Leak, message).about(&topic.collect::<Vec<_>>().join(" "));
                finding.describe_growth(&measured);
                Verdict::Fail(finding)
            }
            (Ok(_), _) => {
                measured.steady_state = Some(SteadyState::LevelsOff { step: soak.flat_from() });
                Verdict::Pass
            }
        };
        LeakOutcome { verdict, measured }
    }
}

/// Resident memory moves in jumps, so only its steady growth means anything.
fn is_open(memory: &PythonMemory) -> bool {
    memory
        .accounts
        .iter()
        .any(|it| it.trend != Trend::Flat && (!it.account.is_size() || it.trend == Trend::Growing))
}

impl Soak {
    /// Gives why there is no verdict, if there is none.
    fn run(
        &mut self,
        session: &mut Session<'_, '_>,
        depth: Depth,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Option<String>, Stop> {
        let (program, cutoff) = (session.program, session.options.torch.cutoff_steps);
        self.statements(session, &program.before, None)?;
        let mut length =
            if depth == Depth::Glance { GLANCE_STEPS } else { program.steps().max(FEWEST_STEPS) };
        loop {
            let stride = length.div_ceil(SAMPLES * self.period) * self.period;
            while self.steps < length {
                match self.advance(
                    session,
                    length.next_multiple_of(self.period).min(self.steps + stride),
                    progress,
                ) {
                    Err(Stop::Invalid(mistake)) if self.steps >= program.steps() => {
                        return Ok(Some(format!(
                            "the loop cannot be extended: {}",
                            mistake.message
                        )));
                    }
                    result => result?,
                }
                let replies = probe(session, Probe::Count)?;
                for (samples, reply) in self.samples.iter_mut().zip(replies) {
                    samples.extend(reply.counts.take().map(|counts| (self.steps, counts)));
                }
            }
            let (rank, memory) = self.worst_rank();
            let is_cut_off = self.steps >= cutoff || has_grown_enough(&memory);
            if depth == Depth::Glance || !is_open(&memory) {
                return Ok(None);
            } else if is_cut_off && memory.growing().next().is_none() {
                return Ok(Some(format!(
                    "growth has slowed but not stopped after {} steps",
                    self.steps
                )));
            } else if is_cut_off {
                return self.explain(session, rank).map(|()| None);
            }
            // The last doubling would overshoot a cutoff by much.
            length = if 3 * self.steps > cutoff { cutoff } else { 2 * self.steps };
        }
    }

    fn explain(&mut self, session: &mut Session<'_, '_>, rank: usize) -> Result<(), Stop> {
        let (lead, traced) = (2 * self.period, FEWEST_TRACED_STEPS.next_multiple_of(self.period));
        probe(session, Probe::Begin)?;
        self.advance(session, self.steps + lead, &|_| {})?;
        probe(session, Probe::Mark)?;
        self.advance(session, self.steps + traced, &|_| {})?;
        let explanation = probe(session, Probe::Finish)?[rank].explanation.take();
        self.explanation = explanation.map(|explanation| (*explanation, [traced, lead + traced]));
        Ok(())
    }

    fn advance(
        &mut self,
        session: &mut Session<'_, '_>,
        to: u64,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<(), Stop> {
        let program = session.program;
        while self.steps < to {
            self.statements(session, program.body(), program.step(self.steps))?;
            self.steps += 1;
            progress(self.steps);
        }
        Ok(())
    }

    fn statements<'a>(
        &mut self,
        session: &mut Session<'a, '_>,
        statements: &'a [Statement],
        step: Option<Step<'_>>,
    ) -> Result<(), Stop> {
        for statement in statements {
            let work = vec![session.prepare(&mut self.checker, statement, step)?];
            session.execute(&Arc::new(Request { work, ..Request::default() }))?;
        }
        Ok(())
    }

    fn worst_rank(&self) -> (usize, PythonMemory) {
        let ranks = self.samples.iter().map(|samples| PythonMemory::of(samples)).enumerate().rev();
        ranks
            .max_by_key(|(_, memory)| (memory.growing().count(), is_open(memory)))
            .unwrap_or_default()
    }

    /// The first sample after which the specs and their references never rose.
    fn flat_from(&self) -> u64 {
        let held = |counts: &Counts| CUTOFFS.map(|(account, _)| counts.get(&account).copied());
        let pairs = self.samples.iter().flat_map(|samples| samples.windows(2));
        let rises = pairs.filter(|pair| held(&pair[1].1) > held(&pair[0].1)).map(|pair| pair[1].0);
        rises.chain(self.samples[0].first().map(|first| first.0)).max().unwrap_or(0)
    }

    fn measured(&self) -> Measured {
        let (_, memory) = self.worst_rank();
        let resident = memory.rate(Account::Resident);
        let mut measured = memory.measured(resident);
        if let Some((explanation, steps)) = &self.explanation {
            explanation.add_to(&mut measured, *steps);
            let traced = measured.sites.iter().map(|site| site.bytes_per_step).sum::<f64>();
            measured
                .growth_per_step
                .iter_mut()
                .for_each(|it| it.heap_bytes = Some(resident.max(traced)));
        }
        measured
    }
}

fn probe<'s>(session: &'s mut Session<'_, '_>, probe: Probe) -> Result<&'s mut [Reply], Stop> {
    let request = Request { probe: Some(probe), ..Request::default() };
    Ok(&mut session.execute(&Arc::new(request))?.replies)
}

fn has_grown_enough(memory: &PythonMemory) -> bool {
    memory.growing().any(|balance| {
        let rise = balance.values[balance.values.len() - 1] - balance.values[0];
        CUTOFFS.iter().any(|&(account, most)| account == balance.account && rise >= most)
    })
}
