//! Whether someone's own job trains the model that one device would.
//!
//! Every Python of the job loads a probe, which replays the job's forwards on an unsharded twin and
//! writes a sketch of each tensor to a folder. The report is made from that folder alone, so the
//! folders of several machines merge, and those of two runs compare.

mod clipping;
mod compare;
mod digest;
mod gradients;
mod joined;
mod ledger;
mod outputs;
mod patterns;
mod records;
mod replicas;
mod sketch;
mod update;
mod verdict;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use super::folder::{self, JOB_FILE};
use super::hang::Sentinel;
use super::launch::{self, Launch, Wish};
use super::words;
use crate::finding::Known;
pub use crate::report::audit::{Audit, Audited, Check, GradientError, Tally};
use crate::report::watched::DEFAULT_STALL;
use crate::report::{Report, ReportError, Status};
use ledger::Ledger;
use records::Machine;

const RECORDS: &str = "audit";
/// The default of [`Plan::steps`].
pub const DEFAULT_STEPS: u64 = 3;
/// How long a job may take to exit after the probe has ended it.
const GRACE: Duration = Duration::from_secs(30);

/// What to audit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// The folder for the records and the report.
    pub out: PathBuf,
    /// The job is ended after this many optimizer steps.
    pub steps: u64,
    /// A Python function that gives the unsharded model, as `module:function`.
    pub twin: Option<String>,
    /// The ranks are looked at when no step has come for this long. A job that hangs is ended.
    pub stall: Duration,
    /// It is told of a hang or a stall at once.
    pub announce: fn(&str),
    /// Send the job's standard output to standard error.
    pub diverts_output: bool,
    /// The causes that do not fail it.
    pub known: Known,
}

impl Plan {
    /// The twin is made from the job's own model, and the job keeps its output.
    pub fn new(command: Vec<OsString>, out: PathBuf) -> Self {
        let (steps, known) = (DEFAULT_STEPS, Known::default());
        Self {
            command,
            out,
            steps,
            twin: None,
            stall: DEFAULT_STALL,
            announce: |_| {},
            diverts_output: false,
            known,
        }
    }
}

/// Why a job cannot be audited.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AuditError {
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

/// Runs the job for its first steps, and saves the report. It is meant for a process that does
/// nothing else: it passes signals on to the job, and at the end kills all its own children.
pub fn run(plan: &Plan) -> Result<Report, AuditError> {
    let mut job = Audited {
        command: launch::quoted(&plan.command),
        host: launch::host(),
        steps: plan.steps,
        twin: plan.twin.clone(),
        stall_seconds: plan.stall.as_secs_f64(),
        stopped_by: None,
        seconds: 0.0,
        exit_status: None,
        signal: None,
    };
    // Machines may share `out`, so each has a folder of its own in it.
    let folder = plan.out.join(RECORDS).join(&job.host);
    let probe = folder::prepare(&folder)?;
    // An earlier report must not pass for this one's if this process is killed.
    let conclude = |job: &Audited, notes: &[String]| {
        folder::write_json(&folder.join(JOB_FILE), job)?;
        let mut report = verdict::judge(&[records::read(&folder)?], &plan.known);
        report.add_notes(notes);
        report.save(&plan.out).map(|()| report)
    };
    conclude(&job, &[])?;
    let variables = vec![
        ("SHARDCHECK_AUDIT_STEPS", plan.steps.to_string().into()),
        ("SHARDCHECK_AUDIT_TWIN", plan.twin.clone().unwrap_or_default().into()),
    ];
    let (command, diverts_output, stall) = (&plan.command[..], plan.diverts_output, plan.stall);
    let (start, mut size, mut ended_at) = (Instant::now(), 0, None);
    let mut sentinel = Sentinel::new(&folder, plan.announce);
    let ended =
        Launch { command, probe: probe.path(), stall, variables, diverts_output }.run(|| {
            let now = folder::size(&folder);
            if std::mem::replace(&mut size, now) != now {
                ended_at = records::have_ended(&folder).then(Instant::now);
            }
            sentinel.poll();
            let is_overdue = ended_at.is_some_and(|at| at.elapsed() > GRACE);
            if is_overdue || sentinel.is_hung { Wish::End } else { Wish::GoOn }
        });
    let ended = ended.map_err(|error| {
        _ = fs::remove_dir_all(&folder);
        AuditError::Unrunnable { command: job.command.clone(), error }
    })?;
    sentinel.finish();
    launch::kill_orphans();
    job.seconds = start.elapsed().as_secs_f64();
    (job.exit_status, job.signal, job.stopped_by) = ended;
    Ok(conclude(&job, &sentinel.notes)?)
}

/// Whether this is the `out` of a [`run`] or of a [`merge`].
pub fn has_records(folder: &Path) -> bool {
    // Another command may have used the folder since.
    folder.join(RECORDS).is_dir() && !Report::open(folder).is_ok_and(|it| it.audit.is_none())
}

fn read(folders: &[PathBuf]) -> Result<Vec<Machine>, ReportError> {
    let mut machines = Vec::new();
    for folder in folders {
        for machine in folder::entries(&folder.join(RECORDS))? {
            machines.push(records::read(&machine)?);
        }
    }
    Ok(machines)
}

/// Makes one report in `out` from the records of all machines in these folders, and copies those
/// records there for [`compare`].
pub fn merge(folders: &[PathBuf], out: &Path, known: &Known) -> Result<Report, AuditError> {
    let machines = read(folders)?;
    let sources: Vec<_> = machines.iter().map(|machine| machine.folder.as_path()).collect();
    let target = out.join(RECORDS);
    folder::gather(&sources, &target).map_err(ReportError::writing(&target))?;
    let report = verdict::judge(&read(&[out.to_owned()])?, known);
    report.save(out)?;
    Ok(report)
}

/// Finds the first step and tensor at which the runs in two folders part.
pub fn compare(first: &Path, second: &Path, known: &Known) -> Result<Report, AuditError> {
    let (mut report, mut ledger) = (Report::new(), Ledger::default());
    let mut runs = Vec::new();
    for folder in [first, second] {
        match verdict::ranks(&read(&[folder.to_owned()])?) {
            Ok(ranks) => runs.push(digest::run(&joined::steps(&ranks))),
            Err(problem) => {
                report.add_problem(Status::Unchecked, format!("{}: {problem}", folder.display()));
            }
        }
    }
    if let [first, second] = &runs[..] {
        report.programs = compare::judge([first, second], &mut ledger);
        if report.programs == 0 {
            let [a, b] = [first, second].map(|it| Vec::from_iter(it.keys().map(u64::to_string)));
            let problem = format!(
                "the runs have no step in common: the first has [{}] and the second [{}]",
                words::list(&a),
                words::list(&b)
            );
            report.add_problem(Status::Unchecked, problem);
        }
    }
    let words = ["shardcheck".as_ref(), "compare".as_ref(), first, second].map(OsString::from);
    ledger.close(&mut report, second, &launch::quoted(&words), known);
    Ok(report)
}
