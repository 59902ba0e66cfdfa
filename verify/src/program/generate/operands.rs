//! The tensors that an op takes. An op that is not named here gets operands that broadcast.

use std::ops::RangeInclusive;

use shardcheck_model::limits::MAX_DIMS;
use shardcheck_model::{DType, Expr, Family, Kind, Op, Param, Role, Statement};

use super::builder::{Builder, LiveTensor, Values};
use super::call::Call;
use super::scale::{Scale, near_block};

/// The numbers of dimensions that an op's main operand may have.
fn ndims(op: Op) -> RangeInclusive<usize> {
    match op.out_of_place() {
        Op::Dot | Op::Outer => 1..=1,
        Op::Embedding | Op::Mm | Op::Mv => 2..=2,
        Op::Bmm => 3..=3,
        Op::T => 0..=2,
        Op::Tril | Op::Triu | Op::Attention => 2..=MAX_DIMS,
        Op::Narrow | Op::Select | Op::Slice | Op::Split | Op::Chunk | Op::Unbind | Op::Index => {
            1..=MAX_DIMS
        }
        Op::Cat | Op::Matmul | Op::Linear | Op::LayerNorm | Op::RmsNorm | Op::CrossEntropy => {
            1..=MAX_DIMS
        }
        Op::Unflatten => 1..=MAX_DIMS - 1,
        Op::Unsqueeze | Op::Stack => 0..=MAX_DIMS - 1,
        _ => 0..=MAX_DIMS,
    }
}

fn takes(op: Op, dtype: DType) -> bool {
    let is_in_place = op.family() == Family::InPlace;
    match op.out_of_place() {
        Op::Embedding | Op::Index | Op::Outer => true,
        Op::BitwiseNot | Op::BitwiseAnd | Op::BitwiseOr => dtype == DType::Bool,
        Op::Neg | Op::Abs | Op::Relu | Op::Sub | Op::Rsub | Op::Argmax | Op::Argmin => {
            dtype != DType::Bool
        }
        Op::Matmul | Op::Mm | Op::Bmm | Op::Mv | Op::Dot | Op::Linear => dtype != DType::Bool,
        Op::Gelu | Op::Silu | Op::Softplus | Op::Mean | Op::Var | Op::Std | Op::VectorNorm => {
            dtype.is_float()
        }
        Op::Div
        | Op::Tanh
        | Op::Sigmoid
        | Op::Exp
        | Op::Log
        | Op::Sqrt
        | Op::Rsqrt
        | Op::Reciprocal
            if is_in_place =>
        {
            dtype.is_float()
        }
        _ => dtype.is_float() || op.family() != Family::Neural,
    }
}

impl Builder<'_, '_> {
    /// The values for which the op's result is finite. Now and then anything goes.
    fn domain(&mut self, op: Op, param: &str) -> Values {
        match (op.out_of_place(), param) {
            (Op::Log | Op::Sqrt | Op::Rsqrt, _) | (Op::Pow, "input") if !self.draw.one_in(8) => {
                Values::POSITIVE
            }
            (Op::Div, "other") | (Op::Reciprocal, _) if !self.draw.one_in(16) => Values::NONZERO,
            (Op::CrossEntropy | Op::L1Loss, "weight") => Values::POSITIVE,
            _ => Values::default(),
        }
    }

    fn requires_grad(&mut self) -> bool {
        self.style.gradients && !self.draw.one_in(6)
    }

