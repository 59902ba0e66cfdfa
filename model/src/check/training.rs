//! Checks the training statements that return no tensor.

use super::graph::{Node, NodeId};
use super::net::Checkpoint;
use super::{Checker, Entity, Fsdp, Net, NetId, Optimizer, OptimizerKind};
use crate::diagnostic::{Result, problem, require};
use crate::limits::MAX_SLOTS;
use crate::ops::infer::Call;
use crate::shape::numel;
use crate::{DType, Instruction, Layer, Op};

const NAMES_ARE_CHECKED: &str = "names are checked before planning";

/// The change that a training statement makes.
pub(crate) enum Training {
    NewNet(Net),
    ChangedNet(Net),
    NewOptimizer(Optimizer),
    Backward(Vec<NodeId>),
    SetLr(f64),
    Step,
    ZeroGrad,
    Save(usize, Checkpoint),
    /// A load, with the optimizer's step counts if the optimizer is loaded too.
    Load(Option<Vec<u64>>),
}

impl<'a> Call<'a> {
    /// The net that an argument names, directly or through its optimizer.
    pub(crate) fn net(&self, param: &str) -> (NetId, &'a Net) {
        let id = self.checker.net_id(self.name(param)).expect(NAMES_ARE_CHECKED);
        (id, &self.checker.nets[&id])
    }

    fn rate(&self, param: &str) -> Result<f64> {
        let rate = self.float(param);
        require!(
            rate >= 0.0 && rate.is_finite(),
            Argument,
            "`{param}` must be finite and not negative, not {rate}"
        );
        Ok(rate)
    }
}

pub(super) fn plan(call: &Call<'_>) -> Result<Training> {
    Ok(match call.op {
        Op::Backward => Training::Backward(backward(call)?),
        Op::Sequential => Training::NewNet(Net::new(call)?),
        Op::Tie => restructure(call, tie)?,
        Op::Freeze => restructure(call, freeze)?,
        Op::Parallelize => restructure(call, parallelize)?,
        Op::FullyShard => restructure(call, fully_shard)?,
        Op::Sgd | Op::AdamW => Training::NewOptimizer(optimizer(call)?),
        Op::SetLr => Training::SetLr(call.rate("lr")?),
        Op::Step => call.net("optimizer").1.require_synchronized().map(|()| Training::Step)?,
        Op::ZeroGrad => Training::ZeroGrad,
        Op::Save | Op::Load => checkpoint(call)?,
        op => unreachable!("`{}` is planned elsewhere", op.name()),
    })
}

fn backward(call: &Call<'_>) -> Result<Vec<NodeId>> {
    let (name, input) = (call.name("input"), call.input());
    let root = input.node.ok_or_else(|| problem!(Language, "`{name}` does not require grad"))?;
    let reached = call.checker.graph.reached_from(root);
    for &id in &reached {
        let node = &call.checker.graph[id];
        require!(
            !matches!(node, Node::Freed { .. }),
            Language,
            "`{name}` depends on a graph that an earlier backward has freed"
        );
        let pass = node.history().and_then(|history| history.pass.as_ref());
        let fresh = pass.is_none_or(|pass| call.checker.nets[&pass.net].version == pass.version);
        require!(
            fresh,
            Language,
            "`{name}` depends on a forward from before a step or load of its net"
        );
    }
    let shape = &input.shape;
    if let Some(gradient) = call.opt_info("gradient") {
        require!(
            gradient.shape == *shape,
            Shape,
            "`gradient` must be {shape:?}, not {:?}",
            gradient.shape
        );
        require!(
            gradient.dtype == input.dtype,
            Language,
            "`gradient` must be {}, not {}",
            input.dtype,
            gradient.dtype
        );
    } else {
        require!(numel(shape) == 1, Shape, "`{name}` is {shape:?}, so it needs `gradient=`");
    }
    Ok(reached)
}

