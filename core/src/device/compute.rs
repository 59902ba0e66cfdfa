//! Safe kernel launches on arrays. Each method checks what its kernel's contract needs.

use std::rc::Rc;

use arrayvec::ArrayVec;

use super::kernel::{
    AdamWItem, AdamWSettings, Fold, Generate, Kernel, Lanes, Map, MapOp, Pattern, Source, Table,
    View,
};
use super::pool::Buffer;
use super::{Address, Array, Dims, Pool, Stream, to_dims};
use crate::{DType, Result, Scalar};

/// An input of a pointwise kernel. Arrays are broadcast.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    Array(&'a Array),
    Number(Scalar),
}

/// Merges neighbouring dimensions that every view walks in one stride, and drops those of size 1.
pub(super) fn coalesce(shape: &[usize], views: &mut [&mut View]) -> Dims {
    let mut merged = Dims::new();
    for (dim, &size) in shape.iter().enumerate().filter(|(_, size)| **size != 1) {
        let continues = |last: usize| {
            views.iter().all(|view| view.strides[last] == view.strides[dim] * size as isize)
        };
        match merged.len().checked_sub(1) {
            Some(last) if continues(last) => merged[last] *= size,
            _ => merged.push(size),
        }
        views.iter_mut().for_each(|view| view.strides[merged.len() - 1] = view.strides[dim]);
    }
    if merged.is_empty() {
        merged.push(1);
        views.iter_mut().for_each(|view| view.strides[0] = 1);
    }
    merged
}

impl Array {
    /// Launches a kernel that writes this array, unless it is empty.
    ///
    /// # Safety
    /// As for [`Device::launch`](super::Device::launch).
    unsafe fn write(&self, kernel: &Kernel<'_>) -> Result<()> {
        if self.len() == 0 {
            return Ok(());
        }
        // SAFETY: the caller upholds this function's safety contract.
        unsafe { self.pool().device.launch(Stream::Compute, kernel) }
    }

    /// As [`Array::write`], for a kernel that may need memory to work in.
    ///
    /// # Safety
    /// As for [`Array::write`], apart from the scratch.
    pub(super) unsafe fn write_with_scratch(
        &self,
        kernel: impl Fn(Address) -> Kernel<'static>,
    ) -> Result<()> {
        let bytes = self.pool().device.scratch_bytes(&kernel(Address(0)));
        // Round the size up to a power of two, so that kernels of many sizes share a few buffers.
        let lend = || Buffer::new(self.pool(), bytes.next_power_of_two());
        let scratch = (bytes > 0).then(lend).transpose()?;
        let address = scratch.as_ref().map_or(Ok(Address(0)), Buffer::address)?;
        // SAFETY: the caller upholds the safety contract, and the scratch is fresh.
        unsafe { self.write(&kernel(address)) }
    }

    pub fn upload(pool: &Rc<Pool>, shape: &[usize], dtype: DType, bytes: &[u8]) -> Result<Self> {
        let array = Self::empty(pool, shape, dtype)?;
        assert_eq!(bytes.len(), array.len() * dtype.size_bytes());
        if !bytes.is_empty() {
            // SAFETY: the array is contiguous and exactly as long as `bytes`.
            unsafe { pool.device.upload(array.address()?, bytes)? };
        }
        Ok(array)
    }

    /// The elements in row-major order. Waits for the device.
    pub fn download(&self) -> Result<Vec<u8>> {
        let dense = self.contiguous()?;
        let mut bytes = vec![0; self.len() * self.dtype().size_bytes()];
        // SAFETY: `dense` is contiguous and exactly as long as `bytes`.
        unsafe { self.pool().device.download(dense.address()?, &mut bytes)? };
        Ok(bytes)
    }

