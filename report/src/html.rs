//! `report.html`: one file, with no script and nothing to fetch.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::base::figures::duration;
use crate::{Phrase, Report, ReportedFinding, Results, SavedCase, Status};

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

/// Renders text, with the parts between backticks as code.
pub fn prose(text: &str) -> Markup {
    html! { @for (at, part) in text.split('`').enumerate() { @if at % 2 == 1 { code { (part) } } @else { (part) } } }
}

/// A whole page around this body.
pub fn document(verdict: Status, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                link rel="icon" href="data:,";
                title { "shardcheck: " (verdict) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { (body) }
        }
    };
    page.into_string()
}

/// The whole of `report.html`.
pub fn page<R: Results>(report: &Report<R>) -> String {
    let known = report.findings.iter().filter(|finding| finding.known);
    let findings =
        html! { @for each in report.new_findings().chain(known) { (finding(report, each)) } };
    let body = html! {
        header class=(report.verdict) {
            h1 {
                @for phrase in report.headline() {
                    @match phrase {
                        Phrase::Words(words) => (words),
                        Phrase::Name(name) => code { (name) },
                        Phrase::Message(message) => (prose(&message)),
                    }
                }
            }
            p {
                "shardcheck: " strong { (report.verdict) } ", after "
                (report.checked()) " in " (duration(report.seconds.ceil()))
                @if let Some(target) = &report.target { ", on " (target) }
            }
        }
        @if R::IS_OF_JOB { (findings) }
        @for problem in &report.problems { pre.problem { (text::<R>(problem)) } }
        @for note in &report.notes { pre { "Note: " (prose(note)) } }
        (R::html_lead(report))
        @if !R::IS_OF_JOB { (findings) }
        (R::html(report))
        @if !report.refusals.is_empty() {
            section {
                h2 { "Refused" }
                table {
                    tr { th { "Reason" } th { "Programs" } }
                    @for (reason, programs) in report.commonest_refusals() { tr { td { (reason) } td { (programs) } } }
                }
            }
        }
    };
    document(report.verdict, body)
}

/// Renders a message. Backticks become code only in a job's messages, where we wrote them: a
/// program's messages may quote the user's own backticks.
fn text<R: Results>(text: &str) -> Markup {
    html! { @if R::IS_OF_JOB { (prose(text)) } @else { (text) } }
}

fn finding<R: Results>(report: &Report<R>, finding: &ReportedFinding) -> Markup {
    let (headline, notes) = finding.headline_and_notes();
    let no_case = SavedCase::default();
    let case = finding.case.as_ref().unwrap_or(&no_case);
    let step = finding.step.map(|step| format!("at step {step}"));
    let facts: Vec<_> =
        step.iter().chain(&case.operands).map(String::as_str).chain(notes.lines()).collect();
    html! {
        section.finding id=(finding.cause) {
            h2 { (if finding.known { "Known finding " } else { "Finding " }) code { (finding.cause) } }
            @if !(R::IS_OF_JOB && report.new_findings().next() == Some(finding)) { p { (text::<R>(headline)) } }
            @if !case.program.is_empty() {
                pre {
                    @for (number, line) in (1..).zip(case.program.lines()) {
                        @if Some(number) == case.line { mark { (line) } } @else { (line) }
                        "\n"
                    }
                }
            }
            @for line in &finding.lines {
                pre {
                    small { (line.file) ":" (line.line) ": " (prose(&line.label)) } "\n" mark { (line.text.trim()) }
                }
            }
            @if !facts.is_empty() { pre { (prose(&facts.join("\n"))) } }
            @for line in finding.also() { p { "It is " (line) "." } }
            @if !finding.found_in.is_empty() { p { "Found in " (finding.found_in.join(", ")) "." } }
            @if let Some(written) = &case.written { pre { (written) } }
            @if let Some(repro) = &case.repro { details { summary { "Without shardcheck" } pre { (repro.script) } } }
            pre.replay { (finding.replay) }
        }
    }
}
