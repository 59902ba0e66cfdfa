//! Runs a job from its start to its report, for `audit`, `watch` and `resume` alike.
//!
//! Several `shardcheck` processes, here called commands, may serve one job and share one `--out`.
//! Each supervises its own processes and writes its own folder. The one whose folder sorts first is
//! the leader: it looks for a hang among all ranks and saves the report, and the others exit with
//! its verdict.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use super::claim::{self, Task};
use super::ending::{Ending, Reason};
use super::folder::{self, Flag, JOB_FILE, PROBE_PREFIX};
use super::hang::{self, StallMonitor};
use super::kill::{self, Terminal};
use super::launch::{self, Exit, Job, Launch};
use super::obstacles::Obstacles;
use super::run::{self, JobFile, Run, Stage};
use super::settings::Settings;
use super::{command, processes};
use shardcheck_report::{Report, ReportError, ReportedFinding, Results, Status};

const NAP: Duration = Duration::from_millis(20);
const BETWEEN_POLLS: Duration = Duration::from_millis(100);
const BETWEEN_SURVEYS: Duration = Duration::from_secs(1);
/// How long a failed task waits for the others. It is short, because the launcher learns of the
/// failure only when this process exits.
const PATIENCE_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// What `audit`, `watch` and `resume` do differently.
pub trait Checker {
    type Results: Results + DeserializeOwned;

    /// The fields of `job.json`.
    fn describe(&self, exit: Exit, seconds: f64) -> impl Serialize;
    fn judge(&self, machines: &[PathBuf]) -> Result<Report<Self::Results>, ReportError>;
    /// The command that shows a finding again, with no word of the job's command hidden.
    fn full_replay(&self, finding: &ReportedFinding) -> String;
    /// Shows the report of an audit whose job keeps running.
    fn show(&self, _report: &Report<Self::Results>) {}
}

/// The report of a job, as one of the job's commands has it.
pub struct Reported<R> {
    /// The report covers the ranks of all commands that share `--out`.
    pub report: Report<R>,
    /// Whether another task of the same launcher has made the report, and shows it.
    pub is_shown_elsewhere: bool,
    /// For each finding, its replay line with the job's full command. That may contain a token, so the
    /// report itself stores a redacted one.
    pub full_replays: Vec<String>,
    /// The folders of all commands of the run.
    pub(crate) machines: Vec<PathBuf>,
}

/// Why a job cannot be checked.
#[derive(Debug, thiserror::Error)]
pub enum JobError {
    /// A folder cannot be read or written.
    #[error(transparent)]
    Report(#[from] ReportError),
    /// The command cannot be started.
    #[error("cannot run {command}: {error}")]
    Unrunnable {
        /// The command, quoted for a shell.
        command: String,
        /// The reason.
        error: io::Error,
    },
    /// `watch --pid` names a process that cannot be inspected.
    #[error("cannot watch process {pid}: {reason}")]
    Unattachable {
        /// The process id.
        pid: u32,
        /// The reason.
        reason: String,
    },
}

struct Supervisor<'a, C> {
    settings: &'a Settings<'a>,
    checker: &'a C,
    folder: PathBuf,
    probe: PathBuf,
    job: Job,
    run: Run,
    stall_monitor: StallMonitor,
    obstacles: Obstacles,
    started: Instant,
    surveyed: Option<Instant>,
    /// The bytes of all records when the report was last saved.
    reported_bytes: Option<u64>,
    has_shown_report: bool,
}

