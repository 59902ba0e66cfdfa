//! Functions of one element as a float32 kernel computes them, before the result is stored.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::{Ball, FLOAT32_UNIT, SMALLEST_NORMAL};

/// The relative error allowed for a math library's function: 8 units in the last place.
const LIBRARY_ERROR: f64 = 4.0 * FLOAT32_UNIT;
const ROOT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = 0.044715;

fn computed(result: Ball) -> Ball {
    result.widened(LIBRARY_ERROR * result.max_abs())
}

/// Adds the error of a function like `exp`, which also grows with the result's exponent.
fn exponential(result: Ball) -> Ball {
    let exponent =
        if result.value == 0.0 { 0.0 } else { f64::from(libm::ilogb(result.value)).abs() };
    computed(result).widened(FLOAT32_UNIT * exponent * result.max_abs() / 2.0)
}

pub(crate) fn exp(x: Ball) -> Ball {
    exponential(x.monotone(libm::exp)).widened(SMALLEST_NORMAL)
}

pub(crate) fn log(x: Ball) -> Ball {
    computed(x.monotone(libm::log))
}

pub(crate) fn sqrt(x: Ball) -> Ball {
    x.monotone(f64::sqrt)
}

/// The root of a sum of powers, which no rounding makes negative.
pub(crate) fn root(x: Ball, order: f64) -> Ball {
    let root = |value: f64| {
        if order == 2.0 { value.max(0.0).sqrt() } else { libm::pow(value.max(0.0), order.recip()) }
    };
    exponential(x.monotone(root))
}

pub(crate) fn tanh(x: Ball) -> Ball {
    computed(x.monotone(libm::tanh))
}

pub(crate) fn sigmoid(x: Ball) -> Ball {
    exponential(x.monotone(|value| (1.0 + libm::exp(-value)).recip())).widened(SMALLEST_NORMAL)
}

pub(crate) fn softplus(x: Ball) -> Ball {
    let function = |value: f64| value.max(0.0) + libm::log1p(libm::exp(-value.abs()));
    computed(exponential(x.monotone(function))).widened(SMALLEST_NORMAL)
}

pub(crate) fn pow(base: Ball, exponent: Ball) -> Ball {
    let value = libm::pow(base.value, exponent.value);
    // A negative base has a power only at whole exponents.
    if !base.is_known() || !exponent.is_known() || (base.low() < 0.0 && exponent.radius > 0.0) {
        return Ball::unknown(value);
    }
    if base.radius == 0.0 && exponent.radius == 0.0 {
        return exponential(Ball::around(value, [value]));
    }
    let bases = [base.low(), base.high(), 0f64.clamp(base.low(), base.high())];
    let corners = bases
        .into_iter()
        .flat_map(|base| [exponent.low(), exponent.high()].map(|each| libm::pow(base, each)));
    exponential(Ball::around(value, corners))
}

pub(crate) fn integer_pow(base: Ball, exponent: Ball) -> Ball {
    let value = libm::pow(base.value, exponent.value).round();
    let exact = base.radius == 0.0 && exponent.radius == 0.0 && exponent.value >= 0.0;
    if exact { Ball::exact(value) } else { Ball::unknown(value) }
}

/// The factor by which `gelu` multiplies `x`, and that factor's derivative.
fn gate(x: f64, tanh: bool) -> (f64, f64) {
    if tanh {
        let squashed = libm::tanh(ROOT_2_OVER_PI * (x + GELU_CUBIC * x * x * x));
        let inner_slope = ROOT_2_OVER_PI * (1.0 + 3.0 * GELU_CUBIC * x * x);
        ((1.0 + squashed) / 2.0, (1.0 - squashed * squashed) * inner_slope / 2.0)
    } else {
        (libm::erfc(-x * FRAC_1_SQRT_2) / 2.0, ROOT_2_OVER_PI * libm::exp(-x * x / 2.0) / 2.0)
    }
}

/// GELU. Its factor `1 + erf` or `1 + tanh` suffers cancellation, so that factor's error is absolute.
pub(crate) fn gelu(x: Ball, tanh: bool) -> Ball {
    x * x.monotone(|value| gate(value, tanh).0).widened(LIBRARY_ERROR)
}

pub(crate) fn gelu_slope(x: Ball, tanh: bool) -> Ball {
    let (share, density) = gate(x.value, tanh);
    let value = share + x.value * density;
    // Beyond 1e12 the cube overflows float32. Below that, the derivative changes by less than `x` does.
    if x.max_abs() < 1e12 {
        Ball::new(value, x.radius + 8.0 * LIBRARY_ERROR)
    } else {
        Ball::unknown(value)
    }
}
