//! Shape ops that move elements.

use super::primitives::NOWHERE;
use super::{Inputs, Var};
use crate::diagnostic::Result;
use crate::numeric::Tensor;
use crate::ops::infer::rearrange::order;
use crate::shape::{numel, offsets, select, strides, wrap};

impl Var<'_> {
    /// Zeroes each element unless `keeps` holds for how far it is to the right of the main diagonal.
    pub(super) fn triangle(&self, keeps: impl Fn(i64) -> bool) -> Self {
        let [rows, columns] = [2, 1].map(|from_end| self.shape[self.shape.len() - from_end]);
        let kept =
            |element: usize| keeps((element % columns) as i64 - (element / columns % rows) as i64);
        let sources: Vec<_> = (0..self.data.len())
            .map(|element| if kept(element) { element } else { NOWHERE })
            .collect();
        self.gather(&self.shape, &sources)
    }
}

pub(crate) fn permute<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs.var("input").permute(&order(inputs)?))
}

pub(crate) fn expand<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs.var("input").expand(&inputs.result.shape))
}

pub(crate) fn sliced<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let input = inputs.var("input");
    let (slice, mut shape, mut strides) =
        (inputs.slice(&input.shape)?, input.shape.clone(), strides(&input.shape));
    let first = slice.start * strides[slice.dim];
    shape[slice.dim] = slice.length;
    strides[slice.dim] *= slice.step;
    let sources: Vec<_> =
        offsets(&shape, &strides).into_iter().map(|offset| first + offset).collect();
    Ok(input.gather(&shape, &sources))
}

pub(crate) fn flip<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let (input, shape) = (inputs.var("input"), &inputs.result.shape);
    let (flipped, strides) = (select(inputs.opt_ints("dims"), shape.len())?, strides(shape));
    let along = |element: usize, dim: usize| {
        let index = element / strides[dim] % shape[dim];
        strides[dim] * if flipped[dim] { shape[dim] - 1 - index } else { index }
    };
    let source = |element| (0..shape.len()).map(|dim| along(element, dim)).sum();
    Ok(input.gather(shape, &(0..numel(shape)).map(source).collect::<Vec<_>>()))
}

pub(crate) fn tril<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs.var("input").triangle(|right| right <= inputs.int("diagonal")))
}

pub(crate) fn triu<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    Ok(inputs.var("input").triangle(|right| right >= inputs.int("diagonal")))
}

/// `cat` and `stack`: for each index of the dimensions before `dim`, one block of each tensor in turn.
pub(crate) fn join<'a>(inputs: &Inputs<'a>) -> Result<Var<'a>> {
    let (shape, dtype) = (&inputs.result.shape, inputs.result.dtype);
    let parts: Vec<_> =
        inputs.names("tensors").iter().map(|name| inputs.var_named(name).cast(dtype)).collect();
    let blocks = numel(&shape[..wrap(inputs.int("dim"), shape.len())?]);
    let lengths: Vec<usize> = parts.iter().map(|part| part.data.len() / blocks.max(1)).collect();
    let block = |index: usize| {
        parts
            .iter()
            .zip(&lengths)
            .flat_map(move |(part, length)| &part.data[index * length..][..*length])
    };
    let joined = Tensor::new(shape, dtype, (0..blocks).flat_map(block).copied());
    let joined = inputs.tape.record(joined, &parts.iter().collect::<Vec<_>>(), |part| {
        let (start, length, stride): (usize, _, usize) =
            (lengths[..part].iter().sum(), lengths[part], lengths.iter().sum());
        let shape = parts[part].shape.clone();
        move |gradient| {
            let own =
                (0..blocks).flat_map(|index| &gradient.data[index * stride + start..][..length]);
            Tensor::new(&shape, dtype, own.copied())
        }
    });
    // If one operand is a partial sum, the target may turn the others into partial sums too.
    Ok(if parts.iter().any(|part| part.partial) { joined.redistribute(true) } else { joined })
}
