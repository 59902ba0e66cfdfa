//! Finds the one factor between the job's gradients and the tape's, and decides whether it is right.

use super::gradient_pair::Gradient;
use super::joined::JoinedStep;
use super::loss::Loss;
use super::words;

const SUMMED: &str = "gradients are summed over ranks, which is right only if each rank's loss is \
    divided by the size of the global batch; `shardcheck compare` with one process tells";
const SCALED: &str = "the job multiplies all gradients by one factor after the backward, and they \
    are right only if that factor is; `shardcheck compare` with one process tells";

pub enum Verdict {
    Right,
    /// The string says why the factor cannot be judged.
    Unknown(&'static str),
    /// The string describes the factor.
    Wrong(String),
}

pub struct Factor {
    /// What the tape's gradients are multiplied by, to give what the job's should be.
    pub expected: f64,
    pub verdict: Verdict,
    /// Whether all gradients are the tape's times one number.
    pub is_uniform: bool,
}

/// The median of the gradients' own factors, and the share by which rounding may move it.
pub fn measured(gradients: &[Gradient]) -> Option<(f64, f64)> {
    let median = |get: fn(&Gradient) -> f64| {
        let significant = gradients.iter().filter(|gradient| gradient.is_significant());
        let mut values: Vec<_> = significant.map(get).collect();
        values.sort_by(f64::total_cmp);
        values.get(values.len() / 2).copied()
    };
    let share = median(|gradient| gradient.right.tolerance / gradient.right.sketch.norm())?;
    Some((median(|gradient| gradient.factor())?, (share / 2.0).max(1e-4)))
}

/// `others` are the measured factors of the same optimizer's other steps.
pub fn of(step: &JoinedStep, loss: &Loss, gradients: &[Gradient], others: &[f64]) -> Factor {
    let right = loss.right_factors();
    let fitting = |factor: f64| gradients.iter().filter(|gradient| gradient.fits(factor)).count();
    let Some((median, share)) = measured(gradients) else {
        return Factor { expected: right[0], verdict: Verdict::Right, is_uniform: true };
    };
    let is = |other: f64| words::is_near(median, other, share);
    if median <= 0.0 || fitting(median) < gradients.len() || right.iter().any(|&each| is(each)) {
        // Of equally good factors, the first in the list is the usual one.
        let best = right.iter().rev().copied().max_by_key(|&each| (fitting(each), is(each)));
        let expected = best.unwrap_or(right[0]);
        let is_uniform = fitting(expected) == gradients.len();
        return Factor { expected, verdict: Verdict::Right, is_uniform };
    }
    let uniform = |expected, verdict| Factor { expected, verdict, is_uniform: true };
    // A fused kernel clips without an op that the tape could see.
    let may_be_clipped = gradients.iter().any(Gradient::may_be_edited) && median < right[0];
    let norm = gradients.iter().map(|gradient| gradient.job[0].squares).sum::<f64>().sqrt();
    let is_steady = others.iter().any(|&other| is(other));
    let of_group = words::group_factor(median / right[0], &step.group_sizes(), share);
    // A norm may be round by chance, but not in every step.
    if may_be_clipped && (of_group.is_none() || !others.is_empty()) && words::is_round(norm, share)
    {
        return uniform(median, Verdict::Right);
    }
    let verdict = match of_group {
        Some(_) if loss.is_unknown() && median > right[0] => Verdict::Unknown(SUMMED),
        Some(words) => Verdict::Wrong(words),
        None if may_be_clipped && (!is_steady || loss.is_plain_sum()) => Verdict::Unknown(SCALED),
        None => {
            Verdict::Wrong(format!("{} times the right value", words::number(median / right[0])))
        }
    };
    uniform(right[0], verdict)
}
