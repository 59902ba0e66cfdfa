//! GPT-2, sharded for any mix of FSDP, HSDP and tensor parallelism.

use shardcheck_core::nn::{
    Activation, Embedding, LayerNorm, Module, Parameter, Sequential, TransformerBlock, prefixed,
};
use shardcheck_core::{Gelu, Mesh, Result, Sharded, Tensor, fully_shard};

use super::step::fsdp_options;

#[derive(Clone, Copy)]
pub struct Size {
    pub vocabulary: usize,
    pub positions: usize,
    pub width: usize,
    pub heads: usize,
    pub blocks: usize,
}

pub struct Gpt2 {
    mesh: Mesh,
    tokens: Embedding,
    positions: Embedding,
    blocks: Sequential,
    norm: LayerNorm,
}

impl Gpt2 {
    /// If the mesh has an axis `tp`, each block is split along that.
    pub fn new(size: Size, mesh: &Mesh) -> Result<Sharded<Self>> {
        let options = fsdp_options(mesh);
        let block = |_| {
            let mut block = TransformerBlock::new(size.width, size.heads, 4 * size.width);
            block.activation = Activation::Gelu(Gelu::Tanh);
            if mesh.axis("tp").is_ok() {
                block = block.parallelize(mesh, "tp")?;
            }
            fully_shard(block, mesh, options.clone())
        };
        let model = Self {
            mesh: mesh.clone(),
            tokens: Embedding::new(size.vocabulary, size.width),
            positions: Embedding::new(size.positions, size.width),
            blocks: (0..size.blocks).map(block).collect::<Result<_>>()?,
            norm: LayerNorm::new(size.width),
        };
        fully_shard(model, mesh, options)
    }
}

impl Module for Gpt2 {
    /// From `[batch, time]` tokens to `[batch, time, vocabulary]` logits.
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let time = tokens.shape()[1];
        let positions =
            self.mesh.tensor(&Vec::from_iter(0..time as i64), &[time], &self.mesh.replicated())?;
        let embedded = self.tokens.forward(tokens)?.add(&self.positions.forward(&positions)?)?;
        let hidden = self.norm.forward(&self.blocks.forward(&embedded)?)?;
        hidden.linear(&self.tokens.weight.tensor(&hidden)?, None)
    }

    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        let children: [&dyn Module; 4] = [&self.tokens, &self.positions, &self.blocks, &self.norm];
        prefixed(["tokens", "positions", "blocks", "norm"].into_iter().zip(children))
    }
}
