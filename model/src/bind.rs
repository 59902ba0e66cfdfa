//! Binding turns a statement into an instruction, by evaluating its arguments at one step of the loop.

use crate::diagnostic::{Diagnostic, Position, Result, problem, require, suggestion};
use crate::limits::MAX_DIMS;
use crate::{
    Absent, Argument, BinaryOp, DType, Expr, Instruction, Kind, Layer, Literal, Name, Number, Op,
    Param, Program, Statement, Value,
};

/// The loop variable and its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step<'a> {
    /// The variable's name.
    pub variable: &'a str,
    /// The step, from 0.
    pub index: u64,
}

impl Program {
    /// The loop's step number `index`, or `None` if the program has no loop.
    pub fn step(&self, index: u64) -> Option<Step<'_>> {
        self.repeat.as_ref().map(|repeat| Step { variable: &repeat.variable, index })
    }

    /// Every statement in the order of execution, with its step if it is in the loop.
    pub fn schedule(&self) -> impl Iterator<Item = (&Statement, Option<Step<'_>>)> {
        let steps = if self.body().is_empty() { 0 } else { self.steps() };
        let body = (0..steps)
            .flat_map(move |index| self.body().iter().map(move |each| (each, self.step(index))));
        let outside = |statement| (statement, None);
        self.before.iter().map(outside).chain(body).chain(self.after.iter().map(outside))
    }

    /// Every instruction in the order of execution. Each is bound lazily.
    pub fn instructions(&self, seed: u64) -> impl Iterator<Item = Result<Instruction>> {
        self.schedule().map(move |(statement, step)| statement.bind(step, seed))
    }
}

impl Statement {
    /// Evaluates the arguments and fills in defaults. A missing `seed=` is derived from `seed` and the assigned name.
    pub fn bind(&self, step: Option<Step<'_>>, seed: u64) -> Result<Instruction> {
        let index = step.map(|step| step.index);
        let locate = |error: Diagnostic| error.at(self.position).within(self.op.name(), index);
        if step.is_some_and(|step| self.target.as_deref() == Some(step.variable)) {
            return Err(locate(problem!(Name, "the loop variable cannot be assigned")));
        }
        let params = self.op.spec().params;
        // `randint(high, size)` leaves out its first parameter rather than its last.
        let positional =
            || self.arguments.iter().filter(|argument| argument.keyword.is_none()).count();
        let named =
            |name| self.arguments.iter().any(|argument| argument.keyword.as_deref() == Some(name));
        let skipped = usize::from(
            self.op == Op::Randint
                && !named("high")
                && positional() + usize::from(named("size")) < 3,
        );
        let mut values = arguments(params, skipped, &self.arguments, step).map_err(locate)?;
        for (param, (value, _)) in params.iter().zip(&mut values) {
            if param.kind == Kind::Seed && *value == Value::None {
                *value = Value::Number(Number::Int(default_seed(
                    seed,
                    self.target.as_deref().unwrap_or_default(),
                )));
            }
        }
        Ok(Instruction {
            op: self.op,
            target: self.target.clone(),
            step: index,
            position: self.position,
            values,
        })
    }
}

/// The FNV-1a hash of the run's seed and the name, cut to 31 bits to keep printed programs short.
pub(crate) fn default_seed(seed: u64, name: &str) -> i64 {
    let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    let hash = seed.to_le_bytes().into_iter().chain(name.bytes()).fold(0xcbf2_9ce4_8422_2325, mix);
    ((hash ^ (hash >> 32)) & 0x7fff_ffff) as i64
}

/// Matches arguments to parameters, and returns a value for each. Positional arguments start at parameter `next`.
fn arguments(
    params: &[Param],
    mut next: usize,
    mut given: &[Argument],
    step: Option<Step<'_>>,
) -> Result<Vec<(Value, Position)>> {
    let mut values = vec![None; params.len()];
    while let [argument, ..] = given {
        let locate = |error: Diagnostic| error.at(argument.position);
        let index = parameter_of(argument, params, next).map_err(locate)?;
        let param = &params[index];
        let mut taken = 1;
        if argument.keyword.is_none() {
            next += 1;
            if param.variadic {
                taken = given.iter().take_while(|argument| argument.keyword.is_none()).count();
            }
        }
        let value = if taken == 1 {
            convert(param, &argument.value, step)
        } else {
            convert(param, &Expr::list(given[..taken].iter().map(|each| each.value.clone())), step)
        };
        if values[index].replace((value.map_err(locate)?, argument.position)).is_some() {
            return Err(locate(problem!(Argument, "`{}` is given twice", param.name)));
        }
        given = &given[taken..];
    }
    for (value, param) in values.iter_mut().zip(params).filter(|(value, _)| value.is_none()) {
        let default =
            param.default().ok_or_else(|| problem!(Argument, "`{}` is missing", param.name))?;
        *value = Some((default, Position::default()));
    }
    Ok(values.into_iter().map(|value| value.expect("defaults fill all gaps")).collect())
}

