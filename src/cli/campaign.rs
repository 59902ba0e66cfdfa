//! The commands that run a campaign and join its shards.

use std::path::PathBuf;
use std::time::Duration;

use shardcheck::TargetKind;
use shardcheck::campaign::{self, Event, Plan};
use shardcheck::report::Report;

use super::args::{self, Campaign};
use super::console::{self, DOUBTFUL};
use super::context::{Context, Refusal};

impl Context {
    pub fn campaign(&mut self, campaign: &Campaign, has_python: bool) -> Result<(), Refusal> {
        if self.options.target != TargetKind::Native {
            return Err(Refusal::Usage(
                "a campaign takes no --target: it uses a GPU if there is one, and PyTorch with --python",
            ));
        }
        let unavailable =
            |error| Refusal::Unavailable(format!("cannot find this command: {error}"));
        let command = std::env::current_exe().map_err(unavailable)?;
        let mut plan =
            Plan::new(command, campaign.fuzzers.clone(), self.out.clone(), campaign.time);
        (plan.jobs, plan.shard) = (args::jobs(campaign.jobs), campaign.shard);
        plan.timeout = Duration::from_secs(campaign.timeout.into());
        plan.max_memory_mib = campaign.max_memory.into();
        (plan.known, plan.options) = (self.known.clone(), self.options.clone());
        plan.sanitized_fuzzers.clone_from(&campaign.sanitized_fuzzers);
        plan.checks_torch = has_python;
        let bar = console::progress("campaign", "seconds", Some(campaign.time.as_secs()));
        let report = campaign::run(&plan, &|event| match event {
            Event::Saved(report) => bar.set_position(report.seconds as u64),
            Event::Found(finding) => bar.suspend(|| self.announce(finding)),
            _ => {}
        })?;
        drop(bar);
        self.conclude(report);
        Ok(())
    }

    pub fn merge(&mut self, folders: &[PathBuf]) -> Result<(), Refusal> {
        self.conclude_with_findings(campaign::merge(folders, &self.out, &self.known)?);
        Ok(())
    }

    pub fn conclude_with_findings(&mut self, report: Report) {
        report.findings.iter().for_each(|finding| self.announce(finding));
        self.conclude(report);
    }

    pub fn conclude(&mut self, report: Report) {
        report.problems.iter().for_each(|each| console::complain(DOUBTFUL, "unchecked", each));
        self.report = report;
        self.name_page();
    }
}
