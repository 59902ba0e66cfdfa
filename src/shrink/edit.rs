//! Small tools for editing a copy of a program.

use shardcheck_model::{Expr, Name, Number, Op, Param, Program, Statement};

use crate::generate::repair;

pub(super) fn edited(program: &Program, edit: impl FnOnce(&mut Program)) -> Program {
    let mut copy = program.clone();
    edit(&mut copy);
    copy
}

/// A copy with one statement edited, less the statements that only the old one needed.
pub(super) fn with_statement(
    program: &Program,
    index: usize,
    edit: impl FnOnce(&mut Statement),
) -> Program {
    edited(program, |copy| {
        if let Some(statement) = copy.statements_mut().nth(index) {
            edit(statement);
        }
        drop_orphans(program, copy);
    })
}

/// Removes the statements whose results `old` read and `new` does not.
pub(super) fn drop_orphans(old: &Program, new: &mut Program) {
    let is_read =
        |program: &Program, name: &Name| program.statements().any(|each| reads(each, name));
    loop {
        let orphan = new.statements().position(|statement| {
            statement.target.as_ref().is_some_and(|name| !is_read(new, name) && is_read(old, name))
        });
        let Some(index) = orphan else { return };
        repair::remove(new, index);
    }
}

pub(super) fn reads(statement: &Statement, name: &str) -> bool {
    statement.arguments.iter().any(|argument| argument.value.mentions(name))
}

pub(super) fn children(expr: &Expr) -> Vec<&Expr> {
    match expr {
        Expr::List(items) => items.iter().collect(),
        Expr::Layer(_, arguments) => arguments.iter().map(|argument| &argument.value).collect(),
        Expr::Neg(operand) => vec![operand],
        Expr::Binary(left, _, right) => vec![left, right],
        _ => Vec::new(),
    }
}

pub(super) fn children_mut(expr: &mut Expr) -> Vec<&mut Expr> {
    match expr {
        Expr::List(items) => items.iter_mut().collect(),
        Expr::Layer(_, arguments) => arguments.iter_mut().map(|each| &mut each.value).collect(),
        Expr::Neg(operand) => vec![operand],
        Expr::Binary(left, _, right) => vec![left, right],
        _ => Vec::new(),
    }
}

/// Calls `change` on the expression and then on all that it holds.
pub(crate) fn visit(expr: &mut Expr, change: &mut impl FnMut(&mut Expr)) {
    change(expr);
    children_mut(expr).into_iter().for_each(|child| visit(child, change));
}

pub(super) fn visit_arguments(statement: &mut Statement, change: &mut impl FnMut(&mut Expr)) {
    statement.arguments.iter_mut().for_each(|argument| visit(&mut argument.value, change));
}

/// The parameter that the argument with this index is for.
pub(crate) fn param_of(statement: &Statement, index: usize) -> Option<&'static Param> {
    let params = statement.op.spec().params;
    if let Some(keyword) = statement.arguments[index].keyword.as_deref() {
        return params.iter().find(|param| param.name == keyword);
    }
    // `randint(high, size)` leaves out its first parameter.
    let positional = statement.arguments.iter().filter(|each| each.keyword.is_none()).count();
    let index = index + usize::from(statement.op == Op::Randint && positional == 2);
    params.iter().take(index + 1).find(|param| param.variadic).or(params.get(index))
}

/// The arguments of a statement whose parameters are `wanted`.
pub(super) fn arguments_for(
    statement: &mut Statement,
    wanted: impl Fn(&Param) -> bool,
) -> impl Iterator<Item = &mut Expr> {
    let chosen: Vec<bool> = (0..statement.arguments.len())
        .map(|index| param_of(statement, index).is_some_and(&wanted))
        .collect();
    let arguments = statement.arguments.iter_mut().zip(chosen);
    arguments.filter_map(|(argument, chosen)| chosen.then_some(&mut argument.value))
}

pub(super) fn integer(expr: &Expr) -> Option<i64> {
    if let Expr::Number(Number::Int(int)) = *expr { Some(int) } else { None }
}
