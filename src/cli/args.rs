//! The command line's grammar.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::report::{Report, ReportError, ReportedFinding};
use crate::{Fault, Known, TargetKind, Torch};
use clap::builder::NonEmptyStringValueParser;
use clap::builder::{PathBufValueParser, PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum, value_parser};
use shardcheck_job::audit::{self, DEFAULT_STEPS};
use shardcheck_job::resume;
use shardcheck_job::watch::{self, DEFAULT_THRESHOLD_MIB};
use shardcheck_job::{DEFAULT_SAVE_TIMEOUT, DEFAULT_STALL};
use shardcheck_verify::results::PeakRise;

const MAX_JOBS: i64 = 1024;
const EXIT_STATUS: &str = "Exit status: 0 nothing found; 1 a finding; 2 bad usage or a bad file; \
    3 the check could not be made.";

/// Finds leaks, wrong gradients and hangs in sharded training.
#[derive(Parser)]
#[command(version, after_help = EXIT_STATUS, args_override_self = true)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
    #[command(flatten)]
    pub pytorch: PyTorch,
}

impl Arguments {
    /// Parses the command line, or exits with the usage. The binary of someone's own runtime has no
    /// other target, so it lacks the commands and flags that choose one.
    pub fn read(is_own_runtime: bool) -> Self {
        const COMMANDS: [&str; 8] =
            ["audit", "watch", "resume", "ops", "upgrade", "reproducers", "faults", "completions"];
        const FLAGS: [&str; 6] = ["target", "inject", "python", "device", "plain", "cutoff"];
        if !is_own_runtime {
            return Self::parse();
        }
        let hide_command =
            |all: clap::Command, name| all.mut_subcommand(name, |one| one.hide(true));
        let hide_flag = |all: clap::Command, name| all.mut_arg(name, |one| one.hide(true));
        let grammar = COMMANDS.into_iter().fold(Self::command(), hide_command);
        let mut grammar = FLAGS.into_iter().fold(grammar, hide_flag);
        let matches = grammar.get_matches_mut();
        let flag =
            FLAGS.iter().find(|flag| matches.value_source(flag) == Some(ValueSource::CommandLine));
        let command = matches.subcommand_name().filter(|name| COMMANDS.contains(name));
        if let Some(word) = command.map(str::to_owned).or(flag.map(|flag| format!("--{flag}"))) {
            let message = format!(
                "this binary checks its own runtime; `{word}` belongs to shardcheck itself"
            );
            grammar.error(ErrorKind::ArgumentConflict, message).exit();
        }
        Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the bundled workloads under the leak checks, then random programs under every oracle
    Check(Check),
    /// Run given programs against the model, under every oracle
    Run {
        /// A program, a folder of programs, or the name of a bundled workload
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Run one loop under the census and the heap profiler, without comparing values
    Leak(Looping),
    /// Time one loop, without the model or the profiler
    Bench(Looping),
    /// Tell whether a PyTorch job trains the model that one device would, without a change to its script
    Audit(Audit),
    /// Tell why a PyTorch job's memory grows or why it hangs, without a change to its script
    Watch(Watch),
    /// Tell whether a PyTorch job continues from its checkpoint as if it had never stopped
    Resume(Resume),
    /// Check every op in PyTorch's op database on DTensors, against the same call on plain tensors
    Ops(Ops),
    /// Tell what a move from one PyTorch to another breaks and fixes
    Upgrade(Upgrade),
    /// Write an issue.md and a repro.py for each known fault that this PyTorch has, and that nobody has reported
    Reproducers(Reproducers),
    /// Find where two audited runs diverge, or compare two reports as Markdown for a pull request
    Compare(Compare),
    /// Fuzz for hours, or go on doing so; ci/campaign builds the fuzz targets and calls this
    Campaign(Campaign),
    /// Join the folders of a campaign's shards, or of the machines of a job under audit, watch or resume
    Merge {
        /// The --out of each
        #[arg(required = true, value_name = "DIR")]
        folders: Vec<PathBuf>,
    },
    /// List the faults that --inject takes
    Faults,
    /// Print a script that completes this command in a shell
    Completions {
        /// For bash, add `source <(shardcheck completions bash)` to ~/.bashrc
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub struct Check {
    /// Stop after this many random programs
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub cases: Option<u64>,
    /// Stop the random programs after this long, such as 90s or 1h30m [default: 10s without --cases]
    #[arg(long, value_parser = humantime::parse_duration)]
    pub time: Option<Duration>,
    /// Programs to check at once [default: the number of cores]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_JOBS))]
    pub jobs: Option<u16>,
    /// The largest mesh of a random program [default: 8, and 4 for PyTorch]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=8))]
    pub max_ranks: Option<u8>,
    /// Skip the bundled workloads
    #[arg(long)]
    pub random_only: bool,
    /// Measure this program's loop too, or those of a folder, beside the bundled workloads
    #[arg(long, value_name = "PATH", conflicts_with = "random_only")]
    pub workload: Vec<PathBuf>,
    /// Skip the random programs
    #[arg(long, conflicts_with_all = ["random_only", "cases", "time"])]
    pub workloads_only: bool,
    /// Go on after a finding, and report one for each cause
    #[arg(long)]
    pub keep_going: bool,
    /// Keep the random programs in this folder, for `run` on another version
    #[arg(long, value_name = "DIR", conflicts_with = "workloads_only")]
    pub save_programs: Option<PathBuf>,
    #[command(flatten)]
    pub recall: Recall,
}

#[derive(Args)]
pub struct Ops {
    /// Check only these ops, such as cumsum or F.mse_loss
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    /// Start no case after this long, such as 90s or 1h [default: 10m without --cases]
    #[arg(long, value_parser = humantime::parse_duration)]
    pub time: Option<Duration>,
    /// Give each op at most this many cases
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub cases: Option<u64>,
    /// Cases to run at once [default: the number of cores]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_JOBS))]
    pub jobs: Option<u16>,
    /// Run only this case, such as a finding's case.toml
    #[arg(long = "case", value_name = "FILE", num_args = 1.., conflicts_with_all = ["names", "time", "cases"])]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub recall: Recall,
}

#[derive(Args)]
pub struct Upgrade {
    /// A Python with the PyTorch in use
    pub old_python: PathBuf,
    /// A Python with the one to move to
    pub new_python: PathBuf,
    /// The time to spend; the catalogue of known faults is always run whole [default: 10m]
    #[arg(long, value_parser = humantime::parse_duration)]
    pub time: Option<Duration>,
    /// The --out of an audit; what touches its job comes first
    #[arg(long = "for", value_name = "AUDIT_FOLDER")]
    pub job: Option<PathBuf>,
    /// Inputs to run at once [default: the number of cores]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_JOBS))]
    pub jobs: Option<u16>,
}

#[derive(Args)]
pub struct Reproducers {
    /// Only these faults of the catalogue, reported or not, such as mse-uneven
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    /// Faults to run at once [default: the number of cores]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_JOBS))]
    pub jobs: Option<u16>,
}

#[derive(Args)]
pub struct Recall {
    /// An earlier report on this PyTorch, whose findings are not shrunk again
    #[arg(long, value_name = "REPORT")]
    recall: Option<PathBuf>,
}

impl Recall {
    pub fn findings(&self) -> Result<Vec<ReportedFinding>, ReportError> {
        self.recall
            .as_deref()
            .map_or(Ok(Vec::new()), |path| Ok(Report::open_latest(path)?.findings))
    }
}

#[derive(Args)]
pub struct Looping {
    /// A program with a loop, or the name of a bundled workload
    pub file: PathBuf,
    /// Replace the loop's count
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=i64::MAX as u64))]
    pub steps: Option<u64>,
}

#[derive(Args)]
pub struct Audit {
    /// End the job after this many optimizer steps
    #[arg(long, value_name = "N", default_value_t = DEFAULT_STEPS, value_parser = value_parser!(u64).range(1..))]
    pub steps: u64,
    /// Let the job run at full speed, and audit from this step on
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..))]
    pub after: u64,
    /// After those steps, print the report and let the job run on without the probe
    #[arg(long)]
    pub keep_running: bool,
    /// A Python function that returns the model without sharding, where none can be derived from the job's
    #[arg(long, value_name = "MODULE:FUNCTION", value_parser = function)]
    pub twin: Option<String>,
    /// Do not compare a forward that ranks divide with that of one device, so that a job without a twin can pass
    #[arg(long, conflicts_with = "twin")]
    pub no_twin: bool,
    #[command(flatten)]
    pub waits: Waits,
    /// Such as: torchrun --nproc-per-node 2 train.py
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Watch {
    /// Stop the job after this many optimizer steps
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub steps: Option<u64>,
    /// A process leaks if it would grow by more than this in 100,000 steps
    #[arg(long, value_name = "MIB", default_value_t = DEFAULT_THRESHOLD_MIB.into(), value_parser = not_negative)]
    pub threshold: f64,
    #[command(flatten)]
    pub waits: Waits,
    /// Kill a job that is found to hang
    #[arg(long)]
    pub end_on_hang: bool,
    /// Look at a job that is already running, and at the processes under it; needs py-spy
    #[arg(long, conflicts_with_all = ["command", "steps", "threshold", "stall", "save_timeout", "end_on_hang"])]
    pub pid: Option<u32>,
    /// How long --pid looks [default: 10s]
    #[arg(long, conflicts_with = "command", value_parser = humantime::parse_duration)]
    pub time: Option<Duration>,
    /// Such as: torchrun --nproc-per-node 2 train.py
    #[arg(required_unless_present = "pid", trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Resume {
    /// A shell command for the second run, if the job does not find its checkpoint by itself
    #[arg(long, value_name = "COMMAND", value_parser = NonEmptyStringValueParser::new())]
    pub then: Option<String>,
    /// The step after which the job saves, if shardcheck does not see the save
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub save: Option<u64>,
    /// Compare this many steps after the checkpoint [default: 3, or fewer if the job saves more often]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub steps: Option<u64>,
    #[command(flatten)]
    pub waits: Waits,
    /// Such as: torchrun --nproc-per-node 2 train.py
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Waits {
    /// Look for a hang after this long without an optimizer step
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_STALL.as_secs_f64(), value_parser = seconds)]
    stall: f64,
    /// Before ending the job, wait this long for the saves that it has begun
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_SAVE_TIMEOUT.as_secs_f64(), value_parser = seconds)]
    save_timeout: f64,
}

