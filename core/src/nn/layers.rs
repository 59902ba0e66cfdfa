//! Layers that are one op each.

use super::{Init, Module, Parameter, weight_and_bias};
use crate::{Gelu, Result, Tensor};

/// A table with a row for each index.
#[non_exhaustive]
pub struct Embedding {
    /// `[rows, width]`.
    pub weight: Parameter,
}

impl Embedding {
    /// A table of standard normal values.
    pub fn new(rows: usize, width: usize) -> Self {
        Self { weight: Parameter::new(&[rows, width], Init::normal(1.0)) }
    }
}

impl Module for Embedding {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.embedding(&self.weight.tensor(input)?)
    }

    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        weight_and_bias(&self.weight, None)
    }
}

/// [`Tensor::layer_norm`] over the last dimensions, which have the weight's shape.
#[non_exhaustive]
pub struct LayerNorm {
    /// The scale.
    pub weight: Parameter,
    /// The shift.
    pub bias: Option<Parameter>,
    /// What is added to the variance.
    pub eps: f64,
}

impl LayerNorm {
    /// A layer over the last dimension, with scale 1, shift 0 and an `eps` of 1e-5.
    pub fn new(width: usize) -> Self {
        let constant = |value| Parameter::new(&[width], Init::constant(value));
        Self { weight: constant(1.0), bias: Some(constant(0.0)), eps: 1e-5 }
    }
}

impl Module for LayerNorm {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let weight = self.weight.tensor(input)?;
        let bias = self.bias.as_ref().map(|bias| bias.tensor(input)).transpose()?;
        input.layer_norm(weight.shape(), Some(&weight), bias.as_ref(), self.eps)
    }

    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        weight_and_bias(&self.weight, self.bias.as_ref())
    }
}

/// A pointwise function as a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// [`Tensor::relu`].
    Relu,
    /// [`Tensor::gelu`].
    Gelu(Gelu),
    /// [`Tensor::silu`].
    Silu,
    /// [`Tensor::tanh`].
    Tanh,
    /// [`Tensor::sigmoid`].
    Sigmoid,
}

impl Module for Activation {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        match self {
            Self::Relu => input.relu(),
            Self::Gelu(form) => input.gelu(*form),
            Self::Silu => input.silu(),
            Self::Tanh => input.tanh(),
            Self::Sigmoid => input.sigmoid(),
        }
    }

    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        Vec::new()
    }
}
