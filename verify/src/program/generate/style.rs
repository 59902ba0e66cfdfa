//! What is decided once for a case: its mesh, its limits, and the few ops and sizes that it uses.
//!
//! A case that uses little of the language uses that little deeply: its operands fit each other,
//! its ops meet themselves again, and its cache entries are hit.

use shardcheck_model::limits::MAX_RANKS;
use shardcheck_model::{Axis, DType, Family, Mesh, Name, Op, RuntimeLimits};

use super::Options;
use super::choices::Choices;
use super::scale::Scale;
use crate::contract::Language;
use crate::program::features::{Feature, LARGE_SIZE, Pair};

const AXIS_NAMES: [&str; 3] = ["dp", "tp", "cp"];

/// One training program in this many has a checkpoint, which is about one case in a hundred. They are
/// rare because they touch the disk.
const CHECKPOINT_ODDS: usize = 28;

/// Whether an op takes tensors and gives or changes one. The others are written where they are needed.
fn is_function(op: &Op) -> bool {
    !matches!(op.family(), Family::Create | Family::Training | Family::Program)
}

/// Draws an op by its family first, so that a family of many small variants does not crowd out the others.
fn function(draw: &mut Choices<'_, '_>, functions: &[Op]) -> Op {
    use Family::*;
    let families = [
        (20, Pointwise),
        (6, Convert),
        (7, InPlace),
        (13, Reduction),
        (12, Shape),
        (15, Neural),
        (2, Number),
    ];
    let family = draw.weighted(&families);
    let own: Vec<_> = functions.iter().copied().filter(|op| op.family() == family).collect();
    draw.pick_any(if own.is_empty() { functions } else { &own }).unwrap_or(Op::Clone)
}

/// How most floating data of a case is distributed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Data {
    /// Around zero, with a spread of about 1.
    Usual,
    /// A large mean and a small spread.
    Offset,
    /// One far value at the end of each row.
    Outlier,
    /// A very small or a very large spread.
    Scaled,
}

pub(super) struct Style {
    /// The pair of features that this case is for, if any.
    pub pair: Option<Pair>,
    pub data: Data,
    /// Whether tensors mostly have no dimension, or three or four.
    pub has_unusual_ranks: bool,
    /// The ops that are switched on.
    pub ops: Vec<Op>,
    pub scale: Scale,
    /// The sizes that dimensions are drawn from. The large ones of the scale come first.
    pub sizes: Vec<usize>,
    /// The dtype of most tensors.
    pub dtype: DType,
    /// The weights of `Replicate`, `Shard` and `Partial`.
    pub placements: [usize; 3],
    /// Whether floating tensors require grad, and a backward follows.
    pub gradients: bool,
    /// Whether new tensors are positive. Nothing then cancels in a long sum, and lost precision shows.
    pub positive: bool,
    /// Whether the program must be very cheap, since it runs for long.
    pub tiny: bool,
    /// Whether a tensor may be `Partial("max")` or `Partial("min")` on one axis and another
    /// `Partial` on a second.
    pub mixes_reductions: bool,
    /// One training program in this many has a checkpoint.
    pub checkpoint_odds: usize,
}

impl Style {
    pub fn new(
        draw: &mut Choices<'_, '_>,
        mesh: &Mesh,
        language: &Language,
        scale: Scale,
        tiny: bool,
    ) -> Self {
        let functions: Vec<_> = language.ops.iter().copied().filter(is_function).collect();
        let ops = draw.pick(&[1, 2, 3, 4, 6, 10]);
        let mut style = Self {
            scale,
            pair: None,
            data: draw.weighted(&[
                (13, Data::Usual),
                (1, Data::Offset),
                (1, Data::Outlier),
                (1, Data::Scaled),
            ]),
            has_unusual_ranks: draw.one_in(6),
            positive: false,
            ops: (0..ops).map(|_| function(draw, &functions)).collect(),
            sizes: (0..3).map(|_| size(draw, mesh, scale, tiny)).collect(),
            dtype: draw.weighted_among(
                &language.dtypes,
                [(11, DType::Float32), (2, DType::BFloat16), (2, DType::Int64), (1, DType::Bool)],
            ),
            placements: draw.pick(&[[2, 4, 2], [1, 6, 1], [1, 2, 5], [1, 4, 3]]),
            gradients: draw.one_in(2) && language.has(Op::Backward),
            tiny,
            mixes_reductions: true,
            checkpoint_odds: CHECKPOINT_ODDS,
        };
        if scale.has_large_tensors() {
            style.enlarge(draw, mesh, language, &functions);
        }
        style
    }

