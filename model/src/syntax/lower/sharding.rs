//! Lowers PyTorch's `fully_shard`, FSDP's setters and `parallelize_module`.

use std::collections::BTreeMap;

use super::Lowering;
use super::calls::Function;
use super::tensors::set_keyword;
use super::value::{Arguments, Object, Part, Value};
use crate::diagnostic::{Diagnostic, Position, Result, problem, require};
use crate::{Argument, DType, Expr, Name, Op, Statement};

/// FSDP's methods that affect every later backward, each with the keyword of `backward` that it becomes.
const SYNC_FLAGS: [(&str, &str); 2] =
    [("set_requires_gradient_sync", "sync"), ("set_requires_all_reduce", "all_reduce")];

#[derive(Default)]
pub(super) struct Sharding {
    /// For each net, the `fully_shard` calls on its layers, which wait for the call on the net itself.
    groups: BTreeMap<Name, Vec<Group>>,
    /// The names of the nets under FSDP.
    nets: Vec<Name>,
    flags: [SyncFlag; SYNC_FLAGS.len()],
}

struct Group {
    layers: Vec<usize>,
    options: Vec<Argument>,
    position: Position,
}

#[derive(Default)]
struct SyncFlag {
    /// The flag's value, or `None` for the default, `True`.
    value: Option<Expr>,
    /// The last value that each net was given.
    by_net: BTreeMap<Name, Option<Expr>>,
    /// Whether the loop's body has set the flag so far.
    is_set: bool,
    /// The value that a backward in the loop used before the body set the flag.
    inherited: Option<Option<Expr>>,
}

impl Sharding {
    pub fn unfinished(&self) -> impl Iterator<Item = Diagnostic> {
        self.groups.iter().map(|(net, groups)| {
            problem!(
                Syntax,
                "sharding only some layers is not supported: end with `fully_shard({net})`"
            )
            .at(groups[0].position)
        })
    }

    pub fn enter_loop(&mut self) {
        self.flags.iter_mut().for_each(|flag| (flag.is_set, flag.inherited) = (false, None));
    }

    /// Refuses a loop whose backward would see one value of a flag in the first step and another in later steps.
    pub fn leave_loop(&mut self, variable: &str, last: &Expr) -> Result<()> {
        let mut changed = None;
        for (flag, (method, _)) in self.flags.iter_mut().zip(SYNC_FLAGS) {
            changed = changed.or(flag
                .inherited
                .take()
                .filter(|found| *found != flag.value)
                .map(|_| method));
            let values = flag.by_net.values_mut().chain([&mut flag.value]).flatten();
            values.for_each(|value| value.replace(variable, last));
        }
        changed.map_or(Ok(()), |method| {
            Err(problem!(Syntax, "a loop must call `{method}` before its first backward"))
        })
    }
}

