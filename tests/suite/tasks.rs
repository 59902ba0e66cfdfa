//! One shardcheck for each rank, all with one `--out`, as under `srun shardcheck audit -- python train.py`.

use std::fs;
use std::process::Stdio;

use serde_json::Value;

use crate::ending::{JOBS, alone, assert_unharmed, mark};
use crate::pytorch::python;
use crate::scratch::{Scratch, expect_status};

/// The variables with a task's number and with the number of tasks.
const PLAIN: [&str; 2] = ["RANK", "WORLD_SIZE"];
const SLURM: [&str; 2] = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"];
const OPEN_MPI: [&str; 2] = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"];

/// Runs two tasks, which must exit alike. Gives their standard outputs. `$TASK` in the line is replaced.
#[track_caller]
fn tasks(scratch: &Scratch, [rank, size]: [&str; 2], line: &str, status: i32) -> [String; 2] {
    let port =
        std::net::TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr()).unwrap().port();
    let start = |task: &str| {
        let mut command = scratch.command(&line.replace("$TASK", task));
        command.envs([(rank, task), (size, "2"), ("MARK", &mark(scratch))]);
        command.envs([("MASTER_ADDR", "127.0.0.1"), ("GLOO_SOCKET_IFNAME", "lo")]);
        command.env("MASTER_PORT", port.to_string());
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let outputs = ["0", "1"].map(start).map(|task| task.wait_with_output().unwrap());
    let outs = outputs.map(|output| expect_status(output, status).0);
    assert_unharmed(scratch);
    outs
}

fn report(scratch: &Scratch) -> Value {
    serde_json::from_str(&scratch.read("shardcheck-out/report.json")).unwrap()
}

#[test]
fn the_tasks_of_each_launcher_share_a_folder_and_give_one_report() {
    // Each task waits until both have started, and then needs its probe.
    let job = r#": >ready-$1; until [ -e ready-0 ] && [ -e ready-1 ]; do sleep 0.05; done
        sleep 0.3; test -f "${PYTHONPATH%%:*}/sitecustomize.py""#;
    let scratch = Scratch::with("job.sh", job);
    for launcher in [PLAIN, SLURM, OPEN_MPI] {
        ["ready-0", "ready-1"].iter().for_each(|name| _ = fs::remove_file(scratch.path(name)));
        let outs = tasks(&scratch, launcher, "audit -- sh job.sh $TASK", 3);
        assert_eq!(outs.concat().matches("report: ").count(), 1, "{outs:?}");
        let jobs = report(&scratch)["audit"]["jobs"].take();
        assert_eq!((&jobs[0]["exit_status"], &jobs[1]["exit_status"]), (&0.into(), &0.into()));
    }
    // A later run of another shape replaces the records of all.
    scratch.run("audit -- true", 3);
    assert_eq!(fs::read_dir(scratch.path("shardcheck-out/audit")).unwrap().count(), 1);
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_a_wrong_gradient_fails_every_task_without_a_merge() {
    let scratch = Scratch::new();
    let job = format!("env RANK=$TASK WORLD_SIZE=2 '{}' '{JOBS}/audit/train.py'", python("2_10"));
    let outs = tasks(&scratch, SLURM, &format!("audit --steps 1 -- {job} TpHeadNormUnreduced"), 1);
    assert_eq!(outs.concat().matches("an all-reduce is missing").count(), 1, "{outs:?}");
    let report = report(&scratch);
    assert_eq!(
        (&report["audit"]["ranks"], &report["problems"]),
        (&2.into(), &Value::Array(vec![]))
    );
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_every_task_resumes() {
    let scratch = Scratch::new();
    let job = format!("'{}' '{JOBS}/../../examples/whole_run.py'", python("2_10"));
    let outs = tasks(&scratch, PLAIN, &format!("resume -- {job}"), 0);
    assert_eq!(outs.concat().matches("resumed on 2 ranks").count(), 1, "{outs:?}");
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_a_hang_is_found_and_ended_across_tasks() {
    let scratch = Scratch::new();
    let job = format!("'{}' '{JOBS}/hangs.py' logs_on_rank_zero", python("2_10"));
    tasks(&scratch, PLAIN, &format!("watch --stall 3 --end-on-hang -- {job}"), 1);
    let message = report(&scratch)["findings"][0]["message"].to_string();
    assert!(
        message.contains("rank 0 is in all_reduce at") && message.contains("rank 1 is in FSDP"),
        "{message}"
    );
}

#[test]
#[ignore = "needs PyTorch 2.10.0; ci/pytorch runs it"]
fn short_machines_that_share_no_folder_wait_for_each_others_saves_and_merge() {
    let scratch = Scratch::new();
    tasks(
        &scratch,
        PLAIN,
        &format!("audit --out node$TASK -- {}", alone("saves_on_the_last_rank")),
        3,
    );
    assert!(scratch.path("saved-last-rank").exists());
    assert_eq!(scratch.json("merge node0 node1", 0)["audit"]["ranks"], 2);
}
