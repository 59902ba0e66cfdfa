//! Checks that replicated weights, gradients and optimizer state agree across ranks.

use std::collections::{BTreeMap, BTreeSet};

use super::joined::{JoinedStep, PerRank, Replica, are_same, error};
use super::records::{Parameter, ParameterInfo, WEIGHT};
use super::results::Check;
use super::scorecard::Scorecard;
use super::words;
use crate::finding::Finding;
use shardcheck_report::Kind;

#[derive(Default)]
pub struct Replicas<'a> {
    /// For each parameter, how far updates from unequal gradients may have moved its replicas
    /// apart.
    allowances: BTreeMap<&'a str, f64>,
    /// The parameters whose gradients were right on every rank, and yet not the same.
    drifting: BTreeSet<&'a str>,
}

/// Tensors whose replicas differ, with those replicas.
#[derive(Default)]
struct Differing<'a>(Vec<(&'a str, Vec<Replica>)>);

impl<'a> Differing<'a> {
    fn check(
        &mut self,
        name: &'a str,
        replicas: Vec<Replica>,
        tolerance: f64,
        scorecard: &mut Scorecard,
    ) {
        let [first, _, ..] = &replicas[..] else { return };
        let agree = error(&replicas, first.sketch) <= tolerance;
        if !agree && replicas.iter().all(|replica| !replica.sketch.is_finite()) {
            let reason = "they are not finite on any rank";
            return scorecard.cannot_compare(Check::Replicas, name, reason);
        }
        scorecard.count(Check::Replicas, agree);
        if !agree {
            self.0.push((name, replicas));
        }
    }

    fn names(&self) -> impl Iterator<Item = &'a str> {
        self.0.iter().map(|(name, _)| *name)
    }

    /// `what` is a plural noun, and `when` ends the sentence.
    fn report(&self, what: &str, when: &str, scorecard: &mut Scorecard) {
        let Some((name, replicas)) = self.0.first() else { return };
        let message =
            format!("the {what} of {}: replicas differ {when}", words::names(self.names()));
        let distance = |replica: &Replica| replica.sketch.distance(replicas[0].sketch);
        let farthest = replicas.iter().max_by(|a, b| distance(a).total_cmp(&distance(b)));
        let other = farthest.unwrap_or(&replicas[0]);
        let finding = Finding::new(Kind::Divergence, message).note(format!(
            "{name} on {} differs by about {} from its replica on {}",
            words::ranks(&other.ranks),
            words::percent(distance(other), replicas[0].sketch.norm().max(other.sketch.norm())),
            words::ranks(&replicas[0].ranks)
        ));
        scorecard.add_finding(finding.about(&words::topic(what, self.names())));
    }
}

fn rounding(replicas: &[Replica], epsilon: f64) -> f64 {
    replicas.first().map_or(0.0, |first| epsilon * first.sketch.norm())
}

impl<'a> Replicas<'a> {
    fn allowance(&self, name: &str) -> f64 {
        self.allowances.get(name).copied().unwrap_or(0.0)
    }

    /// Stops checking these parameters, whose difference has been reported or follows from a
    /// finding.
    pub fn excuse(&mut self, names: impl IntoIterator<Item = &'a str>) {
        self.allowances.extend(names.into_iter().map(|name| (name, f64::INFINITY)));
    }

    fn check_weight(
        &self,
        info: &'a ParameterInfo,
        replicas: Vec<Replica>,
        found: &mut Differing<'a>,
        scorecard: &mut Scorecard,
    ) {
        let tolerance = self.allowance(&info.name) + rounding(&replicas, info.epsilon);
        match tolerance.is_infinite() {
            true if replicas.len() > 1 => scorecard.skip(Check::Replicas),
            _ => found.check(&info.name, replicas, tolerance, scorecard),
        }
    }

    fn check_states(
        &self,
        parameter: &PerRank<'a, Parameter>,
        found: &mut Differing<'a>,
        is_after: bool,
        scorecard: &mut Scorecard,
    ) {
        let keys = parameter.first().results.iter().filter(|(key, _)| *key != WEIGHT);
        for (key, result) in keys.filter(|_| self.allowance(parameter.name()) == 0.0) {
            let replicas = parameter.replicas(|local| match is_after {
                true => local.results.get(key).map(|result| result.piece.clone()),
                false => local.state.get(key).cloned(),
            });
            let tolerance = rounding(&replicas, result.epsilon);
            found.check(parameter.name(), replicas, tolerance, scorecard);
        }
    }

