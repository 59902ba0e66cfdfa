//! Finds the first sampled step at which replicas stop agreeing, or at which weights are NaN.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::results::ReplicaChecks;
use super::samples::Process;
use crate::finding::Finding;
use crate::words;
use shardcheck_report::Kind;

/// Weights that differ by rounding drift apart slowly. They have diverged once their distance grows
/// by this share of how far they have moved since the last sample.
const LEAST_DRIFT: f64 = 0.1;
/// Optimizer state has diverged once it differs by this share of its norm.
const LEAST_STATE_DIFFERENCE: f64 = 0.1;

type Settings = BTreeMap<String, Option<f64>>;

/// What `replicas.py` wrote of one rank's optimizers after one step.
#[derive(Deserialize)]
pub struct ReplicaSample {
    step: u64,
    /// The same on the ranks of one process group, and different after a restart.
    attempt: Option<String>,
    /// The tensors that are seen for the first time. Tensors are numbered in this order.
    new: Vec<Description>,
    tensors: Vec<Measured>,
    /// The settings of each parameter group, with the number of its first tensor.
    settings: Vec<(usize, Settings)>,
}

#[derive(Deserialize)]
struct Description {
    name: String,
    /// The same on the ranks that DDP or the placements say hold the same elements.
    replicas: Option<String>,
    epsilon: f64,
}

/// Each list is a small sketch.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Measured {
    number: usize,
    is_nan: bool,
    weight: Vec<f64>,
    gradient: Option<Vec<f64>>,
    states: BTreeMap<String, Vec<f64>>,
}

/// One tensor of one rank, through the run.
struct History<'a> {
    rank: u32,
    description: &'a Description,
    values: BTreeMap<u64, &'a Measured>,
    settings: BTreeMap<u64, &'a Settings>,
}

/// What differs, in the order in which one leads to the next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Settings,
    Weights,
    States,
}

struct Divergence<'a> {
    step: u64,
    part: Part,
    name: &'a str,
    /// The last sampled step at which the replicas agreed.
    agreed_at: Option<u64>,
    evidence: String,
}

fn norm(values: &[f64]) -> f64 {
    distance(values, &[])
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    let b = b.iter().chain(std::iter::repeat(&0.0));
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
}

fn histories(process: &Process) -> Vec<History<'_>> {
    let rank = process.identity.rank.unwrap_or(0);
    let described = process.replicas.iter().flat_map(|sample| &sample.new);
    let mut histories: Vec<_> = described
        .map(|description| History { rank, description, values: [].into(), settings: [].into() })
        .collect();
    for ReplicaSample { step, tensors, settings, .. } in &process.replicas {
        for measured in tensors {
            histories.get_mut(measured.number).map(|each| each.values.insert(*step, measured));
        }
        for (number, settings) in settings {
            histories.get_mut(*number).map(|each| each.settings.insert(*step, settings));
        }
    }
    histories
}

/// The steps that both series have, with both values.
fn common<'a, T>(a: &BTreeMap<u64, &'a T>, b: &BTreeMap<u64, &'a T>) -> Vec<(u64, &'a T, &'a T)> {
    a.iter().filter_map(|(step, a)| Some((*step, *a, *b.get(step)?))).collect()
}

impl<'a> History<'a> {
    /// Ranks hold replicas if PyTorch says so, or if their weights and gradients were once equal.
    fn is_replica_of(&self, other: &Self) -> bool {
        let declared = &self.description.replicas;
        let was_synchronized = |(_, a, b): &(u64, &Measured, &Measured)| {
            let has_gradient = a.gradient.as_ref().is_some_and(|gradient| norm(gradient) > 0.0);
            has_gradient && a.gradient == b.gradient && a.weight == b.weight
        };
        (declared.is_some() && *declared == other.description.replicas)
            || common(&self.values, &other.values).iter().any(was_synchronized)
    }

