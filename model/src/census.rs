//! An upper bound on a rank's *census*: its count of live specs, autograd nodes and buffers between statements.
//! A runtime that exceeds the bound is leaking. `docs/model.md` derives each term.

use std::iter::Sum;
use std::ops::{Add, Sub};

use crate::check::graph::{History, Node};
use crate::ops::infer::Call;
use crate::shape::{broadcast, numel};
use crate::{
    Checker, DType, Family, Layer, Net, Op, Optimizer, OptimizerKind, Parameter, Role,
    RuntimeLimits, TensorInfo,
};

const DEFAULT_CACHE_ENTRIES: usize = 1024;
const DEFAULT_POOL_BUFFERS: usize = 1 << 16;
/// The most tensor inputs of any primitive other than `cat` and `stack`. Fused AdamW has that many.
pub(crate) const PRIMITIVE_INPUTS: usize = 5;
/// How many primitives a runtime may use for a simple op with its casts, and for a composite op such as softmax.
const SIMPLE: usize = 4;
const COMPOSED: usize = 40;
/// How many tensors an autograd node may save, and how many inputs it may refer to.
const SAVED: usize = 3;
const INPUTS: usize = 3;
const NODES_PER_FSDP_CALL: usize = 3;
const FLOAT32_BYTES: usize = 4;
/// The model's own tape holds about one element for this many bytes of the runtime's autograd graph.
const GRAPH_BYTES_PER_ELEMENT: usize = 64;

/// The most that any one rank may hold, and the least that the ranks must report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CensusBound {
    /// Live specs. A spec is a tensor's layout and shape, like PyTorch's `DTensorSpec`.
    pub specs: usize,
    /// References to specs.
    pub spec_references: usize,
    /// Entries of the sharding propagation cache.
    pub cache_entries: usize,
    /// Autograd nodes.
    pub autograd_nodes: usize,
    /// Buffers that are not in the pool.
    pub buffers_in_use: usize,
    /// The total size of the buffers in use.
    pub bytes_in_use: usize,
    /// Buffers in the pool.
    pub buffers_pooled: usize,
    /// The total size of the pooled buffers, if the program limits it.
    pub bytes_pooled: Option<usize>,
    /// Whether a distributed tensor is live, so that there must be at least one spec.
    pub needs_spec: bool,
    /// Whether a non-empty tensor is live, so that some rank must have a buffer.
    pub needs_buffer: bool,
    references_per_entry: usize,
}

impl CensusBound {
    /// The tighter bound for a rank whose cache holds only `entries` entries.
    #[must_use]
    pub fn given_cache_entries(self, entries: usize) -> Self {
        let unused = self.cache_entries.saturating_sub(entries);
        let spec_references =
            self.spec_references.saturating_sub(unused.saturating_mul(self.references_per_entry));
        Self {
            specs: spec_references,
            spec_references,
            cache_entries: self.cache_entries - unused,
            ..self
        }
    }
}

/// The resources that one tensor, autograd node, net or optimizer may keep alive in the runtime.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Footprint {
    references: usize,
    nodes: usize,
    buffers: usize,
    bytes: usize,
    /// Roughly how many elements the model itself holds for the tensor or node.
    pub model_elements: usize,
}

impl Footprint {
    const NODE: Self = Self { references: 0, nodes: 1, buffers: 0, bytes: 0, model_elements: 0 };
    const LEAF: Self = Self { references: 1, ..Self::NODE };

    /// A buffer is rounded up by at most a sixteenth, and to at least 64 bytes.
    fn buffer(bytes: usize) -> Self {
        Self { buffers: 1, bytes: (bytes + bytes.div_ceil(16)).max(64), ..Self::default() }
    }

    fn tensor(bytes: usize) -> Self {
        Self { references: 1, ..Self::buffer(bytes) }
    }

