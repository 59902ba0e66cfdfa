//! Matrix products. `bf16` is multiplied as `f32`, and integers by plain loops.

mod float;
mod tiles;

use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::{slice, slice_mut};
use crate::DType;
use crate::device::kernel::{Matmul, Matrices};
use crate::fault::Faults;
use float::Product;

/// Element `[row, column]` is `data[row * strides[0] + column * strides[1]]`. One stride is 1.
#[derive(Clone, Copy)]
struct Matrix<'a, T = f32> {
    data: &'a [T],
    rows: usize,
    columns: usize,
    strides: [usize; 2],
}

impl<'a, T: Copy> Matrix<'a, T> {
    /// Matrix `index` of a batch.
    ///
    /// # Safety
    /// It holds `T`s in a live allocation that nothing writes during `'a`.
    unsafe fn of(batch: &Matrices, index: usize, rows: usize, columns: usize) -> Self {
        let strides = if batch.transposed { [1, batch.leading] } else { [batch.leading, 1] };
        let first = batch.address.offset(index * batch.batch_stride * size_of::<T>());
        // SAFETY: the slice runs from the matrix's first element to its last.
        let data =
            unsafe { slice(first, (rows - 1) * strides[0] + (columns - 1) * strides[1] + 1) };
        Self { data, rows, columns, strides }
    }

    fn over<U>(self, data: &[U]) -> Matrix<'_, U> {
        Matrix { data, rows: self.rows, columns: self.columns, strides: self.strides }
    }

    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> T {
        self.data[row * self.strides[0] + column * self.strides[1]]
    }

    #[inline(always)]
    fn transposed(self) -> Self {
        let Self { data, rows, columns, strides: [down, across] } = self;
        Self { data, rows: columns, columns: rows, strides: [across, down] }
    }

    #[inline(always)]
    fn has_dense_rows(&self) -> bool {
        self.strides[1] == 1
    }

    /// A row, if they are dense.
    #[inline(always)]
    fn row(&self, row: usize) -> &'a [T] {
        &self.data[row * self.strides[0]..][..self.columns]
    }
}

/// # Safety
/// As for [`Device::launch`](crate::device::Device::launch).
pub(super) unsafe fn run(arch: pulp::Arch, product: &Matmul, faults: Faults) {
    let Matmul { m, n, k, dtype, ref lhs, ref rhs, .. } = *product;
    for index in 0..product.batch {
        let out = product.out.offset(index * m * n * dtype.size_bytes());
        // SAFETY: the caller promises matrices of `dtype`, and an output apart from both.
        unsafe {
            match dtype {
                DType::F32 => {
                    let (lhs, rhs) = (Matrix::of(lhs, index, m, k), Matrix::of(rhs, index, k, n));
                    Product { out: slice_mut(out, m * n), lhs, rhs }.run(arch, faults);
                }
                DType::BF16 => {
                    let (lhs, rhs) = (Matrix::of(lhs, index, m, k), Matrix::of(rhs, index, k, n));
                    let [a, b] =
                        [lhs, rhs].map(|matrix: Matrix<'_, bf16>| matrix.data.to_f32_vec());
                    let mut wide = vec![0.0; m * n];
                    Product { out: &mut wide, lhs: lhs.over(&a), rhs: rhs.over(&b) }
                        .run(arch, faults);
                    slice_mut::<bf16>(out, m * n).convert_from_f32_slice(&wide);
                }
                DType::I64 => {
                    let (lhs, rhs) = (Matrix::of(lhs, index, m, k), Matrix::of(rhs, index, k, n));
                    for (at, out) in slice_mut(out, m * n).iter_mut().enumerate() {
                        let term = |i| i64::wrapping_mul(lhs.at(at / n, i), rhs.at(i, at % n));
                        *out = (0..k).map(term).fold(0, i64::wrapping_add);
                    }
                }
                DType::Bool => unreachable!("dispatch refuses a product of bools"),
            }
        }
    }
}
