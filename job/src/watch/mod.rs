//! `shardcheck watch`: finds memory leaks, hangs and replicas that drift apart in a user's training job.
//!
//! In each Python process of the job, the probe writes memory samples to a folder as it takes them.
//! The report is made from that folder alone, so it survives a killed job, and several machines'
//! folders can be merged.

mod attach;
mod causes;
mod completeness;
mod epochs;
mod leak;
mod replicas;
mod results;
mod samples;
mod verdict;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use super::folder::{self, SAMPLES};
use super::launch::{self, Exit};
use super::settings::Settings;
use super::{JobError, Reported, claim, command, hang, run, supervise};

pub use attach::{AttachSettings, DEFAULT_ATTACH_TIME, attach};
pub use results::{DEFAULT_THRESHOLD_MIB, ReplicaChecks, Report, WatchResults, Watched};
use shardcheck_report::{Known, ReportError, ReportedFinding};

/// The settings of `shardcheck watch`.
#[derive(Clone, Debug)]
pub struct WatchSettings {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// The folder for the samples and the report.
    pub out: PathBuf,
    /// Stop the job after this many optimizer steps.
    pub steps: Option<u64>,
    /// A process leaks if it would grow by more than this in 100,000 steps.
    pub threshold_bytes: u64,
    /// Ranks take stack snapshots after this long without a step.
    pub stall: Duration,
    /// Kill a job that is found to hang.
    pub ends_on_hang: bool,
    /// How long the saves that the job has begun may delay its end.
    pub save_timeout: Duration,
    /// Called with a message as soon as there is a hang, a stall, or a wait for a save.
    pub announce: fn(&str),
    /// Send the job's standard output to standard error.
    pub diverts_output: bool,
    /// The causes that do not fail the command.
    pub known: Known,
}

/// Runs the job to its end, and saves the report now and then. It is meant for a process that does
/// nothing else: it passes signals on to the job, and after a failure kills all its own children.
pub fn run(settings: &WatchSettings) -> Result<Reported<WatchResults>, JobError> {
    let job = Watched {
        command: command::without_secrets(&settings.command, ".".as_ref()),
        host: launch::host(),
        steps: settings.steps,
        threshold_bytes: settings.threshold_bytes,
        stall_seconds: settings.stall.as_secs_f64(),
        ..Watched::default()
    };
    let watch = Watching { settings, job };
    let shared = Settings {
        command: &settings.command,
        out: &settings.out,
        records: SAMPLES,
        variables: vec![("SHARDCHECK_WATCH_STEPS", settings.steps.unwrap_or(0).to_string())],
        stall: settings.stall,
        save_timeout: settings.save_timeout,
        ends_after_steps: settings.steps.is_some(),
        ends_on_hang: settings.ends_on_hang,
        diverts_output: settings.diverts_output,
        announce: settings.announce,
    };
    supervise::run(&shared, &watch)
}

struct Watching<'a> {
    settings: &'a WatchSettings,
    job: Watched,
}

impl supervise::Checker for Watching<'_> {
    type Results = WatchResults;

    fn describe(&self, exit: Exit, seconds: f64) -> impl Serialize {
        let (exit_status, Exit { signal, stopped_by, .. }) = (exit.status, exit);
        Watched { stopped_by, seconds, exit_status, signal, ..self.job.clone() }
    }

    fn full_replay(&self, finding: &ReportedFinding) -> String {
        let job = Watched { command: command::quoted(&self.settings.command), ..self.job.clone() };
        job.replay(hang::is_hang(finding))
    }

    fn judge(&self, machines: &[PathBuf]) -> Result<Report, ReportError> {
        judge(machines, &self.settings.known)
    }
}

fn judge(machines: &[PathBuf], known: &Known) -> Result<Report, ReportError> {
    Ok(verdict::judge(&run::read_machines(machines, samples::process)?, known))
}

/// Whether this is the `out` of a [`run`].
pub fn has_samples(folder: &Path) -> bool {
    folder::machines(&folder.join(SAMPLES)).is_ok_and(|machines| !machines.is_empty())
}

/// Makes one report in `out` from the samples of all machines in these folders.
pub fn merge(folders: &[PathBuf], out: &Path, known: &Known) -> Result<Report, JobError> {
    claim::require_no_running_job(out)?;
    let report = judge(&folder::machines_in(folders, SAMPLES)?, known)?;
    report.save(out)?;
    Ok(report)
}