fn parameter_of(argument: &Argument, params: &[Param], next: usize) -> Result<usize> {
    let Some(keyword) = argument.keyword.as_deref() else {
        let param = params.get(next).ok_or_else(|| problem!(Argument, "too many arguments"))?;
        require!(
            !param.keyword_only,
            Argument,
            "too many positional arguments; `{}` needs its keyword",
            param.name
        );
        return Ok(next);
    };
    params.iter().position(|param| param.name == keyword).ok_or_else(|| {
        let hint = suggestion(keyword, params.iter().map(|param| param.name));
        problem!(Argument, "unknown keyword `{keyword}`{hint}")
    })
}

fn convert(param: &Param, expr: &Expr, step: Option<Step<'_>>) -> Result<Value> {
    let wrong = |found: &Expr| {
        // Arithmetic on tensors was lowered to ops, so arithmetic that fails here has its own, better error.
        if let (Expr::Neg(_) | Expr::Binary(..), Err(mistake)) = (found, found.evaluate(step)) {
            return mistake;
        }
        let hint = match (param.kind, found) {
            (Kind::DType, Expr::Name(word)) => suggestion(word, DType::ALL.map(DType::name)),
            (Kind::Choice(choices), Expr::Str(word)) => suggestion(word, choices.iter().copied()),
            _ => String::new(),
        };
        problem!(Argument, "`{}` takes {}, not `{found}`{hint}", param.name, param.kind)
    };
    let is_variable = |name: &Name| step.is_some_and(|step| step.variable == &**name);
    let name = |expr: &Expr| match expr {
        Expr::Name(name) if !is_variable(name) => Ok(name.clone()),
        _ => Err(wrong(expr)),
    };
    let number = |expr: &Expr| match expr {
        Expr::Name(name) if is_variable(name) => expr.evaluate(step),
        Expr::Number(_) | Expr::Neg(_) | Expr::Binary(..) => expr.evaluate(step),
        _ => Err(wrong(expr)),
    };
    let int = |expr: &Expr| match number(expr)? {
        Number::Int(int) => Ok(int),
        _ => Err(wrong(expr)),
    };
    let items =
        if let Expr::List(items) = expr { items.as_slice() } else { std::slice::from_ref(expr) };
    Ok(match (param.kind, expr) {
        (_, Expr::None) if param.absent == Absent::None => Value::None,
        (Kind::Tensor | Kind::Local | Kind::Net | Kind::Optimizer | Kind::Any, _) => {
            Value::Name(name(expr)?)
        }
        (Kind::Operand, Expr::Name(name)) if !is_variable(name) => Value::Name(name.clone()),
        (Kind::Operand | Kind::Number, _) => Value::Number(number(expr)?),
        (Kind::Tensors, Expr::List(_)) => {
            Value::Names(items.iter().map(name).collect::<Result<_>>()?)
        }
        (Kind::Int | Kind::Dim | Kind::Seed, _) => Value::Number(Number::Int(int(expr)?)),
        (Kind::Dims | Kind::Shape | Kind::Positions, _) => {
            Value::Ints(items.iter().map(int).collect::<Result<_>>()?)
        }
        (Kind::Flag, _) => match number(expr)? {
            flag @ Number::Bool(_) => Value::Number(flag),
            // A comparison cannot depend on the loop variable, so a flag that does is an integer: `sync=i % 2`.
            Number::Int(int) => Value::Number(Number::Bool(int != 0)),
            Number::Float(_) => return Err(wrong(expr)),
        },
        (Kind::Pair, _) if items.len() == 2 => {
            Value::Pair(number(&items[0])?.to_f64(), number(&items[1])?.to_f64())
        }
        (Kind::Choice(choices), Expr::Str(text)) if choices.contains(&&**text) => {
            Value::Str(text.clone())
        }
        (Kind::Axis, Expr::Str(text)) => Value::Str(text.clone()),
        (Kind::DType, Expr::DType(dtype)) => Value::DType(*dtype),
        (Kind::Placements, _) => {
            let placement = |item: &Expr| {
                if let Expr::Placement(each) = item { Ok(*each) } else { Err(wrong(item)) }
            };
            Value::Placements(items.iter().map(placement).collect::<Result<_>>()?)
        }
        (Kind::Literal, _) => Value::Literal(literal(expr, &number)?),
        (Kind::Layers, _) => {
            let layer = |item: &Expr| {
                let Expr::Layer(kind, given) = item else { return Err(wrong(item)) };
                let values = arguments(kind.params(), 0, given, step);
                values
                    .and_then(|values| Layer::new(*kind, &values))
                    .map_err(|error| error.within(kind.name(), None))
            };
            Value::Layers(items.iter().map(layer).collect::<Result<_>>()?)
        }
        _ => return Err(wrong(expr)),
    })
}

