//! Ops that keep the elements in their order and change the shape.

use crate::autograd::Keep;
use crate::device::{Array, Dims, MAX_DIMS, to_dims};
use crate::dispatch::check_shape;
use crate::dispatch::rule::{Function, Linearity, LocalCall, Primitive, Rule};
use crate::layout::Meta;
use crate::{Result, Tensor};

#[derive(Hash)]
struct Reshape(Dims);

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

impl Primitive for Reshape {
    fn name(&self) -> &'static str {
        "reshape"
    }

    /// Both shapes split into groups of dimensions with equal numbers of elements. A sharded first
    /// dimension of a group stays sharded if its size is unchanged, or if the count of shards
    /// divides both sizes.
    fn rule(&self, inputs: &[&Meta]) -> Result<Rule, String> {
        let (from, to) = (inputs[0].shape(), &self.0);
        if from.iter().product::<usize>() != to.iter().product::<usize>() {
            return Err(format!("the elements do not make {to:?}"));
        }
        let mut rule = Rule::new(to, inputs[0].dtype(), Linearity::Always);
        let [mut input, mut output] = [[None; MAX_DIMS]; 2];
        let before = |shape: &[usize], dim: usize| shape[..dim].iter().product::<usize>();
        for dim in (0..from.len()).filter(|_| !from.contains(&0)) {
            let starts_run = |&other: &usize| {
                let is_alike =
                    before(to, other) == before(from, dim) && (to[other] == 1) == (from[dim] == 1);
                is_alike && output[other].is_none()
            };
            if let Some(other) = (0..to.len()).find(starts_run) {
                (input[dim], output[other]) = (Some(dim), Some(dim));
                if from[dim] != to[other] {
                    rule.granules[dim] = greatest_common_divisor(from[dim], to[other]);
                }
            }
        }
        Ok(rule.input(input.into_iter().take(from.len())).output(output.into_iter().take(to.len())))
    }
}

impl Function for Reshape {
    fn run(&self, call: &LocalCall<'_>) -> Result<Array> {
        call.inputs[0].reshape(&call.output.shape)
    }
}

impl Tensor {
    pub(crate) fn reshape_to(&self, shape: &[usize]) -> Result<Self> {
        check_shape(shape).map_err(|reason| self.invalid("reshape", reason))?;
        let reshaped = Self::call(&Reshape(to_dims(shape)), &[self])?;
        Ok(reshaped.record([self], Keep::Nothing, |ctx| ctx.grad.reshape_to(ctx.shape)))
    }

    /// The same elements in another shape. One size may be -1, to be worked out.
    pub fn reshape(&self, shape: &[isize]) -> Result<Self> {
        let misfit = || self.invalid("reshape", format_args!("the elements do not make {shape:?}"));
        if shape.iter().any(|&size| size < -1) || shape.iter().filter(|&&size| size < 0).count() > 1
        {
            return Err(misfit());
        }
        let mut sizes: Vec<usize> = shape.iter().map(|size| size.unsigned_abs()).collect();
        if let Some(free) = shape.iter().position(|&size| size < 0) {
            let known = sizes.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
            sizes[free] =
                known.and_then(|known| self.numel().checked_div(known)).ok_or_else(misfit)?;
        }
        self.reshape_to(&sizes)
    }

    /// Drops the dimensions of size 1, or those of them that are in `dims`.
    pub fn squeeze(&self, dims: Option<&[isize]>) -> Result<Self> {
        let dims = dims.map(|dims| self.dims("squeeze", dims)).transpose()?;
        let stays = |&(dim, &size): &(usize, &usize)| {
            size != 1 || dims.as_ref().is_some_and(|dims| !dims.contains(&dim))
        };
        self.reshape_to(
            &self.shape().iter().enumerate().filter(stays).map(|(_, &size)| size).collect::<Dims>(),
        )
    }

    /// Inserts a dimension of size 1.
    pub fn unsqueeze(&self, dim: isize) -> Result<Self> {
        let mut shape = to_dims(self.shape());
        shape.insert(self.dim_among("unsqueeze", dim, self.ndim() + 1)?, 1);
        self.reshape_to(&shape)
    }
}
