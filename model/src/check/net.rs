//! The metadata of nets, optimizers and checkpoints.

use std::collections::BTreeSet;
use std::ops::Range;

use super::TensorInfo;
use crate::diagnostic::{Result, problem, require};
use crate::limits::{MAX_LAYERS, MAX_NET_ELEMENTS};
use crate::ops::infer::Meta;
use crate::shape::{numel, within_limits};
use crate::{DType, Instruction, Layer, Mesh, ParameterSpec};

/// Identifies a net within one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NetId(pub(super) u64);

/// A `Sequential`. It is called a net, since "model" means this crate.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Net {
    /// The layers, after `repeat`.
    pub layers: Vec<Layer>,
    /// The parameters of all layers, in order. A tied parameter keeps its index.
    pub parameters: Vec<Parameter>,
    /// The mesh axis given to `parallelize`.
    pub parallel_axis: Option<usize>,
    /// The options given to `fully_shard`.
    pub fsdp: Option<Fsdp>,
    /// The layers that are FSDP groups of their own, in order.
    pub grouped: Vec<usize>,
    /// The layers under activation checkpointing, in order.
    pub recomputed: Vec<usize>,
    /// Whether sequence parallelism is on, which shards the sequence between tensor-parallel layers.
    pub is_sequence_parallel: bool,
    /// Whether a forward, an optimizer or a checkpoint has used the net, after which its structure is fixed.
    pub(crate) in_use: bool,
    /// Counts optimizer steps and loads, each of which makes the graphs of earlier forwards stale.
    pub(crate) version: u64,
}

/// One float32 parameter of a net.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parameter {
    /// The position of the parameter's layer.
    pub layer: usize,
    /// The parameter's name and shape.
    pub spec: ParameterSpec,
    /// The parameter that replaces this one after a `tie`. The fields below then apply only to that one.
    pub tied_to: Option<usize>,
    /// Whether the parameter is frozen, and so gets no gradient.
    pub frozen: bool,
    /// The dimension that `parallelize` shards.
    pub parallel_dim: Option<usize>,
    /// Whether the parameter has a synchronized gradient.
    pub has_grad: bool,
    /// Whether the parameter has a gradient that FSDP has yet to reduce-scatter, or HSDP to all-reduce.
    pub has_unsynchronized_grad: bool,
    /// Whether an unsynchronized gradient awaits the reduce-scatter, and whether one awaits only the all-reduce.
    pub(crate) awaits_scatter: bool,
    pub(crate) awaits_all_reduce: bool,
}

/// The options of `fully_shard`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Fsdp {
    /// The mesh axis over which parameters are sharded.
    pub shard_axis: usize,
    /// The mesh axis of HSDP's replicas.
    pub replicate_axis: Option<usize>,
    /// Whether each layer is its own FSDP group.
    pub per_layer: bool,
    /// Whether gathered parameters are freed after the forward. `None` means yes for layers and no for the root.
    pub reshard_after_forward: Option<bool>,
    /// The dtype in which parameters are gathered and used.
    pub param_dtype: Option<DType>,
    /// The dtype in which gradients are reduced.
    pub reduce_dtype: DType,
    /// The factor by which the gradients of the global loss are divided.
    pub divide_factor: Option<f64>,
}

/// An optimizer's algorithm and its hyperparameters.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "the fields are the keywords of the ops")]
pub enum OptimizerKind {
    Sgd { momentum: f64, weight_decay: f64 },
    AdamW { betas: (f64, f64), eps: f64, weight_decay: f64 },
}

impl OptimizerKind {
    /// The number of state tensors for each parameter: none, the momentum, or the two moments.
    pub(crate) fn state_tensors(self) -> usize {
        match self {
            Self::Sgd { momentum, .. } => usize::from(momentum != 0.0),
            Self::AdamW { .. } => 2,
        }
    }
}

/// An optimizer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Optimizer {
    /// The net that the optimizer trains.
    pub net: NetId,
    /// The algorithm and its hyperparameters.
    pub kind: OptimizerKind,
    /// The current learning rate.
    pub lr: f64,
    /// The step count of each parameter. A parameter has no optimizer state until its first step.
    pub steps: Vec<u64>,
}

