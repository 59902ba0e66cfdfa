//! Lowers PyTorch's calls on modules and optimizers.

use std::collections::BTreeSet;

use super::Lowering;
use super::calls::Function;
use super::dialect::Dialect;
use super::value::{Arguments, CallArgument, Object, Origin, Part, Sequence, Value};
use crate::diagnostic::{Result, problem, require};
use crate::{Checker, DType, Expr, Layer, LayerKind, Name, Op, Statement};

/// Whether a module's method, such as `.cuda()` or `.train()`, has no effect in a program.
pub(super) fn is_no_op(method: &str, arguments: &Arguments) -> bool {
    let keeps_dtype = |given: &CallArgument| {
        given.value.may_be_device()
            || given.value.number().is_some()
            || given.value.expr() == Ok(DType::Float32.into())
    };
    matches!(method, "to" | "cuda" | "cpu" | "float" | "train" | "eval")
        && arguments.0.iter().all(keeps_dtype)
}

/// The layers that the text has constructed. A net makes its own weights, so none can be in two nets.
#[derive(Default)]
pub(super) struct Layers {
    count: usize,
    count_before_loop: usize,
    in_a_net: BTreeSet<usize>,
    /// Whether a net has a layer with `inplace=True`.
    has_in_place: bool,
}

impl Layers {
    pub fn construct(&mut self, kind: LayerKind, arguments: Arguments) -> Result<Value> {
        self.count += 1;
        let layer = Value::Layer(kind, arguments, self.count);
        layer.expr().map(|_| layer)
    }

    pub fn enter_loop(&mut self) {
        self.count_before_loop = self.count;
    }
}

fn has_weights(kind: LayerKind) -> bool {
    use LayerKind::*;
    !matches!(kind, GELU | ReLU | SiLU | Tanh | Sigmoid)
}

fn is_in_place(options: &Arguments) -> Result<bool> {
    options.clone().take("inplace").map_or(Ok(false), |flag| flag.truth())
}

