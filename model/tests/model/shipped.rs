//! The programs that the project ships.

use std::fs;
use std::path::{Path, PathBuf};

use shardcheck_model::{Op, Program};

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
        let is_ill_shaped = fs::read_to_string(&path).unwrap().contains("# shardcheck: ill-shaped");
        if let Err(mistake) = program.validate_for_evaluation() {
            assert!(
                is_ill_shaped && mistake.cause.binds_runtimes(),
                "{}:{mistake}",
                path.display()
            );
        }
        assert_eq!(Program::parse(&program.to_string()), Ok(program));
    }
}

#[test]
fn every_expect_holds_on_the_model_alone() {
    let expects =
        |program: &Program| program.statements().any(|statement| statement.op == Op::Expect);
    let regressions: Vec<_> = programs("tests/regressions")
        .into_iter()
        .map(|(_, program)| program)
        .filter(expects)
        .collect();
    assert!(regressions.len() >= 12);
    regressions.iter().for_each(|program| drop(crate::evaluate(program)));
}
