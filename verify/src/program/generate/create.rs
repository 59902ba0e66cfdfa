//! New tensors: their shapes, placements and data.

use std::ops::RangeInclusive;

use shardcheck_model::{DType, Expr, Name, Op, Placement, Reduction, Statement};

use super::builder::{Builder, LiveTensor, PLACEHOLDER_SIZE, Values};
use super::scale::{Scale, extent};
use super::style::Data;

/// The most numbers that a program spells out for one tensor.
const MAX_LITERAL: usize = 12;

impl Builder<'_, '_> {
    pub fn size(&mut self) -> usize {
        if self.varying.is_some() && self.draw.one_in(3) {
            return PLACEHOLDER_SIZE;
        }
        self.draw.pick(&self.style.sizes)
    }

    pub fn shape(&mut self, ndims: RangeInclusive<usize>) -> Vec<usize> {
        let weights = if self.style.has_unusual_ranks { [1, 1, 3, 3, 2] } else { [5, 6, 3, 1, 1] };
        let ndim = self.draw.weighted(&[0, 1, 2, 3, 4].map(|at| (weights[at], (at + 1) % 5)));
        let ndim = if self.style.tiny { ndim.min(2) } else { ndim };
        let large = match self.style.scale {
            Scale::Long => 1,
            Scale::Wide | Scale::Tiled => 2,
            _ => 0,
        };
        let mut shape = Vec::new();
        for dim in 0..ndim.max(large).clamp(*ndims.start(), *ndims.end()) {
            let size = if dim < large { self.style.sizes[dim] } else { self.size() };
            let room = self.style.scale.max_elements() / extent(&shape);
            shape.push(if size <= room { size } else { room.min(2) });
        }
        if large > 0 {
            shape = self.draw.order(shape.len()).into_iter().map(|dim| shape[dim]).collect();
        }
        shape
    }

    pub fn dtype(&mut self) -> DType {
        let other = self.draw.one_in(8).then(|| self.draw.pick_any(&self.language.dtypes));
        other.flatten().unwrap_or(self.style.dtype)
    }

    pub fn placements(&mut self, ndim: usize, dtype: DType) -> Expr {
        let [replicate, shard, partial] = self.style.placements;
        let shard = if ndim == 0 { 0 } else { shard };
        let partial =
            if dtype == DType::Bool || self.language.reductions.is_empty() { 0 } else { partial };
        let axes = self.checker.mesh().axes.len();
        let mut first = None;
        Expr::list((0..axes).map(|_| {
            let kinds = [
                (replicate, Placement::Replicate),
                (shard, Placement::Shard(())),
                (partial, Placement::Partial(Reduction::Sum)),
            ];
            match self.draw.weighted(&kinds) {
                Placement::Replicate => Placement::Replicate,
                Placement::Shard(()) => {
                    let dim = self.draw.below(ndim);
                    Placement::Shard(self.either_end(dim, ndim))
                }
                Placement::Partial(_) => {
                    let drawn = self.draw.weighted_among(
                        &self.language.reductions,
                        [
                            (4, Reduction::Sum),
                            (2 * usize::from(dtype.is_float()), Reduction::Avg),
                            (1, Reduction::Max),
                            (1, Reduction::Min),
                        ],
                    );
                    let first = *first.get_or_insert(drawn);
                    let is_linear =
                        |reduction| matches!(reduction, Reduction::Sum | Reduction::Avg);
                    let may_mix =
                        self.style.mixes_reductions || (is_linear(first) && is_linear(drawn));
                    Placement::Partial(if may_mix { drawn } else { first })
                }
            }
        }))
    }

