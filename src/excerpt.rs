//! Quoting users' text on a terminal.

use std::fmt::{self, Display};

/// Longer lines are cut when they are quoted.
const MAX_QUOTED_CHARS: usize = 200;

/// Users' text without the characters that a terminal would obey.
pub(crate) fn printable(text: &str) -> String {
    let replace = |each: char| match each {
        '\t' => ' ',
        _ if each.is_control() => char::REPLACEMENT_CHARACTER,
        _ => each,
    };
    text.chars().map(replace).collect()
}

/// A place in a file, with its line quoted.
pub(crate) struct Excerpt<'a> {
    pub name: &'a str,
    pub text: &'a str,
    pub line: u32,
    pub column: u32,
}

impl Display for Excerpt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, text, line, column } = *self;
        let width = line.to_string().len();
        write!(f, "{:width$}--> {}:{line}:{column}", "", printable(name))?;
        let Some(quoted) = text.lines().nth(line.saturating_sub(1) as usize) else { return Ok(()) };
        let before = column.saturating_sub(1) as usize;
        let cut = before.saturating_sub(MAX_QUOTED_CHARS / 2);
        let quoted: String = quoted.chars().skip(cut).take(MAX_QUOTED_CHARS).collect();
        let indent = before - cut;
        write!(f, "\n{line} | {}\n{:width$} | {:indent$}^", printable(&quoted), "", "")
    }
}
