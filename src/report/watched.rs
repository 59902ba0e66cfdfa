//! A watched job's part of a report.

use serde::{Deserialize, Serialize};

/// A watched command on one machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Watched {
    /// As a shell would take it.
    pub command: String,
    /// The machine's name.
    pub host: String,
    /// The optimizer steps after which it was to be stopped.
    pub steps: Option<u64>,
    /// The growth in 100,000 steps that is allowed.
    pub threshold_bytes: u64,
    /// How long it has run.
    pub seconds: f64,
    /// Its exit status, once it has exited.
    pub exit_status: Option<i32>,
    /// The signal that killed it.
    pub signal: Option<i32>,
}
