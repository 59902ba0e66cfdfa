//! The simplest way to implement a target: one value that runs all ranks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use shardcheck_model::Subject;
use shardcheck_report::base::text::panic_message;

use super::{
    Census, Drive, Exit, Failure, FailureKind, Halted, Observation, Ranks, Reply, Request,
    Response, Setup, Work,
};
use crate::heap;

/// All ranks of one run, with the tensors that the program has created on them.
pub trait World {
    /// Runs an instruction on every rank. [`FailureKind::Declined`] says that it is not supported,
    /// and [`FailureKind::Rejection`] that it is ill-shaped and has changed nothing.
    fn execute(&mut self, work: &Work) -> Result<(), Failure>;

    /// Reads one rank's local shard, without communicating.
    fn observe(&mut self, subject: &Subject, rank: usize) -> Result<Observation, Failure>;

    /// Counts what one rank holds, for a target that [has a census](super::Capabilities::has_census).
    fn census(&self, _rank: usize) -> Census {
        Census::default()
    }

    /// Drops every tensor and clears every cache, after which each census must be zero.
    fn clear(&mut self) {}

    /// Whether the bytes of the census are on this process's heap, rather than on a GPU.
    fn buffers_are_on_heap(&self) -> bool {
        true
    }
}

/// Implements [`Target::launch`](super::Target::launch) for a [`World`]. A panic in the world is a
/// finding.
pub fn serve(world: impl World, setup: &Setup<'_>, drive: &mut Drive<'_>) -> Vec<Exit> {
    let (ranks, response) = (setup.mesh.ranks(), Response::default());
    let measures_heap = setup.measures_heap && heap::is_measured();
    let mut served = Served { world, ranks, measures_heap, response, failure: None };
    drive(&mut served);
    let censuses = served.guarded(|served| {
        served.world.clear();
        Ok((0..ranks).map(|rank| served.world.census(rank)).collect())
    });
    let exit = |census| Exit { failure: served.failure.clone(), census, ..Exit::default() };
    censuses.unwrap_or_else(|| vec![Census::default(); ranks]).into_iter().map(exit).collect()
}

struct Served<W> {
    world: W,
    ranks: usize,
    measures_heap: bool,
    response: Response,
    failure: Option<Failure>,
}

impl<W: World> Served<W> {
    /// Runs `work` unless the world has failed, and records its failure or its panic.
    fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, Failure>) -> Option<T> {
        if self.failure.is_some() {
            return None;
        }
        let panicked = |panic: Box<_>| Failure::new(FailureKind::Panic, panic_message(&*panic));
        let result = catch_unwind(AssertUnwindSafe(|| work(self))).map_err(panicked).flatten();
        result.map_err(|failure| self.failure = Some(failure)).ok()
    }

    fn execute(&mut self, request: &Request) -> Result<(), Failure> {
        let done =
            heap::in_runtime(|| request.work.iter().try_for_each(|work| self.world.execute(work)));
        // The world allocated a failure's message, which would count as its leak if it were freed elsewhere.
        let copy = done.clone();
        heap::in_runtime(|| drop(done));
        copy
    }

    fn replies(&mut self, request: &Request) -> Result<Vec<Reply>, Failure> {
        let start = Instant::now();
        let rejection = match self.execute(request) {
            Err(Failure { kind: FailureKind::Rejection, message, .. }) => Some(message),
            done => done.map(|()| None)?,
        };
        let elapsed = start.elapsed();
        let subjects = if rejection.is_none() { &request.subjects[..] } else { &[] };
        let reply = |rank| {
            let observe = |subject| self.world.observe(subject, rank);
            let observations = subjects.iter().map(observe).collect::<Result<_, _>>()?;
            let (rejection, census) = (rejection.clone(), self.world.census(rank));
            Ok(Reply { rejection, observations, census, elapsed, ..Reply::default() })
        };
        (0..self.ranks).map(reply).collect()
    }
}

impl<W: World> Ranks for Served<W> {
    fn request(&mut self, request: &Arc<Request>) -> Result<&mut Response, Halted> {
        let replies = self.guarded(|served| served.replies(request)).ok_or(Halted)?;
        self.response =
            Response { heap_bytes: self.measures_heap.then(heap::runtime_bytes), replies };
        if self.world.buffers_are_on_heap() {
            self.response.discount_buffers();
        }
        Ok(&mut self.response)
    }
}
