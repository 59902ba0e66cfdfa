//! One program under every oracle.

use std::fmt;
use std::time::{Duration, Instant};

use shardcheck_model::{Diagnostic, Evaluator, Op, Program};

use crate::coverage::Coverage;
use crate::finding::{Case, Finding, Kind, Trial};
use crate::heap::{self, Profiler};
use crate::options::derive_seed;
use crate::pytorch::Judge;
use crate::runner::compare::{self, REPLAYED_INSTRUCTIONS, Role, Tally};
use crate::runner::soak::{Budget, Soak};
use crate::runner::{Launch, Stop, bench};
use crate::target::{self, Manner, Mishap, Schedule, Target};
use crate::{Extras, Options, SteadyState, TargetKind, Timing};

/// Each extra run, and one in how many seeds gets it when they are sampled.
const EXTRAS: [(Trial, u64); 4] =
    [(Trial::Replay, 32), (Trial::Threads, 128), (Trial::Failure, 16), (Trial::Soak, 8)];
/// A loop this long is always soaked.
const LONG_LOOP_STEPS: u64 = 64;
/// Of the soaks of loops this long, one in `PROFILED_ODDS` has dhat keep the books of the heap.
const PROFILED_LOOP_STEPS: u64 = 1000;
const PROFILED_ODDS: u64 = 8;
/// Only a large program takes this long, and what it has shrunk to by then is kept.
const MAX_SHRINK_TIME: Duration = Duration::from_secs(20);

/// Runs programs on a target and judges them. Keep one for many programs.
pub struct Verifier {
    pub(crate) options: Options,
    pub(crate) target: Box<dyn Target>,
    coverage: Coverage,
}

/// The answer for one program.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// No oracle objects.
    Pass,
    /// The target is wrong.
    Fail(Box<Finding>),
    /// The program is wrong.
    Invalid(Diagnostic),
    /// The check could not be made, for this reason.
    Unchecked(String),
    /// An outside target declined the program cleanly on all ranks, for this reason.
    Refused(String),
}

/// A verdict, and how much stands behind it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The answer.
    pub verdict: Verdict,
    /// Elements held to a tolerance.
    pub checked: u64,
    /// Elements that the model could not judge, such as those outside their dtype's range.
    pub unchecked: u64,
    /// Ill-shaped statements that were tried.
    pub rejected: u64,
    /// The most specs that the first rank held after any statement.
    pub specs: usize,
    /// Their bound at that time.
    pub spec_bound: usize,
    /// If the loop was soaked: why it is bounded, or why that could not be told.
    pub steady_state: Option<Result<SteadyState, String>>,
    /// Whether an outside target failed once, but not in fresh processes.
    pub is_unconfirmed: bool,
}

impl Outcome {
    pub(crate) fn of(verdict: Verdict, tally: &Tally) -> Self {
        let Tally { counts, rejected, specs: (specs, spec_bound), .. } = *tally;
        let (checked, unchecked, steady_state) = (counts.checked, counts.unchecked, None);
        Self {
            verdict,
            checked,
            unchecked,
            rejected,
            specs,
            spec_bound,
            steady_state,
            is_unconfirmed: false,
        }
    }

    /// Whether the verdict is [`Verdict::Pass`].
    pub fn passed(&self) -> bool {
        self.verdict == Verdict::Pass
    }

    /// The finding, if the verdict is one.
    pub fn finding(&self) -> Option<&Finding> {
        if let Verdict::Fail(finding) = &self.verdict { Some(finding) } else { None }
    }
}

impl From<Stop> for Verdict {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Finding(finding) => Self::Fail(finding),
            Stop::Invalid(diagnostic) => Self::Invalid(diagnostic),
            Stop::Unchecked(reason) => Self::Unchecked(reason),
            Stop::Refused(reason) => Self::Refused(reason),
            Stop::Halted => Self::Unchecked("the ranks ended without saying why".to_owned()),
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pass => f.write_str("pass"),
            Self::Fail(finding) => finding.fmt(f),
            Self::Invalid(diagnostic) => write!(f, "invalid program: {diagnostic}"),
            Self::Unchecked(reason) => write!(f, "not checked: {reason}"),
            Self::Refused(reason) => write!(f, "refused: {reason}"),
        }
    }
}

/// What the first run of a program hands to the extra ones.
#[derive(Default)]
struct Record {
    tally: Tally,
    peak_bytes: usize,
    steady_state: Option<Result<SteadyState, String>>,
}

impl Verifier {
    /// A verifier of the target that the options name.
    pub fn new(options: Options) -> Self {
        Self { target: target::open(&options), options, coverage: Coverage::default() }
    }

    /// Its options.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Replaces [`Options::seed`].
    pub fn set_seed(&mut self, seed: u64) {
        self.options.seed = seed;
    }

