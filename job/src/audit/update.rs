//! Compares each optimizer step with that of a copy of the optimizer on plain tensors, which is
//! given the job's own gradients.

use std::collections::BTreeSet;

use super::joined::{JoinedStep, PerRank, largest};
use super::location::of_all;
use super::records::{LocalShard, Parameter, Updated, WEIGHT};
use super::results::Check;
use super::scorecard::Scorecard;
use super::words;
use crate::finding::Finding;
use shardcheck_report::Kind;

/// How far a weight or a state is from the prediction.
struct Miss {
    error: f64,
    tolerance: f64,
    /// The size of the predicted change.
    change: f64,
}

/// Adds the parameters whose update is wrong to `reported`, which has those of earlier steps.
pub fn judge<'a>(
    step: &JoinedStep<'a>,
    reported: &mut BTreeSet<&'a str>,
    scorecard: &mut Scorecard,
) {
    let mut wrong = Vec::new();
    for parameter in step.parameters.iter().filter(|parameter| parameter.has_gradient()) {
        let keys: BTreeSet<_> =
            parameter.0.iter().flat_map(|(_, local)| local.results.keys()).collect();
        for key in keys {
            let reason = match miss(parameter, key) {
                Some(miss) if miss.error <= miss.tolerance => {
                    scorecard.count(Check::Updates, true);
                    continue;
                }
                Some(miss) if !miss.tolerance.is_finite() => "the predicted update is not finite",
                Some(_) if let Some(inconclusive) = &step.first.update_inconclusive => inconclusive,
                Some(miss) => {
                    scorecard.count(Check::Updates, false);
                    wrong.push((parameter.name(), key, miss));
                    continue;
                }
                // This state has another shape in the copy. An error in it would show in the
                // weight.
                None if key != WEIGHT && miss(parameter, WEIGHT).is_some() => continue,
                None => step.first.no_update.as_deref().unwrap_or("no rank's optimizer holds them"),
            };
            scorecard.cannot_compare(Check::Updates, parameter.name(), reason);
        }
    }
    let names = || wrong.iter().map(|(name, ..)| *name);
    let excess = |miss: &Miss| miss.error / miss.tolerance;
    if let Some((name, key, miss)) =
        wrong.iter().max_by(|a, b| excess(&a.2).total_cmp(&excess(&b.2)))
        && !names().any(|name| reported.contains(name))
    {
        let message = format!(
            "{} updates {} differently than it would on one device, at step {}",
            step.first.optimizer,
            words::names(names()),
            step.number()
        );
        let [error, tolerance] =
            [miss.error, miss.tolerance].map(|size| words::percent(size, miss.change));
        let subject = if *key == WEIGHT { (*name).to_owned() } else { format!("{key} of {name}") };
        let finding = Finding::new(Kind::Value, message).note(format!(
            "the change in {subject} is off by about {error}, where rounding explains {tolerance}"
        ));
        let finding = finding.note("it was compared with an unsharded copy of the optimizer, given the same gradients and state");
        scorecard.add_finding(
            finding.at(of_all(step, |tape| &tape.step)).about(&words::topic("update", names())),
        );
    }
    reported.extend(names());
}

fn miss(parameter: &PerRank<Parameter>, key: &str) -> Option<Miss> {
    let predicted = |result: &&Updated| result.expected.is_some();
    let holders =
        parameter.0.iter().filter(|(_, local)| local.results.get(key).filter(predicted).is_some());
    let holders = PerRank(holders.copied().collect());
    let (_, first) = holders.0.first()?;
    let result = &first.results[key];
    if result.is_expected_whole
        && result.piece.parts < first.info.weight.parts
        && holders.any(|local| !local.results[key].piece.sketch.is_same(result.piece.sketch))
    {
        return None;
    }
    let job = holders.replicas(|local| Some(local.results[key].piece.clone()));
    let expected = holders.replicas(|local| {
        let sketch = local.results[key].expected.as_ref()?.sketch;
        let whole = LocalShard { part: String::new(), parts: 1, sketch, squares: 0.0 };
        let own_part = LocalShard { sketch, ..local.info.weight.clone() };
        Some(if result.is_expected_whole { whole } else { own_part })
    });
    let before = holders.replicas(|local| match key {
        WEIGHT => Some(local.info.weight.clone()),
        _ => local.state.get(key).cloned(),
    });
    let right = expected.first()?.sketch;
    job.first()?;
    let change = right.distance(before.first().map(|replica| replica.sketch).unwrap_or_default());
    let noises =
        holders.0.iter().filter_map(|(_, local)| Some(local.results[key].expected.as_ref()?.noise));
    let noise = largest(noises) * (first.info.weight.parts as f64).sqrt();
    let errors = job.iter().zip(expected.iter().cycle()).map(|(a, b)| a.sketch.distance(b.sketch));
    let tolerance = 4.0 * noise + result.epsilon * (right.norm() + 8.0 * change);
    Some(Miss { error: largest(errors), tolerance, change })
}
