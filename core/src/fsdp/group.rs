//! Which parameters a group has, and how they lie in its flat buffers.

use std::cell::{Cell, RefCell};
use std::hash::BuildHasher;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::FsdpOptions;
use crate::comm::{GroupTag, Pending};
use crate::device::Array;
use crate::error::ensure;
use crate::fault::Fault;
use crate::layout::{Layout, Spec, SpecData};
use crate::nn::{Claim, Parameter, distinct};
use crate::{DType, Mesh, Placement, Result, Tensor};

pub(super) struct Group {
    pub mesh: Mesh,
    pub shard_axis: usize,
    pub replicate_axis: Option<usize>,
    pub param_dtype: Option<DType>,
    pub reduce_dtype: DType,
    pub divide_factor: Option<f64>,
    pub prefetched: RefCell<Option<Gather>>,
    /// The tensors that an injected fault keeps alive.
    #[cfg(feature = "faults")]
    pub kept_by_fault: RefCell<Vec<Tensor>>,
    name: Arc<str>,
    serial: u64,
    reshard_after_forward: Option<bool>,
    is_enclosed: Rc<Cell<bool>>,
    /// The parameters that this group took. An enclosing group may take some of them over.
    claimed: Vec<Parameter>,
}

/// An all-gather that has been started.
pub(super) struct Gather {
    pub members: Members,
    pub version: u64,
    /// `None` if the shards already are the whole parameters.
    pub pending: Option<Pending>,
}

/// One value for each parameter of a group. A layer with a weight and a bias needs no allocation.
pub(super) type PerMember<T> = SmallVec<[T; 2]>;
pub(super) type Members = PerMember<Member>;

/// A parameter's part in a flat buffer, which has one row per rank of the shard axis.
pub(super) struct Member {
    pub parameter: Parameter,
    /// The sharded leaf.
    pub shard: Tensor,
    /// The spec of the gathered parameter, which tensor parallelism may still shard.
    pub whole: Spec,
    /// The elements per row: the largest shard. Shorter shards are padded.
    pub width: usize,
}

impl Member {
    /// The start of `padded`, which holds the rows of one or all ranks, as an array of `shape`.
    pub fn unpadded(padded: &Array, shape: &[usize]) -> Result<Array> {
        match shape.iter().product() {
            len if len == padded.len() => padded.reshape(shape),
            len => padded.reshape(&[padded.len()])?.narrow(0, 0, len).reshape(shape),
        }
    }
}

/// Each member's columns of `flat`, whose last dimension is as long as their widths together.
pub(super) fn columns(members: &[Member], flat: &Array) -> impl Iterator<Item = Array> {
    members.iter().scan(0, move |start, member| {
        *start += member.width;
        Some(flat.narrow(flat.shape().len() - 1, *start - member.width, member.width))
    })
}

/// Copies `source` to the start of `rows`, row after row, and zeroes the rest.
pub(super) fn pack(rows: &Array, source: &Array) -> Result<()> {
    let (count, width, len) = (rows.shape()[0], rows.shape()[1], source.len());
    if width == 0 {
        return Ok(());
    }
    if len == count * width {
        return rows.copy_from(&source.reshape(&[count, width])?);
    }
    let (source, full) = (source.reshape(&[len])?, len / width);
    if full > 0 {
        let whole_rows = source.narrow(0, 0, full * width).reshape(&[full, width])?;
        rows.narrow(0, 0, full).copy_from(&whole_rows)?;
    }
    rows.narrow(0, full, count - full).fill(0.into())?;
    match len % width {
        0 => Ok(()),
        rest => {
            let last_row = rows.narrow(0, full, 1).narrow(1, 0, rest);
            last_row.copy_from(&source.narrow(0, full * width, rest))
        }
    }
}

