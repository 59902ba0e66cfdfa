//! Compares the two runs part by part, and makes the report of `resume`.

use std::collections::BTreeSet;

use super::alignment::{self, Plan};
use super::comparison::{Compared, Comparison};
use super::records::Recorded;
use super::results::{Outcome, Part, Report};
use crate::finding::Finding;
use crate::{hang, run, words};
use shardcheck_report::{Kind, Known, Status};

type Check = fn(&Comparison) -> Compared;

/// These are restored each by itself.
const RESTORED: [(Part, Check); 8] = [
    (Part::Weights, |runs| runs.weights()),
    (Part::OptimizerState, |runs| runs.optimizer_state()),
    (Part::StepCount, |runs| runs.step_count()),
    (Part::LearningRate, |runs| runs.learning_rate()),
    (Part::Settings, |runs| runs.settings()),
    (Part::LossScale, |runs| runs.loss_scale()),
    (Part::RandomState, |runs| runs.random_state()),
    (Part::Batches, |runs| runs.batches()),
];
/// These follow from all that comes before them.
const COMPUTED: [(Part, Check); 3] = [
    (Part::Buffers, |runs| runs.buffers()),
    (Part::Gradients, |runs| runs.gradients()),
    (Part::Updates, |runs| runs.updates()),
];

pub fn judge(first: &Recorded, second: &Recorded, known: &Known) -> Report {
    let mut report = Report::default();
    let runs = [first, second];
    report.resume.runs =
        runs.map(|run| run.machines.iter().map(|machine| machine.job.clone()).collect());
    report.resume.ranks = runs.map(|run| run.ranks().first().map_or(0, |rank| rank.process.ranks));
    report.seconds = report
        .resume
        .runs
        .iter()
        .map(|jobs| jobs.iter().map(|job| job.seconds).fold(0.0, f64::max))
        .sum();
    report.target = first.ranks().first().map(|rank| format!("PyTorch {}", rank.process.torch));
    let Some(machine) = first.machines.first() else { return report };
    let replay = machine.job.replay();
    let compared =
        alignment::plan(first).and_then(|plan| compare(first, second, &plan, known, &mut report));
    match compared {
        Ok(findings) => {
            let filed =
                findings.iter().map(|finding| finding.filed(&machine.folder, &replay, known));
            filed.for_each(|finding| report.add_finding(finding));
        }
        Err(problem) => report.add_problem(Status::Unchecked, problem),
    }
    let paths = first.saves().filter_map(|save| save.path.clone()).collect::<BTreeSet<_>>();
    if !paths.is_empty() {
        let paths = words::list(&Vec::from_iter(paths));
        report.notes.push(format!(
            "the job saved {paths}; a later run may resume from that, so remove it if it should not"
        ));
    }
    for run in runs.into_iter().filter(|run| !run.machines.is_empty() && run.refusals.is_empty()) {
        let parts = run::parts(&run.machines);
        run::add_to(&mut report, &parts);
        run::add_notes(&mut report, &parts);
        let is_over = run.machines.iter().all(|machine| machine.job.exit().has_ended_by_itself());
        let has_failed = is_over && alignment::failure(run).is_some() && report.findings.is_empty();
        hang::conclude(&mut report, &parts, has_failed, &replay, known);
    }
    // The ranks that a refusal has left waiting may have been in the middle of their own saves.
    for run in runs.into_iter().filter(|run| !run.refusals.is_empty()) {
        report.problems.extend(run::gaps(&run::parts(&run.machines)));
    }
    let mut seen = BTreeSet::new();
    report.problems.retain(|problem| seen.insert(problem.clone()));
    report
}

