//! The ordinary random cases find every injected fault, and the finding shrinks to a few lines.

use shardcheck::{Extras, Fault, Options, Search, Verifier};
use shardcheck_model::{Op, Program};

const MAX_CASES: u64 = 20_000;

fn statement_limit(program: &Program) -> usize {
    if program.statements().any(|statement| statement.op == Op::Sequential) { 12 } else { 8 }
}

fn find(fault: Fault) -> Result<(), String> {
    let mut options = Options::default();
    options.fault = Some(fault);
    let found = Search::new(options.clone()).cases(MAX_CASES).jobs(1).run(|_| {});
    let case = found.cases.first().ok_or(format!("not found in {MAX_CASES} cases"))?;
    if case.program.statements().count() > statement_limit(&case.program) {
        return Err(format!("the shrunk program is too long:\n{}", case.program));
    }
    // What a user would replay is the text.
    let saved = Program::parse(&case.program.to_string()).map_err(|error| error.to_string())?;
    options.seed = case.seed;
    // As `shardcheck run` does, so that a short loop is extended.
    options.extras = Extras::Always;
    options.ill_shaped = case.ill_shaped;
    let replayed = Verifier::new(options.clone()).verify(&saved);
    if replayed.finding().map(|finding| finding.kind) != Some(case.finding.kind) {
        return Err(format!("a replay gives: {}\n{saved}", replayed.verdict));
    }
    options.fault = None;
    let mended = Verifier::new(options).verify(&saved);
    if !mended.passed() {
        return Err(format!("it fails without the fault: {}\n{saved}", mended.verdict));
    }
    Ok(())
}

#[test]
fn each_count_of_the_census_is_moved_by_a_fault() {
    let counts = [
        (Fault::ScalarSpecLeak, "spec references"),
        (Fault::UnboundedCache, "cache entries"),
        (Fault::AutogradCycle, "autograd nodes"),
        (Fault::GatheredNotReleased, "buffer"),
        (Fault::UnboundedPool, "pooled"),
        (Fault::EventLeak, "events"),
        (Fault::UnretiredCollective, "pending collectives"),
    ];
    for (fault, count) in counts {
        let mut options = Options::default();
        options.fault = Some(fault);
        let found = Search::new(options).cases(200).keep_going(true).run(|_| {});
        assert!(found.cases.iter().any(|it| it.finding.to_string().contains(count)), "{found}");
    }
}

#[test]
fn a_lost_half_of_a_bfloat16_gradient_is_found_at_every_width() {
    let text = include_str!("../regressions/bf16-lost-accumulation.shard");
    for width in ["8", "32", "64", "128", "256", "512"] {
        let program = Program::parse(&text.replace("128", width)).unwrap();
        let mut options = Options::default();
        options.extras = Extras::Never;
        assert!(Verifier::new(options.clone()).verify(&program).passed(), "{width}");
        options.fault = Some(Fault::LostAccumulation);
        assert!(Verifier::new(options).verify(&program).finding().is_some(), "{width}");
    }
}

#[test]
fn every_fault_is_found_and_shrunk() {
    assert!(Fault::ALL.len() >= 20);
    let missed: Vec<String> = Fault::ALL
        .iter()
        .filter_map(|&fault| Some(format!("{}: {}", fault.name(), find(fault).err()?)))
        .collect();
    assert!(missed.is_empty(), "{}", missed.join("\n"));
}