    /// Checks the replicas before a step, and returns whether any weights differ.
    pub fn before(&mut self, step: &JoinedStep<'a>, scorecard: &mut Scorecard) -> bool {
        let (mut weights, mut states) = (Differing::default(), Differing::default());
        for parameter in &step.parameters {
            let replicas = parameter.weights();
            self.check_weight(&parameter.first().info, replicas, &mut weights, scorecard);
            self.check_states(parameter, &mut states, false, scorecard);
        }
        for unoptimized in &step.unoptimized {
            let replicas = unoptimized.replicas(|local| Some(local.info.weight.clone()));
            self.check_weight(&unoptimized.first().info, replicas, &mut weights, scorecard);
        }
        let when = format!("since before step {}", step.number());
        weights.report("weights", &when, scorecard);
        states.report("states", &when, scorecard);
        self.excuse(weights.names().chain(states.names()));
        self.check_settings(step, scorecard);
        !weights.0.is_empty()
    }

    fn check_settings(&mut self, step: &JoinedStep<'a>, scorecard: &mut Scorecard) {
        for parameter in &step.parameters {
            let mut holders = parameter.0.iter().filter(|(_, local)| !local.settings.is_empty());
            let Some((rank, first)) = holders.next() else { continue };
            let differing = holders.find_map(|(other, local)| {
                let mut pairs = first.settings.iter().zip(local.settings.values());
                pairs.find(|((_, a), b)| a != b).map(|((key, a), b)| (other, key, [a, b]))
            });
            if let Some((other, key, values)) = differing {
                let [a, b] = values.map(|value| value.unwrap_or(f64::NAN));
                let (optimizer, number) = (&step.first.optimizer, step.number());
                let message = format!("{optimizer}'s {key} differs between ranks at step {number}");
                let finding = Finding::new(Kind::Divergence, message)
                    .note(format!("it is {a} on rank {rank} and {b} on rank {other}"));
                scorecard.add_finding(finding.about(&words::topic("settings", [key.as_str()])));
                self.excuse([parameter.name()]);
            }
        }
    }

    /// Checks the replicas after a step. `verdicts` says whether each gradient that was compared
    /// with the tape's is right.
    pub fn after(
        &mut self,
        step: &JoinedStep<'a>,
        verdicts: &BTreeMap<&str, bool>,
        scorecard: &mut Scorecard,
    ) {
        let [mut gradients, mut weights, mut states] =
            std::array::from_fn(|_| Differing::default());
        let all: Vec<_> = step.parameters.iter().map(PerRank::final_gradients).collect();
        let squares: f64 = all.iter().filter_map(|replicas| Some(replicas.first()?.squares)).sum();
        let elements = step.elements();
        for (parameter, replicas) in step.parameters.iter().zip(all) {
            let (info, name) = (&parameter.first().info, parameter.name());
            let after = parameter.replicas(|local| Some(local.results.get(WEIGHT)?.piece.clone()));
            if !are_same(&replicas) && self.allowance(name).is_finite() {
                // This gradient may be pure rounding noise, so the tolerance also uses the size of
                // the others.
                let size = replicas[0].squares.max(squares * info.elements() / elements).sqrt();
                let tolerance = step.amplitude(parameter).sqrt() * size;
                match verdicts.get(name) {
                    Some(true) => _ = self.drifting.insert(name),
                    Some(false) => self.excuse([name]),
                    None if parameter.any(|local| local.may_be_sharded) => self.excuse([name]),
                    None => gradients.check(name, replicas, tolerance, scorecard),
                }
                let before = parameter.weights();
                let changes = before.iter().zip(&after).map(|(a, b)| a.sketch.distance(b.sketch));
                *self.allowances.entry(name).or_default() +=
                    2.0 * changes.sum::<f64>() + f64::MIN_POSITIVE;
            } else if replicas.len() > 1 && are_same(&replicas) {
                scorecard.count(Check::Replicas, true);
            }
            self.check_weight(info, after, &mut weights, scorecard);
            self.check_states(parameter, &mut states, true, scorecard);
        }
        gradients.report("gradients", &format!("at step {}", step.number()), scorecard);
        let when = format!("after step {}, though their gradients agree", step.number());
        weights.report("weights", &when, scorecard);
        states.report("states", &when, scorecard);
        self.excuse(gradients.names().chain(weights.names()).chain(states.names()));
    }

    pub fn finish(self, scorecard: &mut Scorecard) {
        if !self.drifting.is_empty() && !scorecard.has_findings() {
            scorecard.warn(format!(
                "the gradients of {} differ between replicas by rounding, so the replicas drift apart",
                words::names(self.drifting)
            ));
        }
    }
}
