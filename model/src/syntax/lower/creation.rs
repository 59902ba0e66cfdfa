//! Lowers the functions that make a tensor from constants. A target is handed such data, whatever made it.

use super::Lowering;
use super::calls::Function;
use super::operators::constant_number;
use super::value::{Arguments, Value};
use crate::diagnostic::{Result, problem, require};
use crate::{DType, Expr, Number, Op};

impl<'t> Lowering<'t> {
    pub(super) fn creation_function(name: &str) -> Option<Function<'t>> {
        Some(match name {
            "arange" => Self::arange,
            "linspace" => Self::linspace,
            "eye" => Self::eye,
            "zeros_like" => |this, arguments| this.like(Op::ZerosLike, arguments),
            "ones_like" => |this, arguments| this.like(Op::OnesLike, arguments),
            "full_like" => |this, arguments| this.like(Op::FullLike, arguments),
            _ => return None,
        })
    }

    /// With placements of its own, a `*_like` is a `full`.
    fn like(&mut self, op: Op, mut arguments: Arguments) -> Result<Value> {
        if !["at", "placements", "device_mesh"].iter().any(|keyword| arguments.has(keyword)) {
            return self.op(op, arguments);
        }
        let input = arguments.required("input")?;
        let fill = if op == Op::FullLike {
            arguments.required("fill_value")?
        } else {
            usize::from(op == Op::OnesLike).into()
        };
        if !arguments.has("dtype") {
            arguments = arguments.with("dtype", self.tensor_attribute(input.clone(), "dtype")?);
        }
        let shape = self.tensor_attribute(input, "shape")?;
        self.op(Op::Full, arguments.after(fill).after(shape))
    }

    fn listed(
        &mut self,
        count: usize,
        item: impl Fn(usize) -> Expr,
        options: Arguments,
    ) -> Result<Value> {
        self.add_size(count.saturating_mul(4))?;
        self.op(Op::Tensor, options.after(Value::Data(Expr::list((0..count).map(item)))))
    }

    fn arange(&mut self, mut arguments: Arguments) -> Result<Value> {
        let mut bounds = ["start", "end", "step"].map(|keyword| arguments.next(keyword));
        if bounds[1].is_none() {
            bounds.swap(0, 1);
        }
        let [start, end, step] = bounds;
        let end = end.ok_or_else(|| problem!(Argument, "`end` is missing"))?;
        let bounds = [start.unwrap_or(0.into()), end, step.unwrap_or(1.into())];
        let number = |at: usize| constant_number(&bounds[at]);
        let numbers = [number(0)?, number(1)?, number(2)?];
        let [start, end, step] = numbers.map(Number::to_f64);
        let count = (end - start) / step;
        require!(
            count >= 0.0 && start.is_finite() && step.is_finite(),
            Argument,
            "steps of {step} do not lead from {start} to {end}"
        );
        let is_float = numbers.iter().any(|number| number.dtype().is_float());
        if is_float {
            require_floating(&arguments, "`arange` of floats")?;
        } else if count == 0.0 && !arguments.has("dtype") {
            arguments = arguments.with("dtype", DType::Int64);
        }
        let item = |index: usize| match start + index as f64 * step {
            item if is_float => Expr::from(item),
            item => Expr::from(item as i64),
        };
        self.listed(libm::ceil(count) as usize, item, arguments)
    }

    fn linspace(&mut self, mut arguments: Arguments) -> Result<Value> {
        let mut bound = |keyword| arguments.required(keyword).and_then(|it| constant_number(&it));
        let (start, end) = (bound("start")?.to_f64(), bound("end")?.to_f64());
        require!((end - start).is_finite(), Argument, "the ends must be finite");
        let steps = size(&arguments.required("steps")?)?;
        require_floating(&arguments, "`linspace`")?;
        let item =
            |at: usize| (start + (end - start) * at as f64 / (steps.max(2) - 1) as f64).into();
        self.listed(steps, item, arguments)
    }

    fn eye(&mut self, mut arguments: Arguments) -> Result<Value> {
        let rows = size(&arguments.required("n")?)?;
        let columns = arguments.optional("m").map_or(Ok(rows), |columns| size(&columns))?;
        require!(rows > 0, Syntax, "`eye` is not supported without rows");
        self.add_size(rows.saturating_mul(columns).saturating_mul(4))?;
        self.listed(
            rows,
            |row| Expr::list((0..columns).map(|column| f64::from(row == column))),
            arguments,
        )
    }
}

fn size(value: &Value) -> Result<usize> {
    usize::try_from(value.int()?).map_err(|_| value.is_not("a size"))
}

/// PyTorch rounds the ends, and not the elements, when such a range has an integer dtype.
fn require_floating(options: &Arguments, what: &str) -> Result<()> {
    let dtype = options.clone().take("dtype");
    let rounds = matches!(dtype, Some(Value::Data(Expr::DType(dtype))) if !dtype.is_float());
    require!(!rounds, Syntax, "{what} is supported only with a floating dtype");
    Ok(())
}
