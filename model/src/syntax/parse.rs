//! Parses lines of tokens into blocks. After a syntax error, only that line and its body are skipped.

use std::iter::Peekable;

use super::Name;
use super::lex::{Lexeme, Token, TokenLine};
use super::tree::{Action, Import, Line, Site};
use crate::diagnostic::{Diagnostic, Position, Result, problem, require};
use crate::limits::MAX_NESTING;

const UNSUPPORTED: [&str; 15] = [
    "class", "while", "try", "except", "finally", "elif", "else", "return", "raise", "break",
    "continue", "global", "nonlocal", "yield", "async",
];

/// A cursor over the tokens of one line.
pub(super) struct Parser<'l, 'a> {
    lexemes: &'l [Lexeme<'a>],
    next: usize,
    /// The number of brackets and signs around the expression being parsed.
    pub(super) nesting: usize,
}

type Lines<'l, 'a> = Peekable<std::slice::Iter<'l, TokenLine<'a>>>;

pub(super) fn file(lines: &[TokenLine<'_>]) -> Vec<Line> {
    let margin = lines.first().map_or(1, column);
    let (mut lines, mut parsed) = (lines.iter().peekable(), Vec::new());
    while let Some(line) = lines.next() {
        let indented = problem!(Syntax, "this line is indented outside a loop");
        parsed.extend(with_body(line, &mut lines, 0, (column(line) > margin).then_some(indented)));
    }
    parsed
}

fn column(line: &TokenLine<'_>) -> u32 {
    line.lexemes[0].position.column
}

/// Parses one line, with its indented body if it starts a block. A line with `;` gives several.
fn with_body(
    line: &TokenLine<'_>,
    rest: &mut Lines<'_, '_>,
    depth: usize,
    misplaced: Option<Diagnostic>,
) -> Vec<Line> {
    let mut parser = Parser { lexemes: &line.lexemes, next: 0, nesting: 0 };
    let mut site = Site { position: parser.position(), bytes: parser.current().bytes.clone() };
    site.bytes.end = line.lexemes[line.lexemes.len() - 1].bytes.end;
    let mut mistake = line.mistake.clone().or(misplaced);
    let is_header = matches!(&line.lexemes[..], [.., last, _] if last.token == Token::Symbol(":"));
    let mut body = Vec::new();
    let inner_column = rest.peek().map(|next| column(next));
    while is_header && let Some(next) = rest.next_if(|next| column(next) > column(line)) {
        if depth == MAX_NESTING {
            mistake.get_or_insert(problem!(Limit, "blocks nest more than {MAX_NESTING} deep"));
            continue;
        }
        // A top-level body may be indented unevenly. A nested one follows Python's rule, or it would be ambiguous.
        let is_ragged = depth > 0 && Some(column(next)) != inner_column;
        let ragged =
            is_ragged.then(|| problem!(Syntax, "this line is indented unlike the one above"));
        body.extend(with_body(next, rest, depth + 1, ragged));
    }
    site.bytes.end = body.last().map_or(site.bytes.end, |last| last.site.bytes.end);
    let mut parse = || {
        let Some(action) = parser.header()? else { return parser.simple_lines() };
        if !is_header {
            body = parser.simple_lines()?;
        } else if body.is_empty() {
            let what = if matches!(action, Action::For(..)) { "loop" } else { "block" };
            let next = rest.peek().map_or(parser.position(), |next| next.lexemes[0].position);
            return Err(problem!(Syntax, "the {what} needs an indented body").at(next));
        } else {
            parser.expect(Token::LineEnd)?;
        }
        Ok(vec![Line { action, site: site.clone(), body: std::mem::take(&mut body).into() }])
    };
    let parsed = match mistake {
        Some(mistake) => Err(mistake.at(site.position)),
        None => parse().map_err(|mistake| mistake.at(parser.position())),
    };
    parsed.unwrap_or_else(|mistake| {
        let action = Action::Broken(mistake, seems_to_assign(&line.lexemes));
        vec![Line { action, site, body: body.into() }]
    })
}

fn seems_to_assign(lexemes: &[Lexeme<'_>]) -> Vec<Name> {
    let targets = lexemes.iter().map_while(|lexeme| match lexeme.token {
        Token::Word(word) => Some(Some(word.into())),
        Token::Symbol(",") => Some(None),
        _ => None,
    });
    let words: Vec<_> = targets.collect();
    let is_definition = matches!(lexemes[0].token, Token::Word("def" | "class"));
    let assigns = is_definition || lexemes[words.len()].token == Token::Symbol("=");
    words.into_iter().flatten().filter(|_| assigns).collect()
}

impl<'a> Parser<'_, 'a> {
    pub(super) fn current(&self) -> &Lexeme<'a> {
        &self.lexemes[self.next]
    }

    pub(super) fn peek_at(&self, ahead: usize) -> Token<'a> {
        self.lexemes.get(self.next + ahead).map_or(Token::LineEnd, |lexeme| lexeme.token)
    }

    pub(super) fn peek(&self) -> Token<'a> {
        self.peek_at(0)
    }

    pub(super) fn position(&self) -> Position {
        self.current().position
    }

    /// The byte offset at which the last consumed token ends.
    pub(super) fn end(&self) -> usize {
        self.lexemes[self.next.saturating_sub(1)].bytes.end
    }

    /// Whether a comma precedes the closing bracket that was just consumed.
    pub(super) fn had_trailing_comma(&self) -> bool {
        self.lexemes[self.next - 2].token == Token::Symbol(",")
    }

    pub(super) fn advance(&mut self) {
        self.next = (self.next + 1).min(self.lexemes.len() - 1);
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

    pub(super) fn word(&mut self, what: &str) -> Result<Name> {
        let Token::Word(word) = self.peek() else { return Err(self.expected(what)) };
        self.advance();
        Ok(word.into())
    }

    /// Consumes a keyword, unless `=` follows: a program may use a Python keyword as a name.
    fn eat_keyword(&mut self, word: &str) -> bool {
        self.peek_at(1) != Token::Symbol("=") && self.eat(Token::Word(word))
    }

    /// Parses a block's header up to its `:`, if the line starts a block.
    fn header(&mut self) -> Result<Option<Action>> {
        let action = if self.eat_keyword("for") {
            let target = self.separated(Self::postfix)?;
            self.expect(Token::Word("in"))?;
            Action::For(target, self.expressions()?)
        } else if self.eat_keyword("with") {
            Action::With(self.expression()?)
        } else if self.eat_keyword("if") {
            Action::If(self.expression()?)
        } else if self.eat_keyword("def") {
            let name = self.word("a name")?;
            self.expect(Token::Symbol("("))?;
            let is_bare = self.eat(Token::Symbol(")"));
            require!(is_bare, Syntax, "a function with parameters is not supported");
            if self.eat(Token::Symbol("->")) {
                self.expression()?;
            }
            Action::Def(name)
        } else {
            return Ok(None);
        };
        self.expect(Token::Symbol(":"))?;
        Ok(Some(action))
    }

    fn simple_lines(&mut self) -> Result<Vec<Line>> {
        let mut lines = Vec::new();
        loop {
            let (position, start) = (self.position(), self.current().bytes.start);
            let action = self.action()?;
            let site = Site { position, bytes: start..self.end().max(start) };
            lines.push(Line { action, site, body: [].into() });
            if !self.eat(Token::Symbol(";")) || self.peek() == Token::LineEnd {
                return self.expect(Token::LineEnd).map(|()| lines);
            }
        }
    }

    fn action(&mut self) -> Result<Action> {
        let position = self.position();
        if let Some(word) = UNSUPPORTED.into_iter().find(|word| self.eat_keyword(word)) {
            return Err(problem!(Syntax, "`{word}` is not supported").at(position));
        }
        require!(self.peek() != Token::Symbol("@"), Syntax, "a decorator is not supported");
        Ok(if self.eat_keyword("pass") {
            Action::Pass
        } else if self.eat_keyword("del") {
            let mut names = vec![self.postfix()?];
            while self.eat(Token::Symbol(",")) && self.peek() != Token::LineEnd {
                names.push(self.postfix()?);
            }
            Action::Del(names)
        } else if self.eat_keyword("assert") {
            let condition = self.expression()?;
            if self.eat(Token::Symbol(",")) {
                self.expression()?;
            }
            Action::Assert(condition)
        } else if self.eat_keyword("import") {
            Action::Import(self.imports(None)?)
        } else if self.eat_keyword("from") {
            let source = self.path()?;
            self.expect(Token::Word("import"))?;
            Action::Import(self.imports(Some(source))?)
        } else {
            self.assignment()?
        })
    }

    /// The first and the last word of `a.b.c`.
    fn path(&mut self) -> Result<(Name, Name)> {
        let first = self.word("a module")?;
        let mut last = first.clone();
        while self.eat(Token::Symbol(".")) {
            last = self.word("a module")?;
        }
        Ok((first, last))
    }

    fn imports(&mut self, source: Option<(Name, Name)>) -> Result<Vec<Import>> {
        let (mut imports, is_bracketed) = (Vec::new(), self.eat(Token::Symbol("(")));
        while !self.eat(Token::Symbol("*")) {
            let (first, last) = self.path()?;
            let (package, module) = source.clone().unwrap_or_else(|| (first.clone(), "".into()));
            let (name, member) = if self.eat(Token::Word("as")) {
                (self.word("a name")?, last)
            } else {
                (first.clone(), first)
            };
            imports.push(Import { name, package, module, member });
            if !self.eat(Token::Symbol(",")) || self.peek() == Token::Symbol(")") {
                break;
            }
        }
        if is_bracketed {
            self.expect(Token::Symbol(")"))?;
        }
        Ok(imports)
    }

    fn assignment(&mut self) -> Result<Action> {
        let (mut targets, mut value) = (Vec::new(), self.expressions()?);
        if let Token::Symbol(symbol) = self.peek()
            && let Some(operator @ ("+" | "-" | "*" | "/" | "//" | "%" | "**" | "@" | "&" | "|")) =
                symbol.strip_suffix('=')
        {
            self.advance();
            return Ok(Action::Update(value, operator, self.expressions()?));
        }
        // Skip a type annotation.
        if value.word().is_some() && self.eat(Token::Symbol(":")) {
            self.expression()?;
        }
        while self.eat(Token::Symbol("=")) {
            targets.push(std::mem::replace(&mut value, self.expressions()?));
        }
        Ok(if targets.is_empty() {
            Action::Evaluate(value)
        } else {
            Action::Assign(targets, value)
        })
    }
}
