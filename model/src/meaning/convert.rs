//! Ops that create or convert a tensor.

use super::{Inputs, Var};
use crate::diagnostic::Result;
use crate::numeric::{Ball, Tensor};
use crate::{Op, Placement, Reduction, Value};

pub(crate) fn created<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let mesh = inputs.checker.mesh();
    let data = inputs.created(inputs.result.shape.clone(), inputs.result.dtype);
    if !is_partial_sum(inputs) {
        return Ok(inputs.tape.constant(Tensor::stored(&data)));
    }
    // The target is given exactly these parts, so the model can use their real magnitudes.
    let local = inputs.split(mesh, data)?;
    let observed = local
        .layout
        .assemble(mesh, &local.shape, &local.parts)
        .expect("a layout assembles what it split");
    Ok(inputs.tape.constant(observed.tensor()))
}

/// The identity, for every op that changes only the shape or the autograd history.
pub(crate) fn same<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs.var("input"))
}

pub(crate) fn to<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs.var("input").cast(inputs.result.dtype))
}

pub(crate) fn redistribute<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs.var("input").redistribute(is_partial_sum(inputs)))
}

pub(crate) fn gathered<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs.var("input").redistribute(false))
}

/// `zeros_like` and its kind. A target may give the result the input's placements.
pub(crate) fn filled<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let (input, dtype) = (&inputs.tensors[inputs.name("input")], inputs.result.dtype);
    let value = match inputs.op {
        Op::FullLike => inputs.float("fill_value"),
        op => f64::from(op == Op::OnesLike),
    };
    let filled =
        Tensor::new(&input.shape, dtype, vec![Ball::exact(value).cast(dtype); input.data.len()]);
    Ok(inputs.tape.constant(filled).redistribute(input.partial))
}

fn is_partial_sum(inputs: &Inputs<'_>) -> bool {
    let mesh = inputs.checker.mesh();
    let sums = |placement| matches!(placement, Placement::Partial(Reduction::Sum | Reduction::Avg));
    let Some(Value::Placements(placements)) = inputs.get("at") else { return false };
    placements
        .iter()
        .copied()
        .zip(&mesh.axes)
        .any(|(placement, axis)| sums(placement) && axis.size > 1)
}
