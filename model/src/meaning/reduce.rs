//! Reductions. Each lays its input out as one row for every element of the result.

use super::{Inputs, Var};
use crate::diagnostic::Result;
use crate::numeric::{Ball, Numerics, SMALLEST_NORMAL, Tensor, unit};
use crate::ops::infer::reduce::selected;
use crate::{DType, Op};

/// The dimensions that are kept, then those that are selected.
fn selected_last(selected: &[bool]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..selected.len()).collect();
    order.sort_by_key(|&dim| selected[dim]);
    order
}

impl Var<'_> {
    /// A matrix with one row for each index of the dimensions that are not selected.
    pub(super) fn as_rows(&self, selected: &[bool]) -> Self {
        let size = |wanted| {
            self.shape
                .iter()
                .zip(selected)
                .filter(|&(_, &is)| is == wanted)
                .map(|(size, _)| size)
                .product()
        };
        self.permute(&selected_last(selected)).reshape(&[size(false), size(true)])
    }

    /// Applies a function of rows along the selected dimensions.
    pub(super) fn along(&self, selected: &[bool], function: impl FnOnce(&Self) -> Self) -> Self {
        // An empty tensor may have millions of rows, each with a total of its own.
        if self.data.is_empty() {
            return self.clone();
        }
        let order = selected_last(selected);
        let permuted: Vec<usize> = order.iter().map(|&dim| self.shape[dim]).collect();
        let mut inverse: Vec<usize> = (0..order.len()).collect();
        inverse.sort_by_key(|&position| order[position]);
        function(&self.as_rows(selected)).reshape(&permuted).permute(&inverse)
    }

    pub(super) fn sum_all(&self) -> Self {
        self.reshape(&[1, self.data.len()]).sum_rows()
    }

    pub(super) fn mean_rows(&self) -> Self {
        self.sum_rows().div(&self.number(self.shape[1] as f64))
    }

    /// Subtracts each row's mean from the row.
    pub(super) fn centered(&self) -> Self {
        self.sub(&self.mean_rows())
    }

    /// The largest of each row. Ties share the gradient, or the first takes it all.
    fn max_rows(&self, ties_share: bool) -> Self {
        let slopes = move |row: &[Ball]| {
            let (top, (winners, certain)) = (largest(row), contenders(row));
            let mut slopes =
                vec![if top.is_known() { Ball::ZERO } else { Ball::unknown(0.0) }; row.len()];
            let tied: Vec<usize> =
                winners.iter().copied().filter(|&at| row[at].value == top.value).collect();
            for &at in if ties_share { &tied[..] } else { &tied[..tied.len().min(1)] } {
                slopes[at] = slopes[at]
                    + Ball::exact(if ties_share { 1.0 / tied.len() as f64 } else { 1.0 });
            }
            if !certain {
                winners.iter().for_each(|&at| slopes[at] = slopes[at].widened(1.0));
            }
            slopes
        };
        self.fold_rows(largest, slopes)
    }

    fn cumsum_rows(&self) -> Self {
        let numerics = self.numerics();
        self.record_unary(running_sums(self, numerics, false), || {
            move |gradient| running_sums(gradient, numerics, true)
        })
    }
}

fn largest(row: &[Ball]) -> Ball {
    row.iter().map(|ball| ball.resolved()).reduce(Ball::max).unwrap_or(Ball::ZERO)
}

/// The positions that may hold a row's maximum, and whether all of them certainly do.
fn contenders(row: &[Ball]) -> (Vec<usize>, bool) {
    let floor = row.iter().map(|ball| ball.low()).fold(f64::NEG_INFINITY, f64::max);
    let winners: Vec<usize> =
        (0..row.len()).filter(|&at| !row[at].is_known() || row[at].high() >= floor).collect();
    let certain = winners.len() == 1 || winners.iter().all(|&at| row[at].radius == 0.0);
    (winners, certain)
}

fn running_sums(matrix: &Tensor, numerics: Numerics, from_the_end: bool) -> Tensor {
    let mut data = matrix.data.to_vec();
    for row in data.chunks_mut(matrix.shape[1].max(1)) {
        let (mut total, length) = (Ball::ZERO, row.len());
        for count in 1..=length {
            let element = &mut row[if from_the_end { length - count } else { count - 1 }];
            total = total + *element;
            *element = numerics.summation(matrix.dtype, count).apply(total);
        }
    }
    matrix.with_data(data).partial_if(numerics.is_distributed())
}

/// Adds the error of multiplying a row's elements in any order: each step rounds, and may overflow or underflow.
fn multiplied(product: Ball, row: &[Ball], dtype: DType, numerics: Numerics) -> Ball {
    if !dtype.is_float() {
        return numerics.rounding(dtype, false).apply(product);
    }
    let steps = (row.len() + numerics.ranks) as f64;
    let growth: f64 = row.iter().map(|factor| factor.max_abs().max(1.0)).product();
    let relative = (1.0 + unit(dtype)).powf(steps) - 1.0;
    let error = if growth < 1e38 && row.iter().all(|factor| factor.is_known()) {
        relative * product.max_abs() + steps * SMALLEST_NORMAL * growth
    } else {
        f64::INFINITY
    };
    product.resolved().widened(error)
}

