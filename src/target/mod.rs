//! What the verifier asks of a runtime under test.
//!
//! A target starts its ranks and then answers one [`Request`] at a time, with a [`Reply`] from every
//! rank. Both are plain data, so the ranks may be coroutines, threads or other processes. Replies
//! travel outside the runtime's collectives, and observing changes nothing in the target.

mod census;
pub(crate) mod native;
pub(crate) mod torch;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardcheck_core::DeviceKind;
use shardcheck_model::{
    Collective, DType, Dense, Diagnostic, Family, Instruction, Layout, LocalData, Mesh, Op,
    RuntimeLimits, Subject,
};

pub(crate) use census::{Census, Measure};

use crate::memory::{Counts, Explanation};
use crate::{Options, TargetKind};
use torch::{Processes, TorchTarget};

/// Files that are synced to a disk would take longer than all else in a small program.
const MEMORY_FOLDER: &str = "/dev/shm";

/// A runtime under test.
pub(crate) trait Target {
    /// Starts the ranks, calls `drive` once unless they cannot start, and then ends them.
    fn launch(&mut self, setup: &Setup<'_>, drive: &mut Drive<'_>) -> Vec<Exit>;
}

/// It is `Send` because a target may call it on a rank's thread.
pub(crate) type Drive<'a> = dyn FnMut(&mut dyn Ranks) + Send + 'a;

/// The running ranks of a target.
pub(crate) trait Ranks {
    /// Has every rank serve the request, and returns once all are parked again.
    fn request(&mut self, request: &Arc<Request>) -> Result<&mut Response, Halted>;
}

pub(crate) fn open(options: &Options) -> Box<dyn Target> {
    let (device, fault) = (device(options.target), options.fault);
    match options.job.clone() {
        _ if options.target == TargetKind::Torch => {
            let (torch, interrupt) = (options.torch.clone(), options.interrupt.clone());
            Box::new(TorchTarget::new(torch, interrupt, Processes::Fresh))
        }
        Some(job) => Box::new(native::Processes { job, device, fault }),
        None => Box::new(native::Native::new(device, fault)),
    }
}

fn device(target: TargetKind) -> DeviceKind {
    match target {
        TargetKind::Native | TargetKind::Torch => DeviceKind::Cpu,
        TargetKind::Cuda => DeviceKind::Cuda,
        #[cfg(feature = "cuda-emulation")]
        TargetKind::CudaEmulation => DeviceKind::EmulatedCuda,
    }
}

/// A temporary folder, in memory where there is such a place.
pub(crate) fn memory_folder() -> std::io::Result<tempfile::TempDir> {
    tempfile::tempdir_in(MEMORY_FOLDER).or_else(|_| tempfile::tempdir())
}

impl Options {
    /// Starts the target once, and says why if this machine cannot.
    pub fn probe_target(&self) -> Result<(), String> {
        if self.target == TargetKind::Torch {
            return self.torch.version().map(drop);
        }
        if let Some(job) = self.job.clone() {
            return native::Processes { job, device: device(self.target), fault: None }.probe();
        }
        let launcher = shardcheck_core::Launcher::new(1).device(device(self.target));
        launcher.run(|_| Ok(())).map(drop).map_err(|error| error.to_string())
    }
}

/// A rank has ended, so there are no more replies. The [`Exit`]s say why.
#[derive(Debug)]
pub(crate) struct Halted;

#[derive(Clone, Copy)]
pub(crate) struct Setup<'a> {
    pub mesh: &'a Mesh,
    pub limits: RuntimeLimits,
    pub schedule: Schedule,
    pub mishap: Option<Mishap>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Schedule {
    /// The seed decides which rank goes on whenever one waits.
    Seeded(u64),
    /// All ranks run at once.
    Threads,
}

