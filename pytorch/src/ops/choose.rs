//! Turns an op's samples into cases, preferring the placements and forms that it has been tried with
//! least.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash};

use rand_core::{Rng, SeedableRng};
use rand_xorshift::XorShiftRng;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::Deserialize;
use shardcheck_model::{Placement, Reduction};

use super::case::{Case, Compare, Form, Tensor};

/// The meshes to draw from. Those with two axes are rare, because PyTorch takes several times as long
/// on them.
const MESHES: [&[usize]; 10] = [&[2], &[2], &[2], &[2], &[2], &[2], &[3], &[4], &[2, 2], &[2, 2]];
const PARTIAL_REDUCTIONS: [Reduction; 6] = {
    use Reduction::{Avg, Max, Min, Sum};
    [Sum, Sum, Sum, Avg, Max, Min]
};
/// Each case is the most novel of this many random ones.
const CANDIDATES: usize = 8;

/// A call from the op database, as `database.py` describes it.
#[derive(Deserialize)]
pub struct Sample {
    dtype: String,
    forms: BTreeMap<Form, String>,
    compare: Compare,
    /// Whether each operand can have a gradient. Any further tensors are the targets of `out=`.
    differentiable: Vec<bool>,
    pub tensors: Vec<Tensor>,
}

/// The cases of one op. The seed alone decides their order.
pub struct Chooser {
    samples: Vec<Sample>,
    random: XorShiftRng,
    /// How many of the cases so far had each of the [`features`].
    met: FxHashMap<u64, u32>,
    /// How many of the sweep's failed cases this op has been compared with.
    failures_seen: usize,
}

impl Chooser {
    pub fn new(samples: Vec<Sample>, seed: u64) -> Option<Self> {
        let (random, met) = (XorShiftRng::seed_from_u64(seed), FxHashMap::default());
        (!samples.is_empty()).then_some(Self { samples, random, met, failures_seen: 0 })
    }

    pub fn next(&mut self) -> Case {
        let candidates: Vec<_> = (0..CANDIDATES).map(|_| self.candidate()).collect();
        let novelty = |features: &[u64]| -> f64 {
            let counts = features.iter().map(|feature| self.met.get(feature).copied().unwrap_or(0));
            counts.map(|count| 1.0 / f64::from(1 + count).powi(2)).sum::<f64>()
                / (features.len() as f64)
        };
        // An op's first case is the simplest candidate, which it most likely supports.
        let score = |(case, features): &(Case, Vec<u64>)| match self.met.is_empty() {
            true => -((case.inputs().len() + case.ranks()) as f64),
            false => novelty(features),
        };
        let best = candidates.into_iter().max_by(|a, b| score(a).total_cmp(&score(b)));
        let (case, features) = best.expect("there are candidates");
        features.into_iter().for_each(|feature| *self.met.entry(feature).or_default() += 1);
        case
    }

    /// A case with the form and the placements of the next failure that has this op's signature. Ops that
    /// share a signature often share a sharding rule, and so its mistakes.
    pub fn like_next_of(&mut self, failures: &[Case]) -> Option<Case> {
        while let Some(failed) = failures.get(self.failures_seen) {
            self.failures_seen += 1;
            let alike = self.samples.iter().filter_map(|sample| sample.placed_like(failed));
            let same_ranks = |case: &Case| {
                case.tensors
                    .values()
                    .zip(failed.tensors.values())
                    .filter(|(a, b)| a.shape.len() == b.shape.len())
                    .count()
            };
            let has_elements =
                |case: &Case| case.tensors.values().all(|tensor| !tensor.values.is_empty());
            let best = alike.max_by_key(|case| (has_elements(case), same_ranks(case)));
            if best.as_ref().is_some_and(|case| case.call != failed.call) {
                return best;
            }
        }
        None
    }

    fn below(&mut self, bound: usize) -> usize {
        (self.random.next_u64() % bound as u64) as usize
    }

    fn candidate(&mut self) -> (Case, Vec<u64>) {
        // About half of all cases are of the first dtype, which has the tightest tolerance.
        let firsts =
            self.samples.iter().filter(|sample| sample.dtype == self.samples[0].dtype).count();
        let among = if self.below(3) == 0 { firsts } else { self.samples.len() };
        let index = self.below(among);
        let form = self.below(self.samples[index].forms.len());
        let mesh = MESHES[self.below(MESHES.len())].to_vec();
        let mut case = self.samples[index].case(form, mesh);
        self.resize(&mut case);
        self.place(&mut case);
        let features = features(&case, index);
        (case, features)
    }

