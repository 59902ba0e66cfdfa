//! The report of one command: its verdict, findings and problems, around the command's own results.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};

use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use crate::base::figures::Count;
use crate::markdown::Page;
use crate::{Known, ReportedFinding};

/// The version of the JSON format. It changes only when a field changes its meaning, not when one
/// is added.
pub const VERSION: u32 = 1;

/// A command's answer, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// Everything was checked, and nothing found.
    #[default]
    Pass,
    /// Some check could not be made.
    Unchecked,
    /// The usage or a file is bad.
    Error,
    /// There is a finding.
    Fail,
}

impl Status {
    /// The process's exit status.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Pass => 0,
            Self::Fail => 1,
            Self::Error => 2,
            Self::Unchecked => 3,
        }
    }
}

/// The result of one command. It displays as the summary for a terminal, without the findings.
///
/// In JSON the fields of the results stand beside the others, and so the report derefs to them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report<R> {
    /// The version of this format.
    pub version: u32,
    /// The worst of all that happened.
    pub verdict: Status,
    /// How many things were checked: programs, an op's cases, a job's optimizer steps or its processes.
    pub programs: u64,
    /// How many more the target declined on all ranks. The native runtime may decline none.
    pub refused: u64,
    /// The number that it declined for each reason.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub refusals: BTreeMap<String, u64>,
    /// The tensor elements that were compared with the reference model.
    pub elements: Elements,
    /// The version of PyTorch or another outside target, or the GPU and its libraries.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// The time that the command took.
    pub seconds: f64,
    /// One finding for each cause.
    pub findings: Vec<ReportedFinding>,
    /// Bad input, and what could not be checked.
    pub problems: Vec<String>,
    /// What a reader should know, though it is no finding, such as a rank that was slow.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// What only this command reports.
    #[serde(flatten)]
    pub results: R,
}

/// Counts of observed elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Elements {
    /// Those held to a tolerance.
    pub checked: u64,
    /// Those that the model could not judge.
    pub unchecked: u64,
    /// The times that it could judge no element of a tensor.
    #[serde(default)]
    pub unchecked_tensors: u64,
}

/// Part of a headline. Names come from users, so each page must escape them.
pub enum Phrase {
    /// Fixed words, which need no escaping.
    Words(String),
    /// A name, which is shown as code.
    Name(String),
    /// A finding's own words, with users' names in backticks.
    Message(String),
}

/// One command's part of a [`Report`], and how each output format shows it.
pub trait Results: Serialize + Sized {
    /// Whether the report is of a user's job. Its pages then lead with the first finding.
    const IS_OF_JOB: bool = false;

    /// What [`Report::programs`] counts, in the singular.
    fn unit(&self) -> &'static str;

    /// The verdict in a sentence, where these results say it better than the counts do.
    fn headline(_report: &Report<Self>) -> Option<Vec<Phrase>> {
        None
    }

