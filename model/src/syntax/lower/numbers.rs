//! Lowers Python's arithmetic on the numbers that a program computes, such as the result of `item`.

use super::Lowering;
use super::facts::Query;
use super::value::Value;
use crate::diagnostic::{Result, require};
use crate::{DType, Expr, Op};

impl Lowering<'_> {
    pub(super) fn on_numbers(
        &mut self,
        left: Value,
        operator: &str,
        right: Value,
    ) -> Result<Value> {
        let is_known =
            matches!(operator, "+" | "-" | "*" | "/" | "<" | "<=" | ">" | ">=" | "==" | "!=");
        require!(
            is_known,
            Syntax,
            "`{operator}` is not supported on a number computed from a tensor"
        );
        self.run(Op::Number, [left, Expr::string(operator).into(), right])
    }

    /// Python's `float`, `int` or `bool` of a computed number, or of a tensor's only element.
    pub(super) fn convert(&mut self, to: &str, value: Value) -> Result<Value> {
        let number = if value.tensor().is_some() { self.run(Op::Item, [value])? } else { value };
        let name = number.name().cloned().expect("a statement computes the number");
        match (to, DType::ALL[self.ask(&name, Query::DType)?]) {
            ("float", DType::Float32) | ("int", DType::Int64) | ("bool", DType::Bool) => Ok(number),
            ("float", _) => self.on_numbers(number, "*", 1.0.into()),
            ("bool", _) => self.on_numbers(number, "!=", 0.into()),
            (_, dtype) => {
                require!(
                    dtype == DType::Bool,
                    Syntax,
                    "`int` is not supported on a floating tensor; use `.long()`"
                );
                self.on_numbers(number, "*", 1.into())
            }
        }
    }
}
