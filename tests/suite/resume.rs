//! `shardcheck resume`, and what `watch` finds late in a run. The jobs are in `tests/jobs/run`.

use std::fs;
use std::process::Command;

use crate::pytorch::{python, torchrun};
use crate::scratch::{Scratch, expect_status};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Runs `suite.py`, which knows what each job must give.
#[track_caller]
fn suite(version: &str, jobs: &str) {
    let mut command = Command::new(python(version));
    command.arg(format!("{ROOT}/tests/jobs/run/suite.py"));
    command.args(["--shardcheck", env!("CARGO_BIN_EXE_shardcheck")]);
    expect_status(command.args(jobs.split(' ')).output().unwrap(), 0);
}

#[test]
fn a_job_that_takes_no_step_is_not_started_again() {
    let scratch = Scratch::new();
    let (out, err) = scratch.run("resume --then 'echo second' -- echo first", 3);
    assert!(out.starts_with("first\n") && !out.contains("second"), "{out}");
    assert!(err.contains("no Python process"), "{err}");
    assert!(scratch.run("resume -- sh -c 'exit 7'", 3).1.contains("status 7"));
    assert!(scratch.run("resume -- ./missing", 3).1.contains("cannot run ./missing"));
    scratch.run("resume --save 0 -- true", 2);
    scratch.run("resume --steps 0 -- true", 2);
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_the_example_loses_its_scheduler_in_the_second_command() {
    let scratch = Scratch::new();
    let job = format!("{} '{ROOT}/examples/whole_run.py' $1", torchrun("2_10", 2));
    fs::write(scratch.path("job.sh"), job).unwrap();
    let (out, _) = scratch.run("resume --then 'sh job.sh scheduler' -- sh job.sh", 1);
    for words in ["starts again from its warm-up", "torch.load(CHECKPOINT)", "of step 16"] {
        assert!(out.contains(words), "{out}");
    }
    assert!(scratch.read("shardcheck-out/report.md").contains("learning rate"));
    assert!(scratch.path("checkpoint.pt").exists());
    let merged = scratch.json("merge shardcheck-out --out merged", 1);
    assert_eq!(merged["findings"][0]["cause"], "resume-learning-rate");
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_jobs_that_resume_or_drift_get_their_verdicts() {
    suite(
        "2_10",
        "WithWorkers LosesMoments LoadsRankZero LosesPlaceInData HasResumedAlready WouldOverwrite \
         OnFewerRanksWithDropout Replicated Unwrapped NoSetEpoch BecomesNan",
    );
}

#[test]
#[ignore = "needs PyTorch 2.8.0, 2.10.0 and 2.16.0; `ci/pytorch all` runs it"]
fn every_job_gets_its_verdict_on_every_version() {
    for version in ["2_8", "2_10", "2_16"] {
        suite(version, ".*");
    }
}
