//! The `shardcheck` command as the processes of a job.

use std::process::Command;

use serde_json::Value;

use crate::job::{Ended, Job, Running, assert_mentions};

pub const SHARDCHECK: &str = env!("CARGO_BIN_EXE_shardcheck");

const TRAINING: &str = "\
mesh(dp=2)
net = Sequential(Linear(5, 5), repeat=2)
fully_shard(net, per_layer=True)
opt = AdamW(net, lr=1e-3, fused=True)
for i in range(3):
    x = randn([4, 5], at=[Shard(0)])
    y = forward(net, x)
    loss = mean(y)
    backward(loss)
    step(opt)
    zero_grad(opt)
";

/// Fails unless standard output is exactly one object.
pub fn report(ended: &Ended) -> Value {
    serde_json::from_str(&ended.stdout).unwrap_or_else(|_| panic!("{}", ended.stderr))
}

fn command(job: &Job, rank: usize, arguments: &str) -> Command {
    let mut command = job.rank_of(SHARDCHECK, rank);
    command.args(arguments.split(' ')).args(["--target", "cuda-emulation", "--json"]);
    command
}

fn start(job: &Job, arguments: &str) -> Vec<Running> {
    (0..job.world_size).map(|rank| job.start(&mut command(job, rank, arguments))).collect()
}

/// Runs the command on every rank. All must exit with `status`, and only rank 0 may report.
fn shardcheck(job: &Job, arguments: &str, status: i32) -> Value {
    let ranks: Vec<Ended> = start(job, arguments).into_iter().map(Running::wait).collect();
    for (rank, ended) in ranks.iter().enumerate() {
        assert_eq!(ended.status, Some(status), "rank {rank}: {}{}", ended.stdout, ended.stderr);
        assert!(
            rank == 0 || ended.stdout.is_empty() && ended.stderr.is_empty(),
            "{}",
            ended.stderr
        );
    }
    report(&ranks[0])
}

fn with_program(world_size: usize, program: &str) -> Job {
    let job = Job::new(world_size);
    std::fs::write(job.folder.path().join("program.shard"), program).unwrap();
    job
}

#[test]
fn four_processes_agree_with_the_model_on_random_programs() {
    let report = shardcheck(&Job::new(4), "check --random-only --cases 100", 0);
    assert!(report["verdict"] == "pass" && report["programs"] == 100, "{report}");
}

#[test]
fn a_fault_in_a_reduction_is_found_and_shrunk_on_the_jobs_mesh() {
    let program = "mesh(dp=2)\nw = randn([2])\nx = randn([7], at=[Partial(\"avg\")])\n\
                   y = redistribute(x, at=[Shard(0)])\n";
    let job = with_program(3, program);
    assert_eq!(shardcheck(&job, "run program.shard", 0)["verdict"], "pass");
    let report = shardcheck(&job, "run program.shard --inject missing-gradient-division", 1);
    let finding = &report["findings"][0];
    assert!(finding["kind"] == "value" && finding["statements"] == 2, "{finding}");
    assert_mentions(finding["program"].as_str().unwrap(), &["mesh(dp=3)"]);
}

#[test]
fn the_job_starts_afresh_after_findings_that_abort_nccl() {
    let job = with_program(2, TRAINING);
    let sound = "mesh(dp=2)\nx = randn([3], at=[Shard(0)])\ny = cumsum(x, 0)\n";
    std::fs::write(job.folder.path().join("sound.shard"), sound).unwrap();
    let report = shardcheck(&job, "run program.shard sound.shard --inject swapped-groups", 1);
    assert_eq!(report["findings"][0]["kind"], "divergence");
    assert_eq!(report["files"][1]["verdict"], "pass", "{report}");
}

#[test]
fn checkpoints_pass_between_the_processes() {
    let program = TRAINING.replace("for i in range(3):\n", "").replace("    ", "")
        + "save(net, opt, slot=0)\nload(net, opt, slot=0)\n";
    assert_eq!(shardcheck(&with_program(2, &program), "run program.shard", 0)["verdict"], "pass");
}

#[test]
fn a_loop_is_bounded_unless_it_leaks() {
    let job = with_program(2, TRAINING);
    let growth = &shardcheck(&job, "leak program.shard", 0)["growth_per_step"];
    assert!(growth["specs"] == 0.0 && growth["heap_bytes"] == 0.0, "{growth}");
    let report = shardcheck(&job, "leak program.shard --inject spec-reference-leak", 1);
    assert!(report["growth_per_step"]["spec_references"].as_f64().unwrap() > 0.0, "{report}");
}

#[test]
fn one_rank_without_nccl_leaves_the_check_unmade() {
    let job = Job::new(2);
    let [first, mut second] = [0, 1].map(|rank| command(&job, rank, "check"));
    second.env("SHARDCHECK_NCCL", "missing.so");
    let ranks = [first, second].map(|mut rank| job.start(&mut rank)).map(Running::wait);
    assert_eq!(ranks.each_ref().map(|ended| ended.status), [Some(3); 2]);
    assert_eq!(ranks[0].stderr.lines().count(), 1, "{}", ranks[0].stderr);
    assert_mentions(&ranks[0].stderr, &["rank 1", "missing.so"]);
}

#[test]
fn a_bad_file_ends_every_rank_alike() {
    assert_eq!(shardcheck(&Job::new(2), "run missing.shard", 2)["verdict"], "error");
}

#[test]
fn a_lost_process_leaves_the_check_unmade() {
    let job = Job::new(3);
    let mut ranks = start(&job, "check --random-only --time 100s");
    // The stand-in makes a folder for the first communicator, so the ranks are at work by then.
    let is_at_work = || {
        let mut names = job.folder.path().read_dir().unwrap().map(|it| it.unwrap().file_name());
        std::thread::sleep(std::time::Duration::from_millis(10));
        names.any(|name| name.as_encoded_bytes().starts_with(b"nccl-"))
    };
    assert!((0..10_000).any(|_| is_at_work()));
    drop(ranks.remove(1));
    for ended in ranks.into_iter().map(Running::wait) {
        assert_eq!(ended.status, Some(3), "{}", ended.stderr);
        assert_mentions(&ended.stderr, &["rank 1 failed: its process ended"]);
    }
}
