//! Teaches a small net to repeat its input, under FSDP on three ranks. It needs no other crate.

use shardcheck_core::nn::{Activation, Linear, Module, Sequential};
use shardcheck_core::optim::{AdamW, Optimizer};
use shardcheck_core::{
    DType, FsdpOptions, Placement::Shard, Reduction, Result, fully_shard, launch,
};

const RANKS: usize = 3;
const STEPS: u64 = 200;

fn main() -> Result<()> {
    let losses_by_rank = launch(RANKS, |rank| {
        let mesh = rank.mesh([("dp", RANKS)])?;
        let layers = Sequential::new()
            .push(Linear::new(4, 32))
            .push(Activation::Tanh)
            .push(Linear::new(32, 4));
        let net = fully_shard(layers, &mesh, FsdpOptions::default())?;
        let mut optimizer = AdamW::new(net.parameters(), 0.01);
        let step = |seed| {
            let batch = mesh.randn(&[32, 4], DType::F32, seed, &[Shard(0)])?;
            let loss = net.forward(&batch)?.mse_loss(&batch, Reduction::Mean)?;
            loss.backward()?;
            optimizer.step()?;
            optimizer.zero_grad();
            loss.item::<f32>()
        };
        (0..STEPS).map(step).collect::<Result<Vec<_>>>()
    })?;
    let losses = &losses_by_rank[0];
    let (first, last) = (losses[0], losses[losses.len() - 1]);
    println!("in {STEPS} steps the loss went from {first:.4} to {last:.4}");
    assert!(last < first / 20.0, "the net has not learned");
    Ok(())
}
