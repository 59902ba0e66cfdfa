//! An op sweep's part of a report: a table of ops by kind of input.

use std::collections::BTreeMap;
use std::fmt;

use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use shardcheck_report::base::figures::{Count, amount};
use shardcheck_report::markdown::Page;
use shardcheck_report::{ReportedFinding, Results};
use shardcheck_verify::results::Programs;

/// The report of `ops`.
pub type Report = shardcheck_report::Report<OpsResults>;

/// The results of `ops`: those of a sweep, or of the cases that were given as files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OpsResults {
    /// The sweep, if there was one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ops: Option<Ops>,
    /// The cases of `--case`, one for each of its `files`.
    #[serde(flatten)]
    pub given: Programs,
}

impl Results for OpsResults {
    fn unit(&self) -> &'static str {
        if self.ops.is_some() { "case" } else { "program" }
    }

    fn write_text(report: &Report, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        report.given.write_lines(report, f)?;
        report.ops.iter().try_for_each(|ops| writeln!(f, "{ops}"))
    }

    fn add_markdown(report: &Report, page: &mut Page) {
        report.ops.iter().for_each(|ops| ops.add_to(page));
        report.given.add_tables(page);
    }

    fn html(report: &Report) -> Markup {
        html! {
            @if let Some(ops) = &report.ops { (ops.section(&report.findings)) }
            (report.given.sections())
        }
    }

    fn passed(report: &Report) -> Vec<(&'static str, &str)> {
        let swept = report.ops.iter().flat_map(Ops::passed_cases);
        report.given.passed_cases().into_iter().chain(swept).collect()
    }
}

/// What an op sweep covered.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ops {
    /// The seed that decided the sweep's cases.
    pub seed: u64,
    /// How many ops ran on DTensors, with any outcome.
    pub tried: u64,
    /// How many ops had a result that was compared.
    pub checked: u64,
    /// The cases of all ops.
    pub cases: Cases,
    /// Faults that showed once, but not in fresh processes.
    pub unconfirmed: u64,
    /// One row for each op that was asked for.
    pub table: Vec<Row>,
}

/// Counts of cases by outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cases {
    /// Cases that agree with plain PyTorch.
    pub right: u64,
    /// Cases that show a finding.
    pub wrong: u64,
    /// Cases in which all ranks raised an error.
    pub refused: u64,
    /// Cases that are too slow or too ill-conditioned to judge, or whose failure did not repeat.
    pub unjudged: u64,
}

/// The results of one op.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// The op's name in PyTorch's op database.
    pub name: String,
    /// The result for each kind of input that was tried.
    pub cells: BTreeMap<Input, Cell>,
    /// For each kind of input, its right cases less its refused ones.
    #[serde(default)]
    margins: BTreeMap<Input, i64>,
    /// The op's cases by outcome.
    pub cases: Cases,
    /// Why the op was not tried, or the reason of its first refusal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

/// A kind of input. One case can be of several kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    /// All operands are replicated.
    Replicas,
    /// An operand has shards of one size.
    Even,
    /// An operand has shards of several sizes.
    Uneven,
    /// An operand has a shard without elements.
    Empty,
    /// An operand has a `Partial` placement.
    #[serde(rename = "pending")]
    Partial,
    /// The mesh has two axes.
    TwoAxes,
    /// An operand is bfloat16.
    Bfloat16,
    /// No operand is a float.
    Int64,
    /// Gradients are compared too.
    Gradient,
    /// The in-place form.
    InPlace,
    /// The form with `out=`.
    Out,
    /// The result is a view, and is written to.
    View,
}

/// The result of an op's cases of one kind. They are declared from the least to the most telling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cell {
    /// Most cases were refused, and none wrong.
    Refused,
    /// At least half of the cases were right, and none wrong.
    Right,
    /// Some cases were wrong. For a dtype or two axes, the fault must need that.
    Wrong,
}

