//! The processes of one set of ranks, which is called a world, and the detection of hangs among them.
//!
//! A rank that has answered starts no more collectives. So if another has begun one beyond those,
//! in a group that they share, it waits for ever, and no timer has to say so. Timers only cover
//! ranks that all wait.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use shardcheck_report::base::interrupt::Interrupt;
use shardcheck_verify::contract::{Failure, FailureKind};
use shardcheck_verify::finding::Blamed;
use tempfile::TempDir;

use super::interpreter::Interpreter;
use super::message::{Answer, Collectives, EndlessLoop, Question, Ranks, Status};
use super::wire;

const FIRST_POLL: Duration = Duration::from_millis(10);
const LONGEST_WAIT: Duration = Duration::from_millis(250);
/// Ranks hang if none of them computes for this long.
const IDLE: Duration = Duration::from_secs(3);
/// The longest that a rank may take to start, or to say how far it has come.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(120);
/// A rank that used less processor time than this between two polls counts as idle.
const IDLE_CPU_SECONDS: f64 = 0.005;
/// What gloo says as it aborts, if the ranks' buffers differ in size.
const SIZE_MISMATCH: &str = "op.preamble.length <= op.nbytes";

/// The start of the error of a rank that never returns, which goes on with the function's name.
pub const ENDLESS: &str = "sharding propagation loops for ever in";

/// The rank that failed, and how. Its world cannot be used again.
pub type Breakdown = (usize, Failure);

#[derive(Debug)]
pub struct World {
    pub kind: Ranks,
    links: Vec<Link>,
    folder: TempDir,
    interpreter: Arc<Interpreter>,
}

#[derive(Debug)]
struct Link {
    work: UnixStream,
    watch: UnixStream,
}

/// How long to wait for ranks that have not answered.
#[derive(Clone, Copy)]
pub enum Timeout {
    /// The ranks are starting, which may take [`RESPONSE_TIMEOUT`].
    Start,
    /// There is one process, which may take this long in all.
    Total(Duration),
    /// No limit, for a question that runs no collective.
    Endless,
    /// A line may take this much of each rank's processor time, and then fails in this way.
    Line(f64, FailureKind),
}

impl Timeout {
    /// The limit for a program's lines. NCCL busy-waits, so on GPUs a rank that stays busy counts as
    /// hung. On the CPU it is merely slow.
    pub fn of_program(on_gpu: bool, is_reused: bool) -> Self {
        match is_reused {
            _ if on_gpu => Self::Line(60.0, FailureKind::Divergence),
            false => Self::Line(300.0, FailureKind::Declined),
            true => Self::Line(5.0, FailureKind::Declined),
        }
    }
}

/// How far the waiting ranks had come.
struct Progress {
    /// How many lines they had run, and their processor time when they got there.
    lines: Option<(u64, f64)>,
    /// Their latest processor time, and when it last rose.
    busy: (f64, Instant),
}

fn unavailable(error: impl std::fmt::Display) -> Breakdown {
    (0, Failure::new(FailureKind::Unavailable, format!("cannot run PyTorch's ranks: {error}")))
}

impl World {
    pub fn start(
        interpreter: &Arc<Interpreter>,
        ranks: Ranks,
        interrupt: &Interrupt,
    ) -> Result<Self, Breakdown> {
        let world = Self::fork(interpreter, ranks).map_err(unavailable)?;
        world
            .answers(interrupt, Timeout::Start)
            .map_err(|(_, failure)| unavailable(failure.message))?;
        Ok(world)
    }

