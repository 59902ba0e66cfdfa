//! The Python process that has imported PyTorch, and forks every rank.

use std::fs::{self, File};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::Deserialize;
use serde_json::{Value, json};
use shardcheck_report::base::files::memory_folder;
use shardcheck_report::base::process::{Signal, tie_to_this_thread};
use tempfile::TempDir;

use super::message::Ranks;
use super::translate::is_taken;
use super::{Torch, wire};

/// The interpreter's `-c` program. It takes the working directory off `sys.path`, since that may be a
/// checkout of PyTorch.
const START: &str = "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; \
    from _shardcheck.target.zygote import main; main(*sys.argv[1:])";
const ENVIRONMENT: [(&str, &str); 3] = [
    ("OMP_NUM_THREADS", "1"),
    ("MKL_NUM_THREADS", "1"),
    // The flight recorder's ring buffer takes hundreds of steps to fill, and would look like a leak.
    ("TORCH_FR_BUFFER_SIZE", "0"),
];
const LOOPBACK: &str = if cfg!(target_os = "linux") { "lo" } else { "lo0" };

#[derive(Deserialize)]
#[serde(untagged)]
enum Greeting {
    Ready { torch: String, python: String, support: Vec<String>, simulates: bool },
    Problem { problem: String },
}

#[derive(Debug)]
pub struct Interpreter {
    /// Such as `PyTorch 2.10.0 on Python 3.12.1`.
    pub version: String,
    /// Such as `2.10.0`.
    pub release: String,
    /// The output of `collect_env`, once an `issue.md` has needed it.
    pub environment: OnceLock<String>,
    pub on_gpu: bool,
    /// Whether this PyTorch has `LocalTensor`, with which one process simulates all ranks.
    pub simulates: bool,
    link: Mutex<UnixStream>,
    waiter: Option<JoinHandle<io::Result<()>>>,
    folder: TempDir,
}

impl Interpreter {
    pub fn start(torch: &Torch) -> Result<Self, String> {
        let (python, device) = (torch.python(), torch.device());
        let name = python.display();
        let (mut this, log) =
            Self::spawn(python, device).map_err(|error| format!("cannot start {name}: {error}"))?;
        let greeting = wire::receive(this.link.get_mut().unwrap_or_else(PoisonError::into_inner));
        match greeting {
            Ok((Greeting::Ready { torch, python, support, simulates }, _)) => {
                debug_assert!(support.iter().all(|name| is_taken(name)), "{support:?}");
                this.version = format!("PyTorch {torch} on Python {python}");
                this.release = torch.split('+').next().unwrap_or_default().to_owned();
                this.simulates = simulates;
                Ok(this)
            }
            Ok((Greeting::Problem { problem }, _)) => Err(format!("cannot use {name}: {problem}")),
            Err(_) => match this.end() {
                Err(error) => Err(format!("cannot start {name}: {error}")),
                Ok(()) => {
                    let log = fs::read_to_string(log.path()).unwrap_or_default();
                    let last = log.lines().last().unwrap_or("it exited without printing anything");
                    Err(format!("{name} is no Python 3.9 or later with PyTorch: {last}"))
                }
            },
        }
    }

    fn spawn(python: &Path, device: &str) -> io::Result<(Self, tempfile::NamedTempFile)> {
        let (folder, log) = (memory_folder()?, tempfile::NamedTempFile::new()?);
        shardcheck_python::unpack(folder.path())?;
        let (link, theirs) = UnixStream::pair()?;
        let mut command = Command::new(python);
        command.args(["-c", START]).arg(folder.path()).arg(device).envs(ENVIRONMENT);
        command.env("GLOO_SOCKET_IFNAME", LOOPBACK).env("NCCL_SOCKET_IFNAME", LOOPBACK);
        if device == "cpu" {
            // GPUs must be hidden before the import, since PyTorch remembers those that it has seen.
            command.env("CUDA_VISIBLE_DEVICES", "");
        } else {
            // Counting GPUs through the driver would initialize CUDA, which forked ranks could then not
            // use.
            command.env("PYTORCH_NVML_BASED_CUDA_CHECK", "1");
        }
        let writer = || log.as_file().try_clone() as io::Result<File>;
        command.stdin(OwnedFd::from(theirs)).stdout(writer()?).stderr(writer()?);
        tie_to_this_thread(command.process_group(0), Signal::TERM);
        // The process is signalled when the thread that spawned it ends, so that thread waits for it.
        let waiter = std::thread::Builder::new().spawn(move || {
            let child = command.spawn();
            drop(command);
            child?.wait().map(drop)
        })?;
        let (version, release, environment, simulates) = Default::default();
        let (on_gpu, link, waiter) = (device == "cuda", Mutex::new(link), Some(waiter));
        Ok((Self { version, release, environment, on_gpu, simulates, link, waiter, folder }, log))
    }

    /// A temporary folder that is removed with the interpreter, however the verifier ends.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Has the interpreter fork one rank for each pair of sockets. With no sockets, it kills the
    /// world's ranks instead.
    pub fn order(&self, world: &Path, ranks: Ranks, sockets: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = vec![MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(sockets.len()))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        if !sockets.is_empty() {
            attached.push(SendAncillaryMessage::ScmRights(sockets));
        }
        let (Ranks::Real(count) | Ranks::Simulated(count)) = ranks;
        let is_simulated = matches!(ranks, Ranks::Simulated(_));
        let order =
            json!({"world": world.to_string_lossy(), "ranks": count, "is_simulated": is_simulated});
        self.tell(&order, &mut attached).map(drop)
    }

    /// The imports and then the definitions of `support.py` that some code needs.
    pub fn support_for(&self, code: &str) -> io::Result<[Vec<String>; 2]> {
        let link = self.tell(&json!({"code": code}), &mut SendAncillaryBuffer::default())?;
        Ok(wire::receive(&link)?.0)
    }

    fn tell(
        &self,
        order: &Value,
        attached: &mut SendAncillaryBuffer<'_, '_, '_>,
    ) -> io::Result<MutexGuard<'_, UnixStream>> {
        let link = self.link.lock().unwrap_or_else(PoisonError::into_inner);
        sendmsg(&*link, &[IoSlice::new(&[0])], attached, SendFlags::empty())?;
        wire::send(&link, order, &[]).map(|()| link)
    }

    /// Closes the socket, upon which the interpreter kills its ranks and exits, and waits for that.
    fn end(&mut self) -> io::Result<()> {
        _ = self.link.get_mut().unwrap_or_else(PoisonError::into_inner).shutdown(Shutdown::Both);
        self.waiter.take().map_or(Ok(()), |waiter| waiter.join().unwrap_or(Ok(())))
    }
}

impl Torch {
    /// The version, such as `PyTorch 2.10.0 on Python 3.12.1`, or why this PyTorch cannot be used. It
    /// imports PyTorch, which takes seconds.
    pub fn version(&self) -> Result<String, String> {
        Ok(Interpreter::start(self)?.version.clone())
    }
}

impl Drop for Interpreter {
    fn drop(&mut self) {
        _ = self.end();
    }
}
