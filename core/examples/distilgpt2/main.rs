//! Fine-tunes distilgpt2 for five steps, and compares each with what PyTorch computes on one device.
//!
//! ```text
//! cargo run --release --example distilgpt2 -- --mesh dp=3
//! torchrun --standalone --nproc-per-node 4 --no-python target/release/examples/distilgpt2 --device cuda
//! ```

#[path = "../finetune/mod.rs"]
mod finetune;
mod gpt2;

use std::process::ExitCode;
use std::rc::Rc;

use shardcheck_core::checkpoint::SafetensorsFile;
use shardcheck_core::nn::{Init, Parameter};

use finetune::{Pretrained, step};
use gpt2::{Gpt2, Size};

const DISTILGPT2: Size =
    Size { vocabulary: 50257, positions: 1024, width: 768, heads: 12, blocks: 6 };

/// Parts of our parameters' names, and what the file calls them.
const RENAMED: [(&str, &str); 12] = [
    ("tokens.", "wte."),
    ("positions.", "wpe."),
    ("blocks.", "h."),
    ("norm1.", "ln_1."),
    ("norm2.", "ln_2."),
    ("norm.", "ln_f."),
    ("attention.query.", "attn.c_attn."),
    ("attention.key.", "attn.c_attn."),
    ("attention.value.", "attn.c_attn."),
    ("attention.output.", "attn.c_proj."),
    ("up.", "mlp.c_fc."),
    ("down.", "mlp.c_proj."),
];

fn stored(file: Rc<SafetensorsFile>, name: &str, parameter: &Parameter) -> Init {
    let stored = format!("transformer.{}", finetune::renamed(name, &RENAMED));
    // The file joins the three projections of attention, and has every projection transposed.
    let third = [".query.", ".key.", ".value."].iter().position(|part| name.contains(part));
    let first_output = third.unwrap_or(0) * parameter.shape()[0];
    let is_transposed = name.starts_with("blocks.");
    Init::read(move |block| {
        let outputs = first_output + block[0].start..first_output + block[0].end;
        match block {
            [_] => file.read(&stored, &[outputs]),
            [_, inputs] if is_transposed => {
                let values = file.read(&stored, &[inputs.clone(), outputs.clone()])?;
                let column = |output| values.iter().skip(output).step_by(outputs.len());
                Ok((0..outputs.len()).flat_map(column).copied().collect())
            }
            _ => file.read(&stored, block),
        }
    })
}

fn main() -> ExitCode {
    finetune::main(&Pretrained {
        name: "distilbert/distilgpt2",
        reference: include_str!("reference.json"),
        build: |mesh| Ok(Box::new(Gpt2::new(DISTILGPT2, mesh)?)),
        stored,
    })
}
