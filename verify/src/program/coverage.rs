//! Which ops met which placements, on even, uneven and empty shards, and which pairs of features ran together.

use std::collections::HashSet;
use std::fmt;

use serde::{Deserialize, Serialize};
use shardcheck_model::{Checker, DType, Instruction, Kind, Mesh, Name, Op, Placement, Reduction};

use super::features::{Feature, LARGE_SIZE, Pair};

const PLACEMENTS: [&str; 6] =
    ["Replicate", "Shard", "Partial(sum)", "Partial(avg)", "Partial(max)", "Partial(min)"];

/// How a tensor's elements are spread over the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Split {
    /// Every rank holds as many as any other.
    Even,
    /// Some rank holds fewer.
    Uneven,
    /// Some rank holds none.
    Empty,
}

impl Split {
    const ALL: [Self; 3] = [Self::Even, Self::Uneven, Self::Empty];

    pub(crate) fn of(placements: &[Placement], shape: &[usize], mesh: &Mesh) -> Self {
        let mut split = Self::Even;
        for (dim, &size) in shape.iter().enumerate() {
            let axes = placements.iter().zip(&mesh.axes);
            let splitting = axes.filter(|(placement, _)| **placement == Placement::Shard(dim));
            let parts = splitting.map(|(_, axis)| axis.size);
            let longest = parts.clone().fold(size, usize::div_ceil);
            let shortest = shortest_chunk(size, parts);
            if shortest == 0 {
                return Self::Empty;
            }
            if shortest < longest {
                split = Self::Uneven;
            }
        }
        split
    }
}

/// The shortest shard when a dimension is split by each of `parts` in turn. A longer chunk can have
/// a shorter last piece, so both the first and the last chunk are split further.
fn shortest_chunk(size: usize, mut parts: impl Iterator<Item = usize> + Clone) -> usize {
    let Some(count) = parts.next() else { return size };
    let first = size.div_ceil(count);
    let last = size.saturating_sub(first * (count - 1));
    shortest_chunk(first, parts.clone()).min(shortest_chunk(last, parts))
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Even => "even",
            Self::Uneven => "uneven",
            Self::Empty => "empty",
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Counts {
    seen: bool,
    cells: [[u64; Split::ALL.len()]; PLACEMENTS.len()],
}

/// Counts of op × kind of placement × [`Split`]. Recording never allocates.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Coverage {
    /// In the order of [`Op::ALL`].
    ops: Vec<Counts>,
    /// Whether each pair has run, by its index.
    pairs: Vec<bool>,
}

/// What the statements of one program have had up to now.
#[derive(Default)]
pub(crate) struct FeaturesSoFar {
    training: Vec<Feature>,
    /// The tensors that `normal` has made.
    far_from_zero: Vec<Name>,
}

impl Default for Coverage {
    fn default() -> Self {
        Self { ops: vec![Counts::default(); Op::ALL.len()], pairs: vec![false; Pair::INDICES] }
    }
}

impl Coverage {
    /// Notes one distributed input of `op`, or the result of an op that creates one.
    pub fn record(&mut self, op: Op, placements: &[Placement], shape: &[usize], mesh: &Mesh) {
        self.record_op(op);
        let split = Split::of(placements, shape, mesh);
        let mut met = [false; PLACEMENTS.len()];
        for (&placement, axis) in placements.iter().zip(&mesh.axes) {
            // Along an axis of one rank, every placement is a replica.
            met[row(if axis.size == 1 { Placement::Replicate } else { placement })] = true;
        }
        for (cells, met) in self.ops[op as usize].cells.iter_mut().zip(met) {
            cells[split as usize] += u64::from(met);
        }
    }

    /// Notes that `op` ran. That is all there is to cover of one that takes no distributed tensor.
    pub(crate) fn record_op(&mut self, op: Op) {
        self.ops[op as usize].seen = true;
    }

