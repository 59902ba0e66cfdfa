//! What each command does.

use std::fmt::Display;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use shardcheck::report::{Filed, Replay, Report, Status};
use shardcheck::{
    Case, Extras, Finding, Options, Search, Source, SourceError, Verdict, Verifier, generate,
};
use shardcheck_model::Program;

use super::args::{Check, Looping};
use super::console::{self, BAD, DOUBTFUL};

const DEFAULT_TIME: Duration = Duration::from_secs(10);
const PROFILE_FILE: &str = "dhat-heap.json";

/// Why a command cannot start.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Source(#[from] SourceError),
    #[error("{0} has no loop with statements to repeat")]
    NoLoop(String),
    #[error("cannot write to {}: {error}", path.display())]
    Unwritable { path: PathBuf, error: io::Error },
    #[error("{0}")]
    Unavailable(String),
}

impl Refusal {
    pub fn status(&self) -> Status {
        if matches!(self, Self::Unavailable(_)) { Status::Unchecked } else { Status::Error }
    }
}

pub struct Context {
    pub options: Options,
    pub out: PathBuf,
    pub json: bool,
    pub report: Report,
}

impl Context {
    pub fn check(&mut self, check: &Check) -> Result<(), Refusal> {
        self.probe_out()?;
        if !check.random_only {
            for source in Source::bundled() {
                self.soak(&self.fitted(source?), None);
                let failed = self.report.verdict == Status::Fail && !check.keep_going;
                if failed || self.options.interrupt.is_raised() {
                    return Ok(());
                }
            }
        }
        let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
        let mut search = Search::new(self.options.clone())
            .cases(check.cases.unwrap_or(u64::MAX))
            .jobs(check.jobs.map_or_else(cores, usize::from))
            .keep_going(check.keep_going);
        if let Some(time) = check.time.or(check.cases.is_none().then_some(DEFAULT_TIME)) {
            search = search.time(time);
        }
        if let Some(job) = &self.options.job {
            let mut generator = generate::Options::default();
            generator.ranks = Some(job.world_size());
            search = search.generator(generator).jobs(1);
        }
        let bar = console::progress("random", "programs", check.cases);
        let found = search.run_reporting(
            |programs| bar.set_position(programs),
            |case| bar.suspend(|| self.file(case, Replay::Run, None)),
        );
        drop(bar);
        self.report.add_search(self.options.seed, &found);
        match found.stopped {
            Some(reason) => self.problem(Status::Unchecked, format!("random programs: {reason}")),
            None if found.programs == 0 => self.problem(Status::Unchecked, "no random program ran"),
            None => {}
        }
        Ok(())
    }

    pub fn run(&mut self, paths: &[PathBuf]) -> Result<(), Refusal> {
        let mut sources = Vec::new();
        for path in paths {
            sources.extend(Source::open_all(path)?.into_iter().map(|source| self.fitted(source)));
        }
        sources.iter().try_for_each(|source| source.check(Program::validate_for_evaluation))?;
        self.probe_out()?;
        let mut options = self.options.clone();
        options.extras = Extras::Always;
        let mut verifier = Verifier::new(options);
        let bar = console::progress("run", "programs", Some(sources.len() as u64));
        for source in bar.wrap_iter(sources.iter()) {
            verifier.set_ill_shaped(source.is_ill_shaped());
            let outcome = verifier.verify(&source.program);
            self.report.add_file(&source.name, &outcome);
            if let Some(finding) = bar.suspend(|| self.settle(source, outcome.verdict)) {
                let case = verifier.shrink(&source.program, &finding);
                bar.suspend(|| self.file(&case, Replay::Run, Some(origin(source, &finding))));
            }
            if self.options.interrupt.is_raised() {
                break;
            }
        }
        if self.report.files.len() < sources.len() {
            self.problem(Status::Unchecked, "interrupted before the last program");
        }
        Ok(())
    }

