//! Lowers assignments, which name a temporary, define a constant or make an alias.

use super::aliasing::Change;
use super::evaluate::{constant, is_module};
use super::operators::{folded, op_of};
use super::value::{Arguments, Object, Origin, Part, Sequence, Value};
use super::{Lowering, calls};
use crate::diagnostic::{Result, problem, require};
use crate::limits::MAX_NESTING;
use crate::syntax::tree::{Form, Label, Node};
use crate::{Expr, Name, Op, Statement};

type Bind<'b, 't> = &'b mut dyn FnMut(&mut Lowering<'t>, &Name, Value) -> Result<()>;

pub(super) fn require_free(name: &str) -> Result<()> {
    let is_reserved = matches!(name, "for" | "in" | "del" | "pass") || constant(name).is_some();
    require!(!is_reserved, Syntax, "`{name}` cannot be used as a name");
    Ok(())
}

impl<'t> Lowering<'t> {
    pub(super) fn assignment(&mut self, targets: &[Node], source: &Node) -> Result<()> {
        for name in targets.iter().flat_map(Node::names) {
            self.materialize_aliases(&name)?;
        }
        let mut value = self.evaluate(source)?;
        if targets[0].word().is_some() {
            value = self.as_plain_statement(source, value);
        }
        let is_chain = targets.len() > 1;
        for (index, target) in targets.iter().enumerate() {
            let is_unpacking = matches!(target.form, Form::List(_) | Form::Tuple(_));
            require!(
                !is_chain || !is_unpacking,
                Syntax,
                "unpacking is not supported in a chain of `=`"
            );
            self.assign_at_once(target, value.clone())?;
            if let Some(name) = target.word().filter(|_| index + 1 < targets.len()) {
                value = self.read(name)?;
            }
        }
        Ok(())
    }

    /// Assigns all names of a target. In `a, b = b, a`, the first assignment must not change what the second reads.
    fn assign_at_once(&mut self, target: &Node, value: Value) -> Result<()> {
        let mut pairs: Vec<(Name, Value)> = Vec::new();
        self.unpack(target, value, &mut |this, name, mut value| {
            let is_replaced = |held: &Name| pairs.iter().any(|(earlier, _)| earlier == held);
            if value.held().any(is_replaced) {
                require!(value.variable().is_some(), Syntax, "swapping {value} is not supported");
                value = this.alias(&value).and_then(|alias| this.emit(alias))?;
            }
            pairs.retain(|(earlier, _)| earlier != name);
            pairs.push((name.clone(), value));
            Ok(())
        })?;
        pairs.into_iter().try_for_each(|(name, value)| {
            // An earlier name of the same line may have become an alias of this one.
            self.materialize_aliases(&name).and_then(|()| self.assign(&name, value))
        })
    }

    pub(super) fn update(&mut self, target: &Node, operator: &str, source: &Node) -> Result<()> {
        let old = self.evaluate(target).map(|old| self.as_operand(old))?;
        let operand = self.evaluate(source)?;
        // PyTorch has no in-place `@`, so Python assigns a new tensor.
        if let Some(op) = op_of(operator).filter(|_| old.tensor().is_some() && operator != "@") {
            return self.call(&format!("{op}_"), Arguments::of([old, operand])).map(drop);
        }
        // One holder is the name, and one is `old`.
        require!(
            !old.is_list_shared_beyond(2),
            Syntax,
            "`{operator}=` is not supported on a list that something else refers to"
        );
        let may_be_tensor = matches!(old, Value::Opaque(_, Origin::Program));
        require!(!may_be_tensor, Syntax, "`{operator}=` is not supported on {old}");
        let value = self.binary(old, operator, operand)?;
        self.unpack(target, value, &mut Self::assign)
    }