impl Waits {
    pub fn stall(&self) -> Duration {
        Duration::from_secs_f64(self.stall)
    }

    pub fn save_timeout(&self) -> Duration {
        Duration::from_secs_f64(self.save_timeout)
    }
}

#[derive(Args)]
pub struct Compare {
    /// The report from before the change or its folder, or the --out of an audit
    pub base: PathBuf,
    /// The report from after it
    pub head: PathBuf,
    /// Fail if a peak heap rose by more than this. With a workload's name, as in llama=40, only for that one [default: 10]
    #[arg(long, value_name = "[WORKLOAD=]PERCENT", value_parser = peak_rise)]
    pub max_peak_rise: Vec<PeakRise>,
}

#[derive(Args)]
pub struct Campaign {
    /// The time to spend, such as 8h, counting the runs that this one resumes
    #[arg(long, value_parser = humantime::parse_duration)]
    pub time: Duration,
    /// The folder of the built fuzz targets; without it, all programs are unguided
    #[arg(long, value_name = "DIR")]
    pub fuzzers: Option<PathBuf>,
    /// The folder of those built with a sanitizer, which get a share of the slices
    #[arg(long, value_name = "DIR", requires = "fuzzers")]
    pub sanitized_fuzzers: Option<PathBuf>,
    /// The commit under test, for the report [default: that of the working directory]
    #[arg(long, value_name = "NAME")]
    pub commit: Option<String>,
    /// Processes to run at once [default: the number of cores]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_JOBS))]
    pub jobs: Option<u16>,
    /// Do the part of machine I of N, counted from 1
    #[arg(long, value_name = "I/N", default_value = "1/1", value_parser = shard)]
    pub shard: (u32, u32),
    /// A program that takes more seconds than this is a finding
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    pub timeout: u32,
    /// A process that holds more than this is a finding
    #[arg(long, value_name = "MIB", default_value_t = 4096, value_parser = value_parser!(u32).range(1..))]
    pub max_memory: u32,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// The runtime under test
    #[arg(long, global = true, value_enum, default_value_t)]
    pub target: TargetKind,
    /// Decides random programs, tensors without seed=, and the order in which ranks run
    #[arg(long, global = true, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Make the runtime commit a mistake; `shardcheck faults` lists them
    #[arg(long, global = true, value_name = "FAULT", value_parser = fault(), hide_possible_values = true)]
    pub inject: Option<Fault>,
    /// The folder for reports and findings [default: shardcheck-out, or shardcheck-campaign]
    #[arg(long, global = true, value_name = "DIR", value_parser = PathBufValueParser::new().try_map(out))]
    pub out: Option<PathBuf>,
    /// A file of causes, one a line, that are reported but do not fail the run
    #[arg(long, global = true, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(known))]
    pub known: Option<Known>,
    /// Print one JSON object instead of text
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Options for ops, upgrade, reproducers and --target torch")]
pub struct PyTorch {
    /// A Python that has PyTorch 2.8 or later [default: that into which pip put this command, or python3]
    #[arg(long, global = true, value_name = "PATH")]
    pub python: Option<PathBuf>,
    /// Where the ranks compute [default: cpu]
    #[arg(long, global = true, value_enum)]
    device: Option<Device>,
    /// Run on whole tensors in one process, which tests shardcheck's own model
    #[arg(long, global = true)]
    pub plain: bool,
    /// Growth that has not slowed after this many steps is a leak [default: 2000]
    #[arg(long, global = true, value_name = "STEPS", value_parser = value_parser!(u64).range(1..))]
    cutoff: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Device {
    /// Over gloo
    Cpu,
    /// Over NCCL
    Cuda,
}

impl PyTorch {
    pub fn is_given(&self) -> bool {
        self.python.is_some() || self.device.is_some() || self.plain || self.cutoff.is_some()
    }

