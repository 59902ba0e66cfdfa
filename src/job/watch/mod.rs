//! The checks for leaks and hangs on someone's own training command.
//!
//! Every Python of the job loads a probe, which writes samples to a folder as it takes them. The
//! report is made from that folder alone, so it outlasts the job, and several folders merge.

mod attach;
mod leak;
mod samples;
mod verdict;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::folder::{self, JOB_FILE};
use super::hang::Sentinel;
use super::launch::{self, Launch, Wish};
use crate::finding::Known;
pub use crate::report::watched::{DEFAULT_STALL, DEFAULT_THRESHOLD_MIB, Watched};
use crate::report::{Report, ReportError};
pub use attach::{Attachment, attach};

const SAMPLES: &str = "samples";

/// What to watch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// The folder for the samples and the report.
    pub out: PathBuf,
    /// Stop the job after this many optimizer steps.
    pub steps: Option<u64>,
    /// A process leaks if it would grow by more than this in 100,000 steps.
    pub threshold_bytes: u64,
    /// The ranks are looked at when no step has come for this long.
    pub stall: Duration,
    /// Kill a job that is found to hang.
    pub ends_on_hang: bool,
    /// It is told of a hang or a stall at once.
    pub announce: fn(&str),
    /// Send the job's standard output to standard error.
    pub diverts_output: bool,
    /// The causes that do not fail it.
    pub known: Known,
}

impl Plan {
    /// The job runs to its end, and keeps its output.
    pub fn new(command: Vec<OsString>, out: PathBuf) -> Self {
        Self {
            command,
            out,
            steps: None,
            threshold_bytes: u64::from(DEFAULT_THRESHOLD_MIB) << 20,
            stall: DEFAULT_STALL,
            ends_on_hang: false,
            announce: |_| {},
            diverts_output: false,
            known: Known::default(),
        }
    }
}

/// Why a job cannot be watched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WatchError {
    /// A folder cannot be read or written.
    #[error(transparent)]
    Report(#[from] ReportError),
    /// The command cannot be started.
    #[error("cannot run {command}: {error}")]
    Unrunnable {
        /// As a shell would take it.
        command: String,
        /// The reason.
        error: io::Error,
    },
    /// A running job cannot be looked at.
    #[error("cannot watch process {pid}: {reason}")]
    Unattachable {
        /// Its id.
        pid: u32,
        /// The reason.
        reason: String,
    },
}

/// Runs the job to its end, and saves the report now and then. It is meant for a process that does
/// nothing else: it passes signals on to the job, and after a failure kills all its own children.
pub fn run(plan: &Plan) -> Result<Report, WatchError> {
    let mut watched = Watched {
        steps: plan.steps,
        threshold_bytes: plan.threshold_bytes,
        stall_seconds: plan.stall.as_secs_f64(),
        ..Watched::new(launch::quoted(&plan.command), launch::host())
    };
    // Machines may share `out`, so each has a folder of its own in it.
    let folder = plan.out.join(SAMPLES).join(&watched.host);
    let (probe, start) = (folder::prepare(&folder)?, Instant::now());
    let save = |watched: &mut Watched, notes: &[String]| {
        watched.seconds = start.elapsed().as_secs_f64();
        folder::write_json(&folder.join(JOB_FILE), watched)?;
        let mut report = verdict::judge(&[samples::read(&folder)?], &plan.known);
        report.add_notes(notes);
        report.save(&plan.out).map(|()| report)
    };
    let (mut saved, mut sentinel) = (None, Sentinel::new(&folder, plan.announce));
    let variables = vec![("SHARDCHECK_WATCH_STEPS", plan.steps.unwrap_or(0).to_string().into())];
    let (command, diverts_output, stall) = (&plan.command[..], plan.diverts_output, plan.stall);
    let ended =
        Launch { command, probe: probe.path(), stall, variables, diverts_output }.run(|| {
            let size = Some(folder::size(&folder));
            // A full disk must not end the job. The last save reports it.
            if sentinel.poll() | (std::mem::replace(&mut saved, size) != size) {
                _ = save(&mut watched, &sentinel.notes);
            }
            if sentinel.is_hung && plan.ends_on_hang { Wish::End } else { Wish::GoOn }
        });
    (watched.exit_status, watched.signal, watched.stopped_by) = ended
        .map_err(|error| WatchError::Unrunnable { command: watched.command.clone(), error })?;
    sentinel.finish();
    if watched.exit_status != Some(0) {
        launch::kill_orphans();
    }
    Ok(save(&mut watched, &sentinel.notes)?)
}

/// Whether this is the `out` of a [`run`].
pub fn has_samples(folder: &Path) -> bool {
    folder.join(SAMPLES).is_dir()
}

/// Makes one report in `out` from the samples of all machines in these folders.
pub fn merge(folders: &[PathBuf], out: &Path, known: &Known) -> Result<Report, WatchError> {
    let mut machines = Vec::new();
    for folder in folders {
        for machine in folder::entries(&folder.join(SAMPLES))? {
            machines.push(samples::read(&machine)?);
        }
    }
    let report = verdict::judge(&machines, known);
    report.save(out)?;
    Ok(report)
}
