//! Finds updates that are mostly rounded away, because the weights are kept in 16 bits.

use std::collections::BTreeSet;
use std::iter::Sum;

use serde::Deserialize;

use super::joined::{JoinedStep, PerRank};
use super::location::of_all;
use super::records::{Parameter, real};
use super::scorecard::Scorecard;
use super::words;
use crate::finding::Finding;
use shardcheck_report::Kind;

/// Losing more than this share of an update is a finding.
const MOST_LOST: f64 = 0.5;

/// Sums over a weight's elements. `intended` is that of the squares of the change in float32, and
/// `kept` that of its products with the real change.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Rounding {
    #[serde(deserialize_with = "real")]
    intended: f64,
    #[serde(deserialize_with = "real")]
    kept: f64,
    /// The variance of `kept`, if the optimizer should round stochastically.
    #[serde(deserialize_with = "real")]
    variance: f64,
    /// The same at the schedule's highest learning rate, if the weight is rounded to the nearest.
    #[serde(deserialize_with = "real")]
    intended_at_peak: f64,
    #[serde(deserialize_with = "real")]
    kept_at_peak: f64,
}

impl Sum for Rounding {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            intended: a.intended + b.intended,
            kept: a.kept + b.kept,
            variance: a.variance + b.variance,
            intended_at_peak: a.intended_at_peak + b.intended_at_peak,
            kept_at_peak: a.kept_at_peak + b.kept_at_peak,
        })
    }
}

impl Rounding {
    /// The share that is lost. During a warm-up, that is the share that will be lost after it.
    fn lost(self) -> f64 {
        let at_peak = 1.0 - self.kept_at_peak / self.intended_at_peak;
        (1.0 - self.kept / self.intended).min(at_peak).clamp(0.0, 1.0)
    }

    /// Whether most of the update is lost, by more than stochastic rounding could by chance.
    fn is_mostly_lost(self) -> bool {
        let chance = 3.0 * self.variance.sqrt() / self.intended;
        self.lost() > MOST_LOST && 1.0 - self.kept / self.intended - chance > MOST_LOST
    }
}

/// The sum over one copy of each of a parameter's shards.
fn of(parameter: &PerRank<Parameter>) -> Rounding {
    let mut parts = BTreeSet::new();
    let shards = parameter.0.iter().filter(|(_, local)| parts.insert(&local.info.weight.part));
    shards.filter_map(|(_, local)| local.rounding).sum()
}

/// Whether the job raises its learning rate by hand, so that the highest one is not known.
fn is_warming_up(steps: &[&JoinedStep]) -> bool {
    let setting = |step: &JoinedStep, key: &str| {
        step.parameters.iter().find_map(|parameter| *parameter.first().settings.get(key)?)
    };
    let [first, .., last] = steps else { return false };
    setting(last, "lr") > setting(first, "lr") && setting(last, "initial_lr").is_none()
}

pub fn judge(steps: &[JoinedStep], scorecard: &mut Scorecard) {
    for index in steps.iter().map(|step| step.first.index).collect::<BTreeSet<_>>() {
        let steps: Vec<_> = steps.iter().filter(|step| step.first.index == index).collect();
        let parameters = || steps.iter().flat_map(|step| &step.parameters);
        let total: Rounding = parameters().map(of).sum();
        let (Some(step), true) = (steps.last(), total.intended > 0.0) else { continue };
        let lost = total.lost();
        scorecard.audit.lost_update = Some(scorecard.audit.lost_update.unwrap_or(0.0).max(lost));
        if !total.is_mostly_lost() {
            continue;
        }
        let message = format!(
            "{:.0}% of {}'s update is rounded away, because the weights are kept in 16 bits",
            100.0 * lost,
            step.first.optimizer
        );
        if is_warming_up(&steps) {
            scorecard.warn(format!(
                "{message}; the learning rate is still rising, so audit a later step with --after"
            ));
            continue;
        }
        let worst = step.parameters.iter().filter(|parameter| of(parameter).lost() > MOST_LOST);
        let finding = Finding::new(Kind::Value, message)
            .note(format!(
                "most of the change in {} is less than half a unit in the weight's last place",
                words::names(worst.map(PerRank::name))
            ))
            .note(
                "keep the weights in float32 and compute in 16 bits, by autocast or FSDP's mixed \
                 precision, or use an optimizer with Kahan summation or stochastic rounding",
            );
        scorecard.step = step.number();
        scorecard.add_finding(finding.at(of_all(step, |tape| &tape.step)).about("rounded-away"));
    }
}
