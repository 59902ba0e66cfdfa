//! From an input that a fuzz target failed on to a shrunk, saved finding.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use shardcheck_model::Program;
use shardcheck_report::base::files::DRAFT_SUFFIX;
use shardcheck_report::base::text::shell_word;
use shardcheck_report::{Key, Kind, ReportError, ReportedFinding};
use shardcheck_verify::finding::{Case, Finding, Replay};
use shardcheck_verify::program::{file_text, shrink};

use super::child::{self, Crash};
use super::harness::{self, FAULT_VARIABLE, FINDING_MARK, TEXT_SEED_VARIABLE};
use super::slice::{CommandResult, HIGHEST_STATUS, Slice};
use super::target::FuzzTarget;
use super::{Result, Task};

/// Shrinking may take this many timeouts: each candidate needs a process, and one that hangs takes a
/// whole timeout.
const SHRINK_TIMEOUTS: u32 = 3;
const SHORTEST_SHRINK_TIME: Duration = Duration::from_secs(30);
/// What `shardcheck run` may take beyond the timeout, for its extra runs and its own shrinking.
const RUN_ALLOWANCE: Duration = Duration::from_secs(30);

/// What shows a program's crash again.
#[derive(Clone, Copy)]
pub enum Rerun {
    Command(Replay),
    Fuzzer(FuzzTarget),
}

/// Confirms, shrinks and files one failing input. `seen` is how the process that wrote the file died,
/// if it did.
pub fn examine(
    slice: &Slice<'_>,
    target: FuzzTarget,
    file: &Path,
    seen: Option<Crash>,
) -> Result<()> {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let oracle = name.strip_prefix(FINDING_MARK);
    // libFuzzer also leaves notes on inputs that were merely slow.
    if name.starts_with("slow-unit-") || name.ends_with(DRAFT_SUFFIX) {
        return Ok(());
    }
    // An input of the corpus that now fails would end every run at its start.
    if let Some((_, hash)) = name.rsplit_once('-').filter(|_| oracle.is_none()) {
        _ = fs::remove_file(target.corpus(&slice.settings.out).join(hash));
    }
    let seen = seen.filter(|_| oracle.is_none());
    let cause = oracle.or(seen.as_ref().map(|seen| seen.cause.as_str()));
    if cause.is_some_and(|cause| slice.journal.hit(cause, target.name(), 1)) {
        return Ok(());
    }
    let input = fs::read(file).map_err(ReportError::writing(file))?;
    let unrepeatable = || {
        let message = "a fuzz target failed on it".to_owned();
        let fallback = Crash {
            cause: cause.unwrap_or("crash-abort").to_owned(),
            message,
            evidence: Vec::new(),
        };
        let mut crash = seen.clone().unwrap_or(fallback);
        crash.evidence.push("it did not fail again when it was run alone".to_owned());
        crash
    };
    let Some(kind) = target.kind() else {
        let crash = run_alone(slice, target, &input, None)?.unwrap_or_else(unrepeatable);
        let replay = |path: &str| fuzzer_replay(slice, target, path);
        return file_bytes(slice, target.name(), &input, crash, replay);
    };
    let (program, seed) = harness::decode(&mut slice.generator(), kind, &input);
    if let Some(unshrunk) = oracle
        && let Some(cause) = shrink_by_command(slice, &program, seed, target.name())?
    {
        slice.journal.alias(unshrunk, cause);
        return Ok(());
    }
    let attempt =
        |program: &Program| run_alone(slice, target, program.to_string().as_bytes(), Some(seed));
    let (program, crash) = match attempt(&program)? {
        Some(crash) if slice.journal.hit(&crash.cause, target.name(), 1) => return Ok(()),
        Some(crash) => shrink_crash(slice, &program, crash, attempt),
        None => (program, unrepeatable()),
    };
    // A crash that only the fuzz target's sanitizer or assertions show must be replayed with that
    // target.
    let by_command = run_command(slice, &program, seed)?.exit.crash(0).is_some();
    let rerun = if by_command { Rerun::Command(Replay::Run) } else { Rerun::Fuzzer(target) };
    file_program(slice, target.name(), program, seed, crash, rerun)
}

fn run_command(slice: &Slice<'_>, program: &Program, seed: u64) -> Result<CommandResult> {
    let file = slice.write_scratch("suspect.shard", file_text(program, true))?;
    let arguments = [vec!["run".to_owned()], slice.flags(Task::Random, seed)].concat();
    slice.run_shardcheck(&arguments, Some(&file), slice.settings.timeout + RUN_ALLOWANCE)
}

