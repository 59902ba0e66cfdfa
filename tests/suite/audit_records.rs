//! The judges of `audit` and `compare`, on stored records of real runs. These tests need no Python.
//!
//! `tests/data/audit-judges/record.py` has the job behind each folder, and records them again.

use std::fs;

use serde_json::Value;

use crate::false_passes::copy;
use crate::scratch::Scratch;
use crate::user_files::files_under;

/// A scratch folder with a copy of each of these runs.
fn with_runs(names: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    for name in names {
        copy(&scratch, &format!("audit-judges/{name}"), name);
    }
    scratch
}

#[track_caller]
fn merge(name: &str, status: i32) -> Value {
    with_runs(&[name]).json(&format!("merge {name}"), status)
}

#[track_caller]
fn compare(first: &str, second: &str, status: i32) -> Value {
    with_runs(&[first, second]).json(&format!("compare {first} {second}"), status)
}

/// The numbers of tensors that agree, differ and were not compared in one check.
#[track_caller]
fn tally(report: &Value, check: &str) -> [u64; 3] {
    let mut tallies = report["audit"]["checks"].as_array().unwrap().iter();
    let tally = tallies.find(|tally| tally["check"] == check).expect(check);
    ["agree", "differ", "not_compared"].map(|key| tally[key].as_u64().unwrap())
}

/// Asserts that the check compared some tensors, skipped none, and found no difference.
#[track_caller]
fn assert_agrees(report: &Value, check: &str) {
    let [agree, differ, not_compared] = tally(report, check);
    assert!(agree > 0 && differ + not_compared == 0, "{check}: {}", report["audit"]["checks"]);
}

#[track_caller]
fn assert_only_finding(report: &Value, cause: &str, step: u64, words: &str) {
    let [finding] = &report["findings"].as_array().unwrap()[..] else { panic!("{report:#}") };
    assert_eq!((&finding["cause"], &finding["step"]), (&cause.into(), &step.into()));
    assert!(finding["message"].as_str().unwrap().contains(words), "{finding:#}");
}

/// Replaces text in the files of a run. The files must not become shorter, which is a problem itself.
fn edit(scratch: &Scratch, name: &str, from: &str, to: &str) {
    for file in files_under(&scratch.path(name)) {
        fs::write(&file, fs::read_to_string(&file).unwrap().replace(from, to)).unwrap();
    }
}

#[test]
fn right_jobs_pass_with_every_tensor_compared() {
    for (name, steps) in [("one-process", 2), ("fsdp", 2), ("tp", 1), ("clipped", 1)] {
        let report = merge(name, 0);
        assert_eq!(report["programs"], steps, "{name}");
        assert_eq!(tally(&report, "gradients"), [4 * steps, 0, 0], "{name}");
        assert_agrees(&report, "updates");
    }
    assert_agrees(&merge("tp", 0), "outputs");
}

#[test]
fn a_partial_output_names_its_module_and_keeps_gradients_from_being_compared() {
    let report = merge("tp-output-left-partial", 1);
    assert_only_finding(&report, "value-output-head", 1, "an all-reduce is missing");
    assert_eq!(tally(&report, "gradients"), [0, 0, 4]);
}

#[test]
fn only_the_wrong_gradient_is_reported() {
    let report = merge("tp-unreduced", 1);
    let cause = "gradient-unreduced-activation.weight";
    assert_only_finding(&report, cause, 1, "an all-reduce is missing");
    assert_agrees(&report, "outputs");
    assert_eq!(tally(&report, "gradients"), [3, 1, 0]);
}

#[test]
fn each_mistake_in_gradients_gets_its_pattern() {
    for (name, pattern, step, words) in [
        ("ddp-bypassed", "not-averaged", 1, "nothing averages them"),
        ("ddp-hook-sums", "factor", 1, "2 times the right value"),
        ("never-cleared", "not-cleared", 2, "`zero_grad()` was not called"),
        ("cleared-before-step", "missing", 1, "no gradient there"),
    ] {
        let cause = format!("gradient-{pattern}-embed.weight");
        assert_only_finding(&merge(name, 1), &cause, step, words);
    }
}

#[test]
fn clipping_must_use_the_norm_of_the_full_gradients() {
    assert_agrees(&merge("clipped", 0), "clipping");
    let report = merge("clipped-by-local-norm", 1);
    assert_only_finding(&report, "gradient-clipping", 1, "the norm of its own shards");
    assert_agrees(&report, "gradients");
}

#[test]
fn an_update_that_depends_on_the_sharding_is_found() {
    let report = merge("update-by-shard", 1);
    assert_only_finding(&report, "value-update-embed.weight", 1, "Normalized updates");
    assert_agrees(&report, "gradients");
}

#[test]
fn replicas_must_have_the_same_weights_and_optimizer_settings() {
    assert_agrees(&merge("tp", 0), "replicas");
    let report = merge("scheduled-on-rank-zero", 1);
    assert_only_finding(&report, "divergence-settings-lr", 2, "0.25 on rank 0 and 0.5 on rank 1");

    let scratch = Scratch::new();
    copy(&scratch, "audit-seeds-differ", "seeds");
    let report = scratch.json("merge seeds", 1);
    let cause = report["findings"][0]["cause"].as_str().unwrap();
    assert!(cause.starts_with("divergence-weights-"), "{cause}");
}

