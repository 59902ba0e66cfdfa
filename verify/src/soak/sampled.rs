//! The gauge for a target whose memory can only be sampled, until it is flat or a cutoff is met.

use std::sync::Arc;

use shardcheck_model::Program;
use shardcheck_report::growth::{
    Account, Balance, Counts, Explanation, Measured, PythonMemory, Trend,
};

use super::{Gauge, Reading};
use crate::contract::{Probe, Reply, Request};
use crate::run::{Session, Stop};

/// A run has this many samples in its first length, and half as many in each doubling.
const SAMPLES: u64 = 8;
const QUICK_STEPS: u64 = 16;
const FEWEST_STEPS: u64 = 64;
/// Growth by this much ends a run before the cutoff of steps. A cached spec has a few references.
const CUTOFFS: [(Account, i64); 2] = [(Account::Specs, 5_000), (Account::SpecReferences, 50_000)];
const FEWEST_TRACED_STEPS: u64 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// A few steps in fresh processes. A failure is only a suspicion.
    Quick,
    /// A few steps in reused processes.
    QuickInReused,
    /// As many steps as a verdict takes, up to the target's cutoff.
    ToCutoff,
}

/// What is due at the next reading.
#[derive(Clone, Copy)]
enum Due {
    Start,
    Sample,
    /// The start of the traced window that explains the growth.
    Mark,
    /// The end of that window.
    Finish,
}

pub struct SampledGauge {
    depth: Depth,
    cutoff_steps: u64,
    period: u64,
    /// The steps after which the samples are next judged.
    length: u64,
    due: Due,
    /// The samples of each rank, each with its step.
    samples: Vec<Vec<(u64, Counts)>>,
    /// The explanation from the rank with the most growth, and the steps that its sites and its
    /// counts cover.
    explanation: Option<(Explanation, [u64; 2])>,
}

fn period(program: &Program) -> u64 {
    program.repetition().map_or(1, |cycle| cycle.period.max(cycle.first_step))
}

/// Whether a quick check of the loop takes few steps.
pub fn is_quick(program: &Program) -> bool {
    SAMPLES * period(program) <= 2 * QUICK_STEPS
}

/// Whether more steps are needed. Sizes move in jumps, so only their steady growth means anything,
/// and more steps lift that out of the noise.
fn is_open(memory: &PythonMemory) -> bool {
    let rises = |balance: &Balance| {
        balance.trend != Trend::Flat
            && (!balance.account.is_size() || balance.trend == Trend::Growing)
    };
    memory.accounts.iter().any(rises) || memory.creeping().is_some()
}

impl Gauge for SampledGauge {
    fn read(&mut self, steps: u64, session: &mut Session<'_, '_>) -> Result<Reading, Stop> {
        const TOO_FEW_STEPS: &str = "there are too few steps";
        let (lead, traced) = (2 * self.period, FEWEST_TRACED_STEPS.next_multiple_of(self.period));
        match self.due {
            Due::Start => self.due = Due::Sample,
            Due::Sample => {
                let kind = if self.depth == Depth::ToCutoff { Probe::Survey } else { Probe::Count };
                for (samples, reply) in self.samples.iter_mut().zip(probe(session, kind)?) {
                    samples.extend(reply.counts.take().map(|counts| (steps, *counts)));
                }
            }
            Due::Mark => {
                probe(session, Probe::Mark)?;
                self.due = Due::Finish;
                return Ok(Reading::RunTo(steps + traced, TOO_FEW_STEPS));
            }
            Due::Finish => {
                let found = probe(session, Probe::Finish)?[self.worst_rank().0].explanation.take();
                self.explanation = found.map(|found| (*found, [traced, lead + traced]));
                return Ok(Reading::Settled);
            }
        }
        if steps >= self.length {
            let (memory, cutoff) = (self.worst_rank().1, self.cutoff_steps);
            let is_cut_off = steps >= cutoff || has_grown_enough(&memory);
            if self.depth != Depth::ToCutoff || !is_open(&memory) {
                return Ok(Reading::Settled);
            } else if is_cut_off && memory.growing().next().is_none() {
                let reason = match memory.creeping().map(Account::name) {
                    Some(name) => format!(
                        "the rise of {name} is steady, but too small to judge after {steps} steps"
                    ),
                    None => format!("growth has slowed but not stopped after {steps} steps"),
                };
                return Ok(Reading::Open(reason));
            } else if is_cut_off {
                probe(session, Probe::Begin)?;
                self.due = Due::Mark;
                return Ok(Reading::RunTo(steps + lead, TOO_FEW_STEPS));
            }
            // The last doubling would overshoot a cutoff by much.
            self.length = if 3 * steps > cutoff { cutoff } else { 2 * steps };
        }
        let stride = self.length.div_ceil(SAMPLES * self.period) * self.period;
        Ok(Reading::RunTo(
            self.length.next_multiple_of(self.period).min(steps + stride),
            TOO_FEW_STEPS,
        ))
    }
}

impl SampledGauge {
    pub fn new(program: &Program, depth: Depth, cutoff_steps: u64) -> Self {
        let length =
            if depth != Depth::ToCutoff { QUICK_STEPS } else { program.steps().max(FEWEST_STEPS) };
        let (period, samples) = (period(program), vec![Vec::new(); program.mesh.ranks()]);
        Self { depth, cutoff_steps, period, length, due: Due::Start, samples, explanation: None }
    }

    fn worst_rank(&self) -> (usize, PythonMemory) {
        let ranks = self.samples.iter().map(|samples| PythonMemory::of(samples)).enumerate().rev();
        ranks
            .max_by_key(|(_, memory)| (memory.growing().count(), is_open(memory)))
            .unwrap_or_default()
    }

    /// The first sample after which the specs and their references never rose.
    pub fn flat_from(&self) -> u64 {
        let held = |counts: &Counts| CUTOFFS.map(|(account, _)| counts.get(&account).copied());
        let pairs = self.samples.iter().flat_map(|samples| samples.windows(2));
        let rises = pairs.filter(|pair| held(&pair[1].1) > held(&pair[0].1)).map(|pair| pair[1].0);
        rises.chain(self.samples[0].first().map(|first| first.0)).max().unwrap_or(0)
    }

    pub fn measured(&self) -> Measured {
        let (_, memory) = self.worst_rank();
        let resident = memory.rate(Account::Resident).max(memory.rate(Account::Malloc));
        let mut measured = memory.measured(resident);
        if let Some((explanation, steps)) = &self.explanation {
            explanation.add_to(&mut measured, *steps);
            let traced = measured.sites.iter().map(|site| site.bytes_per_step).sum::<f64>();
            measured
                .growth_per_step
                .iter_mut()
                .for_each(|growth| growth.heap_bytes = Some(resident.max(traced)));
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
