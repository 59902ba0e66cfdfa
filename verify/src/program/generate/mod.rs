//! Random programs, from bytes or from a seed.
//!
//! One generator serves `check`, proptest and the fuzz targets. It proposes statements from the op
//! table and keeps those that the model's [`Checker`](shardcheck_model::Checker) accepts. Any bytes
//! give a program. All that it knows of the target is which part of the language that supports.
//!
//! ```
//! use shardcheck_verify::program::generate::{Kind, Options};
//!
//! let mut options = Options::default();
//! options.kind = Some(Kind::Training);
//! options.ranks = Some(4);
//! assert_eq!(options.seeded(0, 7).mesh.ranks(), 4);
//! ```

mod arguments;
mod builder;
mod call;
mod checkpoint;
mod choices;
mod create;
mod mistake;
mod net;
mod numbers;
mod operands;
pub(crate) mod repair;
mod scale;
mod style;
mod tensors;
mod training;

use std::ops::RangeInclusive;

use arbitrary::Unstructured;
use rand_core::{Rng, SeedableRng};
use rand_xorshift::XorShiftRng;
use shardcheck_model::{Op, Program};

pub use repair::well_formed;

use super::features::{Feature, Pair};
use crate::contract::{Capabilities, Language};
use builder::Builder;
use choices::Choices;
use scale::Scale;

/// The random bytes for one case. Only the longest programs use them all.
const BYTES_PER_CASE: usize = 2048;
/// One looping program in this many is long, which is about one case in 400.
const LONG_LOOP_ODDS: usize = 80;
/// Loops from this many steps on get a tiny body and a small mesh.
const LONG_STEPS: u64 = 100;
/// The number of backwards in a long accumulation. A bfloat16 total stops growing once it is 256
/// times its terms.
const ACCUMULATED_STEPS: RangeInclusive<usize> = 300..=450;

/// Of this many cases, one is made for a pair of training features, and one for an op with a feature.
const STEERING_PERIOD: u64 = 8;
/// A prime above the number of pairs, so that its multiples visit each pair once before any twice.
const PAIR_STRIDE: u64 = 7919;

/// What a program is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Ops on tensors and their gradients, without a loop.
    Tensor,
    /// A net under FSDP, HSDP or tensor parallelism, without a loop.
    Training,
    /// Either of them in a loop whose scalars and sizes may change with the step.
    Looping,
    /// Chains of `redistribute` and their gradients.
    Redistribution,
}

/// Which programs to make. The default is the mix that `check` runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Only programs of this kind.
    pub kind: Option<Kind>,
    /// Only meshes of this many ranks, brought within the language's limits.
    pub ranks: Option<usize>,
    /// The step count of every loop.
    pub steps: Option<u64>,
    /// No statement that is ill-shaped on purpose.
    pub valid_only: bool,
    /// Meshes of at most this many ranks, unless `ranks` is given.
    pub max_ranks: Option<usize>,
    /// Loops of at most this many steps, unless `steps` is given.
    pub max_steps: Option<u64>,
    /// No tensor with several `Partial` placements whose order of reduction matters.
    pub unordered_reductions: bool,
    /// Only this part of the language.
    pub language: Language,
    /// No case with long dimensions, many ranks or a long accumulation.
    pub small_only: bool,
    /// Put a checkpoint in many of the training programs. This is for targets on which one adds
    /// little time.
    pub many_checkpoints: bool,
}

impl Options {
    /// The programs that suit a target.
    pub fn suiting(capabilities: &Capabilities) -> Self {
        Self {
            valid_only: !capabilities.rejects_mistakes,
            unordered_reductions: !capabilities.orders_reductions,
            max_ranks: capabilities.max_ranks,
            max_steps: capabilities.max_steps,
            language: capabilities.language.clone(),
            small_only: !capabilities.takes_real_sizes,
            many_checkpoints: capabilities.keeps_state,
            ..Self::default()
        }
    }

    /// The program that these bytes stand for. It is always [`well_formed`].
    pub fn program(&self, bytes: &mut Unstructured<'_>) -> Program {
        let case = Choices::new(bytes).below(1 << 16);
        self.steered(bytes, self.pair(case as u64, 0))
    }

