//! Lowers the properties and methods of tensors, and overloaded functions such as `to` and `max`.

use super::Lowering;
use super::aliasing::Change;
use super::calls::Function;
use super::dialect::Dialect;
use super::facts::Query;
use super::value::{Arguments, Origin, Sequence, Value};
use crate::diagnostic::{Result, problem, require};
use crate::shape::wrap;
use crate::{Argument, DType, Expr, Family, Name, Op, Statement};

/// The description of the opaque value of `.placements`, which only the target knows.
pub(super) const PLACEMENTS: &str = "a tensor's `placements`";

pub(super) fn tensor_name(value: &Value) -> Result<Name> {
    value.tensor().cloned().ok_or_else(|| value.is_not("a tensor"))
}

impl<'t> Lowering<'t> {
    pub(super) fn tensor_function(name: &str) -> Option<Function<'t>> {
        Some(match name {
            "to" => Self::cast,
            "max" => {
                |this, arguments| this.extreme([Op::Max, Op::MaxIndices, Op::Maximum], arguments)
            }
            "min" => {
                |this, arguments| this.extreme([Op::Min, Op::MinIndices, Op::Minimum], arguments)
            }
            "var" => |this, arguments| this.spread(Op::Var, arguments),
            "std" => |this, arguments| this.spread(Op::Std, arguments),
            "split" => |this, arguments| this.parts(Op::Split, arguments),
            "chunk" => |this, arguments| this.parts(Op::Chunk, arguments),
            "unbind" => |this, arguments| this.parts(Op::Unbind, arguments),
            "linalg.norm" => Self::linalg_norm,
            "Parameter" => Self::parameter,
            "requires_grad_" => Self::require_grad,
            "assert_close" => Self::assert_close,
            _ => return None,
        })
    }

    pub(super) fn tensor_attribute(&mut self, tensor: Value, attribute: &str) -> Result<Value> {
        let name = tensor_name(&tensor)?;
        Ok(match attribute {
            "shape" if self.holds(&name, Query::IsLocal)? => Value::opaque(
                "the shape of one rank's part, rather than of `.full_tensor()`,",
                Origin::Immutable,
            ),
            "shape" => Value::tuple(self.shape(&name)?),
            "ndim" => self.ask(&name, Query::Ndim)?.into(),
            "dtype" => DType::ALL[self.ask(&name, Query::DType)?].into(),
            "requires_grad" if self.has_view_without_graph => {
                return Err(problem!(
                    Syntax,
                    "`.requires_grad` is not supported after a view under `no_grad`"
                ));
            }
            "requires_grad" => self.holds(&name, Query::RequiresGrad)?.into(),
            "T" => {
                let order = Expr::list((0..self.ask(&name, Query::Ndim)?).rev());
                self.run(Op::Permute, [tensor, order.into()])?
            }
            "mT" => self.run(Op::Transpose, [tensor, (-2).into(), (-1).into()])?,
            "grad" => self.run(Op::Grad, [tensor])?,
            "data" => self.run(Op::Detach, [tensor])?,
            "values" if self.dialect != Dialect::Python => tensor,
            "device_mesh" if self.uses_submesh => {
                Value::opaque("`.device_mesh`, in a program with submeshes,", Origin::Immutable)
            }
            "device_mesh" => self.whole_mesh()?,
            "device" => Value::environment("a device"),
            "placements" => Value::opaque(PLACEMENTS, Origin::Immutable),
            _ => return Err(self.has_no(&tensor, attribute)),
        })
    }

    pub(super) fn tensor_method(
        &mut self,
        tensor: Value,
        name: &str,
        mut arguments: Arguments,
    ) -> Result<Value> {
        if name == "where" {
            let condition = arguments.required("condition")?;
            return self.call(name, arguments.after(tensor).after(condition));
        }
        let result = self.call(name, arguments.after(tensor.clone()))?;
        self.itself_if_unchanged(tensor, result)
    }

    /// PyTorch returns the tensor itself, and runs no op, where `to`, `contiguous` or `flatten` has nothing to do.
    fn itself_if_unchanged(&mut self, tensor: Value, result: Value) -> Result<Value> {
        let last = self.producer(&result).filter(|&index| index + 1 == self.statements.len());
        let Some(op) =
            last.map(|index| self.statements[index].op).filter(|_| result.name() != tensor.name())
        else {
            return Ok(result);
        };
        let (before, after) = (tensor_name(&tensor)?, result.name().cloned().unwrap_or_default());
        let is_unchanged = match op {
            Op::To => self.ask(&before, Query::DType)? == self.ask(&after, Query::DType)?,
            Op::Flatten => self.ask(&before, Query::Ndim)? == self.ask(&after, Query::Ndim)?,
            // Strides that change from step to step keep the op, whose result may then be the tensor itself.
            Op::Contiguous => self.step().is_none() && self.holds(&before, Query::IsContiguous)?,
            _ => false,
        };
        if !is_unchanged {
            return Ok(result);
        }
        self.take_back(&after);
        Ok(tensor)
    }

    /// Removes the last statement, if it made this temporary.
    fn take_back(&mut self, temporary: &Name) {
        let is_last =
            self.statements.last().is_some_and(|last| last.target.as_ref() == Some(temporary));
        if is_last && self.fresh.contains(temporary) {
            self.statements.pop();
            self.spans.pop();
            self.facts.forget_after(self.statements.len());
            self.fresh.retain(|own| own != temporary);
        }
    }

    fn extreme(
        &mut self,
        [values, indices, pointwise]: [Op; 3],
        arguments: Arguments,
    ) -> Result<Value> {
        if arguments.positional(1).is_some_and(|other| other.tensor().is_some()) {
            return self.op(pointwise, arguments);
        }
        let dim = arguments.positional(1).cloned().or_else(|| arguments.clone().take("dim"));
        let values = self.op(values, arguments.clone())?;
        if dim.is_none_or(|dim| dim.is_none()) {
            return Ok(values);
        }
        Ok(Value::List(vec![values, self.op(indices, arguments)?], Sequence::Extremes))
    }

    /// The values or the indices of `max` or `min`. Indices that nothing can read are not computed.
    pub(super) fn half_of(&mut self, mut pair: Vec<Value>, wants_indices: bool) -> Value {
        if let Some(indices) = pair[1].name().filter(|_| !wants_indices) {
            self.take_back(indices);
        }
        pair.swap_remove(usize::from(wants_indices))
    }

    fn spread(&mut self, op: Op, mut arguments: Arguments) -> Result<Value> {
        if let Some(flag) = arguments.take("unbiased") {
            arguments = arguments.with("correction", i64::from(flag.truth()?));
        }
        self.op(op, arguments)
    }

    fn linalg_norm(&mut self, mut arguments: Arguments) -> Result<Value> {
        let input = arguments.next("input").map_or_else(|| arguments.required("A"), Ok)?;
        let (order, dim) = (arguments.optional("ord"), arguments.optional("dim"));
        let reduced = match &dim {
            Some(Value::List(dims, _)) => dims.len(),
            Some(_) => 1,
            None if order.is_none() => 1,
            None => self.ask(&tensor_name(&input)?, Query::Ndim)?,
        };
        let is_vector_norm = reduced == 1 || (reduced == 2 && order.is_none());
        require!(is_vector_norm, Syntax, "a matrix norm is not supported; `vector_norm` is");
        let leading = [input, order.unwrap_or(2.into()), dim.unwrap_or(Value::NONE)];
        self.op(Op::VectorNorm, Arguments([Arguments::of(leading).0, arguments.0].concat()))
    }

    fn cast(&mut self, mut arguments: Arguments) -> Result<Value> {
        arguments.take("non_blocking");
        arguments.0.retain(|given| given.keyword.is_some() || !given.value.may_be_device());
        if let Some(other) = arguments.positional(1).filter(|other| other.tensor().is_some()) {
            arguments.0[1].value = self.tensor_attribute(other.clone(), "dtype")?;
        }
        match arguments.positional(0) {
            Some(tensor) if arguments.0.len() == 1 && tensor.tensor().is_some() => {
                Ok(tensor.clone())
            }
            _ => self.op(Op::To, arguments),
        }
    }

    /// Emits `split`, `chunk` or `unbind` once for each part, unless the call asks for one part.
    fn parts(&mut self, op: Op, mut arguments: Arguments) -> Result<Value> {
        if arguments.has("part") {
            return self.op(op, arguments);
        }
        arguments.rename("tensor", "input");
        arguments.rename("split_size_or_sections", "split_size");
        self.detach_if_no_grad(op, &mut arguments)?;
        let first = arguments.clone().with("part", 0).statement(op)?;
        let (instruction, name) = (first.bind(self.step(), 0)?, op.name());
        let is_constant = self
            .step()
            .is_none_or(|step| first.arguments.iter().all(|it| !it.value.mentions(step.variable)));
        require!(
            is_constant,
            Syntax,
            "`{name}` is supported only with arguments that are the same in every step"
        );
        let input = instruction.name("input");
        let ndim = self.ask(input, Query::Ndim)?;
        require!(ndim > 0, Dim, "a 0-d tensor has no parts");
        let size = self.size(input, wrap(instruction.int("dim"), ndim)?)?.int()?;
        let (count, _) = instruction.parts(size as usize)?;
        // The op reads a list of one size as that size, which PyTorch does only if it is the whole.
        let has_list = arguments
            .0
            .iter()
            .any(|given| matches!(&given.value, Value::List(sizes, _) if sizes.len() == 1));
        require!(
            !has_list
                || instruction
                    .get("split_size")
                    .is_some_and(|_| instruction.ints("split_size") == [size]),
            Shape,
            "the sizes do not add up to {size}"
        );
        self.add_size(count.saturating_mul(32))?;
        let part = |part: usize| self.emit(arguments.clone().with("part", part).statement(op)?);
        (0..count).map(part).collect::<Result<_>>().map(Value::tuple)
    }

    /// The statement that has just created this tensor, if no other statement has used the tensor yet.
    pub(super) fn creation(&mut self, tensor: &Value) -> Option<&mut Statement> {
        let last = self.producer(tensor).filter(|&index| index + 1 == self.statements.len())?;
        let statement = &mut self.statements[last];
        (statement.op.family() == Family::Create && statement.op != Op::ScalarTensor)
            .then_some(statement)
    }

    fn parameter(&mut self, mut arguments: Arguments) -> Result<Value> {
        let mut data = arguments.required("data")?;
        if self.creation(&data).is_none() {
            data = self.run(Op::Detach, [data])?;
        }
        self.require_grad(arguments.after(data))
    }

    pub(super) fn require_grad(&mut self, mut arguments: Arguments) -> Result<Value> {
        let tensor = arguments.required("input")?;
        let is_wanted = arguments.next("requires_grad").map_or(Ok(true), |flag| flag.truth())?;
        arguments.finish()?;
        let name = tensor_name(&tensor)?;
        if let Some(creation) = self.creation(&tensor) {
            set_keyword(creation, "requires_grad", is_wanted.then(|| true.into()));
            return Ok(tensor);
        } else if self.holds(&name, Query::RequiresGrad)? == is_wanted {
            return Ok(tensor);
        }
        let is_named = !self.fresh.contains(&name);
        if !is_wanted {
            require!(
                self.holds(&name, Query::IsLeaf)?,
                Syntax,
                "only a leaf can stop requiring grad; use `detach`"
            );
            self.has_dropped_gradient |= self.holds(&name, Query::HasGrad)?;
        }
        let may_resume = (is_wanted && is_named) || self.step().is_some();
        require!(
            !(self.has_dropped_gradient && may_resume),
            Syntax,
            "switching `requires_grad` off and on again is not supported on a tensor with a gradient"
        );
        require!(
            !self.has_view_without_graph || !self.may_be_view(&name)?,
            Syntax,
            "`requires_grad_` is not supported on a view after a view under `no_grad`"
        );
        self.before_change(&name, Change::RequiresGrad)?;
        self.make_leaf(&name, &tensor, is_wanted).map(|()| tensor)
    }

    /// Whether the tensor may share its memory, and is not a result of `detach` on this line.
    fn may_be_view(&mut self, name: &Name) -> Result<bool> {
        let last = self.statements[self.line_start..]
            .last()
            .filter(|last| last.target.as_ref() == Some(name));
        if last.is_some_and(|last| last.op == Op::Detach) {
            return Ok(false);
        }
        let samples =
            self.sample(name, |checker| checker.tensor(name).is_some_and(|it| it.is_view))?;
        Ok(samples.into_iter().any(|(_, is_view)| is_view))
    }

    /// Assigns `name` the values of `tensor`, detached and without a gradient.
    pub(super) fn make_leaf(
        &mut self,
        name: &Name,
        tensor: &Value,
        requires_grad: bool,
    ) -> Result<()> {
        let statement = Statement::new(Op::Detach).arg(tensor.expr()?).assign(name.clone());
        self.push(if requires_grad { statement.keyword("requires_grad", true) } else { statement })
    }

    fn assert_close(&mut self, mut arguments: Arguments) -> Result<Value> {
        let pair = [arguments.required("actual")?, arguments.required("expected")?];
        let checks_dtype = arguments.take("check_dtype").map_or(Ok(true), |flag| flag.truth())?;
        for attribute in ["shape", "dtype"].into_iter().take(1 + usize::from(checks_dtype)) {
            let [actual, expected] =
                pair.clone().map(|tensor| self.tensor_attribute(tensor, attribute)?.expr());
            let (actual, expected) = (actual?, expected?);
            require!(
                actual == expected,
                Language,
                "one has the {attribute} {actual}, and the other {expected}"
            );
        }
        let mut defaults = [0.0_f64; 2];
        for tensor in &pair {
            let own = match DType::ALL[self.ask(&tensor_name(tensor)?, Query::DType)?] {
                DType::Float32 => [1.3e-6, 1e-5],
                DType::BFloat16 => [1.6e-2, 1e-5],
                DType::Int64 | DType::Bool => [0.0; 2],
            };
            defaults = [0, 1].map(|at| defaults[at].max(own[at]));
        }
        let [rtol, atol] = match ["rtol", "atol"].map(|keyword| arguments.take(keyword)) {
            [Some(rtol), Some(atol)] => [rtol, atol],
            [None, None] => defaults.map(Value::from),
            _ => return Err(problem!(Argument, "`rtol` and `atol` go together")),
        };
        arguments.take("msg");
        arguments.finish()?;
        // The difference of two `Partial` tensors would be too uncertain to check.
        let [actual, expected] = pair.map(|tensor| self.run(Op::FullTensor, [tensor]));
        let pair = [actual?, expected?];
        let mut is_close = self.run(Op::Eq, pair.clone())?;
        if rtol.truth()? || atol.truth()? {
            let size = self.run(Op::Abs, [pair[1].clone()])?;
            let relative = self.run(Op::Mul, [size, rtol])?;
            let bound = self.run(Op::Add, [relative, atol])?;
            let difference = self.run(Op::Sub, pair)?;
            let distance = self.run(Op::Abs, [difference])?;
            let is_near = self.run(Op::Le, [distance, bound])?;
            // `where` has a sharding rule in every PyTorch.
            is_close = self.run(Op::Where, [is_near, true.into(), is_close])?;
        }
        let everywhere = self.run(Op::All, [is_close])?;
        self.run(Op::Expect, [everywhere, true.into()]).map(|_| Value::NONE)
    }
}

/// Replaces or removes a keyword argument.
pub(super) fn set_keyword(statement: &mut Statement, keyword: &str, value: Option<Expr>) {
    statement.arguments.retain(|argument| argument.keyword.as_deref() != Some(keyword));
    statement.arguments.extend(value.map(|value| Argument::keyword(keyword, value)));
}
