//! Lowers calls: resolves the function or method, and emits the statement of an op.

use super::Lowering;
use super::conditions::has_effect;
use super::dialect::Dialect;
use super::evaluate::is_module;
use super::facts::Query;
use super::spellings::Spelling;
use super::value::{Arguments, Object, Origin, Value};
use crate::diagnostic::{Diagnostic, Result, problem, require, suggestion};
use crate::syntax::tree::{Form, Item, Node};
use crate::{Absent, Family, LayerKind, Name, Op, Statement};

fn known() -> impl Iterator<Item = &'static str> {
    let ops = Op::ALL.iter().map(|op| op.name());
    let layers = LayerKind::ALL.iter().map(|kind| kind.name());
    ops.chain(Spelling::ALL.iter().map(Spelling::name)).chain(layers).chain([
        "Shard",
        "Replicate",
        "Partial",
        "arange",
        "eye",
        "linspace",
        "Parameter",
    ])
}

pub(super) fn is_known(name: &str) -> bool {
    name.contains('.') || known().any(|known| known == name)
}

/// A function's name, which keeps its module only where `torch` has another function of that name.
pub(super) fn qualified(module: &str, name: &Name) -> Name {
    match (module, &**name) {
        ("math", _) | ("linalg", "norm") => format!("{module}.{name}").into(),
        _ => name.clone(),
    }
}

pub(super) fn unsupported(name: &str) -> Diagnostic {
    problem!(
        Syntax,
        "`{name}` is not supported{}",
        suggestion(name, known().filter(|&other| other != name))
    )
}

