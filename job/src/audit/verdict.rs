//! Runs all of an audit's checks on the ranks' records, and makes the report.

use std::collections::BTreeSet;

use super::gradients::Gradients;
use super::joined::{self, JoinedStep};
use super::location::of_all;
use super::records::{Machine, Rank};
use super::replicas::Replicas;
use super::results::{Check, Report};
use super::scorecard::Scorecard;
use super::{clipping, completeness, data, hand_clipping, lost_updates, outputs, update, words};
use crate::finding::Finding;
use crate::{hang, run};
use shardcheck_report::{Kind, Known, Root, Status, catalogue};

pub fn judge(machines: &[Machine], known: &Known) -> Report {
    let (mut report, mut scorecard) = (Report::default(), Scorecard::default());
    let parts = run::parts(machines);
    let mismatch = run::mismatch(&parts);
    match mismatch.clone().map_or_else(|| completeness::ranks(machines), Err) {
        Ok(ranks) => {
            let steps = joined::steps(&ranks);
            judge_steps(&steps, &mut scorecard);
            data::judge(&ranks, &steps, &mut scorecard);
            note_ops(&ranks, &mut scorecard);
            report.target = ranks.first().map(|rank| format!("PyTorch {}", rank.process.torch));
            report.programs = steps
                .iter()
                .map(|step| step.first.number.saturating_sub(step.first.skipped))
                .max()
                .unwrap_or(0);
            scorecard.audit.ranks = ranks.len() as u32;
            let is_divided =
                steps.iter().flat_map(|step| &step.models).any(|each| each.first().is_divided);
            if is_divided && machines.iter().any(|machine| machine.job.no_twin) {
                report.notes.push(
                    "the forward was not compared with that of one device, as --no-twin asked"
                        .into(),
                );
            }
            for problem in completeness::omissions(machines, &ranks, &steps) {
                report.add_problem(Status::Unchecked, problem);
            }
        }
        Err(problem) => report.add_problem(Status::Unchecked, problem),
    }
    scorecard.audit.jobs = machines.iter().map(|machine| machine.job.clone()).collect();
    let first = machines.first();
    let replay = first.map(|machine| machine.job.replay()).unwrap_or_default();
    let folder = first.map(|machine| machine.folder.clone()).unwrap_or_default();
    scorecard.close(&mut report, &folder, &replay, known);
    run::add_to(&mut report, &parts);
    run::add_notes(&mut report, &parts);
    report.seconds = machines.iter().map(|machine| machine.job.seconds).fold(0.0, f64::max);
    let failures = completeness::failures(machines);
    let is_over = machines.iter().all(|machine| machine.exit().has_ended_by_itself());
    let has_failed = is_over && !failures.is_empty();
    for failure in failures {
        report.problems.push(failure);
        // The findings remain valid, but the exit status must say that the job failed.
        report.verdict = Status::Unchecked;
    }
    // A rank that ran out of memory during the audit may have died because of the probe, so it is
    // not reported as a lost rank.
    if mismatch.is_none() && !machines.iter().any(Machine::ran_out_of_memory) {
        hang::conclude(&mut report, &parts, has_failed, &replay, known);
    }
    report
}

fn judge_steps<'a>(steps: &'a [JoinedStep<'a>], scorecard: &mut Scorecard) {
    let (mut replicas, mut wrong_updates) = (Replicas::default(), BTreeSet::new());
    // Once replicas differ, there is no single model whose gradients the job could have.
    let mut has_diverged = false;
    let (mut differing_models, mut wrong_steps, mut gradients) =
        (BTreeSet::new(), BTreeSet::new(), Gradients::default());
    for step in steps {
        scorecard.step = step.number();
        // An optimizer that holds the tensors of the unsharded model never gets a gradient.
        let is_idle = judge_structure(step, scorecard)
            && !step.parameters.iter().any(|each| each.has_gradient());
        has_diverged |= replicas.before(step, scorecard);
        for model in step.models.iter().filter(|_| !has_diverged) {
            match outputs::judge(step, model, scorecard) {
                Some(true) => _ = differing_models.insert(&model.first().name),
                Some(false) => _ = differing_models.remove(&model.first().name),
                None => {}
            }
        }
        let (skipped, parameters): (Vec<_>, Vec<_>) = step.parameters.iter().partition(|param| {
            let model = param.first().model.as_ref();
            has_diverged || is_idle || model.is_some_and(|model| differing_models.contains(model))
        });
        skipped.iter().for_each(|_| scorecard.skip(Check::Gradients));
        scorecard.note_gradients(&skipped, &parameters);
        replicas.excuse(skipped.iter().map(|parameter| parameter.name()));
        let verdicts = gradients.judge(step, steps, &parameters, scorecard);
        if !skipped.is_empty() || verdicts.values().any(|is_right| !is_right) {
            wrong_steps.insert(step.number());
        }
        update::judge(step, &mut wrong_updates, scorecard);
        replicas.excuse(wrong_updates.iter().copied());
        replicas.after(step, &verdicts, scorecard);
        // Wrong gradients that differ between ranks make the replicas diverge, which is not a new
        // finding.
        has_diverged |= step.parameters.iter().any(|parameter| {
            let gradients = parameter.final_gradients();
            verdicts.get(parameter.name()) == Some(&false) && !joined::are_same(&gradients)
        });
        warn(step, scorecard);
    }
    clipping::judge(steps, &wrong_steps, scorecard);
    let is_clipped = |step: &&JoinedStep| {
        gradients.clipped_by_hand.contains(&(step.first.index, step.first.number))
            && !wrong_steps.contains(&step.number())
    };
    hand_clipping::judge(&steps.iter().filter(is_clipped).collect::<Vec<_>>(), scorecard);
    judge_discarded(steps, scorecard);
    lost_updates::judge(steps, scorecard);
    replicas.finish(scorecard);
}

