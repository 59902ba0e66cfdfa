//! What an upgrade of PyTorch changes, as data and as it is shown.

use std::fmt;

use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use shardcheck_report::base::figures::Count;
use shardcheck_report::base::text::{printable, some_of};
use shardcheck_report::html::prose;
use shardcheck_report::markdown::{Page, code};
use shardcheck_report::{Phrase, Results, Status};

/// The report of `upgrade`. Its `programs` counts every input that ran on both versions.
pub type Report = shardcheck_report::Report<UpgradeResults>;

/// The results of `upgrade`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UpgradeResults {
    /// What differs between the two versions.
    pub upgrade: Upgrade,
}

impl Results for UpgradeResults {
    fn unit(&self) -> &'static str {
        "input"
    }

    fn headline(report: &Report) -> Option<Vec<Phrase>> {
        let counts = Phrase::Words(format!("{}.", report.upgrade.counts()));
        report.problems.is_empty().then(|| vec![counts])
    }

    fn write_text(report: &Report, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", report.upgrade)
    }

    fn add_markdown_lead(report: &Report, page: &mut Page) {
        report.upgrade.add_to(page);
    }

    fn html_lead(report: &Report) -> Markup {
        report.upgrade.section()
    }

    fn passed(report: &Report) -> Vec<(&'static str, &str)> {
        Vec::from_iter((report.verdict == Status::Pass).then_some(("upgrade", "upgrade")))
    }
}

/// Two versions of PyTorch on the same inputs. In each list, what touches the job comes first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Upgrade {
    /// The old version, such as `PyTorch 2.10.0 on Python 3.12.1`.
    pub old: String,
    /// The new version.
    pub new: String,
    /// What is wrong now, and was right or refused. Each is a finding too.
    pub newly_wrong: Vec<Change>,
    /// What is refused now, and was right. Each is a finding too.
    pub newly_refused: Vec<Change>,
    /// What was wrong, and is now right or refused.
    pub fixed: Vec<Change>,
    /// The catalogued faults that both have.
    pub still_wrong: Vec<Change>,
    /// What ran on both.
    pub covered: Covered,
}

/// One fault, or one reason to refuse.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// The cause of the change's finding, or else its name in the catalogue or its root cause.
    pub name: String,
    /// What goes wrong.
    pub title: String,
    /// The fault's name in the catalogue.
    pub catalogued: Option<String>,
    /// The number of the fault's issue in pytorch/pytorch.
    pub upstream: Option<u32>,
    /// Whether the version that does not get it wrong raises an error instead.
    pub is_otherwise_refused: bool,
    /// Whether the job of `--for` runs its op on such placements.
    pub touches_job: bool,
    /// The database's names of the ops that show the change.
    pub ops: Vec<String>,
}

/// What was compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Covered {
    /// Faults of the catalogue.
    pub faults: u64,
    /// Ops that ran on both.
    pub ops: u64,
    /// All ops of the new version's database.
    pub all_ops: u64,
    /// The op cases that ran on both versions.
    pub cases: u64,
    /// Random programs.
    pub programs: u64,
}

/// How an input's result changed from the old version to the new one. The report has a list for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transition {
    NewlyWrong,
    NewlyRefused,
    Fixed,
    StillWrong,
}

impl fmt::Display for Transition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NewlyWrong => "newly wrong",
            Self::NewlyRefused => "newly refused",
            Self::Fixed => "fixed",
            Self::StillWrong => "wrong on both",
        })
    }
}

impl Transition {
    /// Whether the new version is worse, which makes the change a finding.
    pub fn is_regression(self) -> bool {
        matches!(self, Self::NewlyWrong | Self::NewlyRefused)
    }
}

impl Upgrade {
    fn lists(&self) -> [(Transition, &[Change]); 4] {
        [
            (Transition::NewlyWrong, &self.newly_wrong),
            (Transition::NewlyRefused, &self.newly_refused),
            (Transition::Fixed, &self.fixed),
            (Transition::StillWrong, &self.still_wrong),
        ]
    }

    /// Such as `2 newly wrong, 0 newly refused, 5 fixed`.
    pub(super) fn counts(&self) -> String {
        let counts = self.lists().map(|(list, changes)| format!("{} {list}", changes.len()));
        counts[..3].join(", ")
    }

    pub(super) fn add_to(&self, page: &mut Page) {
        page.start(format!("From {}. {}", code(&self.old), self.covered));
        for (list, changes) in self.lists().into_iter().filter(|(_, changes)| !changes.is_empty()) {
            page.start(format!("### {} {list}", changes.len()));
            page.list(changes.iter().map(|change| {
                let link = change.link().map(|link| format!(" <{link}>")).unwrap_or_default();
                format!("{}{link}", code(&change.line(list).replace('`', "")))
            }));
        }
    }

    pub(super) fn section(&self) -> Markup {
        html! {
            p { "From " (self.old) ". " (self.covered) }
            @for (list, changes) in self.lists().into_iter().filter(|(_, changes)| !changes.is_empty()) {
                section {
                    h2 { (changes.len()) " " (list) }
                    ul {
                        @for change in changes {
                            li {
                                @if change.touches_job { mark { "In your job:" } " " }
                                (prose(&change.title)) " "
                                @if let Some((link, number)) = change.link().zip(change.upstream) { a href=(link) { "#" (number) } " " }
                                small {
                                    @if list.is_regression() { a href={ "#" (change.name) } { (change.name) } } @else { (change.name) }
                                    (change.remarks(list))
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}

impl Change {
    fn link(&self) -> Option<String> {
        Some(format!("https://github.com/pytorch/pytorch/issues/{}", self.upstream?))
    }

    fn remarks(&self, list: Transition) -> String {
        let refusal = if list == Transition::Fixed { "; now refused" } else { "; was refused" };
        let ops = (self.ops.len() > 1).then(|| format!("; in {}", some_of(&self.ops)));
        self.is_otherwise_refused.then(|| refusal.to_owned()).into_iter().chain(ops).collect()
    }

    fn line(&self, list: Transition) -> String {
        let job = if self.touches_job { "IN YOUR JOB: " } else { "" };
        let upstream =
            self.upstream.map(|number| format!("; pytorch/pytorch#{number}")).unwrap_or_default();
        printable(&format!("{job}{} ({}{upstream}{})", self.title, self.name, self.remarks(list)))
    }
}

impl fmt::Display for Covered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Both versions ran {}, {} of {} of {}, and {}.",
            Count(self.faults, "catalogued fault"),
            Count(self.cases, "case"),
            self.ops,
            Count(self.all_ops, "op"),
            Count(self.programs, "random program")
        )
    }
}

impl fmt::Display for Upgrade {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "from {}", printable(&self.old))?;
        for (list, changes) in self.lists() {
            writeln!(f, "{} {list}", changes.len())?;
            // Faults of both versions are only printed if they affect the user's job.
            let shown = changes
                .iter()
                .filter(|change| change.touches_job || list != Transition::StillWrong);
            shown.into_iter().try_for_each(|change| writeln!(f, "  {}", change.line(list)))?;
        }
        write!(f, "{}", self.covered)
    }
}