    fn fork(interpreter: &Arc<Interpreter>, kind: Ranks) -> io::Result<Self> {
        let folder = tempfile::tempdir_in(interpreter.folder())?;
        let (mut links, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..if let Ranks::Real(count) = kind { count } else { 1 } {
            let ((work, their_work), (watch, their_watch)) =
                (UnixStream::pair()?, UnixStream::pair()?);
            watch.set_read_timeout(Some(RESPONSE_TIMEOUT))?;
            links.push(Link { work, watch });
            theirs.extend([their_work, their_watch]);
        }
        interpreter.order(
            folder.path(),
            kind,
            &theirs.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
        )?;
        Ok(Self { kind, links, folder, interpreter: Arc::clone(interpreter) })
    }

    pub fn ranks(&self) -> usize {
        self.links.len()
    }

    pub fn ask(
        &self,
        rank: usize,
        question: &Question<'_>,
        elements: &[&[f64]],
    ) -> Result<(), Breakdown> {
        wire::send(&self.links[rank].work, question, elements).map_err(|_| self.death(rank))
    }

    /// The answers to a question that is the same for all ranks.
    pub fn ask_all(
        &self,
        question: &Question<'_>,
        elements: &[&[f64]],
        interrupt: &Interrupt,
        timeout: Timeout,
    ) -> Result<Vec<Answer>, Breakdown> {
        (0..self.ranks()).try_for_each(|rank| self.ask(rank, question, elements))?;
        self.answers(interrupt, timeout)
    }

    /// The `aten` op that a rank found wrong or began last, if its last question set `blames`.
    pub fn blamed(&self, rank: usize) -> Option<Blamed> {
        serde_json::from_slice(&fs::read(self.folder.path().join(format!("{rank}.blame"))).ok()?)
            .ok()
    }

    /// The traceback with which a script ended on this rank. It is in a file, since the others may hang.
    pub fn traceback(&self, rank: usize) -> Option<String> {
        fs::read_to_string(self.folder.path().join(format!("{rank}.traceback"))).ok()
    }

    /// Every rank's answer. After an error the world is of no more use.
    pub fn answers(
        &self,
        interrupt: &Interrupt,
        timeout: Timeout,
    ) -> Result<Vec<Answer>, Breakdown> {
        let mut answers: Vec<Option<Answer>> = self.links.iter().map(|_| None).collect();
        let (start, mut wait) = (Instant::now(), FIRST_POLL);
        let mut progress = Progress { lines: None, busy: (0.0, start) };
        while answers.iter().any(Option::is_none) {
            if interrupt.is_raised() {
                return Err((0, Failure::new(FailureKind::Unavailable, "interrupted")));
            }
            let ready = self.ready(&answers, wait).map_err(unavailable)?;
            for &rank in &ready {
                let (answer, elements) =
                    wire::receive(&self.links[rank].work).map_err(|error| match error.kind() {
                        io::ErrorKind::InvalidData => unavailable(error),
                        _ => self.death(rank),
                    })?;
                answers[rank] = Some(Answer { elements, ..answer });
            }
            if ready.is_empty() {
                wait = LONGEST_WAIT.min(2 * wait);
                match timeout {
                    Timeout::Start if start.elapsed() > RESPONSE_TIMEOUT => {
                        return Err(hang(&answers));
                    }
                    Timeout::Total(time) if start.elapsed() > time => {
                        return Err((0, Failure::new(FailureKind::Declined, "it takes too long")));
                    }
                    Timeout::Start | Timeout::Total(_) | Timeout::Endless => {}
                    Timeout::Line(seconds, kind) => {
                        self.watch(&answers, &mut progress, (seconds, kind))?
                    }
                }
            }
        }
        let is_ahead = |one: &Answer| is_ahead(&one.collectives, &answers);
        if answers.iter().flatten().any(is_ahead) {
            return Err(hang(&answers));
        }
        Ok(answers.into_iter().flatten().collect())
    }

    /// The ranks that have begun to answer, or have died.
    fn ready(&self, answers: &[Option<Answer>], wait: Duration) -> io::Result<Vec<usize>> {
        let waiting: Vec<_> = (0..self.ranks()).filter(|&rank| answers[rank].is_none()).collect();
        let mut sockets: Vec<_> = waiting
            .iter()
            .map(|&rank| PollFd::new(&self.links[rank].work, PollFlags::IN))
            .collect();
        let timeout = Timespec::try_from(wait).map_err(io::Error::other)?;
        rustix::io::retry_on_intr(|| poll(&mut sockets, Some(&timeout)))?;
        let ready = waiting.iter().zip(&sockets).filter(|(_, socket)| !socket.revents().is_empty());
        Ok(ready.map(|(&rank, _)| rank).collect())
    }

    /// Fails if the ranks that have not answered never will.
    fn watch(
        &self,
        answers: &[Option<Answer>],
        progress: &mut Progress,
        (seconds, kind): (f64, FailureKind),
    ) -> Result<(), Breakdown> {
        // Do not ask too often: answering takes the GIL from ranks that are merely slow.
        if answers.iter().all(Option::is_none) && progress.busy.1.elapsed() < LONGEST_WAIT {
            return Ok(());
        }
        let (mut lines, mut busy) = (0, 0.0);
        for rank in (0..self.ranks()).filter(|&rank| answers[rank].is_none()) {
            let mut watch = &self.links[rank].watch;
            let asked = io::Write::write_all(&mut watch, &[0]);
            let status: Status = match asked.and_then(|()| wire::receive(watch)) {
                Ok((status, _)) => status,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Err(hang(answers));
                }
                Err(_) => return Err(self.death(rank)),
            };
            if is_ahead(&status.collectives, answers) {
                return Err(hang(answers));
            }
            if let Some(EndlessLoop { function, place }) = status.endless {
                let failure = Failure::new(FailureKind::Error, format!("{ENDLESS} `{function}`"));
                return Err((rank, Failure { place: Some(place), ..failure }));
            }
            (lines, busy) = (lines + status.lines, status.busy.max(busy));
        }
        let (_, busy_before) = *progress
            .lines
            .insert(progress.lines.filter(|last| last.0 == lines).unwrap_or((lines, busy)));
        if busy - busy_before > seconds {
            return Err((
                0,
                Failure::new(kind, format!("it computes or spins for more than {seconds} s")),
            ));
        }
        if (busy - progress.busy.0).abs() > IDLE_CPU_SECONDS {
            progress.busy = (busy, Instant::now());
        }
        if progress.busy.1.elapsed() > IDLE { Err(hang(answers)) } else { Ok(()) }
    }

