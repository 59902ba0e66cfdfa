//! Products, normalizations and losses.

use super::{Call, Meta, floating, meta};
use crate::diagnostic::{Result, problem, require};
use crate::shape::{broadcast, sizes, within_limits, wrap};
use crate::{DType, Op};

/// The dtype that both factors of a product share.
fn factors(call: &Call<'_>, other: &str) -> Result<DType> {
    let (left, right) = (call.input(), call.info(other));
    let (dtype, other) = (left.dtype, right.dtype);
    // PyTorch's dtype checks differ for empty operands, so a runtime need not reject those.
    let empty = left.shape.contains(&0) || right.shape.contains(&0);
    require!(
        !empty || (dtype == other && dtype != DType::Bool),
        Language,
        "cannot multiply {dtype} by {other}"
    );
    require!(dtype == other && dtype != DType::Bool, DType, "cannot multiply {dtype} by {other}");
    Ok(dtype)
}

/// Checks that an optional argument such as `bias` has the input's dtype and the given shape.
fn like_input(call: &Call<'_>, param: &str, shape: &[usize]) -> Result<()> {
    let Some(tensor) = call.get(param).and_then(|_| call.opt_info(param)) else { return Ok(()) };
    require!(
        tensor.shape == shape,
        Language,
        "`{param}` must be {shape:?}, not {:?}",
        tensor.shape
    );
    require!(
        tensor.dtype == call.input().dtype,
        Language,
        "`{param}` must be {}, like the input",
        call.input().dtype
    );
    Ok(())
}

pub(crate) fn matmul(call: &Call<'_>) -> Result<Meta> {
    let (left, right) = (&call.input().shape, &call.info(call.second()).shape);
    let suits = match (call.op, left.len(), right.len()) {
        (Op::Bmm, 3, 3) => left[0] == right[0],
        (Op::Matmul, ..) | (Op::Mm, 2, 2) | (Op::Mv, 2, 1) | (Op::Dot, 1, 1) => true,
        _ => false,
    };
    require!(suits, Language, "it does not take {left:?} and {right:?}; `matmul` broadcasts");
    let misfit = || problem!(Shape, "{left:?} and {right:?} cannot be multiplied");
    let (left_batch, rows, inner) = match &left[..] {
        [] => return Err(misfit()),
        [inner] => (&[][..], None, inner),
        [batch @ .., rows, inner] => (batch, Some(rows), inner),
    };
    let (right_batch, columns) = match &right[..] {
        [size] if size == inner => (&[][..], None),
        [batch @ .., size, columns] if size == inner => (batch, Some(columns)),
        _ => return Err(misfit()),
    };
    let mut shape = broadcast(left_batch, right_batch)?;
    shape.extend(rows.into_iter().chain(columns));
    meta(shape, factors(call, call.second())?)
}

pub(crate) fn outer(call: &Call<'_>) -> Result<Meta> {
    let (&[rows], &[columns]) = (&call.input().shape[..], &call.info("vec2").shape[..]) else {
        return Err(problem!(Language, "both operands must be vectors"));
    };
    meta([rows, columns], call.promoted_dtype())
}

pub(crate) fn index(call: &Call<'_>) -> Result<Meta> {
    let (input, indices) = (call.input(), call.info("indices"));
    let picks_rows = indices.dtype == DType::Int64 && !indices.shape.is_empty();
    require!(
        picks_rows,
        Language,
        "a tensor is supported as an index only if it is int64 and has dimensions"
    );
    require!(!input.shape.is_empty(), Language, "a 0-d tensor has no rows");
    meta([&indices.shape, &input.shape[1..]].concat(), input.dtype)
}

pub(crate) fn linear(call: &Call<'_>) -> Result<Meta> {
    let (input, weight) = (&call.input().shape, &call.info("weight").shape);
    let &[outputs, inputs] = &weight[..] else {
        return Err(problem!(Language, "`weight` must be 2-d, not {weight:?}"));
    };
    require!(
        input.last() == Some(&inputs),
        Shape,
        "an input of {input:?} does not fit a weight of {weight:?}"
    );
    let dtype = factors(call, "weight")?;
    like_input(call, "bias", &[outputs])?;
    meta([&input[..input.len() - 1], &[outputs]].concat(), dtype)
}

pub(crate) fn embedding(call: &Call<'_>) -> Result<Meta> {
    let (input, weight) = (call.input(), call.info("weight"));
    require!(input.dtype == DType::Int64, DType, "indices must be int64, not {}", input.dtype);
    require!(weight.shape.len() == 2, Shape, "`weight` must be 2-d, not {:?}", weight.shape);
    meta([&input.shape, &weight.shape[1..]].concat(), weight.dtype)
}

