//! Evaluates an expression at parse time, and emits a statement for each tensor op in it.

use super::dialect::Dialect;
use super::value::{Arguments, CallArgument, Object, Sequence, Value};
use super::{Lowering, calls};
use crate::diagnostic::{Position, Result, problem, require};
use crate::syntax::tree::{Form, Item, Label, Node};
use crate::{DType, Expr, Name};

/// Module prefixes of ops, layers and dtypes, which are ignored.
const MODULES: [&str; 17] = [
    "torch",
    "nn",
    "functional",
    "F",
    "linalg",
    "optim",
    "utils",
    "math",
    "distributed",
    "tensor",
    "dist",
    "_tensor",
    "fsdp",
    "device_mesh",
    "parallel",
    "testing",
    "DTensor",
];
/// Modules that only query or configure the environment, and so have no effect on a program.
pub(super) const ENVIRONMENT: [&str; 7] =
    ["os", "sys", "time", "logging", "warnings", "cuda", "accelerator"];
const OTHER_DTYPES: [&str; 11] = [
    "float16",
    "half",
    "float64",
    "double",
    "int8",
    "int16",
    "int32",
    "int",
    "uint8",
    "complex64",
    "float8_e4m3fn",
];
/// Reading a constant of up to this size does not count toward the program's expanded size.
const SMALL: usize = 8;

/// The value of a reserved word, such as `True` or `float32`.
pub(super) fn constant(word: &str) -> Option<Expr> {
    Some(match word {
        "True" => true.into(),
        "False" => false.into(),
        "None" => Expr::None,
        "inf" => f64::INFINITY.into(),
        "float" => DType::Float32.into(),
        "long" => DType::Int64.into(),
        _ => DType::ALL.into_iter().find(|dtype| dtype.name() == word)?.into(),
    })
}

pub(super) fn is_module(word: &str) -> bool {
    MODULES.contains(&word)
}

/// What a name holds once its iterator has been read.
pub(super) fn used_up(name: &str) -> Value {
    Value::Refused(problem!(
        Syntax,
        "`{name}` is not supported here, since an iterator can be read only once"
    ))
}

