//! A loop whose memory was measured, and how each output format shows it.

use std::fmt::{self, Display};

use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use crate::base::figures::{Count, Figure, amount, bytes};
use crate::base::text::printable;
use crate::chart::{Chart, Line};
use crate::growth::{Held, Measured, RankSeries, Series, visible_period};
use crate::markdown::{Page, code};
use crate::{Status, accounts};

const MOST_SITES: usize = 8;

/// One loop under the leak checks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    /// Its path or bundled name.
    pub name: String,
    /// Its own verdict.
    pub verdict: Status,
    /// What its finding says, if it is a program that failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    /// Its text, with the loop's count as it was asked for.
    pub program: String,
    /// Its figures.
    #[serde(flatten)]
    pub measured: Measured,
}

/// A workload to show, and a line that names similar ones which are left out.
pub type Shown<'a> = (&'a Workload, Option<String>);

/// Shows every workload, leaving none out.
pub fn each(workloads: &[Workload]) -> Vec<Shown<'_>> {
    workloads.iter().map(|workload| (workload, None)).collect()
}

/// The JUnit test cases of the workloads that passed.
pub fn passed(workloads: &[Workload]) -> impl Iterator<Item = (&'static str, &str)> {
    workloads
        .iter()
        .filter(|workload| workload.verdict == Status::Pass)
        .map(|workload| ("loops", &*workload.name))
}

/// Writes the workloads for a terminal.
pub fn write_text(shown: &[Shown], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    shown.iter().try_for_each(|(workload, others)| {
        writeln!(f, "{workload}")?;
        others.iter().try_for_each(|others| writeln!(f, "  {}", printable(others)))
    })
}

/// Adds a table of all workloads, and the memory accounts of those that are shown.
pub fn add_markdown(workloads: &[Workload], shown: &[Shown], page: &mut Page) {
    if !workloads.is_empty() {
        page.start("### Loops");
        page.table("Loop", &[&["Verdict"], &COLUMNS.map(|column| column.title)[..]].concat());
    }
    for workload in workloads {
        let figures = COLUMNS.iter().map(|column| column.of(&workload.measured));
        page.row(&workload.name, [outcome(workload)].into_iter().chain(figures));
    }
    for (workload, others) in shown {
        let Some(memory) = &workload.measured.python else { continue };
        page.start(format!("### {}", code(&workload.name)));
        others.iter().for_each(|others| page.start(code(others)));
        page.table("Account", &accounts::TITLES);
        memory
            .accounts
            .iter()
            .for_each(|balance| page.row(balance.account.name(), accounts::cells(memory, balance)));
    }
}

/// A section for each workload, the worst first.
pub fn html(mut shown: Vec<Shown>) -> Markup {
    shown.sort_by_key(|(workload, _)| std::cmp::Reverse(workload.verdict));
    html! { @for (each, others) in shown { (workload(each, others)) } }
}

/// A figure of a workload that pages show and `compare` follows.
pub struct Column {
    /// The column's heading.
    pub title: &'static str,
    /// Formats the figure, if it was measured.
    pub cell: fn(&Measured) -> Option<String>,
}

/// The figures of a workload's row, in order.
pub const COLUMNS: [Column; 5] = [
    Column {
        title: "Live specs",
        cell: |measured| {
            let [live, bound] =
                [measured.specs.live, measured.specs.bound].map(|each| amount(each as f64));
            Some(if measured.python.is_some() { live } else { format!("{live} (bound {bound})") })
        },
    },
    Column {
        title: "Growth per step",
        cell: |measured| Some(measured.growth_per_step?.to_string()),
    },
    Column { title: "Peak heap", cell: |measured| Some(bytes(measured.peak_heap_bytes? as f64)) },
    Column {
        title: "Allocations per step",
        cell: |measured| measured.allocations_per_step.map(amount),
    },
    Column {
        title: "Collective bytes per step",
        cell: |measured| measured.collective_bytes_per_step.map(bytes),
    },
];

impl Column {
    /// The text of the column's cell for one workload.
    pub fn of(&self, measured: &Measured) -> String {
        (self.cell)(measured).unwrap_or_else(|| "not measured".to_owned())
    }
}

/// How a loop's run ended.
fn outcome(Workload { verdict, measured, .. }: &Workload) -> String {
    let state = measured.steady_state.map(|state| format!("; {state}")).unwrap_or_default();
    let memory = measured.python.as_ref();
    let period =
        measured.visible_period.or(memory.and_then(|memory| visible_period(&memory.steps)));
    let least_bytes = memory.and_then(|memory| memory.least_visible_bytes);
    let blind =
        period.filter(|_| *verdict == Status::Pass).map(|period| blind_spot(period, least_bytes));
    let blind = blind.unwrap_or_default();
    format!("{verdict} after {}{state}{blind}", Count(measured.steps, "step"))
}

