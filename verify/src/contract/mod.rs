//! What a runtime under test implements, and what it promises.
//!
//! A [`Target`] states its [`Capabilities`], starts its ranks, and then answers one [`Request`] at a
//! time with a [`Reply`] from every rank. Both are plain data, so the ranks may be coroutines, threads
//! or other processes. Replies travel outside the runtime's collectives, and observing changes nothing.
//!
//! A runtime whose ranks are all in one value needs less: it implements [`World`], and calls [`serve`].

mod capabilities;
mod census;
mod message;
mod world;

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardcheck_model::{Mesh, Name, Program, RuntimeLimits};
use shardcheck_report::Repro;
use shardcheck_report::base::interrupt::Interrupt;

pub use crate::finding::Blamed;
pub use crate::heap::Sources;
pub use capabilities::{Capabilities, Language};
pub use census::{Census, Measure};
pub use message::{
    Data, Exit, Failure, FailureKind, Observation, ObservedShard, Probe, Reply, Request, Response,
    Work,
};
pub use world::{World, serve};

use crate::finding::Case;

/// A runtime under test. The jobs of a [`Search`](crate::Search) share one.
pub trait Target: Send + Sync {
    /// What it can do and promises. This decides which programs it gets, which oracles apply, and
    /// how failures are confirmed.
    fn capabilities(&self) -> Capabilities;

    /// Starts the ranks, calls `drive` once unless they cannot start, ends them, and says how each ended.
    fn launch(&self, setup: &Setup<'_>, drive: &mut Drive<'_>) -> Vec<Exit>;

    /// Checks that the target can start on this machine. Gives its version for reports, if it has
    /// one.
    fn probe(&self) -> Result<Option<String>, String> {
        Ok(None)
    }

    /// The same runtime on unsharded tensors. A failure that shows there too is blamed on the
    /// model.
    fn reference(&self) -> Option<Arc<dyn Target>> {
        None
    }

    /// A script that shows a case without shardcheck.
    fn reproducer(&self, _case: &Case) -> Option<Repro> {
        None
    }

    /// Whether a case also fails when its tensors are not read after each statement, which rules
    /// out that reading them caused the failure.
    fn reproduces(&self, _case: &Case, _interrupt: &Interrupt) -> bool {
        true
    }

    /// The target's own op at which a case first goes wrong. Without `is_fresh` it may reuse
    /// processes, which is faster but may name the wrong op.
    fn blame(&self, _case: &Case, _is_fresh: bool, _interrupt: &Interrupt) -> Option<Blamed> {
        None
    }
}

impl fmt::Debug for dyn Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Target").field(&self.capabilities().name).finish()
    }
}

/// The verifier's side of a run. A target may call it on any thread.
pub type Drive<'a> = dyn FnMut(&mut dyn Ranks) + Send + 'a;

/// A program that reused processes ran earlier, and how many of its instructions they ran.
pub type Earlier = (Arc<Program>, usize);

/// The running ranks of a target.
pub trait Ranks {
    /// Has every rank serve the request, and returns once all are idle again.
    fn request(&mut self, request: &Arc<Request>) -> Result<&mut Response, Halted>;

    /// What these ranks ran before, if they are [reused](Setup::reuse).
    fn history(&self) -> &[Earlier] {
        &[]
    }

    /// Says that the run has dropped statements, and that this is the program for the ranks' history.
    fn amend(&mut self, _ran: Program) {}

    /// Whether the runtime has warned about a call of this program. Shrinking does not lead into such a call.
    fn has_warned(&self) -> bool {
        false
    }
}

/// A rank has ended, so there are no more replies. The [`Exit`]s say why.
#[derive(Debug)]
pub struct Halted;

/// How to start the ranks for one run.
#[derive(Clone, Copy, Debug)]
pub struct Setup<'a> {
    /// The device mesh, which decides the number of ranks.
    pub mesh: &'a Mesh,
    /// The capacities that the program asks for.
    pub limits: RuntimeLimits,
    /// The axes that the program flattens. That may change the collectives, but no result.
    pub flattened: &'a [Name],
    /// Only a target that [repeats exactly](Capabilities::repeats_exactly) need follow it.
    pub schedule: Schedule,
    /// Only for a target that [contains failures](Capabilities::contains_failures).
    pub injected: Option<InjectedFailure>,
    /// With it, a target that [keeps state](Capabilities::keeps_state) may use processes that ran
    /// other programs, and adds this one to their history.
    pub reuse: Option<&'a Arc<Program>>,
    /// Whether the target has [`heap_sources`](Capabilities::heap_sources), so that [`serve`] measures its heap.
    pub measures_heap: bool,
    /// A long wait should end when it is raised.
    pub interrupt: &'a Interrupt,
}

/// The order in which ranks run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schedule {
    /// The seed decides which rank goes on whenever one waits.
    Seeded(u64),
    /// All ranks run at once.
    Threads,
}

/// A failure that the verifier causes on purpose. The runtime must survive it without hanging or
/// leaking.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum InjectedFailure {
    /// A rank ends instead of serving a request, while the others serve it.
    Quit {
        /// The rank.
        rank: usize,
        /// The request, counted from 0.
        request: u64,
        /// How it ends.
        ending: Ending,
    },
    /// Allocations fail.
    Memory {
        /// The most that a rank may hold in buffers.
        bytes: usize,
    },
}

/// How a rank is made to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// It returns an error.
    Error,
    /// It panics.
    Panic,
    /// It returns as if it were done.
    Leave,
}
