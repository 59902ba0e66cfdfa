//! The forward of each layer of a net.

use std::cell::RefCell;

use super::{Inputs, Source, Var};
use crate::diagnostic::Result;
use crate::eval::Parts;
use crate::numeric::{Ball, FLOAT32_UNIT, Tensor};
use crate::{DType, Layer, Net, Part, Subject};

/// PyTorch's default `eps`, which the LayerNorms inside a transformer block use.
const BLOCK_EPS: f64 = 1e-5;
/// How much looser than the likely error a worst-case bound through a whole net may get.
const MAX_OVERSTATEMENT: f64 = 256.0;
/// The same limit for bfloat16, where a single rounding is already a few thousandths.
const MAX_NARROW_OVERSTATEMENT: f64 = 4.0;
const SWAP_TIME_AND_HEADS: [usize; 4] = [0, 2, 1, 3];

/// Whether worst-case bounds through the given layers would be too loose to catch errors.
///
/// A sum of `n` terms with independent errors is off by about the root of `n` times one error, and
/// the worst case is `n` times. That ratio multiplies from each sum to the next.
pub(crate) fn is_deep(net: &Net, layers: &[usize], is_narrow: bool) -> bool {
    let terms = |layer: &Layer| match *layer {
        Layer::Linear { inputs, outputs, .. } => inputs.max(outputs) as f64,
        Layer::LayerNorm { .. } | Layer::RmsNorm { .. } => 4.0,
        Layer::CausalSelfAttention { dim, .. } => (dim as f64).powi(3),
        Layer::TransformerBlock { dim, hidden, .. } | Layer::LlamaBlock { dim, hidden, .. } => {
            16.0 * (dim as f64).powi(4) * hidden as f64
        }
        _ => 1.0,
    };
    layers.iter().map(|&layer| terms(&net.layers[layer]).sqrt()).product::<f64>()
        > if is_narrow { MAX_NARROW_OVERSTATEMENT } else { MAX_OVERSTATEMENT }
}

/// Marks one of a layer's [parts](Layer::parts), and returns the values from which to continue.
type Show<'s, 'a> = &'s dyn Fn(&str, Var<'a>) -> Var<'a>;

pub(crate) fn forward<'a>(
    inputs: &Inputs<'a>,
    layers: &[usize],
    weights: &[Tensor],
    parts: &RefCell<Option<Parts>>,
) -> Result<Var<'a>> {
    let (id, net) = inputs.net("net");
    let mut used = vec![None; weights.len()];
    let mut parameter = |index: usize| {
        let trains = inputs.result.requires_grad && !net.parameters[index].frozen;
        let read = || {
            inputs
                .tape
                .input(weights[index].clone(), trains.then_some(Source::Parameter(id, index)))
        };
        used[index].get_or_insert_with(|| read().cast(net.compute_dtype())).clone()
    };
    let mut x = inputs.var("input");
    if let Some(dtype) = net.fsdp.and_then(|fsdp| fsdp.param_dtype).filter(|_| x.dtype.is_float()) {
        x = x.cast(dtype);
    }
    for &layer in layers {
        let show = |name: &str, x: Var<'a>| {
            let mut parts = parts.borrow_mut();
            let Some(parts) = parts.as_mut() else { return x };
            let part = Part { forward: inputs.checker.serial(), layer, name: name.into() };
            let expected = Tensor { estimated: x.numerics().estimates, ..x.tensor.clone() };
            x.as_part(parts.settle(Subject::Part(part.clone()), expected), part)
        };
        let own: Vec<_> = net.used_by(layer).map(&mut parameter).collect();
        x = show("output", apply(&net.layers[layer], &own, &x, &show)?);
    }
    Ok(x)
}

