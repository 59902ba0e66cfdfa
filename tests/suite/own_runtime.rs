//! A runtime from outside, through the public contract alone.

#[path = "../../examples/ndarray_runtime"]
mod example {
    mod autograd;
    mod sharded;
    pub mod target;
}

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use example::target::{Mistake, Ndarray};
use proptest::test_runner::{Config, TestCaseError, TestError, TestRunner};
use rand_core::{Rng, SeedableRng};
use rand_xorshift::XorShiftRng;
use shardcheck::campaign::Harness;
use shardcheck::contract::{
    Capabilities, Drive, Exit, Failure, Observation, Setup, Target, Work, World, serve,
};
use shardcheck::model::{Op, Program, Subject};
use shardcheck::{Kind, Options, Search, Verdict, Verifier, generate, strategy};
use shardcheck_verify::results::{Report, add_search};

use crate::scratch::{Scratch, expect_status};

const RIGHT: Ndarray = Ndarray { mistake: None };
const WRONG: Ndarray = Ndarray { mistake: Some(Mistake::Mean) };

fn search(target: impl Target + 'static) -> Search {
    Search::with_target(Arc::new(target), Options::default()).cases(2000)
}

#[test]
fn it_passes_on_programs_of_its_own_ops_and_the_report_names_the_oracles_left_out() {
    let found = search(RIGHT).jobs(2).run(|_| {});
    assert!(found.passed() && found.programs == 2000 && found.refused.is_empty(), "{found}");
    let mut report = Report::default();
    add_search(&mut report, 0, &found);
    let left_out = "rejection, traffic, replay, containment";
    assert!(report.to_string().contains(left_out) && found.to_string().contains(left_out));

    let generator = generate::Options::suiting(&RIGHT.capabilities());
    let programs: Vec<_> = (0..500).map(|case| generator.seeded(1, case)).collect();
    let ops: BTreeSet<_> = programs.iter().flat_map(Program::statements).map(|it| it.op).collect();
    assert_eq!(ops, RIGHT.capabilities().language.ops.into_iter().collect());
}

#[test]
fn its_mistake_is_found_and_shrunk() {
    let found = search(WRONG).run(|_| {});
    let [case] = &found.cases[..] else { panic!("{found}") };
    assert_eq!((&*case.finding.cause, case.program.statements().count()), ("value-mean", 2));
    assert!(!found.passed() && found.to_string().contains(&case.program.to_string()));
}

#[test]
fn proptest_finds_it_too_and_shrinks_within_the_language() {
    let verifier =
        std::cell::RefCell::new(Verifier::with_target(Arc::new(WRONG), Options::default()));
    let config = Config { cases: 2000, failure_persistence: None, ..Config::default() };
    let rng = TestRunner::deterministic().new_rng();
    let result =
        TestRunner::new_with_rng(config, rng).run(&strategy::with_target(&WRONG), |program| {
            match verifier.borrow_mut().verify(&program).verdict {
                Verdict::Pass => Ok(()),
                verdict => Err(TestCaseError::fail(verdict.to_string())),
            }
        });
    let Err(TestError::Fail(reason, small)) = result else { panic!("{result:?}") };
    assert!(reason.message().starts_with("error[value]"), "{reason}");
    assert_eq!(small.statements().count(), 2, "{small}");
}

#[test]
fn what_it_lacks_is_refused_or_unchecked_and_never_passes() {
    let mut verifier = Verifier::with_target(Arc::new(RIGHT), Options::default());
    let lacks = [
        ("mesh(dp=2)\nx = randn([3])\ny = exp(x)", "`exp`"),
        ("mesh(dp=2)\nx = randn([3], dtype=bfloat16)", "bfloat16"),
        ("mesh(dp=2)\nx = randn([3], at=[Partial(\"max\")])", "Partial(\"max\")"),
        ("mesh(dp=2, tp=2)\nx = randn([3])", "meshes of 2 axes"),
    ];
    for (text, lack) in lacks {
        let verdict = verifier.verify(&Program::parse(text).unwrap()).verdict;
        assert_eq!(verdict, Verdict::Refused(format!("the ndarray runtime has no {lack}")));
    }
    let looping = Program::parse("mesh(dp=2)\nfor i in range(3):\n    x = randn([3])").unwrap();
    let mut verifier = Verifier::with_target(Arc::new(Broken(&[Op::Randn])), Options::default());
    let verdict = verifier.leak(&looping, None, &|_| {}).verdict;
    assert_eq!(verdict, Verdict::Unchecked("broken keeps no census".to_owned()));
}

