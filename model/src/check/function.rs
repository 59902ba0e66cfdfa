//! Checks instructions that return or change a tensor: views, in-place rules and autograd history.

use super::graph::{ForwardPass, History, Node};
use super::{Checker, Entity, Net, Role, Sharing, StorageId, TensorInfo, strides};
use crate::diagnostic::{Result, require};
use crate::limits::MAX_GRAPH_STEPS;
use crate::ops::infer::{Call, Meta};
use crate::ops::{Infer, Keeps};
use crate::shape::{numel, within_limits};
use crate::{DType, Family, Instruction, Layer, Op, Placement, census};

/// A tensor that is about to exist, and its node in the graph.
pub(crate) struct NewTensor {
    pub info: TensorInfo,
    node: Option<Node>,
}

pub(super) fn plan(call: &Call<'_>, infer: Infer, keeps: Keeps) -> Result<NewTensor> {
    let family = call.op.family();
    if family == Family::Pointwise {
        let distributed = call.tensors().any(|tensor| tensor.role == Role::Distributed);
        require!(distributed, Language, "at least one operand must be a distributed tensor");
    }
    let mut meta = infer(call)?;
    if family == Family::InPlace {
        meta = in_place(call, &meta, keeps)?;
    }
    // An op that can make a leaf passes no gradient on.
    let makes_leaves = call.get("requires_grad").is_some();
    let flows = !makes_leaves
        && family != Family::Number
        && call.tensors().any(|tensor| tensor.requires_grad);
    let mut output = output(call, meta, keeps, flows)?;
    match call.op {
        Op::ScalarTensor => output.info.role = Role::Plain,
        Op::ToLocal => output.info.role = Role::Local,
        _ if family == Family::Number => output.info.role = Role::Number,
        _ if makes_leaves && call.flag("requires_grad") => {
            output.info.is_leaf = true;
            output.record(Node::Leaf { gradient_bytes: None });
        }
        _ => {}
    }
    Ok(output)
}

pub(super) fn plan_grad(call: &Call<'_>) -> Result<NewTensor> {
    let (name, input) = (call.name("input"), call.input());
    require!(input.is_leaf, Language, "`{name}` was not created with requires_grad=True");
    require!(call.checker.has_grad(name), Language, "no backward has reached `{name}`");
    output(call, Meta { shape: input.shape.clone(), dtype: input.dtype }, Keeps::Nothing, false)
}

pub(super) fn plan_clip(call: &Call<'_>) -> Result<NewTensor> {
    call.net("net").1.require_synchronized()?;
    require!(call.float("max_norm") >= 0.0, Argument, "`max_norm` cannot be negative");
    output(call, Meta { shape: Vec::new(), dtype: DType::Float32 }, Keeps::Nothing, false)
}

pub(super) fn plan_forward(call: &Call<'_>) -> Result<NewTensor> {
    let (id, net) = call.net("net");
    let layers = net.layers_except(call.ints("skip"))?;
    let input = call.input();
    let meta = net.output(&layers, input)?;
    let trains = layers.iter().any(|&layer| net.trains(layer));
    if let Some(coordinate) = call.opt_int("skip_on") {
        require_divergence(call, net, coordinate)?;
    }
    let last = layers.last().map(|&layer| net.layers[layer]);
    let keeps_result = matches!(last, Some(Layer::Relu | Layer::Tanh | Layer::Sigmoid));
    let keeps = if keeps_result { Keeps::Everything } else { Keeps::Operands };
    let mut output =
        output(call, meta, keeps, call.flag("grad") && (trains || input.requires_grad))?;
    if let Some(Node::Live(history)) = &mut output.node {
        history.footprint = census::of_forward(call.checker, net, &layers, input);
        history.pass = Some(ForwardPass {
            net: id,
            version: net.version,
            layers,
            input_requires_grad: input.requires_grad,
        });
    }
    Ok(output)
}

/// Checks that a forward with `skip_on` makes the ranks first diverge at a skipped layer's all-gather.
fn require_divergence(call: &Call<'_>, net: &Net, coordinate: i64) -> Result<()> {
    let ranks = net.shard_ranks(&call.checker.mesh);
    require!(ranks > 1, Language, "`skip_on` needs a net that is sharded over several ranks");
    require!(
        (0..ranks as i64).contains(&coordinate),
        Argument,
        "`skip_on` runs from 0 to {}",
        ranks - 1
    );
    let all: Vec<_> = (0..net.layers.len()).collect();
    let skipped = net.positions(call.ints("skip"))?;
    let gathers = |layer: &usize| net.groups_called(&all).any(|group| group.layer == Some(*layer));
    let are_groups = !skipped.is_empty() && skipped.iter().all(gathers);
    require!(
        are_groups,
        Language,
        "`skip_on` needs layers in `skip` that are groups with parameters"
    );
    let is_straight = call.step.is_none() && !call.checker.has_looped;
    require!(is_straight, Language, "`skip_on` needs a program without a loop");
    net.output(&all, call.input()).map(drop)
}

