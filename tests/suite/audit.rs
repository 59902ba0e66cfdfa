//! `shardcheck audit`. The right and wrong jobs, and their verdicts, are in `tests/jobs/audit`.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::pytorch::{processes_with, python, torchrun};
use crate::scratch::{Scratch, expect_status};

const JOBS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/jobs/audit");

/// Runs `suite.py`, which knows what each job must give.
#[track_caller]
fn suite(version: &str, arguments: &str) {
    let mut command = Command::new(python(version));
    command
        .arg(format!("{JOBS}/suite.py"))
        .args(["--shardcheck", env!("CARGO_BIN_EXE_shardcheck")]);
    expect_status(command.args(arguments.split(' ')).output().unwrap(), 0);
}

#[test]
fn a_job_that_cannot_be_audited_never_passes() {
    let scratch = Scratch::new();
    let (out, err) = scratch.run("audit -- sh -c 'echo out; echo err >&2; exit 7'", 3);
    assert!(out.starts_with("out\n") && err.starts_with("err\n"), "{out}{err}");
    let report: Value = serde_json::from_str(&scratch.read("shardcheck-out/report.json")).unwrap();
    assert_eq!(report["audit"]["jobs"][0]["exit_status"], 7);
    assert!(scratch.run("audit -- true", 3).1.contains("no Python process"));
    assert!(scratch.run("audit -- ./missing", 3).1.contains("cannot run ./missing"));
    assert!(scratch.run("audit --twin a:b --no-twin -- true", 2).1.contains("cannot be used with"));
    assert!(scratch.run("audit --twin model.py:build -- true", 2).1.contains("model:build"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_job_leaves_no_process() {
    let scratch = Scratch::new();
    let mark = scratch.path("mark").display().to_string();
    let mut command = scratch.command("audit -- sh -c 'sleep 900 >/dev/null 2>&1 & exit 1'");
    expect_status(command.env("MARK", &mark).output().unwrap(), 3);
    assert_eq!(processes_with(&mark), 0);
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_a_missing_all_reduce_is_named_under_torchrun_and_after_a_merge() {
    let scratch = Scratch::new();
    let job = format!("{} '{JOBS}/train.py' TpHeadNormUnreduced", torchrun("2_10", 2));
    // A stored replay has only the words that name files.
    fs::write(scratch.path("job.sh"), job).unwrap();
    let (out, _) = scratch.run("audit --steps 2 --out both -- sh job.sh", 1);
    for words in [
        "blocks.*.attention.q_norm.weight",
        "an all-reduce is missing",
        "loss.backward()",
        "--steps 2",
    ] {
        assert!(out.contains(words), "{out}");
    }
    assert!(scratch.read("both/report.html").contains(r#"<li class="fail"><code>blocks.0."#));

    // Each rank's records, as if it had had a machine to itself.
    let machine = fs::read_dir(scratch.path("both/audit")).unwrap().next().unwrap().unwrap().path();
    for file in fs::read_dir(&machine).unwrap().flatten() {
        for rank in 0..2 {
            let name = file.file_name().into_string().unwrap();
            let folder = scratch.path(&format!("node{rank}/audit/node{rank}"));
            fs::create_dir_all(&folder).unwrap();
            if name == "job.json" || name.starts_with(&format!("rank-{rank}-")) {
                fs::copy(file.path(), folder.join(name)).unwrap();
            }
        }
    }
    assert!(scratch.run("merge node0", 3).1.contains("records only of rank 0"));
    let merged = scratch.json("merge node0 node1", 1);
    scratch.assert_replays(&merged["findings"][0]);
    assert_eq!(
        merged["findings"][0]["cause"],
        "gradient-unreduced-blocks.*.attention.q_norm.weight"
    );
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_the_python_module_asserts_with_the_findings() {
    let root = env!("CARGO_MANIFEST_DIR");
    let script = format!(
        "import shardcheck, sys
report = shardcheck.audit([sys.executable, '{JOBS}/train.py', 'NeverCleared'], out='out', steps=2)
print(report.status, [each['cause'] for each in report.findings])
report.assert_passed()"
    );
    let scratch = Scratch::new();
    let commands = std::path::Path::new(env!("CARGO_BIN_EXE_shardcheck")).parent().unwrap();
    let mut command = Command::new(python("2_10"));
    command.args(["-B", "-c", &script]).current_dir(scratch.path("."));
    // The rest of `python/` has the probe's `sitecustomize.py`, which is not in the wheel.
    std::os::unix::fs::symlink(format!("{root}/python/shardcheck"), scratch.path("shardcheck"))
        .unwrap();
    command.env("PATH", commands);
    let (out, err) = expect_status(command.output().unwrap(), 1);
    assert_eq!(out, "1 ['gradient-not-cleared-embed.weight']\n");
    for words in
        ["AssertionError: shardcheck audit: fail", "`zero_grad()` was not called", "job.py:"]
    {
        assert!(err.contains(words), "{err}");
    }
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_right_and_wrong_jobs_get_their_verdicts() {
    let jobs = "OneProcess NeverCleared DdpBypassed DdpSameBatch Hsdp FsdpOverTp SpNormsUnreduced \
        LocalTp ShardedByHand ShardedByHandBiasOnEachRank Scaler ClippedByLocalNorm RecomputedSelectively \
        OnMetaUntied Compiled PipelineWithoutOutputs WrongBackward Saves/Resumes OneProcess/LoadedTransposed";
    suite("2_10", &format!("--dtype float32 {jobs}"));
    suite("2_10", "--dtype bfloat16 Fsdp TpHeadNormUnreduced");
    suite("2_10", "--dtype float32 --unchanged FsdpDropout");
}

#[test]
#[ignore = "needs PyTorch 2.16.0; ci/pytorch runs it"]
fn newest_every_job_gets_its_verdict_in_float32() {
    suite("2_16", "--dtype float32");
}

#[test]
#[ignore = "needs PyTorch 2.8.0, 2.10.0 and 2.16.0; `ci/pytorch all` runs it"]
fn every_job_gets_its_verdict_on_every_version() {
    for version in ["2_8", "2_10", "2_16"] {
        suite(version, "--dtype float32 --dtype bfloat16");
    }
}