    /// A new tensor whose values are as `wanted`, and which later statements may use.
    pub fn create(
        &mut self,
        shape: &[usize],
        dtype: DType,
        wanted: Values,
        requires_grad: bool,
    ) -> Option<LiveTensor> {
        let is_far = self.style.data != Data::Usual && dtype.is_float() && !wanted.positive;
        if is_far && self.language.has(Op::Normal) && !self.draw.one_in(4) {
            return self.far_from_zero(shape, dtype, requires_grad);
        }
        let wanted = if self.style.positive { Values::POSITIVE } else { wanted };
        let spelled = !shape.contains(&0) && extent(shape) <= MAX_LITERAL;
        let normal = dtype.is_float() && !wanted.positive;
        let op = self.draw.weighted_among(
            &self.language.ops,
            [
                (if normal { 16 } else { 0 }, Op::Randn),
                (if normal { 4 } else { 12 }, Op::Randint),
                (if spelled { 3 } else { 0 }, Op::Tensor),
                (1, Op::Full),
                (if dtype.is_float() { 1 + 3 * usize::from(wanted.positive) } else { 0 }, Op::Rand),
            ],
        );
        let size = Expr::list(shape.iter().copied());
        let (statement, values) = match op {
            Op::Randn => (Statement::new(op).arg(size), Values::NONZERO),
            Op::Rand => (Statement::new(op).arg(size), Values::POSITIVE),
            // Few distinct values, so that ties and zeros are common.
            Op::Randint => {
                let (low, high) = match dtype {
                    DType::Bool => (i64::from(wanted.nonzero), 2),
                    _ if wanted.nonzero => (1, 5),
                    _ => self.draw.pick(&[(-3, 4), (-1, 2), (0, 3), (-9, 10), (-5, 0)]),
                };
                (Statement::new(op).arg(low).arg(high).arg(size), wanted)
            }
            Op::Tensor => (Statement::new(op).arg(self.literal(shape, dtype, wanted)), wanted),
            _ => (Statement::new(op).arg(size).arg(self.number(dtype, wanted)), wanted),
        };
        let name = self.place(statement, shape.len(), dtype, requires_grad)?;
        self.hold(name, values)
    }

    /// Data on which a careless formula cancels, overflows or ignores its `eps`.
    fn far_from_zero(
        &mut self,
        shape: &[usize],
        dtype: DType,
        requires_grad: bool,
    ) -> Option<LiveTensor> {
        let (mean, std, outlier) = match self.style.data {
            Data::Offset => (
                self.draw.pick(&[100.0, -100.0, 12.0, 1000.0]),
                self.draw.pick(&[1.0, 0.1, 3.0]),
                0.0,
            ),
            Data::Outlier => (0.0, 1.0, self.draw.pick(&[100.0, 12.0, -100.0, 1000.0])),
            _ => (0.0, self.draw.pick(&[1e-3, 30.0, 1e-2, 5.0]), 0.0),
        };
        let mut statement =
            Statement::new(Op::Normal).arg(mean).arg(std).arg(Expr::list(shape.iter().copied()));
        if outlier != 0.0 {
            statement = statement.keyword("outlier", outlier);
        }
        let name = self.place(statement, shape.len(), dtype, requires_grad)?;
        self.hold(name, Values { large: std >= 1.0 || mean != 0.0, ..Values::NONZERO })
    }

    /// Integers within `range`. Nothing else may use them, so they stay within it.
    pub fn indices(&mut self, shape: &[usize], range: std::ops::Range<i64>) -> Option<Name> {
        let statement = Statement::new(Op::Randint).arg(range.start).arg(range.end);
        self.place(
            statement.arg(Expr::list(shape.iter().copied())),
            shape.len(),
            DType::Int64,
            false,
        )
    }

    /// Completes and adds a statement that creates a distributed tensor.
    pub fn place(
        &mut self,
        mut statement: Statement,
        ndim: usize,
        dtype: DType,
        requires_grad: bool,
    ) -> Option<Name> {
        let op = statement.op;
        if !matches!(
            (op, dtype),
            (Op::Randn | Op::Normal | Op::Rand, DType::Float32) | (Op::Randint, DType::Int64)
        ) {
            statement = statement.keyword("dtype", dtype);
        }
        statement = statement.keyword("at", self.placements(ndim, dtype));
        if requires_grad && dtype.is_float() {
            statement = statement.keyword("requires_grad", true);
        }
        if matches!(op, Op::Randn | Op::Normal | Op::Rand | Op::Randint) {
            statement = statement.keyword("seed", self.seed());
            if self.follows_step(8) {
                statement = statement.keyword("varies", false);
            }
        }
        self.define("x", statement)
    }

    pub fn literal(&mut self, shape: &[usize], dtype: DType, wanted: Values) -> Expr {
        match shape {
            [] => self.constant(dtype, wanted),
            [size, rest @ ..] => Expr::list((0..*size).map(|_| self.literal(rest, dtype, wanted))),
        }
    }
}
