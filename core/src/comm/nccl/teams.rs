//! A process's NCCL communicators, one per set of ranks, and the watchdog that aborts them.
//!
//! They are non-blocking, and NCCL is called only under the one lock. So the watchdog soon gets the
//! lock whatever the peers do, and aborts while no other thread is inside NCCL, as NCCL requires.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError, Weak};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use super::library::{Comm, Config, Library, Status, UniqueId};
use crate::comm::Signature;
use crate::comm::process::{Channel, Members, lock, spawn};
use crate::{Error, Result};

const WATCH_INTERVAL: Duration = Duration::from_millis(50);
/// NCCL may notice a dead peer before the host channel does, but only the channel can name it.
const NAMING_DELAY: Duration = Duration::from_secs(1);
/// How long an abort may take before the process is given up.
const ABORT_LIMIT: Duration = Duration::from_secs(60);
/// Queueing a collective takes microseconds, and connecting takes up to seconds.
const SPIN: Duration = Duration::from_micros(500);
const POLL: Duration = Duration::from_micros(100);

#[derive(Default)]
struct State {
    library: Option<Library>,
    /// At most one for each way of cutting the world into a mesh axis.
    comms: Vec<(Members, Comm)>,
    /// Whether the current run has used NCCL.
    is_active: bool,
    /// Since when the rank has been waiting for NCCL or for the device.
    waiting_since: Option<Instant>,
}

pub(crate) struct Teams {
    pub(super) channel: Arc<Channel>,
    state: Mutex<State>,
}

impl State {
    fn find(&self, members: Members) -> Option<(Library, Comm)> {
        let comm = self.comms.iter().find(|(known, _)| *known == members).map(|(_, comm)| *comm);
        self.library.zip(comm)
    }

    /// The outcome of the last call on a communicator, or a later error.
    fn status(&self, comm: Comm) -> Result<Status> {
        let Some(library) = &self.library else { return Ok(Status::SUCCESS) };
        let mut status = Status::SUCCESS;
        // SAFETY: callers pass one of `comms`, which are live, and hold the lock.
        let asked = unsafe { (library.get_async_error)(comm, &mut status) };
        library.check("NCCL", if asked.is_error() { asked } else { status })
    }
}

impl Teams {
    pub fn start(channel: Arc<Channel>) -> io::Result<Arc<Self>> {
        let teams = Arc::new(Self { channel, state: Mutex::default() });
        let watched = Arc::downgrade(&teams);
        spawn("watchdog", move || watch(&watched))?;
        Ok(teams)
    }

    pub(super) fn library(&self) -> Result<Library> {
        let state = &mut *lock(&self.state);
        state.library.map_or_else(|| Ok(*state.library.insert(Library::load()?)), Ok)
    }

    /// Declares a collective and calls `queue` with its members' communicator, which is made on first
    /// use. Returns once NCCL has put the work on its stream. After an error NCCL has been aborted,
    /// and touches no buffer any more.
    pub(super) fn run(
        &self,
        signature: &Signature,
        queue: impl FnOnce(&Library, Comm) -> Result<Status>,
    ) -> Result<()> {
        let members = signature.peers.into();
        let run = || {
            let is_connected = lock(&self.state).find(members).is_some();
            if is_connected { self.channel.declare(signature) } else { self.connect(signature) }?;
            let mut state = lock(&self.state);
            state.is_active = true;
            let (library, comm) = self.live(&state, members)?;
            let status = queue(&library, comm)?;
            drop(state);
            self.complete(members, status)
        };
        run().map_err(|error| {
            let error = self.report(error);
            self.abort();
            error
        })
    }

    /// A communicator vanishes only because the run has failed.
    fn live(&self, state: &State, members: Members) -> Result<(Library, Comm)> {
        self.channel.health()?;
        state.find(members).ok_or_else(|| Error::Device("NCCL has been aborted".to_owned()))
    }

    fn connect(&self, signature: &Signature) -> Result<()> {
        let (library, peers) = (self.library()?, signature.peers);
        let position = peers.position(self.channel.rank);
        let mut id = UniqueId([0; _]);
        if position == 0 {
            // SAFETY: the call writes one id.
            _ = library.check("ncclGetUniqueId", unsafe { (library.get_unique_id)(&mut id) })?;
        }
        let offers = self.channel.agree(signature, if position == 0 { &id.0 } else { &[] })?;
        id.0 = (offers.first().and_then(|offer| offer[..].try_into().ok()))
            .ok_or_else(|| Error::Divergence(format!("rank {} sent no NCCL id", peers.first)))?;

        let (mut comm, mut config) = (Comm(std::ptr::null_mut()), Config::non_blocking());
        let mut state = lock(&self.state);
        // SAFETY: both pointers are to locals, which NCCL is done with when it returns; it sets the
        // handle at once, to be polled. The rank's device is current on this thread.
        let status = unsafe {
            (library.init_rank)(&mut comm, peers.size as _, id, position as _, &mut config)
        };
        if !comm.0.is_null() {
            state.comms.push((peers.into(), comm));
        }
        state.is_active = true;
        drop(state);
        self.complete(peers.into(), library.check("ncclCommInitRankConfig", status)?)
    }

