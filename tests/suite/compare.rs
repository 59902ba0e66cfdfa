//! `shardcheck compare`.

use std::fs;

use serde_json::{Value, json};

use crate::reports::{MARKUP, TRAINING, assert_is_plain};
use crate::scratch::{Scratch, UNEVEN_MEAN};

/// A folder with the report of a clean run in `base`.
fn measured() -> (Scratch, Value) {
    let scratch = Scratch::with("train.shard", TRAINING);
    let report = scratch.json("leak train.shard --out base", 0);
    (scratch, report)
}

#[track_caller]
fn against(scratch: &Scratch, head: &Value, flags: &str, status: i32) -> String {
    fs::write(scratch.path("head.json"), head.to_string()).unwrap();
    let (page, _) = scratch.run(&format!("compare base head.json {flags}"), status);
    assert_is_plain(&page);
    page
}

#[test]
fn the_same_build_shows_no_change() {
    let (scratch, base) = measured();
    assert_eq!(scratch.json("leak train.shard --out again", 0)["workloads"], base["workloads"]);
    let (page, _) = scratch.run("compare base again", 0);
    assert!(page.starts_with("## shardcheck: no change") && !page.contains('→'), "{page}");
}

#[test]
fn new_growth_fails_and_points_at_its_line() {
    let (scratch, _) = measured();
    scratch.run("leak train.shard --out head --inject scalar-spec-leak", 1);
    let (page, _) = scratch.run("compare base head", 1);
    assert!(page.contains("`train.shard` grows by 4 specs"), "{page}");
    assert!(page.contains("per step allocated at `core/src/layout/spec.rs:"), "{page}");
    assert_eq!(scratch.json("compare base head", 1)["findings"][0]["cause"], "leak-specs");

    scratch.run("compare head head", 0);
    assert!(scratch.run("compare head base", 0).0.contains("`leak-specs` is no longer found"));
}

#[test]
fn a_peak_fails_beyond_the_threshold_and_is_explained() {
    let (scratch, mut head) = measured();
    let workload = &mut head["workloads"][0];
    let rise = workload["peak_heap_bytes"].as_u64().unwrap() / 5;
    for pointer in ["/peak_heap_bytes", "/heap_sites/0/peak_bytes"] {
        let bytes = workload.pointer_mut(pointer).unwrap();
        *bytes = json!(bytes.as_u64().unwrap() + rise);
    }
    // Lines move from one commit to the next, which explains nothing.
    for site in workload["heap_sites"].as_array_mut().unwrap() {
        site["location"] = json!(site["location"].as_str().unwrap().replace(':', ":1"));
    }
    let page = against(&scratch, &head, "", 1);
    assert!(page.contains("20.0% higher"), "{page}");
    assert_eq!(page.matches("at the peak, at `").count(), 1, "{page}");
    assert!(against(&scratch, &head, "--max-peak-rise 25", 0).contains("no regression"));
    scratch.run("compare base base --max-peak-rise=-1", 2);

    let page = against(&scratch, &head, "--max-peak-rise train.shard=25", 0);
    assert!(page.contains("20.0% higher, which was accepted"), "{page}");
    let page = against(&scratch, &head, "--max-peak-rise other=25", 1);
    assert!(page.contains("`other`, which is no workload"), "{page}");
    against(&scratch, &head, "--max-peak-rise train.shard=15 --max-peak-rise 25", 1);
}

#[test]
fn every_injected_fault_of_memory_is_a_regression_that_leads_with_its_reason() {
    // The workload that shows each fault, words of the first regression, and what names its place: a file
    // among the sites or, for a count that allocates nothing, the statement.
    let faults = [
        ("fsdp-adamw", "scalar-spec-leak", "grows by", "layout/spec.rs"),
        ("fsdp-adamw", "spec-reference-leak", "grows by 80 references", "`step(opt)`"),
        ("annealed-metric", "scalar-key-leak", "1 cache entry", "dispatch/"),
        ("changing-shapes", "unbounded-cache", "1 cache entry", "dispatch/"),
        ("annealed-metric", "autograd-cycle", "autograd nodes", "autograd/record.rs"),
        ("transformer", "forward-list-leak", "more buffers in use", "fsdp/"),
        ("transformer", "slow-heap-leak", "heap bytes per step", "dispatch/mod.rs"),
        ("transformer", "event-leak", "events", "forward(net, prompt)`"),
        ("transformer", "unretired-collective", "collectives", "forward(net, prompt)`"),
        ("transformer", "gathered-not-released", "more buffers in use", "fsdp/"),
        ("llama", "unbounded-pool", "more pooled buffers", "the buffer pool"),
        ("llama", "recompute-keeps-graph", "more autograd nodes", "nn/recompute.rs"),
    ];
    let (scratch, mut missed) = (Scratch::new(), Vec::new());
    for (workload, fault, reason, file) in faults {
        if !scratch.path(workload).exists() {
            scratch.run(&format!("leak {workload} --out {workload}/base"), 0);
        }
        scratch.run(&format!("leak {workload} --out {fault} --inject {fault}"), 1);
        let (page, _) = scratch.run(&format!("compare {workload}/base {fault}"), 1);
        let first = page.lines().find(|line| line.contains("**Regression:**")).unwrap();
        let sites = page.split("###").next().unwrap();
        let is_right = first.contains(reason) && !sites.contains("`>") && sites.contains(file);
        missed.extend((!is_right).then(|| format!("{fault}:\n{page}")));
    }
    assert!(missed.is_empty(), "{}", missed.join("\n\n"));
}

