//! Decides whether the first run can be resumed, and from which of its steps the second has been.

use super::records::{Recorded, TensorKind};
use super::tensors;
use crate::run;
use shardcheck_report::base::figures::Count;

/// What the second run needs to know of the first.
pub struct Plan {
    /// The step after which the job first saved, and the number of steps that followed.
    pub saved_after: u64,
    pub steps: u64,
    /// The calls of `optimizer.step()` in one step.
    pub calls_in_step: usize,
    /// When the first step was taken. A file that is newer may be a checkpoint.
    pub trained_at: f64,
}

/// The problem if a run was stopped before it could harm an older checkpoint.
pub fn refusal(run: &Recorded) -> Option<String> {
    let refusal = run.refusals.first()?;
    Some(format!(
        "the job was stopped before it could {} {}, which is from before this run; give it an \
         empty folder for its checkpoints",
        refusal.verb, refusal.path
    ))
}

/// How a run has failed, as words that follow "the job".
pub fn failure(run: &Recorded) -> Option<String> {
    let failed =
        run.machines.iter().filter(|each| each.run.as_ref().is_none_or(|run| !run.was_ended));
    failed
        .into_iter()
        .find_map(|each| Some(format!("on {} {}", each.job.host, each.job.exit().failure()?)))
}

/// It needs only this machine's ranks, so that machines without a common folder all go on.
pub fn plan(first: &Recorded) -> Result<Plan, String> {
    let (ranks, parts, last) = (first.ranks(), run::parts(&first.machines), first.last_step());
    if let Some(count) = ranks.iter().find_map(|rank| rank.resumed_from) {
        let step = if count > 0.0 { format!(" of step {count}") } else { String::new() };
        return Err(format!(
            "the first run had already resumed from a checkpoint{step}, and was stopped before it \
             changed anything; give the job an empty folder for its checkpoints"
        ));
    }
    let failure = || failure(first).map(|failure| format!("the job {failure}"));
    if let Some(problem) =
        refusal(first).or_else(failure).or_else(|| run::gaps(&parts).into_iter().next())
    {
        return Err(problem);
    }
    let Some(first_call) = ranks.iter().find_map(|rank| rank.calls.first()) else {
        return Err(format!(
            "no Python process of the job was seen to take a step with a `torch.optim` optimizer{}",
            run::obstacles(&parts)
        ));
    };
    let seen = first.saves().map(|save| save.step).min();
    let agreed = ranks.iter().find_map(|rank| rank.saved_after);
    match agreed.or(first.machines.iter().find_map(|machine| machine.job.save)).or(seen) {
        None => Err("the job was not seen to save a checkpoint; if it does, say after which step with --save".to_owned()),
        Some(saved_after) if saved_after >= last => Err(format!(
            "the job took no step after its checkpoint of step {saved_after}, so there is nothing to \
             compare with; let it save earlier than after {}",
            Count(saved_after, "step")
        )),
        Some(saved_after) => Ok(Plan {
            saved_after,
            steps: last - saved_after,
            calls_in_step: first.step(1).ranks.iter().map(|calls| calls.len()).max().unwrap_or(1),
            trained_at: first_call.at,
        }),
    }
}

/// The step whose checkpoint the second run has loaded, or why none is known.
pub fn checkpoint_step(first: &Recorded, second: &Recorded, plan: &Plan) -> Result<u64, String> {
    let start = second.step(1);
    let has_weights_of = |step: u64| {
        let next = first.step(step + 1);
        next.is_whole() && tensors::differences(&next, &start, TensorKind::Weight).is_restored()
    };
    let mut saves: Vec<_> = first.saves().map(|save| save.step).chain([plan.saved_after]).collect();
    saves.sort_unstable_by(|a, b| b.cmp(a));
    // A thread that saves may have been seen some steps late.
    let others = (1..plan.saved_after).rev().take_while(|step| first.step(step + 1).is_whole());
    let mut candidates =
        saves.iter().copied().chain(others).chain(plan.saved_after..first.last_step());
    // Weights stay as they are in a step whose learning rate is zero.
    let is_untrained = has_weights_of(0) && second.loads.is_empty();
    match candidates.find(|&step| has_weights_of(step)).filter(|_| !is_untrained) {
        Some(step) => Ok(step),
        None if second.loads.is_empty() => Err(
            "the second run did not load the checkpoint that the first saved; if the job needs a \
             flag to resume, give the whole command with --then"
                .to_owned(),
        ),
        None if saves[0] >= first.last_step() => Err(format!(
            "the second run may have loaded the checkpoint of step {}, after which the first took no step; \
             let the job take more steps",
            saves[0]
        )),
        None => Ok(saves[0]),
    }
}
