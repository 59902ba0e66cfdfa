//! What the oracles find wrong with a target, and the case that shows it.

mod blame;
mod outcome;
mod save;

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use shardcheck_model::{Mismatch, Op, Program, Subject};
use shardcheck_report::growth::{Measured, Site};
use shardcheck_report::{Key, Kind, Repro, catalogue};

pub use blame::{Blamed, Step};
pub use outcome::{LeakOutcome, Outcome, Timing, Verdict};
pub use save::Replay;

use crate::Settings;

/// One of the runs that a program gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Trial {
    /// The first run, which compares every statement with the model.
    #[default]
    Main,
    /// A replay under another schedule.
    Replay,
    /// A replay with a thread for each rank.
    Threads,
    /// A run in which a rank or an allocation is made to fail.
    Failure,
    /// The loop alone, for as many steps as a verdict on growth takes.
    Soak,
    /// A run on unsharded tensors, by the target's reference.
    Plain,
}

/// What a script must check to see a finding.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    /// The tensor, gradient or optimizer state that is wrong.
    pub subject: Subject,
    /// How it differs from the model. `None` if the local shards do not form one tensor.
    pub mismatch: Option<Mismatch>,
}

/// An error that a rank raised.
#[derive(Clone, Debug, PartialEq)]
pub struct Raised {
    /// The error in the target's words.
    pub message: String,
    /// The line of the target's source that it came from.
    pub place: String,
}

/// A way in which the target is wrong. It derefs to its [`Key`].
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    /// The kind and the cause, which identify the finding.
    pub key: Key,
    /// What is wrong, in one line.
    pub message: String,
    /// The details, such as the expected and the actual value.
    pub notes: Vec<String>,
    /// Where it showed, as an index into [`Program::statements`].
    pub statement: Option<usize>,
    /// The loop step at which it showed.
    pub step: Option<u64>,
    /// The dtypes, shapes and placements of the statement's operands.
    pub operands: Vec<String>,
    /// The error behind it, if the target says where that was raised.
    pub raised: Option<Raised>,
    /// The target's own op that first went wrong, if it can tell.
    pub blamed: Option<Blamed>,
    /// The subject of a bug report's title, for when no op is blamed.
    pub subject: Option<String>,
    /// Whether the target gave a warning about a call before it.
    pub is_warned: bool,
    /// The run in which it showed.
    pub trial: Trial,
    /// What a reproducer must check to see it.
    pub claim: Option<Claim>,
    /// The shrunk case of its cause, if shrinking was needed to tell the cause.
    pub case: Option<Arc<Case>>,
}

/// An oracle's answer.
pub(crate) type Judgement<T = ()> = Result<T, Box<Finding>>;

impl Finding {
    /// A finding with no notes, whose cause is still to be named.
    pub fn new(kind: Kind, message: impl Into<String>) -> Box<Self> {
        Box::new(Self {
            key: Key::new(kind),
            message: message.into(),
            notes: Vec::new(),
            statement: None,
            step: None,
            operands: Vec::new(),
            raised: None,
            blamed: None,
            subject: None,
            is_warned: false,
            trial: Trial::Main,
            claim: None,
            case: None,
        })
    }

    /// Adds a note.
    pub fn note(mut self: Box<Self>, note: impl fmt::Display) -> Box<Self> {
        self.notes.push(note.to_string());
        self
    }

    /// Adds a rank's error as a note. `place` is where the target raised it.
    pub(crate) fn note_error(mut self: Box<Self>, message: &str, place: Option<&str>) -> Box<Self> {
        self.raised = place.map(|place| Raised { message: message.into(), place: place.into() });
        self.note(message)
    }

    pub(crate) fn claiming(
        mut self: Box<Self>,
        subject: &Subject,
        mismatch: Option<Mismatch>,
    ) -> Box<Self> {
        self.claim = Some(Claim { subject: subject.clone(), mismatch });
        self
    }

    /// Names the cause after the kind and this topic, unless it has a name already.
    pub fn about(mut self: Box<Self>, topic: &str) -> Box<Self> {
        self.key.name_after(topic);
        self
    }

    /// Records the op that first went wrong, as the root cause and as a note.
    pub fn blame(&mut self, blamed: Blamed) {
        self.notes.push(blamed.note());
        (self.key.root, self.blamed) = (Some(blamed.root()), Some(blamed));
    }

    /// Adds the sites that grew most.
    pub(crate) fn name_sites(&mut self, sites: &[Site]) {
        const MOST_NAMED: usize = 3;
        self.notes.extend(sites.iter().take(MOST_NAMED).map(Site::to_string));
    }

    /// Lets the catalogue search its text and this program.
    pub(crate) fn gather_evidence(&mut self, program: &Program) {
        let text = format!("\n{self}\n{program}");
        self.key.evidence += &text;
    }

    /// Adds a note that names the catalogued bug which it shows on this version of PyTorch, if any.
    pub fn name_known_fault(&mut self, version: Option<&str>) {
        catalogue::name(&self.key, &mut self.notes, version);
    }

    /// The op of the statement at which it showed.
    pub fn op(&self, program: &Program) -> Option<Op> {
        Some(program.statements().nth(self.statement?)?.op)
    }
}

impl Deref for Finding {
    type Target = Key;

    fn deref(&self) -> &Key {
        &self.key
    }
}

impl DerefMut for Finding {
    fn deref_mut(&mut self) -> &mut Key {
        &mut self.key
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error[{}]: {}", self.kind, self.message)?;
        self.operands.iter().chain(&self.notes).try_for_each(|note| write!(f, "\n  = {note}"))
    }
}

/// A finding with all that is needed to reproduce it.
#[derive(Clone, Debug, PartialEq)]
pub struct Case {
    /// The program.
    pub program: Program,
    /// What it shows.
    pub finding: Finding,
    /// The value of [`Settings::seed`](crate::Settings::seed).
    pub seed: u64,
    /// Whether it needs [`Settings::ill_shaped`](crate::Settings::ill_shaped).
    pub ill_shaped: bool,
    /// A script that shows it without shardcheck, if the target can write one, as PyTorch does.
    pub repro: Option<Repro>,
    /// The figures of a leak, if they were measured while finding it.
    pub measured: Option<Measured>,
}

impl Case {
    /// A case as it was found, without shrinking.
    pub fn new(program: Program, finding: Finding, settings: &Settings) -> Self {
        let (seed, ill_shaped) = (settings.seed, settings.ill_shaped);
        Self { program, finding, seed, ill_shaped, repro: None, measured: None }
    }
}
