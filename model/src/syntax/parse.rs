//! From tokens to statements.

use super::expression::reserved;
use super::lex::{self, Token};
use super::lower::{Site, free_suffix};
use super::{Argument, Expr, Loop, Name, Program, RuntimeLimits, Statement};
use crate::diagnostic::{Diagnostic, Position, Result, problem, require, suggestion};
use crate::{Axis, DerivedOp, Mesh, Number, Op, Step};

/// Module names that may stand before an op, a layer or a dtype, and mean nothing.
const MODULES: [&str; 10] =
    ["torch", "nn", "functional", "F", "linalg", "optim", "utils", "math", "distributed", "tensor"];

pub(super) struct Parser<'a> {
    tokens: Vec<(Token<'a>, Position)>,
    next: usize,
    /// Brackets and signs around the expression being parsed.
    pub(super) nesting: usize,
    /// What ends the names of the temporaries of derived ops.
    suffix: String,
}

pub(super) fn program(text: &str) -> Result<Program> {
    let mut parser = Parser::new(text)?;
    parser.program().map_err(|error| error.at(parser.position()))
}

/// The lines that define a derived op.
pub(super) fn definition(text: &str) -> Result<Vec<Statement>> {
    let (mut parser, mut statements) = (Parser::new(text)?, Vec::new());
    while parser.peek() != Token::FileEnd {
        parser.line(&mut statements, None)?;
    }
    Ok(statements)
}

impl<'a> Parser<'a> {
    fn new(text: &'a str) -> Result<Self> {
        let tokens = lex::tokens(text)?;
        let words = tokens.iter().filter_map(|(token, _)| {
            if let Token::Word(word) = token { Some(*word) } else { None }
        });
        Ok(Self { suffix: free_suffix(words), tokens, next: 0, nesting: 0 })
    }

