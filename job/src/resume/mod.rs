//! `shardcheck resume`: checks that a job continues from its checkpoint as if it had never stopped.
//!
//! The first run goes past the job's first checkpoint, and is ended some steps later. The second
//! starts from that checkpoint. The probe records the state of the training at each step of both,
//! and the report is made from those records alone.

mod alignment;
mod batches;
mod comparison;
mod random;
mod records;
mod results;
mod settings;
mod tensors;
mod verdict;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::folder::{self, FIRST_RUN, SECOND_RUN};
use super::launch::{self, Exit};
use super::settings::Settings;
use super::{JobError, Reported, claim, command, run, supervise};

use records::Recorded;
pub use results::{Outcome, Part, Report, Resume, ResumeResults, Resumed};
use shardcheck_report::{Known, ReportError, ReportedFinding};

/// The settings of `shardcheck resume`.
#[derive(Clone, Debug)]
pub struct ResumeSettings {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// A shell command for the second run, in place of `command`.
    pub then: Option<String>,
    /// The step after which the job saves, if the probe cannot see it.
    pub save: Option<u64>,
    /// The number of steps to compare.
    pub steps: Option<u64>,
    /// The folder for the records and the report.
    pub out: PathBuf,
    /// Ranks take stack snapshots after this long without a step. A job that hangs is ended.
    pub stall: Duration,
    /// How long the saves that the job has begun may delay its end.
    pub save_timeout: Duration,
    /// Called with a message as soon as there is a hang, a stall, a wait for a save or a second run.
    pub announce: fn(&str),
    /// Send the job's standard output to standard error.
    pub diverts_output: bool,
    /// The causes that do not fail the command.
    pub known: Known,
}

/// Runs the job twice, and saves the report. It is meant for a process that does nothing else: it
/// passes signals on to the job, and after each run kills all its own children.
pub fn run(settings: &ResumeSettings) -> Result<Reported<ResumeResults>, JobError> {
    let began = ("SHARDCHECK_RESUME_BEGAN", run::now().to_string());
    let variables = |run: &str, steps: u64, save: u64, calls: usize| {
        vec![
            began.clone(),
            ("SHARDCHECK_RESUME_RUN", run.to_owned()),
            ("SHARDCHECK_RESUME_STEPS", steps.to_string()),
            ("SHARDCHECK_RESUME_SAVE", save.to_string()),
            ("SHARDCHECK_RESUME_CALLS", calls.to_string()),
        ]
    };
    let first = variables("first", settings.steps.unwrap_or(0), settings.save.unwrap_or(0), 0);
    let reported = Resuming::new(settings, None).run(&settings.command, first)?;
    let first = Recorded::read(&reported.machines)?;
    let Ok(plan) = alignment::plan(&first) else { return Ok(reported) };

    wait_for_other_tasks(settings);
    (settings.announce)(&format!(
        "starting the job again, from its checkpoint of step {}",
        plan.saved_after
    ));
    let mut second = variables("second", plan.steps, 0, plan.calls_in_step);
    second.push(("SHARDCHECK_RESUME_TRAINED", plan.trained_at.to_string()));
    let shell = |line: &String| ["sh", "-c", line].map(OsString::from).to_vec();
    let command = settings.then.as_ref().map_or(settings.command.clone(), shell);
    Resuming::new(settings, Some(reported.machines)).run(&command, second)
}

/// The tasks that share `--out` read the first run's report, which the second run sets aside.
fn wait_for_other_tasks(settings: &ResumeSettings) {
    let start = Instant::now();
    while claim::is_in_use(&settings.out.join(FIRST_RUN)) && start.elapsed() < settings.stall {
        thread::sleep(Duration::from_millis(50));
    }
}

struct Resuming<'a> {
    settings: &'a ResumeSettings,
    job: Resumed,
    /// In the second run, the folders of the first.
    first: Option<Vec<PathBuf>>,
}

impl<'a> Resuming<'a> {
    fn new(settings: &'a ResumeSettings, first: Option<Vec<PathBuf>>) -> Self {
        let stored = |words: &[OsString]| command::without_secrets(words, ".".as_ref());
        let words =
            |line: &String| shlex::split(line).unwrap_or_default().into_iter().map(Into::into);
        let job = Resumed {
            command: stored(&settings.command),
            then: settings.then.as_ref().map(|line| stored(&words(line).collect::<Vec<_>>())),
            host: launch::host(),
            save: settings.save,
            steps: settings.steps,
            stall_seconds: settings.stall.as_secs_f64(),
            ..Resumed::default()
        };
        Self { settings, job, first }
    }

    fn run(
        &self,
        command: &[OsString],
        variables: Vec<(&'static str, String)>,
    ) -> Result<Reported<ResumeResults>, JobError> {
        let settings = Settings {
            command,
            out: &self.settings.out,
            records: if self.first.is_some() { SECOND_RUN } else { FIRST_RUN },
            variables,
            stall: self.settings.stall,
            save_timeout: self.settings.save_timeout,
            ends_after_steps: true,
            ends_on_hang: true,
            diverts_output: self.settings.diverts_output,
            announce: self.settings.announce,
        };
        supervise::run(&settings, self)
    }
}

impl supervise::Checker for Resuming<'_> {
    type Results = ResumeResults;

    fn describe(&self, exit: Exit, seconds: f64) -> impl Serialize {
        let (exit_status, Exit { signal, stopped_by, .. }) = (exit.status, exit);
        Resumed { stopped_by, seconds, exit_status, signal, ..self.job.clone() }
    }

    fn full_replay(&self, _: &ReportedFinding) -> String {
        let (command, then) = (command::quoted(&self.settings.command), self.settings.then.clone());
        Resumed { command, then, ..self.job.clone() }.replay()
    }

    fn judge(&self, machines: &[PathBuf]) -> Result<Report, ReportError> {
        let (first, second) =
            self.first.as_ref().map_or((machines, &[][..]), |first| (first, machines));
        Ok(verdict::judge(&Recorded::read(first)?, &Recorded::read(second)?, &self.settings.known))
    }
}

/// Whether this is the `out` of a [`run`].
pub fn has_records(folder: &Path) -> bool {
    // Another command may have used the folder since.
    folder::machines(&folder.join(FIRST_RUN)).is_ok_and(|machines| !machines.is_empty())
        && Report::open(folder).is_ok()
}

/// Makes one report in `out` from the records of all machines in these folders.
pub fn merge(folders: &[PathBuf], out: &Path, known: &Known) -> Result<Report, JobError> {
    claim::require_no_running_job(out)?;
    let first = Recorded::read(&folder::machines_in(folders, FIRST_RUN)?)?;
    let resumed: Vec<_> = folders.iter().filter(|out| out.join(SECOND_RUN).exists()).collect();
    let mut second = Recorded::read(&folder::machines_in(&resumed, SECOND_RUN)?)?;
    // If the last command stopped after its first run, a second run's records are an earlier one's.
    second.machines.retain(|machine| {
        let started = |machine: &records::Machine| machine.run.as_ref().map(|run| run.started_at);
        first
            .machines
            .iter()
            .any(|own| own.job.host == machine.job.host && started(own) < started(machine))
    });
    let report = verdict::judge(&first, &second, known);
    report.save(out)?;
    Ok(report)
}