/// A clause that says which leaks are too small or too rare for a passing run to rule out.
pub fn blind_spot(period: u64, least_bytes: Option<f64>) -> String {
    let small =
        least_bytes.map(|least| format!("of under {} a step, or one ", bytes(least.ceil())));
    let (small, period) = (small.unwrap_or_default(), Count(period, "step"));
    format!("; a leak {small}that strikes less often than every {period} would not show")
}

impl Display for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of at most {}", self.live, self.bound)
    }
}

impl Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, measured, .. } = self;
        write!(f, "{}: {}", printable(name), outcome(self))?;
        if let Some(memory) = &measured.python {
            return accounts::write(f, memory);
        }
        if measured.steps > 0 {
            write!(
                f,
                "\n  live specs {}; references {}; cache entries {}",
                measured.specs, measured.spec_references, measured.cache_entries
            )?;
        }
        if let Some(growth) = measured.growth_per_step {
            write!(f, "\n  growth per step: {growth}")?;
        }
        if let Some(dhat) = measured.profiled {
            let bytes = Figure(dhat.heap_bytes_per_step);
            write!(f, " (dhat: {bytes} over steps {} to {})", dhat.from_step, dhat.to_step)?;
        }
        Ok(())
    }
}

fn workload(workload: &Workload, others: Option<String>) -> Markup {
    let measured = &workload.measured;
    html! {
        section.workload {
            h2 { code { (workload.name) } " " small class=(workload.verdict) { (outcome(workload)) } }
            @if let Some(others) = others { p { small { (others) } } }
            @if let Some(memory) = &measured.python {
                (accounts::section(memory))
            } @else {
                dl {
                    @for column in &COLUMNS { div { dt { (column.title) } dd { (column.of(measured)) } } }
                }
                div.charts { @for chart in charts(&measured.series) { (chart.figure()) } }
            }
            (sites(measured))
            details { summary { "The program" } pre { (workload.program) } }
        }
    }
}

fn charts(series: &Series) -> [Chart; 5] {
    let line = |label: &str, values: Vec<f64>| Line {
        label: label.to_owned(),
        points: series.steps.iter().map(|&step| step as f64).zip(values).collect(),
        is_bound: false,
    };
    // Ranks that hold the same would hide each other's lines.
    let by_rank = |values: fn(&RankSeries) -> &Vec<usize>| {
        let mut groups: Vec<(&Vec<usize>, Vec<String>)> = Vec::new();
        for (rank, of_rank) in series.ranks.iter().map(values).enumerate() {
            match groups.iter_mut().find(|(values, _)| *values == of_rank) {
                Some((_, ranks)) => ranks.push(rank.to_string()),
                None => groups.push((of_rank, vec![rank.to_string()])),
            }
        }
        let lines = groups.into_iter().map(|(values, ranks)| {
            let label =
                format!("rank{} {}", if ranks.len() > 1 { "s" } else { "" }, ranks.join(", "));
            line(&label, values.iter().map(|&value| value as f64).collect())
        });
        lines.collect::<Vec<_>>()
    };
    let bounded = |values| {
        let bounds = by_rank(|rank| &rank.bound);
        let is_shared = bounds.len() == 1;
        let bounds = bounds.into_iter().map(|bound| {
            let whose = if is_shared { String::new() } else { format!(" of {}", bound.label) };
            let label = format!("bound{whose} at the end of a step");
            Line { label, is_bound: true, ..bound }
        });
        by_rank(values).into_iter().chain(bounds).collect()
    };
    let heap = line("all ranks", series.heap_bytes.iter().map(|&each| each as f64).collect());
    let allocations =
        line("all ranks", series.allocations.iter().map(|&each| each as f64).collect());
    let chart = |title, is_size, lines| Chart { title, x_title: "steps", is_size, lines };
    [
        chart("Live specs", false, bounded(|rank| &rank.specs)),
        chart("References to specs", false, bounded(|rank| &rank.spec_references)),
        chart("Heap since step 1, without buffers", true, vec![heap]),
        chart("Device buffers, in use and pooled", true, by_rank(|rank| &rank.device_bytes)),
        chart("Allocations per step", false, vec![allocations]),
    ]
}

fn sites(measured: &Measured) -> Markup {
    let largest = measured.heap_sites.iter().take(MOST_SITES).filter(|site| site.peak_bytes > 0);
    html! {
        @if !measured.sites.is_empty() {
            h3 { "Sites that grew" }
            table.grown {
                tr { th { "Allocated at" } th { "Per step" } }
                @for site in measured.sites.iter().take(MOST_SITES) {
                    tr {
                        td {
                            code { (site.location) }
                            @if let Some(function) = &site.function { " in " code { (function) "()" } }
                            @for caller in &site.callers { br; small { "from " code { (caller) } } }
                        }
                        td { (bytes(site.bytes_per_step)) }
                    }
                }
            }
        }
        @if !measured.heap_sites.is_empty() {
            h3 { "Largest sites at the peak" }
            table {
                tr { th { "Allocated at" } th { "At the peak" } }
                @for site in largest {
                    tr {
                        td { code { (site.location) } " " small { (site.function) } }
                        td { (bytes(site.peak_bytes as f64)) }
                    }
                }
            }
        }
    }
}
