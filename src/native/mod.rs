//! `shardcheck-core` as a target, with all ranks in this process or with a process for each.

mod composed;
mod convert;
mod create;
mod executor;
mod functions;
mod job;
mod lockstep;
mod net;
mod numbers;
mod parts;
mod worker;

use std::cell::RefCell;

use shardcheck_core::{DeviceKind, Error, Fault, Launcher, Limits, Scheduler};
use shardcheck_verify::contract::{
    Capabilities, Drive, Exit, InjectedFailure, Response, Schedule, Setup, Target,
};
use shardcheck_verify::heap::Sources;

use self::executor::CheckpointFolder;
pub use self::job::Job;
use self::lockstep::Lockstep;
pub use self::worker::quiet_runtime_panics;

const SOURCES: Sources = Sources {
    folder: "core/src",
    package: Some("shardcheck-core"),
    device: &["device/", "comm/process/guard.rs:", "comm/host/transport.rs:"],
    features: &["fsdp/", "optim/", "checkpoint/", "nn/llama", "nn/transformer", "nn/recompute"],
    buffers: &["device/cpu/mod.rs:"],
};

thread_local! {
    /// The scheduler is reused, because mapping its stacks costs more than running a small program.
    static SCHEDULER: RefCell<Scheduler> = RefCell::default();
}

pub struct Native {
    pub device: DeviceKind,
    pub fault: Option<Fault>,
    /// The job whose processes are the ranks. Without one, all ranks are in this process.
    pub job: Option<Job>,
    pub is_mpi: bool,
}

impl Native {
    /// Fails if MPI was asked for and cannot be used, rather than silently checking threads instead.
    fn check_mpi(&self) -> Result<(), &'static str> {
        if self.is_mpi && !cfg!(feature = "mpi") {
            Err("this build has no MPI; build it with `--features mpi`")
        } else if self.is_mpi && self.job.is_none() {
            Err(
                "MPI needs two or more processes, as in `mpirun -np 4 shardcheck check --target mpi`",
            )
        } else {
            Ok(())
        }
    }
}

impl Target for Native {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            takes_real_sizes: matches!(self.device, DeviceKind::Cpu | DeviceKind::Cuda),
            orders_reductions: true,
            keeps_placements: true,
            rejects_mistakes: true,
            counts_steps: true,
            shows_parts: true,
            reports_traffic: true,
            has_census: true,
            repeats_exactly: true,
            contains_failures: true,
            heap_sources: Some(&SOURCES),
            ..Capabilities::new("shardcheck-core")
        }
    }

    fn launch(&self, setup: &Setup<'_>, drive: &mut Drive<'_>) -> Vec<Exit> {
        if let Err(reason) = self.check_mpi() {
            return unavailable(reason);
        }
        if let Some(job) = &self.job {
            return job.launch(self, setup, drive);
        }
        let launcher = launcher(setup, self.device, self.fault);
        let checkpoints = CheckpointFolder::default();
        let lockstep = Lockstep::new(setup, self.device, &checkpoints, drive);
        let body = |rank| lockstep.run_rank(&rank);
        let results = match setup.schedule {
            Schedule::Seeded(seed) => {
                SCHEDULER.with_borrow_mut(|scheduler| launcher.run_scheduled(scheduler, seed, body))
            }
            Schedule::Threads => launcher.run_on_threads(body),
        };
        lockstep.finish(results)
    }

    fn probe(&self) -> Result<Option<String>, String> {
        self.check_mpi()?;
        match &self.job {
            Some(job) => job.probe(self)?,
            None => {
                _ = Launcher::new(1)
                    .device(self.device)
                    .run(|_| Ok(()))
                    .map_err(|error| error.to_string())?
            }
        }
        Ok(None)
    }
}

/// Subtracts tensor buffers from the heap's count where they are on the heap, since the runtime's
/// census checks those.
fn discount_buffers(response: &mut Response, device: DeviceKind) {
    if device == DeviceKind::Cpu {
        response.discount_buffers();
    }
}

/// The end of a launch that could not start.
fn unavailable(reason: impl ToString) -> Vec<Exit> {
    let failure = Some(worker::failure(&Error::Unavailable(reason.to_string())));
    vec![Exit { failure, ..Exit::default() }]
}

fn launcher(setup: &Setup<'_>, device: DeviceKind, fault: Option<Fault>) -> Launcher {
    Launcher::new(setup.mesh.ranks()).device(device).limits(limits(setup)).fault(fault)
}

fn limits(setup: &Setup<'_>) -> Limits {
    let mut limits = Limits::default();
    limits.cache_entries = setup.limits.cache_entries.unwrap_or(limits.cache_entries);
    limits.pool_buffers = setup.limits.pool_buffers.unwrap_or(limits.pool_buffers);
    limits.pool_bytes = setup.limits.pool_bytes.unwrap_or(limits.pool_bytes);
    if let Some(InjectedFailure::Memory { bytes }) = setup.injected {
        limits.memory_bytes = Some(bytes);
    }
    limits
}
