//! How large a case is. Most are small, and some are as large as a real job in one respect.

use shardcheck_model::limits::MAX_RANKS;
use shardcheck_model::{Checker, Instruction, Op};

use super::Kind;
use super::choices::Choices;

/// The most multiplications of one product or one pass through a net.
const MAX_WORK: usize = 3 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scale {
    Small,
    /// One dimension of up to some thousands.
    Long,
    /// Two dimensions that are larger than a kernel's blocks.
    Wide,
    /// Several blocks of rows, each of several blocks of columns, for the ops that are no product.
    Tiled,
    /// A mesh of 9 to 64 ranks.
    ManyRanks,
    /// Hundreds of backwards into the same gradients.
    Accumulating,
    /// Attention over a long sequence, whose scores the other scales cannot afford.
    Sequence,
}

impl Scale {
    /// Draws a scale. The expensive ones are rare, in proportion to their cost.
    pub fn draw(draw: &mut Choices<'_, '_>, kind: Kind, accumulates: bool, attends: bool) -> Self {
        let (long, wide, many_ranks) = match kind {
            Kind::Tensor => (70, 14, 12),
            Kind::Training => (16, 3, 6),
            Kind::Redistribution => (40, 4, 50),
            Kind::Looping => (0, 0, 0),
        };
        let accumulating = if kind == Kind::Looping && accumulates { 28 } else { 0 };
        let sequence = if kind == Kind::Tensor && attends { 14 } else { 0 };
        let tiled = match kind {
            Kind::Tensor => 24,
            Kind::Training => 4,
            _ => 0,
        };
        draw.weighted(&[
            (1000 - long - wide - tiled - many_ranks - accumulating - sequence, Self::Small),
            (tiled, Self::Tiled),
            (sequence, Self::Sequence),
            (long, Self::Long),
            (wide, Self::Wide),
            (many_ranks, Self::ManyRanks),
            (accumulating, Self::Accumulating),
        ])
    }

    /// Whether its tensors have many elements.
    pub fn has_large_tensors(self) -> bool {
        matches!(self, Self::Long | Self::Wide | Self::Tiled | Self::Sequence)
    }

    /// Larger tensors are not used again, which keeps every case cheap.
    pub fn max_elements(self) -> usize {
        match self {
            Self::Small | Self::Accumulating => 200,
            Self::ManyRanks => 400,
            Self::Long | Self::Tiled => 10_000,
            Self::Sequence => 40_000,
            Self::Wide => 80_000,
        }
    }

    /// The number of ranks, where the scale decides it. Large tensors get few ranks, so that each
    /// shard is large too.
    pub fn ranks(self, draw: &mut Choices<'_, '_>) -> Option<usize> {
        Some(match self {
            Self::Small => return None,
            Self::Long | Self::Tiled | Self::Sequence => {
                draw.weighted(&[(5, 2), (3, 1), (2, 3), (1, 4)])
            }
            Self::Wide | Self::Accumulating => draw.weighted(&[(2, 2), (1, 1)]),
            Self::ManyRanks => {
                let ranges = [(4, 9..=16), (4, 17..=32), (2, 33..=63), (1, MAX_RANKS..=MAX_RANKS)];
                let range = draw.weighted(&ranges);
                draw.within(range)
            }
        })
    }

    /// The large sizes that replace a case's first small ones, the largest first.
    pub fn sizes(self, draw: &mut Choices<'_, '_>, axis: usize) -> Vec<usize> {
        match self {
            Self::Long => {
                let shard = near_block(draw, 5, 12);
                let whole = if draw.one_in(2) { shard * axis } else { shard };
                vec![if whole <= self.max_elements() { whole } else { shard }]
            }
            Self::Wide => {
                let second = if draw.one_in(4) { 8 } else { 6 };
                vec![near_block(draw, 7, 9), near_block(draw, 4, second), near_block(draw, 3, 6)]
            }
            Self::Tiled => vec![near_block(draw, 4, 7), near_block(draw, 3, 5)],
            _ => Vec::new(),
        }
    }

    /// Whether an instruction is cheap enough. Large operands can ask for the square of their size.
    pub fn affords(self, checker: &Checker, instruction: &Instruction) -> bool {
        let result = match self {
            Self::Small | Self::Accumulating => None,
            _ => checker.preview(instruction).ok().flatten(),
        };
        let Some(result) = result else { return true };
        let last = |shape: &[usize], back: usize| {
            shape.iter().rev().nth(back).map_or(1, |&size| size.max(1))
        };
        let size = |param, back| {
            checker.tensor(instruction.name(param)).map_or(1, |info| last(&info.shape, back))
        };
        let (elements, most) = (extent(&result.shape), 2 * self.max_elements());
        let rows = elements / last(&result.shape, 0);
        elements <= most
            && match instruction.op {
                Op::Matmul | Op::Mm | Op::Bmm | Op::Linear => {
                    elements * size("input", 0) <= MAX_WORK
                }
                Op::Attention => {
                    let scores = rows * size("key", 1);
                    scores <= most && scores * size("query", 0).max(size("value", 0)) <= MAX_WORK
                }
                Op::Forward => checker.net(instruction.name("net")).is_none_or(|net| {
                    let shapes = || net.parameters.iter().map(|parameter| &parameter.spec.shape);
                    rows * shapes().map(|shape| extent(shape)).sum::<usize>() <= MAX_WORK
                        && shapes().flatten().all(|&width| rows * width <= most)
                }),
                _ => true,
            }
    }
}

/// A size between two powers of two, or a little above. Blocks, vectors and panels are such powers or
/// three times one, so half of the sizes lie on such an edge or right beside it.
pub(super) fn near_block(
    draw: &mut Choices<'_, '_>,
    least_power: usize,
    most_power: usize,
) -> usize {
    let block = 1 << draw.within(least_power..=most_power);
    if draw.one_in(2) {
        draw.within(block..=block * 3 / 2)
    } else {
        draw.pick(&[block, block, block * 3 / 2]) + draw.below(3) - 1
    }
}

/// The number of elements, with sizes of 0 counted as 1, since an op may fill such a dimension.
pub(super) fn extent(shape: &[usize]) -> usize {
    shape.iter().map(|&size| size.max(1)).product()
}
