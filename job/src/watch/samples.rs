//! A machine's folder of samples: `job.json`, and a file of JSON lines for each process.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::epochs::Epoch;
use super::replicas::ReplicaSample;
use super::results::{Unit, Watched};
use crate::folder::{self, unreadable};
use shardcheck_report::ReportError;
use shardcheck_report::growth::{Counts, Explanation, visible_period};

const VERSION: u32 = 1;

pub type Machine = crate::run::Machine<Watched, Process>;

#[derive(Deserialize)]
pub struct Identity {
    version: u32,
    pub unit: Unit,
    pub pid: u32,
    pub rank: Option<u32>,
    /// The job's world size.
    pub ranks: Option<u32>,
    pub worker: Option<u32>,
    pub torch: Option<String>,
}

pub struct Process {
    pub path: PathBuf,
    pub identity: Identity,
    pub samples: Vec<(u64, Counts)>,
    /// The last window in which allocations were traced, with its numbers of steps.
    pub traced: Option<([u64; 2], Explanation)>,
    /// The containers that grew in the last half of the run, with that half's number of steps.
    pub held: Option<(u64, Explanation)>,
    /// The lines under which native code allocated, in bytes per step.
    pub native: Option<Explanation>,
    pub filling: Vec<(u64, Filling)>,
    pub replicas: Vec<ReplicaSample>,
    pub epochs: Vec<Epoch>,
    /// Why the probe gave up.
    pub problem: Option<String>,
}

/// How full the bounded caches and buffers of a healthy job are.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Filling {
    /// The number of different input shapes so far.
    pub shapes: u64,
    /// The share of the flight recorder that is in use, or 1 if it is off.
    pub ring: f64,
}

impl Unit {
    /// The fewest steps for a verdict. With fewer, a warm-up looks like a leak.
    fn fewest(self) -> u64 {
        if self == Self::Second { 5 } else { 16 }
    }
}

impl Process {
    pub fn last_step(&self) -> u64 {
        self.samples.last().map_or(0, |last| last.0)
    }

    /// Whether the process has enough samples for a verdict.
    pub fn has_enough_samples(&self) -> bool {
        let steps: Vec<_> = self.samples.iter().map(|(step, _)| *step).collect();
        self.last_step() >= self.identity.unit.fewest() && visible_period(&steps).is_some()
    }

    /// The latest walk, with the steps that its sites and its other figures cover.
    pub fn walk(&self) -> Option<([u64; 2], &Explanation)> {
        let held = self.held.iter().map(|(steps, walk)| ([*steps; 2], walk));
        held.chain(self.traced.iter().map(|(steps, walk)| (*steps, walk)))
            .max_by_key(|(_, walk)| walk.step)
    }
}

/// A line, as `sampler.py` writes it.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Record {
    Process(Identity),
    Counts(u64, Counts),
    Traced([u64; 2], Explanation),
    Held(u64, Explanation),
    Native(Explanation),
    Filling(u64, Filling),
    /// The earlier samples included uncollected garbage, and must be discarded.
    Garbage(#[expect(dead_code, reason = "it is for people")] u64),
    Replicas(ReplicaSample),
    Epoch(Epoch),
    Problem(String),
}

/// Reads one process's journal.
pub fn process(path: &Path) -> Result<Option<Process>, ReportError> {
    let mut records = folder::read_lines(path)?.into_iter();
    let identity = match records.next() {
        None => return Ok(None),
        Some(Record::Process(identity)) if identity.version == VERSION => identity,
        Some(_) => {
            return Err(unreadable(path, format!("it holds no samples of version {VERSION}")));
        }
    };
    let (samples, traced, held, native, filling, replicas, epochs, problem) = Default::default();
    let mut process = Process {
        path: path.to_owned(),
        identity,
        samples,
        traced,
        held,
        native,
        filling,
        replicas,
        epochs,
        problem,
    };
    for record in records {
        match record {
            Record::Counts(step, counts)
                if process.samples.last().is_none_or(|last| last.0 < step) =>
            {
                process.samples.push((step, counts));
            }
            Record::Traced(steps, explanation) if !steps.contains(&0) => {
                process.traced = Some((steps, explanation))
            }
            Record::Held(steps @ 1.., explanation) => process.held = Some((steps, explanation)),
            Record::Native(explanation) => process.native = Some(explanation),
            Record::Filling(step, filling) => process.filling.push((step, filling)),
            Record::Replicas(sample) => process.replicas.push(sample),
            Record::Epoch(epoch) => process.epochs.push(epoch),
            Record::Garbage(_) => process.samples.clear(),
            Record::Problem(problem) => process.problem = Some(problem),
            _ => {}
        }
    }
    Ok(Some(process))
}
