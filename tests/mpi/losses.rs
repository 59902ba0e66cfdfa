//! A training job that loses a rank, its link or its agreement: every rank names the cause, and the last
//! checkpoint loads.

use std::path::Path;
use std::process::Command;

use shardcheck_core::Placement::Shard;
use shardcheck_core::nn::{Linear, Module};
use shardcheck_core::optim::{AdamW, Optimizer};
use shardcheck_core::{
    DType, FsdpOptions, Mesh, Process, Rank, Result, checkpoint, fully_shard, launch,
};

use crate::job::{Job, as_rank, assert_mentions, run};
use crate::mistakes::reduce;

const RANKS: usize = 4;
/// The step in which things go wrong, after a checkpoint of each earlier one.
const LAST_STEP: u64 = 3;

fn build(rank: &Rank) -> Result<(Mesh, impl Module, AdamW)> {
    let mesh = rank.mesh([("dp", rank.world_size())])?;
    let net = fully_shard(Linear::new(300, 301), &mesh, FsdpOptions::default())?;
    let optimizer = AdamW::new(net.parameters(), 0.01);
    Ok((mesh, net, optimizer))
}

fn weights(net: &dyn Module) -> Result<Vec<f32>> {
    net.parameters()[0].value()?.values()
}

/// Trains and saves. `mishap` comes between the last step's forward and its backward.
fn train(
    rank: &Rank,
    folder: &Path,
    steps: u64,
    mishap: impl Fn(&Mesh) -> Result<()>,
) -> Result<Vec<f32>> {
    let (mesh, net, mut optimizer) = build(rank)?;
    for step in 1..=steps {
        let batch = mesh.randn(&[8, 300], DType::F32, step, &[Shard(0)])?;
        let loss = net.forward(&batch)?.tanh()?.sum_all()?;
        if step == LAST_STEP {
            mishap(&mesh)?;
        }
        loss.backward()?;
        optimizer.step()?;
        optimizer.zero_grad();
        checkpoint::save(folder, &mesh, &net, Some(&optimizer))?;
    }
    weights(&net)
}

/// The rank named by `VICTIM` meets with `mishap`.
fn suffer(process: &mut Process, mishap: fn(&Mesh) -> Result<()>) -> Result<String> {
    let is_victim = std::env::var("VICTIM").unwrap() == process.rank().to_string();
    let mishap = |mesh: &Mesh| if is_victim { mishap(mesh) } else { Ok(()) };
    run(process, |rank| train(&rank, Path::new("checkpoint"), LAST_STEP, mishap))?;
    Ok("no error".to_owned())
}

/// Gives the errors of the `survivors`, and checks that three threads load the step before the last.
fn errors(job: &Job, victim: usize, survivors: impl Iterator<Item = usize>) -> Vec<String> {
    let mut running = job.start(job.ranks().env("VICTIM", victim.to_string()));
    let errors = survivors.map(|rank| running.outcome(rank)).collect();
    let [saved, again] = ["checkpoint", "again"].map(|name| job.folder.path().join(name));
    let loaded = launch(3, |rank| {
        let (mesh, net, mut optimizer) = build(&rank)?;
        checkpoint::load(&saved, &mesh, &net, Some(&mut optimizer))?;
        weights(&net)
    });
    let expected = launch(RANKS, |rank| train(&rank, &again, LAST_STEP - 1, |_| Ok(())));
    assert!(loaded.unwrap()[0] == expected.unwrap()[0]);
    errors
}

fn shell(command: &str) -> Result<()> {
    assert!(Command::new("sh").args(["-c", command]).status().unwrap().success());
    Ok(())
}

#[test]
fn a_killed_rank_is_named() {
    as_rank(|process| suffer(process, |_| shell("kill -KILL $PPID")));
    for victim in [0, 3] {
        // Otherwise Open MPI may end the survivors before they have spoken.
        let job = Job { mpirun_flags: &["--with-ft", "ulfm"], ..Job::new(RANKS) };
        for error in errors(&job, victim, (0..RANKS).filter(|&rank| rank != victim)) {
            assert_mentions(&error, &[&format!("rank {victim} failed: its process ended")]);
        }
    }
}

#[test]
fn each_side_of_a_cut_link_names_the_other() {
    as_rank(|process| suffer(process, |_| shell("ip link set wire down")));
    let errors = errors(&Job { timeout_s: 5, ..Job::new(RANKS) }, 3, 0..RANKS);
    for (rank, error) in errors.iter().enumerate() {
        let blames =
            |rank| error.contains(&format!("rank {rank} failed: its process did not answer"));
        let is_late = error.ends_with("did not come within 5 s");
        assert!(
            if rank < 2 { blames(2) || blames(3) || is_late } else { blames(0) },
            "{errors:#?}"
        );
    }
}

#[test]
fn a_collective_that_one_rank_adds_is_named() {
    as_rank(|process| suffer(process, |mesh| reduce(mesh, 8, &[Shard(0)]).map(drop)));
    for error in errors(&Job::new(RANKS), 2, 0..RANKS) {
        assert_mentions(
            &error,
            &["ranks diverged", "rank 2 is in all-gather of 2 float32", "FSDP group"],
        );
    }
}
