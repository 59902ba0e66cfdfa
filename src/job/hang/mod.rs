//! Tells a job that hangs from one that is slow, under `watch` and `audit` alike.

mod diagnosis;
mod stack;
mod stands;

use std::fs;
use std::path::{Path, PathBuf};

pub use diagnosis::{Diagnosis, diagnose, whereabouts};
pub use stack::Frame;
pub use stands::{Look, Stand};

use crate::finding::{Finding, Known};
use crate::report::{Filed, Report};

/// `peers.py` looks for it.
const RELEASE_FILE: &str = "release";
const MOST_NOTES: usize = 8;

/// Follows the ranks of this machine while the job runs.
pub struct Sentinel {
    machine: PathBuf,
    announce: fn(&str),
    /// One for each stall.
    pub notes: Vec<String>,
    /// The steps after which the last note was made.
    noted_after: Option<u64>,
    pub is_hung: bool,
}

impl Sentinel {
    pub fn new(machine: &Path, announce: fn(&str)) -> Self {
        Self {
            machine: machine.to_owned(),
            announce,
            notes: Vec::new(),
            noted_after: None,
            is_hung: false,
        }
    }

    /// Gives whether there is news.
    pub fn poll(&mut self) -> bool {
        stands::note_the_gone(&self.machine);
        let stands = stands::read(&[&self.machine]);
        let steps = stands.iter().map(|it| it.steps).max();
        let is_settled =
            |it: &Stand| it.look.as_ref().is_none_or(|look| look.waited > 1.1 * it.stall);
        match diagnose(&stands, false) {
            Some(Diagnosis::Hang(finding)) if !self.is_hung => {
                self.is_hung = true;
                (self.announce)(&finding.to_string());
            }
            Some(Diagnosis::WaitsForAudit) => _ = fs::write(self.machine.join(RELEASE_FILE), ""),
            Some(Diagnosis::Note(note))
                if self.noted_after != steps
                    && self.notes.len() < MOST_NOTES
                    && stands.iter().all(is_settled) =>
            {
                (self.announce)(&format!("note: {note}"));
                self.noted_after = steps;
                self.notes.push(note);
            }
            _ => return false,
        }
        true
    }

    /// Notes the ranks that have gone by themselves, before the rest are killed.
    pub fn finish(&self) {
        stands::note_the_gone(&self.machine);
    }
}

/// Adds what the ranks in these folders show. It comes last, since a hang outranks the job's failure.
pub fn conclude(
    report: &mut Report,
    machines: &[&Path],
    has_failed: bool,
    replay: &str,
    known: &Known,
) {
    match diagnose(&stands::read(machines), has_failed) {
        Some(Diagnosis::Hang(finding)) => file(report, &finding, machines[0], replay, known),
        Some(Diagnosis::Note(note)) => report.notes.push(note),
        Some(Diagnosis::WaitsForAudit) | None => {}
    }
}

pub fn file(report: &mut Report, finding: &Finding, path: &Path, replay: &str, known: &Known) {
    let filed = Filed::of_job(finding, path, String::new(), replay.to_owned());
    let known = known.contains(&filed.cause);
    report.add_finding(Filed { known, found_in: Vec::new(), ..filed });
}
