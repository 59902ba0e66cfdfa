//! `shardcheck audit`, and `merge` and `compare` on the folders that it writes.

use std::path::PathBuf;

use shardcheck_job::audit::{self, AuditSettings, Report};

use super::args::{Audit, Compare};
use super::console;
use super::context::Context;
use super::refusal::Refusal;

impl Context {
    pub fn audit(&self, audit: &Audit) -> Result<u8, Refusal> {
        let settings = AuditSettings {
            command: audit.command.clone(),
            out: self.out.clone(),
            steps: audit.steps,
            after: audit.after,
            keeps_running: audit.keep_running,
            save_timeout: audit.waits.save_timeout(),
            twin: audit.twin.clone(),
            no_twin: audit.no_twin,
            stall: audit.waits.stall(),
            announce: console::announce,
            // With `--json`, standard output is reserved for the one JSON object at the end.
            show: match self.json {
                true => |report| console::announce(&whole_text(report)),
                false => |report| _ = console::print(whole_text(report)),
            },
            diverts_output: self.json,
            known: self.known.clone(),
        };
        Ok(self.show_job(audit::run(&settings)?))
    }

    pub fn merge_audits(&self, folders: &[PathBuf]) -> Result<u8, Refusal> {
        Ok(self.show_whole(&audit::merge(folders, &self.out, &self.known)?, Some(&self.page())))
    }

    pub fn compare_audits(&self, compare: &Compare, saves: bool) -> Result<u8, Refusal> {
        let report = audit::compare(&compare.base, &compare.head, &self.known)?;
        let page = saves.then(|| report.save_as_comparison(&self.out)).transpose()?;
        Ok(self.show_whole(&report, page.as_deref()))
    }
}

fn whole_text(report: &Report) -> String {
    let findings = report.findings.iter().map(|finding| format!("{finding}\n\n"));
    let problems = report.problems.iter().map(|problem| format!("unchecked: {problem}\n"));
    findings.chain(problems).chain([report.to_string()]).collect()
}
