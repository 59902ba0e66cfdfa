//! What `audit` compared, as data and as it is shown.

use std::fmt::{self, Display};

use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use shardcheck_report::markdown::{Page, block};
use shardcheck_report::{Results, Status};

use super::loss_weights::LossWeights;
use crate::stall_flag;
use shardcheck_report::base::figures::{Count, amount};
use shardcheck_report::base::text::printable;

const TITLES: [&str; 3] = ["Agree", "Differ", "Not compared"];
/// The range of the chart's axis, in powers of ten of a gradient's norm.
const DECADES: std::ops::RangeInclusive<i32> = -8..=1;
/// The chart shows this many rows. Further gradients within their tolerance are collapsed.
const MOST_ROWS: usize = 48;

/// The report of `audit`, and of `merge` and `compare` on its folders. Its `programs` field counts
/// the optimizer steps that were checked.
pub type Report = shardcheck_report::Report<AuditResults>;

/// The results of `audit`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AuditResults {
    /// What was compared.
    pub audit: Audit,
}

impl Results for AuditResults {
    const IS_OF_JOB: bool = true;

    fn unit(&self) -> &'static str {
        "step"
    }

    fn write_text(report: &Report, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        report.audit.fmt(f)
    }

    fn add_markdown(report: &Report, page: &mut Page) {
        report.audit.add_to(page);
    }

    fn html(report: &Report) -> Markup {
        report.audit.section()
    }

    fn passed(report: &Report) -> Vec<(&'static str, &str)> {
        Vec::from_iter((report.verdict == Status::Pass).then_some(("audit", "audit")))
    }
}

/// What an audit, or a comparison of two, has compared.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Audit {
    /// The audited command on each machine. A comparison has none.
    pub jobs: Vec<Audited>,
    /// The job's number of ranks.
    pub ranks: u32,
    /// The counts of tensors, over all steps.
    pub checks: Vec<Tally>,
    /// Each parameter's gradient, at the step at which it came nearest to its tolerance.
    pub gradients: Vec<GradientError>,
    /// If the backward goes wrong: the gradient of each module's output, in the order of the forward.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub activations: Vec<GradientError>,
    /// The weights in the loss, at the step in which they are most unequal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss: Option<LossWeights>,
    /// What an epoch of each DataLoader reads, or why that is not known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub epochs: Vec<String>,
    /// If weights are kept in 16 bits: the share of their update that rounding loses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lost_update: Option<f64>,
    /// Things that do not fail the audit, but may be unintended.
    pub warnings: Vec<String>,
    /// Each `aten` op that the job ran on DTensors, with what is special about its placements, as in `mm-uneven`.
    #[serde(default)]
    pub ops: Vec<String>,
}

/// An audited command on one machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Audited {
    /// The command, quoted for a shell and with possible secrets hidden.
    pub command: String,
    /// The machine's name.
    pub host: String,
    /// The steps that were asked for.
    pub steps: u64,
    /// The value of `--after`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<u64>,
    /// The value of `--twin`.
    pub twin: Option<String>,
    /// Whether `--no-twin` was given.
    #[serde(default)]
    pub no_twin: bool,
    /// The value of `--stall`.
    pub stall_seconds: f64,
    /// The signal that told `shardcheck` to stop it.
    pub stopped_by: Option<i32>,
    /// How long it ran.
    pub seconds: f64,
    /// Its exit status, once it has exited.
    pub exit_status: Option<i32>,
    /// The signal that killed it.
    pub signal: Option<i32>,
}

/// A kind of comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    /// A model's outputs, against the twin's.
    Outputs,
    /// Parameters and constant buffers, between two runs.
    Weights,
    /// Gradients, against the tape's or between two runs.
    Gradients,
    /// Clipped gradients, against clipping by the norm of the full gradients.
    Clipping,
    /// Weights and optimizer state after a step, against a copy of the optimizer on plain tensors.
    Updates,
    /// An optimizer's states, between two runs.
    States,
    /// Replicated tensors, between ranks.
    Replicas,
}

/// The numbers of tensors in one check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// The check.
    pub check: Check,
    /// Tensors within their tolerance.
    pub agree: u64,
    /// Tensors beyond their tolerance.
    pub differ: u64,
    /// Tensors that were not compared, either for a reason that a problem gives or because of an
    /// earlier finding.
    pub not_compared: u64,
}