#[test]
fn its_fuzz_harness_passes_it_and_panics_on_the_planted_leak() {
    let fuzz = |target: Ndarray| {
        let (mut harness, mut random) =
            (Harness::with_target(target), XorShiftRng::seed_from_u64(1));
        (0..300).all(|_| {
            let mut input = [0; 512];
            random.fill_bytes(&mut input);
            harness.check(generate::Kind::Tensor, &input)
        })
    };
    assert!(fuzz(RIGHT));
    let panic =
        std::panic::catch_unwind(|| fuzz(Ndarray { mistake: Some(Mistake::Leak) })).unwrap_err();
    assert!(panic.downcast_ref::<String>().unwrap().starts_with("finding=leak-specs"));
}

/// Runs the example's binary, which `cargo test` builds beside the command.
#[track_caller]
fn run_example(scratch: &Scratch, mistake: &str, line: &str, status: i32) -> String {
    let binary =
        Path::new(env!("CARGO_BIN_EXE_shardcheck")).with_file_name("examples/ndarray_runtime");
    let mut command = Command::new(binary);
    command.args(shlex::split(line).unwrap()).env("MISTAKE", mistake).current_dir(scratch.path(""));
    let output = command.output().expect("run `cargo build --examples` first");
    let (out, err) = expect_status(output, status);
    out + &err
}

#[test]
fn its_heap_report_finds_the_planted_leak_and_names_its_line() {
    let scratch =
        Scratch::with("train.shard", include_str!("../../examples/ndarray_runtime/train.shard"));
    let measure = "check --workloads-only --workload train.shard --out";
    // The second run must recognize the first one's heap profile as its own.
    for _ in 0..2 {
        run_example(&scratch, "", &format!("{measure} base"), 0);
    }
    run_example(&scratch, "leak", &format!("{measure} head"), 1);
    let page = run_example(&scratch, "", "compare base head", 1);
    assert!(page.contains("`train.shard` grows by 1 spec, 1 reference, "), "{page}");
    assert!(page.contains("allocated at `ndarray_runtime/sharded.rs:"), "{page}");
    assert!(run_example(&scratch, "", "check --workloads-only", 2).contains("--workload"));
    assert!(run_example(&scratch, "", "check --inject event-leak", 2).contains("its own runtime"));
}

#[test]
fn its_campaign_finds_the_planted_leak_and_the_next_one_sees_it_fixed() {
    let scratch = Scratch::new();
    let out = run_example(&scratch, "leak", "campaign --time 1s --jobs 2", 1);
    assert!(
        out.contains("leak-specs: new")
            && out.contains("ndarray_runtime run shardcheck-campaign/leak-specs/"),
        "{out}"
    );
    let out = run_example(&scratch, "", "campaign --time 1s --jobs 2", 0);
    assert!(out.contains("Not seen again: leak-specs"), "{out}");
}

/// Has these ops, and does nothing right.
#[derive(Clone, Copy)]
struct Broken(&'static [Op]);

impl Target for Broken {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::new("broken");
        capabilities.language.ops = self.0.to_vec();
        capabilities
    }

    fn launch(&self, setup: &Setup<'_>, drive: &mut Drive<'_>) -> Vec<Exit> {
        serve(*self, setup, drive)
    }
}

impl World for Broken {
    fn execute(&mut self, work: &Work) -> Result<(), Failure> {
        assert_ne!(work.instruction.op, Op::Full, "not written yet");
        Ok(())
    }

    fn observe(&mut self, _: &Subject, _: usize) -> Result<Observation, Failure> {
        Ok(Observation::Deferred)
    }
}

#[test]
fn a_target_that_panics_shows_nothing_or_has_no_ops_does_not_pass() {
    let found = search(Broken(&[Op::Full, Op::Neg])).run(|_| {});
    assert_eq!(found.cases[0].finding.kind, Kind::Crash);
    assert!(found.to_string().contains("not written yet"), "{found}");
    let found = search(Broken(&[Op::Randn, Op::Neg])).run(|_| {});
    assert!(found.to_string().contains("is missing"), "{found}");
    for ops in [&[][..], &[Op::Neg]] {
        assert!(!search(Broken(ops)).cases(50).run(|_| {}).passed());
    }
}
