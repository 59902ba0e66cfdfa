//! The flat reduction of a group's gradients.

use std::rc::Rc;

use super::group::{Group, Member, columns, pack};
use crate::autograd::{Backward, Edge, Gradients, Pass, Postponed};
use crate::device::{Array, Stream};
use crate::fault::Fault;
use crate::{CollectiveKind, DType, Placement, ReduceOp, Result, Tensor};

/// The node whose outputs are a forward's gathered parameters.
pub(super) struct Reduce(pub Rc<Group>);

impl Backward for Reduce {
    fn run(
        self: Box<Self>,
        outputs: Gradients,
        _: &[Option<Edge>],
        pass: &mut Pass,
    ) -> Result<Gradients> {
        let group = self.0;
        let (context, members) = (&group.mesh.rank.0, group.members()?);
        #[cfg(feature = "faults")]
        if context.faults.has(Fault::ForwardListLeak) {
            group.kept_by_fault.take();
        }
        for (member, grad) in members.iter().zip(outputs) {
            let Some(grad) = grad else { continue };
            // With a sharded batch the gradient is such a pending sum already.
            let pending = |layout: crate::layout::Layout, axis| {
                layout.with(axis, Placement::Partial(ReduceOp::Sum))
            };
            let share = grad
                .to(DType::F32)?
                .moved_to(group.data_axes().fold(member.whole.layout, pending))?;
            let unsynced = &member.parameter.0.unsynced;
            let earlier = unsynced
                .take()
                .filter(|_| !(pass.sync && context.faults.has(Fault::LostAccumulation)));
            let mut total = earlier.map_or(Ok(share.clone()), |earlier| earlier.add(&share))?;
            if context.faults.has(Fault::NarrowAccumulation) {
                let narrow = total.local().copy_as(group.compute_dtype())?.copy_as(DType::F32)?;
                total = Tensor::new(total.rank(), total.0.form.clone(), narrow);
            }
            unsynced.replace(Some(total));
        }
        if pass.sync {
            group.reduce(members, pass)?;
        } else {
            context.tape.postpone(Rc::<Group>::downgrade(&group));
        }
        Ok(Gradients::new())
    }
}

impl Postponed for Group {
    fn catch_up(&self, pass: &mut Pass) -> Result<()> {
        self.reduce(self.members()?, pass)
    }
}

fn accumulate(member: &Member, local: Array) -> Result<()> {
    let leaf = member.parameter.leaf()?;
    // A view would keep the whole flat buffer alive once its neighbours' gradients are replaced.
    let grad = Tensor::new(leaf.rank(), leaf.0.form.clone(), local.compact()?);
    leaf.leaf().expect("a parameter is a leaf").accumulate(grad)
}

impl Group {
    /// Starts to reduce every member's unsynchronized gradient into its sharded one.
    fn reduce(&self, mut members: Vec<Member>, pass: &mut Pass) -> Result<()> {
        let has_share = |member: &Member| member.parameter.0.unsynced.borrow().is_some();
        // Ranks that disagree on which parameters were used get an error, not each other's numbers.
        let used: Vec<usize> =
            (0..members.len()).filter(|&index| has_share(&members[index])).collect();
        members.retain(has_share);
        let shares = members.iter().filter_map(|member| member.parameter.0.unsynced.take());
        let (rank, grid) = (&self.mesh.rank, &self.mesh.grid);
        if members.is_empty() || self.data_axes().all(|axis| grid.sizes[axis] == 1) {
            let mut each = members.iter().zip(shares);
            return each.try_for_each(|(member, share)| accumulate(member, share.local()));
        }

        pass.finish_reduction()?;
        let width = members.iter().map(|member| member.width).sum();
        let flat = Array::empty(&rank.0.pool, &[self.shard_count(), width], DType::F32)?;
        columns(&members, &flat)
            .zip(shares)
            .try_for_each(|(rows, share)| pack(&rows, &share.local()))?;

        let (link, owner) = (rank.link(), self.owner(&used));
        let (scatter, peers) =
            (CollectiveKind::ReduceScatter(ReduceOp::Sum), grid.peers(self.shard_axis));
        let mut pending = link.start(&flat, Stream::Reduce, scatter, peers, &owner)?;
        if let Some(axis) =
            self.replicate_axis.filter(|_| !rank.0.faults.has(Fault::UnreducedReplicas))
        {
            let across = CollectiveKind::AllReduce(ReduceOp::Sum);
            pending = link.then(pending, Stream::Reduce, across, grid.peers(axis), Some(&owner))?;
        }
        pass.unfinished = Some(Box::new(move || {
            let row = pending.finish();
            members.iter().zip(columns(&members, &row)).try_for_each(|(member, part)| {
                accumulate(member, Member::unpadded(&part, member.shard.local_shape())?)
            })
        }));
        Ok(())
    }
}
