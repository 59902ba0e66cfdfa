//! Compares each gradient, before it is clipped, with the tape's.

use std::collections::{BTreeMap, BTreeSet};

use super::data;
use super::factor::{self, Factor, Verdict};
use super::gradient_pair::Gradient;
use super::joined::{JoinedStep, PerRank};
use super::location::of_all;
use super::loss::Loss;
use super::patterns::{self, Pattern, Reported};
use super::records::Parameter;
use super::results::{Check, GradientError};
use super::scorecard::Scorecard;
use super::sketch::Sketch;
use super::{outputs, words};
use crate::finding::Finding;
use shardcheck_report::Kind;

const NOT_FINITE: &str = "the tape's gradients are not finite either";
const SENSITIVE: &str = "rounding alone could change these gradients by half; try float32";
const UNREACHED: &str = "the tape does not lead from a loss to them; their gradients may not come \
    from `backward`, or the forward may read copies of them that were made in a way it cannot follow";
const MAY_BE_SHARDED: &str = "their values are constant, so it is not known whether ranks hold \
    copies or shards of them; set `tensor_model_parallel` on the sharded ones, or supply --twin";

/// The check of gradients, with what it remembers from step to step.
#[derive(Default)]
pub struct Gradients<'a> {
    /// The gradients that the optimizer was given in its previous step.
    previous: BTreeMap<(&'a str, &'a str), Sketch>,
    reported: Reported<'a>,
    /// The steps whose gradients the job clipped by hand, each as its optimizer and its number.
    pub clipped_by_hand: BTreeSet<(u32, u64)>,
}

/// A step's gradients that can be compared, and the factor that they should have.
struct Comparison<'a> {
    gradients: Vec<Gradient<'a>>,
    factor: Factor,
    undoes_clip: bool,
    /// Whether the job's gradients include the loss scale.
    is_scaled: bool,
}

fn why_not(step: &JoinedStep, gradient: &Gradient) -> Option<String> {
    let is_unreached = !gradient.parameter.any(|local| local.tape.is_some());
    step.no_tape(gradient.parameter).or_else(|| match () {
        () if gradient.job.is_empty() => Some("some of their shards were not seen".to_owned()),
        () if !gradient.right.tolerance.is_finite() => Some(NOT_FINITE.to_owned()),
        () if is_unreached && gradient.error() > 0.0 => Some(UNREACHED.to_owned()),
        () => None,
    })
}

/// The gradients that can be compared, with the tape's unscaled if the job's are.
fn comparable<'a>(
    step: &'a JoinedStep<'a>,
    parameters: &[&'a PerRank<'a, Parameter>],
    undoes_clip: bool,
) -> (Vec<Gradient<'a>>, bool) {
    let all = parameters.iter().map(|parameter| Gradient::new(step, parameter, undoes_clip));
    let mut gradients: Vec<_> = all.filter(|gradient| why_not(step, gradient).is_none()).collect();
    let scale = step.first.loss_scale;
    let by_scaler = gradients.iter().any(|gradient| {
        let local = gradient.parameter.first();
        local.clips.first().map_or(local.is_unscaled, |clip| clip.is_unscaled)
    });
    let is_small = |(factor, _)| factor * f64::from(step.ranks) < scale.sqrt().recip();
    let is_unscaled =
        by_scaler || (scale > 1.0 && factor::measured(&gradients).is_some_and(is_small));
    gradients.iter_mut().filter(|_| is_unscaled).for_each(|gradient| gradient.unscale(scale));
    (gradients, scale != 1.0 && !is_unscaled)
}