    /// The pair of features whose turn it is, if this case is for one. A run thus comes to each pair that it has
    /// not yet asked for, while a case still depends only on the seed and its number.
    fn pair(&self, case: u64, start: u64) -> Option<Pair> {
        let pairs = match (case % STEERING_PERIOD, self.kind) {
            (3, None | Some(Kind::Training | Kind::Looping)) if self.language.has(Op::Forward) => {
                Pair::of_training()
            }
            (7, None | Some(Kind::Tensor)) => Pair::of_operands(),
            _ => return None,
        };
        let count = pairs.len() as u64;
        let pair = pairs
            [((start % count + case / STEERING_PERIOD % count * PAIR_STRIDE) % count) as usize];
        (!matches!(pair, Pair::Operand(op, _) if !self.language.has(op))).then_some(pair)
    }

    fn steered(&self, bytes: &mut Unstructured<'_>, pair: Option<Pair>) -> Program {
        let mut draw = Choices::new(bytes);
        let (language, trains) = (&self.language, self.language.has(Op::Forward));
        let steered_kind = pair.map(|pair| match pair {
            Pair::Operand(..) => Kind::Tensor,
            _ if pair.asks_for(Feature::Loop) => Kind::Looping,
            _ => Kind::Training,
        });
        let kind = self.kind.or(steered_kind).unwrap_or_else(|| {
            draw.weighted(&[
                (11, Kind::Tensor),
                (3 * usize::from(trains), Kind::Training),
                (4, Kind::Looping),
                (usize::from(language.has(Op::Redistribute)), Kind::Redistribution),
            ])
        });
        let accumulates = trains && self.steps.is_none() && self.max_steps.is_none();
        let scale = if self.small_only {
            Scale::Small
        } else if pair.is_some_and(|pair| pair.asks_for(Feature::Large)) {
            draw.weighted(&[(3, Scale::Long), (1, Scale::Tiled)])
        } else {
            Scale::draw(&mut draw, kind, accumulates, language.has(Op::Attention))
        };
        let steps = (kind == Kind::Looping).then(|| {
            if scale == Scale::Accumulating {
                return draw.within(ACCUMULATED_STEPS) as u64;
            }
            self.steps.unwrap_or_else(|| steps(&mut draw).min(self.max_steps.unwrap_or(u64::MAX)))
        });
        let tiny = steps.is_some_and(|steps| steps >= LONG_STEPS);
        let mesh = style::mesh(&mut draw, self, scale, tiny, pair);
        let mut builder = Builder::new(draw, mesh, language, scale, tiny, !self.valid_only);
        builder.style.steer(pair, language);
        builder.style.mixes_reductions = !self.unordered_reductions;
        if self.many_checkpoints {
            builder.style.checkpoint_odds = 3;
        }
        match (kind, steps) {
            (_, Some(steps)) if scale == Scale::Accumulating => _ = builder.accumulation(steps),
            (_, Some(steps)) if (builder.draw.one_in(2) || pair.is_some()) && trains => {
                builder.training_loop(steps)
            }
            (_, Some(steps)) => builder.tensor_loop(steps),
            (Kind::Training, _) => builder.training(),
            (Kind::Redistribution, _) => builder.redistributions(),
            _ if scale == Scale::Sequence => builder.long_attention(),
            _ => builder.tensors(),
        }
        builder.finish()
    }

    /// Case number `case` of the run with this seed. Cases do not depend on each other.
    pub fn seeded(&self, seed: u64, case: u64) -> Program {
        let run = XorShiftRng::seed_from_u64(seed).next_u64();
        let mut bytes = [0; BYTES_PER_CASE];
        XorShiftRng::seed_from_u64(run.wrapping_add(case)).fill_bytes(&mut bytes);
        self.steered(&mut Unstructured::new(&bytes), self.pair(case, run))
    }
}

/// The program that these bytes stand for, of any kind.
pub fn program(bytes: &mut Unstructured<'_>) -> Program {
    Options::default().program(bytes)
}

/// Case number `case` of the run with this seed, of any kind.
pub fn from_seed(seed: u64, case: u64) -> Program {
    Options::default().seeded(seed, case)
}

fn steps(draw: &mut Choices<'_, '_>) -> u64 {
    let range = if draw.one_in(LONG_LOOP_ODDS) {
        1000..=1200
    } else {
        draw.weighted(&[(24, 2..=4), (7, 5..=10), (1, 11..=40)])
    };
    draw.within(range) as u64
}
