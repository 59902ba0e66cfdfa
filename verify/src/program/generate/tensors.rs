//! Programs about tensors: straight ones, loops, and chains of redistributions.

use shardcheck_model::limits::MAX_DIMS;
use shardcheck_model::{DType, Expr, Name, Op, Statement};

use super::builder::{Builder, LiveTensor, Values};
use super::scale::{Scale, extent, near_block};
use crate::program::features::Feature;

impl Builder<'_, '_> {
    pub fn tensors(&mut self) {
        let most = match self.style.scale {
            Scale::Small => 6,
            Scale::Wide | Scale::Tiled => 1,
            _ => 2,
        };
        for _ in 0..self.draw.weighted(&[(5, 1), (usize::from(most > 2), 2)]) {
            let count = self.draw.within(1..=most);
            self.operations(count);
            self.differentiate();
        }
        self.release_some();
    }

    pub fn tensor_loop(&mut self, steps: u64) {
        for _ in 0..self.draw.below(3) {
            let (shape, dtype) = (self.shape(0..=MAX_DIMS), self.dtype());
            self.create(&shape, dtype, Values::default(), self.style.gradients);
        }
        self.repeat(steps, |this| {
            let count = if this.style.tiny { 1 } else { this.draw.within(1..=3) };
            this.operations(count);
            // A graph that is dropped without a backward must be freed too.
            if !this.draw.one_in(4) {
                this.differentiate();
            }
        });
        if self.draw.one_in(4) {
            self.operations(1);
        }
        self.release_some();
    }

    pub fn redistributions(&mut self) {
        let (shape, dtype) = (self.shape(0..=MAX_DIMS), self.dtype());
        let mut last = self.create(&shape, dtype, Values::default(), self.style.gradients);
        for _ in 0..self.draw.within(1..=4) {
            last = last.and_then(|held| self.operate_on(Op::Redistribute, held));
        }
        self.differentiate();
    }

    pub fn long_attention(&mut self) {
        let width =
            if self.draw.one_in(3) { near_block(&mut self.draw, 3, 5) } else { self.size().max(1) };
        let shape = [self.draw.within(1..=2), near_block(&mut self.draw, 6, 7), width];
        let dtype = Some(self.dtype()).filter(|dtype| dtype.is_float()).unwrap_or(DType::Float32);
        let shape = &shape[self.draw.below(2)..];
        if let Some(queries) = self.create(shape, dtype, Values::default(), self.style.gradients) {
            self.operate_on(Op::Attention, queries);
            self.differentiate();
        }
    }

    fn operations(&mut self, count: usize) {
        for _ in 0..count {
            // A proposal may be refused, and one more try is nearly always enough.
            let result = self.operate().or_else(|| self.operate());
            match (self.draw.below(32), result) {
                (27..=29, Some(result)) => drop(self.operate_on(Op::Redistribute, result)),
                (30, _) => self.release_one(),
                (31, _) if !self.style.tiny => drop(self.expectation()),
                _ => {}
            }
            if self.draw.one_in(2) {
                self.mistake();
            }
        }
    }

    /// A backward through whatever was built, and perhaps a use of the gradients.
    fn differentiate(&mut self) {
        let Some(root) = self.pick_live(|held| held.requires_grad && !held.is_leaf) else { return };
        if !self.backward(&root, None) {
            return;
        }
        if self.draw.one_in(4)
            && let Some(leaf) = self.pick_live(|held| held.is_leaf)
            && let Some(gradient) = self.define("g", Statement::new(Op::Grad).arg(&leaf.name))
        {
            self.hold(gradient, Values { large: true, ..Values::default() });
        }
    }

    /// Adds a backward. The upstream gradient is random, since a uniform one would hide misplaced
    /// elements.
    pub fn backward(&mut self, root: &LiveTensor, sync: Option<Expr>) -> bool {
        let mut statement = Statement::new(Op::Backward).arg(&root.name);
        let single = !root.shape.contains(&0) && extent(&root.shape) == 1;
        if !single || self.draw.one_in(3) {
            let Some(gradient) = self.create(&root.shape, root.dtype, Values::default(), false)
            else {
                return false;
            };
            statement = statement.keyword("gradient", gradient.name);
        }
        if let Some(sync) = sync {
            // HSDP may put off only its all-reduce.
            let has_replicas = self.checker.names().any(|(name, _)| {
                self.checker.net(name).and_then(|net| net.fsdp?.replicate_axis).is_some()
            });
            let defers_less =
                match (self.needs(Feature::DeferredAllReduce), self.needs(Feature::Accumulation)) {
                    (true, true) => self.section.iter().any(|earlier| earlier.op == Op::Backward),
                    (false, false) => self.draw.one_in(if has_replicas { 2 } else { 16 }),
                    (is_needed, _) => is_needed,
                };
            statement = statement.keyword(if defers_less { "all_reduce" } else { "sync" }, sync);
        }
        self.mistake_before(&statement);
        // A graph takes one backward, so nothing more is built on those that exist.
        self.held.retain(|held| held.is_leaf || !held.requires_grad);
        self.emit(statement)
    }

    /// Adds a tensor of literal data, perhaps redistributes it, and `expect`s the same data.
    fn expectation(&mut self) -> Option<bool> {
        let shape: Vec<_> = (0..self.draw.below(3)).map(|_| self.draw.within(1..=3)).collect();
        let dtype = self.draw.pick(&[DType::Float32, DType::Int64, DType::Bool]);
        let data = self.literal(&shape, dtype, Values::default());
        let created = Statement::new(Op::Tensor).arg(data.clone());
        let mut name = self.place(created, shape.len(), dtype, false)?;
        // Rounding in the reduction of a `Partial` could swamp a tiny float.
        if !dtype.is_float() {
            let at = self.placements(shape.len(), dtype);
            name = self.define("t", Statement::new(Op::Redistribute).arg(name).arg(at))?;
        }
        Some(self.emit(Statement::new(Op::Expect).arg(name).arg(data)))
    }

    /// Drops names in any order, at times while a graph or a view still needs their values.
    pub fn release_some(&mut self) {
        if self.draw.one_in(4) {
            (0..self.draw.within(1..=4)).for_each(|_| self.release_one());
        }
    }

    pub fn release_one(&mut self) {
        // A loop can only release what each step makes anew.
        let names: Vec<&Name> = if self.in_loop {
            self.section.iter().filter_map(|statement| statement.target.as_ref()).collect()
        } else {
            self.checker.names().map(|(name, _)| name).collect()
        };
        if let Some(name) = self.draw.pick_any(&names).cloned() {
            self.forget(&name);
            self.emit(Statement::new(Op::Del).arg(name));
        }
    }
}
