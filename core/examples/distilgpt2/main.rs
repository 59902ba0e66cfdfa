//! Fine-tunes distilgpt2 for five steps, and compares each with what PyTorch computes on one device.
//!
//! ```text
//! cargo run --release --example distilgpt2 -- --mesh dp=3
//! torchrun --standalone --nproc-per-node 4 --no-python target/release/examples/distilgpt2 --device cuda
//! ```

mod gpt2;
mod weights;

use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use serde::Deserialize;
use shardcheck_core::nn::Module;
use shardcheck_core::optim::{AdamW, Optimizer};
use shardcheck_core::{DeviceKind, Error, Launcher, Process, Rank, Result, checkpoint};

use gpt2::{Gpt2, Size, train_step};

const DISTILGPT2: Size =
    Size { vocabulary: 50257, positions: 1024, width: 768, heads: 12, blocks: 6 };
const LOSS_TOLERANCE: f64 = 1e-4;
const NORM_TOLERANCE: f64 = 2e-3;

/// Fine-tunes distilgpt2 for five steps. Exits with 1 if a step differs from PyTorch's.
#[derive(Parser)]
struct Arguments {
    /// A folder with model.safetensors, or a name on the Hugging Face hub
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
    /// Sizes of the axes: dp=3 is FSDP, replica=2,dp=2 is HSDP, dp=2,tp=2 adds tensor parallelism
    /// [default: dp over a launcher's processes, or dp=1]
    #[arg(long, value_delimiter = ',', value_parser = parse_axis)]
    mesh: Vec<(String, usize)>,
    /// Where to train. Under a launcher each process is a rank: on a GPU, or on the CPU over MPI
    #[arg(long, value_enum, default_value_t = Device::Cpu)]
    device: Device,
    /// Save to this folder after the steps
    #[arg(long)]
    save: Option<PathBuf>,
    /// Go on from the checkpoint in this folder, which may come from another mesh
    #[arg(long)]
    resume: Option<PathBuf>,
    /// Stop after this step
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(0..=5))]
    until: u8,
}

#[derive(Clone, Copy, ValueEnum)]
enum Device {
    Cpu,
    Cuda,
    /// The CUDA kernels on the host, far too slow for a step
    #[cfg(feature = "cuda-emulation")]
    #[value(hide = true)]
    CudaEmulation,
}

fn parse_axis(text: &str) -> Result<(String, usize), String> {
    match text.split_once('=') {
        Some((name @ ("replica" | "dp" | "tp"), size)) => {
            Ok((name.to_owned(), size.parse::<u16>().map_err(|error| error.to_string())?.into()))
        }
        _ => Err("expected replica=N, dp=N or tp=N".to_owned()),
    }
}

#[derive(Deserialize)]
struct Reference {
    token_ids: Vec<Vec<i64>>,
    float64: Curves,
}

#[derive(Deserialize)]
struct Curves {
    loss: Vec<f64>,
    grad_norm: Vec<f64>,
}

/// The steps that are still to do. The optimizer's counters say how many a checkpoint has had.
fn remaining_steps(optimizer: &AdamW, until: u8) -> Result<Range<usize>> {
    let state = optimizer.state(&optimizer.parameters()[0]);
    let counter = state.iter().find(|(name, _)| *name == "step");
    Ok(counter.map_or(Ok(0.0), |(_, step)| step.item::<f32>())? as usize..until.into())
}

/// Trains as one rank, and says whether every step matched.
fn train(
    rank: &Rank,
    arguments: &Arguments,
    weights: &Path,
    reference: &Reference,
) -> Result<bool> {
    let mesh = rank.mesh(arguments.mesh.clone())?;
    let model = Gpt2::new(DISTILGPT2, &mesh)?;
    let mut optimizer = AdamW::new(model.parameters(), 1e-4);
    match &arguments.resume {
        Some(folder) => checkpoint::load(folder, &mesh, &model, Some(&mut optimizer))?,
        None => weights::start_from(weights, &model)?,
    }
    let mut all_match = true;
    for step in remaining_steps(&optimizer, arguments.until)? {
        let start = Instant::now();
        let (loss, norm) = train_step(&model, &mut optimizer, &reference.token_ids)?;
        let loss_error = (f64::from(loss) - reference.float64.loss[step]).abs();
        let norm_error = (f64::from(norm) / reference.float64.grad_norm[step] - 1.0).abs();
        let matches = loss_error <= LOSS_TOLERANCE && norm_error <= NORM_TOLERANCE;
        all_match &= matches;
        if rank.index() == 0 {
            _ = writeln!(
                std::io::stdout(),
                "step {}: loss {loss:.6} (off by {loss_error:.1e}), gradient norm {norm:.4} \
                 (off by {norm_error:.1e} of it), {} ms, peak {} MiB per rank: {}",
                step + 1,
                start.elapsed().as_millis(),
                rank.census().peak_bytes_in_use >> 20,
                if matches { "ok" } else { "DIFFERS" },
            );
        }
    }
    if let Some(folder) = &arguments.save {
        checkpoint::save(folder, &mesh, &model, Some(&optimizer))?;
    }
    Ok(all_match)
}

/// The file of weights. Each machine's first process downloads it, and the others then find it.
fn locate_weights(model: &str, process: Option<&mut Process>) -> Result<PathBuf> {
    if let Some(process) = process {
        if process.local_rank() == 0 {
            weights::locate(model)?;
        }
        process.exchange(&[])?;
    }
    weights::locate(model)
}

fn run(mut arguments: Arguments) -> Result<bool> {
    let mut process = Process::from_env()?.filter(|process| process.world_size() > 1);
    if arguments.mesh.is_empty() {
        arguments.mesh.push(("dp".to_owned(), process.as_ref().map_or(1, Process::world_size)));
    }
    let reference: Reference = serde_json::from_str(include_str!("reference.json"))
        .map_err(|error| Error::invalid("reference", error))?;
    let weights = if arguments.resume.is_some() {
        PathBuf::new()
    } else {
        locate_weights(&arguments.model, process.as_mut())?
    };
    let world_size =
        arguments.mesh.iter().fold(1usize, |ranks, (_, size)| ranks.saturating_mul(*size));
    let launcher = Launcher::new(world_size).device(match arguments.device {
        Device::Cpu => DeviceKind::Cpu,
        Device::Cuda => DeviceKind::Cuda,
        #[cfg(feature = "cuda-emulation")]
        Device::CudaEmulation => DeviceKind::EmulatedCuda,
    });
    let body = |rank| train(&rank, &arguments, &weights, &reference);
    match &mut process {
        Some(process) => launcher.run_process(process, body),
        None => Ok(launcher.run(body)?.into_iter().all(|matches| matches)),
    }
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(if matches!(error, Error::Unavailable(_)) { 3 } else { 2 })
        }
    }
}
