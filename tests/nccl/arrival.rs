//! How ranks find each other and NCCL.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use shardcheck_core::{Process, Result};

use crate::job::{Job, Running, as_rank, assert_mentions, compile_stand_in, run};

fn roll_call(process: &mut Process) -> Result<String> {
    let name = format!("r{}", process.rank());
    Ok(String::from_utf8(process.exchange(name.as_bytes())?.concat()).unwrap())
}

fn connect(job: &Job) -> TcpStream {
    let attempt = |_| {
        std::thread::sleep(Duration::from_millis(10));
        TcpStream::connect(("127.0.0.1", job.port)).ok()
    };
    (0..10_000).find_map(attempt).expect("rank 0 listens")
}

#[test]
fn ranks_meet_in_any_order_and_a_lone_rank_needs_no_port() {
    as_rank(roll_call);
    let job = Job::new(4);
    let ranks = [3, 1, 0, 2].map(|rank| job.start(&mut job.rank(rank)));
    assert_eq!(ranks.map(Running::outcome), ["r0r1r2r3"; 4]);
    let job = Job::new(1);
    let _taken = TcpListener::bind(("127.0.0.1", job.port));
    assert_eq!(job.outcomes(), ["r0"]);
}

#[test]
fn slurm_tasks_on_two_machines_meet_at_the_given_address() {
    as_rank(roll_call);
    let job = Job::new(2);
    let task = |rank: usize| {
        let mut task = job.rank(rank);
        task.env_remove("RANK").env_remove("MASTER_ADDR").env("SLURM_PROCID", rank.to_string());
        task.envs([("SLURM_STEP_NUM_TASKS", "2"), ("SLURM_STEP_NUM_NODES", "2")]);
        task
    };
    assert_mentions(&job.start(&mut task(0)).outcome(), &["error: launch", "MASTER_ADDR"]);
    let tasks = [0, 1].map(|rank| job.start(task(rank).env("MASTER_ADDR", "localhost")));
    assert_eq!(tasks.map(Running::outcome), ["r0r1"; 2]);
}

#[test]
fn strays_and_other_jobs_do_not_disturb_a_meeting() {
    as_rank(roll_call);
    let job = Job::new(2);
    let first = job.start(&mut job.rank(0));
    let mut strays = Vec::new();
    let garbage: [&[u8]; 4] = [b"", b"GET / HTTP/1.1\r\n\r\n", &[0xff; 500], b"shardcheck ranks"];
    for bytes in garbage.into_iter().cycle().take(120) {
        strays.push(connect(&job));
        strays.last().unwrap().write_all(bytes).unwrap();
    }
    let refusal = |command: &mut _| job.start(command).outcome();
    assert_mentions(&refusal(job.rank(1).env("TORCHELASTIC_RUN_ID", "other")), &["another job"]);
    let larger = [("WORLD_SIZE", "3"), ("LOCAL_WORLD_SIZE", "3")];
    assert_mentions(&refusal(job.rank(1).envs(larger)), &["2 ranks, not 3"]);
    assert_mentions(&refusal(&mut job.rank(0)), &["cannot listen", "SHARDCHECK_PORT"]);
    let second = job.start(&mut job.rank(1));
    assert_eq!([first, second].map(Running::outcome), ["r0r1"; 2]);
}

#[test]
fn one_machine_listens_on_loopback_only() {
    as_rank(roll_call);
    let job = Job::new(2);
    let _first = job.start(job.rank(0).env("MASTER_ADDR", "0.0.0.0"));
    drop(connect(&job));
    // Binding succeeds only if rank 0 holds the port on that one address.
    assert!(TcpListener::bind(("127.0.0.2", job.port)).is_ok());
}

#[test]
fn a_rank_that_never_arrives_is_named() {
    as_rank(roll_call);
    let (without_two, without_zero) = (Job::impatient(3), Job::impatient(2));
    let ranks = [0, 1].map(|rank| without_two.start(&mut without_two.rank(rank)));
    let orphan = without_zero.start(&mut without_zero.rank(1));
    for outcome in ranks.map(Running::outcome) {
        assert_mentions(&outcome, &["rank 2 failed: it did not arrive", "within 4 s"]);
    }
    assert_mentions(&orphan.outcome(), &["rank 0 failed: it did not arrive"]);
}

#[test]
fn nccl_is_found_in_a_python_environment_or_its_absence_explained() {
    as_rank(|process| run(process, |_| Ok("loaded".to_owned())));
    let job = Job::new(2);
    let outcomes = |name: &str, value: &std::path::Path| {
        let start = |rank| job.start(job.rank(rank).env_remove("SHARDCHECK_NCCL").env(name, value));
        [0, 1].map(start).map(Running::outcome)
    };
    let (venv, old) = (job.folder.path().join("venv"), job.folder.path().join("old.so"));
    assert_mentions(&outcomes("SHARDCHECK_NCCL", &old)[0], &["error: SHARDCHECK_NCCL", "old.so"]);
    compile_stand_in(&old, &["-O0", "-DSTAND_IN_VERSION=22605"]);
    assert_mentions(&outcomes("SHARDCHECK_NCCL", &old)[1], &["NCCL 2.26.5, older than 2.27"]);

    let wheel = venv.join("lib/python3.12/site-packages/nvidia/nccl/lib");
    std::fs::create_dir_all(&wheel).unwrap();
    std::fs::copy(crate::job::stand_in(), wheel.join("libnccl.so.2")).unwrap();
    assert_eq!(outcomes("VIRTUAL_ENV", &venv), ["loaded"; 2]);
}