    pub fn torch(&self) -> Torch {
        self.configured(
            self.python.clone().or_else(python_beside).map(Torch::new).unwrap_or_default(),
        )
    }

    pub fn configured(&self, torch: Torch) -> Torch {
        let torch = torch.on_gpu(self.device == Some(Device::Cuda)).plain(self.plain);
        self.cutoff.into_iter().fold(torch, Torch::cutoff)
    }
}

impl Compare {
    pub fn is_of_audits(&self) -> bool {
        [&self.base, &self.head].into_iter().all(|it| audit::has_records(it))
    }
}

impl Command {
    pub fn merges_audits(&self) -> bool {
        matches!(self, Self::Merge { folders } if folders.iter().any(|it| audit::has_records(it)))
    }

    pub fn merges_resumes(&self) -> bool {
        matches!(self, Self::Merge { folders } if folders.iter().any(|it| resume::has_records(it)))
    }

    pub fn merges_samples(&self) -> bool {
        matches!(self, Self::Merge { folders } if folders.iter().any(|it| watch::has_samples(it)))
    }

    /// Whether its report takes the place of the one in `out`. A campaign resumes from that one, a
    /// merge may read it, and the tasks of one job share it.
    pub fn replaces_report(&self, out: &Path) -> bool {
        let place = |path: &Path| std::fs::canonicalize(path).ok();
        match self {
            Self::Merge { folders } => folders.iter().all(|folder| place(folder) != place(out)),
            Self::Watch(watch) => watch.pid.is_some(),
            _ => self.is_saved_at_end(),
        }
    }

