//! How programs are run.

use std::path::Path;
use std::sync::Arc;

use shardcheck_core::{DeviceKind, Fault};
use shardcheck_pytorch::{Torch, TorchTarget};
use shardcheck_report::ReportedFinding;
use shardcheck_report::base::interrupt::Interrupt;
use shardcheck_report::base::text::shell_word;
use shardcheck_verify::contract::Target;
use shardcheck_verify::finding::{Case, Replay};
use shardcheck_verify::{Extras, NamesTarget, Settings};

use crate::native::{Job, Native};

/// The settings of a [`Verifier`](crate::Verifier). `target`, `fault`, `job` and `torch` choose a
/// built-in target, and mean nothing beside one of your own.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// What is under test.
    pub target: TargetKind,
    /// A mistake for the runtime to make.
    pub fault: Option<Fault>,
    /// Decides the tensors that have no `seed=`, the schedule of the ranks, and the extra runs.
    pub seed: u64,
    /// Compare on a thread per rank, rather than on coroutines under a seeded scheduler.
    pub threads: bool,
    /// Accept statements that every runtime must reject, and check that the target does.
    pub ill_shaped: bool,
    /// Which programs get more than one run.
    pub extras: Extras,
    /// Ends the work early, as unchecked.
    pub interrupt: Interrupt,
    /// Processes to use as the ranks. [`TargetKind::Mpi`] needs them; without them, a GPU target has
    /// all its ranks in this process.
    pub job: Option<Job>,
    /// The PyTorch that [`TargetKind::Torch`] means.
    ///
    /// ```no_run
    /// use shardcheck::{Options, Search, TargetKind, Torch};
    ///
    /// let mut options = Options::default();
    /// (options.target, options.torch) = (TargetKind::Torch, Torch::new("venv/bin/python"));
    /// let found = Search::new(options).cases(100).run(|_programs| {});
    /// ```
    pub torch: Torch,
    /// The target of [`main_with_target`](crate::main_with_target), which replaces the built-in ones.
    pub(crate) own: Option<OwnRuntime>,
}

/// Someone's own runtime, and their binary that checks it.
#[derive(Clone, Debug)]
pub(crate) struct OwnRuntime {
    pub target: Arc<dyn Target>,
    /// The binary's name as it was typed, with which replay commands start.
    pub command: String,
}

impl Options {
    /// The built-in target that these options name. PyTorch is started when it is first needed, and
    /// ends with the target, so hand one target to all verifiers that should share its processes.
    pub fn open_target(&self) -> Arc<dyn Target> {
        if let Some(own) = &self.own {
            return Arc::clone(&own.target);
        }
        match self.target {
            TargetKind::Torch => Arc::new(TorchTarget::new(self.torch.clone())),
            kind => {
                let (fault, job) = (self.fault, self.job.clone());
                Arc::new(Native {
                    device: kind.device(),
                    fault,
                    job,
                    is_mpi: kind == TargetKind::Mpi,
                })
            }
        }
    }

    /// The finding of a case for a report, with the command that shows it again on this target.
    pub fn file(&self, case: &Case, replay: Replay, out: &Path) -> ReportedFinding {
        let mut flags = match self.target {
            TargetKind::Native => String::new(),
            TargetKind::Torch => self.torch.replay_flags(&case.finding),
            other => format!(" --target {}", other.name()),
        };
        flags.extend(self.fault.map(|fault| format!(" --inject {}", fault.name())));
        let mut filed = case.filed(&self.command(), replay, &flags, out);
        if let Some(job) = self.job.as_ref().filter(|_| self.target == TargetKind::Mpi) {
            filed.replay = format!("mpirun -np {} {}", job.world_size(), filed.replay);
        }
        filed
    }

    /// The first word of a replay command, quoted for a shell.
    pub(crate) fn command(&self) -> String {
        self.own.as_ref().map_or("shardcheck".to_owned(), |own| shell_word(&own.command))
    }
}

impl From<Options> for Settings {
    fn from(Options { seed, threads, ill_shaped, extras, interrupt, .. }: Options) -> Self {
        Self { seed, threads, ill_shaped, extras, interrupt }
    }
}

impl NamesTarget for Options {
    fn open_target(&self) -> Arc<dyn Target> {
        self.open_target()
    }
}

impl Job {
    /// Runs whatever rank 0 asks for on `target`, and returns the exit code that rank 0 finishes with.
    pub fn serve(&self, target: TargetKind) -> shardcheck_core::Result<u8> {
        self.serve_on(target.device())
    }
}

/// A target that is built in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum TargetKind {
    /// shardcheck-core on the CPU
    #[default]
    Native,
    /// shardcheck-core on an NVIDIA GPU
    Cuda,
    /// PyTorch's DTensor and FSDP2, in the Python of --python
    Torch,
    /// shardcheck-core's CUDA kernels, run on the host
    #[cfg(feature = "cuda-emulation")]
    CudaEmulation,
    /// shardcheck-core on the CPU, in the processes of mpirun
    Mpi,
}

impl TargetKind {
    /// Its name after `--target`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Cuda => "cuda",
            Self::Torch => "torch",
            #[cfg(feature = "cuda-emulation")]
            Self::CudaEmulation => "cuda-emulation",
            Self::Mpi => "mpi",
        }
    }

    fn device(self) -> DeviceKind {
        match self {
            Self::Native | Self::Torch | Self::Mpi => DeviceKind::Cpu,
            Self::Cuda => DeviceKind::Cuda,
            #[cfg(feature = "cuda-emulation")]
            Self::CudaEmulation => DeviceKind::EmulatedCuda,
        }
    }
}
