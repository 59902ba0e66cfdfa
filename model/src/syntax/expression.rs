//! Parses tokens into expressions, with Python's precedence.

use super::lex::Token;
use super::parse::Parser;
use super::tree::{Form, Item, Label, Node, Site};
use crate::Number;
use crate::diagnostic::{Position, Result, problem, require};
use crate::limits::MAX_NESTING;

/// Bounds the depth of an expression's tree, since lowering recurses once for each level.
const MAX_HEIGHT: usize = 2 * MAX_NESTING;
const NOT: u8 = 3;
const COMPARISON: u8 = 4;
const OPERATORS: [&[&str]; 8] = [
    &["or"],
    &["and"],
    &[],
    &["==", "!=", "<", ">", "<=", ">=", "is"],
    &["|"],
    &["&"],
    &["+", "-"],
    &["*", "/", "//", "%", "@"],
];

/// The position and byte offset of a node's first token.
#[derive(Clone, Copy)]
struct Start(Position, usize);

impl Parser<'_, '_> {
    fn start(&self) -> Start {
        Start(self.position(), self.current().bytes.start)
    }

    fn node(&self, form: Form, Start(start, offset): Start, position: Position) -> Result<Node> {
        let height = 1 + form.parts().iter().map(|part| part.height).max().unwrap_or(0);
        require!(height <= MAX_HEIGHT, Limit, "this expression is more than {MAX_HEIGHT} deep");
        let bytes = offset..self.end().max(offset);
        Ok(Node { form, start, site: Site { position, bytes }, height })
    }

    /// One expression, or a tuple without brackets.
    pub(super) fn expressions(&mut self) -> Result<Node> {
        self.separated(Self::expression)
    }

    pub(super) fn separated(&mut self, part: fn(&mut Self) -> Result<Node>) -> Result<Node> {
        let (start, first) = (self.start(), part(self)?);
        if self.peek() != Token::Symbol(",") {
            return Ok(first);
        }
        let mut nodes = vec![first];
        while self.eat(Token::Symbol(","))
            && !matches!(self.peek(), Token::LineEnd | Token::Symbol("]" | "=" | ";"))
        {
            nodes.push(part(self)?);
        }
        let item = |node: Node| Item { label: Label::None, position: node.start, node };
        self.node(Form::Tuple(nodes.into_iter().map(item).collect()), start, start.0)
    }

    pub(super) fn expression(&mut self) -> Result<Node> {
        let (start, then) = (self.start(), self.binary(1)?);
        let position = self.position();
        if !self.eat(Token::Word("if")) {
            return Ok(then);
        }
        let condition = self.binary(1)?;
        self.expect(Token::Word("else"))?;
        let otherwise = self.nested(Self::expression)?;
        self.node(Form::Conditional(Box::new([then, condition, otherwise])), start, position)
    }

