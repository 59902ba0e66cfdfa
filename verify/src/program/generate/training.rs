//! Programs that train a net: batches, losses, accumulation, evaluation and checkpoints.

use shardcheck_model::{DType, Expr, Name, Op, Statement};

use super::builder::{Builder, LiveTensor, PLACEHOLDER_SIZE, Values, step_modulo};
use super::net::Design;
use super::scale::{Scale, near_block};
use crate::program::features::Feature;

pub(super) struct Trainer<'a> {
    pub design: &'a Design,
    pub net: Name,
    /// `None` for a net without parameters.
    pub optimizer: Option<Name>,
}

impl Builder<'_, '_> {
    pub fn training(&mut self) {
        let design = self.design();
        let Some(trainer) = self.trainer(&design) else { return };
        let twice = if self.style.scale == Scale::Small { 2 } else { 0 };
        for _ in 0..self.draw.weighted(&[(2, 1), (twice, 2)]) {
            self.train_step(&trainer);
        }
        self.finish_training(&trainer);
        if self.may_diverge && self.draw.one_in(8) {
            self.diverging_forward(&trainer);
        }
    }

    pub fn training_loop(&mut self, steps: u64) {
        let design = self.design();
        if !self.style.tiny && self.draw.one_in(12) {
            // Each step creates and drops a whole net.
            return self.repeat(steps, |this| {
                if let Some(trainer) = this.trainer(&design) {
                    this.train_step(&trainer);
                }
            });
        }
        let Some(trainer) = self.trainer(&design) else { return };
        self.repeat(steps, |this| match this.draw.below(8) {
            _ if this.style.pair.is_some() => this.train_step(&trainer),
            6 => this.evaluate(&trainer),
            7 => this.accumulate(&trainer, Some(step_modulo(2))),
            _ => this.train_step(&trainer),
        });
        self.finish_training(&trainer);
    }

    /// One batch again and again, so that its gradients add up and do not cancel.
    pub fn accumulation(&mut self, steps: u64) -> Option<()> {
        let design = self.design();
        let trainer = self.trainer(&design)?;
        let forward = Statement::new(Op::Forward).arg(&trainer.net).arg(self.batch(&trainer)?);
        let has_replicas =
            self.checker.net(&trainer.net)?.fsdp.is_some_and(|fsdp| fsdp.replicate_axis.is_some());
        let flag = if has_replicas && self.draw.one_in(2) { "all_reduce" } else { "sync" };
        let pass = |this: &mut Self, sync: bool| {
            let output = this.define("y", forward.clone())?;
            let loss = this.define("loss", Statement::new(Op::Sum).arg(output))?;
            Some(this.emit(Statement::new(Op::Backward).arg(loss).keyword(flag, sync)))
        };
        let sync = self.draw.one_in(3);
        self.repeat(steps, |this| _ = pass(this, sync));
        pass(self, true)?;
        self.call_optimizer(Op::Step, &trainer);
        Some(())
    }

