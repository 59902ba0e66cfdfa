//! The rendezvous through which the ranks of one process run a *meeting*: a collective, an exchange
//! or a barrier.
//!
//! A meeting has two rounds. In the first, each member offers a message; when the last arrives, all
//! get everyone's. The members then read each other's buffers, and the second round keeps every
//! member until all have finished reading. A barrier is a first round without messages.
//!
//! ```text
//! Running ─ arrive ─▶ Arrived ─ last arrives ─▶ Reading ─▶ Finished ─ last finishes ─▶ Running
//!    │                   └─ the world fails ─▶ Running, with an error
//!    └─ leave ─▶ Left
//! ```
//!
//! Invariants:
//! - A round completes for all members at once, under the lock. A failure therefore reaches a rank
//!   either before anyone has seen its offer, or after the meeting.
//! - Nothing interrupts the second round, and nothing can block between the rounds, so it ends.
//! - The first failure is final: every later meeting reports it.
//! - A meeting that can never complete fails as soon as that is so, without a timer.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::monitor::{Monitor, Waiter};

/// Says who meets, and for what. Members meet only if their purposes are equal.
pub(crate) trait Purpose: Clone + PartialEq + Display {
    fn members(&self) -> impl Iterator<Item = usize> + Clone;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    Diverged(String),
    RankFailed { rank: usize, reason: String },
}

enum Phase<P> {
    Running,
    Arrived(P),
    Reading,
    Finished,
    Left,
}

struct Seat<P, M> {
    phase: Phase<P>,
    offer: M,
    /// The members' offers from the last round. The allocation is reused.
    inbox: Vec<M>,
}

struct State<P, M> {
    seats: Vec<Seat<P, M>>,
    failure: Option<Failure>,
}

pub(crate) struct Rendezvous<P, M>(Monitor<State<P, M>>);

impl<P: Purpose, M: Clone + Default> State<P, M> {
    fn complete_round(&mut self, purpose: &P, next: fn() -> Phase<P>) {
        for from in purpose.members() {
            let offer = std::mem::take(&mut self.seats[from].offer);
            purpose.members().for_each(|to| self.seats[to].inbox.push(offer.clone()));
            self.seats[from].phase = next();
        }
    }

    fn waiting(&self) -> impl Iterator<Item = (usize, &P)> {
        self.seats.iter().enumerate().filter_map(|(rank, seat)| match &seat.phase {
            Phase::Arrived(purpose) => Some((rank, purpose)),
            _ => None,
        })
    }

    /// Why `rank` can never be joined for `purpose`, if that is known already.
    fn obstacle(&self, rank: usize, purpose: &P) -> Option<String> {
        purpose.members().find_map(|peer| match &self.seats[peer].phase {
            Phase::Left => {
                Some(format!("rank {rank} waits in {purpose}, but rank {peer} has left"))
            }
            Phase::Arrived(other) if other != purpose && other.members().any(|r| r == rank) => {
                Some(format!("rank {rank} is in {purpose}, but rank {peer} is in {other}"))
            }
            _ => None,
        })
    }

    fn deadlock(&self) -> Option<String> {
        let is_idle = |seat: &Seat<P, M>| matches!(seat.phase, Phase::Arrived(_) | Phase::Left);
        (self.seats.iter().all(is_idle) && self.waiting().next().is_some()).then(|| {
            let waits = self.waiting().map(|(rank, purpose)| format!("rank {rank} in {purpose}"));
            format!("all ranks wait: {}", waits.collect::<Vec<_>>().join("; "))
        })
    }

    /// Marks `rank` as arrived, and calls `complete` if it is the last. Returns whether any rank
    /// can stop waiting.
    fn arrive(&mut self, rank: usize, purpose: &P, complete: impl FnOnce(&mut Self)) -> bool {
        self.seats[rank].phase = Phase::Arrived(purpose.clone());
        if self.failure.is_some() {
            return false;
        }
        let (mut is_last, mut is_suspect) = (true, false);
        for peer in purpose.members() {
            match &self.seats[peer].phase {
                Phase::Arrived(other) if other == purpose => {}
                Phase::Arrived(_) | Phase::Left => (is_last, is_suspect) = (false, true),
                Phase::Running | Phase::Reading | Phase::Finished => is_last = false,
            }
        }
        if is_last {
            complete(self);
        } else if is_suspect {
            let problem = self.obstacle(rank, purpose).or_else(|| self.deadlock());
            self.failure = problem.map(Failure::Diverged);
        }
        is_last || self.failure.is_some()
    }

