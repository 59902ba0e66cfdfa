//! What an oracle reports.

use std::fmt;

use serde::{Deserialize, Serialize};
use shardcheck_model::{Op, Program};

use crate::Site;

/// The class of a finding. Shrinking preserves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    /// A tensor, a parameter or an optimizer's state differs from the model.
    Value,
    /// A gradient differs from the model, is missing, or should not exist.
    Gradient,
    /// A shape, dtype or layout is wrong, replicas differ, or an ill-shaped statement was accepted.
    Metadata,
    /// Ranks disagree or would wait for ever, or a replay gave another result.
    Divergence,
    /// A valid statement failed.
    Crash,
    /// Something is held beyond its bound, grows with the steps, or outlives the program.
    Leak,
    /// FSDP's collectives are not those that it owes.
    Traffic,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Value => "value",
            Self::Gradient => "gradient",
            Self::Metadata => "metadata",
            Self::Divergence => "divergence",
            Self::Crash => "crash",
            Self::Leak => "leak",
            Self::Traffic => "traffic",
        })
    }
}

/// One of the runs that a program gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Trial {
    /// Every statement against the model.
    #[default]
    Main,
    /// Again, under another schedule.
    Replay,
    /// Again, on threads.
    Threads,
    /// With a rank or an allocation that fails.
    Failure,
    /// The loop alone, for as many steps as a verdict on growth takes.
    Soak,
}

/// A way in which the target is wrong.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Finding {
    /// Its class.
    pub kind: Kind,
    /// A stable key that groups findings and names their folder, such as `value-add`.
    pub cause: String,
    /// What is wrong, in one line.
    pub message: String,
    /// The figures behind it.
    pub notes: Vec<String>,
    /// Where it showed, as an index into [`Program::statements`].
    pub statement: Option<usize>,
    /// The loop step at which it showed.
    pub step: Option<u64>,
    /// The dtypes, shapes and placements of the statement's operands.
    pub operands: Vec<String>,
    pub(crate) trial: Trial,
}

/// An oracle's answer.
pub(crate) type Judgement<T = ()> = Result<T, Box<Finding>>;

impl Finding {
    pub(crate) fn new(kind: Kind, message: impl Into<String>) -> Box<Self> {
        Box::new(Self {
            kind,
            cause: String::new(),
            message: message.into(),
            notes: Vec::new(),
            statement: None,
            step: None,
            operands: Vec::new(),
            trial: Trial::Main,
        })
    }

    pub(crate) fn note(mut self: Box<Self>, note: impl fmt::Display) -> Box<Self> {
        self.notes.push(note.to_string());
        self
    }

    /// Completes the cause key, unless that was done already.
    pub(crate) fn about(mut self: Box<Self>, topic: &str) -> Box<Self> {
        if self.cause.is_empty() {
            self.cause = format!("{}-{}", self.kind, topic.replace(' ', "-").to_lowercase());
        }
        self
    }

    /// Adds the sites that grew most.
    pub(crate) fn name_sites(&mut self, sites: &[Site]) {
        const MOST_NAMED: usize = 3;
        self.notes.extend(sites.iter().take(MOST_NAMED).map(Site::to_string));
    }

    /// The op of the statement at which it showed.
    pub(crate) fn op(&self, program: &Program) -> Option<Op> {
        Some(program.statements().nth(self.statement?)?.op)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error[{}]: {}", self.kind, self.message)?;
        self.operands.iter().chain(&self.notes).try_for_each(|note| write!(f, "\n  = {note}"))
    }
}

/// A finding with all that it takes to see it again.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Case {
    /// The program.
    pub program: Program,
    /// What it shows.
    pub finding: Finding,
    /// The value of [`Options::seed`](crate::Options::seed).
    pub seed: u64,
    /// Whether it needs [`Options::ill_shaped`](crate::Options::ill_shaped).
    pub ill_shaped: bool,
}

impl Case {
    /// A case as it was found, without shrinking.
    pub fn new(program: Program, finding: Finding, options: &crate::Options) -> Self {
        Self { program, finding, seed: options.seed, ill_shaped: options.ill_shaped }
    }
}