pub fn run<C: Checker>(settings: &Settings, checker: &C) -> Result<Reported<C::Results>, JobError> {
    let (task, host, now) = (Task::from_env(), launch::host(), run::now());
    let run = Run {
        id: format!("{host}-{}-{now}", std::process::id()),
        launch: task.as_ref().map(|task| task.launch.clone()),
        host,
        started_at: now,
        seen_at: now,
        ..Run::default()
    };
    let claim = claim::take(settings.out, settings.records, task.as_ref(), |folder| {
        let file = JobFile { job: checker.describe(Exit::default(), 0.0), run: Some(run.clone()) };
        folder::write_json(&folder.join(JOB_FILE), &file)
    })?;
    let absolute =
        std::path::absolute(&claim.folder).map_err(ReportError::writing(&claim.folder))?;
    let probe = unpack_probe(&absolute).map_err(ReportError::writing(&claim.folder))?;
    let mut variables = settings.variables.clone();
    variables.extend([
        ("SHARDCHECK_STALL", settings.stall.as_secs_f64().to_string()),
        ("SHARDCHECK_SAVE_TIMEOUT", settings.save_timeout.as_secs_f64().to_string()),
        ("SHARDCHECK_MAY_END", if settings.may_end() { "1" } else { "" }.to_owned()),
    ]);
    let (terminal, kills_before) = (Terminal::remember(), processes::out_of_memory_kills());
    let launch = Launch {
        command: settings.command,
        id: &run.id,
        folder: &absolute,
        probe: probe.path(),
        variables,
        diverts_output: settings.diverts_output,
        may_save_when_abandoned: !settings.is_trial(),
    };
    let job = launch.start().map_err(|error| {
        _ = folder::clear(&claim.folder);
        JobError::Unrunnable {
            command: command::without_secrets(settings.command, ".".as_ref()),
            error,
        }
    })?;
    let mut supervisor = Supervisor {
        settings,
        checker,
        folder: claim.folder.clone(),
        probe: probe.path().to_owned(),
        job,
        run,
        stall_monitor: StallMonitor::new(settings.announce),
        obstacles: Obstacles::default(),
        started: Instant::now(),
        surveyed: None,
        reported_bytes: None,
        has_shown_report: false,
    };
    if let Some(reason) = supervisor.follow() {
        supervisor.kill(reason);
        terminal.restore();
    }
    // The probes of processes that live on stop writing once their folder is gone.
    drop(probe);
    let has_failed = !supervisor.run.was_ended && supervisor.job.exit.status != Some(0);
    // The kernel counts out-of-memory kills for the whole machine, so a rank must have vanished
    // too.
    let is_killed = |status: &hang::RankStatus| {
        status.gone_at.is_some() && status.end.is_none() && !status.is_terminated
    };
    if !Flag::Ended.is_set(&claim.folder) {
        hang::record_exits(&claim.folder);
    }
    supervisor.run.ran_out_of_memory |= has_failed
        && processes::out_of_memory_kills() > kills_before
        && hang::rank_statuses(&claim.folder).iter().any(is_killed);
    Ok(supervisor.conclude(has_failed)?)
}

/// Unpacks the probe into the machine's folder, where ranks on other machines can find it too. If
/// that path has a colon, which `PYTHONPATH` cannot express, a temporary folder is used.
fn unpack_probe(folder: &Path) -> io::Result<TempDir> {
    let has_colon = folder.to_string_lossy().contains(':');
    let parent = if has_colon { std::env::temp_dir() } else { folder.to_owned() };
    let probe = tempfile::Builder::new().prefix(PROBE_PREFIX).tempdir_in(parent)?;
    shardcheck_python::unpack(probe.path()).map(|()| probe)
}