impl Group {
    pub fn new(
        named: Vec<(String, Parameter)>,
        kind: &str,
        mesh: &Mesh,
        options: FsdpOptions,
    ) -> Result<Self> {
        let FsdpOptions {
            shard,
            replicate,
            reshard_after_forward,
            param_dtype,
            reduce_dtype,
            divide_factor,
            name,
        } = options;
        let replicate_axis = replicate.map(|axis| mesh.axis(&axis)).transpose()?;
        let first_free = usize::from(replicate_axis == Some(0));
        let shard_axis = shard.map_or(Ok(first_free), |axis| mesh.axis(&axis))?;
        let are_two = shard_axis < mesh.grid.axes && replicate_axis != Some(shard_axis);
        ensure!(are_two, "fully_shard", "shard and replicate need two different mesh axes");
        let are_floating = param_dtype.into_iter().chain(reduce_dtype).all(DType::is_float);
        ensure!(are_floating, "fully_shard", "param_dtype and reduce_dtype must be floating");
        let divides = divide_factor.is_none_or(|factor| factor > 0.0 && factor.is_finite());
        ensure!(divides, "fully_shard", "divide_factor must be positive and finite");

        let mut uses = FxHashMap::<usize, usize>::default();
        for (name, parameter) in &named {
            ensure!(
                !parameter.shape().is_empty(),
                "fully_shard",
                "{name} has no dimension to shard"
            );
            *uses.entry(parameter.id()).or_default() += 1;
        }
        let serial = mesh.rank.next_serial();
        let mut group = Self {
            mesh: mesh.clone(),
            shard_axis,
            replicate_axis,
            param_dtype,
            reduce_dtype: reduce_dtype.unwrap_or(DType::F32),
            divide_factor,
            prefetched: RefCell::default(),
            #[cfg(feature = "faults")]
            kept_by_fault: RefCell::default(),
            name: name.unwrap_or_else(|| format!("{kind} #{serial}")).into(),
            serial,
            reshard_after_forward,
            is_enclosed: Rc::default(),
            claimed: Vec::new(),
        };
        for parameter in distinct(named.into_iter().map(|(_, parameter)| parameter)) {
            group.claim(uses[&parameter.id()], parameter)?;
        }
        Ok(group)
    }

    /// Adds `parameter` to this group, unless all its `uses` are inside an inner group.
    fn claim(&mut self, uses: usize, parameter: Parameter) -> Result<()> {
        let inner = parameter.0.claim.borrow().clone();
        if let Some(inner) = &inner {
            inner.is_enclosed.set(true);
            if inner.uses >= uses || self.mesh.rank.0.faults.has(Fault::TieInInnerGroup) {
                return Ok(());
            }
        }
        parameter.relayout(&self.mesh.rank, self.mesh.grid, |layout: Layout| {
            let layout =
                inner.map_or(layout, |inner| layout.with(inner.shard_axis, Placement::Replicate));
            let is_free = self.data_axes().all(|axis| layout.on(axis) == Placement::Replicate);
            ensure!(
                is_free,
                "fully_shard",
                "tensor parallelism shards {parameter:?} along the same axis"
            );
            Ok(layout.with(self.shard_axis, Placement::Shard(0)))
        })?;
        let is_enclosed = Rc::clone(&self.is_enclosed);
        parameter.0.claim.replace(Some(Claim { is_enclosed, uses, shard_axis: self.shard_axis }));
        self.claimed.push(parameter);
        Ok(())
    }

    /// The axes along which ranks see different parts of the batch.
    pub fn data_axes(&self) -> impl Iterator<Item = usize> + use<> {
        [self.shard_axis].into_iter().chain(self.replicate_axis)
    }

    pub fn shard_count(&self) -> usize {
        self.mesh.grid.sizes[self.shard_axis]
    }

    pub fn compute_dtype(&self) -> DType {
        self.param_dtype.unwrap_or(DType::F32)
    }

    pub fn reshards(&self) -> bool {
        self.reshard_after_forward.unwrap_or(self.is_enclosed.get())
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Marks a collective as this group's, for the members at these positions.
    pub fn tag(&self, positions: &[usize]) -> GroupTag {
        GroupTag {
            name: Arc::clone(&self.name),
            digest: FxBuildHasher.hash_one((self.serial, positions)),
        }
    }

    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let is_own = |claim: &Claim| Rc::ptr_eq(&claim.is_enclosed, &self.is_enclosed);
        self.claimed
            .iter()
            .filter(move |parameter| parameter.0.claim.borrow().as_ref().is_some_and(is_own))
    }

    /// A counter that changes whenever the values of one of the group's parameters do.
    pub fn version(&self) -> u64 {
        self.parameters().map(|parameter| parameter.0.version.get()).sum()
    }

    pub fn members(&self) -> Result<Members> {
        let mut members = Members::with_capacity(self.claimed.len());
        for parameter in self.parameters() {
            let shard = parameter.leaf()?;
            let spec = shard.spec().expect("a parameter is distributed");
            let layout = spec.layout.with(self.shard_axis, Placement::Replicate);
            let data = SpecData { layout, dtype: self.compute_dtype(), ..SpecData::clone(spec) };
            let whole = self.mesh.rank.0.dispatcher.specs.intern(data);
            let shape = &whole.region().shape;
            let width =
                shape[0].div_ceil(self.shard_count()) * shape[1..].iter().product::<usize>();
            members.push(Member { parameter: parameter.clone(), shard, whole, width });
        }
        Ok(members)
    }
}
