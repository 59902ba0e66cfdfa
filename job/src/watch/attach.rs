//! `shardcheck watch --pid`: inspects a job that is already running and has no probe. It uses
//! py-spy's stacks and each process's resident memory.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use serde::Deserialize;

use super::JobError;
use super::{Report, Watched};
use crate::hang::{self, Diagnosis, Frame, RankStatus, StackSnapshot};
use crate::processes::{self, Process};
use crate::{command, launch};
use shardcheck_report::base::figures::{bytes, duration};
use shardcheck_report::base::interrupt::Interrupt;
use shardcheck_report::growth::{Account, Counts, PythonMemory, Trend};
use shardcheck_report::{Known, Status, Workload};

/// The share of a core below which a rank neither computes nor moves data.
const IDLE_SHARE: f64 = 0.05;
const TICKS_PER_SECOND: f64 = 100.0;

/// The default of [`AttachSettings::time`].
pub const DEFAULT_ATTACH_TIME: Duration = Duration::from_secs(10);

/// The settings of `shardcheck watch --pid`.
#[derive(Clone, Debug)]
pub struct AttachSettings {
    /// The job's launcher, or any process above its ranks.
    pub pid: u32,
    /// How long to watch. Memory is sampled every second.
    pub time: Duration,
    /// The folder for the report.
    pub out: PathBuf,
    /// The causes that do not fail the command.
    pub known: Known,
    /// Ends the sampling early.
    pub interrupt: Interrupt,
}

/// One Python process of the job.
struct Member {
    process: Process,
    /// The process's rank and world size.
    rank: Option<(u32, u32)>,
    samples: Vec<(u64, Counts)>,
}

/// Inspects a process and its descendants, and saves the report. The job is paused only while its
/// stacks are read.
pub fn attach(settings: &AttachSettings) -> Result<Report, JobError> {
    let (mut report, start) = (Report::default(), Instant::now());
    let mut members = members(settings.pid)?;
    let first = stacks(&members);
    let (sampling_start, ticks) =
        (Instant::now(), members.iter().map(Member::ticks).collect::<Vec<_>>());
    for second in 0..=settings.time.as_secs().max(1) {
        thread::sleep(
            (sampling_start + Duration::from_secs(second))
                .saturating_duration_since(Instant::now()),
        );
        for member in &mut members {
            let resident = member.process.resident_bytes();
            member
                .samples
                .extend(resident.map(|size| (second, [(Account::Resident, size)].into())));
        }
        if settings.interrupt.is_raised() {
            report.add_problem(Status::Unchecked, "interrupted");
            break;
        }
    }
    let seconds = sampling_start.elapsed().as_secs_f64();
    let is_idle = |(member, before): (&Member, f64)| {
        member.ticks() - before <= IDLE_SHARE * TICKS_PER_SECOND * seconds
    };
    let idle: Vec<_> = members.iter().zip(ticks).map(is_idle).collect();
    let time = duration(settings.time.as_secs_f64()).replace(' ', "");
    let replay = format!("shardcheck watch --pid {} --time {time}", settings.pid);
    match first.and_then(|first| Ok((first, stacks(&members)?))) {
        Ok((first, last)) => {
            let statuses = statuses(&members, &idle, first, last, seconds);
            judge_stacks(&mut report, &statuses, settings, &replay);
        }
        Err(problem) => report.add_problem(Status::Unchecked, problem),
    }
    members.iter().for_each(|member| member.add_memory(&mut report));
    report.seconds = start.elapsed().as_secs_f64();
    let (command, seconds) = (format!("process {}", settings.pid), report.seconds);
    report.watched.push(Watched { command, host: launch::host(), seconds, ..Watched::default() });
    report.save(&settings.out)?;
    Ok(report)
}

fn members(pid: u32) -> Result<Vec<Member>, JobError> {
    let refuse = |reason: &str| JobError::Unattachable { pid, reason: reason.to_owned() };
    let family = processes::family(pid, &[]);
    if family.is_empty() {
        return Err(refuse("there is no such process"));
    }
    let mut members: Vec<Member> = Vec::new();
    for process in family {
        let is_python =
            process.is_python().map_err(|_| refuse("it is another user's; try sudo"))?;
        let number = |name| process.variable(name)?.parse().ok();
        let rank = number("RANK").zip(number("WORLD_SIZE"));
        // A rank's workers inherit its variables.
        let rank = rank.filter(|&rank| members.iter().all(|member| member.rank != Some(rank)));
        members.extend(is_python.then(|| Member { process, rank, samples: Vec::new() }));
    }
    members.sort_by_key(|member| (member.rank.is_none(), member.rank));
    if members.is_empty() { Err(refuse("no Python runs in or under it")) } else { Ok(members) }
}

/// The main thread's stack of each rank, or of each Python if none is known to be a rank.
fn stacks(members: &[Member]) -> Result<Vec<Vec<Frame>>, String> {
    let ranks = members.iter().filter(|member| member.rank.is_some() == members[0].rank.is_some());
    ranks.map(|member| stack(member.process)).collect()
}