fn compare<'a>(
    step: &'a JoinedStep<'a>,
    steps: &'a [JoinedStep<'a>],
    loss: &Loss,
    parameters: &[&'a PerRank<'a, Parameter>],
) -> Comparison<'a> {
    let is_other =
        |other: &&JoinedStep| other.first.index == step.first.index && !std::ptr::eq(*other, step);
    let with = |undoes_clip: bool| {
        let measured = |other: &'a JoinedStep<'a>| {
            let parameters: Vec<_> = other.parameters.iter().collect();
            Some(factor::measured(&comparable(other, &parameters, undoes_clip).0)?.0)
        };
        let others: Vec<_> = steps.iter().filter(is_other).filter_map(measured).collect();
        let (gradients, is_scaled) = comparable(step, parameters, undoes_clip);
        let factor = factor::of(step, loss, &gradients, &others);
        Comparison { gradients, factor, undoes_clip, is_scaled }
    };
    let clip = |step: &JoinedStep| step.parameters.iter().find_map(PerRank::hand_clip);
    let as_given = with(false);
    // A late factor that is the same in every step, or that divides by the tokens, is no clip.
    let is_fixed = steps.iter().filter(is_other).any(|other| clip(other) == clip(step));
    let normalizes = loss.normalizing().any(|factor| factor == as_given.factor.expected)
        && as_given.factor.is_uniform
        && matches!(as_given.factor.verdict, Verdict::Right)
        && loss.is_plain_sum();
    if clip(step).is_none() || is_fixed || normalizes { as_given } else { with(true) }
}

impl<'a> Gradients<'a> {
    /// Returns whether each gradient is right, by name. Those that could not be compared are left out.
    pub fn judge(
        &mut self,
        step: &'a JoinedStep<'a>,
        steps: &'a [JoinedStep<'a>],
        parameters: &[&'a PerRank<'a, Parameter>],
        scorecard: &mut Scorecard,
    ) -> BTreeMap<&'a str, bool> {
        let is_used = |local: &Parameter| local.gradient.is_some() || local.tape.is_some();
        let parameters: Vec<_> =
            parameters.iter().filter(|each| each.any(is_used)).copied().collect();
        for parameter in &parameters {
            if let Some(reason) = why_not(step, &Gradient::new(step, parameter, false)) {
                scorecard.cannot_compare(Check::Gradients, parameter.name(), &reason);
            }
        }
        let loss = Loss::new(step);
        let Comparison { mut gradients, factor, undoes_clip, is_scaled } =
            compare(step, steps, &loss, &parameters);
        for gradient in &mut gradients {
            gradient.expect(factor.expected);
            let skipped = gradient.parameter.replicas(|local| local.skipped_gradient.clone());
            let previous = self.previous.get(&gradient.parameter.key()).copied();
            gradient.previous = previous.or(skipped.first().map(|replica| replica.sketch));
        }
        let (verdicts, wrong) = sort(step, &gradients, &factor.verdict, scorecard);
        let explanation = || {
            step.models.iter().find_map(|model| {
                data::differing_batches(step, model)
                    .or_else(|| outputs::differing_masks(step, model))
            })
        };
        if let Some(finding) =
            stale(step, &parameters).or_else(|| wrong.first().and_then(|_| explanation()))
        {
            scorecard.add_finding(finding);
        } else if !wrong.is_empty() {
            self.reported.add(step, &wrong, gradients.len(), scorecard);
        } else if !gradients.is_empty() && verdicts.len() == gradients.len() {
            match still_scaled(step, &gradients).filter(|_| is_scaled) {
                Some(finding) => scorecard.add_finding(finding),
                None => loss.judge(factor.expected, takes_turns(step, steps), scorecard),
            }
        }
        if undoes_clip {
            self.clipped_by_hand.insert((step.first.index, step.first.number));
        }
        for parameter in &step.parameters {
            let gradient = parameter.final_gradients().first().map(|first| first.sketch);
            self.previous.extend(gradient.map(|sketch| (parameter.key(), sketch)));
        }
        verdicts
    }
}

fn takes_turns(step: &JoinedStep, steps: &[JoinedStep]) -> bool {
    let mut others = steps.iter().filter(|other| other.first.index != step.first.index).peekable();
    others.peek().is_some()
        && others.all(|other| other.first.tape.last_pass != step.first.tape.last_pass)
}