/// How far a gradient is from the true one. The figures are norms, estimated from sketches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GradientError {
    /// The parameter.
    pub name: String,
    /// The step.
    pub step: u64,
    /// The norm of the true gradient.
    pub norm: f64,
    /// The norm of the difference between the job's gradient and the true one.
    pub error: f64,
    /// The largest error that rounding explains.
    pub tolerance: f64,
}

impl Audited {
    pub(crate) fn replay(&self) -> String {
        let twin = self.twin.as_deref().and_then(|twin| shlex::try_quote(twin).ok());
        let twin = twin.map(|twin| format!(" --twin {twin}")).unwrap_or_default();
        let twin = if self.no_twin { " --no-twin".to_owned() } else { twin };
        let Self { steps, stall_seconds, command, .. } = self;
        let after = self.after.map(|step| format!(" --after {step}")).unwrap_or_default();
        let stall = stall_flag(*stall_seconds);
        format!("shardcheck audit --steps {steps}{after}{twin}{stall} -- {command}")
    }
}

impl Tally {
    fn cells(&self) -> [String; 3] {
        [self.agree, self.differ, self.not_compared].map(|count| amount(count as f64))
    }
}

impl Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl GradientError {
    fn excess(&self) -> f64 {
        if self.error == 0.0 { 0.0 } else { self.error / self.tolerance }
    }

    /// Whether the gradient is too small to be told from rounding noise.
    fn is_noise(&self) -> bool {
        self.norm <= 2.0 * self.tolerance
    }

    /// Where a norm lies on the axis, in percent.
    fn position(&self, norm: f64) -> f64 {
        let (low, high) = (f64::from(*DECADES.start()), f64::from(*DECADES.end()));
        let decade = if norm == 0.0 { low } else { (norm / self.norm).log10().clamp(low, high) };
        100.0 * (decade - low) / (high - low)
    }

    fn row(&self) -> Markup {
        let share = |norm: f64| match 100.0 * norm / self.norm {
            _ if norm == 0.0 => "0".to_owned(),
            percent @ ..1e4 => format!("{}%", amount(percent)),
            _ => "over 10,000%".to_owned(),
        };
        let figures = format!("{} of {}", share(self.error), share(self.tolerance));
        html! {
            li class=(if self.excess() > 1.0 { "fail" } else { "pass" }) {
                code { (self.name) }
                span.track role="img" aria-label={ "error " (figures) " allowed" } {
                    span.allowed style=(format!("width:{:.1}%", self.position(self.tolerance))) {}
                    span.dot style=(format!("left:{:.1}%", self.position(self.error))) {}
                }
                small { (figures) }
            }
        }
    }
}

impl Audit {
    /// Keeps the step at which each parameter came nearest to its tolerance.
    pub(crate) fn note_gradient(&mut self, gradient: GradientError) {
        match self.gradients.iter_mut().find(|earlier| earlier.name == gradient.name) {
            Some(earlier) if gradient.excess() > earlier.excess() => *earlier = gradient,
            Some(_) => {}
            None => self.gradients.push(gradient),
        }
    }

    pub(crate) fn note_loss(&mut self, loss: LossWeights) {
        if self.loss.as_ref().is_none_or(|earlier| loss.spread() > 1.001 * earlier.spread()) {
            self.loss = Some(loss);
        }
    }

    /// A sentence that gives the typical and the largest tolerance of the gradients.
    fn tolerance_summary(&self) -> Option<String> {
        let (noise, others): (Vec<_>, Vec<_>) =
            self.gradients.iter().partition(|gradient| gradient.is_noise());
        let mut shares: Vec<_> =
            others.iter().map(|gradient| 100.0 * gradient.tolerance / gradient.norm).collect();
        shares.sort_by(f64::total_cmp);
        let [median, most] =
            [shares.get(shares.len() / 2)?, shares.last()?].map(|share| amount(*share));
        let mut text =
            format!("a gradient's tolerance is typically {median}% of it, and at most {most}%");
        if !noise.is_empty() {
            text += &format!(
                ", except for {} within rounding of zero",
                Count(noise.len() as u64, "gradient")
            );
        }
        Some(text)
    }

