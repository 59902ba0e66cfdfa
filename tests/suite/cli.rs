//! The command, as its users meet it.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use shardcheck::Fault;

use crate::scratch::{Scratch, UNEVEN_MEAN, expect_status};

const FSDP_ADAMW: &str = include_str!("../../workloads/fsdp-adamw.shard");

fn growth(report: &Value) -> [f64; 3] {
    ["specs", "spec_references", "heap_bytes"]
        .map(|key| report["growth_per_step"][key].as_f64().unwrap())
}

#[test]
fn check_runs_the_workloads_and_then_random_programs() {
    let scratch = Scratch::with("own.shard", "mesh(dp=2)\nfor i in range(9):\n    x = randn(3)\n");
    let (out, _) = scratch.run("check --cases 100 --workload own.shard", 0);
    for expected in [
        "fsdp-adamw: pass",
        "changing-shapes: pass",
        "transformer: pass",
        "cache entries 1024 of at most 1024",
        "live specs",
        "coverage: ",
        "llama: pass",
        "own.shard: pass",
        "pass: 107 programs checked",
    ] {
        assert!(out.contains(expected), "no {expected:?} in {out}");
    }
    assert_eq!(out.matches("growth per step: none").count(), 7);
    for file in ["report.json", "report.md", "report.html", "junit.xml", "dhat-heap.json"] {
        assert!(scratch.path("shardcheck-out").join(file).is_file(), "no {file}");
    }
}

#[test]
fn a_number_of_cases_gives_the_same_report_with_any_jobs() {
    let scratch = Scratch::new();
    let [one, three] = [1, 3].map(|jobs| {
        let line = format!(
            "check --random-only --cases 2000 --seed 5 --inject kernel-error --jobs {jobs}"
        );
        let mut report = scratch.json(&line, 1);
        report["seconds"].take();
        report
    });
    assert_eq!(one, three);
}

#[test]
fn the_workload_grows_by_nothing_on_three_ranks() {
    // The width changes the time of a step, and nothing that is counted.
    let scratch =
        Scratch::with("three.shard", &FSDP_ADAMW.replace("dp=1", "dp=3").replace("256", "8"));
    let report = scratch.json("leak three.shard --steps 300", 0);
    assert_eq!((&report["verdict"], growth(&report)), (&json!("pass"), [0.0; 3]));
    assert_eq!(report["workloads"][0]["steps"], 300);
    assert_eq!(report["workloads"][0]["steady_state"]["kind"], "recurs");
    assert!(scratch.path("shardcheck-out/dhat-heap.json").is_file());
}

#[test]
fn leaked_specs_are_measured_and_traced_to_a_line() {
    let report = Scratch::new().json("leak fsdp-adamw --steps 2000 --inject scalar-spec-leak", 1);
    assert_eq!((growth(&report)[0], &report["findings"][0]["kind"]), (80.0, &json!("leak")));
    let message = report["findings"][0]["message"].as_str().unwrap();
    assert!(message.contains("allocated at core/src/layout/spec.rs:"), "{message}");
}

#[test]
fn leaked_references_fail_although_the_specs_are_flat() {
    let report =
        Scratch::new().json("leak fsdp-adamw --steps 2000 --inject spec-reference-leak", 1);
    assert_eq!(growth(&report)[..2], [0.0, 80.0]);
}

#[test]
fn a_run_too_short_to_tell_is_extended_or_unchecked() {
    let program = |rows| {
        format!(
            "mesh(dp=2)\nlimits(cache_entries=400)\nfor i in range(5):\n    x = randn([{rows}])\n    y = neg(x)\n"
        )
    };
    let report = Scratch::with("a.shard", &program("i + 1")).json("leak a.shard", 0);
    assert_eq!(report["workloads"][0]["cache_entries"], json!({"live": 400, "bound": 400}));

    let (_, err) = Scratch::with("a.shard", &program("20 - i")).run("leak a.shard", 3);
    assert!(err.contains("still filling") && err.contains("cannot be extended"), "{err}");
}

#[test]
fn bench_gives_a_time_per_step() {
    let report = Scratch::new().json("bench fsdp-foreach-uneven --steps 5", 0);
    assert!(report["step_ms"].as_f64() > Some(0.0));
    assert_eq!(report["timing"]["steps"], 5);
}

