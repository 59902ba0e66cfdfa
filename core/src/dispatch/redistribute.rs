//! Carries out a redistribution plan. Collectives take blocks of equal size, so uneven shards are
//! padded on the way out and trimmed on arrival.

use arrayvec::ArrayVec;
use smallvec::SmallVec;

use crate::comm::{Link, Peers};
use crate::device::{Array, to_dims};
use crate::fault::Fault;
use crate::layout::Placement::{Partial, Replicate, Shard};
use crate::layout::{Layout, MAX_AXES, Spec, Step, chunk, plan};
use crate::{CollectiveKind, ReduceOp, Result};

/// Cuts `dim` into `parts` equal blocks, counted by a new first dimension.
fn to_blocks(array: &Array, dim: usize, parts: usize) -> Result<Array> {
    let padded = array.pad(dim, 0, array.shape()[dim].next_multiple_of(parts))?;
    Ok(padded.split_dim(dim, parts).move_dim(dim, 0))
}

/// Joins the blocks counted by the first dimension along their dimension `dim`.
fn from_blocks(blocks: &Array, dim: usize) -> Result<Array> {
    let mut shape = to_dims(&blocks.shape()[1..]);
    shape[dim] *= blocks.shape()[0];
    blocks.move_dim(0, dim).reshape(&shape)
}

fn take_step(link: &Link, local: &Array, spec: &Spec, step: Step) -> Result<Array> {
    let Step { axis, before, after } = step;
    let (peers, position) = (spec.grid.peers(axis), spec.grid.coordinates[axis]);
    let shape = after.region(&spec.grid, &spec.shape).shape;
    let padded = |dim: usize| local.pad(dim, 0, shape[dim].div_ceil(peers.size));
    let result = match (before.on(axis), after.on(axis)) {
        (Replicate, Shard(dim)) => {
            let own = chunk(local.shape()[dim], peers.size, position);
            local.narrow(dim, own.start, own.len())
        }
        // The first rank keeps the value and the others get zeros, because dividing the value among
        // all would round.
        (Replicate, Partial(ReduceOp::Sum)) if position > 0 => {
            Array::zeros(local.pool(), &shape, local.dtype())?
        }
        (Replicate, _) => local.clone(),
        (Shard(_), Replicate)
            if local.len() == 0 && local.pool().faults.has(Fault::SkippedCollective) =>
        {
            Array::zeros(local.pool(), &shape, local.dtype())?
        }
        (Shard(dim), Replicate) => {
            from_blocks(&link.run(CollectiveKind::AllGather, peers, &padded(dim)?)?, dim)?
        }
        (Shard(from), Shard(to)) => {
            let blocks = to_blocks(&padded(from)?, to, peers.size)?;
            from_blocks(&link.run(CollectiveKind::AllToAll, peers, &blocks)?, from)?
        }
        (Shard(dim), Partial(_)) => {
            local.pad(dim, chunk(shape[dim], peers.size, position).start, shape[dim])?
        }
        (Partial(op), Shard(dim)) => {
            link.run(CollectiveKind::ReduceScatter(op), peers, &to_blocks(local, dim, peers.size)?)?
        }
        (Partial(op), _) => link.run(CollectiveKind::AllReduce(op), peers, local)?,
    };
    if result.shape() == &shape[..] {
        return Ok(result);
    }
    // Copy the result, because a view of the result may live long and would keep the padding too.
    shape
        .iter()
        .enumerate()
        .fold(result, |padded, (dim, &len)| padded.narrow(dim, 0, len))
        .compact()
}

/// Performs `steps` in one collective. Each step takes one of the flattened axes from the same
/// placement to `Replicate`.
fn take_flat_step(link: &Link, local: &Array, spec: &Spec, steps: &[Step]) -> Result<Array> {
    let mut axes: ArrayVec<_, MAX_AXES> =
        steps.iter().map(|step| spec.grid.peers(step.axis)).collect();
    axes.sort_unstable_by_key(|peers| peers.axis);
    let join = |outer: Peers, inner: &Peers| Peers {
        first: outer.first - spec.grid.coordinates[inner.axis] * inner.stride,
        stride: inner.stride,
        size: outer.size * inner.size,
        ..outer
    };
    let peers = axes[1..].iter().fold(axes[0], join);
    let dim = match steps[0].before.on(steps[0].axis) {
        Shard(dim) => dim,
        Partial(op) => return link.run(CollectiveKind::AllReduce(op), peers, local),
        Replicate => return Ok(local.clone()),
    };
    let shape = steps[steps.len() - 1].after.region(&spec.grid, &spec.shape).shape;
    // Each axis splits what the one before it left, so short shards lie in the middle too.
    let mut lengths = vec![shape[dim]];
    for Peers { size, .. } in &axes {
        lengths = lengths
            .iter()
            .flat_map(|&len| (0..*size).map(move |at| chunk(len, *size, at).len()))
            .collect();
    }
    let blocks = link.run(CollectiveKind::AllGather, peers, &local.pad(dim, 0, lengths[0])?)?;
    if lengths[0] * peers.size == shape[dim] || local.pool().faults.has(Fault::FlatPadding) {
        return from_blocks(&blocks, dim)?.narrow(dim, 0, shape[dim]).compact();
    }
    let (whole, mut start) = (Array::empty(local.pool(), &shape, local.dtype())?, 0);
    for (position, len) in lengths.into_iter().enumerate() {
        let block = blocks.narrow(0, position, 1).reshape(&blocks.shape()[1..])?;
        whole.narrow(dim, start, len).copy_from(&block.narrow(dim, 0, len))?;
        start += len;
    }
    Ok(whole)
}

/// How many of the first steps can merge into one collective over flattened axes, or `None` if
/// fewer than two can.
fn flat_steps(link: &Link, spec: &Spec, steps: &[Step]) -> Option<usize> {
    let (flattened, grid) = (link.flattened.borrow(), &spec.grid);
    let (_, axes) = flattened.as_ref().filter(|(sizes, _)| sizes[..] == grid.sizes[..grid.axes])?;
    let count = axes.clone().filter(|&axis| grid.sizes[axis] > 1).count();
    let steps = steps.get(..count).filter(|_| count > 1)?;
    let from = steps[0].before.on(steps[0].axis);
    let is_alike = |step: &Step| {
        axes.contains(&step.axis)
            && (step.before.on(step.axis), step.after.on(step.axis)) == (from, Replicate)
    };
    // The ranks' order is that of the shards only if the inner axis split last.
    let is_in_order = !matches!(from, Shard(_)) || steps.is_sorted_by(|a, b| a.axis > b.axis);
    (steps.iter().all(is_alike) && is_in_order).then_some(count)
}

/// This rank's data under the layout `to`, given its data `local` under `from`.
pub(crate) fn redistribute(
    link: &Link,
    mut local: Array,
    from: &Spec,
    to: Layout,
) -> Result<Array> {
    if from.layout == to {
        return Ok(local);
    }
    let steps =
        plan(from.layout, to, local.pool().faults).filter(|step| from.grid.sizes[step.axis] > 1);
    let steps: SmallVec<[_; 2 * MAX_AXES]> = steps.collect();
    let mut rest = &steps[..];
    while let Some(&step) = rest.first() {
        (local, rest) = match flat_steps(link, from, rest) {
            Some(count) => (take_flat_step(link, &local, from, &rest[..count])?, &rest[count..]),
            None => (take_step(link, &local, from, step)?, &rest[1..]),
        };
    }
    Ok(local)
}
