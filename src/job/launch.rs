//! The job as a child that keeps its terminal, its output and its signals.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, fs, io};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::base::process::tie_to_this_thread;

const FORWARDED: [Signal; 6] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2];
const NAP: Duration = Duration::from_millis(20);
const BETWEEN_SAVES: Duration = Duration::from_secs(1);

pub fn host() -> String {
    let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    Some(name.trim().replace('/', "-")).filter(|name| !name.is_empty()).unwrap_or("host".to_owned())
}

/// As a shell would take it.
pub fn quoted(command: &[OsString]) -> String {
    let words: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
    shlex::try_join(words.iter().map(AsRef::as_ref)).unwrap_or_default()
}

/// How a job failed, to follow "the job".
pub fn failure(exit_status: Option<i32>, signal: Option<i32>) -> Option<String> {
    match (exit_status, signal) {
        (None, None) => Some("had not ended when this report was written".to_owned()),
        (Some(0), _) => None,
        (Some(status), _) => Some(format!("failed with exit status {status}")),
        (_, Some(signal)) => Some(format!("was killed by signal {signal}")),
    }
}

/// A job and how to start it.
pub struct Launch<'a> {
    pub command: &'a [OsString],
    /// The unpacked Python.
    pub probe: &'a Path,
    /// What tells the probe its task.
    pub variables: Vec<(&'static str, OsString)>,
    /// Send the job's standard output to standard error.
    pub diverts_output: bool,
}

/// What is to become of a running job.
#[derive(PartialEq, Eq)]
pub enum Wish {
    GoOn,
    End,
}

impl Launch<'_> {
    pub fn run(&self, mut now_and_then: impl FnMut() -> Wish) -> io::Result<ExitStatus> {
        let mut signals = SignalsInfo::<WithRawSiginfo>::new(FORWARDED.map(Signal::as_raw))?;
        // Ranks whose launcher is killed then come to this process, rather than to init.
        #[cfg(target_os = "linux")]
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let mut child = self.command()?.spawn()?;
        let mut last = None::<Instant>;
        let status = loop {
            if let Some(status) = child.try_wait()? {
                break status;
            }
            // One that the kernel sent came from the terminal, which has told the job as well.
            for signal in signals.pending().filter(|signal| signal.si_code <= 0) {
                _ = Signal::from_named_raw(signal.si_signo)
                    .map(|it| kill_process(Pid::from_child(&child), it));
            }
            if last.is_none_or(|last| last.elapsed() > BETWEEN_SAVES) {
                if now_and_then() == Wish::End {
                    child.kill()?;
                }
                last = Some(Instant::now());
            }
            std::thread::sleep(NAP);
        };
        if !status.success() {
            kill_orphans();
        }
        Ok(status)
    }

    fn command(&self) -> io::Result<Command> {
        let (program, arguments) = self.command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let theirs = env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
        let path =
            [self.probe.to_owned()].into_iter().chain(theirs.iter().flat_map(env::split_paths));
        let mut command = Command::new(program);
        command.args(arguments).env("PYTHONPATH", env::join_paths(path).map_err(io::Error::other)?);
        command.envs(self.variables.iter().cloned());
        if self.diverts_output {
            command.stdout(io::stderr());
        }
        tie_to_this_thread(&mut command, Signal::TERM);
        Ok(command)
    }
}

/// Kills what the job has left. Each that dies hands its own children over.
pub fn kill_orphans() {
    loop {
        let orphans = children();
        if orphans.is_empty() {
            return;
        }
        orphans.iter().for_each(|&orphan| _ = kill_process(orphan, Signal::KILL));
        orphans.iter().for_each(|_| _ = wait(WaitOptions::empty()));
    }
}

/// Those that this process may signal. None has been reaped, so each number is still its own.
fn children() -> Vec<Pid> {
    let own = std::process::id().to_string();
    let child = |entry: fs::DirEntry| {
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        let parent = stat.rsplit_once(')')?.1.split_whitespace().nth(1)?;
        let child =
            Pid::from_raw(entry.file_name().to_str()?.parse().ok()?).filter(|_| parent == own)?;
        rustix::process::test_kill_process(child).is_ok().then_some(child)
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
