//! Compares each forward's outputs with the twin's, and finds the first module at which they
//! differ.
//!
//! Only a model's final outputs can fail the audit, and those of blocks from which the twin went on.
//! Elsewhere a rank may rightly hold a `Partial` value, so other outputs serve only to locate a failure.

use super::data;
use super::joined::{JoinedStep, PerRank};
use super::records::{Call, Model, Output};
use super::results::Check;
use super::scorecard::Scorecard;
use super::sketch::{self, Sketch};
use super::words;
use crate::finding::Finding;
use shardcheck_report::Kind;

const GUESSED: &str = "the outputs differ, and so may the order in which plain shards were put \
    together; confirm it with --twin MODULE:FUNCTION";

const BY_RANK: &str = "the twin gives other outputs on each rank, so it is still partly \
    parallelized; supply one with --twin MODULE:FUNCTION";

/// One rank's forward.
struct Forward<'a> {
    model: &'a Model,
    rank: u32,
    call: &'a Call,
    /// The same forward on each rank that was given the same arguments, this one included.
    peers: Vec<&'a Call>,
    amplitude: f64,
}

/// Returns whether the model's outputs are wrong, if that is known. Its gradients then mean nothing.
pub fn judge(step: &JoinedStep, model: &PerRank<Model>, scorecard: &mut Scorecard) -> Option<bool> {
    if let Some(reason) = model.no_twin() {
        scorecard.lacks_twin(reason);
        return None;
    }
    let has_calls = model.any(|local| !local.calls.is_empty());
    let mut is_known = has_calls;
    let (mut finding, masks) = (None, differing_masks(step, model));
    let explanation = || data::differing_batches(step, model);
    for forward in forwards(model) {
        let is_result = |output: &&Output| {
            (output.is_restart || output.module == forward.call.module) && output.twin.is_some()
        };
        // After the first output that differs, the ranks' twins go on from different values.
        let mut has_other_twins = None;
        for result in forward.call.outputs.iter().filter(is_result) {
            let is_part = result.is_slice || forward.adds_up(result);
            if forward.agrees(result) {
                scorecard.count(Check::Outputs, true);
                continue;
            } else if is_part && !result.is_reached && !result.is_restart {
                continue;
            }
            let cause = forward.first_to_differ().unwrap_or(result);
            let is_guess =
                forward.model.has_guessed_layout && !forward.adds_up(cause) && masks.is_none();
            let is_by_rank =
                *has_other_twins.get_or_insert_with(|| forward.has_other_twins(result));
            let by_rank = (masks.is_none() && is_by_rank).then_some(BY_RANK);
            let inconclusive =
                forward.call.inconclusive.as_deref().or(by_rank).or(is_guess.then_some(GUESSED));
            match inconclusive {
                Some(inconclusive) => {
                    is_known = false;
                    scorecard.cannot_compare(Check::Outputs, &forward.name(result), inconclusive)
                }
                None => {
                    scorecard.count(Check::Outputs, false);
                    finding.get_or_insert_with(|| forward.finding(step, cause, result));
                }
            }
        }
    }
    let is_wrong = finding
        .map(|finding| scorecard.add_finding(explanation().or(masks).unwrap_or(finding)))
        .is_some();
    // The gradients of version 1 came from the twin, so any difference makes them useless.
    let is_wrong = is_wrong || (has_calls && !is_known && step.first.tape.is_from_twin);
    (is_wrong || is_known).then_some(is_wrong)
}

fn forwards<'a>(model: &PerRank<'a, Model>) -> Vec<Forward<'a>> {
    let mut forwards = Vec::new();
    for &(rank, local) in &model.0 {
        for (index, call) in local.calls.iter().enumerate() {
            let peers = model.0.iter().filter_map(|(_, other)| other.calls.get(index));
            let peers = peers.filter(|other| other.batch == call.batch).collect();
            forwards.push(Forward {
                model: local,
                rank,
                call,
                peers,
                amplitude: model.amplitude(),
            });
        }
    }
    forwards
}

/// A finding if ranks apply different dropout masks to a replicated activation. That may be
/// harmless, so it is reported only as the explanation of outputs or gradients that differ.
pub fn differing_masks(step: &JoinedStep, model: &PerRank<Model>) -> Option<Finding> {
    let (module, _) = forwards(model)
        .into_iter()
        .find_map(|Forward { call, peers, .. }| {
            peers.iter().find_map(|peer| call.masks.iter().zip(&peer.masks).find(|(a, b)| a != b))
        })?
        .0;
    let message = format!(
        "ranks that hold the same activation drop different elements of it in {module}, at step {}",
        step.number()
    );
    let finding = Finding::new(Kind::Divergence, message);
    let finding = finding
        .note("ranks that share a batch need the same seed for dropout on replicated activations");
    Some(finding.about(&words::topic("dropout", [module.as_str()])))
}

