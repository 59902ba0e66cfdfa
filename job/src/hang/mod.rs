//! Tells a job that hangs from one that is slow, under `watch` and `audit` alike.

mod diagnosis;
mod matching;
mod stack;
mod status;

use std::path::{Path, PathBuf};

pub use diagnosis::{Diagnosis, describe_ranks, diagnose};
pub use status::{Frame, RankStatus, StackSnapshot, rank_statuses, record_exits};

use super::folder::Flag;
use super::run::{Part, Run};
use shardcheck_report::{Known, Report, ReportedFinding};

const MOST_NOTES: usize = 8;

fn read(machines: &[impl AsRef<Path>]) -> Vec<RankStatus> {
    let mut statuses = status::latest_job(machines);
    matching::find_conflicts(&mut statuses);
    statuses
}

/// Whether this finding is of a hang or a lost rank, and not of values that diverge.
pub fn is_hang(finding: &ReportedFinding) -> bool {
    ["divergence-hang", "divergence-lost-rank"].iter().any(|cause| finding.cause.starts_with(cause))
}

/// Checks the ranks for a hang or a stall while the job runs.
pub struct StallMonitor {
    announce: fn(&str),
    /// The job's number of steps when the last stall was noted.
    noted_after: Option<u64>,
    pub is_hung: bool,
}

impl StallMonitor {
    pub fn new(announce: fn(&str)) -> Self {
        Self { announce, noted_after: None, is_hung: false }
    }

    /// Returns whether there is a new hang or stall, which is recorded in `run`. With
    /// `is_probes_fault`, a hang is not announced, because the probe may have caused it.
    pub fn poll(&mut self, machines: &[PathBuf], is_probes_fault: bool, run: &mut Run) -> bool {
        let statuses = read(machines);
        let steps = statuses.iter().map(|status| status.steps).max();
        let is_settled = |status: &RankStatus| {
            status.snapshot.as_ref().is_none_or(|snapshot| snapshot.waited > 1.1 * status.stall)
        };
        match diagnose(&statuses, false) {
            Some(Diagnosis::Hang(finding)) if !self.is_hung => {
                self.is_hung = true;
                if !is_probes_fault {
                    (self.announce)(&finding.to_string());
                }
            }
            Some(Diagnosis::HangsInAudit) if !self.is_hung => {
                self.is_hung = true;
                let problem = "the ranks hang in a collective that the audit itself started, which \
                    is not the job's fault";
                (self.announce)(problem);
                run.problems.push(problem.to_owned());
            }
            Some(Diagnosis::WaitsForAudit) => {
                machines.iter().for_each(|machine| Flag::Release.set(machine))
            }
            Some(Diagnosis::Note(note))
                if self.noted_after != steps
                    && run.notes.len() < MOST_NOTES
                    && statuses.iter().all(is_settled) =>
            {
                (self.announce)(&format!("note: {note}"));
                self.noted_after = steps;
                run.notes.push(note);
                run.has_stalled = true;
            }
            _ => return false,
        }
        true
    }
}

/// Adds the hang or stall that these folders show to the report. Call it last, since a hang
/// outranks the job's failure.
pub fn conclude<R>(
    report: &mut Report<R>,
    parts: &[Part],
    has_failed: bool,
    replay: &str,
    known: &Known,
) {
    let folders: Vec<_> = parts.iter().map(|(folder, _)| *folder).collect();
    // A note made during the stall is more useful than one about the job's last moment.
    let is_noted = parts.iter().any(|(_, run)| run.is_some_and(|run| run.has_stalled));
    match diagnose(&read(&folders), has_failed) {
        Some(Diagnosis::Hang(hang)) => report.add_finding(hang.filed(folders[0], replay, known)),
        Some(Diagnosis::Note(note)) if !is_noted => report.notes.push(note),
        _ => {}
    }
}