#[derive(Clone, Debug)]
pub(crate) struct Checkpoint {
    pub layers: Vec<Layer>,
    pub ties: Vec<Option<usize>>,
    pub optimizer: Option<Optimizer>,
}

impl Net {
    pub(crate) fn new(instruction: &Instruction) -> Result<Self> {
        let layers: Vec<Layer> = instruction.layers().take(MAX_LAYERS + 1).copied().collect();
        require!(!layers.is_empty(), Argument, "a net needs at least one layer");
        require!(layers.len() <= MAX_LAYERS, Limit, "a net has at most {MAX_LAYERS} layers");
        let parameter = |layer, spec| Parameter {
            layer,
            spec,
            tied_to: None,
            frozen: false,
            parallel_dim: None,
            has_grad: false,
            has_unsynchronized_grad: false,
            awaits_scatter: false,
            awaits_all_reduce: false,
        };
        let mut parameters = Vec::new();
        for (position, layer) in layers.iter().enumerate() {
            parameters.extend(layer.parameters().into_iter().map(|spec| parameter(position, spec)));
        }
        let net = Self {
            layers,
            parameters,
            parallel_axis: None,
            fsdp: None,
            grouped: Vec::new(),
            recomputed: Vec::new(),
            is_sequence_parallel: false,
            in_use: false,
            version: 0,
        };
        let elements = net.elements();
        require!(
            elements <= MAX_NET_ELEMENTS,
            Limit,
            "{elements} weights are over the limit of {MAX_NET_ELEMENTS}"
        );
        Ok(Self { recomputed: net.positions(instruction.ints("recompute"))?, ..net })
    }

    /// Whether this backward leaves the net's gradients unsynchronized.
    pub(crate) fn defers(&self, backward: &Instruction) -> bool {
        self.fsdp.is_some_and(|fsdp| {
            !backward.flag("sync")
                || (fsdp.replicate_axis.is_some() && !backward.flag("all_reduce"))
        })
    }

    /// The indices of a layer's parameters, before ties.
    pub fn declared_by(&self, layer: usize) -> Range<usize> {
        let start = |layer| self.parameters.partition_point(|parameter| parameter.layer < layer);
        start(layer)..start(layer + 1)
    }

    /// The indices of the parameters that a layer uses, after ties.
    pub(crate) fn used_by(&self, layer: usize) -> impl Iterator<Item = usize> {
        self.declared_by(layer).map(|index| self.parameters[index].tied_to.unwrap_or(index))
    }

    /// Each parameter that is not tied to another, with its index.
    pub fn distinct(&self) -> impl Iterator<Item = (usize, &Parameter)> {
        self.parameters.iter().enumerate().filter(|(_, parameter)| parameter.tied_to.is_none())
    }

    /// Whether a parameter takes part in a tie, on either side.
    pub fn is_tied(&self, index: usize) -> bool {
        self.parameters[index].tied_to.is_some()
            || self.parameters.iter().any(|other| other.tied_to == Some(index))
    }

    /// The dtype in which the net's layers compute.
    pub fn compute_dtype(&self) -> DType {
        self.fsdp.and_then(|fsdp| fsdp.param_dtype).unwrap_or(DType::Float32)
    }

    /// The number of ranks over which FSDP shards the parameters, or 1 without FSDP.
    pub(crate) fn shard_ranks(&self, mesh: &Mesh) -> usize {
        self.fsdp.map_or(1, |fsdp| mesh.axes[fsdp.shard_axis].size)
    }

    /// The number of elements in all parameters, with tied ones counted each time.
    pub(crate) fn elements(&self) -> usize {
        self.parameters.iter().map(|parameter| numel(&parameter.spec.shape)).sum()
    }

    /// Whether a layer uses a parameter that takes a gradient.
    pub(crate) fn trains(&self, layer: usize) -> bool {
        self.used_by(layer).any(|index| !self.parameters[index].frozen)
    }

