//! Drives the libFuzzer targets, and keeps their corpus.

use std::collections::BTreeSet;
use std::fs;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustc_hash::FxHasher;
use shardcheck_report::ReportError;
use shardcheck_report::base::files::replace;
use shardcheck_verify::program::file_text;
use shardcheck_verify::program::generate::{self, Kind};

use super::child::{self, ChildExit, End, number_after};
use super::harness::{self, SUSPECTS_VARIABLE, TALLY_VARIABLE};
use super::journal::Tally;
use super::slice::Slice;
use super::target::{EXPORTS, FuzzTarget, SUSPECTS, files};
use super::{Report, Result, Task, merge, triage};

/// The extra time that libFuzzer gets, since it runs its whole corpus before it looks at the clock. It
/// has its own limit on each input.
const CORPUS_TIME: Duration = Duration::from_secs(3600);
const FUZZING_FLAGS: [&str; 5] = [
    // A program uses some hundred bytes, which libFuzzer would take hours to grow its inputs to.
    "-len_control=0",
    "-max_len=1024",
    // Favour fast inputs. Long loops hit the most edge counters, and would otherwise get most of the
    // time.
    "-entropic_scale_per_exec_time=1",
    "-print_final_stats=1",
    "-print_funcs=0",
];
/// How many generated programs seed the parser's corpus. Their hash also identifies the generator's
/// version.
const SAMPLE_PROGRAMS: u64 = 200;
/// More seeds for the parser, with the Python syntax that generated programs lack.
const TYPED_PROGRAMS: [&str; 2] = [
    include_str!("../../tests/regressions/as-typed.shard"),
    include_str!("../../tests/regressions/typed-expressions.shard"),
];

/// Whether the file is named after a hash or a seed, as libFuzzer's and ours are. Others are the user's.
fn is_generated(path: &Path) -> bool {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    stem.len() >= 16 && stem.chars().all(|digit| digit.is_ascii_hexdigit())
        || stem.parse::<u64>().is_ok() && path.is_dir()
}

fn make_folder(path: PathBuf) -> Result<PathBuf> {
    fs::create_dir_all(&path).map_err(ReportError::writing(&path))?;
    Ok(path)
}

