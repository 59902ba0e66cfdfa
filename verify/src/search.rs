//! Random programs under every oracle, on several cores.
//!
//! Jobs take batches of consecutive cases, and the results are merged in the order of the cases. So
//! a number of cases gives the same result with any number of jobs.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{ControlFlow, Range};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use shardcheck_model::Program;
use shardcheck_report::Known;
use shardcheck_report::base::figures::Count;
use shardcheck_report::base::files::replace;

use crate::contract::Target;
use crate::finding::{Case, Finding, Outcome, Verdict};
use crate::heap;
use crate::judge::Causes;
use crate::program::coverage::Coverage;
use crate::program::file_text;
use crate::program::generate;
use crate::seed::derive_seed;
use crate::{NamesTarget, Settings, Verifier};

const BATCH_CASES: u64 = 64;
/// Freed memory goes back to the system this often. It is a multiple of every batch.
const TRIMMED_CASES: u64 = 32 * BATCH_CASES;

/// A search for findings. It ends at the first, or when its cases or its time are spent.
#[derive(Clone, Debug)]
pub struct Search {
    target: Arc<dyn Target>,
    settings: Settings,
    /// The number of cases in a batch. It is 1 for a target whose programs are slow.
    batch_cases: u64,
    generator: generate::Options,
    cases: u64,
    time: Option<Duration>,
    jobs: usize,
    keep_going: bool,
    known: Known,
    programs_folder: Option<PathBuf>,
    recalled: Vec<Case>,
}

/// What a [`Search`] did. It displays as its counts and its findings.
#[derive(Clone, Debug, Default)]
pub struct Searched {
    /// The programs that were checked, up to and including the one that ended the search.
    pub programs: u64,
    /// One shrunk case for each cause, in the order in which they were found.
    pub cases: Vec<Case>,
    /// The programs that had a finding.
    pub failed: u64,
    /// How many of them had each cause.
    pub hits: BTreeMap<String, u64>,
    /// Programs that the model refused. They are wasted, and not among `programs`.
    pub invalid: u64,
    /// Programs that an outside target declined, by reason. They are not among `programs` either.
    pub refused: BTreeMap<String, u64>,
    /// Programs that an outside target failed once, but not in fresh processes.
    pub unconfirmed: u64,
    /// Ill-shaped statements that were tried.
    pub rejected: u64,
    /// Loops that were shown to be bounded.
    pub steady_loops: u64,
    /// Elements held to a tolerance.
    pub checked: u64,
    /// Elements that the model could not judge.
    pub unchecked: u64,
    /// The times that it could judge no element of a tensor.
    pub unchecked_tensors: u64,
    /// The ops and placements that the programs covered.
    pub coverage: Coverage,
    /// Why the search could not go on, if it could not.
    pub stopped: Option<String>,
    /// The oracles that need something that the target lacks.
    pub oracles_not_applied: Vec<String>,
}

#[derive(Default)]
struct Batch {
    totals: Searched,
    /// The programs that failed, each with its finding and its seed.
    failures: Vec<(Program, Box<Finding>, u64)>,
}

/// Merges batches, in order.
struct Merger<'a> {
    search: &'a Search,
    /// Shrinks the failures. With a single job, it also checks the programs.
    verifier: Verifier,
    found: Searched,
    /// The causes seen so far, each with the cause that its first program had after shrinking.
    causes: BTreeMap<String, String>,
}

impl Search {
    /// A search without end, with one job. [`Settings::seed`] decides every program.
    pub fn new(settings: impl NamesTarget) -> Self {
        Self::with_target(settings.open_target(), settings)
    }

    /// The same on any target, such as [your own](crate::contract), with programs that suit it.
    pub fn with_target(target: Arc<dyn Target>, settings: impl Into<Settings>) -> Self {
        let settings = settings.into();
        let capabilities = target.capabilities();
        Self {
            target,
            generator: generate::Options::suiting(&capabilities),
            settings: Settings { ill_shaped: capabilities.rejects_mistakes, ..settings },
            batch_cases: if capabilities.keeps_state { 1 } else { BATCH_CASES },
            programs_folder: None,
            recalled: Vec::new(),
            cases: u64::MAX,
            time: None,
            jobs: 1,
            keep_going: false,
            known: Known::default(),
        }
    }

    /// Chooses what is generated.
    #[must_use]
    pub fn generator(self, generator: generate::Options) -> Self {
        Self { generator, ..self }
    }

    /// Generates meshes of at most this many ranks. The default is 8, and 4 for PyTorch.
    #[must_use]
    pub fn max_ranks(mut self, ranks: usize) -> Self {
        self.generator.max_ranks = Some(ranks);
        self
    }

    /// Ends after this many programs.
    #[must_use]
    pub fn cases(self, cases: u64) -> Self {
        Self { cases, ..self }
    }

    /// Starts no program after this long.
    #[must_use]
    pub fn time(self, time: Duration) -> Self {
        Self { time: Some(time), ..self }
    }

