//! Sharding propagation. For each mesh axis, the strategies that the inputs' placements suggest are
//! compared with replicating, which always works. The strategy that moves the least data wins.

use super::rule::{Labels, Linearity, Rule};
use crate::ReduceOp;
use crate::layout::{Layout, MAX_AXES, Placement, Spec, SplitOrder};

/// The fixed cost of a collective, in elements moved.
const LATENCY: u64 = 1024;

/// How an op runs along one mesh axis.
#[derive(Clone, Copy)]
enum Strategy {
    Replicate,
    /// Shards the dimensions with this label.
    Shard(u8),
    /// Keeps the input with this index `Partial`, so the output is `Partial` too.
    Defer(ReduceOp, usize),
}

impl Strategy {
    /// The strategy that leaves input `index` as it is, if the rule has one.
    fn keeping(rule: &Rule, index: usize, placement: Placement) -> Option<Self> {
        match placement {
            Placement::Replicate => None,
            Placement::Shard(dim) => rule.inputs[index][dim].map(Self::Shard),
            Placement::Partial(op) => {
                let is_sum = matches!(op, ReduceOp::Sum | ReduceOp::Avg);
                let passes = match rule.linear {
                    Linearity::No => false,
                    Linearity::Jointly | Linearity::InEach => is_sum,
                    Linearity::InFirst => is_sum && index == 0,
                    Linearity::InRest => is_sum && index > 0,
                    Linearity::Under(own) => op == own,
                    Linearity::Always => true,
                };
                passes.then_some(Self::Defer(op, index))
            }
        }
    }

    fn input(self, rule: &Rule, index: usize) -> Placement {
        match self {
            Self::Replicate => Placement::Replicate,
            Self::Shard(label) => shard(&rule.inputs[index], label).unwrap_or(Placement::Replicate),
            Self::Defer(op, source) => match rule.linear {
                Linearity::InEach | Linearity::InFirst if index != source => Placement::Replicate,
                Linearity::InRest if index == 0 => Placement::Replicate,
                _ => Placement::Partial(op),
            },
        }
    }

    fn output(self, rule: &Rule) -> Placement {
        match self {
            Self::Replicate => Placement::Replicate,
            Self::Shard(label) => {
                shard(&rule.output, label).unwrap_or(Placement::Partial(rule.reduction))
            }
            Self::Defer(op, _) => Placement::Partial(op),
        }
    }
}

fn shard(labels: &Labels, label: u8) -> Option<Placement> {
    labels.iter().position(|&own| own == Some(label)).map(Placement::Shard)
}

/// The cost of redistributing `input` along `axis`. The cost depends only on global sizes, so that
/// every rank decides alike. Sizes are below 2^47, so nothing overflows.
fn cost(input: &Spec, axis: usize, to: Placement) -> u64 {
    let elements = input.numel() as u64;
    match (input.layout.on(axis), to) {
        (from, to) if from == to => 0,
        (Placement::Replicate, _) => 1,
        (Placement::Shard(_), Placement::Shard(_)) => {
            LATENCY + elements / input.grid.sizes[axis] as u64
        }
        // Padding a shard into a `Partial` tensor is free now, but the later reduction is not.
        (Placement::Shard(_), Placement::Partial(_)) => LATENCY + 2 * elements,
        (Placement::Shard(_), _) | (Placement::Partial(_), Placement::Shard(_)) => {
            LATENCY + elements
        }
        (Placement::Partial(_), _) => LATENCY + 2 * elements,
    }
}

/// How an op runs along each mesh axis.
pub(super) struct Sharding<'a> {
    rule: &'a Rule,
    strategies: [Strategy; MAX_AXES],
    /// All operands split in one order, or their shards would not line up.
    order: SplitOrder,
}

impl<'a> Sharding<'a> {
    pub fn choose(rule: &'a Rule, inputs: &[Spec]) -> Self {
        let grid = &inputs[0].grid;
        let mut strategies = [Strategy::Replicate; MAX_AXES];
        let mut granules = rule.granules;
        for (axis, chosen) in strategies.iter_mut().enumerate().take(grid.axes) {
            let divides = |strategy: &Strategy| match *strategy {
                Strategy::Shard(label) => {
                    granules[usize::from(label)].is_multiple_of(grid.sizes[axis])
                }
                _ => true,
            };
            *chosen = cheapest(rule, inputs, axis, divides);
            if let Strategy::Shard(label) = *chosen {
                granules[usize::from(label)] /= grid.sizes[axis];
            }
        }
        let mut orders = inputs.iter().map(|input| input.layout.split_order());
        let order = orders.find(|order| !order.is_sorted()).unwrap_or(Layout::LEFT_TO_RIGHT);
        Self { rule, strategies, order }
    }

    /// The layout that an input must have.
    pub fn input(&self, index: usize) -> Layout {
        Layout::new(self.strategies.map(|strategy| strategy.input(self.rule, index)), self.order)
    }

    pub fn output(&self) -> Layout {
        Layout::new(self.strategies.map(|strategy| strategy.output(self.rule)), self.order)
    }
}

/// The first strategy of the least cost along `axis`, among those that are `allowed`.
fn cheapest(
    rule: &Rule,
    inputs: &[Spec],
    axis: usize,
    allowed: impl Fn(&Strategy) -> bool,
) -> Strategy {
    let total_cost = |strategy: Strategy| {
        let each = inputs.iter().enumerate();
        each.map(|(index, input)| cost(input, axis, strategy.input(rule, index)))
            .fold(0, u64::saturating_add)
    };
    let mut best = None;
    for (index, input) in inputs.iter().enumerate() {
        let suggested = Strategy::keeping(rule, index, input.layout.on(axis));
        let Some(strategy) = suggested.filter(&allowed) else { continue };
        match total_cost(strategy) {
            0 => return strategy,
            cost if best.is_none_or(|(least, _)| cost < least) => best = Some((cost, strategy)),
            _ => {}
        }
    }
    best.filter(|&(least, _)| least <= total_cost(Strategy::Replicate))
        .map_or(Strategy::Replicate, |(_, strategy)| strategy)
}
