//! `shardcheck audit`: checks that a sharded job trains the same model as one device would.
//!
//! On each rank, the probe records the job's forward on a *tape* and differentiates that. It replays
//! a forward that ranks divide on a *twin*, an unsharded copy of the model. It writes a *sketch* of
//! each tensor, 32 random projections, to a folder. The report is made from that folder alone, so
//! several machines' folders can be merged, and two runs can be compared.

mod clipping;
mod compare;
mod completeness;
mod data;
mod digest;
mod factor;
mod gradient_pair;
mod gradients;
mod hand_clipping;
mod joined;
mod location;
mod loss;
mod loss_weights;
mod lost_updates;
mod migration;
mod outputs;
mod patterns;
mod records;
mod replicas;
mod results;
mod scorecard;
mod tape_records;
mod update;
mod verdict;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde::de::IgnoredAny;

use super::folder::{self, AUDIT};
use super::launch::{self, Exit};
use super::settings::Settings;
use super::{JobError, Reported, claim, command, run, sketch, supervise, words};

pub use loss_weights::{LossWeights, MicroBatch};
use records::Machine;
pub use results::{Audit, AuditResults, Audited, Check, GradientError, Report, Tally};
use scorecard::Scorecard;
use shardcheck_report::{Known, ReportError, ReportedFinding, Status, require_replaceable};

/// The default of [`AuditSettings::steps`].
pub const DEFAULT_STEPS: u64 = 3;

/// The settings of `shardcheck audit`.
#[derive(Clone, Debug)]
pub struct AuditSettings {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// The folder for the records and the report.
    pub out: PathBuf,
    /// The job is ended after this many optimizer steps.
    pub steps: u64,
    /// The first step that is audited. The job runs at full speed until just before it.
    pub after: u64,
    /// Remove the probe after those steps instead, and let the job run to its own end.
    pub keeps_running: bool,
    /// How long the saves that the job has begun may delay its end.
    pub save_timeout: Duration,
    /// A Python function that gives the unsharded model, as `module:function`.
    pub twin: Option<String>,
    /// Do not compare a divided forward with that of one device.
    pub no_twin: bool,
    /// Ranks take stack snapshots after this long without a step. A job that hangs is ended, unless
    /// it is to keep running.
    pub stall: Duration,
    /// Called with a message as soon as there is a hang, a stall, or a wait for a save.
    pub announce: fn(&str),
    /// If the job keeps running, this is called with the report as soon as the audited steps are
    /// over.
    pub show: fn(&Report),
    /// Send the job's standard output to standard error.
    pub diverts_output: bool,
    /// The causes that do not fail the audit.
    pub known: Known,
}

/// Runs the job for its first steps, and saves the report. It is meant for a process that does
/// nothing else: it passes signals on to the job, and at the end kills all its own children.
pub fn run(settings: &AuditSettings) -> Result<Reported<AuditResults>, JobError> {
    let job = Audited {
        command: command::without_secrets(&settings.command, ".".as_ref()),
        host: launch::host(),
        steps: settings.steps,
        after: Some(settings.after).filter(|&step| step > 1),
        twin: settings.twin.clone(),
        no_twin: settings.no_twin,
        stall_seconds: settings.stall.as_secs_f64(),
        ..Audited::default()
    };
    let audit = Auditing { settings, job };
    let flag = |is_set: bool| if is_set { "1" } else { "" }.to_owned();
    let shared = Settings {
        command: &settings.command,
        out: &settings.out,
        records: AUDIT,
        variables: vec![
            ("SHARDCHECK_AUDIT_STEPS", settings.steps.to_string()),
            ("SHARDCHECK_AUDIT_AFTER", settings.after.to_string()),
            ("SHARDCHECK_AUDIT_TWIN", settings.twin.clone().unwrap_or_default()),
            ("SHARDCHECK_AUDIT_NO_TWIN", flag(settings.no_twin)),
            ("SHARDCHECK_AUDIT_KEEP_RUNNING", flag(settings.keeps_running)),
        ],
        stall: settings.stall,
        save_timeout: settings.save_timeout,
        ends_after_steps: !settings.keeps_running,
        ends_on_hang: !settings.keeps_running,
        diverts_output: settings.diverts_output,
        announce: settings.announce,
    };
    supervise::run(&shared, &audit)
}