#[test]
fn records_that_lack_steps_or_ranks_are_unchecked() {
    for (from, to, words) in [
        (r#""steps": 2"#, r#""steps": 3"#, "the job ended after 2 steps, and 3 were to be audited"),
        (r#""ranks":2"#, r#""ranks":4"#, "the job has 4 ranks"),
        (r#""rank":1"#, r#""rank":0"#, "several processes trained as rank 0"),
        (r#""ran_out_of_memory": false"#, r#""ran_out_of_memory": true"#, "memory ran out on node"),
    ] {
        let scratch = with_runs(&["fsdp"]);
        edit(&scratch, "fsdp", from, to);
        let problems = scratch.json("merge fsdp", 3)["problems"].to_string();
        assert!(problems.contains(words), "{problems}");
    }
}

#[test]
fn a_divided_forward_without_a_twin_says_first_what_is_right() {
    let problem = merge("without-twin", 3)["problems"][0].as_str().unwrap().to_owned();
    assert!(problem.starts_with("the gradients, updates and replicas are right, but"), "{problem}");
    assert!(
        problem.contains("--twin MODULE:FUNCTION") && problem.contains("--no-twin"),
        "{problem}"
    );
}

#[test]
fn a_wrong_backward_leads_to_its_modules_and_its_line() {
    let scratch = with_runs(&["activation-scaled"]);
    let report = scratch.json("merge activation-scaled", 1);
    assert_only_finding(
        &report,
        "gradient-differs-activation.weight",
        1,
        "wrong at the output of activation",
    );
    assert_eq!(tally(&report, "gradients"), [1, 3, 0]);
    let (out, _) = scratch.run("merge activation-scaled", 1);
    for words in [
        "--> tests/data/audit-judges/record.py:",
        "1.1 * gradient",
        "^ the gradient hook multiplies",
    ] {
        assert!(out.contains(words), "{out}");
    }
    let page = scratch.read("shardcheck-out/report.html");
    assert!(page.contains("The error along the layers") && page.contains("<mark>x.register_hook("));
}

#[test]
fn source_lines_stay_text_in_the_page() {
    let scratch = with_runs(&["activation-scaled"]);
    edit(&scratch, "activation-scaled", "1.1 * gradient", "<script>1.1 * gradient");
    scratch.run("merge activation-scaled", 1);
    assert!(scratch.read("shardcheck-out/report.html").contains("&lt;script&gt;1.1"));
}

#[test]
fn mistakes_in_the_weights_of_the_loss_are_told_from_a_coefficient() {
    for (name, words) in [
        ("mean-of-means", "0.0147 to 0.0278, where one batch on one device gives each 0.0192"),
        ("undivided", "add up to 2 and not to 1"),
        ("divided-twice", "add up to 0.5 and not to 1"),
    ] {
        assert_only_finding(&merge(name, 1), &format!("gradient-loss-{name}"), 1, words);
    }
    let batches = merge("halved", 0)["audit"]["loss"]["micro_batches"].as_array().unwrap().clone();
    assert_eq!(batches.len(), 4);
    assert!(
        batches.iter().all(|each| each["count"] == 20.0 && each["weight"] == 0.125),
        "{batches:?}"
    );
}

#[test]
fn a_clipper_written_by_hand_must_compute_the_whole_norm() {
    assert_agrees(&merge("clipped-by-hand", 0), "clipping");
    let report = merge("clipped-without-a-shard", 1);
    assert_only_finding(&report, "gradient-clipping", 1, "never computed that number");
    assert_agrees(&report, "gradients");
}

#[test]
fn records_of_version_1_keep_their_verdicts_and_compare_with_new_ones() {
    let scratch = with_runs(&["fsdp", "other-learning-rate"]);
    for name in ["fsdp", "tp-unreduced", "ddp-hook-sums", "clipped-by-local-norm"] {
        copy(&scratch, &format!("audit-judges-v1/{name}"), &format!("old-{name}"));
    }
    assert_eq!(tally(&scratch.json("merge old-fsdp", 0), "gradients"), [8, 0, 0]);
    for (name, cause) in [
        ("tp-unreduced", "gradient-unreduced-activation.weight"),
        ("ddp-hook-sums", "gradient-factor-embed.weight"),
        ("clipped-by-local-norm", "gradient-clipping"),
    ] {
        assert_only_finding(&scratch.json(&format!("merge old-{name}"), 1), cause, 1, "");
    }
    assert_eq!(tally(&scratch.json("compare old-fsdp fsdp", 0), "gradients"), [8, 0, 0]);
    scratch.json("compare old-fsdp other-learning-rate", 1);
}

#[test]
fn runs_that_differ_only_in_their_sharding_compare_equal() {
    for (sharded, steps) in [("fsdp", 2), ("tp", 1)] {
        let report = compare("one-process", sharded, 0);
        assert_eq!(tally(&report, "gradients"), [4 * steps, 0, 0], "{sharded}");
        assert_agrees(&report, "weights");
    }
}

#[test]
fn compare_finds_differences_between_runs_that_each_pass_their_audit() {
    for (other, cause, words) in [
        ("loss-doubled", "gradient-runs-embed.weight", "the second run has 2 times"),
        ("other-learning-rate", "value-settings-lr", "0.5 in the first run and 0.25 in the second"),
    ] {
        merge(other, 0);
        assert_only_finding(&compare("one-process", other, 1), cause, 1, words);
    }
}
