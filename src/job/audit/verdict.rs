//! From the ranks' records to a report.

use std::collections::{BTreeMap, BTreeSet};

use super::joined::{self, Joined};
use super::ledger::Ledger;
use super::records::{Machine, Rank};
use super::replicas::Replicas;
use super::{clipping, gradients, outputs, update, words};
use crate::finding::root::Root;
use crate::finding::{Finding, Kind, Known, catalogue};
use crate::job::{hang, launch};
use crate::report::audit::Check;
use crate::report::{Report, Status};

pub fn judge(machines: &[Machine], known: &Known) -> Report {
    let (mut report, mut ledger) = (Report::new(), Ledger::default());
    match ranks(machines) {
        Ok(ranks) => {
            let steps = joined::steps(&ranks);
            judge_steps(&steps, &mut ledger);
            note_ops(&ranks, &mut ledger);
            report.target = ranks.first().map(|it| format!("PyTorch {}", it.process.torch));
            report.programs = steps.iter().map(|step| step.first.number).max().unwrap_or(0);
            ledger.audit.ranks = ranks.len() as u32;
            for problem in omissions(&ranks, &steps) {
                report.add_problem(Status::Unchecked, problem);
            }
        }
        Err(problem) => report.add_problem(Status::Unchecked, problem),
    }
    ledger.audit.jobs = machines.iter().map(|machine| machine.job.clone()).collect();
    let first = machines.first();
    let replay = first.map(|machine| machine.job.replay()).unwrap_or_default();
    ledger.close(
        &mut report,
        &first.map(|it| it.folder.clone()).unwrap_or_default(),
        &replay,
        known,
    );
    for machine in machines {
        report.seconds = report.seconds.max(machine.job.seconds);
        if let Some(failure) = failure(machine) {
            report.problems.push(format!("the job on {} {failure}", machine.job.host));
            // Its findings stand, but the exit status must tell that the job failed.
            report.verdict = Status::Unchecked;
        }
    }
    let folders: Vec<_> = machines.iter().map(|it| it.folder.as_path()).collect();
    let has_ended = |it: &Machine| it.job.exit_status.or(it.job.signal).is_some();
    let has_failed = machines.iter().any(|it| failure(it).is_some())
        && machines.iter().all(|it| has_ended(it) && it.job.stopped_by.is_none());
    hang::conclude(&mut report, &folders, has_failed, &replay, known);
    report
}

/// All ranks of one job, in order.
pub fn ranks(machines: &[Machine]) -> Result<Vec<&Rank>, String> {
    let mut ranks: Vec<_> = machines.iter().flat_map(|machine| &machine.ranks).collect();
    ranks.sort_by_key(|it| it.process.rank);
    let numbers: Vec<_> = ranks.iter().map(|it| it.process.rank).collect();
    let Some(size) = ranks.iter().map(|it| it.process.ranks).max() else {
        return Err(
            "no Python process of the job took a step with a `torch.optim` optimizer".into()
        );
    };
    if let Some(pair) = numbers.windows(2).find(|pair| pair[0] == pair[1]) {
        Err(format!("several processes trained as rank {}; audit one job at a time", pair[0]))
    } else if numbers.len() != size as usize {
        Err(format!(
            "the job has {size} ranks, and there are records only of {}; if the others ran on other \
             machines, join the folders with `shardcheck merge`",
            words::ranks(&numbers)
        ))
    } else {
        Ok(ranks)
    }
}

fn omissions(ranks: &[&Rank], steps: &[Joined]) -> Vec<String> {
    let mut problems = Vec::new();
    for Rank { process, problem, .. } in ranks {
        problems.extend(
            problem
                .iter()
                .map(|it| format!("rank {} was not audited to the end: {it}", process.rank)),
        );
    }
    if ranks.iter().any(|rank| rank.steps.len() != steps.len()) {
        problems.push("some steps were not taken by every rank, and were not compared".to_owned());
    } else if problems.is_empty()
        && steps
            .iter()
            .flat_map(|it| &it.parameters)
            .all(|it| !it.any(|own| own.gradient.is_some()))
    {
        problems.push("no optimizer was given a gradient".to_owned());
    }
    let ends = ranks.iter().filter_map(|rank| rank.end.as_ref());
    for optimizer in ends.flat_map(|end| &end.never_stepped).collect::<BTreeSet<_>>() {
        problems
            .push(format!("{optimizer} has gradients and took no step, so they were not compared"));
    }
    problems
}

fn failure(Machine { job, ranks, .. }: &Machine) -> Option<String> {
    // A job that is ended has no chance to shut its process group down.
    let was_ended = !ranks.is_empty() && ranks.iter().all(|rank| rank.end.is_some());
    launch::failure(job.exit_status, job.signal, job.stopped_by).filter(|_| !was_ended)
}

