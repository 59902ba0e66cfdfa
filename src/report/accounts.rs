//! The accounts of a Python process, on a terminal and on the page.

use std::fmt;

use maud::{Markup, html};

use super::chart::{Chart, Line};
use crate::growth::{Account, Balance, PythonMemory, Trend};

/// The length of a job to which growth is projected.
pub(crate) const PROJECTED_STEPS: f64 = 100_000.0;
pub(super) const TITLES: [&str; 4] = ["At the end", "Course", "Per step", "In 100,000 steps"];

pub(super) fn cells(Balance { account, values, trend, per_step }: &Balance) -> [String; 4] {
    let last = account.figure(values.last().map_or(0.0, |&last| last as f64));
    let rises = !matches!(trend, Trend::Flat | Trend::Unknown);
    let rate = rises.then(|| format!("+{}", account.figure(*per_step)));
    let ahead = (*trend == Trend::Growing)
        .then(|| format!("+{}", account.figure(per_step * PROJECTED_STEPS)));
    [last, trend.words().to_owned(), rate.unwrap_or_default(), ahead.unwrap_or_default()]
}

/// A table, with each of its lines after a line break.
pub(super) fn write(f: &mut fmt::Formatter<'_>, memory: &PythonMemory) -> fmt::Result {
    let rows = memory.accounts.iter().map(|balance| (balance.account.name(), cells(balance)));
    let titles = (!memory.accounts.is_empty()).then(|| ("", TITLES.map(str::to_lowercase)));
    for (name, [last, trend, rate, ahead]) in titles.into_iter().chain(rows) {
        let row = format!("{name:19}{last:>12}  {trend:12}{rate:>12}{ahead:>18}");
        write!(f, "\n  {}", row.trim_end())?;
    }
    Ok(())
}

pub(super) fn section(memory: &PythonMemory) -> Markup {
    let line = |balance: &Balance, origin: i64| Line {
        label: balance.account.name().to_owned(),
        points: (memory.steps.iter().zip(&balance.values))
            .map(|(&step, value)| (step as f64, value.saturating_sub(origin) as f64))
            .collect(),
        is_bound: false,
    };
    let counts = [
        ("Live specs", Account::Specs),
        ("References to specs", Account::SpecReferences),
        ("Tensors", Account::Tensors),
        ("Python's allocated blocks", Account::PythonBlocks),
    ];
    let counts = counts.into_iter().map(|(title, account)| {
        let used = memory.balance(account).filter(|it| it.values.iter().any(|&value| value != 0));
        Chart {
            title,
            x_title: "steps",
            is_size: false,
            lines: used.iter().map(|it| line(it, 0)).collect(),
        }
    });
    let sizes = memory.accounts.iter().filter(|balance| balance.account.is_size());
    let lines = sizes.filter_map(|balance| Some(line(balance, *balance.values.first()?))).collect();
    let sizes =
        Chart { title: "Memory since the first sample", x_title: "steps", is_size: true, lines };
    let remarks = memory.remarks();
    html! {
        div.scroll tabindex="0" {
            table {
                tr { th { "Account" } @for title in TITLES { th { (title) } } }
                @for balance in &memory.accounts {
                    tr { td { (balance.account.name()) } @for cell in cells(balance) { td { (cell) } } }
                }
            }
        }
        div.charts { @for chart in counts.chain([sizes]) { (chart.figure()) } }
        @if !remarks.is_empty() {
            h3 { "What grew, and what holds it" }
            ul { @for remark in remarks { li { (remark) } } }
        }
    }
}
