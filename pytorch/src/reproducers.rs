//! Writes an `issue.md` and a `repro.py` for each catalogued bug that a PyTorch has. It files nothing.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use shardcheck_model::Program;
use shardcheck_report::base::interrupt::Interrupt;
use shardcheck_report::catalogue::{self, Entry};
use shardcheck_report::{Kind, Known, ReportedFinding, Status};
use shardcheck_verify::finding::{Replay, Verdict};
use shardcheck_verify::results::FileResult;
use shardcheck_verify::{Extras, Settings, Verifier};

use crate::Torch;
use crate::ops::case::Case;
use crate::ops::runner::{Halt, Outcome, Runner};
use crate::ops::{self, Event, OpsError, Report, triage};
use crate::parallel::in_parallel;
use crate::upgrade::installation::Installation;

/// Which bugs to write up, and where.
#[derive(Clone, Debug)]
pub struct ReproducerSettings {
    /// The PyTorch under test.
    pub torch: Torch,
    /// The folder in which each bug gets a folder of its name.
    pub out: PathBuf,
    /// The names of the catalogue's entries. Empty means all that have no upstream report.
    pub names: Vec<String>,
    /// How many entries run at once.
    pub jobs: usize,
    /// Ends the work early, with the verdict "unchecked".
    pub interrupt: Interrupt,
}

fn chosen(names: &[String]) -> Result<Vec<&'static Entry>, OpsError> {
    let all = catalogue::entries().iter();
    let named = |name: &String| {
        let unknown = || OpsError::Invalid(format!("the catalogue has no fault named {name}"));
        all.clone().find(|entry| entry.name == name).ok_or_else(unknown)
    };
    if names.is_empty() {
        Ok(all.filter(|entry| entry.upstream.is_none()).collect())
    } else {
        names.iter().map(named).collect()
    }
}

/// Runs the entries and saves their files. Each bug is a known finding of the report, which the caller saves.
pub fn run(
    settings: &ReproducerSettings,
    listen: &(dyn Fn(Event<'_>) + Sync),
) -> Result<Report, OpsError> {
    let entries = chosen(&settings.names)?;
    let installation = &Installation::start(&settings.torch, &settings.interrupt)?;
    let report = Mutex::new(Report::default());
    let (_, halt) = in_parallel(settings.jobs, &settings.interrupt, entries.into_iter(), || {
        |entry: &'static Entry| {
            let shown = match &entry.program {
                Some(text) => run_program(text, settings, installation),
                None => run_case(entry.text, settings, installation),
            }?;
            let report = &mut report.lock().unwrap_or_else(PoisonError::into_inner);
            add(report, entry, shown, settings, &installation.interpreter.release);
            listen(Event::Progress(report.programs));
            Ok(true)
        }
    });
    let mut report = report.into_inner().unwrap_or_else(PoisonError::into_inner);
    halt.into_iter().for_each(|halt| report.add_problem(Status::Unchecked, halt));
    report.target = Some(installation.interpreter.version.clone());
    report.given.files.sort_by(|a, b| a.name.cmp(&b.name));
    report.findings.sort_by(|a, b| a.path.cmp(&b.path));
    let written = report.findings.len();
    report.notes.push(format!(
        "{written} of the faults now have an issue.md and a repro.py in {}",
        settings.out.display()
    ));
    Ok(report)
}

/// What an entry's input does on this PyTorch.
enum Shown {
    Right,
    Refused(String),
    Unchecked(String),
    Wrong(Box<ReportedFinding>),
}

fn run_program(
    text: &str,
    settings: &ReproducerSettings,
    installation: &Installation,
) -> Result<Shown, Halt> {
    let program = Program::parse(text).map_err(|mistake| mistake.message)?;
    // Each entry gets a verifier of its own, so that none is filed under another's cause.
    let thorough = Settings { extras: Extras::Always, ..installation.settings.clone() };
    let mut verifier = Verifier::with_target(installation.target.clone(), thorough);
    Ok(match verifier.verify(&program).verdict {
        Verdict::Pass => Shown::Right,
        Verdict::Refused(reason) => Shown::Refused(reason),
        Verdict::Fail(finding) => {
            let case = verifier.shrink(&program, &finding);
            let flags = settings.torch.replay_flags(&case.finding);
            Shown::Wrong(Box::new(case.filed("shardcheck", Replay::Run, &flags, &settings.out)))
        }
        other => Shown::Unchecked(other.to_string()),
    })
}

fn run_case(
    text: &str,
    settings: &ReproducerSettings,
    installation: &Installation,
) -> Result<Shown, Halt> {
    let (case, mut runner) =
        (Case::parse(text)?, Runner::new(&installation.interpreter, &settings.interrupt));
    Ok(match runner.fresh(&case)? {
        Outcome::Right => Shown::Right,
        Outcome::Refused(refusal) => Shown::Refused(refusal.reason),
        Outcome::Invalid(reason) => Shown::Unchecked(reason),
        Outcome::Unjudged => Shown::Unchecked("it is too slow for a verdict".to_owned()),
        Outcome::Wrong(wrong) => match triage::confirmed(&runner, case.op(), &case, &wrong)? {
            Some((_, found)) => Shown::Wrong(Box::new(ops::filed(
                &found,
                &settings.torch,
                &Known::default(),
                &settings.out,
            ))),
            None => Shown::Unchecked("its script does not fail".to_owned()),
        },
    })
}

fn add(
    report: &mut Report,
    entry: &Entry,
    shown: Shown,
    settings: &ReproducerSettings,
    release: &str,
) {
    let mut file = FileResult {
        name: entry.name.to_owned(),
        verdict: Status::Unchecked,
        ..FileResult::default()
    };
    let mut problem = None;
    match shown {
        Shown::Right => file.verdict = Status::Pass,
        Shown::Refused(reason) => file.refusal = Some(reason),
        Shown::Unchecked(reason) => problem = Some(reason),
        // An error on all ranks, in place of a silent fault, is as good as a refusal.
        Shown::Wrong(finding) if finding.kind == Kind::Crash && entry.kind != Kind::Crash => {
            file.refusal = Some(finding.cause.clone());
        }
        Shown::Wrong(finding) => match (catalogue::of(&finding, release), &finding.case) {
            (Some(found), Some(case)) if found.name == entry.name && case.repro.is_some() => {
                let file_name = finding.path.rsplit('/').next().unwrap_or_default();
                let path = ReportedFinding::free_path(
                    &settings.out,
                    entry.name,
                    file_name,
                    case.program.as_bytes(),
                );
                (file.verdict, file.kind, file.cause) =
                    (Status::Fail, Some(finding.kind), Some(finding.cause.clone()));
                report.save_finding(ReportedFinding { known: true, ..finding.moved_to(path) });
            }
            _ => {
                problem = Some(format!(
                    "it shows {}, which is not recognized as this fault",
                    finding.cause
                ))
            }
        },
    }
    problem.into_iter().for_each(|reason| {
        report.add_problem(Status::Unchecked, format!("{}: {reason}", entry.name))
    });
    report.programs += 1;
    report.given.files.push(file);
}