fn judge_steps<'a>(steps: &'a [Joined<'a>], ledger: &mut Ledger) {
    let mut replicas = Replicas::default();
    // Once replicas differ there is no one model for a twin to be.
    let mut has_diverged = false;
    let (mut parted, mut spoiled, mut previous) =
        (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
    for step in steps {
        ledger.step = step.number();
        judge_structure(step, ledger);
        has_diverged |= replicas.before(step, ledger);
        for model in step.models.iter().filter(|_| !has_diverged) {
            if outputs::judge(step, model, ledger) {
                parted.insert(&model.first().name);
            } else if model.any(|it| !it.calls.is_empty()) {
                parted.remove(&model.first().name);
            }
        }
        let (skipped, parameters): (Vec<_>, Vec<_>) = step.parameters.iter().partition(|it| {
            has_diverged || it.first().model.as_ref().is_some_and(|model| parted.contains(model))
        });
        skipped.iter().for_each(|_| ledger.skip(Check::Gradients));
        replicas.excuse(skipped.iter().map(|parameter| parameter.name()));
        let verdicts = gradients::judge(step, &parameters, &previous, ledger);
        if !skipped.is_empty() || verdicts.values().any(|is_right| !is_right) {
            spoiled.insert(step.number());
        }
        let wrong = update::judge(step, ledger);
        replicas.excuse(wrong);
        replicas.after(step, &verdicts, ledger);
        // What follows from replicas that a finding has let drift is no new finding.
        has_diverged |= step.parameters.iter().any(|it| {
            let gradients = it.gradients(|own| own.gradient.as_ref());
            verdicts.get(it.name()) == Some(&false) && !joined::are_same(&gradients)
        });
        for parameter in &step.parameters {
            let gradients = parameter.gradients(|own| own.gradient.as_ref());
            previous.extend(gradients.first().map(|first| (parameter.name(), first.sketch)));
        }
        warn(step, steps, ledger);
    }
    clipping::judge(steps, &spoiled, ledger);
    replicas.finish(ledger);
}

/// A catalogued fault need not spoil these steps, or may lie in a loss that the twin does not replay.
fn note_ops(ranks: &[&Rank], ledger: &mut Ledger) {
    let ops = ranks.iter().flat_map(|rank| &rank.steps).flat_map(|step| &step.ops);
    let runs: BTreeSet<_> = ops.map(|(op, traits)| Root::of(op, traits.clone())).collect();
    let version = ranks.first().map_or("", |rank| &rank.process.torch);
    for entry in catalogue::entries().iter().filter(|entry| entry.may_affect(version)) {
        if let Some(run) = runs.iter().find(|run| entry.is_met_by(run)) {
            let (op, note) =
                (format!("{}{}", run.place, run.circumstances()), entry.note().replace("\n ", ":"));
            ledger.warn(format!("the job runs {op}, and may meet a fault there; {note}"));
        }
    }
    ledger.audit.ops = runs.iter().map(Root::to_string).collect();
}

/// Mistakes that show without any numbers.
fn judge_structure(step: &Joined, ledger: &mut Ledger) {
    for tie in step.models.iter().flat_map(|model| &model.first().broken_ties) {
        let message =
            format!("{} were built as one parameter, and are trained apart", words::list(tie));
        let finding = Finding::new(Kind::Metadata, message)
            .note("sharding them apart, or `to_empty`, undoes a tie; tie them again afterwards");
        ledger.find(finding.about(&words::topic("untied", tie.iter().map(String::as_str))));
    }
    let unused = step.idle.iter().filter(|idle| idle.any(|it| it.has_gradient));
    let names: Vec<_> = unused.map(|idle| idle.first().own.name.as_str()).collect();
    if !names.is_empty() {
        let message = format!(
            "no optimizer holds {}, though there is a gradient",
            words::names(names.clone())
        );
        let finding = Finding::new(Kind::Gradient, message).note(
            "make the optimizer after the model is sharded and complete, or freeze what is not to be trained",
        );
        ledger.find(finding.about(&words::topic("unused", names)));
    }
}

fn warn(step: &Joined, steps: &[Joined], ledger: &mut Ledger) {
    for model in &step.models {
        let own = model.first();
        if own.data_parallel > 1 && !own.calls.is_empty() && model.distinct_batches() == 1 {
            ledger.warn(format!("all data-parallel ranks give {} the same batch", own.name));
        }
        if own.data_parallel > 1 && own.has_batch_statistics {
            ledger.warn(format!(
                "BatchNorm in {} normalizes over each rank's batch, and so does the twin; one device \
                 would use the whole batch",
                own.name
            ));
        }
    }
    // Optimizers that take turns, and a scaler that meets an overflow, clear gradients on purpose.
    let is_plain = step.first.loss_scale == 1.0 && steps.iter().all(|it| it.first.index == 0);
    if is_plain
        && step.first.number > 1
        && step.parameters.iter().any(|it| it.any(|own| own.discarded_passes > 0))
    {
        ledger.warn(
            "the gradients of some backward passes are cleared before any step uses them".into(),
        );
    }
}
