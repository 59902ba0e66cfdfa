//! Sharding rules: how an op describes itself, so that one propagator can shard every op on any mesh.

use smallvec::SmallVec;
use tinyvec::ArrayVec;

use crate::device::{Array, Dims, MAX_DIMS, to_dims};
use crate::layout::{Meta, Region, Spec};
use crate::{DType, ReduceOp, Result};

/// For each dimension of a tensor, its label as in an einsum, or `None` if a rank needs all of it.
pub(super) type Labels = ArrayVec<[Option<u8>; MAX_DIMS]>;

fn packed(labels: impl IntoIterator<Item = Option<usize>>) -> Labels {
    labels.into_iter().map(|label| label.map(|label| label as u8)).collect()
}

/// Labels each of `dims` dimensions with its own index.
pub(crate) fn labels(dims: usize) -> impl Iterator<Item = Option<usize>> {
    (0..dims).map(Some)
}

/// Which `Partial` inputs an op can take without reducing them first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Linearity {
    No,
    /// Linear in all inputs together: `a + b`.
    Jointly,
    /// Linear in any one input: `a * b`.
    InEach,
    /// Linear in the first input: `a / b`.
    InFirst,
    /// Linear in all inputs but the first together: `where(c, a, b)`.
    InRest,
    /// Commutes with this maximum or minimum, in all inputs together.
    Under(ReduceOp),
    /// Commutes with any reduction, because the op only moves elements.
    Always,
}

/// An op's sharding rule. Dimensions with the same label are sharded alike. A label that the output
/// lacks is reduced over, and sharding that label makes the output `Partial`.
pub(crate) struct Rule {
    pub(super) inputs: SmallVec<[Labels; 3]>,
    pub(super) output: Labels,
    pub shape: Dims,
    pub dtype: DType,
    pub linear: Linearity,
    pub reduction: ReduceOp,
    /// For each label, a number that must be divisible by the count of shards. 0 allows any count.
    pub granules: [usize; MAX_DIMS + 1],
}

impl Rule {
    /// A rule without inputs so far, whose output dimensions are labelled with their indices.
    #[inline(always)]
    pub fn new(shape: &[usize], dtype: DType, linear: Linearity) -> Self {
        Self {
            inputs: SmallVec::new(),
            output: Labels::from_array_len(std::array::from_fn(|dim| Some(dim as u8)), shape.len()),
            shape: to_dims(shape),
            dtype,
            linear,
            reduction: ReduceOp::Sum,
            granules: [0; MAX_DIMS + 1],
        }
    }

    #[inline(always)]
    pub fn input(mut self, labels: impl IntoIterator<Item = Option<usize>>) -> Self {
        self.inputs.push(packed(labels));
        self
    }

    /// As [`input`](Self::input), for each of several inputs.
    #[inline(always)]
    pub fn inputs<L: IntoIterator<Item = Option<usize>>>(
        mut self,
        each: impl IntoIterator<Item = L>,
    ) -> Self {
        each.into_iter().for_each(|labels| self.inputs.push(packed(labels)));
        self
    }

    pub fn output(mut self, labels: impl IntoIterator<Item = Option<usize>>) -> Self {
        self.output = packed(labels);
        self
    }

    /// Keeps the dimensions with this label from being sharded.
    pub fn whole(mut self, label: usize) -> Self {
        let all = self.inputs.iter_mut().chain([&mut self.output]).flatten();
        all.for_each(|dim| _ = dim.take_if(|own| usize::from(*own) == label));
        self
    }
}

/// The shape that `shapes` broadcast to.
pub(crate) fn broadcast<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Result<Dims, String> {
    let mut shapes = shapes.into_iter();
    let mut result = to_dims(shapes.next().unwrap_or_default());
    for shape in shapes {
        while result.len() < shape.len() {
            result.insert(0, 1);
        }
        for (common, &size) in result.iter_mut().rev().zip(shape.iter().rev()) {
            match (*common, size) {
                (1, _) => *common = size,
                (_, 1) => {}
                (a, b) if a == b => {}
                (a, b) => return Err(format!("sizes {a} and {b} do not broadcast")),
            }
        }
    }
    Ok(result)
}

/// The labels of an input of `shape` that is broadcast to `result`.
pub(crate) fn broadcast_labels(
    shape: &[usize],
    result: &[usize],
) -> impl Iterator<Item = Option<usize>> {
    let dims = result.len() - shape.len()..;
    shape.iter().zip(dims).map(|(&size, dim)| (size == result[dim]).then_some(dim))
}

/// This rank's local part of one call of an op.
pub(crate) struct LocalCall<'a> {
    /// The inputs' local data, laid out as the rule needs.
    pub inputs: &'a [&'a Array],
    /// The inputs' specs. Empty if all inputs are plain tensors.
    pub specs: &'a [Spec],
    pub output: &'a Region,
    pub dtype: DType,
}

/// An op that runs on each rank's shards without communication.
///
/// The op's `Hash` is its cache key. The hash must cover everything that [`Primitive::rule`] reads,
/// and no number that merely enters the arithmetic.
pub(crate) trait Primitive {
    fn name(&self) -> &'static str;

    /// The rule for these inputs, or why they are invalid.
    fn rule(&self, inputs: &[&Meta]) -> Result<Rule, String>;

    /// Whether one of the op's operands is a number.
    fn has_number(&self) -> bool {
        false
    }
}

/// A primitive with one result.
pub(crate) trait Function: Primitive {
    fn run(&self, call: &LocalCall<'_>) -> Result<Array>;
}