    /// Sentences on the data and the update.
    fn facts(&self) -> impl Iterator<Item = String> {
        let lost = self.lost_update.map(|share| {
            format!("rounding to 16-bit weights loses {:.0}% of the update", 100.0 * share)
        });
        self.epochs.iter().cloned().chain(lost)
    }

    fn section(&self) -> Markup {
        let mut nearest: Vec<_> = self.gradients.iter().map(GradientError::excess).collect();
        nearest.sort_by(|a, b| b.total_cmp(a));
        let least = nearest.get(MOST_ROWS).map_or(-1.0, |excess| excess.min(1.0));
        let (shown, folded): (Vec<_>, Vec<_>) =
            self.gradients.iter().partition(|gradient| gradient.excess() > least);
        html! {
            @for warning in &self.warnings { pre.problem { "Warning: " (shardcheck_report::html::prose(warning)) } }
            @if !self.checks.is_empty() {
                section {
                    h2 { "Tensors compared, on " (Count(self.ranks.into(), "rank")) }
                    table {
                        tr { th { "Check" } @for title in TITLES { th { (title) } } }
                        @for tally in &self.checks {
                            tr { td { (tally.check) } @for cell in tally.cells() { td { (cell) } } }
                        }
                    }
                    @for fact in self.facts() { p { (shardcheck_report::html::prose(&fact)) } }
                }
            }
            @if !self.activations.is_empty() {
                section {
                    h2 { "The error along the layers" }
                    p { "Each row is the gradient of a module's output. The backward runs from the bottom up, so the mistake is just below the lowest red row." }
                    (chart(&self.activations.iter().collect::<Vec<_>>()))
                }
            }
            @if let Some(loss) = &self.loss { (loss.section()) }
            @if !self.gradients.is_empty() {
                section {
                    h2 { "Gradients against the true ones" }
                    p {
                        "The dot is a gradient's error as a share of its norm, at its worst step. The bar is what rounding explains"
                        @if let Some(tolerance_summary) = self.tolerance_summary() { ": " (tolerance_summary) } "."
                    }
                    (chart(&shown))
                    @if !folded.is_empty() {
                        details {
                            summary { (Count(folded.len() as u64, "more gradient")) " within their tolerance" }
                            (chart(&folded))
                        }
                    }
                }
            }
        }
    }

    fn add_to(&self, page: &mut Page) {
        self.warnings.iter().for_each(|warning| page.start(block(&format!("warning: {warning}"))));
        if !self.checks.is_empty() {
            page.start("### Tensors compared");
            page.table("Check", &TITLES);
            self.checks.iter().for_each(|tally| page.row(&tally.check.to_string(), tally.cells()));
        }
        self.loss.iter().for_each(|loss| page.start(block(&loss.to_string())));
        self.facts().for_each(|fact| page.start(block(&fact)));
    }
}

fn chart(gradients: &[&GradientError]) -> Markup {
    let ticks = [(-6, "0.0001%"), (-4, "0.01%"), (-2, "1%"), (0, "100%")];
    let left = |decade: i32| 100 * (decade - DECADES.start()) / (DECADES.end() - DECADES.start());
    html! {
        ul.errors {
            li aria-hidden="true" {
                span {}
                span.axis { @for (decade, label) in ticks { small style={ "left:" (left(decade)) "%" } { (label) } } }
                small { "error of tolerance" }
            }
            @for gradient in gradients { (gradient.row()) }
        }
    }
}

/// Each line ends with a line break.
impl Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.warnings
            .iter()
            .try_for_each(|warning| writeln!(f, "warning: {}", printable(warning)))?;
        let titles = (!self.checks.is_empty())
            .then(|| ("tensors".to_owned(), TITLES.map(str::to_lowercase)));
        let rows = self.checks.iter().map(|tally| (format!("  {}", tally.check), tally.cells()));
        for (name, [agree, differ, not_compared]) in titles.into_iter().chain(rows) {
            writeln!(f, "{name:12}{agree:>8}{differ:>8}{not_compared:>14}")?;
        }
        self.loss.iter().try_for_each(|loss| writeln!(f, "{}", printable(&loss.to_string())))?;
        self.facts().try_for_each(|fact| writeln!(f, "{}", printable(&fact)))?;
        self.tolerance_summary()
            .iter()
            .try_for_each(|tolerance_summary| writeln!(f, "{tolerance_summary}"))
    }
}
