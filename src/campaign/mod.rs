//! A night of fuzzing, as short slices of work in child processes.
//!
//! No crash, hang or blow-up of the code under test can end the campaign, because none of it runs
//! in this process. The report is saved after every slice and is the campaign's whole state, so a
//! campaign that was killed goes on from it. `ci/campaign` builds the fuzz targets and calls [`run`].

mod child;
mod earlier;
mod fuzzer;
mod groups;
mod harness;
mod index;
mod journal;
mod merge;
mod results;
mod scratch;
mod search;
mod slice;
mod soak;
mod target;
mod triage;

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use shardcheck_report::{Known, ReportError, ReportedFinding};

pub use self::harness::Harness;
use self::journal::Journal;
pub use self::merge::merge;
pub use self::results::{Activity, Campaign, CampaignResults, Earlier, Report};
use self::slice::Slice;
use self::target::FuzzTarget;
use crate::Options;

/// What a campaign is to do.
#[derive(Clone, Debug)]
pub struct CampaignSettings {
    /// The `shardcheck` command.
    pub command: PathBuf,
    /// The commit under test.
    pub commit: Option<String>,
    /// The folder of the built fuzz targets. Without it, all programs are unguided.
    pub fuzzers: Option<PathBuf>,
    /// The folder of those built with a sanitizer, which get a share of the slices.
    pub sanitized_fuzzers: Option<PathBuf>,
    /// The folder for the report, the findings and the corpus.
    pub out: PathBuf,
    /// The time to spend, counting that of earlier runs which it resumes.
    pub time: Duration,
    /// How many slices run at once.
    pub jobs: usize,
    /// Which machine this is, from 1, and of how many.
    pub shard: (u32, u32),
    /// One program that takes longer than this is a finding.
    pub timeout: Duration,
    /// A process that holds more memory than this is a finding.
    pub max_memory_mib: u64,
    /// The causes of findings that do not fail the campaign.
    pub known: Known,
    /// Whether the PyTorch of the options gets a share of the time.
    pub checks_torch: bool,
    /// The seed, the injected fault, the PyTorch and the interrupt.
    pub options: Options,
}

/// Why a campaign cannot start or go on.
#[derive(Debug, thiserror::Error)]
pub enum CampaignError {
    /// The campaign's folder cannot be read or written.
    #[error(transparent)]
    Report(#[from] ReportError),
    /// Another campaign has locked the folder.
    #[error("another campaign is running in {}", .0.display())]
    Busy(PathBuf),
    /// A fuzz target or the `shardcheck` command cannot be run.
    #[error("cannot run {}: {error}; ci/campaign builds what a campaign needs", path.display())]
    Unrunnable {
        /// The path of the executable.
        path: PathBuf,
        /// The reason.
        error: std::io::Error,
    },
    /// The PyTorch of `--python` cannot be used.
    #[error("{0}")]
    Unusable(String),
    /// A folder holds another campaign, or none.
    #[error("{}: {reason}", path.display())]
    Mismatch {
        /// The folder.
        path: PathBuf,
        /// What the folder holds instead.
        reason: String,
    },
}

type Result<T, E = CampaignError> = std::result::Result<T, E>;

/// What happens in a campaign, as it happens.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// The report was saved.
    Saved(&'a Report),
    /// A finding with a new cause was saved.
    Found(&'a ReportedFinding),
}

/// A kind of work that gets slices of time. The report calls it an activity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Task {
    Fuzz(FuzzTarget),
    Random,
    Soak,
    Cuda,
    Torch,
    Ops,
}

impl Task {
    fn name(self) -> &'static str {
        match self {
            Self::Fuzz(target) => target.name(),
            Self::Random => "random",
            Self::Soak => "soak",
            Self::Cuda => "cuda",
            Self::Torch => "torch",
            Self::Ops => "ops",
        }
    }

    /// The task's share of the time, relative to the others.
    fn weight(self) -> f64 {
        match self {
            Self::Fuzz(_) => 1.0,
            Self::Soak => 2.0,
            Self::Cuda => 3.0,
            Self::Random | Self::Torch | Self::Ops => 6.0,
        }
    }
}

