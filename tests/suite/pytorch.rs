//! `--target torch`. `ci/pytorch` installs the versions that these need, and runs them.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use serde_json::{Value, json};
use shardcheck::{Extras, Options, TargetKind, Torch, Verifier};
use shardcheck_model::Program;

use crate::catalogue;
use crate::scratch::{Scratch, expect_status};

const REGRESSIONS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/regressions");

/// The Python that has this version, such as `2_10`.
pub fn python(version: &str) -> String {
    env::var(format!("TORCH_{version}_PYTHON")).expect("ci/pytorch sets it")
}

/// The start of a command line that runs a script on this many ranks.
pub fn torchrun(version: &str, ranks: usize) -> String {
    let flags = format!("--standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}");
    format!("env GLOO_SOCKET_IFNAME=lo '{}' -m torch.distributed.run {flags}", python(version))
}

fn on(version: &str) -> String {
    format!("--target torch --python '{}'", python(version))
}

/// The processes whose command line or environment has this text.
pub fn processes_with(text: &str) -> usize {
    let has = |entry: &fs::DirEntry| {
        let files = ["cmdline", "environ"].map(|file| fs::read(entry.path().join(file)));
        files.iter().flatten().any(|bytes| String::from_utf8_lossy(bytes).contains(text))
    };
    fs::read_dir("/proc").unwrap().flatten().filter(has).count()
}

#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(600), "it never came about");
        thread::sleep(Duration::from_millis(100));
    }
}

#[test]
fn a_python_without_pytorch_leaves_the_check_unmade() {
    let scratch = Scratch::new();
    let (_, err) = scratch.run("leak fsdp-adamw --target torch --python ./missing", 3);
    assert!(err.contains("cannot start ./missing"), "{err}");
    let (_, err) = scratch.run("check --target torch --python /bin/sh", 3);
    assert!(err.contains("/bin/sh is no Python"), "{err}");
}

#[test]
fn flags_that_do_not_fit_the_target_are_refused() {
    let scratch = Scratch::new();
    assert!(scratch.run("check --plain", 2).1.contains("need --target torch"));
    assert!(
        scratch.run("check --target torch --inject scalar-spec-leak", 2).1.contains("--inject")
    );
}

