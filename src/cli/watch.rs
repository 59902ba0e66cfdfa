//! The commands that watch a job, and join what its machines saw.

use std::path::PathBuf;

use shardcheck::watch::{self, Plan};

use super::args::Watch;
use super::context::{Context, Refusal};

impl Context {
    pub fn watch(&mut self, watch: &Watch) -> Result<(), Refusal> {
        let mut plan = Plan::new(watch.command.clone(), self.out.clone());
        (plan.steps, plan.diverts_output) = (watch.steps, self.json);
        plan.threshold_bytes = (watch.threshold * f64::from(1 << 20)) as u64;
        plan.known = self.known.clone();
        self.conclude_with_findings(watch::run(&plan)?);
        Ok(())
    }

    pub fn merge_samples(&mut self, folders: &[PathBuf]) -> Result<(), Refusal> {
        self.conclude_with_findings(watch::merge(folders, &self.out, &self.known)?);
        Ok(())
    }
}
