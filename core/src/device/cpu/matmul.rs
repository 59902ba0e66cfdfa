//! Matrix products: faer for floats, plain loops for integers.

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::{slice, slice_mut};
use crate::DType;
use crate::device::kernel::{Matmul, Matrices};

/// Makes faer reserve its per-thread scratch now. On the first large product it would look like a
/// leak.
pub(super) fn reserve_scratch() {
    // faer uses no scratch up to 16 × 16 × 16.
    const SIDE: usize = 17;
    let zeros = MatRef::from_row_major_slice(&[0.0f32; SIDE * SIDE], SIDE, SIDE);
    multiply(&mut [0.0; SIDE * SIDE], zeros, zeros);
}

fn multiply(out: &mut [f32], lhs: MatRef<'_, f32>, rhs: MatRef<'_, f32>) {
    let out = MatMut::from_row_major_slice_mut(out, lhs.nrows(), rhs.ncols());
    matmul(out, Accum::Replace, lhs, rhs, 1.0, Par::Seq);
}

/// One matrix of a batch.
struct Matrix<'a> {
    of: &'a Matrices,
    index: usize,
    rows: usize,
    columns: usize,
}

impl Matrix<'_> {
    /// The number of unit-stride lines, and their length.
    fn lines(&self) -> (usize, usize) {
        if self.of.transposed { (self.columns, self.rows) } else { (self.rows, self.columns) }
    }

    /// # Safety
    /// The matrix holds `T`s in a live allocation that nothing writes meanwhile.
    unsafe fn span<T>(&self) -> &[T] {
        let first = self.of.address.offset(self.index * self.of.batch_stride * size_of::<T>());
        let (lines, len) = self.lines();
        // SAFETY: the span runs from the matrix's first element to its last.
        unsafe { slice(first, (lines - 1) * self.of.leading + len) }
    }

    fn over<'d, T>(&self, span: &'d [T]) -> MatRef<'d, T> {
        let (lines, len) = self.lines();
        let stored = MatRef::from_row_major_slice_with_stride(span, lines, len, self.of.leading);
        if self.of.transposed { stored.transpose() } else { stored }
    }
}

/// # Safety
/// As for [`Device::launch`](crate::device::Device::launch).
pub(super) unsafe fn run(product: &Matmul) {
    let Matmul { m, n, k, dtype, .. } = *product;
    for index in 0..product.batch {
        let lhs = Matrix { of: &product.lhs, index, rows: m, columns: k };
        let rhs = Matrix { of: &product.rhs, index, rows: k, columns: n };
        let out = product.out.offset(index * m * n * dtype.size_bytes());
        // SAFETY: the caller promises matrices of `dtype`, and an output apart from both.
        unsafe {
            match dtype {
                DType::F32 => {
                    multiply(slice_mut(out, m * n), lhs.over(lhs.span()), rhs.over(rhs.span()));
                }
                DType::BF16 => {
                    let [a, b] = [&lhs, &rhs].map(|matrix| matrix.span::<bf16>().to_f32_vec());
                    let mut wide = vec![0.0; m * n];
                    multiply(&mut wide, lhs.over(&a), rhs.over(&b));
                    slice_mut::<bf16>(out, m * n).convert_from_f32_slice(&wide);
                }
                DType::I64 => {
                    let (a, b) = (lhs.over(lhs.span::<i64>()), rhs.over(rhs.span::<i64>()));
                    for (at, out) in slice_mut::<i64>(out, m * n).iter_mut().enumerate() {
                        let terms = (0..k).map(|i| a[(at / n, i)].wrapping_mul(b[(i, at % n)]));
                        *out = terms.fold(0, i64::wrapping_add);
                    }
                }
                DType::Bool => unreachable!("dispatch refuses a product of bools"),
            }
        }
    }
}