/// Checks that an in-place op's result fits its first operand, and that no view or saved tensor sees the change.
fn in_place(call: &Call<'_>, result: &Meta, keeps: Keeps) -> Result<Meta> {
    let (name, target) = (call.name("input"), call.input());
    let TensorInfo { shape, dtype, storage, .. } = target;
    require!(
        result.shape == *shape,
        Shape,
        "a result of {:?} does not fit `{name}` of {shape:?}",
        result.shape
    );
    require!(
        result.dtype.category() <= dtype.category(),
        DType,
        "a {} result does not fit {dtype}",
        result.dtype
    );
    require!(!target.is_leaf, Language, "`{name}` is a leaf that requires grad");
    require!(!target.is_view, Language, "`{name}` counts as a view; clone it first");
    let viewed = call.checker.names.has_view_of(*storage);
    require!(!viewed, Language, "`{name}` has a live view");
    let twice = call.tensors().skip(1).any(|source| source.storage == *storage);
    let saves_itself = twice && target.requires_grad && keeps != Keeps::Nothing;
    let saved = call.checker.graph.has_saved(*storage);
    require!(!saved && !saves_itself, Language, "a backward may still need `{name}`");
    Ok(Meta { shape: shape.clone(), dtype: *dtype })
}

fn output(call: &Call<'_>, meta: Meta, keeps: Keeps, gradients_flow: bool) -> Result<NewTensor> {
    let Meta { shape, dtype } = meta;
    within_limits(&shape)?;
    let mut info = TensorInfo {
        strides: strides::of(call, &shape, dtype)?,
        sharing: sharing(call, keeps, dtype),
        buffer_bytes: numel(&shape) * dtype.size_bytes(),
        shape,
        dtype,
        role: Role::Distributed,
        requires_grad: false,
        is_leaf: false,
        is_view: keeps == Keeps::View,
        storage: call.checker.serial,
        bases: Vec::new(),
        node: None,
    };
    if info.is_view {
        info.bases = storages(call);
        info.buffer_bytes =
            call.tensors().fold(info.buffer_bytes, |bytes, base| bytes.max(base.buffer_bytes));
    }
    let mut output = NewTensor { info, node: None };
    if gradients_flow && dtype.is_float() {
        output.record(Node::Live(history(call, keeps, &output.info)?));
    }
    Ok(output)
}

fn sharing(call: &Call<'_>, keeps: Keeps, dtype: DType) -> Sharing {
    let own = Sharing { memory: call.checker.serial, ..Sharing::default() };
    let Some(input) = call.tensors().next() else { return own };
    let is_replicated = |placement: &Placement<i64>| *placement == Placement::Replicate;
    let shares = match call.op {
        Op::Grad => return Sharing { gradient_of: input.node, ..own },
        Op::Flip | Op::Tril | Op::Triu | Op::Cat | Op::Stack => false,
        Op::To => dtype == input.dtype,
        Op::Redistribute => call.written_placements(call.checker.mesh()).iter().all(is_replicated),
        op => keeps == Keeps::View || op.family() == Family::InPlace,
    };
    if shares { Sharing { is_alias: call.op == Op::To, ..input.sharing } } else { own }
}

/// The operands' storages that an in-place op could still change through some name.
fn storages(call: &Call<'_>) -> Vec<StorageId> {
    let named = |id: &&StorageId| call.checker.names.has_tensor(**id);
    let own = call.tensors().filter(|tensor| !tensor.is_view).map(|tensor| &tensor.storage);
    let mut ids: Vec<_> =
        call.tensors().flat_map(|tensor| &tensor.bases).filter(named).chain(own).copied().collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}

fn history(call: &Call<'_>, keeps: Keeps, result: &TensorInfo) -> Result<History> {
    let parents: Vec<_> = call.tensors().filter_map(|tensor| tensor.node).collect();
    let earlier =
        parents.iter().filter_map(|&parent| call.checker.graph[parent].history()?.since_step);
    let since_step = earlier.chain(call.step).min();
    if let (Some(since), Some(now)) = (since_step, call.step) {
        let short = now.saturating_sub(since) < MAX_GRAPH_STEPS;
        require!(
            short,
            Limit,
            "this graph grows for more than {MAX_GRAPH_STEPS} steps; detach tensors that are kept between steps"
        );
    }
    let mut saved = if matches!(keeps, Keeps::Operands | Keeps::Everything) {
        storages(call)
    } else {
        Vec::new()
    };
    if keeps == Keeps::Everything {
        saved.push(call.checker.serial);
    }
    let largest_bytes = census::largest_buffer(call, result);
    let footprint = census::of_op(call, largest_bytes);
    let is_alias = call.op == Op::To && call.input().dtype == result.dtype;
    Ok(History { is_alias, parents, saved, since_step, pass: None, largest_bytes, footprint })
}

impl NewTensor {
    /// Attaches an autograd node. A statement makes one storage and one node, so they share an id.
    fn record(&mut self, node: Node) {
        self.info.requires_grad = true;
        self.info.node = Some(self.info.storage);
        self.node = Some(node);
    }
}

impl Checker {
    pub(super) fn commit_tensor(
        &mut self,
        instruction: &Instruction,
        NewTensor { info, node }: NewTensor,
    ) {
        if let (Some(id), Some(node)) = (info.node, node) {
            self.graph.insert(id, node);
        }
        self.widest_primitive = self.widest_primitive.max(instruction.names_read().count());
        if instruction.op == Op::Forward {
            self.net_mut(instruction.name("net")).in_use = true;
        }
        self.assign(instruction.written(), Entity::Tensor(info));
    }
}
