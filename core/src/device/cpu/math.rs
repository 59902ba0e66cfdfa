//! Scalar functions of the pointwise kernels.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

const SQRT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f32 = 0.044715;

#[inline(always)]
pub(super) fn maximum(a: f32, b: f32) -> f32 {
    if a > b || a.is_nan() { a } else { b }
}

#[inline(always)]
pub(super) fn minimum(a: f32, b: f32) -> f32 {
    if a < b || a.is_nan() { a } else { b }
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub(super) fn silu_slope(x: f32) -> f32 {
    let gate = sigmoid(x);
    gate * (1.0 + x * (1.0 - gate))
}

fn normal_cdf(x: f32) -> f32 {
    0.5 * libm::erfcf(-x * FRAC_1_SQRT_2)
}

pub(super) fn gelu(x: f32) -> f32 {
    x * normal_cdf(x)
}

pub(super) fn gelu_slope(x: f32) -> f32 {
    normal_cdf(x) + x * 0.5 * SQRT_2_OVER_PI * (-0.5 * x * x).exp()
}

/// `(1 + tanh(u)) / 2` is `sigmoid(2u)`, which is cheaper and does not cancel.
#[inline(always)]
fn tanh_gate(x: f32) -> f32 {
    sigmoid(2.0 * SQRT_2_OVER_PI * (x + GELU_CUBIC * x * x * x))
}

pub(super) fn gelu_tanh(x: f32) -> f32 {
    x * tanh_gate(x)
}

pub(super) fn gelu_tanh_slope(x: f32) -> f32 {
    let gate = tanh_gate(x);
    gate + x * gate * (1.0 - gate) * 2.0 * SQRT_2_OVER_PI * (1.0 + 3.0 * GELU_CUBIC * x * x)
}

pub(super) fn integer_power(mut base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    // `wrapping_pow` takes only a 32-bit exponent.
    let (mut result, mut bits) = (1i64, exponent.unsigned_abs());
    while bits > 0 {
        if bits & 1 == 1 {
            result = result.wrapping_mul(base);
        }
        (base, bits) = (base.wrapping_mul(base), bits >> 1);
    }
    result
}