    /// Makes the case one for this pair. The statements of training ask [`Builder::wants`](super::Builder::wants).
    pub fn steer(&mut self, pair: Option<Pair>, language: &Language) {
        self.pair = pair;
        let Some(Pair::Operand(op, feature)) = pair else { return };
        self.ops = vec![op];
        if !self.dtype.is_float()
            && feature != Feature::Large
            && language.dtypes.contains(&DType::Float32)
        {
            self.dtype = DType::Float32;
        }
        match feature {
            Feature::BFloat16 if language.dtypes.contains(&DType::BFloat16) => {
                self.dtype = DType::BFloat16
            }
            Feature::Gradient => self.gradients = language.has(Op::Backward),
            Feature::Large if self.scale.has_large_tensors() => {
                self.sizes[0] = self.sizes[0].max(LARGE_SIZE + 1)
            }
            Feature::FarFromZero if self.data == Data::Usual => {
                (self.data, self.positive) = (
                    if self.sizes[0].is_multiple_of(2) { Data::Offset } else { Data::Outlier },
                    false,
                );
            }
            _ => {}
        }
    }

    /// Adapts the style to large tensors. Such cases are few, so they favour the ops and dtypes
    /// whose kernels small cases rarely reach.
    fn enlarge(
        &mut self,
        draw: &mut Choices<'_, '_>,
        mesh: &Mesh,
        language: &Language,
        functions: &[Op],
    ) {
        let axis = mesh.axes[draw.below(mesh.axes.len())].size;
        let sizes = self.scale.sizes(draw, axis);
        self.sizes[..sizes.len()].copy_from_slice(&sizes);
        let dtypes =
            [(6, DType::Float32), (7, DType::BFloat16), (2, DType::Int64), (1, DType::Bool)];
        self.dtype = draw.weighted_among(&language.dtypes, dtypes);
        self.data = draw.weighted(&[
            (5, Data::Usual),
            (1, Data::Offset),
            (1, Data::Outlier),
            (1, Data::Scaled),
        ]);
        self.positive = self.data == Data::Usual && draw.one_in(2);
        self.gradients = !draw.one_in(3) && language.has(Op::Backward);
        if matches!(self.scale, Scale::Tiled | Scale::Sequence) {
            // A runtime fuses the ops that work row by row, where a rank has whole rows.
            let by_rows = [
                Op::Softmax,
                Op::LogSoftmax,
                Op::LayerNorm,
                Op::RmsNorm,
                Op::CrossEntropy,
                Op::Attention,
            ];
            let own: Vec<_> = by_rows.into_iter().filter(|op| functions.contains(op)).collect();
            self.ops = draw
                .pick_any(&own)
                .filter(|_| !draw.one_in(4))
                .map_or(self.ops.clone(), |op| vec![op]);
            self.dtype =
                draw.weighted_among(&language.dtypes, [(1, DType::Float32), (1, DType::BFloat16)]);
            self.placements = [3, 4, 1];
            return;
        }
        let sums = [Op::Sum, Op::Mean, Op::Cumsum, Op::Matmul, Op::Linear, Op::Embedding, Op::Sum];
        let favoured = if self.scale == Scale::Wide { &sums[3..5] } else { &sums[..] };
        let favoured: Vec<_> =
            favoured.iter().copied().filter(|op| functions.contains(op)).collect();
        if draw.below(4) < if self.scale == Scale::Wide { 3 } else { 2 } {
            self.ops = draw.pick_any(&favoured).map_or(self.ops.clone(), |op| vec![op]);
            // Lost precision shows best in a sum whose terms have one sign.
            if !draw.one_in(3) {
                (self.data, self.positive) = (Data::Usual, true);
            }
        }
    }
}