type Sorted<'a, 'b> = (BTreeMap<&'a str, bool>, Vec<(Pattern, &'b Gradient<'a>)>);

/// Counts each gradient as right, wrong or not compared, and gives the wrong ones their patterns.
fn sort<'a, 'b>(
    step: &JoinedStep,
    gradients: &'b [Gradient<'a>],
    factor: &Verdict,
    scorecard: &mut Scorecard,
) -> Sorted<'a, 'b> {
    let total = gradients.iter().map(|each| each.right.sketch.norm().powi(2)).sum::<f64>().sqrt();
    let (mut verdicts, mut wrong) = (BTreeMap::new(), Vec::new());
    for gradient in gradients {
        let (norm, tolerance) = (gradient.right.sketch.norm(), gradient.right.tolerance);
        let may_be_sharded = gradient.parameter.any(|local| local.may_be_sharded);
        let inconclusive = gradient.parameter.find(|local| local.inconclusive.clone());
        let inconclusive = inconclusive.or(may_be_sharded.then(|| MAY_BE_SHARDED.to_owned()));
        // A gradient that is near the tape's is right, however much rounding might have moved it.
        let is_vague =
            !gradient.is_significant() && tolerance > 0.05 * total && gradient.error() > 0.1 * norm;
        // A wrong factor is told from all gradients together, more finely than from any one.
        let fits =
            gradient.fits(1.0) && (matches!(factor, Verdict::Right) || !gradient.is_significant());
        let outcome = match (fits, inconclusive, factor) {
            (true, ..) if is_vague => Err(SENSITIVE.to_owned()),
            (true, ..) => Ok(None),
            (_, Some(inconclusive), _) => Err(inconclusive),
            (_, _, Verdict::Unknown(reason)) => Err((*reason).to_owned()),
            (_, _, Verdict::Wrong(words)) => Ok(Some(Pattern::Factor(words.clone()))),
            (_, _, Verdict::Right) => patterns::of(step, gradient).map(Some),
        };
        match outcome {
            Err(reason) => scorecard.cannot_compare(Check::Gradients, gradient.name(), &reason),
            Ok(pattern) => {
                scorecard.count(Check::Gradients, pattern.is_none());
                scorecard.audit.note_gradient(GradientError {
                    name: gradient.name().to_owned(),
                    step: step.number(),
                    norm,
                    error: gradient.error().min(f64::MAX),
                    tolerance,
                });
                *verdicts.entry(gradient.name()).or_insert(true) &= pattern.is_none();
                wrong.extend(pattern.map(|pattern| (pattern, gradient)));
            }
        }
    }
    (verdicts, wrong)
}

/// Finds a forward that read a copy of a weight from before the last step.
fn stale(step: &JoinedStep, parameters: &[&PerRank<Parameter>]) -> Option<Finding> {
    let is_stale =
        |each: &&&PerRank<Parameter>| each.any(|l| l.stale.is_some() && l.gradient.is_some());
    let stale: Vec<_> = parameters.iter().filter(is_stale).collect();
    let (rank, lines) =
        stale.first()?.0.iter().find_map(|(rank, l)| Some((rank, l.stale.as_ref()?)))?;
    let names = || stale.iter().map(|parameter| parameter.name());
    let message = format!(
        "the forward of step {} uses copies of {} from before the last step",
        step.number(),
        words::names(names())
    );
    let finding = Finding::new(Kind::Value, message).note(
        "make the copies again after each step; autocast keeps its casts until its block ends, so \
         enter it inside the loop",
    );
    let tapes = step.tapes.iter().filter(|(other, _)| other == rank);
    Some(
        finding
            .at(tapes.flat_map(|(_, tape)| tape.at(lines)))
            .about(&words::topic("stale", names())),
    )
}

fn still_scaled(step: &JoinedStep, gradients: &[Gradient]) -> Option<Finding> {
    let is_scaled = |gradient: &Gradient| {
        let local = gradient.parameter.first();
        let last = local.clips.last().map(|clip| &clip.after).or(local.gradient.as_ref());
        let is_untouched =
            last.zip(local.gradient.as_ref()).is_some_and(|(a, b)| a.sketch == b.sketch);
        !local.is_unscaled && local.fused_scale == 1.0 && local.hand_clip == 1.0 && is_untouched
    };
    gradients.iter().all(is_scaled).then(|| {
        let message = format!(
            "gradients are {} times the right value at step {}, which is the loss scale",
            words::number(step.first.loss_scale),
            step.number()
        );
        Finding::new(Kind::Gradient, message)
            .note("unscale them before the step, as `scaler.step(optimizer)` does")
            .at(of_all(step, |tape| &tape.step))
            .about("still-scaled")
    })
}