impl Input {
    pub(crate) const ALL: [Self; 12] = {
        use Input::*;
        [
            Replicas, Even, Uneven, Empty, Partial, TwoAxes, Bfloat16, Int64, Gradient, InPlace,
            Out, View,
        ]
    };

    fn title(self) -> &'static str {
        const TITLES: [&str; Input::ALL.len()] = [
            "replicas", "even", "uneven", "empty", "Partial", "two axes", "bfloat16", "int64",
            "gradient", "in place", "out=", "view",
        ];
        TITLES[self as usize]
    }
}

impl Cases {
    pub(crate) fn checked(&self) -> u64 {
        self.right + self.wrong
    }

    fn add(&mut self, other: Self) {
        self.right += other.right;
        self.wrong += other.wrong;
        self.refused += other.refused;
        self.unjudged += other.unjudged;
    }
}

impl Row {
    pub(crate) fn new(name: String) -> Self {
        Self { name, ..Self::default() }
    }

    pub(crate) fn is_checked(&self) -> bool {
        self.cases.checked() > 0
    }

    pub(crate) fn add(&mut self, inputs: &[Input], cell: Cell) {
        *match cell {
            Cell::Refused => &mut self.cases.refused,
            Cell::Right => &mut self.cases.right,
            Cell::Wrong => &mut self.cases.wrong,
        } += 1;
        inputs.iter().for_each(|&input| self.mark(input, cell, None));
    }

    /// Adds one case or, with their `margin`, the cases of another sweep.
    fn mark(&mut self, input: Input, cell: Cell, margin: Option<i64>) {
        let total = self.margins.entry(input).or_default();
        *total +=
            margin.unwrap_or(i64::from(cell == Cell::Right) - i64::from(cell == Cell::Refused));
        let is_wrong = cell == Cell::Wrong || self.cells.get(&input) == Some(&Cell::Wrong);
        let otherwise = if *total < 0 { Cell::Refused } else { Cell::Right };
        self.cells.insert(input, if is_wrong { Cell::Wrong } else { otherwise });
    }

    fn worst(&self) -> Option<Cell> {
        self.cells.values().copied().max()
    }
}

fn label(cell: Option<Cell>) -> &'static str {
    match cell {
        None => "not tried",
        Some(Cell::Refused) => "mostly refused",
        Some(Cell::Right) => "right",
        Some(Cell::Wrong) => "wrong",
    }
}

const CELLS: [Option<Cell>; 4] = [Some(Cell::Wrong), Some(Cell::Right), Some(Cell::Refused), None];

impl Ops {
    pub(crate) fn new(seed: u64, table: Vec<Row>, unconfirmed: u64) -> Self {
        let mut ops = Self { seed, unconfirmed, ..Self::default() };
        ops.add_rows(table);
        ops
    }

    /// Adds the counts and rows of another sweep to these.
    pub fn add(&mut self, other: &Self) {
        self.unconfirmed += other.unconfirmed;
        self.add_rows(other.table.clone());
    }

    fn add_rows(&mut self, rows: Vec<Row>) {
        for row in rows {
            self.cases.add(row.cases);
            let Some(kept) = self.table.iter_mut().find(|kept| kept.name == row.name) else {
                self.table.push(row);
                continue;
            };
            kept.cases.add(row.cases);
            kept.note = kept.note.take().or(row.note);
            row.cells
                .into_iter()
                .for_each(|(input, cell)| kept.mark(input, cell, row.margins.get(&input).copied()));
        }
        self.table.sort_by(|a, b| a.name.cmp(&b.name));
        self.tried = self.table.iter().filter(|row| row.worst().is_some()).count() as u64;
        self.checked = self.table.iter().filter(|row| row.is_checked()).count() as u64;
    }

    fn count(&self, input: Input, cell: Option<Cell>) -> String {
        amount(self.table.iter().filter(|row| row.cells.get(&input).copied() == cell).count() as f64)
    }

