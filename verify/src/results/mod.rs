//! What `check`, `run`, `leak` and `bench` report about programs.

mod changes;
mod comparison;
mod pages;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shardcheck_model::Program;
use shardcheck_report::growth::{Growth, SteadyState};
use shardcheck_report::{Kind, Status, Workload};

pub use changes::Changes;
pub use comparison::{Comparison, PeakRise};

use crate::Searched;
use crate::finding::{Case, LeakOutcome, Outcome, Timing, Verdict};
use crate::program::coverage::Summary;

/// The report of a command that runs programs.
pub type Report = shardcheck_report::Report<Programs>;

/// The results of the programs that one command ran.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Programs {
    /// The oracles that need something that the target lacks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub oracles_not_applied: Vec<String>,
    /// From `leak`: the loop's growth.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub growth_per_step: Option<Growth>,
    /// From `bench`: the median time of a step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step_ms: Option<f64>,
    /// From `bench`: the spread of those times.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timing: Option<Timing>,
    /// The loops that ran under the leak checks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub workloads: Vec<Workload>,
    /// From `run`: the result of each program.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileResult>,
    /// From `check`: the counts of the random programs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub random: Option<Random>,
}

/// The result of one program that the user gave.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileResult {
    /// Its path or bundled name.
    pub name: String,
    /// Its own verdict.
    pub verdict: Status,
    /// Why its loop is bounded for any number of steps.
    pub steady_state: Option<SteadyState>,
    /// Why that could not be decided. The steps that the program has were checked all the same.
    pub no_steady_state: Option<String>,
    /// A leak that strikes less often than once in this many steps would not have shown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub visible_period: Option<u64>,
    /// The class of its finding.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<Kind>,
    /// The cause under which that is filed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// Why an outside target declined it, which leaves it unchecked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
    /// The first few tensors of which no element could be checked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unchecked_tensors: Vec<String>,
}

/// The random programs of a `check`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Random {
    /// The seed that decided them.
    pub seed: u64,
    /// Those that were checked.
    pub programs: u64,
    /// Those with a finding.
    pub failed: u64,
    /// How many of them had each cause.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub hits: BTreeMap<String, u64>,
    /// Those that the model refused.
    pub invalid: u64,
    /// Those that an outside target failed once, but not in fresh processes.
    #[serde(default)]
    pub unconfirmed: u64,
    /// Ill-shaped statements that were tried.
    pub ill_shaped_statements: u64,
    /// Loops that were shown to be bounded.
    pub steady_loops: u64,
    /// The ops and placements that they covered.
    pub coverage: Summary,
}

impl From<&Verdict> for Status {
    fn from(verdict: &Verdict) -> Self {
        match verdict {
            Verdict::Pass => Self::Pass,
            Verdict::Fail(_) => Self::Fail,
            Verdict::Invalid(_) => Self::Error,
            Verdict::Unchecked(_) | Verdict::Refused(_) => Self::Unchecked,
        }
    }
}

impl Programs {
    /// Adds the figures of a loop that ran under the leak checks.
    pub fn add_workload(&mut self, name: &str, program: &Program, outcome: &LeakOutcome) {
        self.workloads.push(Workload {
            name: name.to_owned(),
            verdict: Status::from(&outcome.verdict),
            failure: match &outcome.verdict {
                Verdict::Fail(finding) => Some(finding.message.clone()),
                _ => None,
            },
            program: program.to_string(),
            measured: outcome.measured.clone(),
        });
    }

    /// Adds the figures that a leak's case has.
    pub fn add_figures(&mut self, case: &Case) {
        self.workloads.extend(case.measured.clone().map(|measured| Workload {
            name: case.finding.cause.clone(),
            verdict: Status::Fail,
            failure: Some(case.finding.message.clone()),
            program: case.program.to_string(),
            measured,
        }));
    }
}

/// Counts a given program that ran under every oracle.
pub fn add_file(report: &mut Report, name: &str, outcome: &Outcome) {
    let verdict = Status::from(&outcome.verdict);
    report.programs += u64::from(matches!(verdict, Status::Pass | Status::Fail));
    let is_partly_unchecked = verdict == Status::Pass && !outcome.unchecked_names.is_empty();
    let verdict = if is_partly_unchecked { Status::Unchecked } else { verdict };
    report.elements.checked += outcome.checked;
    report.elements.unchecked += outcome.unchecked;
    report.elements.unchecked_tensors += outcome.unchecked_tensors;
    report.files.push(FileResult {
        name: name.to_owned(),
        verdict,
        steady_state: outcome.steady_state.clone().and_then(Result::ok),
        no_steady_state: outcome.steady_state.clone().and_then(Result::err),
        unchecked_tensors: outcome.unchecked_names.clone(),
        visible_period: outcome.visible_period,
        kind: outcome.finding().map(|finding| finding.kind),
        cause: outcome.finding().map(|finding| finding.cause.clone()),
        refusal: match &outcome.verdict {
            Verdict::Refused(reason) => Some(reason.clone()),
            _ => None,
        },
    });
}

/// Counts random programs. Their findings are added one by one, as they are saved.
pub fn add_search(report: &mut Report, seed: u64, found: &Searched) {
    report.programs += found.programs;
    report.oracles_not_applied.clone_from(&found.oracles_not_applied);
    report.elements.checked += found.checked;
    report.elements.unchecked += found.unchecked;
    report.elements.unchecked_tensors += found.unchecked_tensors;
    found.refused.iter().for_each(|(reason, &programs)| report.add_refusals(reason, programs));
    report.random = Some(Random {
        seed,
        programs: found.programs,
        failed: found.failed,
        hits: found.hits.clone(),
        invalid: found.invalid,
        unconfirmed: found.unconfirmed,
        ill_shaped_statements: found.rejected,
        steady_loops: found.steady_loops,
        coverage: found.coverage.summary(),
    });
}
