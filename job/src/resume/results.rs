//! What `resume` compared, as data and as it is shown.

use std::fmt::{self, Display};

use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use crate::launch::Exit;
use crate::stall_flag;
use shardcheck_report::base::figures::Count;
use shardcheck_report::markdown::Page;
use shardcheck_report::{Results, Status};

/// The report of `resume`. Its `programs` field counts the steps that were compared.
pub type Report = shardcheck_report::Report<ResumeResults>;

/// The results of `resume`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResumeResults {
    /// What was compared.
    pub resume: Resume,
}

/// The two runs of a job, and how they compare.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resume {
    /// The job on each machine, in the first run and in the second.
    pub runs: [Vec<Resumed>; 2],
    /// The number of ranks in each run.
    pub ranks: [u32; 2],
    /// The step whose checkpoint the second run loaded.
    pub checkpoint_step: Option<u64>,
    /// The outcome for each part of the state that the job has.
    pub parts: Vec<(Part, Outcome)>,
}

/// A part of the state of a training, in the order in which they are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    /// The models' parameters, and any master weights.
    Weights,
    /// The optimizers' tensors, such as Adam's moments.
    OptimizerState,
    /// The optimizers' counts of steps.
    StepCount,
    /// The learning rate, and the rates that its schedulers will give.
    LearningRate,
    /// The other numbers of the parameter groups.
    Settings,
    /// The state of a loss scaler.
    LossScale,
    /// Each rank's global generators.
    RandomState,
    /// The models' inputs.
    Batches,
    /// The buffers that a `state_dict` has.
    Buffers,
    /// The gradients, which depend on all of the above and on anything that was not seen.
    Gradients,
    /// The weights after further steps.
    Updates,
}

/// How a part compares between the runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// It is the same.
    Same,
    /// It differs, and the compared steps show that the training does not depend on it.
    Unused,
    /// There is a finding.
    Differs,
    /// An earlier finding, or a change of the mesh, leaves nothing to compare it with.
    NotCompared,
}

/// A command under `resume`, in one run on one machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resumed {
    /// The command, quoted for a shell and with possible secrets hidden.
    pub command: String,
    /// The value of `--then`, likewise.
    pub then: Option<String>,
    /// The machine's name.
    pub host: String,
    /// The value of `--save`.
    pub save: Option<u64>,
    /// The value of `--steps`.
    pub steps: Option<u64>,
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

impl Resumed {
    pub(crate) fn exit(&self) -> Exit {
        Exit { status: self.exit_status, signal: self.signal, stopped_by: self.stopped_by }
    }

    pub(crate) fn replay(&self) -> String {
        let then = self.then.as_deref().and_then(|line| shlex::try_quote(line).ok());
        let flags = [
            then.map(|line| format!(" --then {line}")),
            self.save.map(|step| format!(" --save {step}")),
            self.steps.map(|steps| format!(" --steps {steps}")),
            Some(stall_flag(self.stall_seconds)),
        ];
        format!(
            "shardcheck resume{} -- {}",
            String::from_iter(flags.into_iter().flatten()),
            self.command
        )
    }
}

impl Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Weights => "weights",
            Self::OptimizerState => "optimizer state",
            Self::StepCount => "step count",
            Self::LearningRate => "learning rate",
            Self::Settings => "settings",
            Self::LossScale => "loss scale",
            Self::RandomState => "random state",
            Self::Batches => "batches",
            Self::Buffers => "buffers",
            Self::Gradients => "gradients",
            Self::Updates => "updates",
        })
    }
}

impl Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Same => "same",
            Self::Unused => "different, without effect",
            Self::Differs => "different",
            Self::NotCompared => "not compared",
        })
    }
}

impl Resume {
    fn title(&self) -> Option<String> {
        let [first, second] = self.ranks.map(|ranks| Count(ranks.into(), "rank"));
        let change = if self.ranks[0] == self.ranks[1] {
            String::new()
        } else {
            format!(", saved on {first}")
        };
        Some(format!(
            "Resumed on {second} from the checkpoint of step {}{change}",
            self.checkpoint_step?
        ))
    }
}

impl Results for ResumeResults {
    const IS_OF_JOB: bool = true;

    fn unit(&self) -> &'static str {
        "resumed step"
    }

    fn write_text(report: &Report, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        report
            .resume
            .title()
            .iter()
            .try_for_each(|title| writeln!(f, "{}", title.to_lowercase()))?;
        report
            .resume
            .parts
            .iter()
            .try_for_each(|(part, outcome)| writeln!(f, "  {part:17}{outcome}"))
    }

    fn add_markdown(report: &Report, page: &mut Page) {
        if let Some(title) = report.resume.title() {
            page.start(format!("### {title}"));
            page.table("State", &["Against the run that did not stop"]);
            for (part, outcome) in &report.resume.parts {
                page.row(&part.to_string(), [outcome.to_string()]);
            }
        }
    }

    fn html(report: &Report) -> Markup {
        html! {
            @if let Some(title) = report.resume.title() {
                section {
                    h2 { (title) }
                    table {
                        tr { th { "State" } th { "Against the run that did not stop" } }
                        @for (part, outcome) in &report.resume.parts { tr { td { (part) } td { (outcome) } } }
                    }
                }
            }
        }
    }

    fn passed(report: &Report) -> Vec<(&'static str, &str)> {
        Vec::from_iter((report.verdict == Status::Pass).then_some(("resume", "resume")))
    }
}
