//! The `repro.py` of a failing program.

use std::sync::Arc;

use shardcheck_model::{DType, Family, Mismatch, Op, Program, Statement, Step, Subject};
use shardcheck_report::growth::Account;
use shardcheck_report::{Kind, Repro};
use shardcheck_verify::contract::Work;
use shardcheck_verify::finding::{Case, Claim, Finding, Trial};

use super::interpreter::Interpreter;
use super::message::MeshSpec;
use super::script::{Script, indented};
use super::translate::{self, Translator, Values, list, number};

/// The steps of a leak's script, which compares what a rank holds halfway with what it holds at the
/// end.
const LEAK_STEPS: u64 = 200;

/// The reproducer of a case, or `None` if one of its statements has no translation to PyTorch. For a
/// leak, ordinary `nn.Sequential` code is preferred if that leaks too.
pub fn of(case: &Case, interpreter: &Arc<Interpreter>) -> Option<Repro> {
    let Case { program, finding, .. } = case;
    let still_leaks = |script: &Script| script.fails_only_in_last_line(interpreter);
    let has_net = program.statements().any(|statement| statement.op == Op::Sequential);
    let script = match finding.kind {
        Kind::Leak => looping(case, true)
            .filter(|script| has_net && still_leaks(script))
            .or_else(|| looping(case, false)),
        _ => failing(case),
    }?;
    let statement = finding.statement.and_then(|index| program.statements().nth(index));
    let subject =
        finding.subject.clone().or(statement.map(|statement| format!("`{}`", statement.op.name())));
    let finding = &Finding { subject, ..finding.clone() };
    script.repro(finding, statement.map(|statement| format!("`{statement}`")), interpreter)
}

fn script(program: &Program, translator: &Translator, lines: Vec<String>) -> Script {
    let mesh = MeshSpec::of(&program.mesh, &program.flattened, false);
    Script { mesh, lines, names_axes: translator.names_axes.get(), uses_fsdp: translator.uses_fsdp }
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

/// A script of the statements up to the failing one, followed by a check that shows the failure.
pub fn failing(case: &Case) -> Option<Script> {
    let Case { program, finding, .. } = case;
    let last = program.statements().nth(finding.statement?)?;
    // A leak check compares no values and may have large tensors, so its script draws random ones.
    let values = if finding.trial == Trial::Soak { Values::Random } else { Values::Literal };
    let (mut translator, mut all) = (Translator::new(&program.mesh, values, false), Vec::new());
    translator.show(finding.claim.as_ref().map(|claim| &claim.subject));
    for (statement, step) in program.schedule() {
        all.extend(lines(&mut translator, case, statement, step, false)?);
        if std::ptr::eq(statement, last) && step.map(|step| step.index) == finding.step {
            break;
        }
    }
    match &finding.claim {
        Some(claim) => all.push(check(&translator.subject(&claim.subject)?, claim)),
        // Read the result, since PyTorch may not wait for its collectives before then.
        None if last.op.family() != Family::Training => {
            let result = last
                .target
                .clone()
                .map(Subject::Tensor)
                .and_then(|subject| translator.subject(&subject));
            all.extend(result.map(|result| format!("check_parts({result})")));
        }
        None => {}
    }
    Some(script(program, &translator, all))
}

fn check(subject: &str, claim: &Claim) -> String {
    match &claim.mismatch {
        Some(
            Mismatch::Value { index, expected, got, .. }
            | Mismatch::Norm { index, expected, got, .. },
        ) => {
            let error = (expected - got).abs();
            // The tolerance only has to tell this wrong result from a right one.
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

/// A script that runs the program's loop, and asserts in its last line that nothing grew.
fn looping(case: &Case, is_bare: bool) -> Option<Script> {
    let program = &case.program;
    let (mut translator, mut all) =
        (Translator::new(&program.mesh, Values::Random, false), Vec::new());
    translator.is_bare = is_bare;
    all.push("torch.manual_seed(0)".to_owned());
    for statement in &program.before {
        all.extend(lines(&mut translator, case, statement, None, false)?);
    }
    let step = translate::name(&program.repeat.as_ref()?.variable);
    let period = program.repetition().map_or(1, |cycle| cycle.period);
    let half = (LEAK_STEPS / 2).next_multiple_of(period);
    let mut body = vec![format!("for {step} in range({}):", 2 * half)];
    for statement in program.body() {
        body.extend(
            lines(&mut translator, case, statement, program.step(0), true)?
                .iter()
                .map(|line| indented(line)),
        );
    }
    let memory = case.measured.as_ref().and_then(|measured| measured.python.as_ref())?;
    let grown = memory.growing().next()?;
    let count = match grown.account {
        Account::Specs => "len(live_specs())",
        Account::SpecReferences => "sum(map(sys.getrefcount, live_specs()))",
        Account::PythonBlocks => "allocated_blocks()",
        Account::ContainerItems => "container_items()",
        Account::Malloc => "malloc_bytes()",
        _ => "resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024",
    };
    let (allowed, name) = ((grown.per_step * half as f64 / 2.0).ceil(), grown.account.name());
    body.push(indented(&format!(
        "if {step} % {half} == {}:\n    counts.append({count})",
        half - 1
    )));
    all.extend(["counts = []".to_owned(), body.join("\n")]);
    all.push(format!(
        "assert counts[1] - counts[0] < {allowed}, f\"{name}, {half} steps apart: {{counts}}\""
    ));
    Some(script(program, &translator, all))
}