    /// The command that it starts, if it starts a job.
    pub fn job(&self) -> Option<&[OsString]> {
        match self {
            Self::Audit(Audit { command, .. })
            | Self::Resume(Resume { command, .. })
            | Self::Watch(Watch { command, pid: None, .. }) => Some(command),
            _ => None,
        }
    }

    /// Whether the command line writes its report, rather than the library.
    pub fn is_saved_at_end(&self) -> bool {
        matches!(
            self,
            Self::Check(_)
                | Self::Run { .. }
                | Self::Leak(_)
                | Self::Ops(_)
                | Self::Upgrade(_)
                | Self::Reproducers(_)
        )
    }

    /// A campaign has a folder of its own, so that replaying its findings leaves its report alone.
    pub fn default_out(&self) -> PathBuf {
        let is_campaign = matches!(self, Self::Campaign(_) | Self::Merge { .. })
            && !self.merges_samples()
            && !self.merges_resumes()
            && !self.merges_audits();
        if is_campaign { "shardcheck-campaign" } else { "shardcheck-out" }.into()
    }
}

/// The value of `--jobs`.
pub fn jobs(asked: Option<u16>) -> usize {
    asked.map_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get), usize::from)
}

fn out(path: PathBuf) -> Result<PathBuf, &'static str> {
    let is_text = path.to_str().is_some();
    is_text
        .then_some(path)
        .ok_or("it is not UTF-8, so reports and replay commands could not name it")
}