    /// Writes the lines for a terminal that come before the verdict.
    fn write_text(report: &Report<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result;

    /// A line for a terminal to end with, in place of the verdict.
    fn last_line(&self) -> Option<String> {
        None
    }

    /// Adds the Markdown that comes before the findings.
    fn add_markdown_lead(_report: &Report<Self>, _page: &mut Page) {}

    /// Adds the Markdown that comes after the findings.
    fn add_markdown(_report: &Report<Self>, _page: &mut Page) {}

    /// The HTML that comes before the findings.
    fn html_lead(_report: &Report<Self>) -> Markup {
        html! {}
    }

    /// The HTML that comes after the findings.
    fn html(_report: &Report<Self>) -> Markup {
        html! {}
    }

    /// The class and the name of each JUnit test case that passed.
    fn passed(report: &Report<Self>) -> Vec<(&'static str, &str)>;
}

impl<R> Deref for Report<R> {
    type Target = R;

    fn deref(&self) -> &R {
        &self.results
    }
}

impl<R> DerefMut for Report<R> {
    fn deref_mut(&mut self) -> &mut R {
        &mut self.results
    }
}

impl<R: Default> Default for Report<R> {
    fn default() -> Self {
        Self::of(R::default())
    }
}

impl<R> Report<R> {
    /// A report that has these results, and no finding or problem yet.
    pub fn of(results: R) -> Self {
        Self {
            version: VERSION,
            verdict: Status::Pass,
            programs: 0,
            refused: 0,
            refusals: BTreeMap::new(),
            elements: Elements::default(),
            target: None,
            seconds: 0.0,
            findings: Vec::new(),
            problems: Vec::new(),
            notes: Vec::new(),
            results,
        }
    }

    /// Adds bad input, or something that could not be checked.
    pub fn add_problem(&mut self, status: Status, problem: impl ToString) {
        self.verdict = self.verdict.max(status);
        self.problems.push(problem.to_string());
    }

    /// Counts programs that an outside target declined.
    pub fn add_refusals(&mut self, reason: &str, programs: u64) {
        self.refused += programs;
        *self.refusals.entry(reason.to_owned()).or_default() += programs;
    }

    /// Adds a finding. Unless it is known, the verdict becomes a failure.
    pub fn add_finding(&mut self, finding: ReportedFinding) {
        if !finding.known {
            self.verdict = Status::Fail;
        }
        self.findings.push(finding);
    }

    /// Adds variants to the finding with this cause. If `known` lists one of them, the finding
    /// becomes known.
    pub fn add_forms(&mut self, cause: &str, forms: &[String], known: &Known) {
        let Some(filed) = self.findings.iter_mut().find(|finding| finding.cause == cause) else {
            return;
        };
        filed.add_forms(forms);
        if !filed.known && filed.is_listed(known) {
            filed.known = true;
            if self.new_findings().next().is_none() {
                self.verdict =
                    if self.problems.is_empty() { Status::Pass } else { Status::Unchecked };
            }
        }
    }

    /// The findings that fail the run.
    pub fn new_findings(&self) -> impl Iterator<Item = &ReportedFinding> {
        self.findings.iter().filter(|finding| !finding.known)
    }

    /// The reasons for refusals with their counts, the commonest first.
    pub fn commonest_refusals(&self) -> Vec<(&String, &u64)> {
        let mut refusals: Vec<_> = self.refusals.iter().collect();
        refusals.sort_by_key(|&(_, programs)| std::cmp::Reverse(programs));
        refusals
    }
}

impl<R: Results> Report<R> {
    /// What was checked, such as `3 programs`.
    pub fn checked(&self) -> Count {
        Count(self.programs, self.results.unit())
    }

    /// The headline of a pass. `remark` is a clause that says more.
    pub fn passing_headline(&self, remark: &str) -> Vec<Phrase> {
        let nothing = if self.findings.is_empty() { "Nothing" } else { "Nothing new" };
        let blind = match self.elements.unchecked_tensors {
            0 => String::new(),
            tensors => format!(" {} could not be checked.", Count(tensors, "whole tensor")),
        };
        vec![Phrase::Words(format!("{nothing} was found in {}{remark}.{blind}", self.checked()))]
    }

    /// The verdict in a sentence.
    pub fn headline(&self) -> Vec<Phrase> {
        use Phrase::{Message, Name, Words};
        let (checked, findings) = (self.checked(), self.new_findings().collect::<Vec<_>>());
        R::headline(self).unwrap_or_else(|| match (self.verdict, &findings[..]) {
            (_, [first, ..]) if R::IS_OF_JOB => {
                vec![Message(first.headline_and_notes().0.to_owned())]
            }
            (Status::Fail, [first, others @ ..]) => vec![
                Words(format!("{} in {checked}: ", Count(findings.len() as u64, "finding"))),
                Name(first.cause.clone()),
                Words(if others.is_empty() { "." } else { " and more." }.to_owned()),
            ],
            (Status::Pass, _) => self.passing_headline(""),
            _ => vec![Words(format!("The check is incomplete after {checked}."))],
        })
    }
}
