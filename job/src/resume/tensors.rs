//! Compares the tensors of one step in the two runs, on the same mesh or on different ones.

use std::collections::BTreeMap;

use super::records::{Step, Tensor, TensorKind};
use crate::sketch::Sketch;

/// A restored tensor may differ by this share, which is the rounding of the sketches themselves.
const EXACT: f64 = 1e-9;
/// Stands for all tensors whose place in the whole model is not known.
const FLAT: &str = "the flattened or hand-sharded parameters";

/// One tensor in both runs. The figures are norms.
pub struct Difference<'a> {
    /// The position of its optimizer's call in the step.
    pub call: usize,
    pub name: &'a str,
    pub state: &'a str,
    /// The rank, if the runs have the same mesh.
    pub rank: Option<usize>,
    pub epsilon: f64,
    pub first: f64,
    pub second: f64,
    pub distance: f64,
}

pub struct Differences<'a>(pub Vec<Difference<'a>>);

impl<'a> Differences<'a> {
    pub fn unrestored(&self) -> impl Iterator<Item = &Difference<'a>> + Clone {
        self.0.iter().filter(|each| each.distance > EXACT * each.first)
    }

    pub fn is_restored(&self) -> bool {
        !self.0.is_empty() && self.unrestored().next().is_none()
    }

    /// A norm of all tensors together.
    pub fn total(&self, get: fn(&Difference) -> f64) -> f64 {
        self.0.iter().map(|each| get(each).powi(2)).sum::<f64>().sqrt()
    }
}

/// The call's position in the step, the tensor's name, and the key of an optimizer's state.
type Key<'a> = (usize, &'a str, &'a str);

/// Each tensor of this kind in the step's first `calls` calls, with the ranks that hold it.
fn holders<'a>(
    step: &Step<'a>,
    kind: TensorKind,
    calls: usize,
) -> BTreeMap<Key<'a>, Vec<(usize, &'a Tensor)>> {
    let mut found: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (rank, all) in step.ranks.iter().enumerate() {
        for (at, call) in all.iter().take(calls).enumerate() {
            let tensors = call.state.iter().flat_map(|state| &state.tensors);
            for tensor in tensors.filter(|tensor| tensor.kind == kind) {
                found.entry((at, &*tensor.name, &*tensor.state)).or_default().push((rank, tensor));
            }
        }
    }
    found
}

/// The number of calls that both steps have. The job is ended in the middle of its last step if the
/// second run has more calls in a step than the first.
fn common_calls(a: &Step, b: &Step) -> usize {
    let [a, b] = [a, b].map(|step| step.ranks.iter().map(|calls| calls.len()).max().unwrap_or(0));
    a.min(b)
}

/// Whether every rank holds the same part of each weight in both runs.
pub fn is_same_mesh(a: &Step, b: &Step) -> bool {
    let [ours, theirs] = [a, b].map(|step| holders(step, TensorKind::Weight, common_calls(a, b)));
    let is_alike = |((rank, a), (other, b)): (&(usize, &Tensor), &(usize, &Tensor))| {
        (rank, &a.shape, &a.piece.part, a.piece.parts)
            == (other, &b.shape, &b.piece.part, b.piece.parts)
    };
    let shared = ours.iter().filter_map(|(key, ours)| Some((ours, theirs.get(key)?)));
    a.ranks.len() == b.ranks.len()
        && shared.into_iter().all(|(a, b)| a.len() == b.len() && a.iter().zip(b).all(is_alike))
}

/// The whole tensor, unless ranks hold different plain tensors.
fn whole(holders: &[(usize, &Tensor)]) -> Option<Sketch> {
    let mut parts: BTreeMap<&str, Sketch> = BTreeMap::new();
    for (_, Tensor { piece, .. }) in holders {
        parts.entry(&piece.part).or_insert(piece.sketch).is_same(piece.sketch).then_some(())?;
    }
    (parts.len() == holders.first()?.1.piece.parts).then(|| parts.into_values().sum())
}

/// The sum of the squares of the different tensors that ranks hold.
fn squares(holders: &[(usize, &Tensor)]) -> f64 {
    let is_new = |at: usize| {
        holders[..at].iter().all(|(_, other)| other.piece.sketch != holders[at].1.piece.sketch)
    };
    (0..holders.len()).filter(|&at| is_new(at)).map(|at| holders[at].1.piece.squares).sum()
}

/// A state or a gradient that the second run lacks counts as zeros. Other tensors that only one run
/// has are left out, since they belong to a module that the other did not call.
pub fn differences<'a>(first: &Step<'a>, second: &Step<'a>, kind: TensorKind) -> Differences<'a> {
    let calls = common_calls(first, second);
    let [ours, theirs] = [first, second].map(|step| holders(step, kind, calls));
    let is_optional = matches!(kind, TensorKind::State | TensorKind::Gradient);
    let difference = |(call, name, state): Key<'a>, rank, epsilon, a: Sketch, b: Sketch| {
        let (first, second, distance) = (a.norm(), b.norm(), a.distance(b));
        Difference { call, name, state, rank, epsilon, first, second, distance }
    };
    let mut found = Vec::new();
    if is_same_mesh(first, second) {
        for (key, &(rank, a)) in
            ours.iter().flat_map(|(key, all)| all.iter().map(move |each| (key, each)))
        {
            let b = theirs.get(key).and_then(|all| all.iter().find(|(other, _)| *other == rank));
            let b = b.map(|(_, b)| b.piece.sketch).or(is_optional.then(Sketch::default));
            found.extend(b.map(|b| difference(*key, Some(rank), a.epsilon, a.piece.sketch, b)));
        }
        return Differences(found);
    }
    // Flat partitions have no common layout, so only their norm can be compared.
    let mut flat: BTreeMap<&str, [f64; 2]> = BTreeMap::new();
    for (key, a) in &ours {
        let b = theirs.get(key).map_or(&[][..], Vec::as_slice);
        let is_same_shape = b.first().is_some_and(|(_, b)| b.shape == a[0].1.shape);
        match whole(a).zip(whole(b)).filter(|_| is_same_shape) {
            Some((ours, theirs)) => {
                found.push(difference(*key, None, a[0].1.epsilon, ours, theirs))
            }
            None if kind == TensorKind::Buffer => {}
            None => {
                let sums = flat.entry(key.2).or_default();
                *sums = [sums[0] + squares(a), sums[1] + squares(b)];
            }
        }
    }
    for (key, b) in theirs.iter().filter(|(key, _)| !ours.contains_key(key)) {
        flat.entry(key.2).and_modify(|sums| sums[1] += squares(b));
    }
    found.extend(flat.into_iter().map(|(state, sums)| {
        let [first, second] = sums.map(f64::sqrt);
        let distance = (first - second).abs();
        Difference {
            call: 0,
            name: FLAT,
            state,
            rank: None,
            epsilon: f32::EPSILON.into(),
            first,
            second,
            distance,
        }
    }));
    Differences(found)
}
