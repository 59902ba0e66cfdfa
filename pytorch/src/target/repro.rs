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
use super::world::ENDLESS;

/// The steps of a leak's script, which compares what a rank holds halfway with what it holds at the
/// end.
const LEAK_STEPS: u64 = 200;
/// Makes the script of an endless loop fail, and show where it is.
const END_WITH_TRACEBACK: &str = "faulthandler.dump_traceback_later(10, exit=True)";

/// The reproducer of a case, or `None` if one of its statements has no translation to PyTorch. For a
/// leak, ordinary `nn.Sequential` code and the length of the container that grows are preferred, if they
/// show it too.
pub fn of(case: &Case, interpreter: &Arc<Interpreter>) -> Option<Repro> {
    let Case { program, finding, .. } = case;
    let still_leaks = |script: &Script| script.fails_only_in_last_line(interpreter);
    let has_net = program.statements().any(|statement| statement.op == Op::Sequential);
    let mut script = match finding.kind {
        Kind::Leak => {
            let counts = leak_counts(case);
            let forms = [true, false].into_iter().filter(|&is_bare| has_net || !is_bare);
            let mut scripts: Vec<_> = forms
                .flat_map(|is_bare| {
                    counts.iter().filter_map(move |count| looping(case, is_bare, count))
                })
                .collect();
            let last = scripts.pop();
            scripts.into_iter().find(still_leaks).or(last)
        }
        _ => failing(case),
    }?;
    if finding.raised.as_ref().is_some_and(|raised| raised.message.starts_with(ENDLESS)) {
        script.lines.insert(0, END_WITH_TRACEBACK.to_owned());
    }
    let statement = finding.statement.and_then(|index| program.statements().nth(index));
    let subject =
        finding.subject.clone().or(statement.map(|statement| format!("`{}`", statement.op.name())));
    let finding = &Finding { subject, ..finding.clone() };
    script.repro(finding, statement.map(|statement| format!("`{statement}`")), interpreter)
}

fn script(program: &Program, translator: &Translator, lines: Vec<String>) -> Script {
    let mesh = MeshSpec::of(&program.mesh, &program.flattened, false);
    Script { mesh, lines, uses_fsdp: translator.uses_fsdp, tolerance: None }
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
    Some(Script {
        tolerance: finding.claim.as_ref().and_then(tolerance),
        ..script(program, &translator, all)
    })
}

/// The script's tolerance for a wrong value, which only has to tell it from a right one.
fn tolerance(claim: &Claim) -> Option<f64> {
    let (Mismatch::Value { expected, got, .. } | Mismatch::Norm { expected, got, .. }) =
        claim.mismatch.as_ref()?
    else {
        return None;
    };
    let error = (expected - got).abs();
    Some(if error.is_finite() { error / 2.0 } else { 0.1 * expected.abs().clamp(1.0, 1e30) })
}

fn check(subject: &str, claim: &Claim) -> String {
    match &claim.mismatch {
        Some(Mismatch::Value { index, expected, .. } | Mismatch::Norm { index, expected, .. }) => {
            let tolerance = tolerance(claim).unwrap_or_default();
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

/// Something that a script can count to show a leak.
struct LeakCount {
    name: String,
    /// The Python expression that counts it.
    code: String,
    per_step: f64,
}

/// The counts that show a leak, the most exact first. The length of the container that holds it is exact,
/// while a count over the whole process also moves with whatever else Python caches or frees.
fn leak_counts(case: &Case) -> Vec<LeakCount> {
    let Some(memory) = case.measured.as_ref().and_then(|measured| measured.python.as_ref()) else {
        return Vec::new();
    };
    let of_holder = memory.holders.first().and_then(|holder| {
        let name = holder.key.clone()?;
        let (owner, attribute) = name.split_once('.')?;
        let is_word = |text: &str| text.chars().all(|each| each.is_alphanumeric() || each == '_');
        let code = (is_word(owner) && is_word(attribute))
            .then(|| format!("items_in(\"{owner}\", \"{attribute}\")"))?;
        Some(LeakCount { name: format!("items in {name}"), code, per_step: holder.per_step })
    });
    let of_account = memory.growing().next().map(|grown| {
        let code = match grown.account {
            Account::Specs => "len(live_specs())",
            Account::SpecReferences => "sum(map(sys.getrefcount, live_specs()))",
            Account::PythonBlocks => "allocated_blocks()",
            Account::ContainerItems => "container_items()",
            Account::Malloc => "malloc_bytes()",
            _ => "resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024",
        };
        LeakCount {
            name: grown.account.name().to_owned(),
            code: code.to_owned(),
            per_step: grown.per_step,
        }
    });
    of_holder.into_iter().chain(of_account).collect()
}

/// A script that runs the program's loop, and asserts in its last line that nothing grew.
fn looping(case: &Case, is_bare: bool, count: &LeakCount) -> Option<Script> {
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
    let LeakCount { name, code: count, per_step } = count;
    let allowed = (per_step * half as f64 / 2.0).ceil();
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