    fn divergence(&self, other: &Self) -> Option<Divergence<'a>> {
        let mut samples = common(&self.values, &other.values);
        samples.retain(|(_, a, b)| !(a.is_nan || b.is_nan));
        let rounding = 4.0 * self.description.epsilon;
        let apart = |&(_, a, b): &(u64, &Measured, &Measured)| distance(&a.weight, &b.weight);
        let weights_differ =
            |at: usize| apart(&samples[at]) > rounding * norm(&samples[at].1.weight);
        let differing_state = |at: usize| {
            let (_, a, b) = samples[at];
            let share = |(key, ours): (&'a String, &Vec<f64>)| {
                let theirs = b.states.get(key)?;
                Some((key, distance(ours, theirs) / norm(ours).max(norm(theirs))))
            };
            a.states.iter().filter_map(share).find(|(_, share)| *share > LEAST_STATE_DIFFERENCE)
        };
        let has_drifted = |at: usize| {
            let before = at.checked_sub(1).map(|at| &samples[at]);
            let moved =
                before.map_or(0.0, |before| distance(&samples[at].1.weight, &before.1.weight));
            weights_differ(at)
                && apart(&samples[at]) - before.map_or(0.0, apart) > LEAST_DRIFT * moved
        };
        // Replicas that agree again were averaged, and only the last stretch counts.
        let differs = |at: &usize| weights_differ(*at) || differing_state(*at).is_some();
        let stretch = (0..samples.len()).rev().take_while(differs).last()?..samples.len();
        let first =
            stretch.into_iter().find(|&at| has_drifted(at) || differing_state(at).is_some())?;
        let (name, (step, ours, _)) = (self.description.name.as_str(), samples[first]);
        let (part, subject, share) = match differing_state(first) {
            Some((key, share)) if !has_drifted(first) => {
                (Part::States, format!("{key} of {name}"), share)
            }
            _ => (Part::Weights, name.to_owned(), apart(&samples[first]) / norm(&ours.weight)),
        };
        let evidence = format!(
            "{subject} on rank {} differs by roughly {} from its replica on rank {}",
            other.rank,
            words::percent(share, 1.0),
            self.rank
        );
        let agreed_at = first.checked_sub(1).map(|at| samples[at].0);
        Some(Divergence { step, part, name, agreed_at, evidence })
    }

    /// Ranks that hold shards must keep the same settings too, if they began with the same.
    fn differing_settings(&self, other: &Self, is_replica: bool) -> Option<Divergence<'a>> {
        let samples = common(&self.settings, &other.settings);
        let (_, a, b) = samples.first()?;
        let has_rate = ["lr", "initial_lr"].iter().any(|key| a.get(*key) > Some(&Some(0.0)));
        let first = samples.iter().position(|(_, a, b)| a != b)?;
        let (step, ours, theirs) = samples[first];
        let (name, [ours, theirs]) = ours.iter().find_map(|(key, ours)| {
            let values = [(*ours)?, (*theirs.get(key)?)?];
            (values[0] != values[1]).then_some((key.as_str(), values))
        })?;
        let evidence =
            format!("it is {ours} on rank {} and {theirs} on rank {}", self.rank, other.rank);
        let agreed_at = first.checked_sub(1).map(|at| samples[at].0);
        (is_replica || (a == b && has_rate)).then_some(Divergence {
            step,
            part: Part::Settings,
            name,
            agreed_at,
            evidence,
        })
    }
}