#[test]
fn a_bad_program_gets_its_place_and_cause() {
    let scratch = Scratch::with("bad.shard", "mesh(dp=2)\nx = randn([2, 3])\ny = matmul(x, z)\n");
    for command in ["run", "leak", "bench"] {
        let (_, err) = scratch.run(&format!("{command} bad.shard"), 2);
        assert!(err.contains("bad.shard:3:15") && err.contains("`z` is not defined"), "{err}");
    }
    assert_eq!(scratch.json("run bad.shard", 2)["verdict"], "error");
    assert!(scratch.run("run missing.shard", 2).1.contains("fsdp-adamw"));
    scratch.run("check --inject nothing", 2);
    scratch.run("check --time soon", 2);
}

#[test]
fn an_index_out_of_range_is_the_programs_mistake() {
    let program = "mesh(dp=2)\nw = randn([3, 2])\nfor i in range(9):\n    at = full([1], i)\n    y = embedding(at, w)\n";
    let scratch = Scratch::with("index.shard", program);
    for command in ["run", "bench"] {
        assert!(scratch.run(&format!("{command} index.shard"), 2).1.contains("index.shard:5:"));
    }
}

#[test]
fn a_finding_is_shrunk_saved_and_replayed() {
    let scratch = Scratch::with("mean.shard", UNEVEN_MEAN);
    let report = scratch.json("run . --inject mean-by-local-size --out \"it's $HOME\"", 1);
    let finding = &report["findings"][0];
    assert_eq!((&finding["cause"], &finding["statements"]), (&json!("value-mean"), &json!(2)));
    assert_eq!(finding["found_in"], json!(["./mean.shard:4"]));

    let replay = finding["replay"].as_str().unwrap().strip_prefix("shardcheck ").unwrap();
    let (out, _) = scratch.run(replay, 1);
    assert!(out.starts_with("error[value]: y differs from the model"), "{out}");
    scratch.run(&replay.replace("--inject mean-by-local-size", ""), 0);
}

#[test]
fn a_saved_finding_is_never_overwritten() {
    let scratch = Scratch::with("mean.shard", UNEVEN_MEAN);
    let earlier = scratch.path("shardcheck-out/value-mean/program.shard");
    fs::create_dir_all(earlier.parent().unwrap()).unwrap();
    fs::write(&earlier, "mesh(dp=8)\n").unwrap();
    let report = scratch.json("run mean.shard --inject mean-by-local-size", 1);
    assert_eq!(report["findings"][0]["path"], "shardcheck-out/value-mean-2/program.shard");
    assert_eq!(fs::read_to_string(earlier).unwrap(), "mesh(dp=8)\n");
}

#[test]
fn faults_are_listed_one_name_a_line() {
    let names: Vec<_> = Fault::ALL.iter().map(|fault| fault.name()).collect();
    assert_eq!(Scratch::new().run("faults", 0).0.lines().collect::<Vec<_>>(), names);
}

#[test]
fn an_interrupt_keeps_the_findings_so_far() {
    let scratch = Scratch::new();
    let line = "check --random-only --keep-going --time 5m --jobs 1 --inject mean-by-local-size";
    let mut child =
        scratch.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut out, mut text) = (BufReader::new(child.stdout.take().unwrap()), String::new());
    out.read_line(&mut text).unwrap();
    let kill = format!("kill -INT {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    out.read_to_string(&mut text).unwrap();
    let (_, err) = expect_status(child.wait_with_output().unwrap(), 1);
    assert!(err.contains("interrupted") && text.contains("\nfail: "), "{text}{err}");
    assert!(fs::read_dir(scratch.path("shardcheck-out")).unwrap().count() > 0);
}

#[test]
fn the_replay_of_each_command_finds_its_cause_again() {
    let scratch = Scratch::with("mean.shard", UNEVEN_MEAN);
    for line in [
        "check --random-only --cases 5000 --seed 3 --inject nonlinear-on-partial",
        "run mean.shard --inject mean-by-local-size",
        "leak fsdp-adamw --steps 40 --inject scalar-spec-leak",
    ] {
        scratch.assert_replays(&scratch.json(line, 1)["findings"][0]);
    }
}

#[test]
fn an_ill_shaped_forward_on_which_ranks_diverge_is_a_bad_program_and_no_finding() {
    let program = "mesh(dp=2)\nnet = Sequential(Linear(1, 1), Linear(1, 1))\nfully_shard(net, groups=[0])\n\
        x = randint(1, [])\ny = forward(net, x, skip=[0], skip_on=0)\n# shardcheck: ill-shaped\n";
    assert_eq!(
        Scratch::with("a.shard", program).json("run a.shard", 2)["findings"],
        serde_json::json!([])
    );
}
