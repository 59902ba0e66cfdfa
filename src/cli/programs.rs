//! The commands that run programs: `check`, `run`, `leak` and `bench`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::contract::{Capabilities, Target};
use crate::{Case, Extras, Finding, Kind, Options, Search, Source, TargetKind};
use crate::{LeakOutcome, Outcome, Verdict, Verifier, generate};
use shardcheck_model::Program;
use shardcheck_report::{ReportError, Status};
use shardcheck_verify::finding::Replay;
use shardcheck_verify::results::{self, Report};

use super::args::{self, Check, Looping, PyTorch};
use super::console::{self, WARNING};
use super::context::{Context, add_problem};
use super::profiles;
use super::refusal::Refusal;

const DEFAULT_TIME: Duration = Duration::from_secs(10);
/// `run` plots and profiles this many of the loops that pass.
const MOST_MEASURED: usize = 8;

/// Runs programs on one target, and adds their results to one report.
pub struct Runner<'a> {
    context: &'a Context,
    target: Arc<dyn Target>,
    report: &'a mut Report,
}

/// Where a given program showed a finding.
struct Origin {
    /// Its file and line.
    place: String,
    quote: Option<String>,
}

impl<'a> Runner<'a> {
    /// Refuses a target that the flags do not fit, or that cannot start.
    pub fn open(
        context: &'a Context,
        pytorch: &PyTorch,
        report: &'a mut Report,
    ) -> Result<Self, Refusal> {
        let target = context.options.open_target();
        let is_torch = context.options.target == TargetKind::Torch;
        if pytorch.is_given() && !is_torch {
            return Err(Refusal::Usage(
                "--python, --device, --plain and --cutoff need --target torch",
            ));
        } else if context.options.fault.is_some() && is_torch {
            return Err(Refusal::Usage("--inject cannot make PyTorch commit a mistake"));
        }
        report.target = target.probe().map_err(Refusal::Unavailable)?;
        report.oracles_not_applied = target.capabilities().oracles_not_applied();
        Ok(Self { context, target, report })
    }

