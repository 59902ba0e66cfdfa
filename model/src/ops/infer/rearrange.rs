//! Shape ops.

use super::create::same;
use super::{Call, Meta, meta};
use crate::diagnostic::{Result, problem, require};
use crate::shape::{numel, select, wrap};
use crate::{DType, Instruction, Op, TensorInfo};

fn shaped(call: &Call<'_>, shape: Vec<usize>) -> Result<Meta> {
    meta(shape, call.input().dtype)
}

pub(crate) fn reshape(call: &Call<'_>) -> Result<Meta> {
    shaped(call, call.reshaped(&call.input().shape)?)
}

/// The written sizes, with any -1 worked out so that they have the elements of `from`.
fn completed(from: &[usize], written: &[i64]) -> Result<Vec<usize>> {
    let free = written.iter().filter(|&&size| size < 0).count();
    require!(
        free <= 1 && written.iter().all(|&size| size >= -1),
        Shape,
        "{written:?} is not a shape"
    );
    let mut shape: Vec<usize> = written.iter().map(|size| size.unsigned_abs() as usize).collect();
    if let Some(dim) = written.iter().position(|&size| size == -1) {
        let size = numel(from).checked_div(numel(&shape));
        shape[dim] =
            size.ok_or_else(|| problem!(Shape, "the -1 in {written:?} could be any size"))?;
    }
    require!(numel(&shape) == numel(from), Shape, "{from:?} cannot become {written:?}");
    Ok(shape)
}

/// Evenly spaced indices along one dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slice {
    /// The dimension.
    pub dim: usize,
    /// The first index.
    pub start: usize,
    /// The number of indices.
    pub length: usize,
    /// The distance between them.
    pub step: usize,
    /// Whether the result lacks the dimension.
    pub drops_dim: bool,
}

impl Instruction {
    /// The shape that `reshape`, `view`, `flatten` or `unflatten` gives a tensor of this shape.
    pub fn reshaped(&self, from: &[usize]) -> Result<Vec<usize>> {
        let dim = |param| wrap(self.int(param), from.len());
        match self.op {
            Op::Flatten => {
                let (first, last) = (dim("start_dim")?, dim("end_dim")?);
                require!(first <= last, Dim, "`start_dim` cannot come after `end_dim`");
                let Some(merged) = from.get(first..=last) else { return Ok(vec![1]) };
                Ok([&from[..first], &[numel(merged)], &from[last + 1..]].concat())
            }
            Op::Unflatten => {
                let (dim, sizes) = (dim("dim")?, self.ints("sizes"));
                require!(!from.is_empty() && !sizes.is_empty(), Shape, "there is nothing to split");
                Ok([&from[..dim], &completed(&from[dim..=dim], sizes)?, &from[dim + 1..]].concat())
            }
            _ => completed(from, self.ints("shape")),
        }
    }

    /// How many parts `split`, `chunk` or `unbind` makes of a dimension of this size, and the length of
    /// all but the last. With a list of sizes, that length means nothing.
    pub(crate) fn parts(&self, size: usize) -> Result<(usize, usize)> {
        let positive = |count: i64| {
            let count = usize::try_from(count).ok().filter(|&count| count > 0);
            count.ok_or_else(|| {
                problem!(Argument, "the number or the size of the parts must be 1 or more")
            })
        };
        let length = match self.op {
            Op::Unbind => return Ok((size, 1)),
            Op::Chunk if size == 0 => return Ok((positive(self.int("chunks"))?, 0)),
            Op::Chunk => size.div_ceil(positive(self.int("chunks"))?),
            _ => match self.ints("split_size") {
                [0] if size == 0 => return Ok((1, 0)),
                &[length] => positive(length)?,
                lengths => {
                    let total = lengths.iter().map(|&each| i128::from(each)).sum::<i128>();
                    let fits = total == size as i128 && lengths.iter().all(|&each| each >= 0);
                    require!(fits, Shape, "the sizes {lengths:?} do not add up to {size}");
                    return Ok((lengths.len(), 0));
                }
            },
        };
        Ok((size.div_ceil(length).max(1), length))
    }

