//! What all commands share: the common options, and how findings and reports are printed.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{fs, io};

use crate::{Known, Options};
use shardcheck_report::{Report, ReportError, ReportedFinding, Results, Status};

use super::console::{self, ERROR, WARNING};
use super::profiles;

pub struct Context {
    pub options: Options,
    pub out: PathBuf,
    pub known: Known,
    pub json: bool,
    pub start: Instant,
}

impl Context {
    /// Refuses an `--out` that cannot be written, before any time is spent.
    pub fn prepare_out(&self) -> Result<(), ReportError> {
        let prepared =
            fs::create_dir_all(&self.out).and_then(|()| tempfile::tempfile_in(&self.out));
        prepared.map_err(ReportError::writing(&self.out))?;
        profiles::remove_earlier(&self.out)
    }

    /// Prints a finding at once.
    pub fn announce(&self, finding: &ReportedFinding) {
        let style = if finding.known { WARNING } else { ERROR };
        let (text, label) = (finding.to_string(), finding.label());
        let rest = &text[label.len()..];
        // If the reader has closed the pipe, stop. Printing the summary then fails too, and says so.
        if !self.json && console::print(format!("{style}{label}{style:#}{rest}\n")).is_err() {
            self.options.interrupt.raise();
        }
    }

    /// Writes the report's files, and gives its page for a browser.
    pub fn save<R: Results>(&self, report: &mut Report<R>) -> Option<PathBuf> {
        let error = report.save(&self.out).err();
        let page = error.is_none().then(|| self.page());
        error.into_iter().for_each(|error| add_problem(report, Status::Error, error));
        page
    }

    pub fn page(&self) -> PathBuf {
        self.out.join("report.html")
    }

    /// Prints the findings, the problems and the summary of a report that is saved already.
    pub fn show_whole<R: Results>(&self, report: &Report<R>, page: Option<&Path>) -> u8 {
        report.findings.iter().for_each(|finding| self.announce(finding));
        print_problems(report);
        self.summarize(report, page)
    }

    /// Prints the summary or the JSON, and gives the exit status.
    pub fn summarize<R: Results>(&self, report: &Report<R>, page: Option<&Path>) -> u8 {
        let printed = match page {
            _ if self.json => console::print_json(report),
            None => console::print(report),
            Some(page) => console::print(format!("{report}\nreport: {}", page.display())),
        };
        exit_status(report.verdict, printed)
    }
}

/// Prints a problem at once, and adds it to the report.
pub fn add_problem<R>(report: &mut Report<R>, status: Status, problem: impl Display) {
    let (style, label) =
        if status == Status::Error { (ERROR, "error") } else { (WARNING, "unchecked") };
    console::complain(style, label, &problem);
    report.add_problem(status, problem);
}

pub fn print_problems<R>(report: &Report<R>) {
    report.problems.iter().for_each(|each| console::complain(WARNING, "unchecked", each));
}

/// The exit status of a verdict, which is an error if the verdict could not be printed.
pub fn exit_status(status: Status, printed: io::Result<()>) -> u8 {
    let Err(error) = printed else { return status.exit_code() };
    console::complain(ERROR, "error", format!("cannot write to standard output: {error}"));
    status.max(Status::Error).exit_code()
}