    /// Polls a call that NCCL finishes on a thread of its own.
    fn complete(&self, members: Members, mut status: Status) -> Result<()> {
        let start = Instant::now();
        self.waiting(|| {
            while status == Status::IN_PROGRESS {
                if start.elapsed() < SPIN {
                    thread::yield_now()
                } else {
                    sleep(POLL)
                }
                let state = lock(&self.state);
                status = state.status(self.live(&state, members)?.1)?;
            }
            Ok(())
        })
    }

    /// Runs `wait` under the watchdog's clock.
    pub(super) fn waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        lock(&self.state).waiting_since = Some(Instant::now());
        let result = wait();
        lock(&self.state).waiting_since = None;
        result
    }

    /// Fails the run with `error`, unless the host channel knows its cause; returns whichever it was.
    fn report(&self, error: Error) -> Error {
        self.channel.health_after(NAMING_DELAY).err().unwrap_or_else(|| {
            self.channel.fail(&error);
            error
        })
    }

    /// Fails the run if NCCL has met an error. Its kernels then end early, with garbage.
    pub(super) fn inspect(&self) -> Result<()> {
        self.diagnose(&lock(&self.state))
    }

    fn diagnose(&self, state: &State) -> Result<()> {
        if !state.is_active {
            return Ok(());
        }
        // Twice the timeout, so that the coordinator, which can name a late rank, comes first.
        let limit = 2 * self.channel.timeout;
        let outcome = if state.waiting_since.is_some_and(|since| since.elapsed() > limit) {
            let seconds = limit.as_secs();
            Err(Error::Device(format!("NCCL or the GPU has not finished within {seconds} s")))
        } else {
            state.comms.iter().try_for_each(|&(_, comm)| state.status(comm).map(drop))
        };
        outcome.map_err(|error| self.report(error))
    }

    /// Ends the watchdog's part in a run, so that it cannot fail the next.
    pub fn rest(&self) {
        lock(&self.state).is_active = false;
    }

    /// Ends every communicator and its kernels.
    pub fn abort(&self) {
        self.abort_all(lock(&self.state));
    }

    fn abort_all(&self, mut state: MutexGuard<'_, State>) {
        let Some(library) = state.library else { return };
        let start = Instant::now();
        // All at once: freeing one's memory waits for the device, and so for another's kernels.
        thread::scope(|scope| {
            let abort = move |comm: Comm| {
                // SAFETY: the handle is live and now forgotten, and the lock keeps other calls out.
                _ = unsafe { (library.abort)(comm) };
            };
            let begin = |(_, comm): (Members, Comm)| {
                let spawned = thread::Builder::new().spawn_scoped(scope, move || abort(comm));
                spawned.inspect_err(|_| abort(comm)).ok()
            };
            let aborts: Vec<_> = state.comms.drain(..).filter_map(begin).collect();
            while !aborts.iter().all(|abort| abort.is_finished()) {
                self.limit_abort(start);
                sleep(POLL);
            }
        });
    }

    /// The last resort. A rank that is stuck inside NCCL can be given no error, and would hold its
    /// GPU for ever. Exit handlers would wait for the device too.
    fn limit_abort(&self, start: Instant) {
        if start.elapsed() > ABORT_LIMIT {
            let cause = self.channel.health().err().map(|error| format!("{error}; "));
            let rank = self.channel.rank;
            eprintln!("error: {}rank {rank} cannot abort NCCL", cause.unwrap_or_default());
            std::process::abort();
        }
    }
}

fn watch(teams: &Weak<Teams>) {
    let mut locked_out_since = None;
    while let Some(teams) = teams.upgrade() {
        let state = match teams.state.try_lock() {
            Ok(state) => Some(state),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        };
        // Asked under the lock, so that the failure is not an earlier run's than the communicators.
        let has_failed = teams.channel.has_failed();
        match state {
            None if has_failed => {
                teams.limit_abort(*locked_out_since.get_or_insert(Instant::now()))
            }
            None => locked_out_since = None,
            Some(state) => {
                locked_out_since = None;
                if !state.comms.is_empty() && (has_failed || teams.diagnose(&state).is_err()) {
                    teams.abort_all(state);
                }
            }
        }
        sleep(WATCH_INTERVAL);
    }
}
