//! One rank's side of the target: a request in and a reply out, however the two travel.

use std::any::Any;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Instant;

use shardcheck_core::{Error, Rank, Result};
use shardcheck_report::base::text::panic_message;
use shardcheck_verify::contract::{
    Ending, Exit, Failure, FailureKind, InjectedFailure, Reply, Request, Setup,
};
use shardcheck_verify::heap;

use super::convert;
use super::executor::{CheckpointFolder, Executor};

const INJECTED: &str = "a failure that the verifier asked for";

thread_local! {
    /// Where the runtime last panicked on this thread. A panic's payload does not say.
    static PANIC_LOCATION: Cell<Option<String>> = const { Cell::new(None) };
}

/// Keeps the runtime's panics off standard error, and adds their source lines to the findings that
/// they become. It wraps the process's panic hook, so call it once, from `main`.
pub fn quiet_runtime_panics() {
    let loud = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if heap::is_in_runtime() {
            PANIC_LOCATION.set(info.location().map(ToString::to_string));
        } else {
            loud(info);
        }
    }));
}

/// Why a rank stops serving requests.
pub enum End {
    Done,
    Failed(Error),
    Panicked(String),
    /// The rank rejected a valid statement, and failed before it could tell the others.
    Refused(String),
    Quit(Ending),
}

impl From<Error> for End {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl End {
    /// Ends the rank's closure as a user's would end, so that the runtime tells the other ranks.
    pub fn conclude(self) -> Result<()> {
        match self {
            Self::Done | Self::Quit(Ending::Leave) => Ok(()),
            Self::Failed(error) => Err(error),
            Self::Refused(reason) => Err(Error::invalid("statement", reason)),
            Self::Quit(Ending::Error) => Err(Error::invalid("statement", INJECTED)),
            // Unlike `panic!`, this prints nothing.
            Self::Panicked(message) => resume_unwind(Box::new(message)),
            Self::Quit(Ending::Panic) => resume_unwind(Box::new(INJECTED)),
        }
    }
}

pub struct Worker<'a> {
    pub rank: Rank,
    executor: Executor<'a>,
    injected: Option<InjectedFailure>,
    served: u64,
}

impl<'a> Worker<'a> {
    pub fn new(rank: &Rank, setup: &Setup<'a>, checkpoints: &'a CheckpointFolder) -> Result<Self> {
        let executor = Executor::new(rank, setup.mesh, checkpoints)?;
        if !setup.flattened.is_empty() {
            executor.mesh.flatten(setup.flattened)?;
        }
        Ok(Self { rank: rank.clone(), executor, injected: setup.injected, served: 0 })
    }

    pub fn serve(&mut self, request: &Request) -> Result<Reply, End> {
        if let Some(InjectedFailure::Quit { rank, request, ending }) = self.injected
            && (rank, request) == (self.rank.index(), self.served)
        {
            return Err(End::Quit(ending));
        }
        self.served += 1;
        let reply = catch_unwind(AssertUnwindSafe(|| self.reply(request)));
        Ok(reply.map_err(|panic| End::Panicked(describe_panic(&*panic)))??)
    }

    fn reply(&mut self, request: &Request) -> Result<Reply> {
        let Self { rank, executor, .. } = self;
        executor.parts.begin(&request.subjects);
        let mut reply = Reply::default();
        let start = request.wants_time.then(Instant::now);
        let mut perform = || {
            for work in &request.work {
                if request.attempt { executor.attempt(work) } else { executor.execute(work) }?;
            }
            Ok(())
        };
        let (mut result, traffic) =
            if request.wants_traffic { rank.trace(perform) } else { (perform(), Vec::new()) };
        if request.attempt || request.wants_time {
            result = result.and(rank.synchronize());
        }
        reply.elapsed = start.map(|start| start.elapsed()).unwrap_or_default();
        match result {
            Ok(()) => {
                let observations = request.subjects.iter().map(|subject| executor.observe(subject));
                reply.observations = observations.collect::<Result<_>>()?;
            }
            Err(error @ (Error::Invalid { .. } | Error::IndexOutOfRange)) => {
                reply.rejection = Some(error.to_string());
            }
            Err(error) => return Err(error),
        }
        reply.traffic =
            traffic.iter().filter_map(convert::owed_collective).collect::<Result<_>>()?;
        reply.collective_bytes = rank.collective_bytes();
        reply.census = convert::census(&rank.census());
        if request.wants_fingerprint {
            reply.fingerprint = rank.fingerprint();
        }
        Ok(reply)
    }

    /// Drops all that the program made, clears the caches, and counts what is left.
    pub fn tear_down(self, end: &End) -> Exit {
        let Self { rank, executor, .. } = self;
        drop(executor);
        rank.clear_caches();
        let census = rank.census();
        let failed = |kind, message: &str| Some(Failure::new(kind, message));
        let failure = match end {
            End::Done => None,
            End::Failed(error) => Some(failure(error)),
            End::Panicked(message) => failed(FailureKind::Panic, message),
            End::Refused(reason) => failed(FailureKind::Rejection, reason),
            End::Quit(_) => failed(FailureKind::Injected, INJECTED),
        };
        Exit { failure, census: convert::census(&census), peak_bytes: census.peak_bytes_in_use }
    }
}

pub fn failure(error: &Error) -> Failure {
    let kind = match error {
        Error::Unavailable(_) => FailureKind::Unavailable,
        Error::Panicked { .. } => FailureKind::Panic,
        Error::OutOfMemory { .. } => FailureKind::OutOfMemory,
        Error::Divergence(_) => FailureKind::Divergence,
        Error::PeerFailed { .. } => FailureKind::Peer,
        _ => FailureKind::Error,
    };
    Failure::new(kind, error)
}

fn describe_panic(panic: &(dyn Any + Send)) -> String {
    let message = panic_message(panic);
    match PANIC_LOCATION.take() {
        Some(location) => format!("{message} (at {location})"),
        None => message.to_owned(),
    }
}