    /// Unpacks `value` into an assignment's target, and calls `bind` for each name.
    pub(super) fn unpack(&mut self, target: &Node, value: Value, bind: Bind<'_, 't>) -> Result<()> {
        let locate = |mistake: crate::Diagnostic| mistake.at(target.start);
        match &target.form {
            Form::Word(name) => {
                require_free(name).map_err(locate).and_then(|()| bind(self, name, value))
            }
            Form::List(targets) | Form::Tuple(targets)
                if targets.iter().all(|item| item.label == Label::None) =>
            {
                let items = self.items(value)?;
                let (wanted, given) = (targets.len(), items.len());
                require!(
                    wanted == given,
                    Argument,
                    "{given} values do not unpack into {wanted} names"
                );
                targets
                    .iter()
                    .zip(items)
                    .try_for_each(|(target, item)| self.unpack(&target.node, item, bind))
            }
            Form::Attribute(base, name) => {
                let base = self.evaluate(base)?;
                self.set_attribute(base, name, value)
            }
            Form::Index(parts) => match (self.evaluate(&parts[0])?, self.evaluate(&parts[1])?) {
                (Value::Part(optimizer, Part::ParameterGroup), key)
                    if key.string().is_some_and(|key| &**key == "lr") =>
                {
                    self.push(Statement::new(Op::SetLr).arg(optimizer).arg(value.expr()?))
                }
                (Value::Opaque(what, _), _) if &*what == "`os`" => Ok(()),
                _ => Err(locate(problem!(Syntax, "assigning to an index is not supported"))),
            },
            _ => Err(locate(problem!(Syntax, "expected a name to assign to"))),
        }
    }

    fn set_attribute(&mut self, base: Value, attribute: &str, value: Value) -> Result<()> {
        match (&base, attribute, &value) {
            (Value::Named(leaf, Object::Tensor), "grad", _) if value.is_none() => {
                self.drop_gradient(leaf, Change::DropGradient)
            }
            (Value::Named(_, Object::Tensor), "requires_grad", _) => {
                self.require_grad(Arguments::of([base, value])).map(drop)
            }
            (
                Value::Part(net, Part::Layer(second)),
                "weight",
                Value::Part(own, Part::Weight(first)),
            ) if own == net => self.push(Statement::new(Op::Tie).arg(net).arg(*first).arg(*second)),
            _ => Err(problem!(Syntax, "assigning {value} to `.{attribute}` is not supported")),
        }
    }

    /// Whether a statement has assigned this very name, and nothing has released it.
    pub(super) fn is_live(&self, name: &Name) -> bool {
        self.names.get(name).and_then(Value::name) == Some(name)
    }

    pub(super) fn assign(&mut self, name: &Name, value: Value) -> Result<()> {
        let is_variable = self.step().is_some_and(|step| step.variable == &**name);
        require!(!is_variable, Name, "the loop variable cannot be assigned");
        let value = self.as_net(value)?;
        let object = match &value {
            Value::Named(own, _) if own == name => return Ok(()),
            Value::Named(_, object) if self.rename(&value, name) => *object,
            // The loop may read the name in its next step, so the assignment needs a real statement.
            Value::Named(_, object @ (Object::Tensor | Object::Number))
                if (self.is_live(name) && self.step().is_some())
                    || self.producer(&value).is_some() =>
            {
                self.alias(&value).and_then(|alias| self.push(alias.assign(name.clone())))?;
                *object
            }
            // The op returns nothing. Keep the assignment, so that validation reports it.
            Value::Done => {
                self.statements
                    .last_mut()
                    .into_iter()
                    .for_each(|last| last.target = Some(name.clone()));
                Object::Tensor
            }
            _ => return self.keep(name, folded(value)),
        };
        self.invalidate_aliases(name);
        self.names.insert(name.clone(), Value::Named(name.clone(), object));
        Ok(())
    }

