//! Products, normalizations and losses. The composite ops work in float32 and round once at the end.

use super::{Inputs, Var};
use crate::DType;
use crate::diagnostic::{Result, require};
use crate::numeric::{Ball, Numerics, Tensor};
use crate::ops::infer::reduce::selected;
use crate::shape::{broadcast, numel};

/// An attention score cannot overflow if its query, key and scale are all below this.
const NO_OVERFLOW: f64 = 1e10;

impl Var<'_> {
    fn to_float32(&self) -> Self {
        self.cast(DType::Float32)
    }

    /// Reshapes to a batch of matrices, `[batches, rows, columns]`.
    fn batched(&self) -> Self {
        let (batch, matrix) = self.shape.split_at(self.shape.len() - 2);
        self.reshape(&[numel(batch), matrix[0], matrix[1]])
    }

    pub(super) fn linear(&self, weight: &Self, bias: Option<&Self>) -> Self {
        let (batch, inputs) = self.shape.split_at(self.shape.len() - 1);
        let product = self.reshape(&[1, numel(batch), inputs[0]]).dot_rows(&weight.batched());
        let product = product.reshape(&[batch, &weight.shape[..1]].concat());
        bias.map_or(product.clone(), |bias| product.add(bias))
    }

    /// The rows of this table at `indices`.
    pub(super) fn embedding(&self, indices: &Tensor) -> Result<Self> {
        let (rows, width) = (self.shape[0], self.shape[1]);
        let mut sources = Vec::with_capacity(indices.data.len() * width);
        for &index in indices.data.iter() {
            let row = position(index, rows)?;
            sources.extend(row * width..(row + 1) * width);
        }
        let mut found = self.unknown_unless_exact(indices).gather_summing(
            &[&indices.shape[..], &[width]].concat(),
            &sources,
            Numerics::sum_over_rows,
        );
        // Ranks that hold other rows of the table contribute zeros.
        found.tensor.partial = self.numerics().is_distributed();
        Ok(found)
    }

    /// Marks the result and the gradient as unchecked if any index is uncertain, as after a near-tie in `argmax`.
    fn unknown_unless_exact(&self, indices: &Tensor) -> Self {
        let exact = indices.data.iter().all(|index| index.radius == 0.0);
        if exact {
            self.clone()
        } else {
            self.mul(&self.tape.scalar(Ball::unknown(1.0), self.dtype))
        }
    }

    /// Subtracts from each row the largest of its first `visible(row)` elements, so that no exponential overflows.
    fn minus_row_max(&self, visible: impl Fn(usize) -> usize) -> Self {
        let top = |(index, row): (usize, &[Ball])| {
            Ball::exact(
                row.iter()
                    .take(visible(index))
                    .map(|ball| ball.value)
                    .reduce(f64::max)
                    .unwrap_or(0.0),
            )
        };
        self.sub(&self.tape.constant(Tensor::new(
            &[self.shape[0], 1],
            self.dtype,
            self.rows().enumerate().map(top),
        )))
    }

    fn normalized_rows(&self) -> Self {
        self.div(&self.sum_rows())
    }

    fn softmax_rows(&self) -> Self {
        self.minus_row_max(|_| usize::MAX).exp().normalized_rows()
    }

    fn log_softmax_rows(&self) -> Self {
        let shifted = self.minus_row_max(|_| usize::MAX);
        shifted.sub(&shifted.exp().sum_rows().log())
    }

    /// Normalizes over the last `dims` dimensions.
    pub(super) fn layer_norm(
        &self,
        dims: usize,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Self {
        let (outer, inner) = self.shape.split_at(self.shape.len() - dims);
        let mut result = self.to_float32();
        if !self.data.is_empty() {
            let centered = result.reshape(&[numel(outer), numel(inner)]).centered();
            let deviation = centered.mul(&centered).mean_rows().add(&centered.number(eps)).sqrt();
            result = centered.div(&deviation).reshape(&self.shape);
        }
        let for_each_row = |own: &Self| {
            if own.dtype != DType::BFloat16 || !self.numerics().allowances.narrow_gradient_sums {
                return own.to_float32();
            }
            let sources: Vec<_> = (0..self.data.len()).map(|at| at % own.data.len()).collect();
            own.gather_summing(&self.shape, &sources, Numerics::sum_over_rows).to_float32()
        };
        if let Some(weight) = weight {
            result = result.mul(&for_each_row(weight));
        }
        if let Some(bias) = bias {
            result = result.add(&for_each_row(bias));
        }
        result.cast(self.dtype)
    }

    /// Divides the last `dims` dimensions by their root mean square.
    pub(super) fn rms_norm(&self, dims: usize, weight: Option<&Self>, eps: f64) -> Self {
        let (outer, inner) = self.shape.split_at(self.shape.len() - dims);
        let mut result = self.to_float32();
        if !self.data.is_empty() {
            let rows = result.reshape(&[numel(outer), numel(inner)]);
            let root = rows.mul(&rows).mean_rows().add(&rows.number(eps)).sqrt();
            // PyTorch multiplies by the reciprocal, and in that form a backward overflows sooner.
            result = rows.mul(&rows.number(1.0).div(&root)).reshape(&self.shape);
        }
        weight.map_or(result.clone(), |weight| result.mul(&weight.to_float32())).cast(self.dtype)
    }

    /// The same values and the same gradient, each after one rounding.
    fn stored_once(&self) -> Self {
        let rounding = self.numerics().rounding(self.dtype, false);
        let round = move |tensor: &Tensor| tensor.map(|ball| rounding.apply(ball));
        self.record_unary(round(self), || round)
    }

    /// The softmax of `[batch, queries, keys]` scores.
    fn attention_weights(&self, causal: bool) -> Self {
        let queries = self.shape[1];
        let rows = self.reshape(&[self.shape[0] * queries, self.shape[2]]);
        if !causal {
            return rows.softmax_rows().reshape(&self.shape);
        }
        // Mask by multiplying, not selecting: a target may add minus infinity, which lets a NaN through.
        let ones = Tensor::new(&self.shape, DType::Float32, vec![Ball::ONE; self.data.len()]);
        let mask = self.tape.constant(ones).triangle(|right| right <= 0).reshape(&rows.shape);
        let powers = rows.minus_row_max(|row| row % queries + 1).mul(&mask).exp().mul(&mask);
        powers.normalized_rows().reshape(&self.shape)
    }

    /// Attention with `self` as the query. Under `causal`, query `i` sees the keys up to `i`.
    pub(super) fn attention(
        &self,
        key: &Self,
        value: &Self,
        causal: bool,
        scale: Option<f64>,
    ) -> Self {
        let shape =
            [&self.shape[..self.shape.len() - 1], &value.shape[value.shape.len() - 1..]].concat();
        if numel(&shape) == 0 {
            let operands = [self, key, value];
            // A target may still compute the scores, and zero times one that is not finite is NaN.
            let is_small = |ball: &Ball| ball.is_known() && ball.mass + ball.radius < NO_OVERFLOW;
            let are_finite = self.data.iter().chain(key.data.iter()).all(is_small)
                && scale.is_none_or(|scale| scale.abs() < NO_OVERFLOW);
            let zero = if are_finite { Ball::ZERO } else { Ball::unknown(0.0) };
            return self.tape.record(Tensor::new(&shape, self.dtype, []), &operands, |at| {
                let zeros = operands[at].map(|_| zero);
                move |_| zeros.clone()
            });
        }
        let [query, key, value] = [self, key, value].map(|each| each.to_float32().batched());
        let scale = query.number(scale.unwrap_or((query.shape[2] as f64).sqrt().recip()));
        let weights = if self.numerics().estimates && self.numerics().is_bfloat16 {
            // The gradient of the scores is a small difference, which a rounding in every step would
            // drown. So only the factors of the products are rounded, as in a fused kernel.
            let scores = self.tape.in_float32(|| query.dot_rows(&key).mul(&scale)).stored_once();
            self.tape.in_float32(|| scores.attention_weights(causal)).stored_once()
        } else {
            query.dot_rows(&key).mul(&scale).attention_weights(causal)
        };
        weights.dot_rows(&value.permute(&[0, 2, 1])).reshape(&shape).cast(self.dtype)
    }
}

