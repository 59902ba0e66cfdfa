//! The flat all-gather of a group's parameters.

use super::group::{Gather, Group, Members, columns, pack};
use crate::comm::GroupTag;
use crate::device::{Array, Stream};
use crate::fault::Fault;
use crate::{CollectiveKind, DType, Result};

impl Group {
    /// Whether each shard already is the whole parameter, in the dtype to compute in.
    pub fn uses_shards_directly(&self) -> bool {
        self.shard_count() == 1 && self.compute_dtype() == DType::F32
    }

    pub fn start_gather(&self) -> Result<Gather> {
        let (rank, members) = (&self.mesh.rank, self.members()?);
        #[cfg(feature = "faults")]
        let members = self.stale_if_injected(members);
        if self.uses_shards_directly() {
            return Ok(Gather { members, version: self.version(), pending: None });
        }
        let width = members.iter().map(|member| member.width).sum();
        let row = Array::empty(&rank.0.pool, &[1, width], self.compute_dtype())?;
        for (member, part) in members.iter().zip(columns(&members, &row)) {
            pack(&part, &member.shard.local())?;
        }
        let (row, peers) = (row.reshape(&[width])?, self.mesh.grid.peers(self.shard_axis));
        let mut tag = self.tag(&[]);
        if rank.0.faults.has(Fault::AnonymousGather) {
            tag = GroupTag { name: "".into(), digest: 0 };
        }
        let pending =
            rank.link().start(&row, Stream::Gather, CollectiveKind::AllGather, peers, &tag)?;
        Ok(Gather { members, version: self.version(), pending: Some(pending) })
    }

    /// The members with the shards that they had at the first gather, if `Fault::StaleParameters`
    /// is injected.
    #[cfg(feature = "faults")]
    fn stale_if_injected(&self, mut members: Members) -> Members {
        if self.mesh.rank.0.faults.has(Fault::StaleParameters) {
            let first_seen = &mut *self.kept_by_fault.borrow_mut();
            first_seen
                .extend(members.iter().skip(first_seen.len()).map(|member| member.shard.detach()));
            members.iter_mut().zip(first_seen).for_each(|(member, old)| member.shard = old.clone());
        }
        members
    }
}

impl Gather {
    /// Waits, and hands `receive` each member's index and its shards, one rank to a row.
    pub fn finish(self, mut receive: impl FnMut(usize, Array) -> Result<()>) -> Result<Members> {
        match self.pending {
            Some(pending) => {
                let flat = pending.finish();
                columns(&self.members, &flat)
                    .enumerate()
                    .try_for_each(|(index, rows)| receive(index, rows))?;
            }
            None => {
                let mut each = self.members.iter().enumerate();
                each.try_for_each(|(index, member)| receive(index, member.shard.local()))?;
            }
        }
        Ok(self.members)
    }
}
