//! The `f32` matrix product, vectorized for the processor found. It uses no heap.
//!
//! Training multiplies shapes that general libraries serve badly: a small batch passes once over a
//! large weight, so copying that weight into panels costs more than the product.

use std::array::from_fn;

use pulp::{Simd, WithSimd};

use super::{Matrix, tiles};
use crate::fault::Faults;

/// Up to this many rows, or this depth, the product is bound by memory and copies nothing.
const THIN: usize = 8;
/// Up to this many multiplications, panels do not pay.
const SMALL: usize = 1 << 17;
/// Up to this many, even a product without vectors is done before panels are set up.
const TINY: usize = 1 << 12;
/// Up to this many rows, dot products beat transposing the right factor.
const FEW_ROWS: usize = 64;

/// Overwrites the row-major `out` with `lhs · rhs`. No size is 0.
pub(super) struct Product<'a> {
    pub out: &'a mut [f32],
    pub lhs: Matrix<'a>,
    pub rhs: Matrix<'a>,
}

impl Product<'_> {
    pub fn run(self, arch: pulp::Arch, faults: Faults) {
        let Self { lhs, rhs, .. } = self;
        let work = self.out.len().saturating_mul(lhs.columns);
        let is_thin = lhs.rows.min(lhs.columns) <= THIN || work <= SMALL;
        if is_thin && rhs.has_dense_rows() {
            arch.dispatch(ByRows(self));
        } else if lhs.rows <= FEW_ROWS && lhs.has_dense_rows() && !rhs.has_dense_rows() {
            arch.dispatch(ByDots(self));
        } else if work <= TINY {
            self.by_elements();
        } else {
            tiles::multiply(arch, self, faults);
        }
    }

    fn by_elements(self) {
        let Self { out, lhs, rhs } = self;
        for (row, out) in out.chunks_mut(rhs.columns).enumerate() {
            for (column, out) in out.iter_mut().enumerate() {
                *out = (0..lhs.columns).map(|at| lhs.at(row, at) * rhs.at(at, column)).sum();
            }
        }
    }
}

/// Adds multiples of the right factor's rows to each row of the result.
struct ByRows<'a>(Product<'a>);

impl ByRows<'_> {
    /// Takes in the `N` rows from `first`.
    #[inline(always)]
    fn add<S: Simd, const N: usize>(&mut self, simd: S, first: usize) {
        let Product { out, lhs, rhs } = &mut self.0;
        let terms: [_; N] = from_fn(|at| S::as_simd_f32s(rhs.row(first + at)));
        for (row, out) in out.chunks_mut(rhs.columns).enumerate() {
            let weights: [f32; N] = from_fn(|at| lhs.at(row, first + at));
            let (vectors, tail) = S::as_mut_simd_f32s(out);
            let bodies: [_; N] = from_fn(|at| &terms[at].0[..vectors.len()]);
            for (column, out) in vectors.iter_mut().enumerate() {
                let mut sum = if first == 0 { simd.splat_f32s(0.0) } else { *out };
                for (&weight, term) in weights.iter().zip(bodies) {
                    sum = simd.mul_add_e_f32s(simd.splat_f32s(weight), term[column], sum);
                }
                *out = sum;
            }
            for (column, out) in tail.iter_mut().enumerate() {
                let each =
                    weights.iter().zip(&terms).map(|(weight, (_, term))| weight * term[column]);
                *out = each.fold(if first == 0 { 0.0 } else { *out }, |sum, term| sum + term);
            }
        }
    }
}

impl WithSimd for ByRows<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let depth = self.0.lhs.columns;
        for group in 0..depth / 4 {
            self.add::<S, 4>(simd, 4 * group);
        }
        for first in depth / 4 * 4..depth {
            self.add::<S, 1>(simd, first);
        }
    }
}

/// Multiplies rows of the left factor with columns of the right, which are both dense.
struct ByDots<'a>(Product<'a>);

