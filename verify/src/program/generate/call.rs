//! One call of an op on tensors, written parameter by parameter from the op table.

use shardcheck_model::{Absent, Argument, DType, Expr, Family, Kind, Name, Op, Param, Statement};

use super::builder::{Builder, LiveTensor, Values};
use super::scale::Scale;

/// What the arguments of one call must agree on.
pub(super) struct Call {
    pub op: Op,
    /// The operand that was chosen first, and its parameter.
    pub subject: LiveTensor,
    pub subject_param: &'static str,
    /// The other tensor operands so far.
    pub companions: Vec<LiveTensor>,
    /// A dimension of the subject, for ops whose other arguments depend on one.
    pub dim: usize,
    /// Where `narrow` starts.
    pub start: usize,
    /// How many parts `split` or `chunk` makes.
    pub parts: usize,
    /// Whether the arguments so far are valid only with the optional one that is still to come.
    pub needs_keyword: bool,
}

impl Call {
    /// The subject's sizes from `dim` on.
    pub fn trailing(&self) -> &[usize] {
        &self.subject.shape[self.dim..]
    }

    fn result_values(&self) -> Values {
        let from = self.subject.values;
        let large = from.large || self.companions.iter().any(|held| held.values.large);
        match self.op.out_of_place() {
            Op::Sigmoid | Op::Softmax => Values::POSITIVE,
            Op::Tanh | Op::Log | Op::Gt | Op::Lt | Op::Eq | Op::LayerNorm => Values::default(),
            Op::Exp => Values { large: true, ..Values::POSITIVE },
            Op::Pow | Op::Prod | Op::Div | Op::Reciprocal | Op::Rsqrt => {
                Values { large: true, ..Values::default() }
            }
            Op::Abs | Op::VectorNorm => Values { positive: from.nonzero, ..from },
            Op::Tril | Op::Triu | Op::To | Op::Cat | Op::Stack | Op::ZerosLike | Op::FullLike => {
                Values { large, ..Values::default() }
            }
            Op::Sqrt => from,
            op if matches!(op.family(), Family::Convert | Family::Shape) => from,
            _ => Values { large, ..Values::default() },
        }
    }
}

fn names_tensors(param: &Param) -> bool {
    matches!(param.kind, Kind::Tensor | Kind::Tensors | Kind::Operand | Kind::Local)
}

impl Builder<'_, '_> {
    /// Tries to add a call of one of the ops that are switched on.
    pub fn operate(&mut self) -> Option<LiveTensor> {
        let op = self.draw.pick(&self.style.ops);
        if op == Op::Number {
            return self.arithmetic().and(None);
        }
        let mut call = self.begin(op)?;
        let statement = self.write(&mut call)?;
        if !self.draw.one_in(4) {
            let target = self.target(&call);
            return self.conclude(&call, statement, target);
        }
        let target = self.fresh_name("t");
        let first = self.conclude(&call, statement.clone(), target)?;
        self.again(call, statement).or(Some(first))
    }

    /// Tries to add a call of `op` on the given tensor.
    pub fn operate_on(&mut self, op: Op, subject: LiveTensor) -> Option<LiveTensor> {
        let mut call = self.call(op, op.spec().params.first()?.name, subject);
        let statement = self.write(&mut call)?;
        let target = self.fresh_name("t");
        self.conclude(&call, statement, target)
    }

    fn begin(&mut self, op: Op) -> Option<Call> {
        let mut params = op.spec().params.iter().filter(|param| param.name != "condition");
        let (first, second) = (params.next()?, params.next());
        let either = first.kind == Kind::Operand && self.draw.one_in(4);
        let param = second.filter(|_| either || op == Op::Embedding).unwrap_or(first);
        let subject = self.subject(op, param.name)?;
        Some(self.call(op, param.name, subject))
    }