/// Runs a campaign, or goes on with the unfinished one in its folder. An interrupt leaves it unfinished.
/// After a finished one, a new campaign starts by replaying that one's findings.
pub fn run(settings: &CampaignSettings, listen: &(dyn Fn(Event<'_>) + Sync)) -> Result<Report> {
    let targets = fuzz_targets(settings)?;
    let _lock = lock(settings)?;
    scratch::clear_work_folder(settings);
    let mut tasks: Vec<_> = targets.iter().copied().map(Task::Fuzz).chain([Task::Random]).collect();
    tasks.extend(settings.options.open_target().capabilities().has_census.then_some(Task::Soak));
    if settings.options.own.is_none() && search::has_gpu(settings)? {
        tasks.push(Task::Cuda);
    }
    if settings.checks_torch {
        settings.options.torch.version().map_err(CampaignError::Unusable)?;
        tasks.extend([Task::Torch, Task::Ops]);
    }
    let journal = Journal::open(settings, tasks.clone(), listen)?;
    for_each_in_parallel(settings, journal.findings_without_hits(), |finding| {
        earlier::replay(&Slice::new(settings, &journal, 0, Duration::ZERO)?, &finding, &tasks)
    })?;
    in_parallel(settings, || {
        let Some(turn) = journal.next_turn() else { return Ok(false) };
        let (task, slice) = (turn.task, Slice::new(settings, &journal, turn.seed, turn.length)?);
        let tally = match task {
            Task::Fuzz(target) => fuzzer::fuzz(&slice, target),
            Task::Random | Task::Cuda | Task::Torch | Task::Ops => search::check(&slice, task),
            Task::Soak => soak::soak(&slice),
        }?;
        journal.close_turn(turn, slice.start.elapsed(), tally).map(|()| true)
    })?;
    for_each_in_parallel(settings, targets, |target| {
        let inputs =
            fuzzer::minimize_corpus(&Slice::new(settings, &journal, 0, Duration::ZERO)?, target)?;
        journal.set_corpus(Task::Fuzz(target), inputs);
        Ok(())
    })?;
    scratch::clear_work_folder(settings);
    journal.finish()
}

/// The fuzz targets to run. Our own runtime must have all, and someone else's at least one.
fn fuzz_targets(settings: &CampaignSettings) -> Result<Vec<FuzzTarget>> {
    let Some(folder) = &settings.fuzzers else { return Ok(Vec::new()) };
    let mut targets = FuzzTarget::ALL.to_vec();
    let is_built = |target: &FuzzTarget| folder.join(target.name()).exists();
    if settings.options.own.is_some() && targets.iter().any(is_built) {
        targets.retain(is_built);
    }
    for folder in settings.sanitized_fuzzers.iter().chain([folder]) {
        for path in targets.iter().map(|target| folder.join(target.name())) {
            fs::metadata(&path).map_err(|error| CampaignError::Unrunnable { path, error })?;
        }
    }
    Ok(targets)
}

fn lock(settings: &CampaignSettings) -> Result<File> {
    let path = settings.out.join("lock");
    // Nothing is written to the file, so a user's file of this name is not harmed.
    let open = || File::options().append(true).create(true).open(&path);
    let file = fs::create_dir_all(&settings.out).and_then(|()| open());
    let file = file.map_err(ReportError::writing(&settings.out))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(CampaignError::Busy(settings.out.clone())),
        // Some network file systems have no locks.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
    }
}

fn for_each_in_parallel<T: Send>(
    settings: &CampaignSettings,
    items: Vec<T>,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let remaining = Mutex::new(items);
    in_parallel(settings, || {
        let next = remaining.lock().ok().and_then(|mut rest| rest.pop());
        next.map_or(Ok(false), |item| work(item).map(|()| true))
    })
}

/// Every job repeats `work` while that gives true. The first error stops them all.
fn in_parallel(settings: &CampaignSettings, work: impl Fn() -> Result<bool> + Sync) -> Result<()> {
    let interrupt = &settings.options.interrupt;
    let job = || {
        while !interrupt.is_raised() && work().inspect_err(|_| interrupt.raise())? {}
        Ok(())
    };
    std::thread::scope(|scope| {
        let jobs: Vec<_> = (0..settings.jobs).map(|_| scope.spawn(job)).collect();
        jobs.into_iter()
            .try_for_each(|job| job.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
