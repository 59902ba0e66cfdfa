//! The `repro.py` of a failing op case.

use shardcheck_model::{Placement, Reduction};
use shardcheck_report::Repro;
use shardcheck_verify::finding::Finding;

use super::case::{Case, Tensor};
use super::runner::{Halt, Runner, Symptom, Wrong};
use crate::target::message::MeshSpec;
use crate::target::script::{Ending, Script, indented};
use crate::target::translate::list;

/// The case's reproducer, if its script fails in fresh processes, and for the finding's reason.
pub fn confirmed(
    runner: &Runner<'_>,
    case: &Case,
    wrong: &Wrong,
    finding: &Finding,
) -> Result<Option<Repro>, Halt> {
    let script = Script {
        mesh: MeshSpec::of_sizes(&case.mesh),
        lines: lines(case, wrong),
        uses_fsdp: false,
        tolerance: (wrong.symptom == Symptom::Value).then(|| tolerance(wrong)),
    };
    let shows = match script.run(runner.interpreter, runner.interrupt)? {
        Ending::Passed => false,
        Ending::Broke => true,
        // Besides the script's own checks, a result of the wrong type or shape may raise as soon as it
        // is gathered.
        Ending::Raised(error) => {
            error.starts_with("AssertionError")
                || matches!(wrong.symptom, Symptom::Parts | Symptom::Type)
                || wrong.is_loud()
        }
    };
    let place = format!("`y = {}`", case.call);
    Ok(shows.then(|| script.repro(finding, Some(place), runner.interpreter)).flatten())
}

/// The script's tolerance, which only has to tell this wrong result from a right one.
fn tolerance(wrong: &Wrong) -> f64 {
    wrong.error / 2.0
}

fn lines(case: &Case, wrong: &Wrong) -> Vec<String> {
    let names = case.tensors.keys().cloned().collect::<Vec<_>>().join(", ");
    let subject = if wrong.is_loud() { "y" } else { &wrong.subject };
    let body = [case.lines(), vec![format!("return {subject}")]].concat().join("\n");
    let mut lines = vec![format!("def compute({names}):\n{}\n", indented(&body))];
    lines.extend(case.tensors.iter().map(|(name, tensor)| format!("{name} = {}", literal(tensor))));
    let each = |spell: &dyn Fn(&String, &Tensor) -> String| {
        let leaf = |(name, tensor): (_, &Tensor)| {
            spell(name, tensor) + if tensor.requires_grad { ".requires_grad_()" } else { "" }
        };
        case.tensors.iter().map(leaf).collect::<Vec<_>>()
    };
    let plain = format!("compute({})", each(&|name, _| format!("{name}.clone()")).join(", "));
    let placed = each(&|name, tensor| distributed(name, tensor, &case.mesh));
    let sharded = match &placed[..] {
        [one] => format!("compute({one})"),
        several => format!("compute(\n{},\n)", indented(&several.join(",\n"))),
    };
    let tolerance = tolerance(wrong);
    lines.extend(match wrong.symptom {
        Symptom::Value => vec![
            format!("expected = {plain}"),
            format!("actual = {sharded}"),
            format!("check_close(actual, expected, tolerance={tolerance:.1e})"),
        ],
        Symptom::Type => vec![
            format!("expected = {plain}"),
            format!("actual = {sharded}"),
            "check_kind(actual, expected)".to_owned(),
        ],
        Symptom::Parts => vec![format!("actual = {sharded}"), "check_parts(actual)".to_owned()],
        Symptom::Replicas => vec![
            "torch.manual_seed(0)".to_owned(),
            format!("for _ in range(32):\n{}", indented(&format!("check_parts({sharded})"))),
        ],
        Symptom::Repeats => vec![
            "torch.manual_seed(0)".to_owned(),
            format!("check_independent([{sharded} for _ in range(32)])"),
        ],
        Symptom::Divergence | Symptom::Death | Symptom::Refusal => vec![sharded],
    });
    lines
}

fn literal(tensor: &Tensor) -> String {
    let mut text = format!("torch.tensor({}", tensor.spelled_values("torch.nan"));
    if tensor.dtype != "float32" {
        text += &format!(", dtype=torch.{}", tensor.dtype);
    }
    text += ", device=device)";
    if tensor.shape.len() != 1 {
        text += &format!(".reshape({})", list(&tensor.shape));
    }
    text
}

fn distributed(name: &str, tensor: &Tensor, mesh: &[usize]) -> String {
    let partials = tensor.at.iter().enumerate().filter_map(|(axis, at)| match at {
        Placement::Partial(reduction) => Some((axis, reduction)),
        _ => None,
    });
    let share = |whole, (axis, reduction): (usize, &Reduction)| {
        let rank = if mesh.len() == 1 {
            "rank".to_owned()
        } else {
            format!("mesh.get_local_rank({axis})")
        };
        format!("share({whole}, \"{}\", {rank}, {})", reduction.name(), mesh[axis])
    };
    let (part, at) = (partials.fold(name.to_owned(), share), list(&tensor.at));
    match part == name {
        _ if tensor.at.is_empty() => format!("{name}.clone()"),
        true => format!("distribute_tensor({name}.clone(), mesh, {at})"),
        false => format!("as_parts({part}, mesh, {at})"),
    }
}
