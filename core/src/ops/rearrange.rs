//! Ops that move, repeat, cut and join elements.

use super::elementwise::promote;
use crate::autograd::Keep;
use crate::device::{Array, Dims, to_dims};
use crate::dispatch::check_shape;
use crate::dispatch::rule::{
    Function, Linearity, LocalCall, Primitive, Rule, broadcast, broadcast_labels, labels,
};
use crate::error::ensure;
use crate::layout::Meta;
use crate::{Operand, Result, Tensor};

/// An op that only moves elements. Callers have checked that its dimensions are in range.
#[derive(Hash)]
enum Rearrange {
    Permute(Dims),
    Expand(Dims),
    Flip(Dims),
    Narrow {
        dim: usize,
        start: usize,
        len: usize,
    },
    /// Surrounds the input with zeros: the gradient of `Narrow`.
    Pad {
        dim: usize,
        start: usize,
        len: usize,
    },
    Cat(usize),
}

impl Primitive for Rearrange {
    fn name(&self) -> &'static str {
        match self {
            Self::Permute(_) => "permute",
            Self::Expand(_) => "expand",
            Self::Flip(_) => "flip",
            Self::Narrow { .. } | Self::Pad { .. } => "narrow",
            Self::Cat(_) => "cat",
        }
    }

    fn rule(&self, inputs: &[&Meta]) -> Result<Rule, String> {
        let from = inputs[0].shape();
        let rule = |shape: &[usize]| Rule::new(shape, inputs[0].dtype(), Linearity::Always);
        let resized = |dim: usize, len: usize| {
            let mut rule = inputs.iter().fold(rule(from), |rule, _| rule.input(labels(from.len())));
            rule.shape[dim] = len;
            if len == from[dim] && inputs.len() == 1 { rule } else { rule.whole(dim) }
        };
        Ok(match self {
            Self::Permute(order) => {
                let shape: Dims = order.iter().map(|&dim| from[dim]).collect();
                rule(&shape).input(labels(from.len())).output(order.iter().copied().map(Some))
            }
            Self::Expand(shape) if broadcast([from, shape]).as_ref() == Ok(shape) => {
                rule(shape).input(broadcast_labels(from, shape))
            }
            Self::Expand(shape) => {
                return Err(format!("cannot expand to {shape:?}"));
            }
            Self::Flip(dims) => {
                dims.iter().fold(rule(from).input(labels(from.len())), |rule, &dim| rule.whole(dim))
            }
            Self::Narrow { dim, len, .. } | Self::Pad { dim, len, .. } => resized(*dim, *len),
            Self::Cat(dim) => {
                let fits = |shape: &[usize]| {
                    shape.len() == from.len()
                        && (0..from.len()).all(|d| d == *dim || shape[d] == from[d])
                };
                if !inputs.iter().all(|input| fits(input.shape())) {
                    return Err(format!("the shapes may differ only in dimension {dim}"));
                }
                resized(*dim, inputs.iter().map(|input| input.shape()[*dim]).sum())
            }
        })
    }
}

impl Function for Rearrange {
    fn run(&self, call: &LocalCall<'_>) -> Result<Array> {
        let (input, shape) = (call.inputs[0], &call.output.shape);
        match *self {
            Self::Permute(ref order) => Ok(input.permute(order)),
            Self::Expand(_) => Ok(input.expand(shape)),
            Self::Flip(ref dims) => {
                Ok(dims.iter().fold(input.clone(), |array, &dim| array.flip(dim)))
            }
            Self::Narrow { dim, start, .. } => Ok(input.narrow(dim, start, shape[dim])),
            Self::Pad { dim, start, .. } => input.pad(dim, start, shape[dim]),
            Self::Cat(dim) => {
                let joined = Array::empty(input.pool(), shape, call.dtype)?;
                let mut start = 0;
                for piece in call.inputs {
                    joined.narrow(dim, start, piece.shape()[dim]).copy_from(piece)?;
                    start += piece.shape()[dim];
                }
                Ok(joined)
            }
        }
    }
}

impl Tensor {
    fn permuted(&self, order: Dims) -> Result<Self> {
        let mut inverse = order;
        order.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
        let permuted = Self::call(&Rearrange::Permute(order), &[self])?;
        Ok(permuted.record([self], Keep::Nothing, move |ctx| ctx.grad.permuted(inverse)))
    }

    /// Reorders the dimensions: dimension `d` of the result is dimension `dims[d]` of this tensor.
    pub fn permute(&self, dims: &[isize]) -> Result<Self> {
        if dims.len() != self.ndim() {
            return Err(self.invalid("permute", format_args!("{dims:?} must name every dimension")));
        }
        self.permuted(self.dims("permute", dims)?)
    }

    /// Swaps two dimensions.
    pub fn transpose(&self, dim0: isize, dim1: isize) -> Result<Self> {
        let (a, b) = (self.dim("transpose", dim0)?, self.dim("transpose", dim1)?);
        let swapped = |dim| {
            if dim == a {
                b
            } else if dim == b {
                a
            } else {
                dim
            }
        };
        self.permuted((0..self.ndim()).map(swapped).collect())
    }

