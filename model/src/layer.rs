//! The layers of a `Sequential`, and their parameters.

use crate::diagnostic::{Position, Result, problem, require};
use crate::limits::MAX_ELEMENTS;
use crate::ops::APPROXIMATE;
use crate::shape::within_limits;
use crate::{Kind, Number, Param, Value};

macro_rules! layer_kinds {
    ($($kind:ident($($param:expr),*): $doc:literal,)*) => {
        /// The class of a layer, such as `Linear`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum LayerKind {
            $(#[doc = $doc] $kind,)*
        }

        impl LayerKind {
            /// Every kind of layer.
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            /// The layer's name in programs.
            pub fn name(self) -> &'static str {
                match self { $(Self::$kind => stringify!($kind),)* }
            }

            /// A one-line description, for `docs/ops.md`.
            pub fn doc(self) -> &'static str {
                match self { $(Self::$kind => $doc,)* }
            }

            /// The parameters of the layer's constructor.
            pub fn params(self) -> &'static [Param] {
                match self { $(Self::$kind => const { &[$($param),*] },)* }
            }
        }
    };
}

const fn size(name: &'static str) -> Param {
    Param::new(name, Kind::Int)
}

layer_kinds! {
    Linear(size("in_features"), size("out_features"), Param::flag("bias", true)): "An affine map of the last dimension.",
    Embedding(size("num_embeddings"), size("embedding_dim")): "The rows of a table at int64 indices.",
    LayerNorm(Param::new("normalized_shape", Kind::Shape), Param::float("eps", 1e-5)):
        "Normalizes the last dimension, then scales and shifts it.",
    RMSNorm(Param::new("normalized_shape", Kind::Shape), Param::optional("eps", Kind::Number)):
        "`rms_norm` of the last dimension, with a weight.",
    GELU(APPROXIMATE): "`gelu` as a layer.",
    ReLU(): "`relu` as a layer.",
    SiLU(): "`silu` as a layer.",
    Tanh(): "`tanh` as a layer.",
    Sigmoid(): "`sigmoid` as a layer.",
    CausalSelfAttention(size("dim"), size("heads")):
        "Causal attention on `[batch, time, dim]`, with query, key, value and output projections.",
    TransformerBlock(size("dim"), size("heads"), size("hidden")):
        "`x + attention(norm1(x))`, then `x + down(gelu(up(norm2(x))))`.",
    LlamaBlock(
        size("dim"), size("heads"), size("kv_heads"), size("hidden"), Param::float("eps", 1e-5),
        Param::float("rope_theta", 1e4)
    ): "Likewise with RMSNorms, rotary positions, `kv_heads` shared key and value heads, `down(silu(gate(x)) * up(x))`, and no biases.",
}

/// A layer with its sizes, each at least 1. See [`LayerKind`] for what each does.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "the variants and their fields are those of `LayerKind`")]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Layer {
    Linear {
        inputs: usize,
        outputs: usize,
        bias: bool,
    },
    Embedding {
        rows: usize,
        dim: usize,
    },
    LayerNorm {
        dim: usize,
        eps: f64,
    },
    RmsNorm {
        dim: usize,
        eps: f64,
    },
    Gelu {
        tanh: bool,
    },
    Relu,
    Silu,
    Tanh,
    Sigmoid,
    CausalSelfAttention {
        dim: usize,
        heads: usize,
    },
    TransformerBlock {
        dim: usize,
        heads: usize,
        hidden: usize,
    },
    LlamaBlock {
        dim: usize,
        heads: usize,
        kv_heads: usize,
        hidden: usize,
        eps: f64,
        rope_theta: f64,
    },
}

/// One parameter of a layer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParameterSpec {
    /// The submodule that owns the parameter, such as `query` or `norm1`; empty for a simple layer.
    pub part: &'static str,
    /// `weight` or `bias`.
    pub name: &'static str,
    /// The parameter's global shape.
    pub shape: Vec<usize>,
}

