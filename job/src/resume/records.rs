//! The records of one run: for each machine `job.json`, and a file of JSON lines for each rank.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::results::Resumed;
use crate::folder::{self, unreadable};
use crate::run;
use crate::sketch::{LocalShard, Sketch};
use shardcheck_report::{ReportError, SourceLine};

const VERSION: u32 = 1;

pub type Machine = run::Machine<Resumed, Rank>;

/// One run, on all its machines.
pub struct Recorded {
    pub machines: Vec<Machine>,
    /// The files of the first run's checkpoints that it read.
    pub loads: Vec<Load>,
    pub refusals: Vec<Refusal>,
}

#[derive(Deserialize)]
pub struct Load {
    pub path: String,
    pub lines: Vec<SourceLine>,
}

/// What the job was kept from doing to an older checkpoint.
#[derive(Deserialize)]
pub struct Refusal {
    pub path: String,
    pub verb: String,
}

pub struct Rank {
    pub process: Process,
    pub calls: Vec<Call>,
    pub saves: Vec<Save>,
    /// The step of the first save, once the ranks have agreed on it.
    pub saved_after: Option<u64>,
    /// The optimizer's count of steps, if it had state before the run's first step.
    pub resumed_from: Option<f64>,
}

#[derive(Deserialize)]
pub struct Process {
    version: u32,
    pub rank: u32,
    pub ranks: u32,
    pub torch: String,
}

#[derive(Deserialize)]
pub struct Save {
    /// The number of steps before it.
    pub step: u64,
    pub path: Option<String>,
    pub lines: Vec<SourceLine>,
}

/// One call of `optimizer.step()`, just before it changes anything. A step has one for each optimizer.
#[derive(Deserialize)]
pub struct Call {
    /// Counted from the start of this run.
    pub step: u64,
    /// Seconds since 1970.
    pub at: f64,
    pub optimizer: String,
    /// The numbers of each parameter group.
    pub settings: Vec<BTreeMap<String, Option<f64>>>,
    /// The inputs of each forward since the last call.
    pub batches: Vec<Batch>,
    /// Present in the first steps, and after a save.
    pub state: Option<State>,
}

#[derive(Deserialize)]
pub struct Batch {
    /// A hash of the shapes and the integers, and a sketch of the floats.
    pub exact: String,
    pub floats: Option<Sketch>,
    /// A hash of each sample.
    pub rows: Vec<String>,
}

#[derive(Deserialize)]
pub struct State {
    pub tensors: Vec<Tensor>,
    /// The optimizer's own count of steps.
    pub count: f64,
    pub schedules: Vec<Schedule>,
    pub scales: BTreeMap<String, Option<f64>>,
    /// A hash of each generator's state: after the last call, at the first forward, and at this call.
    pub random: [BTreeMap<String, String>; 3],
    /// The relative size of the rounding in the forward.
    pub amplitude: f64,
}

#[derive(Deserialize)]
pub struct Tensor {
    pub kind: TensorKind,
    pub name: String,
    /// For an optimizer's state, its key.
    pub state: String,
    pub shape: Vec<u64>,
    pub epsilon: f64,
    pub piece: LocalShard,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TensorKind {
    Weight,
    Buffer,
    State,
    Gradient,
}

#[derive(Deserialize)]
pub struct Schedule {
    pub name: String,
    /// The scheduler's `last_epoch`.
    pub position: f64,
    /// Sums of the rates that it will give.
    pub forecast: Option<Vec<Option<f64>>>,
}

/// A line, as `recorder.py` writes it.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Record {
    Process(Process),
    Call(Call),
    Save(Save),
    Saved(u64),
    Resumed(f64),
}

fn rank(path: &Path) -> Result<Option<Rank>, ReportError> {
    let mut records = folder::read_lines(path)?.into_iter();
    let process = match records.next() {
        None => return Ok(None),
        Some(Record::Process(process)) if process.version == VERSION => process,
        Some(_) => return Err(unreadable(path, format!("it is no run of version {VERSION}"))),
    };
    let mut rank = Rank {
        process,
        calls: Vec::new(),
        saves: Vec::new(),
        saved_after: None,
        resumed_from: None,
    };
    for record in records {
        match record {
            Record::Call(call) => rank.calls.push(call),
            Record::Save(save) => rank.saves.push(save),
            Record::Saved(step) => rank.saved_after = Some(step),
            Record::Resumed(count) => rank.resumed_from = Some(count),
            Record::Process(_) => return Err(unreadable(path, "it holds two processes")),
        }
    }
    Ok(Some(rank))
}

