//! A machine's folder of records: `job.json`, and a file of JSON lines for each rank.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use super::data::Loader;
use super::lost_updates::Rounding;
use super::migration;
use super::results::Audited;
use super::sketch::Sketch;
pub use super::sketch::{LocalShard, real};
use super::tape_records::{Lines, Tape};
use crate::folder::{self, unreadable};
use shardcheck_report::ReportError;

const VERSION: u32 = 2;

pub type Machine = crate::run::Machine<Audited, Rank>;

pub struct Rank {
    pub process: Process,
    pub steps: Vec<Step>,
    /// Why the probe gave up.
    pub problem: Option<String>,
    /// Present once the rank has taken its last audited step, or has exited normally.
    pub end: Option<End>,
}

#[derive(Deserialize)]
pub struct Process {
    version: u32,
    pub rank: u32,
    pub ranks: u32,
    pub torch: String,
}

#[derive(Deserialize)]
pub struct End {
    pub never_stepped: Vec<String>,
    #[serde(default)]
    pub loaders: Vec<Loader>,
}

/// One step of one optimizer, as one rank saw it.
#[derive(Deserialize)]
pub struct Step {
    pub optimizer: String,
    /// The optimizer's index among those of the job.
    pub index: u32,
    /// The step's number, counted from the first that the tape recorded.
    pub number: u64,
    /// The optimizer's own count of steps, which continues after a checkpoint is loaded.
    pub count: Option<u64>,
    /// Under `--after`, the job's steps before that.
    #[serde(default)]
    pub early_steps: u64,
    /// 1 if the first recorded step was not judged: under `--after`, or because the tape could not
    /// reach master weights in it.
    #[serde(default)]
    pub skipped: u64,
    pub tape: Tape,
    #[serde(deserialize_with = "real")]
    pub loss_scale: f64,
    pub models: Vec<Model>,
    pub parameters: Vec<Parameter>,
    /// Why the update was not predicted.
    pub no_update: Option<String>,
    /// Why an update that differs may still be right.
    #[serde(rename = "update_doubt")]
    pub update_inconclusive: Option<String>,
    /// The ops on DTensors so far, each with the traits of its placements.
    #[serde(default)]
    pub ops: Vec<(String, BTreeSet<String>)>,
}

#[derive(Deserialize)]
pub struct Model {
    pub name: String,
    /// Whether ranks divide its forward between them, so that its outputs need a twin.
    pub is_divided: bool,
    /// Why the twin that it needs could not be built or run.
    pub no_twin: Option<String>,
    /// Whether plain tensors were assumed to be consecutive slices in rank order, with no `--twin`
    /// to confirm it.
    pub has_guessed_layout: bool,
    /// The relative size of the rounding in its forward.
    pub amplitude: f64,
    pub axes: BTreeMap<String, u32>,
    pub data_parallel: u32,
    pub has_batch_statistics: bool,
    pub broken_ties: Vec<Vec<String>>,
    /// A hash of the arguments of each of its forwards.
    pub batches: Vec<String>,
    /// The forwards that were replayed on the twin.
    pub calls: Vec<Call>,
    pub buffers: BTreeMap<String, Buffer>,
    /// The model's parameters that are in no optimizer.
    #[serde(rename = "idle")]
    pub unoptimized: Vec<Unoptimized>,
}

#[derive(Deserialize)]
pub struct Buffer {
    pub piece: LocalShard,
    pub epsilon: f64,
}

/// One outermost call of a module's forward.
#[derive(Deserialize)]
pub struct Call {
    pub module: String,
    /// A hash of the forward's arguments.
    pub batch: String,
    /// Why outputs that differ may still be right.
    #[serde(rename = "doubt")]
    pub inconclusive: Option<String>,
    /// The outputs of all modules, in the order in which they were returned.
    pub outputs: Vec<Output>,
    /// The module and the digest of each dropout mask that covers a whole activation.
    pub masks: Vec<(String, String)>,
}

#[derive(Deserialize)]
pub struct Output {
    pub module: String,
    /// Which of the module's calls within the forward returned this output.
    pub call: u32,
    pub path: String,
    /// Whether the loss depends on this output.
    pub is_reached: bool,
    /// Whether it is a block's output, from which the twin went on in place of its own.
    #[serde(default)]
    pub is_restart: bool,
    /// Whether the job's output is a plain tensor that is compared with the closest slice of the
    /// twin's.
    #[serde(rename = "is_slab")]
    pub is_slice: bool,
    pub elements: f64,
    pub job: Sketch,
    pub twin: Option<Sketch>,
    /// For a block or the whole model: the twin's full tensor, of which the job may hold a part.
    pub twin_whole: Option<Sketch>,
    #[serde(deserialize_with = "real")]
    pub noise: f64,
    /// The call of the module.
    #[serde(default)]
    pub lines: Lines,
}

/// A parameter just before a step.
#[derive(Deserialize)]
pub struct ParameterInfo {
    pub name: String,
    /// Ranks with the same scope hold parts or copies of one tensor. Others hold different tensors
    /// of this name.
    pub scope: String,
    pub shape: Vec<u64>,
    /// The machine epsilon of the parameter's dtype.
    pub epsilon: f64,
    pub weight: LocalShard,
}

#[derive(Deserialize)]
pub struct Unoptimized {
    #[serde(flatten)]
    pub info: ParameterInfo,
    pub has_gradient: bool,
}

