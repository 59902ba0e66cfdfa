//! Pointwise ops. An in-place op is its out-of-place form, cast to the dtype of the tensor that it changes.

use super::primitives::Arithmetic::{Exact, Linear, Rounded, Selection};
use super::primitives::pointwise;
use super::{Inputs, Var};
use crate::diagnostic::Result;
use crate::numeric::{Ball, SMALLEST_NORMAL, Tensor, functions, unit};
use crate::{DType, Op, Operand, Role};

const ONE: Ball = Ball::ONE;
const ZERO: Ball = Ball::ZERO;

impl Var<'_> {
    /// A number as an operand in this tensor's dtype.
    pub(super) fn number(&self, value: f64) -> Self {
        self.tape.scalar(Ball::exact(value).maybe_cast(self.dtype), self.dtype)
    }

    pub(super) fn add(&self, other: &Self) -> Self {
        pointwise([self, other], Linear, |[a, b]| a + b, |_, _, _| ONE)
    }

    pub(super) fn neg(&self) -> Self {
        self.record_unary(self.map(|x| -x), || |gradient| gradient.map(|x| -x))
    }

    pub(super) fn sub(&self, other: &Self) -> Self {
        self.add(&other.neg())
    }

    pub(super) fn mul(&self, other: &Self) -> Self {
        pointwise([self, other], Linear, |[a, b]| a * b, |operand, factors, _| factors[1 - operand])
    }

    pub(super) fn div(&self, other: &Self) -> Self {
        // A kernel may multiply by the reciprocal, and either that or the first quotient may underflow.
        let reciprocal = |b: Ball| b.recip().widened(SMALLEST_NORMAL);
        let slope = move |operand, [_, b]: [Ball; 2], quotient: Ball| match operand {
            0 => reciprocal(b),
            _ => storable(-quotient * reciprocal(b)),
        };
        pointwise([self, other], Linear, |[a, b]| a * storable(reciprocal(b)), slope)
    }

    pub(super) fn abs(&self) -> Self {
        pointwise([self], Exact, |[x]| x.abs(), |_, [x], _| x.compare(ZERO, [-1.0, 0.0, 1.0]))
    }

    pub(super) fn relu(&self) -> Self {
        let margin = self.tape.numerics().margin();
        let slope = move |_, [x]: [Ball; 1], _| {
            let slope = x.compare(ZERO, [0.0, 0.0, 1.0]);
            // A near-tie that goes the other way uses the whole radius, unlike a rounding, so it needs the margin.
            Ball { radius: margin * slope.radius, ..slope }
        };
        pointwise([self], Exact, |[x]| x.max(ZERO), slope)
    }

    pub(super) fn exp(&self) -> Self {
        pointwise([self], Rounded, |[x]| functions::exp(x), |_, _, y| y)
    }

    pub(super) fn log(&self) -> Self {
        pointwise(
            [self],
            Rounded,
            |[x]| functions::log(x),
            |_, [x], _| x.recip().widened(SMALLEST_NORMAL),
        )
    }

    pub(super) fn sqrt(&self) -> Self {
        pointwise([self], Rounded, |[x]| functions::sqrt(x), |_, _, y| (y + y).recip())
    }

    fn reciprocal(&self) -> Self {
        self.number(1.0).div(self)
    }

    fn rsqrt(&self) -> Self {
        self.sqrt().reciprocal()
    }

    /// The comparison `self operator other`.
    pub(super) fn compared_with(&self, other: &Self, operator: &str) -> Self {
        let outcomes = outcomes(operator);
        self.logical(other, |a, b| a.compare(b, outcomes))
    }

    /// A bool tensor, without a gradient.
    pub(super) fn logical(&self, other: &Self, truth: impl Fn(Ball, Ball) -> Ball) -> Self {
        let truths = pointwise([self, other], Exact, |[a, b]| truth(a, b), |_, _, _| ZERO);
        self.tape.constant(Tensor { dtype: DType::Bool, ..truths.tensor })
    }

    /// The root of a sum of powers. Its gradient is 0 at 0.
    pub(super) fn root(&self, order: f64) -> Self {
        let slope = move |_, [x]: [Ball; 1], y: Ball| {
            if x.is_exactly(0.0) { ZERO } else { storable(y * (x * Ball::exact(order)).recip()) }
        };
        pointwise([self], Rounded, |[x]| functions::root(x, order), slope)
    }

    pub(super) fn tanh(&self) -> Self {
        let cancellation = 2.0 * unit(self.dtype);
        pointwise(
            [self],
            Rounded,
            |[x]| functions::tanh(x),
            move |_, _, y| (ONE - y * y).resolved().widened(cancellation),
        )
    }

    pub(super) fn sigmoid(&self) -> Self {
        let cancellation = unit(self.dtype);
        let slope = move |_, _, y: Ball| (y * (ONE - y)).resolved().widened(cancellation);
        pointwise([self], Rounded, |[x]| functions::sigmoid(x), slope)
    }

    pub(super) fn silu(&self) -> Self {
        let slope = |_, [x]: [Ball; 1], _| {
            let gate = functions::sigmoid(x);
            (gate * (ONE + x * (ONE - gate))).resolved().widened(4.0 * unit(DType::Float32))
        };
        pointwise([self], Rounded, |[x]| x * functions::sigmoid(x), slope)
    }

    pub(super) fn gelu(&self, tanh: bool) -> Self {
        pointwise(
            [self],
            Rounded,
            |[x]| functions::gelu(x, tanh),
            move |_, [x], _| functions::gelu_slope(x, tanh),
        )
    }

    pub(super) fn pow(&self, exponent: &Self) -> Self {
        let dtype = if self.numerics().is_bfloat16 { DType::BFloat16 } else { self.dtype };
        let power = if dtype.is_float() { functions::pow } else { functions::integer_pow };
        let slope = move |operand, [base, exponent]: [Ball; 2], y: Ball| match operand {
            0 if exponent.is_exactly(0.0) && base.is_known() => ZERO,
            0 => storable(
                exponent * storable(functions::pow(base, (exponent - ONE).maybe_cast(dtype))),
            ),
            _ => storable(y * functions::log(base)),
        };
        // A small whole power may be multiplied out, and each product may round or underflow.
        let computed = |[base, exponent]: [Ball; 2]| {
            let result = power(base, exponent);
            let underflow =
                if dtype.is_float() && !base.is_exactly(0.0) { SMALLEST_NORMAL } else { 0.0 };
            result.widened(unit(self.dtype) * result.max_abs() + underflow)
        };
        pointwise([self, exponent], Rounded, computed, slope)
    }

    /// The maximum. `tie` is this operand's share of the gradient when both are equal; `None` accepts any share.
    fn maximum(&self, other: &Self, tie: impl Into<Option<f64>>) -> Self {
        let tie = tie.into();
        let own = tie.unwrap_or(1.0);
        let shares = [[0.0, own, 1.0], [1.0, 1.0 - own, 0.0]];
        pointwise(
            [self, other],
            Exact,
            |[a, b]| a.max(b),
            move |operand, [a, b], _| match tie {
                None if a.value == b.value => Ball::around(shares[operand][1], [0.0, 1.0]),
                _ => a.compare(b, shares[operand]),
            },
        )
    }

    fn minimum(&self, other: &Self, tie: impl Into<Option<f64>>) -> Self {
        self.neg().maximum(&other.neg(), tie).neg()
    }

    /// Selects `self` where `condition` is 1, and `other` where it is 0.
    fn where_true(&self, condition: &Self, other: &Self) -> Self {
        let choose = |[condition, a, b]: [Ball; 3]| {
            let (chosen, rest) = if condition.value == 0.0 { (b, a) } else { (a, b) };
            let difference = (a - b).max_abs();
            if condition.radius == 0.0 {
                chosen
            } else {
                Ball { mass: chosen.mass.max(rest.mass), ..chosen }.widened(difference)
            }
        };
        let slope = |operand, [condition, ..]: [Ball; 3], _| {
            if operand == 1 { condition } else { (ONE - condition).resolved() }
        };
        pointwise([condition, self, other], Selection, choose, slope)
    }
}