/// The problem if a run's records lack a rank, or have one twice.
fn require_all_ranks(run: &Recorded) -> Result<(), String> {
    let parts = run::parts(&run.machines);
    let ranks: Vec<_> = run.ranks().iter().map(|rank| rank.process.rank).collect();
    let size = run.ranks().iter().map(|rank| rank.process.ranks).max().unwrap_or(0);
    if let Some(mismatch) = run::mismatch(&parts) {
        Err(mismatch)
    } else if let Some(pair) = ranks.windows(2).find(|pair| pair[0] == pair[1]) {
        Err(format!("several processes trained as rank {}; check one job at a time", pair[0]))
    } else if ranks.len() != size as usize {
        Err(format!(
            "the job has {size} ranks, and there are records only of {}; if the others ran on other \
             machines, join the folders with `shardcheck merge`{}",
            words::ranks(&ranks),
            run::obstacles(&parts)
        ))
    } else {
        Ok(())
    }
}

fn compare(
    first: &Recorded,
    second: &Recorded,
    plan: &Plan,
    known: &Known,
    report: &mut Report,
) -> Result<Vec<Finding>, String> {
    require_all_ranks(first)?;
    let loaded = || second.loads.iter().flat_map(|load| &load.lines);
    let failure = alignment::failure(second).filter(|_| second.refusals.is_empty());
    let has_crashed =
        second.machines.iter().all(|machine| machine.job.exit().has_ended_by_itself())
            && second.machines.iter().all(|machine| machine.job.exit_status.is_some());
    match (&failure, second.loads.first()) {
        (Some(failure), Some(load)) if has_crashed && second.last_step() == 0 => {
            let message = format!("the job fails after it has opened its checkpoint {}", load.path);
            let finding = Finding::new(Kind::Resume, message)
                .note(format!("the second run {failure}; its output has the error"));
            return Ok(vec![finding.at(loaded()).about("crash")]);
        }
        (Some(failure), _) => return Err(format!("the second run {failure}")),
        (None, _) if second.machines.is_empty() => {
            return Err("the job has not been started again".to_owned());
        }
        (None, _) => require_all_ranks(second)?,
    }
    if second.last_step() == 0 {
        let obstacles = run::obstacles(&run::parts(&second.machines));
        return Err(
            alignment::refusal(second).unwrap_or(format!("the second run took no step{obstacles}"))
        );
    }
    let checkpoint = alignment::checkpoint_step(first, second, plan)?;
    let runs = Comparison::new(first, second, checkpoint);
    if runs.steps.is_empty() {
        return Err(format!(
            "the step after the checkpoint of step {checkpoint} was not recorded; pass --save {checkpoint}"
        ));
    }
    (report.resume.checkpoint_step, report.programs) = (Some(checkpoint), runs.steps.len() as u64);
    let saved =
        || first.saves().filter(|save| save.step == checkpoint).flat_map(|save| &save.lines);
    let findings = compare_parts(&runs, known, report).into_iter();
    Ok(findings.map(|finding| finding.at(loaded().take(3)).at(saved().take(3))).collect())
}

/// Only the first finding is reported, since others may follow from it. After one that is known, the
/// parts that do not follow from it are still compared.
fn compare_parts(runs: &Comparison, known: &Known, report: &mut Report) -> Vec<Finding> {
    let (mut findings, mut is_sound) = (Vec::<Finding>::new(), true);
    for (part, check) in RESTORED.into_iter().chain(COMPUTED) {
        let has_failed = findings.iter().any(|finding| !finding.key.is_listed(known));
        // Wrong weights or state change the gradients, by which a random state is judged.
        let follows = part >= Part::Buffers || (part == Part::RandomState && !findings.is_empty());
        let compared = match check(runs) {
            Compared::Absent => continue,
            _ if has_failed || (follows && !is_sound) => Compared::Incomparable(String::new()),
            compared => compared,
        };
        let outcome = compared.outcome();
        report.resume.parts.extend(outcome.map(|outcome| (part, outcome)));
        is_sound &= outcome != Some(Outcome::Differs)
            && !(part >= Part::Gradients && outcome == Some(Outcome::NotCompared));
        match compared {
            Compared::Differs(finding) => findings.push(finding.about(&part.to_string())),
            Compared::Incomparable(reason) if !reason.is_empty() => report.notes.push(reason),
            Compared::Undecided(problem) => report.add_problem(Status::Unchecked, problem),
            _ => {}
        }
    }
    findings
}
