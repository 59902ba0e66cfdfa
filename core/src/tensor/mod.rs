//! The `Tensor` type, and the methods that read its metadata and values.

pub(crate) mod create;
mod distribute;

use std::cell::RefCell;
use std::fmt;
use std::hash::Hash;
use std::ops::Range;
use std::rc::Rc;

use crate::autograd::Source;
use crate::device::Array;
use crate::dispatch::rule::Function;
use crate::dispatch::{Key, redistribute};
use crate::error::ensure;
use crate::layout::{Layout, Meta, Region, Spec};
use crate::{DType, Element, Error, Placement, Rank, Result, Scalar};

/// A tensor that is distributed over a [`Mesh`](crate::Mesh), or a *plain* tensor, which is local
/// to one rank.
///
/// An op on distributed tensors gives what it would give on the whole tensors, whatever their
/// placements; the op chooses the placements of its result and communicates when it must. Names,
/// broadcasting, negative dimensions and type promotion are PyTorch's.
///
/// A clone is the same tensor. Any other result is an independent value: an in-place op never
/// changes a view, nor what autograd has saved.
///
/// ```
/// use shardcheck_core::{Placement::Shard, launch};
///
/// launch(2, |rank| {
///     let mesh = rank.mesh([("dp", 2)])?;
///     let x = mesh.tensor(&[1.0f32, 2.0, 3.0], &[3], &[Shard(0)])?.requiring_grad()?;
///     x.mul(&x)?.sum_all()?.backward()?;
///     assert_eq!(x.grad().unwrap().values::<f32>()?, [2.0, 4.0, 6.0]);
///     Ok(())
/// })?;
/// # Ok::<(), shardcheck_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor(pub(crate) Rc<Inner>);

pub(crate) struct Inner {
    pub rank: Rank,
    pub meta: Meta,
    pub local: RefCell<Array>,
    /// Where a gradient of this tensor goes, if it needs one.
    pub source: RefCell<Option<Source>>,
}

/// A tensor or a number.
#[derive(Clone, Copy, Debug)]
pub enum Operand<'a> {
    /// A tensor. A plain tensor can be combined with distributed tensors only if it is 0-d.
    Tensor(&'a Tensor),
    /// A number.
    Number(Scalar),
}

impl<'a> From<&'a Tensor> for Operand<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl<T: Into<Scalar>> From<T> for Operand<'_> {
    fn from(number: T) -> Self {
        Self::Number(number.into())
    }
}

impl<'a> Operand<'a> {
    pub(crate) fn tensor(self) -> Option<&'a Tensor> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            Self::Number(_) => None,
        }
    }

    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Tensor(tensor) => tensor.dtype(),
            Self::Number(number) => number.dtype(),
        }
    }
}

impl Tensor {
    pub(crate) fn new(rank: &Rank, meta: Meta, local: Array) -> Self {
        let (local, source) = (RefCell::new(local), RefCell::new(None));
        Self(Rc::new(Inner { rank: rank.clone(), meta, local, source }))
    }

    pub(crate) fn plain(rank: &Rank, local: Array) -> Self {
        Self::new(rank, Meta::plain(local.shape(), local.dtype()), local)
    }