    /// Checks this many programs at once.
    #[must_use]
    pub fn jobs(self, jobs: usize) -> Self {
        Self { jobs, ..self }
    }

    /// Goes on after a finding.
    #[must_use]
    pub fn keep_going(self, keep_going: bool) -> Self {
        Self { keep_going, ..self }
    }

    /// Goes on after a finding with one of these causes, which is still reported.
    #[must_use]
    pub fn known(self, known: Known) -> Self {
        Self { known, ..self }
    }

    /// Writes each program to this folder as it ran, named by its seed and its number.
    #[must_use]
    pub fn save_programs(self, folder: impl Into<PathBuf>) -> Self {
        Self { programs_folder: Some(folder.into()), ..self }
    }

    /// Starts from the cases of an earlier search of a target that keeps state. Their causes are steered
    /// around, and reported with these cases when they are met.
    #[must_use]
    pub fn recall(self, recalled: Vec<Case>) -> Self {
        Self { recalled, ..self }
    }

    fn verifier(&self, causes: &Causes) -> Verifier {
        let mut verifier = Verifier::with_target(Arc::clone(&self.target), self.settings.clone());
        verifier.causes = causes.clone();
        verifier
    }

    fn save(&self, case: u64, program: &Program, outcome: &Outcome) -> Result<(), String> {
        let is_valid = !matches!(outcome.verdict, Verdict::Invalid(_));
        let Some(folder) = self.programs_folder.as_ref().filter(|_| is_valid) else {
            return Ok(());
        };
        let path = folder.join(format!("{}-{case:06}.shard", self.settings.seed));
        // Only a run that passed has met every statement.
        let ill_shaped = outcome.rejected > 0 || (!outcome.passed() && program.validate().is_err());
        let text = file_text(program, ill_shaped);
        replace(&path, text.as_bytes())
            .map_err(|error| format!("cannot write to {}: {error}", path.display()))
    }

    /// Whether any failure ends the search. A cause is only certain once its case is shrunk.
    fn ends_at_failure(&self) -> bool {
        !self.keep_going && self.known.is_empty()
    }

    /// Searches, and tells `progress` the number of programs checked now and then.
    pub fn run(&self, progress: impl FnMut(u64)) -> Searched {
        self.run_reporting(progress, |_| {})
    }

    /// As [`run`](Self::run), and hands each new case to `report` at once, so that it can be saved.
    pub fn run_reporting(
        &self,
        mut progress: impl FnMut(u64),
        mut report: impl FnMut(&Case),
    ) -> Searched {
        let (start, next, ended) = (Instant::now(), AtomicU64::new(0), AtomicBool::new(false));
        let is_over = || {
            ended.load(Ordering::Relaxed) || self.time.is_some_and(|time| start.elapsed() >= time)
        };
        let work = |verifier: &mut Verifier| {
            let first = next.fetch_add(self.batch_cases, Ordering::Relaxed);
            let cases = first..self.cases.min(first.saturating_add(self.batch_cases));
            let has_cases = !cases.is_empty();
            if first > 0 && first.is_multiple_of(TRIMMED_CASES) {
                heap::release_free_pages();
            }
            let check = || self.check(verifier, cases, is_over);
            has_cases.then(|| (first, heap::keeping_spare_blocks(check)))
        };
        let (causes, oracles_not_applied) =
            (&Causes::default(), self.target.capabilities().oracles_not_applied());
        let found = Searched { oracles_not_applied, ..Searched::default() };
        let mut merger = Merger {
            search: self,
            verifier: self.verifier(causes),
            found,
            causes: BTreeMap::new(),
        };
        self.recalled
            .iter()
            .take_while(|_| !is_over())
            .for_each(|case| merger.verifier.recall(case));
        let mut merge = |merger: &mut Merger<'_>, batch: Batch| {
            // The other jobs would only slow the shrinking down.
            if self.ends_at_failure() && !batch.failures.is_empty() {
                ended.store(true, Ordering::Relaxed);
            }
            let flow = merger.merge(batch, &mut report);
            progress(merger.found.programs);
            flow
        };
        if self.jobs <= 1 {
            while !is_over()
                && let Some((_, batch)) = work(&mut merger.verifier)
                && merge(&mut merger, batch).is_continue()
            {}
            return merger.found;
        }
        std::thread::scope(|scope| {
            let (sender, receiver) = mpsc::sync_channel(self.jobs);
            for sender in std::iter::repeat_n(sender, self.jobs) {
                let job = move || {
                    let mut verifier = self.verifier(causes);
                    while !is_over()
                        && let Some(batch) = work(&mut verifier)
                        && sender.send(batch).is_ok()
                    {}
                };
                if let Err(error) = std::thread::Builder::new().spawn_scoped(scope, job) {
                    merger.found.stopped = Some(format!("cannot start a job: {error}"));
                }
            }
            let (mut early, mut due) = (BTreeMap::new(), 0);
            'merging: for (first, batch) in receiver {
                early.insert(first, batch);
                while let Some(batch) = early.remove(&due) {
                    due += self.batch_cases;
                    if merge(&mut merger, batch).is_break() {
                        break 'merging;
                    }
                }
            }
            ended.store(true, Ordering::Relaxed);
        });
        merger.found
    }

    fn check(
        &self,
        verifier: &mut Verifier,
        cases: Range<u64>,
        is_over: impl Fn() -> bool,
    ) -> Batch {
        let mut batch = Batch::default();
        for case in cases.take_while(|_| !is_over()) {
            let mut program = self.generator.seeded(self.settings.seed, case);
            // The seed goes into a replay command, so keep it short enough to type.
            let seed = derive_seed(self.settings.seed, case) >> 40;
            verifier.set_seed(seed);
            let outcome = verifier.verify_steered(&mut program);
            batch.totals.count(&outcome);
            if let Err(error) = self.save(case, &program, &outcome) {
                batch.totals.stopped = Some(error);
            }
            if let Verdict::Fail(finding) = outcome.verdict {
                batch.failures.push((program, finding, seed));
            }
            if batch.totals.stopped.is_some()
                || (self.ends_at_failure() && !batch.failures.is_empty())
            {
                break;
            }
        }
        batch.totals.coverage = verifier.take_coverage();
        batch
    }
}

