//! Lowers operators, to ops on tensors and to Python's arithmetic on constants.

use std::cmp::Ordering;

use super::Lowering;
use super::value::{Origin, Sequence, Value};
use crate::diagnostic::{Result, problem, require};
use crate::limits::MAX_NESTING;
use crate::{BinaryOp, Expr, Number, Op};

/// The name of the op that an operator calls on tensors.
pub(super) fn op_of(operator: &str) -> Option<&'static str> {
    Some(match operator {
        "+" => "add",
        "-" => "sub",
        "*" => "mul",
        "/" => "div",
        "**" => "pow",
        "@" => "matmul",
        ">" => "gt",
        "<" => "lt",
        ">=" => "ge",
        "<=" => "le",
        "==" => "eq",
        "!=" => "ne",
        "&" => "bitwise_and",
        "|" => "bitwise_or",
        _ => return None,
    })
}

impl Lowering<'_> {
    pub(super) fn unary(&mut self, operator: &str, operand: Value) -> Result<Value> {
        let operand = self.as_operand(operand);
        let is_tensor = operand.tensor().is_some();
        match operator {
            _ if matches!(operand, Value::Opaque(..)) => Ok(computed_from([&operand])),
            "not" if operand.is_computed_number() => self.on_numbers(operand, "==", 0.into()),
            "not" => Ok((!operand.truth()?).into()),
            "+" if is_tensor
                || operand.number().is_some_and(|it| !matches!(it, Number::Bool(_))) =>
            {
                Ok(operand)
            }
            "+" => self.binary(operand, "*", 1.into()).map(folded),
            "-" if is_tensor => self.run(Op::Neg, [operand]),
            "-" if operand.is_computed_number() => self.on_numbers(operand, "*", (-1).into()),
            "-" => shallow(Expr::Neg(Box::new(arithmetic_operand(operator, &operand)?))),
            _ if is_tensor => self.run(Op::BitwiseNot, [operand]),
            _ => Err(problem!(Syntax, "`{operator}` is not supported on {operand}")),
        }
    }

    pub(super) fn binary(&mut self, left: Value, operator: &str, right: Value) -> Result<Value> {
        let (left, right) = (self.as_operand(left), self.as_operand(right));
        let has_tensor = left.tensor().or(right.tensor()).is_some();
        let is_opaque = |value: &Value| matches!(value, Value::Opaque(..));
        Ok(match (left, operator, right) {
            (left, _, right) if !has_tensor && (is_opaque(&left) || is_opaque(&right)) => {
                computed_from([&left, &right])
            }
            (Value::Word(word), "is" | "is not", _) => return Err(self.undefined(&word)),
            (left, "is" | "is not", right) if right.is_none() => {
                (left.is_none() == (operator == "is")).into()
            }
            (left, _, right) if has_tensor => self.on_tensors(left, operator, right)?,
            (left, _, right) if left.is_computed_number() || right.is_computed_number() => {
                self.on_numbers(left, operator, right)?
            }
            (left @ Value::List(..), "+", right @ Value::List(..)) => {
                let is_alike = type_of(&left)? == type_of(&right)?;
                require!(is_alike, Syntax, "{right} cannot be added to {left}");
                let items = [self.items(left.clone())?, self.items(right)?].concat();
                like(&left, items)?
            }
            (list @ Value::List(..), "*", count) | (count, "*", list @ Value::List(..)) => {
                let has_iterator = list.nodes().into_iter().any(Value::is_iterator);
                require!(!has_iterator, Syntax, "repeating an iterator is not supported");
                let count = usize::try_from(count.int()?).unwrap_or(0);
                self.add_size(list.size().saturating_mul(count))?;
                like(&list, vec![self.items(list.clone())?; count].concat())?
            }
            (left, "==" | "!=", right) => (are_equal(&left, &right)? == (operator == "==")).into(),
            (left, "<" | ">" | "<=" | ">=", right) => match order(&left, &right)? {
                Ordering::Less => operator.starts_with('<').into(),
                Ordering::Equal => operator.ends_with('=').into(),
                Ordering::Greater => operator.starts_with('>').into(),
            },
            (left, "**", right) => power(&left, &right)?,
            (left, _, _) if left.string().is_some() => Value::environment("this string"),
            (left, _, right) => arithmetic(&left, operator, &right)?,
        })
    }

    /// With a number on the left, Python calls the tensor's reflected method, such as `__rsub__`.
    fn on_tensors(&mut self, left: Value, operator: &str, right: Value) -> Result<Value> {
        let is_reflected = left.tensor().is_none() && operator != "**";
        let operator = match operator {
            _ if !is_reflected => operator,
            "-" => return self.run(Op::Rsub, [right, left]),
            "/" => {
                let reciprocal = self.run(Op::Reciprocal, [right])?;
                return self.run(Op::Mul, [reciprocal, left]);
            }
            "<" => ">",
            ">" => "<",
            "<=" => ">=",
            ">=" => "<=",
            _ => operator,
        };
        let op = op_of(operator).and_then(Op::from_name);
        let op = op.ok_or_else(|| problem!(Syntax, "`{operator}` is not supported on tensors"))?;
        self.run(op, if is_reflected { [right, left] } else { [left, right] })
    }
}