    /// Notes the pairs that an instruction completes, before the checker applies it.
    pub(crate) fn record_features(
        &mut self,
        so_far: &mut FeaturesSoFar,
        instruction: &Instruction,
        checker: &Checker,
    ) {
        for feature in Feature::of(instruction) {
            if !so_far.training.contains(&feature) {
                so_far.training.iter().for_each(|&earlier| {
                    self.pairs[Pair::Training(earlier, feature).index()] = true
                });
                so_far.training.push(feature);
            }
        }
        for (name, info) in
            instruction.names_read().filter_map(|name| Some((name, checker.tensor(name)?)))
        {
            for (feature, holds) in [
                (Feature::BFloat16, info.dtype == DType::BFloat16),
                (Feature::Gradient, info.requires_grad),
                (Feature::Large, info.shape.iter().any(|&size| size >= LARGE_SIZE)),
                (Feature::FarFromZero, so_far.far_from_zero.contains(name)),
            ] {
                self.pairs[Pair::Operand(instruction.op, feature).index()] |= holds;
            }
        }
        if instruction.op == Op::Normal && instruction.step.is_none_or(|step| step == 0) {
            so_far.far_from_zero.extend(instruction.target.clone());
        }
    }

    /// Adds the counts of another worker or run.
    pub fn merge(&mut self, other: &Self) {
        self.pairs.iter_mut().zip(&other.pairs).for_each(|(own, other)| *own |= other);
        for (total, other) in self.ops.iter_mut().zip(&other.ops) {
            total.seen |= other.seen;
            for (total, other) in
                total.cells.as_flattened_mut().iter_mut().zip(other.cells.as_flattened())
            {
                *total += other;
            }
        }
    }

    /// The combinations that were reached, and those that were not.
    pub fn summary(&self) -> Summary {
        let pairs = || Pair::of_training().iter().chain(Pair::of_operands());
        let missed = pairs().filter(|pair| !self.pairs[pair.index()]);
        let pairs_never_reached = missed.map(ToString::to_string).collect();
        let mut summary =
            Summary { pairs: pairs().count(), pairs_never_reached, ..Summary::default() };
        for (&op, counts) in Op::ALL.iter().zip(&self.ops) {
            if !has_placements(op) {
                summary.count(counts.seen, || op.name().to_owned());
                continue;
            }
            for (placement, cells) in PLACEMENTS.into_iter().zip(counts.cells) {
                for (split, count) in Split::ALL.into_iter().zip(cells) {
                    summary.count(count > 0, || combination(op, placement, split));
                    if count > 0 {
                        let (op, placement) = (op.name().to_owned(), placement.to_owned());
                        summary.cells.push(Cell { op, placement, split, count });
                    }
                }
            }
        }
        summary
    }
}

/// An entry of [`Summary::never_reached`].
fn combination(op: Op, placement: &str, split: Split) -> String {
    format!("{} on {placement}, {split}", op.name())
}

fn row(placement: Placement) -> usize {
    match placement {
        Placement::Replicate => 0,
        Placement::Shard(_) => 1,
        Placement::Partial(Reduction::Sum) => 2,
        Placement::Partial(Reduction::Avg) => 3,
        Placement::Partial(Reduction::Max) => 4,
        Placement::Partial(Reduction::Min) => 5,
    }
}

/// Whether an op takes or creates a distributed tensor. Such an op can reach every combination: on
/// a mesh of two axes, one axis has the placement and the other makes the split.
fn has_placements(op: Op) -> bool {
    op != Op::Number
        && op.spec().params.iter().any(|param| {
            matches!(param.kind, Kind::Tensor | Kind::Tensors | Kind::Operand | Kind::Placements)
        })
}

/// A [`Coverage`] for reports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// The combinations that were met. An op without distributed inputs counts as one.
    pub reached: usize,
    /// The combinations that a program can meet.
    pub reachable: usize,
    /// The count of each combination of op, placement and split that was met.
    pub cells: Vec<Cell>,
    /// The other combinations, such as `tril on Partial(min), uneven`.
    pub never_reached: Vec<String>,
    /// The pairs of features that a program can have.
    #[serde(default)]
    pub pairs: usize,
    /// Those that none had, such as `HSDP with clipping`.
    #[serde(default)]
    pub pairs_never_reached: Vec<String>,
}

impl Summary {
    /// Adds what another run reached.
    pub fn merge(&mut self, other: &Self) {
        if self.reachable == 0 {
            return self.clone_from(other);
        }
        for cell in &other.cells {
            let place = (&cell.op, &cell.placement, cell.split);
            match self
                .cells
                .iter_mut()
                .find(|total| (&total.op, &total.placement, total.split) == place)
            {
                Some(total) => total.count += cell.count,
                None => self.cells.push(cell.clone()),
            }
        }
        self.pairs_never_reached.retain(|each| other.pairs_never_reached.contains(each));
        self.never_reached.retain(|each| other.never_reached.contains(each));
        self.reached = self.reachable.saturating_sub(self.never_reached.len());
    }

