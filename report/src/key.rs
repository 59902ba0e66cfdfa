//! The identity of a finding, by which duplicates, `--known` and the catalogue recognize it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Known, Root};

/// The class of a finding. Shrinking preserves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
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
    /// FSDP ran other collectives than the model expects.
    Traffic,
    /// A job's ranks or epochs do not read the samples that they should.
    Data,
    /// A job does not continue from its checkpoint as it would have without the stop.
    Resume,
}

impl Kind {
    /// Whether the failure shows without shardcheck, as an error or a hang.
    pub fn is_loud(self) -> bool {
        matches!(self, Self::Divergence | Self::Crash)
    }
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
            Self::Data => "data",
            Self::Resume => "resume",
        })
    }
}

/// The identity of a finding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    /// The class of the finding.
    pub kind: Kind,
    /// A stable name that groups findings and names their folder, such as `value-add`.
    pub cause: String,
    /// For a bug in PyTorch: the `aten` op or the stage of dispatch that is wrong, and on which
    /// placements.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<Root>,
    /// Variants: other causes under which the same bug shows. `--known` may list any of them
    /// instead.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub forms: Vec<String>,
    /// The text in which the catalogue looks for a bug that has no root: the finding's own, its shrunk
    /// program, and a leak's sites.
    #[serde(skip)]
    pub evidence: String,
}

impl Key {
    /// A key whose cause is still to be named, by [`name_after`](Self::name_after).
    pub fn new(kind: Kind) -> Self {
        let (cause, root, forms, evidence) = Default::default();
        Self { kind, cause, root, forms, evidence }
    }

    /// Names the cause after its kind and this topic, unless it has a name already.
    pub fn name_after(&mut self, topic: &str) {
        if self.cause.is_empty() {
            self.cause = format!("{}-{}", self.kind, topic.replace(' ', "-").to_lowercase());
        }
    }

    /// The cause, and then its variants.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        [&self.cause].into_iter().chain(&self.forms)
    }

    /// Whether `known` lists the cause or one of its variants.
    pub fn is_listed(&self, known: &Known) -> bool {
        self.names().any(|name| known.contains(name))
    }

    /// Whether both keys are of the same bug, perhaps in different variants.
    pub fn is_like(&self, other: &Self) -> bool {
        let is_rooted_alike = self.root.is_some()
            && self.root == other.root
            && self.kind.is_loud() == other.kind.is_loud();
        let shares_a_name = self.forms.contains(&other.cause) || other.forms.contains(&self.cause);
        // A leak's variants are broader names, each of which stands for several leaks.
        self.cause == other.cause || is_rooted_alike || (shares_a_name && self.kind != Kind::Leak)
    }

    /// Adds causes as variants, unless the key has them already.
    pub fn add_forms<'a>(&mut self, causes: impl IntoIterator<Item = &'a String>) {
        for cause in causes {
            if self.names().all(|name| name != cause) {
                self.forms.push(cause.clone());
            }
        }
    }
}
