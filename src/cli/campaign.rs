//! The commands that run a campaign and join its shards.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use crate::TargetKind;
use crate::campaign::{self, CampaignSettings, Event};

use super::args::{self, Campaign};
use super::console;
use super::context::{Context, print_problems};
use super::refusal::Refusal;

impl Context {
    pub fn campaign(&self, campaign: &Campaign, has_python: bool) -> Result<u8, Refusal> {
        if self.options.target != TargetKind::Native {
            return Err(Refusal::Usage(
                "a campaign takes no --target: it uses a GPU if there is one, and PyTorch with --python",
            ));
        }
        let unavailable =
            |error| Refusal::Unavailable(format!("cannot find this command: {error}"));
        let settings = CampaignSettings {
            command: std::env::current_exe().map_err(unavailable)?,
            commit: campaign.commit.clone().or_else(commit_of_working_directory),
            fuzzers: campaign.fuzzers.clone(),
            sanitized_fuzzers: campaign.sanitized_fuzzers.clone(),
            out: self.out.clone(),
            time: campaign.time,
            jobs: args::jobs(campaign.jobs),
            shard: campaign.shard,
            timeout: Duration::from_secs(campaign.timeout.into()),
            max_memory_mib: campaign.max_memory.into(),
            known: self.known.clone(),
            checks_torch: has_python,
            options: self.options.clone(),
        };
        let bar = console::progress("campaign", "seconds", Some(campaign.time.as_secs()));
        let report = campaign::run(&settings, &|event| match event {
            Event::Saved(report) => bar.set_position(report.seconds as u64),
            Event::Found(finding) => bar.suspend(|| self.announce(finding)),
        })?;
        drop(bar);
        print_problems(&report);
        Ok(self.summarize(&report, Some(&self.page())))
    }

    pub fn merge(&self, folders: &[PathBuf]) -> Result<u8, Refusal> {
        let report = campaign::merge(folders, &self.out, &self.known)?;
        Ok(self.show_whole(&report, Some(&self.page())))
    }
}

fn commit_of_working_directory() -> Option<String> {
    let output = Command::new("git").args(["describe", "--always", "--dirty"]).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