    pub fn leak(&mut self, looping: &Looping) -> Result<(), Refusal> {
        let source = self.open_loop(looping)?;
        self.probe_out()?;
        let profile = self.out.join(PROFILE_FILE);
        let unwritable = |error| Refusal::Unwritable { path: profile.clone(), error };
        fs::create_dir_all(&self.out).map_err(unwritable)?;
        // An earlier run's profile must not pass for this one's.
        match fs::remove_file(&profile) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(unwritable(error)),
            _ => {}
        }
        self.soak(&source, Some(&profile));
        let workload = self.report.workloads.last();
        self.report.growth_per_step =
            workload.and_then(|workload| workload.measured.growth_per_step);
        Ok(())
    }

    pub fn bench(&mut self, looping: &Looping) -> Result<(), Refusal> {
        let source = self.open_loop(looping)?;
        let bar = console::progress(&source.name, "steps", Some(source.program.steps()));
        let result = Verifier::new(self.options.clone())
            .bench(&source.program, &|steps| bar.set_position(steps));
        drop(bar);
        match result {
            Ok(timing) => {
                self.report.programs += 1;
                (self.report.step_ms, self.report.timing) = (Some(timing.median_ms), Some(timing));
            }
            Err(verdict) => self.settle_unshrunk(&source, verdict, Replay::Bench),
        }
        Ok(())
    }

    fn soak(&mut self, source: &Source, profile: Option<&Path>) {
        let mut verifier = Verifier::new(self.options.clone());
        verifier.set_ill_shaped(source.is_ill_shaped());
        let bar = console::progress(&source.name, "steps", Some(source.program.steps()));
        let outcome = verifier.leak(&source.program, profile, &|steps| {
            bar.set_position(steps);
            // The run is being extended.
            if steps > source.program.steps() {
                bar.set_length(steps.next_power_of_two());
            }
        });
        drop(bar);
        self.report.add_workload(&source.name, &outcome);
        self.settle_unshrunk(source, outcome.verdict, Replay::Leak);
    }

    /// The figures of a leak or a timing belong to the program as it was given.
    fn settle_unshrunk(&mut self, source: &Source, verdict: Verdict, replay: Replay) {
        if let Some(finding) = self.settle(source, verdict) {
            let origin = origin(source, &finding);
            let mut case = Case::new(source.program.clone(), finding, &self.options);
            case.ill_shaped = source.is_ill_shaped();
            self.file(&case, replay, Some(origin));
        }
    }

    /// Reports a verdict that is neither a pass nor a finding, and hands a finding back.
    fn settle(&mut self, source: &Source, verdict: Verdict) -> Option<Finding> {
        match verdict {
            Verdict::Fail(finding) => return Some(*finding),
            Verdict::Pass => {}
            Verdict::Invalid(mistake) => self.problem(Status::Error, source.refuse(mistake)),
            Verdict::Unchecked(reason) => {
                self.problem(Status::Unchecked, format!("{}: {reason}", source.name));
            }
        }
        None
    }

    /// Saves and prints a finding at once, unless its cause is known.
    fn file(&mut self, case: &Case, replay: Replay, origin: Option<String>) {
        let mut known = self.report.findings.iter_mut();
        if let Some(known) = known.find(|known| known.cause == case.finding.cause) {
            return known.found_in.extend(origin);
        }
        let mut filed = Filed::new(case, replay, &self.options, &self.out);
        filed.found_in.extend(origin);
        if let Err(error) = filed.save() {
            self.problem(
                Status::Error,
                Refusal::Unwritable { path: filed.path.clone().into(), error },
            );
        }
        let text = filed.to_string();
        let (label, rest) = text.split_once(':').unwrap_or_default();
        // Nobody reads on, so stop. The summary then fails too, and that is reported.
        if !self.json && console::print(format!("{BAD}{label}{BAD:#}:{rest}\n")).is_err() {
            self.options.interrupt.raise();
        }
        self.report.add_finding(filed);
    }

    pub fn problem(&mut self, status: Status, problem: impl Display) {
        let (style, label) =
            if status == Status::Error { (BAD, "error") } else { (DOUBTFUL, "unchecked") };
        console::complain(style, label, &problem);
        self.report.add_problem(status, problem);
    }

    /// Refuses an `--out` that cannot be written before any time is spent, and leaves nothing behind.
    fn probe_out(&self) -> Result<(), Refusal> {
        let existing = self.out.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
        let unwritable = |error| Refusal::Unwritable { path: self.out.clone(), error };
        tempfile::tempfile_in(existing).map(drop).map_err(unwritable)
    }

    /// Moves a program onto a mesh of the job's size, if there is a job.
    fn fitted(&self, mut source: Source) -> Source {
        let fit = self.options.job.as_ref().map(|job| job.fit(&source.program.mesh));
        if let Some(mesh) = fit.filter(|mesh| *mesh != source.program.mesh) {
            console::complain(DOUBTFUL, "note", format!("{} runs on {mesh}", source.name));
            source.program.mesh = mesh;
        }
        source
    }

    fn open_loop(&self, looping: &Looping) -> Result<Source, Refusal> {
        let mut source = self.fitted(Source::open(&looping.file)?);
        if let (Some(repeat), Some(steps)) = (&mut source.program.repeat, looping.steps) {
            repeat.count = steps;
        }
        source.check(Program::validate)?;
        if source.program.body().is_empty() {
            return Err(Refusal::NoLoop(source.name));
        }
        Ok(source)
    }
}

/// The file and line at which a finding showed.
fn origin(source: &Source, finding: &Finding) -> String {
    match finding.statement.and_then(|index| source.program.statements().nth(index)) {
        Some(statement) => format!("{}:{}", source.name, statement.position.line),
        None => source.name.clone(),
    }
}
