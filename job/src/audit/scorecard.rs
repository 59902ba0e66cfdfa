//! Collects the results of an audit's checks: counts, findings, and what could not be compared.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::joined::PerRank;
use super::records::Parameter;
use super::results::{Audit, Check, Report, Tally};
use super::words;
use crate::finding::Finding;
use shardcheck_report::base::figures::Count;
use shardcheck_report::{Known, Status};

#[derive(Default)]
pub struct Scorecard {
    pub audit: Audit,
    /// The step being judged.
    pub step: u64,
    findings: Vec<Finding>,
    tallies: BTreeMap<Check, Tally>,
    /// The names of the tensors that were not compared, by reason and then by check.
    unchecked: BTreeMap<String, BTreeMap<Check, Vec<String>>>,
    /// The parameters whose gradients a finding kept from being compared, and those that it did not.
    skipped_gradients: BTreeSet<String>,
    judged_gradients: BTreeSet<String>,
    /// Why each divided forward has no twin.
    missing_twins: BTreeSet<String>,
}

impl Scorecard {
    fn tally(&mut self, check: Check) -> &mut Tally {
        self.tallies.entry(check).or_insert(Tally { check, agree: 0, differ: 0, not_compared: 0 })
    }

    pub fn count(&mut self, check: Check, agrees: bool) {
        let tally = self.tally(check);
        *(if agrees { &mut tally.agree } else { &mut tally.differ }) += 1;
    }

    /// Counts a tensor that a finding has made it pointless to compare.
    pub fn skip(&mut self, check: Check) {
        self.tally(check).not_compared += 1;
    }

    pub fn note_gradients(
        &mut self,
        skipped: &[&PerRank<Parameter>],
        judged: &[&PerRank<Parameter>],
    ) {
        self.skipped_gradients.extend(skipped.iter().map(|parameter| parameter.name().to_owned()));
        self.judged_gradients.extend(judged.iter().map(|parameter| parameter.name().to_owned()));
    }

    /// Counts a tensor that could not be compared, which leaves the audit incomplete.
    pub fn cannot_compare(&mut self, check: Check, name: &str, reason: &str) {
        self.skip(check);
        let checks = self.unchecked.entry(reason.to_owned()).or_default();
        checks.entry(check).or_default().push(name.to_owned());
    }

    pub fn lacks_twin(&mut self, reason: String) {
        self.skip(Check::Outputs);
        self.missing_twins.insert(reason);
    }

    /// What was found right, and then how to check the forward too.
    fn twin_problem(&self, reason: &str) -> String {
        let checks = [Check::Gradients, Check::Clipping, Check::Updates, Check::Replicas];
        let tallies = checks.iter().filter_map(|check| self.tallies.get(check));
        let right =
            tallies.filter(|tally| tally.agree > 0 && tally.differ + tally.not_compared == 0);
        let right: Vec<_> = right.map(|tally| tally.check.to_string()).collect();
        let lead = match right.is_empty() || self.has_findings() {
            true => "the".to_owned(),
            false => format!("the {} are right, but the", words::list(&right)),
        };
        format!(
            "{lead} forward was not compared with that of one device, because {reason}\n  \
             supply the unsharded model with --twin MODULE:FUNCTION, or leave the forward out with --no-twin"
        )
    }

    /// Adds a finding at the current step, unless an earlier one has the same cause.
    pub fn add_finding(&mut self, finding: Finding) {
        if self.findings.iter().all(|earlier| earlier.key.cause != finding.key.cause) {
            self.findings.push(Finding { step: Some(self.step), ..finding });
        }
    }

    pub fn has_findings(&self) -> bool {
        !self.findings.is_empty()
    }

    pub fn warn(&mut self, warning: String) {
        if !self.audit.warnings.contains(&warning) {
            self.audit.warnings.push(warning);
        }
    }

    /// Moves the results into the report. `path` is the folder of the records, and `replay` is the
    /// command that shows a finding again.
    pub fn close(mut self, report: &mut Report, path: &Path, replay: &str, known: &Known) {
        self.findings.sort_by_key(|finding| finding.step);
        for finding in &self.findings {
            report.add_finding(finding.filed(path, replay, known));
        }
        let never: Vec<_> = self.skipped_gradients.difference(&self.judged_gradients).collect();
        if !never.is_empty() && report.new_findings().next().is_none() {
            let names = words::names(never.iter().map(|name| name.as_str()));
            let problem =
                format!("a known finding kept the gradients of {names} from being compared");
            report.add_problem(Status::Unchecked, problem);
        }
        for reason in &self.missing_twins {
            report.add_problem(Status::Unchecked, self.twin_problem(reason));
        }
        for (reason, checks) in &self.unchecked {
            let each = checks.iter().map(|(check, names)| {
                let tensors = Count(names.len() as u64, "tensor");
                format!(
                    "\n  {check} of {} ({tensors})",
                    words::names(names.iter().map(|name| &**name))
                )
            });
            let problem = format!("not compared, because {reason}{}", each.collect::<String>());
            report.add_problem(Status::Unchecked, problem);
        }
        self.audit.checks = self.tallies.into_values().collect();
        report.audit = self.audit;
    }
}
