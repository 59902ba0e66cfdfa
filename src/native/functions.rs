//! Each op of the language as a call into the runtime.

use shardcheck_core::{
    BackwardOptions, BinaryOp, CrossEntropy, Error, Gelu, Operand, Reduction, Result, Tensor,
};
use shardcheck_model::{self as model, Family, Instruction, Op};
use shardcheck_verify::contract::Work;

use super::convert::{self, signed};
use super::executor::{Entity, Executor};

/// An instruction's arguments, in the runtime's types.
pub(super) struct Call<'a> {
    pub executor: &'a Executor<'a>,
    pub instruction: &'a Instruction,
}

impl<'a> Call<'a> {
    pub fn tensor(&self, param: &str) -> Result<&'a Tensor> {
        self.executor.tensor(self.instruction.name(param))
    }

    pub fn optional(&self, param: &str) -> Result<Option<&'a Tensor>> {
        self.instruction.opt_name(param).map(|name| self.executor.tensor(name)).transpose()
    }

    pub fn input(&self) -> Result<&'a Tensor> {
        self.tensor("input")
    }

    /// The input after the cast that `dtype=` asks for.
    fn cast_input(&self) -> Result<Tensor> {
        match self.instruction.opt_dtype("dtype") {
            Some(dtype) => self.input()?.to(convert::dtype(dtype)),
            None => self.input().cloned(),
        }
    }

    /// Sums and products widen booleans to int64, unless `dtype=` says otherwise.
    fn accumulated(&self, accumulate: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let result = accumulate(&self.cast_input()?)?;
        match self.instruction.opt_dtype("dtype").map(convert::dtype) {
            Some(dtype) if dtype != result.dtype() => result.to(dtype),
            _ => Ok(result),
        }
    }

    pub fn operand(&self, param: &str) -> Result<Operand<'a>> {
        Ok(match self.instruction.operand(param) {
            model::Operand::Tensor(name) => match self.executor.get(name)? {
                Entity::Number(number) => Operand::Number(*number),
                _ => Operand::Tensor(self.executor.tensor(name)?),
            },
            model::Operand::Number(number) => Operand::Number(convert::scalar(number)),
        })
    }

    fn list(&self) -> Result<Vec<&'a Tensor>> {
        self.instruction.names("tensors").iter().map(|name| self.executor.tensor(name)).collect()
    }

    fn int(&self, param: &str) -> isize {
        signed(self.instruction.int(param))
    }

    /// A list of integers, which is empty if the argument was left out.
    pub fn ints(&self, param: &str) -> Vec<isize> {
        self.instruction.opt_ints(param).unwrap_or_default().iter().copied().map(signed).collect()
    }

    pub fn binary(&self, op: BinaryOp, other: &str) -> Result<Tensor> {
        Tensor::binary(op, self.operand("input")?, self.operand(other)?)
    }

    fn scaled_sum(&self, op: BinaryOp) -> Result<Tensor> {
        let alpha = convert::scalar(self.instruction.number("alpha"));
        Tensor::scaled_sum(op, self.operand("input")?, self.operand("other")?, alpha)
    }

    fn reduce(
        &self,
        input: &Tensor,
        reduce: fn(&Tensor, &[isize], bool) -> Result<Tensor>,
    ) -> Result<Tensor> {
        reduce(input, &self.ints("dim"), self.instruction.flag("keepdim"))
    }

    pub fn reduction(&self) -> Reduction {
        match self.instruction.string("reduction") {
            "sum" => Reduction::Sum,
            "none" => Reduction::None,
            _ => Reduction::Mean,
        }
    }

    fn choose(&self) -> Result<Tensor> {
        let condition = match self.operand("condition")? {
            Operand::Tensor(condition) => condition.clone(),
            Operand::Number(number) => {
                let found = format_args!("the condition is {number:?}, and no tensor");
                return Err(Error::invalid("where", found));
            }
        };
        Tensor::select(&condition, self.operand("input")?, self.operand("other")?)
    }

    fn cross_entropy(&self) -> Result<Tensor> {
        let mut options = CrossEntropy::default();
        options.weight = self.optional("weight")?.cloned();
        options.ignore_index = self.instruction.int("ignore_index");
        options.reduction = self.reduction();
        let parallel = self.instruction.opt_string("parallel");
        options.parallel_axis = parallel.map(|axis| self.executor.mesh.axis(axis)).transpose()?;
        self.input()?.cross_entropy(self.tensor("target")?, options)
    }

    fn backward(&self) -> Result<()> {
        let mut options = BackwardOptions::default()
            .sync(self.instruction.flag("sync"))
            .all_reduce(self.instruction.flag("all_reduce"));
        if let Some(gradient) = self.optional("gradient")? {
            options = options.gradient(gradient);
        }
        self.input()?.backward_with(options)
    }
}

