//! Placements, and the arithmetic of shards.

use std::fmt;
use std::ops::Range;

use crate::ReduceOp;
use crate::device::{Dims, MAX_DIMS, to_dims};

/// What the ranks along one mesh axis hold of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// Each rank holds one chunk of this dimension, split as `torch.chunk` does. The last chunks
    /// may be short or empty.
    Shard(usize),
    /// Each rank holds the same values.
    Replicate,
    /// Each rank holds a partial value, and the tensor is the reduction of those values. Reductions
    /// on several axes apply from the first axis to the last.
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
        Self { shape: to_dims(shape), offsets: Dims::from_array_len([0; MAX_DIMS], shape.len()) }
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.offsets.iter().zip(&self.shape).map(|(&start, &len)| start..start + len)
    }
}