    /// Replaces [`Options::ill_shaped`].
    pub fn set_ill_shaped(&mut self, ill_shaped: bool) {
        self.options.ill_shaped = ill_shaped;
    }

    /// What the programs so far have reached.
    pub fn coverage(&self) -> &Coverage {
        &self.coverage
    }

    pub(crate) fn take_coverage(&mut self) -> Coverage {
        std::mem::take(&mut self.coverage)
    }

    /// Runs a program against the model, under every oracle. A mistake in the program is found when
    /// it is reached; [`Program::validate_for_evaluation`] finds it sooner, and checks the cost too.
    pub fn verify(&mut self, program: &Program) -> Outcome {
        if self.options.target == TargetKind::Torch {
            return Judge(&self.options).verify(program, &mut self.coverage);
        }
        let Options { seed, extras, .. } = self.options;
        let is_long = |trial| trial == Trial::Soak && program.steps() >= LONG_LOOP_STEPS;
        let trials = EXTRAS.into_iter().filter(|&(trial, one_in)| match extras {
            Extras::Never => false,
            Extras::Sampled => {
                is_long(trial) || derive_seed(seed, trial as u64).is_multiple_of(one_in)
            }
            Extras::Always => true,
        });
        let trials: Vec<_> = trials.map(|(trial, _)| trial).collect();
        let budget = if extras == Extras::Always {
            Budget::thorough(program)
        } else {
            Budget::brief(program)
        };
        self.run_trials(program, &trials, budget)
    }

    /// For a generated program, which loses the statements that would only show a known cause again.
    pub(crate) fn verify_steered(&mut self, program: &mut Program) -> Outcome {
        match self.options.target {
            TargetKind::Torch => Judge(&self.options).verify_steered(program, &mut self.coverage),
            _ => self.verify(program),
        }
    }

    fn run_trials(&mut self, program: &Program, extras: &[Trial], budget: Budget) -> Outcome {
        let mut record = Record::default();
        let keeps_digests =
            extras.iter().any(|trial| matches!(trial, Trial::Replay | Trial::Threads));
        let result = self.first_run(program, keeps_digests, &mut record).and_then(|()| {
            extras.iter().try_for_each(|&trial| {
                self.extra_run(program, trial, budget, &mut record).map_err(|mut stop| {
                    if let Stop::Finding(finding) = &mut stop {
                        finding.trial = trial;
                    }
                    stop
                })
            })
        });
        let verdict = result.map_or_else(Verdict::from, |()| Verdict::Pass);
        Outcome { steady_state: record.steady_state, ..Outcome::of(verdict, &record.tally) }
    }

    fn first_run(
        &mut self,
        program: &Program,
        keeps_digests: bool,
        record: &mut Record,
    ) -> Result<(), Stop> {
        let mut launch = Launch::new(program, &self.options);
        if self.options.threads {
            launch.schedule = Schedule::Threads;
        }
        let mut role = Role::First { coverage: &mut self.coverage, keeps_digests };
        let ((), exits) = launch.run(&mut *self.target, |session| {
            compare::run(session, &mut role, &mut record.tally)
        })?;
        record.peak_bytes = exits.iter().map(|exit| exit.peak_bytes).max().unwrap_or(0);
        Ok(())
    }

    fn extra_run(
        &mut self,
        program: &Program,
        trial: Trial,
        budget: Budget,
        record: &mut Record,
    ) -> Result<(), Stop> {
        let seed = derive_seed(!self.options.seed, trial as u64);
        let mut launch =
            Launch { schedule: Schedule::Seeded(seed), ..Launch::new(program, &self.options) };
        let mut role = Role::Again(&record.tally.digests);
        match trial {
            Trial::Main | Trial::Replay | Trial::Plain => {}
            Trial::Threads => launch.schedule = Schedule::Threads,
            Trial::Failure => {
                launch.mishap = Some(mishap(seed, program, record));
                role = Role::Again(&[]);
            }
            Trial::Soak if program.body().is_empty() || record.tally.had_bad_index => return Ok(()),
            Trial::Soak => {
                let mut soak = Soak::new(program, budget);
                let is_profiled = program.steps() >= PROFILED_LOOP_STEPS
                    && self.options.extras == Extras::Sampled
                    && seed.is_multiple_of(PROFILED_ODDS)
                    && heap::is_measured();
                let (open, _) = launch.run(&mut *self.target, |session| {
                    let _profiler = is_profiled.then(|| Profiler::start(None));
                    soak.run(session, &|_| {})
                })?;
                record.steady_state = soak.steady_state.map(Ok).or(open.map(Err));
                return Ok(());
            }
        }
        let mut tally = Tally::default();
        match launch.run(&mut *self.target, |session| compare::run(session, &mut role, &mut tally))
        {
            Err(Stop::Halted) if launch.mishap.is_some() => Ok(()),
            Err(Stop::Finding(finding)) if trial == Trial::Threads => {
                Err(finding.note("seen on threads, so it may not show on every replay").into())
            }
            result => result.map(drop),
        }
    }

