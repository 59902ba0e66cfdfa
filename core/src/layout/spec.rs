//! Specs: the mesh, shape, dtype and placements of a distributed tensor, as in PyTorch's `DTensorSpec`.
//!
//! Specs are interned: a rank has one per distinct description, and the table drops it with its
//! last reference. The table counts references as well as specs, since a leaked reference to a
//! shared spec changes nothing else.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Deref;
use std::rc::{Rc, Weak};

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use super::{Grid, Layout, MAX_AXES, Placement, Region};
use crate::device::{Dims, to_dims};
use crate::{Census, DType};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SpecData {
    pub grid: Grid,
    pub shape: Dims,
    pub dtype: DType,
    pub layout: Layout,
}

impl SpecData {
    pub fn new(grid: Grid, shape: &[usize], dtype: DType, layout: Layout) -> Self {
        Self { grid, shape: to_dims(shape), dtype, layout }
    }
}

impl Hash for SpecData {
    /// Leaves out the rank's coordinates, which follow from the mesh's sizes.
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.grid.sizes.iter().for_each(|size| size.hash(hasher));
        self.shape.iter().for_each(|size| size.hash(hasher));
        (self.grid.axes, self.dtype, self.layout).hash(hasher);
    }
}

#[derive(Default)]
pub(crate) struct SpecTable {
    /// Each interned spec, with the hash of its data.
    interned: RefCell<HashTable<(u64, Weak<Entry>)>>,
    created: Cell<u64>,
    live: Cell<usize>,
    references: Cell<usize>,
}

struct Entry {
    data: SpecData,
    hash: u64,
    numel: usize,
    region: Region,
    placements: [Placement; MAX_AXES],
    /// A unique id. Unlike an address, an id is never reused and is the same on a replay.
    id: u64,
    table: Rc<SpecTable>,
}

pub(crate) struct Spec(Rc<Entry>);

impl SpecTable {
    pub fn intern(self: &Rc<Self>, data: SpecData) -> Spec {
        let (mut interned, hash) = (self.interned.borrow_mut(), FxBuildHasher.hash_one(&data));
        let alike = interned.iter_hash(hash).filter(|(own, _)| *own == hash);
        let mut alive = alike.filter_map(|(_, entry)| entry.upgrade());
        if let Some(entry) = alive.find(|entry| entry.data == data) {
            return Spec::counted(entry);
        }
        let spec = self.create(data);
        interned.insert_unique(hash, (hash, Rc::downgrade(&spec.0)), |(hash, _)| *hash);
        spec
    }

    /// Creates a spec without interning it.
    pub fn create(self: &Rc<Self>, data: SpecData) -> Spec {
        self.live.set(self.live.get() + 1);
        Spec::counted(Rc::new(Entry {
            hash: FxBuildHasher.hash_one(&data),
            numel: data.shape.iter().product(),
            region: data.layout.region(&data.grid, &data.shape),
            placements: data.layout.placements(),
            id: self.created.replace(self.created.get() + 1),
            table: Rc::clone(self),
            data,
        }))
    }

    pub fn count(&self, census: &mut Census) {
        census.specs = self.live.get();
        census.spec_references = self.references.get();
    }

    pub fn fingerprint(&self, hasher: &mut impl Hasher) {
        let interned = self.interned.borrow();
        let each = interned.iter().map(|(hash, entry)| {
            // Squaring keeps the sum from cancelling the hash's linear structure.
            let hash = FxBuildHasher.hash_one((hash, entry.strong_count()));
            hash.wrapping_mul(hash.rotate_left(32) | 1)
        });
        each.fold(0, u64::wrapping_add).hash(hasher);
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.table.live.set(self.table.live.get() - 1);
        let is_this = |(_, entry): &(u64, Weak<Self>)| std::ptr::eq(entry.as_ptr(), self);
        if let Ok(slot) = self.table.interned.borrow_mut().find_entry(self.hash, is_this) {
            slot.remove();
        }
    }
}

impl Spec {
    fn counted(entry: Rc<Entry>) -> Self {
        entry.table.references.set(entry.table.references.get() + 1);
        Self(entry)
    }

    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The number of elements of the whole tensor.
    pub fn numel(&self) -> usize {
        self.0.numel
    }

    /// The block that this rank holds.
    pub fn region(&self) -> &Region {
        &self.0.region
    }

    pub fn placements(&self) -> &[Placement] {
        &self.0.placements[..self.grid.axes]
    }

    pub fn shares_mesh(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0.table, &other.0.table) && self.grid == other.grid
    }

    pub fn with_layout(&self, layout: Layout) -> Self {
        if layout == self.layout {
            return self.clone();
        }
        self.0.table.intern(SpecData { layout, ..self.0.data.clone() })
    }
}

impl Clone for Spec {
    fn clone(&self) -> Self {
        Self::counted(Rc::clone(&self.0))
    }
}

impl Drop for Spec {
    fn drop(&mut self) {
        self.0.table.references.set(self.0.table.references.get() - 1);
    }
}

impl Deref for Spec {
    type Target = SpecData;

    fn deref(&self) -> &SpecData {
        &self.0.data
    }
}

/// Everything about a tensor except its values.
#[derive(Clone)]
pub(crate) enum Meta {
    Distributed(Spec),
    /// A plain local tensor, which is on no mesh. It is behind a pointer, so that the tensors and
    /// autograd edges of the usual kind stay small.
    Plain(Rc<(Dims, DType)>),
}

impl Meta {
    pub fn plain(shape: &[usize], dtype: DType) -> Self {
        Self::Plain(Rc::new((to_dims(shape), dtype)))
    }

    pub fn spec(&self) -> Option<&Spec> {
        match self {
            Self::Distributed(spec) => Some(spec),
            Self::Plain(_) => None,
        }
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Distributed(spec) => &spec.shape,
            Self::Plain(plain) => &plain.0,
        }
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::Distributed(spec) => spec.dtype,
            Self::Plain(plain) => plain.1,
        }
    }
}

impl fmt::Display for Meta {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype(), self.shape())?;
        let Some(spec) = self.spec() else { return f.write_str(" (plain)") };
        let placements: Vec<String> = spec.placements().iter().map(Placement::to_string).collect();
        write!(f, " at [{}]", placements.join(", "))
    }
}
