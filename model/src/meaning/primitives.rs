//! The primitives that most ops are made of, each with its gradient.

use std::rc::Rc;

use super::Var;
use crate::DType;
use crate::numeric::{Ball, Numerics, Tensor};
use crate::shape::{broadcast, numel, offsets, strides};

/// A source index for `gather` that yields zero.
pub(super) const NOWHERE: usize = usize::MAX;

/// How a pointwise primitive treats rounding and partial sums.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arithmetic {
    /// The primitive may work on each rank's part of a partial sum, and rounds.
    Linear,
    /// The primitive may work on each rank's part, and rounds only to give its operands the same placement.
    Selection,
    /// The primitive reduces partial sums first, and rounds.
    Rounded,
    /// The primitive reduces partial sums first, and is exact.
    Exact,
}

/// Applies `function` to broadcast operands. The result has the last operand's dtype, and `slope(operand,
/// inputs, output)` is the derivative with respect to one operand.
pub(super) fn pointwise<'t, const N: usize>(
    operands: [&Var<'t>; N],
    arithmetic: Arithmetic,
    function: impl Fn([Ball; N]) -> Ball,
    slope: impl Fn(usize, [Ball; N], Ball) -> Ball + Copy + 'static,
) -> Var<'t> {
    let (tape, dtype) = (operands[0].tape, operands[N - 1].dtype);
    let widest = |shape: Vec<usize>, operand: &&Var<'_>| {
        broadcast(&shape, &operand.shape).expect("shapes are checked")
    };
    let shape = operands.iter().fold(Vec::new(), widest);
    let operands = operands.map(|operand| operand.expand(&shape));
    let keeps_parts = matches!(arithmetic, Arithmetic::Linear | Arithmetic::Selection);
    let partial = keeps_parts && operands.iter().any(|operand| operand.partial);
    let rounds = partial || matches!(arithmetic, Arithmetic::Linear | Arithmetic::Rounded);
    let rounding = tape.numerics().rounding(dtype, partial);
    let inputs = operands.each_ref().map(|operand| operand.data.clone());
    let at = |inputs: &[Rc<[Ball]>; N], element: usize| inputs.each_ref().map(|data| data[element]);
    let results = (0..numel(&shape)).map(|element| function(at(&inputs, element)));
    let stored =
        results.map(|result| if rounds { rounding.apply(result) } else { result.resolved() });
    let output = Tensor::new(&shape, dtype, stored).partial_if(partial);
    let outputs = output.data.clone();
    tape.record(output, &operands.each_ref(), |operand| {
        let (inputs, outputs) = (inputs.clone(), outputs.clone());
        let rounding = tape.numerics().gradient_rounding(dtype);
        move |gradient| {
            let pull = |(element, &upstream): (usize, &Ball)| {
                rounding.apply(upstream * slope(operand, at(&inputs, element), outputs[element]))
            };
            gradient.with_data(gradient.data.iter().enumerate().map(pull))
        }
    })
}

