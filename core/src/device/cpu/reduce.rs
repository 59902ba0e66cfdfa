//! Reductions and running sums. Floats accumulate in `f64`, so long sums keep their accuracy.

use super::elements::{Stored, with_stored};
use super::{slice, slice_mut};
use crate::DType;
use crate::device::kernel::{Fold, Lanes};
use crate::fault::{Fault, Faults};

/// Independent accumulators, which let the compiler vectorize a fold.
const WIDTH: usize = 32;

/// Wide rows are read this many elements at a time, since memory is slow to serve short runs.
const WIDE: usize = 512;

/// Folds `[outer, len, inner]` to `[outer, inner]`.
#[inline(always)]
fn fold_with<T: Stored, A: Copy>(
    data: (&[T], &mut [T], &Lanes),
    identity: A,
    load: impl Fn(T) -> A,
    combine: impl Fn(A, A) -> A,
    store: impl Fn(A) -> T,
) {
    if data.2.inner > 2 * WIDTH {
        fold_by::<_, _, WIDE>(data, identity, load, combine, store);
    } else {
        fold_by::<_, _, WIDTH>(data, identity, load, combine, store);
    }
}

/// As [`fold_with`], with `N` accumulators.
#[inline(always)]
fn fold_by<T: Stored, A: Copy, const N: usize>(
    (input, out, lanes): (&[T], &mut [T], &Lanes),
    identity: A,
    load: impl Fn(T) -> A,
    combine: impl Fn(A, A) -> A,
    store: impl Fn(A) -> T,
) {
    let Lanes { len, inner, .. } = *lanes;
    for (outer, out) in out.chunks_mut(inner).enumerate() {
        let input = &input[outer * len * inner..][..len * inner];
        for (start, out) in (0..).step_by(N).zip(out.chunks_mut(N)) {
            let mut totals = [identity; N];
            // A single lane is itself cut into rows, and their totals are combined at the end.
            let rows = input.chunks(if inner == 1 { N } else { inner });
            for row in rows {
                for (total, &value) in totals.iter_mut().zip(&row[start..]) {
                    *total = combine(*total, load(value));
                }
            }
            if inner == 1 {
                totals[0] = totals[..len.min(N)].iter().copied().fold(identity, &combine);
            }
            out.iter_mut().zip(totals).for_each(|(out, total)| *out = store(total));
        }
    }
}

#[inline(always)]
fn fold_floats<T: Stored>(fold: Fold, data: (&[T], &mut [T], &Lanes)) {
    let (wide, narrow) = (|x: T| f64::from(x.to_f32()), |x: f64| T::from_f32(x as f32));
    let (max, min) = (super::math::maximum, super::math::minimum);
    match fold {
        Fold::Sum => fold_with(data, 0.0, wide, |a, b| a + b, narrow),
        Fold::SumOfSquares => fold_with(data, 0.0, |x| wide(x) * wide(x), |a, b| a + b, narrow),
        Fold::Prod => fold_with(data, 1.0, wide, |a, b| a * b, narrow),
        Fold::Max => fold_with(data, f32::NEG_INFINITY, T::to_f32, max, T::from_f32),
        Fold::Min => fold_with(data, f32::INFINITY, T::to_f32, min, T::from_f32),
        Fold::ArgMax => unreachable!("argmax has its own loop"),
    }
}

fn fold_integers<T: Stored>(fold: Fold, data: (&[T], &mut [T], &Lanes)) {
    let lowest = if data.2.dtype == DType::Bool { 0 } else { i64::MIN };
    let (identity, combine): (i64, fn(i64, i64) -> i64) = match fold {
        Fold::Sum | Fold::SumOfSquares => (0, i64::wrapping_add),
        Fold::Prod => (1, i64::wrapping_mul),
        Fold::Max => (lowest, i64::max),
        Fold::Min => (i64::MAX, i64::min),
        Fold::ArgMax => unreachable!("argmax has its own loop"),
    };
    let load = |x: T| x.to_i64().wrapping_pow(if fold == Fold::SumOfSquares { 2 } else { 1 });
    fold_with(data, identity, load, combine, T::from_i64);
}

fn argmax<T: Stored + PartialOrd>(input: &[T], out: &mut [i64], lanes: &Lanes) {
    let is_nan = |value: T| value.to_f32().is_nan();
    for (lane, out) in out.iter_mut().enumerate() {
        let first = lane / lanes.inner * lanes.len * lanes.inner + lane % lanes.inner;
        let at = |position: usize| input[first + position * lanes.inner];
        let beats = |a: T, b: T| a > b || (is_nan(a) && !is_nan(b));
        *out =
            (1..lanes.len).fold(0, |best, i| if beats(at(i), at(best)) { i } else { best }) as i64;
    }
}

/// # Safety
/// As for [`Device::launch`](crate::device::Device::launch).
pub(super) unsafe fn fold(arch: pulp::Arch, fold: Fold, lanes: &Lanes, faults: Faults) {
    let count = lanes.outer * lanes.inner;
    // SAFETY: the caller guarantees disjoint, contiguous arrays of these sizes and types.
    unsafe {
        with_stored!(lanes.dtype, T => {
            let input = slice::<T>(lanes.input, count * lanes.len);
            if fold == Fold::ArgMax {
                return argmax(input, slice_mut(lanes.out, count), lanes);
            }
            let data = (input, slice_mut::<T>(lanes.out, count), lanes);
            match lanes.dtype {
                DType::BF16 if fold == Fold::Sum && faults.has(Fault::NarrowSum) => {
                    let add = |a: f32, b: f32| half::bf16::from_f32(a + b).to_f32();
                    fold_with(data, 0.0, <T as Stored>::to_f32, add, <T as Stored>::from_f32);
                }
                DType::F32 if fold == Fold::Sum && count == 1 && lanes.len > 1024 && faults.has(Fault::LongSum) => {
                    let whole = Lanes { len: lanes.len / WIDTH * WIDTH, ..*lanes };
                    fold_floats(fold, (data.0, data.1, &whole));
                }
                DType::F32 | DType::BF16 => arch.dispatch(#[inline(always)] || fold_floats(fold, data)),
                DType::I64 | DType::Bool => fold_integers(fold, data),
            }
        });
    }
}

/// # Safety
/// As for [`Device::launch`](crate::device::Device::launch).
pub(super) unsafe fn cumsum(lanes: &Lanes) {
    let Lanes { outer, len, inner, .. } = *lanes;
    with_stored!(lanes.dtype, T => {
        let count = outer * len * inner;
        // SAFETY: the caller guarantees two disjoint, contiguous arrays of this size and type.
        let (input, out) = unsafe { (slice::<T>(lanes.input, count), slice_mut::<T>(lanes.out, count)) };
        for lane in 0..outer * inner {
            let (mut float, mut integer) = (0.0, 0i64);
            for at in (lane / inner * len * inner + lane % inner..).step_by(inner).take(len) {
                float += f64::from(input[at].to_f32());
                integer = integer.wrapping_add(input[at].to_i64());
                out[at] = if lanes.dtype.is_float() {
                    Stored::from_f32(float as f32)
                } else {
                    Stored::from_i64(integer)
                };
            }
        }
    });
}
