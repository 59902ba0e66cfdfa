//! The example's model at a tiny size: every way to shard it trains as one rank does.

#[path = "../../examples/distilgpt2/gpt2.rs"]
mod gpt2;
#[path = "../../examples/finetune/step.rs"]
mod step;

use std::ops::Range;
use std::path::Path;

use shardcheck_core::nn::Module;
use shardcheck_core::optim::AdamW;
use shardcheck_core::{checkpoint, launch};

use crate::assert_close;
use gpt2::{Gpt2, Size};
use step::train_step;

const TINY: Size = Size { vocabulary: 13, positions: 8, width: 8, heads: 2, blocks: 2 };
const MESHES: [&[(&str, usize)]; 5] = [
    &[("dp", 3)],
    &[("replica", 2), ("dp", 2)],
    &[("dp", 2), ("tp", 2)],
    &[("dp", 2), ("tp", 3)],
    &[("replica", 2), ("dp", 2), ("tp", 2)],
];

/// The loss and the gradient's norm of each step, on threads. A run from a later step resumes from
/// `folder`, and every run saves there.
fn train(axes: &[(&str, usize)], steps: Range<usize>, folder: &Path) -> Vec<f32> {
    let sentences: Vec<Vec<i64>> =
        (0..4).map(|row| (0..7).map(|at| (row * 5 + at * at) % 13).collect()).collect();
    let curves = launch(axes.iter().map(|(_, size)| size).product(), |rank| {
        let mesh = rank.mesh(axes.to_vec())?;
        let model = Gpt2::new(TINY, &mesh)?;
        model.seed(5);
        let mut optimizer = AdamW::new(model.parameters(), 1e-2);
        if steps.start > 0 {
            checkpoint::load(folder, &mesh, &model, Some(&mut optimizer))?;
        }
        let curve = steps
            .clone()
            .map(|_| train_step(&model, &mesh, &mut optimizer, &sentences).map(<[f32; 2]>::from));
        let curve = curve.collect::<Result<Vec<_>, _>>()?.concat();
        checkpoint::save(folder, &mesh, &model, Some(&optimizer))?;
        Ok(curve)
    });
    curves.unwrap().swap_remove(0)
}

#[test]
fn every_mesh_trains_as_one_rank_does_and_resumes_on_the_next() {
    let folder = tempfile::tempdir().unwrap();
    let expected = train(&[("dp", 1)], 0..5, folder.path());
    assert!(expected[8] < 0.8 * expected[0], "the loss does not fall: {expected:?}");
    for (at, axes) in MESHES.iter().enumerate() {
        let mut curve = train(axes, 0..2, folder.path());
        curve.extend(train(MESHES[(at + 1) % MESHES.len()], 2..5, folder.path()));
        assert_close(&curve, &expected, 1e-4);
    }
}
