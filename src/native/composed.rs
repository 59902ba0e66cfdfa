//! The ops of the language that the runtime has no method for, as a user would compose them.

use shardcheck_core::{BinaryOp, DType, Error, Operand, Placement, Reduction, Result, Tensor};
use shardcheck_model::{Diagnostic, Op};

use super::convert;
use super::functions::Call;

fn refused(mistake: Diagnostic) -> Error {
    Error::invalid("argument", mistake.message)
}

pub(super) fn reshaped(tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
    tensor.reshape(&shape.iter().map(|&size| size as isize).collect::<Vec<_>>())
}

impl Call<'_> {
    pub fn filled_like(&self) -> Result<Tensor> {
        let (input, instruction) = (self.input()?, self.instruction);
        let value = match instruction.op {
            Op::FullLike => convert::scalar(instruction.number("fill_value")),
            op => i64::from(op == Op::OnesLike).into(),
        };
        let dtype = instruction.opt_dtype("dtype").map_or(input.dtype(), convert::dtype);
        let whole = |own: &Placement| {
            if let Placement::Shard(_) = own { *own } else { Placement::Replicate }
        };
        let at: Vec<_> = input.placements().unwrap_or_default().iter().map(whole).collect();
        let filled = self.executor.mesh.full(input.shape(), value, dtype, &at)?;
        if instruction.flag("requires_grad") { filled.requiring_grad() } else { Ok(filled) }
    }

    pub fn masked_fill(&self) -> Result<Tensor> {
        let (input, mesh) = (self.input()?, &self.executor.mesh);
        let value = match self.operand("value")? {
            Operand::Tensor(value) => value.to(input.dtype())?,
            Operand::Number(number) => mesh.full(&[], number, input.dtype(), &mesh.replicated())?,
        };
        Tensor::select(self.tensor("mask")?, &value, input)
    }

    /// `>=` or `<=`. The sum of two bools is their disjunction.
    pub fn or_equal(&self, strict: BinaryOp) -> Result<Tensor> {
        self.binary(strict, "other")?.add(&self.binary(BinaryOp::Eq, "other")?)
    }

    /// The conjunction or the disjunction, as the product or the sum of bools.
    pub fn logical(&self, op: BinaryOp) -> Result<Tensor> {
        let input = self.input()?.to(DType::Bool)?;
        match self.operand("other")? {
            Operand::Tensor(other) => Tensor::binary(op, &input, &other.to(DType::Bool)?),
            number => Tensor::binary(op, &input, number),
        }
    }

    /// The index of the first largest or smallest value. Only `argmin` refuses bools.
    pub fn position(&self) -> Result<Tensor> {
        let (op, mut input) = (self.instruction.op, self.input()?.detach());
        if op != Op::Argmin && input.dtype() == DType::Bool {
            input = input.to(DType::I64)?;
        }
        let input = if op == Op::MaxIndices { input } else { input.neg()? };
        input.argmax(
            self.instruction.opt_int("dim").map(convert::signed),
            self.instruction.flag("keepdim"),
        )
    }

    pub fn std(&self) -> Result<Tensor> {
        let (input, instruction) = (self.input()?, self.instruction);
        let wide = if input.dtype() == DType::BF16 { input.to(DType::F32)? } else { input.clone() };
        let variance = wide.var(
            &self.ints("dim"),
            instruction.float("correction"),
            instruction.flag("keepdim"),
        )?;
        variance.sqrt()?.to(input.dtype())
    }

    pub fn reshaped(&self) -> Result<Tensor> {
        let input = self.input()?;
        reshaped(input, &self.instruction.reshaped(input.shape()).map_err(refused)?)
    }

    pub fn sliced(&self) -> Result<Tensor> {
        let input = self.input()?;
        let slice = self.instruction.slice(input.shape()).map_err(refused)?;
        let (dim, start) = (slice.dim as isize, slice.start as isize);
        if slice.drops_dim {
            return input.narrow(dim, start, 1)?.squeeze(Some(&[dim]));
        } else if slice.step == 1 || slice.length < 2 {
            return input.narrow(dim, start, slice.length);
        }
        // Each element but the last starts a whole stride, so a reshape lines those up.
        let (strides, mut shape) = (slice.length - 1, input.shape().to_vec());
        shape.splice(slice.dim..=slice.dim, [strides, slice.step]);
        let lined_up = reshaped(&input.narrow(dim, start, strides * slice.step)?, &shape)?;
        let last = input.narrow(dim, start + (strides * slice.step) as isize, 1)?;
        Tensor::cat(&[&lined_up.narrow(dim + 1, 0, 1)?.squeeze(Some(&[dim + 1]))?, &last], dim)
    }

    pub fn triu(&self) -> Result<Tensor> {
        let diagonal = self.instruction.int("diagonal").saturating_neg();
        self.input()?.transpose(-2, -1)?.tril(diagonal)?.transpose(-2, -1)
    }

    pub fn index(&self) -> Result<Tensor> {
        let (input, indices) = (self.input()?, self.tensor("indices")?);
        let (&rows, row) = input
            .shape()
            .split_first()
            .ok_or_else(|| Error::invalid("index", "there are no rows"))?;
        let wrapped = Tensor::select(&indices.lt(0)?, &indices.add(rows as i64)?, indices)?;
        let table = reshaped(input, &[rows, row.iter().product()])?;
        reshaped(&wrapped.embedding(&table)?, &[indices.shape(), row].concat())
    }

    pub fn l1_loss(&self) -> Result<Tensor> {
        let input = self.input()?;
        let errors = input.sub(self.tensor("target")?)?.abs()?;
        let Some(weight) = self.optional("weight")? else {
            return match self.reduction() {
                Reduction::Mean => errors.mean_all(),
                Reduction::Sum => errors.sum_all(),
                _ => Ok(errors),
            };
        };
        if weight.shape() != input.shape() {
            return Err(Error::invalid("l1_loss", "the weight must have the input's shape"));
        }
        let errors = errors.mul(weight)?;
        match self.reduction() {
            Reduction::Mean => errors.sum_all()?.div(&weight.sum_all()?),
            Reduction::Sum => errors.sum_all(),
            _ => Ok(errors),
        }
    }
}
