//! Ops whose result is a Python number.

use super::{Call, Meta, meta};
use crate::diagnostic::{Result, require};
use crate::shape::{broadcast, numel};
use crate::{DType, Operand, Role, Value};

pub(crate) fn item(call: &Call<'_>) -> Result<Meta> {
    let input = call.input();
    require!(numel(&input.shape) == 1, Shape, "{:?} is not one element", input.shape);
    meta([], input.dtype.category())
}

pub(crate) fn equal(_: &Call<'_>) -> Result<Meta> {
    meta([], DType::Bool)
}

pub(crate) fn allclose(call: &Call<'_>) -> Result<Meta> {
    let (input, other) = (call.input(), call.info("other"));
    let is_alike = input.dtype == other.dtype;
    require!(is_alike, Language, "cannot compare {} with {}", input.dtype, other.dtype);
    require!(
        call.float("rtol").min(call.float("atol")) >= 0.0,
        Argument,
        "a tolerance is negative"
    );
    crate::shape::within_limits(&broadcast(&input.shape, &other.shape)?)?;
    meta([], DType::Bool)
}

pub(crate) fn arithmetic(call: &Call<'_>) -> Result<Meta> {
    let are_numbers = call.tensors().all(|each| each.role == Role::Number);
    require!(are_numbers, Language, "the operands must be numbers");
    let operator = call.opt_string("operator");
    let is_whole = matches!(operator, None | Some("abs")) == (*call.value("other") == Value::None);
    require!(is_whole, Argument, "`other` goes with an operator of two operands");
    let own = match call.operand("input") {
        Operand::Tensor(name) => call.named(name).dtype,
        Operand::Number(number) => number.dtype(),
    };
    let dtype = match operator {
        None => own,
        Some("/") => DType::Float32,
        Some("+" | "-" | "*" | "abs") => call.promoted_dtype().max(DType::Int64),
        Some(_) => DType::Bool,
    };
    meta([], dtype)
}