    pub fn trainer<'a>(&mut self, design: &'a Design) -> Option<Trainer<'a>> {
        let net = self.net(design)?;
        Some(Trainer { design, optimizer: self.optimizer(design, &net), net })
    }

    fn finish_training(&mut self, trainer: &Trainer<'_>) {
        if self.wants(Feature::Checkpoint, self.style.checkpoint_odds) {
            self.checkpoint(trainer);
        } else if self.draw.one_in(3) {
            self.evaluate(trainer);
        }
        self.release_some();
    }

    /// One step of the optimizer, with all that leads up to it.
    pub fn train_step(&mut self, trainer: &Trainer<'_>) {
        let rich = !self.style.tiny;
        self.pass_point();
        let needed = [Feature::Accumulation, Feature::DeferredAllReduce]
            .map(|each| usize::from(self.needs(each)));
        let needed = needed[0] + needed[1];
        if rich && (self.draw.one_in(5) || needed > 0) {
            let sync = self.draw.one_in(3) && needed == 0;
            for _ in 0..self.draw.weighted(&[(3, 1), (1, 2)]).max(needed) {
                self.accumulate(trainer, Some(sync.into()));
            }
            if self.draw.one_in(8) {
                self.call_optimizer(Op::ZeroGrad, trainer);
            }
        }
        self.accumulate(trainer, None);
        if rich && self.wants(Feature::Clipping, 4) {
            let clip = Statement::new(Op::ClipGradNorm).arg(&trainer.net);
            let limit = self.rate(&[0.1, 1.0, 100.0]);
            self.define("norm", clip.arg(limit));
        }
        if let Some(optimizer) = &trainer.optimizer
            && self.draw.one_in(if self.in_loop { 2 } else { 6 })
        {
            let rate = self.learning_rate();
            self.emit(Statement::new(Op::SetLr).arg(optimizer).arg(rate));
        }
        self.call_optimizer(Op::Step, trainer);
        self.pass_point();
        if !self.draw.one_in(5) {
            self.call_optimizer(Op::ZeroGrad, trainer);
        }
        if rich && self.draw.one_in(8) {
            self.evaluate(trainer);
        }
        self.pass_point();
    }

    fn call_optimizer(&mut self, op: Op, trainer: &Trainer<'_>) {
        if let Some(optimizer) = &trainer.optimizer {
            self.emit(Statement::new(op).arg(optimizer));
        }
    }

    /// A forward and its backward, at times with another forward between them.
    fn accumulate(&mut self, trainer: &Trainer<'_>, sync: Option<Expr>) {
        let Some(output) = self.forward(trainer, None) else { return };
        if self.draw.one_in(2) {
            self.mistake();
        }
        self.pass_point();
        let output = self.changed(output);
        let mut roots = Vec::from_iter(self.loss(output));
        match self.draw.below(16) {
            _ if self.style.tiny => {}
            13 => self.evaluate(trainer),
            14 | 15 => {
                roots.extend(self.forward(trainer, None).and_then(|output| self.loss(output)))
            }
            _ => {}
        }
        // Two calls of the net are in one graph, or in two that go backward in either order.
        if let [first, second] = &roots[..]
            && self.draw.one_in(2)
            && let Some(both) =
                self.define("t", Statement::new(Op::Add).arg(&first.name).arg(&second.name))
        {
            roots = Vec::from_iter(self.hold(both, Values::default()));
        }
        for index in self.draw.order(roots.len()) {
            self.backward(&roots[index], sync.clone());
        }
        self.pass_point();
    }

    /// Returns the output, now and then after an in-place op, as when logits are scaled.
    fn changed(&mut self, output: LiveTensor) -> LiveTensor {
        let op = self.draw.pick(&[Op::MulInPlace, Op::AddInPlace, Op::ClampInPlace]);
        let changes = !self.style.tiny && self.draw.one_in(8);
        changes.then(|| self.operate_on(op, output.clone())).flatten().unwrap_or(output)
    }

    /// A forward that no backward follows.
    fn evaluate(&mut self, trainer: &Trainer<'_>) {
        let grad = match self.draw.below(4) {
            0 | 1 => Some(false.into()),
            2 if self.in_loop => Some(step_modulo(2)),
            _ => None,
        };
        if let Some(output) = self.forward(trainer, grad) {
            self.forget(&output.name);
        }
    }

    fn forward(&mut self, trainer: &Trainer<'_>, grad: Option<Expr>) -> Option<LiveTensor> {
        let input = self.batch(trainer)?;
        let mut statement = Statement::new(Op::Forward).arg(&trainer.net).arg(input);
        if let Some(grad) = grad {
            statement = statement.keyword("grad", grad);
        }
        let depth = trainer.design.depth();
        let mut output = None;
        if depth > 1
            && (self.draw.one_in(4) || (self.needs(Feature::SkippedLayer) && self.draw.one_in(2)))
        {
            let moves = trainer.design.uniform && self.follows_step(2);
            let unused = if moves { step_modulo(depth) } else { self.draw.below(depth).into() };
            output = self.define("y", statement.clone().keyword("skip", Expr::list([unused])));
        }
        let output = output.or_else(|| self.define("y", statement))?;
        self.hold(output, Values::default())
    }

    fn batch(&mut self, trainer: &Trainer<'_>) -> Option<Name> {
        let design = trainer.design;
        let leading =
            if design.attends { 2 } else { self.draw.weighted(&[(6, 1), (1, 2), (1, 0)]) };
        let mut shape: Vec<usize> = (0..leading).map(|_| self.size()).collect();
        for size in shape.iter_mut().filter(|size| **size != PLACEHOLDER_SIZE) {
            let most = match self.style.scale {
                _ if leading > 1 => 4,
                Scale::Small | Scale::Accumulating => 9,
                scale => (scale.max_elements() / design.width).max(1),
            };
            *size = (*size).clamp(usize::from(design.attends), most);
        }
        if design.attends && self.style.scale == Scale::Tiled {
            shape = vec![self.draw.within(1..=2), near_block(&mut self.draw, 4, 6)];
        }
        if let Some(rows) = design.tokens {
            return self.indices(&shape, 0..rows as i64);
        }
        shape.push(design.width);
        let casts =
            self.checker.net(&trainer.net)?.fsdp.is_some_and(|fsdp| fsdp.param_dtype.is_some());
        let dtype = if casts && self.draw.one_in(3) { DType::BFloat16 } else { DType::Float32 };
        let requires_grad = self.draw.one_in(4);
        Some(self.create(&shape, dtype, Values::default(), requires_grad)?.name)
    }

    /// Something to call backward on, which may be the output itself.
    fn loss(&mut self, output: LiveTensor) -> Option<LiveTensor> {
        let op = match self.draw.below(8) {
            _ if self.style.tiny => Op::Sum,
            0..=2 => return Some(output),
            3 => Op::Sum,
            4 => Op::Mean,
            5 => Op::MseLoss,
            6 => Op::CrossEntropy,
            _ => self.draw.pick(&[Op::Tanh, Op::Mul, Op::Redistribute, Op::LogSoftmax, Op::Var]),
        };
        let loss = if matches!(op, Op::Sum | Op::Mean) {
            let name = self.define("loss", Statement::new(op).arg(&output.name))?;
            self.hold(name, Values::default())
        } else {
            self.operate_on(op, output.clone())
        };
        loss.filter(|loss| loss.requires_grad).or(Some(output))
    }

    /// A forward in which only some ranks skip a layer, if the net allows it. Nothing can follow.
    fn diverging_forward(&mut self, trainer: &Trainer<'_>) -> Option<Name> {
        let forward = Statement::new(Op::Forward).arg(&trainer.net).arg(self.batch(trainer)?);
        let (layer, skipper) = (self.draw.below(trainer.design.depth()), self.draw.below(2));
        self.define("y", forward.keyword("skip", Expr::list([layer])).keyword("skip_on", skipper))
    }
}
