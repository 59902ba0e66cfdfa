//! The layers of a decoder such as Llama. Inputs and outputs are `[batch, time, width]`.

use super::{
    Activation, Init, Linear, Module, Parameter, between_layers, prefixed, weight_and_bias,
};
use crate::{DType, Mesh, Result, Tensor};

/// [`Tensor::rms_norm`] over the last dimension.
#[non_exhaustive]
pub struct RmsNorm {
    /// The scale.
    pub weight: Parameter,
    /// What is added to the mean of the squares.
    pub eps: f64,
    sequence_axis: Option<usize>,
}

impl RmsNorm {
    /// A layer with scale 1.
    pub fn new(width: usize, eps: f64) -> Self {
        Self { weight: Parameter::new(&[width], Init::constant(1.0)), eps, sequence_axis: None }
    }

    /// Makes each rank of `axis` normalize its own part of the sequence.
    pub fn sequence_parallel(self, mesh: &Mesh, axis: &str) -> Result<Self> {
        Ok(Self { sequence_axis: Some(mesh.axis(axis)?), ..self })
    }

    /// Shards the input along the sequence, if this layer is sequence-parallel.
    fn scatter(&self, input: &Tensor) -> Result<Tensor> {
        match self.sequence_axis {
            Some(axis) => input.redistribute_axis(axis, between_layers(input, true)),
            None => Ok(input.clone()),
        }
    }
}

impl Module for RmsNorm {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let weight = self.weight.tensor(input)?;
        self.scatter(input)?.rms_norm(weight.shape(), Some(&weight), self.eps)
    }

    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        weight_and_bias(&self.weight, None)
    }
}

/// Causal attention with rotary positions, in which groups of query heads share a key and a value head.
#[non_exhaustive]
pub struct GroupedQueryAttention {
    /// Projects the input to queries.
    pub query: Linear,
    /// Projects the input to keys.
    pub key: Linear,
    /// Projects the input to values.
    pub value: Linear,
    /// Projects the joined heads to the output.
    pub output: Linear,
    /// The base of the rotation's wavelengths.
    pub rope_theta: f64,
    heads: usize,
    kv_heads: usize,
}

impl GroupedQueryAttention {
    /// A layer without biases. `kv_heads` must divide `heads`, and a head's width must be even.
    pub fn new(width: usize, heads: usize, kv_heads: usize) -> Self {
        let kv_width = width / heads.max(1) * kv_heads;
        let [query, key, value, output] = [width, kv_width, kv_width, width]
            .map(|outputs| Linear::new(width, outputs).without_bias());
        Self { query, key, value, output, rope_theta: 1e4, heads, kv_heads }
    }

    /// Shards the heads across the ranks of `axis`. If they do not divide evenly, the ranks gather
    /// them for the attention itself.
    pub fn parallelize(self, mesh: &Mesh, axis: &str) -> Result<Self> {
        Ok(Self {
            query: self.query.colwise(mesh, axis)?,
            key: self.key.colwise(mesh, axis)?,
            value: self.value.colwise(mesh, axis)?,
            output: self.output.rowwise(mesh, axis)?,
            ..self
        })
    }

    /// The cosines and sines for `[batch, time, heads, size]`. Feature `i` turns with feature
    /// `i + size / 2`, as in transformers, so the first half of the sines is negated.
    fn rotation(&self, like: &Tensor, time: usize, size: usize) -> Result<[Tensor; 2]> {
        let half = size / 2;
        let frequency = |feature: usize| self.rope_theta.powf(-(feature as f64) / half as f64);
        let frequencies: Vec<f64> = (0..half).map(frequency).collect();
        let (mut cosines, mut sines) = (Vec::new(), Vec::new());
        for position in 0..time {
            let turns = frequencies.iter().map(|each| (position as f64 * each).sin_cos());
            let (sine, cosine): (Vec<_>, Vec<_>) = turns.map(|(s, c)| (s as f32, c as f32)).unzip();
            cosines.extend(cosine.repeat(2));
            sines.extend(sine.iter().map(|each| -each).chain(sine.iter().copied()));
        }
        let table = |values: &[f32]| like.rank().upload(values, &[time, 1, size]);
        Ok([like.replicated(table(&cosines)?), like.replicated(table(&sines)?)])
    }
}

fn rotated(heads: &Tensor, [cosines, sines]: &[Tensor; 2]) -> Result<Tensor> {
    let (wide, half) = (heads.to(DType::F32)?.resolved()?, heads.shape()[3] / 2);
    let swapped =
        Tensor::cat(&[&wide.narrow(3, half as isize, half)?, &wide.narrow(3, 0, half)?], 3)?;
    wide.mul(cosines)?.add(&swapped.mul(sines)?)?.to(heads.dtype())
}