    /// The autograd nodes of `count` primitives, none of which saves a tensor larger than `bytes`.
    fn primitives(count: usize, bytes: usize) -> Self {
        let buffers = count * SAVED;
        Self {
            references: buffers + count * INPUTS,
            nodes: count,
            buffers,
            bytes: buffers * Self::buffer(bytes).bytes,
            model_elements: 0,
        }
    }

    pub fn of_tensor(info: &TensorInfo) -> Self {
        let kind = match info.role {
            Role::Number => return Self::default(),
            Role::Plain => Self::buffer,
            Role::Distributed | Role::Local => Self::tensor,
        };
        let model_elements = numel(&info.shape) * (1 + usize::from(info.is_leaf));
        Self { model_elements, ..kind(info.buffer_bytes) }
    }

    pub fn of_node(node: &Node) -> Self {
        match node {
            Node::Leaf { gradient_bytes: None } => Self::LEAF,
            Node::Leaf { gradient_bytes: Some(bytes) } => Self::LEAF + Self::tensor(*bytes),
            Node::Live(History { footprint, .. }) => {
                let recorded = footprint.bytes / GRAPH_BYTES_PER_ELEMENT;
                Self { model_elements: footprint.model_elements + recorded, ..*footprint }
            }
            Node::Freed { .. } => Self::NODE,
        }
    }

    fn combine(self, other: Self, by: impl Fn(usize, usize) -> usize) -> Self {
        Self {
            references: by(self.references, other.references),
            nodes: by(self.nodes, other.nodes),
            buffers: by(self.buffers, other.buffers),
            bytes: by(self.bytes, other.bytes),
            model_elements: by(self.model_elements, other.model_elements),
        }
    }
}

impl Add for Footprint {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, Add::add)
    }
}

impl Sub for Footprint {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, Sub::sub)
    }
}

impl Sum for Footprint {
    fn sum<I: Iterator<Item = Self>>(footprints: I) -> Self {
        footprints.fold(Self::default(), Add::add)
    }
}

/// The size of the largest buffer that an op touches on one rank, allowing for int64 intermediates.
pub(crate) fn largest_buffer(call: &Call<'_>, result: &TensorInfo) -> usize {
    let bytes = |tensor: &TensorInfo| {
        tensor.buffer_bytes.max(numel(&tensor.shape) * DType::Int64.size_bytes())
    };
    let operands = call.tensors().chain([result]).map(bytes);
    operands.fold(inner_elements(call, result) * FLOAT32_BYTES, usize::max)
}

/// The elements of an intermediate result that may be larger than the op's operands and result.
pub(crate) fn inner_elements(call: &Call<'_>, result: &TensorInfo) -> usize {
    let leading =
        |shape: &[usize], without: usize| numel(&shape[..shape.len().saturating_sub(without)]);
    let trailing = |shape: &[usize]| numel(&shape[shape.len().saturating_sub(2)..]);
    match call.op {
        Op::Attention => {
            leading(&result.shape, 1) * call.info("key").shape.iter().rev().nth(1).unwrap_or(&1)
        }
        Op::Matmul => {
            leading(&result.shape, 2)
                * call.tensors().map(|each| trailing(&each.shape)).max().unwrap_or(0)
        }
        Op::MseLoss | Op::L1Loss | Op::Allclose => {
            broadcast(&call.input().shape, &call.info(call.second()).shape)
                .map_or(0, |shape| numel(&shape))
        }
        _ => 0,
    }
}

/// What the autograd graph of one op holds until its backward.
pub(crate) fn of_op(call: &Call<'_>, largest_bytes: usize) -> Footprint {
    let count = match (call.op, call.op.family()) {
        (Op::Cat | Op::Stack, _) => 2 * call.names("tensors").len() + 1,
        (Op::Sum | Op::Cumsum | Op::Embedding, _) => SIMPLE,
        (Op::Softplus | Op::Slice, _) | (_, Family::Reduction | Family::Neural) => COMPOSED,
        (Op::AddInPlace | Op::MulInPlace | Op::ClampInPlace | Op::Fill | Op::Copy, _) => SIMPLE,
        (_, Family::InPlace) => 3 * SIMPLE,
        _ => SIMPLE,
    };
    Footprint::primitives(count, largest_bytes)
}