    pub fn check(&mut self, check: &Check, is_plain: bool) -> Result<(), Refusal> {
        let recalled = check.recall.findings()?;
        let mut workloads = Source::bundled().collect::<Result<Vec<_>, _>>()?;
        let language = self.target.capabilities().language;
        workloads.retain(|source| language.lack(&source.program).is_none());
        if self.context.options.target == TargetKind::Torch {
            // The Llama's four ranks of PyTorch would hold up the random programs for minutes.
            workloads.retain(|source| source.name != "llama");
        }
        for path in &check.workload {
            workloads.extend(Source::open_all(path)?);
        }
        for source in &workloads {
            source.check(Program::validate)?;
            if let Some(lack) = language.lack(&source.program) {
                return Err(Refusal::Unavailable(format!(
                    "{}: this runtime has no {lack}",
                    source.name
                )));
            }
        }
        if check.workloads_only && workloads.is_empty() {
            return Err(Refusal::Usage(
                "this runtime lacks the ops of every bundled workload; give it a --workload",
            ));
        }
        self.context.prepare_out()?;
        // The workloads test sharded state for leaks, and `--plain` shards nothing.
        if !check.random_only && !is_plain {
            for source in workloads {
                self.soak(&self.fitted(source));
                let failed = self.report.verdict == Status::Fail && !check.keep_going;
                if failed || self.context.options.interrupt.is_raised() {
                    return Ok(());
                }
            }
        }
        if check.workloads_only {
            return Ok(());
        }
        let mut search = Search::with_target(self.target.clone(), self.context.options.clone())
            .cases(check.cases.unwrap_or(u64::MAX))
            .jobs(args::jobs(check.jobs))
            .known(self.context.known.clone())
            .recall(recalled.iter().filter_map(Case::recalled).collect())
            .keep_going(check.keep_going);
        if let Some(time) = check.time.or(check.cases.is_none().then_some(DEFAULT_TIME)) {
            search = search.time(time);
        }
        if let Some(ranks) = check.max_ranks {
            search = search.max_ranks(ranks.into());
        }
        if let Some(folder) = &check.save_programs {
            fs::create_dir_all(folder).map_err(ReportError::writing(folder))?;
            search = search.save_programs(folder);
        }
        if let Some(job) = &self.context.options.job {
            let mut generator = generate::Options::default();
            generator.ranks = Some(job.world_size());
            search = search.generator(generator).jobs(1);
        }
        let bar = console::progress("random", "programs", check.cases);
        let found = search.run_reporting(
            |programs| bar.set_position(programs),
            |case| bar.suspend(|| self.file_shrunk(case, None)),
        );
        drop(bar);
        for Case { finding, .. } in &found.cases {
            self.report.add_forms(&finding.cause, &finding.forms, &self.context.known);
        }
        for finding in &mut self.report.findings {
            finding.hits = found.hits.get(&finding.cause).copied().unwrap_or(0);
        }
        results::add_search(self.report, self.context.options.seed, &found);
        match found.stopped {
            Some(reason) => self.problem(Status::Unchecked, format!("random programs: {reason}")),
            None if found.programs == 0 && found.refused.is_empty() => {
                self.problem(Status::Unchecked, "no random program ran")
            }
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
        self.context.prepare_out()?;
        let mut options = self.context.options.clone();
        options.extras = Extras::Always;
        let mut verifier = self.verifier(options.clone());
        let bar = console::progress("run", "programs", Some(sources.len() as u64));
        for source in bar.wrap_iter(sources.iter()) {
            verifier.set_ill_shaped(source.is_ill_shaped());
            let measured = bar.suspend(|| self.verify_and_measure(source, options.clone()));
            let outcome = measured.unwrap_or_else(|| verifier.verify(&source.program));
            results::add_file(self.report, &source.name, &outcome);
            if outcome.passed() && !outcome.unchecked_names.is_empty() {
                let (file, names) = (&source.name, outcome.unchecked_names.join(", "));
                let reason = format!(
                    "{file}: no element of {names} could be checked: the values are not finite, or rounding could hide any error"
                );
                bar.suspend(|| self.problem(Status::Unchecked, reason));
            }
            if let Some(finding) = bar.suspend(|| self.settle(source, outcome.verdict)) {
                let case = verifier.shrink(&source.program, &finding);
                self.report
                    .files
                    .last_mut()
                    .into_iter()
                    .for_each(|it| it.cause = Some(case.finding.cause.clone()));
                bar.suspend(|| self.file_shrunk(&case, Some(origin(source, &finding))));
                self.report.add_forms(&case.finding.cause, &finding.forms, &self.context.known);
            }
            if self.context.options.interrupt.is_raised() {
                break;
            }
        }
        if let Some(first) = sources.first().filter(|_| self.report.workloads.is_empty()) {
            verifier.set_ill_shaped(first.is_ill_shaped());
            // This run only makes the heap profile. The program has its verdict already.
            verifier.profile_start(&first.program, &profiles::main(&self.context.out));
        }
        if self.report.files.len() < sources.len() {
            self.problem(Status::Unchecked, "interrupted before the last program");
        }
        Ok(())
    }

    pub fn leak(&mut self, looping: &Looping) -> Result<(), Refusal> {
        let source = self.open_loop(looping)?;
        self.context.prepare_out()?;
        self.soak(&source);
        let workload = self.report.workloads.last();
        self.report.growth_per_step =
            workload.and_then(|workload| workload.measured.growth_per_step);
        Ok(())
    }

    pub fn bench(&mut self, looping: &Looping) -> Result<(), Refusal> {
        let source = self.open_loop(looping)?;
        let bar = console::progress(&source.name, "steps", Some(source.program.steps()));
        let result = self
            .verifier(self.context.options.clone())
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

    fn verifier(&self, options: Options) -> Verifier {
        Verifier::with_target(Arc::clone(&self.target), options)
    }

    /// The outcome of a loop that passes, while the report has room for its figures. One long run gives both
    /// those and the verdict on leaks. Any other program gives `None`, and is left to [`Verifier::verify`].
    fn verify_and_measure(&mut self, source: &Source, mut options: Options) -> Option<Outcome> {
        let Capabilities { has_census, keeps_state, .. } = self.target.capabilities();
        let has_room = self.report.workloads.len() < MOST_MEASURED;
        if !has_room || !has_census || keeps_state || source.program.body().is_empty() {
            return None;
        }
        (options.extras, options.ill_shaped) = (Extras::AllButLeakCheck, source.is_ill_shaped());
        let mut outcome = self.verifier(options.clone()).verify(&source.program);
        if !outcome.passed() {
            return Some(outcome);
        }
        let leak = self.leak_outcome(&source.name, &source.program, options);
        // Growth that only dhat sees would not show in another `verify`.
        let is_only_profiled = leak.measured.profiled.is_some()
            && leak.measured.growth_per_step.is_some_and(|growth| !growth.is_any());
        if leak.verdict != Verdict::Pass && !is_only_profiled {
            return None;
        }
        self.report.add_workload(&source.name, &source.program, &leak);
        (outcome.steady_state, outcome.visible_period) =
            (leak.measured.steady_state.map(Ok), leak.measured.visible_period);
        self.settle_unshrunk(source, leak.verdict, Replay::Leak);
        Some(outcome)
    }

    /// Runs a loop under the leak checks, and adds its figures to the report.
    fn measure(&mut self, name: &str, program: &Program, options: Options) -> Verdict {
        let outcome = self.leak_outcome(name, program, options);
        self.report.add_workload(name, program, &outcome);
        outcome.verdict
    }

    fn leak_outcome(&self, name: &str, program: &Program, options: Options) -> LeakOutcome {
        let bar = console::progress(name, "steps", Some(program.steps()));
        let profile = profiles::of_workload(&self.context.out, self.report.workloads.len());
        self.verifier(options).leak(program, Some(&profile), &|steps| {
            bar.set_position(steps);
            // The leak check runs past the loop's own count until it has a verdict.
            if steps > program.steps() {
                bar.set_length(steps.next_power_of_two());
            }
        })
    }

    /// Saves and prints a finding at once, unless the report has its cause. Returns whether it is new.
    fn file(&mut self, case: &Case, replay: Replay, origin: Option<Origin>) -> bool {
        let (origin, quote) = origin.map(|it| (it.place, it.quote)).unzip();
        let cause = &case.finding.cause;
        if let Some(earlier) = self.report.findings.iter_mut().find(|each| each.cause == *cause) {
            earlier.found_in.extend(origin);
            return false;
        }
        let mut filed = self.context.options.file(case, replay, &self.context.out);
        filed.found_in.extend(origin);
        if let Some(case) = &mut filed.case {
            case.written = quote.flatten();
        }
        filed.known = filed.is_listed(&self.context.known);
        if let Err(error) = filed.save() {
            self.problem(Status::Error, ReportError::writing(Path::new(&filed.path))(error));
        }
        self.context.announce(&filed);
        self.report.add_finding(filed);
        true
    }

    fn problem(&mut self, status: Status, problem: impl std::fmt::Display) {
        add_problem(self.report, status, problem);
    }

    fn soak(&mut self, source: &Source) {
        let mut options = self.context.options.clone();
        options.ill_shaped = source.is_ill_shaped();
        let verdict = self.measure(&source.name, &source.program, options);
        self.report.programs += u64::from(matches!(verdict, Verdict::Pass | Verdict::Fail(_)));
        self.settle_unshrunk(source, verdict, Replay::Leak);
    }

    /// Files a shrunk case. A leak in a loop also gets its plots.
    fn file_shrunk(&mut self, case: &Case, origin: Option<Origin>) {
        let is_new = self.file(case, Replay::Run, origin);
        if is_new && case.measured.is_some() {
            self.report.add_figures(case);
        } else if is_new && case.finding.kind == Kind::Leak && !case.program.body().is_empty() {
            let mut options = self.context.options.clone();
            (options.seed, options.ill_shaped) = (case.seed, case.ill_shaped);
            self.measure(&case.finding.cause, &case.program, options);
        }
    }

    /// Reports a verdict without shrinking, since the figures of a leak or a timing belong to the
    /// program as it was given.
    fn settle_unshrunk(&mut self, source: &Source, verdict: Verdict, replay: Replay) {
        if let Some(finding) = self.settle(source, verdict) {
            let origin = origin(source, &finding);
            let mut case =
                Case::new(source.program.clone(), finding, &self.context.options.clone().into());
            case.ill_shaped = source.is_ill_shaped();
            case.measured = self.report.workloads.last().map(|workload| workload.measured.clone());
            case.repro = self.target.reproducer(&case);
            self.file(&case, replay, Some(origin));
        }
    }

    /// Reports a verdict that is neither a pass nor a finding, and hands a finding back.
    fn settle(&mut self, source: &Source, verdict: Verdict) -> Option<Finding> {
        match verdict {
            Verdict::Fail(finding) => return Some(*finding),
            Verdict::Pass => {}
            Verdict::Refused(reason) => self.report.add_refusals(&reason, 1),
            Verdict::Invalid(mistake) => self.problem(Status::Error, source.refuse(mistake)),
            Verdict::Unchecked(reason) => {
                self.problem(Status::Unchecked, format!("{}: {reason}", source.name));
            }
        }
        None
    }

    /// Moves a program onto a mesh of the job's size, if there is a job.
    fn fitted(&self, mut source: Source) -> Source {
        let fit = self.context.options.job.as_ref().map(|job| job.fit(&source.program.mesh));
        if let Some(mesh) = fit.filter(|mesh| *mesh != source.program.mesh) {
            console::complain(WARNING, "note", format!("{} runs on {mesh}", source.name));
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

/// Where in its file a finding showed.
fn origin(source: &Source, finding: &Finding) -> Origin {
    let statement = finding.statement.and_then(|index| source.program.statements().nth(index));
    let place =
        statement.map_or(source.name.clone(), |it| format!("{}:{}", source.name, it.position.line));
    Origin { place, quote: finding.statement.and_then(|index| source.quote(index)) }
}
