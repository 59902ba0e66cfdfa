//! Lowers calls that emit no statement: Python's built-in functions, `math`, placements, layers and a script's set-up.

use std::cmp::Ordering;

use super::Lowering;
use super::operators::{arithmetic, folded, order, real};
use super::value::{Arguments, CallArgument, Origin, Sequence, Value};
use crate::diagnostic::{Result, problem, require};
use crate::{Expr, LayerKind, Number, Op, Placement, Reduction};

/// Set-up calls that have no effect, since a target starts its own ranks and the model supplies the data.
const SET_UP: [&str; 9] = [
    "init_process_group",
    "destroy_process_group",
    "barrier",
    "set_default_device",
    "set_printoptions",
    "set_num_threads",
    "device",
    "get_rank",
    "is_initialized",
];
/// Constructors whose objects only store their arguments for a later call.
const CONFIGS: [&str; 8] = [
    "checkpoint_wrapper",
    "MixedPrecisionPolicy",
    "ColwiseParallel",
    "RowwiseParallel",
    "MSELoss",
    "L1Loss",
    "CrossEntropyLoss",
    "no_grad",
];

impl Lowering<'_> {
    /// Lowers a call that needs no op. For any other name, returns `None` and leaves the arguments unchanged.
    pub(super) fn builtin(
        &mut self,
        name: &str,
        arguments: &mut Arguments,
    ) -> Result<Option<Value>> {
        if let Some(&kind) = LayerKind::ALL.iter().find(|kind| kind.name() == name) {
            return self.layers.construct(kind, arguments.clone()).map(Some);
        }
        if let Some(function) = name.strip_prefix("math.") {
            let values = arguments.all_positional().unwrap_or_default();
            let result = self.math(function, &values)?;
            return result
                .ok_or_else(|| problem!(Syntax, "`{name}` is not supported here"))
                .map(Some);
        }
        Ok(Some(match name {
            "Shard" | "Replicate" | "Partial" => placement(name, arguments)?.into(),
            "Size" => Value::tuple(arguments.required("size").and_then(|size| self.items(size))?),
            "manual_seed" => self.manual_seed(arguments.required("seed")?)?,
            _ if SET_UP.contains(&name) => Value::environment(&format!("`{name}()`")),
            _ if CONFIGS.contains(&name) => Value::Config(name.into(), arguments.clone()),
            _ => return Ok(None),
        }))
    }

    /// Lowers a call of a bare name, if Python's function of that name is meant and not an op.
    pub(super) fn python_function(
        &mut self,
        name: &str,
        arguments: &Arguments,
    ) -> Result<Option<Value>> {
        let pair = |given: &CallArgument| {
            let key = given.keyword.clone().ok_or_else(|| given.value.is_not("a keyword"))?;
            Ok((Expr::Str(key).into(), given.value.clone()))
        };
        match name {
            "print" => return Ok(Some(Value::NONE)),
            "str" => return Ok(Some(Value::environment("this string"))),
            "dict" => {
                return Ok(Some(Value::Dict(arguments.0.iter().map(pair).collect::<Result<_>>()?)));
            }
            _ => {}
        }
        let Some(values) = arguments.all_positional() else { return Ok(None) };
        self.require_unambiguous(name, &values)?;
        match self.on_sequences(name, &values)? {
            None => match self.on_scalars(name, &values)? {
                None => self.math(name, &values),
                result => Ok(result),
            },
            result => Ok(result),
        }
    }

    fn on_sequences(&mut self, name: &str, values: &[Value]) -> Result<Option<Value>> {
        let is_lazy =
            values.iter().any(|value| matches!(value, Value::List(_, Sequence::Generator)));
        let iterator = |items| {
            Value::List(items, if is_lazy { Sequence::Generator } else { Sequence::Iterator })
        };
        Ok(Some(match (name, values) {
            ("list" | "tuple", [opaque @ Value::Opaque(..)]) => opaque.clone(),
            ("range", [_, ..]) => {
                let (start, count, step) = range(values)?;
                self.add_size(usize::try_from(count).unwrap_or(usize::MAX))?;
                let item = |index: i64| start.wrapping_add(index.wrapping_mul(step)).into();
                Value::List((0..count as i64).map(item).collect(), Sequence::Range)
            }
            ("len" | "reversed", [value]) if value.is_iterator() => {
                return Err(value.is_not("a list"));
            }
            ("len", [Value::Opaque(what, origin)]) => {
                Value::opaque(what, (*origin).min(Origin::Immutable))
            }
            ("len", [tensor]) if tensor.tensor().is_some() => {
                self.call("size", Arguments::of([tensor.clone(), 0.into()]))?
            }
            ("len", [value]) => self.items(value.clone())?.len().into(),
            ("list", [value]) => Value::list(self.items(value.clone())?),
            ("tuple", [value]) => Value::tuple(self.items(value.clone())?),
            ("reversed", [tensor]) if tensor.tensor().is_some() => {
                self.run(Op::Flip, [tensor.clone(), 0.into()])?
            }
            ("reversed", [value]) => {
                iterator(self.items(value.clone())?.into_iter().rev().collect())
            }
            ("enumerate", [value]) => {
                let pair = |(index, item): (usize, _)| Value::tuple(vec![index.into(), item]);
                iterator(self.items(value.clone())?.into_iter().enumerate().map(pair).collect())
            }
            ("zip", [first, second]) => {
                let pairs = self.items(first.clone())?.into_iter().zip(self.items(second.clone())?);
                iterator(pairs.map(|pair| Value::tuple(<[_; 2]>::from(pair).into())).collect())
            }
            ("sum", [Value::List(items, _)]) => self.fold(0.into(), "+", items)?,
            ("sum", [Value::List(items, _), start]) => self.fold(start.clone(), "+", items)?,
            ("min" | "max", [Value::List(items, _)]) => extreme(name, items)?,
            ("min" | "max", [first, _, ..]) if first.tensor().is_none() => extreme(name, values)?,
            _ => return Ok(None),
        }))
    }

    fn fold(&mut self, start: Value, operator: &str, items: &[Value]) -> Result<Value> {
        items
            .iter()
            .try_fold(start, |total, item| self.binary(total, operator, item.clone()).map(folded))
    }

    fn on_scalars(&mut self, name: &str, values: &[Value]) -> Result<Option<Value>> {
        Ok(Some(match (name, values, values.first().and_then(Value::number)) {
            ("int" | "float" | "bool" | "abs", [Value::Opaque(what, origin)], _) => {
                Value::opaque(what, (*origin).min(Origin::Immutable))
            }
            ("int" | "float" | "bool", [value], _) if value.variable().is_some() => {
                self.convert(name, value.clone())?
            }
            ("abs", [value], _) if value.is_computed_number() => {
                self.run(Op::Number, [value.clone(), Expr::string("abs").into()])?
            }
            ("float", [text], _) if text.string().is_some() => {
                let number = text.string().and_then(|text| text.parse::<f64>().ok());
                number
                    .filter(|number| !number.is_nan())
                    .ok_or_else(|| problem!(Syntax, "{text} is not supported as a number"))?
                    .into()
            }
            ("float", [value], _) => folded(arithmetic(value, "*", &1.0.into())?),
            ("bool", [value], _) => value.truth()?.into(),
            ("int", [_], Some(number)) => integer(number, libm::trunc)?,
            ("abs", [value], Some(number)) => {
                let sign = if number.to_f64().is_sign_negative() { -1 } else { 1 };
                folded(arithmetic(value, "*", &sign.into())?)
            }
            ("pow", [base, exponent], _) if base.tensor().or(exponent.tensor()).is_none() => {
                self.binary(base.clone(), "**", exponent.clone())?
            }
            _ => return Ok(None),
        }))
    }

    /// The functions of `math`, which take only constants.
    fn math(&mut self, name: &str, values: &[Value]) -> Result<Option<Value>> {
        let numbers: Option<Vec<_>> = values.iter().map(Value::number).collect();
        Ok(Some(match (name, values, numbers.as_deref()) {
            ("prod", [Value::List(items, _)], _) => self.fold(1.into(), "*", items)?,
            ("floor", _, Some(&[number])) => integer(number, libm::floor)?,
            ("ceil", _, Some(&[number])) => integer(number, libm::ceil)?,
            ("pow", _, Some([base, exponent])) => {
                real(libm::pow(base.to_f64(), exponent.to_f64()))?
            }
            ("sqrt", _, Some([number])) => real(libm::sqrt(number.to_f64()))?,
            ("exp", _, Some([number])) => real(libm::exp(number.to_f64()))?,
            ("log", _, Some([number])) => real(libm::log(number.to_f64()))?,
            _ => return Ok(None),
        }))
    }
}

