//! Reductions.

use super::{Call, Meta, meta, numeric};
use crate::DType;
use crate::diagnostic::{Result, require};
use crate::shape::{reduced, select, wrap};

/// For each dimension of the input, whether it is reduced.
pub(crate) fn selected(call: &Call<'_>) -> Result<Vec<bool>> {
    let dims = call.opt_ints("dim");
    // In PyTorch an empty list means every dimension to some reductions and none to others.
    require!(
        dims.is_none_or(|dims| !dims.is_empty()),
        Language,
        "leave `dim` out to reduce every dimension"
    );
    select(dims, call.input().shape.len())
}

fn reduce_to(call: &Call<'_>, dtype: DType) -> Result<Meta> {
    meta(reduced(&call.input().shape, &selected(call)?, call.flag("keepdim")), dtype)
}

fn not_empty(call: &Call<'_>) -> Result<()> {
    let shape = &call.input().shape;
    let empty = shape.iter().zip(selected(call)?).any(|(&size, gone)| gone && size == 0);
    require!(!empty, Shape, "cannot reduce an empty dimension of {shape:?}");
    Ok(())
}

fn accumulator(call: &Call<'_>) -> Result<DType> {
    require!(call.requested_dtype() != Some(DType::Bool), Language, "`dtype` cannot be bool");
    Ok(call.cast_dtype().max(DType::Int64))
}

pub(crate) fn total(call: &Call<'_>) -> Result<Meta> {
    reduce_to(call, accumulator(call)?)
}

pub(crate) fn floating(call: &Call<'_>) -> Result<Meta> {
    reduce_to(call, super::floating(call.cast_dtype())?)
}

pub(crate) fn extreme(call: &Call<'_>) -> Result<Meta> {
    not_empty(call)?;
    reduce_to(call, call.input().dtype)
}

pub(crate) fn argmax(call: &Call<'_>) -> Result<Meta> {
    numeric(call.input().dtype).and_then(|_| indices(call))
}

pub(crate) fn indices(call: &Call<'_>) -> Result<Meta> {
    not_empty(call)?;
    reduce_to(call, DType::Int64)
}

pub(crate) fn norm(call: &Call<'_>) -> Result<Meta> {
    let order = call.float("ord");
    require!(order > 0.0, Language, "`ord` must be positive or inf, not {order}");
    if order.is_infinite() {
        not_empty(call)?;
    }
    floating(call)
}

pub(crate) fn logical(call: &Call<'_>) -> Result<Meta> {
    reduce_to(call, DType::Bool)
}

pub(crate) fn cumsum(call: &Call<'_>) -> Result<Meta> {
    wrap(call.int("dim"), call.input().shape.len())?;
    meta(&*call.input().shape, accumulator(call)?)
}
