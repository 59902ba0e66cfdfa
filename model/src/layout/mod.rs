//! Layouts, which say which elements each rank holds, and how the local tensors form the full tensor.

mod assemble;
mod split;

use std::ops::Range;

pub use assemble::{LayoutError, Observed};

use crate::shape::numel;
use crate::{Mesh, Net, Placement, Reduction};

/// How a tensor is distributed over a mesh. `Partial` placements are reduced from the first axis to the last.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Layout {
    /// One placement for each mesh axis.
    pub placements: Vec<Placement>,
    /// The order in which mesh axes split a dimension that several of them shard, outermost first.
    pub split_order: Vec<usize>,
}

/// `Partial` mesh axes that are reduced together: a run of `max`, a run of `min`, or a run of sums and means.
struct Stage {
    axes: Vec<usize>,
    /// The reduction, where `Sum` covers both sums and means.
    reduction: Reduction,
    /// The product of the sizes of the axes that hold a mean.
    divisor: usize,
}

impl Layout {
    /// A layout with these placements, whose axes split from left to right.
    pub fn new(placements: Vec<Placement>) -> Self {
        Self { split_order: (0..placements.len()).collect(), placements }
    }

    /// The layout in which every rank holds the full tensor.
    pub fn replicated(mesh: &Mesh) -> Self {
        Self::new(vec![Placement::Replicate; mesh.axes.len()])
    }

    /// Whether the layout has one placement per axis, orders each axis once, and shards only dimensions below `ndim`.
    pub fn fits(&self, mesh: &Mesh, ndim: usize) -> bool {
        let axes = mesh.axes.len();
        let in_range =
            |placement: &Placement| !matches!(*placement, Placement::Shard(dim) if dim >= ndim);
        let ordered = self.split_order.len() == axes
            && (0..axes).all(|axis| self.split_order.contains(&axis));
        ordered && self.placements.len() == axes && self.placements.iter().all(in_range)
    }

    /// The global indices that a rank holds, along each dimension. Shards split as `torch.chunk` does.
    ///
    /// # Panics
    /// If the layout does not [fit](Self::fits).
    pub fn region(&self, mesh: &Mesh, shape: &[usize], rank: usize) -> Vec<Range<usize>> {
        (0..shape.len()).map(|dim| self.held(mesh, (dim, shape[dim]), rank)).collect()
    }

    /// The indices that a rank holds of dimension `dim`, which has this size.
    fn held(&self, mesh: &Mesh, (dim, size): (usize, usize), rank: usize) -> Range<usize> {
        let splitters =
            self.split_order.iter().filter(|&&axis| self.placements[axis] == Placement::Shard(dim));
        splitters.fold(0..size, |Range { start, end }, &axis| {
            let chunk = (end - start).div_ceil(mesh.axes[axis].size);
            let boundary = |coordinate: usize| end.min(start + coordinate * chunk);
            let coordinate = mesh.coordinate(rank, axis);
            boundary(coordinate)..boundary(coordinate + 1)
        })
    }

    /// The shape of a rank's local tensor.
    pub fn local_shape(&self, mesh: &Mesh, shape: &[usize], rank: usize) -> Vec<usize> {
        self.local_sizes(mesh, shape, rank).collect()
    }

    fn local_sizes(
        &self,
        mesh: &Mesh,
        shape: &[usize],
        rank: usize,
    ) -> impl Iterator<Item = usize> {
        shape.iter().enumerate().map(move |(dim, &size)| self.held(mesh, (dim, size), rank).len())
    }

    /// The `Partial` axes, grouped and in the order in which they are reduced.
    fn stages(&self, mesh: &Mesh) -> Vec<Stage> {
        let mut stages: Vec<Stage> = Vec::new();
        for (axis, placement) in self.placements.iter().enumerate() {
            let size = mesh.axes[axis].size;
            let (&Placement::Partial(kind), 2..) = (placement, size) else { continue };
            let (reduction, divisor) =
                if kind == Reduction::Avg { (Reduction::Sum, size) } else { (kind, 1) };
            match stages.last_mut() {
                Some(stage) if stage.reduction == reduction => {
                    stage.axes.push(axis);
                    stage.divisor *= divisor;
                }
                _ => stages.push(Stage { axes: vec![axis], reduction, divisor }),
            }
        }
        stages
    }
}

/// Visits, in order, the contiguous ranges of a tensor of `shape` that make up `region`. `outer` is the row-major
/// index into any dimensions before those.
fn visit_runs(
    shape: &[usize],
    region: &[Range<usize>],
    outer: usize,
    visit: &mut impl FnMut(Range<usize>),
) {
    let ([size, inner_shape @ ..], [held, inner @ ..]) = (shape, region) else {
        return visit(outer..outer + 1);
    };
    let indices = outer * size + held.start..outer * size + held.end;
    if inner.iter().map(Range::len).eq(inner_shape.iter().copied()) {
        let length = numel(inner_shape);
        visit(indices.start * length..indices.end * length);
    } else {
        indices.for_each(|index| visit_runs(inner_shape, inner, index, visit));
    }
}

impl Stage {
    fn parts(&self, mesh: &Mesh) -> usize {
        self.axes.iter().map(|&axis| mesh.axes[axis].size).product()
    }
}

/// The largest power of two that is at most `|value|`, for a normal `f64`.
fn leading_bit(value: f64) -> f64 {
    f64::from_bits(value.to_bits() & f64::INFINITY.to_bits())
}

/// Which of an element's parts a rank holds. The parts that the first stage combines are adjacent.
fn part_index(stages: &[Stage], mesh: &Mesh, rank: usize) -> usize {
    let axes = stages.iter().flat_map(|stage| &stage.axes).rev();
    axes.fold(0, |index, &axis| index * mesh.axes[axis].size + mesh.coordinate(rank, axis))
}

impl Net {
    /// The layout that `parallelize` and `fully_shard` give a parameter. Tensor parallelism splits first.
    pub fn parameter_layout(&self, mesh: &Mesh, index: usize) -> Layout {
        let mut layout = self.parallel_layout(mesh, index);
        if let Some(fsdp) = self.fsdp {
            layout.placements[fsdp.shard_axis] = Placement::Shard(0);
            if self.parameters[index].parallel_dim == Some(0) {
                layout.split_order.sort_by_key(|&axis| axis == fsdp.shard_axis);
            }
        }
        layout
    }

    /// The layout of a parameter once FSDP has gathered it.
    pub(crate) fn parallel_layout(&self, mesh: &Mesh, index: usize) -> Layout {
        let mut layout = Layout::replicated(mesh);
        if let (Some(axis), Some(dim)) = (self.parallel_axis, self.parameters[index].parallel_dim) {
            layout.placements[axis] = Placement::Shard(dim);
        }
        layout
    }
}
