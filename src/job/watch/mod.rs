//! The leak checks on someone's own training command.
//!
//! Every Python of the job loads a probe, which writes samples to a folder as it takes them. The
//! report is made from that folder alone, so it outlasts the job, and several folders merge.

mod samples;
mod verdict;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::folder::{self, JOB_FILE};
use super::launch::{self, Launch, Wish};
use crate::finding::Known;
pub use crate::report::watched::Watched;
use crate::report::{Report, ReportError};

const SAMPLES: &str = "samples";
/// The default of [`Plan::threshold_bytes`]. A list of one float for each step stays well below it,
/// and a list of tensors does not.
pub const DEFAULT_THRESHOLD_MIB: u32 = 16;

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
}

/// Runs the job to its end, and saves the report now and then. It is meant for a process that does
/// nothing else: it passes signals on to the job, and after a failure kills all its own children.
pub fn run(plan: &Plan) -> Result<Report, WatchError> {
    let mut watched = Watched {
        command: launch::quoted(&plan.command),
        host: launch::host(),
        steps: plan.steps,
        threshold_bytes: plan.threshold_bytes,
        seconds: 0.0,
        exit_status: None,
        signal: None,
    };
    // Machines may share `out`, so each has a folder of its own in it.
    let folder = plan.out.join(SAMPLES).join(&watched.host);
    let (probe, start) = (folder::prepare(&folder)?, Instant::now());
    let save = |watched: &mut Watched| {
        watched.seconds = start.elapsed().as_secs_f64();
        folder::write_json(&folder.join(JOB_FILE), watched)?;
        let report = verdict::judge(&[samples::read(&folder)?], &plan.known);
        report.save(&plan.out).map(|()| report)
    };
    let mut saved = None;
    let variables = vec![
        ("SHARDCHECK_WATCH", probe.path().parent().unwrap_or(&folder).into()),
        ("SHARDCHECK_WATCH_STEPS", plan.steps.unwrap_or(0).to_string().into()),
        ("SHARDCHECK_WATCH_PROCESS", format!("{}:{}", watched.host, std::process::id()).into()),
    ];
    let (command, diverts_output) = (&plan.command[..], plan.diverts_output);
    let status = Launch { command, probe: probe.path(), variables, diverts_output }.run(|| {
        let size = Some(folder::size(&folder));
        // A full disk must not end the job. The last save reports it.
        if std::mem::replace(&mut saved, size) != size {
            _ = save(&mut watched);
        }
        Wish::GoOn
    });
    let status = status
        .map_err(|error| WatchError::Unrunnable { command: watched.command.clone(), error })?;
    (watched.exit_status, watched.signal) =
        (status.code(), std::os::unix::process::ExitStatusExt::signal(&status));
    Ok(save(&mut watched)?)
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
