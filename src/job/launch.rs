//! The job as a child that keeps its terminal, its output and its signals.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::processes;
use crate::base::process::tie_to_this_thread;

const FORWARDED: [Signal; 6] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2];
/// Its value is the probe's folder, which no other job has.
const MARK: &str = "SHARDCHECK_PROBE";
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
pub fn failure(
    exit_status: Option<i32>,
    signal: Option<i32>,
    stopped_by: Option<i32>,
) -> Option<String> {
    match (exit_status, signal) {
        (None, None) => Some("had not ended when this report was written".to_owned()),
        (Some(0), _) => stopped_by.map(|signal| format!("was stopped by signal {signal}")),
        (Some(status), _) => Some(format!("failed with exit status {status}")),
        (_, Some(signal)) => Some(format!("was killed by signal {signal}")),
    }
}

/// A job and how to start it.
pub struct Launch<'a> {
    pub command: &'a [OsString],
    /// The unpacked Python, in the folder that it writes to.
    pub probe: &'a Path,
    pub stall: Duration,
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

type Ended = (Option<i32>, Option<i32>, Option<i32>);

impl Launch<'_> {
    /// Gives its exit status, the signal that killed it, and the one that told this process to stop it.
    pub fn run(&self, mut now_and_then: impl FnMut() -> Wish) -> io::Result<Ended> {
        let mut signals = SignalsInfo::<WithRawSiginfo>::new(FORWARDED.map(Signal::as_raw))?;
        // Ranks whose launcher is killed then come to this process, rather than to init.
        #[cfg(target_os = "linux")]
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let _undertaker = Undertaker::start(self.probe.as_os_str())?;
        let mut child = self.command()?.spawn()?;
        let (mut last, mut stopped_by) = (None::<Instant>, None);
        let status = loop {
            let status = child.try_wait()?;
            for received in signals.pending() {
                let Some(signal) = Signal::from_named_raw(received.si_signo) else { continue };
                if ![Signal::USR1, Signal::USR2].contains(&signal) {
                    stopped_by.get_or_insert(received.si_signo);
                }
                // One that the kernel sent came from the terminal, which has told the job as well.
                if received.si_code <= 0 && status.is_none() {
                    _ = kill_process(Pid::from_child(&child), signal);
                }
            }
            if let Some(status) = status {
                break status;
            }
            if last.is_none_or(|last| last.elapsed() > BETWEEN_SAVES) {
                if now_and_then() == Wish::End {
                    child.kill()?;
                }
                last = Some(Instant::now());
            }
            std::thread::sleep(NAP);
        };
        Ok((status.code(), status.signal(), stopped_by))
    }

    fn command(&self) -> io::Result<Command> {
        let (program, arguments) = self.command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let theirs = env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
        let path =
            [self.probe.to_owned()].into_iter().chain(theirs.iter().flat_map(env::split_paths));
        let mut command = Command::new(program);
        command.args(arguments).env("PYTHONPATH", env::join_paths(path).map_err(io::Error::other)?);
        command.env("SHARDCHECK_FOLDER", self.probe.parent().unwrap_or(self.probe));
        command.env("SHARDCHECK_STALL", self.stall.as_secs_f64().to_string()).env(MARK, self.probe);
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
    let children = processes::children(std::process::id()).into_iter();
    let pids = children.filter_map(|child| Pid::from_raw(child.pid as i32));
    pids.filter(|&pid| rustix::process::test_kill_process(pid).is_ok()).collect()
}

/// A shell that ends the job's processes if this one is killed, which closes the shell's input. They
/// are known by a variable, since a launcher gives its ranks sessions of their own.
struct Undertaker(Child);

impl Undertaker {
    const SCRIPT: &str = r#"read -r _; for signal in TERM KILL KILL; do
        pids=$(grep -lszxF -- "$0" /proc/[0-9]*/environ | cut -d/ -f3)
        [ -n "$pids" ] || break; kill -s $signal $pids; sleep 2; done"#;

    fn start(mark: &OsStr) -> io::Result<Self> {
        let mut variable = OsString::from(format!("{MARK}="));
        variable.push(mark);
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", Self::SCRIPT]).arg(variable).process_group(0);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(Self)
    }
}

impl Drop for Undertaker {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