#[derive(Deserialize)]
pub struct Parameter {
    #[serde(flatten)]
    pub info: ParameterInfo,
    pub model: Option<String>,
    /// Why its gradient cannot be compared, in records of version 1.
    pub no_tape: Option<String>,
    /// Whether it was taken for a copy, although nothing shows that it is not a shard.
    #[serde(default)]
    pub may_be_sharded: bool,
    /// Why a gradient that differs may still be right.
    #[serde(rename = "doubt")]
    pub inconclusive: Option<String>,
    /// The gradient that FSDP was configured to produce, as a multiple of the mean over ranks.
    pub asked_factor: f64,
    /// The number of backward passes whose gradients were cleared before any step used them, and
    /// whether the job read those gradients first, as sharpness-aware minimization does.
    pub discarded_passes: u32,
    pub was_discarded_read: bool,
    pub is_unscaled: bool,
    /// What a fused optimizer divides the gradient by.
    #[serde(deserialize_with = "real")]
    pub fused_scale: f64,
    pub tape: Option<TapeGradient>,
    /// Present if the forward read a copy from before the last step: the lines that made it.
    pub stale: Option<Lines>,
    /// The gradient of a first step that was not judged.
    pub skipped_gradient: Option<LocalShard>,
    pub after_backward: Option<LocalShard>,
    pub clips: Vec<Clip>,
    /// The factor by which the job's own code has clipped the gradient.
    #[serde(deserialize_with = "real")]
    pub hand_clip: f64,
    /// The gradient when `optimizer.step()` is called.
    pub gradient: Option<LocalShard>,
    pub settings: BTreeMap<String, Option<f64>>,
    pub state: BTreeMap<String, LocalShard>,
    /// The weight and each state after the step.
    pub results: BTreeMap<String, Updated>,
    /// For a weight in 16 bits: how much of its update has survived.
    pub rounding: Option<Rounding>,
}

/// One rank's term of the gradient of the sum of all losses.
#[derive(Deserialize)]
pub struct TapeGradient {
    pub sketch: Sketch,
    /// How far it moved in each run that rounds as the job does.
    pub deviations: Vec<Sketch>,
    /// The root of the summed squares of the backward passes' norms.
    #[serde(deserialize_with = "real")]
    pub magnitude: f64,
    /// The share by which adding up the passes and the ranks may round it.
    pub rounding: f64,
    /// In version 1, a smaller deviation that holds between a job and its own twin.
    pub backward_deviation: Option<Sketch>,
}

#[derive(Deserialize)]
pub struct Clip {
    /// The call's index among all the job's calls to clip.
    pub number: u32,
    /// The number of gradients in that call.
    pub members: usize,
    pub kind: ClipKind,
    /// The `max_norm` or the `clip_value`. `None` means infinity, here and in `order`.
    pub limit: Option<f64>,
    pub order: Option<f64>,
    /// The norm of this rank's shard, if the order is not 2.
    pub norm: Option<f64>,
    pub is_unscaled: bool,
    pub before: LocalShard,
    pub after: LocalShard,
    /// What clipping by value should give.
    pub clamped: Option<LocalShard>,
    #[serde(default)]
    pub lines: Lines,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ClipKind {
    Norm,
    Max,
    Value,
}

#[derive(Deserialize)]
pub struct Updated {
    pub piece: LocalShard,
    pub epsilon: f64,
    pub expected: Option<Expected>,
    /// Whether `expected` is of the full tensor. Otherwise it is of this rank's shard of the
    /// parameter.
    pub is_expected_whole: bool,
}

#[derive(Deserialize)]
pub struct Expected {
    pub sketch: Sketch,
    #[serde(deserialize_with = "real")]
    pub noise: f64,
}

/// The key of the weight among [`Parameter::results`].
pub const WEIGHT: &str = "weight";

impl Parameter {
    /// The gradient before the first call to clip, or at the step if there was no such call.
    pub fn unclipped(&self) -> Option<&LocalShard> {
        self.clips.first().map(|clip| &clip.before).or(self.gradient.as_ref())
    }
}

impl ParameterInfo {
    pub fn elements(&self) -> f64 {
        self.shape.iter().map(|&size| size as f64).product()
    }
}

/// A line, as `journal.py` writes it.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Record {
    Process(Process),
    Step(serde_json::Value),
    Problem(String),
    End(End),
}

/// Reads one rank's journal.
pub fn rank(path: &Path) -> Result<Option<Rank>, ReportError> {
    let mut records = folder::read_lines(path)?.into_iter();
    let process = match records.next() {
        None => return Ok(None),
        Some(Record::Process(process)) if (1..=VERSION).contains(&process.version) => process,
        Some(_) => {
            return Err(unreadable(path, format!("it is no audit of version 1 to {VERSION}")));
        }
    };
    let mut rank = Rank { process, steps: Vec::new(), problem: None, end: None };
    for record in records {
        match record {
            Record::Step(mut step) => {
                if rank.process.version == 1 {
                    migration::upgrade(&mut step);
                }
                let step =
                    Step::deserialize(step).map_err(|error| unreadable(path, error.to_string()));
                rank.steps.push(step?);
            }
            Record::Problem(problem) => _ = rank.problem.get_or_insert(problem),
            Record::End(end) => rank.end = Some(end),
            Record::Process(_) => return Err(unreadable(path, "it holds two processes")),
        }
    }
    Ok(Some(rank))
}
