//! The commands that watch a job, and join what its machines saw.

use std::path::PathBuf;

use shardcheck::watch::{self, Attachment, Plan};

use super::args::Watch;
use super::console;
use super::context::{Context, Refusal};

impl Context {
    pub fn watch(&mut self, watch: &Watch) -> Result<(), Refusal> {
        if let Some(pid) = watch.pid {
            let mut plan = Attachment::new(pid, self.out.clone());
            (plan.known, plan.interrupt) = (self.known.clone(), self.options.interrupt.clone());
            plan.time = watch.time.unwrap_or(plan.time);
            self.conclude_with_findings(watch::attach(&plan)?);
            return Ok(());
        }
        let mut plan = Plan::new(watch.command.clone(), self.out.clone());
        (plan.steps, plan.diverts_output) = (watch.steps, self.json);
        plan.threshold_bytes = (watch.threshold * f64::from(1 << 20)) as u64;
        (plan.stall, plan.ends_on_hang) = (watch.stall.duration(), watch.end_on_hang);
        (plan.known, plan.announce) = (self.known.clone(), console::announce);
        self.conclude_with_findings(watch::run(&plan)?);
        Ok(())
    }

    pub fn merge_samples(&mut self, folders: &[PathBuf]) -> Result<(), Refusal> {
        self.conclude_with_findings(watch::merge(folders, &self.out, &self.known)?);
        Ok(())
    }
}
