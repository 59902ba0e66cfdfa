//! Classifies how a wrong gradient differs from the right one, which points to the mistake.

use std::collections::BTreeSet;

use super::gradient_pair::Gradient;
use super::joined::{JoinedStep, are_same, error};
use super::location::{self, Location, of_all};
use super::scorecard::Scorecard;
use super::sketch::Sketch;
use super::words;
use crate::finding::Finding;
use shardcheck_report::{Kind, SourceLine};

const EDITED: &str = "the job changes these gradients after the backward, which had them right";
pub const UNREDUCED: &str =
    "each rank holds a part, and the parts add up to the right value: an all-reduce is missing";
/// The lines that change gradients leave room for those of `backward()` and `step()`.
const MOST_EDITS: usize = 5;

#[derive(Clone, PartialEq)]
pub enum Pattern {
    Missing,
    NotCleared,
    /// Replicas add up to the right value.
    Unreduced,
    /// Replicas average to the right value.
    NotAveraged,
    /// The gradient is a multiple of the right value. The string describes the factor.
    Factor(String),
    /// Each rank scaled its shard differently. The string describes the factors.
    FactorByRank(String),
    Differs,
}

/// Classifies a gradient that differs. An `Err` says why the difference may be intended.
pub fn of(step: &JoinedStep, gradient: &Gradient) -> Result<Pattern, String> {
    let Gradient { job, right, .. } = gradient;
    let is_right = |sketch: Sketch| sketch.distance(right.sketch) <= right.tolerance;
    let mean = Sketch::mean(job.iter().map(|replica| replica.sketch));
    let (sizes, factor) = (step.group_sizes(), gradient.factor());
    // A wide tolerance must not make any factor look like the size of a group.
    let share = (0.01 + right.tolerance / right.sketch.norm()).min(0.1);
    let is_multiple = gradient.is_significant() && gradient.fits(factor);
    let with_previous = |previous: Sketch| {
        let rounding = 2.0 * step.amplitude(gradient.parameter) * previous.norm();
        error(job, right.sketch + previous) <= right.tolerance + rounding
    };
    Ok(if job.iter().all(|replica| replica.squares == 0.0) {
        Pattern::Missing
    } else if gradient.previous.is_some_and(with_previous) {
        Pattern::NotCleared
    } else if let Some(words) = factors_by_rank(gradient) {
        Pattern::FactorByRank(words)
    } else if !are_same(job) && is_right(mean) {
        Pattern::NotAveraged
    } else if !are_same(job) && sizes.keys().any(|&size| is_right(mean * size.into())) {
        Pattern::Unreduced
    } else if is_multiple && let Some(words) = words::group_factor(factor, &sizes, share) {
        Pattern::Factor(words)
    } else if gradient.was_right() {
        return Err(EDITED.to_owned());
    } else {
        Pattern::Differs
    })
}

/// Describes the ranks' factors, if each multiplied a right gradient by a different one.
fn factors_by_rank(gradient: &Gradient) -> Option<String> {
    let share = (2.0 * gradient.parameter.first().info.epsilon).max(1e-5);
    let mut factors = Vec::new();
    for (rank, local) in gradient.parameter.0.iter().filter(|_| gradient.was_right()) {
        let (before, after) = (local.after_backward.as_ref()?, local.unclipped()?.sketch);
        if before.squares > 0.0 {
            let factor = after.factor(before.sketch);
            (after.distance(before.sketch * factor) <= share * after.norm()).then_some(())?;
            factors.push((rank, factor));
        }
    }
    let &(rank, factor) = factors.first()?;
    let &(other, theirs) = factors.iter().find(|other| !words::is_near(other.1, factor, share))?;
    let [factor, theirs] = [factor, theirs].map(words::number);
    Some(format!("by {factor} on rank {rank} and by {theirs} on rank {other}"))
}

impl Pattern {
    fn topic(&self) -> &'static str {
        match self {
            Self::Missing => "missing",
            Self::NotCleared => "not-cleared",
            Self::Unreduced => "unreduced",
            Self::NotAveraged => "not-averaged",
            Self::Factor(_) => "factor",
            Self::FactorByRank(_) => "factor-by-rank",
            Self::Differs => "differs",
        }
    }

    fn explanation(&self) -> Option<String> {
        Some(match self {
            Self::Missing => "the job has no gradient there, or only zeros".to_owned(),
            Self::NotCleared => {
                "`.grad` still holds the previous step's gradient: `zero_grad()` was not called"
                    .to_owned()
            }
            Self::Unreduced => UNREDUCED.to_owned(),
            Self::NotAveraged => {
                "each rank has the gradient of its own batch, and their mean is the \
                right value: nothing averages them"
                    .to_owned()
            }
            Self::Factor(words) => format!("it is {words}"),
            Self::FactorByRank(words) => format!(
                "it was right after the backward and was then multiplied {words}, as by clipping to \
                 each rank's own norm"
            ),
            Self::Differs => return None,
        })
    }

    fn remedy(&self) -> Option<&'static str> {
        Some(match self {
            Self::Missing => {
                "look for a `zero_grad()` before the step, gradient sync that is left off, or a \
                 reentrant checkpoint or a collective that autograd does not go through"
            }
            Self::Unreduced => {
                "all-reduce the gradient of whatever is replicated and is then used on a shard: a \
                 parameter before the step, and an activation in the backward"
            }
            Self::NotAveraged => {
                "call the model through DDP, sync on the last micro-batch, and put every parameter \
                 under DDP or `fully_shard`"
            }
            Self::Factor(_) => {
                "look for a sum in place of a mean, a reduction or a division that runs twice, or a \
                 collective that autograd does not go through"
            }
            Self::Differs => {
                "a backward must be the derivative of its forward, with the adjoint of each collective"
            }
            Self::NotCleared | Self::FactorByRank(_) => return None,
        })
    }

    fn is_like(&self, other: &Self) -> bool {
        self == other || matches!((self, other), (Self::FactorByRank(_), Self::FactorByRank(_)))
    }
}