    /// The smallest program that can be found with the same kind of finding. A leak in a loop also
    /// gets the source lines that allocated it.
    pub fn shrink(&mut self, program: &Program, finding: &Finding) -> Case {
        let mut case = Case::new(program.clone(), finding.clone(), &self.options);
        if self.options.target == TargetKind::Torch {
            return finding.case.as_deref().cloned().unwrap_or(case);
        }
        let coverage = self.coverage.clone();
        // Any change to what an `expect` reads makes it fail, whatever made it fail at first.
        if finding.op(program) != Some(Op::Expect) {
            let start = Instant::now();
            // The last candidate that failed is the result, even if an interrupt ends the shrinking.
            crate::shrink::shrink(program, |candidate| {
                let in_time = start.elapsed() < MAX_SHRINK_TIME;
                let recurred = in_time.then(|| self.recurrence(candidate, finding)).flatten();
                recurred
                    .map(|found| (case.program, case.finding) = (candidate.clone(), found))
                    .is_some()
            });
        }
        if std::mem::take(&mut self.options.ill_shaped) {
            case.ill_shaped = case.program.validate().is_err()
                || self.recurrence(&case.program, finding).is_none();
            self.options.ill_shaped = true;
        }
        if case.finding.kind == Kind::Leak && !case.program.body().is_empty() {
            let sites = self.leak(&case.program, None, &|_| {}).measured.sites;
            case.finding.name_sites(&sites);
        }
        self.coverage = coverage;
        case
    }

    /// The finding of the same kind that a changed program shows in the same run, if it does.
    pub fn recurrence(&mut self, candidate: &Program, finding: &Finding) -> Option<Finding> {
        if !self.options.ill_shaped && candidate.validate().is_err() {
            return None;
        }
        if self.options.target == TargetKind::Torch {
            return self.verify(candidate).finding().filter(|it| it.kind == finding.kind).cloned();
        }
        let extras: &[_] = if finding.trial == Trial::Main { &[] } else { &[finding.trial] };
        // A short loop must be extended as far as the replay will extend it.
        let budget = match self.options.extras {
            Extras::Always => Budget::thorough(candidate),
            _ => Budget { steps: Budget::thorough(candidate).steps, ..Budget::brief(candidate) },
        };
        let Verdict::Fail(found) = self.run_trials(candidate, extras, budget).verdict else {
            return None;
        };
        (found.kind == finding.kind && found.op(candidate) != Some(Op::Expect)).then_some(*found)
    }

    /// Times a loop on a thread per rank. `progress` gets the steps done.
    pub fn bench(
        &mut self,
        program: &Program,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Timing, Verdict> {
        let launch = Launch { schedule: Schedule::Threads, ..Launch::new(program, &self.options) };
        match launch.run(&mut *self.target, |session| bench::run(session, progress)) {
            Ok((timing, _)) => Ok(timing),
            Err(Stop::Finding(finding)) if self.options.target == TargetKind::Torch => {
                Err(Verdict::Fail(Box::new(Finding { trial: Trial::Soak, ..*finding })))
            }
            Err(stop) => Err(self.blame(program, stop)),
        }
    }

    /// The verdict on a run without values. An index out of range is the program's mistake, but
    /// only values tell it from the target's, so the model now computes them as far as the run came.
    pub(crate) fn blame(&self, program: &Program, stop: Stop) -> Verdict {
        let Stop::Finding(finding) = &stop else { return stop.into() };
        let mut reached = program.clone();
        if let (Some(repeat), Some(step)) = (&mut reached.repeat, finding.step) {
            repeat.count = step + 1;
            reached.after.clear();
        }
        if reached.validate_for_evaluation().is_err() {
            return stop.into();
        }
        let mut model = Evaluator::new(&program.mesh);
        let mistake = reached
            .instructions(self.options.seed)
            .take_while(|_| !self.options.interrupt.is_raised())
            .find_map(|instruction| instruction.and_then(|each| model.apply(&each)).err());
        mistake.map_or_else(|| stop.into(), Verdict::Invalid)
    }
}

fn mishap(seed: u64, program: &Program, record: &Record) -> Mishap {
    let below = |stream, bound: u64| derive_seed(seed, stream) % bound.max(1);
    let manners = [Manner::Error, Manner::Panic, Manner::Leave];
    match manners.get(below(0, 5) as usize) {
        Some(&manner) => Mishap::Quit {
            rank: below(1, program.mesh.ranks() as u64) as usize,
            request: below(2, record.tally.instructions.min(REPLAYED_INSTRUCTIONS as u64)),
            manner,
        },
        None => Mishap::Memory { bytes: below(3, record.peak_bytes as u64) as usize },
    }
}
