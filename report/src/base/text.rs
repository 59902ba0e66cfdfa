//! Makes users' text safe to print, and renders diagnostics as a compiler does.

use std::any::Any;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};

/// A quoted line that is longer than this is cut around the marked part.
pub const MAX_QUOTED_CHARS: usize = 200;

/// Replaces control characters, which a terminal would act on.
pub fn printable(text: &str) -> String {
    let replace = |each: char| match each {
        '\t' => ' ',
        _ if each.is_control() => char::REPLACEMENT_CHARACTER,
        _ => each,
    };
    text.chars().map(replace).collect()
}

/// The start of a user's text, made [`printable`], for a message of one line.
pub fn shortened(text: &str) -> String {
    printable(text).chars().take(MAX_QUOTED_CHARS).collect()
}

/// Drops the middle of a line that is far too long to read.
pub(crate) fn abridged(line: &str) -> String {
    let count = line.chars().count();
    if count <= 10 * MAX_QUOTED_CHARS {
        return line.to_owned();
    }
    let start: String = line.chars().take(MAX_QUOTED_CHARS).collect();
    format!("{start}…{}", line.chars().skip(count - MAX_QUOTED_CHARS).collect::<String>())
}

/// Lists the first few names, as in `add, sub and 3 more`.
pub fn some_of(names: &[String]) -> String {
    const MOST_NAMED: usize = 8;
    let named = printable(&names[..names.len().min(MOST_NAMED)].join(", "));
    match names.len().saturating_sub(MOST_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// Quotes a path as one shell word that cannot be mistaken for a flag.
pub fn shell_word(path: &str) -> String {
    let path = if path.starts_with('-') { format!("./{path}") } else { path.to_owned() };
    // Only a NUL cannot be quoted, and no path has one.
    shlex::try_quote(&path).unwrap_or_default().into_owned()
}

/// The message of a caught panic.
pub fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// A place in a file with its line quoted, and notes, as a compiler prints them below a headline.
#[derive(Default)]
pub struct Excerpt<'a> {
    /// The file's name.
    pub path: &'a str,
    /// The file's contents.
    pub text: &'a str,
    /// The line to mark, counted from 1.
    pub line: Option<u32>,
    /// The column to mark, counted from 1. Without it, the whole line is marked.
    pub column: Option<u32>,
    /// The text beside the mark.
    pub label: &'a str,
    /// Whether to quote all other lines too.
    pub is_whole: bool,
    /// The notes below the quoted lines.
    pub notes: &'a [String],
}

impl Excerpt<'_> {
    /// The bytes of `text` to mark, if it has that line.
    fn mark(&self) -> Option<Range<usize>> {
        let code = self.text.split('\n').nth(self.line?.checked_sub(1)? as usize)?;
        let start = code.as_ptr().addr() - self.text.as_ptr().addr();
        let offset =
            |chars| start + code.char_indices().nth(chars).map_or(code.len(), |(at, _)| at);
        Some(match self.column.map(|column| column.saturating_sub(1) as usize) {
            Some(before) => offset(before)..offset(before + 1),
            None => start + code.len() - code.trim_start().len()..start + code.len(),
        })
    }

    /// The excerpt as plain text.
    pub fn render(&self) -> String {
        let (path, text, label) =
            (printable(self.path), printable_lines(self.text), abridged(&printable(self.label)));
        let group = Group::with_level(Level::ERROR);
        let group = match (Excerpt { text: &text, ..*self }).mark().filter(|_| !text.is_empty()) {
            Some(mark) => {
                let mark = AnnotationKind::Primary
                    .span(mark)
                    .label(Some(label).filter(|label| !label.is_empty()));
                group.element(
                    Snippet::source(&text).path(path).fold(!self.is_whole).annotation(mark),
                )
            }
            None => {
                let origin = self
                    .line
                    .iter()
                    .fold(Origin::path(path), |origin, &at| origin.line(at as usize));
                group.element(
                    self.column.iter().fold(origin, |origin, &at| origin.char_column(at as usize)),
                )
            }
        };
        rendered(group, self.notes)
    }
}

/// Quotes single lines of several files as a compiler does, with the notes below them.
pub fn quoted(lines: &[crate::SourceLine], notes: &[String]) -> String {
    let snippets = lines.iter().map(|line| {
        let text = printable(&line.text.replace('\t', "    "));
        let mark = AnnotationKind::Primary
            .span(text.len() - text.trim_start().len()..text.len())
            .label(printable(&line.label));
        let snippet = Snippet::source(text).line_start(line.line as usize);
        snippet.path(printable(&line.file)).annotation(mark)
    });
    rendered(Group::with_level(Level::ERROR).elements(snippets), notes)
}

fn printable_lines(text: &str) -> String {
    text.split('\n').map(printable).collect::<Vec<_>>().join("\n")
}

fn rendered(group: Group, notes: &[String]) -> String {
    let brief =
        |text| printable_lines(text).split('\n').map(abridged).collect::<Vec<_>>().join("\n");
    let notes = notes.iter().map(|note| Level::NOTE.no_name().message(brief(note)));
    Renderer::plain().term_width(MAX_QUOTED_CHARS).render(&[group.elements(notes)])
}