struct Auditing<'a> {
    settings: &'a AuditSettings,
    job: Audited,
}

impl supervise::Checker for Auditing<'_> {
    type Results = AuditResults;

    fn show(&self, report: &Report) {
        (self.settings.show)(report);
    }

    fn describe(&self, exit: Exit, seconds: f64) -> impl Serialize {
        let (exit_status, Exit { signal, stopped_by, .. }) = (exit.status, exit);
        Audited { stopped_by, seconds, exit_status, signal, ..self.job.clone() }
    }

    fn full_replay(&self, _: &ReportedFinding) -> String {
        Audited { command: command::quoted(&self.settings.command), ..self.job.clone() }.replay()
    }

    fn judge(&self, machines: &[PathBuf]) -> Result<Report, ReportError> {
        Ok(verdict::judge(&run::read_machines(machines, records::rank)?, &self.settings.known))
    }
}

/// Whether this is the `out` of a [`run`] or of a [`merge`].
pub fn has_records(folder: &Path) -> bool {
    // Another command may have used the folder since.
    folder::machines(&folder.join(AUDIT)).is_ok_and(|machines| !machines.is_empty())
        && (Report::open(folder).is_ok()
            || shardcheck_report::Report::<IgnoredAny>::open(folder).is_err())
}

fn read(outs: &[impl AsRef<Path>]) -> Result<Vec<Machine>, ReportError> {
    run::read_machines(&folder::machines_in(outs, AUDIT)?, records::rank)
}

/// Makes one report in `out` from the records of all machines in these folders, and copies those
/// records there for [`compare`].
pub fn merge(folders: &[PathBuf], out: &Path, known: &Known) -> Result<Report, JobError> {
    let mut machines = read(folders)?;
    require_replaceable(out)?;
    claim::require_no_running_job(out)?;
    // Records that cannot be judged together must not replace those in `out`.
    if run::mismatch(&run::parts(&machines)).is_none() {
        let sources: Vec<_> = machines.iter().map(|machine| machine.folder.as_path()).collect();
        folder::gather(&sources, &out.join(AUDIT))?;
        machines = read(&[out])?;
    }
    let report = verdict::judge(&machines, known);
    report.save(out)?;
    Ok(report)
}

/// Finds the first step and tensor at which the runs in two folders diverge.
pub fn compare(first: &Path, second: &Path, known: &Known) -> Result<Report, JobError> {
    let (mut report, mut scorecard) = (Report::default(), Scorecard::default());
    let mut runs = Vec::new();
    for folder in [first, second] {
        let machines = read(&[folder])?;
        let parts = run::parts(&machines);
        let ranks = run::mismatch(&parts).map_or_else(|| completeness::ranks(&machines), Err);
        let mut problems = run::gaps(&parts);
        match ranks {
            Ok(ranks) => {
                let steps = joined::steps(&ranks);
                runs.push(digest::run(&steps));
                // The first release compared whatever steps there were.
                if machines.iter().all(|machine| machine.run.is_some()) {
                    problems.extend(completeness::omissions(&machines, &ranks, &steps));
                    problems.extend(completeness::failures(&machines));
                }
            }
            Err(problem) => problems.push(problem),
        }
        for problem in problems {
            report.add_problem(Status::Unchecked, format!("{}: {problem}", folder.display()));
        }
    }
    if let [first, second] = &runs[..] {
        report.programs = compare::judge([first, second], &mut scorecard);
        if report.programs == 0 {
            let [a, b] = [first, second].map(|run| Vec::from_iter(run.keys().map(u64::to_string)));
            let problem = format!(
                "the runs have no step in common: the first has [{}] and the second [{}]",
                words::list(&a),
                words::list(&b)
            );
            report.add_problem(Status::Unchecked, problem);
        }
    }
    let words = ["shardcheck".as_ref(), "compare".as_ref(), first, second].map(OsString::from);
    scorecard.close(&mut report, second, &command::quoted(&words), known);
    if report.findings.iter().any(|finding| finding.known) {
        let problem = "the comparison stops at the first difference, and that is a known one, so \
            nothing after it was compared";
        report.add_problem(Status::Unchecked, problem);
    }
    Ok(report)
}