#[test]
fn check_refuses_a_bad_workload_before_it_measures_any() {
    let scratch = Scratch::with("bad.shard", "mesh(dp=2)\ny = neg(x)\n");
    let (out, err) = scratch.run("check --workloads-only --workload bad.shard", 2);
    assert!(err.contains("`x` is not defined") && !out.contains("fsdp-adamw"), "{out}{err}");
}

#[test]
fn a_bound_that_follows_the_shapes_does_not_depend_on_the_length_of_the_run() {
    let program =
        "mesh(dp=1)\nlimits(pool_buffers=2)\nfor i in range(9):\n    x = randn([i + 1])\n";
    let scratch = Scratch::with("grows.shard", program);
    let [short, long] =
        [300, 900].map(|steps| scratch.json(&format!("leak grows.shard --steps {steps}"), 0));
    assert_eq!(short["workloads"][0]["bounds"], long["workloads"][0]["bounds"]);
}

#[test]
fn an_altered_workload_or_bound_is_flagged() {
    let (scratch, mut head) = measured();
    head["workloads"][0]["bounds"]["specs"] = json!(999_999);
    assert!(against(&scratch, &head, "", 0).contains("bound on `specs` altered by this change"));

    fs::write(scratch.path("train.shard"), TRAINING.replace('5', "500")).unwrap();
    let wider = scratch.json("leak train.shard --out head", 0);
    assert!(against(&scratch, &wider, "", 0).contains("`train.shard` was altered by this change"));
}

#[test]
fn a_workload_on_one_side_only_is_listed_and_the_page_fits_a_comment() {
    let (scratch, mut head) = measured();
    let workload = head["workloads"][0].clone();
    let renamed = |number| {
        let mut copy = workload.clone();
        copy["name"] = json!(format!("{number} {MARKUP}"));
        (copy["series"]["ranks"], copy["heap_sites"]) = (json!([]), json!([]));
        copy
    };
    head["workloads"] = json!([renamed(0)]);
    let page = against(&scratch, &head, "", 0);
    assert!(page.contains("`train.shard` was removed") && page.contains(" is new."), "{page}");

    head["workloads"] = (0..1000).map(renamed).collect();
    let page = against(&scratch, &head, "", 0);
    assert!(page.len() < 65_536 && page.contains("does not fit"));
}

#[test]
fn an_incomplete_or_unreadable_report_is_no_pass() {
    let (scratch, mut head) = measured();
    head["problems"] = json!(["``` \n<b>interrupted</b>"]);
    against(&scratch, &head, "", 3);
    head["version"] = json!(2);
    fs::write(scratch.path("head.json"), head.to_string()).unwrap();
    assert!(scratch.run("compare base head.json", 2).1.contains("version 2"));
    assert!(scratch.run("compare base train.shard", 2).1.contains("not a report"));
    assert!(scratch.run("compare missing base", 2).1.contains("missing"));
}

#[test]
fn a_regression_counts_once_and_gets_a_page_that_replaces_no_report() {
    let (scratch, _) = measured();
    scratch.run("leak train.shard --out head --inject scalar-spec-leak", 1);
    let before = scratch.read("head/report.html");
    for (out, page) in [("new", "new/report.html"), ("head", "head/comparison.html")] {
        scratch.run(&format!("compare base head --out {out}"), 1);
        let page = scratch.read(page);
        assert!(
            page.contains("<code>train.shard</code> grows") && !page.contains("is a new finding"),
            "{page}"
        );
    }
    assert_eq!(scratch.read("head/report.html"), before);

    fs::write(scratch.path("mean.shard"), UNEVEN_MEAN).unwrap();
    scratch.run("run mean.shard --out right", 0);
    scratch.run("run mean.shard --out wrong --inject mean-by-local-size", 1);
    let regressions = scratch.json("compare right wrong", 1)["regressions"].take();
    assert_eq!(regressions, json!(["`value-mean` is a new finding."]));
}
