//! A trainable tensor that exists only as each rank's shard.

use std::cell::{Cell, RefCell};
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::Init;
use crate::dispatch::check_shape;
use crate::error::ensure;
use crate::layout::{Grid, Layout, Spec, SpecData};
use crate::{DType, Error, Mesh, Placement, Rank, Result, Tensor};

/// A `float32` tensor that an optimizer trains. Clones are the same parameter: to tie two layers,
/// give one a clone of the other's.
#[derive(Clone)]
pub struct Parameter(pub(crate) Rc<Inner>);

pub(crate) struct Inner {
    shape: Vec<usize>,
    data: RefCell<Data>,
    seed: Cell<Option<u64>>,
    place: RefCell<Option<Place>>,
    is_frozen: Cell<bool>,
    /// A counter that rises whenever the values change.
    pub version: Cell<u64>,
    pub claim: RefCell<Option<Claim>>,
    /// The whole parameter, while its FSDP group runs a forward.
    gathered: RefCell<Option<Tensor>>,
    /// This rank's unsharded share of the gradient, from backwards that did not synchronize.
    pub unsynced: RefCell<Option<Tensor>>,
    /// This rank's padded shard of the gradient as one plain row, which HSDP has yet to sum over
    /// the replicas.
    pub scattered: RefCell<Option<Tensor>>,
}

/// While this guard lives, the parameters compute with their gathered tensors. Dropping it, even in
/// a panic, restores the shards.
#[derive(Default)]
pub(crate) struct GatheredGuard<'a>(SmallVec<[&'a Parameter; 4]>);

impl<'a> GatheredGuard<'a> {
    pub fn lend(&mut self, parameter: &'a Parameter, whole: Tensor) {
        parameter.0.gathered.replace(Some(whole));
        self.0.push(parameter);
    }
}

impl Drop for GatheredGuard<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|parameter| _ = parameter.0.gathered.take());
    }
}

enum Data {
    Unmade(Init),
    Made(Tensor),
}

#[derive(Clone)]
struct Place {
    rank: Rank,
    grid: Grid,
    layout: Layout,
}

/// A parameter's membership of an FSDP group.
#[derive(Clone)]
pub(crate) struct Claim {
    /// Identifies the group, and says whether another group encloses it.
    pub is_enclosed: Rc<Cell<bool>>,
    /// How often the group's module uses the parameter.
    pub uses: usize,
    pub shard_axis: usize,
}

impl PartialEq for Parameter {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Parameter {}

impl Hash for Parameter {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Rc::as_ptr(&self.0).hash(hasher);
    }
}

impl std::fmt::Debug for Parameter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Parameter({:?})", self.shape())
    }
}

/// The first occurrence of each parameter.
pub(crate) fn distinct(parameters: impl IntoIterator<Item = Parameter>) -> Vec<Parameter> {
    let mut seen = FxHashSet::default();
    parameters.into_iter().filter(|parameter| seen.insert(parameter.id())).collect()
}

impl Parameter {
    /// A parameter that is on no mesh and has no data yet.
    pub fn new(shape: &[usize], init: Init) -> Self {
        Self(Rc::new(Inner {
            shape: shape.to_vec(),
            data: RefCell::new(Data::Unmade(init)),
            seed: Cell::new(None),
            place: RefCell::new(None),
            is_frozen: Cell::new(false),
            version: Cell::new(0),
            claim: RefCell::new(None),
            gathered: RefCell::new(None),
            unsynced: RefCell::new(None),
            scattered: RefCell::new(None),
        }))
    }

    /// An id that differs from that of every other live parameter.
    pub(crate) fn id(&self) -> usize {
        Rc::as_ptr(&self.0).addr()
    }

    /// The shape of the whole parameter.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// Discards the values and the gradient, if any, and starts from `init`.
    pub fn set_init(&self, init: Init) {
        self.0.data.replace(Data::Unmade(init));
        self.0.unsynced.take();
        self.0.scattered.take();
        self.mark_changed();
    }

    pub(super) fn set_seed(&self, seed: u64) {
        self.0.seed.set(Some(seed));
    }

    pub(crate) fn mark_changed(&self) {
        self.0.version.set(self.0.version.get() + 1);
    }

    /// Stops gradients for this parameter from the next forward on.
    pub fn freeze(&self) {
        self.0.is_frozen.set(true);
    }

    /// Whether [`Parameter::freeze`] was called.
    pub(crate) fn is_frozen(&self) -> bool {
        self.0.is_frozen.get()
    }

    /// Replicates this parameter on `mesh`, unless it is on that mesh already.
    pub fn place(&self, mesh: &Mesh) -> Result<()> {
        self.relayout(&mesh.rank, mesh.grid, Ok)
    }

    /// Shards dimension `dim` along the mesh axis `axis`, for tensor parallelism.
    pub fn shard(&self, mesh: &Mesh, axis: &str, dim: usize) -> Result<()> {
        let axis = mesh.axis(axis)?;
        ensure!(dim < self.shape().len(), "parallelize", "{self:?} has no dimension {dim}");
        ensure!(self.0.claim.borrow().is_none(), "parallelize", "call this before fully_shard");
        self.relayout(&mesh.rank, mesh.grid, |layout| Ok(layout.with(axis, Placement::Shard(dim))))
    }

