//! A fault of the user's job.

use std::fmt;
use std::path::Path;

use shardcheck_report::{Key, Kind, Known, ReportedFinding, SourceLine};

/// More lines than these would hide the one that matters.
const MOST_LINES: usize = 8;

pub struct Finding {
    pub key: Key,
    /// What is wrong, in one line.
    pub message: String,
    /// The evidence, and what to do.
    pub notes: Vec<String>,
    /// The lines of the job to look at, the most suspicious first.
    pub lines: Vec<SourceLine>,
    /// The optimizer step at which the fault was seen.
    pub step: Option<u64>,
}

impl Finding {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self {
            key: Key::new(kind),
            message: message.into(),
            notes: Vec::new(),
            lines: Vec::new(),
            step: None,
        }
    }

    pub fn note(mut self, note: impl fmt::Display) -> Self {
        self.notes.push(note.to_string());
        self
    }

    /// Points to these lines too, as far as they are new and there is room.
    pub fn at<'a>(mut self, lines: impl IntoIterator<Item = &'a SourceLine>) -> Self {
        for line in lines {
            let is_new =
                self.lines.iter().all(|old| (&old.file, old.line) != (&line.file, line.line));
            self.lines.extend((is_new && self.lines.len() < MOST_LINES).then(|| line.clone()));
        }
        self
    }

    /// Names the finding's cause after this topic.
    pub fn about(mut self, topic: &str) -> Self {
        self.key.name_after(topic);
        self
    }

    /// Converts the finding to the form that reports store. `records` is the path of its evidence.
    pub fn filed(&self, records: &Path, replay: &str, known: &Known) -> ReportedFinding {
        let (path, replay) = (records.to_string_lossy().into_owned(), replay.to_owned());
        let filed =
            ReportedFinding::new(self.key.clone(), &self.message, &self.notes, path, replay);
        let (step, lines) = (self.step, self.lines.clone());
        ReportedFinding { step, lines, known: self.key.is_listed(known), ..filed }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error[{}]: {}", self.key.kind, self.message)?;
        self.notes.iter().try_for_each(|note| write!(f, "\n  = {note}"))
    }
}
