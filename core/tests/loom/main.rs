//! loom explores the runtime's own monitor and rendezvous, over a `sync` module made of loom's primitives.

#[path = "../../src/comm/monitor.rs"]
#[expect(dead_code, reason = "loom's ranks are threads, never coroutines")]
mod monitor;
#[path = "../../src/comm/rendezvous.rs"]
mod rendezvous;
mod sync;

use std::fmt;
use std::process::Command;
use std::sync::Arc;

use loom::cell::UnsafeCell;

use monitor::Waiter;
use rendezvous::{Failure, Purpose};

#[derive(Clone, PartialEq)]
struct Among(&'static [usize], &'static str);

impl Purpose for Among {
    fn members(&self) -> impl Iterator<Item = usize> + Clone {
        self.0.iter().copied()
    }
}

impl fmt::Display for Among {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.1)
    }
}

type Rendezvous<M = usize> = rendezvous::Rendezvous<Among, M>;

/// Runs `body` as each of `ranks`, on every schedule with few enough preemptions.
fn explore<M: Clone + Default + 'static>(ranks: usize, body: fn(&Rendezvous<M>, usize)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(if ranks > 2 { 2 } else { 4 });
    builder.check(move || {
        let rendezvous = Arc::new(Rendezvous::new(ranks));
        let spawn = |rank| {
            let rendezvous = Arc::clone(&rendezvous);
            loom::thread::spawn(move || body(&rendezvous, rank))
        };
        let others: Vec<_> = (1..ranks).map(spawn).collect();
        body(&rendezvous, 0);
        others.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// An all-reduce. Every receipt must equal this rank's own.
fn sum(rendezvous: &Rendezvous, rank: usize, among: Among, value: usize) -> Result<usize, Failure> {
    let finish =
        |sums: &[usize]| sums.iter().all(|sum| *sum == sums[0]).then_some(sums[0]).unwrap();
    rendezvous.meet((rank, Waiter::Thread), &among, value, |values| values.iter().sum(), finish)
}

#[test]
fn back_to_back_collectives_do_not_mix() {
    explore(2, |rendezvous, rank| {
        assert_eq!(sum(rendezvous, rank, Among(&[0, 1], "sum"), rank + 1), Ok(3));
        assert_eq!(sum(rendezvous, rank, Among(&[0, 1], "sum"), 10 * (rank + 1)), Ok(30));
        rendezvous.leave(rank, None);
    });
}

#[test]
fn a_barrier_holds_a_rank_until_its_peer_has_arrived() {
    explore(2, |rendezvous, rank| {
        assert_eq!(rendezvous.barrier((rank, Waiter::Thread), &Among(&[0, 1], "barrier")), Ok(()));
        // A rank that had passed alone would now meet its peer's barrier.
        assert_eq!(sum(rendezvous, rank, Among(&[0, 1], "sum"), rank + 1), Ok(3));
    });
}

#[test]
fn overlapping_groups_do_not_mix() {
    explore(3, |rendezvous, rank| {
        for (members, expected) in [(&[0, 1], 3), (&[1, 2], 5)] {
            if members.contains(&rank) {
                assert_eq!(sum(rendezvous, rank, Among(members, "sum"), rank + 1), Ok(expected));
            }
        }
    });
}

#[test]
fn an_abort_reaches_a_rank_that_is_arriving() {
    explore(2, |rendezvous, rank| match rank {
        0 => rendezvous.leave(0, Some("broken".into())),
        _ => {
            let failure = Failure::RankFailed { rank: 0, reason: "broken".into() };
            assert_eq!(sum(rendezvous, 1, Among(&[0, 1], "sum"), 1), Err(failure));
        }
    });
}

#[test]
fn an_abort_by_a_bystander_never_splits_a_meeting() {
    explore(3, |rendezvous, rank| match rank {
        2 => rendezvous.leave(2, Some("broken".into())),
        // If only one member went on, it would wait for ever in the second round.
        _ => assert!(matches!(
            sum(rendezvous, rank, Among(&[0, 1], "sum"), 1),
            Ok(2) | Err(Failure::RankFailed { .. })
        )),
    });
}

#[test]
fn a_mismatch_fails_both_ranks() {
    explore(2, |rendezvous, rank| {
        let outcome = sum(rendezvous, rank, Among(&[0, 1], ["gather", "scatter"][rank]), 1);
        assert!(
            matches!(outcome, Err(Failure::Diverged(why)) if why.contains("gather") && why.contains("scatter"))
        );
    });
}

#[test]
fn a_buffer_is_not_reused_while_a_peer_reads_it() {
    type Buffer = Option<Arc<UnsafeCell<usize>>>;
    explore::<Buffer>(2, |rendezvous, rank| {
        #[expect(clippy::arc_with_non_send_sync, reason = "the rendezvous is its lock")]
        let own = Arc::new(UnsafeCell::new(0));
        // SAFETY: loom fails the test if this races with another access.
        let write = |value| own.with_mut(|buffer| unsafe { *buffer = value });
        write(rank + 1);
        let read = |buffers: &[Buffer]| {
            // SAFETY: as above.
            let peer = buffers[1 - rank].as_ref().unwrap().with(|buffer| unsafe { *buffer });
            assert_eq!(peer, 2 - rank);
            None
        };
        let met = rendezvous.meet(
            (rank, Waiter::Thread),
            &Among(&[0, 1], "copy"),
            Some(Arc::clone(&own)),
            read,
            |_| (),
        );
        assert_eq!(met, Ok(()));
        write(0);
    });
}

#[test]
fn canary_every_scenario_fails_without_the_lock_or_the_notification() {
    let this = || Command::new(std::env::current_exe().unwrap());
    let listed = this().args(["--list", "--skip", "canary"]).output().unwrap().stdout;
    let listed = String::from_utf8(listed).unwrap();
    let scenarios: Vec<_> = listed.lines().filter_map(|line| line.strip_suffix(": test")).collect();
    assert!(scenarios.len() >= 6, "{listed}");
    for scenario in scenarios {
        for (removed, complaint) in [("lock", "Causality violation"), ("notification", "deadlock")]
        {
            let mut command = this();
            command.args([scenario, "--exact", "--nocapture"]).env("RUST_BACKTRACE", "0");
            let output = command.env(sync::REMOVE_VARIABLE, removed).output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            let has_failed = !output.status.success() && said.contains(complaint);
            assert!(has_failed, "{scenario} without the {removed}: {said}");
        }
    }
}
