//! `shardcheck-core` as a target whose ranks are the processes of a job, with NCCL or MPI between them.
//!
//! The verifier runs on rank 0 alone, and the other ranks do as it says. For each launch it sends an
//! [`Order`], then requests until an empty one, and at last all share how they ended. Everything
//! travels by the runtime's host channel, and so never through what is under test.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use shardcheck_core::{DeviceKind, Error, Process, Rank, Result};
use shardcheck_model::{Axis, Mesh, Name, RuntimeLimits};
use shardcheck_report::base::interrupt::Interrupt;
use shardcheck_verify::contract::{
    Drive, Exit, FailureKind, Halted, InjectedFailure, Ranks, Reply, Request, Response, Schedule,
    Setup,
};
use shardcheck_verify::heap;

use super::Native;
use super::executor::CheckpointFolder;
use super::worker::{End, Worker, failure};

/// The processes that torchrun, srun or mpirun started, as the ranks of a GPU target or of MPI. Clones
/// refer to the same job.
///
/// Rank 0 puts it in [`Options::job`](crate::Options::job), verifies, and calls [`Job::finish`]. The others call
/// [`Job::serve`].
#[derive(Clone, Debug)]
pub struct Job(Arc<Mutex<Process>>);

/// What rank 0 tells the other ranks to do next.
#[derive(Serialize, Deserialize)]
enum Order {
    Launch(LaunchOrder),
    Finish { exit_code: u8 },
}

#[derive(Clone, Serialize, Deserialize)]
struct LaunchOrder {
    mesh: Mesh,
    limits: RuntimeLimits,
    flattened: Vec<Name>,
    injected: Option<InjectedFailure>,
    fault: Option<String>,
    /// Where all ranks keep checkpoints.
    folder: PathBuf,
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|error| Error::Unavailable(error.to_string()))
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let foreign = |error| format!("the ranks must all run the same build of shardcheck: {error}");
    postcard::from_bytes(bytes).map_err(|error| Error::Unavailable(foreign(error)))
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Job {
    /// Joins the job that this process was started in; see [`Process::from_env`]. `None` if there is
    /// none or it has one process, which can then check every mesh on its own card.
    pub fn from_env() -> Result<Option<Self>> {
        let process = Process::from_env()?.filter(|process| process.world_size() > 1);
        Ok(process.map(|process| Self(Arc::new(Mutex::new(process)))))
    }

    fn process(&self) -> MutexGuard<'_, Process> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.process().rank()
    }

    /// The number of ranks, which every program's mesh must have.
    pub fn world_size(&self) -> usize {
        self.process().world_size()
    }

    /// The mesh of the job's size that is nearest to `mesh`: later axes keep as much of their size as
    /// divides the job's, and the first takes the rest. A program means the same on any mesh.
    pub fn fit(&self, mesh: &Mesh) -> Mesh {
        let (mut mesh, mut rest) = (mesh.clone(), self.world_size());
        for (at, axis) in mesh.axes.iter_mut().enumerate().rev() {
            axis.size = if at == 0 { rest } else { gcd(rest, axis.size) };
            rest /= axis.size;
        }
        mesh
    }

    pub(crate) fn serve_on(&self, device: DeviceKind) -> Result<u8> {
        let process = &mut *self.process();
        loop {
            match decode(&process.exchange(&[])?[0])? {
                Order::Launch(order) => _ = launch(process, device, &order, follow)?,
                Order::Finish { exit_code } => return Ok(exit_code),
            }
        }
    }

    /// Dismisses the other ranks. A launcher may end all processes once one has failed, so report
    /// first.
    pub fn finish(&self, exit_code: u8) -> Result<()> {
        self.process().exchange(&encode(&Order::Finish { exit_code })?).map(drop)
    }
}

fn on_threads<'a>(mesh: &'a Mesh, interrupt: &'a Interrupt) -> Setup<'a> {
    let (limits, schedule) = (RuntimeLimits::default(), Schedule::Threads);
    Setup {
        mesh,
        limits,
        flattened: &[],
        schedule,
        injected: None,
        reuse: None,
        measures_heap: false,
        interrupt,
    }
}

