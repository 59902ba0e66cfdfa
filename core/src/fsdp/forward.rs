//! One forward of a group, and the node that gathers it again for the backward.

use std::rc::Rc;

use smallvec::smallvec;

use super::group::{Gather, Group, Member, PerMember};
use super::reduce::Reduce;
use crate::autograd::{Backward, Edge, Gradients, Node, Pass, Source};
use crate::device::{Array, WeakArray};
use crate::error::ensure;
#[cfg(feature = "faults")]
use crate::fault::Fault;
use crate::layout::Meta;
use crate::nn::GatheredGuard;
use crate::{Result, Tensor};

impl Group {
    pub fn prefetch(&self) -> Result<bool> {
        if self.parameters().next().is_none() {
            return Ok(false);
        }
        self.prefetched.replace(Some(self.current_gather()?));
        Ok(true)
    }

    fn current_gather(&self) -> Result<Gather> {
        let prefetched = self.prefetched.take().filter(|gather| gather.version == self.version());
        prefetched.map_or_else(|| self.start_gather(), Ok)
    }

    pub fn forward(
        self: &Rc<Self>,
        input: &Tensor,
        module: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let input = match self.param_dtype {
            Some(dtype) if input.dtype().is_float() => input.to(dtype)?,
            _ => input.clone(),
        };
        if self.parameters().next().is_none() {
            return module(&input);
        }

        // Each parameter gets a buffer of its own, so that the flat buffer can be freed at once.
        let mut buffers = PerMember::new();
        let members = self.current_gather()?.finish(|_, rows| {
            buffers.push(if self.uses_shards_directly() {
                rows
            } else {
                rows.copy_as(rows.dtype())?
            });
            Ok(())
        })?;
        let guard = self.lend(&members, &buffers)?;
        let mut output = module(&input)?;
        drop(guard);

        let context = &self.mesh.rank.0;
        #[cfg(feature = "faults")]
        if context.faults.has(Fault::ForwardListLeak) {
            self.kept_by_fault.borrow_mut().push(output.detach());
        }
        #[cfg(feature = "faults")]
        if context.faults.has(Fault::GatheredNotReleased) {
            self.kept_by_fault.replace(
                buffers.iter().map(|buffer| Tensor::plain(input.rank(), buffer.clone())).collect(),
            );
            buffers.clear();
        }
        if !self.reshards() || self.uses_shards_directly() {
            return Ok(output);
        }
        if buffers.iter().any(|buffer| buffer.shares_buffer(&output.local())) {
            output = output.copy()?;
        }
        let released = buffers.into_iter().map(Array::release).collect();
        let Some(edge) = output.edge().filter(|_| context.tape.is_recording()) else {
            return Ok(output);
        };
        let regather =
            Regather { group: Rc::clone(self), released, version: self.version(), gather: None };
        let node = Node::new(&context.tape, smallvec![Some(edge)], regather);
        Ok(output.detach().with_source(Source::Node(node, 0)))
    }

    /// Makes the gathered tensors the outputs of one node. That node is older than the module's
    /// nodes, so it runs when they have all delivered their gradients.
    fn lend<'a>(
        self: &Rc<Self>,
        members: &'a [Member],
        buffers: &[Array],
    ) -> Result<GatheredGuard<'a>> {
        let mut guard = GatheredGuard::default();
        let (rank, tape) = (&self.mesh.rank, &self.mesh.rank.0.tape);
        let node =
            tape.is_recording().then(|| Node::new(tape, smallvec![], Reduce(Rc::clone(self))));
        for (index, (member, buffer)) in members.iter().zip(buffers).enumerate() {
            let local = Member::unpadded(buffer, &member.whole.region().shape)?;
            let mut whole = Tensor::new(rank, Meta::Distributed(member.whole.clone()), local);
            if let Some(node) = node.as_ref().filter(|_| !member.parameter.is_frozen()) {
                whole = whole.with_source(Source::Node(Rc::clone(node), index));
            }
            guard.lend(&member.parameter, whole);
        }
        Ok(guard)
    }
}

/// The node that all-gathers, for the backward, the released parameters that the graph still refers
/// to. Each is freed with the last node that needs it.
struct Regather {
    group: Rc<Group>,
    released: PerMember<WeakArray>,
    version: u64,
    gather: Option<Gather>,
}

impl Regather {
    fn gather(&mut self) -> Result<Gather> {
        let (group, name) = (&self.group, self.group.name());
        ensure!(
            group.version() == self.version,
            "backward",
            "FSDP group {name:?} changed since its forward"
        );
        self.gather.take().map_or_else(|| group.start_gather(), Ok)
    }
}

impl Backward for Regather {
    fn prefetch(&mut self) -> Result<bool> {
        self.gather = Some(self.gather()?);
        Ok(true)
    }

    fn run(
        mut self: Box<Self>,
        outputs: Gradients,
        _: &[Option<Edge>],
        _: &mut Pass,
    ) -> Result<Gradients> {
        self.gather()?.finish(|index, rows| {
            let buffer = self.released.get(index).map(WeakArray::restore).transpose()?.flatten();
            buffer.map_or(Ok(()), |buffer| buffer.copy_from(&rows))
        })?;
        Ok(outputs)
    }
}
