//! `shardcheck-core` as a target, with all ranks in this process or with a process for each.

mod convert;
mod create;
mod executor;
mod functions;
mod job;
mod lockstep;
mod net;
mod worker;

use shardcheck_core::{DeviceKind, Fault, Launcher, Limits, Scheduler};

pub use job::Job;
pub(crate) use job::Processes;
pub use worker::quiet_runtime_panics;

use super::{Drive, Exit, Mishap, Schedule, Setup, Target};
use executor::Slots;
use lockstep::Lockstep;

pub(crate) struct Native {
    device: DeviceKind,
    fault: Option<Fault>,
    scheduler: Scheduler,
}

impl Native {
    pub fn new(device: DeviceKind, fault: Option<Fault>) -> Self {
        Self { device, fault, scheduler: Scheduler::new() }
    }
}

impl Target for Native {
    fn launch(&mut self, setup: &Setup<'_>, drive: &mut Drive<'_>) -> Vec<Exit> {
        let launcher = launcher(setup, self.device, self.fault);
        let slots = Slots::default();
        let lockstep = Lockstep::new(setup, self.device == DeviceKind::Cpu, &slots, drive);
        let body = |rank| lockstep.attend(&rank);
        let results = match setup.schedule {
            Schedule::Seeded(seed) => launcher.run_scheduled(&mut self.scheduler, seed, body),
            Schedule::Threads => launcher.run_on_threads(body),
        };
        lockstep.finish(results)
    }
}

fn launcher(setup: &Setup<'_>, device: DeviceKind, fault: Option<Fault>) -> Launcher {
    Launcher::new(setup.mesh.ranks()).device(device).limits(limits(setup)).fault(fault)
}

fn limits(setup: &Setup<'_>) -> Limits {
    let mut limits = Limits::default();
    limits.cache_entries = setup.limits.cache_entries.unwrap_or(limits.cache_entries);
    limits.pool_buffers = setup.limits.pool_buffers.unwrap_or(limits.pool_buffers);
    limits.pool_bytes = setup.limits.pool_bytes.unwrap_or(limits.pool_bytes);
    if let Some(Mishap::Memory { bytes }) = setup.mishap {
        limits.memory_bytes = Some(bytes);
    }
    limits
}
