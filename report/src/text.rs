//! Reports for a terminal.

use std::fmt::{self, Display};
use std::path::Path;

use crate::base::figures::{Count, Figure};
use crate::base::text::{Excerpt, abridged, printable, quoted, some_of};
use crate::finding::SCRIPT_FILE;
use crate::{Report, ReportedFinding, Results, SavedCase, Status};

/// A longer program is quoted only at the line of the finding.
const MAX_QUOTED_LINES: usize = 16;

impl ReportedFinding {
    /// What its text starts with, such as `error[leak]`.
    pub fn label(&self) -> String {
        format!("{}[{}]", if self.known { "known" } else { "error" }, self.kind)
    }

    /// One line for the other ops that show the finding, and one for its variants.
    pub(super) fn also(&self) -> impl Iterator<Item = String> {
        let ops = (self.ops().len() > 1).then(|| format!("shown by {}", some_of(self.ops())));
        ops.into_iter().chain(
            (!self.forms.is_empty()).then(|| format!("also seen as {}", some_of(&self.forms))),
        )
    }
}

impl Display for ReportedFinding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (headline, rest) = self.headline_and_notes();
        writeln!(f, "{}: {}", self.label(), abridged(&printable(headline)))?;
        let no_case = SavedCase::default();
        let case = self.case.as_ref().unwrap_or(&no_case);
        let mut notes: Vec<String> = Vec::new();
        for line in rest.lines() {
            match notes.last_mut().filter(|_| line.starts_with(' ')) {
                Some(note) => *note += &format!("\n{line}"),
                None => notes.push(line.to_owned()),
            }
        }
        notes.extend(self.also());
        if !self.found_in.is_empty() {
            let quote = case
                .written
                .iter()
                .flat_map(|written| written.lines())
                .map(|line| format!("\n  {line}"));
            notes.push(format!(
                "found in {}{}",
                printable(&self.found_in.join(", ")),
                quote.collect::<String>()
            ));
        }
        if self.repro().is_some() {
            let script = Path::new(&self.path).with_file_name(SCRIPT_FILE);
            notes.push(format!("without shardcheck: {}", script.display()));
        }
        notes.push(format!("replay: {}", self.replay));
        if !self.lines.is_empty() {
            return f.write_str(&quoted(&self.lines, &notes));
        }
        let step = self.step.map(|step| format!("at step {step}"));
        let facts: Vec<_> = step.into_iter().chain(case.operands.iter().cloned()).collect();
        let excerpt = Excerpt {
            path: &self.path,
            text: &case.program,
            line: case.line,
            column: None,
            label: &facts.join("; "),
            is_whole: case.program.lines().count() <= MAX_QUOTED_LINES,
            notes: &notes,
        };
        f.write_str(&excerpt.render())
    }
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pass => "pass",
            Self::Unchecked => "unchecked",
            Self::Error => "error",
            Self::Fail => "fail",
        })
    }
}

impl<R: Results> Display for Report<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.target.iter().try_for_each(|target| writeln!(f, "{}", printable(target)))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "note: {}", printable(note)))?;
        R::write_text(self, f)?;
        if let Some(line) = self.results.last_line() {
            return f.write_str(&line);
        }
        let findings = self.new_findings().count() as u64;
        write!(
            f,
            "{}: {} checked in {:.1} s, {}",
            self.verdict,
            self.checked(),
            self.seconds,
            Count(findings, "finding")
        )?;
        if let known @ 1.. = self.findings.len() as u64 - findings {
            write!(f, " and {known} known")?;
        }
        if self.refused > 0 {
            write!(f, "; {} refused", self.refused)?;
        }
        let elements = self.elements.checked + self.elements.unchecked;
        if elements > 0 {
            let percent = Figure(100.0 * self.elements.unchecked as f64 / elements as f64);
            write!(f, "; {percent}% of {} unchecked", Count(elements, "element"))?;
        }
        if let tensors @ 1.. = self.elements.unchecked_tensors {
            write!(f, ", {} among them", Count(tensors, "whole tensor"))?;
        }
        Ok(())
    }
}
