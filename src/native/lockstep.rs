//! Keeps the ranks of one process in step with the verifier, which runs on rank 0.
//!
//! For each request, rank 0 puts it in a shared mailbox and all ranks meet at a barrier. Each then
//! serves it, leaves its reply there, and meets the others again. The barriers are the runtime's own,
//! on the host, so a rank that skips a collective or fails is noticed in the statement where that
//! happens.
//!
//! Everything that the ranks allocate, replies included, is also freed inside a request. That is
//! what lets [`heap`] tell their memory from the verifier's.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shardcheck_core::{DeviceKind, Error, Rank};
use shardcheck_verify::contract::{
    Drive, Exit, Halted, Ranks, Reply, Request, Response, Schedule, Setup,
};
use shardcheck_verify::heap;

use super::executor::CheckpointFolder;
use super::worker::{End, Worker, failure};

pub struct Lockstep<'a, 'd> {
    setup: &'a Setup<'a>,
    device: DeviceKind,
    measures_heap: bool,
    checkpoints: &'a CheckpointFolder,
    drive: Mutex<&'a mut Drive<'d>>,
    mailbox: Mutex<Mailbox>,
}

#[derive(Default)]
struct Mailbox {
    /// `None` tells the ranks to end.
    request: Option<Arc<Request>>,
    response: Response,
    exits: Vec<Option<Exit>>,
    /// A panic of the verifier's own, which must not pass for the runtime's.
    panic: Option<Box<dyn Any + Send>>,
}

/// Rank 0, as the verifier sees it.
struct Leader<'l, 'a, 'd> {
    lockstep: &'l Lockstep<'a, 'd>,
    worker: &'l mut Worker<'a>,
    response: Response,
    end: Option<End>,
}

impl<'a, 'd> Lockstep<'a, 'd> {
    pub fn new(
        setup: &'a Setup<'a>,
        device: DeviceKind,
        checkpoints: &'a CheckpointFolder,
        drive: &'a mut Drive<'d>,
    ) -> Self {
        let ranks = setup.mesh.ranks();
        let mailbox =
            Mailbox { response: blank(ranks), exits: vec![None; ranks], ..Mailbox::default() };
        Self {
            setup,
            device,
            measures_heap: setup.measures_heap
                && setup.schedule != Schedule::Threads
                && heap::is_measured(),
            checkpoints,
            drive: Mutex::new(drive),
            mailbox: Mutex::new(mailbox),
        }
    }

    fn mailbox(&self) -> MutexGuard<'_, Mailbox> {
        self.mailbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs one rank from its start to its teardown.
    pub fn run_rank(&self, rank: &Rank) -> Result<(), Error> {
        let mut worker = Worker::new(rank, self.setup, self.checkpoints)?;
        let end = match (rank.index(), self.setup.schedule) {
            (0, _) => self.lead(&mut worker),
            (_, Schedule::Threads) => heap::in_runtime(|| self.follow(&mut worker)),
            // A coroutine only runs while rank 0 waits, and rank 0 has called `in_runtime` already.
            (_, Schedule::Seeded(_)) => self.follow(&mut worker),
        };
        let exit = worker.tear_down(&end);
        self.mailbox().exits[rank.index()] = Some(exit);
        end.conclude()
    }

    fn lead(&self, worker: &mut Worker<'a>) -> End {
        let response = blank(self.setup.mesh.ranks());
        let mut leader = Leader { lockstep: self, worker, response, end: None };
        let mut drive = self.drive.lock().unwrap_or_else(PoisonError::into_inner);
        let panic = catch_unwind(AssertUnwindSafe(|| drive(&mut leader))).err();
        let end = leader.end.take();
        self.mailbox().panic = panic;
        end.unwrap_or_else(|| {
            self.mailbox().request = None;
            self.follow(worker)
        })
    }

    fn follow(&self, worker: &mut Worker<'_>) -> End {
        loop {
            if let Err(end) = self.round(worker) {
                return end;
            }
        }
    }

    fn round(&self, worker: &mut Worker<'_>) -> Result<(), End> {
        worker.rank.barrier()?;
        let request = self.mailbox().request.clone().ok_or(End::Done)?;
        let reply = worker.serve(&request)?;
        let rejection = reply.wrongful_rejection(&request);
        drop(request);
        {
            let response = &mut self.mailbox().response;
            response.replies[worker.rank.index()] = reply;
            // The last rank to get here overwrites the others' readings, at a time when they are all
            // blocked.
            response.heap_bytes = self.measures_heap.then(heap::runtime_bytes);
        }
        worker.rank.barrier().map_err(|error| rejection.map_or(End::Failed(error), End::Refused))
    }

    /// How each rank ended. `results` come from the launcher, and explain a rank that never started.
    pub fn finish(&self, results: Vec<Result<(), Error>>) -> Vec<Exit> {
        let Mailbox { exits, panic, .. } = std::mem::take(&mut *self.mailbox());
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
        let exit = |(exit, result): (Option<Exit>, Result<(), Error>)| {
            exit.unwrap_or_else(|| Exit {
                failure: result.as_ref().err().map(failure),
                ..Exit::default()
            })
        };
        exits.into_iter().zip(results).map(exit).collect()
    }
}

fn blank(ranks: usize) -> Response {
    Response { replies: (0..ranks).map(|_| Reply::default()).collect(), heap_bytes: None }
}

impl Ranks for Leader<'_, '_, '_> {
    fn request(&mut self, request: &Arc<Request>) -> Result<&mut Response, Halted> {
        if self.end.is_none() {
            self.lockstep.mailbox().request = Some(Arc::clone(request));
            self.end = heap::in_runtime(|| self.lockstep.round(self.worker)).err();
        }
        if self.end.is_some() {
            return Err(Halted);
        }
        std::mem::swap(&mut self.response, &mut self.lockstep.mailbox().response);
        super::discount_buffers(&mut self.response, self.lockstep.device);
        Ok(&mut self.response)
    }
}
