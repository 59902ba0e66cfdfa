//! Random programs: what the generator and the shrinker promise, and that the runtime passes.

use std::cell::RefCell;
use std::collections::HashSet;

use arbitrary::Unstructured;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};
use shardcheck::generate::{self, Kind, well_formed};
use shardcheck::shrink::shrink;
use shardcheck::strategy::programs;
use shardcheck::{Options, Search, Verifier};
use shardcheck_model::{Checker, DType, Expr, LayerKind, Op, Program};

fn config(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 4000,
        ..Config::default()
    }
}

fn of_kind(kind: Kind) -> generate::Options {
    let mut options = generate::Options::default();
    options.kind = Some(kind);
    options
}

fn sample(count: u64) -> impl Iterator<Item = Program> {
    (0..count).map(|case| generate::from_seed(1, case))
}

fn has(program: &Program, op: Op) -> bool {
    program.statements().any(|statement| statement.op == op)
}

fn passes(program: &Program) -> Result<(), TestCaseError> {
    thread_local! {
        static VERIFIER: RefCell<Verifier> = {
            let mut options = Options::default();
            options.ill_shaped = true;
            RefCell::new(Verifier::new(options))
        };
    }
    let outcome = VERIFIER.with_borrow_mut(|verifier| verifier.verify(program));
    prop_assert!(outcome.passed(), "{}\n{program}", outcome.verdict);
    Ok(())
}

proptest! {
    #![proptest_config(config(500))]

    #[test]
    fn tensor_programs_pass(program in programs(of_kind(Kind::Tensor))) {
        passes(&program)?;
    }

    #[test]
    fn training_programs_pass(program in programs(of_kind(Kind::Training))) {
        passes(&program)?;
    }

    #[test]
    fn redistributions_pass(program in programs(of_kind(Kind::Redistribution))) {
        passes(&program)?;
    }

    #[test]
    fn any_bytes_give_a_well_formed_program(
        bytes in prop::collection::vec(prop_oneof![any::<u8>(), Just(0), Just(255)], 0..300),
    ) {
        let program = generate::program(&mut Unstructured::new(&bytes));
        prop_assert!(well_formed(&program), "{program}");
    }
}

proptest! {
    #![proptest_config(config(40))]

    #[test]
    fn loops_stay_bounded_for_a_random_number_of_steps(
        program in prop_oneof![3 => 1..30_u64, 1 => 30..400_u64].prop_flat_map(|steps| {
            let mut options = of_kind(Kind::Looping);
            options.steps = Some(steps);
            programs(options)
        }),
    ) {
        passes(&program)?;
    }
}

#[test]
fn programs_validate_and_print_as_they_parse() {
    let mut options = generate::Options::default();
    options.valid_only = true;
    for case in 0..3000 {
        let program = options.seeded(1, case);
        assert_eq!(program.validate(), Ok(()), "{program}");
        assert_eq!(Program::parse(&program.to_string()).as_ref(), Ok(&program));
    }
}

#[test]
fn every_op_keyword_and_layer_is_written_and_every_seed_is_printed() {
    let (mut written, mut layers) = (HashSet::new(), HashSet::new());
    for program in sample(6000) {
        for statement in program.statements() {
            let (op, params) = (statement.op, statement.op.spec().params);
            let mut given = HashSet::new();
            for (index, argument) in statement.arguments.iter().enumerate() {
                if let Expr::Layer(kind, _) = argument.value {
                    layers.insert(kind);
                    given.insert("layers");
                } else if let Some(keyword) = argument.keyword.as_deref() {
                    given.extend(
                        params.iter().map(|param| param.name).find(|&name| name == keyword),
                    );
                } else {
                    given.insert(params[index].name);
                }
            }
            let seeded = params.iter().any(|param| param.name == "seed");
            assert_eq!(given.contains("seed"), seeded, "{program}");
            written.extend(given.into_iter().map(|name| (op, name)));
        }
    }
    for &op in Op::ALL {
        for param in op.spec().params {
            assert!(written.contains(&(op, param.name)), "{} {}", op.name(), param.name);
        }
    }
    assert_eq!(layers.len(), LayerKind::ALL.len());
}

#[test]
fn the_commands_own_search_finds_nothing_and_reaches_most_combinations_and_pairs() {
    let found = Search::new(Options::default()).cases(12_000).jobs(1).run(|_| {});
    if let Some(case) = found.cases.first() {
        panic!("{}\n{}", case.finding, case.program);
    }
    assert_eq!(found.invalid, 0);
    let summary = found.coverage.summary();
    assert!(summary.reached * 10 >= summary.reachable * 8, "{summary}");
    let missed = &summary.pairs_never_reached;
    assert!(missed.len() * 50 <= summary.pairs, "{missed:?}");
}

