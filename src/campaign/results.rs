//! A campaign's part of a report.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use shardcheck_pytorch::ops::Ops;
use shardcheck_report::base::figures::{Count, amount, duration};
use shardcheck_report::base::text::printable;
use shardcheck_report::chart::{Chart, Line};
use shardcheck_report::markdown::Page;
use shardcheck_report::{Phrase, Results, Status, workload};
use shardcheck_verify::results::{Programs, Random};

use super::index::Index;

/// The report of a campaign, or of one of the commands that it runs.
pub type Report = shardcheck_report::Report<CampaignResults>;

/// The results of a campaign.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CampaignResults {
    /// The runtime's random programs on the CPU, and the loops that ran under the leak checks.
    #[serde(flatten)]
    pub checked: Programs,
    /// The sweep of PyTorch's ops.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ops: Option<Ops>,
    /// Where the time went. It is absent from the reports of the commands that a campaign runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub campaign: Option<Campaign>,
}

/// The settings of a campaign, and how far it has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Campaign {
    /// The time that the campaign was given.
    pub budget_seconds: f64,
    /// Whether the time is spent and the corpus minimized.
    pub finished: bool,
    /// How often the campaign was resumed from its report.
    pub resumed: u64,
    /// The seed from which each slice's is derived.
    pub seed: u64,
    /// The fault that was injected.
    pub fault: Option<String>,
    /// The machines that this report covers, from 1.
    pub shards: Vec<u32>,
    /// The machines that shared the work.
    pub shard_count: u32,
    /// The slices that were started.
    pub slices: u64,
    /// What the time went to.
    pub activities: Vec<Activity>,
    /// When it started, in RFC 3339.
    #[serde(default)]
    pub started: Option<String>,
    /// The commits under test. There are several if it was resumed, or had shards, on different ones.
    #[serde(default)]
    pub commits: Vec<String>,
    /// Whether `merge` wrote it. Such a campaign cannot be resumed.
    #[serde(default)]
    pub merged: bool,
    /// The last campaign that ended in its folder.
    #[serde(default)]
    pub earlier: Option<Earlier>,
    /// The causes of that campaign which this one has not.
    #[serde(default)]
    pub not_seen_again: Vec<String>,
    /// The causes of the findings that fail in the same op or part, each group led by its smallest.
    #[serde(default)]
    pub groups: Vec<Vec<String>>,
    /// The random programs of `cuda` and of `torch`.
    #[serde(default)]
    pub other_targets: BTreeMap<String, Random>,
}

/// What a campaign keeps of the one before it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Earlier {
    /// When it started, in RFC 3339.
    pub started: Option<String>,
    /// The commits that it tested.
    pub commits: Vec<String>,
    /// The causes of its findings.
    pub causes: Vec<String>,
}

/// One fuzz target, or another kind of work.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    /// A fuzz target's name, or `random`, `soak`, `cuda`, `torch` or `ops`.
    pub name: String,
    /// The total time of the activity's slices.
    pub seconds: f64,
    /// The inputs, programs or cases that ran. For `soak`, the steps.
    pub executions: u64,
    /// The inputs that a fuzz target keeps.
    pub corpus: Option<u64>,
    /// Seconds into the campaign, and what it had reached by then: edges of code for a fuzz target,
    /// and otherwise combinations of op, placement and split.
    pub coverage: Vec<(f64, u64)>,
}

impl Activity {
    /// Executions per second and core.
    fn rate(&self) -> f64 {
        if self.seconds > 0.0 { self.executions as f64 / self.seconds } else { 0.0 }
    }
}

impl Results for CampaignResults {
    fn unit(&self) -> &'static str {
        "program"
    }

    fn headline(report: &Report) -> Option<Vec<Phrase>> {
        let of_findings = Index::of(report).and_then(|index| index.headline());
        of_findings.or_else(|| report.results.checked.headline_of_loops(report))
    }

    fn write_text(report: &Report, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        report.results.checked.write_lines(report, f)?;
        report.ops.iter().try_for_each(|ops| writeln!(f, "{ops}"))?;
        let mut activities = report.campaign.iter().flat_map(|campaign| &campaign.activities);
        activities.try_for_each(|activity| writeln!(f, "{activity}"))?;
        for (name, Random { programs, failed, .. }) in targets(report).skip(1) {
            writeln!(f, "programs on {}: {programs} checked, {failed} failed", printable(name))?;
        }
        Index::of(report).iter().try_for_each(|index| write!(f, "{index}"))
    }

    fn add_markdown_lead(report: &Report, page: &mut Page) {
        Index::of(report).iter().for_each(|index| index.add_markdown(page));
    }

    fn html_lead(report: &Report) -> Markup {
        Index::of(report).map(|index| index.html()).unwrap_or_default()
    }

    fn add_markdown(report: &Report, page: &mut Page) {
        report.ops.iter().for_each(|ops| ops.add_to(page));
        if let Some(campaign) = &report.campaign {
            page.start("### Campaign");
            page.start(progress(report, campaign));
            page.table("Activity", &ACTIVITY_TITLES);
            for activity in &campaign.activities {
                page.row(&activity.name, activity_cells(activity));
            }
            page.table("Target", &TARGET_TITLES);
            targets(report).for_each(|(name, random)| page.row(name, target_cells(random)));
        }
        report.results.checked.add_tables(page);
    }

    fn html(report: &Report) -> Markup {
        let checked = &report.results.checked;
        let (passing, others): (Vec<_>, _) = workload::each(&checked.workloads)
            .into_iter()
            .partition(|(each, _)| each.verdict == Status::Pass);
        html! {
            @if let Some(each) = &report.campaign { (campaign(report, each)) }
            (checked.sections())
            (workload::html(others))
            @if !passing.is_empty() {
                section {
                    details {
                        summary { (Count(passing.len() as u64, "loop")) " passed the leak checks" }
                        (workload::html(passing))
                    }
                }
            }
            @if let Some(ops) = &report.ops { (ops.section(&report.findings)) }
        }
    }

    fn passed(report: &Report) -> Vec<(&'static str, &str)> {
        let swept = report.ops.iter().flat_map(Ops::passed_cases);
        report.results.checked.passed_cases().into_iter().chain(swept).collect()
    }
}