    /// Sometimes shortens dimensions, because the database's usual length is 5, which no mesh splits
    /// evenly. A case with an index tensor is left alone: its indices could go out of range.
    fn resize(&mut self, case: &mut Case) {
        let tensors: Vec<_> = case.tensors.values().collect();
        let lengths: Vec<_> =
            tensors.iter().flat_map(|tensor| &tensor.shape).filter(|&&length| length > 1).collect();
        let has_indices = tensors.iter().any(|tensor| tensor.dtype != tensors[0].dtype);
        if !lengths.is_empty() && !has_indices && self.below(2) == 0 {
            let from = *lengths[self.below(lengths.len())];
            *case = case.narrowed(from, [1, 2, 4, 4, 6][self.below(5)].min(from));
        }
        // Few samples broadcast, so one operand is made to.
        let (count, is_alike) = (
            case.tensors.len(),
            case.tensors.values().all(|it| it.shape == case.tensors["a"].shape),
        );
        if count > 1 && is_alike && !has_indices && self.below(4) == 0 {
            let tensor =
                case.tensors.values_mut().nth(self.below(count)).expect("it is one of them");
            if !tensor.shape.is_empty()
                && !tensor.values.is_empty()
                && matches!(case.form, Form::Call | Form::Backward)
            {
                tensor.narrow(self.below(tensor.shape.len()), 1);
            }
        }
    }

    fn place(&mut self, case: &mut Case) {
        // All `Partial` placements of a case share one reduction, since PyTorch gives no order to mixed
        // ones.
        let reduction = PARTIAL_REDUCTIONS[self.below(PARTIAL_REDUCTIONS.len())];
        for &ranks in &case.mesh {
            // Sharding rules mostly cover operands with matching placements, or with replicas beside a
            // sharded one. So most operands follow the placement of one leading operand.
            let leader = self.below(case.tensors.len() + 1).saturating_sub(1);
            let leader =
                case.tensors.values().nth(leader).map(|tensor| tensor.shape.len()).unwrap_or(0);
            let lead = self.placement(leader, reduction);
            // The rules are weakest where several operands are `Partial`, or disagree about the dimension.
            let manner = if case.tensors.len() > 1 { self.below(6) } else { 5 };
            let first_dim = self.below(4);
            for (index, tensor) in case.tensors.values_mut().enumerate() {
                let ndim = tensor.shape.len();
                let placement = match (self.below(6), lead) {
                    _ if manner == 0 => Placement::Partial(reduction),
                    _ if manner == 1 && ndim > 0 => Placement::Shard((first_dim + index) % ndim),
                    (0, _) => Placement::Replicate,
                    (1, _) => self.placement(ndim, reduction),
                    (_, Placement::Shard(dim)) => (dim + ndim)
                        .checked_sub(leader)
                        .map_or(Placement::Replicate, Placement::Shard),
                    _ => lead,
                };
                let fits = match placement {
                    // Dividing by three ranks would round, so the parts would not give the exact value.
                    Placement::Partial(Reduction::Avg) => tensor.is_float() && ranks != 3,
                    Placement::Partial(_) => tensor.is_float() || tensor.dtype.starts_with("int"),
                    _ => true,
                };
                tensor.at.push(if fits { placement } else { Placement::Replicate });
            }
        }
        let numbers = case.tensors.values_mut().skip(1).filter(|tensor| tensor.shape.is_empty());
        for number in numbers.filter(|tensor| !tensor.requires_grad && case.form != Form::Out) {
            if self.below(4) == 0 {
                number.at.clear();
            }
        }
    }

    fn placement(&mut self, ndim: usize, reduction: Reduction) -> Placement<usize> {
        match self.below(12) {
            0 => Placement::Replicate,
            1..=7 if ndim > 0 => Placement::Shard(self.below(ndim)),
            1..=3 => Placement::Replicate,
            _ => Placement::Partial(reduction),
        }
    }
}

/// The keywords of a call.
fn keywords(call: &str) -> Vec<&str> {
    call.split(['(', ',']).filter_map(|argument| Some(argument.split_once('=')?.0.trim())).collect()
}

impl Sample {
    /// This sample in the form and the placements of another op's case, if the signatures match.
    fn placed_like(&self, other: &Case) -> Option<Case> {
        let form = self.forms.keys().position(|&form| form == other.form)?;
        let mut case = self.case(form, other.mesh.clone());
        if case.tensors.len() != other.tensors.len()
            || keywords(&case.call) != keywords(&other.call)
        {
            return None;
        }
        for (own, other) in case.tensors.values_mut().zip(other.tensors.values()) {
            let fits = |placement: &Placement<usize>| !matches!(placement, Placement::Shard(dim) if *dim >= own.shape.len());
            let may_be_plain = !other.at.is_empty() || (own.shape.is_empty() && !own.requires_grad);
            (own.dtype == other.dtype && may_be_plain && other.at.iter().all(fits)).then_some(())?;
            own.at.clone_from(&other.at);
        }
        Some(case)
    }

