//! The product of large matrices. Blocks of both factors are copied into panels that stay in the
//! caches, and each tile of the result is summed in registers.

use pulp::{Simd, WithSimd};

use super::Matrix;
use super::float::Product;
use crate::fault::{Fault, Faults};

const TILE_ROWS: usize = 6;
/// Four vectors of the widest kind.
const MAX_TILE_COLUMNS: usize = 64;
/// With these, the panels take 330 KiB of the stack.
const DEPTH: usize = 256;
const TILES_PER_BLOCK: usize = 44;

/// For each step of the depth, an element of each row of a tile.
type LeftPanel = [[f32; TILE_ROWS]; DEPTH];

#[repr(align(64))]
struct RightPanel([f32; DEPTH * MAX_TILE_COLUMNS]);

/// Inlined, it would make every small product set up the panels' stack.
#[inline(never)]
pub(super) fn multiply(arch: pulp::Arch, product: Product<'_>, faults: Faults) {
    arch.dispatch(ByTiles(product, faults));
}

struct ByTiles<'a>(Product<'a>, Faults);

impl WithSimd for ByTiles<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        if S::REGISTER_COUNT >= 32 { run::<S, 4>(simd, self) } else { run::<S, 2>(simd, self) }
    }
}

/// Copies the block at `[row, column]` of `from` to the rows of `panel`, which have `width`
/// elements. What lies beyond the last column stays as it is, and reaches no element of the result.
#[inline(always)]
fn pack(panel: &mut [f32], width: usize, from: Matrix<'_>, [row, column]: [usize; 2]) {
    const RUN: usize = 16;
    let columns = width.min(from.columns - column);
    if from.has_dense_rows() {
        for (at, line) in panel.chunks_exact_mut(width).enumerate() {
            let source = &from.row(row + at)[column..];
            match source.get(..width) {
                Some(whole) => line.copy_from_slice(whole),
                None => line[..columns].copy_from_slice(source),
            }
        }
        return;
    }
    // In runs, so that each cache line on either side is fetched once.
    for (run, lines) in panel.chunks_mut(RUN * width).enumerate() {
        for at in 0..columns {
            let source = &from.transposed().row(column + at)[row + run * RUN..];
            lines.chunks_exact_mut(width).zip(source).for_each(|(line, &value)| line[at] = value);
        }
    }
}

#[inline(always)]
fn tile<S: Simd, const N: usize>(
    simd: S,
    left: &[[f32; TILE_ROWS]],
    right: &[[S::f32s; N]],
) -> [[S::f32s; N]; TILE_ROWS] {
    let mut sums = [[simd.splat_f32s(0.0); N]; TILE_ROWS];
    for (left, right) in left.iter().zip(right) {
        for (sums, &left) in sums.iter_mut().zip(left) {
            for (sum, &right) in sums.iter_mut().zip(right) {
                *sum = simd.mul_add_e_f32s(simd.splat_f32s(left), right, *sum);
            }
        }
    }
    sums
}

/// A tile is `N` vectors wide.
#[inline(always)]
fn run<S: Simd, const N: usize>(simd: S, ByTiles(Product { out, lhs, rhs }, faults): ByTiles<'_>) {
    let (width, tile_columns) = (rhs.columns, N * S::F32_LANES);
    let mut lefts: [LeftPanel; TILES_PER_BLOCK] = [[[0.0; TILE_ROWS]; DEPTH]; TILES_PER_BLOCK];
    let mut right = RightPanel([0.0; DEPTH * MAX_TILE_COLUMNS]);
    for (block, out) in out.chunks_mut(TILES_PER_BLOCK * TILE_ROWS * width).enumerate() {
        let rows = (block * TILES_PER_BLOCK * TILE_ROWS..lhs.rows).step_by(TILE_ROWS);
        for first in (0..lhs.columns).step_by(DEPTH) {
            let depth = DEPTH.min(lhs.columns - first);
            let overwrites = first == 0 || faults.has(Fault::LastPanel);
            for (left, row) in lefts.iter_mut().zip(rows.clone()) {
                pack(left[..depth].as_flattened_mut(), TILE_ROWS, lhs.transposed(), [first, row]);
            }
            for column in (0..width).step_by(tile_columns) {
                let right = &mut right.0[..depth * tile_columns];
                pack(right, tile_columns, rhs, [first, column]);
                let (right, _) = S::as_simd_f32s(right).0.as_chunks::<N>();
                for (left, out) in lefts.iter().zip(out.chunks_mut(TILE_ROWS * width)) {
                    let sums = tile(simd, left, right);
                    for (sums, out) in sums.iter().zip(out.chunks_mut(width)) {
                        let sums: &[f32] = bytemuck::cast_slice(sums);
                        let store = |(out, &sum): (&mut f32, &f32)| {
                            *out = if overwrites { sum } else { *out + sum };
                        };
                        match out.get_mut(column..column + tile_columns) {
                            Some(whole) => whole.iter_mut().zip(sums).for_each(store),
                            None => out[column..].iter_mut().zip(sums).for_each(store),
                        }
                    }
                }
            }
        }
    }
}