/// The result of an operator on these operands, of which at least one is opaque.
fn computed_from<const N: usize>(operands: [&Value; N]) -> Value {
    let opaque = operands.into_iter().filter_map(|operand| match operand {
        Value::Opaque(what, origin) => Some((*origin, what)),
        _ => None,
    });
    let (origin, what) = opaque.max_by_key(|(origin, _)| *origin).expect("an operand is opaque");
    let holds_tensors =
        operands.iter().any(|it| matches!(it, Value::List(..)) && it.held().next().is_some());
    Value::opaque(what, if holds_tensors { Origin::Program } else { origin.min(Origin::Immutable) })
}

/// The name of a sequence's type, as far as `==` and `+` tell types apart.
fn type_of(sequence: &Value) -> Result<&'static str> {
    match sequence {
        Value::List(_, Sequence::List(_)) => Ok("list"),
        Value::List(_, Sequence::Tuple | Sequence::Extremes) => Ok("tuple"),
        Value::List(_, Sequence::Range) => Ok("range"),
        _ => Err(problem!(Syntax, "operators are not supported on {sequence}")),
    }
}

/// A new list or tuple, whichever `sequence` is.
fn like(sequence: &Value, items: Vec<Value>) -> Result<Value> {
    match type_of(sequence)? {
        "list" => Ok(Value::list(items)),
        "tuple" => Ok(Value::tuple(items)),
        _ => Err(problem!(Syntax, "arithmetic is not supported on {sequence}")),
    }
}

fn arithmetic_operand(operator: &str, value: &Value) -> Result<Expr> {
    match value {
        Value::Word(_)
        | Value::Data(Expr::Number(_) | Expr::Name(_) | Expr::Neg(_) | Expr::Binary(..)) => {
            value.expr()
        }
        _ => Err(problem!(Syntax, "`{operator}` is not supported on {value}")),
    }
}

pub(super) fn arithmetic(left: &Value, operator: &str, right: &Value) -> Result<Value> {
    let op = BinaryOp::ALL.into_iter().find(|op| op.symbol() == operator);
    let op = op.ok_or_else(|| problem!(Syntax, "`{operator}` is not supported on {left}"))?;
    shallow(Expr::binary(
        arithmetic_operand(operator, left)?,
        op,
        arithmetic_operand(operator, right)?,
    ))
}

fn shallow(expr: Expr) -> Result<Value> {
    require!(expr.depth() <= MAX_NESTING, Limit, "arithmetic nests more than {MAX_NESTING} deep");
    Ok(expr.into())
}

/// Folds constant arithmetic. Arithmetic on the loop variable is left as it is.
pub(super) fn folded(value: Value) -> Value {
    match (value.number(), value) {
        (Some(number), _) => number.into(),
        (_, Value::List(items, kind)) => Value::List(items.into_iter().map(folded).collect(), kind),
        (_, value) => value,
    }
}

pub(super) fn constant_number(value: &Value) -> Result<Number> {
    value.number().ok_or_else(|| value.is_not("a number that is the same in every step"))
}

pub(super) fn order(left: &Value, right: &Value) -> Result<Ordering> {
    Ok(match (constant_number(left)?, constant_number(right)?) {
        (Number::Int(left), Number::Int(right)) => left.cmp(&right),
        (left, right) => left.to_f64().partial_cmp(&right.to_f64()).expect("no number is NaN"),
    })
}

pub(super) fn are_equal(left: &Value, right: &Value) -> Result<bool> {
    match (left, right) {
        (Value::Word(_), _) => Err(left.is_not("a constant")),
        (_, Value::Word(_) | Value::Opaque(..) | Value::Named(..)) => {
            Err(right.is_not("a constant"))
        }
        (Value::Opaque(..) | Value::Named(..), _) => Err(left.is_not("a constant")),
        (Value::List(own, _), Value::List(other, _)) => {
            let is_alike = type_of(left)? == type_of(right)? && own.len() == other.len();
            own.iter().zip(other).try_fold(is_alike, |all, (a, b)| Ok(all && are_equal(a, b)?))
        }
        (
            Value::Data(left @ (Expr::None | Expr::Str(_) | Expr::DType(_) | Expr::Placement(_))),
            _,
        ) => Ok(*left == right.expr()?),
        (_, Value::Data(Expr::None | Expr::Str(_) | Expr::DType(_) | Expr::Placement(_))) => {
            Ok(false)
        }
        _ => Ok(order(left, right)?.is_eq()),
    }
}

pub(super) fn power(base: &Value, exponent: &Value) -> Result<Value> {
    let as_int =
        |number| if let Number::Bool(flag) = number { Number::Int(flag.into()) } else { number };
    let exponent = as_int(constant_number(exponent)?);
    match (constant_number(base).map(as_int), exponent) {
        (Ok(Number::Int(base)), Number::Int(exponent @ 0..)) => {
            let power =
                u32::try_from(exponent).ok().and_then(|exponent| base.checked_pow(exponent));
            Ok(power.ok_or_else(|| problem!(Argument, "the arithmetic overflows int64"))?.into())
        }
        (Err(_), Number::Int(2)) => arithmetic(base, "*", base),
        (base, _) => real(libm::pow(base?.to_f64(), exponent.to_f64())),
    }
}

/// Python raises an error where a power or a function of `math` is not finite.
pub(super) fn real(number: f64) -> Result<Value> {
    require!(number.is_finite(), Argument, "the arithmetic gives {number}");
    Ok(number.into())
}
