//! `shardcheck campaign` and `merge`, over a stand-in for the fuzz targets. `ci/fuzz-smoke` runs the
//! real ones.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Stdio;
use std::time::Duration;

use arbitrary::Unstructured;
use rand_core::{Rng, SeedableRng};
use serde_json::{Value, json};
use shardcheck::{Fault, Options, Verifier, generate};

use crate::scratch::Scratch;

const TARGETS: [&str; 6] =
    ["tensor", "training", "looping", "redistribution", "parser", "checkpoint"];
/// No time at all still gives every activity one turn.
const CAMPAIGN: &str = "campaign --fuzzers fuzzers --jobs 8 --time 0s";

/// `mishaps` are the stand-in's files, with the input that each fails on.
fn scratch(mishaps: &[(&str, &[u8])]) -> Scratch {
    let scratch = Scratch::new();
    let fuzzers = scratch.path("fuzzers");
    fs::create_dir(&fuzzers).unwrap();
    let stand_in = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/stand_in_fuzzer.sh");
    TARGETS.iter().for_each(|target| symlink(stand_in, fuzzers.join(target)).unwrap());
    mishaps.iter().for_each(|(name, input)| fs::write(fuzzers.join(name), input).unwrap());
    scratch
}

/// An input of the `tensor` target that shows a mean by local size.
fn wrong_mean() -> Vec<u8> {
    let (mut options, mut generator) = (Options::default(), generate::Options::default());
    (options.fault, generator.kind) = (Some(Fault::MeanByLocalSize), Some(generate::Kind::Tensor));
    let (mut verifier, mut random) =
        (Verifier::new(options), rand_xorshift::XorShiftRng::seed_from_u64(1));
    let mut input = vec![0; 512];
    loop {
        // The first two bytes are the seed.
        random.fill_bytes(&mut input[2..]);
        let outcome = verifier.verify(&generator.program(&mut Unstructured::new(&input[2..])));
        if outcome.finding().is_some_and(|finding| finding.cause == "value-mean") {
            return input;
        }
    }
}

fn with_cause<'a>(report: &'a Value, cause: &str) -> &'a Value {
    let findings = report["findings"].as_array().unwrap();
    let matching: Vec<_> = findings.iter().filter(|finding| finding["cause"] == cause).collect();
    assert_eq!(matching.len(), 1, "{cause} in {findings:#?}");
    matching[0]
}

