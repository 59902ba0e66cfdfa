//! The model's tensors, and the operations on them that both directions of autograd use.

use std::rc::Rc;

use super::{Ball, Machine};
use crate::{DType, Dense};

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub shape: Vec<usize>,
    pub dtype: DType,
    /// Row-major.
    pub data: Rc<[Ball]>,
    /// Whether the target may hold it as a pending sum.
    pub pending: bool,
    /// Whether its radii are estimates, which hold for the tensor's norm rather than for each element.
    pub estimated: bool,
}

impl Tensor {
    pub fn new(shape: &[usize], dtype: DType, data: impl IntoIterator<Item = Ball>) -> Self {
        Self {
            shape: shape.to_vec(),
            dtype,
            data: data.into_iter().collect(),
            pending: false,
            estimated: false,
        }
    }

    pub fn stored(dense: &Dense) -> Self {
        Self::new(
            &dense.shape,
            dense.dtype,
            dense.values.iter().map(|&value| Ball::stored(value, dense.dtype)),
        )
    }

    pub fn pending_if(self, pending: bool) -> Self {
        Self { pending, ..self }
    }

    /// Other elements under the same shape, dtype and flags.
    pub fn with_data(&self, data: impl IntoIterator<Item = Ball>) -> Self {
        Self { shape: self.shape.clone(), data: data.into_iter().collect(), ..*self }
    }

    pub fn map(&self, function: impl Fn(Ball) -> Ball) -> Self {
        self.with_data(self.data.iter().map(|&ball| function(ball)))
    }

    pub fn reshaped(&self, shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), data: self.data.clone(), ..*self }
    }

    /// The rows of a matrix, also when they are empty.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[Ball]> {
        let length = self.shape[1];
        (0..self.shape[0]).map(move |row| &self.data[row * length..(row + 1) * length])
    }

    /// Adds a gradient to the one so far.
    pub fn accumulate(so_far: &mut Option<Self>, gradient: Self, machine: Machine) {
        *so_far = Some(match so_far.take() {
            None => gradient,
            Some(earlier) => {
                let rounding = machine.rounding(earlier.dtype, true);
                let sums = earlier
                    .data
                    .iter()
                    .zip(gradient.data.iter())
                    .map(|(&a, &b)| rounding.apply(a + b));
                let estimated = earlier.estimated || gradient.estimated;
                Self { estimated, ..earlier.with_data(sums) }.pending_if(machine.is_distributed())
            }
        });
    }
}
