//! One step of training a language model, on any mix of FSDP, HSDP and tensor parallelism.

use shardcheck_core::nn::Module;
use shardcheck_core::optim::{Optimizer, clip_grad_norm};
use shardcheck_core::{CrossEntropy, FsdpOptions, Mesh, Placement, Result};

/// The mesh shards along `dp`, and replicates along `replica` if it has that.
pub fn fsdp_options(mesh: &Mesh) -> FsdpOptions {
    let options = FsdpOptions::default().shard("dp");
    if mesh.axis("replica").is_ok() { options.replicate("replica") } else { options }
}

/// One step on `sentences` of equal length. Returns the loss and the gradient's norm from before it.
pub fn train_step(
    model: &dyn Module,
    mesh: &Mesh,
    optimizer: &mut dyn Optimizer,
    sentences: &[Vec<i64>],
) -> Result<(f32, f32)> {
    let (mut at, time) = (vec![Placement::Shard(0); mesh.sizes().len()], sentences[0].len());
    if let Ok(axis) = mesh.axis("tp") {
        at[axis] = Placement::Replicate;
    }
    let batch = mesh.tensor(&sentences.concat(), &[sentences.len(), time], &at)?;
    let logits = model.forward(&batch.narrow(1, 0, time - 1)?)?.transpose(1, 2)?;
    let loss = logits.cross_entropy(&batch.narrow(1, 1, time - 1)?, CrossEntropy::default())?;
    loss.backward()?;
    let norm = clip_grad_norm(optimizer.parameters(), 1.0)?;
    optimizer.step()?;
    optimizer.zero_grad();
    Ok((loss.item()?, norm.item()?))
}