fn known(path: PathBuf) -> Result<Known, String> {
    let mut bytes = Vec::new();
    // One byte more than the limit is enough for the parser to refuse a file.
    let read = |file: File| file.take(Known::MAX_BYTES as u64 + 1).read_to_end(&mut bytes);
    File::open(path).and_then(read).map_err(|error| error.to_string())?;
    Known::parse(&bytes)
}

fn function(text: &str) -> Result<String, &'static str> {
    let is_name =
        |name: &str| !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || it == '_');
    let parts = text.split_once(':').filter(|(module, _)| !module.ends_with(".py"));
    let is_valid =
        parts.is_some_and(|(module, name)| module.split('.').all(is_name) && is_name(name));
    is_valid
        .then(|| text.to_owned())
        .ok_or("expected a module and a function in it, such as model:build")
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    let with_unit = || humantime::parse_duration(text).ok().map(|it| it.as_secs_f64());
    let seconds = text.parse().ok().or_else(with_unit);
    seconds
        .filter(|it| (1.0..1e9).contains(it))
        .ok_or("expected a time of at least a second, such as 60")
}

/// The Python of the environment into which pip has installed this command, if it has.
fn python_beside() -> Option<PathBuf> {
    let folder = std::env::current_exe().ok()?.parent()?.to_owned();
    let record = format!("site-packages/shardcheck-{}.dist-info", env!("CARGO_PKG_VERSION"));
    let mut libraries = std::fs::read_dir(folder.join("../lib")).ok()?.flatten();
    let is_installed = libraries.any(|library| library.path().join(&record).is_dir());
    Some(folder.join("python3")).filter(|python| is_installed && python.exists())
}

fn peak_rise(text: &str) -> Result<PeakRise, &'static str> {
    let (workload, percent) =
        text.rsplit_once('=').map_or((None, text), |(name, rest)| (Some(name.to_owned()), rest));
    Ok(PeakRise { workload, percent: not_negative(percent.trim_end_matches('%'))? })
}

fn not_negative(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number| *number >= 0.0)
        .ok_or("expected a number that is not negative")
}

fn shard(text: &str) -> Result<(u32, u32), &'static str> {
    let numbers = text.split_once('/').and_then(|(i, n)| i.parse().ok().zip(n.parse().ok()));
    numbers
        .filter(|(i, n)| (1..=*n).contains(i))
        .ok_or("expected I/N with I from 1 to N, such as 2/4")
}

fn fault() -> impl TypedValueParser<Value = Fault> {
    PossibleValuesParser::new(Fault::ALL.iter().map(|fault| fault.name()))
        .try_map(|name| name.parse())
}
