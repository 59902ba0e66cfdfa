//! The top of a campaign's report: what was tested, and an index of the findings against the last campaign's.

use std::fmt;

use maud::{Markup, html};
use shardcheck_report::base::figures::{Count, amount};
use shardcheck_report::base::text::printable;
use shardcheck_report::markdown::{Page, code};
use shardcheck_report::{Phrase, ReportedFinding};

use super::{Campaign, Report};

const TITLES: [&str; 2] = ["Status", "Hits"];
const GROUPING: &str = "The findings of a group fail in the same op or part. Fix its first, and the others may go too.";

/// What became of a finding since the last campaign, the most urgent first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    New,
    StillThere,
    /// It was neither found nor could be replayed, as a finding in PyTorch without `--python`.
    NotReplayed,
}

impl Change {
    pub fn of(finding: &ReportedFinding, campaign: &Campaign) -> Self {
        let earlier = campaign.earlier.as_ref().map_or(&[][..], |earlier| &earlier.causes);
        match (finding.names().any(|name| earlier.contains(name)), finding.hits) {
            (false, _) => Self::New,
            (true, 0) => Self::NotReplayed,
            (true, _) => Self::StillThere,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::New => "new",
            Self::StillThere => "still there",
            Self::NotReplayed => "not replayed",
        }
    }
}

pub struct Index<'a> {
    report: &'a Report,
    campaign: &'a Campaign,
}

/// When a campaign started and on what, as far as its report says.
fn origin(started: Option<&str>, commits: &[String], quote: fn(&str) -> String) -> String {
    let commits: Vec<_> = commits.iter().map(|commit| quote(commit)).collect();
    let date = started.map(|time| format!(" of {}", quote(time))).unwrap_or_default();
    if commits.is_empty() { date } else { format!("{date} on commit {}", commits.join(", ")) }
}

impl<'a> Index<'a> {
    pub fn of(report: &'a Report) -> Option<Self> {
        Some(Self { report, campaign: report.campaign.as_ref()? })
    }

    fn groups(&self) -> impl Iterator<Item = Vec<&'a ReportedFinding>> {
        let finding =
            |cause: &String| self.report.findings.iter().find(|each| each.cause == *cause);
        self.campaign.groups.iter().map(move |causes| causes.iter().filter_map(finding).collect())
    }

    fn is_new(&self, finding: &ReportedFinding) -> bool {
        !finding.known && Change::of(finding, self.campaign) == Change::New
    }

    pub fn headline(&self) -> Option<Vec<Phrase>> {
        let mut new = self.report.findings.iter().filter(|finding| self.is_new(finding));
        let Some(first) = new.next() else {
            let old = Count(self.report.new_findings().count() as u64, "finding");
            let words = format!("Nothing new was found, and the last campaign left {old}.");
            return (old.0 > 0).then(|| vec![Phrase::Words(words)]);
        };
        let count = Count(1 + new.count() as u64, "new finding");
        let groups = self.groups().filter(|group| group.iter().any(|each| self.is_new(each)));
        let words = format!("{count} in {}, led by ", Count(groups.count() as u64, "group"));
        Some(vec![
            Phrase::Words(words),
            Phrase::Name(first.cause.clone()),
            Phrase::Words(".".to_owned()),
        ])
    }

    /// The sentences above the table. `quote` makes text from a report safe for the page.
    fn sentences(&self, quote: fn(&str) -> String) -> Vec<String> {
        let Campaign { started, commits, earlier, not_seen_again, .. } = self.campaign;
        let own = origin(started.as_deref(), commits, quote);
        let mut sentences =
            Vec::from_iter((!own.is_empty()).then(|| format!("This is the campaign{own}.")));
        if let Some(earlier) = earlier {
            let changes = self.report.findings.iter().map(|each| Change::of(each, self.campaign));
            let count = |change| changes.clone().filter(|each| *each == change).count();
            let unreplayed = match count(Change::NotReplayed) {
                0 => String::new(),
                count => format!(", {count} not replayed"),
            };
            sentences.push(format!(
                "Since the campaign{}: {} new, {} still there, {} not seen again{unreplayed}.",
                Some(origin(earlier.started.as_deref(), &earlier.commits, quote))
                    .filter(|text| !text.is_empty())
                    .unwrap_or(" before it".to_owned()),
                count(Change::New),
                count(Change::StillThere),
                not_seen_again.len(),
            ));
        }
        if !not_seen_again.is_empty() {
            let causes: Vec<_> = not_seen_again.iter().map(|cause| quote(cause)).collect();
            sentences.push(format!("Not seen again: {}.", causes.join(", ")));
        }
        sentences.extend(self.groups().any(|group| group.len() > 1).then(|| GROUPING.to_owned()));
        sentences
    }

    fn cells(&self, finding: &ReportedFinding) -> [String; 2] {
        let change = Change::of(finding, self.campaign).name();
        let status = if finding.known { format!("known, {change}") } else { change.to_owned() };
        [status, amount(finding.hits as f64)]
    }

    pub fn add_markdown(&self, page: &mut Page) {
        self.sentences(code).into_iter().for_each(|sentence| page.start(sentence));
        if !self.campaign.groups.is_empty() {
            page.table("Finding", &[&["Group"], &TITLES[..]].concat());
        }
        for (number, group) in (1u32..).zip(self.groups()) {
            for finding in group {
                page.row(
                    &finding.cause,
                    [number.to_string()].into_iter().chain(self.cells(finding)),
                );
            }
        }
    }

    pub fn html(&self) -> Markup {
        html! {
            @for sentence in self.sentences(printable) { p { (sentence) } }
            @if !self.campaign.groups.is_empty() {
                table.index {
                    tr { th { "Finding" } @for title in TITLES { th { (title) } } }
                    @for group in self.groups() {
                        tbody {
                            @for finding in group {
                                tr {
                                    td { a href={ "#" (finding.cause) } { code { (finding.cause) } } }
                                    @for cell in self.cells(finding) { td { (cell) } }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}

impl fmt::Display for Index<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sentences(printable).iter().try_for_each(|sentence| writeln!(f, "{sentence}"))?;
        for (position, finding) in self.groups().flat_map(|group| group.into_iter().enumerate()) {
            let (indent, [status, ..]) =
                (if position == 0 { "  " } else { "    " }, self.cells(finding));
            writeln!(
                f,
                "{indent}{}: {status}, {}",
                printable(&finding.cause),
                Count(finding.hits, "hit")
            )?;
        }
        Ok(())
    }
}