    /// What `narrow`, `select`, `slice`, `split`, `chunk` or `unbind` takes of a tensor of this shape.
    pub fn slice(&self, shape: &[usize]) -> Result<Slice> {
        require!(!shape.is_empty(), Dim, "a 0-d tensor has no slices");
        let dim = wrap(self.int("dim"), shape.len())?;
        let size = shape[dim] as i64;
        let wrapped = |at: i64| if at < 0 { at + size } else { at };
        let (start, length, step) = match self.op {
            Op::Narrow => {
                let (start, length) = (self.int("start"), self.int("length"));
                require!(length >= 0, Argument, "`length` cannot be negative");
                let is_inside = (-size..=size).contains(&start) && length <= size - wrapped(start);
                require!(
                    is_inside,
                    Shape,
                    "{length} from {start} does not fit a dimension of {size}"
                );
                (wrapped(start), length, 1)
            }
            Op::Select => {
                let index = self.int("index");
                require!(
                    (-size..size).contains(&index),
                    Shape,
                    "index {index} is out of range for {size}"
                );
                (wrapped(index), 1, 1)
            }
            Op::Slice => {
                let bound = |param, open| self.opt_int(param).map_or(open, wrapped).clamp(0, size);
                let (start, end, step) = (bound("start", 0), bound("end", size), self.int("step"));
                require!(step > 0, Argument, "the step of a slice must be 1 or more");
                (
                    start,
                    if start < end { (end - start - 1) / step + 1 } else { 0 },
                    step.min(size.max(1)),
                )
            }
            _ => {
                let (part, (count, length)) = (self.int("part"), self.parts(shape[dim])?);
                require!(
                    (0..count as i64).contains(&part),
                    Shape,
                    "there is no part {part} among {count}"
                );
                match self.get("split_size").map(|_| self.ints("split_size")) {
                    Some(lengths @ [_, _, ..]) => {
                        (lengths[..part as usize].iter().sum(), lengths[part as usize], 1)
                    }
                    _ => {
                        (part * length as i64, (length as i64).min(size - part * length as i64), 1)
                    }
                }
            }
        };
        let [start, length, step] = [start, length, step].map(|each| each as usize);
        Ok(Slice {
            dim,
            start,
            length,
            step,
            drops_dim: matches!(self.op, Op::Select | Op::Unbind),
        })
    }
}

/// For each output dimension of a `transpose` or `permute`, the input dimension that it comes from.
pub(crate) fn order(call: &Call<'_>) -> Result<Vec<usize>> {
    let ndim = call.input().shape.len();
    if call.op == Op::T {
        require!(ndim <= 2, Language, "it takes at most two dimensions, not {ndim}");
        return Ok((0..ndim).rev().collect());
    } else if call.get("dims").is_some() {
        let dims = call.ints("dims");
        require!(dims.len() == ndim, Dim, "{dims:?} is not an order of {ndim} dimensions");
        select(Some(dims), ndim)?;
        return dims.iter().map(|&dim| wrap(dim, ndim)).collect();
    }
    let (first, second) = (wrap(call.int("dim0"), ndim)?, wrap(call.int("dim1"), ndim)?);
    let mut order: Vec<usize> = (0..ndim).collect();
    if first != second {
        order.swap(first, second);
    }
    Ok(order)
}

pub(crate) fn permute(call: &Call<'_>) -> Result<Meta> {
    shaped(call, order(call)?.into_iter().map(|dim| call.input().shape[dim]).collect())
}

pub(crate) fn squeeze(call: &Call<'_>) -> Result<Meta> {
    let shape = &call.input().shape;
    let selected = select(call.opt_ints("dim"), shape.len())?;
    shaped(
        call,
        shape
            .iter()
            .zip(selected)
            .filter(|&(&size, may_go)| size != 1 || !may_go)
            .map(|(&size, _)| size)
            .collect(),
    )
}

