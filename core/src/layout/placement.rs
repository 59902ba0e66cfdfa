//! Placements, and the arithmetic of shards.

use std::fmt;
use std::ops::Range;

use arrayvec::ArrayVec;

use super::{Grid, MAX_AXES};
use crate::device::Dims;
use crate::error::ensure;
use crate::{DType, ReduceOp, Result};

/// What the ranks along one mesh axis hold of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// Each a run of this dimension, split as `torch.chunk` does. The last may be short or empty.
    Shard(usize),
    /// Each the same values.
    Replicate,
    /// Each one operand of a reduction that is still to be done. Reductions on several axes apply
    /// from the first axis to the last.
    Partial(ReduceOp),
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shard(dim) => write!(f, "Shard({dim})"),
            Self::Replicate => f.write_str("Replicate()"),
            Self::Partial(op) => write!(f, "Partial(\"{op}\")"),
        }
    }
}

/// Piece `index` of `len` elements cut into `parts`.
pub(crate) fn chunk(len: usize, parts: usize, index: usize) -> Range<usize> {
    let size = len.div_ceil(parts);
    (index * size).min(len)..((index + 1) * size).min(len)
}

/// The row-major positions of each contiguous run of `block` in a tensor of `shape`, in order.
pub(crate) fn runs(shape: &[usize], block: &[Range<usize>]) -> impl Iterator<Item = Range<usize>> {
    let cut = (0..shape.len()).rfind(|&dim| block[dim].len() < shape[dim]).unwrap_or(0);
    let lens = |dims: &[Range<usize>]| dims.iter().map(Range::len).product::<usize>();
    (0..lens(&block[..cut])).map(move |mut run| {
        let (mut first, mut stride) = (0, 1);
        for dim in (0..shape.len()).rev() {
            let count = if dim < cut { block[dim].len() } else { 1 };
            first += (block[dim].start + run % count) * stride;
            (run, stride) = (run / count, stride * shape[dim]);
        }
        first..first + lens(&block[cut..])
    })
}

/// The block of a tensor that one rank holds.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    pub shape: Dims,
    pub offsets: Dims,
}

impl Region {
    pub fn whole(shape: &[usize]) -> Self {
        Self { shape: shape.iter().copied().collect(), offsets: shape.iter().map(|_| 0).collect() }
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.offsets.iter().zip(&self.shape).map(|(&start, &len)| start..start + len)
    }
}

/// A placement per mesh axis, and the order in which axes split a dimension that they share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    /// Axes that the mesh lacks are replicated.
    pub placements: [Placement; MAX_AXES],
    /// For each axis, how many others split its dimension before it does. Unlike a permutation of
    /// the axes, this is equal whenever two layouts mean the same.
    depths: [u8; MAX_AXES],
}

pub(crate) type SplitOrder = [usize; MAX_AXES];

impl Layout {
    pub const REPLICATED: Self =
        Self { placements: [Placement::Replicate; MAX_AXES], depths: [0; MAX_AXES] };
    pub const LEFT_TO_RIGHT: SplitOrder = [0, 1, 2];

    pub fn new(placements: [Placement; MAX_AXES], order: SplitOrder) -> Self {
        order.iter().fold(Self::REPLICATED, |layout, &axis| layout.with(axis, placements[axis]))
    }

    /// Checks placements that a user gave to `op` for a tensor of `shape` and `dtype`.
    pub fn checked(
        op: &'static str,
        grid: &Grid,
        (shape, dtype): (&[usize], DType),
        at: &[Placement],
    ) -> Result<Self> {
        let axes = grid.axes;
        ensure!(at.len() == axes, op, "a mesh of {axes} axes needs {axes} placements, not {at:?}");
        for &placement in at {
            let fits = match placement {
                Placement::Shard(dim) => dim < shape.len(),
                Placement::Partial(ReduceOp::Avg) => dtype.is_float(),
                Placement::Partial(ReduceOp::Sum) => dtype != DType::Bool,
                _ => true,
            };
            ensure!(fits, op, "{dtype}{shape:?} cannot be {placement}");
        }
        Ok((0..axes).fold(Self::REPLICATED, |layout, axis| layout.with(axis, at[axis])))
    }

    /// This layout with `axis` changed. As a shard, it splits its dimension last.
    pub fn with(mut self, axis: usize, placement: Placement) -> Self {
        if let Placement::Shard(dim) = self.placements[axis] {
            let rest = self.splitters(dim).into_iter().filter(|&other| other != axis);
            rest.zip(0..).for_each(|(other, depth)| self.depths[other] = depth);
        }
        self.placements[axis] = Placement::Replicate;
        self.depths[axis] = match placement {
            Placement::Shard(dim) => self.splitters(dim).len() as u8,
            _ => 0,
        };
        self.placements[axis] = placement;
        self
    }

    /// This layout with every pending reduction done.
    pub fn resolved(mut self) -> Self {
        for placement in &mut self.placements {
            if let Placement::Partial(_) = placement {
                *placement = Placement::Replicate;
            }
        }
        self
    }

    /// All axes, outermost first; left to right wherever that makes no difference.
    pub fn split_order(&self) -> SplitOrder {
        let mut order = Self::LEFT_TO_RIGHT;
        for (first, second) in [(0, 1), (0, 2), (1, 2)] {
            let [a, b] = [order[first], order[second]];
            if self.placements[a] == self.placements[b] && self.depths[a] > self.depths[b] {
                order.swap(first, second);
            }
        }
        order
    }

    /// The axes that split `dim`, outermost first.
    pub fn splitters(&self, dim: usize) -> ArrayVec<usize, MAX_AXES> {
        let splits = |&axis: &usize| self.placements[axis] == Placement::Shard(dim);
        self.split_order().into_iter().filter(splits).collect()
    }

    pub fn region(&self, grid: &Grid, shape: &[usize]) -> Region {
        let mut region = Region::whole(shape);
        for axis in self.split_order() {
            if let Placement::Shard(dim) = self.placements[axis] {
                let piece = chunk(region.shape[dim], grid.sizes[axis], grid.coordinates[axis]);
                region.offsets[dim] += piece.start;
                region.shape[dim] = piece.len();
            }
        }
        region
    }
}
