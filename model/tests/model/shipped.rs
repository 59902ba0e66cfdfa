//! The programs that the project ships.

use std::fs;
use std::path::{Path, PathBuf};

use shardcheck_model::{Evaluator, Op, Program};

fn programs(folder: &str) -> Vec<(PathBuf, Program)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder);
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let parse = |path: PathBuf| match Program::parse_bytes(&fs::read(&path).unwrap()) {
        Ok(program) => (path, program),
        Err(error) => panic!("{}:{error}", path.display()),
    };
    let programs: Vec<_> = paths
        .filter(|path| path.extension().is_some_and(|end| end == "shard"))
        .map(parse)
        .collect();
    assert!(!programs.is_empty());
    programs
}

#[test]
fn all_are_valid_and_print_back() {
    for (path, program) in programs("workloads").into_iter().chain(programs("tests/regressions")) {
        assert_eq!(program.validate(), Ok(()), "{}", path.display());
        assert_eq!(Program::parse(&program.to_string()), Ok(program));
    }
}

#[test]
fn every_expect_holds_on_the_model_alone() {
    let mut expects = 0;
    for (path, mut program) in
        programs("workloads").into_iter().chain(programs("tests/regressions"))
    {
        if !program.statements().any(|statement| statement.op == Op::Expect) {
            program.repeat.iter_mut().for_each(|repeat| repeat.count = repeat.count.min(1));
            program.after.clear();
        }
        let mut model = Evaluator::new(&program.mesh);
        for instruction in program.instructions(0).map(Result::unwrap) {
            model.apply(&instruction).unwrap();
            if instruction.op == Op::Expect {
                assert_eq!(
                    model.expect(&instruction),
                    Ok(()),
                    "{}:{}",
                    path.display(),
                    instruction.position
                );
                expects += 1;
            }
        }
    }
    assert!(expects >= 14);
}