/// Records the job's DTensor ops, and warns of those with a catalogued PyTorch fault. Such a fault
/// may not affect the audited steps, or may be in a loss outside the model, which no twin replays.
fn note_ops(ranks: &[&Rank], scorecard: &mut Scorecard) {
    let ops = ranks.iter().flat_map(|rank| &rank.steps).flat_map(|step| &step.ops);
    let runs: BTreeSet<_> = ops.map(|(op, traits)| Root::of(op, traits.clone())).collect();
    let version = ranks.first().map_or("", |rank| &rank.process.torch);
    for entry in catalogue::entries().iter().filter(|entry| entry.may_affect(version)) {
        if let Some(run) = runs.iter().find(|run| entry.is_met_by(run)) {
            let (op, note) =
                (format!("{}{}", run.place, run.circumstances()), entry.note().replace("\n ", ":"));
            scorecard.warn(format!("the job runs {op}, and may meet a fault there; {note}"));
        }
    }
    scorecard.audit.ops = runs.iter().map(Root::to_string).collect();
}

/// Finds mistakes that need no numeric comparison: broken weight ties, and parameters in no
/// optimizer. Returns whether there are such parameters.
fn judge_structure(step: &JoinedStep, scorecard: &mut Scorecard) -> bool {
    for tie in step.models.iter().flat_map(|model| &model.first().broken_ties) {
        let message =
            format!("{} were built as one parameter, but are trained separately", words::list(tie));
        let finding = Finding::new(Kind::Metadata, message)
            .note("sharding them separately, or `to_empty`, breaks a weight tie; tie them again afterwards");
        scorecard
            .add_finding(finding.about(&words::topic("untied", tie.iter().map(String::as_str))));
    }
    let unused =
        step.unoptimized.iter().filter(|unoptimized| unoptimized.any(|local| local.has_gradient));
    let names: Vec<_> = unused.map(|unoptimized| unoptimized.first().info.name.as_str()).collect();
    if !names.is_empty() {
        let message = format!(
            "no optimizer updates {}, although the backward computes their gradients",
            words::names(names.clone())
        );
        let finding = Finding::new(Kind::Gradient, message).note(
            "create the optimizer after the model is sharded and complete, or freeze what is not to be trained",
        );
        let finding = finding.at(of_all(step, |tape| &tape.step));
        scorecard.add_finding(finding.about(&words::topic("unused", names.clone())));
    }
    !names.is_empty()
}

/// Finds gradients that are cleared before any step uses them. A job may do that once, to warm up or
/// to skip a bad batch, and a loss scaler does it after an overflow.
fn judge_discarded(steps: &[JoinedStep], scorecard: &mut Scorecard) {
    let discarded = |step: &JoinedStep, is_read: bool| {
        let passes = step.parameters.iter().flat_map(|parameter| &parameter.0);
        let passes = passes.filter(|(_, local)| is_read || !local.was_discarded_read);
        passes.map(|(_, local)| local.discarded_passes).max().filter(|&passes| passes > 0)
    };
    let unread: Vec<_> =
        steps.iter().filter_map(|step| Some((step, discarded(step, false)?))).collect();
    let is_plain = |step: &&JoinedStep| step.first.loss_scale == 1.0 && step.first.number > 1;
    if let [(step, passes), .., (last, _)] = unread[..]
        && last.first.number > step.first.number
    {
        scorecard.step = step.number();
        let message = format!(
            "the gradients of {passes} of the {} backward passes before step {} are cleared before any step uses them",
            passes + step.first.tape.losses,
            step.number()
        );
        let finding = Finding::new(Kind::Gradient, message)
            .note("call `zero_grad()` once for each step, and not for each micro-batch");
        let lines = of_all(step, |tape| &tape.clearing).chain(of_all(step, |tape| &tape.backward));
        scorecard.add_finding(finding.at(lines).about("cleared"));
    } else if steps.iter().all(|step| step.first.index == 0)
        && steps.iter().filter(is_plain).any(|step| discarded(step, true).is_some())
    {
        scorecard.warn(
            "the gradients of some backward passes are cleared before any step uses them".into(),
        );
    }
}

fn warn(step: &JoinedStep, scorecard: &mut Scorecard) {
    for warning in step.tapes.iter().flat_map(|(_, tape)| &tape.warnings) {
        scorecard.warn(warning.clone());
    }
    for model in &step.models {
        let first = model.first();
        // Records of earlier releases cannot show that the samples are the same, and keep their verdict.
        let is_same = !first.batches.is_empty() && model.distinct_batches() == 1;
        if first.data_parallel > 1 && is_same && step.first.tape.partners.is_none() {
            scorecard.warn(format!("all data-parallel ranks give {} the same batch", first.name));
        }
        if first.data_parallel > 1 && first.has_batch_statistics {
            scorecard.warn(format!(
                "BatchNorm in {} normalizes over each rank's batch, where one device would use the whole batch",
                first.name
            ));
        }
    }
}
