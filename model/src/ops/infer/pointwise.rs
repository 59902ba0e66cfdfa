//! Pointwise and in-place ops.

use super::create::fits;
use super::{Call, Meta, floating, meta, numeric};
use crate::diagnostic::{Result, require};
use crate::shape::broadcast;
use crate::{DType, Number, Op, Operand, Role};

fn broadcast_as(call: &Call<'_>, dtype: DType) -> Result<Meta> {
    meta(
        call.tensors().try_fold(Vec::new(), |shape, tensor| broadcast(&shape, &tensor.shape))?,
        dtype,
    )
}

fn dtype_of(call: &Call<'_>, param: &str) -> DType {
    match call.operand(param) {
        Operand::Tensor(name) => call.named(name).dtype,
        Operand::Number(number) => number.dtype(),
    }
}

pub(crate) fn promoted(call: &Call<'_>) -> Result<Meta> {
    broadcast_as(call, call.promoted_dtype())
}

pub(crate) fn signed(call: &Call<'_>) -> Result<Meta> {
    broadcast_as(call, numeric(call.input().dtype)?)
}

pub(crate) fn float_only(call: &Call<'_>) -> Result<Meta> {
    broadcast_as(call, floating(call.input().dtype)?)
}

pub(crate) fn to_float(call: &Call<'_>) -> Result<Meta> {
    let dtype = call.promoted_dtype();
    broadcast_as(call, if dtype.is_float() { dtype } else { DType::Float32 })
}

pub(crate) fn compare(call: &Call<'_>) -> Result<Meta> {
    broadcast_as(call, DType::Bool)
}

pub(crate) fn add(call: &Call<'_>) -> Result<Meta> {
    let dtype = call.promoted_dtype();
    match call.number("alpha") {
        Number::Float(_) => {
            require!(dtype.is_float(), DType, "a float `alpha` needs floating operands");
        }
        Number::Bool(_) => {
            require!(dtype == DType::Bool, Language, "a boolean `alpha` needs bool operands");
        }
        Number::Int(_) => {}
    }
    promoted(call)
}

pub(crate) fn sub(call: &Call<'_>) -> Result<Meta> {
    numeric(dtype_of(call, "input"))?;
    numeric(dtype_of(call, "other"))?;
    if call.op == Op::Rsub { promoted(call) } else { add(call) }
}

pub(crate) fn pow(call: &Call<'_>) -> Result<Meta> {
    let dtype = call.promoted_dtype();
    require!(dtype != DType::Bool, Language, "two bool operands are not supported");
    let negative = matches!(call.operand("exponent"), Operand::Number(Number::Int(..0)));
    require!(dtype.is_float() || !negative, DType, "integers cannot be raised to a negative power");
    promoted(call)
}

pub(crate) fn clamp(call: &Call<'_>) -> Result<Meta> {
    require!(
        call.arguments().any(|(_, value)| matches!(value, crate::Value::Number(_))),
        Argument,
        "`min` or `max` must be given"
    );
    require!(
        call.promoted_dtype() != DType::Bool,
        Language,
        "a bool input with bool bounds is not supported"
    );
    promoted(call)
}

pub(crate) fn choose(call: &Call<'_>) -> Result<Meta> {
    require!(
        matches!(call.operand("condition"), Operand::Tensor(name) if call.named(name).role != Role::Number),
        Argument,
        "`condition` must be a tensor"
    );
    let dtype = dtype_of(call, "condition");
    require!(dtype == DType::Bool, DType, "`condition` must be bool, not {dtype}");
    promoted(call)
}

pub(crate) fn bitwise(call: &Call<'_>) -> Result<Meta> {
    require!(call.promoted_dtype() == DType::Bool, Language, "only bool operands are supported");
    compare(call)
}

pub(crate) fn masked_fill(call: &Call<'_>) -> Result<Meta> {
    let dtype = call.info("mask").dtype;
    require!(dtype == DType::Bool, DType, "`mask` must be bool, not {dtype}");
    let may_flow = call.input().dtype.is_float() || call.tensors().all(|each| !each.requires_grad);
    require!(may_flow, Language, "a `value` that requires grad needs a floating input");
    fill(call)
}

pub(crate) fn fill(call: &Call<'_>) -> Result<Meta> {
    match call.operand("value") {
        Operand::Number(number) => fits(number, call.input().dtype)?,
        Operand::Tensor(name) => {
            require!(
                call.named(name).shape.is_empty(),
                Language,
                "`value` must be a number or a 0-d tensor"
            );
        }
    }
    broadcast_as(call, call.input().dtype)
}

pub(crate) fn copy(call: &Call<'_>) -> Result<Meta> {
    if let Operand::Number(number) = call.operand("src") {
        fits(number, call.input().dtype)?;
    }
    broadcast_as(call, call.input().dtype)
}
