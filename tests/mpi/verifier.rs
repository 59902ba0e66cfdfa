//! The `shardcheck` command under mpirun.

use std::process::Command;

use serde_json::Value;

use crate::job::{Job, assert_mentions};

const SHARDCHECK: &str = env!("CARGO_BIN_EXE_shardcheck");

/// Runs the command, which must exit with `status` and print exactly one report.
fn shardcheck(job: &Job, arguments: &str, status: i32) -> Value {
    let mut command = job.command(SHARDCHECK);
    command.args(arguments.split(' ')).args(["--target", "mpi", "--json"]);
    assert_eq!(job.start(&mut command).status(), Some(status), "{:?}", job.read("stderr"));
    serde_json::from_str(&job.read("stdout").unwrap()).unwrap()
}

#[test]
fn four_processes_on_two_hosts_agree_with_the_model_on_random_programs() {
    let report = shardcheck(&Job::new(4), "check --random-only --cases 300", 0);
    assert!(report["verdict"] == "pass" && report["programs"] == 300, "{report}");
}

#[test]
fn a_fault_is_found_and_shrunk_and_its_replay_names_mpirun() {
    for (fault, kind) in [("missing-gradient-division", "value"), ("swapped-groups", "divergence")]
    {
        let report = shardcheck(
            &Job::new(2),
            &format!("check --random-only --cases 5000 --inject {fault}"),
            1,
        );
        let finding = &report["findings"][0];
        assert_eq!(finding["kind"], kind, "{finding}");
        assert_mentions(&finding.to_string(), &["mpirun -np 2 shardcheck run"]);
    }
}

#[test]
fn a_loop_is_bounded_unless_it_leaks() {
    let job = Job::new(2);
    let program = "mesh(dp=2)\nnet = Linear(5, 5)\nfully_shard(net)\n\
                   opt = AdamW(net, lr=1e-3, fused=True)\nfor i in range(3):\n    \
                   x = randn([4, 5], at=[Shard(0)])\n    y = forward(net, x)\n    loss = mean(y)\n    \
                   backward(loss)\n    step(opt)\n    zero_grad(opt)\n";
    std::fs::write(job.folder.path().join("program.shard"), program).unwrap();
    let growth = &shardcheck(&job, "leak program.shard", 0)["growth_per_step"];
    assert!(growth["specs"] == 0.0 && growth["heap_bytes"] == 0.0, "{growth}");
    shardcheck(&job, "leak program.shard --inject spec-reference-leak", 1);
}

#[test]
fn a_pool_that_fills_with_ever_larger_buffers_is_no_leak_of_the_heap() {
    assert_eq!(shardcheck(&Job::new(2), "leak changing-shapes", 0)["verdict"], "pass");
}

#[test]
fn without_mpirun_nothing_passes() {
    let job = Job::new(1);
    let check = |variables: &[(&str, &str)]| {
        let mut command = Command::new(SHARDCHECK);
        command.args(["check", "--target", "mpi"]).envs(variables.iter().copied());
        command.current_dir(job.folder.path()).output().unwrap()
    };
    for output in [check(&[]), check(&[("RANK", "0"), ("WORLD_SIZE", "1")])] {
        assert_eq!(output.status.code(), Some(3));
        assert_mentions(&String::from_utf8_lossy(&output.stderr), &["mpirun -np 4"]);
    }
}