/// One rank's part in a launch. Returns how each rank ended.
fn launch(
    process: &mut Process,
    device: DeviceKind,
    order: &LaunchOrder,
    run_rank: impl FnOnce(&mut Worker<'_>) -> End,
) -> Result<Vec<Exit>> {
    let LaunchOrder { mesh, limits, flattened, injected, fault, folder } = order;
    let interrupt = Interrupt::default();
    let setup =
        Setup { limits: *limits, flattened, injected: *injected, ..on_threads(mesh, &interrupt) };
    let fault = fault.as_deref().map(str::parse).transpose()?;
    let checkpoints = CheckpointFolder::Shared(folder.clone());
    let mut exit = Exit::default();
    let body = |rank: Rank| {
        let mut worker = Worker::new(&rank, &setup, &checkpoints)?;
        let end = run_rank(&mut worker);
        exit = worker.tear_down(&end);
        end.conclude()
    };
    let result = super::launcher(&setup, device, fault).run_process(process, body);
    exit.failure = exit.failure.or(result.as_ref().err().map(failure));
    process.exchange(&encode(&exit)?)?.iter().map(|exit| decode(exit)).collect()
}

fn follow(worker: &mut Worker<'_>) -> End {
    loop {
        if let Err(end) = heap::in_runtime(|| round(worker, &[]).map(drop)) {
            return end;
        }
    }
}

/// Serves rank 0's `request`, and returns each rank's encoded reply and heap. To keep the heap's count
/// true, it is called, and its result dropped, inside [`heap::in_runtime`].
fn round(worker: &mut Worker<'_>, request: &[u8]) -> Result<Vec<Vec<u8>>, End> {
    let request: Request = match &worker.rank.exchange(request)?[0][..] {
        [] => return Err(End::Done),
        request => decode(request)?,
    };
    let reply = worker.serve(&request)?;
    let refusal = reply.wrongful_rejection(&request);
    drop(request);
    let heap_bytes = heap::runtime_bytes();
    let replies = worker.rank.exchange(&encode(&(&reply, heap_bytes))?);
    replies.map_err(|error| refusal.map_or(End::Failed(error), End::Refused))
}

/// Rank 0, as the verifier sees it.
struct Leader<'l, 'a> {
    worker: &'l mut Worker<'a>,
    device: DeviceKind,
    response: Response,
    end: Option<End>,
}

impl Leader<'_, '_> {
    fn ask(&mut self, request: &Request) -> Result<Response, End> {
        let request = encode(request)?;
        let encoded = heap::in_runtime(|| round(self.worker, &request))?;
        let decoded: Result<(_, Vec<i64>)> =
            encoded.iter().map(|bytes| decode::<(Reply, i64)>(bytes)).collect();
        heap::in_runtime(|| drop(encoded));
        let (replies, heaps) = decoded?;
        let heap_bytes = heap::is_measured().then(|| heaps.iter().sum());
        let mut response = Response { replies, heap_bytes };
        super::discount_buffers(&mut response, self.device);
        Ok(response)
    }
}

impl Ranks for Leader<'_, '_> {
    fn request(&mut self, request: &Arc<Request>) -> Result<&mut Response, Halted> {
        if self.end.is_none() {
            match self.ask(request) {
                Ok(response) => self.response = response,
                Err(end) => self.end = Some(end),
            }
        }
        if self.end.is_some() { Err(Halted) } else { Ok(&mut self.response) }
    }
}

impl Job {
    /// Has every rank open its device and its transport, and says why if one cannot.
    pub(super) fn probe(&self, native: &Native) -> Result<(), String> {
        let mesh = &Mesh { axes: vec![Axis { name: "dp".into(), size: self.world_size() }] };
        let exits = self.launch(native, &on_threads(mesh, &Interrupt::default()), &mut |_| {});
        let failures =
            exits.into_iter().enumerate().filter_map(|(at, exit)| Some((at, exit.failure?)));
        match failures.min_by_key(|(_, failure)| failure.kind == FailureKind::Peer) {
            Some((rank, failure)) => Err(format!("rank {rank}: {}", failure.message)),
            None => Ok(()),
        }
    }

    fn lead(&self, native: &Native, setup: &Setup<'_>, drive: &mut Drive<'_>) -> Result<Vec<Exit>> {
        let process = &mut *self.process();
        let (ranks, job_ranks) = (setup.mesh.ranks(), process.world_size());
        if ranks != job_ranks {
            let reason = format!("the mesh has {ranks} ranks, but the job has {job_ranks}");
            return Err(Error::Unavailable(reason));
        }
        let folder = CheckpointFolder::make_folder(process.is_on_one_machine())?;
        let order = LaunchOrder {
            mesh: setup.mesh.clone(),
            limits: setup.limits,
            flattened: setup.flattened.to_vec(),
            injected: setup.injected,
            fault: native.fault.map(|fault| fault.name().to_owned()),
            folder: folder.path().to_owned(),
        };
        process.exchange(&encode(&Order::Launch(order.clone()))?)?;
        // A panic of the verifier's own must not pass for the runtime's.
        let mut panic = None;
        let exits = launch(process, native.device, &order, |worker| {
            let (device, response) = (native.device, Response::default());
            let mut leader = Leader { worker, device, response, end: None };
            panic = catch_unwind(AssertUnwindSafe(|| drive(&mut leader))).err();
            leader.end.unwrap_or_else(|| follow(worker))
        });
        panic.map_or(exits, |panic| resume_unwind(panic))
    }

    pub(super) fn launch(
        &self,
        native: &Native,
        setup: &Setup<'_>,
        drive: &mut Drive<'_>,
    ) -> Vec<Exit> {
        // A job that has lost a process can check nothing more.
        self.lead(native, setup, drive).unwrap_or_else(super::unavailable)
    }
}
