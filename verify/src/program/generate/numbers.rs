//! Python numbers that a program computes from tensors, and then uses as operands.

use shardcheck_model::{DType, Expr, Name, Op, Role, Statement};

use super::builder::{Builder, Values};

impl Builder<'_, '_> {
    /// The name of a number: an earlier one, or the `item` of a new tensor.
    pub fn computed_number(&mut self, dtype: DType) -> Option<Name> {
        let earlier = self.checker.tensors().filter(|(_, info)| info.role == Role::Number).last();
        if let Some((name, _)) = earlier.filter(|_| self.draw.one_in(2)) {
            return Some(name.clone());
        }
        let source = self.create(&[], dtype, Values::default(), false)?;
        self.define("n", Statement::new(Op::Item).arg(source.name))
    }

    pub fn arithmetic(&mut self) -> Option<Name> {
        let dtype = self.dtype();
        let statement = Statement::new(Op::Number).arg(self.computed_number(dtype)?);
        let operator =
            self.draw.pick(&["+", "-", "*", "/", "<", "<=", ">", ">=", "==", "!=", "abs", ""]);
        let other = match operator {
            "" => return self.define("n", statement),
            "abs" => return self.define("n", statement.arg(Expr::string(operator))),
            _ if operator == "/" || self.draw.one_in(2) => {
                self.scalar_beside(dtype, Values::NONZERO)
            }
            _ => self.computed_number(dtype)?.into(),
        };
        self.define("n", statement.arg(Expr::string(operator)).arg(other))
    }
}
