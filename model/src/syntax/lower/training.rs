//! Nets, their sharding and optimizers, as PyTorch spells them.

use std::collections::BTreeMap;

use super::Lowering;
use super::calls::Function;
use super::value::{Arguments, Part, Sort, Value};
use crate::diagnostic::{Diagnostic, Position, Result, problem, require};
use crate::{Argument, DType, Expr, Layer, LayerKind, Name, Op, Statement};

#[derive(Default)]
pub(super) struct Training {
    /// The layers that `fully_shard` has been called on, until it is on their net.
    groups: BTreeMap<Name, Vec<Group>>,
    /// The last argument of `set_requires_gradient_sync`.
    pub sync: Option<Expr>,
    /// Whether the loop has set that, or else has had a backward.
    pub sync_was_set: bool,
    pub sync_was_read: bool,
    /// The net of each optimizer.
    pub trained: BTreeMap<Name, Name>,
}

struct Group {
    layers: Vec<usize>,
    options: Vec<Argument>,
    position: Position,
}

impl Training {
    pub fn unfinished(&self) -> impl Iterator<Item = Diagnostic> {
        self.groups.iter().map(|(net, groups)| {
            problem!(
                Syntax,
                "sharding only some layers is not supported: end with `fully_shard({net})`"
            )
            .at(groups[0].position)
        })
    }
}

/// Whether a method of a module leaves a program's net as it is.
pub(super) fn moves(method: &str, arguments: &Arguments) -> bool {
    let casts = |value: &Value| matches!(value, Value::Data(Expr::DType(dtype)) if *dtype != DType::Float32);
    matches!(method, "to" | "cuda" | "cpu" | "float" | "train" | "eval")
        && !arguments.0.iter().any(|given| casts(&given.value))
}