impl Module for GroupedQueryAttention {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let Self { heads, kv_heads, .. } = *self;
        let is_grouped = heads > 0 && heads.is_multiple_of(kv_heads);
        let (batch, time, size) = match *input.shape() {
            [batch, time, width] if is_grouped && width.is_multiple_of(2 * heads) => {
                (batch, time, width / heads)
            }
            _ => {
                let reason = format!(
                    "expected [batch, time, width] for {heads} heads of even width in {kv_heads} groups"
                );
                return Err(input.invalid("attention", reason));
            }
        };
        let (input, rotation) = (&self.query.gather(input)?, self.rotation(input, time, size)?);
        let project = |layer: &Linear, part, heads| {
            layer.forward(input)?.shown(part)?.reshape_to(&[batch, time, heads, size])
        };
        let repeated = |shared: Tensor| {
            let grouped = shared.transpose(1, 2)?.unsqueeze(2)?;
            let all = grouped.expand_to(&[batch, kv_heads, heads / kv_heads, time, size])?;
            all.reshape_to(&[batch, heads, time, size])
        };
        let query = rotated(&project(&self.query, "query", heads)?, &rotation)?.transpose(1, 2)?;
        let key = repeated(rotated(&project(&self.key, "key", kv_heads)?, &rotation)?)?;
        let value = repeated(project(&self.value, "value", kv_heads)?)?;
        let attended = query.attention(&key, &value, true)?.transpose(1, 2)?;
        self.output.forward(&attended.reshape_to(input.shape())?.shown("attended")?)
    }

    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        let layers: [&dyn Module; 4] = [&self.query, &self.key, &self.value, &self.output];
        prefixed(["query", "key", "value", "output"].into_iter().zip(layers))
    }
}

/// `x + attention(norm1(x))`, then `x + down(silu(gate(n)) * up(n))` for `n = norm2(x)`.
#[non_exhaustive]
pub struct LlamaBlock {
    /// Normalizes the attention's input.
    pub norm1: RmsNorm,
    /// The self-attention layer.
    pub attention: GroupedQueryAttention,
    /// Normalizes the MLP's input.
    pub norm2: RmsNorm,
    /// The MLP's first layer, which goes through SiLU.
    pub gate: Linear,
    /// The MLP's first layer, which does not.
    pub up: Linear,
    /// The MLP's second layer.
    pub down: Linear,
}

impl LlamaBlock {
    /// A block without biases, with an MLP of `hidden` units, and with this `eps` in its norms.
    pub fn new(width: usize, heads: usize, kv_heads: usize, hidden: usize, eps: f64) -> Self {
        Self {
            norm1: RmsNorm::new(width, eps),
            attention: GroupedQueryAttention::new(width, heads, kv_heads),
            norm2: RmsNorm::new(width, eps),
            gate: Linear::new(width, hidden).without_bias(),
            up: Linear::new(width, hidden).without_bias(),
            down: Linear::new(hidden, width).without_bias(),
        }
    }

    /// Shards the heads and the hidden units across the ranks of `axis`.
    pub fn parallelize(self, mesh: &Mesh, axis: &str) -> Result<Self> {
        Ok(Self {
            attention: self.attention.parallelize(mesh, axis)?,
            gate: self.gate.colwise(mesh, axis)?,
            up: self.up.colwise(mesh, axis)?,
            down: self.down.rowwise(mesh, axis)?,
            ..self
        })
    }

    /// Splits the norms and the residuals of a parallelized block along the sequence, over the same `axis`.
    pub fn sequence_parallel(mut self, mesh: &Mesh, axis: &str) -> Result<Self> {
        self.attention.output = self.attention.output.sequence_parallel();
        Ok(Self {
            norm1: self.norm1.sequence_parallel(mesh, axis)?,
            norm2: self.norm2.sequence_parallel(mesh, axis)?,
            down: self.down.sequence_parallel(),
            ..self
        })
    }
}

impl Module for LlamaBlock {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let input = &self.norm1.scatter(input)?;
        let attended = self.attention.forward(&self.norm1.forward(input)?.shown("norm1")?)?;
        let residual = input.add(&attended)?.shown("residual")?;
        let normal = self.up.gather(&self.norm2.forward(&residual)?.shown("norm2")?)?;
        let gate = self.gate.activated(&normal, Activation::Silu)?;
        let hidden = gate.mul(&self.up.forward(&normal)?.resolved()?)?.shown("hidden")?;
        residual.add(&self.down.forward(&hidden)?)
    }

    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        let layers: [&dyn Module; 6] =
            [&self.norm1, &self.attention, &self.norm2, &self.gate, &self.up, &self.down];
        prefixed(["norm1", "attention", "norm2", "gate", "up", "down"].into_iter().zip(layers))
    }
}