fn stack(process: Process) -> Result<Vec<Frame>, String> {
    #[derive(Deserialize)]
    struct Thread {
        os_thread_id: Option<u32>,
        frames: Vec<Frame>,
    }
    let pid = process.pid;
    let dump = |tool: &Path| {
        Command::new(tool).args(["dump", "--json", "--pid", &pid.to_string()]).output()
    };
    // pip installs py-spy and shardcheck into one folder, which may not be on `PATH`.
    let beside = std::env::current_exe().map(|own| own.with_file_name("py-spy"));
    let output = dump(&beside.ok().filter(|path| path.exists()).unwrap_or("py-spy".into()));
    let output = output.map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => "stacks need py-spy on the path: pip install py-spy".to_owned(),
        _ => format!("cannot run py-spy: {error}"),
    })?;
    let threads: Vec<Thread> = serde_json::from_slice(&output.stdout).map_err(|_| {
        let error = String::from_utf8_lossy(&output.stderr);
        if ["Permission", "not permitted"].iter().any(|text| error.contains(text)) {
            format!("py-spy may not read process {pid}; run this with sudo, or in a container with SYS_PTRACE")
        } else {
            format!("py-spy cannot read process {pid}: {}", error.lines().next().unwrap_or_default())
        }
    })?;
    let main = threads.iter().position(|thread| thread.os_thread_id == Some(pid));
    let mut frames = threads
        .into_iter()
        .rev()
        .min_by_key(|thread| main.is_some() && thread.os_thread_id != Some(pid))
        .map(|thread| thread.frames)
        .unwrap_or_default();
    let folder = process.folder().join("cwd");
    for frame in frames.iter_mut().take(2) {
        let text = fs::read_to_string(folder.join(&frame.filename)).unwrap_or_default();
        frame.code =
            text.lines().nth(frame.line.saturating_sub(1) as usize).unwrap_or_default().to_owned();
    }
    let folder = format!("{}/", fs::read_link(folder).unwrap_or_default().display());
    for frame in frames.iter_mut().filter(|_| folder.len() > 2) {
        frame.filename = frame.filename.strip_prefix(&folder).unwrap_or(&frame.filename).to_owned();
    }
    Ok(frames)
}

fn statuses(
    members: &[Member],
    idle: &[bool],
    first: Vec<Vec<Frame>>,
    last: Vec<Vec<Frame>>,
    seconds: f64,
) -> Vec<RankStatus> {
    let lines = |stack: &[Frame]| stack.iter().map(Frame::to_string).collect::<Vec<_>>();
    let status = |(at, (first, stack)): (usize, (Vec<Frame>, Vec<Frame>))| {
        let since = if lines(&first) == lines(&stack) { 0.0 } else { seconds };
        let snapshot = StackSnapshot {
            stack,
            since,
            at: seconds,
            is_idle: idle[at],
            ..StackSnapshot::default()
        };
        // Without `RANK` and `WORLD_SIZE`, the process id serves as the rank, and the world size is
        // unknown.
        let (rank, ranks) = members[at].rank.unwrap_or((members[at].process.pid, 0));
        RankStatus {
            rank,
            ranks,
            stall: seconds,
            snapshot: Some(snapshot),
            ..RankStatus::default()
        }
    };
    first.into_iter().zip(last).enumerate().map(status).collect()
}

fn judge_stacks(
    report: &mut Report,
    statuses: &[RankStatus],
    settings: &AttachSettings,
    replay: &str,
) {
    let is_still = |status: &RankStatus| {
        status.snapshot.as_ref().is_some_and(|snapshot| snapshot.since < snapshot.at)
    };
    let places = hang::describe_ranks(statuses);
    match hang::diagnose(statuses, false) {
        Some(Diagnosis::Hang(finding)) => {
            report.add_finding(finding.filed(&settings.out, replay, &settings.known))
        }
        _ if statuses.iter().all(is_still) => report.add_problem(
            Status::Unchecked,
            format!("no stack has moved, but they do not prove a hang: {places}"),
        ),
        _ => report.notes.push(places),
    }
}

impl Member {
    fn ticks(&self) -> f64 {
        self.process.ticks().unwrap_or(0) as f64
    }

    fn add_memory(&self, report: &mut Report) {
        let pid = self.process.pid;
        let name = self.rank.map_or(format!("process {pid}"), |(rank, _)| format!("rank {rank}"));
        let memory = PythonMemory::of(&self.samples);
        let course =
            memory.balance(Account::Resident).map_or(Trend::Unknown, |balance| balance.trend);
        let rate = memory.rate(Account::Resident);
        let problem = match course {
            Trend::Growing => Some(format!(
                "{name} grows by {} a second; start the job under `shardcheck watch` to learn why",
                bytes(rate)
            )),
            Trend::Unknown => Some(format!("{name} was seen too briefly to follow its memory")),
            _ => None,
        };
        let verdict = if problem.is_some() { Status::Unchecked } else { Status::Pass };
        problem.into_iter().for_each(|problem| report.add_problem(Status::Unchecked, problem));
        let name = format!("{name} (a step is a second)");
        let folder = self.process.folder().join("cwd");
        let program = command::without_secrets(&self.process.command(), &folder);
        report.programs += 1;
        report.workloads.push(Workload {
            name,
            verdict,
            failure: None,
            program,
            measured: memory.measured(rate),
        });
    }
}
