//! The runtime through its public API. Values and gradients of every op are checked against the
//! reference model by the verifier's suite; these tests cover what programs cannot say.

mod attention;
mod checkpoints;
mod divergence;
mod memory;
mod optimizers;
mod tensors;
mod traffic;
mod transformer;

use shardcheck_core::{Launcher, Mesh, Result, Scheduler};

/// Each rank's result of `body`, under the scheduler.
fn try_on<T>(
    axes: &[(&str, usize)],
    seed: u64,
    body: impl Fn(&Mesh) -> Result<T>,
) -> Vec<Result<T>> {
    let launcher = Launcher::new(axes.iter().map(|(_, size)| size).product());
    launcher.run_scheduled(&mut Scheduler::default(), seed, |rank| body(&rank.mesh(axes.to_vec())?))
}

/// Rank 0's result of `body`, which must succeed on all ranks.
fn on<T>(axes: &[(&str, usize)], body: impl Fn(&Mesh) -> Result<T>) -> T {
    let results = try_on(axes, 0, body)
        .into_iter()
        .map(|result| result.unwrap_or_else(|error| panic!("{error}")));
    results.collect::<Vec<_>>().swap_remove(0)
}

#[track_caller]
fn assert_close(got: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(got.len(), expected.len());
    let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= tolerance * b.abs().max(1.0);
    assert!(got.iter().zip(expected).all(is_close), "got {got:?}, expected {expected:?}");
}