fn file_names(scratch: &Scratch, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(scratch.path(folder)).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn clean_shards_keep_a_minimal_corpus_and_merge() {
    let scratch = scratch(&[]);
    let [one, two] =
        [1, 2].map(|shard| scratch.json(&format!("{CAMPAIGN} --shard {shard}/2 --out {shard}"), 0));
    for activity in one["campaign"]["activities"].as_array().unwrap() {
        assert!(activity["executions"].as_u64() > Some(0), "{activity}");
    }
    let kept = file_names(&scratch, "1/corpus/tensor");
    assert!(matches!(&kept[..], [name] if name.starts_with("needed-")), "{kept:?}");
    assert_eq!(scratch.json("run 1/programs", 0)["programs"], 4);

    let merged = scratch.json("merge 1 2", 0);
    assert_eq!(
        merged["programs"],
        one["programs"].as_u64().unwrap() + two["programs"].as_u64().unwrap()
    );
    let tensor = &merged["campaign"]["activities"][0];
    assert_eq!(
        (&tensor["executions"], &tensor["corpus"]),
        (&json!(200), &json!(2)),
        "each has its own seeds"
    );
    assert!(scratch.run("merge 1", 3).1.contains("1 of 2 shards gave no report: 2/2"));
    fs::remove_file(scratch.path("2/report.json")).unwrap();
    let partial = scratch.json("merge 1 2", 3);
    assert_eq!(partial["programs"], one["programs"]);
    assert!(partial["problems"][0].as_str().unwrap().contains("2/report.json"), "{partial}");
    assert!(scratch.read("shardcheck-campaign/report.md").contains("2/report.json"));
    assert!(scratch.run("merge 1 1", 2).1.contains("the same shard"));
    assert!(scratch.run("merge shardcheck-out", 2).1.contains("no campaign"));
    scratch.run(&format!("{CAMPAIGN} --shard 3/2"), 2);
}

#[test]
fn a_finding_is_shrunk_and_filed_once_and_replays_after_a_merge() {
    let scratch = scratch(&[("tensor.finding", &wrong_mean())]);
    let report = scratch.json(&format!("{CAMPAIGN} --inject mean-by-local-size --out night"), 1);
    let finding = with_cause(&report, "value-mean");
    assert!(finding["statements"].as_u64() <= Some(3), "{finding}");
    assert!(finding["found_in"].as_array().unwrap().contains(&json!("tensor")), "{finding}");

    fs::rename(scratch.path("night"), scratch.path("moved")).unwrap();
    let merged = scratch.json("merge moved", 1);
    let replay = with_cause(&merged, "value-mean")["replay"].as_str().unwrap();
    scratch.run(replay.strip_prefix("shardcheck ").unwrap(), 1);

    let causes =
        report["findings"].as_array().unwrap().iter().map(|each| each["cause"].as_str().unwrap());
    fs::write(scratch.path("known"), causes.collect::<Vec<_>>().join("\n")).unwrap();
    scratch.run("merge moved --known known", 0);
}

#[test]
fn a_panic_a_timeout_and_a_blow_up_are_findings() {
    let input = wrong_mean();
    let scratch = scratch(&[
        ("tensor.panic", &input),
        ("looping.timeout", &input),
        ("parser.memory", b"\xff("),
    ]);
    fs::write(scratch.path("known"), "crash-timeout").unwrap();
    let report = scratch.json(&format!("{CAMPAIGN} --known known"), 1);
    for (cause, is_known) in [("crash-panic-layout-plan", false), ("crash-timeout", true)] {
        let finding = with_cause(&report, cause);
        assert_eq!(
            (&finding["statements"], &finding["known"]),
            (&json!(1), &json!(is_known)),
            "{finding}"
        );
        assert_eq!(finding["program"], scratch.read(finding["path"].as_str().unwrap()));
    }
    let blow_up = with_cause(&report, "crash-out-of-memory");
    assert_eq!(fs::read(scratch.path(blow_up["path"].as_str().unwrap())).unwrap(), b"\xff(");
    assert_eq!(report["campaign"]["finished"], true);
}

#[test]
fn sanitized_targets_get_only_some_slices() {
    let (plain, sanitized) = (scratch(&[]), scratch(&[]));
    for target in TARGETS {
        fs::write(sanitized.path(&format!("fuzzers/{target}.memory")), "(").unwrap();
    }
    symlink(sanitized.path("fuzzers"), plain.path("sanitized")).unwrap();
    let report = plain.json(&format!("{CAMPAIGN} --sanitized-fuzzers sanitized --seed 1"), 1);
    let found_in = with_cause(&report, "crash-out-of-memory")["found_in"].as_array().unwrap();
    assert!(found_in.len() < TARGETS.len(), "{found_in:?}");
    assert!(plain.run(&format!("{CAMPAIGN} --sanitized-fuzzers none"), 3).1.contains("none/"));
}

#[test]
fn a_target_that_cannot_run_is_no_pass() {
    let scratch = scratch(&[("parser.broken", b"")]);
    assert!(scratch.run(CAMPAIGN, 3).1.contains("no such symbol"));
    fs::remove_file(scratch.path("fuzzers/parser")).unwrap();
    assert!(scratch.run(CAMPAIGN, 3).1.contains("ci/campaign builds"));
}

#[test]
fn a_target_that_executes_nothing_is_no_pass() {
    assert!(scratch(&[("tensor.idle", b"")]).run(CAMPAIGN, 3).1.contains("tensor ran nothing"));
}

#[test]
fn a_new_campaign_keeps_the_findings_and_the_report_of_a_finished_one_and_the_users_files() {
    let scratch = scratch(&[("parser.panic", b"(")]);
    fs::create_dir_all(scratch.path("shardcheck-campaign/work/mine")).unwrap();
    fs::write(scratch.path("shardcheck-campaign/lock"), "mine").unwrap();
    fs::create_dir_all(scratch.path("shardcheck-campaign/corpus/tensor")).unwrap();
    fs::write(scratch.path("shardcheck-campaign/corpus/tensor/my-seed"), "mine").unwrap();
    let first = scratch.json(CAMPAIGN, 1);
    assert_eq!(scratch.read("shardcheck-campaign/corpus/tensor/my-seed"), "mine");
    fs::remove_file(scratch.path("fuzzers/parser.panic")).unwrap();
    let second = scratch.json(CAMPAIGN, 1);
    let finding = &second["findings"][0];
    assert_eq!(
        (&finding["path"], &finding["found_in"]),
        (&first["findings"][0]["path"], &json!(["replay"]))
    );
    let kept: Value =
        serde_json::from_str(&scratch.read("shardcheck-campaign/finished/1/report.json")).unwrap();
    assert_eq!((&kept["programs"], &kept["findings"]), (&first["programs"], &first["findings"]));
    assert_eq!(file_names(&scratch, "shardcheck-campaign/work"), ["mine"]);
    assert_eq!(scratch.read("shardcheck-campaign/lock"), "mine");
}

#[test]
fn a_killed_campaign_goes_on_with_all_that_it_had() {
    let scratch = scratch(&[("parser.panic", b"(")]);
    let mut command = scratch.command("campaign --fuzzers fuzzers --jobs 8 --time 1h --seed 7");
    let mut first = command.stdout(Stdio::null()).spawn().unwrap();
    let before = loop {
        assert_eq!(first.try_wait().unwrap(), None);
        let bytes = fs::read(scratch.path("shardcheck-campaign/report.json")).unwrap_or_default();
        let report: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let has_fuzzed = report["campaign"]["activities"][0]["executions"].as_u64() > Some(0);
        if has_fuzzed && report["findings"][0].is_object() {
            break report;
        }
        std::thread::sleep(Duration::from_millis(20));
    };
    let busy = scratch.command(CAMPAIGN).output().unwrap();
    first.kill().unwrap();
    first.wait().unwrap();
    assert!(String::from_utf8_lossy(&busy.stderr).contains("another campaign is running"));
    assert!(scratch.run(&format!("{CAMPAIGN} --shard 1/2"), 2).1.contains("unfinished campaign"));

    fs::remove_file(scratch.path("fuzzers/parser.panic")).unwrap();
    let after = scratch.json(CAMPAIGN, 1);
    assert_eq!(after["findings"][0]["path"], before["findings"][0]["path"]);
    let campaign = &after["campaign"];
    assert_eq!(
        (&campaign["resumed"], &campaign["seed"], &after["problems"]),
        (&json!(1), &json!(7), &json!([]))
    );
    let executions = |report: &Value| report["campaign"]["activities"][0]["executions"].as_u64();
    assert!(executions(&after) >= executions(&before));
    assert!(!scratch.path("shardcheck-campaign/suspects").exists());
}

#[test]
fn one_mistake_is_one_group_of_new_findings_which_later_campaigns_follow() {
    let scratch = Scratch::new();
    let night = "campaign --jobs 2 --seed 1 --commit";
    scratch.run(&format!("{night} aaa111 --time 0s"), 0);
    let faulty = format!("{night} bbb222 --inject mean-by-local-size");
    let second = scratch.json(&format!("{faulty} --time 2s"), 1);
    let findings = second["findings"].as_array().unwrap();
    let causes: Vec<_> = findings.iter().map(|finding| &finding["cause"]).collect();
    assert_eq!(second["campaign"]["groups"], json!([causes]));
    let hits: u64 = findings.iter().map(|finding| finding["hits"].as_u64().unwrap()).sum();
    assert_eq!((causes[0], &json!(hits)), (&json!("value-mean"), &second["random"]["failed"]));
    let page = scratch.read("shardcheck-campaign/report.md");
    assert!(page.contains("in 1 group, led by `value-mean`"), "{page}");
    assert!(page.contains("commit `bbb222`.") && page.contains("commit `aaa111`: "), "{page}");

    // The findings are replayed even in a folder that has moved, however short the search.
    fs::rename(scratch.path("shardcheck-campaign"), scratch.path("moved")).unwrap();
    let (out, _) = scratch.run(&format!("{faulty} --time 0s --out moved"), 1);
    assert!(out.contains(&format!("{} still there, 0 not seen again.", causes.len())), "{out}");
    let (out, _) = scratch.run(&format!("{night} ccc333 --time 0s --out moved"), 0);
    assert!(out.contains("0 new, 0 still there") && out.contains("value-mean"), "{out}");
}

#[test]
fn a_finding_that_cannot_be_replayed_still_fails_the_next_campaign() {
    let scratch = scratch(&[("parser.panic", b"(")]);
    scratch.run(CAMPAIGN, 1);
    let (out, _) = scratch.run("campaign --time 0s", 1);
    assert!(out.contains("crash-panic-layout-plan: not replayed"), "{out}");
}
