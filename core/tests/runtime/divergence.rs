//! Ranks that take different paths get an error: never a hang, never a wrong number.

use shardcheck_core::Placement::{Replicate, Shard};
use shardcheck_core::nn::{Linear, Module, Sequential};
use shardcheck_core::{DType, Error, FsdpOptions, Launcher, Mesh, Result, fully_shard, launch};

use crate::try_on;

/// The message that every rank gets from `body`, on every schedule.
#[track_caller]
fn assert_all_fail(axes: &[(&str, usize)], body: impl Fn(&Mesh) -> Result<()>, parts: &[&str]) {
    for seed in 0..20 {
        for result in try_on(axes, seed, |mesh| body(mesh).and_then(|()| mesh.rank().barrier())) {
            let message = result.expect_err("a rank succeeded").to_string();
            assert!(parts.iter().all(|part| message.contains(part)), "seed {seed}: {message}");
        }
    }
}

fn gather(mesh: &Mesh, axis: usize) -> Result<()> {
    let mut at = mesh.replicated();
    at[axis] = Shard(0);
    mesh.full(&[4], 1, DType::F32, &at)?.values::<f32>().map(drop)
}

#[test]
fn gathering_different_groups_of_equal_size_names_both() {
    let body = |mesh: &Mesh| {
        let layer = |name| fully_shard(Linear::new(4, 4), mesh, FsdpOptions::default().name(name));
        let experts = [layer("left")?, layer("right")?];
        experts[mesh.rank().index()]
            .forward(&mesh.full(&[2, 4], 1, DType::F32, &[Shard(0)])?)
            .map(drop)
    };
    assert_all_fail(&[("dp", 2)], body, &["\"left\"", "\"right\""]);
}

#[test]
fn groups_without_a_name_are_told_apart_by_their_numbers() {
    let body = |mesh: &Mesh| {
        let layer = || fully_shard(Linear::new(4, 4), mesh, FsdpOptions::default());
        let experts = [layer()?, layer()?];
        experts[mesh.rank().index()]
            .forward(&mesh.full(&[2, 4], 1, DType::F32, &[Shard(0)])?)
            .map(drop)
    };
    assert_all_fail(&[("dp", 2)], body, &["FSDP group \"Linear #"]);
}

#[test]
fn using_different_layers_of_one_group_names_it() {
    for (axes, options) in [
        (vec![("dp", 2)], FsdpOptions::default()),
        (vec![("replica", 2), ("dp", 1)], FsdpOptions::default().replicate("replica")),
    ] {
        let body = |mesh: &Mesh| {
            let layers: Sequential = (0..2).map(|_| Linear::new(4, 4)).collect();
            let net = fully_shard(layers, mesh, options.clone().name("experts"))?;
            let input = mesh.full(&[2, 4], 1, DType::F32, &vec![Shard(0); axes.len()])?;
            let own = net.call(&input, |layers, input| {
                layers.forward_skipping(input, &[mesh.rank().index()])
            })?;
            own.sum_all()?.backward()
        };
        assert_all_fail(&axes, body, &["\"experts\""]);
    }
}

#[test]
fn a_cycle_of_waits_is_an_error() {
    let body =
        |mesh: &Mesh| gather(mesh, usize::from(mesh.coordinates()[0] == mesh.coordinates()[1]));
    assert_all_fail(&[("a", 2), ("b", 2)], body, &["all ranks wait", "rank 3"]);
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    for seed in 0..20 {
        let results = try_on(&[("dp", 3)], seed, |mesh| {
            if mesh.rank().index() == 1 { Ok(()) } else { gather(mesh, 0) }
        });
        for rank in [0, 2] {
            assert!(
                matches!(&results[rank], Err(Error::Divergence(why)) if why.contains("rank 1 has left"))
            );
        }
    }
}

#[test]
fn a_panic_on_a_thread_reaches_the_others_and_is_the_cause() {
    let body = |rank: shardcheck_core::Rank| {
        assert!(rank.index() != 2, "on purpose");
        gather(&rank.mesh([("dp", 3)])?, 0)
    };
    let results = Launcher::new(3).run_on_threads(body);
    assert!(
        results[..2].iter().all(|result| matches!(result, Err(Error::PeerFailed { rank: 2, .. })))
    );
    assert!(
        matches!(launch(3, body), Err(Error::Panicked { rank: 2, message }) if message == "on purpose")
    );
}

#[test]
fn a_seed_replays_its_schedule() {
    let order = |seed| {
        let order = std::cell::RefCell::new(Vec::new());
        try_on(&[("dp", 4)], seed, |mesh| {
            (0..5).try_for_each(|_| {
                order.borrow_mut().push(mesh.rank().index());
                mesh.full(&[4], 1, DType::F32, &[Shard(0)])?.redistribute(&[Replicate]).map(drop)
            })
        });
        order.into_inner()
    };
    assert_eq!(order(7), order(7));
    assert_ne!(order(7), order(8));
}
