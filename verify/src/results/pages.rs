//! The results of programs on a terminal, in Markdown, in HTML and in JUnit.

use std::fmt::{self, Display};

use maud::{Markup, html};
use shardcheck_report::base::figures::{Count, amount};
use shardcheck_report::base::text::printable;
use shardcheck_report::markdown::{Page, block, code};
use shardcheck_report::{Phrase, Results, Status, workload};

use super::{FileResult, Programs, Random, Report};

const MOST_REFUSALS: usize = 8;

impl Results for Programs {
    fn unit(&self) -> &'static str {
        "program"
    }

    fn headline(report: &Report) -> Option<Vec<Phrase>> {
        Self::headline_of_loops(report, report)
    }

    fn write_text(report: &Report, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        report.results.write_lines(report, f)
    }

    fn last_line(&self) -> Option<String> {
        let timing = self.timing?;
        let [median, low, high] = [timing.median_ms, timing.p10_ms, timing.p90_ms];
        let steps = Count(timing.steps, "step");
        Some(format!(
            "{median:.3} ms per step: the median of {steps}, most between {low:.3} and {high:.3} ms"
        ))
    }

    fn add_markdown_lead(report: &Report, page: &mut Page) {
        report.unapplied_oracles().iter().for_each(|line| page.start(code(line)));
    }

    fn add_markdown(report: &Report, page: &mut Page) {
        report.results.add_tables(page);
    }

    /// A heap report is read for its plots, so they come before the findings.
    fn html_lead(report: &Report) -> Markup {
        html! {
            @if let Some(line) = report.unapplied_oracles() { p { (line) } }
            (workload::html(workload::each(&report.workloads)))
        }
    }

    fn html(report: &Report) -> Markup {
        report.results.sections()
    }

    fn passed(report: &Report) -> Vec<(&'static str, &str)> {
        report.results.passed_cases()
    }
}

/// The parts from which the reports of campaigns and of `ops` are made too.
impl Programs {
    /// The headline of a report whose only finding is a leak, or whose loops are all bounded.
    pub fn headline_of_loops<R: Results>(
        &self,
        report: &shardcheck_report::Report<R>,
    ) -> Option<Vec<Phrase>> {
        let is_bounded = self.workloads.iter().all(|workload| workload.verdict == Status::Pass);
        if report.verdict == Status::Pass && is_bounded && !self.workloads.is_empty() {
            return Some(report.passing_headline(", and no loop grows"));
        }
        let [finding] = report.new_findings().collect::<Vec<_>>()[..] else { return None };
        self.workloads.iter().find_map(|workload| {
            let growth = match &workload.measured.python {
                Some(memory) => memory.growth_phrase()?,
                None => {
                    workload.measured.growth_per_step.filter(|growth| growth.is_any())?.to_string()
                }
            };
            let words = Phrase::Words(format!(" leaks {growth} per step."));
            let is_source = finding.was_found_in(&workload.name);
            is_source.then(|| vec![Phrase::Name(workload.name.clone()), words])
        })
    }

    fn unapplied_oracles(&self) -> Option<String> {
        let names = printable(&self.oracles_not_applied.join(", "));
        (!names.is_empty()).then(|| format!("oracles that do not apply to this target: {names}"))
    }

    /// Writes each loop, each given program and the random programs for a terminal.
    pub fn write_lines<R>(
        &self,
        report: &shardcheck_report::Report<R>,
        f: &mut fmt::Formatter<'_>,
    ) -> fmt::Result {
        self.unapplied_oracles().iter().try_for_each(|line| writeln!(f, "{line}"))?;
        workload::write_text(&workload::each(&self.workloads), f)?;
        self.files.iter().try_for_each(|file| writeln!(f, "{file}"))?;
        self.random.iter().try_for_each(|random| writeln!(f, "{random}"))?;
        if self.random.is_some() && report.refused > 0 {
            writeln!(f, "refused most often:")?;
            for (reason, programs) in report.commonest_refusals().into_iter().take(MOST_REFUSALS) {
                writeln!(f, "{programs:6} {}", printable(reason))?;
            }
        }
        Ok(())
    }

