//! The layers of a decoder such as GPT-2. Inputs and outputs are `[batch, time, width]`.

use super::{Activation, LayerNorm, Linear, Module, Parameter, prefixed};
use crate::{Gelu, Mesh, Result, Tensor};

/// Multi-head attention in which a position sees no later one.
#[non_exhaustive]
pub struct CausalSelfAttention {
    /// Projects the input to queries.
    pub query: Linear,
    /// Projects the input to keys.
    pub key: Linear,
    /// Projects the input to values.
    pub value: Linear,
    /// Projects the joined heads to the output.
    pub output: Linear,
    /// The number of heads, which must divide the width.
    pub heads: usize,
}

impl CausalSelfAttention {
    /// A layer whose four projections have a bias.
    pub fn new(width: usize, heads: usize) -> Self {
        let [query, key, value, output] = std::array::from_fn(|_| Linear::new(width, width));
        Self { query, key, value, output, heads }
    }

    /// Shards the heads across the ranks of `axis`. If they do not divide evenly, the ranks gather
    /// them for the attention itself.
    pub fn parallelize(self, mesh: &Mesh, axis: &str) -> Result<Self> {
        Ok(Self {
            query: self.query.colwise(mesh, axis)?,
            key: self.key.colwise(mesh, axis)?,
            value: self.value.colwise(mesh, axis)?,
            output: self.output.rowwise(mesh, axis)?,
            heads: self.heads,
        })
    }

    /// Makes a parallelized layer return its result sharded along the sequence.
    #[must_use]
    pub fn sequence_parallel(self) -> Self {
        Self { output: self.output.sequence_parallel(), ..self }
    }
}

impl Module for CausalSelfAttention {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let heads = self.heads;
        let split = match *input.shape() {
            [batch, time, width] if heads > 0 && width % heads == 0 => {
                [batch, time, heads, width / heads]
            }
            _ => {
                return Err(input.invalid(
                    "attention",
                    format!("expected [batch, time, width] for {heads} heads"),
                ));
            }
        };
        let input = &self.query.gather(input)?;
        let project = |layer: &Linear, part| {
            layer.forward(input)?.shown(part)?.reshape_to(&split)?.transpose(1, 2)
        };
        let (query, key) = (project(&self.query, "query")?, project(&self.key, "key")?);
        let attended = query.attention(&key, &project(&self.value, "value")?, true)?;
        self.output
            .forward(&attended.transpose(1, 2)?.reshape_to(input.shape())?.shown("attended")?)
    }

    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        let layers: [&dyn Module; 4] = [&self.query, &self.key, &self.value, &self.output];
        prefixed(["query", "key", "value", "output"].into_iter().zip(layers))
    }
}

/// `x + attention(norm1(x))`, then `x + down(activation(up(norm2(x))))`.
#[non_exhaustive]
pub struct TransformerBlock {
    /// Normalizes the attention's input.
    pub norm1: LayerNorm,
    /// The self-attention layer.
    pub attention: CausalSelfAttention,
    /// Normalizes the MLP's input.
    pub norm2: LayerNorm,
    /// The MLP's first layer.
    pub up: Linear,
    /// The MLP's nonlinearity.
    pub activation: Activation,
    /// The MLP's second layer.
    pub down: Linear,
}

impl TransformerBlock {
    /// A block with exact GELU and an MLP of `hidden` units.
    pub fn new(width: usize, heads: usize, hidden: usize) -> Self {
        Self {
            norm1: LayerNorm::new(width),
            attention: CausalSelfAttention::new(width, heads),
            norm2: LayerNorm::new(width),
            up: Linear::new(width, hidden),
            activation: Activation::Gelu(Gelu::Erf),
            down: Linear::new(hidden, width),
        }
    }

    /// Shards the heads and the hidden units across the ranks of `axis`.
    pub fn parallelize(self, mesh: &Mesh, axis: &str) -> Result<Self> {
        Ok(Self {
            attention: self.attention.parallelize(mesh, axis)?,
            up: self.up.colwise(mesh, axis)?,
            down: self.down.rowwise(mesh, axis)?,
            ..self
        })
    }

    /// Splits the norms and the residuals of a parallelized block along the sequence, over the same `axis`.
    pub fn sequence_parallel(self, mesh: &Mesh, axis: &str) -> Result<Self> {
        Ok(Self {
            norm1: self.norm1.sequence_parallel(mesh, axis)?,
            attention: self.attention.sequence_parallel(),
            norm2: self.norm2.sequence_parallel(mesh, axis)?,
            down: self.down.sequence_parallel(),
            ..self
        })
    }
}

impl Module for TransformerBlock {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let input = &self.norm1.scatter(input)?;
        let attended = self.attention.forward(&self.norm1.forward(input)?.shown("norm1")?)?;
        let residual = input.add(&attended)?.shown("residual")?;
        let normal = self.norm2.forward(&residual)?.shown("norm2")?;
        let hidden = self.up.activated(&normal, self.activation)?.shown("hidden")?;
        residual.add(&self.down.forward(&hidden)?)
    }

    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        let layers: [&dyn Module; 5] =
            [&self.norm1, &self.attention, &self.norm2, &self.up, &self.down];
        prefixed(["norm1", "attention", "norm2", "up", "down"].into_iter().zip(layers))
    }
}