    pub(super) fn ties(&self) -> Vec<Option<usize>> {
        self.parameters.iter().map(|parameter| parameter.tied_to).collect()
    }

    pub(super) fn position(&self, written: i64) -> Result<usize> {
        let count = self.layers.len();
        let position = usize::try_from(written).ok().filter(|&position| position < count);
        position.ok_or_else(|| {
            problem!(Argument, "there is no layer {written}; positions run from 0 to {}", count - 1)
        })
    }

    /// Checks layer positions, and returns them sorted and without repeats.
    pub(super) fn positions(&self, written: &[i64]) -> Result<Vec<usize>> {
        let positions: BTreeSet<_> =
            written.iter().map(|&layer| self.position(layer)).collect::<Result<_>>()?;
        Ok(positions.into_iter().collect())
    }

    pub(crate) fn layers_except(&self, skip: &[i64]) -> Result<Vec<usize>> {
        let mut runs = vec![true; self.layers.len()];
        for &written in skip {
            runs[self.position(written)?] = false;
        }
        require!(runs.contains(&true), Language, "`skip` cannot list every layer");
        Ok((0..runs.len()).filter(|&layer| runs[layer]).collect())
    }

    pub(super) fn require_synchronized(&self) -> Result<()> {
        let waiting = self.parameters.iter().any(|parameter| parameter.has_unsynchronized_grad);
        require!(
            !waiting,
            Language,
            "gradients are not synchronized: the last backward had sync=False or all_reduce=False"
        );
        Ok(())
    }

    /// The shape and dtype of the output when `input` passes through the given layers.
    pub(super) fn output(&self, layers: &[usize], input: &TensorInfo) -> Result<Meta> {
        let mut meta = Meta { shape: input.shape.clone(), dtype: input.dtype };
        if let Some(dtype) =
            self.fsdp.and_then(|fsdp| fsdp.param_dtype).filter(|_| input.dtype.is_float())
        {
            meta.dtype = dtype;
        }
        for &layer in layers {
            self.pass_through(layer, &mut meta)
                .map_err(|error| error.within(&format!("layer {layer}"), None))?;
        }
        Ok(meta)
    }

    fn pass_through(&self, layer: usize, Meta { shape, dtype }: &mut Meta) -> Result<()> {
        let (inputs, outputs) = match self.layers[layer] {
            Layer::Embedding { dim, .. } => {
                require!(*dtype == DType::Int64, DType, "indices must be int64, not {dtype}");
                shape.push(dim);
                *dtype = self.compute_dtype();
                return within_limits(shape);
            }
            Layer::Gelu { .. } | Layer::Relu | Layer::Silu | Layer::Tanh | Layer::Sigmoid => {
                require!(dtype.is_float(), Language, "the input must be floating, not {dtype}");
                return Ok(());
            }
            Layer::Linear { inputs, outputs, .. } => (inputs, outputs),
            Layer::LayerNorm { dim, .. } | Layer::RmsNorm { dim, .. } => (dim, dim),
            Layer::CausalSelfAttention { dim, heads } => attention_sizes(shape, dim, heads, dim)?,
            Layer::TransformerBlock { dim, heads, hidden }
            | Layer::LlamaBlock { dim, heads, hidden, .. } => {
                attention_sizes(shape, dim, heads, hidden)?
            }
        };
        require!(
            shape.last() == Some(&inputs),
            Shape,
            "the input must end in {inputs}, not {shape:?}"
        );
        require!(
            *dtype == self.compute_dtype(),
            Language,
            "the input must be {}, not {dtype}",
            self.compute_dtype()
        );
        shape.pop();
        shape.push(outputs);
        within_limits(shape)
    }
}

fn attention_sizes(
    shape: &[usize],
    dim: usize,
    heads: usize,
    hidden: usize,
) -> Result<(usize, usize)> {
    let &[batch, time @ (1..), _] = shape else {
        return Err(problem!(
            Language,
            "the input must be [batch, time, {dim}] with time >= 1, not {shape:?}"
        ));
    };
    within_limits(&[batch, heads, time, time])?;
    within_limits(&[batch, time, hidden])?;
    Ok((dim, dim))
}