    /// Each op that was not fully covered, with the placements and splits that it never met.
    pub(crate) fn never_reached_by_op(&self) -> Vec<(&'static str, Vec<String>)> {
        let missed: HashSet<_> = self.never_reached.iter().map(String::as_str).collect();
        let missed_by = |&op: &Op| {
            let mut cases = Vec::from_iter(missed.contains(op.name()).then(|| "at all".to_owned()));
            for placement in PLACEMENTS {
                let is_missed =
                    |split: &Split| missed.contains(&*combination(op, placement, *split));
                let splits = Split::ALL.into_iter().filter(is_missed);
                cases.extend(splits.map(|split| format!("{placement}, {split}")));
            }
            (!cases.is_empty()).then(|| (op.name(), cases))
        };
        Op::ALL.iter().filter_map(missed_by).collect()
    }

    fn count(&mut self, reached: bool, describe: impl FnOnce() -> String) {
        self.reachable += 1;
        if reached {
            self.reached += 1;
        } else {
            self.never_reached.push(describe());
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMED: usize = 3;
        if self.pairs > 0 {
            let reached = self.pairs.saturating_sub(self.pairs_never_reached.len());
            write!(f, "{reached} of {} pairs of features, and ", self.pairs)?;
        }
        write!(
            f,
            "{} of {} combinations of op, placement and split",
            self.reached, self.reachable
        )?;
        let (named, others) = self.never_reached.split_at(self.never_reached.len().min(NAMED));
        if !named.is_empty() {
            write!(f, "; never reached: {}", named.join("; "))?;
        }
        if !others.is_empty() {
            write!(f, "; and {} more", others.len())?;
        }
        Ok(())
    }
}

/// How often an op met one kind of placement with one split.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cell {
    /// The op's name.
    pub op: String,
    /// `Replicate`, `Shard`, or `Partial` with its reduction.
    pub placement: String,
    /// The split of the whole tensor.
    pub split: Split,
    /// The inputs that had both.
    pub count: u64,
}

#[cfg(test)]
mod tests {
    use shardcheck_model::Layout;

    use super::*;

    #[test]
    fn the_split_agrees_with_the_models_layout() {
        let placements = [Placement::Shard(0); 2];
        for (outer, inner) in [(1, 1), (2, 1), (2, 2), (3, 2), (2, 4)] {
            let mesh = Mesh::new([("a", outer), ("b", inner)]);
            for size in 0..20 {
                let layout = Layout::new(placements.to_vec());
                let parts: Vec<_> = (0..mesh.ranks())
                    .map(|rank| layout.local_shape(&mesh, &[size], rank)[0])
                    .collect();
                let expected = match parts.iter().min() {
                    Some(0) => Split::Empty,
                    shortest if shortest < parts.iter().max() => Split::Uneven,
                    _ => Split::Even,
                };
                assert_eq!(Split::of(&placements, &[size], &mesh), expected, "{parts:?}");
            }
        }
    }

    #[test]
    fn merged_counts_leave_the_list_of_what_was_never_reached() {
        let mut one = Coverage::default();
        one.record(Op::Sum, &[Placement::Shard(0)], &[3], &Mesh::new([("dp", 2)]));
        one.record_op(Op::Step);
        let mut both = one.clone();
        both.merge(&one);
        let summary = both.summary();
        assert_eq!((summary.reached, summary.cells[0].count), (2, 2));
        assert_eq!(summary.never_reached.len(), summary.reachable - 2);
        assert!(summary.never_reached.contains(&"sum on Shard, even".to_owned()));
        assert!(!summary.never_reached.contains(&"sum on Shard, uneven".to_owned()));
        let by_op = summary.never_reached_by_op();
        assert_eq!(
            by_op.iter().map(|(_, cases)| cases.len()).sum::<usize>(),
            summary.reachable - 2
        );
        assert!(by_op.iter().all(|(op, _)| *op != Op::Step.name()));
    }
}