/// What has been reported so far, so that one mistake gives one finding.
#[derive(Default)]
pub struct Reported<'a> {
    parameters: BTreeSet<&'a str>,
    /// The first line of each mistake that was located in the backward.
    lines: BTreeSet<(&'a str, u32)>,
    /// Each pattern with the backward that showed it. Several optimizers may step after that.
    patterns: BTreeSet<(u64, &'static str)>,
}

impl<'a> Reported<'a> {
    /// Adds one finding for each pattern. `wrong` is in the model's order. A mistake in the backward
    /// also corrupts the gradients of all earlier layers, so the pattern nearest to the loss leads.
    pub fn add(
        &mut self,
        step: &JoinedStep<'a>,
        wrong: &[(Pattern, &Gradient<'a>)],
        compared: usize,
        scorecard: &mut Scorecard,
    ) {
        let mut groups: Vec<(&Pattern, Vec<&Gradient>)> = Vec::new();
        for (pattern, gradient) in wrong.iter().rev() {
            match groups.iter_mut().find(|(known, _)| known.is_like(pattern)) {
                Some((_, members)) => members.push(gradient),
                None => groups.push((pattern, vec![gradient])),
            }
        }
        let location = location::of(step);
        let follows = |pattern: &Pattern| location.is_some() || *pattern == Pattern::Differs;
        let mut upstream = Vec::new();
        for (_, members) in groups.extract_if(1.., |(pattern, _)| follows(pattern)) {
            upstream.extend(members.iter().map(|gradient| gradient.name()));
        }
        for (pattern, mut members) in groups {
            if *pattern != Pattern::Differs {
                members.reverse();
            }
            let lines = lines(step, pattern, location.as_ref());
            let first = lines.first().filter(|_| location.is_some());
            let is_new = [
                members.iter().any(|gradient| !self.parameters.contains(gradient.name())),
                first.is_none_or(|line| self.lines.insert((&line.file, line.line))),
                step.first.tape.is_from_twin
                    || self.patterns.insert((step.first.tape.last_pass, pattern.topic())),
            ];
            if is_new.contains(&false) {
                continue;
            }
            let mut finding =
                finding(step, pattern, &members, compared, location.as_ref()).at(lines);
            if !upstream.is_empty() {
                let names = words::names(std::mem::take(&mut upstream));
                finding = finding.note(format!("earlier in the model, these differ too: {names}"));
            }
            finding.notes.extend(pattern.remedy().map(str::to_owned));
            scorecard.add_finding(finding);
        }
        self.parameters.extend(wrong.iter().map(|(_, gradient)| gradient.name()));
        if let Some(location) = location.filter(|_| scorecard.audit.activations.is_empty()) {
            scorecard.audit.activations = location.errors(step.number());
        }
    }
}

/// The lines to look at, the most suspicious first.
fn lines<'a>(
    step: &JoinedStep<'a>,
    pattern: &Pattern,
    location: Option<&Location<'a>>,
) -> Vec<&'a SourceLine> {
    let mut lines: Vec<_> = of_all(step, |tape| &tape.culprits).collect();
    if *pattern == Pattern::Missing {
        lines.extend(of_all(step, |tape| &tape.cuts));
    }
    match location {
        Some(location) if lines.is_empty() => lines.extend(location.lines(step)),
        Some(_) => {}
        // The activations' gradients are right, so the mistake is in what became of the weights'.
        None => {
            let ends = of_all(step, |tape| &tape.backward).chain(of_all(step, |tape| &tape.step));
            let mut edits: Vec<&SourceLine> = Vec::new();
            for line in of_all(step, |tape| &tape.edits) {
                edits.extend((edits.len() < MOST_EDITS && !edits.contains(&line)).then_some(line));
            }
            lines.extend(edits.into_iter().chain(ends));
        }
    }
    lines
}

fn finding(
    step: &JoinedStep,
    pattern: &Pattern,
    members: &[&Gradient],
    compared: usize,
    location: Option<&Location>,
) -> Finding {
    let names = || members.iter().map(|gradient| gradient.name());
    let message =
        format!("the gradient of {} is wrong at step {}", words::names(names()), step.number());
    let mut finding = Finding::new(Kind::Gradient, message);
    finding.notes.extend(pattern.explanation().into_iter().chain(location.map(Location::note)));
    let excess = |gradient: &&&Gradient| gradient.error() / gradient.right.tolerance;
    if let Some(worst) = members.iter().max_by(|a, b| excess(a).total_cmp(&excess(b))) {
        let norm = worst.right.sketch.norm();
        let [error, tolerance] =
            [worst.error(), worst.right.tolerance].map(|size| words::percent(size, norm));
        finding = finding.note(match worst.name() {
            name if norm == 0.0 => format!("the true gradient of {name} is zero"),
            name if !worst.error().is_finite() => format!("the gradient of {name} is not finite"),
            name => format!("{name} is off by about {error}, where rounding explains {tolerance}"),
        });
    }
    let finding =
        finding.note(format!("{} of {compared} gradients differ in this way", members.len()));
    finding.about(&words::topic(pattern.topic(), names()))
}