    pub fn call(&mut self, op: Op, subject_param: &'static str, subject: LiveTensor) -> Call {
        let ndim = subject.shape.len();
        let dim = if self.style.scale == Scale::Tiled && self.draw.one_in(2) {
            ndim.saturating_sub(1)
        } else {
            self.draw.below(ndim)
        };
        Call {
            op,
            subject,
            subject_param,
            companions: Vec::new(),
            dim,
            start: 0,
            parts: 0,
            needs_keyword: false,
        }
    }

    fn write(&mut self, call: &mut Call) -> Option<Statement> {
        let mut statement = Statement::new(call.op);
        for param in call.op.spec().params {
            if !self.spells_out(call, param) {
                call.needs_keyword |= param.name == "min";
                continue;
            }
            let value = if names_tensors(param) {
                self.operand(call, param)?
            } else {
                self.argument(call, param)?
            };
            statement.arguments.push(match param.absent {
                Absent::Required if !param.keyword_only => Argument::positional(value),
                _ => Argument::keyword(param.name, value),
            });
        }
        Some(statement)
    }

    /// A new name, or now and then the subject's, which releases it.
    fn target(&mut self, call: &Call) -> Name {
        // In a loop this may carry a value to the next step, where indices made for it must still fit.
        let keeps_shape = call.op.family() == Family::Pointwise && call.companions.is_empty();
        if call.op.family() == Family::Number {
            return self.fresh_name("n");
        }
        if (keeps_shape || !self.in_loop) && !call.subject.is_leaf && self.draw.one_in(8) {
            call.subject.name.clone()
        } else {
            self.fresh_name("t")
        }
    }

    fn conclude(
        &mut self,
        call: &Call,
        mut statement: Statement,
        target: Name,
    ) -> Option<LiveTensor> {
        let in_place = !call.op.has_result();
        statement.target = (!in_place).then(|| target.clone());
        self.emit(statement).then_some(())?;
        self.hold(if in_place { call.subject.name.clone() } else { target }, call.result_values())
    }

    /// Repeats the call with one thing changed, which a cache must tell from the first call.
    fn again(&mut self, mut call: Call, mut statement: Statement) -> Option<LiveTensor> {
        let params = call.op.spec().params;
        let mut options = Vec::new();
        for (index, argument) in statement.arguments.iter().enumerate() {
            let keyword = argument.keyword.as_deref();
            let param = match keyword {
                Some(keyword) => params.iter().find(|param| param.name == keyword)?,
                None => &params[index],
            };
            let is_tensor = matches!(argument.value, Expr::Name(_) | Expr::List(_));
            if !(names_tensors(param) && is_tensor) && param.name != "ignore_index" {
                options.push((index, param));
            }
        }
        match self.draw.pick_any(&options).filter(|_| !self.draw.one_in(4)) {
            Some((index, param)) if param.kind == Kind::Operand => {
                statement.arguments[index].value =
                    self.scalar_beside(call.subject.dtype, Values::NONZERO);
            }
            Some((index, param)) => {
                statement.arguments[index].value = self.argument(&mut call, param)?
            }
            None => {
                let sibling = self.sibling(&call.subject)?;
                let original = Expr::from(&call.subject.name);
                statement.arguments.iter_mut().find(|argument| argument.value == original)?.value =
                    Expr::from(&sibling.name);
                call.subject = sibling;
            }
        }
        let target = self.fresh_name("t");
        self.conclude(&call, statement, target)
    }

    /// A tensor that differs from this one in dtype alone, or in data and placements.
    fn sibling(&mut self, held: &LiveTensor) -> Option<LiveTensor> {
        if self.draw.one_in(2) {
            return self.create(&held.shape, held.dtype, held.values, held.is_leaf);
        }
        let dtype = if held.dtype == DType::Float32 { DType::BFloat16 } else { DType::Float32 };
        let name = self.define("t", Statement::new(Op::To).arg(&held.name).arg(dtype))?;
        self.hold(name, held.values)
    }
}
