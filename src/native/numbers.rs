//! The ops whose result is a Python number, which every rank holds outside the runtime.

use shardcheck_core::{DType, Error, Operand, Result, Scalar, Tensor};
use shardcheck_model::{Op, Value};

use super::functions::Call;

fn item(tensor: &Tensor) -> Result<Scalar> {
    let tensor = tensor.detach();
    match tensor.dtype() {
        DType::Bool => tensor.item().map(Scalar::Bool),
        DType::I64 => tensor.item().map(Scalar::Int),
        _ => tensor.to(DType::F32)?.item().map(|float: f32| Scalar::Float(float.into())),
    }
}

fn integer(number: Scalar) -> Option<i64> {
    match number {
        Scalar::Bool(flag) => Some(flag.into()),
        Scalar::Int(int) => Some(int),
        Scalar::Float(_) => None,
    }
}

pub(super) fn float(number: Scalar) -> f64 {
    if let Scalar::Float(float) = number {
        float
    } else {
        integer(number).unwrap_or_default() as f64
    }
}

impl Call<'_> {
    pub fn number(&self) -> Result<Scalar> {
        match self.instruction.op {
            Op::Item => item(self.input()?),
            Op::Equal if self.input()?.shape() != self.tensor("other")?.shape() => Ok(false.into()),
            Op::Equal => item(&self.input()?.eq(self.tensor("other")?)?.all(&[], false)?),
            Op::Allclose => item(&self.closeness()?.all(&[], false)?),
            _ => self.arithmetic(),
        }
    }

    fn closeness(&self) -> Result<Tensor> {
        let floating = |param| {
            let tensor = self.tensor(param)?.detach();
            if tensor.dtype() == DType::BF16 { Ok(tensor) } else { tensor.to(DType::F32) }
        };
        let (input, other) = (floating("input")?, floating("other")?);
        let bound = other
            .abs()?
            .mul(self.instruction.float("rtol"))?
            .add(self.instruction.float("atol"))?;
        let distance = input.sub(&other)?.abs()?;
        distance.lt(&bound)?.add(&distance.eq(&bound)?)?.add(&input.eq(&other)?)
    }

    fn arithmetic(&self) -> Result<Scalar> {
        let number = |param| match self.instruction.value(param) {
            Value::None => Ok(Scalar::Int(0)),
            _ => match self.operand(param)? {
                Operand::Number(number) => Ok(number),
                Operand::Tensor(_) => Err(Error::invalid("number", "it takes no tensor")),
            },
        };
        let (input, other) = (number("input")?, number("other")?);
        let (a, b) = (float(input), float(other));
        let exact = |op: fn(i64, i64) -> i64, inexact: f64| match integer(input).zip(integer(other))
        {
            Some((a, b)) => Scalar::Int(op(a, b)),
            None => Scalar::Float(inexact),
        };
        Ok(match self.instruction.opt_string("operator") {
            None => input,
            Some("abs") => exact(|a, _| a.wrapping_abs(), a.abs()),
            Some("+") => exact(i64::wrapping_add, a + b),
            Some("-") => exact(i64::wrapping_sub, a - b),
            Some("*") => exact(i64::wrapping_mul, a * b),
            Some("/") if b == 0.0 => return Err(Error::invalid("number", "division by zero")),
            Some("/") => Scalar::Float(a / b),
            Some("<") => (a < b).into(),
            Some("<=") => (a <= b).into(),
            Some(">") => (a > b).into(),
            Some(">=") => (a >= b).into(),
            Some(operator) => ((a == b) == (operator == "==")).into(),
        })
    }
}
