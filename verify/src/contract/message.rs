//! The requests that the verifier sends to the ranks, and their replies.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardcheck_model::{
    Collective, DType, Dense, Diagnostic, Family, Instruction, Layout, LocalData, Mesh, Op, Subject,
};
use shardcheck_report::growth::{Counts, Explanation};

use super::{Census, Measure};

/// An instruction with the data that it creates, which is the same for the model and every target.
#[derive(Serialize, Deserialize)]
pub struct Work {
    /// The op, its arguments and the name of its result.
    pub instruction: Instruction,
    /// The elements of what it creates.
    pub data: Data,
}

/// The elements that an instruction creates, so that no target needs the model's random numbers.
#[derive(Serialize, Deserialize)]
pub enum Data {
    /// It creates nothing, or is ill-shaped.
    None,
    /// Each rank's part of a new tensor.
    Tensor(LocalData),
    /// The whole parameters of a new net.
    Weights(Vec<Dense>),
}

impl Work {
    /// Generates the data that the instruction creates on this mesh.
    pub fn new(instruction: Instruction, mesh: &Mesh) -> Result<Self, Diagnostic> {
        let data = match instruction.op {
            Op::Sequential => Data::Weights(instruction.initial_weights()?),
            op if op.family() == Family::Create => Data::Tensor(instruction.local_data(mesh)?),
            _ => Data::None,
        };
        Ok(Self { instruction, data })
    }
}

/// What every rank is to do next.
#[derive(Default, Serialize, Deserialize)]
pub struct Request {
    /// The instructions to run, in order.
    pub work: Vec<Work>,
    /// Whether the work is ill-shaped on purpose. The rank must then wait for any error from the
    /// device, and assign no result.
    pub attempt: bool,
    /// The tensors, gradients and optimizer states to read after the work.
    pub subjects: Vec<Subject>,
    /// Fill [`Reply::traffic`].
    pub wants_traffic: bool,
    /// Fill [`Reply::fingerprint`].
    pub wants_fingerprint: bool,
    /// Wait for the device, and fill [`Reply::elapsed`].
    pub wants_time: bool,
    /// The measurement to take last, for a target whose memory is sampled.
    pub probe: Option<Probe>,
}

/// A measurement of a Python process's memory.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Probe {
    /// Give [`Reply::counts`].
    Count,
    /// As `Count`, but including malloc's figures and the objects that are older than the program.
    Survey,
    /// Start to trace allocations.
    Begin,
    /// Record what is held now, as the start of the window to explain.
    Mark,
    /// Give [`Reply::explanation`], of the growth since the mark.
    Finish,
}

/// The answer of all ranks to a request.
#[derive(Default)]
pub struct Response {
    /// One for each rank.
    pub replies: Vec<Reply>,
    /// The heap of all ranks while they are idle, without the buffers that the census counts.
    pub heap_bytes: Option<i64>,
}

impl Response {
    /// Subtracts the buffers that the ranks' censuses count from `heap_bytes`, for a target that keeps its
    /// tensors on the heap.
    pub fn discount_buffers(&mut self) {
        let buffers =
            |reply: &Reply| reply.census[Measure::BytesInUse] + reply.census[Measure::BytesPooled];
        if let Some(heap_bytes) = &mut self.heap_bytes {
            *heap_bytes -= self.replies.iter().map(buffers).sum::<usize>() as i64;
        }
    }
}

/// One rank's answer. It leaves out what its target's capabilities do not promise.
#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    /// Why the rank refused the work. It has changed nothing and stays usable.
    pub rejection: Option<String>,
    /// The line of the runtime's source that refused it, if that is known.
    pub rejection_place: Option<String>,
    /// One for each subject.
    pub observations: Vec<Observation>,
    /// The collectives of FSDP's groups.
    pub traffic: Vec<Collective>,
    /// The bytes of all its collectives since it started.
    pub collective_bytes: u64,
    /// The resources that it holds now.
    pub census: Census,
    /// A hash of all the rank's bookkeeping, or 0 if the target has none.
    pub fingerprint: u64,
    /// The time that the work took.
    pub elapsed: Duration,
    /// The answer to [`Probe::Count`] or [`Probe::Survey`].
    #[serde(skip)]
    pub counts: Option<Box<Counts>>,
    /// The answer to [`Probe::Finish`].
    #[serde(skip)]
    pub explanation: Option<Box<Explanation>>,
}

impl Reply {
    /// Why the rank refused valid work. Refusing an ill-shaped statement is right, whatever the
    /// other ranks do.
    pub fn wrongful_rejection(&self, request: &Request) -> Option<String> {
        self.rejection.clone().filter(|_| !request.attempt)
    }
}

/// What a rank finds when it looks for a tensor, a gradient or an optimizer's state.
#[derive(Serialize, Deserialize)]
pub enum Observation {
    /// The rank's local shard.
    Held(ObservedShard),
    /// There is no such gradient or state.
    Absent,
    /// A parameter, its gradient or its state, which the target creates lazily and has not created
    /// yet.
    Deferred,
}

/// One rank's local shard of a distributed tensor, and the global metadata that the rank has for
/// it.
#[derive(Serialize, Deserialize)]
pub struct ObservedShard {
    /// The global shape.
    pub shape: Vec<usize>,
    /// The dtype that the distributed tensor reports.
    pub dtype: DType,
    /// Its placements.
    pub layout: Layout,
    /// Placements that programs cannot name. `layout` is then that of a copy without them.
    pub unnamed: Vec<String>,
    /// The local shard.
    pub part: Dense,
}

impl ObservedShard {
    /// A part of a tensor of this global shape.
    pub fn new(shape: Vec<usize>, layout: Layout, part: Dense) -> Self {
        Self { shape, dtype: part.dtype, layout, unnamed: Vec::new(), part }
    }
}

/// How a rank ended. The default is a clean end.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Exit {
    /// Why it ended early.
    pub failure: Option<Failure>,
    /// What it held once its tensors were dropped and its caches cleared.
    pub census: Census,
    /// The peak size of its buffers.
    pub peak_bytes: usize,
}

/// Why a rank cannot go on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// The kind of failure, which decides the verdict.
    pub kind: FailureKind,
    /// The runtime's own error message.
    pub message: String,
    /// The line of the runtime's source that raised it, if that is known.
    pub place: Option<String>,
}

impl Failure {
    /// A failure of this kind.
    pub fn new(kind: FailureKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string(), place: None }
    }
}

/// How a rank failed. The first three kinds leave a program unchecked or refused. The others are
/// findings, unless the failure was injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// The machine lacks something that the target needs.
    Unavailable,
    /// An allocation failed.
    OutOfMemory,
    /// All ranks said that the target does not support the statement.
    Declined,
    /// The rank panicked.
    Panic,
    /// The rank had an error from which it cannot go on.
    Error,
    /// It refused a statement that other ranks began.
    Rejection,
    /// Its collective did not match its peers', or could never complete.
    Divergence,
    /// It stopped only because another rank failed.
    Peer,
    /// It was made to fail by an [`InjectedFailure`](super::InjectedFailure).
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