impl Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, executions, seconds, .. } = self;
        write!(f, "{name}: {executions} in {seconds:.0} s, {:.0} a second", self.rate())?;
        match (self.corpus, self.coverage.last()) {
            (Some(corpus), Some((_, edges))) => write!(f, "; {edges} edges; corpus of {corpus}"),
            _ => Ok(()),
        }
    }
}

const ACTIVITY_TITLES: [&str; 5] = ["Time", "Executions", "Per second", "Edges", "Corpus"];

fn activity_cells(activity: &Activity) -> [String; 5] {
    let edges = activity.corpus.and(activity.coverage.last()).map(|&(_, edges)| edges);
    let optional = |count: Option<u64>| count.map(|count| amount(count as f64)).unwrap_or_default();
    [
        duration(activity.seconds),
        amount(activity.executions as f64),
        amount(activity.rate().round()),
        optional(edges),
        optional(activity.corpus),
    ]
}

const TARGET_TITLES: [&str; 2] = ["Programs", "Failed"];

/// The random programs of each target, the runtime on the CPU first.
fn targets(report: &Report) -> impl Iterator<Item = (&str, &Random)> {
    let others = report.campaign.iter().flat_map(|campaign| &campaign.other_targets);
    let native = report.results.checked.random.iter().map(|random| ("native", random));
    native.chain(others.map(|(name, random)| (name.as_str(), random)))
}

fn target_cells(random: &Random) -> [String; 2] {
    [random.programs, random.failed].map(|count| amount(count as f64))
}

/// How far a campaign has come.
fn progress(report: &Report, campaign: &Campaign) -> String {
    let (spent, budget) = (duration(report.seconds), duration(campaign.budget_seconds));
    let mut text = format!("It ran for {spent} on a budget of {budget}");
    if campaign.resumed > 0 {
        text += &format!(", and was resumed {}", Count(campaign.resumed, "time"));
    }
    if campaign.shard_count > 1 {
        text += &format!(", on {} of {} shards", campaign.shards.len(), campaign.shard_count);
    }
    text + "."
}

fn campaign(report: &Report, campaign: &Campaign) -> Markup {
    let (x_title, unit_seconds) =
        if campaign.budget_seconds > 300.0 { ("minutes", 60.0) } else { ("seconds", 1.0) };
    let chart = |title, is_fuzzer: bool| {
        let activities = campaign.activities.iter();
        let shown = activities
            .filter(|each| each.corpus.is_some() == is_fuzzer && !each.coverage.is_empty());
        let lines = shown.map(|activity| Line {
            label: activity.name.clone(),
            points: activity
                .coverage
                .iter()
                .map(|&(at, count)| (at / unit_seconds, count as f64))
                .collect(),
            is_bound: false,
        });
        Chart { title, x_title, is_size: false, lines: lines.collect() }.figure()
    };
    html! {
        section.campaign {
            h2 { "Campaign" }
            p { (progress(report, campaign)) " An execution of the soak is one step." }
            div.scroll tabindex="0" {
                table {
                    tr { th { "Activity" } @for title in ACTIVITY_TITLES { th { (title) } } }
                    @for activity in &campaign.activities {
                        tr { td { (activity.name) } @for cell in activity_cells(activity) { td { (cell) } } }
                    }
                }
            }
            table {
                tr { th { "Target" } @for title in TARGET_TITLES { th { (title) } } }
                @for (name, random) in targets(report) {
                    tr { td { (name) } @for cell in target_cells(random) { td { (cell) } } }
                }
            }
            div.charts {
                (chart("Edges of code reached", true))
                (chart("Combinations of op, placement and split", false))
            }
        }
    }
}