    fn death(&self, rank: usize) -> Breakdown {
        let log = fs::read(self.folder.path().join(format!("{rank}.log"))).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        if log.contains(SIZE_MISMATCH) {
            let message = "gloo aborted, since the ranks' buffers differ in size";
            return (rank, Failure::new(FailureKind::Divergence, message));
        }
        let is_cause = |line: &&str| line.contains("what():") || line.starts_with("Fatal Python");
        match log.lines().find(is_cause).or(log.lines().rfind(|line| !line.contains("peer ranks")))
        {
            Some(line) => {
                (rank, Failure::new(FailureKind::Error, format!("it died: {}", line.trim())))
            }
            None => unavailable(format!("rank {rank} was killed, perhaps for lack of memory")),
        }
    }
}

/// Whether `begun` includes a collective that a rank which has already answered never began.
fn is_ahead(begun: &Collectives, answers: &[Option<Answer>]) -> bool {
    let mut finished = answers.iter().flatten().flat_map(|answer| &answer.collectives);
    finished.any(|(group, count)| begun.get(group).is_some_and(|begun| begun > count))
}

fn hang(answers: &[Option<Answer>]) -> Breakdown {
    let raised = answers
        .iter()
        .enumerate()
        .find_map(|(rank, answer)| Some(rank).zip(answer.as_ref()?.error.as_ref()));
    match (raised, answers.iter().position(Option::is_none)) {
        (Some((rank, raised)), _) => (rank, raised.failure(FailureKind::Rejection)),
        (None, Some(rank)) => {
            let message = format!("rank {rank} waits in a collective that not all ranks join");
            (rank, Failure::new(FailureKind::Divergence, message))
        }
        (None, None) => (
            0,
            Failure::new(
                FailureKind::Divergence,
                "some ranks began more collectives than the others",
            ),
        ),
    }
}

impl Drop for World {
    fn drop(&mut self) {
        // If the interpreter is gone, so are its ranks.
        _ = self.interpreter.order(self.folder.path(), self.kind, &[]);
    }
}
