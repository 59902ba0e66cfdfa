//! The steps that both runs have taken, and the comparison of their tensors.

use super::records::{Recorded, Step, TensorKind};
use super::results::Outcome;
use super::tensors::{self, Difference, Differences};
use crate::finding::Finding;
use crate::words;
use shardcheck_report::Kind;

/// Kernels on a GPU add in no fixed order, which may move a gradient in float32 by this share.
const LEAST_TOLERANCE: f64 = 1e-3;
/// After further steps, the weights may differ by this share of how far they have moved.
const DRIFT: f64 = 0.2;

pub struct Comparison<'a> {
    pub first: &'a Recorded,
    /// Each step after the checkpoint: without the stop, and resumed.
    pub steps: Vec<(Step<'a>, Step<'a>)>,
    pub is_same_mesh: bool,
}

/// The result of comparing one part of the state.
pub enum Compared {
    /// The job has no such state.
    Absent,
    Same,
    /// It differs, and the training does not depend on it.
    Unused,
    Differs(Finding),
    /// It cannot be compared, for this reason, and the job may still pass.
    Incomparable(String),
    /// It differs, and that may be right. The text is the problem.
    Undecided(String),
}

impl Compared {
    pub fn outcome(&self) -> Option<Outcome> {
        Some(match self {
            Self::Absent => return None,
            Self::Same => Outcome::Same,
            Self::Unused => Outcome::Unused,
            Self::Differs(_) => Outcome::Differs,
            Self::Incomparable(_) | Self::Undecided(_) => Outcome::NotCompared,
        })
    }
}

pub fn finding(step: &Step, message: String) -> Finding {
    Finding { step: Some(step.number), ..Finding::new(Kind::Resume, message) }
}

/// A sentence on the tensor that differs most.
fn worst<'a>(all: impl Iterator<Item = &'a Difference<'a>>) -> String {
    let share = |each: &Difference| each.distance / each.first;
    all.max_by(|a, b| share(a).total_cmp(&share(b))).map_or(String::new(), |each| {
        let state =
            if each.state.is_empty() { String::new() } else { format!("{} of ", each.state) };
        let rank = each.rank.map(|rank| format!(" on rank {rank}")).unwrap_or_default();
        format!(
            "{state}{}{rank} differs by about {}",
            each.name,
            words::percent(each.distance, each.first)
        )
    })
}

/// Names the tensors, unless they are all that there are.
fn which<'a>(some: impl Iterator<Item = &'a Difference<'a>> + Clone, all: &Differences) -> String {
    let held = all.0.iter().filter(|each| each.first > 0.0).count();
    match some.clone().count() >= held {
        true => String::new(),
        false => format!(" of {}", words::names(some.map(|each| each.name))),
    }
}

impl<'a> Comparison<'a> {
    pub fn new(first: &'a Recorded, second: &'a Recorded, checkpoint: u64) -> Self {
        let steps =
            (1..=second.last_step()).map(|step| (first.step(checkpoint + step), second.step(step)));
        let steps: Vec<_> = steps.take_while(|(a, b)| a.is_whole() && b.is_whole()).collect();
        let is_same_mesh = steps.first().is_some_and(|(a, b)| tensors::is_same_mesh(a, b));
        Self { first, steps, is_same_mesh }
    }

    fn at_start(&self, kind: TensorKind) -> (&Step<'a>, Differences<'a>) {
        let (first, second) = &self.steps[0];
        (first, tensors::differences(first, second, kind))
    }

    pub fn weights(&self) -> Compared {
        let (step, all) = self.at_start(TensorKind::Weight);
        if all.0.is_empty() {
            return Compared::Undecided("the two runs have no weights in common".to_owned());
        } else if all.is_restored() {
            return Compared::Same;
        }
        let lost = all.unrestored();
        let initial =
            tensors::differences(&self.first.step(1), &self.steps[0].1, TensorKind::Weight);
        let is_initial = |each: &Difference| {
            initial.unrestored().all(|other| (other.name, other.rank) != (each.name, each.rank))
        };
        let is_rounded = lost.clone().all(|each| each.distance < each.first / 256.0);
        let (how, remedy) = if lost.clone().all(is_initial) {
            (
                "start again from their initial values",
                "look for keys that `strict=False` skips, and for a load that comes before the weights are built or cast",
            )
        } else if is_rounded {
            (
                "are restored only roughly",
                "the checkpoint may hold them in 16 bits, or be of another step; save the master weights too",
            )
        } else {
            (
                "are not restored",
                "look for shards that are loaded in the wrong order, or for an initialization after the load",
            )
        };
        let message = format!("the weights{} {how}", which(lost.clone(), &all));
        Compared::Differs(finding(step, message).note(worst(lost)).note(remedy))
    }