impl Lowering<'_> {
    pub(super) fn call_node(&mut self, callee: &Node, items: &[Item]) -> Result<Value> {
        let Form::Attribute(base, name) = &callee.form else {
            let value = match callee.word() {
                Some(word) => self.callee(word, items.len())?,
                None => self.evaluate(callee)?,
            };
            let arguments = self.arguments(items)?;
            if let (Some(word), Value::Word(_)) = (callee.word(), &value)
                && !matches!(self.names.get(word), Some(Value::Word(_)))
                && let Some(result) = self.python_function(word, &arguments)?
            {
                return Ok(result);
            }
            return self.call_value(value, arguments);
        };
        let mut receiver = self.receiver(base).map(|receiver| self.as_operand(receiver))?;
        let arguments = self.arguments(items)?;
        // `F.relu(x)` is the op even if the program also has a tensor named `F`.
        if let Some(word) = base.word().filter(|word| is_module(word))
            && receiver.name() == Some(word)
            && self.is_whole_call(name, &arguments)
        {
            receiver = Value::Word(word.clone());
        }
        match receiver {
            Value::Word(module) if is_module(&module) => {
                if !self.in_spelling {
                    self.site.position = callee.start;
                }
                self.call(&qualified(&module, name), arguments)
            }
            Value::Named(_, Object::Tensor) => self.tensor_method(receiver, name, arguments),
            Value::Named(..) | Value::Part(..) => self.training_method(receiver, name, arguments),
            Value::Mesh(axes) => self.mesh_method(&axes, name, arguments),
            Value::Layer(..) if super::training::is_no_op(name, &arguments) => Ok(receiver),
            Value::Opaque(_, Origin::Environment) if name.starts_with("manual_seed") => {
                self.seed_device().map(|()| receiver)
            }
            // A method of an opaque value returns another opaque value, but one with side effects is refused.
            Value::Opaque(..) if !has_effect(name) => Ok(receiver),
            _ => Err(self.has_no(&receiver, name)),
        }
    }

    /// Whether these arguments alone make a complete call of the op or layer `name`.
    fn is_whole_call(&self, name: &str, arguments: &Arguments) -> bool {
        let Ok(plain) = arguments.plain() else { return false };
        match Op::from_name(name) {
            Some(op) => {
                Statement { arguments: plain, ..Statement::new(op) }.bind(self.step(), 0).is_ok()
            }
            _ => LayerKind::ALL.iter().any(|kind| kind.name() == name),
        }
    }

    /// Resolves a called name. A tensor or a number does not shadow an op, so `step(opt)` works in a loop
    /// over `step`. In a plain program, neither does a net.
    fn callee(&mut self, word: &Name, given: usize) -> Result<Value> {
        let fits_op = Op::from_name(word).is_some_and(|op| {
            op.spec().params.iter().filter(|param| param.absent == Absent::Required).count()
                <= given
        });
        let is_class = word.starts_with(char::is_uppercase) && is_known(word);
        let is_op = self.dialect == Dialect::Plain && (fits_op || is_class);
        match self.names.get(word) {
            Some(Value::Named(_, Object::Net)) if !is_op => self.read(word),
            Some(Value::Refused(_)) if !is_known(word) => self.read(word),
            Some(
                Value::Word(_)
                | Value::Config(..)
                | Value::Layer(..)
                | Value::Opaque(_, Origin::Program)
                | Value::Function(..)
                | Value::Part(..),
            ) => self.read(word),
            _ => Ok(Value::Word(word.clone())),
        }
    }

    fn call_value(&mut self, callee: Value, arguments: Arguments) -> Result<Value> {
        match callee {
            Value::Word(name) => self.call(&name, arguments),
            Value::Named(_, Object::Net)
            | Value::Part(..)
            | Value::Config(..)
            | Value::Layer(..) => self.run_module(callee, arguments),
            Value::Opaque(_, Origin::Environment) => Ok(callee),
            Value::Function(..) => Err(problem!(
                Syntax,
                "a function is supported only as a line of its own outside loops"
            )),
            _ => Err(callee.is_not("something to call")),
        }
    }

    /// Calls the function with this name, whatever module it is in.
    pub(super) fn call(&mut self, name: &str, mut arguments: Arguments) -> Result<Value> {
        for given in &mut arguments.0 {
            let is_meta = given.value.string().is_some_and(|text| &**text == "meta");
            require!(!is_meta, Syntax, "the meta device is not supported");
            given.value = self.as_operands(std::mem::replace(&mut given.value, Value::NONE));
        }
        arguments.take("device");
        if let Some(value) = self.builtin(name, &mut arguments)? {
            return Ok(value);
        }
        let lowering = Self::mesh_function(name)
            .or_else(|| Self::creation_function(name))
            .or_else(|| Self::tensor_function(name))
            .or_else(|| Self::sharding_function(name))
            .or_else(|| Self::training_function(name));
        if let Some(lowering) = lowering {
            return lowering(self, arguments);
        }
        if let Some(spelling) = Spelling::ALL.iter().find(|spelling| spelling.name() == name) {
            return self.spell_out(spelling, arguments);
        }
        match Op::from_name(name).filter(|&op| op != Op::Del) {
            Some(op) if op.family() == Family::InPlace => self.in_place(op, arguments),
            Some(op) => self.op(op, arguments),
            None => Err(unsupported(name)),
        }
    }

    pub(super) fn op(&mut self, op: Op, mut arguments: Arguments) -> Result<Value> {
        if op.family() == Family::Create {
            self.place_creation(&mut arguments)?;
        }
        if op == Op::Forward && self.in_no_grad {
            arguments.take("grad");
            arguments = arguments.with("grad", false);
        } else if !matches!(op, Op::Detach | Op::Grad | Op::Backward | Op::Expect) {
            self.detach_if_no_grad(op, &mut arguments)?;
        }
        self.emit(arguments.statement(op)?)
    }

    pub(super) fn run<const N: usize>(&mut self, op: Op, values: [Value; N]) -> Result<Value> {
        self.op(op, Arguments::of(values))
    }

    /// Under `no_grad`, detaches the operands that may require grad.
    pub(super) fn detach_if_no_grad(&mut self, op: Op, arguments: &mut Arguments) -> Result<()> {
        for given in arguments.0.iter_mut().filter(|_| self.in_no_grad).collect::<Vec<_>>() {
            let values = match &mut given.value {
                Value::List(items, _) => items.as_mut_slice(),
                value => std::slice::from_mut(value),
            };
            for value in values {
                let Some(name) = value.tensor().cloned() else { continue };
                let requires_grad = |checker: &crate::Checker| {
                    checker.tensor(&name).is_some_and(|it| it.requires_grad)
                };
                let is_sure =
                    self.sample(&name, requires_grad)?.into_iter().any(|(_, holds)| holds);
                // In the loop, a named tensor may come to require grad in a later step.
                let may_come_to = self.step().is_some() && !self.fresh.contains(&name);
                if (is_sure || may_come_to) && self.holds(&name, Query::IsDistributed)? {
                    self.has_view_without_graph |= is_sure && op.family() == Family::Shape;
                    *value = self.run(Op::Detach, [value.clone()])?;
                }
            }
        }
        Ok(())
    }
}

/// Lowers the call of one function.
pub(super) type Function<'t> = fn(&mut Lowering<'t>, Arguments) -> Result<Value>;
