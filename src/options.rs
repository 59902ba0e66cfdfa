//! How programs are run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use shardcheck_core::Fault;

use crate::pytorch::Causes;
use crate::{Job, Torch, generate};

/// PyTorch takes as long for a step as the native runtime for a program.
const TORCH_LOOP_STEPS: u64 = 4;
/// Each of its ranks derives every op's placements anew, which is most of its time.
const TORCH_RANKS: usize = 4;

/// The settings of a [`Verifier`](crate::Verifier).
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
    /// Processes to use as the ranks of a GPU target. Without them all ranks are in this process.
    pub job: Option<Job>,
    /// The PyTorch that [`TargetKind::Torch`] means.
    pub torch: Torch,
    /// What has been found in it by all who have these options.
    pub(crate) causes: Causes,
}

/// A runtime that can be tested.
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
        }
    }

    /// The programs that a [`Search`](crate::Search) makes for it.
    pub fn generator(self) -> generate::Options {
        let is_torch = self == Self::Torch;
        generate::Options {
            valid_only: is_torch,
            unordered_reductions: is_torch,
            max_ranks: is_torch.then_some(TORCH_RANKS),
            max_steps: is_torch.then_some(TORCH_LOOP_STEPS),
            ..generate::Options::default()
        }
    }
}

/// Which programs get the extra runs: a replay under another schedule, a replay on threads, an
/// injected failure, and a soak of the loop until it is known to be bounded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Extras {
    /// None.
    Never,
    /// A share of seeds for each kind of run, and a soak for every long loop.
    #[default]
    Sampled,
    /// Every program gets them all.
    Always,
}

/// A flag that stops work from another thread or a signal handler. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Asks the work to stop after the current statement.
    pub fn raise(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether it was asked to.
    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// An independent number for each `stream` of a seed, by SplitMix64. Stored replay commands depend
/// on it, so it must never change.
pub(crate) fn derive_seed(seed: u64, stream: u64) -> u64 {
    let mix = |state: u64| {
        let state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        state ^ (state >> 31)
    };
    mix(mix(seed) ^ stream)
}
