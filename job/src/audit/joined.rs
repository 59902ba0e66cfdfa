//! Joins all ranks' records of one optimizer step, and reassembles tensors from their shards.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Mul;
use std::rc::Rc;

use super::records::{LocalShard, Model, Parameter, ParameterInfo, Rank, Step, Unoptimized};
use super::sketch::{self, Sketch};
use super::tape_records::Tape;
use super::words;

/// The perturbation that is used in float32. It is the default for a parameter that has no model.
pub const LEAST_AMPLITUDE: f64 = 1.0 / (1 << 17) as f64;

/// A gradient may differ from the tape's by this many times the measured noise.
const TAPE_MARGIN: f64 = 3.0;
/// The tape measures only the backward's rounding. Between two runs the forward's counts too, and
/// nothing keeps it from adding up over the layers.
const BETWEEN_RUNS: f64 = 5.0;

/// One step of one optimizer on all ranks.
pub struct JoinedStep<'a> {
    /// The lowest rank's record, for what all ranks share.
    pub first: &'a Step,
    pub ranks: u32,
    pub tapes: Vec<(u32, &'a Tape)>,
    pub models: Vec<PerRank<'a, Model>>,
    pub parameters: Vec<PerRank<'a, Parameter>>,
    /// The parameters of its models that are in no optimizer.
    pub unoptimized: Vec<PerRank<'a, Unoptimized>>,
    typical_noise: Rc<BTreeMap<String, f64>>,
}

/// Each rank's record of one model or parameter, with that rank's number. It is never empty.
pub struct PerRank<'a, T>(pub Vec<(u32, &'a T)>);

/// One complete copy of a tensor, assembled from the shards of these ranks.
#[derive(Clone)]
pub struct Replica {
    pub ranks: Vec<u32>,
    pub sketch: Sketch,
    pub squares: f64,
}

/// A parameter's gradient on the tape.
#[derive(Clone, Copy)]
pub struct Reference {
    pub sketch: Sketch,
    /// The tolerance when the job is compared with its tape.
    pub tolerance: f64,
    /// The tolerance when the job is compared with another run, whose forward rounds differently.
    pub tolerance_between_runs: f64,
}

impl Mul<f64> for Reference {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self {
            sketch: self.sketch * factor,
            tolerance: self.tolerance * factor.abs(),
            tolerance_between_runs: self.tolerance_between_runs * factor.abs(),
        }
    }
}

/// The job's steps in order. A step that some rank did not finish is left out.
pub fn steps<'a>(ranks: &[&'a Rank]) -> Vec<JoinedStep<'a>> {
    let all = ranks.iter().flat_map(|rank| rank.steps.iter().map(|step| (rank.process.rank, step)));
    let steps = grouped(all, |step| (step.index, step.number));
    let complete = steps.into_iter().filter(|step| step.0.len() == ranks.len());
    let mut steps: Vec<_> = complete.map(JoinedStep::new).collect();
    let typical_noise = Rc::new(typical_noise(&steps));
    steps.iter_mut().for_each(|step| step.typical_noise = Rc::clone(&typical_noise));
    steps
}

/// For each family of parameters, the median noise over its layers and steps as a share of the
/// gradient. One measurement of a small tensor may be several times too low by chance.
fn typical_noise(steps: &[JoinedStep]) -> BTreeMap<String, f64> {
    let mut shares: BTreeMap<String, Vec<f64>> = BTreeMap::new();
    for parameter in steps.iter().flat_map(|step| &step.parameters) {
        let (sum, noise) = parameter.on_tape();
        let share = Some(noise / sum.norm()).filter(|share| *share < 0.5);
        shares.entry(words::family(parameter.name())).or_default().extend(share);
    }
    let median = |mut shares: Vec<f64>| {
        shares.sort_by(f64::total_cmp);
        shares.get(shares.len() / 2).copied().unwrap_or(0.0)
    };
    shares.into_iter().map(|(family, shares)| (family, median(shares))).collect()
}

fn grouped<'a, T, K: Ord>(
    all: impl Iterator<Item = (u32, &'a T)>,
    key: impl Fn(&'a T) -> K,
) -> Vec<PerRank<'a, T>> {
    let (mut groups, mut places) = (Vec::new(), BTreeMap::new());
    for (rank, each) in all {
        let place = *places.entry(key(each)).or_insert(groups.len());
        if place == groups.len() {
            groups.push(PerRank(Vec::new()));
        }
        groups[place].0.push((rank, each));
    }
    groups
}

impl<'a> JoinedStep<'a> {
    fn new(steps: PerRank<'a, Step>) -> Self {
        let models = grouped(steps.flatten(|step| &step.models), |model| &model.name);
        let key = |info: &'a ParameterInfo| (&info.name, &info.scope);
        let parameters = grouped(steps.flatten(|step| &step.parameters), |local| key(&local.info));
        let unoptimized = models.iter().flat_map(|model| {
            grouped(model.flatten(|local| &local.unoptimized), |local| key(&local.info))
        });
        let unoptimized = unoptimized.collect();
        Self {
            first: steps.first(),
            tapes: steps.0.iter().map(|&(rank, step)| (rank, &step.tape)).collect(),
            ranks: steps.0.len() as u32,
            models,
            parameters,
            unoptimized,
            typical_noise: Rc::default(),
        }
    }

