//! Compares a target's tensors with the model's, within the model's error bounds.

use std::cell::LazyCell;
use std::ops::Range;

use super::{Evaluator, Subject};
use crate::numeric::{Ball, Tensor};
use crate::shape::index_of;
use crate::{DType, Dense, Instruction, Observed};

/// The rounding of the model's own `f64`, relative to the magnitudes that it summed.
const OWN_ERROR: f64 = 1e-13;
/// In a comparison by norm, the share of the expected norm allowed on top of the estimated error.
const NORM_MARGIN: f64 = 1e-4;
/// A row may be off by `ROW_SLACK` times its estimated error, plus `ROW_MARGIN` of an average row's norm.
const ROW_SLACK: f64 = 1.5;
const ROW_MARGIN: f64 = 1e-3;
/// An element counts as checked only if its tolerance plus the target's error is within this fraction of its
/// value. Beyond that, a value that is 25% too large could pass.
const GROSS: f64 = 0.2;
/// A value below this fraction of its tolerance is taken to be zero in exact arithmetic.
const VANISHING: f64 = 1e-6;
/// The relative tolerance of `expect`, and the absolute one for a literal of zero.
const EXPECT_TOLERANCE: f64 = 1e-5;

/// How many of the compared elements had a tolerance tight enough to mean something.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Elements whose tolerance would catch an error of 25%.
    pub checked: u64,
    /// Elements outside their dtype's range, or so ill-conditioned that a gross error might pass.
    pub unchecked: u64,
    /// Tensors of which no element was checked, apart from those that are zero in exact arithmetic.
    pub unchecked_tensors: u64,
}

/// How an observation differs from the model.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its fields are")]
pub enum Mismatch {
    #[error("the target has no such tensor")]
    Missing,
    #[error("the target has this tensor, and the model does not")]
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

/// Formats an integer in full, and any other value with the digits of float32.
fn short(value: f64) -> String {
    if value.fract() == 0.0 && value.abs() < 1e16 {
        format!("{value}")
    } else {
        format!("{:?}", value as f32)
    }
}

impl Observed {
    /// The observed values as a model tensor, from which evaluation continues.
    pub(crate) fn tensor(&self) -> Tensor {
        match &self.partial {
            Some(balls) => Tensor::new(&self.whole.shape, self.whole.dtype, balls.iter().copied())
                .partial_if(true),
            None => Tensor::stored(&self.whole),
        }
    }
}

impl Evaluator {
    /// Compares the target's tensor with the model's. Pass `None` if the target has no such gradient or state.
    /// On a match, the model continues from the target's values.
    pub fn compare(
        &mut self,
        subject: &Subject,
        observed: Option<&Observed>,
    ) -> Result<(), Mismatch> {
        let may_be_zeros =
            self.has_step_counts && matches!(subject, Subject::OptimizerState { .. });
        let is_all_zeros = |state: &Observed| state.whole.values.iter().all(|&value| value == 0.0);
        // A bias of the keys shifts all scores of a query alike, so its gradient is only rounding noise.
        let is_zero = matches!(subject, Subject::ParameterGradient { net, index }
        if self.checker.net(net).is_some_and(|net| {
            net.parameters.get(*index).is_some_and(|each| (each.spec.part, each.spec.name) == ("key", "bias"))
        }));
        let mut counts = self.counts;
        let (expected, observed) = match (self.subject_mut(subject), observed) {
            (None, None) => return Ok(()),
            (None, Some(observed)) if may_be_zeros && is_all_zeros(observed) => return Ok(()),
            (Some(_), None) => return Err(Mismatch::Missing),
            (None, Some(_)) => return Err(Mismatch::Unexpected),
            (Some(expected), Some(observed)) => (expected, observed),
        };
        let is_unchecked = judge(expected, observed, &mut counts)?;
        *expected = observed.tensor();
        counts.unchecked_tensors += u64::from(is_unchecked && !is_zero);
        self.counts = counts;
        Ok(())
    }

    /// Checks an `expect` that [`apply`](Self::apply) has accepted. If the tensor has been compared, this
    /// checks the target's value, and otherwise the model's.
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
                let index = index_of(offset, &tensor.shape);
                return Err(Mismatch::Value { index, expected, got, tolerance });
            }
        }
        Ok(())
    }
}

