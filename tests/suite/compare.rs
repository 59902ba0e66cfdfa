//! `shardcheck compare`.

use std::fs;

use serde_json::{Value, json};

use crate::desk::Desk;
use crate::reports::{MARKUP, TRAINING, assert_is_plain};

/// A desk with the report of a clean run in `base`.
fn measured() -> (Desk, Value) {
    let desk = Desk::with("train.shard", TRAINING);
    let report = desk.json("leak train.shard --out base", 0);
    (desk, report)
}

#[track_caller]
fn against(desk: &Desk, head: &Value, flags: &str, status: i32) -> String {
    fs::write(desk.path("head.json"), head.to_string()).unwrap();
    let (page, _) = desk.run(&format!("compare base head.json {flags}"), status);
    assert_is_plain(&page);
    page
}

#[test]
fn the_same_build_shows_no_change() {
    let (desk, base) = measured();
    assert_eq!(desk.json("leak train.shard --out again", 0)["workloads"], base["workloads"]);
    let (page, _) = desk.run("compare base again", 0);
    assert!(page.starts_with("## shardcheck: no change") && !page.contains('→'), "{page}");
}

#[test]
fn new_growth_fails_and_points_at_its_line() {
    let (desk, _) = measured();
    desk.run("leak train.shard --out head --inject scalar-spec-leak", 1);
    let (page, _) = desk.run("compare base head", 1);
    assert!(page.contains("`train.shard` grows by 4 specs"), "{page}");
    assert!(page.contains("per step allocated at `core/src/layout/spec.rs:"), "{page}");
    assert_eq!(desk.json("compare base head", 1)["findings"][0]["cause"], "leak-specs");

    desk.run("compare head head", 0);
    assert!(desk.run("compare head base", 0).0.contains("`leak-specs` is no longer found"));
}

#[test]
fn a_peak_fails_beyond_the_threshold_and_is_explained() {
    let (desk, mut head) = measured();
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
    let page = against(&desk, &head, "", 1);
    assert!(page.contains("20.0% higher"), "{page}");
    assert_eq!(page.matches("at the peak, at `").count(), 1, "{page}");
    assert!(against(&desk, &head, "--max-peak-rise 25", 0).contains("no regression"));
    desk.run("compare base base --max-peak-rise=-1", 2);
}

#[test]
fn a_bound_that_follows_the_shapes_does_not_depend_on_the_length_of_the_run() {
    let program =
        "mesh(dp=1)\nlimits(pool_buffers=2)\nfor i in range(9):\n    x = randn([i + 1])\n";
    let desk = Desk::with("grows.shard", program);
    let [short, long] =
        [300, 900].map(|steps| desk.json(&format!("leak grows.shard --steps {steps}"), 0));
    assert_eq!(short["workloads"][0]["bounds"], long["workloads"][0]["bounds"]);
}

#[test]
fn an_altered_workload_or_bound_is_flagged() {
    let (desk, mut head) = measured();
    head["workloads"][0]["bounds"]["specs"] = json!(999_999);
    assert!(against(&desk, &head, "", 0).contains("bound on `specs` altered by this change"));

    fs::write(desk.path("train.shard"), TRAINING.replace('5', "500")).unwrap();
    let wider = desk.json("leak train.shard --out head", 0);
    assert!(against(&desk, &wider, "", 0).contains("`train.shard` was altered by this change"));
}

#[test]
fn a_workload_on_one_side_only_is_listed_and_the_page_fits_a_comment() {
    let (desk, mut head) = measured();
    let workload = head["workloads"][0].clone();
    let renamed = |number| {
        let mut copy = workload.clone();
        copy["name"] = json!(format!("{number} {MARKUP}"));
        (copy["series"]["ranks"], copy["heap_sites"]) = (json!([]), json!([]));
        copy
    };
    head["workloads"] = json!([renamed(0)]);
    let page = against(&desk, &head, "", 0);
    assert!(page.contains("`train.shard` was removed") && page.contains(" is new."), "{page}");

    head["workloads"] = (0..1000).map(renamed).collect();
    let page = against(&desk, &head, "", 0);
    assert!(page.len() < 65_536 && page.contains("does not fit"));
}

#[test]
fn an_incomplete_or_unreadable_report_is_no_pass() {
    let (desk, mut head) = measured();
    head["problems"] = json!(["``` \n<b>interrupted</b>"]);
    against(&desk, &head, "", 3);
    head["version"] = json!(2);
    fs::write(desk.path("head.json"), head.to_string()).unwrap();
    assert!(desk.run("compare base head.json", 2).1.contains("version 2"));
    assert!(desk.run("compare base train.shard", 2).1.contains("not a report"));
    assert!(desk.run("compare missing base", 2).1.contains("missing"));
}