    /// The operand that the others are made to fit: an earlier result, or a new tensor.
    pub fn subject(&mut self, op: Op, param: &str) -> Option<LiveTensor> {
        let (ndims, wanted) = (ndims(op), self.domain(op, param));
        let in_place = op.family() == Family::InPlace;
        let suits = |held: &LiveTensor| {
            ndims.contains(&held.shape.len())
                && (op != Op::Item || held.shape.iter().all(|&size| size == 1))
                && takes(op, held.dtype)
                && within_domain(op, held, wanted)
                && !(in_place && (held.is_view || held.is_leaf))
        };
        if !self.draw.one_in(5)
            && let Some(held) = self.pick_live(suits)
        {
            return Some(held);
        }
        let mut shape = self.shape(ndims);
        if matches!(op, Op::Squeeze | Op::Expand) && self.draw.one_in(2) && !shape.is_empty() {
            let dim = self.draw.below(shape.len());
            shape[dim] = 1;
        }
        if op == Op::Item {
            shape.fill(1);
        }
        let dtype = [self.dtype(), DType::Float32].into_iter().find(|&dtype| takes(op, dtype));
        let requires_grad = self.requires_grad();
        let created = self.create(&shape, dtype.unwrap_or(DType::Bool), wanted, requires_grad)?;
        if !(in_place && created.is_leaf) {
            return Some(created);
        }
        // A leaf cannot change, but its copy can, and the gradient flows through the change.
        let name = self.define("t", Statement::new(Op::Clone).arg(&created.name))?;
        self.hold(name, created.values)
    }

    /// Any argument that names tensors, given the subject.
    pub fn operand(&mut self, call: &mut Call, param: &Param) -> Option<Expr> {
        let subject = call.subject.clone();
        match (param.kind, call.op, param.name) {
            (Kind::Local, ..) => self.local(&subject),
            (Kind::Tensors, ..) => {
                let mut names = vec![subject.name];
                for _ in 0..self.draw.weighted(&[(5, 1), (2, 2), (1, 0), (1, 4)]) {
                    let name = self.companion(call, param.name)?.name;
                    names.insert(self.draw.below(names.len() + 1), name);
                }
                Some(Expr::list(names))
            }
            _ if param.name == call.subject_param => Some(subject.name.into()),
            (_, Op::Embedding, _) => {
                let shape = self.shape(0..=MAX_DIMS - 1);
                let rows = self.at_least(subject.shape[0]) as i64;
                self.indices(&shape, 0..rows).map(Expr::from)
            }
            (_, Op::Index, _) => {
                let shape = self.shape(1..=MAX_DIMS + 1 - subject.shape.len());
                let rows = self.at_least(subject.shape[0]) as i64;
                self.indices(&shape, -rows..rows).map(Expr::from)
            }
            // Two tensors with data of their own are hardly ever equal.
            (_, Op::Equal | Op::Allclose, _) if self.draw.one_in(2) => {
                self.operate_on(Op::Redistribute, subject).map(|copy| copy.name.into())
            }
            (
                Kind::Operand,
                Op::BitwiseAnd | Op::BitwiseOr | Op::BitwiseAndInPlace | Op::BitwiseOrInPlace,
                _,
            ) if self.draw.one_in(4) => Some(self.constant(DType::Bool, Values::default())),
            (_, Op::CrossEntropy, "target") => {
                let mut shape = subject.shape;
                let classes = self.at_least(shape.remove(usize::from(shape.len() > 1))) as i64;
                // An ignored target need not be a class.
                call.needs_keyword = self.draw.one_in(4);
                self.indices(&shape, -i64::from(call.needs_keyword)..classes).map(Expr::from)
            }
            (Kind::Operand, _, name) if name != "condition" && self.draw.one_in(2) => {
                let wanted = self.domain(call.op, name);
                // An integer has no negative power, and a computed number may be any.
                if !wanted.nonzero
                    && call.op.out_of_place() != Op::Pow
                    && self.language.has(Op::Item)
                    && self.draw.one_in(12)
                {
                    return self.computed_number(subject.dtype).map(Expr::from);
                }
                let number = self.scalar_beside(subject.dtype, wanted);
                if !self.draw.one_in(4) {
                    return Some(number);
                }
                let dtype = if wanted.nonzero { DType::Float32 } else { self.dtype() };
                let plain = Statement::new(Op::ScalarTensor).arg(number).keyword("dtype", dtype);
                self.define("s", plain).map(Expr::from)
            }
            _ => self.companion(call, param.name).map(|held| held.name.into()),
        }
    }

    fn local(&mut self, subject: &LiveTensor) -> Option<Expr> {
        let earlier = self.checker.tensors().find(|(_, info)| info.role == Role::Local);
        match earlier.map(|(name, _)| name.clone()) {
            Some(name) if self.draw.one_in(2) => Some(name),
            _ => self.define("l", Statement::new(Op::ToLocal).arg(&subject.name)),
        }
        .map(Expr::from)
    }

