//! A typed program means what Python makes of it, or is refused. `tests/python_meaning/snippets.py` writes the
//! programs and runs them.

use std::process::Command;

use serde::Deserialize;
use shardcheck_model::{Allowances, DType, Dense, Evaluator, Op, Program, Subject};

#[derive(Deserialize)]
struct Snippet {
    text: String,
    raises: Option<String>,
    #[serde(default)]
    observations: Vec<Observation>,
}

#[derive(Deserialize)]
struct Observation {
    line: String,
    shape: Vec<usize>,
    dtype: String,
    values: Vec<String>,
}

/// The model after the program, or `None` if the program is refused or one of its assertions fails.
fn evaluated(text: &str) -> Option<Evaluator> {
    let program = Program::parse(text).ok()?;
    let (mut model, mut allowances) = (Evaluator::new(&program.mesh), Allowances::default());
    allowances.either_slope_at_clamp_bound = true;
    model.allow(allowances);
    for instruction in program.instructions(0) {
        let instruction = instruction.ok()?;
        model.apply(&instruction).ok()?;
        if instruction.op == Op::Expect {
            model.expect(&instruction).ok()?;
        }
    }
    Some(model)
}

/// How our `out` differs from Python's, if it does.
fn difference(mut model: Evaluator, seen: &Observation) -> Option<String> {
    let Some(dtype) = DType::ALL.into_iter().find(|dtype| dtype.name() == seen.dtype) else {
        return Some(format!("it is {} in Python", seen.dtype));
    };
    let values = seen.values.iter().map(|value| value.parse().unwrap()).collect();
    let dense = Dense { shape: seen.shape.clone(), dtype, values };
    model
        .compare(&Subject::Tensor("out".into()), Some(&dense.into()))
        .err()
        .map(|it| it.to_string())
}

fn assert_no_difference(seed: u64, count: usize) {
    let python = std::env::var("TORCH_2_16_PYTHON").expect("TORCH_2_16_PYTHON is not set");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python_meaning/snippets.py");
    let output = Command::new(python)
        .args([script, &seed.to_string(), &count.to_string()])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let (mut differences, mut accepted, mut compared, mut raising) = (Vec::new(), 0, 0, 0);
    for line in String::from_utf8(output.stdout).unwrap().lines() {
        let Snippet { text, raises, observations } = serde_json::from_str(line).unwrap();
        let shown = text.split_once("(2,))\n").unwrap().1;
        raising += usize::from(raises.is_some());
        if evaluated(&text).is_none() {
            continue;
        }
        accepted += 1;
        differences.extend(raises.map(|error| format!("{shown}=> Python raises {error}")));
        let differs = |seen: &Observation| {
            let model = evaluated(&format!("{text}{}\n", seen.line))?;
            compared += 1;
            difference(model, seen).map(|how| format!("{shown}{}\n=> {how}", seen.line))
        };
        differences.extend(observations.iter().find_map(differs));
    }
    println!(
        "{count} snippets: Python raises on {raising}, we accept {accepted}, and {compared} values are compared"
    );
    differences.sort_by_key(String::len);
    assert!(
        differences.is_empty(),
        "{} differ:\n\n{}",
        differences.len(),
        differences.join("\n\n")
    );
    assert!(accepted * 2 > count && compared > 3 * count, "too many are refused to tell");
}

#[test]
#[ignore = "needs PyTorch 2.16: run ci/pytorch"]
fn newest_typed_snippets_mean_what_python_makes_of_them() {
    assert_no_difference(1, 10_000);
}

#[test]
#[ignore = "needs PyTorch 2.16: run ci/pytorch all"]
fn more_typed_snippets_do_too() {
    assert_no_difference(2, 50_000);
}
