//! A slice of `shardcheck leak`. It runs one loop for more and more steps, to find growth that is too
//! rare for a short run.

use std::time::{Duration, Instant};

use shardcheck_model::Program;
use shardcheck_report::Status;
use shardcheck_verify::contract::Capabilities;
use shardcheck_verify::finding::Replay;
use shardcheck_verify::program::generate;
use shardcheck_verify::seed::derive_seed;

use super::journal::Tally;
use super::slice::{CommandResult, HIGHEST_STATUS, Slice};
use super::triage::{self, Rerun};
use super::{Result, Task};
use crate::Source;

/// The first run has up to twice this many steps.
const FEWEST_STEPS: u64 = 256;
/// Each run has at most this many times the steps of the last, since start-up makes a short run a poor
/// forecast.
const MOST_GROWTH: f64 = 16.0;
/// A run is killed after this many times the slice's remaining time, plus the timeout.
const TIME_LIMIT_FACTOR: u32 = 4;

/// Picks a bundled workload or a random loop whose shapes repeat, so that it can run for any number of
/// steps.
fn choose(seed: u64, capabilities: &Capabilities) -> (String, Program) {
    let bundled = Source::bundled().flatten().map(|source| (source.name, source.program));
    let bundled = bundled.filter(|(_, program)| capabilities.language.lack(program).is_none());
    let mut options = generate::Options::suiting(capabilities);
    (options.kind, options.steps) = (Some(generate::Kind::Looping), Some(FEWEST_STEPS));
    options.valid_only = true;
    let random = (0..).map(|case| ("a random loop".to_owned(), options.seeded(seed, case)));
    let repeats = |(_, program): &(String, Program)| {
        program.repetition().is_some() && !program.body().is_empty()
    };
    let bundled: Vec<_> = bundled.filter(repeats).collect();
    let skipped = seed as usize % (2 * bundled.len()).max(1);
    bundled.into_iter().chain(random.filter(repeats)).nth(skipped).expect("there is no end of them")
}

pub fn soak(slice: &Slice<'_>) -> Result<Tally> {
    let mut tally = Tally::default();
    let (name, mut program) =
        choose(slice.seed, &slice.settings.options.open_target().capabilities());
    program.after.clear();
    let mut steps = FEWEST_STEPS + derive_seed(slice.seed, 0) % FEWEST_STEPS;
    let activity = Task::Soak.name();
    loop {
        program.repeat.iter_mut().for_each(|repeat| repeat.count = steps);
        let (start, limit) =
            (Instant::now(), TIME_LIMIT_FACTOR * slice.time_left() + slice.settings.timeout);
        let result = leak(slice, &program, limit)?;
        if let Some(crash) = result.exit.crash(HIGHEST_STATUS) {
            if !slice.journal.hit(&crash.cause, activity, 1) {
                let attempt =
                    |each: &Program| Ok(leak(slice, each, limit)?.exit.crash(HIGHEST_STATUS));
                let (program, crash) = triage::shrink_crash(slice, &program, crash, attempt);
                triage::file_program(
                    slice,
                    activity,
                    program,
                    slice.seed,
                    crash,
                    Rerun::Command(Replay::Leak),
                )?;
            }
            return Ok(tally);
        }
        let Some(report) = &result.report else { return Ok(tally) };
        let is_new =
            report.findings.iter().any(|each| !slice.journal.hit(&each.cause, activity, 1));
        // Try to shrink with `run`. If the growth is too rare for that to see, file the long program.
        if is_new
            && triage::shrink_by_command(slice, &shortened(&program), slice.seed, activity)?
                .is_none()
        {
            slice.file_findings(&result, activity)?;
        }
        // A random loop may turn invalid at a later step, which is no fault of the runtime's.
        let judged = report
            .checked
            .workloads
            .first()
            .filter(|each| matches!(each.verdict, Status::Pass | Status::Fail));
        let Some(workload) = judged else { return Ok(tally) };
        tally.executions += workload.measured.steps;
        tally.workload.insert(workload.clone()).name.clone_from(&name);
        let growth = slice.time_left().div_duration_f64(start.elapsed()).min(MOST_GROWTH);
        if workload.verdict == Status::Fail || growth < 2.0 {
            return Ok(tally);
        }
        steps = (steps as f64 * growth) as u64;
    }
}

fn shortened(program: &Program) -> Program {
    let mut program = program.clone();
    program.repeat.iter_mut().for_each(|repeat| repeat.count = 2);
    program
}

fn leak(slice: &Slice<'_>, program: &Program, limit: Duration) -> Result<CommandResult> {
    let file = slice.write_scratch("soak.shard", program.to_string())?;
    slice.run_shardcheck(
        &[vec!["leak".to_owned()], slice.flags(Task::Soak, slice.seed)].concat(),
        Some(&file),
        limit,
    )
}