    /// Renames a temporary to `name`, unless the rest of the line still reads the name's old value.
    fn rename(&mut self, value: &Value, name: &Name) -> bool {
        let (Some(last), Some(temporary)) = (self.producer(value), value.name()) else {
            return false;
        };
        let mentions = |statement: &Statement| {
            statement.arguments.iter().any(|argument| argument.value.mentions(name))
        };
        let first = (self.line_start..last)
            .find(|&at| self.statements[at].target.as_ref() == Some(temporary));
        let first = first.unwrap_or(last);
        if self.statements[first + 1..].iter().any(mentions) {
            return false;
        }
        for statement in &mut self.statements[first..] {
            if statement.target.as_ref() == Some(temporary) {
                statement.target = Some(name.clone());
            }
            statement
                .arguments
                .iter_mut()
                .for_each(|argument| argument.value.replace(temporary, &name.into()));
        }
        self.facts.rename(temporary, name, self.line_start);
        self.fresh.retain(|own| own != temporary);
        true
    }

    /// A statement that returns the same number, or the same tensor with its autograd history.
    fn alias(&mut self, tensor: &Value) -> Result<Statement> {
        if tensor.is_computed_number() {
            return Ok(Statement::new(Op::Number).arg(tensor.expr()?));
        }
        let dtype = self.tensor_attribute(tensor.clone(), "dtype")?;
        Ok(Statement::new(Op::To).arg(tensor.expr()?).arg(dtype.expr()?))
    }

    /// Binds a name at parse time, without a statement. The value is substituted wherever the name is read.
    pub(super) fn keep(&mut self, name: &Name, value: Value) -> Result<()> {
        for node in value.nodes() {
            let words = match node {
                Value::Word(word) if !is_module(word) && !calls::is_known(word) => {
                    vec![word.into()]
                }
                Value::List(_, Sequence::Generator) => {
                    return Err(problem!(
                        Syntax,
                        "naming a generator is not supported; make it a list"
                    ));
                }
                Value::Data(expr) => expr.nodes().into_iter().cloned().collect(),
                _ => Vec::new(),
            };
            for word in words {
                if let Expr::Name(word) = word
                    && self.step().is_none_or(|step| *step.variable != *word)
                {
                    return Err(self.undefined(&word));
                }
            }
        }
        require!(value.depth() <= MAX_NESTING, Limit, "this nests more than {MAX_NESTING} deep");
        require!(
            value.held().all(|held| held != name),
            Syntax,
            "a list that replaces one of its tensors is not supported"
        );
        self.unbind(name)?;
        for held in value.held() {
            self.fresh.retain(|own| own != held);
            self.aliases.insert(name.clone());
        }
        self.names.insert(name.clone(), value);
        Ok(())
    }

    pub(super) fn unbind(&mut self, name: &Name) -> Result<()> {
        if self.is_live(name) {
            self.materialize_aliases(name)?;
            self.invalidate_aliases(name);
            self.release(vec![name.clone()])?;
        }
        self.names.remove(name);
        Ok(())
    }

    fn aliases_of(&mut self, name: &Name) -> Vec<Name> {
        let Self { aliases, names, .. } = self;
        aliases.retain(|alias| {
            names.get(alias).is_some_and(|value| value.held().any(|held| held != alias))
        });
        self.added_bytes += aliases.len() / 16;
        aliases
            .iter()
            .filter(|alias| names[*alias].held().any(|held| held == name))
            .cloned()
            .collect()
    }

    /// Gives each alias of `name` a statement of its own, so that it keeps its tensor when `name` is reassigned.
    pub(super) fn materialize_aliases(&mut self, name: &Name) -> Result<()> {
        self.aliases_of(name).iter().try_for_each(|alias| self.materialize(alias))
    }

    pub(super) fn materialize(&mut self, name: &Name) -> Result<()> {
        let aliased =
            self.names.get(name).filter(|value| value.variable().is_some_and(|own| own != name));
        if let Some(tensor @ Value::Named(_, object)) = aliased.cloned() {
            let statement = self.alias(&tensor)?.assign(name.clone());
            self.push(statement)?;
            self.names.insert(name.clone(), Value::Named(name.clone(), object));
        }
        Ok(())
    }

    pub(super) fn invalidate_aliases(&mut self, name: &Name) {
        for alias in self.aliases_of(name) {
            let mistake = problem!(
                Syntax,
                "`{alias}` is not supported here, since it contains `{name}`, which has been reassigned"
            );
            self.names.insert(alias, Value::Refused(mistake));
        }
    }
}