/// Applies `change` to a copy of the net, after checking the order: tie and freeze, parallelize, fully_shard.
fn restructure(call: &Call<'_>, change: fn(&Call<'_>, &mut Net) -> Result<()>) -> Result<Training> {
    let mut net = call.net("net").1.clone();
    require!(
        !net.in_use,
        Language,
        "this must come before the net's first forward, optimizer or checkpoint"
    );
    require!(net.fsdp.is_none(), Language, "this must come before fully_shard");
    require!(
        net.parallel_axis.is_none() || call.op == Op::FullyShard,
        Language,
        "this must come before parallelize"
    );
    change(call, &mut net)?;
    Ok(Training::ChangedNet(net))
}

fn tie(call: &Call<'_>, net: &mut Net) -> Result<()> {
    let weight = |param| {
        let layer = net.position(call.int(param))?;
        let simple = matches!(
            net.layers[layer],
            Layer::Linear { .. }
                | Layer::Embedding { .. }
                | Layer::LayerNorm { .. }
                | Layer::RmsNorm { .. }
        );
        require!(simple, Language, "layer {layer} is not a Linear, an Embedding or a norm");
        Ok(net.declared_by(layer).start)
    };
    let (first, second) = (weight("first")?, weight("second")?);
    require!(first != second, Language, "a layer cannot be tied to itself");
    require!(!net.is_tied(second), Language, "layer {} is tied already", call.int("second"));
    let (kept, dropped) = (&net.parameters[first].spec.shape, &net.parameters[second].spec.shape);
    require!(kept == dropped, Language, "cannot tie weights of {kept:?} and {dropped:?}");
    net.parameters[second].tied_to = net.parameters[first].tied_to.or(Some(first));
    Ok(())
}

fn freeze(call: &Call<'_>, net: &mut Net) -> Result<()> {
    for &written in call.ints("layers") {
        for index in net.used_by(net.position(written)?).collect::<Vec<_>>() {
            net.parameters[index].frozen = true;
        }
    }
    Ok(())
}

fn parallelize(call: &Call<'_>, net: &mut Net) -> Result<()> {
    net.parallel_axis = Some(call.checker.mesh.axis(call.string("axis"))?);
    net.is_sequence_parallel = call.flag("sequence");
    let mut seen = vec![false; net.layers.len()];
    for style in ["colwise", "rowwise", "blocks"] {
        for &written in call.ints(style) {
            let layer = net.position(written)?;
            require!(
                !std::mem::replace(&mut seen[layer], true),
                Language,
                "layer {layer} is given twice"
            );
            let fits = match net.layers[layer] {
                Layer::Linear { .. } | Layer::Embedding { .. } => style != "blocks",
                Layer::CausalSelfAttention { .. }
                | Layer::TransformerBlock { .. }
                | Layer::LlamaBlock { .. } => style == "blocks",
                _ => false,
            };
            require!(fits, Language, "layer {layer} is not of a kind that `{style}` takes");
            require!(
                !net.is_tied(net.declared_by(layer).start),
                Language,
                "layer {layer} has a tied weight"
            );
            let is_table = matches!(net.layers[layer], Layer::Embedding { .. });
            for index in net.declared_by(layer) {
                let parameter = &mut net.parameters[index];
                parameter.parallel_dim = match (style, parameter.spec.part) {
                    _ if is_table => Some(usize::from(style == "colwise")),
                    ("colwise", _) | (_, "query" | "key" | "value" | "gate" | "up") => Some(0),
                    ("rowwise", _) | (_, "output" | "down") if parameter.spec.name == "weight" => {
                        Some(1)
                    }
                    _ => None,
                };
            }
        }
    }
    Ok(())
}

