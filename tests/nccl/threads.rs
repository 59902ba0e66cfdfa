//! NCCL is called in the way that costs no thread for each collective.

use shardcheck_core::DType;
use shardcheck_core::Placement::{Replicate, Shard};

use crate::job::{Job, Running, as_rank, run};

#[test]
fn collectives_start_no_threads_unless_the_user_asks_for_non_blocking_ones() {
    as_rank(|process| {
        run(process, |rank| {
            let x = rank.mesh([("dp", 2)])?.full(&[4], 1.0, DType::F32, &[Shard(0)])?;
            (0..50).try_for_each(|_| x.redistribute(&[Replicate]).map(drop))?;
            Ok(String::new())
        })
    });
    let threads_per_rank = |settings: &[(&str, &str)]| {
        let job = Job::new(2);
        let start = |rank| {
            job.start(job.rank(rank).env("STAND_IN_THREADS", "threads").envs(settings.to_vec()))
        };
        assert_eq!([0, 1].map(start).map(Running::outcome), [""; 2]);
        std::fs::read(job.folder.path().join("threads")).unwrap().len() / 2
    };
    // One to connect, and one to split.
    assert_eq!(threads_per_rank(&[]), 2);
    assert_eq!(threads_per_rank(&[("NCCL_COMM_BLOCKING", "0")]), 2 + 50);
}
