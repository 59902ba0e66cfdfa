//! What an upgrade of PyTorch changes: the catalogue, op cases and random programs, on both versions.
//!
//! Each input runs on both versions in reused processes, which is fast. Only a difference is confirmed
//! in fresh ones.

mod cases;
pub(crate) mod installation;
mod programs;
mod results;
mod tracker;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use shardcheck_model::Program;
use shardcheck_report::base::interrupt::Interrupt;
use shardcheck_report::catalogue::{self, Entry};
use shardcheck_report::{Known, Root, Status};
use shardcheck_verify::contract::Target;
use shardcheck_verify::program::generate;

use self::cases::CaseComparer;
use self::installation::Installation;
use self::programs::ProgramComparer;
pub use self::results::{Change, Covered, Report, Upgrade, UpgradeResults};
use self::tracker::ChangeTracker;
use crate::ops::case::Case;
use crate::ops::database::Database;
use crate::ops::sweep::Sweep;
use crate::ops::{Event, OpsError};
use crate::parallel::in_parallel;
use crate::target::Torch;

/// The share of op cases in the time that is left after the catalogue. Random programs get the rest.
const SHARE_OF_OPS: f64 = 0.7;

/// Which versions to compare, and how.
#[derive(Clone, Debug)]
pub struct UpgradeSettings {
    /// The PyTorch in use.
    pub old: Torch,
    /// The PyTorch to move to.
    pub new: Torch,
    /// The folder for findings.
    pub out: PathBuf,
    /// The time to spend. The catalogue is run whole, however long it takes.
    pub time: Duration,
    /// The folder of an audit. Changes that affect the audited job are listed first.
    pub job: Option<PathBuf>,
    /// The seed that decides the cases and the programs.
    pub seed: u64,
    /// How many inputs run at once.
    pub jobs: usize,
    /// The causes of findings that do not fail the comparison.
    pub known: Known,
    /// Ends the comparison early, with the verdict "unchecked".
    pub interrupt: Interrupt,
}

/// Compares the versions and saves each finding. The caller saves the report.
pub fn run(
    settings: &UpgradeSettings,
    listen: &(dyn Fn(Event<'_>) + Sync),
) -> Result<Report, OpsError> {
    let (start, job) = (Instant::now(), job_of(settings)?);
    let (old, new) = std::thread::scope(|scope| {
        let old = scope.spawn(|| Installation::start(&settings.old, &settings.interrupt));
        let new = Installation::start(&settings.new, &settings.interrupt);
        (old.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), new)
    });
    let (versions, mut report) = (&[old?, new?], Report::default());
    let (tracker, done) =
        (&ChangeTracker::new(settings, versions, &job, listen), AtomicU64::new(0));
    let advance = |_| listen(Event::Progress(done.fetch_add(1, Ordering::Relaxed) + 1));
    if settings.job.is_some() && job.is_empty() {
        report.notes.push("the audited job ran no op on DTensors".to_owned());
    }

    let mut entries: Vec<_> = catalogue::entries().iter().collect();
    entries.sort_by_key(|entry| !job.iter().any(|run| entry.is_met_by(run)));
    let (faults, mut halt) =
        in_parallel(settings.jobs, &settings.interrupt, entries.into_iter(), || {
            let (mut cases, mut programs) =
                (CaseComparer::new(versions, tracker), ProgramComparer::new(versions, tracker));
            move |entry: &'static Entry| {
                advance(0);
                match &entry.program {
                    Some(text) => programs.compare(
                        &Program::parse(text).map_err(|mistake| mistake.message)?,
                        0,
                        Some(entry),
                    ),
                    None => cases.compare_entry(&Case::parse(entry.text)?, entry),
                }
            }
        });
    let mut covered = Covered { faults, ..Covered::default() };

    let rest = settings.time.saturating_sub(start.elapsed());
    if rest.is_zero() {
        report
            .notes
            .push("the catalogue took all the time, so nothing else was compared".to_owned());
    } else if halt.is_none() {
        let database = Database::new(&versions[1].interpreter, &settings.interrupt);
        let (names, end_of_ops) =
            (database.names(), Instant::now().checked_add(rest.mul_f64(SHARE_OF_OPS)));
        let is_favoured = |name: &str| job.iter().any(|run| probably_runs(name, &run.place));
        let mut sweep = Sweep::new(
            database,
            &settings.interrupt,
            names.map_err(OpsError::Unusable)?,
            is_favoured,
        );
        (sweep.seed, sweep.deadline, sweep.progress) = (settings.seed, end_of_ops, &advance);
        sweep.run(settings.jobs, || {
            let mut cases = CaseComparer::new(versions, tracker);
            move |op: &str, case: &Case| cases.compare(op, case)
        });
        let ops;
        (ops, _, halt) = sweep.finish(0);
        (covered.ops, covered.all_ops) = (ops.tried, ops.table.len() as u64);
        covered.cases = ops.cases.checked() + ops.cases.refused;
    }

    if halt.is_none() {
        let generator = &generate::Options::suiting(&versions[1].target.capabilities());
        let numbers = (0..).take_while(|_| start.elapsed() < settings.time);
        (covered.programs, halt) = in_parallel(settings.jobs, &settings.interrupt, numbers, || {
            let mut programs = ProgramComparer::new(versions, tracker);
            move |number| {
                advance(0);
                programs.compare(&generator.seeded(settings.seed, number), number, None)
            }
        });
    }
    halt.iter().for_each(|halt| report.add_problem(Status::Unchecked, halt));
    tracker.close(&mut report, covered);
    Ok(report)
}

/// The ops that the audited job ran.
fn job_of(settings: &UpgradeSettings) -> Result<Vec<Root>, OpsError> {
    /// The fields of an audit's report that matter here.
    #[derive(serde::Deserialize)]
    struct Stored {
        audit: Option<Audit>,
    }
    #[derive(serde::Deserialize)]
    struct Audit {
        jobs: Vec<serde::de::IgnoredAny>,
        #[serde(default)]
        ops: Vec<Root>,
    }
    let Some(folder) = &settings.job else { return Ok(Vec::new()) };
    let stored: Stored = shardcheck_report::Report::open_latest(folder)?.results;
    let audit = stored.audit.filter(|audit| !audit.jobs.is_empty());
    let audit =
        audit.ok_or_else(|| OpsError::Invalid(format!("{} holds no audit", folder.display())))?;
    Ok(audit.ops)
}

/// Whether the op database's entry probably runs the `aten` op, as `layer_norm` does `native_layer_norm`.
fn probably_runs(name: &str, aten: &str) -> bool {
    let aten = aten.trim_start_matches("native_").split("_backward").next().unwrap_or_default();
    name.split('.').any(|part| part.trim_matches('_').trim_start_matches("native_") == aten)
}