    fn operator(&self) -> Option<(&'static str, u8)> {
        let (Token::Symbol(text) | Token::Word(text)) = self.peek() else { return None };
        let at = |(level, rank): (&[&'static str], u8)| {
            level.iter().find(|&&known| known == text).map(|&known| (known, rank))
        };
        OPERATORS.into_iter().zip(1..).find_map(at)
    }

    /// Parses operands joined by operators whose precedence is at least `least`.
    fn binary(&mut self, least: u8) -> Result<Node> {
        let start = self.start();
        let mut left = if least <= NOT && self.is_keyword("not") {
            self.advance();
            let operand = self.nested(|parser| parser.binary(NOT))?;
            self.node(Form::Unary("not", Box::new(operand)), start, start.0)?
        } else {
            self.nested(Self::signed)?
        };
        let mut has_compared = false;
        while let Some((mut operator, rank)) = self.operator().filter(|&(_, rank)| rank >= least) {
            let is_chain = rank == COMPARISON && std::mem::replace(&mut has_compared, true);
            require!(!is_chain, Syntax, "a chain of comparisons is not supported");
            let position = self.position();
            self.advance();
            if operator == "is" && self.eat(Token::Word("not")) {
                operator = "is not";
            }
            let operands = Box::new([left, self.binary(rank + 1)?]);
            left = self.node(Form::Binary(operator, operands), start, position)?;
        }
        Ok(left)
    }

    /// Whether `word` is used as a keyword. A program may also use it as a name, so an operand must follow.
    fn is_keyword(&self, word: &str) -> bool {
        self.peek() == Token::Word(word)
            && matches!(self.peek_at(1), Token::Word(_) | Token::Int(_) | Token::Symbol("(" | ":"))
    }

    fn nested(&mut self, part: impl FnOnce(&mut Self) -> Result<Node>) -> Result<Node> {
        require!(self.nesting <= MAX_NESTING, Limit, "this nests more than {MAX_NESTING} deep");
        self.nesting += 1;
        let node = part(self);
        self.nesting -= 1;
        node
    }

    fn signed(&mut self) -> Result<Node> {
        let start = self.start();
        let Token::Symbol(sign @ ("+" | "-" | "~")) = self.peek() else { return self.power() };
        self.advance();
        if sign == "-"
            && self.peek_at(1) != Token::Symbol("**")
            && let Some(number) = self.number(-1)?
        {
            return self.node(Form::Number(number), start, start.0);
        }
        // `-(...)` counts as one level of nesting, so that a printed program parses again.
        let is_bracketed = self.peek() == Token::Symbol("(");
        let operand = if is_bracketed { self.power()? } else { self.nested(Self::signed)? };
        self.node(Form::Unary(sign, Box::new(operand)), start, start.0)
    }

    fn number(&mut self, sign: i8) -> Result<Option<Number>> {
        let number = match self.peek() {
            Token::Int(size) => {
                let value = i64::try_from(size * i128::from(sign));
                Number::Int(value.map_err(|_| problem!(Syntax, "this integer does not fit int64"))?)
            }
            Token::Float(size) => Number::Float(size * f64::from(sign)),
            Token::Word("inf") if sign < 0 => Number::Float(f64::NEG_INFINITY),
            _ => return Ok(None),
        };
        self.advance();
        Ok(Some(number))
    }

    fn power(&mut self) -> Result<Node> {
        let (start, base) = (self.start(), self.postfix()?);
        let position = self.position();
        if !self.eat(Token::Symbol("**")) {
            return Ok(base);
        }
        let operands = Box::new([base, self.nested(Self::signed)?]);
        self.node(Form::Binary("**", operands), start, position)
    }

    /// An atom with its attributes, calls and indices.
    pub(super) fn postfix(&mut self) -> Result<Node> {
        let (start, mut node) = (self.start(), self.atom()?);
        loop {
            let mut position = self.position();
            let form = if self.eat(Token::Symbol(".")) {
                position = self.position();
                Form::Attribute(Box::new(node), self.word("a name")?)
            } else if self.peek() == Token::Symbol("(") {
                position = node.site.position;
                Form::Call(Box::new(node), self.arguments()?)
            } else if self.eat(Token::Symbol("[")) {
                let index = self.separated(Self::slice)?;
                self.expect(Token::Symbol("]"))?;
                Form::Index(Box::new([node, index]))
            } else {
                return Ok(node);
            };
            node = self.node(form, start, position)?;
        }
    }

    fn slice(&mut self) -> Result<Node> {
        let (start, mut parts) = (self.start(), [None, None, None]);
        for (index, part) in parts.iter_mut().enumerate() {
            if !matches!(self.peek(), Token::Symbol(":" | "," | "]")) {
                *part = Some(self.expression()?);
            }
            if index < 2 && self.eat(Token::Symbol(":")) {
                continue;
            } else if index == 0 {
                return part.take().ok_or_else(|| self.expected("an index"));
            }
            break;
        }
        self.node(Form::Slice(Box::new(parts)), start, start.0)
    }

    fn atom(&mut self) -> Result<Node> {
        let (start, token) = (self.start(), self.peek());
        require!(!self.is_keyword("lambda"), Syntax, "`lambda` is not supported");
        let form = match (self.number(1)?, token) {
            (Some(number), _) => Form::Number(number),
            (_, Token::Word(_)) => Form::Word(self.word("a value")?),
            (_, Token::Str(text)) if self.eat(token) => Form::Str(text.into()),
            (_, Token::Text) if self.eat(token) => Form::Text(self.arguments()?),
            (_, Token::Symbol("...")) if self.eat(token) => Form::Ellipsis,
            (_, Token::Symbol("{")) if self.eat(token) => Form::Dict(self.items("}", Self::pair)?),
            (_, Token::Symbol(open @ ("[" | "("))) if self.eat(token) => {
                let mut items = self.items(if open == "[" { "]" } else { ")" }, Self::item)?;
                let is_grouping = open == "(" && !self.had_trailing_comma();
                if is_grouping && matches!(&items[..], [Item { label: Label::None, .. }]) {
                    return Ok(items.remove(0).node);
                }
                if open == "[" { Form::List(items) } else { Form::Tuple(items) }
            }
            _ => return Err(self.expected("a value")),
        };
        self.node(form, start, start.0)
    }

    fn pair(&mut self) -> Result<(Node, Node)> {
        let key = self.expression()?;
        self.expect(Token::Symbol(":"))?;
        Ok((key, self.expression()?))
    }

    /// `value`, `*values`, or `value for name in values`.
    fn item(&mut self) -> Result<Item> {
        let start = self.start();
        let mut label = if self.eat(Token::Symbol("*")) { Label::Star } else { Label::None };
        let mut node = self.expression()?;
        if self.eat(Token::Word("for")) {
            let target = self.nested(|parser| parser.separated(Self::postfix))?;
            self.expect(Token::Word("in"))?;
            let parts = Box::new([node, target, self.binary(1)?]);
            let goes_on = matches!(self.peek(), Token::Word("if" | "for"));
            require!(!goes_on, Syntax, "{} is not supported here in a comprehension", self.peek());
            node = self.node(Form::Comprehension(parts), start, start.0)?;
            // A comprehension in square brackets supplies the items of that list, as `*items` would.
            if self.peek() == Token::Symbol("]") {
                label = Label::Star;
            }
        }
        Ok(Item { label, node, position: start.0 })
    }

    /// `(a, *b, keyword=c, **d)`
    fn arguments(&mut self) -> Result<Vec<Item>> {
        self.expect(Token::Symbol("("))?;
        let mut has_keyword = false;
        self.items(")", |parser| {
            let position = parser.position();
            let label = if parser.eat(Token::Symbol("**")) {
                Label::Stars
            } else if let (Token::Word(_), Token::Symbol("=")) = (parser.peek(), parser.peek_at(1))
            {
                let keyword = parser.word("a keyword")?;
                parser.advance();
                Label::Keyword(keyword)
            } else {
                require!(!has_keyword, Syntax, "a positional argument follows a keyword");
                return parser.item();
            };
            has_keyword = true;
            Ok(Item { label, node: parser.expression()?, position })
        })
    }

    /// Parses comma-separated items, with an optional trailing comma, up to and including `close`.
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
}
