//! Every op of PyTorch's op database on DTensors, against the same call on plain tensors.
//!
//! A sample of the database becomes a case: a Python expression, its tensors and their placements. A case
//! needs only torch, so the same one runs on simulated ranks, on real ones, and on another version.

pub(crate) mod case;
mod choose;
pub(crate) mod database;
mod given;
mod repro;
mod results;
pub(crate) mod runner;
mod shrink;
pub(crate) mod sweep;
pub(crate) mod triage;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardcheck_report::base::interrupt::Interrupt;
use shardcheck_report::base::text::{shell_word, shortened, some_of};
use shardcheck_report::{Known, ReportError, ReportedFinding, SavedCase, Status};

use self::case::Case;
use self::database::Database;
pub use self::results::{Cases, Cell, Input, Ops, OpsResults, Report, Row};
use self::runner::{Halt, Outcome, Runner};
use self::sweep::{Examined, Finished, Sweep};
use self::triage::{Found, Triage};
use crate::target::Torch;
use crate::target::interpreter::Interpreter;

/// How long `ops` and `upgrade` run without `--time`.
pub const DEFAULT_TIME: Duration = Duration::from_secs(600);

/// What a sweep is to do.
#[derive(Clone, Debug)]
pub struct SweepSettings {
    /// The PyTorch under test.
    pub torch: Torch,
    /// The folder for findings.
    pub out: PathBuf,
    /// The ops to check, by their names in the op database or the last parts of those. Empty means all
    /// ops.
    pub names: Vec<String>,
    /// Files of single cases to run instead, such as a finding's `case.toml`.
    pub files: Vec<PathBuf>,
    /// The sweep starts no case after this long.
    pub time: Option<Duration>,
    /// The most cases of each op.
    pub cases: Option<u64>,
    /// The seed that decides each op's cases.
    pub seed: u64,
    /// How many cases run at once.
    pub jobs: usize,
    /// The causes of findings that do not fail the sweep.
    pub known: Known,
    /// Findings of an earlier run on this PyTorch. A fault that shows again reuses their case instead
    /// of being shrunk again.
    pub recalled: Vec<ReportedFinding>,
    /// Ends the sweep early, with the verdict "unchecked".
    pub interrupt: Interrupt,
}

