//! The features of a program that matter in pairs, such as HSDP with accumulation, or `softmax` in bfloat16.
//!
//! Coverage counts the pairs that ran, and the generator takes them in turn.

use std::fmt;
use std::sync::LazyLock;

use shardcheck_model::{DType, Family, Instruction, Layer, Op};

/// A dimension from this size on is longer than any vector or block of a small case.
pub(crate) const LARGE_SIZE: usize = 64;

macro_rules! features {
    ($($feature:ident $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Feature { $($feature,)* }

        impl Feature {
            const ALL: &[Self] = &[$(Self::$feature,)*];

            fn name(self) -> &'static str {
                match self { $(Self::$feature => $name,)* }
            }
        }
    };
}

features! {
    Hsdp "HSDP",
    TensorParallel "tensor parallelism",
    SequenceParallel "sequence parallelism",
    MixedPrecision "bfloat16 parameters",
    NarrowReduction "a bfloat16 reduction",
    DivideFactor "a divide factor",
    PerLayer "a group for each layer",
    Recompute "recomputation",
    Tied "tied weights",
    Frozen "a frozen layer",
    Accumulation "accumulation",
    DeferredAllReduce "a deferred all-reduce",
    Clipping "clipping",
    Checkpoint "a checkpoint",
    SkippedLayer "a skipped layer",
    Embedding "an embedding",
    Attention "GPT-2's attention",
    Llama "a Llama block",
    Loop "a loop",
    BFloat16 "bfloat16",
    Gradient "a gradient",
    Large "a large dimension",
    FarFromZero "values far from zero",
}

impl Feature {
    const TRAINING: usize = Self::BFloat16 as usize;

    /// The features of training that an instruction brings into its program.
    pub fn of(instruction: &Instruction) -> impl Iterator<Item = Self> {
        let is_narrow = |param| instruction.opt_dtype(param) == Some(DType::BFloat16);
        let has = |is: fn(&Layer) -> bool| instruction.layers().any(is);
        let holds = move |feature: &Self| match (feature, instruction.op) {
            (Self::Hsdp, Op::FullyShard) => instruction.opt_string("replicate").is_some(),
            (Self::SequenceParallel, Op::Parallelize) => instruction.flag("sequence"),
            (Self::MixedPrecision, Op::FullyShard) => is_narrow("param_dtype"),
            (Self::NarrowReduction, Op::FullyShard) => is_narrow("reduce_dtype"),
            (Self::DivideFactor, Op::FullyShard) => {
                instruction.opt_float("divide_factor").is_some()
            }
            (Self::PerLayer, Op::FullyShard) => instruction.flag("per_layer"),
            (Self::Recompute, Op::Sequential) => !instruction.ints("recompute").is_empty(),
            (Self::Accumulation, Op::Backward) => !instruction.flag("sync"),
            (Self::DeferredAllReduce, Op::Backward) => !instruction.flag("all_reduce"),
            (Self::SkippedLayer, Op::Forward) => !instruction.ints("skip").is_empty(),
            (Self::Loop, Op::Forward) => instruction.step.is_some(),
            (Self::Embedding, Op::Sequential) => {
                has(|layer| matches!(layer, Layer::Embedding { .. }))
            }
            (Self::Llama, Op::Sequential) => has(|layer| matches!(layer, Layer::LlamaBlock { .. })),
            (Self::Attention, Op::Sequential) => has(|layer| {
                matches!(layer, Layer::CausalSelfAttention { .. } | Layer::TransformerBlock { .. })
            }),
            (Self::TensorParallel, Op::Parallelize)
            | (Self::Tied, Op::Tie)
            | (Self::Frozen, Op::Freeze)
            | (Self::Clipping, Op::ClipGradNorm)
            | (Self::Checkpoint, Op::Load) => true,
            _ => false,
        };
        let count = if instruction.op.family() == Family::Training { Self::TRAINING } else { 0 };
        Self::ALL[..count].iter().copied().filter(holds)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pair {
    /// Two features in one training program.
    Training(Feature, Feature),
    /// An op, and a feature of one of its operands.
    Operand(Op, Feature),
}

impl Pair {
    /// One more than the largest [`index`](Self::index).
    pub const INDICES: usize = (Feature::ALL.len() + Op::ALL.len()) * Feature::ALL.len();

    pub fn index(self) -> usize {
        let (row, column) = match self {
            Self::Training(one, other) => {
                ((one as usize).min(other as usize), (one as usize).max(other as usize))
            }
            Self::Operand(op, feature) => (Feature::ALL.len() + op as usize, feature as usize),
        };
        row * Feature::ALL.len() + column
    }

    pub fn of_training() -> &'static [Self] {
        static PAIRS: LazyLock<Vec<Pair>> = LazyLock::new(|| {
            let features = &Feature::ALL[..Feature::TRAINING];
            let with_later = |(at, &one)| {
                features[at + 1..].iter().map(move |&other| Pair::Training(one, other))
            };
            features.iter().enumerate().flat_map(with_later).collect()
        });
        &PAIRS
    }

    pub fn of_operands() -> &'static [Self] {
        static PAIRS: LazyLock<Vec<Pair>> = LazyLock::new(|| {
            let can_meet = |pair: &Pair| match *pair {
                Pair::Operand(op, _)
                    if matches!(
                        op.family(),
                        Family::Create | Family::Training | Family::Program
                    ) =>
                {
                    false
                }
                Pair::Operand(Op::Number, _) | Pair::Operand(Op::Item, Feature::Large) => false,
                Pair::Operand(Op::FromLocal, feature) => feature != Feature::FarFromZero,
                Pair::Operand(op, feature) => {
                    !op.name().starts_with("bitwise") || feature == Feature::Large
                }
                Pair::Training(..) => true,
            };
            let of_op = |&op| {
                Feature::ALL[Feature::TRAINING..].iter().map(move |&each| Pair::Operand(op, each))
            };
            Op::ALL.iter().flat_map(of_op).filter(can_meet).collect()
        });
        &PAIRS
    }

    /// Whether a program for this pair needs the feature, for itself or for the other's sake.
    pub fn asks_for(self, feature: Feature) -> bool {
        use Feature::*;
        let needs = |own: Feature| {
            own == feature
                || matches!(
                    (own, feature),
                    (SequenceParallel, TensorParallel)
                        | (NarrowReduction, MixedPrecision)
                        | (DeferredAllReduce, Hsdp)
                )
        };
        match self {
            Self::Training(one, other) => needs(one) || needs(other),
            Self::Operand(_, own) => own == feature,
        }
    }
}

impl fmt::Display for Pair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Training(one, other) => write!(f, "{} with {}", one.name(), other.name()),
            Self::Operand(op, feature) => write!(f, "{} with {}", op.name(), feature.name()),
        }
    }
}