impl<'t> Lowering<'t> {
    pub(super) fn sharding_function(name: &str) -> Option<Function<'t>> {
        Some(match name {
            "fully_shard" => Self::fully_shard,
            "parallelize_module" => Self::parallelize,
            "backward" => Self::backward,
            _ => return None,
        })
    }

    fn backward(&mut self, mut arguments: Arguments) -> Result<Value> {
        for (flag, (method, keyword)) in self.sharding.flags.iter_mut().zip(SYNC_FLAGS) {
            let agrees = |net| flag.by_net.get(net).unwrap_or(&None) == &flag.value;
            require!(
                self.sharding.nets.iter().all(agrees),
                Syntax,
                "`{method}` is supported only with the same value on every net"
            );
            if !flag.is_set {
                flag.inherited = Some(flag.value.clone());
            }
            if let Some(value) = flag.value.clone().filter(|_| !arguments.has(keyword)) {
                arguments = arguments.with(keyword, value);
            }
        }
        self.op(Op::Backward, arguments)
    }

    /// Lowers a call of the form `net.set_...(value)`.
    pub(super) fn set_option(
        &mut self,
        net: &Name,
        method: &str,
        mut arguments: Arguments,
    ) -> Result<Value> {
        let value = arguments.required(method.trim_start_matches("set_"))?.expr()?;
        arguments.finish()?;
        if let Some(first) = SYNC_FLAGS.iter().position(|(own, _)| *own == method) {
            // As in PyTorch, `set_requires_gradient_sync` sets both flags. `sync=False` implies no all-reduce.
            for (index, flag) in self.sharding.flags.iter_mut().enumerate().skip(first) {
                flag.value =
                    Some(value.clone()).filter(|value| index == first && *value != true.into());
                flag.is_set = true;
                flag.by_net.insert(net.clone(), flag.value.clone());
            }
            return Ok(Value::NONE);
        }
        if method != "set_gradient_divide_factor" {
            return Err(self.has_no(&Value::Named(net.clone(), Object::Net), method));
        }
        let is_constant = value.evaluate(None).is_ok();
        let is_on_net = |statement: &&mut Statement| {
            statement.arguments.first().is_some_and(|first| first.value.mentions(net))
        };
        let mut uses = self.statements.iter_mut().rev().filter(is_on_net);
        let sharding = uses.find(|statement| matches!(statement.op, Op::FullyShard | Op::Forward));
        let sharding = sharding.filter(|statement| statement.op == Op::FullyShard && is_constant).ok_or_else(|| {
            problem!(Syntax, "`{method}` is supported only with a constant, between `fully_shard` and the first forward")
        })?;
        set_keyword(sharding, "divide_factor", Some(value));
        Ok(Value::NONE)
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
            Some(Value::Config(name, mut policy)) if &*name == "MixedPrecisionPolicy" => {
                let param_dtype = policy.optional("param_dtype");
                let reduce_dtype = policy.optional("reduce_dtype").or(param_dtype.clone());
                let reduce_dtype =
                    reduce_dtype.filter(|dtype| dtype.expr() != Ok(DType::Float32.into()));
                for (keyword, dtype) in
                    [("param_dtype", param_dtype), ("reduce_dtype", reduce_dtype)]
                {
                    arguments =
                        dtype.into_iter().fold(arguments, |all, dtype| all.with(keyword, dtype));
                }
                policy.finish()?;
            }
            Some(other) => return Err(other.is_not("a `MixedPrecisionPolicy`")),
            None => {}
        }
        let module = arguments.positional(0).cloned().unwrap_or(Value::NONE);
        let parts = if let Value::List(parts, _) = &module {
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
            self.sharding.groups.entry(net.clone()).or_default().push(group);
            return Ok(module);
        }
        let mut statement = arguments.statement(Op::FullyShard)?;
        if let Some((net, groups)) =
            module.name().and_then(|net| self.sharding.groups.remove_entry(net))
        {
            statement = self.with_groups(statement, &net, groups)?;
        }
        self.sharding.nets.extend(module.name().cloned());
        self.push(statement)?;
        Ok(if module.name().is_some() { module } else { Value::Done })
    }

    /// Merges the `fully_shard` calls on a net's layers into the statement for the net itself.
    fn with_groups(
        &mut self,
        root: Statement,
        net: &Name,
        mut groups: Vec<Group>,
    ) -> Result<Statement> {
        let layers = self.layers(net)?;
        let has_weights =
            |layer: &usize| layers.get(*layer).is_some_and(|layer| !layer.parameters().is_empty());
        // A layer reshards after the forward by default, so saying so is no difference from the root.
        let reshards = Argument::keyword("reshard_after_forward", true);
        let has_root_default =
            root.arguments.iter().all(|option| option.keyword != reshards.keyword);
        for group in &mut groups {
            group.layers.retain(has_weights);
            group.options.retain(|option| !(has_root_default && *option == reshards));
            let is_alike = group.options.len() + 1 == root.arguments.len()
                && group.options.iter().all(|option| root.arguments.contains(option));
            if !is_alike {
                return Err(problem!(
                    Syntax,
                    "options that differ from those of the whole net are not supported"
                )
                .at(group.position));
            }
        }
        let are_single = groups.iter().all(|group| group.layers.len() < 2);
        require!(
            are_single,
            Syntax,
            "a group of several layers that have parameters is not supported"
        );
        Ok(root.keyword("groups", Expr::list(groups.into_iter().flat_map(|group| group.layers))))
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
                Value::Config(name, options) if name.ends_with("wiseParallel") => {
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