pub(crate) fn unsqueeze(call: &Call<'_>) -> Result<Meta> {
    let mut shape = call.input().shape.clone();
    shape.insert(wrap(call.int("dim"), shape.len() + 1)?, 1);
    shaped(call, shape)
}

pub(crate) fn expand(call: &Call<'_>) -> Result<Meta> {
    let (from, written) = (&call.input().shape, call.ints("size"));
    let misfit = || problem!(Shape, "{from:?} cannot expand to {written:?}");
    let added = written.len().checked_sub(from.len()).ok_or_else(misfit)?;
    let size =
        |(dim, &wanted): (usize, &i64)| match (dim.checked_sub(added).map(|dim| from[dim]), wanted)
        {
            (Some(size), -1) => Ok(size),
            (None | Some(1), 0..) => Ok(wanted as usize),
            (Some(size), _) if size as i64 == wanted => Ok(size),
            _ => Err(misfit()),
        };
    shaped(call, written.iter().enumerate().map(size).collect::<Result<_>>()?)
}

pub(crate) fn sliced(call: &Call<'_>) -> Result<Meta> {
    let mut shape = call.input().shape.clone();
    let Slice { dim, length, drops_dim, .. } = call.slice(&shape)?;
    shape.splice(dim..=dim, (!drops_dim).then_some(length));
    shaped(call, shape)
}

pub(crate) fn flip(call: &Call<'_>) -> Result<Meta> {
    select(call.opt_ints("dims"), call.input().shape.len())?;
    same(call)
}

pub(crate) fn tril(call: &Call<'_>) -> Result<Meta> {
    require!(
        call.input().shape.len() >= 2,
        Shape,
        "the input needs at least two dimensions, not {:?}",
        call.input().shape
    );
    same(call)
}

/// The first of the tensors to join, and their promoted dtype.
fn joined<'a>(call: &Call<'a>) -> Result<(&'a TensorInfo, DType)> {
    let first =
        call.tensors().next().ok_or_else(|| problem!(Argument, "`tensors` cannot be empty"))?;
    Ok((first, call.tensors().fold(first.dtype, |dtype, tensor| dtype.max(tensor.dtype))))
}

pub(crate) fn cat(call: &Call<'_>) -> Result<Meta> {
    let (first, dtype) = joined(call)?;
    let ndim = first.shape.len();
    // PyTorch skips tensors of shape [0] whatever the other shapes and the dimension are.
    let skipped = call.tensors().any(|tensor| tensor.shape == [0]);
    let plain =
        call.tensors().all(|tensor| tensor.shape.len() == 1) && matches!(call.int("dim"), -1 | 0);
    require!(!skipped || plain, Language, "a tensor of shape [0] joins only vectors, along dim 0");
    require!(ndim > 0, Shape, "0-d tensors cannot be concatenated");
    let dim = wrap(call.int("dim"), ndim)?;
    let mut shape = first.shape.clone();
    for TensorInfo { shape: next, .. } in call.tensors().skip(1) {
        let agrees =
            next.len() == ndim && (0..ndim).all(|each| each == dim || next[each] == shape[each]);
        require!(agrees, Shape, "{:?} and {next:?} differ outside dim {dim}", first.shape);
        shape[dim] += next[dim];
    }
    meta(shape, dtype)
}

pub(crate) fn stack(call: &Call<'_>) -> Result<Meta> {
    let (first, dtype) = joined(call)?;
    for tensor in call.tensors() {
        require!(
            tensor.shape == first.shape,
            Shape,
            "{:?} and {:?} differ",
            first.shape,
            tensor.shape
        );
    }
    let mut shape = first.shape.clone();
    shape.insert(wrap(call.int("dim"), shape.len() + 1)?, call.names("tensors").len());
    meta(shape, dtype)
}
