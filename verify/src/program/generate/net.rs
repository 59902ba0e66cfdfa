//! Nets: their layers, and how they are tied, frozen, sharded and optimized.

use shardcheck_model::{Absent, Argument, DType, Expr, Layer, LayerKind, Name, Op, Statement};

use super::builder::Builder;
use super::scale::Scale;
use crate::program::features::Feature;

/// What two nets share when one can load the other's checkpoint.
pub(super) struct Design {
    layers: Vec<Expr>,
    repeat: usize,
    tied: bool,
    /// The rows of the embedding that comes first, if one does.
    pub tokens: Option<usize>,
    /// The last size of the input, if it is not tokens.
    pub width: usize,
    /// Whether the input must be `[batch, time, width]`.
    pub attends: bool,
    /// Whether any layer can be skipped.
    pub uniform: bool,
    optimizer: Op,
}

impl Design {
    pub fn depth(&self) -> usize {
        self.layers.len() * self.repeat
    }
}

fn positional(sizes: &[usize]) -> Vec<Argument> {
    sizes.iter().map(|&size| Argument::positional(size)).collect()
}

impl Builder<'_, '_> {
    /// Draws the other dimension of a weight of which one dimension is `beside`.
    fn width(&mut self, beside: usize) -> usize {
        let size = self.draw.pick(&self.style.sizes).max(1);
        if self.fits_scale(size, beside) { size } else { size.min(9) }
    }

    /// Whether a weight of these sizes is within the scale. An optimizer makes many passes over it.
    fn fits_scale(&self, rows: usize, columns: usize) -> bool {
        match self.style.scale {
            Scale::Small | Scale::Accumulating => rows.max(columns) <= 9,
            scale => rows * columns <= scale.max_elements() / 2,
        }
    }

    pub fn design(&mut self) -> Design {
        let tiny = self.style.tiny;
        let tokens = self.wants(Feature::Embedding, 5).then(|| self.width(9) + 1);
        let is_tiled = self.style.scale == Scale::Tiled;
        let mut blocks = Vec::new();
        if !tiny && self.wants(Feature::Attention, if is_tiled { 2 } else { 12 }) {
            blocks.push(
                self.draw.pick(&[LayerKind::TransformerBlock, LayerKind::CausalSelfAttention]),
            );
        }
        if !tiny && self.wants(Feature::Llama, if is_tiled { 3 } else { 20 }) {
            blocks.push(LayerKind::LlamaBlock);
        }
        let mut width = self.width(tokens.unwrap_or(1));
        if !blocks.is_empty() {
            width = width.min(if is_tiled { 48 } else { 9 });
        }
        // Rotary positions turn the features in pairs.
        if blocks.contains(&LayerKind::LlamaBlock) {
            width = if width < 9 { self.draw.pick(&[4, 8, 2, 6]) } else { width / 2 * 2 };
        }
        let needs_square = self.needs(Feature::Tied) || self.needs(Feature::SkippedLayer);
        let uniform = (self.draw.one_in(2) || needs_square || !blocks.is_empty())
            && self.fits_scale(width, width);
        let attends = !blocks.is_empty();
        let mut layers = Vec::new();
        let mut current = width;
        if let Some(rows) = tokens {
            layers.push(Expr::Layer(LayerKind::Embedding, positional(&[rows, width])));
        }
        let depth = if tiny { 1 } else { self.draw.weighted(&[(2, 1), (4, 2), (3, 3), (1, 4)]) };
        let depth = if self.style.scale == Scale::Small { depth } else { depth.min(2) };
        let least = if needs_square || self.needs(Feature::Frozen) { 2 } else { 1 };
        let depth =
            depth.max(blocks.len() + if self.needs(Feature::Tied) { 2 } else { 0 }).max(least);
        let first_block = self.draw.below(depth + 1 - blocks.len());
        for position in 0..depth {
            let kind = match self.draw.below(8) {
                _ if let Some(&block) =
                    position.checked_sub(first_block).and_then(|at| blocks.get(at)) =>
                {
                    block
                }
                _ if self.needs(Feature::Tied) => LayerKind::Linear,
                5 => self.draw.pick(&[
                    LayerKind::LayerNorm,
                    LayerKind::LayerNorm,
                    LayerKind::RMSNorm,
                ]),
                6 | 7 if depth > 1 => self.activation(),
                _ => LayerKind::Linear,
            };
            let outputs = match tokens {
                Some(rows)
                    if position + 1 == depth && (rows <= 10 || self.fits_scale(rows, current)) =>
                {
                    rows
                }
                _ if blocks.contains(&kind) => self.width(current),
                _ if uniform => width,
                _ => self.width(current),
            };
            layers.push(self.layer(kind, current, outputs));
            if kind == LayerKind::Linear {
                current = outputs;
            }
        }
        let repeats = tokens.is_none() && current == width && depth <= 2 && !tiny && !attends;
        Design {
            layers,
            repeat: if repeats && self.draw.one_in(4) { self.draw.within(2..=3) } else { 1 },
            tied: self.wants(Feature::Tied, 4),
            tokens,
            width,
            attends,
            uniform: uniform && tokens.is_none(),
            optimizer: self.draw.weighted(&[(2, Op::AdamW), (1, Op::Sgd)]),
        }
    }

