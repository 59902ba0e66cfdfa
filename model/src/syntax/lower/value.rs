//! The values of expressions at parse time, and the arguments of a call.

use std::fmt;
use std::rc::Rc;

use crate::diagnostic::{Diagnostic, Position, Result, problem};
use crate::syntax::tree::Line;
use crate::{Argument, Expr, Family, LayerKind, Name, Number, Op, Statement};

#[derive(Clone, Debug)]
pub(super) enum Value {
    /// A number, arithmetic on the loop variable, `None`, a string, a dtype or a placement.
    Data(Expr),
    List(Vec<Value>, Sequence),
    Dict(Vec<(Value, Value)>),
    /// A tensor, number, net or optimizer that a statement has assigned to this name.
    Named(Name, Object),
    /// A part of the net or optimizer with this name.
    Part(Name, Part),
    /// The mesh or a submesh, as the indices of its axes.
    Mesh(Vec<usize>),
    /// An unassigned name, which is a module, an op or a mistake.
    Word(Name),
    /// An object that only holds its arguments, such as `MixedPrecisionPolicy(...)`.
    Config(Name, Arguments),
    /// A layer that is not yet in a net, with a number that tells it from an equal one.
    Layer(LayerKind, Arguments, usize),
    Slice(Box<[Value; 3]>),
    Ellipsis,
    /// A function's body, and the number of functions that its definition is in.
    Function(Rc<[Line]>, usize),
    /// A value unknown at parse time, such as a device or a rank, with a description for messages. It may be
    /// printed, or passed where it has no effect.
    Opaque(Name, Origin),
    /// A poisoned name, any use of which reports this mistake.
    Refused(Diagnostic),
    /// The result of an op that returns nothing.
    Done,
}

/// The Python type of a sequence.
#[derive(Clone, Debug)]
pub(super) enum Sequence {
    /// A list. Its copies share the `Rc`, whose count therefore shows whether a change would be seen elsewhere.
    List(Rc<()>),
    Tuple,
    /// The values and indices of `max` or `min` along a dimension.
    Extremes,
    Range,
    /// The result of `zip`, for example, which can be read once.
    Iterator,
    /// An iterator whose items Python computes only when they are read.
    Generator,
}

/// What an opaque value may be, from the most harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    /// A device, a rank or a string.
    Environment,
    /// Any value that cannot be changed in place, such as a dtype.
    Immutable,
    /// Possibly a tensor or a net of the program.
    Program,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Object {
    Tensor,
    /// A Python number that the program computes, such as the result of `item`.
    Number,
    Net,
    Optimizer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    Layer(usize),
    Weight(usize),
    Parameters,
    ParameterGroup,
}

impl Object {
    pub fn of(op: Op) -> Self {
        match op {
            Op::Sequential => Self::Net,
            Op::Sgd | Op::AdamW => Self::Optimizer,
            _ if op.family() == Family::Number => Self::Number,
            _ => Self::Tensor,
        }
    }
}

impl<T: Into<Expr>> From<T> for Value {
    fn from(data: T) -> Self {
        match data.into() {
            Expr::List(items) => Self::tuple(items.into_iter().map(Self::from).collect()),
            expr => Self::Data(expr),
        }
    }
}

impl Value {
    pub const NONE: Self = Self::Data(Expr::None);

    pub fn opaque(what: &str, origin: Origin) -> Self {
        Self::Opaque(what.into(), origin)
    }

    pub fn environment(what: &str) -> Self {
        Self::opaque(what, Origin::Environment)
    }

    pub fn list(items: Vec<Self>) -> Self {
        Self::List(items, Sequence::List(Rc::default()))
    }

    pub fn tuple(items: Vec<Self>) -> Self {
        Self::List(items, Sequence::Tuple)
    }

    /// The name of a tensor or a computed number.
    pub fn variable(&self) -> Option<&Name> {
        if let Self::Named(name, Object::Tensor | Object::Number) = self {
            Some(name)
        } else {
            None
        }
    }

    pub fn is_computed_number(&self) -> bool {
        matches!(self, Self::Named(_, Object::Number))
    }

    pub fn may_be_device(&self) -> bool {
        self.string().is_some() || matches!(self, Self::Opaque(_, Origin::Environment))
    }

    /// Whether reading the value in Python uses it up.
    pub fn is_iterator(&self) -> bool {
        matches!(
            self,
            Self::List(_, Sequence::Iterator | Sequence::Generator)
                | Self::Part(_, Part::Parameters)
        )
    }

    /// Whether the value is a list that more than this many values refer to.
    pub fn is_list_shared_beyond(&self, holders: usize) -> bool {
        matches!(self, Self::List(_, Sequence::List(count)) if Rc::strong_count(count) > holders)
    }

