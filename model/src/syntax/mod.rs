//! The parser and its result, [`Program`], which is plain data that can be built, edited and printed.
//!
//! Text passes through `decode`, `lex` and `parse` to a `tree` of Python syntax, which `lower` flattens.
//!
//! Positions take no part in equality, so that printing and then parsing is the identity.

mod decode;
mod expression;
mod lex;
mod lower;
mod parse;
mod print;
mod source_map;
mod tree;

use std::sync::Arc;

pub use lower::Spelling;
pub use source_map::SourceMap;

use crate::diagnostic::{Diagnostic, Position, Result};
use crate::{DType, LayerKind, Mesh, Number, Op, Placement};

/// A name or a string in a program, cheap to clone.
pub type Name = Arc<str>;

/// A whole program. `Display` prints text that parses back to an equal program.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Program {
    /// The first statement, `mesh(...)`.
    pub mesh: Mesh,
    /// The optional second statement, `limits(...)`.
    pub limits: RuntimeLimits,
    /// The neighbouring axes that `mesh["a", "b"]._flatten()` joins for collectives, or none.
    pub flattened: Vec<Name>,
    /// The statements before the loop; all of them, if there is none.
    pub before: Vec<Statement>,
    /// The loop.
    pub repeat: Option<Loop>,
    /// The statements after the loop, which must be empty when there is no loop.
    pub after: Vec<Statement>,
}

/// The sizes of cache and buffer pool that a program asks of the runtime. `None` leaves the runtime's default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct RuntimeLimits {
    /// Entries of the sharding propagation cache.
    pub cache_entries: Option<usize>,
    /// Buffers kept in the pool.
    pub pool_buffers: Option<usize>,
    /// Bytes kept in the pool.
    pub pool_bytes: Option<usize>,
}

impl RuntimeLimits {
    const KEYWORDS: [&str; 3] = ["cache_entries", "pool_buffers", "pool_bytes"];
}

/// `for variable in range(count):`
#[derive(Clone, Debug, PartialEq)]
pub struct Loop {
    /// The name of the loop variable.
    pub variable: Name,
    /// The number of steps.
    pub count: u64,
    /// The statements of one step.
    pub body: Vec<Statement>,
}

/// `target = op(arguments)`, `op(arguments)` or `del name`.
#[derive(Clone, Debug)]
pub struct Statement {
    /// The name assigned.
    pub target: Option<Name>,
    /// The op that is called.
    pub op: Op,
    /// The arguments as written, positional ones first.
    pub arguments: Vec<Argument>,
    /// The position of the op's name in the text.
    pub position: Position,
}

/// One argument of a call.
#[derive(Clone, Debug)]
pub struct Argument {
    /// The keyword, or `None` for a positional argument.
    pub keyword: Option<Name>,
    /// The argument's value.
    pub value: Expr,
    /// The position at which the argument starts.
    pub position: Position,
}

/// An argument's value, before the loop variable is known.
#[derive(Clone, Debug, PartialEq)]
pub enum Expr {
    /// A tensor, a net, an optimizer or the loop variable.
    Name(Name),
    /// A number, `True` or `False`.
    Number(Number),
    /// `None`
    None,
    /// A string, which has no backslash, no line break, and not both kinds of quote.
    Str(Name),
    /// A list or a tuple.
    List(Vec<Expr>),
    /// A dtype.
    DType(DType),
    /// A placement.
    Placement(Placement<i64>),
    /// A layer, such as `Linear(4, 8)`.
    Layer(LayerKind, Vec<Argument>),
    /// `-operand`
    Neg(Box<Expr>),
    /// Arithmetic.
    Binary(Box<Expr>, BinaryOp, Box<Expr>),
}

/// An arithmetic operator, with Python's meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    /// `+`
    Add,
    /// `-`
    Sub,
    /// `*`
    Mul,
    /// `/`, which gives a float.
    Div,
    /// `//`, which rounds down.
    FloorDiv,
    /// `%`, with the sign of the divisor.
    Mod,
}

impl BinaryOp {
    const ALL: [Self; 6] = [Self::Add, Self::Sub, Self::Mul, Self::Div, Self::FloorDiv, Self::Mod];

    fn symbol(self) -> &'static str {
        match self {
            Self::Add => "+",
            Self::Sub => "-",
            Self::Mul => "*",
            Self::Div => "/",
            Self::FloorDiv => "//",
            Self::Mod => "%",
        }
    }

    fn precedence(self) -> u8 {
        if matches!(self, Self::Add | Self::Sub) { 1 } else { 2 }
    }
}

impl Program {
    /// A program with no statements yet.
    pub fn new(mesh: Mesh) -> Self {
        Self {
            mesh,
            limits: RuntimeLimits::default(),
            flattened: Vec::new(),
            before: Vec::new(),
            repeat: None,
            after: Vec::new(),
        }
    }