    /// If any rank has failed, takes `rank` out of its meeting and returns the failure.
    fn refusal(&mut self, rank: usize) -> Option<Failure> {
        let failure = self.failure.clone()?;
        (self.seats[rank].phase, self.seats[rank].offer) = (Phase::Running, M::default());
        Some(failure)
    }
}

impl<P: Purpose, M: Clone + Default> Rendezvous<P, M> {
    pub fn new(world_size: usize) -> Self {
        let seat = |_| Seat {
            phase: Phase::Running,
            offer: M::default(),
            inbox: Vec::with_capacity(world_size),
        };
        Self(Monitor::new(State { seats: (0..world_size).map(seat).collect(), failure: None }))
    }

    /// Meets the other members. `read` gets their offers, in member order, while all stay, and gives
    /// a receipt; `finish` gets everyone's receipts once all have read.
    pub fn meet<R>(
        &self,
        (rank, waiter): (usize, Waiter<'_>),
        purpose: &P,
        offer: M,
        read: impl FnOnce(&[M]) -> M,
        finish: impl FnOnce(&[M]) -> R,
    ) -> Result<R, Failure> {
        let arrive = |state: &mut State<P, M>| {
            state.seats[rank].offer = offer;
            state.arrive(rank, purpose, |state| state.complete_round(purpose, || Phase::Reading))
        };
        let mut inbox =
            self.0.update_and_wait(waiter, arrive, |state| match &mut state.seats[rank] {
                Seat { phase: Phase::Reading, inbox, .. } => Some(Ok(std::mem::take(inbox))),
                _ => state.refusal(rank).map(Err),
            })?;

        // Peers may be reading this rank's buffer, so even a panic must wait for the second round.
        let (receipt, panic) = match catch_unwind(AssertUnwindSafe(|| read(&inbox))) {
            Ok(receipt) => (receipt, None),
            Err(panic) => (M::default(), Some(panic)),
        };
        inbox.clear();
        let hand_in = |state: &mut State<P, M>| {
            state.seats[rank] = Seat { phase: Phase::Finished, offer: receipt, inbox };
            let has_finished = |peer: usize| matches!(state.seats[peer].phase, Phase::Finished);
            let is_last = purpose.members().all(has_finished);
            if is_last {
                state.complete_round(purpose, || Phase::Running);
            }
            is_last
        };
        let mut finish = Some(finish);
        let result = self.0.update_and_wait(waiter, hand_in, |state| {
            let seat = &mut state.seats[rank];
            let result = finish.take_if(|_| matches!(seat.phase, Phase::Running))?(&seat.inbox);
            seat.inbox.clear();
            Some(result)
        });
        panic.map_or(Ok(result), |panic| resume_unwind(panic))
    }

    /// Waits for the other members.
    pub fn barrier(&self, (rank, waiter): (usize, Waiter<'_>), purpose: &P) -> Result<(), Failure> {
        let release = |state: &mut State<P, M>| {
            purpose.members().for_each(|peer| state.seats[peer].phase = Phase::Running);
        };
        let arrive = |state: &mut State<P, M>| state.arrive(rank, purpose, release);
        self.0.update_and_wait(waiter, arrive, |state| match state.seats[rank].phase {
            Phase::Running => Some(Ok(())),
            _ => state.refusal(rank).map(Err),
        })
    }

    /// Records that `rank` will meet no more, because it is done or because it failed.
    pub fn leave(&self, rank: usize, failed: Option<String>) {
        self.0.update(|state| {
            state.seats[rank].phase = Phase::Left;
            if state.failure.is_none() {
                state.failure =
                    failed.map(|reason| Failure::RankFailed { rank, reason }).or_else(|| {
                        let stuck = state.waiting().find_map(|(rank, p)| state.obstacle(rank, p));
                        stuck.or_else(|| state.deadlock()).map(Failure::Diverged)
                    });
            }
            state.failure.is_some()
        });
    }
}