    /// Runs a primitive on one or more tensors. The result has no history.
    #[inline]
    pub(crate) fn call(op: &(impl Function + Hash + 'static), inputs: &[&Self]) -> Result<Self> {
        Self::dispatch((op, &mut Key::of(op, inputs.len())), inputs)
    }

    /// All primitives share this code, which keeps it in the processor's cache.
    #[inline(never)]
    fn dispatch((op, key): (&dyn Function, &mut Key), inputs: &[&Self]) -> Result<Self> {
        let rank = inputs[0].rank();
        let is_own = |input: &&Self| Rc::ptr_eq(&input.rank().0, &rank.0);
        ensure!(inputs.iter().all(is_own), op.name(), "the tensors belong to different ranks");
        let mut run = |metas: &[&Meta], locals: &[&Array]| {
            let (meta, local) = rank.0.dispatcher.call((op, key), metas, locals)?;
            Ok(Self::new(rank, meta, local))
        };
        match *inputs {
            [a] => run(&[&a.0.meta], &[&a.0.local.borrow()]),
            [a, b] => run(&[&a.0.meta, &b.0.meta], &[&a.0.local.borrow(), &b.0.local.borrow()]),
            _ => {
                let metas: Vec<_> = inputs.iter().map(|input| &input.0.meta).collect();
                let locals: Vec<_> = inputs.iter().map(|input| input.0.local.borrow()).collect();
                run(&metas, &locals.iter().map(|local| &**local).collect::<Vec<_>>())
            }
        }
    }

    pub(crate) fn local(&self) -> Array {
        self.0.local.borrow().clone()
    }

    /// The local data, copied first if anything else could see it change.
    pub(crate) fn local_for_writing(&self) -> Result<Array> {
        let mut local = self.0.local.borrow_mut();
        if !local.is_exclusive() {
            *local = local.copy_as(local.dtype())?;
        }
        Ok(local.clone())
    }

    pub(crate) fn spec(&self) -> Option<&Spec> {
        self.0.meta.spec()
    }

    /// The error of an op that cannot take this tensor.
    pub(crate) fn invalid(&self, op: &'static str, reason: impl fmt::Display) -> Error {
        Error::invalid(op, format_args!("{reason}, given {}", self.0.meta))
    }

    /// The rank that holds this handle.
    pub fn rank(&self) -> &Rank {
        &self.0.rank
    }

    /// The shape of the whole tensor.
    pub fn shape(&self) -> &[usize] {
        self.0.meta.shape()
    }

    /// The number of dimensions.
    pub fn ndim(&self) -> usize {
        self.shape().len()
    }

    /// The number of elements of the whole tensor.
    pub fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.meta.dtype()
    }

    /// One placement per mesh axis, or `None` for a plain tensor.
    pub fn placements(&self) -> Option<&[Placement]> {
        self.spec().map(Spec::placements)
    }

    /// The mesh axes in the order in which they split a dimension that they share. The order is
    /// left to right, except that FSDP splits what tensor parallelism has split already.
    pub fn split_order(&self) -> Vec<usize> {
        self.spec()
            .map_or_else(Vec::new, |spec| spec.layout.split_order()[..spec.grid.axes].to_vec())
    }

    /// The shape of this rank's part.
    pub fn local_shape(&self) -> &[usize] {
        self.spec().map_or(self.shape(), |spec| &spec.region().shape)
    }

    /// For each dimension, the indices that this rank holds.
    pub(crate) fn local_ranges(&self) -> Vec<Range<usize>> {
        match self.spec() {
            Some(spec) => spec.region().ranges().collect(),
            None => Region::whole(self.shape()).ranges().collect(),
        }
    }

    fn read<T: Element>(&self, local: &Array) -> Result<Vec<T>> {
        if T::DTYPE != self.dtype() {
            return Err(self.invalid("values", format_args!("the elements are not {}", T::DTYPE)));
        }
        Ok(local.download()?.chunks_exact(size_of::<T>()).map(T::from_bytes).collect())
    }

    /// This rank's elements in row-major order. The call waits for the device, and runs no collective.
    pub fn local_values<T: Element>(&self) -> Result<Vec<T>> {
        self.read(&self.local())
    }

    /// All elements in row-major order. Every rank must call this method.
    pub fn values<T: Element>(&self) -> Result<Vec<T>> {
        let Some(spec) = self.spec() else { return self.local_values() };
        self.read(&redistribute(self.rank().link(), self.local(), spec, Layout::REPLICATED)?)
    }

    /// The only element. Every rank must call this method.
    pub fn item<T: Element>(&self) -> Result<T> {
        if self.numel() != 1 {
            return Err(self.invalid("item", "expected exactly one element"));
        }
        Ok(self.values()?[0])
    }

    /// The same values without their history.
    pub fn detach(&self) -> Self {
        Self::new(self.rank(), self.0.meta.clone(), self.local())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({})", self.0.meta)
    }
}
