//! Reductions and running sums.

use std::hash::{Hash, Hasher};

use crate::autograd::Keep;
use crate::device::kernel::Fold;
use crate::device::{Array, Dims};
use crate::dispatch::rule::{Function, Linear, Primitive, Rule, Site, labels};
use crate::fault::{Fault, Faults};
use crate::layout::Form;
use crate::{DType, ReduceOp, Result, Tensor};

/// The dimensions that a reduction runs over.
#[derive(Clone)]
pub(super) struct Over {
    name: &'static str,
    /// Rising.
    pub dims: Dims,
    keepdim: bool,
}

impl Over {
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
        let mut shape: Dims = result.shape().iter().copied().collect();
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
        Ok(sum.record([&input], Keep::Nothing, move |at| {
            over.unsqueezed(at.grad)?.expand_to(at.shape)
        }))
    }

    /// The maximum or minimum, whose gradient ties share.
    pub fn extreme(&self, fold: Fold, input: &Tensor) -> Result<Tensor> {
        // The backward finds the winners by equality, so it must see the very same sums.
        let input = if input.requires_grad() { input.resolved()? } else { input.clone() };
        let over = self.clone();
        Ok(self.fold(fold, &input)?.record([&input], Keep::Both, move |at| {
            let winners = at.input(0).eq(&over.unsqueezed(at.output())?)?;
            let share = over.unsqueezed(at.grad)?.div(&over.keeping().sum(&winners)?)?;
            Tensor::select(&winners, &share, 0)
        }))
    }
}

struct Reduce {
    fold: Fold,
    over: Over,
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

    fn rule(&self, inputs: &[&Form]) -> Result<Rule, String> {
        let (input, Over { dims, keepdim, .. }) = (inputs[0].shape(), &self.over);
        if matches!(self.fold, Fold::Max | Fold::Min | Fold::ArgMax) && self.over.count(input) == 0
        {
            return Err("it cannot reduce an empty dimension".into());
        }
        let (linear, reduction) = match self.fold {
            Fold::Sum => (Linear::Jointly, Some(ReduceOp::Sum)),
            Fold::SumOfSquares => (Linear::No, Some(ReduceOp::Sum)),
            Fold::Max => (Linear::Under(ReduceOp::Max), Some(ReduceOp::Max)),
            Fold::Min => (Linear::Under(ReduceOp::Min), Some(ReduceOp::Min)),
            Fold::Prod | Fold::ArgMax => (Linear::No, None),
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
    fn run(&self, site: &Site<'_>) -> Result<Array> {
        let input = site.inputs[0];
        if input.len() == 0 && self.fold != Fold::Prod && self.faults.has(Fault::PaddingInReduction)
        {
            return Array::zeros(input.pool(), &site.output.shape, site.dtype);
        }
        input.reduce(self.fold, &self.over.dims)?.reshape(&site.output.shape)
    }
}

#[derive(Hash)]
struct Cumsum(usize);

impl Primitive for Cumsum {
    fn name(&self) -> &'static str {
        "cumsum"
    }

    fn rule(&self, inputs: &[&Form]) -> Result<Rule, String> {
        let (shape, dtype) = (inputs[0].shape(), inputs[0].dtype());
        Ok(Rule::new(shape, dtype, Linear::Jointly).input(labels(shape.len())).whole(self.0))
    }
}

impl Function for Cumsum {
    fn run(&self, site: &Site<'_>) -> Result<Array> {
        site.inputs[0].cumsum(self.0)
    }
}

/// Reductions take the dimensions to reduce, none meaning all, and whether to keep them with size 1.
/// Over a sharded dimension, sums, maxima and minima stay pending and communicate nothing.
impl Tensor {
    /// The sum. Bools count as integers.
    pub fn sum(&self, dims: &[isize], keepdim: bool) -> Result<Self> {
        Over::new("sum", self, dims, keepdim)?.sum(self)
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
        let sum = Over { name: "sum", dims, keepdim: false }.sum(self)?;
        if sum.shape() == shape { Ok(sum) } else { sum.reshape_to(shape) }
    }

    /// The product.
    pub fn prod(&self, dims: &[isize], keepdim: bool) -> Result<Self> {
        let over = Over::new("prod", self, dims, keepdim)?;
        let input = self.to(self.dtype().max(DType::I64))?;
        Ok(over.fold(Fold::Prod, &input)?.record([&input], Keep::Inputs, move |at| {
            // An element's slope is the product of the others: 0 unless it holds all the zeros.
            let is_zero = at.input(0).eq(0)?;
            let nonzero = Self::select(&is_zero, 1, &at.input(0).to(DType::F32)?)?;
            let others = over.keeping().fold(Fold::Prod, &nonzero)?.div(&nonzero)?;
            let slope = Self::select(&over.keeping().sum(&is_zero)?.eq(&is_zero)?, &others, 0)?;
            over.unsqueezed(at.grad)?.mul(&slope)
        }))
    }

    /// The largest value. Ties share the gradient.
    pub fn amax(&self, dims: &[isize], keepdim: bool) -> Result<Self> {
        Over::new("amax", self, dims, keepdim)?.extreme(Fold::Max, self)
    }

    /// The smallest value. Ties share the gradient.
    pub fn amin(&self, dims: &[isize], keepdim: bool) -> Result<Self> {
        Over::new("amin", self, dims, keepdim)?.extreme(Fold::Min, self)
    }

    /// The largest value along `dim`. The first of a tie takes the gradient.
    pub fn max_along(&self, dim: isize, keepdim: bool) -> Result<Self> {
        self.first_extreme(Over::new("max", self, &[dim], keepdim)?, Fold::Max)
    }

    /// The smallest value along `dim`. The first of a tie takes the gradient.
    pub fn min_along(&self, dim: isize, keepdim: bool) -> Result<Self> {
        self.first_extreme(Over::new("min", self, &[dim], keepdim)?, Fold::Min)
    }

    fn first_extreme(&self, over: Over, fold: Fold) -> Result<Self> {
        Ok(over.fold(fold, self)?.record([self], Keep::Inputs, move |at| {
            let Some(&dim) = over.dims.first() else { return Ok(at.grad.clone()) };
            let input = if fold == Fold::Max { at.input(0).clone() } else { at.input(0).neg()? };
            let is_first = over.keeping().fold(Fold::ArgMax, &input)?.eq(&input.positions(dim)?)?;
            Self::select(&is_first, &over.unsqueezed(at.grad)?, 0)
        }))
    }

    /// The index of the first largest value along `dim`, or in the flattened tensor.
    pub fn argmax(&self, dim: Option<isize>, keepdim: bool) -> Result<Self> {
        self.check_numeric("argmax")?;
        Over::new("argmax", self, dim.as_slice(), keepdim)?.fold(Fold::ArgMax, self)
    }

    /// Whether no element is zero.
    pub fn all(&self, dims: &[isize], keepdim: bool) -> Result<Self> {
        self.logical(Over::new("all", self, dims, keepdim)?, Fold::Min)
    }

    /// Whether some element is not zero.
    pub fn any(&self, dims: &[isize], keepdim: bool) -> Result<Self> {
        self.logical(Over::new("any", self, dims, keepdim)?, Fold::Max)
    }

    fn logical(&self, over: Over, fold: Fold) -> Result<Self> {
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
        Ok(sums.record([&input], Keep::Nothing, move |at| {
            at.grad.flip(&[dim])?.cumsum(dim)?.flip(&[dim])
        }))
    }
}