fn position(index: Ball, count: usize) -> Result<usize> {
    require!(
        (0.0..count as f64).contains(&index.value),
        Index,
        "index {} is out of range for {count}",
        index.value
    );
    Ok(index.value as usize)
}

pub(crate) fn matmul<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let [mut left, mut right] = ["input", inputs.second()].map(|param| inputs.var(param));
    if let [length] = left.shape[..] {
        left = left.reshape(&[1, length]);
    }
    if let [length] = right.shape[..] {
        right = right.reshape(&[length, 1]);
    }
    let split = |factor: &Var<'_>| factor.shape.len() - 2;
    let batch = broadcast(&left.shape[..split(&left)], &right.shape[..split(&right)])?;
    let [left, right] = [left, right]
        .map(|factor| factor.expand(&[&batch, &factor.shape[split(&factor)..]].concat()).batched());
    Ok(left.dot_rows(&right.permute(&[0, 2, 1])))
}

pub(crate) fn linear<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs.var("input").linear(&inputs.var("weight"), inputs.opt_var("bias").as_ref()))
}

pub(crate) fn embedding<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    inputs.var("weight").embedding(&inputs.var("input"))
}

pub(crate) fn outer<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let [left, right] = ["input", "vec2"].map(|param| inputs.term(param, inputs.result.dtype));
    Ok(left.reshape(&[left.data.len(), 1]).mul(&right))
}