/// What the autograd graph of one forward holds until its backward, including all-gathered parameters.
pub(crate) fn of_forward(
    checker: &Checker,
    net: &Net,
    layers: &[usize],
    input: &TensorInfo,
) -> Footprint {
    let linear = 2 * SIMPLE;
    let attention = 4 * (linear + 2 * SIMPLE) + COMPOSED;
    let mut shape = input.shape.clone();
    let mut total =
        Footprint::primitives(SIMPLE, input.buffer_bytes.max(numel(&shape) * FLOAT32_BYTES));
    for &layer in layers {
        let (width, time) =
            (shape.last().copied().unwrap_or(1), shape.get(1).copied().unwrap_or(1));
        let rows = numel(&shape[..shape.len().saturating_sub(1)]);
        let input_bytes = rows * width * FLOAT32_BYTES;
        let (count, widest) = match net.layers[layer] {
            Layer::Linear { outputs, .. } => {
                shape.pop();
                shape.push(outputs);
                (linear, outputs)
            }
            Layer::Embedding { dim, .. } => {
                shape.push(dim);
                (SIMPLE, width * dim.max(2))
            }
            Layer::LayerNorm { .. } | Layer::RmsNorm { .. } => (COMPOSED, width),
            Layer::LlamaBlock { heads, hidden, .. } => {
                (attention + 3 * COMPOSED + 3 * linear + 4 * SIMPLE, hidden.max(heads * time))
            }
            Layer::CausalSelfAttention { heads, .. } => (attention, heads * time),
            Layer::TransformerBlock { heads, hidden, .. } => {
                (attention + 2 * COMPOSED + 2 * linear + 3 * SIMPLE, hidden.max(heads * time))
            }
            _ => (SIMPLE, width),
        };
        // A norm saves its float32 weight, and rotary positions their tables, even if the input has no rows.
        let least = match net.layers[layer] {
            Layer::LayerNorm { .. } | Layer::RmsNorm { .. } | Layer::TransformerBlock { .. } => {
                width
            }
            Layer::LlamaBlock { .. } => width * time,
            _ => 0,
        };
        let elements = (rows * width.max(widest)).max(least);
        let graph = Footprint::primitives(count, elements * FLOAT32_BYTES);
        total = total
            + if net.recomputed.binary_search(&layer).is_ok() {
                // A checkpointed layer is one node, which holds the input and each parameter, and has an edge to each.
                let references = 2 * net.declared_by(layer).len() + 1;
                let kept = Footprint::tensor(input_bytes.max(input.buffer_bytes));
                Footprint {
                    references,
                    model_elements: graph.bytes / GRAPH_BYTES_PER_ELEMENT,
                    ..Footprint::NODE
                } + kept
            } else {
                graph
            };
    }
    let is_grouped = |layer: &&usize| net.grouped.binary_search(layer).is_ok();
    let calls = net.fsdp.map_or(0, |_| 1 + layers.iter().filter(is_grouped).count());
    total = total
        + Footprint {
            nodes: calls * NODES_PER_FSDP_CALL,
            references: calls * NODES_PER_FSDP_CALL,
            ..Footprint::default()
        };
    // Without an all-gather or a cast, the graph holds the weights themselves, even after a step replaces them.
    if net.shard_ranks(checker.mesh()) == 1 && net.compute_dtype() == DType::Float32 {
        let used = layers.iter().flat_map(|&layer| net.used_by(layer));
        let weight =
            |index| Footprint::buffer(FLOAT32_BYTES * padded_elements(checker, net, index));
        total = total + used.map(weight).sum();
    }
    for group in net.groups_called(layers) {
        let gathered = |&index: &usize| {
            let bytes = padded_elements(checker, net, index) * net.compute_dtype().size_bytes();
            let handle = Footprint { references: 1 + INPUTS, ..Footprint::NODE };
            if group.reshards { handle } else { handle + Footprint::buffer(bytes) }
        };
        total = total + group.parameters.iter().map(gathered).sum();
    }
    total
}