    pub fn name(&self) -> Option<&Name> {
        if let Self::Named(name, _) = self { Some(name) } else { None }
    }

    pub fn tensor(&self) -> Option<&Name> {
        if let Self::Named(name, Object::Tensor) = self { Some(name) } else { None }
    }

    pub fn is_none(&self) -> bool {
        matches!(self, Self::Data(Expr::None))
    }

    pub fn string(&self) -> Option<&Name> {
        if let Self::Data(Expr::Str(text)) = self { Some(text) } else { None }
    }

    /// The value as a number, unless it depends on the loop variable.
    pub fn number(&self) -> Option<Number> {
        if let Self::Data(expr) = self { expr.evaluate(None).ok() } else { None }
    }

    pub fn int(&self) -> Result<i64> {
        match self.number() {
            Some(Number::Int(int)) => Ok(int),
            _ => Err(self.is_not("an integer that is the same in every step")),
        }
    }

    /// Python's truth value of a constant.
    pub fn truth(&self) -> Result<bool> {
        match (self, self.number()) {
            (_, Some(number)) => Ok(number.to_f64() != 0.0),
            (Self::List(items, _), _) if !self.is_iterator() => Ok(!items.is_empty()),
            (Self::Data(Expr::None), _) => Ok(false),
            (Self::Data(Expr::DType(_)), _) => Ok(true),
            (Self::Data(Expr::Str(text)), _) => Ok(!text.is_empty()),
            _ => Err(problem!(Syntax, "a condition on {self} is not supported")),
        }
    }

    pub fn is_not(&self, wanted: &str) -> Diagnostic {
        match self {
            Self::Word(word) => problem!(Name, "`{word}` is not defined"),
            _ => problem!(Argument, "expected {wanted}, found {self}"),
        }
    }

    /// Converts the value to a statement's argument. Binding later checks that the parameter takes it.
    pub fn expr(&self) -> Result<Expr> {
        Ok(match self {
            Self::Data(expr) => expr.clone(),
            Self::List(items, _) if !self.is_iterator() => {
                Expr::List(items.iter().map(Self::expr).collect::<Result<_>>()?)
            }
            Self::Layer(kind, arguments, _) => {
                let mut arguments = arguments.clone();
                arguments.take("inplace");
                Expr::Layer(*kind, arguments.plain()?)
            }
            Self::Named(name, _) | Self::Word(name) | Self::Part(name, Part::Parameters) => {
                name.into()
            }
            _ => return Err(problem!(Syntax, "{self} is not supported as an argument here")),
        })
    }

    fn parts(&self) -> Vec<&Self> {
        match self {
            Self::List(items, _) => items.iter().collect(),
            Self::Dict(pairs) => pairs.iter().flat_map(|(key, value)| [key, value]).collect(),
            Self::Config(_, arguments) | Self::Layer(_, arguments, _) => {
                arguments.0.iter().map(|given| &given.value).collect()
            }
            Self::Slice(parts) => parts.iter().collect(),
            _ => Vec::new(),
        }
    }

    /// The value and all values nested in it.
    pub fn nodes(&self) -> Vec<&Self> {
        std::iter::once(self).chain(self.parts().into_iter().flat_map(Self::nodes)).collect()
    }

    pub fn depth(&self) -> usize {
        let own = if let Self::Data(expr) = self { expr.depth() } else { 0 };
        self.parts().into_iter().map(|part| 1 + part.depth()).max().unwrap_or(own)
    }

    /// Substitutes `by` for the loop variable.
    pub fn replace(&mut self, variable: &str, by: &Expr) {
        let parts: Vec<_> = match self {
            Self::Data(expr) => return expr.replace(variable, by),
            Self::List(items, _) => items.iter_mut().collect(),
            Self::Dict(pairs) => pairs.iter_mut().map(|(_, value)| value).collect(),
            Self::Config(_, arguments) | Self::Layer(_, arguments, _) => {
                arguments.0.iter_mut().map(|given| &mut given.value).collect()
            }
            _ => Vec::new(),
        };
        parts.into_iter().for_each(|part| part.replace(variable, by));
    }

    pub fn size(&self) -> usize {
        let size = |node: &Self| if let Self::Data(expr) = node { expr.nodes().len() } else { 1 };
        self.nodes().into_iter().map(size).sum()
    }

