//! The model's tests.

mod accounting;
mod checker;
mod gross_errors;
mod layouts;
mod reference;
mod shipped;
mod syntax;
mod tolerances;
mod typed;
mod values;

use shardcheck_model::{Evaluator, Op, Program};

/// A program on two ranks, unless it brings its own mesh. `; ` ends a line.
fn program(text: &str) -> Program {
    let mesh = if text.starts_with("mesh") { "" } else { "mesh(dp=2)\n" };
    Program::parse(&format!("{mesh}{}", text.replace("; ", "\n")))
        .unwrap_or_else(|error| panic!("{text}: {error}"))
}

/// Runs a program on the model alone, and holds it to its `expect` lines.
fn evaluate(program: &Program) -> Evaluator {
    let mut model = Evaluator::new(&program.mesh);
    for instruction in program.instructions(0).map(Result::unwrap) {
        model.apply(&instruction).unwrap_or_else(|error| panic!("{error}\n{program}"));
        if instruction.op == Op::Expect {
            model
                .expect(&instruction)
                .unwrap_or_else(|error| panic!("{}: {error}\n{program}", instruction.position));
        }
    }
    model
}