    /// The JUnit test cases of the ops that gave only right results.
    pub fn passed_cases(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let rows = self.table.iter().filter(|row| row.cases.right > 0 && row.cases.wrong == 0);
        rows.map(|row| ("ops", &*row.name))
    }

    /// Adds a table of the ops' results on each kind of input.
    pub fn add_to(&self, page: &mut Page) {
        page.start("### Ops");
        page.start(self.to_string());
        page.table("Input", &CELLS.map(label));
        for input in Input::ALL {
            page.row(input.title(), CELLS.map(|cell| self.count(input, cell)));
        }
    }

    /// The table of all ops in HTML, with links to their findings.
    pub fn section(&self, findings: &[ReportedFinding]) -> Markup {
        let causes = |row: &Row| -> Vec<_> {
            findings.iter().filter(|finding| finding.ops().contains(&row.name)).collect()
        };
        html! {
            section {
                h2 { "Ops" }
                p { (self) }
                p.key { @for cell in CELLS { span { (mark(cell)) " " (label(cell)) } } }
                @for worst in CELLS {
                    @let rows: Vec<_> = self.table.iter().filter(|row| row.worst() == worst).collect();
                    @if !rows.is_empty() {
                        details open[worst >= Some(Cell::Right)] {
                            summary { (Count(rows.len() as u64, "op")) " " (label(worst)) }
                            div.scroll tabindex="0" {
                                table.ops {
                                    tr { th { "Op" } @for input in Input::ALL { th { span { (input.title()) } } } th {} }
                                    @for row in rows {
                                        tr {
                                            td { code { (row.name) } }
                                            @for input in Input::ALL { td { (mark(row.cells.get(&input).copied())) } }
                                            td {
                                                @for finding in causes(row) { a href={ "#" (finding.cause) } { (finding.cause) } " " }
                                                @if worst < Some(Cell::Right) { small { (row.note.as_deref().unwrap_or("the time ran out")) } }
                                            }
                                        }
                                    }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}

/// A cell of the HTML table. It has a sign as well as a colour, so that it can be read without colours.
fn mark(cell: Option<Cell>) -> Markup {
    let (class, sign) = match cell {
        None => ("untried", "·"),
        Some(Cell::Refused) => ("unchecked", "–"),
        Some(Cell::Right) => ("pass", "✓"),
        Some(Cell::Wrong) => ("fail", "✗"),
    };
    html! { b.(class) title=(label(cell)) { (sign) } }
}

impl fmt::Display for Ops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Cases { right, wrong, refused, unjudged } = self.cases;
        let [right, wrong, refused, unjudged] =
            [right, wrong, refused, unjudged].map(|count| amount(count as f64));
        let all = Count(self.table.len() as u64, "op");
        write!(
            f,
            "Of {all}, {} tried and {} checked, with seed {}. ",
            self.tried, self.checked, self.seed
        )?;
        write!(f, "Cases: {right} right, {wrong} wrong, {refused} refused, {unjudged} unjudged.")?;
        if self.unconfirmed > 0 {
            write!(
                f,
                " {} showed once, but not in fresh processes.",
                Count(self.unconfirmed, "fault")
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_is_right_only_while_at_least_half_of_its_cases_are() {
        let sweep = |cells: &[Cell]| {
            let mut row = Row::new("add".to_owned());
            cells.iter().for_each(|&cell| row.add(&[Input::Uneven], cell));
            Ops::new(0, vec![row], 0)
        };
        let cell = |ops: &Ops| ops.table[0].cells[&Input::Uneven];
        let mut ops = sweep(&[Cell::Refused, Cell::Refused, Cell::Refused, Cell::Right]);
        assert_eq!(cell(&ops), Cell::Refused);
        ops.add(&sweep(&[Cell::Right; 2]));
        assert_eq!(cell(&ops), Cell::Right);
        ops.add(&sweep(&[Cell::Wrong, Cell::Right]));
        assert_eq!(cell(&ops), Cell::Wrong);
    }
}