    fn case(&self, form: usize, mesh: Vec<usize>) -> Case {
        let (&form, call) = self.forms.iter().nth(form).expect("the form is one of its own");
        let count = if form == Form::Out { self.tensors.len() } else { self.differentiable.len() };
        let tensors =
            ('a'..).zip(&self.tensors).take(count).enumerate().map(|(at, (name, tensor))| {
                let requires_grad = form == Form::Backward && self.differentiable[at];
                (name.to_string(), Tensor { requires_grad, ..tensor.clone() })
            });
        Case { call: call.clone(), form, compare: self.compare, mesh, tensors: tensors.collect() }
    }
}

/// What novelty is measured by: the case's sample, its placements, and each kind of input, both alone
/// and together with the form and dtype.
fn features(case: &Case, sample: usize) -> Vec<u64> {
    fn hash(value: impl Hash) -> u64 {
        FxBuildHasher.hash_one(value)
    }
    let placements: Vec<_> =
        case.tensors.values().map(|tensor| (tensor.shape.len(), &tensor.at)).collect();
    let dtype = case.tensors.values().next().map(|tensor| &tensor.dtype);
    let inputs = case.inputs().into_iter();
    let inputs = inputs.flat_map(|input| [hash(("input", input)), hash((input, case.form, dtype))]);
    let on_first_axis = || {
        case.tensors.values().filter_map(|tensor| Some((tensor.shape.len(), tensor.at.first()?)))
    };
    let partials = on_first_axis().filter(|(_, at)| matches!(at, Placement::Partial(_))).count();
    let mut dims: Vec<_> = on_first_axis()
        .filter_map(
            |(ndim, at)| if let Placement::Shard(dim) = at { Some(ndim - dim) } else { None },
        )
        .collect();
    dims.dedup();
    let broadcasts = case.tensors.values().any(|tensor| tensor.shape != case.tensors["a"].shape);
    let meeting = hash(("meeting", partials.min(2), dims.len().min(2), broadcasts, case.form));
    [hash(("sample", sample)), hash((&case.call, placements)), meeting]
        .into_iter()
        .chain(inputs)
        .collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::ops::results::Input;

    fn chooser(seed: u64) -> Chooser {
        let sample = |dtype: &str| {
            let tensor =
                serde_json::json!({"dtype": dtype, "shape": [5, 5], "values": vec![1.0; 25]});
            let forms = serde_json::json!({"call": "", "backward": "", "inplace": "", "out": "", "view": ""});
            let sample = serde_json::json!({"dtype": dtype, "forms": forms, "compare": "values",
                "differentiable": [dtype != "int64"], "tensors": [tensor, tensor]});
            serde_json::from_value(sample).unwrap()
        };
        Chooser::new(["float32", "bfloat16", "int64"].map(sample).into(), seed).unwrap()
    }

    #[test]
    fn a_failure_is_tried_once_on_each_op_of_its_signature() {
        let mut failed = chooser(0).next();
        failed.call = "torch.other(a, b)".to_owned();
        let with_keyword = Case { call: "torch.other(a, b, dim=0)".to_owned(), ..failed.clone() };
        let (mut chooser, failures) = (chooser(1), [with_keyword, failed.clone()]);
        let like = chooser.like_next_of(&failures).unwrap();
        assert_eq!(
            (like.form, &like.mesh, like.operands().len()),
            (failed.form, &failed.mesh, failed.tensors.len())
        );
        assert!(like.tensors.values().zip(failed.tensors.values()).all(|(a, b)| a.at == b.at));
        assert_eq!(chooser.like_next_of(&failures), None);
    }

    #[test]
    fn an_op_soon_meets_every_kind_of_input_in_cases_that_its_seed_decides() {
        for seed in 0..20 {
            let [mut one, mut other] = [seed; 2].map(chooser);
            let mut met = BTreeSet::new();
            for case in (0..30).map(|_| one.next()) {
                assert_eq!(Case::parse(&case.to_string()).unwrap(), other.next());
                met.extend(case.inputs());
            }
            assert_eq!(met, Input::ALL.into(), "seed {seed}");
        }
    }
}