fn fully_shard(call: &Call<'_>, net: &mut Net) -> Result<()> {
    let axis = |param| call.opt_string(param).map(|name| call.checker.mesh.axis(name)).transpose();
    let (shard_axis, replicate_axis) = (axis("shard")?.unwrap_or(0), axis("replicate")?);
    require!(
        replicate_axis != Some(shard_axis),
        Language,
        "`shard` and `replicate` must be different axes"
    );
    let taken =
        net.parallel_axis.is_some_and(|axis| axis == shard_axis || Some(axis) == replicate_axis);
    require!(!taken, Language, "the axis of `parallelize` cannot be used again");
    let param_dtype = call.opt_dtype("param_dtype");
    require!(
        param_dtype.is_none_or(|dtype| dtype.is_float()),
        Language,
        "`param_dtype` must be floating"
    );
    let reduce_dtype = call.opt_dtype("reduce_dtype").unwrap_or(DType::Float32);
    let is_allowed = [Some(DType::Float32), param_dtype].contains(&Some(reduce_dtype));
    require!(is_allowed, Language, "`reduce_dtype` must be float32 or the `param_dtype`");
    let divide_factor = call.opt_float("divide_factor");
    let is_moderate = divide_factor.is_none_or(|factor| (1e-6..=1e6).contains(&factor));
    require!(is_moderate, Argument, "`divide_factor` must be from 1e-6 to 1e6");
    let (per_layer, groups) = (call.flag("per_layer"), net.positions(call.ints("groups"))?);
    require!(
        !per_layer || groups.is_empty(),
        Argument,
        "`per_layer` and `groups` exclude each other"
    );
    net.grouped = if per_layer { (0..net.layers.len()).collect() } else { groups };
    net.fsdp = Some(Fsdp {
        shard_axis,
        replicate_axis,
        per_layer,
        reshard_after_forward: call.opt_flag("reshard_after_forward"),
        param_dtype,
        reduce_dtype,
        divide_factor,
    });
    Ok(())
}

fn optimizer(call: &Call<'_>) -> Result<Optimizer> {
    let (id, net) = call.net("net");
    require!(!net.parameters.is_empty(), Language, "the net has no parameters");
    let weight_decay = call.rate("weight_decay")?;
    let kind = if call.op == Op::Sgd {
        OptimizerKind::Sgd { momentum: call.rate("momentum")?, weight_decay }
    } else {
        let betas = call.pair("betas");
        let valid = (0.0..1.0).contains(&betas.0) && (0.0..1.0).contains(&betas.1);
        require!(valid, Argument, "`betas` must be at least 0 and below 1, not {betas:?}");
        require!(
            !(call.flag("fused") && call.flag("foreach")),
            Argument,
            "`fused` and `foreach` exclude each other"
        );
        OptimizerKind::AdamW { betas, eps: call.rate("eps")?, weight_decay }
    };
    Ok(Optimizer { net: id, kind, lr: call.rate("lr")?, steps: vec![0; net.parameters.len()] })
}

fn checkpoint(call: &Call<'_>) -> Result<Training> {
    let (id, net) = call.net("net");
    let slot = usize::try_from(call.int("slot")).unwrap_or(MAX_SLOTS);
    require!(slot < MAX_SLOTS, Limit, "slots run from 0 to {}", MAX_SLOTS - 1);
    let optimizer = call.opt_name("optimizer").and_then(|name| call.checker.optimizer(name));
    require!(
        optimizer.is_none_or(|optimizer| optimizer.net == id),
        Language,
        "the optimizer trains another net"
    );
    if call.op == Op::Save {
        let checkpoint = Checkpoint {
            layers: net.layers.clone(),
            ties: net.ties(),
            optimizer: optimizer.cloned(),
        };
        return Ok(Training::Save(slot, checkpoint));
    }
    let saved = call
        .checker
        .checkpoints
        .get(&slot)
        .ok_or_else(|| problem!(Language, "slot {slot} is empty"))?;
    require!(
        saved.layers == net.layers && saved.ties == net.ties(),
        Language,
        "slot {slot} holds other layers or ties"
    );
    let Some(optimizer) = optimizer else { return Ok(Training::Load(None)) };
    let state = saved
        .optimizer
        .as_ref()
        .filter(|saved| saved.kind.state_tensors() == optimizer.kind.state_tensors());
    let state = state.ok_or_else(|| {
        problem!(Language, "slot {slot} holds no state for this kind of optimizer")
    })?;
    Ok(Training::Load(Some(state.steps.clone())))
}

