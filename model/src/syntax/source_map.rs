//! A parsed text, which keeps what is needed to explain the program's mistakes in the text's own words.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Name, Program, lower};
use crate::diagnostic::Diagnostic;
use crate::limits::MAX_MISTAKES;

/// How a program relates to the text that it was lowered from.
#[derive(Clone, Debug)]
pub struct SourceMap {
    /// The mistakes of the lines that could not be lowered. The program lacks those lines, and the lines that
    /// depend on them.
    pub syntax_mistakes: Vec<Diagnostic>,
    /// For each of the [statements](Program::statements), the byte range of the expression that it came from.
    pub spans: Vec<Range<usize>>,
    /// The byte range of the expression that each temporary holds.
    pub(super) temporaries: BTreeMap<Name, Range<usize>>,
}

impl SourceMap {
    /// Parses as much of a [decoded](Program::decode) text as can be parsed.
    pub fn parse(text: &str) -> (Program, Self) {
        lower::file(text)
    }

    /// Every mistake that parsing and validation find, in order of position, given the text and the program of
    /// [`parse`](Self::parse). A mistake that may only be the result of an earlier one is left out.
    pub fn mistakes(&self, text: &str, program: &Program) -> Vec<Diagnostic> {
        let mut mistakes = self.syntax_mistakes.clone();
        mistakes.extend(program.mistakes_after(!mistakes.is_empty()));
        mistakes.sort_by_key(|mistake| (mistake.position.line, mistake.position.column));
        mistakes.dedup_by_key(|mistake| mistake.position);
        mistakes.truncate(MAX_MISTAKES);
        let written = |(index, part): (usize, &str)| match self
            .temporaries
            .get(part)
            .filter(|_| index % 2 == 1)
        {
            Some(bytes) => text[bytes.clone()].lines().map(str::trim).collect(),
            None => String::from(part),
        };
        let reworded = |mistake: &Diagnostic| {
            let parts: Vec<_> = mistake.message.split('`').enumerate().map(written).collect();
            Diagnostic::new(mistake.cause, parts.join("`")).at(mistake.position)
        };
        mistakes.iter().map(reworded).collect()
    }
}
