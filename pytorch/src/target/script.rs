//! Runs lines of Python on fresh ranks, and writes them as `repro.py`.

use std::sync::Arc;

use shardcheck_report::Repro;
use shardcheck_report::base::interrupt::Interrupt;
use shardcheck_verify::contract::FailureKind;
use shardcheck_verify::finding::{Blamed, Finding};

use super::interpreter::Interpreter;
use super::issue;
use super::message::{MeshSpec, Question, Ranks};
use super::translate::{list, quoted};
use super::world::{Timeout, World};

const LAUNCH: &str = "\
if __name__ == \"__main__\":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, args=(folder,), nprocs=RANKS)";

/// The lines that every rank runs. They may use the variables `mesh`, `rank` and `device`.
pub struct Script {
    pub mesh: MeshSpec,
    pub lines: Vec<String>,
    /// Whether the lines call `fully_shard`.
    pub uses_fsdp: bool,
    /// The error that the last line allows, if it compares values.
    pub tolerance: Option<f64>,
}

pub enum Ending {
    Passed,
    /// Some rank raised this error, and no rank hangs.
    Raised(String),
    /// A rank hung or died.
    Broke,
}

pub fn indented(code: &str) -> String {
    let indent = |line: &str| if line.is_empty() { String::new() } else { format!("    {line}") };
    code.split('\n').map(indent).collect::<Vec<_>>().join("\n")
}

impl Script {
    /// Runs the lines in fresh processes, without any instrumentation.
    pub fn run(
        &self,
        interpreter: &Arc<Interpreter>,
        interrupt: &Interrupt,
    ) -> Result<Ending, String> {
        let world = World::start(interpreter, Ranks::Real(self.mesh.ranks()), interrupt);
        let question =
            Question { program: Some(&self.mesh), lines: &self.lines, ..Question::default() };
        let timeout = Timeout::of_program(interpreter.on_gpu, false);
        match world.and_then(|world| world.ask_all(&question, &[], interrupt, timeout)) {
            Ok(answers) => {
                let raised = answers.into_iter().find_map(|answer| answer.error);
                Ok(raised.map_or(Ending::Passed, |raised| Ending::Raised(raised.text)))
            }
            Err((_, failure)) => match failure.kind {
                FailureKind::Unavailable => Err(failure.message),
                FailureKind::Declined => Ok(Ending::Passed),
                _ => Ok(Ending::Broke),
            },
        }
    }

    /// Whether, in fresh processes, all lines run but the last one raises on some rank.
    pub fn fails_only_in_last_line(&self, interpreter: &Arc<Interpreter>) -> bool {
        let interrupt = &Interrupt::default();
        let Ok(world) = World::start(interpreter, Ranks::Real(self.mesh.ranks()), interrupt) else {
            return false;
        };
        let raises = |program, lines| {
            let question = Question { program, lines, ..Question::default() };
            let timeout = Timeout::of_program(interpreter.on_gpu, false);
            let answers = world.ask_all(&question, &[], interrupt, timeout).ok()?;
            Some(answers.iter().any(|answer| answer.error.is_some()))
        };
        let (body, last) = self.lines.split_at(self.lines.len().saturating_sub(1));
        raises(Some(&self.mesh), body) == Some(false) && raises(None, last) == Some(true)
    }

    /// The first `aten` op that gives a wrong result, raises, or makes the ranks diverge. The flag says
    /// whether the ranks are still in step, and so can be reused. With `screens`, one rank propagates each
    /// sharding for all.
    pub fn blame(
        &self,
        world: &World,
        interrupt: &Interrupt,
        timeout: Timeout,
        screens: bool,
    ) -> (Option<Blamed>, bool) {
        let question = Question {
            program: Some(&self.mesh),
            lines: &self.lines,
            blames: true,
            screens,
            keeps_fakes: true,
            ..Question::default()
        };
        let answers = match world.ask_all(&question, &[], interrupt, timeout) {
            Ok(answers) => answers,
            Err((rank, death)) if death.kind == FailureKind::Error => {
                return (world.blamed(rank).and_then(Blamed::raised), false);
            }
            Err((rank, _)) => return (world.blamed(rank).and_then(Blamed::diverged), false),
        };
        let blamed = match answers.iter().position(|answer| answer.error.is_some()) {
            None => world.blamed(0).filter(Blamed::is_wrong),
            Some(rank) if answers.iter().all(|answer| answer.error.is_some()) => {
                world.blamed(rank).and_then(Blamed::raised)
            }
            Some(rank) => world.blamed(rank).and_then(Blamed::diverged),
        };
        (blamed, true)
    }

    /// The texts of `repro.py` and `issue.md`. `place` is the line at which the finding shows.
    pub fn repro(
        &self,
        finding: &Finding,
        place: Option<String>,
        interpreter: &Arc<Interpreter>,
    ) -> Option<Repro> {
        let title = issue::title(finding, &interpreter.release);
        let script = self.text(&title, interpreter)?;
        Some(Repro { issue: issue::text(self, &script, finding, place, interpreter), script })
    }

    fn text(&self, title: &str, interpreter: &Interpreter) -> Option<String> {
        let MeshSpec { axes, sizes, flattened } = &self.mesh;
        let names: Vec<_> = axes.iter().map(|name| quoted(name) + ",").collect();
        let names = format!(", mesh_dim_names=({})", names.join(" "));
        let (device, join) =
            if interpreter.on_gpu { ("cuda", "join_on_gpu") } else { ("cpu", "join") };
        let mut start = vec![
            format!("{join}(rank, RANKS, folder)"),
            format!("device = \"{device}\""),
            format!("mesh = init_device_mesh(device, {}{names})", list(sizes)),
        ];
        let flattened: Vec<_> = flattened.iter().map(|name| quoted(name)).collect();
        start.extend(
            (!flattened.is_empty()).then(|| format!("mesh[{}]._flatten()", flattened.join(", "))),
        );
        start.push(String::new());
        let body = indented(
            &[&start[..], &self.lines, &["dist.barrier()".to_owned()]].concat().join("\n"),
        );
        let main = format!("def main(rank, folder):\n{body}");
        let ranks = format!("RANKS = {}", self.mesh.ranks());
        let [imports, definitions] = interpreter.support_for(&[&main, LAUNCH].join("\n")).ok()?;
        let summary = format!(
            "\"\"\"Fails while PyTorch has this bug: {}.\"\"\"",
            title.replace(['"', '\\'], "")
        );
        let head = [summary, imports.join("\n"), ranks].join("\n\n");
        let blocks = [head, main].into_iter().chain(definitions).chain([LAUNCH.to_owned()]);
        Some(blocks.collect::<Vec<_>>().join("\n\n\n") + "\n")
    }
}