pub(crate) fn softmax(call: &Call<'_>) -> Result<Meta> {
    wrap(call.int("dim"), call.input().shape.len())?;
    let empty = call.input().shape.contains(&0);
    require!(
        !empty || call.cast_dtype().is_float(),
        Language,
        "the input must be float32 or bfloat16"
    );
    meta(&*call.input().shape, floating(call.cast_dtype())?)
}

pub(crate) fn layer_norm(call: &Call<'_>) -> Result<Meta> {
    let (input, normalized) = (call.input(), sizes(call.ints("normalized_shape"))?);
    let fits = !normalized.is_empty() && input.shape.ends_with(&normalized);
    require!(
        fits,
        Shape,
        "{:?} does not end in a `normalized_shape` of {normalized:?}",
        input.shape
    );
    floating(input.dtype)?;
    like_input(call, "weight", &normalized)?;
    like_input(call, "bias", &normalized)?;
    meta(&*input.shape, input.dtype)
}

pub(crate) fn attention(call: &Call<'_>) -> Result<Meta> {
    let [query, key, value] = ["query", "key", "value"].map(|param| call.info(param));
    let shapes = [&query.shape[..], &key.shape, &value.shape];
    let [
        [batch @ .., queries, width],
        [key_batch @ .., keys, key_width],
        [value_batch @ .., values, outputs],
    ] = shapes
    else {
        return Err(problem!(
            Shape,
            "query, key and value need two dimensions each, not {shapes:?}"
        ));
    };
    require!(
        batch == key_batch && batch == value_batch,
        Language,
        "the batch sizes of {shapes:?} must be equal"
    );
    require!(*width > 0 && *keys > 0, Language, "the last two dimensions of `key` cannot be empty");
    require!(
        width == key_width && keys == values,
        Shape,
        "query, key and value of {shapes:?} do not fit"
    );
    require!(
        query.dtype == key.dtype && query.dtype == value.dtype,
        DType,
        "query, key and value differ in dtype"
    );
    let empty = query.shape.contains(&0) || value.shape.contains(&0);
    require!(!empty || query.dtype.is_float(), Language, "the input must be float32 or bfloat16");
    within_limits(&[batch, &[*queries, *keys]].concat())?;
    meta([batch, &[*queries, *outputs]].concat(), floating(query.dtype)?)
}

fn loss(call: &Call<'_>, shape: Vec<usize>, dtype: DType) -> Result<Meta> {
    within_limits(&shape)?;
    meta(if call.string("reduction") == "none" { shape } else { Vec::new() }, dtype)
}

pub(crate) fn cross_entropy(call: &Call<'_>) -> Result<Meta> {
    let (input, target) = (call.input(), call.info("target"));
    require!(
        target.dtype == DType::Int64,
        Language,
        "`target` must hold int64 classes, not {}",
        target.dtype
    );
    require!(!input.shape.is_empty(), Shape, "the input needs a dimension of classes");
    let mut shape = input.shape.clone();
    let classes = shape.remove(usize::from(shape.len() > 1));
    require!(!shape.is_empty() || target.shape != [1], Language, "a 1-d input needs a 0-d target");
    require!(
        target.shape == shape,
        Shape,
        "an input of {:?} needs a target of {shape:?}, not {:?}",
        input.shape,
        target.shape
    );
    require!(classes > 0, Language, "the input needs at least one class");
    call.opt_string("parallel").map(|axis| call.checker.mesh().axis(axis)).transpose()?;
    floating(input.dtype)?;
    like_input(call, "weight", &[classes])?;
    require!(
        call.opt_info("weight").is_none_or(|weight| !weight.requires_grad),
        Language,
        "`weight` cannot require grad"
    );
    loss(call, shape, input.dtype)
}

pub(crate) fn l1_loss(call: &Call<'_>) -> Result<Meta> {
    let (input, target, dtype) = (call.input(), call.info("target"), call.promoted_dtype());
    let has_bool = [input.dtype, target.dtype].contains(&DType::Bool);
    let fits = !has_bool && (dtype.is_float() || call.string("reduction") != "mean");
    require!(fits, Language, "this is not supported on {} and {}", input.dtype, target.dtype);
    like_input(call, "weight", &input.shape)?;
    loss(call, broadcast(&input.shape, &target.shape)?, dtype)
}

pub(crate) fn mse_loss(call: &Call<'_>) -> Result<Meta> {
    let (input, target) = (call.input(), call.info("target"));
    let shape = broadcast(&input.shape, &target.shape)?;
    let same = input.dtype == target.dtype && input.dtype.is_float();
    require!(
        same,
        Language,
        "`input` and `target` must have the same floating dtype, not {} and {}",
        input.dtype,
        target.dtype
    );
    loss(call, shape, input.dtype)
}
