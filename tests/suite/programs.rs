//! Every stored program passes. A file is a test by being in its folder.

use std::path::Path;

use shardcheck::{Extras, Options, Source, Verifier};
use shardcheck_model::Program;

use crate::scratch::Scratch;

/// A workload's later steps are the leak checks' business, and the model is slow on a large net.
const WORKLOAD_STEPS: u64 = 3;

fn folder(path: &str) -> Vec<Source> {
    Source::open_all(&Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

fn assert_passes(source: &Source, extras: Extras, seed: u64) {
    source.check(Program::validate_for_evaluation).unwrap_or_else(|error| panic!("{error}"));
    let mut options = Options::default();
    (options.extras, options.seed, options.ill_shaped) = (extras, seed, source.is_ill_shaped());
    let outcome = Verifier::new(options).verify(&source.program);
    assert!(outcome.passed(), "{} with seed {seed}: {}", source.name, outcome.verdict);
}

#[test]
fn every_regression_passes_under_every_oracle() {
    for source in folder("tests/regressions") {
        // The seed decides the schedule and the failure that is injected.
        (0..4).for_each(|seed| assert_passes(&source, Extras::Always, seed));
    }
}

#[test]
fn every_workload_agrees_with_the_model() {
    for mut source in folder("workloads") {
        source.program.repeat.as_mut().expect("a workload has a loop").count = WORKLOAD_STEPS;
        assert_passes(&source, Extras::Never, 0);
    }
}

#[test]
fn every_workload_is_bundled() {
    let mut bundled: Vec<_> = Source::bundled().map(|source| source.unwrap().text).collect();
    let mut stored: Vec<_> = folder("workloads").into_iter().map(|source| source.text).collect();
    bundled.sort();
    stored.sort();
    assert_eq!(bundled, stored);
}

fn bfloat16_net(block: &str, depth: usize) -> String {
    let blocks = vec![block; depth].join(", ");
    format!(
        "mesh(dp=2)
net = Sequential(Embedding(23, 32), {blocks}, LayerNorm(32), Linear(32, 23), recompute=[1])
fully_shard(net, per_layer=True, param_dtype=bfloat16)
y = forward(net, randint(0, 23, [4, 16], at=[Shard(0)]))
backward(cross_entropy(y.transpose(1, 2), randint(0, 23, [4, 16])))
"
    )
}

#[test]
fn a_transformer_in_bfloat16_is_checked_at_any_depth() {
    for block in ["TransformerBlock(32, 4, 64)", "LlamaBlock(32, 4, 2, 64)"] {
        for depth in [1, 4, 16] {
            let program = Program::parse(&bfloat16_net(block, depth)).unwrap();
            let outcome = Verifier::new(Options::default()).verify(&program);
            assert!(outcome.passed(), "{depth} of {block}: {}", outcome.verdict);
            let (checked, unchecked) = (outcome.checked, outcome.unchecked);
            assert!(unchecked * 19 <= checked, "{depth} of {block}: {unchecked} beside {checked}");
            assert_eq!(outcome.unchecked_names, [""; 0], "{depth} of {block}");
        }
    }
}

#[test]
fn a_wrong_gradient_inside_a_block_is_found_in_bfloat16() {
    let text = bfloat16_net("TransformerBlock(32, 4, 64)", 4).replace("LayerNorm(32), ", "");
    let mut options = Options::default();
    options.fault = Some("fused-norm-mean".parse().unwrap());
    let outcome = Verifier::new(options).verify(&Program::parse(&text).unwrap());
    let message = &outcome.finding().unwrap().message;
    assert!(message.starts_with("the gradient of `residual` of layer 4"), "{message}");
}

#[test]
fn a_computed_tensor_that_went_unchecked_is_no_pass() {
    let scratch = Scratch::with("log.shard", "mesh(dp=2)\nx = full([2], -1.0)\ny = log(x)\n");
    let (_, err) = scratch.run("run log.shard", 3);
    assert!(err.contains("no element of y could be checked"), "{err}");
    Scratch::with("given.shard", "mesh(dp=2)\nx = full([2], inf)\n").run("run given.shard", 0);
    let close = "mesh(dp=2)\nx = randn(9, at=[Shard(0)])\nassert_close(x.sum(), x.flip(0).sum())\n";
    Scratch::with("close.shard", close).run("run close.shard", 0);
}