fn digest(contents: impl Hash) -> String {
    let mut hasher = FxHasher::default();
    contents.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

fn sample_programs() -> impl Iterator<Item = String> {
    (0..SAMPLE_PROGRAMS).map(|case| generate::from_seed(0, case).to_string())
}

/// Fuzzes for the slice's time, starting again after every crash.
pub fn fuzz(slice: &Slice<'_>, target: FuzzTarget) -> Result<Tally> {
    let out = &slice.settings.out;
    let corpus = make_folder(target.corpus(out))?;
    if target == FuzzTarget::Parser && target.inputs(out).is_empty() {
        let seed = |text: String| replace(&corpus.join(digest(&text)), text.as_bytes());
        let mut texts = sample_programs().chain(TYPED_PROGRAMS.map(str::to_owned));
        texts.try_for_each(seed).map_err(ReportError::writing(&corpus))?;
    }
    let (mut tally, tally_file) = (Tally::default(), slice.scratch("tally.json"));
    for round in 0.. {
        let (start, left) = (Instant::now(), slice.time_left());
        let mut flags = vec![
            format!("-seed={}", slice.seed + round),
            format!("-max_total_time={:.0}", left.as_secs_f64().max(1.0)),
        ];
        flags.extend(FUZZING_FLAGS.map(str::to_owned));
        let Some(exit) = run_libfuzzer(slice, target, &flags, &[&corpus], left, Some(&tally_file))?
        else {
            break;
        };
        tally.executions += number_after(&exit.log, "stat::number_of_executed_units:").unwrap_or(0);
        let at_start = exit.log.lines().find(|line| line.contains("INITED")).unwrap_or_default();
        for (at, log) in [(start, at_start), (Instant::now(), &exit.log)] {
            // A sanitizer's build has other edges.
            let edges = number_after(log, " cov: ").filter(|_| slice.sanitized_fuzzers().is_none());
            tally.edges.extend(edges.map(|edges| (at, edges)));
        }
        if let Some(programs) =
            Report::open(&tally_file).ok().and_then(|report| report.results.checked.random)
        {
            merge::add_programs(&mut tally.programs, &programs);
            for (cause, hits) in programs.hits {
                // The first program of each cause was counted when it was examined.
                slice.journal.hit(&cause, target.name(), hits.saturating_sub(1));
            }
            _ = fs::remove_file(&tally_file);
        }
        if exit.code() == Some(0) || slice.time_left().is_zero() {
            break;
        }
    }
    tally.corpus = Some(target.inputs(out).len() as u64);
    Ok(tally)
}

/// Runs libFuzzer, and examines the inputs that failed. If the target died without leaving one, the
/// task is given up and the result is `None`.
fn run_libfuzzer(
    slice: &Slice<'_>,
    target: FuzzTarget,
    flags: &[String],
    folders: &[&Path],
    time: Duration,
    tally_file: Option<&Path>,
) -> Result<Option<ChildExit>> {
    let settings = slice.settings;
    // Each slice has its own folder for failing inputs, so that parallel slices do not examine each
    // other's.
    let suspects = make_folder(target.suspects(&settings.out).join(slice.seed.to_string()))?;
    let mut command = slice.fuzzer_command(target, &suspects);
    command.args(flags).args(folders.iter().map(|folder| Path::new(".").join(folder)));
    command.env(SUSPECTS_VARIABLE, &suspects).envs(tally_file.map(|file| (TALLY_VARIABLE, file)));
    let exit = child::supervise(settings, &mut command, time + CORPUS_TIME)?;
    let has_suspects = !files(&suspects).is_empty();
    examine_suspects(slice, target, &suspects, Some(&exit))?;
    if has_suspects || exit.code() == Some(0) || exit.end == End::Interrupted {
        return Ok(Some(exit));
    }
    slice.journal.give_up(
        Task::Fuzz(target),
        &format!("the fuzz target died, and no input is to blame:\n{}", exit.last_lines()),
    );
    Ok(None)
}

/// Examines the failing inputs in a folder. Each is deleted only once its finding is saved.
fn examine_suspects(
    slice: &Slice<'_>,
    target: FuzzTarget,
    folder: &Path,
    exit: Option<&ChildExit>,
) -> Result<()> {
    for file in files(folder) {
        triage::examine(slice, target, &file, exit.and_then(|exit| exit.crash(0)))?;
        if slice.is_interrupted() {
            return Ok(());
        }
        fs::remove_file(&file).map_err(ReportError::writing(&file))?;
    }
    _ = fs::remove_dir(folder);
    Ok(())
}

/// Examines the failing inputs that killed runs left, drops the inputs that add no coverage, and
/// exports the rest as programs. Gives the size of the corpus.
pub fn minimize_corpus(slice: &Slice<'_>, target: FuzzTarget) -> Result<u64> {
    let out = &slice.settings.out;
    for folder in files(&target.suspects(out)).into_iter().filter(|folder| is_generated(folder)) {
        examine_suspects(slice, target, &folder, None)?;
    }
    let (corpus, needed) =
        (make_folder(target.corpus(out))?, make_folder(slice.scratch("needed"))?);
    let flags = ["-merge=1".to_owned()];
    let exit = run_libfuzzer(slice, target, &flags, &[&needed, &corpus], Duration::ZERO, None)?;
    if exit.is_some_and(|exit| exit.code() == Some(0)) {
        let contents = |folder| {
            files(folder).into_iter().filter_map(|file| Some((fs::read(&file).ok()?, file)))
        };
        let needed: BTreeSet<_> = contents(&needed).map(|(bytes, _)| bytes).collect();
        contents(&corpus)
            .filter(|(bytes, file)| is_generated(file) && !needed.contains(bytes))
            .for_each(|(_, file)| _ = fs::remove_file(file));
    }
    _ = fs::remove_dir(target.suspects(out)).and_then(|()| fs::remove_dir(out.join(SUSPECTS)));
    if let Some(kind) = target.kind() {
        export(out, target, kind, slice.generator())
            .map_err(ReportError::writing(&out.join(EXPORTS)))?;
    }
    Ok(target.inputs(out).len() as u64)
}

/// Writes the corpus as `.shard` files, into a folder for this version of the generator. Other
/// versions' folders stay.
fn export(
    out: &Path,
    target: FuzzTarget,
    kind: Kind,
    mut options: generate::Options,
) -> std::io::Result<()> {
    let generator = digest(sample_programs().collect::<String>());
    let folder = out.join(EXPORTS).join(generator).join(target.name());
    let mut outdated = BTreeSet::from_iter(files(&folder));
    for input in target.inputs(out) {
        let (program, _) = harness::decode(&mut options, kind, &fs::read(input)?);
        let text = file_text(&program, true);
        let file = folder.join(format!("{}.shard", digest(&text)));
        if !outdated.remove(&file) {
            replace(&file, text.as_bytes())?;
        }
    }
    outdated.iter().filter(|file| is_generated(file)).try_for_each(fs::remove_file)
}