impl<'t> Lowering<'t> {
    pub(super) fn training_function(name: &str) -> Option<Function<'t>> {
        Some(match name {
            "Sequential" => Self::sequential,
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

    fn sequential(&mut self, mut arguments: Arguments) -> Result<Value> {
        let mut recomputed = Vec::new();
        for (position, given) in arguments.0.iter_mut().enumerate() {
            if let Value::Config(name, wrapped) = &mut given.value
                && &**name == "checkpoint_wrapper"
            {
                given.value = wrapped.required("module")?;
                recomputed.push(position);
            }
        }
        if !recomputed.is_empty() {
            arguments = arguments.with("recompute", Expr::list(recomputed));
        }
        let (mut has_norm, mut is_first) = (false, true);
        for layer in arguments.0.iter().flat_map(|given| given.value.nodes()) {
            let Value::Layer(kind, options, id) = layer else { continue };
            let is_from_before = self.step().is_some() && *id <= self.layers.count_before_loop;
            let is_new = self.layers.in_a_net.insert(*id) && !is_from_before;
            require!(
                is_new || !has_weights(*kind),
                Syntax,
                "using one {layer} twice is not supported; put it in a net and call that"
            );
            let changes_input = is_in_place(options)?;
            require!(
                !(changes_input && is_first),
                Syntax,
                "`inplace=True` is not supported in a net's first layer"
            );
            self.layers.has_in_place |= changes_input;
            has_norm |= matches!(kind, LayerKind::LayerNorm | LayerKind::RMSNorm);
            is_first = false;
        }
        let is_pytorchs = self.dialect != Dialect::Plain || self.words.contains("nn");
        if has_norm && is_pytorchs && !arguments.has("random_norms") && !arguments.has("seed") {
            arguments = arguments.with("random_norms", false);
        }
        self.op(Op::Sequential, arguments)
    }

    fn optimizer(&mut self, op: Op, mut arguments: Arguments) -> Result<Value> {
        arguments.rename("params", "net");
        let has_list =
            arguments.0.first().is_some_and(|first| matches!(first.value, Value::List(..)));
        require!(!has_list, Syntax, "an optimizer is supported only on a net's `.parameters()`");
        self.op(op, arguments)
    }

    /// Wraps a lone layer that has weights in a `Sequential`, since only a net can hold weights.
    pub(super) fn as_net(&mut self, value: Value) -> Result<Value> {
        match value {
            Value::Layer(kind, ..) if has_weights(kind) => self.sequential(Arguments::of([value])),
            _ => Ok(value),
        }
    }

    /// Lowers `module(x)`.
    pub(super) fn run_module(&mut self, module: Value, arguments: Arguments) -> Result<Value> {
        match self.as_net(module)? {
            net @ Value::Named(..) => self.op(Op::Forward, arguments.after(net)),
            Value::Part(net, Part::Layer(layer)) => {
                let layers = self.layers(&net)?;
                let may_change_input =
                    self.layers.has_in_place && matches!(layers[layer], Layer::Relu | Layer::Silu);
                require!(
                    !may_change_input,
                    Syntax,
                    "calling one layer is not supported with `inplace=True`"
                );
                let others = (0..layers.len()).filter(|&other| other != layer);
                let arguments = arguments.after(Value::Named(net, Object::Net));
                self.op(Op::Forward, arguments.with("skip", Expr::list(others)))
            }
            Value::Layer(kind, mut options, _) => {
                let suffix = if is_in_place(&options)? { "_" } else { "" };
                options.take("inplace");
                for option in &mut options.0 {
                    option.keyword.get_or_insert("approximate".into());
                }
                self.call(
                    &(kind.name().to_lowercase() + suffix),
                    Arguments([arguments.0, options.0].concat()),
                )
            }
            Value::Config(name, options)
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
            (Value::Named(net, Object::Net), "weight") => Value::Part(net.clone(), Part::Weight(0)),
            (Value::Part(net, Part::Layer(layer)), "weight") => {
                Value::Part(net.clone(), Part::Weight(*layer))
            }
            // Weights and their gradients are compared after every statement, so printing them adds nothing.
            (Value::Named(_, Object::Net) | Value::Part(_, Part::Layer(_)), "bias")
            | (Value::Part(_, Part::Weight(_)), _) => {
                Value::opaque("a layer's parameter", Origin::Program)
            }
            (Value::Named(optimizer, Object::Optimizer), "param_groups") => {
                Value::list(vec![Value::Part(optimizer.clone(), Part::ParameterGroup)])
            }
            _ => return Err(self.has_no(&base, name)),
        })
    }

    pub(super) fn training_items(&mut self, value: Value) -> Result<Vec<Value>> {
        match &value {
            Value::Named(net, Object::Net) => {
                let count = self.layers(net)?.len();
                self.add_size(count)?;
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
            (Value::Named(_, Object::Optimizer), "step" | "zero_grad")
            | (Value::Named(_, Object::Net), "forward") => {
                self.call(name, arguments.after(receiver))
            }
            (Value::Named(net, Object::Net), "zero_grad") => {
                let of_net = |checker: &Checker| {
                    let mut names = checker.names.nets_and_optimizers().map(|(name, _)| name);
                    let trains = |name: &&Name| {
                        checker.optimizer(name).map(|it| it.net) == checker.net_id(net)
                    };
                    names.find(trains).cloned()
                };
                let optimizer = self.sample(net, of_net)?.swap_remove(0).1;
                let optimizer = optimizer.ok_or_else(|| {
                    problem!(Syntax, "`zero_grad` is supported only on a net that has an optimizer")
                })?;
                self.call(name, arguments.after(Value::Named(optimizer, Object::Optimizer)))
            }
            (Value::Named(net, Object::Net), "parameters") => {
                arguments.finish().map(|()| Value::Part(net.clone(), Part::Parameters))
            }
            (Value::Named(_, Object::Net), "children") => {
                self.training_items(receiver).map(|layers| Value::List(layers, Sequence::Iterator))
            }
            (Value::Named(net, Object::Net), _) if name.starts_with("set_") => {
                self.set_option(net, name, arguments)
            }
            (Value::Part(net, Part::Layer(layer)), "requires_grad_") => {
                if arguments.next("requires_grad").map_or(Ok(true), |flag| flag.truth())? {
                    let has_frozen =
                        self.statements.iter().any(|statement| statement.op == Op::Freeze);
                    require!(!has_frozen, Syntax, "unfreezing a layer is not supported");
                } else {
                    self.push(Statement::new(Op::Freeze).arg(net).arg(*layer))?;
                }
                arguments.finish().map(|()| receiver)
            }
            (Value::Named(_, Object::Net), _) if is_no_op(name, &arguments) => Ok(receiver),
            (Value::Named(_, Object::Net), "to" | "bfloat16" | "half" | "double") => {
                Err(problem!(Syntax, "casting a net is not supported: its parameters are float32"))
            }
            (Value::Part(_, Part::Weight(_)), "full_tensor" | "to_local") => {
                Ok(Value::opaque("a layer's parameter", Origin::Program))
            }
            _ => Err(self.has_no(&receiver, name)),
        }
    }
}