pub fn judge(processes: &[&Process]) -> (Vec<Finding>, Option<ReplicaChecks>) {
    let mut tensors: BTreeMap<_, Vec<History>> = BTreeMap::new();
    for process in processes {
        let attempt = process.replicas.first().and_then(|sample| sample.attempt.as_ref());
        // Several models may have parameters of one name.
        let mut namesakes: BTreeMap<&str, u32> = BTreeMap::new();
        for history in histories(process) {
            let name = history.description.name.as_str();
            let count = namesakes.entry(name).and_modify(|count| *count += 1).or_default();
            tensors.entry((attempt, name, *count)).or_default().push(history);
        }
    }
    let (mut divergences, mut replicated, mut steps) =
        (Vec::new(), BTreeSet::new(), BTreeSet::new());
    for (&(_, name, count), ranks) in tensors.iter().filter(|((attempt, ..), _)| attempt.is_some())
    {
        // Each rank is compared with the first that holds its replica.
        let mut firsts: Vec<&History> = Vec::new();
        for history in ranks {
            let first = firsts.iter().find(|first| first.is_replica_of(history)).copied();
            divergences
                .extend(first.unwrap_or(&ranks[0]).differing_settings(history, first.is_some()));
            let Some(first) = first else {
                firsts.push(history);
                continue;
            };
            divergences.extend(first.divergence(history));
            let sampled = common(&first.values, &history.values);
            replicated.extend(sampled.first().map(|_| (name, count)));
            steps.extend(sampled.iter().map(|(step, ..)| *step));
        }
    }
    let checks = steps.last().map(|&last_step| ReplicaChecks {
        tensors: replicated.len() as u64,
        steps: steps.len() as u64,
        last_step,
    });
    let findings = [diverged(divergences), not_a_number(tensors.values().flatten())];
    (findings.into_iter().flatten().collect(), checks)
}

fn since(agreed_at: Option<u64>, then: &str) -> String {
    agreed_at.map_or("that is the first step that was sampled".to_owned(), |step| {
        format!("at step {step}, the sample before, {then}")
    })
}

fn diverged(mut all: Vec<Divergence>) -> Option<Finding> {
    all.sort_by_key(|each| (each.step, each.part));
    let Divergence { step, part, name, agreed_at, evidence } = all.first()?;
    let alike = all.iter().filter(|each| (each.step, each.part) == (*step, *part));
    let names = || alike.clone().map(|each| each.name);
    let (what, message) = match part {
        Part::Settings => ("settings", format!("the optimizer's {name} differs between ranks")),
        Part::Weights => ("weights", format!("the replicas of {} differ", words::names(names()))),
        Part::States => (
            "states",
            format!("the optimizer's state of {} differs between replicas", words::names(names())),
        ),
    };
    let remedy = match part {
        Part::Settings => {
            "look for a scheduler that steps on one rank only, or on a metric that is not reduced"
        }
        _ => {
            "look for a call that bypasses DDP, a gradient that is no longer reduced, or code that changes weights or state on one rank only"
        }
    };
    let finding = Finding::new(Kind::Divergence, format!("{message} at step {step}"))
        .note(evidence)
        .note(since(*agreed_at, "they agreed"))
        .note(remedy);
    Some(Finding { step: Some(*step), ..finding.about(&words::topic(what, names())) })
}

fn not_a_number<'a>(all: impl Iterator<Item = &'a History<'a>> + Clone) -> Option<Finding> {
    let first = |history: &History| {
        history.values.iter().find(|(_, each)| each.is_nan).map(|(step, _)| *step)
    };
    let step = all.clone().filter_map(first).min()?;
    let affected = all.clone().filter(|history| first(history) == Some(step));
    let ranks: BTreeSet<_> = affected.clone().map(|history| history.rank).collect();
    let names = words::names(affected.map(|history| history.description.name.as_str()));
    let before = all.filter_map(|history| history.settings.range(..step).next_back());
    let message =
        format!("NaN is in {names} at step {step}, on {}", words::ranks(&Vec::from_iter(ranks)));
    let finding = Finding::new(Kind::Value, message)
        .note(since(before.map(|(step, _)| *step).max(), "no weight had one"))
        .note("look for a loss or a gradient that is not finite between the two, and skip such a step");
    Some(Finding { step: Some(step), ..finding.about("nan") })
}