/// The dot product of each of `lefts` with each of `rights`.
#[inline(always)]
fn dots<S: Simd, const N: usize>(
    simd: S,
    lefts: [&[f32]; 4],
    rights: [&[f32]; N],
) -> [[f32; N]; 4] {
    let whole = lefts[0].len() / S::F32_LANES;
    let lefts: [_; 4] = from_fn(|at| S::as_simd_f32s(lefts[at]));
    let rights: [_; N] = from_fn(|at| S::as_simd_f32s(rights[at]));
    let mut sums = [[simd.splat_f32s(0.0); N]; 4];
    for at in 0..whole {
        for (sums, (left, _)) in sums.iter_mut().zip(&lefts) {
            for (sum, (right, _)) in sums.iter_mut().zip(&rights) {
                *sum = simd.mul_add_e_f32s(left[..whole][at], right[..whole][at], *sum);
            }
        }
    }
    let mut dots = [[0.0; N]; 4];
    for ((dots, sums), (_, left)) in dots.iter_mut().zip(&sums).zip(&lefts) {
        for ((dot, &sum), (_, right)) in dots.iter_mut().zip(sums).zip(&rights) {
            let tail = left.iter().zip(*right);
            *dot = tail.fold(simd.reduce_sum_f32s(sum), |dot, (a, b)| dot + a * b);
        }
    }
    dots
}

impl ByDots<'_> {
    #[inline(always)]
    fn run<S: Simd, const N: usize>(self, simd: S) {
        let Product { out, lhs, rhs } = self.0;
        let (columns, width) = (rhs.transposed(), rhs.columns);
        // Past an edge, the last row or column is computed again and dropped.
        for column in (0..width).step_by(N) {
            let rights: [_; N] = from_fn(|at| columns.row((column + at).min(width - 1)));
            for row in (0..lhs.rows).step_by(4) {
                let lefts = from_fn(|at| lhs.row((row + at).min(lhs.rows - 1)));
                let rows = out[row * width..].chunks_mut(width);
                for (out, dots) in rows.zip(dots(simd, lefts, rights)) {
                    out[column..].iter_mut().zip(dots).for_each(|(out, dot)| *out = dot);
                }
            }
        }
    }
}

impl WithSimd for ByDots<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        if S::REGISTER_COUNT >= 32 { self.run::<S, 4>(simd) } else { self.run::<S, 2>(simd) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small integers, whose products add up exactly in any order, with a gap after each line.
    fn factor(rows: usize, columns: usize, is_transposed: bool) -> (Vec<f32>, [usize; 2]) {
        let strides = if is_transposed { [1, rows + 3] } else { [columns + 3, 1] };
        let mut data = vec![f32::NAN; (rows - 1) * strides[0] + (columns - 1) * strides[1] + 1];
        for at in 0..rows * columns {
            let value = crate::device::kernel::random_bits(rows as u64, at as u64) % 9;
            data[at / columns * strides[0] + at % columns * strides[1]] = value as f32 - 4.0;
        }
        (data, strides)
    }

    #[test]
    fn every_kernel_agrees_with_plain_loops_at_its_edges() {
        let mut archs = vec![pulp::Arch::Scalar, pulp::Arch::new()];
        #[cfg(target_arch = "x86_64")]
        archs.extend(pulp::x86::V3::try_new().map(pulp::Arch::V3));
        let sizes = [1, 5, 8, 19, 64, 66, 271];
        let shapes =
            (0..sizes.len().pow(3)).map(|at| [at / 49, at / 7 % 7, at % 7].map(|it| sizes[it]));
        for ([m, k, n], order) in shapes.flat_map(|shape| (0..4).map(move |order| (shape, order))) {
            let (left, right) = (factor(m, k, order & 1 == 1), factor(k, n, order & 2 == 2));
            let lhs = Matrix { data: &left.0, rows: m, columns: k, strides: left.1 };
            let rhs = Matrix { data: &right.0, rows: k, columns: n, strides: right.1 };
            let mut expected = vec![f32::NAN; m * n];
            Product { out: &mut expected, lhs, rhs }.by_elements();
            for &arch in &archs {
                let mut out = vec![f32::NAN; m * n];
                Product { out: &mut out, lhs, rhs }.run(arch, Faults::default());
                assert!(out == expected, "{m} × {k} × {n}, order {order}, {arch:?}");
            }
        }
    }
}