/// Compares two tensors and counts their elements. Returns whether the whole tensor went unchecked.
pub(super) fn judge(
    expected: &Tensor,
    observed: &Observed,
    counts: &mut Counts,
) -> Result<bool, Mismatch> {
    let got = &observed.whole;
    if (&expected.shape, expected.dtype, expected.data.len())
        != (&got.shape, got.dtype, got.values.len())
    {
        return Err(metadata(&expected.shape, expected.dtype, &got.shape, got.dtype));
    }
    let Coverage { checked, vanishing } =
        if expected.estimated { by_norm(expected, got) } else { by_element(expected, got) }?;
    counts.checked += checked as u64;
    counts.unchecked += (got.values.len() - checked) as u64;
    Ok(checked == 0 && vanishing < got.values.len())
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

/// The absolute error, which is infinite if the target holds NaN.
fn distance(expected: Ball, got: f64) -> f64 {
    if got.is_nan() { f64::INFINITY } else { (got - expected.value).abs() }
}

/// How many of a tensor's elements a comparison has checked.
#[derive(Default)]
struct Coverage {
    checked: usize,
    /// Unchecked elements that are zero in exact arithmetic, and were only held to their rounding noise.
    vanishing: usize,
}

impl Coverage {
    /// Counts elements that passed as a group. `typical` is the norm of the same number of average elements.
    fn add(
        &mut self,
        elements: usize,
        Norms { error, tolerance, size }: Norms,
        typical: impl Fn() -> f64,
    ) {
        let vanishes = size <= VANISHING * tolerance;
        // A wrong factor cannot change a zero, but a misplaced element can, so use a typical element's size.
        let scale = || if vanishes { typical() } else { size };
        if tolerance == 0.0 || error + tolerance <= GROSS * scale() {
            self.checked += elements;
        } else if vanishes {
            self.vanishing += elements;
        }
    }
}

#[derive(Clone, Copy)]
struct Norms {
    error: f64,
    tolerance: f64,
    size: f64,
}

impl Norms {
    /// The norms over the elements with a finite radius, and their number. The tolerance is the norm of the radii.
    fn of(expected: &[Ball], got: &[f64]) -> (Self, usize) {
        let (mut squares, mut known) = ([0.0; 3], 0);
        for (&ball, &got) in expected.iter().zip(got).filter(|(ball, _)| ball.is_known()) {
            for (sum, term) in
                squares.iter_mut().zip([distance(ball, got), ball.radius, ball.value])
            {
                *sum += term * term;
            }
            known += 1;
        }
        let [error, tolerance, size] = squares.map(f64::sqrt);
        (Self { error, tolerance, size }, known)
    }
}

fn by_element(expected: &Tensor, got: &Dense) -> Result<Coverage, Mismatch> {
    let own_error = if expected.dtype.is_float() { OWN_ERROR } else { 0.0 };
    // Few tensors have an element that needs this size.
    let typical = LazyCell::new(|| {
        let (whole, known) = Norms::of(&expected.data, &got.values);
        whole.size / (known as f64).sqrt()
    });
    let mut coverage = Coverage::default();
    for (offset, (&ball, &got)) in
        expected.data.iter().zip(&got.values).enumerate().filter(|(_, (ball, _))| ball.is_known())
    {
        let (error, tolerance) = (distance(ball, got), ball.radius + own_error * ball.mass);
        if error > tolerance {
            let index = index_of(offset, &expected.shape);
            return Err(Mismatch::Value { index, expected: ball.value, got, tolerance });
        }
        coverage.add(1, Norms { error, tolerance, size: ball.value.abs() }, || *typical);
    }
    Ok(coverage)
}

/// Compares the whole tensor by norm, and then each row, since one wrong row is lost in the norm of many.
fn by_norm(expected: &Tensor, got: &Dense) -> Result<Coverage, Mismatch> {
    let require = |Norms { error, tolerance, .. }, offsets: Range<usize>| {
        if error <= tolerance {
            return Ok(());
        }
        let off = |&at: &usize| distance(expected.data[at], got.values[at]);
        let known = offsets.filter(|&at| expected.data[at].is_known());
        let worst =
            known.max_by(|a, b| off(a).total_cmp(&off(b))).expect("an error needs an element");
        let index = index_of(worst, &expected.shape);
        Err(Mismatch::Norm {
            error,
            tolerance,
            index,
            expected: expected.data[worst].value,
            got: got.values[worst],
        })
    };
    let (mut whole, known) = Norms::of(&expected.data, &got.values);
    let vanishes = whole.size <= VANISHING * whole.tolerance;
    whole.tolerance += NORM_MARGIN * whole.size;
    require(whole, 0..got.values.len())?;
    let length = match expected.shape[..] {
        [_, .., last] => last.max(1),
        _ => 1,
    };
    let typical = whole.size * (length as f64 / known as f64).sqrt();
    let mut coverage = Coverage::default();
    for start in (0..got.values.len()).step_by(length) {
        let offsets = start..start + length;
        let (mut row, known) =
            Norms::of(&expected.data[offsets.clone()], &got.values[offsets.clone()]);
        if known > 0 {
            row.tolerance = whole.tolerance.min(ROW_SLACK * row.tolerance + ROW_MARGIN * typical);
            require(row, offsets)?;
            coverage.add(known, row, || if vanishes { 0.0 } else { typical });
        }
    }
    Ok(coverage)
}