impl<'a> Forward<'a> {
    fn tolerance(&self, output: &Output, twin: Sketch) -> f64 {
        sketch::widened(sketch::TWIN_MARGIN, output.elements) * output.noise
            + 2.0 * self.amplitude * twin.norm()
    }

    fn fits(&self, output: &Output, job: Sketch) -> bool {
        output.twin.is_some_and(|twin| job.distance(twin) <= self.tolerance(output, twin))
    }

    fn agrees(&self, output: &Output) -> bool {
        self.fits(output, output.job)
    }

    fn has_other_twins(&self, output: &Output) -> bool {
        let twins =
            self.same_on_peers(output).filter_map(|same| same.twin_whole.zip(output.twin_whole));
        twins.into_iter().any(|(a, b)| a.distance(b) > self.amplitude * b.norm())
    }

    fn same_on_peers(&self, output: &Output) -> impl Iterator<Item = &'a Output> {
        let key = |output: &Output| (output.module.clone(), output.call, output.path.clone());
        let wanted = key(output);
        self.peers
            .iter()
            .filter_map(move |call| call.outputs.iter().find(|other| key(other) == wanted))
    }

    fn on_peers(&self, output: &Output) -> Vec<Sketch> {
        self.same_on_peers(output).map(|same| same.job).collect()
    }

    fn adds_up(&self, output: &Output) -> bool {
        self.peers.len() > 1 && self.fits(output, self.on_peers(output).into_iter().sum())
    }

    /// The outputs of the modules around the one that returned `outputs[at]`, from the inside out.
    fn enclosing(&self, at: usize) -> impl Iterator<Item = &'a Output> {
        let mut inner = self.call.outputs[at].module.as_str();
        self.call.outputs[at..].iter().filter(move |later| {
            let rest = inner.strip_prefix(&later.module);
            let encloses = rest.is_some_and(|rest| {
                rest.starts_with('.') || (later.module.is_empty() && !rest.is_empty())
            });
            let is_comparable = encloses && later.twin.is_some();
            inner = if is_comparable { &later.module } else { inner };
            is_comparable
        })
    }

    /// The first output that differs and that no enclosing module corrects, as an all-reduce would.
    fn first_to_differ(&self) -> Option<&'a Output> {
        let differs = |&(at, output): &(usize, &Output)| {
            if output.twin.is_none()
                || (output.is_slice && !output.is_restart)
                || self.agrees(output)
            {
                return false;
            }
            let is_reduced = |outer: &Output| {
                self.on_peers(outer).iter().all(|sketch| sketch.is_same(outer.job))
            };
            let is_reduced =
                self.adds_up(output) && self.enclosing(at).next().is_some_and(is_reduced);
            let is_inner = |outer: &&Output| outer.module != self.call.module;
            !is_reduced && !self.enclosing(at).filter(is_inner).any(|outer| self.agrees(outer))
        };
        self.call.outputs.iter().enumerate().find(differs).map(|(_, output)| output)
    }

    fn module(&self, output: &'a Output) -> &'a str {
        if output.module.is_empty() { &self.model.name } else { &output.module }
    }

    fn name(&self, output: &'a Output) -> String {
        format!("{}(){}", self.module(output), output.path)
    }

    fn difference(&self, output: &Output) -> String {
        let twin = output.twin.unwrap_or_default();
        let [error, tolerance] = [output.job.distance(twin), self.tolerance(output, twin)]
            .map(|each| words::percent(each, twin.norm()));
        format!("differs by about {error}, where rounding explains {tolerance}")
    }

    fn finding(&self, step: &JoinedStep, cause: &'a Output, result: &'a Output) -> Finding {
        let message = format!(
            "the output of {} is the first that differs from the twin's, at step {} on rank {}",
            self.name(cause),
            step.number(),
            self.rank
        );
        let mut finding = Finding::new(Kind::Value, message);
        let factor = cause.job.factor(cause.twin.unwrap_or_default());
        if self.adds_up(cause) {
            finding = finding.note(super::patterns::UNREDUCED);
        } else if self.fits(cause, cause.job * factor.recip())
            && let Some(words) = words::group_factor(factor, &step.group_sizes(), 0.02)
        {
            finding = finding.note(format!("it is {words}"));
        }
        finding = finding.note(format!("it {}", self.difference(cause)));
        if !std::ptr::eq(cause, result) {
            finding = finding.note(format!("{} {}", self.name(result), self.difference(result)));
        }
        let tapes = step.tapes.iter().filter(|(rank, _)| *rank == self.rank);
        let finding = finding.at(tapes.flat_map(|(_, tape)| tape.at(&cause.lines)));
        finding.about(&words::topic("output", [self.module(cause)]))
    }
}
