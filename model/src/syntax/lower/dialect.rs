//! The few forms that mean one thing in a plain program and another in Python, such as `sum(x)`.

use std::collections::BTreeSet;

use super::Lowering;
use super::facts::Query;
use super::value::{Sequence, Value};
use crate::diagnostic::{Result, require};
use crate::syntax::tree::Node;

/// The built-in functions of Python that have the name of an op, and another meaning on a tensor.
const REDUCTIONS: [&str; 5] = ["sum", "max", "min", "all", "any"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Dialect {
    /// The text calls `mesh(...)` and never names PyTorch, as a printed program does. A bare name is an op.
    #[default]
    Plain,
    /// The text calls `mesh(...)` and names PyTorch. A form that could be read both ways is refused.
    Mixed,
    /// The text could run as Python.
    Python,
}

impl Dialect {
    pub fn of(words: &BTreeSet<&str>, calls_mesh: bool) -> Self {
        match (calls_mesh, words.contains("torch") || words.contains("import")) {
            (false, _) => Self::Python,
            (true, true) => Self::Mixed,
            (true, false) => Self::Plain,
        }
    }
}

impl Lowering<'_> {
    fn dialect_here(&self) -> Dialect {
        if self.in_spelling { Dialect::Plain } else { self.dialect }
    }

    /// Refuses an unassigned name, outside a call, that Python would read as one of its built-ins.
    pub(super) fn require_no_builtin(&self, word: &str) -> Result<()> {
        let is_builtin = match self.dialect_here() {
            Dialect::Plain => false,
            Dialect::Mixed => word == "float",
            Dialect::Python => matches!(word, "float" | "bool") || REDUCTIONS.contains(&word),
        };
        require!(
            !is_builtin,
            Syntax,
            "Python's own `{word}` is not supported here; write `torch.{word}`"
        );
        Ok(())
    }

    /// Refuses a call such as `sum(x)`, where Python goes through the rows of `x`.
    pub(super) fn require_unambiguous(&mut self, name: &str, values: &[Value]) -> Result<()> {
        let first = values.first().map(|first| {
            if let Value::List(pair, Sequence::Extremes) = first { &pair[0] } else { first }
        });
        let Some(tensor) = first.and_then(Value::tensor).filter(|_| REDUCTIONS.contains(&name))
        else {
            return Ok(());
        };
        let differs = match (self.dialect_here(), name, values.len()) {
            (Dialect::Python, ..) | (Dialect::Mixed, "sum", 2) => true,
            (Dialect::Mixed, "sum", 1) => self.ask(tensor, Query::Ndim)? > 1,
            (Dialect::Mixed, "max" | "min", 2) => self.ask(tensor, Query::Ndim)? == 0,
            _ => false,
        };
        require!(
            !differs,
            Syntax,
            "Python's own `{name}` is not supported on a tensor; write `torch.{name}`"
        );
        Ok(())
    }

    /// Outside Python, the result of `max` or `min` along a dimension serves as its values.
    pub(super) fn as_operand(&mut self, value: Value) -> Value {
        match value {
            Value::List(pair, Sequence::Extremes) if self.dialect != Dialect::Python => {
                self.half_of(pair, false)
            }
            value => value,
        }
    }

    /// Like [`as_operand`](Self::as_operand), for the items of a list too.
    pub(super) fn as_operands(&mut self, value: Value) -> Value {
        match self.as_operand(value) {
            Value::List(items, kind) => {
                Value::List(items.into_iter().map(|item| self.as_operand(item)).collect(), kind)
            }
            value => value,
        }
    }

    /// The statement `y = max(x, 0)` gives only the values, unlike `y = x.max(0)`.
    pub(super) fn as_plain_statement(&mut self, source: &Node, value: Value) -> Value {
        let is_bare = source.call_of("max").or(source.call_of("min")).is_some();
        if is_bare { self.as_operand(value) } else { value }
    }
}