impl<'t> Lowering<'t> {
    pub(super) fn training_function(name: &str) -> Option<Function<'t>> {
        Some(match name {
            "fully_shard" => Self::fully_shard,
            "parallelize_module" => Self::parallelize,
            "backward" => |this, mut arguments| {
                this.training.sync_was_read |= !this.training.sync_was_set;
                let is_given = arguments.0.iter().any(|it| it.keyword.as_deref() == Some("sync"));
                if let Some(sync) = this.training.sync.clone().filter(|_| !is_given) {
                    arguments = arguments.with("sync", sync);
                }
                this.op(Op::Backward, arguments)
            },
            "SGD" => |this, arguments| this.optimizer(Op::Sgd, arguments),
            "AdamW" => |this, arguments| this.optimizer(Op::AdamW, arguments),
            "Adam" => |this, mut arguments| {
                let decays =
                    arguments.take("weight_decay").map_or(Ok(false), |decay| decay.truth())?;
                require!(!decays, Syntax, "`Adam` is supported only without `weight_decay`");
                this.optimizer(Op::AdamW, arguments.with("weight_decay", 0.0))
            },
            "zero_grad" => |this, mut arguments| {
                let drops = arguments.take("set_to_none").map_or(Ok(true), |flag| flag.truth())?;
                require!(drops, Syntax, "`set_to_none=False` is not supported");
                this.op(Op::ZeroGrad, arguments)
            },
            _ => return None,
        })
    }

    fn optimizer(&mut self, op: Op, mut arguments: Arguments) -> Result<Value> {
        arguments.rename("params", "net");
        self.op(op, arguments)
    }

    /// A layer with weights needs a net to hold them.
    pub(super) fn as_net(&mut self, value: Value) -> Result<Value> {
        use LayerKind::*;
        match value {
            Value::Data(Expr::Layer(
                Linear | Embedding | LayerNorm | CausalSelfAttention | TransformerBlock,
                _,
            )) => self.run(Op::Sequential, [value]),
            _ => Ok(value),
        }
    }

    /// `module(x)`
    pub(super) fn run_module(&mut self, module: Value, arguments: Arguments) -> Result<Value> {
        match self.as_net(module)? {
            net @ Value::Named(..) => self.op(Op::Forward, arguments.after(net)),
            Value::Part(net, Part::Layer(layer)) => {
                let others = (0..self.layers(&net)?.len()).filter(|&other| other != layer);
                let arguments = arguments.after(Value::Named(net, Sort::Net));
                self.op(Op::Forward, arguments.with("skip", Expr::list(others)))
            }
            Value::Data(Expr::Layer(kind, options)) => {
                let with = |arguments: Arguments, option: Argument| {
                    arguments.with(option.keyword.as_deref().unwrap_or("approximate"), option.value)
                };
                self.call(&kind.name().to_lowercase(), options.into_iter().fold(arguments, with))
            }
            Value::Record(name, options)
                if name.ends_with("Loss") && options.positional(0).is_none() =>
            {
                let op = match &*name {
                    "MSELoss" => "mse_loss",
                    "L1Loss" => "l1_loss",
                    _ => "cross_entropy",
                };
                self.call(op, Arguments([arguments.0, options.0].concat()))
            }
            other => Err(other.is_not("something to call")),
        }
    }

    pub(super) fn training_attribute(&mut self, base: Value, name: &str) -> Result<Value> {
        Ok(match (&base, name) {
            (Value::Named(net, Sort::Net), "weight") => Value::Part(net.clone(), Part::Weight(0)),
            (Value::Part(net, Part::Layer(layer)), "weight") => {
                Value::Part(net.clone(), Part::Weight(*layer))
            }
            // Weights and their gradients are compared after every statement, so printing them adds nothing.
            (Value::Named(_, Sort::Net) | Value::Part(_, Part::Layer(_)), "bias")
            | (Value::Part(_, Part::Weight(_)), _) => Value::opaque("a layer's parameter"),
            (Value::Named(optimizer, Sort::Optimizer), "param_groups") => {
                Value::List(vec![Value::Part(optimizer.clone(), Part::ParameterGroup)])
            }
            _ => return Err(self.has_no(&base, name)),
        })
    }

    pub(super) fn training_items(&mut self, value: Value) -> Result<Vec<Value>> {
        match &value {
            Value::Named(net, Sort::Net) => {
                let count = self.layers(net)?.len();
                self.spend(count)?;
                Ok((0..count).map(|layer| Value::Part(net.clone(), Part::Layer(layer))).collect())
            }
            _ => Err(problem!(Syntax, "a loop over {value} is not supported")),
        }
    }

    pub(super) fn training_method(
        &mut self,
        receiver: Value,
        name: &str,
        mut arguments: Arguments,
    ) -> Result<Value> {
        match (&receiver, name) {
            (Value::Named(_, Sort::Optimizer), "step" | "zero_grad")
            | (Value::Named(_, Sort::Net), "forward") => self.call(name, arguments.after(receiver)),
            (Value::Named(net, Sort::Net), "zero_grad") => {
                let trains = |(optimizer, own): &(&Name, &Name)| {
                    *own == net && self.names.contains_key(*optimizer)
                };
                let optimizer = self.training.trained.iter().find(trains).map(|it| it.0.clone());
                let optimizer = optimizer.ok_or_else(|| {
                    problem!(Syntax, "`zero_grad` is supported only on a net that has an optimizer")
                })?;
                self.call(name, arguments.after(Value::Named(optimizer, Sort::Optimizer)))
            }
            (Value::Named(net, Sort::Net), "parameters") => {
                arguments.finish().map(|()| Value::Part(net.clone(), Part::Parameters))
            }
            (Value::Named(_, Sort::Net), "children") => {
                self.training_items(receiver).map(Value::List)
            }
            (Value::Named(_, Sort::Net), "set_requires_gradient_sync") => {
                self.training.sync = Some(arguments.required("requires_gradient_sync")?.expr()?);
                self.training.sync_was_set = true;
                arguments.finish().map(|()| Value::NONE)
            }
            (Value::Part(net, Part::Layer(layer)), "requires_grad_") => {
                if !arguments.next("requires_grad").map_or(Ok(true), |flag| flag.truth())? {
                    self.push(Statement::new(Op::Freeze).arg(net).arg(*layer))?;
                }
                arguments.finish().map(|()| receiver)
            }
            (Value::Named(_, Sort::Net), _) if moves(name, &arguments) => Ok(receiver),
            (Value::Named(_, Sort::Net), "to" | "bfloat16" | "half" | "double") => {
                Err(problem!(Syntax, "casting a net is not supported: its parameters are float32"))
            }
            (Value::Part(_, Part::Weight(_)), "full_tensor" | "to_local") => {
                Ok(Value::opaque("a layer's parameter"))
            }
            _ => Err(self.has_no(&receiver, name)),
        }
    }

    fn axis_name(&self, axis: usize) -> Expr {
        Expr::Str(self.axes()[axis].name.clone())
    }

    fn fully_shard(&mut self, mut arguments: Arguments) -> Result<Value> {
        if let Some(mesh) = arguments.take("mesh") {
            arguments = match self.axes_of(Some(mesh))?[..] {
                [shard] => arguments.with("shard", self.axis_name(shard)),
                [replicate, shard] => arguments
                    .with("shard", self.axis_name(shard))
                    .with("replicate", self.axis_name(replicate)),
                _ => {
                    return Err(problem!(
                        Argument,
                        "`fully_shard` takes a mesh of one or two axes"
                    ));
                }
            };
        }
        match arguments.take("mp_policy") {
            Some(Value::Record(name, mut policy)) if &*name == "MixedPrecisionPolicy" => {
                for keyword in ["param_dtype", "reduce_dtype"] {
                    if let Some(dtype) = policy.next(keyword).filter(|it| !it.is_none()) {
                        arguments = arguments.with(keyword, dtype);
                    }
                }
                policy.finish()?;
                let is_narrow = arguments
                    .take("reduce_dtype")
                    .is_some_and(|it| it.expr() != Ok(DType::Float32.into()));
                require!(
                    !is_narrow,
                    Syntax,
                    "a `reduce_dtype` other than float32 is not supported"
                );
            }
            Some(other) => return Err(other.is_not("a `MixedPrecisionPolicy`")),
            None => {}
        }
        let module = arguments.positional(0).cloned().unwrap_or(Value::NONE);
        let parts = if let Value::List(parts) = &module {
            &parts[..]
        } else {
            std::slice::from_ref(&module)
        };
        if let Some(Value::Part(net, Part::Layer(_))) = parts.first() {
            let layer = |part: &Value| match part {
                Value::Part(own, Part::Layer(layer)) if own == net => Ok(*layer),
                _ => Err(part.is_not("a layer of the same net")),
            };
            let layers = parts.iter().map(layer).collect::<Result<_>>()?;
            let options = Arguments(arguments.0.split_off(1)).plain()?;
            let group = Group { layers, options, position: self.site.position };
            self.training.groups.entry(net.clone()).or_default().push(group);
            return Ok(module);
        }
        let mut statement = arguments.statement(Op::FullyShard)?;
        if let Some((net, groups)) =
            module.name().and_then(|net| self.training.groups.remove_entry(net))
        {
            statement = self.with_groups(statement, &net, groups)?;
        }
        self.push(statement)?;
        Ok(if module.name().is_some() { module } else { Value::Done })
    }

    /// One statement for the calls on a net's layers and the one on the net.
    fn with_groups(
        &mut self,
        root: Statement,
        net: &Name,
        mut groups: Vec<Group>,
    ) -> Result<Statement> {
        let layers = self.layers(net)?;
        let has_weights = |layer: &usize| !Layer::parameters(&layers[*layer]).is_empty();
        // Resharding is what a layer does unless told otherwise.
        let reshards = Argument::keyword("reshard_after_forward", true);
        let has_root_default = root.arguments.iter().all(|it| it.keyword != reshards.keyword);
        for group in &mut groups {
            group.layers.retain(has_weights);
            group.options.retain(|option| !(has_root_default && *option == reshards));
            let is_alike = group.options.len() + 1 == root.arguments.len()
                && group.options.iter().all(|it| root.arguments.contains(it));
            if !is_alike {
                return Err(problem!(
                    Syntax,
                    "options that differ from those of the whole net are not supported"
                )
                .at(group.position));
            }
        }
        let mut chosen: Vec<_> =
            groups.into_iter().map(|group| group.layers).filter(|it| !it.is_empty()).collect();
        chosen.sort();
        let is_per_layer =
            chosen.into_iter().eq((0..layers.len()).filter(has_weights).map(|layer| vec![layer]));
        require!(
            is_per_layer,
            Syntax,
            "groups are supported only as one for each layer that has parameters"
        );
        Ok(root.keyword("per_layer", true))
    }

    fn parallelize(&mut self, mut arguments: Arguments) -> Result<Value> {
        let net = arguments.required("module")?;
        let &[axis] = &self.axes_of(arguments.optional("device_mesh"))?[..] else {
            return Err(problem!(Argument, "`parallelize_module` takes a mesh of one axis"));
        };
        let plan = match arguments.required("parallelize_plan")? {
            Value::Dict(plan) => plan,
            style => vec![(Expr::string("0").into(), style)],
        };
        arguments.finish()?;
        let (mut colwise, mut rowwise) = (Vec::new(), Vec::new());
        for (key, style) in plan {
            let layer = key.string().and_then(|key| key.parse::<usize>().ok());
            let layer = layer.ok_or_else(|| key.is_not("a layer's position in quotes"))?;
            match style {
                Value::Record(name, options) if name.ends_with("wiseParallel") => {
                    options.finish()?;
                    if name.starts_with("Col") { &mut colwise } else { &mut rowwise }.push(layer);
                }
                _ => return Err(style.is_not("`ColwiseParallel()` or `RowwiseParallel()`")),
            }
        }
        let arguments = Arguments::of([net.clone()]).with("axis", self.axis_name(axis));
        let arguments =
            arguments.with("colwise", Expr::list(colwise)).with("rowwise", Expr::list(rowwise));
        self.op(Op::Parallelize, arguments).map(|_| net)
    }
}
