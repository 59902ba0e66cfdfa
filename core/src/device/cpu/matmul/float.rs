//! The `f32` matrix product, vectorized for the processor found.
//!
//! Training multiplies shapes that general libraries serve badly: a small batch passes once over a
//! large weight, so copying that weight into panels costs more than the product.

use std::array::from_fn;

use pulp::{Simd, WithSimd};

use super::{Product, TINY, by_elements, tiles};
use crate::fault::Faults;

/// Up to this many rows, or this depth, the product is bound by memory and copies nothing.
const THIN: usize = 8;
/// Up to this many multiplications, panels do not pay.
const SMALL: usize = 1 << 17;
/// Up to this many rows, dot products beat transposing the right factor.
const FEW_ROWS: usize = 64;

/// A thin product asks for the rows of its large matrix this far ahead. It reads several rows side by
/// side, a pattern that the processor's own prefetching does not follow.
const ROWS_AHEAD: usize = 8;

/// Hints that the memory `ahead` elements after `vector` will soon be used. That need not exist.
#[inline(always)]
fn prefetch<V>(vector: &V, ahead: usize) {
    let address = std::ptr::from_ref(vector).cast::<f32>().wrapping_add(ahead);
    // SAFETY: a prefetch accesses no memory as far as the program can tell, and every x86-64 has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    _ = address;
}

#[derive(PartialEq)]
pub(super) enum Method {
    Rows,
    Dots,
    Elements,
    Tiles,
}

impl Method {
    /// For `[m, k] · [k, n]`, given whether each factor's rows are dense.
    pub fn choose([m, k, n]: [usize; 3], [is_lhs_dense, is_rhs_dense]: [bool; 2]) -> Self {
        let work = (m * n).saturating_mul(k);
        if (m.min(k) <= THIN || work <= SMALL) && is_rhs_dense {
            Self::Rows
        } else if m <= FEW_ROWS && is_lhs_dense && !is_rhs_dense {
            Self::Dots
        } else if work <= TINY {
            Self::Elements
        } else {
            Self::Tiles
        }
    }
}

impl Product<'_> {
    pub fn run(self, arch: pulp::Arch, method: &Method, scratch: &mut [u8], faults: Faults) {
        match method {
            Method::Rows => arch.dispatch(ByRows(self)),
            Method::Dots => arch.dispatch(ByDots(self)),
            Method::Elements => by_elements(self.out, self.lhs, self.rhs, self.accumulates),
            Method::Tiles => tiles::multiply(arch, self, bytemuck::cast_slice_mut(scratch), faults),
        }
    }
}

/// Adds multiples of the right factor's rows to each row of the result.
struct ByRows<'a>(Product<'a>);

impl ByRows<'_> {
    /// Takes the `N` rows from `first` into the `R` rows of the result from `row`.
    #[inline(always)]
    fn add<S: Simd, const N: usize, const R: usize>(&mut self, simd: S, first: usize, row: usize) {
        let Product { out, lhs, rhs, accumulates } = &mut self.0;
        let overwrites = first == 0 && !*accumulates;
        let whole = rhs.columns / S::F32_LANES;
        let terms: [_; N] = from_fn(|at| S::as_simd_f32s(rhs.row(first + at)));
        let bodies: [_; N] = from_fn(|at| &terms[at].0[..whole]);
        let weights: [[f32; N]; R] = from_fn(|r| from_fn(|at| lhs.at(row + r, first + at)));
        let mut rest = &mut out[row * rhs.columns..];
        let mut outs: [_; R] = from_fn(|_| {
            let own;
            (own, rest) = std::mem::take(&mut rest).split_at_mut(rhs.columns);
            let (vectors, tail) = S::as_mut_simd_f32s(own);
            (&mut vectors[..whole], tail)
        });
        for column in 0..whole {
            // The first pass over a row is the one that misses the cache.
            if row == 0 {
                bodies.iter().for_each(|body| prefetch(&body[column], ROWS_AHEAD * rhs.strides[0]));
            } else if first == 0 {
                outs.iter().for_each(|(out, _)| prefetch(&out[column], ROWS_AHEAD * rhs.columns));
            }
            let terms: [_; N] = from_fn(|at| bodies[at][column]);
            for ((out, _), weights) in outs.iter_mut().zip(&weights) {
                let mut sum = if overwrites { simd.splat_f32s(0.0) } else { out[column] };
                for (&weight, term) in weights.iter().zip(terms) {
                    sum = simd.mul_add_e_f32s(simd.splat_f32s(weight), term, sum);
                }
                out[column] = sum;
            }
        }
        for ((_, tail), weights) in outs.iter_mut().zip(&weights) {
            for (column, out) in tail.iter_mut().enumerate() {
                let each =
                    weights.iter().zip(&terms).map(|(weight, (_, term))| weight * term[column]);
                *out = each.fold(if overwrites { 0.0 } else { *out }, |sum, term| sum + term);
            }
        }
    }

    /// Rows of the result go in pairs, which share the loads of the right factor.
    #[inline(always)]
    fn add_to_all<S: Simd, const N: usize>(&mut self, simd: S, first: usize) {
        let rows = self.0.lhs.rows;
        for pair in 0..rows / 2 {
            self.add::<S, N, 2>(simd, first, 2 * pair);
        }
        if rows % 2 == 1 {
            self.add::<S, N, 1>(simd, first, rows - 1);
        }
    }
}

impl WithSimd for ByRows<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let depth = self.0.lhs.columns;
        for group in 0..depth / 4 {
            self.add_to_all::<S, 4>(simd, 4 * group);
        }
        for first in depth / 4 * 4..depth {
            self.add_to_all::<S, 1>(simd, first);
        }
    }
}

/// Multiplies rows of the left factor with columns of the right, which are both dense.
struct ByDots<'a>(Product<'a>);

/// The dot product of each of `lefts` with each of `rights`, which are `stride` elements apart.
#[inline(always)]
fn dots<S: Simd, const N: usize>(
    simd: S,
    lefts: [&[f32]; 4],
    (rights, stride): ([&[f32]; N], usize),
) -> [[f32; N]; 4] {
    let whole = lefts[0].len() / S::F32_LANES;
    let lefts: [_; 4] = from_fn(|at| S::as_simd_f32s(lefts[at]));
    let rights: [_; N] = from_fn(|at| S::as_simd_f32s(rights[at]));
    let mut sums = [[simd.splat_f32s(0.0); N]; 4];
    for at in 0..whole {
        rights.iter().for_each(|(right, _)| prefetch(&right[..whole][at], ROWS_AHEAD * stride));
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
        let Product { out, lhs, rhs, accumulates } = self.0;
        let (columns, width) = (rhs.transposed(), rhs.columns);
        // Past an edge, the last row or column is computed again and dropped.
        for column in (0..width).step_by(N) {
            let rights: [_; N] = from_fn(|at| columns.row((column + at).min(width - 1)));
            for row in (0..lhs.rows).step_by(4) {
                let lefts = from_fn(|at| lhs.row((row + at).min(lhs.rows - 1)));
                let rows = out[row * width..].chunks_mut(width);
                for (out, dots) in rows.zip(dots(simd, lefts, (rights, columns.strides[0]))) {
                    for (out, dot) in out[column..].iter_mut().zip(dots) {
                        *out = if accumulates { *out + dot } else { dot };
                    }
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
