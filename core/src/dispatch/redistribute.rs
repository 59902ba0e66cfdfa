//! Carries out a redistribution plan. Collectives take blocks of equal size, so uneven shards are
//! padded on the way out and trimmed on arrival.

use crate::comm::Link;
use crate::device::{Array, Dims};
use crate::fault::Fault;
use crate::layout::Placement::{Partial, Replicate, Shard};
use crate::layout::{Layout, Spec, Step, chunk, plan};
use crate::{CollectiveKind, ReduceOp, Result};

/// Cuts `dim` into `parts` equal blocks, counted by a new first dimension.
fn to_blocks(array: &Array, dim: usize, parts: usize) -> Result<Array> {
    let padded = array.pad(dim, 0, array.shape()[dim].next_multiple_of(parts))?;
    Ok(padded.split_dim(dim, parts).move_dim(dim, 0))
}

/// Joins the blocks counted by the first dimension along their dimension `dim`.
fn from_blocks(blocks: &Array, dim: usize) -> Result<Array> {
    let mut shape: Dims = blocks.shape()[1..].iter().copied().collect();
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
        // One rank keeps the value of a sum; dividing it among all would round.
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
    // A copy, because a view of the result may live long and would keep the padding too.
    shape
        .iter()
        .enumerate()
        .fold(result, |padded, (dim, &len)| padded.narrow(dim, 0, len))
        .compact()
}

/// This rank's data under the layout `to`, given its data `local` under `from`.
pub(crate) fn redistribute(link: &Link, local: Array, from: &Spec, to: Layout) -> Result<Array> {
    if from.layout == to {
        return Ok(local);
    }
    plan(from.layout, to, local.pool().faults)
        .filter(|step| from.grid.sizes[step.axis] > 1)
        .try_fold(local, |local, step| take_step(link, &local, from, step))
}