    pub(crate) fn expand_to(&self, shape: &[usize]) -> Result<Self> {
        check_shape(shape).map_err(|reason| self.invalid("expand", reason))?;
        let expanded = Self::call(&Rearrange::Expand(to_dims(shape)), &[self])?;
        Ok(expanded.record([self], Keep::Nothing, |ctx| Ok(ctx.grad.clone())))
    }

    /// Repeats dimensions of size 1 and adds leading ones. A size of -1 keeps a dimension.
    pub fn expand(&self, shape: &[isize]) -> Result<Self> {
        let size = |(dim, &size): (usize, &isize)| match size {
            -1 => (dim + self.ndim()).checked_sub(shape.len()).map(|own| self.shape()[own]),
            _ => usize::try_from(size).ok(),
        };
        let sizes: Option<Vec<usize>> = shape.iter().enumerate().map(size).collect();
        self.expand_to(&sizes.ok_or_else(|| {
            self.invalid("expand", format!("{shape:?} is not a valid shape to expand to"))
        })?)
    }

    /// The `len` slices along `dim` from `start`, which may count from the end.
    pub fn narrow(&self, dim: isize, start: isize, len: usize) -> Result<Self> {
        let dim = self.dim("narrow", dim)?;
        let range = self.shape().get(dim).and_then(|&size| {
            let first = if start < 0 { size.checked_add_signed(start)? } else { start as usize };
            (len <= size.checked_sub(first)?).then_some((first, size))
        });
        let outside =
            || self.invalid("narrow", format!("dimension {dim} has no {len} slices from {start}"));
        let (start, size) = range.ok_or_else(outside)?;
        let narrowed = Self::call(&Rearrange::Narrow { dim, start, len }, &[self])?;
        let back = Rearrange::Pad { dim, start, len: size };
        Ok(narrowed.record([self], Keep::Nothing, move |ctx| Self::call(&back, &[ctx.grad])))
    }

    /// Reverses the order along `dims`.
    pub fn flip(&self, dims: &[isize]) -> Result<Self> {
        let flip = Rearrange::Flip(self.dims("flip", dims)?);
        let flipped = Self::call(&flip, &[self])?;
        Ok(flipped.record([self], Keep::Nothing, move |ctx| Self::call(&flip, &[ctx.grad])))
    }

    /// Whether each position of the last two dimensions lies above the given diagonal.
    pub(super) fn above_diagonal(&self, diagonal: i64) -> Result<Self> {
        self.positions(self.ndim() - 1)?.sub(&self.positions(self.ndim() - 2)?)?.gt(diagonal)
    }

    /// Zeroes what lies above a diagonal of the last two dimensions; 0 is the main one.
    pub fn tril(&self, diagonal: i64) -> Result<Self> {
        if self.ndim() < 2 {
            return Err(self.invalid("tril", "expected at least two dimensions"));
        }
        Self::select(&self.above_diagonal(diagonal)?, false, self)
    }

    /// Joins tensors along `dim`.
    pub fn cat(tensors: &[&Self], dim: isize) -> Result<Self> {
        ensure!(!tensors.is_empty(), "cat", "expected at least one tensor");
        if let Some(scalar) = tensors.iter().find(|tensor| tensor.ndim() == 0) {
            return Err(scalar.invalid("cat", "each tensor needs a dimension"));
        }
        let dim = tensors[0].dim("cat", dim)?;
        let dtype = promote(&tensors.iter().copied().map(Operand::from).collect::<Vec<_>>());
        let pieces = tensors.iter().map(|tensor| tensor.to(dtype)).collect::<Result<Vec<_>>>()?;
        let joined = Self::call(&Rearrange::Cat(dim), &pieces.iter().collect::<Vec<_>>())?;
        let ends = pieces.iter().scan(0, |end, piece| {
            *end += piece.shape()[dim];
            Some(*end)
        });
        let ends: Vec<usize> = ends.collect();
        Ok(joined.record(&pieces, Keep::Nothing, move |ctx| {
            let len = ctx.shape[dim];
            Self::call(&Rearrange::Narrow { dim, start: ends[ctx.index] - len, len }, &[ctx.grad])
        }))
    }

    /// Joins tensors of one shape along a new dimension.
    pub fn stack(tensors: &[&Self], dim: isize) -> Result<Self> {
        if let Some(other) = tensors.iter().find(|tensor| tensor.shape() != tensors[0].shape()) {
            return Err(
                other.invalid("stack", format_args!("each must be {:?}", tensors[0].shape()))
            );
        }
        let pieces =
            tensors.iter().map(|tensor| tensor.unsqueeze(dim)).collect::<Result<Vec<_>>>()?;
        Self::cat(&pieces.iter().collect::<Vec<_>>(), dim)
    }
}