    /// Parses text, and lowers its expressions and constants to plain statements.
    ///
    /// Names, shapes and dtypes are checked separately, by [`validate`](Self::validate).
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_bytes(text.as_bytes())
    }

    /// Parses a file's contents: UTF-8, or UTF-16 that starts with a byte-order mark.
    pub fn parse_bytes(bytes: &[u8]) -> Result<Self> {
        let (program, map) = SourceMap::parse(&Self::decode(bytes)?);
        map.syntax_mistakes.into_iter().next().map_or(Ok(program), Err)
    }

    /// The [mistakes](SourceMap::mistakes) of a [decoded](Self::decode) text.
    pub fn mistakes(text: &str) -> Vec<Diagnostic> {
        let (program, map) = SourceMap::parse(text);
        map.mistakes(text, &program)
    }

    /// Decodes a file as the parser does, with `\n` line ends, so that its lines can be quoted.
    pub fn decode(bytes: &[u8]) -> Result<String> {
        decode::text(bytes)
    }

    /// Every statement once, in the order of the text.
    pub fn statements(&self) -> impl Iterator<Item = &Statement> {
        self.before.iter().chain(self.body()).chain(&self.after)
    }

    /// Every statement once, for editing.
    pub fn statements_mut(&mut self) -> impl Iterator<Item = &mut Statement> {
        let body = self.repeat.iter_mut().flat_map(|repeat| &mut repeat.body);
        self.before.iter_mut().chain(body).chain(&mut self.after)
    }

    /// The statements of the loop, if any.
    pub fn body(&self) -> &[Statement] {
        self.repeat.as_ref().map_or(&[], |repeat| &repeat.body)
    }

    /// The loop's count, or 0.
    pub fn steps(&self) -> u64 {
        self.repeat.as_ref().map_or(0, |repeat| repeat.count)
    }
}

impl Statement {
    /// `op()`, to be completed with [`arg`](Self::arg), [`keyword`](Self::keyword) and
    /// [`assign`](Self::assign).
    pub fn new(op: Op) -> Self {
        Self { target: None, op, arguments: Vec::new(), position: Position::default() }
    }

    /// Adds a positional argument.
    #[must_use]
    pub fn arg(mut self, value: impl Into<Expr>) -> Self {
        self.arguments.push(Argument::positional(value));
        self
    }

    /// Adds a keyword argument.
    #[must_use]
    pub fn keyword(mut self, keyword: &str, value: impl Into<Expr>) -> Self {
        self.arguments.push(Argument::keyword(keyword, value));
        self
    }

    /// Names the result.
    #[must_use]
    pub fn assign(mut self, target: impl Into<Name>) -> Self {
        self.target = Some(target.into());
        self
    }
}

impl PartialEq for Statement {
    fn eq(&self, other: &Self) -> bool {
        (&self.target, self.op, &self.arguments) == (&other.target, other.op, &other.arguments)
    }
}

impl Argument {
    /// An argument without a keyword.
    pub fn positional(value: impl Into<Expr>) -> Self {
        Self { keyword: None, value: value.into(), position: Position::default() }
    }

    /// `keyword=value`
    pub fn keyword(keyword: &str, value: impl Into<Expr>) -> Self {
        Self { keyword: Some(keyword.into()), ..Self::positional(value) }
    }
}

impl PartialEq for Argument {
    fn eq(&self, other: &Self) -> bool {
        (&self.keyword, &self.value) == (&other.keyword, &other.value)
    }
}

impl Expr {
    /// The direct subexpressions.
    pub fn children(&self) -> Vec<&Self> {
        match self {
            Self::List(items) => items.iter().collect(),
            Self::Layer(_, arguments) => arguments.iter().map(|each| &each.value).collect(),
            Self::Neg(operand) => vec![operand],
            Self::Binary(left, _, right) => vec![left, right],
            _ => Vec::new(),
        }
    }

    /// The direct subexpressions, for editing.
    pub fn children_mut(&mut self) -> Vec<&mut Self> {
        match self {
            Self::List(items) => items.iter_mut().collect(),
            Self::Layer(_, arguments) => arguments.iter_mut().map(|each| &mut each.value).collect(),
            Self::Neg(operand) => vec![operand],
            Self::Binary(left, _, right) => vec![left, right],
            _ => Vec::new(),
        }
    }

    /// A name.
    pub fn name(name: impl Into<Name>) -> Self {
        Self::Name(name.into())
    }

    /// A string.
    pub fn string(text: impl Into<Name>) -> Self {
        Self::Str(text.into())
    }

    /// A list.
    pub fn list<T: Into<Self>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }

    /// `left op right`
    pub fn binary(left: impl Into<Self>, op: BinaryOp, right: impl Into<Self>) -> Self {
        Self::Binary(Box::new(left.into()), op, Box::new(right.into()))
    }

    /// Whether `name` occurs anywhere in the expression.
    pub fn mentions(&self, name: &str) -> bool {
        match self {
            Self::Name(own) => &**own == name,
            _ => self.children().into_iter().any(|child| child.mentions(name)),
        }
    }
}

macro_rules! expr_from {
    ($($source:ty: $value:ident => $expr:expr,)*) => {$(
        impl From<$source> for Expr {
            fn from($value: $source) -> Self {
                $expr
            }
        }
    )*};
}

expr_from! {
    Number: number => Self::Number(number),
    bool: flag => Self::Number(Number::Bool(flag)),
    i32: int => Self::Number(Number::Int(int.into())),
    i64: int => Self::Number(Number::Int(int)),
    usize: size => Self::Number(Number::Int(i64::try_from(size).unwrap_or(i64::MAX))),
    f64: float => Self::Number(Number::Float(float)),
    DType: dtype => Self::DType(dtype),
    Placement<i64>: placement => Self::Placement(placement),
    Placement: placement => Self::Placement(placement.into()),
    Name: name => Self::Name(name),
    &Name: name => Self::Name(name.clone()),
}