/// Why a sweep cannot start.
#[derive(Debug, thiserror::Error)]
pub enum OpsError {
    /// The Python, its PyTorch or its op database cannot be used.
    #[error("{0}")]
    Unusable(String),
    /// An op's name, a case's file or an audit's folder is not valid.
    #[error("{0}")]
    Invalid(String),
    /// A report or a finding cannot be read or written.
    #[error(transparent)]
    Report(#[from] ReportError),
}

/// What happens in a sweep, as it happens.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// This many cases have run.
    Progress(u64),
    /// A finding was saved. More ops may yet show it.
    Found(&'a ReportedFinding),
}

/// Runs a sweep and saves each finding. The caller saves the report.
pub fn run(
    settings: &SweepSettings,
    listen: &(dyn Fn(Event<'_>) + Sync),
) -> Result<Report, OpsError> {
    let start = Instant::now();
    let cases: Vec<_> =
        settings.files.iter().map(|path| given::read(path)).collect::<Result<_, _>>()?;
    let interpreter = &Arc::new(Interpreter::start(&settings.torch).map_err(OpsError::Unusable)?);
    let (triage, mut report) = (&Triage::recalling(&settings.recalled), Report::default());
    report.target = Some(interpreter.version.clone());
    let filed = |found: &Found| filed(found, &settings.torch, &settings.known, &settings.out);
    let announce = &|found: &Found| {
        let filed = filed(found);
        // The finding is saved again at the end, and an error is reported then.
        _ = filed.save();
        listen(Event::Found(&filed));
    };
    let examiner = || {
        let mut runner = Runner::new(interpreter, &settings.interrupt);
        move |op: &str, case: &Case| -> Result<Examined, Halt> {
            let mut outcome = triage.examine(&mut runner, op, case)?;
            let Outcome::Wrong(wrong) = &mut outcome else { return Ok((outcome, Duration::ZERO)) };
            let start = Instant::now();
            let found = triage.file(&mut runner, (op, case, wrong), |_| true, announce)?;
            if let Some(needed) = found.as_ref().map(|found| found.case.inputs()) {
                wrong.needless = [Input::Bfloat16, Input::Int64, Input::TwoAxes].into();
                wrong.needless.retain(|input| !needed.contains(input));
            }
            Ok((found.map_or(Outcome::Unjudged, |_| outcome), start.elapsed()))
        }
    };
    if cases.is_empty() {
        let database = Database::new(interpreter, &settings.interrupt);
        let names = chosen(database.names().map_err(OpsError::Unusable)?, &settings.names)?;
        let progress = |cases| listen(Event::Progress(cases));
        let mut sweep = Sweep::new(database, &settings.interrupt, names, |_| false);
        (sweep.seed, sweep.progress) = (settings.seed, &progress);
        sweep.deadline = settings.time.and_then(|time| start.checked_add(time));
        sweep.most_cases = settings.cases.unwrap_or(u64::MAX);
        sweep.run(settings.jobs, examiner);
        add_sweep(&mut report, sweep.finish(triage.unconfirmed()), !settings.names.is_empty());
    }
    let mut runner = Runner::new(interpreter, &settings.interrupt);
    for (path, case) in settings.files.iter().zip(&cases) {
        if let Err(halt) = given::run(&mut report, &mut runner, triage, (path, case), announce) {
            report.add_problem(Status::Unchecked, halt);
            break;
        }
    }
    if report.programs == 0 && report.refused > 0 && report.results.ops.is_none() {
        report.add_problem(Status::Unchecked, "PyTorch refused every given case");
    }
    for found in triage.found() {
        report.save_finding(filed(&found));
    }
    Ok(report)
}

fn add_sweep(report: &mut Report, (ops, refusals, halt): Finished, is_by_name: bool) {
    refusals.iter().for_each(|(reason, &cases)| report.add_refusals(reason, cases));
    // An op that the user named must not pass when none of its cases could be checked.
    let is_due = |row: &&Row| !row.is_checked() && (ops.checked == 0 || is_by_name);
    let unchecked: Vec<_> = ops.table.iter().filter(is_due).collect();
    let lack = unchecked.first().map(|Row { name, note, .. }| {
        let names: Vec<_> = unchecked.iter().map(|row| row.name.clone()).collect();
        let reason = note.as_deref().unwrap_or("the time ran out");
        format!("no case of {} was checked; {name}: {reason}", some_of(&names))
    });
    halt.or(lack).into_iter().for_each(|problem| report.add_problem(Status::Unchecked, problem));
    (report.programs, report.results.ops) = (ops.cases.checked(), Some(ops));
}

/// A confirmed fault as a finding of the report, with its folder under `out` and its replay command.
pub(crate) fn filed(found: &Found, torch: &Torch, known: &Known, out: &Path) -> ReportedFinding {
    let (finding, program) = (&found.finding, found.case.to_string());
    let path = ReportedFinding::free_path(out, &finding.cause, "case.toml", program.as_bytes());
    let replay = format!("shardcheck ops --case {}{}", shell_word(&path), torch.flags());
    let (ops, repro) = (found.ops.clone(), Some(found.repro.clone()));
    // A case's file starts with its call.
    let case =
        SavedCase { program, statements: 1, line: Some(1), ops, repro, ..SavedCase::default() };
    let filed =
        ReportedFinding::new(finding.key.clone(), &finding.message, &finding.notes, path, replay);
    ReportedFinding { known: finding.is_listed(known), hits: found.hits, case: Some(case), ..filed }
}

/// The ops that the user's words name. `max` means all its variants, and `mse_loss` or
/// `torch.nn.functional.mse_loss` means `nn.functional.mse_loss`.
fn chosen(all: Vec<String>, wanted: &[String]) -> Result<Vec<String>, OpsError> {
    let is_named = |name: &str, word: &str| format!("{name}.").starts_with(&format!("{word}."));
    let mut names = Vec::new();
    for word in wanted
        .iter()
        .map(|word| word.trim().trim_start_matches("torch.").trim_start_matches("Tensor."))
    {
        let word = word.strip_prefix("F.").unwrap_or(word);
        let matching = |holds: &dyn Fn(&str) -> bool| -> Vec<_> {
            all.iter().filter(|name| holds(name)).cloned().collect()
        };
        let mut found = matching(&|name| is_named(name.trim_start_matches("torch."), word));
        if found.is_empty() {
            found = matching(&|name| format!("{name}.").contains(&format!(".{word}.")));
        }
        if found.is_empty() {
            let nearest = all.iter().max_by_key(|name| {
                let likeness = name
                    .split('.')
                    .map(|part| strsim::jaro_winkler(part, &shortened(word)))
                    .fold(0.0, f64::max);
                (likeness * 1e6) as u64
            });
            let hint = nearest.map(|name| format!("; the nearest is {name}")).unwrap_or_default();
            return Err(OpsError::Invalid(format!(
                "PyTorch's op database has no {}{hint}",
                shortened(word)
            )));
        }
        found.retain(|name| !names.contains(name));
        names.extend(found);
    }
    Ok(if wanted.is_empty() { all } else { names })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_taken_as_people_write_them() {
        let all = [
            "max.binary",
            "max.reduction_no_dim",
            "maximum",
            "masked.sum",
            "sum",
            "nn.functional.mse_loss",
        ];
        let chosen = |words: &[&str]| {
            let words: Vec<_> = words.iter().map(|&word| word.to_owned()).collect();
            chosen(all.map(str::to_owned).into(), &words).map_err(|error| error.to_string())
        };
        assert_eq!(chosen(&[]).unwrap(), all);
        assert_eq!(chosen(&["torch.max", "max.binary", "sum"]).unwrap(), [all[0], all[1], all[4]]);
        for word in ["mse_loss", "F.mse_loss", "torch.nn.functional.mse_loss", "nn.functional"] {
            assert_eq!(chosen(&[word]).unwrap(), [all[5]]);
        }
        assert!(chosen(&["mseloss"]).unwrap_err().ends_with("nearest is nn.functional.mse_loss"));
    }
}