    /// Changes the layout, which starts as replicated, and moves the values if they exist.
    pub(crate) fn relayout(
        &self,
        rank: &Rank,
        grid: Grid,
        change: impl FnOnce(Layout) -> Result<Layout>,
    ) -> Result<()> {
        check_shape(self.shape()).map_err(|reason| Error::invalid("parameter", reason))?;
        let fresh = || Place { rank: rank.clone(), grid, layout: Layout::REPLICATED };
        let place = self.0.place.borrow().clone().unwrap_or_else(fresh);
        let is_here = Rc::ptr_eq(&place.rank.0, &rank.0) && place.grid == grid;
        ensure!(is_here, "parameter", "{self:?} is on another mesh");
        let layout = change(place.layout)?;
        if let Data::Made(leaf) = &mut *self.0.data.borrow_mut()
            && layout != place.layout
        {
            ensure!(
                leaf.grad().is_none(),
                "parameter",
                "{self:?} cannot be resharded while it has a gradient"
            );
            *leaf = leaf.stored_at(layout)?.requiring_grad()?;
        }
        self.0.place.replace(Some(Place { layout, ..place }));
        self.0.seed.set(Some(self.0.seed.get().unwrap_or_else(|| rank.next_serial())));
        Ok(())
    }

    /// The sharded leaf that collects the gradient, made now if need be.
    pub(crate) fn leaf(&self) -> Result<Tensor> {
        let init = match &*self.0.data.borrow() {
            Data::Made(leaf) => return Ok(leaf.clone()),
            Data::Unmade(init) => init.clone(),
        };
        let (rank, spec) = self.spec()?;
        let leaf = init.make(&rank, spec, self.0.seed.get().unwrap_or(0))?.requiring_grad()?;
        self.0.data.replace(Data::Made(leaf.clone()));
        Ok(leaf)
    }

    /// The parameter's rank and spec, whether or not its values exist yet.
    pub(crate) fn spec(&self) -> Result<(Rank, Spec)> {
        let unplaced = || Error::invalid("parameter", format!("{self:?} is on no mesh yet"));
        let Place { rank, grid, layout } = self.0.place.borrow().clone().ok_or_else(unplaced)?;
        let spec =
            rank.0.dispatcher.specs.intern(SpecData::new(grid, self.shape(), DType::F32, layout));
        Ok((rank, spec))
    }

    /// Takes over values that have this parameter's spec, without making its initial ones.
    pub(crate) fn store(&self, value: Tensor) -> Result<()> {
        match &mut *self.0.data.borrow_mut() {
            Data::Made(leaf) => _ = leaf.0.local.replace(value.local()),
            unmade => *unmade = Data::Made(value.requiring_grad()?),
        }
        self.mark_changed();
        Ok(())
    }

    pub(super) fn gathered(&self) -> Option<Tensor> {
        self.0.gathered.borrow().clone()
    }

    /// Whether part of this parameter's gradient awaits a synchronizing backward.
    pub(crate) fn awaits_sync(&self) -> bool {
        self.0.unsynced.borrow().is_some() || self.0.scattered.borrow().is_some()
    }

    /// The tensor to compute with in a forward on `input`: under FSDP, the gathered parameter.
    pub fn tensor(&self, input: &Tensor) -> Result<Tensor> {
        if let Some(gathered) = self.gathered() {
            return Ok(gathered);
        }
        let spec = input
            .spec()
            .ok_or_else(|| input.invalid("forward", "a layer's input must be distributed"))?;
        self.relayout(input.rank(), spec.grid, Ok)?;
        let leaf = self.leaf()?;
        Ok(if self.is_frozen() { leaf.detach() } else { leaf })
    }

    /// The current values, as they are sharded.
    pub fn value(&self) -> Result<Tensor> {
        Ok(self.leaf()?.detach())
    }

    /// Replaces the values with those of `value`, under any placements.
    ///
    /// ```
    /// use shardcheck_core::nn::{Init, Parameter};
    /// use shardcheck_core::{Placement::Replicate, launch};
    ///
    /// launch(2, |rank| {
    ///     let mesh = rank.mesh([("dp", 2)])?;
    ///     let bias = Parameter::new(&[3], Init::constant(0.0));
    ///     bias.shard(&mesh, "dp", 0)?;
    ///     bias.set_value(&mesh.tensor(&[1.0f32, 2.0, 3.0], &[3], &[Replicate])?)?;
    ///     assert_eq!(bias.value()?.values::<f32>()?, [1.0, 2.0, 3.0]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), shardcheck_core::Error>(())
    /// ```
    pub fn set_value(&self, value: &Tensor) -> Result<()> {
        let leaf = self.leaf()?;
        leaf.rank().no_grad(|| leaf.copy_(value))?;
        self.mark_changed();
        Ok(())
    }

    /// The gradient, sharded as the values are. Gradients from a backward with `sync(false)` are
    /// not included until a later backward reduces them.
    pub fn grad(&self) -> Option<Tensor> {
        match &*self.0.data.borrow() {
            Data::Made(leaf) => leaf.grad(),
            Data::Unmade(_) => None,
        }
    }

    /// Clears the gradient, including any part that awaits a synchronizing backward.
    pub(crate) fn clear_grad(&self) {
        self.0.unsynced.take();
        self.0.scattered.take();
        if let Data::Made(leaf) = &*self.0.data.borrow() {
            leaf.clear_grad();
        }
    }
}
