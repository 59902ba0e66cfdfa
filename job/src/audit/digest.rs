//! Reduces a run to the sketches of its full tensors at each step, independent of their sharding.

use std::collections::{BTreeMap, BTreeSet};

use super::joined::{JoinedStep, PerRank, Replica, are_same};
use super::records::{Parameter, ParameterInfo, WEIGHT};
use super::sketch::Sketch;

/// A run's digests, by step number.
pub type RunDigest = BTreeMap<u64, Digest>;

#[derive(Default)]
pub struct Digest {
    /// The parameters, in the model's order.
    pub entries: Vec<(String, Entry)>,
    /// The buffers that are constant throughout the run. Running statistics depend on the sharding.
    pub buffers: BTreeMap<String, Tensor>,
    /// The parameters of which ranks hold parts in an unknown layout.
    pub unknown: BTreeSet<String>,
    /// The relative size of the rounding in the forward.
    pub amplitude: f64,
}

#[derive(Clone, Copy, Default)]
pub struct Tensor {
    pub sketch: Sketch,
    pub epsilon: f64,
}

#[derive(Default)]
pub struct Entry {
    pub shape: Vec<u64>,
    pub weight: Tensor,
    pub optimizer: Option<String>,
    pub settings: BTreeMap<String, f64>,
    pub state: BTreeMap<String, Tensor>,
    /// The gradient as the optimizer uses it, after unscaling and clipping.
    pub gradient: Option<Tensor>,
    /// How far rounding may move the gradient.
    pub tolerance: f64,
    pub after: Option<Tensor>,
    pub state_after: BTreeMap<String, Tensor>,
}

pub fn run(steps: &[JoinedStep]) -> RunDigest {
    let mut run = RunDigest::new();
    for step in steps {
        run.entry(step.number()).or_default().add(step);
    }
    let all: Vec<_> = run.values().flat_map(|digest| digest.buffers.clone()).collect();
    for digest in run.values_mut() {
        digest.buffers.retain(|name, buffer| {
            all.iter().all(|other| other.0 != *name || other.1.sketch.is_same(buffer.sketch))
        });
    }
    run
}

fn tensor(replicas: &[Replica], epsilon: f64) -> Option<Tensor> {
    replicas.first().map(|first| Tensor { sketch: first.sketch, epsilon })
}

impl Digest {
    fn add(&mut self, step: &JoinedStep) {
        let tolerances = tolerances(step);
        let mut seen = BTreeSet::new();
        for (parameter, tolerance) in step.parameters.iter().zip(tolerances) {
            self.amplitude = self.amplitude.max(step.amplitude(parameter));
            let weight = parameter.weights();
            let entry = Entry { tolerance, ..trained(step, parameter) };
            self.insert(&parameter.first().info, &weight, entry, &mut seen);
        }
        for unoptimized in &step.unoptimized {
            let weight = unoptimized.replicas(|local| Some(local.info.weight.clone()));
            self.insert(&unoptimized.first().info, &weight, Entry::default(), &mut seen);
        }
        for model in &step.models {
            for (name, buffer) in &model.first().buffers {
                let replicas = model
                    .replicas(|local| local.buffers.get(name).map(|buffer| buffer.piece.clone()));
                // Ranks' buffers that differ are statistics, or shards in an unknown layout.
                if are_same(&replicas) {
                    self.buffers.extend(
                        tensor(&replicas, buffer.epsilon).map(|whole| (name.clone(), whole)),
                    );
                }
            }
        }
    }

    /// A name that is `seen` twice in one step stands for different tensors on different ranks.
    fn insert<'a>(
        &mut self,
        info: &'a ParameterInfo,
        weight: &[Replica],
        entry: Entry,
        seen: &mut BTreeSet<&'a str>,
    ) {
        match tensor(weight, info.epsilon).filter(|_| seen.insert(&info.name)) {
            None => _ = self.unknown.insert(info.name.clone()),
            Some(_) if self.entries.iter().any(|(name, _)| *name == info.name) => {}
            Some(weight) => {
                self.entries.push((
                    info.name.clone(),
                    Entry { shape: info.shape.clone(), weight, ..entry },
                ));
            }
        }
    }
}

fn trained(step: &JoinedStep, parameter: &PerRank<Parameter>) -> Entry {
    let results = parameter.0.iter().flat_map(|(_, local)| &local.results);
    let epsilons: BTreeMap<_, _> = results.map(|(key, result)| (key, result.epsilon)).collect();
    let (mut state, mut state_after) = (BTreeMap::new(), BTreeMap::new());
    for (key, epsilon) in epsilons {
        let before = parameter.replicas(|local| local.state.get(key).cloned());
        let after = parameter.replicas(|local| Some(local.results.get(key)?.piece.clone()));
        state.extend(tensor(&before, epsilon).map(|whole| (key.clone(), whole)));
        state_after.extend(tensor(&after, epsilon).map(|whole| (key.clone(), whole)));
    }
    let settings = parameter.0.iter().flat_map(|(_, local)| &local.settings);
    Entry {
        optimizer: Some(step.first.optimizer.clone()),
        settings: settings.filter_map(|(key, value)| Some((key.clone(), (*value)?))).collect(),
        gradient: gradient(parameter),
        after: state_after.remove(WEIGHT),
        state,
        state_after,
        ..Entry::default()
    }
}

fn gradient(parameter: &PerRank<Parameter>) -> Option<Tensor> {
    let local = parameter.first();

    let whole = tensor(&parameter.final_gradients(), local.info.epsilon)
        .filter(|_| parameter.has_gradient())?;
    Some(Tensor { sketch: whole.sketch * local.fused_scale.recip(), ..whole })
}

/// The tolerance of each parameter's gradient. Without a tape to measure it, half of the digits are
/// assumed to be right.
fn tolerances(step: &JoinedStep) -> Vec<f64> {
    let squares =
        |parameter| gradient(parameter).map_or(0.0, |gradient| gradient.sketch.norm().powi(2));
    let job: f64 = step.parameters.iter().map(squares).sum();
    let tape: f64 = step
        .parameters
        .iter()
        .map(|parameter| step.reference(parameter).sketch.norm().powi(2))
        .sum();
    let elements = step.elements();
    let tolerance = |parameter| match step.no_tape(parameter) {
        // Averaging, clipping and unscaling have changed all gradients by one factor.
        None if tape > 0.0 => {
            step.reference(parameter).tolerance_between_runs * (job / tape).sqrt()
        }
        _ => {
            let typical = job * PerRank::<Parameter>::first(parameter).info.elements() / elements;
            (step.amplitude(parameter) * squares(parameter).max(typical)).sqrt()
        }
    };
    step.parameters.iter().map(tolerance).collect()
}
