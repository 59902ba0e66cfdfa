//! From text to tokens. Line ends inside brackets or after a backslash are dropped, as in Python.

use std::fmt;

use crate::diagnostic::{Position, Result, problem, require};

const SYMBOLS: [&str; 14] = ["//", "(", ")", "[", "]", ",", "=", ":", ".", "+", "-", "*", "/", "%"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Token<'a> {
    Word(&'a str),
    /// Without its sign, which is why it is wider than an `i64`.
    Int(i128),
    Float(f64),
    Str(&'a str),
    Symbol(&'static str),
    LineEnd,
    FileEnd,
}

impl fmt::Display for Token<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Word(text) => write!(f, "`{text}`"),
            Self::Symbol(text) => write!(f, "`{text}`"),
            Self::Int(_) | Self::Float(_) => f.write_str("a number"),
            Self::Str(_) => f.write_str("a string"),
            Self::LineEnd => f.write_str("the end of the line"),
            Self::FileEnd => f.write_str("the end of the file"),
        }
    }
}

/// The tokens of `text`. Each line that has any ends in `LineEnd`, and the last token is `FileEnd`.
pub(super) fn tokens(text: &str) -> Result<Vec<(Token<'_>, Position)>> {
    let mut tokens = Vec::new();
    let mut open_brackets = Vec::new();
    let mut position = Position { line: 1, column: 1 };
    for (line, number) in text.split('\n').zip(1..) {
        position = Position { line: number, column: 1 };
        let mut rest = line;
        let mut continued = false;
        while let Some(first) = rest.chars().next().filter(|&first| first != '#') {
            let mut length = first.len_utf8();
            if first == '\\' && rest[1..].trim().is_empty() {
                continued = true;
            } else if !first.is_whitespace() {
                let next;
                (next, length) = token(rest, first).map_err(|error| error.at(position))?;
                match next {
                    Token::Symbol("(" | "[") => open_brackets.push((next, position)),
                    Token::Symbol(")" | "]") => drop(open_brackets.pop()),
                    _ => {}
                }
                tokens.push((next, position));
            }
            position.column += rest[..length].chars().count() as u32;
            rest = &rest[length..];
        }
        if open_brackets.is_empty() && !continued {
            end_line(&mut tokens, position);
        }
    }
    if let Some((bracket, position)) = open_brackets.pop() {
        return Err(problem!(Syntax, "this {bracket} is never closed").at(position));
    }
    end_line(&mut tokens, position);
    tokens.push((Token::FileEnd, position));
    Ok(tokens)
}

fn end_line(tokens: &mut Vec<(Token<'_>, Position)>, position: Position) {
    if tokens.last().is_some_and(|(last, _)| *last != Token::LineEnd) {
        tokens.push((Token::LineEnd, position));
    }
}

/// The token at the start of `text`, and its length in bytes.
fn token(text: &str, first: char) -> Result<(Token<'_>, usize)> {
    if text.strip_prefix('.').unwrap_or(text).starts_with(|next: char| next.is_ascii_digit()) {
        return number(text);
    }
    if first.is_alphabetic() || first == '_' {
        let length =
            text.find(|next: char| !next.is_alphanumeric() && next != '_').unwrap_or(text.len());
        return Ok((Token::Word(&text[..length]), length));
    }
    if first == '"' || first == '\'' {
        let (content, _) = text[1..]
            .split_once(first)
            .ok_or_else(|| problem!(Syntax, "this string never ends"))?;
        require!(!content.contains('\\'), Syntax, "a string cannot hold a backslash");
        return Ok((Token::Str(content), content.len() + 2));
    }
    let symbol = SYMBOLS.into_iter().find(|symbol| text.starts_with(symbol));
    let symbol = symbol.ok_or_else(|| problem!(Syntax, "unexpected character {first:?}"))?;
    Ok((Token::Symbol(symbol), symbol.len()))
}

fn number(text: &str) -> Result<(Token<'_>, usize)> {
    let bytes = text.as_bytes();
    let belongs = |index: usize| match bytes[index] {
        b'+' | b'-' => matches!(bytes[index - 1], b'e' | b'E'),
        byte => byte.is_ascii_alphanumeric() || byte == b'.' || byte == b'_',
    };
    let length = (1..bytes.len()).find(|&index| !belongs(index)).unwrap_or(bytes.len());
    let written = &text[..length];
    let digits = written.replace('_', "");
    let token = if digits.bytes().all(|byte| byte.is_ascii_digit()) {
        Token::Int(digits.parse().map_err(|_| problem!(Syntax, "this integer does not fit int64"))?)
    } else {
        Token::Float(digits.parse().map_err(|_| problem!(Syntax, "`{written}` is not a number"))?)
    };
    Ok((token, length))
}