#[test]
fn the_mix_has_every_mesh_and_its_share_of_rare_cases() {
    let programs: Vec<_> = sample(6000).collect();
    let meshes: HashSet<_> =
        programs.iter().map(|each| (each.mesh.ranks(), each.mesh.axes.len())).collect();
    assert_eq!(meshes.iter().filter(|(ranks, _)| *ranks <= 8).count(), 8 * 3);
    assert!(meshes.contains(&(64, 1)) || meshes.contains(&(64, 3)));
    let count = |is: fn(&Program) -> bool| programs.iter().filter(|program| is(program)).count();
    assert!((30..=90).contains(&count(|program| program.mesh.ranks() > 8)));
    assert!((15..=60).contains(&count(|program| (300..=450).contains(&program.steps()))));
    assert!((6..=40).contains(&count(|program| program.steps() >= 1000)));
    assert!((60..=200).contains(&count(|program| has(program, Op::Load))));
    assert!((150..=500).contains(&count(|program| program.validate().is_err())));
    assert!(count(|program| program.limits.cache_entries.is_some()) > 1000);
}

#[test]
fn every_dtype_has_sizes_on_both_sides_of_a_block_unless_only_small_cases_are_asked_for() {
    let sizes = |options: &generate::Options, cases: u64| {
        let mut seen = HashSet::new();
        for program in (0..cases).map(|case| options.seeded(1, case)).filter(|it| it.steps() == 0) {
            let mut checker = Checker::new(&program.mesh);
            for instruction in program.instructions(0).flatten() {
                _ = checker.apply(&instruction);
            }
            for (_, tensor) in checker.tensors() {
                seen.extend(tensor.shape.iter().map(|&size| (tensor.dtype, size)));
            }
        }
        seen
    };
    let mut options = generate::Options::default();
    let seen = sizes(&options, 20_000);
    for dtype in DType::ALL {
        assert!(seen.iter().any(|&(own, size)| own == dtype && size > 4096), "{dtype}");
    }
    for size in [64, 192, 256, 1024, 4096].into_iter().flat_map(|it| [it - 1, it, it + 1]) {
        assert!(seen.iter().any(|&(_, own)| own == size), "{size}");
    }
    options.small_only = true;
    assert!(sizes(&options, 2000).iter().all(|&(_, size)| size < 2000));
}

#[test]
fn the_world_size_can_be_fixed() {
    for ranks in [1, 2, 6, 7, 16] {
        let mut options = generate::Options::default();
        options.ranks = Some(ranks);
        assert!((0..50).all(|case| options.seeded(1, case).mesh.ranks() == ranks));
    }
}

#[test]
fn shrinking_tries_only_valid_programs_and_keeps_what_fails() {
    for program in sample(200).filter(|program| program.validate().is_ok()) {
        let Some(op) = program.statements().last().map(|statement| statement.op) else { continue };
        let small = shrink(&program, |candidate| {
            assert_eq!(candidate.validate(), Ok(()), "{candidate}");
            has(candidate, op)
        });
        assert!(has(&small, op) && small.statements().count() <= 5, "{small}");
        assert_eq!((small.mesh.ranks(), small.steps()), (1, 0), "{small}");
    }
}

#[test]
fn shrinking_keeps_an_expectation_true() {
    let text = "mesh(dp=2)\nx = tensor([3, 4])\ny = mul(x, 5)\nz = sum(y)\nexpect(z, 35)\n";
    let program = Program::parse(text).unwrap();
    let small = shrink(&program, |candidate| has(candidate, Op::Expect));
    let outcome = Verifier::new(Options::default()).verify(&small);
    assert!(outcome.passed(), "{}\n{small}", outcome.verdict);
}

#[test]
fn proptest_shrinks_the_program_itself() {
    let failure = TestRunner::new(config(500)).run(&programs(of_kind(Kind::Looping)), |program| {
        prop_assert!(!has(&program, Op::ClipGradNorm));
        Ok(())
    });
    let Err(TestError::Fail(_, small)) = failure else { panic!("no program clipped: {failure:?}") };
    let ops: Vec<_> = small.statements().map(|statement| statement.op).collect();
    assert_eq!(ops, [Op::Sequential, Op::ClipGradNorm], "{small}");
}
