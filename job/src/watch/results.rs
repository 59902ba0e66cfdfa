//! A watched job's part of a report.

use std::fmt;

use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use shardcheck_report::base::figures::Count;
use shardcheck_report::markdown::Page;
use shardcheck_report::{Results, Workload, workload};

use crate::launch::Exit;
use crate::stall_flag;
use shardcheck_report::growth::Growth;

/// The default of `--threshold`. A list of one float for each step stays well below it, and a list of
/// tensors does not.
pub const DEFAULT_THRESHOLD_MIB: u32 = 16;

/// The report of `watch`. Its `programs` field counts the processes with enough samples for a
/// verdict.
pub type Report = shardcheck_report::Report<WatchResults>;

/// The results of `watch`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WatchResults {
    /// The job on each machine.
    pub watched: Vec<Watched>,
    /// The memory of each process.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub workloads: Vec<Workload>,
    /// The growth of the process that grows fastest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub growth_per_step: Option<Growth>,
    /// How far the replicas of weights were compared, if there are any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicas: Option<ReplicaChecks>,
    /// For each workload, what it counts as a step. Only processes with the same unit are shown
    /// together.
    #[serde(skip)]
    pub(super) roles: Vec<Unit>,
}

/// The comparisons of replicated weights between ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaChecks {
    /// The parameters that have replicas.
    pub tensors: u64,
    /// The number of sampled steps.
    pub steps: u64,
    /// The last of those.
    pub last_step: u64,
}

impl fmt::Display for ReplicaChecks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (tensors, steps) = (Count(self.tensors, "parameter"), Count(self.steps, "step"));
        write!(
            f,
            "the replicas of {tensors} were compared at {steps}, up to step {}",
            self.last_step
        )
    }
}

/// What a process counts as a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    Step,
    /// A batch of the DataLoader whose worker this process is.
    Batch,
    Second,
}

impl WatchResults {
    /// Processes that agree are shown once, with a line that names the others.
    fn distinct(&self) -> Vec<workload::Shown<'_>> {
        const MOST_NAMED: usize = 8;
        let likeness = |at: usize, Workload { verdict, measured, .. }: &Workload| {
            let growing: Vec<_> =
                measured.python.as_ref()?.growing().map(|balance| balance.account).collect();
            let cause = measured.largest_cause().map(|suspect| suspect.to_string());
            Some((self.roles.get(at), *verdict, measured.steps, growing, cause))
        };
        let mut groups: Vec<(_, &Workload, Vec<&str>)> = Vec::new();
        for (at, workload) in self.workloads.iter().enumerate() {
            let key = likeness(at, workload);
            match groups.iter_mut().find(|(known, ..)| key.is_some() && *known == key) {
                Some((.., others)) => others.push(&workload.name),
                None => groups.push((key, workload, Vec::new())),
            }
        }
        let line = |names: Vec<&str>| match names.len().saturating_sub(MOST_NAMED) {
            _ if names.is_empty() => None,
            0 => Some(format!("likewise {}", names.join(", "))),
            more => Some(format!("likewise {} and {more} more", names[..MOST_NAMED].join(", "))),
        };
        groups.into_iter().map(|(_, workload, others)| (workload, line(others))).collect()
    }
}

impl Results for WatchResults {
    const IS_OF_JOB: bool = true;

    fn unit(&self) -> &'static str {
        "watched loop"
    }

    fn write_text(report: &Report, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        workload::write_text(&report.distinct(), f)?;
        report.replicas.iter().try_for_each(|checks| writeln!(f, "{checks}"))
    }

    fn add_markdown(report: &Report, page: &mut Page) {
        workload::add_markdown(&report.workloads, &report.distinct(), page);
        report.replicas.iter().for_each(|checks| page.start(checks.to_string()));
    }

    fn html(report: &Report) -> Markup {
        html! {
            (workload::html(report.distinct()))
            @if let Some(checks) = report.replicas { section { h2 { "Replicas" } p { (checks) } } }
        }
    }

    fn passed(report: &Report) -> Vec<(&'static str, &str)> {
        workload::passed(&report.workloads).collect()
    }
}

/// A watched command on one machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Watched {
    /// The command, quoted for a shell and with possible secrets hidden.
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
    /// The value of `--stall`.
    #[serde(default)]
    pub stall_seconds: f64,
    /// The signal that told `shardcheck` to stop it.
    #[serde(default)]
    pub stopped_by: Option<i32>,
}

impl Watched {
    pub(crate) fn exit(&self) -> Exit {
        Exit { status: self.exit_status, signal: self.signal, stopped_by: self.stopped_by }
    }

    pub(crate) fn replay(&self, is_of_hang: bool) -> String {
        let mut flags = self.steps.map(|steps| format!(" --steps {steps}")).unwrap_or_default();
        if self.threshold_bytes != u64::from(DEFAULT_THRESHOLD_MIB) << 20 {
            flags += &format!(" --threshold {}", self.threshold_bytes as f64 / f64::from(1 << 20));
        }
        if is_of_hang {
            flags += &(stall_flag(self.stall_seconds) + " --end-on-hang");
        }
        format!("shardcheck watch{flags} -- {}", self.command)
    }
}
