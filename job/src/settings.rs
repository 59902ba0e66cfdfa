//! The settings that `audit`, `watch` and `resume` share, for running a job and ending it.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use crate::folder;

pub struct Settings<'a> {
    pub command: &'a [OsString],
    pub out: &'a Path,
    /// One of the [`folder::RECORDS`].
    pub records: &'static str,
    /// The environment variables that configure the probe.
    pub variables: Vec<(&'static str, String)>,
    pub stall: Duration,
    pub save_timeout: Duration,
    /// Whether the probe holds the ranks after some steps, so that the job is ended.
    pub ends_after_steps: bool,
    pub ends_on_hang: bool,
    pub diverts_output: bool,
    pub announce: fn(&str),
}

impl Settings<'_> {
    pub fn may_end(&self) -> bool {
        self.ends_after_steps || self.ends_on_hang
    }

    /// How long a probe may take to notice [`folder::Flag::Ending`]. Probes poll less often in a
    /// job that is not expected to be ended.
    pub fn answer_delay(&self) -> Duration {
        if self.may_end() { Duration::ZERO } else { Duration::from_secs(1) }
    }

    /// Whether the job runs only so that its first steps can be checked.
    pub fn is_trial(&self) -> bool {
        self.records != folder::SAMPLES && self.ends_after_steps
    }
}
