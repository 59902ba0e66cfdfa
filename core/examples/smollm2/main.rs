//! Fine-tunes SmolLM2-135M-Instruct, a Llama, for five steps, and compares each with what PyTorch
//! computes on one device.
//!
//! ```text
//! cargo run --release --example smollm2 -- --mesh dp=2
//! cargo run --release --example smollm2 -- --mesh dp=1,tp=3
//! ```

#[path = "../finetune/mod.rs"]
mod finetune;

use std::process::ExitCode;
use std::rc::Rc;

use shardcheck_core::checkpoint::SafetensorsFile;
use shardcheck_core::nn::{
    Embedding, Init, LlamaBlock, Module, Parameter, RmsNorm, Sequential, prefixed,
};
use shardcheck_core::{Mesh, Result, Tensor, fully_shard};

use finetune::{Pretrained, step};

const VOCABULARY: usize = 49152;
const WIDTH: usize = 576;
const HEADS: usize = 9;
const KV_HEADS: usize = 3;
const HIDDEN: usize = 1536;
const BLOCKS: usize = 30;
const EPS: f64 = 1e-5;
const ROPE_THETA: f64 = 1e5;

/// Parts of our parameters' names, and what the file calls them.
const RENAMED: [(&str, &str); 11] = [
    ("tokens.", "embed_tokens."),
    ("blocks.", "layers."),
    ("norm1.", "input_layernorm."),
    ("norm2.", "post_attention_layernorm."),
    ("attention.query.", "self_attn.q_proj."),
    ("attention.key.", "self_attn.k_proj."),
    ("attention.value.", "self_attn.v_proj."),
    ("attention.output.", "self_attn.o_proj."),
    ("gate.", "mlp.gate_proj."),
    ("up.", "mlp.up_proj."),
    ("down.", "mlp.down_proj."),
];

struct Llama {
    tokens: Embedding,
    blocks: Sequential,
    norm: RmsNorm,
}

impl Module for Llama {
    /// From `[batch, time]` tokens to `[batch, time, vocabulary]` logits.
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let hidden = self.norm.forward(&self.blocks.forward(&self.tokens.forward(tokens)?)?)?;
        hidden.linear(&self.tokens.weight.tensor(&hidden)?, None)
    }

    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        let children: [&dyn Module; 3] = [&self.tokens, &self.blocks, &self.norm];
        prefixed(["tokens", "blocks", "norm"].into_iter().zip(children))
    }
}

/// Along `tp`, each block is split by heads and hidden units, and its norms by the sequence.
fn build(mesh: &Mesh) -> Result<Box<dyn Module>> {
    let block = |_| {
        let mut block = LlamaBlock::new(WIDTH, HEADS, KV_HEADS, HIDDEN, EPS);
        block.attention.rope_theta = ROPE_THETA;
        if mesh.axis("tp").is_ok() {
            block = block.parallelize(mesh, "tp")?.sequence_parallel(mesh, "tp")?;
        }
        fully_shard(block, mesh, step::fsdp_options(mesh))
    };
    let model = Llama {
        tokens: Embedding::new(VOCABULARY, WIDTH),
        blocks: (0..BLOCKS).map(block).collect::<Result<_>>()?,
        norm: RmsNorm::new(WIDTH, EPS),
    };
    Ok(Box::new(fully_shard(model, mesh, step::fsdp_options(mesh))?))
}

fn stored(file: Rc<SafetensorsFile>, name: &str, _: &Parameter) -> Init {
    let stored = format!("model.{}", finetune::renamed(name, &RENAMED));
    Init::read(move |block| file.read(&stored, block))
}

fn main() -> ExitCode {
    let reference = include_str!("reference.json");
    finetune::main(&Pretrained {
        name: "HuggingFaceTB/SmolLM2-135M-Instruct",
        reference,
        build,
        stored,
    })
}