#[test]
fn saved_programs_replay_and_compare_by_what_became_of_each() {
    let scratch = Scratch::new();
    scratch.run("check --random-only --cases 5 --max-ranks 2 --save-programs set", 0);
    // One of them has a tensor that cannot be checked, and the rest of this test needs five passes.
    let replayed = scratch.json("run set --out replayed", 3);
    for file in replayed["files"].as_array().unwrap().iter().filter(|it| it["verdict"] != "pass") {
        fs::write(scratch.path(file["name"].as_str().unwrap()), "mesh(dp=2)\nx = randn(2)\n")
            .unwrap();
    }
    let mut base = scratch.json("run set --out base", 0);
    let mut head = base.clone();
    let fail = |kind, cause| json!({"verdict": "fail", "kind": kind, "cause": cause});
    let refused = json!({"verdict": "unchecked", "refusal": "flip: no rule"});
    let change = |report: &mut Value, index: usize, fields: Value| {
        let file = report["files"][index].as_object_mut().unwrap();
        file.extend(fields.as_object().unwrap().clone());
    };
    change(&mut base, 0, fail("value", "value-old"));
    fs::write(scratch.path("base.json"), base.to_string()).unwrap();
    let (page, _) = scratch.run("compare base.json base", 0);
    assert!(
        page.contains("no regression") && page.contains("### 1 fixed\n\n- `value-old`"),
        "{page}"
    );

    change(&mut head, 1, fail("gradient", "gradient-new"));
    change(&mut head, 2, fail("leak", "leak-specs"));
    change(&mut head, 3, refused);
    fs::write(scratch.path("head.json"), head.to_string().replace("set/", "moved/")).unwrap();
    let programs = &scratch.json("compare base.json head.json", 1)["programs"];
    let lists = ["fixed", "newly_wrong", "newly_leaking", "newly_refused", "unchanged"];
    for (index, list) in lists.into_iter().enumerate() {
        let [file] = &programs[list].as_array().unwrap()[..] else { panic!("{programs}") };
        assert!(file["name"].as_str().unwrap().ends_with(&format!("0-00000{index}.shard")));
    }
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_the_spec_leak_is_measured_and_explained() {
    let report =
        Scratch::new().json(&format!("leak fsdp-adamw --steps 64 --cutoff 64 {}", on("2_10")), 1);
    assert_eq!(report["growth_per_step"]["specs"], 80.0);
    let message = report["findings"][0]["message"].as_str().unwrap();
    assert!(
        message.contains("_dispatch.py") && message.contains("held from native code"),
        "{message}"
    );
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_references_and_caches_leak_too() {
    let scratch = Scratch::new();
    let leak =
        |name| scratch.json(&format!("leak {name} --steps 64 --cutoff 64 {}", on("2_10")), 1);
    let growth = &leak("fsdp-foreach-uneven")["growth_per_step"];
    assert!(growth["specs"] == 0.0 && growth["spec_references"].as_f64() > Some(1.0), "{growth}");
    assert_eq!(leak("changing-shapes")["findings"][0]["cause"], "leak-specs-changing-shapes");
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_a_reported_program_fails_and_a_script_shows_it() {
    let scratch = Scratch::new();
    let files =
        ["partial-plus-scalar", "nested-shards"].map(|it| format!("'{REGRESSIONS}/{it}.shard'"));
    let report = scratch.json(&format!("run {} {}", files.join(" "), on("2_10")), 1);
    assert_eq!(report["files"][1]["verdict"], "pass");
    let issue = scratch.read("shardcheck-out/value-add-partial-number/issue.md");
    assert!(issue.contains("PyTorch 2.10.0") && issue.contains("expected"), "{issue}");
    let script = scratch.path("shardcheck-out/value-add-partial-number/repro.py");
    let output = Command::new(python("2_10")).arg(script).output().unwrap();
    let err = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && err.contains("AssertionError: at []: expected"), "{err}");
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_an_endless_loop_in_propagation_is_a_finding() {
    let scratch = Scratch::new();
    fs::write(scratch.path("loop.shard"), catalogue::program("view-empty-batch-loops")).unwrap();
    let report = scratch.json(&format!("run loop.shard {}", on("2_10")), 1);
    let finding = &report["findings"][0];
    assert!(finding["message"].to_string().contains("for ever in `view_groups`"), "{finding}");
    let folder = finding["cause"].as_str().unwrap();
    let script = scratch.read(&format!("shardcheck-out/{folder}/repro.py"));
    assert!(script.contains("import faulthandler") && script.contains("dump_traceback_later"));
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_the_model_agrees_with_plain_pytorch() {
    let report =
        Scratch::new().json(&format!("check --plain --cases 200 --jobs 1 {}", on("2_10")), 0);
    assert_eq!((&report["programs"], &report["refused"]), (&json!(200), &json!(0)));
}

#[test]
#[ignore = "needs PyTorch 2.16.0; ci/pytorch runs it"]
fn newest_blocks_in_bfloat16_are_checked_by_parts() {
    let program = "mesh(dp=2, tp=2)
net = Sequential(Embedding(5, 16), LlamaBlock(16, 4, 2, 24), TransformerBlock(16, 2, 24), recompute=[1])
parallelize(net, axis='tp', blocks=[1, 2], sequence=True)
fully_shard(net, per_layer=True, param_dtype=bfloat16)
y = forward(net, randint(5, [4, 16], at=[Shard(0), Replicate()]))
backward(y, randn([4, 16, 16], dtype=bfloat16))";
    let report = Scratch::with("p.shard", program).json(&format!("run p.shard {}", on("2_16")), 0);
    let [checked, unchecked] =
        ["checked", "unchecked"].map(|key| report["elements"][key].as_u64().unwrap());
    assert!(unchecked * 9 <= checked, "{unchecked} beside {checked}");
}

/// Runs a backward on PyTorch 2.10 that `tests/jobs/odd_backward` has changed as `manner` says.
fn run_odd_backward(manner: &str, status: i32) -> Value {
    let program = "mesh(dp=2)\nx = randn([4], requires_grad=True)\ny = sum(x)\nbackward(y)";
    let scratch = Scratch::with("p.shard", program);
    let mut command = scratch.command(&format!("run p.shard --json {}", on("2_10")));
    command.env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/jobs/odd_backward"));
    command.env("BACKWARD", manner).env("CUDA_VISIBLE_DEVICES", "0,1");
    serde_json::from_str(&expect_status(command.output().unwrap(), status).0).unwrap()
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_a_long_backward_on_any_thread_is_no_hang() {
    for manner in ["main-thread", "python-thread", "autograd-thread"] {
        assert_eq!(run_odd_backward(manner, 0)["programs"], 1);
    }
}

#[test]
#[ignore = "needs PyTorch 2.10.0; `ci/pytorch all` runs it"]
fn a_polling_thread_does_not_hide_a_hang() {
    assert_eq!(run_odd_backward("hang-beside-poller", 1)["findings"][0]["kind"], "divergence");
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_ranks_on_the_cpu_see_no_gpu() {
    assert_eq!(run_odd_backward("without-gpus", 0)["programs"], 1);
}

#[test]
#[ignore = "needs PyTorch 2.10.0; `ci/pytorch all` runs it"]
fn a_refusal_is_counted_and_is_no_pass() {
    let scratch =
        Scratch::with("p.shard", "mesh(dp=2)\ntorch = randn([2])\nlambda = mse_loss(torch, torch)");
    let report = scratch.json(&format!("run p.shard {}", on("2_10")), 3);
    assert_eq!((&report["refused"], &report["findings"]), (&json!(1), &json!([])));
    assert!(report["files"][0]["refusal"].as_str().unwrap().contains("sharding strategy"));
}

#[test]
#[ignore = "needs PyTorch 2.10.0; `ci/pytorch all` runs it"]
fn no_worker_outlives_the_command() {
    for signal in ["-INT", "-KILL"] {
        let scratch = Scratch::new();
        let mark = scratch.path("mark").display().to_string();
        let mut command =
            scratch.command(&format!("bench fsdp-foreach-uneven --steps 99999999 {}", on("2_10")));
        let mut child = command.env("MARK", &mark).stdout(Stdio::null()).spawn().unwrap();
        // The command, its interpreter and two ranks.
        wait_until(|| processes_with(&mark) >= 4);
        assert!(
            Command::new("kill")
                .args([signal, &child.id().to_string()])
                .status()
                .unwrap()
                .success()
        );
        assert!(!child.wait().unwrap().success());
        wait_until(|| processes_with(&mark) == 0);
    }
}

#[test]
#[ignore = "needs PyTorch 2.8.0, 2.10.0 and 2.16.0; `ci/pytorch all` runs it"]
fn the_spec_leak_comes_with_one_upgrade_and_goes_with_the_next() {
    let scratch = Scratch::with("fused.shard", &catalogue::program("fused-adamw-leak"));
    for (version, status) in [("2_8", 0), ("2_10", 1), ("2_16", 0)] {
        scratch
            .run(&format!("run fused.shard --cutoff 200 --out {version} {}", on(version)), status);
    }
    let worse = scratch.json("compare 2_8 2_10", 1);
    assert_eq!(worse["programs"]["newly_leaking"][0]["name"], "fused.shard");
    assert_eq!(scratch.json("compare 2_10 2_16", 0)["programs"]["fixed"][0]["kind"], "leak");
}

#[test]
#[ignore = "needs PyTorch 2.8.0; `ci/pytorch all` runs it"]
fn a_fault_that_needs_an_earlier_programs_cache_comes_with_that_history() {
    let mut options = Options::default();
    (options.target, options.extras) = (TargetKind::Torch, Extras::Never);
    options.torch = Torch::new(python("2_8"));
    let mut verifier = Verifier::new(options);
    let times = |factor| {
        let text = format!(
            "mesh(dp=2)\nx = tensor([1.0, 2.0], at=[Shard(0)])\ns = sum(x)\ny = mul(s, {factor})"
        );
        Program::parse(&text).unwrap()
    };
    assert!(verifier.verify(&times(2)).passed());
    let outcome = verifier.verify(&times(7));
    let case = verifier.shrink(&times(7), outcome.finding().unwrap());
    assert!(case.finding.to_string().contains("earlier program"), "{}", case.finding);
    assert_eq!(case.program.to_string().matches("mul(").count(), 2, "{}", case.program);
}

#[test]
#[ignore = "needs PyTorch 2.10.0 and 2.16.0; `ci/pytorch all` runs it"]
fn conventions_on_which_versions_differ_are_no_findings() {
    Scratch::new()
        .run(&format!("run '{REGRESSIONS}/norm-of-rounded-norms.shard' {}", on("2_16")), 0);
    Scratch::new()
        .run(&format!("run '{REGRESSIONS}/replicas-on-a-later-axis.shard' {}", on("2_10")), 0);
    for version in ["2_10", "2_16"] {
        Scratch::new().run(
            &format!("run '{REGRESSIONS}/pytorch-conventions.shard' --plain {}", on(version)),
            0,
        );
    }
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_a_sync_by_a_backward_that_misses_the_net_is_refused() {
    let line = format!("run '{REGRESSIONS}/sync-from-afar.shard' {}", on("2_10"));
    let report = Scratch::new().json(&line, 3);
    assert!(report["files"][0]["refusal"].as_str().unwrap().contains("passes through the net"));
}

#[test]
#[ignore = "needs PyTorch 2.16.0; `ci/pytorch all` runs it"]
fn no_small_or_rare_leak_passes_within_what_a_pass_claims() {
    let program = "mesh(dp=1)\nx = randn([2])\nfor i in range(100):\n    y = neg(x)";
    let scratch = Scratch::with("p.shard", program);
    for (leak, status) in [
        ("nothing 0 1", 0),
        ("item 0 1", 1),
        ("item 0 30", 1),
        ("link 0 1", 1),
        ("link 0 10", 3),
        ("text 4096 1", 1),
        ("malloc 100000 30", 1),
        ("malloc 256 1", 1),
        ("malloc 16 1", 3),
    ] {
        let mut command = scratch.command(&format!("leak p.shard {}", on("2_16")));
        command.env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/jobs/odd_leaks"));
        let (out, _) = expect_status(command.env("LEAK", leak).output().unwrap(), status);
        assert_eq!(out.contains("would not show"), status == 0, "{leak}: {out}");
    }
}