impl Checker {
    pub(super) fn net_mut(&mut self, name: &str) -> &mut Net {
        self.net_id(name).and_then(|id| self.nets.get_mut(&id)).expect(NAMES_ARE_CHECKED)
    }

    fn optimizer_mut(&mut self, instruction: &Instruction) -> (&mut Optimizer, &mut Net) {
        let optimizer =
            self.names.optimizer_mut(instruction.name("optimizer")).expect(NAMES_ARE_CHECKED);
        let net = self.nets.get_mut(&optimizer.net).expect("an optimizer holds its net");
        (optimizer, net)
    }

    pub(super) fn commit_training(&mut self, instruction: &Instruction, training: Training) {
        if matches!(training, Training::NewOptimizer(_) | Training::Save(..) | Training::Load(_)) {
            self.net_mut(instruction.name("net")).in_use = true;
        }
        match training {
            Training::NewNet(net) => {
                self.nets.insert(NetId(self.serial), net);
                self.assign(instruction.target.as_ref(), Entity::Net(NetId(self.serial)));
            }
            Training::ChangedNet(net) => *self.net_mut(instruction.name("net")) = net,
            Training::NewOptimizer(optimizer) => {
                self.assign(instruction.target.as_ref(), Entity::Optimizer(optimizer))
            }
            Training::Backward(reached) => self.commit_backward(instruction, &reached),
            Training::SetLr(lr) => self.optimizer_mut(instruction).0.lr = lr,
            Training::Step => {
                let (optimizer, net) = self.optimizer_mut(instruction);
                net.version += 1;
                for (steps, parameter) in optimizer.steps.iter_mut().zip(&net.parameters) {
                    *steps += u64::from(parameter.has_grad);
                }
            }
            Training::ZeroGrad => {
                for parameter in &mut self.optimizer_mut(instruction).1.parameters {
                    (parameter.has_grad, parameter.has_unsynchronized_grad) = (false, false);
                    (parameter.awaits_scatter, parameter.awaits_all_reduce) = (false, false);
                }
            }
            Training::Save(slot, checkpoint) => drop(self.checkpoints.insert(slot, checkpoint)),
            Training::Load(steps) => {
                self.net_mut(instruction.name("net")).version += 1;
                if let Some(steps) = steps {
                    self.optimizer_mut(instruction).0.steps = steps;
                }
            }
        }
    }

    fn commit_backward(&mut self, instruction: &Instruction, reached: &[NodeId]) {
        for pass in reached.iter().filter_map(|&id| self.graph[id].history()?.pass.as_ref()) {
            let net = self.nets.get_mut(&pass.net).expect("a live graph holds its nets");
            for index in
                pass.layers.iter().flat_map(|&layer| net.used_by(layer)).collect::<Vec<_>>()
            {
                let parameter = &mut net.parameters[index];
                parameter.awaits_scatter |= !parameter.frozen;
            }
        }
        for net in self.nets.values_mut() {
            let (defers, scatters) = (net.defers(instruction), instruction.flag("sync"));
            for param in &mut net.parameters {
                param.awaits_all_reduce |=
                    (scatters || !defers) && std::mem::take(&mut param.awaits_scatter);
                param.has_grad |= !defers && std::mem::take(&mut param.awaits_all_reduce);
                param.has_unsynchronized_grad = param.awaits_scatter || param.awaits_all_reduce;
            }
        }
        let seeds = instruction.names_read().filter_map(|name| self.tensor(name));
        self.graph.run_backward(reached, seeds.fold(0, |bytes, seed| bytes.max(seed.buffer_bytes)));
        self.names.mark_stale(|leaf| reached.contains(&leaf));
    }
}