    /// The names of the tensors, nets and optimizers that the value refers to.
    pub fn held(&self) -> impl Iterator<Item = &Name> {
        self.nodes().into_iter().filter_map(|node| match node {
            Self::Named(name, _) | Self::Part(name, _) => Some(name),
            _ => None,
        })
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Data(expr) => return write!(f, "`{expr}`"),
            Self::Word(word) | Self::Config(word, _) => return write!(f, "`{word}`"),
            Self::Layer(kind, ..) => return write!(f, "`{}`", kind.name()),
            Self::List(_, Sequence::List(_)) => "a list",
            Self::List(_, Sequence::Tuple) => "a tuple",
            Self::List(_, Sequence::Extremes) => "a pair of `.values` and `.indices`",
            Self::List(_, Sequence::Range) => "a range",
            Self::List(_, Sequence::Iterator | Sequence::Generator) => "an iterator",
            Self::Dict(_) => "a dictionary",
            Self::Named(_, Object::Tensor) => "a tensor",
            Self::Named(_, Object::Number) => "a number computed from a tensor",
            Self::Named(_, Object::Net) => "a net",
            Self::Named(_, Object::Optimizer) => "an optimizer",
            Self::Part(_, Part::Layer(_)) => "one layer of a net",
            Self::Part(_, Part::Weight(_)) => "a layer's weight",
            Self::Part(_, Part::Parameters) => "a net's parameters",
            Self::Part(_, Part::ParameterGroup) => "an optimizer's settings",
            Self::Mesh(_) => "a mesh",
            Self::Slice(_) => "a slice",
            Self::Ellipsis => "`...`",
            Self::Function(..) => "a function",
            Self::Opaque(what, _) => what,
            Self::Refused(_) | Self::Done => "nothing",
        })
    }
}

#[derive(Clone, Debug)]
pub(super) struct CallArgument {
    pub keyword: Option<Name>,
    pub value: Value,
    pub position: Position,
}

/// The arguments of a call, with the positional ones first.
#[derive(Clone, Debug, Default)]
pub(super) struct Arguments(pub Vec<CallArgument>);

impl Arguments {
    pub fn of(values: impl IntoIterator<Item = Value>) -> Self {
        let given = |value| CallArgument { keyword: None, value, position: Position::default() };
        Self(values.into_iter().map(given).collect())
    }

    pub fn with(mut self, keyword: &str, value: impl Into<Value>) -> Self {
        let (keyword, position) = (Some(keyword.into()), Position::default());
        self.0.push(CallArgument { keyword, value: value.into(), position });
        self
    }

    pub fn after(mut self, first: Value) -> Self {
        self.0.splice(..0, Self::of([first]).0);
        self
    }

    pub fn positional(&self, index: usize) -> Option<&Value> {
        self.0.get(index).filter(|given| given.keyword.is_none()).map(|given| &given.value)
    }

    /// All the values, if none has a keyword.
    pub fn all_positional(&self) -> Option<Vec<Value>> {
        self.0.iter().map(|given| given.keyword.is_none().then(|| given.value.clone())).collect()
    }

    pub fn has(&self, keyword: &str) -> bool {
        self.0.iter().any(|given| given.keyword.as_deref() == Some(keyword))
    }

    /// Takes the argument with this keyword.
    pub fn take(&mut self, keyword: &str) -> Option<Value> {
        let index = self.0.iter().position(|given| given.keyword.as_deref() == Some(keyword))?;
        Some(self.0.remove(index).value)
    }

    /// Takes the next positional argument, or else the one with this keyword.
    pub fn next(&mut self, keyword: &str) -> Option<Value> {
        if self.positional(0).is_some() { Some(self.0.remove(0).value) } else { self.take(keyword) }
    }

    /// Like [`next`](Self::next), but treats Python's `None` as an omitted argument.
    pub fn optional(&mut self, keyword: &str) -> Option<Value> {
        self.next(keyword).filter(|value| !value.is_none())
    }

    pub fn required(&mut self, keyword: &str) -> Result<Value> {
        self.next(keyword).ok_or_else(|| problem!(Argument, "`{keyword}` is missing"))
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        let given = self.0.iter_mut().filter(|given| given.keyword.as_deref() == Some(from));
        given.for_each(|given| given.keyword = Some(to.into()));
    }

    /// Fails if any argument has not been taken.
    pub fn finish(self) -> Result<()> {
        let Some(CallArgument { keyword, position, .. }) = self.0.first() else { return Ok(()) };
        let mistake = match keyword {
            Some(keyword) => problem!(Argument, "the keyword `{keyword}` is not supported here"),
            None => problem!(Argument, "too many arguments"),
        };
        Err(mistake.at(*position))
    }

    pub fn plain(&self) -> Result<Vec<Argument>> {
        let plain = |CallArgument { keyword, value, position }: &CallArgument| {
            let value = value.expr().map_err(|mistake| mistake.at(*position))?;
            Ok(Argument { keyword: keyword.clone(), value, position: *position })
        };
        self.0.iter().map(plain).collect()
    }

    pub fn statement(&self, op: Op) -> Result<Statement> {
        Ok(Statement { arguments: self.plain()?, ..Statement::new(op) })
    }
}
