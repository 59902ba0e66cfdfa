//! Fine-tunes a published model for five steps, and compares each with what PyTorch computes.

mod hub;
pub mod step;

use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use serde::Deserialize;
use shardcheck_core::checkpoint::SafetensorsFile;
use shardcheck_core::nn::{Init, Module, Parameter};
use shardcheck_core::optim::{AdamW, Optimizer};
use shardcheck_core::{DeviceKind, Error, Launcher, Mesh, Process, Rank, Result, checkpoint};

const LOSS_TOLERANCE: f64 = 1e-4;
const NORM_TOLERANCE: f64 = 2e-3;

/// A model with published weights.
pub struct Pretrained {
    /// Its name on the Hugging Face hub.
    pub name: &'static str,
    /// The tokens to train on and PyTorch's results, as JSON.
    pub reference: &'static str,
    pub build: fn(&Mesh) -> Result<Box<dyn Module>>,
    /// How a rank reads its shard of the parameter with this name.
    pub stored: fn(Rc<SafetensorsFile>, &str, &Parameter) -> Init,
}

/// A parameter's name, with each of our parts replaced by the file's.
pub fn renamed(name: &str, parts: &[(&str, &str)]) -> String {
    parts.iter().fold(name.to_owned(), |name, (ours, theirs)| name.replace(ours, theirs))
}

/// Fine-tunes the model for five steps. Exits with 1 if a step differs from PyTorch's.
#[derive(Parser)]
struct Arguments {
    /// A folder with model.safetensors, or a name on the Hugging Face hub [default: this example's]
    #[arg(long)]
    model: Option<String>,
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
    pretrained: &Pretrained,
    arguments: &Arguments,
    weights: &Path,
    reference: &Reference,
) -> Result<bool> {
    let mesh = rank.mesh(arguments.mesh.clone())?;
    let model = (pretrained.build)(&mesh)?;
    let mut optimizer = AdamW::new(model.parameters(), 1e-4);
    match &arguments.resume {
        Some(folder) => checkpoint::load(folder, &mesh, &model, Some(&mut optimizer))?,
        None => {
            let file = Rc::new(SafetensorsFile::open(weights)?);
            for (name, parameter) in model.named_parameters() {
                parameter.set_init((pretrained.stored)(Rc::clone(&file), &name, &parameter));
            }
        }
    }
    let mut all_match = true;
    for step in remaining_steps(&optimizer, arguments.until)? {
        let start = Instant::now();
        let (loss, norm) = step::train_step(&model, &mesh, &mut optimizer, &reference.token_ids)?;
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
            hub::locate(model)?;
        }
        process.exchange(&[])?;
    }
    hub::locate(model)
}

fn run(pretrained: &Pretrained, mut arguments: Arguments) -> Result<bool> {
    let mut process = Process::from_env()?.filter(|process| process.world_size() > 1);
    if arguments.mesh.is_empty() {
        arguments.mesh.push(("dp".to_owned(), process.as_ref().map_or(1, Process::world_size)));
    }
    let reference: Reference = serde_json::from_str(pretrained.reference)
        .map_err(|error| Error::invalid("reference", error))?;
    let weights = if arguments.resume.is_some() {
        PathBuf::new()
    } else {
        locate_weights(arguments.model.as_deref().unwrap_or(pretrained.name), process.as_mut())?
    };
    let world_size =
        arguments.mesh.iter().fold(1usize, |ranks, (_, size)| ranks.saturating_mul(*size));
    let launcher = Launcher::new(world_size).device(match arguments.device {
        Device::Cpu => DeviceKind::Cpu,
        Device::Cuda => DeviceKind::Cuda,
        #[cfg(feature = "cuda-emulation")]
        Device::CudaEmulation => DeviceKind::EmulatedCuda,
    });
    let body = |rank| train(&rank, pretrained, &arguments, &weights, &reference);
    match &mut process {
        Some(process) => launcher.run_process(process, body),
        None => Ok(launcher.run(body)?.into_iter().all(|matches| matches)),
    }
}

pub fn main(pretrained: &Pretrained) -> ExitCode {
    match run(pretrained, Arguments::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(if matches!(error, Error::Unavailable(_)) { 3 } else { 2 })
        }
    }
}