impl Executor<'_> {
    /// Does an instruction's work, and gives its result if it has one.
    pub(super) fn evaluate(&self, work: &Work) -> Result<Option<Entity>> {
        let Work { instruction, .. } = work;
        let call = Call { executor: self, instruction };
        let number = |param| instruction.opt_number(param).map(convert::scalar);
        let x = || call.input();
        let done = match instruction.op {
            Op::AddInPlace => x()?
                .add_scaled_(call.operand("other")?, convert::scalar(instruction.number("alpha"))),
            Op::MulInPlace => x()?.mul_(call.operand("other")?),
            Op::ClampInPlace => x()?.clamp_(number("min"), number("max")),
            Op::Zero => x()?.fill_(0),
            Op::Fill => x()?.fill_(call.operand("value")?),
            Op::Copy => x()?.copy_(call.operand("src")?),
            op if op.family() == Family::InPlace => {
                x()?.apply_(|_| self.function(op.out_of_place(), work))
            }
            op if op.family() == Family::Number => {
                return call.number().map(Entity::Number).map(Some);
            }
            Op::ToLocal => {
                return Ok(Some(Entity::Local { part: x()?.to_local()?, whole: x()?.detach() }));
            }
            Op::Sequential => return self.declare_net(work).map(Some),
            Op::Sgd | Op::AdamW => return self.declare_optimizer(instruction).map(Some),
            Op::Backward => call.backward(),
            Op::Tie | Op::Freeze | Op::Parallelize | Op::FullyShard => {
                self.net(instruction.name("net"))?.edit(&self.mesh, instruction)
            }
            Op::SetLr | Op::Step | Op::ZeroGrad => self.optimize(instruction),
            Op::Save | Op::Load => self.checkpoint(instruction),
            // The oracles check an `expect`, and `execute` releases a name.
            Op::Expect | Op::Del => Ok(()),
            op => return self.function(op, work).map(Entity::Tensor).map(Some),
        };
        done.map(|()| None)
    }

    /// The tensor that `op` makes of the work's arguments.
    fn function(&self, op: Op, work: &Work) -> Result<Tensor> {
        let instruction = &work.instruction;
        let call = Call { executor: self, instruction };
        let x = || call.input();
        let number = |param| instruction.opt_number(param).map(convert::scalar);
        let keepdim = || instruction.flag("keepdim");
        let dim = || instruction.opt_int("dim").map(signed);
        match op {
            _ if op.family() == Family::Create => self.create(work),

            Op::Clone | Op::Contiguous => x()?.copy(),
            Op::FullTensor => x()?.redistribute(&self.mesh.replicated()),
            Op::ZerosLike | Op::OnesLike | Op::FullLike => call.filled_like(),
            Op::Detach if instruction.flag("requires_grad") => x()?.requiring_grad(),
            Op::Detach => Ok(x()?.detach()),
            Op::To => call.cast_input(),
            Op::Redistribute => {
                x()?.redistribute(&convert::placements(instruction, self.axes, x()?.ndim())?)
            }
            Op::FromLocal => match self.get(instruction.name("input"))? {
                Entity::Local { part, whole } => whole.with_local(part),
                _ => Err(Error::invalid("from_local", "it takes the result of to_local")),
            },

            Op::Neg => x()?.neg(),
            Op::Abs => x()?.abs(),
            Op::Relu => x()?.relu(),
            Op::Gelu if instruction.string("approximate") == "tanh" => x()?.gelu(Gelu::Tanh),
            Op::Gelu => x()?.gelu(Gelu::Erf),
            Op::Silu => x()?.silu(),
            Op::Tanh => x()?.tanh(),
            Op::Sigmoid => x()?.sigmoid(),
            Op::Exp => x()?.exp(),
            Op::Log => x()?.log(),
            Op::Sqrt => x()?.sqrt(),
            Op::Rsqrt => Tensor::binary(BinaryOp::Div, 1.0, &x()?.sqrt()?),
            Op::Reciprocal => Tensor::binary(BinaryOp::Div, 1.0, x()?),
            Op::Softplus => {
                x()?.softplus(instruction.float("beta"), instruction.float("threshold"))
            }
            Op::Rsub => Tensor::binary(BinaryOp::Sub, call.operand("other")?, x()?),
            Op::Pow => call.binary(BinaryOp::Pow, "exponent"),
            Op::Add => call.scaled_sum(BinaryOp::Add),
            Op::Sub => call.scaled_sum(BinaryOp::Sub),
            Op::Mul => call.binary(BinaryOp::Mul, "other"),
            Op::Div => call.binary(BinaryOp::Div, "other"),
            Op::Maximum => call.binary(BinaryOp::Maximum, "other"),
            Op::Minimum => call.binary(BinaryOp::Minimum, "other"),
            Op::Gt => call.binary(BinaryOp::Gt, "other"),
            Op::Lt => call.binary(BinaryOp::Lt, "other"),
            Op::Eq => call.binary(BinaryOp::Eq, "other"),
            Op::Clamp => x()?.clamp(number("min"), number("max")),
            Op::Where => call.choose(),

            Op::ClampMin => x()?.clamp(number("min"), None),
            Op::ClampMax => x()?.clamp(None, number("max")),
            Op::MaskedFill => call.masked_fill(),
            Op::Ge => call.or_equal(BinaryOp::Gt),
            Op::Le => call.or_equal(BinaryOp::Lt),
            Op::Ne => call.binary(BinaryOp::Eq, "other")?.eq(false),
            Op::LogicalNot | Op::BitwiseNot => x()?.eq(0),
            Op::LogicalAnd | Op::BitwiseAnd => call.logical(BinaryOp::Mul),
            Op::LogicalOr | Op::BitwiseOr => call.logical(BinaryOp::Add),

            Op::Sum => call.accumulated(|input| call.reduce(input, Tensor::sum)),
            Op::Prod => call.accumulated(|input| call.reduce(input, Tensor::prod)),
            Op::Cumsum => call.accumulated(|input| input.cumsum(call.int("dim"))),
            Op::Mean => call.reduce(&call.cast_input()?, Tensor::mean),
            Op::Max if let Some(dim) = dim() => x()?.max_along(dim, keepdim()),
            Op::Min if let Some(dim) = dim() => x()?.min_along(dim, keepdim()),
            Op::Max | Op::Amax => call.reduce(x()?, Tensor::amax),
            Op::Min | Op::Amin => call.reduce(x()?, Tensor::amin),
            Op::All => call.reduce(x()?, Tensor::all),
            Op::Any => call.reduce(x()?, Tensor::any),
            Op::Argmax => x()?.argmax(dim(), keepdim()),
            Op::Argmin | Op::MaxIndices | Op::MinIndices => call.position(),
            Op::Std => call.std(),
            Op::Var => x()?.var(&call.ints("dim"), instruction.float("correction"), keepdim()),
            Op::VectorNorm => {
                x()?.vector_norm(instruction.float("ord"), &call.ints("dim"), keepdim())
            }

            Op::Flatten | Op::Unflatten => call.reshaped(),
            Op::Select | Op::Slice | Op::Split | Op::Chunk | Op::Unbind => call.sliced(),
            Op::T => x()?.transpose(0, -1),
            Op::Triu => call.triu(),
            Op::Reshape | Op::View => x()?.reshape(&call.ints("shape")),
            Op::Transpose => x()?.transpose(call.int("dim0"), call.int("dim1")),
            Op::Permute => x()?.permute(&call.ints("dims")),
            Op::Squeeze => x()?.squeeze(instruction.opt_ints("dim").and(Some(&call.ints("dim")))),
            Op::Unsqueeze => x()?.unsqueeze(call.int("dim")),
            Op::Expand => x()?.expand(&call.ints("size")),
            Op::Narrow => {
                let length = convert::unsigned(instruction.int("length"))?;
                x()?.narrow(call.int("dim"), call.int("start"), length)
            }
            Op::Flip => x()?.flip(&call.ints("dims")),
            Op::Tril => x()?.tril(instruction.int("diagonal")),
            Op::Cat => Tensor::cat(&call.list()?, call.int("dim")),
            Op::Stack => Tensor::stack(&call.list()?, call.int("dim")),

            Op::Matmul | Op::Mm | Op::Bmm | Op::Mv | Op::Dot => {
                x()?.matmul(call.tensor(op.spec().params[1].name)?)
            }
            Op::Outer => x()?.unsqueeze(1)?.mul(call.tensor("vec2")?),
            Op::Index => call.index(),
            Op::L1Loss => call.l1_loss(),
            Op::RmsNorm => {
                let shape = convert::all_unsigned(instruction.ints("normalized_shape"))?;
                let eps = instruction.opt_float("eps").unwrap_or(f32::EPSILON.into());
                x()?.rms_norm(&shape, call.optional("weight")?, eps)
            }
            Op::Linear => x()?.linear(call.tensor("weight")?, call.optional("bias")?),
            Op::Embedding => x()?.embedding(call.tensor("weight")?),
            Op::Softmax => call.cast_input()?.softmax(call.int("dim")),
            Op::LogSoftmax => call.cast_input()?.log_softmax(call.int("dim")),
            Op::LayerNorm => {
                let shape = convert::all_unsigned(instruction.ints("normalized_shape"))?;
                let (weight, bias) = (call.optional("weight")?, call.optional("bias")?);
                x()?.layer_norm(&shape, weight, bias, instruction.float("eps"))
            }
            Op::Attention => {
                let (query, key, value) =
                    (call.tensor("query")?, call.tensor("key")?, call.tensor("value")?);
                match (instruction.opt_float("scale"), instruction.flag("is_causal")) {
                    (Some(scale), causal) => query.scaled_attention(key, value, causal, scale),
                    (None, causal) => query.attention(key, value, causal),
                }
            }
            Op::CrossEntropy => call.cross_entropy(),
            Op::MseLoss => x()?.mse_loss(call.tensor("target")?, call.reduction()),

            Op::Grad => x()?.grad().ok_or_else(|| Error::invalid("grad", "there is none"))?.copy(),
            Op::Forward => self.forward(instruction, x()?),
            Op::ClipGradNorm => self.clip(instruction),
            _ => unreachable!("`{}` gives no tensor", op.name()),
        }
    }
}
