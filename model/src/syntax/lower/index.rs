//! Indexing of lists, tensors, nets and meshes.

use super::Lowering;
use super::facts::Query;
use super::operators::are_equal;
use super::tensors::tensor_name;
use super::value::{Arguments, Object, Origin, Part, Sequence, Value};
use crate::Op;
use crate::diagnostic::{Result, problem, require};

impl Lowering<'_> {
    pub(super) fn index(&mut self, base: Value, index: Value) -> Result<Value> {
        require!(!base.is_iterator(), Syntax, "{base} cannot be indexed");
        match base {
            Value::Named(_, Object::Tensor) => self.index_tensor(base, index),
            Value::List(pair, Sequence::Extremes) if matches!(index.int(), Ok(0 | 1)) => {
                Ok(self.half_of(pair, index.int()? == 1))
            }
            Value::Mesh(axes) => self.submesh(&axes, index),
            Value::Opaque(..) => Ok(base),
            Value::Dict(pairs) => {
                for (key, value) in pairs.into_iter().rev() {
                    if are_equal(&key, &index)? {
                        return Ok(value);
                    }
                }
                Err(problem!(Argument, "the dictionary has no {index}"))
            }
            Value::Part(_, Part::ParameterGroup) => {
                Ok(Value::opaque("an optimizer's setting", Origin::Immutable))
            }
            _ => {
                let kind = match &base {
                    Value::List(_, Sequence::Tuple | Sequence::Extremes) => Sequence::Tuple,
                    Value::List(_, Sequence::Range) => Sequence::Range,
                    _ => Sequence::List(Default::default()),
                };
                let mut items = self.items(base)?;
                if let Value::Slice(slice) = index {
                    let chosen = chosen(&slice, items.len())?;
                    return Ok(Value::List(chosen.map(|at| items[at].clone()).collect(), kind));
                }
                let (index, count) = (index.int()?, items.len() as i64);
                require!(
                    (-count..count).contains(&index),
                    Argument,
                    "there is no item {index} among {count}"
                );
                Ok(items.swap_remove(index.rem_euclid(count) as usize))
            }
        }
    }

    /// Emits the ops into which PyTorch turns an index.
    fn index_tensor(&mut self, whole: Value, index: Value) -> Result<Value> {
        let ndim = self.ask(&tensor_name(&whole)?, Query::Ndim)?;
        let indices = match self.as_operand(index) {
            rows if rows.tensor().is_some() => return self.run(Op::Index, [whole, rows]),
            Value::List(indices, Sequence::Tuple) => indices,
            index => vec![index],
        };
        let used = indices
            .iter()
            .filter(|index| !index.is_none() && !matches!(index, Value::Ellipsis))
            .count();
        require!(used <= ndim, Argument, "{used} indices are too many for {ndim} dimensions");
        let (mut tensor, mut dim, mut skipped) = (whole.clone(), 0, Some(ndim - used));
        for index in indices {
            match index {
                Value::Ellipsis => {
                    dim += skipped
                        .take()
                        .ok_or_else(|| problem!(Argument, "an index has one `...`"))?;
                }
                Value::Slice(slice) => {
                    let given = slice.iter().rposition(|part| !part.is_none());
                    if let Some(last) = given {
                        let bounds = slice.into_iter().take(last + 1);
                        let arguments = [tensor, dim.into()].into_iter().chain(bounds);
                        tensor = self.op(Op::Slice, Arguments::of(arguments))?;
                    }
                    dim += 1;
                }
                _ if index.is_none() => {
                    tensor = self.run(Op::Unsqueeze, [tensor, dim.into()])?;
                    dim += 1;
                }
                Value::Data(_) | Value::Word(_) => {
                    tensor = self.run(Op::Select, [tensor, dim.into(), index])?
                }
                _ => return Err(problem!(Syntax, "{index} is not supported as an index here")),
            }
        }
        // Even `x[:]` is a new view, and not `x`.
        match (tensor.name() == whole.name(), ndim) {
            (false, _) => Ok(tensor),
            (true, 0) => self.run(Op::View, [tensor, Value::tuple(Vec::new())]),
            (true, _) => self.run(Op::Slice, [tensor, 0.into()]),
        }
    }
}

/// The indices that a slice selects from `count` items.
fn chosen(
    [start, stop, step]: &[Value; 3],
    count: usize,
) -> Result<impl ExactSizeIterator<Item = usize> + use<>> {
    let (count, step) = (count as i64, if step.is_none() { 1 } else { step.int()? });
    let (first, last) = if step < 0 { (-1, count - 1) } else { (0, count) };
    let bound = |bound: &Value, default| match bound.is_none() {
        true => Ok(Value::from(default)),
        false => {
            bound.int().map(|at| (if at < 0 { at + count } else { at }).clamp(first, last).into())
        }
    };
    let (from, to) = if step < 0 { (last, first) } else { (first, last) };
    let (start, length, step) =
        super::builtins::range(&[bound(start, from)?, bound(stop, to)?, step.into()])?;
    Ok((0..length as usize).map(move |index| (start + index as i64 * step) as usize))
}
