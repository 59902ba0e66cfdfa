//! `shardcheck watch`, and `merge` on the folders that it writes.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use shardcheck_job::Reported;
use shardcheck_job::watch::{self, AttachSettings, WatchSettings};
use shardcheck_report::Results;

use super::args::Watch;
use super::console;
use super::context::{Context, print_problems};
use super::refusal::Refusal;

impl Context {
    pub fn watch(&self, watch: &Watch) -> Result<u8, Refusal> {
        let (out, known) = (self.out.clone(), self.known.clone());
        if let Some(pid) = watch.pid {
            let time = watch.time.unwrap_or(watch::DEFAULT_ATTACH_TIME);
            let interrupt = self.options.interrupt.clone();
            let report = watch::attach(&AttachSettings { pid, time, out, known, interrupt })?;
            return Ok(self.show_whole(&report, Some(&self.page())));
        }
        let settings = WatchSettings {
            command: watch.command.clone(),
            out,
            steps: watch.steps,
            threshold_bytes: (watch.threshold * f64::from(1 << 20)) as u64,
            stall: watch.waits.stall(),
            ends_on_hang: watch.end_on_hang,
            save_timeout: watch.waits.save_timeout(),
            announce: console::announce,
            diverts_output: self.json,
            known,
        };
        Ok(self.show_job(watch::run(&settings)?))
    }

    /// Prints the report of a job, and returns the exit status.
    pub fn show_job<R: Results>(&self, reported: Reported<R>) -> u8 {
        let Reported { report, is_shown_elsewhere, full_replays, .. } = reported;
        if is_shown_elsewhere && self.json {
            return self.summarize(&report, None);
        } else if is_shown_elsewhere {
            let line = format!("{}; the job's report is {}", report.verdict, self.page().display());
            console::complain(console::WARNING, "shardcheck", line);
            return report.verdict.exit_code();
        }
        for (finding, full_replay) in report.findings.iter().zip(full_replays) {
            let mut shown = finding.clone();
            // The full command may contain a token, so it must not reach a log file.
            if io::stdout().is_terminal() {
                shown.replay = full_replay;
            }
            self.announce(&shown);
        }
        print_problems(&report);
        self.summarize(&report, Some(&self.page()))
    }

    pub fn merge_samples(&self, folders: &[PathBuf]) -> Result<u8, Refusal> {
        Ok(self.show_whole(&watch::merge(folders, &self.out, &self.known)?, Some(&self.page())))
    }
}