    /// Adds the loops, the random programs and the given programs in Markdown.
    pub fn add_tables(&self, page: &mut Page) {
        workload::add_markdown(&self.workloads, &workload::each(&self.workloads), page);
        if let Some(random) = &self.random {
            page.start("### Random programs");
            page.start(block(&random.to_string()));
        }
        if !self.files.is_empty() {
            page.start("### Programs");
            page.table("Program", &["Verdict"]);
            self.files.iter().for_each(|file| page.row(&file.name, [file.verdict.to_string()]));
        }
    }

    /// The random and the given programs in HTML.
    pub fn sections(&self) -> Markup {
        html! {
            @if let Some(each) = &self.random { (random(each)) }
            @if !self.files.is_empty() {
                section {
                    h2 { "Programs" }
                    ul { @for file in &self.files { li { (file) } } }
                }
            }
        }
    }

    /// The JUnit test cases that passed. What did not is among the findings or the problems.
    pub fn passed_cases(&self) -> Vec<(&'static str, &str)> {
        let files = self.files.iter().filter(|file| file.verdict == Status::Pass);
        let random = self.random.iter().filter(|random| random.failed == 0 && random.programs > 0);
        workload::passed(&self.workloads)
            .chain(files.map(|file| ("programs", &*file.name)))
            .chain(random.map(|_| ("random", "random programs")))
            .collect()
    }
}

impl Display for FileResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(reason) = &self.refusal {
            return write!(f, "{}: refused; {}", printable(&self.name), printable(reason));
        }
        write!(f, "{}: {}", printable(&self.name), self.verdict)?;
        self.cause.iter().try_for_each(|cause| write!(f, "; {}", printable(cause)))?;
        match (&self.steady_state, &self.no_steady_state) {
            (Some(state), _) => {
                write!(f, "; the loop {state}")?;
                self.visible_period
                    .iter()
                    .try_for_each(|&period| f.write_str(&workload::blind_spot(period, None)))?;
            }
            (_, Some(reason)) => {
                write!(f, " for the steps that it has; more are unchecked: {reason}")?;
            }
            _ => {}
        }
        match printable(&self.unchecked_tensors.join(", ")) {
            names if names.is_empty() => Ok(()),
            names => write!(f, "; no element could be checked in some tensors, such as {names}"),
        }
    }
}

impl Display for Random {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "random programs, seed {}: {} checked, {} failed",
            self.seed, self.programs, self.failed
        )?;
        if self.invalid > 0 {
            write!(f, ", {} discarded as invalid", self.invalid)?;
        }
        if self.unconfirmed > 0 {
            write!(f, ", {} failed once but not in fresh processes", self.unconfirmed)?;
        }
        write!(
            f,
            "\n  {} shown to be bounded; {} tried\n  coverage: {}",
            Count(self.steady_loops, "loop"),
            Count(self.ill_shaped_statements, "ill-shaped statement"),
            self.coverage
        )
    }
}

fn random(random: &Random) -> Markup {
    let [reached, reachable] =
        [random.coverage.reached, random.coverage.reachable].map(|each| amount(each as f64));
    let missed = random.coverage.never_reached_by_op();
    html! {
        section {
            h2 { "Random programs" }
            p {
                (Count(random.programs, "program")) " checked and " (amount(random.failed as f64))
                " failed. They reached " (reached) " of " (reachable)
                " combinations of op, placement and split."
            }
            @if !missed.is_empty() {
                details open[missed.len() <= 20] {
                    summary { "Never reached, of " (Count(missed.len() as u64, "op")) }
                    ul { @for (op, cases) in missed { li { code { (op) } ": " (cases.join("; ")) } } }
                }
            }
        }
    }
}