impl Recorded {
    pub fn read(folders: &[PathBuf]) -> Result<Self, ReportError> {
        let files = |extension| folders.iter().flat_map(move |each| folder::files(each, extension));
        let loads: Result<Vec<Vec<Load>>, _> =
            files("loaded").map(|path| folder::read_json(&path)).collect();
        Ok(Self {
            machines: run::read_machines(folders, rank)?,
            loads: loads?.into_iter().flatten().collect(),
            refusals: files("refused")
                .map(|path| folder::read_json(&path))
                .collect::<Result<_, _>>()?,
        })
    }

    /// The ranks in order.
    pub fn ranks(&self) -> Vec<&Rank> {
        let mut ranks: Vec<_> =
            self.machines.iter().flat_map(|machine| &machine.processes).collect();
        ranks.sort_by_key(|rank| rank.process.rank);
        ranks
    }

    /// The last step that every rank has recorded.
    pub fn last_step(&self) -> u64 {
        let last = |rank: &Rank| rank.calls.last().map_or(0, |call| call.step);
        self.ranks().into_iter().map(last).min().unwrap_or(0)
    }

    pub fn saves(&self) -> impl Iterator<Item = &Save> {
        self.ranks().into_iter().flat_map(|rank| &rank.saves)
    }

    /// Each rank's calls in a step.
    pub fn step(&self, number: u64) -> Step<'_> {
        let ranks = self.ranks().into_iter();
        Step { number, ranks: ranks.map(|rank| rank.calls_in(number)).collect() }
    }
}

impl Rank {
    fn calls_in(&self, step: u64) -> &[Call] {
        let [start, end] =
            [step, step + 1].map(|step| self.calls.partition_point(|call| call.step < step));
        &self.calls[start..end.max(start)]
    }
}

/// One step of a run.
pub struct Step<'a> {
    pub number: u64,
    pub ranks: Vec<&'a [Call]>,
}

impl<'a> Step<'a> {
    /// Whether every rank has recorded its tensors.
    pub fn is_whole(&self) -> bool {
        let has_state = |calls: &&[Call]| calls.first().is_some_and(|call| call.state.is_some());
        !self.ranks.is_empty() && self.ranks.iter().all(has_state)
    }

    pub fn calls(&self) -> impl Iterator<Item = &'a Call> + Clone {
        self.ranks.iter().flat_map(|calls| *calls)
    }

    pub fn states(&self) -> impl Iterator<Item = &'a State> + Clone {
        self.calls().filter_map(|call| call.state.as_ref())
    }

    /// The calls of both steps that correspond, each pair with its rank. On another number of
    /// ranks, only those of the first and the last rank do, which are in the same pipeline stage.
    pub fn paired(&self, other: &Self) -> Vec<(usize, &'a Call, &'a Call)> {
        let mut pairs: Vec<_> = self.ranks.iter().zip(&other.ranks).enumerate().collect();
        if self.ranks.len() != other.ranks.len() {
            pairs.truncate(1);
            pairs.extend(
                self.ranks.last().zip(other.ranks.last()).map(|pair| (other.ranks.len() - 1, pair)),
            );
        }
        let calls = |(rank, (a, b)): (usize, (&&'a [Call], &&'a [Call]))| {
            a.iter().zip(*b).map(move |(a, b)| (rank, a, b))
        };
        pairs.into_iter().flat_map(calls).collect()
    }

    /// Like [`paired`](Self::paired), for the calls' states.
    pub fn paired_states(
        &self,
        other: &Self,
    ) -> impl Iterator<Item = (usize, &'a State, &'a State)> + use<'a> {
        let pairs = self.paired(other).into_iter();
        pairs.filter_map(|(rank, a, b)| Some((rank, a.state.as_ref()?, b.state.as_ref()?)))
    }
}