    pub fn optimizer_state(&self) -> Compared {
        let (step, all) = self.at_start(TensorKind::State);
        let lost = all.unrestored();
        let Some(first) = lost.clone().next() else {
            return if all.0.is_empty() { Compared::Absent } else { Compared::Same };
        };
        let optimizer = step.ranks[first.rank.unwrap_or(0)]
            .get(first.call)
            .map_or("the optimizer", |call| &call.optimizer);
        let is_zero = lost.clone().all(|each| each.second == 0.0);
        let how = if is_zero { "starts again from zero" } else { "is not restored" };
        let finding =
            finding(step, format!("{optimizer}'s state{} {how}", which(lost.clone(), &all)));
        Compared::Differs(match is_zero {
            true => finding.note("save the optimizer's state on every rank that has a part of it, and load it after the optimizer is built"),
            false => finding.note(worst(lost)).note("a rank may have loaded another's shard, or the state may have been cast to the weights' dtype"),
        })
    }

    /// The share by which rounding may move what a step computes. It adds up over the steps.
    pub fn tolerance(&self, at: usize) -> f64 {
        let amplitude = self.steps[at].0.states().map(|state| state.amplitude).fold(0.0, f64::max);
        (4.0 * amplitude).max(LEAST_TOLERANCE) * (at + 1) as f64
    }

    /// Buffers are recorded after the step's forward, so they are compared after the batches.
    pub fn buffers(&self) -> Compared {
        let (step, mut all) = self.at_start(TensorKind::Buffer);
        if !self.is_same_mesh {
            // Statistics of a rank's batch differ on another mesh.
            let moved = tensors::differences(&self.first.step(1), step, TensorKind::Buffer);
            all.0.retain(|each| {
                each.epsilon == 0.0 || moved.unrestored().all(|other| other.name != each.name)
            });
        }
        let tolerance =
            |each: &Difference| if each.epsilon == 0.0 { 0.0 } else { self.tolerance(0) };
        let lost = all.unrestored().filter(|each| each.distance > tolerance(each) * each.first);
        if lost.clone().next().is_none() {
            return if all.0.is_empty() { Compared::Absent } else { Compared::Same };
        }
        let message = format!("the buffers{} are not restored", which(lost.clone(), &all));
        let remedy = "save the model's `state_dict()`, and each rank's own if its buffers differ from the others'";
        Compared::Differs(finding(step, message).note(worst(lost)).note(remedy))
    }

    /// The distance between the runs' gradients in a step, as a share of their norm.
    pub fn gradient_error(&self, at: usize) -> f64 {
        let all = tensors::differences(&self.steps[at].0, &self.steps[at].1, TensorKind::Gradient);
        all.total(|each| each.distance) / all.total(|each| each.first).max(f64::MIN_POSITIVE)
    }

    pub fn gradients(&self) -> Compared {
        let is_off = |at: &usize| self.gradient_error(*at) > self.tolerance(*at);
        let Some(at) = (0..self.steps.len()).find(is_off) else { return Compared::Same };
        if !self.is_same_mesh {
            return Compared::Incomparable(
                "the gradients differ on the other mesh, as they may with dropout, BatchNorm or a mean \
                 over each rank's tokens; `shardcheck audit` checks them"
                    .to_owned(),
            );
        }
        // Later gradients differ too if the update does, which is the better explanation.
        if self.drifted().is_some_and(|(drifted, _)| drifted <= at) {
            return Compared::Same;
        }
        let (step, error) = (&self.steps[at].0, words::percent(self.gradient_error(at), 1.0));
        let message = format!(
            "the gradients of step {} differ by about {error}, although all that was compared is restored",
            step.number
        );
        Compared::Differs(finding(step, message).note(
            "look for state outside the model and the optimizer: a counter that weighs a loss, a \
             `torch.Generator` of your own, the labels, or a teacher or target network",
        ))
    }

    /// The first step before which the weights differ, and by what share of their movement.
    fn drifted(&self) -> Option<(usize, f64)> {
        let distance =
            |a, b| tensors::differences(a, b, TensorKind::Weight).total(|each| each.distance);
        let shares = self.steps.iter().enumerate().skip(1).map(|(at, (first, second))| {
            (at, distance(first, second) / distance(&self.steps[0].0, first).max(f64::MIN_POSITIVE))
        });
        shares.into_iter().find(|&(at, share)| share > DRIFT.max(8.0 * self.tolerance(at - 1)))
    }

    pub fn updates(&self) -> Compared {
        let Some((at, share)) = self.drifted() else {
            return if self.steps.len() > 1 { Compared::Same } else { Compared::Absent };
        };
        let (step, error) = (&self.steps[at - 1].0, words::percent(share, 1.0));
        let message = format!(
            "the update of step {} differs by about {error}, although its gradients agree",
            step.number
        );
        Compared::Differs(finding(step, message).note(
            "look for state that the optimizer keeps outside its `state` and `param_groups`, and for \
             code that changes the weights between steps",
        ))
    }
}
