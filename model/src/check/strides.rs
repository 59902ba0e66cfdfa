//! The strides that PyTorch gives each result on one device. They decide whether a `view` is possible.

use std::cmp::Ordering;

use crate::diagnostic::{Result, problem};
use crate::limits::MAX_DIMS;
use crate::ops::infer::Call;
use crate::ops::infer::rearrange::order;
use crate::{DType, Family, Op, TensorInfo};

/// In elements. Those past the tensor's last dimension mean nothing.
pub(crate) type Strides = [usize; MAX_DIMS];

/// The strides of a dense tensor whose dimensions lie in memory in this order, the innermost first.
fn dense(shape: &[usize], order: impl IntoIterator<Item = usize>) -> Strides {
    let (mut strides, mut size) = ([0; MAX_DIMS], 1);
    for dim in order {
        strides[dim] = size;
        size *= shape[dim].max(1);
    }
    strides
}

pub(super) fn contiguous(shape: &[usize]) -> Strides {
    dense(shape, (0..shape.len()).rev())
}

fn collected(strides: impl IntoIterator<Item = usize>) -> Strides {
    let mut all = [0; MAX_DIMS];
    all.iter_mut().zip(strides).for_each(|(place, stride)| *place = stride);
    all
}

impl TensorInfo {
    /// Whether the tensor is known to be contiguous.
    pub(crate) fn is_contiguous(&self) -> bool {
        let wanted = contiguous(&self.shape);
        let fits =
            |own: Strides| (0..self.shape.len()).all(|d| self.shape[d] == 1 || own[d] == wanted[d]);
        self.shape.contains(&0) || self.strides.is_some_and(fits)
    }

    /// The strides after broadcasting to `shape`, with 0 where elements repeat.
    fn broadcast_strides(&self, shape: &[usize]) -> Option<Strides> {
        let (own, added) = (self.strides?, shape.len().checked_sub(self.shape.len())?);
        let stride = |dim: usize| {
            dim.checked_sub(added)
                .filter(|&at| self.shape[at] == shape[dim])
                .map_or(0, |at| own[at])
        };
        Some(collected((0..shape.len()).map(stride)))
    }

    /// The strides under which the same memory has this shape, if there are any.
    fn viewed(&self, shape: &[usize]) -> Option<Strides> {
        if self.is_contiguous() {
            return Some(contiguous(shape));
        }
        // Each run is a stretch of evenly spaced elements, and no new dimension may span two.
        let mut runs: Vec<(usize, usize)> = Vec::new();
        for (&size, stride) in
            self.shape.iter().zip(self.strides?).rev().filter(|(size, _)| **size > 1)
        {
            match runs.last_mut() {
                Some((count, spacing)) if *count * *spacing == stride => *count *= size,
                _ => runs.push((size, stride)),
            }
        }
        let (mut strides, mut dims) = ([1; MAX_DIMS], (0..shape.len()).rev().peekable());
        for (count, spacing) in runs {
            let mut covered = 1;
            while let Some(dim) = dims.next_if(|&dim| covered < count || shape[dim] == 1) {
                strides[dim] = covered * spacing;
                covered *= shape[dim];
            }
            (covered == count).then_some(())?;
        }
        Some(strides)
    }
}

/// A pointwise result is dense, with its dimensions in the order of the first operand that tells them apart.
fn like_operands(call: &Call<'_>, shape: &[usize]) -> Option<Strides> {
    if call.tensors().all(TensorInfo::is_contiguous) {
        return Some(contiguous(shape));
    }
    let operands: Vec<_> =
        call.tensors().map(|each| each.broadcast_strides(shape)).collect::<Option<_>>()?;
    let compare = |inner: usize, outer: usize| {
        let telling = operands.iter().filter(|strides| strides[inner] != 0 && strides[outer] != 0);
        let longer = shape[inner].cmp(&shape[outer]).max(Ordering::Equal);
        telling
            .map(|strides| strides[inner].cmp(&strides[outer]).then(longer))
            .find(|it| it.is_ne())
    };
    let mut order: Vec<usize> = (0..shape.len()).rev().collect();
    for mut moving in 1..order.len() {
        for before in (0..moving).rev() {
            match compare(order[before], order[moving]) {
                Some(Ordering::Less) => break,
                Some(_) => order.swap(before, std::mem::replace(&mut moving, before)),
                None => {}
            }
        }
    }
    Some(dense(shape, order))
}

/// The result's strides, or `None` if they depend on the kernel or on the placements.
pub(super) fn of(call: &Call<'_>, shape: &[usize], dtype: DType) -> Result<Option<Strides>> {
    use Op::*;
    let fresh = Some(contiguous(shape));
    let Some(input) = call.tensors().next() else { return Ok(fresh) };
    Ok(match (call.op, call.op.family()) {
        (Detach | Redistribute | ToLocal | FromLocal, _) | (_, Family::InPlace) => input.strides,
        (To, _) if dtype == input.dtype => input.strides,
        (View, _) => Some(input.viewed(shape).ok_or_else(|| {
            let reason = if input.strides.is_some() { "do not" } else { "may not" };
            let name = call.name("input");
            problem!(
                Language,
                "the strides of `{name}` {reason} allow a view of {shape:?}; use `reshape`, or `contiguous` first"
            )
        })?),
        (Reshape | Flatten | Unflatten | Squeeze | Unsqueeze, _) => {
            input.viewed(shape).or(input.strides.and(fresh))
        }
        (Transpose | Permute | T, _) => {
            let order = order(call)?;
            input.strides.map(|own| collected(order.into_iter().map(|dim| own[dim])))
        }
        (Expand, _) => input.broadcast_strides(shape),
        (Narrow | Select | Slice | Split | Chunk | Unbind, _) => {
            let slice = call.slice(&input.shape)?;
            input.strides.map(|mut own| {
                own[slice.dim] = own[slice.dim].saturating_mul(slice.step);
                let kept = (0..MAX_DIMS).filter(|&dim| dim != slice.dim || !slice.drops_dim);
                collected(kept.map(|dim| own[dim]))
            })
        }
        (MaskedFill, _) => fresh,
        (MseLoss | L1Loss, _) if shape.is_empty() => fresh,
        (Clone | To | Flip | ZerosLike | OnesLike | FullLike | RmsNorm | MseLoss | L1Loss, _)
        | (_, Family::Pointwise) => like_operands(call, shape),
        (Attention, _) if shape.len() == MAX_DIMS => None,
        (Cat | Stack, _) if shape.len() < MAX_DIMS => fresh,
        (Cat | Stack | Index | FullTensor | Forward | Grad, _) => {
            fresh.filter(|_| call.tensors().all(TensorInfo::is_contiguous))
        }
        _ => fresh,
    })
}
