//! The rounding error that a correct target may make. A *charge* is an error that is added to a ball's radius.

use super::Ball;
use super::ball::INTEGER_LIMIT;
use crate::{Allowances, DType, Mesh};

/// Below this, float32 and bfloat16 may be flushed to zero.
pub(crate) const SMALLEST_NORMAL: f64 = f32::MIN_POSITIVE as f64;

/// The charge for one float32 operation: four roundings, so that a kernel may take a few where the
/// model writes one.
pub(crate) const FLOAT32_UNIT: f64 = 4.0 / (1 << 24) as f64;

/// The charge for one operation whose result has this dtype, relative to the result.
pub(crate) fn unit(dtype: DType) -> f64 {
    match dtype {
        DType::Float32 => FLOAT32_UNIT,
        DType::BFloat16 => FLOAT32_UNIT + 1.0 / (1 << 8) as f64,
        DType::Int64 | DType::Bool => 0.0,
    }
}

/// What the error bounds assume about the target's arithmetic.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Numerics {
    pub ranks: usize,
    /// Whether errors are estimated as independent, and so add as squares, instead of bounded by the worst case.
    pub estimates: bool,
    /// Whether the op works on bfloat16, so that its float32 intermediates may be rounded to bfloat16.
    pub is_bfloat16: bool,
    pub allowances: Allowances,
}

/// The charge for storing the results of one operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rounding {
    relative: f64,
    absolute: f64,
    largest: f64,
    partial: bool,
    /// Whether a partial sum's mass is charged only once. Estimates do so, since real parts grow like the values.
    forgets_mass: bool,
    /// Whether the charge and the error so far add as squares.
    is_independent: bool,
}

impl Numerics {
    pub fn new(mesh: &Mesh) -> Self {
        Self {
            ranks: mesh.ranks(),
            estimates: false,
            is_bfloat16: false,
            allowances: Allowances::default(),
        }
    }

    /// Whether there are several ranks, so that a tensor can be a partial sum.
    pub fn is_distributed(self) -> bool {
        self.ranks > 1
    }

    /// The safety factor on a radius. Estimates add errors as squares, and need room for errors that correlate.
    pub fn margin(self) -> f64 {
        if self.estimates { 3.0 } else { 1.0 }
    }

    /// One rounding. A partial sum is rounded on each rank, and is charged now for its later all-reduce.
    pub fn rounding(self, dtype: DType, partial: bool) -> Rounding {
        self.roundings(dtype, partial, 1)
    }

    /// The charge for one backward formula, which may round several times. Any gradient may be a partial sum.
    pub fn gradient_rounding(self, dtype: DType) -> Rounding {
        self.roundings(dtype, true, 4)
    }

    fn roundings(self, dtype: DType, partial: bool, count: usize) -> Rounding {
        let parts = if partial && self.is_distributed() { self.ranks } else { 0 };
        // The charge for float32 already has room for correlated errors. The charge for bfloat16 needs a margin.
        let bfloat16_units =
            |count: f64| if self.estimates { self.margin() * count.sqrt() } else { count };
        let count = (count + parts) as f64;
        let count = if dtype == DType::BFloat16 { bfloat16_units(count) } else { count };
        let narrowed =
            if self.is_bfloat16 && dtype == DType::Float32 { bfloat16_units(1.0) } else { 0.0 };
        let (absolute, largest) = match dtype {
            // The parts of a `Partial("avg")` tensor add up to its value times the number of ranks.
            DType::Float32 | DType::BFloat16 => {
                (count * SMALLEST_NORMAL, 3e38 / (1 + parts) as f64)
            }
            DType::Int64 | DType::Bool => (0.0, INTEGER_LIMIT - 1.0),
        };
        Rounding {
            relative: count * unit(dtype) + narrowed * unit(DType::BFloat16),
            absolute,
            largest,
            partial,
            forgets_mass: self.estimates,
            is_independent: self.estimates && (self.is_bfloat16 || dtype == DType::BFloat16),
        }
    }

    /// The charge for adding up `terms` terms in float32, in any order and on any ranks.
    pub fn summation(self, dtype: DType, terms: usize) -> Summation {
        let root = (terms as f64).sqrt();
        let additions =
            if self.estimates { 1.0 + root / 2.0 } else { (terms as f64).min(4.0 * root) };
        let charged = f64::from(dtype.is_float());
        let rounding = self.rounding(dtype, true);
        let accumulation = Rounding {
            relative: charged * additions * FLOAT32_UNIT,
            absolute: charged * terms as f64 * SMALLEST_NORMAL,
            partial: true,
            forgets_mass: false,
            is_independent: false,
            ..rounding
        };
        Summation { accumulation, rounding }
    }

    /// The sum of `terms`, stored as `dtype`.
    pub fn sum(self, dtype: DType, terms: &[Ball]) -> Ball {
        let mut total = terms.iter().fold(Ball::ZERO, |total, &term| total + term);
        if self.estimates && total.is_known() {
            let root_sum_square = |part: fn(&Ball) -> f64| {
                terms.iter().map(|term| part(term).powi(2)).sum::<f64>().sqrt()
            };
            // Equal terms have equal errors, which grow as their sum does.
            let size = root_sum_square(|term| term.value);
            let gain = if size > 0.0 { total.value.abs() / size } else { 0.0 };
            total.radius = root_sum_square(|term| term.radius) * gain.max(1.0);
            total.mass = root_sum_square(|term| term.mass).max(total.value.abs());
        }
        self.summation(dtype, terms.len()).apply(total)
    }

    /// A parameter's gradient as the sum of a term from each row of the input, which a target may round after each.
    pub fn sum_over_rows(self, dtype: DType, terms: &[Ball]) -> Ball {
        let total = self.sum(dtype, terms);
        if dtype != DType::BFloat16 || !self.allowances.narrow_gradient_sums {
            return total;
        }
        // Each addition rounds a running total, which is at most the mass of the terms.
        let count = terms.len() as f64 - 1.0;
        let rounded = if self.estimates {
            // Terms of both signs keep the total near their root sum of squares, and round either way.
            // Beyond twice that size the terms are alike, and may all round the same way.
            let size = terms.iter().map(|term| term.value * term.value).sum::<f64>().sqrt();
            let excess = (total.value.abs() - 2.0 * size).max(0.0);
            1.5 * count.sqrt() * size + count / 2.0 * excess
        } else {
            count * total.mass
        };
        Ball { radius: total.radius + unit(dtype) * rounded, ..total }
    }
}

impl Rounding {
    pub fn apply(self, ball: Ball) -> Ball {
        let ball = if self.partial { ball } else { ball.resolved() };
        let reach = ball.mass + ball.radius;
        if reach == 0.0 {
            ball
        } else if reach <= self.largest {
            let ball = if self.forgets_mass { ball.resolved() } else { ball };
            let charge = self.relative * reach;
            let radius = if self.is_independent {
                f64::sqrt(ball.radius * ball.radius + charge * charge)
            } else {
                ball.radius + charge
            };
            Ball { radius: radius + self.absolute, ..ball }
        } else {
            Ball::unknown(ball.value)
        }
    }
}

/// The charge for accumulating a sum and then storing it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Summation {
    accumulation: Rounding,
    rounding: Rounding,
}

impl Summation {
    pub fn apply(self, total: Ball) -> Ball {
        self.rounding.apply(self.accumulation.apply(total))
    }
}
