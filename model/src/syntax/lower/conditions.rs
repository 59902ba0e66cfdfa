//! Lowers conditions and assertions. Only a constant decides what runs. Under any other condition, the text may
//! only print or choose a device.

use super::Lowering;
use super::value::{Origin, Value};
use crate::diagnostic::{Result, require};
use crate::syntax::tree::{Action, Form, Line, Node};
use crate::{Family, Op};

/// Whether a function or method of this name may change the program's state, or check it.
pub(super) fn has_effect(name: &str) -> bool {
    let changes_state =
        |op: Op| !op.has_result() && matches!(op.family(), Family::Training | Family::Program);
    name.ends_with('_')
        || Op::from_name(name).is_some_and(changes_state)
        || ["set_requires", "set_gradient", "manual_seed", "assert"]
            .iter()
            .any(|start| name.starts_with(start))
        || matches!(name, "parallelize_module" | "exit" | "_exit" | "abort")
}

fn is_pure(node: &Node) -> bool {
    !node.contains(&|part| part.called_name().is_some_and(|name| has_effect(name)))
}

impl Lowering<'_> {
    /// Whether the body of an `if` runs. One that only prints may as well run on every rank and in every step.
    pub(super) fn runs(&mut self, condition: &Node, body: &[Line]) -> Result<bool> {
        let only_prints = |line: &Line| matches!(&line.action, Action::Evaluate(node) if node.call_of("print").is_some() && is_pure(node));
        match self.evaluate(condition).and_then(|value| value.truth()) {
            Err(_) if is_pure(condition) && body.iter().all(only_prints) => {
                self.drop_line();
                Ok(true)
            }
            truth => truth,
        }
    }

    pub(super) fn short_circuit(
        &mut self,
        operator: &str,
        [left, right]: &[Node; 2],
    ) -> Result<Value> {
        match self.evaluate(left)? {
            Value::Opaque(what, origin) => self.undecided(&what, origin, &[right]),
            left if left.truth()? == (operator == "or") => Ok(left),
            _ => self.evaluate(right),
        }
    }

    pub(super) fn conditional(
        &mut self,
        [then, condition, otherwise]: &[Node; 3],
    ) -> Result<Value> {
        match self.evaluate(condition)? {
            Value::Opaque(what, _) => {
                self.undecided(&what, Origin::Environment, &[then, otherwise])
            }
            condition => self.evaluate(if condition.truth()? { then } else { otherwise }),
        }
    }

    /// The value of a choice that depends on the opaque value `what`.
    fn undecided(&self, what: &str, origin: Origin, branches: &[&Node]) -> Result<Value> {
        require!(
            branches.iter().all(|branch| is_pure(branch)),
            Syntax,
            "a condition on {what} is not supported"
        );
        if branches.iter().all(|branch| self.is_about_devices(branch)) {
            return Ok(Value::opaque(what, origin));
        }
        Ok(Value::opaque(&format!("a choice that depends on {what}"), Origin::Program))
    }

    /// Whether the expression can only give a string, a number, a device or a rank.
    fn is_about_devices(&self, node: &Node) -> bool {
        match &node.form {
            Form::Str(_) | Form::Text(_) | Form::Number(_) => true,
            Form::Word(word) => {
                self.names.get(word).is_some_and(|it| it.may_be_device() || it.number().is_some())
            }
            Form::Call(..) => node.called_name().is_some_and(|name| {
                matches!(
                    &**name,
                    "device" | "str" | "int" | "get_rank" | "current_device" | "is_available"
                )
            }),
            Form::Attribute(_, name) => matches!(&**name, "device" | "device_type"),
            Form::Conditional(parts) => {
                self.is_about_devices(&parts[0]) && self.is_about_devices(&parts[2])
            }
            Form::Binary(_, parts) => parts.iter().all(|part| self.is_about_devices(part)),
            _ => false,
        }
    }

    pub(super) fn assert(&mut self, condition: &Node) -> Result<()> {
        if let Form::Binary("and", parts) = &condition.form {
            return parts.iter().try_for_each(|part| self.assert(part));
        }
        let condition = self.evaluate(condition)?;
        if condition.variable().is_some() {
            let truth = self.convert("bool", condition)?;
            return self.run(Op::Expect, [truth, true.into()]).map(drop);
        }
        require!(condition.truth()?, Language, "this assertion does not hold");
        Ok(())
    }
}
