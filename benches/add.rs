//! Prints the milliseconds that `add` of two 8×8 distributed tensors takes, with a warm cache.

use std::hint::black_box;
use std::time::Instant;

use shardcheck_core::{DType, Placement::Shard, Result, launch};

const SAMPLES: usize = 200;
const ADDS_PER_SAMPLE: u32 = 10_000;

fn main() -> Result<()> {
    let medians_ms = launch(1, |rank| {
        let mesh = rank.mesh([("dp", 1)])?;
        let operand = |seed| mesh.randn(&[8, 8], DType::F32, seed, &[Shard(0)]);
        let (a, b) = (operand(0)?, operand(1)?);
        let mut samples = Vec::with_capacity(SAMPLES);
        for _ in 0..SAMPLES {
            let start = Instant::now();
            for _ in 0..ADDS_PER_SAMPLE {
                black_box(black_box(&a).add(black_box(&b))?);
            }
            samples.push(start.elapsed());
        }
        samples.sort_unstable();
        Ok(samples[SAMPLES / 2].as_secs_f64() * 1e3 / f64::from(ADDS_PER_SAMPLE))
    })?;
    println!("{}", medians_ms[0]);
    Ok(())
}