    /// A layer that needs no sizes.
    fn activation(&mut self) -> LayerKind {
        let sizeless =
            |kind: &LayerKind| kind.params().iter().all(|param| param.absent != Absent::Required);
        self.draw.pick(&LayerKind::ALL.iter().copied().filter(sizeless).collect::<Vec<_>>())
    }

    fn layer(&mut self, kind: LayerKind, inputs: usize, outputs: usize) -> Expr {
        let divisors: Vec<_> = (1..=inputs).filter(|&heads| inputs.is_multiple_of(heads)).collect();
        let mut arguments = match kind {
            LayerKind::Linear => positional(&[inputs, outputs]),
            LayerKind::LayerNorm | LayerKind::RMSNorm => positional(&[inputs]),
            LayerKind::LlamaBlock => {
                let even: Vec<_> = divisors
                    .iter()
                    .copied()
                    .filter(|heads| (inputs / heads).is_multiple_of(2))
                    .collect();
                let heads = self.draw.pick_any(&even).unwrap_or(1);
                let groups: Vec<_> =
                    (1..=heads).filter(|&each| heads.is_multiple_of(each)).collect();
                positional(&[inputs, heads, self.draw.pick(&groups), outputs])
            }
            LayerKind::CausalSelfAttention => positional(&[inputs, self.draw.pick(&divisors)]),
            LayerKind::TransformerBlock => {
                positional(&[inputs, self.draw.pick(&divisors), outputs])
            }
            _ => Vec::new(),
        };
        if self.draw.one_in(3) {
            arguments.extend(match kind {
                LayerKind::Linear => Some(Argument::keyword("bias", false)),
                LayerKind::LlamaBlock if self.draw.one_in(2) => {
                    Some(Argument::keyword("rope_theta", 2.5))
                }
                LayerKind::LayerNorm | LayerKind::RMSNorm | LayerKind::LlamaBlock => {
                    Some(Argument::keyword("eps", self.draw.pick(&[0.01, 0.5, 2.5])))
                }
                LayerKind::GELU => Some(Argument::keyword("approximate", Expr::string("tanh"))),
                _ => None,
            });
        }
        Expr::Layer(kind, arguments)
    }

    /// A net of this design, with its own weights and its own sharding.
    pub fn net(&mut self, design: &Design) -> Option<Name> {
        let mut statement =
            design.layers.iter().cloned().fold(Statement::new(Op::Sequential), Statement::arg);
        if design.repeat > 1 {
            statement = statement.keyword("repeat", design.repeat);
        }
        let (seed, depth) = (self.seed(), design.depth());
        if self.wants(Feature::Recompute, 5) {
            statement = statement.keyword("recompute", self.some_layers(depth));
        }
        if self.draw.one_in(16) {
            statement =
                statement.keyword(if self.in_loop { "varies" } else { "random_norms" }, false);
        }
        let net = self.define("net", statement.keyword("seed", seed))?;
        if design.tied {
            // The outermost pair that fits, so that every net of the design gets the same.
            let mut pairs = (0..depth)
                .flat_map(|first| (first + 1..depth).rev().map(move |second| (first, second)));
            pairs.any(|(first, second)| {
                self.emit(Statement::new(Op::Tie).arg(&net).arg(first).arg(second))
            });
        }
        if depth > 1 && self.wants(Feature::Frozen, 5) {
            let frozen = self.draw.below(depth);
            self.emit(Statement::new(Op::Freeze).arg(&net).arg(frozen));
        }
        let all = &self.checker.mesh().axes;
        let order = self.draw.order(all.len());
        let mut axes: Vec<Name> = order.into_iter().map(|axis| all[axis].name.clone()).collect();
        let is_steered = self.style.pair.is_some();
        let has_spare_axis = !is_steered || axes.len() > 1 + usize::from(self.needs(Feature::Hsdp));
        if self.needs(Feature::TensorParallel)
            || (has_spare_axis && self.draw.one_in(if axes.len() > 1 { 2 } else { 8 }))
        {
            self.parallelize(&net, axes.pop()?)?;
        }
        if !axes.is_empty() && (is_steered || !self.draw.one_in(12)) {
            self.fully_shard(&net, &axes, depth);
        }
        Some(net)
    }

    fn some_layers(&mut self, depth: usize) -> Expr {
        Expr::list((0..depth).filter(|_| !self.draw.one_in(3)))
    }

