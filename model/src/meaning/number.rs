//! Ops whose result is a Python number. Python computes in float64, as the model does.

use super::{Inputs, Var};
use crate::diagnostic::{Result, require};
use crate::numeric::Ball;
use crate::{DType, Operand, Value};

impl<'a> Inputs<'a> {
    fn python_number(&self, ball: Ball) -> Result<Var<'a>> {
        let is_held = Ball::stored(ball.value, self.result.dtype).is_known();
        let ball = if is_held { ball.resolved() } else { Ball::unknown(ball.value) };
        Ok(self.tape.scalar(ball, self.result.dtype))
    }

    fn holds_everywhere(&self, truths: &Var<'_>) -> Result<Var<'a>> {
        self.python_number(truths.data.iter().copied().fold(Ball::ONE, Ball::min))
    }
}

pub(crate) fn item<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    inputs.python_number(inputs.var("input").data[0])
}

pub(crate) fn equal<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    if inputs.input().shape != inputs.info("other").shape {
        return inputs.python_number(Ball::ZERO);
    }
    let [input, other] = inputs.compared();
    inputs.holds_everywhere(&input.compared_with(&other, "=="))
}

pub(crate) fn allclose<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let dtype = inputs.input().dtype;
    let dtype = if dtype.is_float() { dtype } else { DType::Float32 };
    let [input, other] = ["input", "other"].map(|param| inputs.var(param).cast(dtype));
    let [relative, absolute] = ["rtol", "atol"].map(|param| other.number(inputs.float(param)));
    let is_near =
        input.sub(&other).abs().compared_with(&other.abs().mul(&relative).add(&absolute), "<=");
    inputs.holds_everywhere(&is_near.logical(&input.compared_with(&other, "=="), Ball::max))
}

pub(crate) fn arithmetic<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let [input, other] = ["input", "other"].map(|param| match inputs.value(param) {
        Value::None => Ball::ZERO,
        _ => match inputs.operand(param) {
            Operand::Tensor(name) => inputs.tensors[name].data[0],
            Operand::Number(number) => Ball::exact(number.to_f64()),
        },
    });
    inputs.python_number(match inputs.opt_string("operator") {
        None => input,
        Some("abs") => input.abs(),
        Some("+") => input + other,
        Some("-") => input - other,
        Some("*") => input * other,
        Some("/") => {
            require!(other.value != 0.0, Argument, "division by zero");
            Ball { value: input.value / other.value, ..input * other.recip() }
        }
        Some(comparison) => input.compare(other, super::pointwise::outcomes(comparison)),
    })
}
