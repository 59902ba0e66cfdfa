//! In-place ops: those that the language has, any other by way of a copy, and updates of a leaf.

use super::Lowering;
use super::calls::{is_known, unsupported};
use super::facts::Question;
use super::value::{Arguments, Value};
use crate::diagnostic::{Result, require};
use crate::{Expr, Name, Op, Statement};

impl Lowering<'_> {
    /// `name` ends in `_`, and the first argument is the tensor that changes.
    pub(super) fn in_place(&mut self, name: &str, mut arguments: Arguments) -> Result<Value> {
        let Some(target) = arguments.positional(0).filter(|it| it.tensor().is_some()).cloned()
        else {
            let op = Op::from_name(name).ok_or_else(|| unsupported(name))?;
            return self.op(op, arguments);
        };
        let own = super::tensors::tensor_name(&target)?;
        if let Some(leaf) = self.leaf_of_gradient(&target) {
            require!(
                name == "zero_",
                Syntax,
                "changing a gradient is not supported, except by `zero_()`"
            );
            return self.drop_gradient(&leaf).map(|()| Value::NONE);
        }
        let mut rest = Arguments(arguments.0.split_off(1));
        self.cut_history(&mut rest)?;
        if !self.is_without_grad || !self.holds(&own, Question::RequiresGrad)? {
            return self.change(name, arguments, rest).map(|()| target);
        }
        let is_leaf = self.holds(&own, Question::IsLeaf)?;
        require!(
            is_leaf,
            Syntax,
            "changing a tensor that has a history is not supported under `no_grad`"
        );
        // A leaf never changes, so a new one takes its name and its gradient.
        let changed = self.run(Op::Clone, [target.clone()])?;
        self.change(name, Arguments::of([changed.clone()]), rest)?;
        let has_grad = self.holds(&own, Question::HasGrad)?;
        let gradient = has_grad.then(|| self.run(Op::Grad, [target.clone()])).transpose()?;
        self.make_leaf(&own, &changed, true)?;
        if let Some(gradient) = gradient {
            self.push(
                Statement::new(Op::Backward).arg(own).arg(gradient.expr()?).keyword("sync", false),
            )?;
        }
        Ok(target)
    }

    fn change(&mut self, name: &str, mut target: Arguments, mut rest: Arguments) -> Result<()> {
        let op = match (Op::from_name(name), name) {
            (Some(op), _) => op,
            (_, "zero_") => {
                rest = rest.after(0.into());
                Op::Fill
            }
            (_, "sub_") => {
                let alpha = rest.take("alpha").unwrap_or(1.into());
                rest = rest.with("alpha", super::operators::folded(self.unary("-", alpha)?));
                Op::AddInPlace
            }
            _ => {
                let pure = &name[..name.len() - 1];
                if !is_known(pure) || pure.ends_with('_') {
                    return Err(unsupported(name));
                }
                // The op's backward may keep its input, which then must not change.
                let before = self.op(Op::Clone, target.clone())?;
                rest = Arguments::of([self.call(pure, rest.after(before))?]);
                Op::Copy
            }
        };
        target.0.extend(rest.0);
        self.push(target.statement(op)?)
    }

    /// The leaf, if this is `leaf.grad`. In a program that is a copy.
    fn leaf_of_gradient(&self, value: &Value) -> Option<Name> {
        let maker = &self.statements[self.maker(value)?];
        match &maker.arguments.first()?.value {
            Expr::Name(leaf) if maker.op == Op::Grad => Some(leaf.clone()),
            _ => None,
        }
    }

    pub(super) fn drop_gradient(&mut self, leaf: &Name) -> Result<()> {
        if self.holds(leaf, Question::IsLeaf)? {
            self.make_leaf(leaf, &leaf.into(), true)?;
        }
        Ok(())
    }
}
