//! Arguments that are not tensors. Most follow from their kind in the op table alone.

use shardcheck_model::limits::MAX_DIMS;
use shardcheck_model::{Absent, BinaryOp, DType, Expr, Kind, Op, Param};

use super::builder::{Builder, Values, step, step_modulo};
use super::call::Call;
use super::scale::Scale;

/// Whether the op's other arguments are made to fit one dimension.
fn follows_dim(op: Op) -> bool {
    matches!(
        op,
        Op::Narrow
            | Op::Cat
            | Op::Select
            | Op::Slice
            | Op::Split
            | Op::Chunk
            | Op::Unbind
            | Op::Unflatten
    )
}

impl Builder<'_, '_> {
    /// A number for a tensor of this dtype.
    pub fn constant(&mut self, dtype: DType, wanted: Values) -> Expr {
        let sign = if !wanted.positive && self.draw.one_in(3) { -1 } else { 1 };
        let zero = !wanted.nonzero && self.draw.one_in(6);
        match dtype {
            DType::Bool => (wanted.nonzero || self.draw.one_in(2)).into(),
            DType::Int64 if zero => 0.into(),
            DType::Int64 => (sign * self.draw.pick(&[2, 1, 3, 5])).into(),
            _ if zero => 0.0.into(),
            _ if self.draw.one_in(16) => (f64::from(sign) * self.draw.pick(&[1e-4, 1e-9])).into(),
            _ => (f64::from(sign) * self.draw.pick(&[2.0, 0.5, 1.0, 1.5, 3.0, 0.1, 2.25])).into(),
        }
    }

    /// As [`constant`](Self::constant), but in a loop the number often changes with the step.
    pub fn number(&mut self, dtype: DType, wanted: Values) -> Expr {
        if dtype == DType::Bool || !self.follows_step(2) {
            return self.constant(dtype, wanted);
        }
        match (dtype.is_float(), self.draw.one_in(2)) {
            (true, true) => Expr::binary(0.5, BinaryOp::Add, step_modulo(3)),
            (true, false) => decaying(self.constant(dtype, Values { nonzero: true, ..wanted })),
            (false, true) => Expr::binary(step(), BinaryOp::Add, 1),
            (false, false) => Expr::binary(
                step_modulo(3),
                if wanted.nonzero { BinaryOp::Add } else { BinaryOp::Sub },
                1,
            ),
        }
    }

    /// A number to combine with a tensor, now and then of another kind.
    pub fn scalar_beside(&mut self, dtype: DType, wanted: Values) -> Expr {
        let dtype = if self.draw.one_in(5) { self.draw.pick(&DType::ALL) } else { dtype };
        self.number(dtype, wanted)
    }

    pub fn flag(&mut self) -> Expr {
        if self.follows_step(4) { step_modulo(2) } else { (!self.draw.one_in(4)).into() }
    }

    /// A dimension, counted from the front or from the back.
    pub fn either_end(&mut self, dim: usize, ndim: usize) -> i64 {
        dim as i64 - if self.draw.one_in(3) { ndim.max(1) as i64 } else { 0 }
    }

    /// Whether to write an argument that could be left out.
    pub fn spells_out(&mut self, call: &Call, param: &Param) -> bool {
        match (param.absent, param.kind) {
            (Absent::Required, _) | (_, Kind::Seed) => true,
            _ if matches!(param.name, "max" | "ignore_index") && call.needs_keyword => true,
            (_, Kind::Dim) if param.name == "dim" && follows_dim(call.op) && call.dim > 0 => true,
            // A long sequence is mostly causal, as in a real job.
            (_, Kind::Flag) if self.style.scale == Scale::Sequence => true,
            (_, Kind::Placements) => !self.draw.one_in(8),
            (_, Kind::Dim | Kind::Dims) => !self.draw.one_in(4),
            (_, Kind::DType) => self.draw.one_in(5),
            (_, Kind::Axis) => self.draw.one_in(3),
            _ => self.draw.one_in(2),
        }
    }