impl<C: Checker> Supervisor<'_, C> {
    /// Returns when the job is over, or with the reason for which it must be killed now.
    fn follow(&mut self) -> Option<Reason> {
        let (mut ending, mut polled) = (None::<Ending>, Instant::now());
        loop {
            self.job.reap();
            let is_told_to_stop = self.job.take_signals(ending.is_none());
            self.survey_if_due();
            let Some(ending) = &mut ending else {
                ending = self.reason_to_end().map(Ending::new);
                if ending.is_none() && self.job.exit.has_ended() {
                    return None;
                }
                thread::sleep(NAP);
                continue;
            };
            if is_told_to_stop {
                ending.cut_short(&mut self.run);
                return Some(ending.reason);
            } else if polled.elapsed() > BETWEEN_POLLS {
                // Publish this command's run ids before any rank is killed, so that its peers
                // recognize it.
                (polled, self.surveyed) = (Instant::now(), None);
                self.survey_if_due();
                if ending.poll(self.settings, &self.folder, &self.job, &mut self.run) {
                    return Some(ending.reason);
                }
            }
            thread::sleep(NAP);
        }
    }

    fn reason_to_end(&self) -> Option<Reason> {
        let exit = self.job.exit;
        if self.settings.ends_after_steps && Flag::Held.is_set(&self.folder) {
            Some(Reason::Steps)
        } else if exit.has_ended() {
            // A job that succeeds may have left a process running on purpose.
            let tidies = exit.status != Some(0) || self.settings.is_trial();
            (tidies && !self.job.processes().is_empty()).then_some(Reason::Leftovers)
        } else {
            (self.settings.may_end() && Flag::EndWanted.is_set(&self.folder))
                .then_some(Reason::Wanted)
        }
    }

    fn kill(&mut self, reason: Reason) {
        hang::record_exits(&self.folder);
        self.job.reap();
        let had_failed = self.job.exit.has_ended() && self.job.exit.status != Some(0);
        self.run.was_ended = reason == Reason::Steps && !had_failed;
        let stopped = kill::stop(&self.job);
        if reason != Reason::Leftovers {
            self.wait_until_peers_have_stopped();
        }
        stopped.kill(&mut self.job);
        Flag::Ended.set(&self.folder);
    }

    /// Waits until the other commands have stopped their ranks, which would otherwise raise an
    /// error as soon as a rank here is killed.
    fn wait_until_peers_have_stopped(&mut self) {
        self.run.stage = Stage::Stopped;
        self.read_probes();
        let (start, limit) = (Instant::now(), self.settings.save_timeout + self.settings.stall);
        while start.elapsed() < limit && !self.job.take_signals(false) {
            _ = self.write_job_file();
            let mut running = self.live_peers();
            running
                .retain(|(_, run)| run.stage == Stage::Running && run.shares_ranks_with(&self.run));
            if running.is_empty() {
                return;
            }
            running.iter().for_each(|(folder, _)| Flag::EndWanted.set(folder));
            thread::sleep(BETWEEN_POLLS);
        }
    }

    /// The folders of this run's commands, in order of name. This command's is one of them.
    fn peers(&self) -> impl Iterator<Item = (PathBuf, Run)> {
        let mut folders = folder::subfolders(&self.settings.out.join(self.settings.records));
        folders.extend(Some(self.folder.clone()).filter(|folder| !folder.exists()));
        folders.into_iter().filter_map(|folder| {
            let is_own = folder == self.folder;
            let mut run = if is_own { self.run.clone() } else { Run::read(&folder)? };
            if claim::is_live(&folder, &run) {
                run.seen_at = run::now();
            }
            run.belongs_with(&Run { seen_at: run::now(), ..self.run.clone() })
                .then_some((folder, run))
        })
    }

    fn is_live(&self, (folder, run): &(PathBuf, Run)) -> bool {
        *folder == self.folder || claim::is_live(folder, run)
    }

    fn live_peers(&self) -> Vec<(PathBuf, Run)> {
        self.peers().filter(|peer| self.is_live(peer)).collect()
    }

    fn leads(&self) -> bool {
        self.peers().find(|peer| self.is_live(peer)).is_none_or(|(first, _)| first == self.folder)
    }

    fn write_job_file(&mut self) -> Result<(), ReportError> {
        self.run.seen_at = run::now();
        let job = self.checker.describe(self.job.exit, self.started.elapsed().as_secs_f64());
        folder::write_json(
            &self.folder.join(JOB_FILE),
            &JobFile { job, run: Some(self.run.clone()) },
        )
    }

    /// Copies what the probes have written into `self.run`.
    fn read_probes(&mut self) {
        let statuses = hang::rank_statuses(&self.folder);
        self.run.shared_ids.extend(statuses.iter().filter_map(|status| status.run.clone()));
        let stepping = statuses.iter().filter(|status| status.steps > 0);
        self.run.steps.extend(stepping.map(|status| (status.pid.to_string(), status.steps)));
        self.run.ran_out_of_memory |= Flag::OutOfMemory.is_set(&self.folder);
        let is_over =
            |status: &hang::RankStatus| status.is_probe_removed || status.gone_at.is_some();
        self.run.is_audited |= Flag::Audited.is_set(&self.folder) && statuses.iter().all(is_over);
        for path in folder::files(&self.folder, "problem") {
            let Ok(reason) = folder::read_json::<String>(&path) else { continue };
            let problem = format!(
                "the job was left to run unchecked, because the probe cannot work: {reason}"
            );
            if !self.run.problems.contains(&problem) {
                if self.run.stage == Stage::Running && !self.job.exit.has_ended() {
                    (self.settings.announce)(&problem);
                }
                self.run.problems.push(problem);
            }
        }
    }

    /// Inspects the job's processes and updates `job.json`. Write errors are ignored until the
    /// final save, because a full disk must not end the job.
    fn survey_if_due(&mut self) {
        // Surveys are more frequent at first, so that a short job's processes are inspected too.
        let pause = BETWEEN_SURVEYS.min(self.started.elapsed() / 4);
        if self.surveyed.is_some_and(|at| at.elapsed() < pause) {
            return;
        }
        if self.run.stage == Stage::Running {
            self.obstacles.inspect(&self.job.processes(), &self.probe);
            self.run.obstacles.clone_from(&self.obstacles.all);
            // Processes that run after the audited steps need no probe.
            if !self.run.is_audited {
                self.run.has_hidden_torch = self.obstacles.has_hidden_torch();
            }
            hang::record_exits(&self.folder);
            self.read_probes();
        }
        _ = self.write_job_file();
        if self.leads() {
            self.lead();
        }
        self.surveyed = Some(Instant::now());
    }

    fn lead(&mut self) {
        let (folders, runs): (Vec<_>, Vec<_>) = self.peers().unzip();
        // Under `audit`, a hang after a rank ran out of memory may be caused by the probe's memory.
        let is_probes_fault =
            self.settings.records == folder::AUDIT && runs.iter().any(|run| run.ran_out_of_memory);
        let has_news = self.stall_monitor.poll(&folders, is_probes_fault, &mut self.run);
        if self.stall_monitor.is_hung && self.settings.ends_on_hang {
            folders.iter().for_each(|folder| Flag::EndWanted.set(folder));
        }
        let shows = !self.has_shown_report && runs.iter().all(|run| run.is_audited);
        let bytes =
            folders.iter().flat_map(|folder| run::journal_bytes(folder).into_values()).sum();
        // An audit's records are large and say little until they are complete.
        let has_grown = self
            .reported_bytes
            .replace(bytes)
            .is_none_or(|before| before != bytes && self.settings.records == folder::SAMPLES);
        if has_news || has_grown || shows {
            _ = self.write_job_file();
            let Ok(report) = self.checker.judge(&folders) else { return };
            _ = self.save(&report);
            if shows && !self.job.exit.has_ended() {
                self.checker.show(&report);
                (self.settings.announce)(
                    "the audit is over, and the job goes on without the probe",
                );
            }
            self.has_shown_report |= shows;
        }
    }

    fn save(&self, report: &Report<C::Results>) -> Result<(), ReportError> {
        let Settings { out, records, .. } = *self.settings;
        let mut others = folder::subfolders(&out.join(records))
            .into_iter()
            .filter_map(|other| Run::read(&other));
        match others.find(|other| self.run.came_second_to(other)) {
            Some(first) => Err(ReportError::Busy { path: out.to_owned(), host: first.host }),
            None => report.save(out),
        }
    }

    /// Waits for the run's other commands, and returns the report that covers them all.
    fn conclude(mut self, has_failed: bool) -> Result<Reported<C::Results>, ReportError> {
        self.read_probes();
        self.run.journal_bytes = Some(run::journal_bytes(&self.folder));
        self.run.stage = Stage::Ended;
        self.write_job_file()?;
        let (start, exit) = (Instant::now(), self.job.exit);
        let mut is_in_a_hurry = has_failed || exit.stopped_by.is_some();
        loop {
            // The leader publishes `reported_ids` before it stops leading, so leadership is read
            // first.
            let is_turn =
                self.leads() && self.live_peers().iter().all(|peer| peer.1.stage >= Stage::Ended);
            if self.peers().any(|(_, run)| run.reported_ids.contains(&self.run.id)) {
                let report = Report::open(self.settings.out)?;
                let is_shown_elsewhere = self.run.launch.is_some();
                return self.leave(report, is_shown_elsewhere);
            }
            // The job has ended, so a signal only shortens this wait and does not change its exit
            // status.
            is_in_a_hurry |= self.job.take_signals(false);
            self.job.exit = exit;
            if is_turn || (is_in_a_hurry && start.elapsed() > PATIENCE_AFTER_FAILURE) {
                break;
            }
            self.survey_if_due();
            thread::sleep(BETWEEN_POLLS);
        }
        let (folders, runs): (Vec<_>, Vec<_>) = self.peers().unzip();
        let mut report = self.checker.judge(&folders)?;
        if self.leads() {
            let ended = runs.into_iter().filter(|run| run.stage >= Stage::Ended);
            match self.save(&report) {
                Ok(()) => self.run.reported_ids = ended.map(|run| run.id).collect(),
                Err(error) => report.add_problem(Status::Error, error),
            }
        }
        self.leave(report, false)
    }

    fn leave(
        mut self,
        report: Report<C::Results>,
        is_shown_elsewhere: bool,
    ) -> Result<Reported<C::Results>, ReportError> {
        self.run.stage = Stage::Done;
        self.write_job_file()?;
        let full_replays =
            report.findings.iter().map(|finding| self.checker.full_replay(finding)).collect();
        let machines = self.peers().map(|(folder, _)| folder).collect();
        Ok(Reported { report, is_shown_elsewhere, full_replays, machines })
    }
}
