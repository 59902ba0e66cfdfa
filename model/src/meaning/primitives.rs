//! The primitives that most ops are made of, each with its gradient.

use std::rc::Rc;

use super::Var;
use crate::DType;
use crate::numeric::{Ball, Tensor};
use crate::shape::{broadcast, numel, offsets, strides};

/// In a `gather`, an element that comes from nowhere and is zero.
pub(super) const NOWHERE: usize = usize::MAX;

/// How a pointwise primitive treats rounding and pending sums.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arithmetic {
    /// It may work part by part, and rounds.
    Linear,
    /// It may work part by part. It rounds only to bring its operands to one kind of part.
    Selection,
    /// It resolves pending sums first, and rounds.
    Rounded,
    /// It resolves pending sums first, and is exact.
    Exact,
}

/// A function of broadcast operands, whose result has the last one's dtype.
/// `slope(operand, inputs, output)` is its derivative.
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
    let pending = keeps_parts && operands.iter().any(|operand| operand.pending);
    let rounds = pending || matches!(arithmetic, Arithmetic::Linear | Arithmetic::Rounded);
    let rounding = tape.machine.rounding(dtype, pending);
    let inputs = operands.each_ref().map(|operand| operand.data.clone());
    let at = |inputs: &[Rc<[Ball]>; N], element: usize| inputs.each_ref().map(|data| data[element]);
    let results = (0..numel(&shape)).map(|element| function(at(&inputs, element)));
    let stored =
        results.map(|result| if rounds { rounding.apply(result) } else { result.settled() });
    let output = Tensor::new(&shape, dtype, stored).pending_if(pending);
    let outputs = output.data.clone();
    tape.record(output, &operands.each_ref(), |operand| {
        let (inputs, outputs) = (inputs.clone(), outputs.clone());
        let rounding = tape.machine.gradient_rounding(dtype);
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
        self.gives(self.reshaped(shape), || {
            let original = self.shape.clone();
            move |gradient| gradient.reshaped(&original)
        })
    }

    /// A tensor whose elements are copies of those at `sources`.
    pub(super) fn gather(&self, shape: &[usize], sources: &[usize]) -> Self {
        let copies = sources
            .iter()
            .map(|&source| if source == NOWHERE { Ball::ZERO } else { self.data[source] });
        self.gives(Tensor::new(shape, self.dtype, copies).pending_if(self.pending), || {
            let (original, machine) = (self.shape.clone(), self.machine());
            let mut readers: Vec<(usize, usize)> = sources.iter().copied().zip(0..).collect();
            readers.sort_unstable();
            move |gradient| {
                let mut data = vec![Ball::ZERO; numel(&original)];
                for group in readers.chunk_by(|a, b| a.0 == b.0) {
                    match *group {
                        [(NOWHERE, _), ..] => {}
                        [(source, reader)] => data[source] = gradient.data[reader],
                        _ => {
                            let terms: Vec<Ball> =
                                group.iter().map(|&(_, reader)| gradient.data[reader]).collect();
                            data[group[0].0] = machine.sum(gradient.dtype, &terms);
                        }
                    }
                }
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

    /// Dimension `d` of the result is dimension `order[d]` of this.
    pub(super) fn permute(&self, order: &[usize]) -> Self {
        if order.is_sorted() {
            return self.clone();
        }
        let strides = strides(&self.shape);
        let (shape, steps): (Vec<_>, Vec<_>) =
            order.iter().map(|&dim| (self.shape[dim], strides[dim])).unzip();
        self.gather(&shape, &offsets(&shape, &steps))
    }

    /// A cast. Between floats, a pending sum may be cast part by part.
    pub(crate) fn cast(&self, dtype: DType) -> Self {
        let by_parts = self.pending && self.dtype.is_float() && dtype.is_float();
        self.converted(dtype, by_parts, Ball::cast)
    }

    /// The cast of an operand of arithmetic, which a target may leave out or do part by part.
    pub(super) fn maybe_cast(&self, dtype: DType) -> Self {
        self.converted(dtype, self.pending && dtype.is_float(), Ball::maybe_cast)
    }

    fn converted(&self, dtype: DType, by_parts: bool, convert: fn(Ball, DType) -> Ball) -> Self {
        if dtype == self.dtype {
            return self.clone();
        }
        let rounding = self.machine().rounding(dtype, true);
        let cast = match (self.dtype, by_parts) {
            (DType::BFloat16, _) if dtype == DType::Float32 => self.tensor.clone(),
            (_, true) => self.map(|ball| rounding.apply(ball)),
            (_, false) => self.map(|ball| convert(ball.settled(), dtype)),
        };
        self.gives(Tensor { dtype, ..cast }.pending_if(by_parts), || self.pass_rounded())
    }

    /// The same values, which the target now holds as a pending sum if `pending` says so.
    pub(super) fn redistribute(&self, pending: bool) -> Self {
        let rounding = self.machine().rounding(self.dtype, true);
        let moved = if pending {
            self.map(|ball| rounding.apply(ball)).pending_if(true)
        } else {
            self.tensor.clone()
        };
        self.gives(moved, || self.pass_rounded())
    }

    /// The pullback that only stores the gradient again, in this tensor's dtype.
    fn pass_rounded(&self) -> impl Fn(&Tensor) -> Tensor + use<> {
        let (dtype, rounding) = (self.dtype, self.machine().gradient_rounding(self.dtype));
        move |gradient| Tensor { dtype, ..gradient.map(|ball| rounding.apply(ball)) }
    }

    /// `[rows, length]` gives `[rows, 1]`.
    pub(super) fn sum_rows(&self) -> Self {
        let (machine, [rows, length]) = (self.machine(), [self.shape[0], self.shape[1]]);
        let sums = Tensor::new(
            &[rows, 1],
            self.dtype,
            self.rows().map(|row| machine.sum(self.dtype, row)),
        );
        self.gives(sums.pending_if(machine.is_distributed()), || {
            move |gradient| {
                let repeated =
                    gradient.data.iter().flat_map(|&ball| std::iter::repeat_n(ball, length));
                Tensor::new(&[rows, length], gradient.dtype, repeated)
            }
        })
    }

    /// A function of each row of `[rows, length]`, which gives `[rows, 1]`. `slopes` is its gradient.
    pub(super) fn fold_rows(
        &self,
        function: impl Fn(&[Ball]) -> Ball,
        slopes: impl Fn(&[Ball]) -> Vec<Ball> + Copy + 'static,
    ) -> Self {
        self.gives(Tensor::new(&[self.shape[0], 1], self.dtype, self.rows().map(function)), || {
            let (input, rounding) =
                (self.tensor.clone(), self.machine().gradient_rounding(self.dtype));
            move |gradient| {
                let pull = |(row, &upstream): (&[Ball], &Ball)| {
                    slopes(row).into_iter().map(move |slope| rounding.apply(upstream * slope))
                };
                input.with_data(input.rows().zip(gradient.data.iter()).flat_map(pull))
            }
        })
    }

    /// See [`Tensor::dot_rows`].
    pub(super) fn dot_rows(&self, other: &Self) -> Self {
        let machine = self.machine();
        self.tape.record(self.tensor.dot_rows(other, machine), &[self, other], |operand| {
            let factor = if operand == 0 { other.tensor.clone() } else { self.tensor.clone() };
            move |gradient| {
                let gradient = if operand == 0 { gradient.clone() } else { gradient.transposed() };
                gradient.dot_rows(&factor.transposed(), machine)
            }
        })
    }
}