    /// Draws an argument. `None` for a kind of parameter that only training statements have.
    pub fn argument(&mut self, call: &mut Call, param: &Param) -> Option<Expr> {
        let (ndim, dtype) = (call.subject.shape.len(), call.subject.dtype);
        Some(match param.kind {
            Kind::Number => self.option(call, param.name),
            Kind::Int => self.integer(call, param.name),
            Kind::Seed => self.seed().into(),
            Kind::Dim => self.dim(call, param.name),
            Kind::Dims => self.dims(call.op, ndim),
            Kind::Shape => self.new_shape(call),
            Kind::Flag => self.flag(),
            Kind::Choice(choices) => Expr::string(self.draw.pick(choices)),
            Kind::DType if call.op == Op::To => self.draw.pick(&DType::ALL).into(),
            Kind::DType => self.draw.pick(&DType::ALL[..3]).into(),
            Kind::Placements => self.placements(ndim, dtype),
            Kind::Axis => {
                let axes = &self.checker.mesh().axes;
                Expr::Str(axes[self.draw.below(axes.len())].name.clone())
            }
            _ => return None,
        })
    }

    fn option(&mut self, call: &Call, name: &str) -> Expr {
        let dtype = call.subject.dtype;
        match name {
            "ord" | "correction" if self.follows_step(3) => {
                Expr::binary(step_modulo(2), BinaryOp::Add, 1)
            }
            "ord" => {
                self.draw.pick(&[2.into(), 1.into(), f64::INFINITY.into(), 3.into(), 0.5.into()])
            }
            "correction" => self.draw.pick(&[0.into(), 1.into(), 0.5.into(), 2.into()]),
            "eps" => self.rate(&[1e-5, 1e-3, 0.1, 2.5]),
            "beta" | "threshold" => self.rate(&[2.0, 0.5, 1.0, 7.5]),
            "rtol" | "atol" => self.rate(&[1e-3, 0.5, 4.0]),
            "alpha" if !dtype.is_float() => self.number(DType::Int64, Values::default()),
            "alpha" | "scale" => self.number(dtype, Values::default()),
            _ => self.scalar_beside(dtype, Values::default()),
        }
    }

    /// One of these positive numbers, which in a loop may decay.
    pub fn rate(&mut self, rates: &[f64]) -> Expr {
        let rate = self.draw.pick(rates).into();
        if self.follows_step(2) { decaying(rate) } else { rate }
    }

    fn integer(&mut self, call: &mut Call, name: &str) -> Expr {
        let size = self.at_least(call.subject.shape.get(call.dim).copied().unwrap_or(0));
        match name {
            "start" | "end" if call.op == Op::Slice && !self.follows_step(3) => {
                let at = self.draw.below(size + 2);
                self.either_end(at, size).into()
            }
            "index" if size > 1 && self.follows_step(3) => step_modulo(size),
            "index" => {
                let at = self.draw.below(size);
                self.either_end(at, size).into()
            }
            "step" if self.follows_step(3) => Expr::binary(step_modulo(2), BinaryOp::Add, 1),
            "step" => self.draw.within(1..=3).into(),
            "chunks" => {
                let chunks = self.draw.within(1..=4);
                call.parts = size.div_ceil(size.div_ceil(chunks).max(1));
                chunks.into()
            }
            "part" => self.draw.below(if call.op == Op::Unbind { size } else { call.parts }).into(),
            "start" => {
                call.start = if self.draw.one_in(12) { size } else { self.draw.below(size) };
                if call.start > 0 && self.follows_step(3) {
                    return step_modulo(call.start + 1);
                }
                if call.start == size {
                    size.into()
                } else {
                    self.either_end(call.start, size).into()
                }
            }
            "length" => {
                let most = size.saturating_sub(call.start);
                if most > 1 && self.follows_step(3) {
                    return Expr::binary(step_modulo(most), BinaryOp::Add, 1);
                }
                if self.draw.one_in(12) { 0 } else { most - self.draw.below(most) }.into()
            }
            "ignore_index" if call.needs_keyword => (-1).into(),
            "ignore_index" if self.follows_step(3) => step_modulo(2),
            "ignore_index" => self.draw.below(3).into(),
            _ if self.follows_step(2) => Expr::binary(step_modulo(3), BinaryOp::Sub, 1),
            _ => (self.draw.below(5) as i64 - 2).into(),
        }
    }

