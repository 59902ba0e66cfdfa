//! What one rank's tape found in one step, besides each parameter's gradient.

use serde::Deserialize;

use super::records::real;
use shardcheck_report::SourceLine;

/// Positions in [`Tape::lines`].
pub type Lines = Vec<usize>;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Tape {
    /// Whether the record is of version 1, whose gradients are a twin's.
    pub is_from_twin: bool,
    /// Why no gradient can be compared.
    pub failure: Option<String>,
    /// The number of backward passes in the step that began at a loss on this rank.
    pub losses: u32,
    /// The number of backward passes since the job began. Optimizers that step after the same
    /// backward have the same.
    pub last_pass: u64,
    /// The number of ranks that compute the same loss, as those of tensor parallelism do.
    pub loss_copies: Option<u32>,
    /// The ranks with which this one exchanges activations. Earlier releases did not record them.
    pub partners: Option<Vec<u32>>,
    /// Those with which it adds up the activations of its tokens, as in tensor parallelism.
    pub summed_with: Vec<u32>,
    /// Whether the forward draws random numbers.
    pub has_draws: bool,
    pub terms: Vec<Term>,
    /// The outputs of modules, from the loss backwards, in the first and the last backward pass.
    pub activations: Vec<Vec<Activation>>,
    pub warnings: Vec<String>,
    /// Functions and hooks whose backward is known not to be the derivative.
    pub culprits: Lines,
    /// Calls through which autograd has no way back.
    pub cuts: Lines,
    /// Lines that send or change gradients, the most suspicious first.
    pub edits: Lines,
    pub backward: Lines,
    pub step: Lines,
    /// The `zero_grad()` that cleared gradients before a step.
    pub clearing: Lines,
    pub hand_clip: Lines,
    /// The last numbers that the job computed before it clipped by hand.
    pub norms: Vec<Option<f64>>,
    /// Whether it took a norm that is not Euclidean.
    pub has_other_norm: bool,
    pub lines: Vec<SourceLine>,
}

/// A mean or a sum that is a part of one micro-batch's loss.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Term {
    /// The op and its line, which are the same for every micro-batch.
    pub place: String,
    /// The numbers of the user's lines on the stack.
    pub callers: Vec<u32>,
    /// How many terms of this place came before it in the same loss.
    pub occurrence: u32,
    pub pass: u64,
    pub reduction: Reduction,
    /// Whether it is one of PyTorch's loss functions.
    pub is_criterion: bool,
    /// Whether it counts tokens or samples, and not the elements of a tensor.
    pub is_of_tokens: bool,
    #[serde(deserialize_with = "real")]
    pub count: f64,
    /// The derivative of the sum of all ranks' losses by this term.
    #[serde(deserialize_with = "real")]
    pub weight: f64,
    #[serde(deserialize_with = "real")]
    pub value: f64,
    /// The numbers that it is multiplied by on its way to the loss.
    pub factors: Vec<Factor>,
    pub lines: Lines,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reduction {
    #[default]
    Mean,
    Sum,
}

#[derive(Deserialize)]
pub struct Factor {
    #[serde(deserialize_with = "real")]
    pub value: f64,
    pub is_division: bool,
    /// Whether the user's code applies it, and not a library's.
    pub is_users: bool,
    pub lines: Lines,
}

/// The job's gradient of a module's output against the tape's, both summed over its copies.
#[derive(Deserialize)]
pub struct Activation {
    pub module: String,
    /// The multiple of the tape's gradient that is nearest to the job's.
    #[serde(deserialize_with = "real")]
    pub scale: f64,
    /// The distance that remains, as a share of the norm. `noise` is such a share too.
    #[serde(deserialize_with = "real")]
    pub error: f64,
    #[serde(deserialize_with = "real")]
    pub noise: f64,
    pub amplitude: f64,
    pub copies: u32,
    /// The collectives, Functions and hooks between this output and the one before it in the list.
    pub suspects: Lines,
    /// The call of the module.
    pub lines: Lines,
}

impl Tape {
    pub fn at<'a>(&'a self, lines: &'a [usize]) -> impl Iterator<Item = &'a SourceLine> {
        lines.iter().filter_map(|&at| self.lines.get(at))
    }
}