/// A failure that is no mistake of the runtime's, and that it must contain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mishap {
    /// The rank ends instead of serving this request, counted from 0, while the others serve it.
    Quit { rank: usize, request: u64, manner: Manner },
    /// No rank may hold more than this in buffers.
    Memory { bytes: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Manner {
    Error,
    Panic,
    Leave,
}

/// An instruction with the data that it creates, which is the same for the model and every target.
#[derive(Serialize, Deserialize)]
pub(crate) struct Work {
    pub instruction: Instruction,
    pub data: Data,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Data {
    None,
    Tensor(LocalData),
    Weights(Vec<Dense>),
}

impl Work {
    pub fn new(instruction: Instruction, mesh: &Mesh) -> Result<Self, Diagnostic> {
        let data = match instruction.op {
            Op::Sequential => Data::Weights(instruction.initial_weights()?),
            op if op.family() == Family::Create => Data::Tensor(instruction.local_data(mesh)?),
            _ => Data::None,
        };
        Ok(Self { instruction, data })
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Request {
    pub work: Vec<Work>,
    /// The work is ill-shaped: wait for any error that the device finds, and assign nothing.
    pub attempt: bool,
    /// What to read afterwards.
    pub subjects: Vec<Subject>,
    pub wants_traffic: bool,
    pub wants_fingerprint: bool,
    /// Wait for the device, and time the work.
    pub wants_time: bool,
    /// What a target in Python is to do last.
    pub probe: Option<Probe>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Probe {
    /// Give [`Reply::counts`].
    Count,
    /// Start to trace allocations.
    Begin,
    /// Note what is held now.
    Mark,
    /// Give [`Reply::explanation`], of the growth since the mark.
    Finish,
}

#[derive(Default)]
pub(crate) struct Response {
    /// One for each rank.
    pub replies: Vec<Reply>,
    /// The heap of all ranks while they are parked, without the buffers that the census counts.
    pub heap_bytes: Option<i64>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Reply {
    /// Why the rank refused the work. It has changed nothing and stays usable.
    pub rejection: Option<String>,
    /// One for each subject.
    pub sightings: Vec<Sighting>,
    /// The collectives of FSDP's groups.
    pub traffic: Vec<Collective>,
    /// The sizes of all its collectives since it started.
    pub collective_bytes: u64,
    pub census: Census,
    /// A hash of all the rank's bookkeeping.
    pub fingerprint: u64,
    pub elapsed: Duration,
    #[serde(skip)]
    pub counts: Option<Counts>,
    #[serde(skip)]
    pub explanation: Option<Box<Explanation>>,
}

impl Reply {
    /// To refuse an ill-shaped statement is right, whatever becomes of the other ranks.
    pub fn wrongful_rejection(&self, request: &Request) -> Option<String> {
        self.rejection.clone().filter(|_| !request.attempt)
    }
}

/// What one rank holds of a subject.
#[derive(Serialize, Deserialize)]
pub(crate) enum Sighting {
    Held(Shard),
    /// There is no such gradient or state.
    Absent,
    /// A parameter that the target has yet to make. Reading it would make it.
    Deferred,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Shard {
    /// The global shape.
    pub shape: Vec<usize>,
    /// What the whole claims to be.
    pub dtype: DType,
    pub layout: Layout,
    /// Placements of an outside target that programs cannot name. `layout` is that of a copy without them.
    pub unnamed: Vec<String>,
    pub part: Dense,
}

/// How a rank ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Exit {
    pub failure: Option<Failure>,
    /// What it held once its tensors were dropped and its caches cleared.
    pub census: Census,
    /// The most that its buffers ever took.
    pub peak_bytes: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FailureKind {
    /// The machine lacks something that the target needs.
    Unavailable,
    /// All ranks of an outside target said that it does not support the statement.
    Declined,
    Panic,
    /// An error of its own, from which it cannot go on.
    Error,
    OutOfMemory,
    /// It refused a statement that other ranks began.
    Rejection,
    /// Its collective did not match its peers', or could never complete.
    Divergence,
    /// It only heard of another rank's failure.
    Peer,
    /// It was told to, by a [`Mishap`].
    Injected,
}

impl Exit {
    /// The lowest rank that failed in one of these ways.
    pub fn first<'a>(exits: &'a [Self], kinds: &[FailureKind]) -> Option<(usize, &'a Failure)> {
        exits.iter().enumerate().find_map(|(rank, exit)| {
            Some(rank).zip(exit.failure.as_ref().filter(|failure| kinds.contains(&failure.kind)))
        })
    }
}
