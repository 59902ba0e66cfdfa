//! `report.md`, and the quoting that keeps GitHub from reading users' text as Markdown.

use crate::base::text::printable;
use crate::{Phrase, Report, ReportedFinding, Results};

/// GitHub refuses a comment of more than 65,536 characters. The rest is left for a caller's own lines.
const MAX_BYTES: usize = 60_000;
const MAX_NAME_CHARS: usize = 200;
const MAX_BLOCK_CHARS: usize = 4_000;

/// A Markdown page of limited size. Whatever is added after it is full is left out, so add the
/// important parts first.
#[derive(Default)]
pub struct Page {
    text: String,
    is_full: bool,
}

impl Page {
    /// Adds a line to the current paragraph, list or table.
    fn line(&mut self, line: impl AsRef<str>) {
        self.is_full |= self.text.len() + line.as_ref().len() >= MAX_BYTES;
        if !self.is_full {
            self.text.extend([line.as_ref(), "\n"]);
        }
    }

    /// Starts a paragraph, list or table.
    pub fn start(&mut self, line: impl AsRef<str>) {
        if !self.text.is_empty() {
            self.line("");
        }
        self.line(line);
    }

    /// Starts a table whose first column holds names.
    pub fn table(&mut self, first: &str, titles: &[&str]) {
        self.start(format!("| {first} | {} |", titles.join(" | ")));
        self.line(format!("| --- |{}", " ---: |".repeat(titles.len())));
    }

    /// Adds a row to the current table.
    pub fn row(&mut self, name: &str, cells: impl IntoIterator<Item = String>) {
        let cells: Vec<_> = cells.into_iter().collect();
        self.line(format!("| {} | {} |", code(name).replace('|', "\\|"), cells.join(" | ")));
    }

    /// Adds a finding, under its cause as a heading.
    pub fn finding(&mut self, finding: &ReportedFinding) {
        self.start(format!("### {}", code(&finding.cause)));
        self.start(block(&finding.to_string()));
    }

    /// Adds a list with these items.
    pub fn list(&mut self, items: impl IntoIterator<Item = String>) {
        let mut items = items.into_iter().map(|item| format!("- {item}"));
        items.next().into_iter().for_each(|first| self.start(first));
        items.for_each(|item| self.line(item));
    }

    /// The page's text, with a last line that says so if anything was left out.
    pub fn finish(mut self) -> String {
        if self.is_full {
            self.text += "\nThe rest does not fit here. `report.json` has everything.\n";
        }
        self.text
    }
}

fn cut(text: &str, most_chars: usize) -> String {
    match text.char_indices().nth(most_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// More backticks than any run of them in the text.
fn fence(text: &str, fewest: usize) -> String {
    let longest = text.split(|each| each != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(fewest.max(longest + 1))
}

/// Quotes a user's text as inline code, where GitHub makes no links and no mentions.
pub fn code(text: &str) -> String {
    let text = cut(&printable(text), MAX_NAME_CHARS);
    let fence = fence(&text, 1);
    let space = if text.contains('`') || text.is_empty() { " " } else { "" };
    format!("{fence}{space}{text}{space}{fence}")
}

/// Quotes a user's text as a code block.
pub fn block(text: &str) -> String {
    let lines: Vec<_> = text.lines().map(printable).collect();
    let text = cut(&lines.join("\n"), MAX_BLOCK_CHARS);
    let fence = fence(&text, 3);
    format!("{fence}text\n{text}\n{fence}")
}

/// The whole of `report.md`.
pub fn page<R: Results>(report: &Report<R>) -> String {
    let mut page = Page::default();
    let phrases = report.headline().into_iter().map(|phrase| match phrase {
        Phrase::Words(words) => words,
        Phrase::Name(name) => code(&name),
        Phrase::Message(message) => block(&message),
    });
    page.start(format!("## shardcheck: {}", report.verdict));
    page.start(phrases.collect::<String>());
    report.target.iter().for_each(|target| page.start(format!("Checked: {}", code(target))));
    report.problems.iter().for_each(|problem| page.start(block(problem)));
    report.notes.iter().for_each(|note| page.start(block(&format!("note: {note}"))));
    R::add_markdown_lead(report, &mut page);
    report.new_findings().for_each(|finding| page.finding(finding));
    for finding in report.findings.iter().filter(|finding| finding.known) {
        page.start(format!(
            "Known: {}, replayed by {}",
            code(&finding.cause),
            code(&finding.replay)
        ));
    }
    R::add_markdown(report, &mut page);
    if !report.refusals.is_empty() {
        page.start("### Refused");
        page.table("Reason", &["Programs"]);
        report
            .commonest_refusals()
            .iter()
            .for_each(|(reason, programs)| page.row(reason, [programs.to_string()]));
    }
    page.finish()
}