/// `p` holds the layer's parameters, in the order of [`Layer::parameters`].
fn apply<'a>(layer: &Layer, p: &[Var<'a>], x: &Var<'a>, show: Show<'_, 'a>) -> Result<Var<'a>> {
    Ok(match *layer {
        Layer::Linear { .. } => affine(p, x),
        Layer::Embedding { .. } => p[0].embedding(x)?,
        Layer::LayerNorm { eps, .. } => norm(p, x, eps),
        Layer::RmsNorm { eps, .. } => x.rms_norm(1, p.first(), eps),
        Layer::Gelu { tanh } => x.gelu(tanh),
        Layer::Relu => x.relu(),
        Layer::Silu => x.silu(),
        Layer::Tanh => x.tanh(),
        Layer::Sigmoid => x.sigmoid(),
        Layer::CausalSelfAttention { heads, .. } => self_attention(p, x, heads, show),
        Layer::TransformerBlock { heads, .. } => {
            let (norm1, attention, norm2, up, down) =
                (&p[..2], &p[2..10], &p[10..12], &p[12..14], &p[14..]);
            let normal = show("norm1", norm(norm1, x, BLOCK_EPS));
            let x = show("residual", x.add(&self_attention(attention, &normal, heads, show)));
            let normal = show("norm2", norm(norm2, &x, BLOCK_EPS));
            x.add(&affine(down, &show("hidden", affine(up, &normal).gelu(false))))
        }
        Layer::LlamaBlock { heads, eps, rope_theta, .. } => {
            let [norm1, query, key, value, output, norm2, gate, up, down] = p else {
                unreachable!("a Llama block has nine parameters")
            };
            let normal = show("norm1", x.rms_norm(1, Some(norm1), eps));
            let [query, key, value] =
                [("query", query), ("key", key), ("value", value)].map(|(name, weight)| {
                    by_head(&show(name, normal.linear(weight, None)), x.shape[2] / heads)
                });
            let [query, key] = [query, key].map(|each| rotated(&each, rope_theta));
            let [key, value] = [key, value].map(|each| repeated(&each, heads));
            let attended = show("attended", attend([query, key, value], &x.shape));
            let x = show("residual", x.add(&attended.linear(output, None)));
            let normal = show("norm2", x.rms_norm(1, Some(norm2), eps));
            let hidden = normal.linear(gate, None).silu().mul(&normal.linear(up, None));
            x.add(&show("hidden", hidden).linear(down, None))
        }
    })
}

fn affine<'a>(p: &[Var<'a>], x: &Var<'a>) -> Var<'a> {
    x.linear(&p[0], p.get(1))
}

fn norm<'a>(p: &[Var<'a>], x: &Var<'a>, eps: f64) -> Var<'a> {
    x.layer_norm(1, p.first(), p.get(1), eps)
}

/// From `[batch, time, width]` to `[batch, heads, time, size]`.
fn by_head<'a>(x: &Var<'a>, size: usize) -> Var<'a> {
    x.reshape(&[x.shape[0], x.shape[1], x.shape[2] / size, size]).permute(&SWAP_TIME_AND_HEADS)
}

fn attend<'a>([query, key, value]: [Var<'a>; 3], shape: &[usize]) -> Var<'a> {
    query.attention(&key, &value, true, None).permute(&SWAP_TIME_AND_HEADS).reshape(shape)
}

fn self_attention<'a>(p: &[Var<'a>], x: &Var<'a>, heads: usize, show: Show<'_, 'a>) -> Var<'a> {
    let projections = [("query", 0), ("key", 2), ("value", 4)]
        .map(|(name, first)| by_head(&show(name, affine(&p[first..], x)), x.shape[2] / heads));
    affine(&p[6..], &show("attended", attend(projections, &x.shape)))
}

/// Turns features `i` and `i + size / 2` of position `t` by the angle `t * theta^(-2i / size)`, in float32.
fn rotated<'a>(heads: &Var<'a>, theta: f64) -> Var<'a> {
    let (time, size) = (heads.shape[2], heads.shape[3]);
    let half = size / 2;
    let table = |function: fn(f64, bool) -> f64| {
        let entry = |at: usize| {
            let angle = (at / size) as f64 * libm::pow(theta, -((at % half) as f64) / half as f64);
            let value = function(angle, at % size < half);
            Ball::new(value, FLOAT32_UNIT * value.abs())
        };
        heads.tape.constant(Tensor::new(&[time, size], DType::Float32, (0..time * size).map(entry)))
    };
    let cosines = table(|angle, _| libm::cos(angle));
    let sines =
        table(|angle, is_first| if is_first { -libm::sin(angle) } else { libm::sin(angle) });
    let partners: Vec<_> =
        (0..heads.data.len()).map(|at| at - at % size + (at + half) % size).collect();
    let turned = heads.tape.in_float32(|| {
        let wide = heads.cast(DType::Float32);
        wide.mul(&cosines).add(&wide.gather(&wide.shape, &partners).mul(&sines))
    });
    turned.cast(heads.dtype)
}

/// Repeats each key or value head for the query heads of its group.
fn repeated<'a>(shared: &Var<'a>, heads: usize) -> Var<'a> {
    let &[batch, groups, time, size] = &shared.shape[..] else {
        unreachable!("it is split by head")
    };
    let all = shared.reshape(&[batch, groups, 1, time * size]).expand(&[
        batch,
        groups,
        heads / groups,
        time * size,
    ]);
    all.reshape(&[batch, heads, time, size])
}
