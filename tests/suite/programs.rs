//! Every stored program passes. A file is a test by being in its folder.

use std::path::Path;

use shardcheck::{Extras, Options, Source, Verifier};
use shardcheck_model::Program;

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
