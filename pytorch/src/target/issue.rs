//! `issue.md`: a draft of a report to PyTorch, under the headings of its bug template.

use std::sync::Arc;

use serde_json::json;
use shardcheck_report::base::interrupt::Interrupt;
use shardcheck_report::{Kind, catalogue};
use shardcheck_verify::finding::Finding;

use super::interpreter::Interpreter;
use super::message::{Question, Ranks};
use super::script::Script;
use super::translate::list;
use super::world::{Timeout, World};

const LAST_GOOD: &str = "Last good version: ";
/// The statements at which a fault of FSDP or of checkpoints shows. They name no op of PyTorch.
const PASSES: [&str; 5] = ["forward", "backward", "step", "save", "load"];

/// The bug in one line, which names the op that the reproducer calls.
pub fn title(finding: &Finding, release: &str) -> String {
    let symptom = match finding.kind {
        Kind::Leak => "leaks memory in every step",
        Kind::Divergence => "makes some ranks wait for ever",
        Kind::Crash => "fails with an internal error",
        Kind::Gradient => "silently gives a wrong gradient",
        Kind::Metadata => "gives a result of the wrong shape or dtype",
        _ => "silently returns wrong values",
    };
    let subject = finding.subject.as_deref().unwrap_or("A program");
    let entry = catalogue::of(finding, release).filter(|entry| !entry.is_only_like(finding));
    let title = match (entry, &finding.blamed) {
        (Some(entry), _) => entry.title.clone(),
        (None, Some(blamed)) => blamed.title(symptom),
        (None, None) => format!("{subject} {symptom}"),
    };
    let op = subject.split('`').nth(1).filter(|op| !PASSES.contains(op));
    let words = |text: &str| -> Vec<String> {
        text.split(|each: char| !each.is_alphanumeric() && each != '_')
            .map(|word| word.trim_matches('_').to_owned())
            .collect()
    };
    match op.filter(|op| words(op).last().is_some_and(|name| !words(&title).contains(name))) {
        Some(op) => format!("`{op}`: {title}"),
        None => title,
    }
}

/// The whole issue. `source` is the script's text, and `place` the line at which the finding shows.
pub fn text(
    script: &Script,
    source: &str,
    finding: &Finding,
    place: Option<String>,
    interpreter: &Arc<Interpreter>,
) -> String {
    let expected = match finding.kind {
        Kind::Leak => "what a rank holds levels off",
        Kind::Divergence => "all ranks return, or all raise",
        Kind::Crash => {
            "the result of the same code on plain tensors, or an error which says that it is not supported"
        }
        Kind::Gradient => "the gradient of the same code on plain tensors",
        _ => "the result of the same code on plain tensors",
    };
    let tolerance =
        script.tolerance.map(|allowed| format!(" The script allows an error of {allowed:.1e}."));
    let message = finding.message.replace("from the model", "from the result on plain tensors");
    let facts = [message].into_iter().chain(place.map(|place| format!("in {place}")));
    // The verifier's tolerance is not the script's.
    let notes = finding
        .notes
        .iter()
        .map(|note| note.split(" (tolerance ").next().unwrap_or(note).to_owned());
    let actual: Vec<_> = facts.chain(finding.operands.iter().cloned()).chain(notes).collect();
    let entry = catalogue::of(finding, &interpreter.release);
    let numbers = entry.iter().flat_map(|entry| entry.upstream.iter().chain(&entry.related));
    let numbers: Vec<_> = numbers.map(|number| format!("#{number}")).collect();
    let component = if script.uses_fsdp { "FSDP2" } else { "DTensor" };
    let backend = if interpreter.on_gpu { "on GPUs over NCCL" } else { "on the CPU over gloo" };
    let paragraphs = [
        Some(format!("# [{component}] {}", title(finding, &interpreter.release))),
        Some("### 🐛 Describe the bug".to_owned()),
        Some(format!(
            "`python repro.py` shows it with {}, on a mesh of {} {backend}.",
            interpreter.version,
            list(&script.mesh.sizes)
        )),
        Some(format!("````python\n{source}````")),
        Some(format!("**Expected:** {expected}.{}", tolerance.unwrap_or_default())),
        Some(format!("**Actual:**\n\n````text\n{}\n````", actual.join("\n"))),
        Some(ending(script, source, interpreter)),
        (!numbers.is_empty()).then(|| format!("Related: {}", numbers.join(", "))),
        Some("### Versions".to_owned()),
        Some(format!(
            "````text\n{}\n````",
            interpreter.environment.get_or_init(|| environment(interpreter)).trim()
        )),
    ];
    let issue = paragraphs.into_iter().flatten().collect::<Vec<_>>().join("\n\n") + "\n";
    let last_good = entry.and_then(|entry| entry.last_good(&interpreter.release));
    last_good.into_iter().fold(issue, |issue, version| with_last_good(&issue, version))
}

/// The issue with `version` as its last good version, in place of any that it named.
pub fn with_last_good(issue: &str, version: &str) -> String {
    format!(
        "{}\n\n{LAST_GOOD}{version}\n",
        issue.split(LAST_GOOD).next().unwrap_or(issue).trim_end()
    )
}

/// Runs the script's own text in fresh processes, and says how it ended.
fn ending(script: &Script, source: &str, interpreter: &Arc<Interpreter>) -> String {
    let interrupt = &Interrupt::default();
    let world = match World::start(interpreter, Ranks::Real(script.mesh.ranks()), interrupt) {
        Ok(world) => world,
        Err((_, failure)) => return format!("The script could not be run: {}", failure.message),
    };
    let question = Question { task: Some(json!({"script": source})), ..Question::default() };
    let answers =
        world.ask_all(&question, &[], interrupt, Timeout::of_program(interpreter.on_gpu, false));
    match ((0..world.ranks()).find_map(|rank| Some((rank, world.traceback(rank)?))), answers) {
        (Some((rank, traceback)), _) => {
            format!("Rank {rank} ends with:\n\n````text\n{traceback}\n````")
        }
        (None, Err((rank, failure))) => {
            format!("There is no traceback. On rank {rank}:\n\n````text\n{}\n````", failure.message)
        }
        (None, Ok(_)) => {
            "The script passed when it was run for this report, so it does not fail every time."
                .to_owned()
        }
    }
}

fn environment(interpreter: &Arc<Interpreter>) -> String {
    let (interrupt, task) = (&Interrupt::default(), Some(json!({"environment": null})));
    let answers = World::start(interpreter, Ranks::Real(1), interrupt).and_then(|world| {
        world.ask_all(&Question { task, ..Question::default() }, &[], interrupt, Timeout::Endless)
    });
    let text = answers.ok().and_then(|answers| Some(answers.first()?.result.as_str()?.to_owned()));
    text.unwrap_or("Run `python -m torch.utils.collect_env`, and paste its output here.".to_owned())
}