/// A size that is often awkward for the mesh: below an axis, equal to it, or not a multiple of it.
fn size(draw: &mut Choices<'_, '_>, mesh: &Mesh, scale: Scale, tiny: bool) -> usize {
    if tiny {
        return draw.within(1..=3);
    }
    let axis = mesh.axes[draw.below(mesh.axes.len())].size;
    let axis = if scale == Scale::ManyRanks { axis } else { axis.min(8) };
    match draw.below(32) {
        0..=12 => draw.within(2..=5),
        13..=15 => 1,
        16..=19 => axis,
        20..=23 => axis + 1,
        24..=25 => (axis - 1).max(1),
        26..=27 => 2 * axis,
        28..=29 => draw.within(6..=9),
        30 => 0,
        // Long enough for a vectorized kernel to have a body and a tail.
        _ => draw.pick(&[17, 19, 33]),
    }
}

pub(super) fn mesh(
    draw: &mut Choices<'_, '_>,
    options: &Options,
    scale: Scale,
    tiny: bool,
    pair: Option<Pair>,
) -> Mesh {
    let asks = |feature| usize::from(pair.is_some_and(|pair| pair.asks_for(feature)));
    let least_axes = 1 + asks(Feature::Hsdp) + asks(Feature::TensorParallel);
    let most = options.max_ranks.unwrap_or(usize::MAX);
    let mut ranks = match options.ranks {
        Some(ranks) => ranks.clamp(1, MAX_RANKS),
        None if let Some(ranks) = scale.ranks(draw) => ranks.min(most.max(1)),
        None if tiny => draw.within(1..=most.clamp(1, 2)),
        None if least_axes > 1 => {
            (if least_axes == 2 { draw.pick(&[4, 4, 6]) } else { 8 }).min(most.max(1))
        }
        None => {
            let mut weights = [(10, 2), (2, 1), (6, 3), (8, 4), (1, 5), (2, 6), (1, 7), (2, 8)];
            weights
                .iter_mut()
                .filter(|(_, ranks)| *ranks > most.max(1))
                .for_each(|choice| choice.0 = 0);
            draw.weighted(&weights)
        }
    };
    let mut factors = Vec::new();
    while let Some(factor) = (2..=ranks).find(|&factor| ranks.is_multiple_of(factor)) {
        factors.push(factor);
        ranks /= factor;
    }
    let axes = if draw.one_in(4) { draw.within(1..=3) } else { factors.len().clamp(1, 3) };
    // Below eight ranks a third axis has a single rank. It adds little, and cubes PyTorch's strategies.
    let axes = if axes == 3 && most < 8 && !draw.one_in(4) { 2 } else { axes };
    // Large groups need all ranks on one axis.
    let axes = if scale == Scale::ManyRanks && draw.one_in(2) { 1 } else { axes };
    let axes = axes.max(least_axes).min(options.language.max_axes.max(1));
    let mut sizes = vec![1; axes];
    for (factor, axis) in factors.into_iter().zip(draw.order(axes).into_iter().cycle()) {
        sizes[axis] *= factor;
    }
    Mesh::new(AXIS_NAMES.into_iter().zip(sizes))
}

/// The mesh axes to flatten. Now and then these are neighbouring axes, of which several have more
/// than one rank.
pub(super) fn flattened(draw: &mut Choices<'_, '_>, mesh: &Mesh) -> Vec<Name> {
    let is_split = |axes: &[Axis]| axes.iter().filter(|axis| axis.size > 1).count() > 1;
    let runs = (2..=mesh.axes.len()).flat_map(|length| mesh.axes.windows(length));
    let runs: Vec<_> = runs.filter(|axes| is_split(axes)).collect();
    let run = draw.pick_any(&runs).filter(|_| draw.one_in(4));
    run.into_iter().flatten().map(|axis| axis.name.clone()).collect()
}

/// Draws the runtime's limits. They are often small enough that the cache evicts and the pool
/// overflows.
pub(super) fn limits(draw: &mut Choices<'_, '_>) -> RuntimeLimits {
    let mut limits = RuntimeLimits::default();
    if draw.one_in(3) {
        limits.cache_entries = Some(draw.pick(&[1, 2, 3, 4, 8, 16]));
    }
    if draw.one_in(6) {
        limits.pool_buffers = Some(draw.pick(&[0, 1, 2, 8]));
    }
    if draw.one_in(8) {
        limits.pool_bytes = Some(draw.pick(&[0, 64, 256, 1024]));
    }
    limits
}
