//! Ops that create or convert a tensor.

use super::{Call, Meta, floating, meta};
use crate::diagnostic::{Result, require};
use crate::shape::sizes;
use crate::{DType, Number, Placement, Reduction};

pub(crate) fn tensor(call: &Call<'_>) -> Result<Meta> {
    let data = call.literal("data");
    let dtype = call.opt_dtype("dtype").unwrap_or(data.dtype());
    data.values.iter().try_for_each(|&number| fits(number, dtype))?;
    created(call, data.shape.clone(), dtype)
}

pub(crate) fn randn(call: &Call<'_>) -> Result<Meta> {
    let dtype = call.dtype("dtype");
    require!(dtype.is_float(), Language, "`dtype` must be float32 or bfloat16, not {dtype}");
    created(call, sizes(call.ints("size"))?, dtype)
}

pub(crate) fn normal(call: &Call<'_>) -> Result<Meta> {
    let is_moderate = ["mean", "std", "outlier"].iter().all(|param| call.float(param).abs() < 1e30);
    require!(
        is_moderate && call.float("std") >= 0.0,
        Argument,
        "the numbers must be finite, and `std` not negative"
    );
    randn(call)
}

pub(crate) fn like(call: &Call<'_>) -> Result<Meta> {
    let dtype = call.cast_dtype();
    call.get("fill_value").map(|_| fits(call.number("fill_value"), dtype)).transpose()?;
    may_require_grad(call, dtype)?;
    meta(&*call.input().shape, dtype)
}

pub(crate) fn randint(call: &Call<'_>) -> Result<Meta> {
    let (low, high, dtype) = (call.int("low"), call.int("high"), call.dtype("dtype"));
    require!(low < high, Argument, "`low` ({low}) must be below `high` ({high})");
    let exact = match dtype {
        DType::Bool => 0..=1,
        DType::BFloat16 => -(1 << 8)..=1 << 8,
        DType::Float32 => -(1 << 24)..=1 << 24,
        DType::Int64 => -(1 << 52)..=1 << 52,
    };
    require!(
        exact.contains(&low) && exact.contains(&(high - 1)),
        Language,
        "{dtype} takes integers in {exact:?}"
    );
    created(call, sizes(call.ints("size"))?, dtype)
}

pub(crate) fn full(call: &Call<'_>) -> Result<Meta> {
    let number = call.number("fill_value");
    let dtype = call.opt_dtype("dtype").unwrap_or(number.dtype());
    fits(number, dtype)?;
    created(call, sizes(call.ints("size"))?, dtype)
}

pub(crate) fn scalar(call: &Call<'_>) -> Result<Meta> {
    fits(call.number("s"), call.dtype("dtype"))?;
    meta([], call.dtype("dtype"))
}

pub(crate) fn same(call: &Call<'_>) -> Result<Meta> {
    meta(&*call.input().shape, call.input().dtype)
}

pub(crate) fn detach(call: &Call<'_>) -> Result<Meta> {
    may_require_grad(call, call.input().dtype).and_then(|()| same(call))
}

pub(crate) fn to(call: &Call<'_>) -> Result<Meta> {
    meta(&*call.input().shape, call.dtype("dtype"))
}

pub(crate) fn redistribute(call: &Call<'_>) -> Result<Meta> {
    placed(call, call.input().shape.clone(), call.input().dtype)
}

/// Refuses an int64 constant that `f64`, in which all data is passed, cannot hold exactly.
pub(super) fn fits(number: Number, dtype: DType) -> Result<()> {
    let exact = number.to_f64().abs() < (1u64 << 53) as f64;
    require!(
        dtype != DType::Int64 || exact,
        Limit,
        "an int64 constant must be below 2^53 in size, not {number}"
    );
    Ok(())
}

fn created(call: &Call<'_>, shape: Vec<usize>, dtype: DType) -> Result<Meta> {
    may_require_grad(call, dtype).and_then(|()| placed(call, shape, dtype))
}

fn may_require_grad(call: &Call<'_>, dtype: DType) -> Result<()> {
    if call.flag("requires_grad") {
        floating(dtype).map_err(|error| error.within("requires_grad", None))?;
    }
    Ok(())
}

fn placed(call: &Call<'_>, shape: Vec<usize>, dtype: DType) -> Result<Meta> {
    for placement in call.placements(call.checker.mesh(), shape.len())? {
        if let Placement::Partial(reduction) = placement {
            let splits = dtype.is_float() || (dtype == DType::Int64 && reduction != Reduction::Avg);
            require!(splits, Language, "{dtype} cannot be placed as {placement}");
        }
    }
    meta(shape, dtype)
}
