//! FSDP's parameter groups, and the collectives that each must issue.

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::check::graph::ForwardPass;
use crate::{Checker, Fsdp, Instruction, Mesh, Net, NetId, Op};

/// What a collective does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum CollectiveKind {
    /// Gathers a group's parameters.
    AllGather,
    /// Sums a group's gradients and leaves each rank its shard.
    ReduceScatter,
    /// Sums the gradient shards over HSDP's replicas.
    AllReduce,
}

/// One collective of an FSDP group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Collective {
    /// The kind of collective.
    pub kind: CollectiveKind,
    /// The mesh axis along which the collective runs.
    pub axis: usize,
    /// The size of the larger of its input and output buffers.
    pub bytes: usize,
}

/// Parameters that are gathered and reduced together.
pub(crate) struct Group {
    /// The group's layer, or `None` for the root group.
    pub layer: Option<usize>,
    pub parameters: Vec<usize>,
    pub reshards: bool,
}

impl Net {
    /// The groups that have parameters; none without FSDP.
    fn groups(&self) -> Vec<Group> {
        let Some(fsdp) = self.fsdp else { return Vec::new() };
        let tied: Vec<usize> =
            self.parameters.iter().filter_map(|parameter| parameter.tied_to).collect();
        let mut members = BTreeMap::<_, Vec<usize>>::new();
        for (index, parameter) in self.distinct() {
            let is_inner =
                self.grouped.binary_search(&parameter.layer).is_ok() && !tied.contains(&index);
            members.entry(is_inner.then_some(parameter.layer)).or_default().push(index);
        }
        let group = |(layer, parameters): (Option<usize>, _)| Group {
            layer,
            parameters,
            reshards: fsdp.reshard_after_forward.unwrap_or(layer.is_some()),
        };
        members.into_iter().map(group).collect()
    }

    /// The groups that a forward through the given layers calls.
    pub(crate) fn groups_called(&self, layers: &[usize]) -> impl Iterator<Item = Group> {
        self.groups()
            .into_iter()
            .filter(|group| group.layer.is_none_or(|layer| layers.binary_search(&layer).is_ok()))
    }

    /// The elements of a rank's shard of a parameter, padded to the size of the largest shard.
    pub(crate) fn shard_elements(&self, mesh: &Mesh, index: usize, rank: usize) -> usize {
        let parameter = &self.parameters[index];
        let shape = match parameter.parallel_dim {
            Some(_) => Cow::Owned(self.parallel_layout(mesh, index).local_shape(
                mesh,
                &parameter.spec.shape,
                rank,
            )),
            None => Cow::Borrowed(&parameter.spec.shape),
        };
        shape[0].div_ceil(self.shard_ranks(mesh)) * shape[1..].iter().product::<usize>()
    }
}

/// Whether a parameter has a gradient that awaits the reduce-scatter, and one that awaits the all-reduce.
type Waiting = [bool; 2];

/// Collects the collectives that one rank must issue.
struct Ledger<'a> {
    mesh: &'a Mesh,
    rank: usize,
    owed: Vec<Collective>,
}

