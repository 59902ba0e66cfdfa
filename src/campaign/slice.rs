//! One short stretch of a campaign's work, and the commands that it runs.

use std::ffi::OsString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use shardcheck_report::ReportError;
use tempfile::TempDir;

use super::child::{self, ChildExit};
use super::harness::FAULT_VARIABLE;
use super::journal::Journal;
use super::scratch::{scratch_folder, scratch_in};
use super::target::FuzzTarget;
use super::{CampaignSettings, Report, Result, Task};
use crate::{Options, generate};

/// The highest exit status that `shardcheck` gives when it has not crashed.
pub const HIGHEST_STATUS: i32 = 3;
/// A search or a replay may take this many timeouts beyond its time, to shrink what it found.
pub const SHRINKING_TIMEOUTS: u32 = 10;
/// One slice in this many uses the sanitized build, which is several times as slow and only finds
/// mistakes in `unsafe` code.
const SANITIZED_ODDS: u64 = 4;

pub struct Slice<'a> {
    pub settings: &'a CampaignSettings,
    pub journal: &'a Journal<'a>,
    pub seed: u64,
    pub start: Instant,
    pub length: Duration,
    folder: TempDir,
}

/// How a `shardcheck` command ended. Its findings are in `folder`, which is removed when this is
/// dropped.
pub struct CommandResult {
    pub exit: ChildExit,
    pub report: Option<Report>,
    pub folder: TempDir,
}

impl<'a> Slice<'a> {
    pub fn new(
        settings: &'a CampaignSettings,
        journal: &'a Journal<'a>,
        seed: u64,
        length: Duration,
    ) -> Result<Self> {
        let folder = scratch_folder(settings)?;
        Ok(Self { settings, journal, seed, start: Instant::now(), length, folder })
    }

    /// The time that the slice has left, which is none after an interrupt.
    pub fn time_left(&self) -> Duration {
        if self.is_interrupted() {
            Duration::ZERO
        } else {
            self.length.saturating_sub(self.start.elapsed())
        }
    }

    pub fn is_interrupted(&self) -> bool {
        self.settings.options.interrupt.is_raised()
    }

    /// The folder of the sanitized fuzz targets, if this slice uses them. Minimizing the corpus has
    /// seed 0, so every kept input runs under the sanitizer.
    pub fn sanitized_fuzzers(&self) -> Option<&Path> {
        self.settings
            .sanitized_fuzzers
            .as_deref()
            .filter(|_| self.seed.is_multiple_of(SANITIZED_ODDS))
    }

    /// A path in the slice's temporary folder.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write_scratch(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.scratch(name);
        fs::write(&path, bytes).map_err(ReportError::writing(&path))?;
        Ok(path)
    }

    /// The generator by which the fuzz targets decode their inputs.
    pub fn generator(&self) -> generate::Options {
        generate::Options::suiting(&self.settings.options.open_target().capabilities())
    }

    /// The flags that make a `shardcheck` command check the task's target.
    pub fn flags(&self, task: Task, seed: u64) -> Vec<String> {
        let Options { fault, torch, .. } = &self.settings.options;
        let mut flags = vec![format!("--seed={seed}")];
        if matches!(task, Task::Cuda | Task::Torch) {
            flags.push(format!("--target={}", task.name()));
        }
        if matches!(task, Task::Torch | Task::Ops) {
            flags.extend([
                format!("--python={}", torch.python().display()),
                format!("--device={}", torch.device()),
                format!("--cutoff={}", torch.cutoff_steps()),
            ]);
        } else {
            flags.extend(fault.map(|fault| format!("--inject={}", fault.name())));
        }
        flags
    }

    /// The command that runs a fuzz target under the campaign's limits. It writes the inputs that kill
    /// it to `artifacts`.
    pub fn fuzzer_command(&self, target: FuzzTarget, artifacts: &Path) -> Command {
        let settings = self.settings;
        let folder = self.sanitized_fuzzers().or(settings.fuzzers.as_deref());
        let mut command = Command::new(folder.unwrap_or(Path::new(".")).join(target.name()));
        command.arg(format!("-timeout={}", settings.timeout.as_secs().max(1)));
        command.arg(format!("-rss_limit_mb={}", settings.max_memory_mib));
        command.arg(OsString::from_iter([
            "-artifact_prefix=".as_ref(),
            artifacts.join("").as_os_str(),
        ]));
        // LeakSanitizer is off, since our own oracles check for leaks. cargo-fuzz sets the other option
        // too.
        command.env("ASAN_OPTIONS", "detect_leaks=0:detect_odr_violation=0");
        command
            .env_remove(FAULT_VARIABLE)
            .envs(settings.options.fault.map(|fault| (FAULT_VARIABLE, fault.name())));
        command
    }

    /// Runs `shardcheck` with these arguments, followed by the file if there is one.
    pub fn run_shardcheck(
        &self,
        arguments: &[String],
        file: Option<&Path>,
        limit: Duration,
    ) -> Result<CommandResult> {
        let folder = scratch_in(self.folder.path())?;
        let mut command = Command::new(&self.settings.command);
        if let Some(own) = &self.settings.options.own {
            // The child starts its replay commands with this name.
            command.arg0(&own.command);
        }
        command.args(arguments).arg("--out").arg(folder.path());
        command.args(file.iter().flat_map(|file| [Path::new("--"), file]));
        let exit = child::supervise(self.settings, &mut command, limit)?;
        Ok(CommandResult { exit, report: Report::open(folder.path()).ok(), folder })
    }

    /// Files the findings of a command, and gives the cause under which the first belongs.
    pub fn file_findings(&self, result: &CommandResult, activity: &str) -> Result<Option<String>> {
        let mut first = None;
        for finding in result.report.iter().flat_map(|report| &report.findings) {
            let cause = self.journal.absorb(finding);
            let save = |out: &Path| finding.copy_to(result.folder.path(), out);
            self.journal.file(&cause, activity, finding.hits.max(1), save)?;
            first.get_or_insert(cause);
        }
        Ok(first)
    }
}
