//! A finding as a script that needs only PyTorch, and as the text of an issue.

use shardcheck_model::{DType, Family, Mismatch, Statement, Step, Subject};

use super::Torch;
use super::interpreter::Interpreter;
use super::translate::{self, Translator, Values, list, number, quoted};
use crate::contract::Work;
use crate::finding::{Case, Claim, Kind, Repro, Trial};
use crate::growth::Account;

/// A script compares what it holds after a half of these with what it holds after all.
const LEAK_STEPS: u64 = 200;
const LAUNCH: &str = "\
if __name__ == \"__main__\":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, args=(folder,), nprocs=RANKS)
    print(\"passed\")";

/// `None` if the program has a statement that PyTorch cannot be told.
pub fn of(case: &Case, torch: &Torch, interpreter: &Interpreter) -> Option<Repro> {
    let lines = if case.finding.kind == Kind::Leak { looping(case) } else { failing(case) }?;
    let script = script(case, &lines, torch.device(), interpreter)?;
    Some(Repro { issue: issue(case, &interpreter.version, torch.on_gpu, &script), script })
}

fn lines(
    translator: &mut Translator,
    case: &Case,
    statement: &Statement,
    step: Option<Step<'_>>,
    holds_for_all_steps: bool,
) -> Option<Vec<String>> {
    let work = Work::new(statement.bind(step, case.seed).ok()?, &case.program.mesh).ok()?;
    let looping = step.filter(|_| holds_for_all_steps).map(|step| (statement, step.variable));
    translator.translate(&work, looping).ok()
}

/// The statements up to the one that fails, and the check that it fails.
pub fn failing(case: &Case) -> Option<Vec<String>> {
    let Case { program, finding, .. } = case;
    let last = program.statements().nth(finding.statement?)?;
    // A run that compared no values may be of any size, and does not depend on them.
    let values = if finding.trial == Trial::Soak { Values::Random } else { Values::Literal };
    let (mut translator, mut all) = (Translator::new(&program.mesh, values, false), Vec::new());
    for (statement, step) in program.schedule() {
        all.extend(lines(&mut translator, case, statement, step, false)?);
        if std::ptr::eq(statement, last) && step.map(|step| step.index) == finding.step {
            break;
        }
    }
    match &finding.claim {
        Some(claim) => all.push(check(&translator.subject(&claim.subject)?, claim)),
        // Its collectives may be waited for only once the result is read.
        None if last.op.family() != Family::Training => {
            let result =
                last.target.clone().map(Subject::Tensor).and_then(|it| translator.subject(&it));
            all.extend(result.map(|result| format!("check_parts({result})")));
        }
        None => {}
    }
    Some(all)
}

fn check(subject: &str, claim: &Claim) -> String {
    match &claim.mismatch {
        Some(
            Mismatch::Value { index, expected, got, .. }
            | Mismatch::Norm { index, expected, got, .. },
        ) => {
            let error = (expected - got).abs();
            // It need only tell this wrong result from a right one.
            let tolerance =
                if error.is_finite() { error / 2.0 } else { 0.1 * expected.abs().clamp(1.0, 1e30) };
            let expected = number(*expected, DType::Float32);
            format!(
                "check_value({subject}, {}, {expected}, tolerance={tolerance:.1e})",
                list(index)
            )
        }
        Some(Mismatch::Metadata { expected_shape, expected_dtype, .. }) => {
            format!("check_type({subject}, {}, torch.{expected_dtype})", list(expected_shape))
        }
        Some(Mismatch::Missing) => format!("assert {subject} is not None"),
        Some(_) => format!("assert {subject} is None, {subject}"),
        None => format!("check_parts({subject})"),
    }
}

fn looping(case: &Case) -> Option<Vec<String>> {
    let program = &case.program;
    let (mut translator, mut all) =
        (Translator::new(&program.mesh, Values::Random, false), Vec::new());
    all.push("torch.manual_seed(0)".to_owned());
    for statement in &program.before {
        all.extend(lines(&mut translator, case, statement, None, false)?);
    }
    let step = translate::name(&program.repeat.as_ref()?.variable);
    let period = program.repetition().map_or(1, |cycle| cycle.period);
    let half = (LEAK_STEPS / 2).next_multiple_of(period);
    all.extend(["counts = []".to_owned(), format!("for {step} in range({}):", 2 * half)]);
    for statement in program.body() {
        all.extend(
            lines(&mut translator, case, statement, program.step(0), true)?
                .iter()
                .map(|it| indented(it)),
        );
    }
    let memory = case.measured.as_ref().and_then(|measured| measured.python.as_ref())?;
    let grown = memory.growing().next()?;
    let count = match grown.account {
        Account::Specs => "len(live_specs())",
        Account::SpecReferences => "sum(map(sys.getrefcount, live_specs()))",
        Account::PythonBlocks => "allocated_blocks()",
        _ => "resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024",
    };
    let (allowed, name) = ((grown.per_step * half as f64 / 2.0).ceil(), grown.account.name());
    all.push(indented(&format!("if {step} % {half} == {}:\n    counts.append({count})", half - 1)));
    all.push(format!(
        "assert counts[1] - counts[0] < {allowed}, f\"{name}, {half} steps apart: {{counts}}\""
    ));
    Some(all)
}

fn indented(code: &str) -> String {
    code.lines().map(|line| format!("    {line}")).collect::<Vec<_>>().join("\n")
}

fn script(
    case: &Case,
    lines: &[String],
    device: &str,
    interpreter: &Interpreter,
) -> Option<String> {
    let mesh = &case.program.mesh;
    let (sizes, names) = (
        list(mesh.axes.iter().map(|it| it.size)),
        mesh.axes.iter().map(|it| quoted(&it.name) + ","),
    );
    let start = [
        format!("device = join(rank, RANKS, folder, \"{device}\")"),
        format!(
            "mesh = init_device_mesh(device, {sizes}, mesh_dim_names=({}))",
            names.collect::<Vec<_>>().join(" ")
        ),
    ];
    let body: Vec<_> = start.iter().chain(lines).map(|line| indented(line)).collect();
    let main = format!(
        "def main(rank: int, folder: str) -> None:\n{}\n    dist.barrier()",
        body.join("\n")
    );
    let own = [format!("RANKS = {}", mesh.ranks()), main, LAUNCH.to_owned()];
    let [imports, definitions] = interpreter.support_for(&own.join("\n")).ok()?;
    let summary = format!(
        "\"\"\"Fails while PyTorch has the bug {}. Run it with python.\"\"\"",
        case.finding.cause
    );
    let [ranks, main, launch] = own;
    let head =
        [summary, "from __future__ import annotations".to_owned(), imports.join("\n"), ranks];
    let blocks = [head.join("\n\n"), main].into_iter().chain(definitions).chain([launch]);
    Some(blocks.collect::<Vec<_>>().join("\n\n\n") + "\n")
}

fn issue(
    Case { program, finding, .. }: &Case,
    version: &str,
    on_gpu: bool,
    script: &str,
) -> String {
    let statement = finding.statement.and_then(|index| program.statements().nth(index));
    let (title, expected) = match finding.kind {
        Kind::Leak => ("memory grows with every step", "What a rank holds levels off."),
        Kind::Divergence => {
            ("the ranks diverge, and some wait for ever", "All ranks return, or all raise.")
        }
        Kind::Crash => (
            "an internal error on valid input",
            "The result of the same code on whole tensors, or an error which says that it is not supported.",
        ),
        Kind::Gradient => ("a wrong gradient", "The gradient of the same code on whole tensors."),
        _ => ("a wrong result", "The result of the same code on whole tensors."),
    };
    let place = statement.map(|statement| format!("in `{statement}`")).into_iter();
    let facts = place.chain(finding.operands.iter().cloned()).chain(finding.notes.iter().cloned());
    let message = finding.message.replace("from the model", "from the result on whole tensors");
    let actual = [message].into_iter().chain(facts).collect::<Vec<_>>().join("\n");
    let backend = if on_gpu { "on GPUs over NCCL" } else { "on the CPU over gloo" };
    format!(
        "# [DTensor] {title}: {}\n\n## Version\n\n{version}, with {} {backend}.\n\n## Expected\n\n{expected}\n\n\
         ## Actual\n\n````text\n{actual}\n````\n\n## To reproduce\n\n````python\n{script}````\n",
        finding.cause, program.mesh
    )
}
