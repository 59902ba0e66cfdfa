//! Reductions and running sums.

use std::hash::{Hash, Hasher};

use crate::autograd::Keep;
use crate::device::kernel::Fold;
use crate::device::{Array, Dims, to_dims};
use crate::dispatch::rule::{Function, Linearity, LocalCall, Primitive, Rule, labels};
use crate::fault::{Fault, Faults};
use crate::layout::Meta;
use crate::{DType, ReduceOp, Result, Tensor};

/// The dimensions that a reduction runs over.
#[derive(Clone)]
pub(super) struct ReduceDims {
    name: &'static str,
    /// In ascending order.
    pub dims: Dims,
    keepdim: bool,
}

impl ReduceDims {
    /// An empty `dims` means all.
    pub fn new(name: &'static str, input: &Tensor, dims: &[isize], keepdim: bool) -> Result<Self> {
        let listed = input.dims(name, dims)?;
        let dims =
            (0..input.ndim()).filter(|dim| dims.is_empty() || listed.contains(dim)).collect();
        Ok(Self { name, dims, keepdim })
    }

    pub fn keeping(&self) -> Self {
        Self { keepdim: true, ..self.clone() }
    }

    /// The number of elements that go into each result.
    pub fn count(&self, shape: &[usize]) -> usize {
        self.dims.iter().map(|&dim| shape[dim]).product()
    }

    /// Makes a result broadcast against the input.
    pub fn unsqueezed(&self, result: &Tensor) -> Result<Tensor> {
        if self.keepdim {
            return Ok(result.clone());
        }
        let mut shape = to_dims(result.shape());
        self.dims.iter().for_each(|&dim| shape.insert(dim, 1));
        result.reshape_to(&shape)
    }

    /// Reduces `input`, without history.
    pub fn fold(&self, fold: Fold, input: &Tensor) -> Result<Tensor> {
        Tensor::call(&Reduce { fold, over: self.clone(), faults: input.rank().0.faults }, &[input])
    }

    pub fn sum(&self, input: &Tensor) -> Result<Tensor> {
        let (input, over) = (input.to(input.dtype().max(DType::I64))?, self.clone());
        let sum = self.fold(Fold::Sum, &input)?;
        Ok(sum.record([&input], Keep::Nothing, move |ctx| {
            over.unsqueezed(ctx.grad)?.expand_to(ctx.shape)
        }))
    }

    /// The maximum or minimum, whose gradient is shared equally among ties.
    pub fn extreme(&self, fold: Fold, input: &Tensor) -> Result<Tensor> {
        // The backward finds the winners by equality, so it must see the very same sums.
        let input = if input.requires_grad() { input.resolved()? } else { input.clone() };
        let over = self.clone();
        Ok(self.fold(fold, &input)?.record([&input], Keep::Both, move |ctx| {
            let winners = ctx.input(0).eq(&over.unsqueezed(ctx.output())?)?;
            let share = over.unsqueezed(ctx.grad)?.div(&over.keeping().sum(&winners)?)?;
            Tensor::select(&winners, &share, 0)
        }))
    }
}

struct Reduce {
    fold: Fold,
    over: ReduceDims,
    faults: Faults,
}

impl Hash for Reduce {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.fold, self.over.keepdim, self.over.dims.len()).hash(hasher);
        if !self.faults.has(Fault::ScalarMissingFromKey) {
            self.over.dims.hash(hasher);
        }
    }
}

impl Primitive for Reduce {
    fn name(&self) -> &'static str {
        self.over.name
    }

    fn rule(&self, inputs: &[&Meta]) -> Result<Rule, String> {
        let (input, ReduceDims { dims, keepdim, .. }) = (inputs[0].shape(), &self.over);
        if matches!(self.fold, Fold::Max | Fold::Min | Fold::ArgMax) && self.over.count(input) == 0
        {
            return Err("cannot reduce an empty dimension".into());
        }
        let (linear, reduction) = match self.fold {
            Fold::Sum => (Linearity::Jointly, Some(ReduceOp::Sum)),
            Fold::SumOfSquares => (Linearity::No, Some(ReduceOp::Sum)),
            Fold::Max => (Linearity::Under(ReduceOp::Max), Some(ReduceOp::Max)),
            Fold::Min => (Linearity::Under(ReduceOp::Min), Some(ReduceOp::Min)),
            Fold::Prod | Fold::ArgMax => (Linearity::No, None),
        };
        let output = (0..input.len())
            .map(|dim| (!dims.contains(&dim)).then_some(dim))
            .filter(|label| label.is_some() || *keepdim);
        let shape: Dims = output.clone().map(|label| label.map_or(1, |dim| input[dim])).collect();
        let dtype = if self.fold == Fold::ArgMax { DType::I64 } else { inputs[0].dtype() };
        let mut rule = Rule::new(&shape, dtype, linear).input(labels(input.len())).output(output);
        match reduction {
            Some(reduction) => rule.reduction = reduction,
            None => rule = dims.iter().fold(rule, |rule, &dim| rule.whole(dim)),
        }
        Ok(rule)
    }
}

impl Function for Reduce {
    fn run(&self, call: &LocalCall<'_>) -> Result<Array> {
        let input = call.inputs[0];
        if input.len() == 0 && self.fold != Fold::Prod && self.faults.has(Fault::PaddingInReduction)
        {
            return Array::zeros(input.pool(), &call.output.shape, call.dtype);
        }
        input.reduce(self.fold, &self.over.dims)?.reshape(&call.output.shape)
    }
}

#[derive(Hash)]
struct Cumsum(usize);

