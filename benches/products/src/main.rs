//! Times the CPU's matrix product beside faer's, on the shapes of the benchmarks' steps, and gives the
//! most that one core can do in float32.

use std::hint::black_box;
use std::time::Instant;

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use pulp::{Simd, WithSimd};
use shardcheck_core::{DType, Mesh, Result, Tensor, launch};

/// The batch, inputs and outputs of a linear layer: the transformer's, the wide step's, distilgpt2's
/// and `fsdp-adamw`'s.
const LAYERS: [[usize; 3]; 7] = [
    [1024, 256, 256],
    [1024, 256, 1024],
    [1024, 1024, 256],
    [1024, 256, 4096],
    [256, 1024, 1024],
    [32, 768, 3072],
    [4, 256, 256],
];
const ROUNDS: usize = 30;

/// `[m, k] · [k, n]`, and whether each factor is stored as its transpose.
#[derive(Clone, Copy)]
struct Product {
    sizes: [usize; 3],
    transposed: [bool; 2],
}

impl Product {
    /// A layer's forward, and the gradients of its input and its weight.
    fn of_layer([batch, inputs, outputs]: [usize; 3]) -> [Self; 3] {
        [
            Self { sizes: [batch, inputs, outputs], transposed: [false, true] },
            Self { sizes: [batch, outputs, inputs], transposed: [false, false] },
            Self { sizes: [outputs, batch, inputs], transposed: [true, false] },
        ]
    }

    fn shape(self, factor: usize) -> [usize; 2] {
        let [rows, columns] = [self.sizes[factor], self.sizes[factor + 1]];
        if self.transposed[factor] { [columns, rows] } else { [rows, columns] }
    }

    fn ours(self, mesh: &Mesh, factor: usize, dtype: DType) -> Result<Tensor> {
        let stored = mesh.randn(&self.shape(factor), dtype, factor as u64, &mesh.replicated())?;
        if self.transposed[factor] { stored.transpose(0, 1) } else { Ok(stored) }
    }

    fn faers(self, factor: usize, data: &[f32]) -> MatRef<'_, f32> {
        let [rows, columns] = self.shape(factor);
        let stored = MatRef::from_row_major_slice(data, rows, columns);
        if self.transposed[factor] { stored.transpose() } else { stored }
    }

    /// The best GFLOP/s of our float32, faer's float32 and our bfloat16, which take turns.
    fn rates(self, mesh: &Mesh) -> Result<[f64; 3]> {
        let [m, k, n] = self.sizes;
        let pair = |dtype| Ok([self.ours(mesh, 0, dtype)?, self.ours(mesh, 1, dtype)?]);
        let ([a, b], [c, d]): ([Tensor; 2], _) = (pair(DType::F32)?, pair(DType::BF16)?);
        let (mut data, mut out) = ([m * k, k * n].map(|len| vec![0.0; len]), vec![0.0; m * n]);
        (data[0], data[1]) = (a.values()?, b.values()?);
        let mut best_s = [f64::MAX; 3];
        for side in (0..3).cycle().take(3 * ROUNDS) {
            // The first call brings the factors back into the caches.
            for _ in 0..2 {
                let start = Instant::now();
                match side {
                    0 => drop(a.matmul(&b)?),
                    1 => {
                        let out = MatMut::from_row_major_slice_mut(&mut out, m, n);
                        let [lhs, rhs] = [0, 1].map(|factor| self.faers(factor, &data[factor]));
                        matmul(out, Accum::Replace, lhs, rhs, 1.0, Par::Seq);
                    }
                    _ => drop(c.matmul(&d)?),
                }
                best_s[side] = best_s[side].min(start.elapsed().as_secs_f64());
            }
        }
        Ok(best_s.map(|seconds| 2e-9 * (m * k * n) as f64 / seconds))
    }
}

/// Independent multiply-adds on registers. Gives their GFLOP/s.
struct Peak;

impl WithSimd for Peak {
    type Output = f64;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f64 {
        const CHAINS: usize = 12;
        const STEPS: usize = 1 << 20;
        let half = simd.splat_f32s(black_box(0.5));
        let (mut sums, start) = (black_box([half; CHAINS]), Instant::now());
        let mut own = sums;
        for _ in 0..STEPS {
            for sum in &mut own {
                *sum = simd.mul_add_e_f32s(*sum, half, half);
            }
        }
        sums = own;
        black_box(sums);
        2e-9 * (CHAINS * STEPS * S::F32_LANES) as f64 / start.elapsed().as_secs_f64()
    }
}

fn main() -> Result<()> {
    let peak = (0..ROUNDS).map(|_| pulp::Arch::new().dispatch(Peak)).fold(0.0, f64::max);
    println!("One core's peak in float32: {peak:.0} GFLOP/s\n");
    println!("| GFLOP/s | float32 | faer | bfloat16 |\n| --- | ---: | ---: | ---: |");
    let table = launch(1, |rank| {
        let mesh = rank.mesh([("dp", 1)])?;
        for product in LAYERS.into_iter().flat_map(Product::of_layer) {
            let ([m, k, n], [ours, faers, narrow]) = (product.sizes, product.rates(&mesh)?);
            let [left, right] = product.transposed.map(|it| if it { "ᵀ" } else { "" });
            println!("| {m}×{k}{left} by {k}×{n}{right} | {ours:.0} | {faers:.0} | {narrow:.0} |");
        }
        Ok(())
    });
    table.map(drop)
}