impl<'a> Inputs<'a> {
    /// The input as rows to reduce, cast to the `dtype` argument if there is one and then to `dtype`.
    fn as_rows(&self, dtype: DType) -> Result<Var<'a>> {
        Ok(self.var("input").cast(self.cast_dtype()).cast(dtype).as_rows(&selected(self)?))
    }
}

pub(crate) fn sum<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs.as_rows(inputs.result.dtype)?.sum_rows())
}

pub(crate) fn mean<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs.as_rows(DType::Float32)?.mean_rows().cast(inputs.result.dtype))
}

pub(crate) fn prod<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let (dtype, numerics) = (inputs.result.dtype, inputs.tape.numerics());
    let product = move |row: &[Ball]| {
        multiplied(row.iter().fold(Ball::ONE, |so_far, &x| so_far * x), row, dtype, numerics)
    };
    let slopes = move |row: &[Ball]| {
        // The gradient is the product of the other factors. A target may get it by dividing the full product.
        let running =
            |so_far: &mut Ball, &factor: &Ball| Some(std::mem::replace(so_far, *so_far * factor));
        let after: Vec<Ball> = row.iter().rev().scan(Ball::ONE, running).collect();
        let (relative, absolute) = (
            multiplied(Ball::ONE, row, dtype, numerics),
            multiplied(Ball::ZERO, row, dtype, numerics),
        );
        let slope = |((before, &after), factor): ((Ball, &Ball), &Ball)| {
            let divided =
                if factor.value == 0.0 { 1.0 } else { factor.value.abs().recip().max(1.0) };
            (before * after * relative).resolved().widened(absolute.radius * divided)
        };
        row.iter().scan(Ball::ONE, running).zip(after.iter().rev()).zip(row).map(slope).collect()
    };
    Ok(inputs.as_rows(dtype)?.fold_rows(product, slopes))
}

/// `max`, `min`, `amax` and `amin`.
pub(crate) fn extreme<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let rows = inputs.as_rows(inputs.result.dtype)?;
    let ties_share = matches!(inputs.op, Op::Amax | Op::Amin) || inputs.opt_ints("dim").is_none();
    Ok(if matches!(inputs.op, Op::Max | Op::Amax) {
        rows.max_rows(ties_share)
    } else {
        rows.neg().max_rows(ties_share).neg()
    })
}

/// The index of the first largest or smallest value.
pub(crate) fn argmax<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let rows = inputs.as_rows(inputs.input().dtype)?;
    let rows = if matches!(inputs.op, Op::Argmin | Op::MinIndices) { rows.neg() } else { rows };
    let position = |row: &[Ball]| {
        let (top, (winners, certain)) = (largest(row), contenders(row));
        let first = row.iter().position(|ball| ball.value == top.value).unwrap_or(0) as f64;
        match (top.is_known(), certain) {
            (false, _) => Ball::unknown(first),
            (true, true) => Ball::exact(first),
            (true, false) => Ball::around(first, winners.into_iter().map(|at| at as f64)),
        }
    };
    Ok(inputs.tape.constant(Tensor::new(
        &inputs.result.shape,
        DType::Int64,
        rows.rows().map(position),
    )))
}

/// `var` and `std`.
pub(crate) fn var<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let deviations = inputs.as_rows(DType::Float32)?.centered();
    let (count, correction) = (deviations.shape[1] as f64, inputs.float("correction"));
    let freedom = deviations.number((count - correction).max(0.0));
    let variance = deviations.mul(&deviations).sum_rows().div(&freedom);
    Ok(if inputs.op == Op::Std { variance.sqrt() } else { variance }.cast(inputs.result.dtype))
}

pub(crate) fn norm<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let sizes = inputs.as_rows(DType::Float32)?.abs();
    let norm = match inputs.float("ord") {
        f64::INFINITY => sizes.max_rows(true),
        1.0 => sizes.sum_rows(),
        order => sizes.pow(&sizes.number(order)).sum_rows().root(order),
    };
    Ok(norm.cast(inputs.result.dtype))
}

/// `all` and `any`.
pub(crate) fn logical<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let rows = inputs.as_rows(DType::Bool)?;
    let (start, combine): (_, fn(Ball, Ball) -> Ball) =
        if inputs.op == Op::All { (Ball::ONE, Ball::min) } else { (Ball::ZERO, Ball::max) };
    let truths = rows.rows().map(|row| row.iter().copied().fold(start, combine));
    Ok(inputs.tape.constant(Tensor::new(&inputs.result.shape, DType::Bool, truths)))
}

pub(crate) fn cumsum<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let input = inputs.var("input").cast(inputs.cast_dtype()).cast(inputs.result.dtype);
    Ok(input.along(&selected(inputs)?, Var::cumsum_rows))
}