impl Primitive for Cumsum {
    fn name(&self) -> &'static str {
        "cumsum"
    }

    fn rule(&self, inputs: &[&Meta]) -> Result<Rule, String> {
        let (shape, dtype) = (inputs[0].shape(), inputs[0].dtype());
        Ok(Rule::new(shape, dtype, Linearity::Jointly).input(labels(shape.len())).whole(self.0))
    }
}

impl Function for Cumsum {
    fn run(&self, call: &LocalCall<'_>) -> Result<Array> {
        call.inputs[0].cumsum(self.0)
    }
}

/// Reductions take the dimensions to reduce, none meaning all, and whether to keep them with
/// size 1. Over a sharded dimension, sums, maxima and minima give a `Partial` result and
/// communicate nothing.
impl Tensor {
    /// The sum. Bools count as integers.
    pub fn sum(&self, dims: &[isize], keepdim: bool) -> Result<Self> {
        ReduceDims::new("sum", self, dims, keepdim)?.sum(self)
    }

    /// The sum of all elements.
    pub fn sum_all(&self) -> Result<Self> {
        self.sum(&[], false)
    }

    /// Undoes a broadcast from `shape`.
    pub(crate) fn sum_to(&self, shape: &[usize]) -> Result<Self> {
        let added = self.ndim() - shape.len();
        let is_repeated = |&dim: &usize| dim < added || shape[dim - added] != self.shape()[dim];
        let dims = (0..self.ndim()).filter(is_repeated).collect();
        let sum = ReduceDims { name: "sum", dims, keepdim: false }.sum(self)?;
        if sum.shape() == shape { Ok(sum) } else { sum.reshape_to(shape) }
    }

    /// The product.
    pub fn prod(&self, dims: &[isize], keepdim: bool) -> Result<Self> {
        let over = ReduceDims::new("prod", self, dims, keepdim)?;
        let input = self.to(self.dtype().max(DType::I64))?;
        Ok(over.fold(Fold::Prod, &input)?.record([&input], Keep::Inputs, move |ctx| {
            // An element's derivative is the product of the other elements, which is 0 if any of
            // those is 0.
            let is_zero = ctx.input(0).eq(0)?;
            let nonzero = Self::select(&is_zero, 1, &ctx.input(0).to(DType::F32)?)?;
            let others = over.keeping().fold(Fold::Prod, &nonzero)?.div(&nonzero)?;
            let slope = Self::select(&over.keeping().sum(&is_zero)?.eq(&is_zero)?, &others, 0)?;
            over.unsqueezed(ctx.grad)?.mul(&slope)
        }))
    }

    /// The largest value. Ties share the gradient.
    pub fn amax(&self, dims: &[isize], keepdim: bool) -> Result<Self> {
        ReduceDims::new("amax", self, dims, keepdim)?.extreme(Fold::Max, self)
    }

    /// The smallest value. Ties share the gradient.
    pub fn amin(&self, dims: &[isize], keepdim: bool) -> Result<Self> {
        ReduceDims::new("amin", self, dims, keepdim)?.extreme(Fold::Min, self)
    }

    /// The largest value along `dim`. The first of a tie takes the gradient.
    pub fn max_along(&self, dim: isize, keepdim: bool) -> Result<Self> {
        self.first_extreme(ReduceDims::new("max", self, &[dim], keepdim)?, Fold::Max)
    }

    /// The smallest value along `dim`. The first of a tie takes the gradient.
    pub fn min_along(&self, dim: isize, keepdim: bool) -> Result<Self> {
        self.first_extreme(ReduceDims::new("min", self, &[dim], keepdim)?, Fold::Min)
    }

    fn first_extreme(&self, over: ReduceDims, fold: Fold) -> Result<Self> {
        Ok(over.fold(fold, self)?.record([self], Keep::Inputs, move |ctx| {
            let Some(&dim) = over.dims.first() else { return Ok(ctx.grad.clone()) };
            let input =
                if fold == Fold::Max { ctx.input(0).clone() } else { ctx.input(0).neg()? };
            let is_first = over.keeping().fold(Fold::ArgMax, &input)?.eq(&input.positions(dim)?)?;
            Self::select(&is_first, &over.unsqueezed(ctx.grad)?, 0)
        }))
    }

    /// The index of the first largest value along `dim`, or in the flattened tensor.
    pub fn argmax(&self, dim: Option<isize>, keepdim: bool) -> Result<Self> {
        self.check_numeric("argmax")?;
        ReduceDims::new("argmax", self, dim.as_slice(), keepdim)?.fold(Fold::ArgMax, self)
    }

    /// Whether no element is zero.
    pub fn all(&self, dims: &[isize], keepdim: bool) -> Result<Self> {
        self.logical(ReduceDims::new("all", self, dims, keepdim)?, Fold::Min)
    }

    /// Whether some element is not zero.
    pub fn any(&self, dims: &[isize], keepdim: bool) -> Result<Self> {
        self.logical(ReduceDims::new("any", self, dims, keepdim)?, Fold::Max)
    }

    fn logical(&self, over: ReduceDims, fold: Fold) -> Result<Self> {
        let truths = self.to(DType::Bool)?;
        if over.count(self.shape()) == 0 {
            return over.sum(&truths)?.eq(if fold == Fold::Min { 0 } else { 1 });
        }
        over.fold(fold, &truths)
    }

    /// Running sums along `dim`.
    pub fn cumsum(&self, dim: isize) -> Result<Self> {
        let along = self.dim("cumsum", dim)?;
        let input = self.to(self.dtype().max(DType::I64))?;
        if self.ndim() == 0 {
            return input.copy();
        }
        let sums = Self::call(&Cumsum(along), &[&input])?;
        Ok(sums.record([&input], Keep::Nothing, move |ctx| {
            ctx.grad.flip(&[dim])?.cumsum(dim)?.flip(&[dim])
        }))
    }
}
