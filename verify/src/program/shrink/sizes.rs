//! Smaller meshes, tensors and nets. Each edit is made everywhere, so that shapes still fit.

use std::collections::BTreeSet;

use shardcheck_model::limits::MAX_DIMS;
use shardcheck_model::{Argument, Expr, Kind, LayerKind, Op, Param, Placement, Program, Statement};

use super::edit::{arguments_for, edited, integer};
use crate::program::arguments::visit;

/// Smaller sizes to try, ascending. They close in on `size` by halves, so that a threshold is found in few
/// tries, and include those just past a power of two, which have a tail at every block size.
fn below(size: i64) -> BTreeSet<i64> {
    let shifts = 1..=size.max(1).ilog2();
    let closer = shifts.clone().map(|shift| size - (size >> shift));
    let past_blocks = shifts.map(|shift| (1 << shift) + 1).filter(|&each| each > 16);
    let all = [1, 2, 3, size / 2].into_iter().chain(closer).chain(past_blocks);
    all.filter(|each| (1..size).contains(each)).collect()
}

pub(super) fn smaller_mesh(program: &Program) -> Vec<Program> {
    let axes = &program.mesh.axes;
    let mut candidates = Vec::new();
    if axes.len() > 1 {
        candidates.extend((0..axes.len()).map(|axis| without_axis(program, axis)));
    }
    for (index, axis) in axes.iter().enumerate() {
        for size in below(axis.size as i64) {
            candidates.push(edited(program, |copy| copy.mesh.axes[index].size = size as usize));
        }
    }
    candidates
}

fn without_axis(program: &Program, axis: usize) -> Program {
    edited(program, |copy| {
        let name = copy.mesh.axes.remove(axis).name;
        copy.flattened.retain(|flattened| *flattened != name);
        if !copy.mesh.can_flatten(&copy.flattened) {
            copy.flattened.clear();
        }
        let name = Expr::Str(name);
        for statement in copy.statements_mut() {
            statement.arguments.retain(|argument| argument.value != name);
            for at in arguments_for(statement, |param| param.kind == Kind::Placements) {
                if let Expr::List(placements) = at
                    && axis < placements.len()
                {
                    placements.remove(axis);
                }
            }
        }
    })
}

fn holds_sizes(param: &Param) -> bool {
    matches!(param.kind, Kind::Shape | Kind::Layers) || matches!(param.name, "high" | "length")
}

/// Calls `change` on each size, be it a number or arithmetic on the step.
fn for_each_size(program: &mut Program, mut change: impl FnMut(&mut Expr)) {
    for statement in program.statements_mut() {
        for value in arguments_for(statement, holds_sizes) {
            match value {
                Expr::List(sizes) => sizes.iter_mut().for_each(&mut change),
                Expr::Layer(_, sizes) => sizes.iter_mut().for_each(|size| change(&mut size.value)),
                size => change(size),
            }
        }
    }
}

fn sizes_in(program: &Program) -> Vec<Expr> {
    let mut sizes = Vec::new();
    for_each_size(&mut program.clone(), |size| {
        let is_size = integer(size).is_some_and(|int| int >= 0) || matches!(size, Expr::Binary(..));
        if is_size && !sizes.contains(size) {
            sizes.push(size.clone());
        }
    });
    sizes
}

fn resize(program: &mut Program, old: &Expr, new: &Expr) {
    for_each_size(program, |size| {
        if size == old {
            *size = new.clone();
        }
    });
}

pub(super) fn smaller_sizes(program: &Program) -> Vec<Program> {
    let mut candidates = Vec::new();
    for old in sizes_in(program) {
        for new in below(integer(&old).unwrap_or(5)) {
            candidates.push(edited(program, |copy| resize(copy, &old, &new.into())));
        }
    }
    candidates
}

/// Candidates without one dimension, counted from the back as in broadcasting: first in every
/// tensor, then in one.
pub(super) fn without_dimensions(program: &Program) -> Vec<Program> {
    let mut candidates = Vec::new();
    let everywhere_then_each =
        [None].into_iter().chain((0..program.statements().count()).map(Some));
    for only in everywhere_then_each {
        for from_back in 1..=MAX_DIMS {
            let copy = edited(program, |copy| {
                let chosen = copy.statements_mut().enumerate();
                for (_, statement) in
                    chosen.filter(|&(index, _)| only.is_none_or(|only| only == index))
                {
                    drop_dimension(statement, from_back);
                }
            });
            if copy != *program {
                candidates.push(copy);
            }
        }
    }
    candidates
}

fn drop_dimension(statement: &mut Statement, from_back: usize) -> Option<()> {
    let Expr::List(sizes) = arguments_for(statement, |param| param.kind == Kind::Shape).next()?
    else {
        return None;
    };
    let ndim = sizes.len();
    let gone = ndim.checked_sub(from_back)?;
    sizes.remove(gone);
    for at in arguments_for(statement, |param| param.kind == Kind::Placements) {
        visit(at, &mut |expr| {
            if let Expr::Placement(placement) = expr
                && let Ok(Placement::Shard(dim)) = placement.resolve(ndim)
            {
                *placement = match dim {
                    _ if dim == gone => Placement::Replicate,
                    _ => Placement::Shard((dim - usize::from(dim > gone)) as i64),
                };
            }
        });
    }
    Some(())
}

/// Candidates without one layer of every net, or with a simpler layer in its place.
pub(super) fn without_layers(program: &Program) -> Vec<Program> {
    let Some(net) = program.statements().find(|statement| statement.op == Op::Sequential) else {
        return Vec::new();
    };
    let mut candidates = Vec::new();
    for (position, argument) in net.arguments.iter().enumerate() {
        let Expr::Layer(kind, sizes) = &argument.value else { continue };
        let shorter = edited(program, |copy| {
            copy.statements_mut().for_each(|statement| drop_layer(statement, position));
        });
        match (kind, &sizes[..]) {
            // Its neighbours must then agree on a width.
            (LayerKind::Linear, [inputs, outputs, ..]) => {
                for (old, new) in [(inputs, outputs), (outputs, inputs)] {
                    candidates.push(edited(&shorter, |copy| resize(copy, &old.value, &new.value)));
                }
            }
            (
                LayerKind::TransformerBlock
                | LayerKind::CausalSelfAttention
                | LayerKind::LlamaBlock,
                [dim, ..],
            ) => {
                let linear = Expr::Layer(LayerKind::Linear, vec![dim.clone(), dim.clone()]);
                candidates.push(edited(program, |copy| {
                    let arguments = copy.statements_mut().flat_map(|each| &mut each.arguments);
                    arguments
                        .filter(|each| *each == argument)
                        .for_each(|each| each.value = linear.clone());
                }));
            }
            _ => {}
        }
        candidates.push(shorter);
    }
    candidates
}

fn drop_layer(statement: &mut Statement, position: usize) {
    let is_layer = |argument: &Argument| matches!(argument.value, Expr::Layer(..));
    if statement.arguments.get(position).is_some_and(is_layer) {
        statement.arguments.remove(position);
    }
    let gone = position as i64;
    let names_layers =
        |param: &Param| param.kind == Kind::Positions || matches!(param.name, "first" | "second");
    for value in arguments_for(statement, names_layers) {
        if let Expr::List(positions) = value {
            positions.retain(|each| integer(each) != Some(gone));
        }
        visit(value, &mut |expr| {
            if let Some(later) = integer(expr).filter(|&later| later > gone) {
                *expr = (later - 1).into();
            }
        });
    }
}