fn literal(expr: &Expr, number: &dyn Fn(&Expr) -> Result<Number>) -> Result<Literal> {
    let mut shape = Vec::new();
    let mut level = vec![expr];
    while let Some(Expr::List(first)) = level.first() {
        let mut inner = Vec::new();
        for list in &level {
            match list {
                Expr::List(items) if items.len() == first.len() => inner.extend(items),
                _ => {
                    return Err(problem!(
                        Argument,
                        "expected a list of {}, found `{list}`",
                        first.len()
                    ));
                }
            }
        }
        shape.push(first.len());
        level = inner;
    }
    require!(shape.len() <= MAX_DIMS, Limit, "a tensor has at most {MAX_DIMS} dimensions");
    Ok(Literal { shape, values: level.into_iter().map(number).collect::<Result<_>>()? })
}

impl Expr {
    /// The value of arithmetic on numbers and the loop variable, as in Python.
    pub fn evaluate(&self, step: Option<Step<'_>>) -> Result<Number> {
        match (self, step) {
            (Self::Number(number), _) => Ok(*number),
            (Self::Name(name), Some(step)) if step.variable == &**name => {
                Ok(Number::Int(step.index.try_into().map_err(|_| overflow())?))
            }
            (Self::Neg(operand), _) => {
                arithmetic(Number::Int(-1), BinaryOp::Mul, operand.evaluate(step)?)
            }
            (Self::Binary(left, op, right), _) => {
                arithmetic(left.evaluate(step)?, *op, right.evaluate(step)?)
            }
            (Self::Name(name), _) => Err(problem!(Argument, "`{name}` is not defined as a number")),
            _ => Err(problem!(
                Argument,
                "arithmetic takes numbers and the loop variable, not `{self}`"
            )),
        }
    }
}

fn overflow() -> Diagnostic {
    problem!(Argument, "the arithmetic overflows int64")
}

fn arithmetic(left: Number, op: BinaryOp, right: Number) -> Result<Number> {
    let divides = matches!(op, BinaryOp::Div | BinaryOp::FloorDiv | BinaryOp::Mod);
    require!(!divides || right.to_f64() != 0.0, Argument, "division by zero");
    let integer = |number| match number {
        Number::Bool(flag) => Some(i128::from(flag)),
        Number::Int(int) => Some(i128::from(int)),
        Number::Float(_) => None,
    };
    if let (Some(a), Some(b)) = (integer(left), integer(right)) {
        let floor = || (a * b.signum()).div_euclid(b.abs());
        let exact = match op {
            BinaryOp::Add => a + b,
            BinaryOp::Sub => a - b,
            BinaryOp::Mul => a * b,
            BinaryOp::Div => return Ok(Number::Float(a as f64 / b as f64)),
            BinaryOp::FloorDiv => floor(),
            BinaryOp::Mod => a - b * floor(),
        };
        return exact.try_into().map(Number::Int).map_err(|_| overflow());
    }
    let (a, b) = (left.to_f64(), right.to_f64());
    let modulo = || if a % b != 0.0 && (a % b < 0.0) != (b < 0.0) { a % b + b } else { a % b };
    let result = match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::FloorDiv => ((a - modulo()) / b).round(),
        BinaryOp::Mod => modulo(),
    };
    require!(!result.is_nan(), Argument, "the arithmetic gives NaN");
    Ok(Number::Float(result))
}