impl Lowering<'_> {
    pub(super) fn evaluate(&mut self, node: &Node) -> Result<Value> {
        if self.in_spelling {
            return self.form(node);
        }
        let outer = std::mem::replace(&mut self.site, node.site.clone());
        let value = self.form(node).map_err(|mistake| mistake.at(self.site.position));
        self.site = outer;
        value
    }

    fn form(&mut self, node: &Node) -> Result<Value> {
        Ok(match &node.form {
            Form::Word(word) => self.read(word)?,
            Form::Number(number) => (*number).into(),
            Form::Str(text) => Expr::Str(text.clone()).into(),
            Form::Text(fields) => {
                self.arguments(fields).map(|_| Value::environment("this string"))?
            }
            Form::Ellipsis => Value::Ellipsis,
            Form::List(items) => Value::list(self.values(items)?),
            Form::Tuple(items) => Value::tuple(self.values(items)?),
            Form::Dict(pairs) => {
                let pair = |(key, value): &(_, _)| Ok((self.evaluate(key)?, self.evaluate(value)?));
                Value::Dict(pairs.iter().map(pair).collect::<Result<_>>()?)
            }
            Form::Comprehension(parts) => self.comprehension(parts)?,
            Form::Attribute(base, name) => {
                // `F.float32` is the dtype even if the program also has a tensor named `F`.
                let is_member = is_module(name) || constant(name).is_some();
                let base = match base.word().filter(|word| is_member && is_module(word)) {
                    Some(module) => Value::Word(module.clone()),
                    None => self.receiver(base)?,
                };
                self.attribute(base, name)?
            }
            Form::Call(callee, items) => self.call_node(callee, items)?,
            Form::Index(parts) => {
                let (base, index) = (self.evaluate(&parts[0])?, self.evaluate(&parts[1])?);
                self.index(base, index)?
            }
            Form::Slice(parts) => {
                let mut part = |at: usize| {
                    parts[at].as_ref().map_or(Ok(Value::NONE), |node| self.evaluate(node))
                };
                Value::Slice(Box::new([part(0)?, part(1)?, part(2)?]))
            }
            Form::Unary(operator, operand) => {
                let operand = self.evaluate(operand)?;
                self.unary(operator, operand)?
            }
            Form::Binary(operator @ ("and" | "or"), parts) => {
                self.short_circuit(operator, parts)?
            }
            Form::Binary(operator, parts) => {
                let (left, right) = (self.evaluate(&parts[0])?, self.evaluate(&parts[1])?);
                self.binary(left, operator, right)?
            }
            Form::Conditional(parts) => self.conditional(parts)?,
        })
    }

    pub(super) fn read(&mut self, word: &Name) -> Result<Value> {
        let value = match self.names.get(word) {
            Some(Value::Refused(mistake)) => return Err(mistake.clone()),
            Some(value) => value.clone(),
            None if &**word == "__name__" => Expr::string("__main__").into(),
            None => {
                self.require_no_builtin(word)?;
                constant(word).map_or_else(|| Value::Word(word.clone()), Value::Data)
            }
        };
        if !self.in_spelling {
            value.held().for_each(|name| self.require_current(name));
            if value.nodes().into_iter().any(Value::is_iterator) {
                self.names.insert(word.clone(), used_up(word));
            }
        }
        self.add_size(value.size().saturating_sub(SMALL)).map(|()| value)
    }

    /// Evaluates the expression before a dot.
    pub(super) fn receiver(&mut self, node: &Node) -> Result<Value> {
        match self.evaluate(node)? {
            Value::Word(word) if node.word().is_none() && !is_module(&word) => {
                Err(calls::unsupported(&word).at(node.site.position))
            }
            value => Ok(value),
        }
    }

    fn attribute(&mut self, base: Value, name: &Name) -> Result<Value> {
        match base {
            // Outside Python, a module prefix is ignored even before a tensor's name, so `torch.x` is `x`.
            Value::Word(module) if is_module(&module) => match self.member(&module, name)? {
                Value::Word(word)
                    if self.dialect != Dialect::Python
                        && self.is_live(&word)
                        && !is_module(&word) =>
                {
                    self.read(name)
                }
                member => Ok(member),
            },
            Value::List(pair, Sequence::Extremes) if matches!(&**name, "values" | "indices") => {
                Ok(self.half_of(pair, &**name == "indices"))
            }
            Value::List(_, Sequence::Extremes) if self.dialect != Dialect::Python => {
                let values = self.as_operand(base);
                self.attribute(values, name)
            }
            Value::Named(_, Object::Tensor) => self.tensor_attribute(base, name),
            Value::Named(..) | Value::Part(..) => self.training_attribute(base, name),
            Value::Mesh(axes) => self.mesh_attribute(&axes, name),
            Value::Opaque(..) => Ok(base),
            _ => Err(self.has_no(&base, name)),
        }
    }

    /// Resolves a name in `math` or one of PyTorch's modules.
    pub(super) fn member(&self, module: &str, name: &Name) -> Result<Value> {
        require!(
            !OTHER_DTYPES.contains(&&**name),
            Syntax,
            "`{name}` is not supported; the dtypes are float32, bfloat16, int64 and bool"
        );
        Ok(match &**name {
            "pi" => std::f64::consts::PI.into(),
            "e" => std::f64::consts::E.into(),
            "nan" => return Err(problem!(Syntax, "`nan` is not supported")),
            word if ENVIRONMENT.contains(&word) => Value::environment(&format!("`{word}`")),
            word => constant(word)
                .map_or_else(|| Value::Word(calls::qualified(module, name)), Value::Data),
        })
    }

    pub(super) fn has_no(&self, base: &Value, name: &str) -> crate::Diagnostic {
        match base {
            Value::Word(word) => self.undefined(word),
            _ if base.tensor().is_some() && calls::is_known(name) => {
                problem!(Syntax, "`{name}` is a method: write `.{name}()`")
            }
            _ => problem!(Syntax, "`.{name}` is not supported on {base}"),
        }
    }

    pub(super) fn undefined(&self, word: &str) -> crate::Diagnostic {
        let hint = crate::diagnostic::suggestion(word, self.names.keys().map(|name| &**name));
        problem!(Name, "`{word}` is not defined{hint}")
    }

    fn values(&mut self, items: &[Item]) -> Result<Vec<Value>> {
        Ok(self.arguments(items)?.0.into_iter().map(|given| given.value).collect())
    }

    pub(super) fn arguments(&mut self, items: &[Item]) -> Result<Arguments> {
        let mut arguments = Vec::new();
        for Item { label, node, position } in items {
            let position = if self.in_spelling { Position::default() } else { *position };
            let given = |keyword, value| CallArgument { keyword, value, position };
            match (label, self.evaluate(node)?) {
                (Label::None, value) => arguments.push(given(None, value)),
                (Label::Keyword(keyword), value) => {
                    arguments.push(given(Some(keyword.clone()), value))
                }
                (Label::Star, values) => {
                    arguments
                        .extend(self.items(values)?.into_iter().map(|value| given(None, value)));
                }
                (Label::Stars, Value::Dict(pairs)) => {
                    for (key, value) in pairs {
                        arguments.push(given(Some(identifier(&key)?), value));
                    }
                }
                (Label::Stars, other) => return Err(other.is_not("a dictionary").at(position)),
            }
        }
        Ok(Arguments(arguments))
    }

    /// The items that iterating over `value`, or unpacking it, yields.
    pub(super) fn items(&mut self, value: Value) -> Result<Vec<Value>> {
        match value {
            Value::List(items, _) => Ok(items),
            Value::Named(_, Object::Tensor) => {
                let rows = self.call("unbind", Arguments::of([value]))?;
                self.items(rows)
            }
            Value::Named(..) | Value::Part(..) => self.training_items(value),
            _ => Err(value.is_not("a list")),
        }
    }

    fn comprehension(&mut self, [item, target, source]: &[Node; 3]) -> Result<Value> {
        let source = self.evaluate(source).and_then(|source| self.items(source))?;
        let outer: Vec<_> =
            target.names().into_iter().map(|name| (self.names.get(&name).cloned(), name)).collect();
        let each = |value| {
            self.add_size(item.site.bytes.len())?;
            self.unpack(target, value, &mut |lowering, name, value| {
                lowering.names.insert(name.clone(), value);
                Ok(())
            })?;
            self.evaluate(item)
        };
        let items = source.into_iter().map(each).collect::<Result<_>>();
        outer.into_iter().for_each(|(value, name)| self.restore(name, value));
        items.map(|items| Value::List(items, Sequence::Generator))
    }

    pub(super) fn restore(&mut self, name: Name, value: Option<Value>) {
        match value {
            Some(value) => self.names.insert(name, value),
            None => self.names.remove(&name),
        };
    }
}

/// Checks that a string is an identifier, since it will be printed as a keyword.
pub(super) fn identifier(value: &Value) -> Result<Name> {
    let is_word = |text: &&Name| {
        text.starts_with(|first: char| first.is_alphabetic() || first == '_')
            && crate::syntax::lex::word_length(text) == text.len()
    };
    value.string().filter(is_word).cloned().ok_or_else(|| value.is_not("one word in quotes"))
}
