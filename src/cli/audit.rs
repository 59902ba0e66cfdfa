//! The commands that audit a job, join what its machines saw, and compare two runs.

use std::path::PathBuf;

use shardcheck::audit::{self, Plan};

use super::args::{Audit, Compare};
use super::console;
use super::context::{Context, Refusal};

impl Context {
    pub fn audit(&mut self, audit: &Audit) -> Result<(), Refusal> {
        let mut plan = Plan::new(audit.command.clone(), self.out.clone());
        (plan.steps, plan.twin) = (audit.steps, audit.twin.clone());
        (plan.diverts_output, plan.known) = (self.json, self.known.clone());
        (plan.stall, plan.announce) = (audit.stall.duration(), console::announce);
        self.conclude_with_findings(audit::run(&plan)?);
        Ok(())
    }

    pub fn merge_audits(&mut self, folders: &[PathBuf]) -> Result<(), Refusal> {
        self.conclude_with_findings(audit::merge(folders, &self.out, &self.known)?);
        Ok(())
    }

    pub fn compare_audits(&mut self, compare: &Compare, saves: bool) -> Result<(), Refusal> {
        self.conclude_with_findings(audit::compare(&compare.base, &compare.head, &self.known)?);
        self.page = saves.then(|| self.report.save_as_comparison(&self.out)).transpose()?;
        Ok(())
    }
}