    /// Overwrites this array's elements, which no input may share.
    pub fn assign(&self, op: MapOp, inputs: &[Input<'_>]) -> Result<()> {
        let (mut sources, len) = ([Source::Number(Scalar::Int(0)); 3], self.len());
        let sources = &mut sources[..inputs.len()];
        let mut is_flat = self.is_contiguous();
        for (source, input) in sources.iter_mut().zip(inputs) {
            match *input {
                Input::Array(array) => {
                    assert!(!array.shares_buffer(self));
                    is_flat &= array.is_congruent(self);
                    *source = Source::View(View::flat(array.address()?, array.dtype()));
                }
                Input::Number(number) => *source = Source::Number(number),
            }
        }
        let mut map =
            Map { op, shape: &[len], out: View::flat(self.address()?, self.dtype()), inputs: &[] };
        let merged;
        if !is_flat {
            merged = self.set_strides(&mut map.out, sources, inputs);
            map.shape = &merged;
        }
        map.inputs = sources;
        // SAFETY: the views cover the arrays' own elements, and the output shares no buffer.
        unsafe { self.write(&Kernel::Map(map)) }
    }

    /// Makes the views of this array and of its broadcast `inputs` fit one shape, and returns it.
    #[inline(never)]
    fn set_strides(&self, out: &mut View, sources: &mut [Source], inputs: &[Input<'_>]) -> Dims {
        let mut views = ArrayVec::<&mut View, 4>::new();
        for (source, input) in sources.iter_mut().zip(inputs) {
            if let (Source::View(view), Input::Array(array)) = (source, input) {
                array.write_strides(self.shape(), &mut view.strides);
                views.push(view);
            }
        }
        self.write_strides(self.shape(), &mut out.strides);
        views.push(out);
        coalesce(self.shape(), &mut views)
    }

    pub fn copy_from(&self, source: &Self) -> Result<()> {
        self.assign(MapOp::Copy, &[Input::Array(source)])
    }

    pub fn fill(&self, value: Scalar) -> Result<()> {
        self.assign(MapOp::Copy, &[Input::Number(value.rounded_to(self.dtype()))])
    }

    pub fn full(pool: &Rc<Pool>, shape: &[usize], dtype: DType, value: Scalar) -> Result<Self> {
        let array = Self::empty(pool, shape, dtype)?;
        array.fill(value)?;
        Ok(array)
    }

    pub fn zeros(pool: &Rc<Pool>, shape: &[usize], dtype: DType) -> Result<Self> {
        Self::full(pool, shape, dtype, Scalar::Int(0))
    }

    /// A contiguous copy in `dtype`.
    pub fn copy_as(&self, dtype: DType) -> Result<Self> {
        let copy = Self::empty(self.pool(), self.shape(), dtype)?;
        copy.copy_from(self)?;
        Ok(copy)
    }

    pub fn contiguous(&self) -> Result<Self> {
        if self.is_contiguous() { Ok(self.clone()) } else { self.copy_as(self.dtype()) }
    }

    /// The same values, keeping no more memory alive than they need.
    pub fn compact(self) -> Result<Self> {
        if self.is_compact() { Ok(self) } else { self.copy_as(self.dtype()) }
    }

    /// This array at `start` along `dim`, among zeros that make up `len`.
    pub fn pad(&self, dim: usize, start: usize, len: usize) -> Result<Self> {
        let mut shape = to_dims(self.shape());
        let own = std::mem::replace(&mut shape[dim], len);
        if own == len {
            return Ok(self.clone());
        }
        let padded = Self::zeros(self.pool(), &shape, self.dtype())?;
        padded.narrow(dim, start, own).copy_from(self)?;
        Ok(padded)
    }

    /// Fills this contiguous array as the block at `offsets` of a tensor of `whole`.
    pub fn generate(&self, pattern: Pattern, whole: &[usize], offsets: &[usize]) -> Result<()> {
        assert!(self.is_contiguous() && whole.len() == self.shape().len());
        let strides: Dims = (0..whole.len()).map(|dim| whole[dim + 1..].iter().product()).collect();
        let first = offsets.iter().zip(&strides).map(|(offset, stride)| offset * stride).sum();
        let (out, dtype, shape) = (self.address()?, self.dtype(), self.shape());
        let generate = Generate { pattern, out, dtype, shape, first, strides: &strides };
        // SAFETY: the kernel writes this contiguous array and reads nothing.
        unsafe { self.write(&Kernel::Generate(generate)) }
    }

    /// Describes this contiguous array with `dims` as the middle one of three dimensions.
    fn lanes(&self, dims: std::ops::Range<usize>, out: &Self) -> Result<Lanes> {
        Ok(Lanes {
            input: self.address()?,
            out: out.address()?,
            dtype: self.dtype(),
            outer: self.shape()[..dims.start].iter().product(),
            inner: self.shape()[dims.end..].iter().product(),
            len: self.shape()[dims].iter().product(),
        })
    }

    /// Reduces `dims`, which are in ascending order, and removes them.
    pub fn reduce(&self, fold: Fold, dims: &[usize]) -> Result<Self> {
        let kept: Dims = (0..self.shape().len()).filter(|dim| !dims.contains(dim)).collect();
        let shape: Dims = kept.iter().map(|&dim| self.shape()[dim]).collect();
        let first = dims.first().copied().unwrap_or(0);
        let order = kept[..first].iter().chain(dims).chain(&kept[first..]);
        let input = self.permute(&order.copied().collect::<Dims>()).contiguous()?;
        let dtype = if fold == Fold::ArgMax { DType::I64 } else { self.dtype() };
        let out = Self::empty(self.pool(), &shape, dtype)?;
        // SAFETY: `input` is contiguous, and the fresh `out` has its shape less the reduced run.
        unsafe { out.write(&Kernel::Reduce(fold, input.lanes(first..first + dims.len(), &out)?))? };
        Ok(out)
    }

    pub fn cumsum(&self, dim: usize) -> Result<Self> {
        let input = self.contiguous()?;
        let out = Self::empty(self.pool(), self.shape(), self.dtype())?;
        // SAFETY: both are contiguous and of one shape, and `out` is fresh.
        unsafe { out.write(&Kernel::Cumsum(input.lanes(dim..dim + 1, &out)?))? };
        Ok(out)
    }

    /// Describes this table, `indices` and `rows`, after checking that they fit each other.
    fn table(&self, indices: &Self, rows: &Self, first_row: usize, total: usize) -> Result<Table> {
        let &[local_rows, width] = self.shape() else { panic!("a table has two dimensions") };
        assert!([self, indices, rows].iter().all(|array| array.is_contiguous()));
        assert!(indices.dtype() == DType::I64 && rows.dtype() == self.dtype());
        assert_eq!(rows.len(), indices.len() * width);
        Ok(Table {
            table: self.address()?,
            indices: indices.address()?,
            rows: rows.address()?,
            dtype: self.dtype(),
            count: indices.len(),
            width,
            first_row,
            local_rows,
            total_rows: total,
        })
    }

    /// The rows at `indices` of a table of `total` rows, of which this is the part from `first_row`.
    pub fn lookup(&self, indices: &Self, first_row: usize, total: usize) -> Result<Self> {
        if self.shape()[1] == 0 {
            // No kernel runs for an empty result, and the indices must be checked all the same.
            Self::empty(self.pool(), &[0, 1], self.dtype())?.lookup(indices, 0, total)?;
        }
        let (table, indices) = (self.contiguous()?, indices.contiguous()?);
        let shape: Dims = indices.shape().iter().copied().chain([self.shape()[1]]).collect();
        let rows = Self::empty(self.pool(), &shape, self.dtype())?;
        // SAFETY: `table` checked the sizes, the kernel checks the indices, and `rows` is fresh.
        unsafe { rows.write(&Kernel::Lookup(table.table(&indices, &rows, first_row, total)?))? };
        Ok(rows)
    }

    /// The gradient of [`Array::lookup`]: these rows summed into a table of `total` rows.
    pub fn scatter_add(&self, indices: &Self, total: usize) -> Result<Self> {
        let (rows, indices) = (self.copy_as(DType::F32)?, indices.contiguous()?);
        let shape = [total, self.shape()[self.shape().len() - 1]];
        let sums = Self::zeros(self.pool(), &shape, DType::F32)?;
        if rows.len() > 0 {
            let table = sums.table(&indices, &rows, 0, total)?;
            // SAFETY: `table` checked the sizes, the kernel checks the indices, and `sums` is fresh.
            unsafe { sums.write(&Kernel::ScatterAdd(table))? };
        }
        if self.dtype() == DType::F32 { Ok(sums) } else { sums.copy_as(self.dtype()) }
    }

    /// Updates, in one launch, each `[value, gradient, mean, square, step]` in place.
    pub fn adamw(settings: AdamWSettings, groups: &[[Self; 5]]) -> Result<()> {
        let Some([first, ..]) = groups.first() else { return Ok(()) };
        let mut items = Vec::with_capacity(groups.len());
        for group in groups {
            let len = group[0].len();
            let mut addresses = [Address(0); 5];
            for (at, array) in group.iter().enumerate() {
                assert!(array.dtype() == DType::F32 && array.is_contiguous());
                assert!(array.len() == if at == 4 { 1 } else { len });
                assert!(!group[..at].iter().any(|other| other.shares_buffer(array)));
                addresses[at] = array.address()?;
            }
            let [value, gradient, mean, square, step] = addresses;
            items.push(AdamWItem { value, gradient, mean, square, step, len });
        }
        // SAFETY: each item's arrays are contiguous, disjoint `f32`s of the stated lengths.
        unsafe { first.pool().device.launch(Stream::Compute, &Kernel::AdamW(settings, &items)) }
    }
}