impl Var<'_> {
    pub(crate) fn reshape(&self, shape: &[usize]) -> Self {
        if self.shape == shape {
            return self.clone();
        }
        self.record_unary(self.reshaped(shape), || {
            let original = self.shape.clone();
            move |gradient| gradient.reshaped(&original)
        })
    }

    /// A tensor whose elements are copies of those at `sources`.
    pub(super) fn gather(&self, shape: &[usize], sources: &[usize]) -> Self {
        self.gather_summing(shape, sources, Numerics::sum)
    }

    /// A `gather` whose backward adds up the gradients of one source with `sum`.
    pub(super) fn gather_summing(
        &self,
        shape: &[usize],
        sources: &[usize],
        sum: fn(Numerics, DType, &[Ball]) -> Ball,
    ) -> Self {
        let copies = sources
            .iter()
            .map(|&source| if source == NOWHERE { Ball::ZERO } else { self.data[source] });
        self.record_unary(Tensor::new(shape, self.dtype, copies).partial_if(self.partial), || {
            let (original, numerics) = (self.shape.clone(), self.numerics());
            let sources = sources.to_vec();
            move |gradient| {
                // Each source's readers form a list, in rising order.
                let mut first = vec![NOWHERE; numel(&original)];
                let mut next = vec![NOWHERE; sources.len()];
                for (reader, &source) in sources.iter().enumerate().rev() {
                    if source != NOWHERE {
                        next[reader] = std::mem::replace(&mut first[source], reader);
                    }
                }
                let mut terms = Vec::new();
                let data = first.into_iter().map(|mut reader| {
                    terms.clear();
                    while reader != NOWHERE {
                        terms.push(gradient.data[reader]);
                        reader = next[reader];
                    }
                    match terms[..] {
                        [] => Ball::ZERO,
                        [only] => only,
                        _ => sum(numerics, gradient.dtype, &terms),
                    }
                });
                Tensor::new(&original, gradient.dtype, data)
            }
        })
    }

    pub(super) fn expand(&self, shape: &[usize]) -> Self {
        if self.data.len() == numel(shape) && !self.data.is_empty() {
            return self.reshape(shape);
        }
        let own = self
            .shape
            .iter()
            .zip(strides(&self.shape))
            .map(|(&size, stride)| if size == 1 { 0 } else { stride });
        let steps: Vec<usize> =
            std::iter::repeat_n(0, shape.len() - self.shape.len()).chain(own).collect();
        self.gather(shape, &offsets(shape, &steps))
    }

    /// Dimension `d` of the result is dimension `order[d]` of `self`.
    pub(super) fn permute(&self, order: &[usize]) -> Self {
        if order.is_sorted() {
            return self.clone();
        }
        let strides = strides(&self.shape);
        let (shape, steps): (Vec<_>, Vec<_>) =
            order.iter().map(|&dim| (self.shape[dim], strides[dim])).unzip();
        self.gather(&shape, &offsets(&shape, &steps))
    }

    /// A cast. Between floating dtypes, each part of a partial sum may be cast separately.
    pub(crate) fn cast(&self, dtype: DType) -> Self {
        let by_parts = self.partial && self.dtype.is_float() && dtype.is_float();
        self.converted(dtype, by_parts, Ball::cast)
    }

    /// The cast of an operand of arithmetic, which a target may leave out or do part by part.
    pub(super) fn maybe_cast(&self, dtype: DType) -> Self {
        self.converted(dtype, self.partial && dtype.is_float(), Ball::maybe_cast)
    }

    fn converted(&self, dtype: DType, by_parts: bool, convert: fn(Ball, DType) -> Ball) -> Self {
        if dtype == self.dtype {
            return self.clone();
        }
        let rounding = self.numerics().rounding(dtype, true);
        let cast = match (self.dtype, by_parts) {
            (DType::BFloat16, _) if dtype == DType::Float32 => self.tensor.clone(),
            (_, true) => self.map(|ball| rounding.apply(ball)),
            (_, false) => self.map(|ball| convert(ball.resolved(), dtype)),
        };
        self.record_unary(Tensor { dtype, ..cast }.partial_if(by_parts), || self.pass_rounded())
    }

    /// The same values after a redistribution, which rounds if the result is a partial sum.
    pub(super) fn redistribute(&self, partial: bool) -> Self {
        let rounding = self.numerics().rounding(self.dtype, true);
        let moved = if partial {
            self.map(|ball| rounding.apply(ball)).partial_if(true)
        } else {
            self.tensor.clone()
        };
        self.record_unary(moved, || self.pass_rounded())
    }

    /// The backward of a copy or a cast, which only rounds the gradient to this tensor's dtype.
    fn pass_rounded(&self) -> impl Fn(&Tensor) -> Tensor + use<> {
        let (dtype, rounding) = (self.dtype, self.numerics().gradient_rounding(self.dtype));
        move |gradient| Tensor { dtype, ..gradient.map(|ball| rounding.apply(ball)) }
    }

    /// Sums each row of `[rows, length]`, which gives `[rows, 1]`.
    pub(super) fn sum_rows(&self) -> Self {
        let (numerics, [rows, length]) = (self.numerics(), [self.shape[0], self.shape[1]]);
        let sums = Tensor::new(
            &[rows, 1],
            self.dtype,
            self.rows().map(|row| numerics.sum(self.dtype, row)),
        );
        self.record_unary(sums.partial_if(numerics.is_distributed()), || {
            move |gradient| {
                let repeated =
                    gradient.data.iter().flat_map(|&ball| std::iter::repeat_n(ball, length));
                Tensor::new(&[rows, length], gradient.dtype, repeated)
            }
        })
    }

    /// Reduces each row of `[rows, length]` by `function`, which gives `[rows, 1]`. `slopes` is its gradient.
    pub(super) fn fold_rows(
        &self,
        function: impl Fn(&[Ball]) -> Ball,
        slopes: impl Fn(&[Ball]) -> Vec<Ball> + Copy + 'static,
    ) -> Self {
        self.record_unary(
            Tensor::new(&[self.shape[0], 1], self.dtype, self.rows().map(function)),
            || {
                let (input, rounding) =
                    (self.tensor.clone(), self.numerics().gradient_rounding(self.dtype));
                move |gradient| {
                    let pull = |(row, &upstream): (&[Ball], &Ball)| {
                        slopes(row).into_iter().map(move |slope| rounding.apply(upstream * slope))
                    };
                    input.with_data(input.rows().zip(gradient.data.iter()).flat_map(pull))
                }
            },
        )
    }

    /// See [`Tensor::dot_rows`].
    pub(super) fn dot_rows(&self, other: &Self) -> Self {
        let numerics = self.numerics();
        self.tape.record(self.tensor.dot_rows(other, numerics), &[self, other], |operand| {
            let factor = if operand == 0 { other.tensor.clone() } else { self.tensor.clone() };
            move |gradient| {
                let gradient = if operand == 0 { gradient.clone() } else { gradient.transposed() };
                gradient.dot_rows(&factor.transposed(), numerics)
            }
        })
    }
}