/// Has `shardcheck run` find and shrink what is wrong, and gives the cause if it did.
pub fn shrink_by_command(
    slice: &Slice<'_>,
    program: &Program,
    seed: u64,
    activity: &str,
) -> Result<Option<String>> {
    let result = run_command(slice, program, seed)?;
    if result.exit.crash(HIGHEST_STATUS).is_some() {
        Ok(None)
    } else {
        slice.file_findings(&result, activity)
    }
}

/// Runs the fuzz target on one input, and says how it died. With a seed, the input is a program's text.
pub fn run_alone(
    slice: &Slice<'_>,
    target: FuzzTarget,
    input: &[u8],
    seed: Option<u64>,
) -> Result<Option<Crash>> {
    let (settings, file) = (slice.settings, slice.write_scratch("candidate", input)?);
    let mut command = slice.fuzzer_command(target, &slice.scratch(""));
    command
        .arg(Path::new(".").join(file))
        .envs(seed.map(|seed| (TEXT_SEED_VARIABLE, seed.to_string())));
    Ok(child::supervise(settings, &mut command, 2 * settings.timeout)?.crash(0))
}

/// The smallest program found in time whose process dies in the same way.
pub fn shrink_crash(
    slice: &Slice<'_>,
    program: &Program,
    mut crash: Crash,
    attempt: impl Fn(&Program) -> Result<Option<Crash>>,
) -> (Program, Crash) {
    let deadline =
        Instant::now() + (SHRINK_TIMEOUTS * slice.settings.timeout).max(SHORTEST_SHRINK_TIME);
    let program = shrink::shrink(program, |candidate| {
        let in_time = Instant::now() < deadline && !slice.is_interrupted();
        let again = in_time.then(|| attempt(candidate).ok()?).flatten();
        again.filter(|again| again.cause == crash.cause).map(|again| crash = again).is_some()
    });
    (program, crash)
}

/// Files a crash together with the program that causes it.
pub fn file_program(
    slice: &Slice<'_>,
    activity: &str,
    program: Program,
    seed: u64,
    Crash { cause, message, evidence }: Crash,
    rerun: Rerun,
) -> Result<()> {
    // An interrupted process says nothing about its input.
    if slice.is_interrupted() {
        return Ok(());
    }
    let mut finding = *Finding::new(Kind::Crash, message);
    (finding.key.cause, finding.notes) = (cause.clone(), evidence);
    let case = Case { program, finding, seed, ill_shaped: true, repro: None, measured: None };
    slice.journal.file(&cause, activity, 1, |out| {
        let replay = if let Rerun::Command(replay) = rerun { replay } else { Replay::Run };
        let mut filed = slice.settings.options.file(&case, replay, out);
        if let Rerun::Fuzzer(target) = rerun {
            let command = fuzzer_replay(slice, target, &shell_word(&filed.path));
            filed.replay = format!("{TEXT_SEED_VARIABLE}={seed} {command}");
        }
        filed.save().map(|()| filed)
    })
}

/// Files a crash that has no program. `replay` gets the path of the saved bytes, quoted.
pub fn file_bytes(
    slice: &Slice<'_>,
    activity: &str,
    bytes: &[u8],
    Crash { cause, message, evidence }: Crash,
    replay: impl FnOnce(&str) -> String,
) -> Result<()> {
    if slice.is_interrupted() {
        return Ok(());
    }
    let key = Key { cause: cause.clone(), ..Key::new(Kind::Crash) };
    slice.journal.file(&cause, activity, 1, |out| {
        let path = ReportedFinding::free_path(out, &cause, "input.bin", bytes);
        let replay = replay(&shell_word(&path));
        let filed = ReportedFinding::new(key, &message, &evidence, path, replay);
        filed.save_bytes(bytes).map(|()| filed)
    })
}

fn fuzzer_replay(slice: &Slice<'_>, target: FuzzTarget, path: &str) -> String {
    let fault =
        slice.settings.options.fault.map(|fault| format!("{FAULT_VARIABLE}={} ", fault.name()));
    let folder = slice.settings.fuzzers.as_ref().filter(|_| slice.settings.options.own.is_some());
    let command = match folder {
        Some(folder) => shell_word(&folder.join(target.name()).to_string_lossy()),
        None => format!("ci/fuzz {}", target.name()),
    };
    format!("{}{command} {path}", fault.unwrap_or_default())
}