impl Layer {
    pub(crate) fn new(kind: LayerKind, values: &[(Value, Position)]) -> Result<Self> {
        let size = |index: usize| {
            let (value, position) = &values[index];
            let size = match value {
                Value::Number(Number::Int(size)) => usize::try_from(*size).ok(),
                Value::Ints(sizes) if sizes.len() == 1 => usize::try_from(sizes[0]).ok(),
                _ => None,
            };
            let name = kind.params()[index].name;
            size.filter(|size| (1..=MAX_ELEMENTS).contains(size)).ok_or_else(|| {
                problem!(Argument, "`{name}` takes one size from 1 to {MAX_ELEMENTS}").at(*position)
            })
        };
        let number = |index: usize| {
            if let Value::Number(number) = values[index].0 { number.to_f64() } else { 0.0 }
        };
        let layer = match kind {
            LayerKind::Linear => {
                Self::Linear { inputs: size(0)?, outputs: size(1)?, bias: number(2) != 0.0 }
            }
            LayerKind::Embedding => Self::Embedding { rows: size(0)?, dim: size(1)? },
            LayerKind::LayerNorm => Self::LayerNorm { dim: size(0)?, eps: number(1) },
            LayerKind::RMSNorm => {
                let eps = if values[1].0 == Value::None { f32::EPSILON.into() } else { number(1) };
                Self::RmsNorm { dim: size(0)?, eps }
            }
            LayerKind::LlamaBlock => {
                let (dim, heads, kv_heads, rope_theta) = (size(0)?, size(1)?, size(2)?, number(5));
                require!(
                    dim % (2 * heads) == 0,
                    Argument,
                    "{heads} heads of even width do not make {dim}"
                );
                require!(
                    heads % kv_heads == 0,
                    Argument,
                    "{kv_heads} groups do not divide {heads} heads"
                );
                require!(
                    (1.0..1e30).contains(&rope_theta),
                    Argument,
                    "`rope_theta` must be finite, and 1 or more"
                );
                Self::LlamaBlock {
                    dim,
                    heads,
                    kv_heads,
                    hidden: size(3)?,
                    eps: number(4),
                    rope_theta,
                }
            }
            LayerKind::GELU => Self::Gelu { tanh: values[0].0 == Value::Str("tanh".into()) },
            LayerKind::ReLU => Self::Relu,
            LayerKind::SiLU => Self::Silu,
            LayerKind::Tanh => Self::Tanh,
            LayerKind::Sigmoid => Self::Sigmoid,
            LayerKind::CausalSelfAttention => {
                Self::CausalSelfAttention { dim: size(0)?, heads: size(1)? }
            }
            LayerKind::TransformerBlock => {
                Self::TransformerBlock { dim: size(0)?, heads: size(1)?, hidden: size(2)? }
            }
        };
        if let Self::CausalSelfAttention { dim, heads }
        | Self::TransformerBlock { dim, heads, .. } = layer
        {
            require!(dim % heads == 0, Argument, "{heads} heads do not divide a dim of {dim}");
        }
        layer.parameters().iter().try_for_each(|parameter| within_limits(&parameter.shape))?;
        Ok(layer)
    }

    /// The activations at which a deep net is checked, in order. All but `output` lie inside the layer.
    pub fn parts(&self) -> &'static [&'static str] {
        match self {
            Self::CausalSelfAttention { .. } => &["query", "key", "value", "attended", "output"],
            Self::TransformerBlock { .. } | Self::LlamaBlock { .. } => &[
                "norm1", "query", "key", "value", "attended", "residual", "norm2", "hidden",
                "output",
            ],
            _ => &["output"],
        }
    }

    /// The layer's parameters, in order.
    pub fn parameters(&self) -> Vec<ParameterSpec> {
        let affine = |part, weight: &[usize]| {
            let bias = ParameterSpec { part, name: "bias", shape: vec![weight[0]] };
            vec![ParameterSpec { part, name: "weight", shape: weight.to_vec() }, bias]
        };
        let weight =
            |part, shape: &[usize]| ParameterSpec { part, name: "weight", shape: shape.to_vec() };
        let attention = |dim| {
            ["query", "key", "value", "output"].map(|part| affine(part, &[dim, dim])).concat()
        };
        match *self {
            Self::Linear { inputs, outputs, bias: true } => affine("", &[outputs, inputs]),
            Self::Linear { inputs: dim, outputs: rows, bias: false }
            | Self::Embedding { rows, dim } => {
                vec![ParameterSpec { part: "", name: "weight", shape: vec![rows, dim] }]
            }
            Self::LayerNorm { dim, .. } => affine("", &[dim]),
            Self::RmsNorm { dim, .. } => vec![weight("", &[dim])],
            Self::LlamaBlock { dim, heads, kv_heads, hidden, .. } => {
                let shared = dim / heads * kv_heads;
                vec![
                    weight("norm1", &[dim]),
                    weight("query", &[dim, dim]),
                    weight("key", &[shared, dim]),
                    weight("value", &[shared, dim]),
                    weight("output", &[dim, dim]),
                    weight("norm2", &[dim]),
                    weight("gate", &[hidden, dim]),
                    weight("up", &[hidden, dim]),
                    weight("down", &[dim, hidden]),
                ]
            }
            Self::Gelu { .. } | Self::Relu | Self::Silu | Self::Tanh | Self::Sigmoid => Vec::new(),
            Self::CausalSelfAttention { dim, .. } => attention(dim),
            Self::TransformerBlock { dim, hidden, .. } => {
                let (up, down) = (affine("up", &[hidden, dim]), affine("down", &[dim, hidden]));
                [affine("norm1", &[dim]), attention(dim), affine("norm2", &[dim]), up, down]
                    .concat()
            }
        }
    }
}