/// Allows for the underflow or overflow of a gradient's factor, which a kernel may hold in float32.
fn storable(ball: Ball) -> Ball {
    if ball.mass + ball.radius < 3e38 {
        ball.widened(SMALLEST_NORMAL)
    } else {
        Ball::unknown(ball.value)
    }
}

impl<'a> Inputs<'a> {
    /// The operand's value, if it is a Python number. Even under a name, a float has all the digits of float64.
    fn python_operand(&self, param: &str) -> Option<Ball> {
        match self.operand(param) {
            Operand::Number(number) => Some(Ball::exact(number.to_f64())),
            Operand::Tensor(name) => {
                (self.named(name).role == Role::Number).then(|| self.tensors[name].data[0])
            }
        }
    }

    /// An operand of arithmetic in `dtype`.
    pub(super) fn term(&self, param: &str, dtype: DType) -> Var<'a> {
        match self.python_operand(param) {
            Some(number) => self.tape.scalar(number.maybe_cast(dtype), dtype),
            None => self.var(param).maybe_cast(dtype),
        }
    }

    /// An operand that is compared or copied, and so is rounded to `dtype` for certain.
    fn rounded(&self, param: &str, dtype: DType) -> Var<'a> {
        match self.python_operand(param) {
            Some(number) => self.tape.scalar(number.cast(dtype), dtype),
            None => self.var(param).cast(dtype),
        }
    }

    pub(super) fn compared(&self) -> [Var<'a>; 2] {
        ["input", "other"].map(|param| self.rounded(param, self.promoted_dtype()))
    }

    /// The result of an op, which in place is cast to the tensor that it changes.
    pub fn stored(&self, result: Var<'a>) -> Var<'a> {
        // For bool, `True + True` is `True`.
        if result.dtype == DType::Bool
            && matches!(self.op.out_of_place(), Op::Add | Op::Mul | Op::Outer)
        {
            return self
                .tape
                .constant(result.map(|ball| ball.cast(DType::Bool)))
                .cast(self.result.dtype);
        } else if self.op.out_of_place() == self.op {
            return result;
        }
        // An in-place op keeps the tensor's placements, so a partial sum is split into parts again.
        let cast = result.cast(self.result.dtype);
        if self.tensors[self.name("input")].partial { cast.redistribute(true) } else { cast }
    }
}