/// Python's `min` or `max` of constants, in which the first of equal numbers wins.
fn extreme(name: &str, items: &[Value]) -> Result<Value> {
    let (first, rest) =
        items.split_first().ok_or_else(|| problem!(Argument, "`{name}` of nothing"))?;
    let wanted = if name == "min" { Ordering::Less } else { Ordering::Greater };
    let better = |best, next| Ok(if order(next, best)? == wanted { next } else { best });
    rest.iter().try_fold(first, better).cloned()
}

fn integer(number: Number, round: fn(f64) -> f64) -> Result<Value> {
    if let Number::Int(int) = number {
        return Ok(int.into());
    }
    require!(number.to_f64().abs() < i64::MAX as f64, Argument, "{number} does not fit int64");
    Ok((round(number.to_f64()) as i64).into())
}

/// The start, the count and the step of Python's `range`.
pub(super) fn range(bounds: &[Value]) -> Result<(i64, u64, i64)> {
    let (start, stop, step) = match bounds {
        [stop] => (0, stop.int()?, 1),
        [start, stop] => (start.int()?, stop.int()?, 1),
        [start, stop, step] => (start.int()?, stop.int()?, step.int()?),
        _ => return Err(problem!(Argument, "`range` takes one to three integers")),
    };
    require!(step != 0, Argument, "the step of a `range` cannot be 0");
    let length = (i128::from(stop) - i128::from(start)) * i128::from(step.signum());
    Ok((start, (length.max(0) as u64).div_ceil(step.unsigned_abs()), step))
}

fn placement(name: &str, arguments: &mut Arguments) -> Result<Placement<i64>> {
    let placement = match name {
        "Replicate" => Some(Placement::Replicate),
        "Shard" => arguments.next("dim").and_then(|dim| dim.int().ok()).map(Placement::Shard),
        _ => {
            let given = arguments.next("reduce_op").unwrap_or(Expr::string("sum").into());
            let is_given =
                |kind: &Reduction| given.string().is_some_and(|text| &**text == kind.name());
            Reduction::ALL.into_iter().find(is_given).map(Placement::Partial)
        }
    };
    placement.filter(|_| arguments.0.is_empty()).ok_or_else(|| match name {
        "Replicate" => problem!(Argument, "`Replicate` takes no arguments"),
        "Shard" => problem!(Argument, "`Shard` takes one constant integer, as in `Shard(0)`"),
        _ => problem!(Argument, r#"`Partial` takes "sum", "avg", "max" or "min""#),
    })
}
