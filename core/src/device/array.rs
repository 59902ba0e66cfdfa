//! One rank's data: a strided view of a buffer.
//!
//! Every element of an array lies inside its buffer. The view methods keep that true by asserting
//! their arguments, which callers have validated; the kernel launches rely on it.

use std::rc::{Rc, Weak};

use super::kernel::View;
use super::pool::{Buffer, Pool};
use super::{Address, Dims, MAX_DIMS, padded};
use crate::{DType, Error, Result};

#[derive(Clone)]
pub(crate) struct Array {
    buffer: Rc<Buffer>,
    dtype: DType,
    ndim: u8,
    /// The shape, followed by ones.
    sizes: [usize; MAX_DIMS],
    strides: [isize; MAX_DIMS],
    /// The offset into the buffer, in elements.
    offset: isize,
}

/// Refers to a whole array without keeping its buffer.
pub(crate) struct WeakArray {
    buffer: Weak<Buffer>,
    dtype: DType,
    shape: Dims,
}

impl WeakArray {
    /// The array, backed by memory of unspecified content, if any view of it is still alive.
    pub fn restore(&self) -> Result<Option<Array>> {
        let Some(buffer) = self.buffer.upgrade() else { return Ok(None) };
        buffer.restore()?;
        Ok(Some(Array::row_major(buffer, &self.shape, self.dtype, 0)))
    }
}

impl Array {
    /// A contiguous array of unspecified content.
    pub fn empty(pool: &Rc<Pool>, shape: &[usize], dtype: DType) -> Result<Self> {
        let bytes = shape.iter().try_fold(dtype.size_bytes(), |bytes, &n| bytes.checked_mul(n));
        let Some(bytes) = bytes else { return Err(Error::OutOfMemory { bytes: usize::MAX }) };
        Ok(Self::row_major(Rc::new(Buffer::new(pool, bytes)?), shape, dtype, 0))
    }

    #[inline(always)]
    fn row_major(buffer: Rc<Buffer>, shape: &[usize], dtype: DType, offset: isize) -> Self {
        let (sizes, mut strides) = (padded(shape, 1), [1isize; MAX_DIMS]);
        // Only the strides of an array without elements can overflow, and those are never followed.
        for dim in (1..MAX_DIMS).rev() {
            strides[dim - 1] = strides[dim].wrapping_mul(sizes[dim] as isize);
        }
        Self { buffer, dtype, ndim: shape.len() as u8, sizes, strides, offset }
    }