    fn dim(&mut self, call: &Call, name: &str) -> Expr {
        let adds_one = matches!(call.op, Op::Unsqueeze | Op::Stack);
        let ndim = call.subject.shape.len() + usize::from(adds_one);
        if name == "start_dim" || (name == "dim" && follows_dim(call.op)) {
            return self.either_end(call.dim, ndim).into();
        }
        if name == "end_dim" {
            let dim = self.draw.within(call.dim..=ndim.saturating_sub(1));
            return self.either_end(dim, ndim).into();
        }
        if ndim > 1 && self.follows_step(8) {
            return step_modulo(ndim);
        }
        let dim = self.draw.below(ndim);
        self.either_end(dim, ndim).into()
    }

    fn dims(&mut self, op: Op, ndim: usize) -> Expr {
        let count = match op {
            Op::Permute => ndim,
            _ if self.draw.one_in(3) => self.draw.within(1..=ndim),
            _ => {
                let dim = self.draw.below(ndim);
                return self.either_end(dim, ndim).into();
            }
        };
        let order = self.draw.order(ndim);
        Expr::list(order.into_iter().take(count).map(|dim| self.either_end(dim, ndim)))
    }

    fn new_shape(&mut self, call: &mut Call) -> Expr {
        let from = &call.subject.shape;
        let size = from.get(call.dim).copied().unwrap_or(1);
        match call.op {
            Op::Reshape | Op::View => self.reshaped(from),
            Op::Unflatten => self.reshaped(&[size]),
            Op::Split if self.draw.one_in(2) => {
                let first = self.draw.below(size + 1);
                call.parts = 2;
                Expr::list([first, size - first])
            }
            Op::Split => {
                let length = self.draw.within(1..=self.at_least(size).max(1));
                call.parts = self.at_least(size).div_ceil(length);
                length.into()
            }
            Op::Expand => {
                let added = usize::from(from.len() < MAX_DIMS && self.draw.one_in(2));
                let mut sizes: Vec<Expr> = (0..added).map(|_| self.size().into()).collect();
                sizes.extend(from.iter().map(|&size| match size {
                    1 if !self.draw.one_in(4) => self.size().into(),
                    _ if self.draw.one_in(3) => Expr::from(-1),
                    _ => size.into(),
                }));
                Expr::List(sizes)
            }
            _ => Expr::list(call.trailing().iter().copied()),
        }
    }

    /// The same elements, with dimensions merged, split, swapped or added.
    fn reshaped(&mut self, from: &[usize]) -> Expr {
        let mut sizes = from.to_vec();
        for _ in 0..self.draw.within(1..=2) {
            let dim = self.draw.below(sizes.len());
            match self.draw.below(5) {
                0 | 1 if dim + 1 < sizes.len() => sizes[dim] *= sizes.remove(dim + 1),
                2 if dim + 1 < sizes.len() => sizes.swap(dim, dim + 1),
                _ if sizes == [1] => sizes.clear(),
                _ if sizes.is_empty() => sizes.push(1),
                _ if sizes.len() < MAX_DIMS => {
                    let size = sizes[dim];
                    let divisors: Vec<_> =
                        (1..=size.max(1)).filter(|&each| size.is_multiple_of(each)).collect();
                    let divisor = self.draw.pick(&divisors);
                    sizes[dim] /= divisor;
                    sizes.insert(dim, divisor);
                }
                _ => sizes = vec![sizes.iter().product()],
            }
        }
        let free =
            (!sizes.contains(&0) && self.draw.one_in(3)).then(|| self.draw.below(sizes.len()));
        let written =
            |(dim, size): (usize, usize)| if free == Some(dim) { -1 } else { size as i64 };
        Expr::list(sizes.into_iter().enumerate().map(written))
    }
}

/// `start / (i + 1)`, which never has the same value twice.
fn decaying(start: Expr) -> Expr {
    Expr::binary(start, BinaryOp::Div, Expr::binary(step(), BinaryOp::Add, 1))
}