/// The truth of a comparison if its left operand is below, equal to and above its right one.
pub(super) fn outcomes(operator: &str) -> [f64; 3] {
    let is_negated = operator == "!=";
    ['<', '=', '>'].map(|sign| f64::from(operator.contains(sign) != is_negated))
}

macro_rules! unary {
    ($($name:ident),*) => {$(
        pub(crate) fn $name<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
            Ok(inputs.term("input", inputs.result.dtype).$name())
        }
    )*};
}

unary!(neg, abs, relu, silu, tanh, sigmoid, exp, log, sqrt, rsqrt, reciprocal);

pub(crate) fn gelu<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs.var("input").gelu(inputs.string("approximate") == "tanh"))
}

pub(crate) fn pow<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs.term("input", inputs.result.dtype).pow(&inputs.term("exponent", inputs.result.dtype)))
}

pub(crate) fn softplus<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let input = inputs.var("input").cast(DType::Float32);
    let [beta, threshold] = ["beta", "threshold"].map(|param| input.number(inputs.float(param)));
    let scaled = input.mul(&beta);
    let slope = |_, [x]: [Ball; 1], _| functions::sigmoid(x);
    let curve = pointwise([&scaled], Rounded, |[x]| functions::softplus(x), slope).div(&beta);
    Ok(input.where_true(&scaled.compared_with(&threshold, ">"), &curve).cast(inputs.result.dtype))
}

pub(crate) fn rsub<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let [input, other] = ["input", "other"].map(|param| inputs.term(param, inputs.result.dtype));
    Ok(other.sub(&input))
}

pub(crate) fn masked_fill<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs
        .rounded("value", inputs.result.dtype)
        .where_true(&inputs.var("mask"), &inputs.var("input")))
}

pub(crate) fn not<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let input = inputs.rounded("input", DType::Bool);
    Ok(input.logical(&input, |truth, _| ONE - truth))
}

pub(crate) fn and<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs
        .rounded("input", DType::Bool)
        .logical(&inputs.rounded("other", DType::Bool), Ball::min))
}

pub(crate) fn or<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs
        .rounded("input", DType::Bool)
        .logical(&inputs.rounded("other", DType::Bool), Ball::max))
}

/// `add` and `sub`.
pub(crate) fn add<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let [input, mut other] =
        ["input", "other"].map(|param| inputs.term(param, inputs.promoted_dtype()));
    if inputs.float("alpha") != 1.0 {
        other = other.mul(&other.number(inputs.float("alpha")));
    }
    Ok(if inputs.op.out_of_place() == Op::Sub { input.sub(&other) } else { input.add(&other) })
}

pub(crate) fn mul<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let [input, other] =
        ["input", "other"].map(|param| inputs.term(param, inputs.promoted_dtype()));
    Ok(input.mul(&other))
}

pub(crate) fn div<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let [input, other] = ["input", "other"].map(|param| inputs.term(param, inputs.result.dtype));
    Ok(input.div(&other))
}

pub(crate) fn maximum<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let [input, other] = inputs.compared();
    Ok(input.maximum(&other, 0.5))
}

pub(crate) fn minimum<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let [input, other] = inputs.compared();
    Ok(input.minimum(&other, 0.5))
}

pub(crate) fn clamp<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let dtype = inputs.promoted_dtype();
    let bound = |param, open| {
        inputs
            .get(param)
            .and_then(|_| inputs.opt_float(param))
            .filter(|&bound| bound != open)
            .map(|_| inputs.rounded(param, dtype))
    };
    let mut result = inputs.rounded("input", dtype);
    let tie = (!result.numerics().allowances.either_slope_at_clamp_bound).then_some(1.0);
    if let Some(min) = bound("min", f64::NEG_INFINITY) {
        result = result.maximum(&min, tie);
    }
    if let Some(max) = bound("max", f64::INFINITY) {
        result = result.minimum(&max, tie);
    }
    Ok(result)
}

pub(crate) fn choose<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let [input, other] = inputs.compared();
    Ok(input.where_true(&inputs.var("condition"), &other))
}

/// The six comparisons.
pub(crate) fn compare<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let operator = match inputs.op {
        Op::Lt => "<",
        Op::Le => "<=",
        Op::Gt => ">",
        Op::Ge => ">=",
        Op::Eq => "==",
        _ => "!=",
    };
    let [input, other] = inputs.compared();
    Ok(input.compared_with(&other, operator))
}

/// `zero_`, `fill_` and `copy_`. The overwritten values get a gradient of zero.
pub(crate) fn overwrite<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let source = match inputs.op {
        Op::Zero => inputs.tape.scalar(ZERO, inputs.result.dtype),
        _ => inputs.rounded(inputs.second(), inputs.result.dtype),
    };
    Ok(source.where_true(&inputs.tape.scalar(ONE, DType::Bool), &inputs.var("input")))
}
