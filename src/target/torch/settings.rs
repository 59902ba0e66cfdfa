//! Which PyTorch to use, and the processes that all its users share.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use shardcheck_model::Program;

use super::interpreter::Interpreter;
use super::world::World;

/// Each idle rank keeps about 100 MB of its own.
const MAX_IDLE_RANKS: usize = 48;
const DEFAULT_CUTOFF_STEPS: u64 = 2_000;

/// An installed PyTorch. It is started when first needed, and ends with the last of its clones.
///
/// ```no_run
/// use shardcheck::{Options, Search, TargetKind, Torch};
///
/// let mut options = Options::default();
/// (options.target, options.torch) = (TargetKind::Torch, Torch::new("venv/bin/python"));
/// let found = Search::new(options).cases(100).run(|_programs| {});
/// ```
#[derive(Clone, Debug)]
pub struct Torch {
    python: PathBuf,
    pub(crate) on_gpu: bool,
    pub(crate) is_plain: bool,
    pub(crate) cutoff_steps: u64,
    processes: Arc<Processes>,
}

#[derive(Debug, Default)]
struct Processes {
    /// The longest unused first.
    idle: Mutex<Vec<Used>>,
    interpreter: OnceLock<Result<Arc<Interpreter>, String>>,
}

/// A world with what it has run, which its caches may still show.
#[derive(Debug)]
pub(super) struct Used {
    pub world: World,
    pub history: Vec<Earlier>,
}

/// A program, and how many of its instructions ran.
pub type Earlier = (Arc<Program>, usize);

impl Default for Torch {
    /// That of the `python3` on the path.
    fn default() -> Self {
        Self::new("python3")
    }
}

impl Torch {
    /// The PyTorch of this Python, on the CPU over gloo.
    pub fn new(python: impl Into<PathBuf>) -> Self {
        let (on_gpu, is_plain, processes) = Default::default();
        Self {
            python: python.into(),
            on_gpu,
            is_plain,
            cutoff_steps: DEFAULT_CUTOFF_STEPS,
            processes,
        }
    }

    /// Runs on GPUs over NCCL instead.
    #[must_use]
    pub fn on_gpu(self, on_gpu: bool) -> Self {
        Self { on_gpu, processes: Arc::default(), ..self }
    }

    /// Runs programs on whole tensors in one process, which tests the model rather than DTensor.
    #[must_use]
    pub fn plain(self, is_plain: bool) -> Self {
        Self { is_plain, ..self }
    }

    /// Growth that has not slowed after this many steps is a leak.
    #[must_use]
    pub fn cutoff(self, cutoff_steps: u64) -> Self {
        Self { cutoff_steps, ..self }
    }

    /// Its Python.
    pub fn python(&self) -> &Path {
        &self.python
    }

    /// Such as `PyTorch 2.10.0 on Python 3.12.1`, or why it cannot be used.
    pub fn version(&self) -> Result<String, String> {
        Ok(self.interpreter()?.version.clone())
    }

    pub(crate) fn device(&self) -> &'static str {
        if self.on_gpu { "cuda" } else { "cpu" }
    }

    pub(super) fn interpreter(&self) -> Result<&Arc<Interpreter>, String> {
        let start = || Interpreter::start(&self.python, self.device()).map(Arc::new);
        self.processes.interpreter.get_or_init(start).as_ref().map_err(String::clone)
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Used>> {
        self.processes.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn take_idle(&self, ranks: usize) -> Option<Used> {
        let mut idle = self.idle();
        let at = idle.iter().rposition(|used| used.world.ranks() == ranks)?;
        Some(idle.remove(at))
    }

    pub(super) fn put_idle(&self, used: Used) {
        let mut idle = self.idle();
        idle.push(used);
        // Every rank on a GPU has a context of its own there.
        let most = if self.on_gpu { MAX_IDLE_RANKS / 4 } else { MAX_IDLE_RANKS };
        while idle.iter().map(|used| used.world.ranks()).sum::<usize>() > most {
            idle.remove(0);
        }
    }
}
