//! From tokens to arguments.

use super::lex::Token;
use super::parse::Parser;
use super::{Argument, BinaryOp, Expr};
use crate::diagnostic::{Result, problem, require, suggestion};
use crate::limits::MAX_NESTING;
use crate::{DType, DerivedOp, LayerKind, Number, Op, Placement, Reduction};

const PLACEMENTS: [&str; 3] = ["Shard", "Replicate", "Partial"];

fn constant(word: &str) -> Option<Expr> {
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

pub(super) fn reserved(word: &str) -> bool {
    matches!(word, "for" | "in" | "del" | "pass") || constant(word).is_some()
}

impl Parser<'_> {
    /// `(a, b, keyword=c)`
    pub(super) fn arguments(&mut self) -> Result<Vec<Argument>> {
        self.expect(Token::Symbol("("))?;
        let mut keyword_seen = false;
        self.items(")", |parser| {
            let position = parser.position();
            let mut keyword = None;
            if let (Token::Word(word), Token::Symbol("=")) = (parser.peek(), parser.peek_at(1)) {
                keyword = Some(word.into());
                parser.advance();
                parser.advance();
            }
            require!(
                keyword.is_some() || !keyword_seen,
                Syntax,
                "a positional argument follows a keyword"
            );
            keyword_seen = keyword.is_some();
            Ok(Argument { keyword, value: parser.expression()?, position })
        })
    }

    /// Items with commas between and perhaps after them, up to and including `close`.
    fn items<T>(
        &mut self,
        close: &'static str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(Token::Symbol(close)) {
            items.push(item(self)?);
            if !self.eat(Token::Symbol(",")) && self.peek() != Token::Symbol(close) {
                return Err(self.expected(&format!("`,` or `{close}`")));
            }
        }
        Ok(items)
    }

    fn expression(&mut self) -> Result<Expr> {
        self.binary(1)
    }

    fn binary(&mut self, precedence: u8) -> Result<Expr> {
        let operand =
            |parser: &mut Self| if precedence == 1 { parser.binary(2) } else { parser.nested() };
        let mut left = operand(self)?;
        let follows = |parser: &Self, op: &BinaryOp| {
            op.precedence() == precedence && parser.peek() == Token::Symbol(op.symbol())
        };
        while let Some(op) = BinaryOp::ALL.into_iter().find(|op| follows(self, op)) {
            self.advance();
            left = Expr::binary(left, op, operand(self)?);
            require!(
                height(&left) <= MAX_NESTING,
                Limit,
                "arithmetic nests more than {MAX_NESTING} deep"
            );
        }
        Ok(left)
    }

    fn nested(&mut self) -> Result<Expr> {
        require!(self.nesting < MAX_NESTING, Limit, "this nests more than {MAX_NESTING} deep");
        self.nesting += 1;
        let expr = self.signed();
        self.nesting -= 1;
        expr
    }

    fn signed(&mut self) -> Result<Expr> {
        if self.eat(Token::Symbol("+")) {
            return self.nested();
        }
        let negative = self.eat(Token::Symbol("-"));
        let number = match self.peek() {
            Token::Int(size) => {
                let value = i64::try_from(if negative { -size } else { size });
                Number::Int(value.map_err(|_| problem!(Syntax, "this integer does not fit int64"))?)
            }
            Token::Float(size) => Number::Float(if negative { -size } else { size }),
            Token::Word("inf") if negative => Number::Float(f64::NEG_INFINITY),
            _ if negative => {
                let bracketed = self.peek() == Token::Symbol("(");
                let operand = if bracketed { self.atom()? } else { self.nested()? };
                return Ok(Expr::Neg(Box::new(operand)));
            }
            _ => return self.atom(),
        };
        self.advance();
        Ok(number.into())
    }

    fn atom(&mut self) -> Result<Expr> {
        if let Token::Str(text) = self.peek() {
            self.advance();
            return Ok(Expr::string(text));
        }
        if self.eat(Token::Symbol("[")) {
            return Ok(Expr::List(self.items("]", Self::expression)?));
        }
        if self.eat(Token::Symbol("(")) {
            return self.tuple();
        }
        let position = self.position();
        let word = self.path("a value")?;
        let expr = if self.peek() == Token::Symbol("(") {
            constructor(word, self.arguments()?)
        } else {
            Ok(constant(word).unwrap_or_else(|| Expr::name(word)))
        };
        expr.map_err(|error| error.at(position))
    }

    /// What follows `(`: a tuple, or one expression in brackets.
    fn tuple(&mut self) -> Result<Expr> {
        if self.eat(Token::Symbol(")")) {
            return Ok(Expr::List(Vec::new()));
        }
        let first = self.expression()?;
        if !self.eat(Token::Symbol(",")) {
            self.expect(Token::Symbol(")"))?;
            return Ok(first);
        }
        Ok(Expr::list(std::iter::once(first).chain(self.items(")", Self::expression)?)))
    }
}

fn height(expr: &Expr) -> usize {
    match expr {
        Expr::Binary(left, _, right) => 1 + height(left).max(height(right)),
        Expr::Neg(operand) => 1 + height(operand),
        _ => 0,
    }
}

/// A call inside an argument: a layer, a placement or `float("inf")`.
fn constructor(word: &str, arguments: Vec<Argument>) -> Result<Expr> {
    if let Some(kind) = LayerKind::ALL.iter().find(|kind| kind.name() == word) {
        return Ok(Expr::Layer(*kind, arguments));
    }
    let only = |keyword: &str| match &arguments[..] {
        [argument] if argument.keyword.as_deref().is_none_or(|given| given == keyword) => {
            Some(&argument.value)
        }
        _ => None,
    };
    let placement = match word {
        "Shard" => match only("dim") {
            Some(Expr::Number(Number::Int(dim))) => Placement::Shard(*dim),
            _ => return Err(problem!(Argument, "`Shard` takes one integer, as in `Shard(0)`")),
        },
        "Replicate" => {
            require!(arguments.is_empty(), Argument, "`Replicate` takes no arguments");
            Placement::Replicate
        }
        "Partial" if arguments.is_empty() => Placement::Partial(Reduction::Sum),
        "Partial" => {
            let given = |kind: &Reduction| only("reduce_op") == Some(&Expr::string(kind.name()));
            let kind = Reduction::ALL.into_iter().find(given);
            Placement::Partial(kind.ok_or_else(|| {
                problem!(Argument, r#"`Partial` takes "sum", "avg", "max" or "min""#)
            })?)
        }
        "float" if only("") == Some(&Expr::string("inf")) => return Ok(f64::INFINITY.into()),
        "float" if only("") == Some(&Expr::string("-inf")) => return Ok(f64::NEG_INFINITY.into()),
        _ => {
            require!(
                Op::from_name(word).is_none() && DerivedOp::from_name(word).is_none(),
                Syntax,
                "ops do not nest: give `{word}` a line of its own"
            );
            let known = LayerKind::ALL.iter().map(|kind| kind.name()).chain(PLACEMENTS);
            return Err(problem!(
                Syntax,
                "unknown layer or placement `{word}`{}",
                suggestion(word, known)
            ));
        }
    };
    Ok(placement.into())
}