    fn companion(&mut self, call: &mut Call, param: &str) -> Option<LiveTensor> {
        let op = call.op;
        let shape = self.companion_shape(call, param);
        let dtype = match param {
            "condition" | "mask" => DType::Bool,
            _ if op.family() != Family::Neural && self.draw.one_in(6) => {
                self.draw.pick(&DType::ALL)
            }
            _ => call.subject.dtype,
        };
        let wanted = self.domain(op, param);
        let constant = op == Op::CrossEntropy;
        let suits = |held: &LiveTensor| {
            (&held.shape, held.dtype) == (&shape, dtype)
                && within_domain(op, held, wanted)
                && !(constant && held.requires_grad)
        };
        let earlier = if self.draw.one_in(3) { self.pick_live(suits) } else { None };
        let requires_grad = self.requires_grad() && !constant;
        let held = earlier.or_else(|| self.create(&shape, dtype, wanted, requires_grad))?;
        call.companions.push(held.clone());
        Some(held)
    }

    fn companion_shape(&mut self, call: &Call, param: &str) -> Vec<usize> {
        let shape = &call.subject.shape;
        let batch = &shape[..shape.len().saturating_sub(2)];
        let last = shape.last().copied().unwrap_or(1);
        let previous = call.companions.last().map_or(&[][..], |held| &held.shape);
        match (call.op, param) {
            (_, "value") if call.op != Op::Attention => Vec::new(),
            (Op::Stack, _) | (Op::L1Loss, "weight") => shape.clone(),
            (Op::Mv | Op::Dot, _) => vec![last],
            (Op::Mm | Op::Bmm, _) => [batch, &[last, self.size()]].concat(),
            (Op::Outer, _) => vec![self.size()],
            (Op::Cat, _) => {
                let mut shape = shape.clone();
                shape[call.dim] = self.size();
                shape
            }
            (Op::Matmul, _) if self.draw.one_in(4) => vec![last],
            (Op::Matmul, _) => {
                let mut other = self.broadcastable(batch, Some(MAX_DIMS - 2));
                other.extend([last, self.size()]);
                other
            }
            (Op::Linear, "weight") => vec![self.size(), last],
            (Op::Linear, _) => previous[..1].to_vec(),
            (Op::LayerNorm | Op::RmsNorm, _) => call.trailing().to_vec(),
            (Op::Attention, "key") if self.draw.one_in(2) => shape.clone(),
            (Op::Attention, "key") if self.style.scale == Scale::Sequence => {
                [batch, &[near_block(&mut self.draw, 5, 7), last]].concat()
            }
            (Op::Attention, "key") => [batch, &[self.size().max(1), last]].concat(),
            (Op::Attention, _) => [&previous[..previous.len() - 1], &[self.size()]].concat(),
            (Op::CrossEntropy, _) => vec![shape[usize::from(shape.len() > 1)]],
            (op, _) => {
                self.broadcastable(shape, (op.family() != Family::InPlace).then_some(MAX_DIMS))
            }
        }
    }

    /// A shape that broadcasts with `shape`. With `grows_to` it may be the larger, up to that many dimensions.
    fn broadcastable(&mut self, shape: &[usize], grows_to: Option<usize>) -> Vec<usize> {
        let mut other = shape.to_vec();
        match self.draw.below(8) {
            3 | 4 => drop(other.drain(..self.draw.within(1..=shape.len()).min(shape.len()))),
            5 | 6 => {
                for size in &mut other {
                    if self.draw.one_in(2) {
                        *size = if *size == 1 && grows_to.is_some() { self.size() } else { 1 };
                    }
                }
            }
            7 if grows_to.is_some_and(|most| shape.len() < most) => other.insert(0, self.size()),
            _ => {}
        }
        other
    }
}

fn within_domain(op: Op, held: &LiveTensor, wanted: Values) -> bool {
    let overflows = matches!(op.out_of_place(), Op::Exp | Op::Pow | Op::Prod) && held.values.large;
    !overflows
        && (held.values.positive || !wanted.positive)
        && (held.values.nonzero || !wanted.nonzero)
}