/// The elements of a gathered parameter with its padding, on the rank that has the most.
fn padded_elements(checker: &Checker, net: &Net, index: usize) -> usize {
    net.shard_elements(checker.mesh(), index, 0) * net.shard_ranks(checker.mesh())
}

impl Checker {
    /// The most that one rank of a runtime with these limits may hold now, whatever placements it chose.
    pub fn census_bound(&self, limits: &RuntimeLimits) -> CensusBound {
        let optimizers =
            self.names.nets_and_optimizers().filter_map(|(name, _)| self.optimizer(name));
        let named = self.names.tensor_footprint();
        let held = named
            + self.graph.footprint()
            + optimizers.map(|optimizer| self.optimizer_footprint(optimizer)).sum()
            + self.nets.values().map(|net| self.net_footprint(net)).sum();
        let cache_entries =
            limits.cache_entries.unwrap_or(DEFAULT_CACHE_ENTRIES).min(u32::MAX as usize);
        let references_per_entry = 2 * self.widest_primitive + 1;
        let spec_references = held.references + cache_entries * references_per_entry;
        CensusBound {
            specs: spec_references,
            spec_references,
            cache_entries,
            autograd_nodes: held.nodes,
            buffers_in_use: held.buffers,
            bytes_in_use: held.bytes,
            buffers_pooled: limits.pool_buffers.unwrap_or(DEFAULT_POOL_BUFFERS),
            bytes_pooled: limits.pool_bytes,
            needs_spec: named.references > 0,
            needs_buffer: named.model_elements > 0,
            references_per_entry,
        }
    }

    /// The footprint of a gradient or a moment: a shard under FSDP, and otherwise up to the full parameter.
    fn like_parameter(&self, net: &Net, index: usize) -> Footprint {
        let whole = numel(&net.parameters[index].spec.shape);
        Footprint::tensor(
            FLOAT32_BYTES
                * if net.fsdp.is_some() {
                    net.shard_elements(self.mesh(), index, 0)
                } else {
                    whole
                },
        )
    }

    fn net_footprint(&self, net: &Net) -> Footprint {
        let footprint = |(index, parameter): (usize, &Parameter)| {
            let mut footprint = Footprint::LEAF
                + Footprint::tensor(FLOAT32_BYTES * net.shard_elements(self.mesh(), index, 0));
            if parameter.has_grad {
                footprint = footprint + self.like_parameter(net, index);
            }
            if parameter.awaits_all_reduce {
                footprint = footprint + self.like_parameter(net, index);
            }
            if parameter.awaits_scatter {
                let elements = numel(&parameter.spec.shape).max(padded_elements(self, net, index));
                footprint = footprint + Footprint::tensor(FLOAT32_BYTES * elements);
            }
            footprint
        };
        net.distinct().map(footprint).sum()
    }

    fn optimizer_footprint(&self, optimizer: &Optimizer) -> Footprint {
        let net = &self.nets[&optimizer.net];
        let counter = if matches!(optimizer.kind, OptimizerKind::AdamW { .. }) {
            Footprint::buffer(0)
        } else {
            Footprint::default()
        };
        let state = |index| {
            counter
                + std::iter::repeat_n(
                    self.like_parameter(net, index),
                    optimizer.kind.state_tensors(),
                )
                .sum()
        };
        (0..optimizer.steps.len()).filter(|&index| optimizer.steps[index] > 0).map(state).sum()
    }
}
