//! Lowers in-place ops, and the changes of a leaf that PyTorch allows and a statement cannot make.

use super::Lowering;
use super::aliasing::{Change, Claim};
use super::facts::Query;
use super::value::{Arguments, Origin, Value};
use crate::diagnostic::{Result, require};
use crate::{Expr, Name, Op, Statement};

impl Lowering<'_> {
    /// Lowers an in-place call, whose first argument is the tensor that changes.
    pub(super) fn in_place(&mut self, op: Op, mut arguments: Arguments) -> Result<Value> {
        let Some(target) =
            arguments.positional(0).filter(|first| first.tensor().is_some()).cloned()
        else {
            return self.op(op, arguments);
        };
        let own = super::tensors::tensor_name(&target)?;
        if let Some(leaf) =
            self.leaf_of_gradient(&target).filter(|_| op == Op::Zero && self.reads_grad)
        {
            self.drop_gradient(&leaf, Change::ZeroGradient)?;
            return Ok(Value::opaque("the result of `.grad.zero_()`", Origin::Program));
        }
        if self.reads_grad {
            self.claim(&own, Claim::IsNoGradient);
        }
        let mut rest = Arguments(arguments.0.split_off(1));
        self.detach_if_no_grad(op, &mut rest)?;
        if !self.in_no_grad || !self.holds(&own, Query::RequiresGrad)? {
            return self
                .push(Arguments([arguments.0, rest.0].concat()).statement(op)?)
                .map(|()| target);
        }
        let is_leaf = self.holds(&own, Query::IsLeaf)?;
        require!(
            is_leaf,
            Syntax,
            "changing a non-leaf tensor that requires grad is not supported under `no_grad`"
        );
        // The language forbids changing a leaf, so a new leaf takes over its name and its gradient.
        self.before_change(&own, Change::Values)?;
        let changed = self.run(Op::Clone, [target.clone()])?;
        self.push(rest.after(changed.clone()).statement(op)?)?;
        let has_grad = self.holds(&own, Query::HasGrad)?;
        let gradient = has_grad.then(|| self.run(Op::Grad, [target.clone()])).transpose()?;
        self.make_leaf(&own, &changed, true)?;
        if let Some(gradient) = gradient {
            self.push(
                Statement::new(Op::Backward).arg(own).arg(gradient.expr()?).keyword("sync", false),
            )?;
        }
        Ok(target)
    }

    /// The leaf, if `value` is its `.grad` as read on this line.
    fn leaf_of_gradient(&self, value: &Value) -> Option<Name> {
        let producer = &self.statements[self.producer(value)?];
        match &producer.arguments.first()?.value {
            Expr::Name(leaf) if producer.op == Op::Grad => Some(leaf.clone()),
            _ => None,
        }
    }

    pub(super) fn drop_gradient(&mut self, leaf: &Name, change: Change) -> Result<()> {
        self.claim(leaf, Claim::IsNoAlias);
        let has_none = self.step().is_none() && !self.holds(leaf, Query::HasGrad)?;
        if has_none || !self.holds(leaf, Query::IsLeaf)? {
            return Ok(());
        }
        self.before_change(leaf, change)?;
        self.make_leaf(leaf, &leaf.into(), true)
    }
}
