//! The flat reduction of a group's gradients.

use std::rc::Rc;

use super::group::{Group, Member, Members, PerMember, columns, pack};
use crate::autograd::{Backward, Edge, Gradients, Pass, Postponed};
use crate::comm::Pending;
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
            // With a sharded batch the gradient is already `Partial(Sum)` on the data-parallel axes.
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
                total = Tensor::new(total.rank(), total.0.meta.clone(), narrow);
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
    fn catch_up(self: Rc<Self>, pass: &mut Pass) -> Result<()> {
        self.reduce(self.members()?, pass)
    }
}

/// The members that hold something in `slot`, their positions, and what they hold.
fn take_held(
    all: Members,
    slot: fn(&Member) -> Option<Tensor>,
) -> (Members, PerMember<usize>, PerMember<Tensor>) {
    let mut members = Members::with_capacity(all.len());
    let (mut positions, mut held) = (PerMember::new(), PerMember::new());
    for (position, member) in all.into_iter().enumerate() {
        let Some(tensor) = slot(&member) else { continue };
        members.push(member);
        positions.push(position);
        held.push(tensor);
    }
    (members, positions, held)
}

impl Group {
    /// Starts to reduce every member's unsynchronized gradient into its sharded one.
    fn reduce(self: &Rc<Self>, all: Members, pass: &mut Pass) -> Result<()> {
        let (rank, grid) = (&self.mesh.rank, &self.mesh.grid);
        let defers = self.replicate_axis.is_some() && !pass.all_reduce;
        let is_in_stages =
            defers || all.iter().any(|member| member.parameter.0.scattered.borrow().is_some());
        let unsynced = |member: &Member| member.parameter.0.unsynced.take();
        if !is_in_stages && self.data_axes().all(|axis| grid.sizes[axis] == 1) {
            let mut each = all.iter().filter_map(|member| Some((member, unsynced(member)?)));
            return each.try_for_each(|(member, share)| self.accumulate(member, share.local()));
        }
        let (members, used, shares) = take_held(all, unsynced);
        if !members.is_empty() {
            pass.finish_reduction()?;
            let flat = self.packed(&members, shares, self.shard_count())?;
            // Ranks that disagree on which parameters were used get an error, not each other's numbers.
            let (scatter, tag) = (CollectiveKind::ReduceScatter(ReduceOp::Sum), self.tag(&used));
            let pending = rank.link().start(
                &flat,
                Stream::Reduce,
                scatter,
                grid.peers(self.shard_axis),
                &tag,
            )?;
            if !is_in_stages {
                return self.sum_replicas(pending, members, &used, pass);
            }
            self.set_aside(&members, &pending.finish())?;
        }
        if defers {
            rank.0.tape.postpone(Rc::<Self>::downgrade(self));
            return Ok(());
        }
        let (members, used, rows) =
            take_held(self.members()?, |member| member.parameter.0.scattered.take());
        if members.is_empty() {
            return Ok(());
        }
        pass.finish_reduction()?;
        let row = self.packed(&members, rows, 1)?;
        self.sum_replicas(Pending::ready(&row.reshape(&[row.len()])?)?, members, &used, pass)
    }

    /// Packs `gradients` into a flat buffer of the reduce dtype.
    fn packed(
        &self,
        members: &[Member],
        gradients: PerMember<Tensor>,
        rows: usize,
    ) -> Result<Array> {
        let context = &self.mesh.rank.0;
        let dtype =
            if context.faults.has(Fault::WideReduction) { DType::F32 } else { self.reduce_dtype };
        let width = members.iter().map(|member| member.width).sum();
        let flat = Array::empty(&context.pool, &[rows, width], dtype)?;
        columns(members, &flat)
            .zip(gradients)
            .try_for_each(|(rows, grad)| pack(&rows, &grad.local()))?;
        Ok(flat)
    }

    /// Adds a reduce-scattered row to what awaits the all-reduce.
    fn set_aside(&self, members: &[Member], row: &Array) -> Result<()> {
        let rank = &self.mesh.rank;
        for (member, part) in members.iter().zip(columns(members, row)) {
            let (part, slot) =
                (Tensor::plain(rank, part.copy_as(DType::F32)?), &member.parameter.0.scattered);
            let earlier = slot.take().filter(|_| !rank.0.faults.has(Fault::LostScatter));
            slot.replace(Some(earlier.map_or(Ok(part.clone()), |earlier| earlier.add(&part))?));
        }
        Ok(())
    }

    /// Starts HSDP's all-reduce of a reduce-scattered row, and has the pass deliver the result.
    fn sum_replicas(
        self: &Rc<Self>,
        mut pending: Pending,
        members: Members,
        used: &[usize],
        pass: &mut Pass,
    ) -> Result<()> {
        let (rank, group) = (&self.mesh.rank, Rc::clone(self));
        if let Some(axis) =
            self.replicate_axis.filter(|_| !rank.0.faults.has(Fault::UnreducedReplicas))
        {
            let (across, peers) =
                (CollectiveKind::AllReduce(ReduceOp::Sum), self.mesh.grid.peers(axis));
            pending =
                rank.link().then(pending, Stream::Reduce, across, peers, Some(&self.tag(used)))?;
        }
        pass.unfinished = Some(Box::new(move || {
            let row = pending.finish();
            members.iter().zip(columns(&members, &row)).try_for_each(|(member, part)| {
                group.accumulate(member, Member::unpadded(&part, member.shard.local_shape())?)
            })
        }));
        Ok(())
    }

    fn accumulate(&self, member: &Member, local: Array) -> Result<()> {
        let leaf = member.parameter.leaf()?;
        // A view would keep the whole flat buffer alive once its neighbours' gradients are replaced.
        let local = if local.dtype() == DType::F32 {
            local.compact()?
        } else {
            local.copy_as(DType::F32)?
        };
        let mut grad = Tensor::new(leaf.rank(), leaf.0.meta.clone(), local);
        if let Some(factor) = self.divide_factor {
            let is_faulty =
                self.replicate_axis.is_some() && leaf.rank().0.faults.has(Fault::DividedTwice);
            grad = grad.div(if is_faulty { factor * factor } else { factor })?;
        }
        leaf.leaf().expect("a parameter is a leaf").accumulate(grad)
    }
}