impl fmt::Display for Searched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (programs, elements) =
            (Count(self.programs, "program"), Count(self.checked, "element"));
        write!(f, "{programs} and {elements} checked")?;
        if !self.oracles_not_applied.is_empty() {
            write!(f, "\noracles that do not apply: {}", self.oracles_not_applied.join(", "))?;
        }
        for (reason, &programs) in &self.refused {
            write!(f, "\n{} refused: {reason}", Count(programs, "program"))?;
        }
        for Case { finding, seed, program, .. } in &self.cases {
            write!(f, "\n{finding}\nwith seed {seed}:\n{program}")?;
        }
        self.stopped.iter().try_for_each(|reason| write!(f, "\nstopped: {reason}"))
    }
}

impl Searched {
    /// Whether it ran to its end, checked some values and found nothing.
    pub fn passed(&self) -> bool {
        self.failed == 0 && self.checked > 0 && self.stopped.is_none()
    }

    /// Adds one program's outcome to the totals.
    pub fn count(&mut self, outcome: &Outcome) {
        match &outcome.verdict {
            Verdict::Pass | Verdict::Fail(_) => self.programs += 1,
            Verdict::Invalid(_) => self.invalid += 1,
            Verdict::Unchecked(reason) => self.stopped = Some(reason.clone()),
            Verdict::Refused(reason) => *self.refused.entry(reason.clone()).or_default() += 1,
        }
        self.unconfirmed += u64::from(outcome.is_unconfirmed);
        self.failed += u64::from(outcome.finding().is_some());
        self.rejected += outcome.rejected;
        self.steady_loops += u64::from(matches!(outcome.steady_state, Some(Ok(_))));
        self.checked += outcome.checked;
        self.unchecked += outcome.unchecked;
        self.unchecked_tensors += outcome.unchecked_tensors;
    }

    fn add(&mut self, other: Self) {
        self.programs += other.programs;
        self.failed += other.failed;
        self.invalid += other.invalid;
        self.unconfirmed += other.unconfirmed;
        for (reason, count) in other.refused {
            *self.refused.entry(reason).or_default() += count;
        }
        self.rejected += other.rejected;
        self.steady_loops += other.steady_loops;
        self.checked += other.checked;
        self.unchecked += other.unchecked;
        self.unchecked_tensors += other.unchecked_tensors;
        self.coverage.merge(&other.coverage);
        self.stopped = self.stopped.take().or(other.stopped);
    }
}

impl Merger<'_> {
    fn merge(&mut self, batch: Batch, report: &mut impl FnMut(&Case)) -> ControlFlow<()> {
        self.found.add(batch.totals);
        for (program, finding, seed) in batch.failures {
            if !self.causes.contains_key(&finding.cause) {
                self.verifier.set_seed(seed);
                let case = self.verifier.shrink(&program, &finding);
                self.causes.insert(finding.cause.clone(), case.finding.cause.clone());
                if self.found.cases.iter().all(|known| known.finding.cause != case.finding.cause) {
                    report(&case);
                    self.found.cases.push(case);
                }
            }
            *self.found.hits.entry(self.causes[&finding.cause].clone()).or_default() += 1;
            if let Some(case) =
                self.found.cases.iter_mut().find(|case| case.finding.cause == finding.cause)
            {
                case.finding.add_forms(&finding.forms);
            }
        }
        let Search { keep_going, known, .. } = self.search;
        let has_new = self.found.cases.iter().any(|case| !case.finding.is_listed(known));
        if self.found.stopped.is_some() || (has_new && !keep_going) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}