    pub(super) fn peek_at(&self, ahead: usize) -> Token<'a> {
        self.tokens.get(self.next + ahead).map_or(Token::FileEnd, |&(token, _)| token)
    }

    pub(super) fn peek(&self) -> Token<'a> {
        self.peek_at(0)
    }

    pub(super) fn position(&self) -> Position {
        self.tokens[self.next].1
    }

    pub(super) fn advance(&mut self) {
        self.next = (self.next + 1).min(self.tokens.len() - 1);
    }

    pub(super) fn eat(&mut self, token: Token<'_>) -> bool {
        let found = self.peek() == token;
        if found {
            self.advance();
        }
        found
    }

    pub(super) fn expect(&mut self, token: Token<'_>) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&token.to_string())) }
    }

    pub(super) fn expected(&self, what: &str) -> Diagnostic {
        problem!(Syntax, "expected {what}, found {}", self.peek()).at(self.position())
    }

    /// A word without the modules before it: `torch.nn.Linear` gives `Linear`.
    pub(super) fn path(&mut self, what: &str) -> Result<&'a str> {
        loop {
            let Token::Word(word) = self.peek() else { return Err(self.expected(what)) };
            if self.peek_at(1) != Token::Symbol(".") {
                self.advance();
                return Ok(word);
            }
            require!(
                MODULES.contains(&word),
                Syntax,
                "there are no methods: write `op({word}, ...)`"
            );
            self.advance();
            self.advance();
        }
    }

    fn name(&mut self) -> Result<Name> {
        let Token::Word(word) = self.peek() else { return Err(self.expected("a name")) };
        require!(!reserved(word), Syntax, "`{word}` cannot be used as a name");
        self.advance();
        Ok(word.into())
    }

    fn program(&mut self) -> Result<Program> {
        let start = self.position();
        require!(
            self.eat(Token::Word("mesh")),
            Syntax,
            "a program starts with its mesh, as in `mesh(dp=2)`"
        );
        let axes =
            self.settings()?.into_iter().map(|(name, size, _)| Axis { name, size }).collect();
        let mut program = Program::new(Mesh { axes });
        program.mesh.validate().map_err(|error| error.at(start))?;
        if self.peek_at(1) == Token::Symbol("(") && self.eat(Token::Word("limits")) {
            program.limits = self.limits()?;
        }
        while self.peek() != Token::FileEnd {
            require!(
                self.position().column <= start.column,
                Syntax,
                "this line is indented outside a loop"
            );
            if self.peek() == Token::Word("for") {
                require!(program.repeat.is_none(), Syntax, "a program has at most one loop");
                program.repeat = Some(self.for_loop()?);
            } else if program.repeat.is_none() {
                self.line(&mut program.before, None)?;
            } else {
                self.line(&mut program.after, None)?;
            }
        }
        Ok(program)
    }

    /// The rest of a line like `mesh(dp=2, tp=2)`.
    fn settings(&mut self) -> Result<Vec<(Name, usize, Position)>> {
        let setting = |argument: Argument| match (argument.keyword, constant(&argument.value)) {
            (Some(name), Some(count)) => {
                Ok((name, usize::try_from(count).unwrap_or(usize::MAX), argument.position))
            }
            _ => Err(problem!(Argument, "expected `name=count`").at(argument.position)),
        };
        let arguments = self.arguments()?;
        self.expect(Token::LineEnd)?;
        arguments.into_iter().map(setting).collect()
    }

    fn limits(&mut self) -> Result<RuntimeLimits> {
        let mut values = [None; RuntimeLimits::KEYWORDS.len()];
        for (name, count, position) in self.settings()? {
            let Some(index) = RuntimeLimits::KEYWORDS.iter().position(|&known| known == &*name)
            else {
                let hint = suggestion(&name, RuntimeLimits::KEYWORDS);
                return Err(problem!(Argument, "there is no limit `{name}`{hint}").at(position));
            };
            if values[index].replace(count).is_some() {
                return Err(problem!(Argument, "`{name}` is given twice").at(position));
            }
        }
        let [cache_entries, pool_buffers, pool_bytes] = values;
        Ok(RuntimeLimits { cache_entries, pool_buffers, pool_bytes })
    }

    fn for_loop(&mut self) -> Result<Loop> {
        let margin = self.position().column;
        self.advance();
        let variable = self.name()?;
        self.expect(Token::Word("in"))?;
        self.expect(Token::Word("range"))?;
        let position = self.position();
        let count = match &self.arguments()?[..] {
            [Argument { keyword: None, value, .. }] => constant(value),
            _ => None,
        };
        let count = count
            .ok_or_else(|| problem!(Argument, "`range` takes one count, 0 or more").at(position))?;
        self.expect(Token::Symbol(":"))?;
        self.expect(Token::LineEnd)?;
        let indented =
            |parser: &Self| parser.peek() != Token::FileEnd && parser.position().column > margin;
        require!(indented(self), Syntax, "the loop needs an indented body");
        let mut body = Vec::new();
        while indented(self) {
            require!(self.peek() != Token::Word("for"), Syntax, "loops do not nest");
            self.line(&mut body, Some(Step { variable: &variable, index: 0 }))?;
        }
        Ok(Loop { variable, count, body })
    }

    fn line(&mut self, statements: &mut Vec<Statement>, step: Option<Step<'_>>) -> Result<()> {
        if self.eat(Token::Word("del")) {
            loop {
                let position = self.position();
                let arguments = vec![Argument { position, ..Argument::positional(self.name()?) }];
                statements.push(Statement { target: None, op: Op::Del, arguments, position });
                if !self.eat(Token::Symbol(",")) || self.peek() == Token::LineEnd {
                    break;
                }
            }
        } else if !self.eat(Token::Word("pass")) {
            statements.extend(self.call(step)?);
        }
        self.expect(Token::LineEnd)
    }

    fn call(&mut self, step: Option<Step<'_>>) -> Result<Vec<Statement>> {
        let mut target = None;
        if self.peek_at(1) == Token::Symbol("=") {
            target = Some(self.name()?);
            self.advance();
        }
        let position = self.position();
        let word = self.path("an op")?;
        if let Some(op) = DerivedOp::from_name(word) {
            let arguments = self.arguments()?;
            let site = Site { position, step, suffix: &self.suffix };
            return op.lower_at(target.as_ref(), &arguments, site);
        }
        let op = Op::from_name(word)
            .filter(|&op| op != Op::Del)
            .ok_or_else(|| unknown_op(word).at(position))?;
        Ok(vec![Statement { target, op, arguments: self.arguments()?, position }])
    }
}

fn unknown_op(word: &str) -> Diagnostic {
    let known = Op::ALL.iter().map(|op| op.name()).chain(DerivedOp::ALL.iter().map(|op| op.name));
    match word {
        "mesh" => problem!(Syntax, "`mesh` must be the first statement, and there is only one"),
        "limits" => problem!(Syntax, "`limits` must come right after `mesh`"),
        _ => problem!(Syntax, "unknown op `{word}`{}", suggestion(word, known)),
    }
}

fn constant(expr: &Expr) -> Option<u64> {
    match expr.evaluate(None) {
        Ok(Number::Int(count)) => count.try_into().ok(),
        _ => None,
    }
}