impl Ledger<'_> {
    fn owe(&mut self, kind: CollectiveKind, net: &Net, parameters: &[usize]) {
        let Some(Fsdp { shard_axis, replicate_axis, reduce_dtype, .. }) = net.fsdp else { return };
        let ranks = self.mesh.axes[shard_axis].size;
        let (axis, bytes_per_element) = match kind {
            CollectiveKind::AllGather => {
                (Some(shard_axis), ranks * net.compute_dtype().size_bytes())
            }
            CollectiveKind::ReduceScatter => (Some(shard_axis), ranks * reduce_dtype.size_bytes()),
            CollectiveKind::AllReduce => (replicate_axis, reduce_dtype.size_bytes()),
        };
        if let Some(axis) = axis.filter(|&axis| self.mesh.axes[axis].size > 1) {
            let elements: usize = parameters
                .iter()
                .map(|&index| net.shard_elements(self.mesh, index, self.rank))
                .sum();
            self.owed.push(Collective { kind, axis, bytes: elements * bytes_per_element });
        }
    }

    /// Reduce-scatters and then all-reduces a group's waiting gradients, as far as `sync` and `all_reduce` allow.
    fn reduce(
        &mut self,
        net: &Net,
        group: &Group,
        waiting: &mut [Waiting],
        backward: &Instruction,
    ) {
        let stages = [
            (CollectiveKind::ReduceScatter, backward.flag("sync")),
            (CollectiveKind::AllReduce, !net.defers(backward)),
        ];
        for (stage, (kind, _)) in stages.into_iter().enumerate().filter(|(_, (_, runs))| *runs) {
            let mut reduced = group.parameters.clone();
            reduced.retain(|&index| std::mem::take(&mut waiting[index][stage]));
            reduced.iter().for_each(|&index| waiting[index][1] = stage == 0);
            if !reduced.is_empty() {
                self.owe(kind, net, &reduced);
            }
        }
    }

    fn backward(
        &mut self,
        net: &Net,
        pass: &ForwardPass,
        waiting: &mut [Waiting],
        backward: &Instruction,
    ) {
        let mut produced = vec![false; net.parameters.len()];
        for index in pass.layers.iter().flat_map(|&layer| net.used_by(layer)) {
            produced[index] = !net.parameters[index].frozen;
        }
        let first_trained = pass.layers.iter().copied().find(|&layer| net.trains(layer));
        for group in net.groups_called(&pass.layers) {
            let after_trained =
                group.layer.is_none_or(|layer| first_trained.is_some_and(|first| first <= layer));
            if group.reshards && (pass.input_requires_grad || after_trained) {
                self.owe(CollectiveKind::AllGather, net, &group.parameters);
            }
            if group.parameters.iter().any(|&index| produced[index]) {
                group.parameters.iter().for_each(|&index| waiting[index][0] |= produced[index]);
                self.reduce(net, &group, waiting, backward);
            }
        }
    }
}

impl Checker {
    /// The [`owed_traffic`](Self::owed_traffic) of each rank.
    pub fn owed_traffic_by_rank(&self, instruction: &Instruction) -> Vec<Vec<Collective>> {
        let (ranks, first) = (self.mesh().ranks(), self.owed_traffic(instruction, 0));
        // Ranks issue the same collectives, and only tensor parallelism makes their sizes differ.
        if first.is_empty() || self.nets.values().all(|net| net.parallel_axis.is_none()) {
            return vec![first; ranks];
        }
        let others = (1..ranks).map(|rank| self.owed_traffic(instruction, rank));
        [first].into_iter().chain(others).collect()
    }

    /// The collectives that FSDP must issue on `rank` for an instruction, sorted. Call this before applying it.
    pub fn owed_traffic(&self, instruction: &Instruction, rank: usize) -> Vec<Collective> {
        let sharded = || self.nets.iter().filter(|(_, net)| net.fsdp.is_some());
        let relevant =
            matches!(instruction.op, Op::Forward | Op::Backward) && sharded().next().is_some();
        if !relevant || self.preview(instruction).is_err() {
            return Vec::new();
        }
        let mut ledger = Ledger { mesh: self.mesh(), rank, owed: Vec::new() };
        if let Some(net) = instruction.names_read().find_map(|name| self.net(name)) {
            for group in
                net.groups_called(&net.layers_except(instruction.ints("skip")).unwrap_or_default())
            {
                ledger.owe(CollectiveKind::AllGather, net, &group.parameters);
            }
        } else if let Some(root) = self.tensor(instruction.name("input")).and_then(|info| info.node)
        {
            let reached = self.graph.reached_from(root);
            let passes = |id: NetId| {
                let all =
                    reached.iter().filter_map(|&node| self.graph[node].history()?.pass.as_ref());
                all.filter(move |pass| pass.net == id)
            };
            for (&id, net) in sharded() {
                let mut waiting: Vec<_> = net
                    .parameters
                    .iter()
                    .map(|param| [param.awaits_scatter, param.awaits_all_reduce])
                    .collect();
                passes(id).for_each(|pass| ledger.backward(net, pass, &mut waiting, instruction));
                net.groups()
                    .iter()
                    .for_each(|group| ledger.reduce(net, group, &mut waiting, instruction));
            }
        }
        ledger.owed.sort_unstable();
        ledger.owed
    }
}
