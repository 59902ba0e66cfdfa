//! Judging what a target holds.

use super::{Evaluator, Subject};
use crate::numeric::{Ball, Tensor};
use crate::shape::index_of;
use crate::{DType, Dense, Instruction, Observed};

/// The rounding of the model's own `f64`, relative to the magnitudes that it summed.
const OWN_ERROR: f64 = 1e-13;
/// In a comparison by norm, the share of the expected norm allowed on top of the estimated error.
const NORM_MARGIN: f64 = 1e-4;
/// The relative tolerance of `expect`, and the absolute one for a literal of zero.
const EXPECT_TOLERANCE: f64 = 1e-5;

/// How many observed elements the model could judge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Elements held to a tolerance.
    pub checked: u64,
    /// Elements outside their dtype's range, or so ill-conditioned that any value would pass.
    pub unchecked: u64,
}

/// How an observation differs from the model.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its fields are")]
pub enum Mismatch {
    #[error("it is missing")]
    Missing,
    #[error("it should not exist")]
    Unexpected,
    #[error("expected {expected_dtype}{expected_shape:?}, got {got_dtype}{got_shape:?}")]
    Metadata {
        expected_shape: Vec<usize>,
        expected_dtype: DType,
        got_shape: Vec<usize>,
        got_dtype: DType,
    },
    #[error("{}expected {}, got {} (tolerance {tolerance:.1e})", located(.index), short(*.expected), short(*.got))]
    Value { index: Vec<usize>, expected: f64, got: f64, tolerance: f64 },
    #[error(
        "the difference has norm {error:.2e} (tolerance {tolerance:.1e}); {}expected {}, got {}",
        located(.index), short(*.expected), short(*.got)
    )]
    Norm { error: f64, tolerance: f64, index: Vec<usize>, expected: f64, got: f64 },
}

fn located(index: &[usize]) -> String {
    if index.is_empty() { String::new() } else { format!("at {index:?}: ") }
}

/// An integer in full, and anything else with the digits that float32 has.
fn short(value: f64) -> String {
    if value.fract() == 0.0 && value.abs() < 1e16 {
        format!("{value}")
    } else {
        format!("{:?}", value as f32)
    }
}

impl Observed {
    /// What the model goes on from.
    pub(crate) fn tensor(&self) -> Tensor {
        match &self.pending {
            Some(balls) => Tensor::new(&self.whole.shape, self.whole.dtype, balls.iter().copied())
                .pending_if(true),
            None => Tensor::stored(&self.whole),
        }
    }
}

impl Evaluator {
    /// Compares what the target holds, or `None` if it has no such gradient or state. If that is
    /// accepted, the model goes on from it.
    pub fn compare(
        &mut self,
        subject: &Subject,
        observed: Option<&Observed>,
    ) -> Result<(), Mismatch> {
        let (expected, observed) = match (self.subject_mut(subject), observed) {
            (None, None) => return Ok(()),
            (Some(_), None) => return Err(Mismatch::Missing),
            (None, Some(_)) => return Err(Mismatch::Unexpected),
            (Some(expected), Some(observed)) => (expected, observed),
        };
        let got = &observed.whole;
        if (&expected.shape, expected.dtype, expected.data.len())
            != (&got.shape, got.dtype, got.values.len())
        {
            return Err(metadata(&expected.shape, expected.dtype, &got.shape, got.dtype));
        }
        let checked =
            if expected.estimated { by_norm(expected, got) } else { by_element(expected, got) }?;
        *expected = observed.tensor();
        self.counts.checked += checked as u64;
        self.counts.unchecked += (got.values.len() - checked) as u64;
        Ok(())
    }

    /// Checks an `expect` that [`apply`](Self::apply) has accepted. Once the target's value has been
    /// compared, that is the value checked.
    pub fn expect(&self, instruction: &Instruction) -> Result<(), Mismatch> {
        let literal = instruction.literal("literal");
        let tensor = self.tensors.get(instruction.name("input")).ok_or(Mismatch::Missing)?;
        // Nested lists cannot show a dtype, or the sizes after a 0, when they hold no number.
        let shown = tensor
            .shape
            .iter()
            .position(|&size| size == 0)
            .map_or(tensor.shape.len(), |dim| dim + 1);
        let same_kind = literal.values.is_empty() || literal.dtype() == tensor.dtype.category();
        if literal.shape != tensor.shape[..shown] || !same_kind {
            return Err(metadata(&literal.shape, literal.dtype(), &tensor.shape, tensor.dtype));
        }
        for (offset, (number, ball)) in literal.values.iter().zip(tensor.data.iter()).enumerate() {
            let (expected, got) = (number.to_f64(), ball.value);
            let scale = if expected == 0.0 { 1.0 } else { expected.abs() };
            let inexact = tensor.dtype.is_float() && ball.is_known() && expected.is_finite();
            let tolerance = if inexact { EXPECT_TOLERANCE * scale + ball.radius } else { 0.0 };
            if !(got == expected || (got - expected).abs() <= tolerance) {
                return Err(Mismatch::Value {
                    index: index_of(offset, &tensor.shape),
                    expected,
                    got,
                    tolerance,
                });
            }
        }
        Ok(())
    }
}

fn metadata(
    expected_shape: &[usize],
    expected_dtype: DType,
    got_shape: &[usize],
    got_dtype: DType,
) -> Mismatch {
    Mismatch::Metadata {
        expected_shape: expected_shape.to_vec(),
        expected_dtype,
        got_shape: got_shape.to_vec(),
        got_dtype,
    }
}

/// Infinite if the target holds NaN.
fn distance(expected: Ball, got: f64) -> f64 {
    if got.is_nan() { f64::INFINITY } else { (got - expected.value).abs() }
}

/// Gives the number of elements that were checked.
fn by_element(expected: &Tensor, got: &Dense) -> Result<usize, Mismatch> {
    let own_error = if expected.dtype.is_float() { OWN_ERROR } else { 0.0 };
    let mut checked = 0;
    for (offset, (&ball, &got)) in
        expected.data.iter().zip(&got.values).enumerate().filter(|(_, (ball, _))| ball.is_known())
    {
        let tolerance = ball.radius + own_error * ball.mass;
        if distance(ball, got) > tolerance {
            return Err(Mismatch::Value {
                index: index_of(offset, &expected.shape),
                expected: ball.value,
                got,
                tolerance,
            });
        }
        checked += 1;
    }
    Ok(checked)
}

fn by_norm(expected: &Tensor, got: &Dense) -> Result<usize, Mismatch> {
    let known = || {
        expected.data.iter().zip(&got.values).enumerate().filter(|(_, (ball, _))| ball.is_known())
    };
    let (mut squares, mut checked) = ([0.0; 3], 0);
    for (_, (&ball, &got)) in known() {
        for (sum, term) in squares.iter_mut().zip([distance(ball, got), ball.radius, ball.value]) {
            *sum += term * term;
        }
        checked += 1;
    }
    let [error, estimate, size] = squares.map(f64::sqrt);
    let tolerance = estimate + NORM_MARGIN * size;
    if error <= tolerance {
        return Ok(if tolerance > size { 0 } else { checked });
    }
    let worst =
        known().max_by(|(_, a), (_, b)| distance(*a.0, *a.1).total_cmp(&distance(*b.0, *b.1)));
    let (offset, (ball, &got)) = worst.expect("an error needs an element");
    Err(Mismatch::Norm {
        error,
        tolerance,
        index: index_of(offset, &expected.shape),
        expected: ball.value,
        got,
    })
}