pub(crate) fn index<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let (input, indices) = (inputs.var("input"), inputs.var("indices"));
    let rows = input.shape[0];
    let wrapped = |index: Ball| {
        let is_from_end = (-(rows as f64)..0.0).contains(&index.value);
        if is_from_end { index + Ball::exact(rows as f64) } else { index }
    };
    input.reshape(&[rows, numel(&input.shape[1..])]).embedding(&indices.map(wrapped))
}

pub(crate) fn rms_norm<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let (dims, eps) = (inputs.ints("normalized_shape").len(), inputs.opt_float("eps"));
    let eps = eps.unwrap_or(f32::EPSILON.into());
    Ok(inputs.var("input").rms_norm(dims, inputs.opt_var("weight").as_ref(), eps))
}

fn along_dim<'a>(inputs: &Inputs<'a>, function: fn(&Var<'a>) -> Var<'a>) -> Result<Var<'a>> {
    let dtype = inputs.result.dtype;
    Ok(inputs.var("input").cast(dtype).to_float32().along(&selected(inputs)?, function).cast(dtype))
}

pub(crate) fn softmax<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    along_dim(inputs, Var::softmax_rows)
}

pub(crate) fn log_softmax<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    along_dim(inputs, Var::log_softmax_rows)
}

pub(crate) fn layer_norm<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let [weight, bias] = ["weight", "bias"].map(|param| inputs.opt_var(param));
    let dims = inputs.ints("normalized_shape").len();
    Ok(inputs.var("input").layer_norm(dims, weight.as_ref(), bias.as_ref(), inputs.float("eps")))
}

pub(crate) fn attention<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let [query, key, value] = ["query", "key", "value"].map(|param| inputs.var(param));
    Ok(query.attention(&key, &value, inputs.flag("is_causal"), inputs.opt_float("scale")))
}

/// Applies `reduction=`. A mean divides by `count`.
fn reduced<'a>(inputs: &Inputs<'a>, losses: Var<'a>, count: &Var<'a>) -> Var<'a> {
    let loss = match inputs.string("reduction") {
        "mean" => losses.sum_all().div(count),
        "sum" => losses.sum_all(),
        _ => losses,
    };
    loss.cast(inputs.result.dtype)
}

pub(crate) fn cross_entropy<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let (logits, target) = (inputs.var("input").to_float32(), inputs.var("target"));
    let class_dim = usize::from(logits.shape.len() > 1);
    let classes = logits.shape[class_dim];
    let class_weights = inputs.opt_var("weight").map(|weight| weight.to_float32());
    let (mut picks, mut weights) = (Vec::new(), Vec::new());
    for (row, &class) in target.data.iter().enumerate() {
        let ignored = class.value == inputs.int("ignore_index") as f64;
        let class = if ignored { 0 } else { position(class, classes)? };
        let weight = class_weights.as_ref().map_or(Ball::ONE, |weights| weights.data[class]);
        picks.push(row * classes + class);
        weights.push(if ignored { Ball::ZERO } else { weight });
    }
    let partial = class_weights.is_some_and(|weights| weights.partial);
    let weights = inputs
        .tape
        .constant(Tensor::new(&target.shape, DType::Float32, weights).partial_if(partial));
    let rows =
        logits.as_rows(&(0..logits.shape.len()).map(|dim| dim == class_dim).collect::<Vec<_>>());
    let picked =
        rows.unknown_unless_exact(&target).log_softmax_rows().gather(&target.shape, &picks);
    // A target may pick the class by a partial sum over the classes, in which all terms but one are zero.
    let losses = picked.redistribute(true).neg().mul(&weights);
    Ok(reduced(inputs, losses, &weights.sum_all()))
}

pub(crate) fn l1_loss<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let dtype = inputs.result.dtype;
    let errors = inputs.term("input", dtype).sub(&inputs.term("target", dtype)).abs();
    let Some(weight) = inputs.opt_var("weight") else {
        let errors = if dtype.is_float() { errors.to_float32() } else { errors };
        return Ok(reduced(inputs, errors.clone(), &errors.number(errors.data.len() as f64)));
    };
    Ok(reduced(inputs, errors.mul(&weight.maybe_cast(dtype)), &weight.sum_all().maybe_cast(dtype)))
}

pub(crate) fn mse_loss<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let errors = inputs.var("input").to_float32().sub(&inputs.var("target").to_float32());
    Ok(reduced(inputs, errors.mul(&errors), &errors.number(errors.data.len() as f64)))
}
