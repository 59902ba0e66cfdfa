//! `ops` and `upgrade`. `ci/pytorch` installs the versions that these need, and runs them.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::pytorch::{python, torchrun};
use crate::scratch::{Scratch, expect_status};

const JOBS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/jobs");
const NEGATION: &str = r#"call = "torch.neg(a)"
mesh = [2]
[tensors]
a = { dtype = "float32", shape = [3], at = ['Shard(0)'], values = [1.0, 2.0, 3.0] }
"#;

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

/// A Python whose PyTorch has the mistakes of `tests/jobs/odd_rules`.
fn spoiled(scratch: &Scratch, version: &str) -> String {
    let script =
        format!("#!/bin/sh\nPYTHONPATH='{JOBS}/odd_rules' exec '{}' \"$@\"\n", python(version));
    fs::write(scratch.path("spoiled"), script).unwrap();
    assert!(
        Command::new("chmod").arg("+x").arg(scratch.path("spoiled")).status().unwrap().success()
    );
    "./spoiled".to_owned()
}

#[test]
fn bad_usage_and_bad_cases_are_refused_before_pytorch_starts() {
    let scratch = Scratch::with("case.toml", &NEGATION.replace("[3]", "[4]"));
    scratch.run("check --cases 1 --random-only --out native", 0);
    for (line, status, words) in [
        ("ops --python ./missing", 3, "cannot start ./missing"),
        ("ops --case case.toml", 2, "`a` has 3 values, which do not fill [4]"),
        ("ops --case /dev/zero", 2, "more than 1048576 bytes"),
        ("ops --plain", 2, "no --plain"),
        ("ops --recall nowhere", 2, "cannot read nowhere"),
        ("upgrade ./missing ./missing", 3, "cannot start ./missing"),
        ("upgrade a b --python c", 2, "no --python"),
        ("upgrade a b --for native", 2, "native holds no audit"),
    ] {
        let (_, err) = scratch.run(line, status);
        assert!(err.contains(words), "{line}: {err}");
    }
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_planted_mistakes_are_found_shrunk_and_do_not_end_the_sweep() {
    let scratch = Scratch::new();
    let flags = format!("--cases 24 --python {}", spoiled(&scratch, "2_10"));
    let report = scratch.json(&format!("ops square cos tanh sin {flags}"), 1);
    let of_root = |root: &str| {
        let is_it = |it: &&Value| it["root"] == root;
        items(&report["findings"]).iter().find(is_it).unwrap_or_else(|| panic!("{root}: {report}"))
    };
    let (linear, dying) = (of_root("cos"), of_root("tanh"));
    assert_eq!(items(&report["findings"]).len(), 2, "a death on an empty shard is the same death");
    assert_eq!((&linear["ops"], &dying["kind"]), (&json!(["cos"]), &json!("crash")));
    assert!(linear["program"].as_str().unwrap().contains("mesh = [2]\n"), "{linear}");
    assert_eq!((&report["ops"]["tried"], &report["ops"]["checked"]), (&json!(4), &json!(4)));
    let sin = items(&report["ops"]["table"]).iter().find(|row| row["name"] == "sin").unwrap();
    // The backward of `sin` calls the planted `cos`, which raises in two of its three cases.
    assert_eq!(
        (&sin["cells"]["uneven"], &sin["cells"]["gradient"]),
        (&json!("right"), &json!("refused"))
    );
    assert!(scratch.read("shardcheck-out/report.html").contains("href=\"#value-cos\""));

    scratch.assert_replays(linear);
    let script = scratch.path("shardcheck-out/value-cos/repro.py");
    let passes = |python: String| {
        Command::new(scratch.path(&python))
            .arg(&script)
            .current_dir(scratch.path(""))
            .output()
            .unwrap()
            .status
            .success()
    };
    assert!(!passes("spoiled".into()) && passes(python("2_10")));
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_forms_of_one_bug_are_one_finding_that_each_name_excuses() {
    let program = |op| format!("mesh(dp=2)\nx = tensor([1.0], at=[Shard(0)])\ny = {op}(x)\n");
    let scratch = Scratch::with("a.shard", &program("max"));
    fs::write(scratch.path("b.shard"), program("min")).unwrap();
    let run = format!("run a.shard b.shard --target torch --python '{}'", python("2_10"));
    let report = scratch.json(&run, 1);
    let [finding] = items(&report["findings"]) else { panic!("{report}") };
    assert_eq!(
        (&finding["cause"], &finding["root"]),
        (&json!("divergence-max-shard"), &json!("empty_shard"))
    );
    assert_eq!(finding["forms"], json!(["divergence-min-shard"]));
    fs::write(scratch.path("known"), "divergence-min-shard").unwrap();
    scratch.run(&format!("{run} --known known"), 0);
}

#[test]
#[ignore = "needs PyTorch 2.8.0 and 2.16.0; `ci/pytorch all` runs it"]
fn a_case_gives_the_same_however_its_file_was_saved_and_a_refusal_is_no_pass() {
    let scratch =
        Scratch::with("windows.toml", &format!("\u{feff}{}", NEGATION.replace('\n', "\r\n")));
    fs::write(scratch.path("invalid.toml"), NEGATION.replace("(a)", "(a, a)")).unwrap();
    fs::write(scratch.path("refused.toml"), NEGATION.replace("neg(a)", "histc(a)")).unwrap();
    let on = |version| format!("--python '{}'", python(version));
    assert_eq!(scratch.json(&format!("ops --case windows.toml {}", on("2_16")), 0)["programs"], 1);
    assert!(
        scratch
            .run(&format!("ops --case invalid.toml {}", on("2_8")), 2)
            .1
            .contains("plain PyTorch rejects")
    );
    assert_eq!(scratch.json(&format!("ops --case refused.toml {}", on("2_8")), 3)["refused"], 1);
    assert!(
        scratch.run(&format!("ops mseloss {}", on("2_8")), 2).1.contains("nn.functional.mse_loss")
    );
}

#[test]
#[ignore = "needs PyTorch 2.10.0; `ci/pytorch all` runs it"]
fn a_version_against_itself_is_no_regression() {
    let report = Scratch::new().json(&format!("upgrade '{0}' '{0}' --time 3m", python("2_10")), 0);
    for list in ["newly_wrong", "newly_refused", "fixed"] {
        assert_eq!(report["upgrade"][list], json!([]), "{list}");
    }
    assert!(!items(&report["upgrade"]["still_wrong"]).is_empty());
}

#[test]
#[ignore = "needs PyTorch 2.10.0 and 2.16.0; `ci/pytorch all` runs it"]
fn an_upgrade_lists_first_what_touches_the_audited_job() {
    let scratch = Scratch::new();
    let line =
        format!("audit --json --out job -- {} '{JOBS}/divides_by_a_sum.py'", torchrun("2_16", 2));
    let output = scratch.command(&line).output().unwrap();
    let audit: Value = serde_json::from_str(&expect_status(output, 0).0).unwrap();
    assert!(audit["audit"]["warnings"].to_string().contains("number-over-partial"), "{audit}");

    let report = scratch
        .json(&format!("upgrade '{}' '{}' --time 1s --for job", python("2_10"), python("2_16")), 1);
    let (first, fixed) = (&report["upgrade"]["newly_wrong"][0], &report["upgrade"]["fixed"]);
    assert_eq!(
        (&first["catalogued"], &first["touches_job"]),
        (&json!("number-over-partial"), &json!(true))
    );
    assert!(items(fixed).iter().any(|it| it["upstream"] == 181761), "{fixed}");
    let issue =
        scratch.read(&format!("shardcheck-out/{}/issue.md", first["name"].as_str().unwrap()));
    assert!(issue.contains("Last good version: 2.10.0"), "{issue}");
}

#[test]
#[ignore = "needs PyTorch 2.16.0; `ci/pytorch all` runs it"]
fn an_error_that_float64_has_only_at_its_own_precision_is_no_finding() {
    let line = format!("ops --case '{JOBS}/rounding.toml' --python '{}'", python("2_16"));
    assert_eq!(Scratch::new().json(&line, 3)["findings"], json!([]));
}