    /// The step's number in reports: the optimizer's own count if it has one, which survives a
    /// resume.
    pub fn number(&self) -> u64 {
        let counted = self.first.early_steps + self.first.number;
        // Under `--after`, the optimizer may be a new one that has replaced the job's first.
        let is_own = |&count: &u64| count > 0 && (self.first.early_steps == 0 || count >= counted);
        self.first.count.filter(is_own).unwrap_or(counted)
    }

    /// The number of elements in all the step's parameters.
    pub fn elements(&self) -> f64 {
        self.parameters.iter().map(|parameter| parameter.first().info.elements()).sum()
    }

    fn model_of(&self, parameter: &PerRank<'a, Parameter>) -> Option<&PerRank<'a, Model>> {
        let name = parameter.first().model.as_ref()?;
        self.models.iter().find(|model| model.first().name == *name)
    }

    /// Why there is no gradient from the tape to compare this parameter's with.
    pub fn no_tape(&self, parameter: &PerRank<'a, Parameter>) -> Option<String> {
        let failure = self.tapes.iter().find_map(|(_, tape)| tape.failure.clone());
        failure.or_else(|| parameter.find(|local| local.no_tape.clone()))
    }

    pub fn amplitude(&self, parameter: &PerRank<'a, Parameter>) -> f64 {
        let of_model = self.model_of(parameter).map_or(LEAST_AMPLITUDE, PerRank::amplitude);
        of_model.max(parameter.first().info.epsilon)
    }

    /// The gradient of the sum of all ranks' losses. The terms of all shards and copies add up to it.
    pub fn reference(&self, parameter: &PerRank<'a, Parameter>) -> Reference {
        let terms: Vec<_> =
            parameter.0.iter().filter_map(|(_, local)| local.tape.as_ref()).collect();
        let (sum, noise) = parameter.on_tape();
        let magnitude = terms.iter().map(|term| term.magnitude.powi(2)).sum::<f64>().sqrt();
        let rounding = largest(terms.iter().map(|term| term.rounding)) * magnitude.max(sum.norm());
        let elements = parameter.first().info.elements();
        // A twin gave each rank the whole gradient of its batches, and the right one was their mean.
        let is_whole = self.first.tape.is_from_twin;
        let typical =
            self.typical_noise.get(&words::family(parameter.name())).filter(|_| !is_whole);
        let noise = largest([noise, typical.unwrap_or(&0.0) * sum.norm()]);
        let tolerance = |noise: f64| {
            // A gradient that is pure rounding noise, as that of attention's key bias is, does not
            // grow with a perturbation, so it gets a wider margin.
            let noise = if 2.0 * noise > sum.norm() { 4.0 * noise } else { noise };
            let margin = if is_whole { sketch::TWIN_MARGIN } else { TAPE_MARGIN };
            sketch::widened(margin, elements) * noise + rounding
        };
        let backward: Option<Sketch> = terms.iter().map(|term| term.backward_deviation).sum();
        let reference = Reference {
            sketch: sum,
            tolerance: tolerance(backward.map_or(noise, |backward| backward.norm().min(noise))),
            tolerance_between_runs: tolerance(noise) * if is_whole { 1.0 } else { BETWEEN_RUNS },
        };
        reference * if is_whole { f64::from(self.ranks) / parameter.0.len() as f64 } else { 1.0 }
    }

    /// The sizes of the job's groups of ranks, each with a description such as "the number of
    /// ranks".
    pub fn group_sizes(&self) -> BTreeMap<u32, String> {
        let axes = self.models.iter().flat_map(|model| &model.first().axes);
        let mut named: BTreeMap<u32, BTreeSet<String>> = BTreeMap::new();
        for (name, &size) in axes {
            named.entry(size).or_default().insert(format!("`{name}`"));
        }
        let mut sizes = BTreeMap::new();
        for model in &self.models {
            sizes.insert(model.first().data_parallel, "the number of data-parallel ranks".into());
        }
        sizes.insert(self.ranks, "the number of ranks".to_owned());
        sizes.extend(named.into_iter().map(|(size, names)| {
            (size, format!("the size of {}", Vec::from_iter(names).join(" and of ")))
        }));
        sizes.retain(|&size, _| size > 1);
        sizes
    }
}

impl<'a, T> PerRank<'a, T> {
    pub fn first(&self) -> &'a T {
        self.0[0].1
    }

    pub fn any(&self, test: impl Fn(&T) -> bool) -> bool {
        self.0.iter().any(|(_, each)| test(each))
    }