    fn parallelize(&mut self, name: &Name, axis: Name) -> Option<bool> {
        let net = self.checker.net(name)?;
        let (mut colwise, mut rowwise, mut blocks) = (Vec::new(), Vec::new(), Vec::new());
        for (position, layer) in net.layers.iter().enumerate() {
            if net.declared_by(position).any(|index| net.is_tied(index)) || self.draw.one_in(6) {
                continue;
            }
            // Column then row is the usual order, and any other must work too.
            let by_row = (colwise.len() > rowwise.len()) != self.draw.one_in(4);
            match layer {
                // A table is mostly split by its vocabulary.
                Layer::Embedding { .. } if by_row => colwise.push(position),
                Layer::Embedding { .. } => rowwise.push(position),
                Layer::Linear { .. } if by_row => rowwise.push(position),
                Layer::Linear { .. } => colwise.push(position),
                Layer::CausalSelfAttention { .. }
                | Layer::TransformerBlock { .. }
                | Layer::LlamaBlock { .. } => blocks.push(position),
                _ => {}
            }
        }
        let mut statement =
            Statement::new(Op::Parallelize).arg(name).keyword("axis", Expr::Str(axis));
        for (style, positions) in [("colwise", colwise), ("rowwise", rowwise), ("blocks", blocks)] {
            if !positions.is_empty() {
                statement = statement.keyword(style, Expr::list(positions));
            }
        }
        if self.wants(Feature::SequenceParallel, 3) {
            statement = statement.keyword("sequence", true);
        }
        Some(self.emit(statement))
    }

    fn fully_shard(&mut self, net: &Name, axes: &[Name], depth: usize) {
        let mut statement = Statement::new(Op::FullyShard).arg(net);
        if axes[0] != self.checker.mesh().axes[0].name {
            statement = statement.keyword("shard", Expr::string(axes[0].clone()));
        }
        if axes.len() > 1 && (!self.draw.one_in(4) || self.needs(Feature::Hsdp)) {
            statement = statement.keyword("replicate", Expr::string(axes[1].clone()));
        }
        match if self.needs(Feature::PerLayer) { 0 } else { self.draw.below(6) } {
            0..=2 => statement = statement.keyword("per_layer", true),
            3 => statement = statement.keyword("groups", self.some_layers(depth)),
            _ => {}
        }
        if self.draw.one_in(2) {
            statement = statement.keyword("reshard_after_forward", self.draw.one_in(2));
        }
        // A long accumulation is there to show lost precision, of which float32 alone has little.
        let odds = match self.style.scale {
            Scale::Small => 5,
            Scale::Accumulating => 1,
            _ => 2,
        };
        if self.wants(Feature::MixedPrecision, odds) {
            let is_wide = self.draw.one_in(6) && !self.needs(Feature::MixedPrecision);
            let dtype = if is_wide { DType::Float32 } else { DType::BFloat16 };
            statement = statement.keyword("param_dtype", dtype);
            if self.wants(Feature::NarrowReduction, 4) {
                statement = statement.keyword("reduce_dtype", dtype);
            }
        }
        if self.wants(Feature::DivideFactor, 6) {
            statement = statement
                .keyword("divide_factor", self.draw.pick(&[2.0, 2.5, 3.0, 1.0, 0.5, 0.3, 4.0]));
        }
        self.emit(statement);
    }

    /// Adds an optimizer. Its learning rate is large, so that one step moves the weights by far
    /// more than any tolerance.
    pub fn optimizer(&mut self, design: &Design, net: &Name) -> Option<Name> {
        let mut statement =
            Statement::new(design.optimizer).arg(net).keyword("lr", self.learning_rate());
        let mut options: Vec<(&str, Expr)> =
            vec![("weight_decay", self.draw.pick(&[0.1, 0.0, 1.5]).into())];
        if design.optimizer == Op::Sgd {
            options.push(("momentum", self.draw.pick(&[0.9, 0.5]).into()));
        } else {
            options.push((
                "betas",
                Expr::list(self.draw.pick(&[[0.5, 0.9], [0.0, 0.99], [0.8, 0.5]])),
            ));
            options.push(("eps", self.draw.pick(&[1e-3, 1e-6, 0.1, 2.5]).into()));
            if let Some(variant) = self.draw.pick(&[Some("fused"), Some("foreach"), None]) {
                statement = statement.keyword(variant, true);
            }
        }
        for (keyword, value) in options {
            if self.draw.one_in(if keyword == "momentum" { 2 } else { 3 }) {
                statement = statement.keyword(keyword, value);
            }
        }
        self.define("opt", statement)
    }

    pub fn learning_rate(&mut self) -> Expr {
        self.rate(if self.style.tiny { &[1e-3] } else { &[0.1, 0.01, 0.03] })
    }
}
