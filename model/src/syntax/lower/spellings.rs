//! Spellings: functions for which PyTorch itself runs another op, or none. Each needs only an entry in this file.

use std::collections::BTreeMap;

use super::value::{Arguments, CallArgument, Value};
use super::{Lowering, definition};
use crate::diagnostic::{Result, problem};
use crate::syntax::tree::{Action, Form, Item, Label, Node};
use crate::{Expr, Name};

/// A function or method of PyTorch that the parser replaces by an expression of other ops.
#[derive(Debug)]
#[non_exhaustive]
pub struct Spelling {
    /// The function's name and parameters.
    pub signature: &'static str,
    /// The expression that replaces a call.
    pub definition: &'static str,
}

macro_rules! spellings {
    ($($signature:literal => $definition:literal,)*) => {
        &[$(Spelling { signature: $signature, definition: $definition },)*]
    };
}

impl Spelling {
    /// Every spelling.
    pub const ALL: &[Self] = spellings! {
        "zeros(*size, dtype=None, **rest)" => "full(size, 0, dtype=dtype or float32, **rest)",
        "ones(*size, dtype=None, **rest)" => "full(size, 1, dtype=dtype or float32, **rest)",
        "empty(*size, **rest)" => "zeros(size, **rest)",
        "randn_like(input, dtype=None, **rest)" => "randn(input.shape, dtype=dtype or input.dtype, **rest)",
        "rand_like(input, dtype=None, **rest)" => "rand(input.shape, dtype=dtype or input.dtype, **rest)",

        "float(input)" => "input.to(float32)",
        "bfloat16(input)" => "input.to(bfloat16)",
        "long(input)" => "input.to(int64)",
        "bool(input)" => "input.to(bool)",
        "type_as(input, other)" => "input.to(other.dtype)",
        "cpu(input)" => "input",
        "cuda(input, *device)" => "input",

        "size(input, dim=None)" => "input.shape if dim is None else input.shape[dim]",
        "dim(input)" => "input.ndim",
        "numel(input)" => "math.prod(input.shape)",
        "view_as(input, other)" => "view(input, other.shape)",
        "reshape_as(input, other)" => "reshape(input, other.shape)",
        "expand_as(input, other)" => "expand(input, other.shape)",
        "broadcast_to(input, *size)" => "expand(input, size)",
        "concat(tensors, dim=0)" => "cat(tensors, dim)",

        "square(input)" => "pow(input, 2)",
        "square_(input)" => "pow_(input, 2)",
        "clip(input, min=None, max=None)" => "clamp(input, min, max)",
        "clip_(input, min=None, max=None)" => "clamp_(input, min, max)",
        "norm(input, p=2, dim=None, keepdim=False)" => "vector_norm(input, p, dim, keepdim)",
    };

    /// The function's name in programs.
    pub fn name(&self) -> &'static str {
        self.signature.split('(').next().unwrap_or_default()
    }
}

impl Lowering<'_> {
    pub(super) fn spell_out(&mut self, spelling: &Spelling, arguments: Arguments) -> Result<Value> {
        let lines = definition(&format!("{}\n{}", spelling.signature, spelling.definition));
        let [Action::Evaluate(Node { form: Form::Call(_, params), .. }), Action::Evaluate(body)] =
            [&lines[0].action, &lines[1].action]
        else {
            unreachable!("a spelling is a call and an expression")
        };
        let outer =
            (std::mem::take(&mut self.names), std::mem::replace(&mut self.in_spelling, true));
        let scope =
            self.scope(params, arguments).map_err(|error| error.within(spelling.name(), None));
        let value = scope.and_then(|scope| {
            self.names = scope;
            self.evaluate(body)
        });
        (self.names, self.in_spelling) = outer;
        value
    }

    /// Binds arguments as Python does, except that `*size` also takes one list.
    fn scope(
        &mut self,
        params: &[Item],
        mut arguments: Arguments,
    ) -> Result<BTreeMap<Name, Value>> {
        let mut scope = BTreeMap::new();
        for Item { label, node, .. } in params {
            let name = if let Label::Keyword(name) = label {
                name
            } else {
                node.word().expect("a parameter is a word")
            };
            let value = match label {
                Label::None => arguments.required(name)?,
                Label::Keyword(_) => {
                    arguments.next(name).map_or_else(|| self.evaluate(node), Ok)?
                }
                Label::Star => {
                    match std::iter::from_fn(|| arguments.next(name)).collect::<Vec<_>>() {
                        mut one if matches!(one[..], [Value::List(..)]) => one.remove(0),
                        several => Value::tuple(several),
                    }
                }
                Label::Stars => {
                    let pair = |CallArgument { keyword, value, position }| {
                        let too_many = || problem!(Argument, "too many arguments").at(position);
                        Ok((Expr::Str(keyword.ok_or_else(too_many)?).into(), value))
                    };
                    Value::Dict(arguments.0.drain(..).map(pair).collect::<Result<_>>()?)
                }
            };
            scope.insert(name.clone(), value);
        }
        arguments.finish().map(|()| scope)
    }
}