    pub fn find<U>(&self, get: impl Fn(&'a T) -> Option<U>) -> Option<U> {
        self.0.iter().find_map(|(_, each)| get(each))
    }

    fn flatten<U: 'a>(
        &self,
        get: impl Fn(&'a T) -> &'a Vec<U>,
    ) -> impl Iterator<Item = (u32, &'a U)> {
        self.0.iter().flat_map(move |&(rank, each)| get(each).iter().map(move |item| (rank, item)))
    }

    /// Assembles each complete copy of a tensor from the ranks' shards. It is empty if a shard is
    /// missing.
    pub fn replicas(&self, get: impl Fn(&'a T) -> Option<LocalShard>) -> Vec<Replica> {
        let mut parts: BTreeMap<String, Vec<(u32, LocalShard)>> = BTreeMap::new();
        for (rank, piece) in self.0.iter().filter_map(|&(rank, local)| Some((rank, get(local)?))) {
            parts.entry(piece.part.clone()).or_default().push((rank, piece));
        }
        let is_complete = parts.values().flatten().all(|(_, piece)| piece.parts == parts.len());
        let count = parts.values().map(Vec::len).max().filter(|_| is_complete).unwrap_or(0);
        let replica = |at: usize| {
            let pieces = || parts.values().map(move |holders| &holders[at % holders.len()]);
            Replica {
                ranks: pieces().map(|(rank, _)| *rank).collect(),
                sketch: pieces().map(|(_, piece)| piece.sketch).sum(),
                squares: pieces().map(|(_, piece)| piece.squares).sum(),
            }
        };
        (0..count).map(replica).collect()
    }
}

impl PerRank<'_, Model> {
    pub fn no_twin(&self) -> Option<String> {
        let reason = self.find(|model| model.no_twin.as_ref())?;
        Some(format!("{} has no twin: {reason}", self.first().name))
    }

    pub fn amplitude(&self) -> f64 {
        largest(self.0.iter().map(|(_, model)| model.amplitude))
    }

    /// The number of different batches among the ranks.
    pub fn distinct_batches(&self) -> usize {
        self.0.iter().map(|(_, model)| &model.batches).collect::<BTreeSet<_>>().len()
    }
}

impl<'a> PerRank<'a, Parameter> {
    pub fn name(&self) -> &'a str {
        &self.first().info.name
    }

    /// The sum of the ranks' terms of the gradient, and how far rounding moved that sum.
    fn on_tape(&self) -> (Sketch, f64) {
        let terms = || self.0.iter().filter_map(|(_, local)| local.tape.as_ref());
        let runs = terms().map(|term| term.deviations.len()).max().unwrap_or(0);
        let deviation =
            |run| terms().filter_map(|term| term.deviations.get(run).copied()).sum::<Sketch>();
        (terms().map(|term| term.sketch).sum(), largest((0..runs).map(|run| deviation(run).norm())))
    }

    /// What tells it from the other parameters of a step.
    pub fn key(&self) -> (&'a str, &'a str) {
        (self.name(), &self.first().info.scope)
    }

    /// The factor by which the job has clipped the gradient by hand, if it has.
    pub fn hand_clip(&self) -> Option<f64> {
        self.find(|local| Some(local.hand_clip).filter(|&factor| factor != 1.0))
    }

    pub fn has_gradient(&self) -> bool {
        self.any(|local| local.gradient.is_some())
    }

    /// The replicas of the weight before the step.
    pub fn weights(&self) -> Vec<Replica> {
        self.replicas(|local| Some(local.info.weight.clone()))
    }

    /// The replicas of the gradient that the optimizer is given.
    pub fn final_gradients(&self) -> Vec<Replica> {
        self.gradients(|local| local.gradient.as_ref())
    }

    /// The replicas of a gradient. A rank without a gradient counts as holding zeros.
    pub fn gradients(&self, get: impl Fn(&'a Parameter) -> Option<&'a LocalShard>) -> Vec<Replica> {
        self.gradients_with(|local| get(local).cloned())
    }

    pub fn gradients_with(
        &self,
        get: impl Fn(&'a Parameter) -> Option<LocalShard>,
    ) -> Vec<Replica> {
        self.replicas(|local| {
            let zeros = || LocalShard {
                sketch: Sketch::default(),
                squares: 0.0,
                ..local.info.weight.clone()
            };
            Some(get(local).unwrap_or_else(zeros))
        })
    }
}

/// The maximum of the values. It is NaN if any of them is, and 0 if there are none.
pub fn largest(values: impl IntoIterator<Item = f64>) -> f64 {
    values
        .into_iter()
        .fold(0.0, |most, each| if each > most || each.is_nan() { each } else { most })
}

/// The distance of the replica that is farthest from `sketch`.
pub fn error(replicas: &[Replica], sketch: Sketch) -> f64 {
    largest(replicas.iter().map(|replica| replica.sketch.distance(sketch)))
}

pub fn are_same(replicas: &[Replica]) -> bool {
    replicas.iter().all(|replica| replica.sketch.is_same(replicas[0].sketch))
}