    pub fn pool(&self) -> &Rc<Pool> {
        &self.buffer.pool
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    fn ndim(&self) -> usize {
        self.ndim.into()
    }

    pub fn shape(&self) -> &[usize] {
        &self.sizes[..self.ndim()]
    }

    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.ndim()]
    }

    pub fn len(&self) -> usize {
        self.sizes.iter().product()
    }

    pub fn is_contiguous(&self) -> bool {
        let (mut dense, mut is_in_place) = (1, true);
        for (&size, &stride) in self.shape().iter().zip(&self.strides).rev() {
            is_in_place &= size == 1 || stride == dense;
            dense = dense.wrapping_mul(size as isize);
        }
        is_in_place || dense == 0
    }

    /// Whether both arrays have the same shape and strides.
    pub(super) fn is_congruent(&self, other: &Self) -> bool {
        let is_same = |dim: usize| {
            self.sizes[dim] == other.sizes[dim] && self.strides[dim] == other.strides[dim]
        };
        self.ndim == other.ndim && (0..self.ndim()).all(is_same)
    }

    /// Whether writing to this array can change no other.
    pub fn is_exclusive(&self) -> bool {
        Rc::strong_count(&self.buffer) == 1 && self.is_contiguous()
    }

    /// Whether this array is all of its buffer, in row-major order.
    pub fn is_compact(&self) -> bool {
        self.len() * self.dtype.size_bytes() == self.buffer.bytes && self.is_contiguous()
    }

    pub fn shares_buffer(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.buffer, &other.buffer)
    }

    /// Returns this array's memory to the pool, even though views of it are alive. The array must
    /// come straight from [`Array::empty`].
    pub fn release(self) -> WeakArray {
        assert!(self.offset == 0 && self.is_contiguous());
        self.buffer.release();
        let shape = Dims::from_array_len(self.sizes, self.ndim());
        WeakArray { buffer: Rc::downgrade(&self.buffer), dtype: self.dtype, shape }
    }

    /// The address of the first element.
    #[inline]
    pub fn address(&self) -> Result<Address> {
        Ok(self.buffer.address()?.offset(self.offset as usize * self.dtype.size_bytes()))
    }

    /// Writes the strides that repeat this array to fill `shape`.
    pub(super) fn write_strides(&self, shape: &[usize], strides: &mut [isize; MAX_DIMS]) {
        assert!(self.ndim() <= shape.len());
        let added = shape.len() - self.ndim();
        *strides = [0; MAX_DIMS];
        for (dim, &size) in self.shape().iter().enumerate() {
            if size != 1 {
                assert_eq!(size, shape[added + dim]);
                strides[added + dim] = self.strides[dim];
            }
        }
    }

    pub(super) fn view(&self) -> Result<View> {
        let mut view = View::flat(self.address()?, self.dtype);
        self.write_strides(self.shape(), &mut view.strides);
        Ok(view)
    }

    pub fn expand(&self, shape: &[usize]) -> Self {
        let mut view = self.clone();
        (view.ndim, view.sizes) = (shape.len() as u8, padded(shape, 1));
        self.write_strides(shape, &mut view.strides);
        view
    }

    pub fn narrow(&self, dim: usize, start: usize, len: usize) -> Self {
        assert!(start + len <= self.shape()[dim]);
        let mut view = self.clone();
        view.sizes[dim] = len;
        if len > 0 && self.len() > 0 {
            view.offset += start as isize * self.strides[dim];
        }
        view
    }

    /// Dimension `d` of the result is dimension `order[d]` of this array.
    pub fn permute(&self, order: &[usize]) -> Self {
        let (mut view, mut used) = (self.clone(), 0u32);
        for (to, &from) in order.iter().enumerate() {
            (view.sizes[to], view.strides[to]) = (self.sizes[from], self.strides[from]);
            used |= 1 << from;
        }
        assert!(order.len() == self.ndim() && used + 1 == 1 << order.len());
        view
    }

    pub fn move_dim(&self, from: usize, to: usize) -> Self {
        assert!(from.max(to) < self.ndim());
        let (mut view, mut at) = (self.clone(), from);
        while at != to {
            let next = if at < to { at + 1 } else { at - 1 };
            view.sizes.swap(at, next);
            view.strides.swap(at, next);
            at = next;
        }
        view
    }

    /// Swaps the last two dimensions.
    pub fn transposed(&self) -> Self {
        self.move_dim(self.ndim() - 1, self.ndim() - 2)
    }

    pub fn flip(&self, dim: usize) -> Self {
        let mut view = self.clone();
        if self.len() > 0 {
            view.offset += (self.shape()[dim] as isize - 1) * self.strides[dim];
            view.strides[dim] = -self.strides[dim];
        }
        view
    }

    /// Views `dim` as `parts` equal runs, in two dimensions.
    pub fn split_dim(&self, dim: usize, parts: usize) -> Self {
        let len = self.shape()[dim] / parts;
        assert!(len * parts == self.sizes[dim] && self.ndim() < MAX_DIMS);
        let mut view = self.clone();
        for at in dim..self.ndim() {
            (view.sizes[at + 1], view.strides[at + 1]) = (self.sizes[at], self.strides[at]);
        }
        (view.sizes[dim], view.sizes[dim + 1]) = (parts, len);
        view.strides[dim] = self.strides[dim].wrapping_mul(len as isize);
        view.ndim += 1;
        view
    }

    /// The same elements in row-major order under another shape: a view if possible, else a copy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let view = if self.is_contiguous() {
            Self::row_major(Rc::clone(&self.buffer), shape, self.dtype, self.offset)
        } else if self.shape() == shape {
            self.clone()
        } else {
            Self::row_major(self.copy_as(self.dtype)?.buffer, shape, self.dtype, 0)
        };
        assert_eq!(self.len(), view.len());
        Ok(view)
    }
}
