//! Reserves this machine's folder in `--out`, and refuses if another job is using that `--out`.

use std::env;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use super::folder::{self, LOCK_FILE, RECORDS};
use super::launch;
use super::run::{self, Run, Stage};
use shardcheck_report::{ReportError, require_replaceable, set_aside_report};

/// A `shardcheck` on another machine counts as dead once its `job.json` is this many seconds old.
const SILENT_SECONDS: f64 = 90.0;
/// For each launcher: the variables with a task's number and with the number of tasks, and those that
/// tell one launch from another. An inner launcher's come first, since it inherits the outer one's.
const LAUNCHERS: [(&str, &str, &[&str]); 4] = [
    ("RANK", "WORLD_SIZE", &["MASTER_PORT", "TORCHELASTIC_RUN_ID"]),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", &["PMIX_NAMESPACE"]),
    ("PMI_RANK", "PMI_SIZE", &["SLURM_JOB_ID", "SLURM_STEP_ID"]),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", &["SLURM_JOB_ID", "SLURM_STEP_ID"]),
];

/// One of several `shardcheck` processes that a launcher such as `srun` has started.
pub struct Task {
    number: u32,
    pub launch: String,
}

impl Task {
    pub fn from_env() -> Option<Self> {
        let number = |name| env::var(name).ok()?.parse::<u32>().ok();
        LAUNCHERS.into_iter().find_map(|(rank, size, names)| {
            let tasks = number(size).filter(|&tasks| tasks > 1)?;
            let values: Vec<_> =
                names.iter().map(|name| env::var(name).unwrap_or_default()).collect();
            Some(Self {
                number: number(rank)?,
                launch: format!("{size}={tasks} {}", values.join(" ")),
            })
        })
    }
}

/// A folder that belongs to this process until the value is dropped, which releases its lock.
pub struct Claim {
    pub folder: PathBuf,
    _lock: File,
}

/// Whether the command that writes to this folder is still running.
pub fn is_live(folder: &Path, run: &Run) -> bool {
    // A shared file system may keep its locks for each machine, or have none.
    let lock = File::open(folder.join(LOCK_FILE)).map(|file| file.try_lock_shared());
    match lock {
        _ if run.stage == Stage::Done => false,
        Ok(Err(TryLockError::WouldBlock)) => true,
        Ok(Ok(())) | Err(_) if run.host == launch::host() => false,
        _ => run::now() - run.seen_at < SILENT_SECONDS,
    }
}

fn live_runs(records: &Path) -> impl Iterator<Item = Run> + use<> {
    let machines = folder::machines(records).unwrap_or_default().into_iter();
    machines.filter_map(|folder| Run::read(&folder).filter(|run| is_live(&folder, run)))
}

/// Whether a command still writes to these records.
pub fn is_in_use(records: &Path) -> bool {
    live_runs(records).next().is_some()
}

/// Refuses a folder to which an `audit`, a `watch` or a `resume` is writing.
pub fn require_no_running_job(out: &Path) -> Result<(), ReportError> {
    match RECORDS.iter().flat_map(|records| live_runs(&out.join(records))).next() {
        Some(run) => Err(ReportError::Busy { path: out.to_owned(), host: run.host }),
        None => Ok(()),
    }
}

/// Deletes this machine's earlier records, and moves the earlier report aside. `announce` must
/// write `job.json`, which tells later commands that the folder is in use.
pub fn take(
    out: &Path,
    records: &str,
    task: Option<&Task>,
    announce: impl FnOnce(&Path) -> Result<(), ReportError>,
) -> Result<Claim, ReportError> {
    let (host, launch) = (launch::host(), task.map(|task| &task.launch));
    let name = task.map_or(host.clone(), |task| format!("{host}-task{}", task.number));
    let folder = out.join(records).join(name);
    require_replaceable(out)?;
    fs::create_dir_all(out).map_err(ReportError::writing(out))?;
    // The tasks of one machine start at the same time, so a lock on `--out` serializes them.
    let _turn = File::open(out).and_then(|turn| turn.lock().map(|()| turn));
    folder::require_own(&folder)?;

    let busy = |host: String| Err(ReportError::Busy { path: out.to_owned(), host });
    let other_records = RECORDS.iter().filter(|other| **other != records);
    if let Some(run) = other_records.flat_map(|other| live_runs(&out.join(other))).next() {
        return busy(run.host);
    }
    let mut earlier = vec![folder.clone()];
    for other in folder::machines(&out.join(records)).unwrap_or_default() {
        let run = Run::read(&other);
        let is_same_launch = run.as_ref().is_some_and(|run| run.launch.as_ref() == launch);
        let is_here = run.as_ref().map_or(folder::name_of(&other), |run| run.host.clone()) == host;
        // Without a common launcher, it is too early to tell whether two machines run the same job.
        let may_be_same_job = is_same_launch && other != folder && (task.is_some() || !is_here);
        match run.filter(|run| is_live(&other, run)) {
            _ if may_be_same_job => {}
            Some(run) => return busy(run.host),
            None => earlier.extend(is_here.then_some(other)),
        }
    }
    earlier.iter().try_for_each(|folder| folder::clear(folder))?;
    let lock = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join(LOCK_FILE)));
    let lock = lock.map_err(ReportError::writing(&folder))?;
    // If the file system has no locks, the age of `job.json` tells whether this process is alive.
    _ = lock.lock();
    announce(&folder)?;
    set_aside_report(out)?;
    Ok(Claim { folder, _lock: lock })
}
