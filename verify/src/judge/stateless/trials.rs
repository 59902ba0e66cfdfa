//! The runs of one program: the first, and the extra ones.

use shardcheck_model::Program;
use shardcheck_report::growth::SteadyState;

use super::Stateless;
use crate::Extras;
use crate::contract::{Ending, InjectedFailure, Schedule};
use crate::finding::{Outcome, Trial, Verdict};
use crate::heap::{self, Profiler};
use crate::program::coverage::Coverage;
use crate::run::Context;
use crate::run::against_model::{self, REPLAYED_INSTRUCTIONS, Role, Tally};
use crate::run::{Launch, Stop};
use crate::seed::derive_seed;
use crate::soak::Soak;
use crate::soak::census::{Budget, CensusGauge};

/// Each extra run, and one in how many seeds gets it when they are sampled.
const EXTRAS: [(Trial, u64); 4] =
    [(Trial::Replay, 32), (Trial::Threads, 128), (Trial::Failure, 16), (Trial::Soak, 8)];
/// A loop this long is always checked for leaks.
const LONG_LOOP_STEPS: u64 = 64;
/// Of the leak checks of loops this long, one in `PROFILED_ODDS` runs under dhat.
const PROFILED_LOOP_STEPS: u64 = 1000;
const PROFILED_ODDS: u64 = 8;

/// What the first run of a program hands to the extra ones.
#[derive(Default)]
struct Record {
    tally: Tally,
    peak_bytes: usize,
    steady_state: Option<Result<SteadyState, String>>,
    visible_period: Option<u64>,
}

/// The extra runs that a program gets.
pub fn extras(program: &Program, context: Context<'_>) -> Vec<Trial> {
    let applies = |&(trial, _): &(Trial, u64)| match trial {
        Trial::Failure => context.capabilities.contains_failures,
        Trial::Soak => context.capabilities.has_census,
        _ => context.capabilities.repeats_exactly,
    };
    let is_long = |trial| trial == Trial::Soak && program.steps() >= LONG_LOOP_STEPS;
    let trials =
        EXTRAS.into_iter().filter(applies).filter(|&(trial, one_in)| match context.extras {
            Extras::Never => false,
            Extras::Sampled => {
                is_long(trial) || derive_seed(context.seed, trial as u64).is_multiple_of(one_in)
            }
            Extras::Always => true,
            Extras::AllButLeakCheck => trial != Trial::Soak,
        });
    trials.map(|(trial, _)| trial).collect()
}

impl Stateless<'_> {
    pub(super) fn run_trials(
        &self,
        program: &Program,
        extras: &[Trial],
        budget: Budget,
        coverage: &mut Coverage,
    ) -> Outcome {
        let mut record = Record::default();
        let keeps_digests =
            extras.iter().any(|trial| matches!(trial, Trial::Replay | Trial::Threads));
        let role = Role::First { coverage, keeps_digests };
        let result = self.first_run(program, role, &mut record).and_then(|()| {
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
        let Record { tally, steady_state, visible_period, .. } = record;
        Outcome { steady_state, visible_period, ..tally.outcome(verdict) }
    }

    fn first_run(
        &self,
        program: &Program,
        mut role: Role<'_>,
        record: &mut Record,
    ) -> Result<(), Stop> {
        let mut launch = Launch::new(program, self.0);
        if self.0.threads {
            launch.schedule = Schedule::Threads;
        }
        let ((), exits) =
            launch.run(|session| against_model::run(session, &mut role, &mut record.tally))?;
        record.peak_bytes = exits.iter().map(|exit| exit.peak_bytes).max().unwrap_or(0);
        Ok(())
    }

    fn extra_run(
        &self,
        program: &Program,
        trial: Trial,
        budget: Budget,
        record: &mut Record,
    ) -> Result<(), Stop> {
        let seed = derive_seed(!self.0.seed, trial as u64);
        let mut launch =
            Launch { schedule: Schedule::Seeded(seed), ..Launch::new(program, self.0) };
        let mut role = Role::Again(&record.tally.digests);
        match trial {
            Trial::Main | Trial::Replay | Trial::Plain => {}
            Trial::Threads => launch.schedule = Schedule::Threads,
            Trial::Failure => {
                launch.injected = Some(injected(seed, program, record));
                role = Role::Again(&[]);
            }
            Trial::Soak if program.body().is_empty() || record.tally.had_bad_index => return Ok(()),
            Trial::Soak => {
                let mut gauge = CensusGauge::new(program, budget);
                let is_profiled = program.steps() >= PROFILED_LOOP_STEPS
                    && self.0.extras == Extras::Sampled
                    && seed.is_multiple_of(PROFILED_ODDS)
                    && self.0.capabilities.heap_sources.is_some()
                    && heap::is_measured();
                let (open, _) = launch.run(|session| {
                    let _profiler = is_profiled.then(|| Profiler::start(None));
                    Soak::new(program).run_whole(session, &mut gauge, &|_| {})
                })?;
                record.steady_state = gauge.steady_state.map(Ok).or(open.map(Err));
                record.visible_period = gauge.history.visible_period();
                return Ok(());
            }
        }
        let mut tally = Tally::default();
        match launch.run(|session| against_model::run(session, &mut role, &mut tally)) {
            Err(Stop::Halted) if launch.injected.is_some() => Ok(()),
            Err(Stop::Finding(finding)) if trial == Trial::Threads => {
                Err(finding.note("seen on threads, so it may not show on every replay").into())
            }
            result => result.map(drop),
        }
    }
}

fn injected(seed: u64, program: &Program, record: &Record) -> InjectedFailure {
    let below = |stream, bound: u64| derive_seed(seed, stream) % bound.max(1);
    let endings = [Ending::Error, Ending::Panic, Ending::Leave];
    match endings.get(below(0, 5) as usize) {
        Some(&ending) => InjectedFailure::Quit {
            rank: below(1, program.mesh.ranks() as u64) as usize,
            request: below(2, record.tally.instructions.min(REPLAYED_INSTRUCTIONS as u64)),
            ending,
        },
        None => InjectedFailure::Memory { bytes: below(3, record.peak_bytes as u64) as usize },
    }
}
