//! Ops that change a tensor. Each computes a new value and stores it under the tensor's placements,
//! so in-place ops are right on `Partial` tensors too.

use crate::layout::Spec;
use crate::{Operand, Result, Scalar, Tensor};

impl Tensor {
    fn overwrite(&self, op: &'static str, compute: impl FnOnce() -> Result<Self>) -> Result<()> {
        let is_recording = self.rank().0.tape.is_recording();
        if is_recording && self.leaf().is_some() {
            return Err(self.invalid(op, "a leaf that requires grad can change only under no_grad"));
        }
        let result = compute()?;
        let fits = result.shape() == self.shape()
            && result.dtype().category() <= self.dtype().category()
            && result.spec().is_some() == self.spec().is_some();
        if !fits {
            return Err(self.invalid(op, format_args!("the result {result:?} does not fit")));
        }
        let mut result = result.to(self.dtype())?;
        let is_stored = |spec: &&Spec| {
            result.spec().is_some_and(|own| own.layout == spec.layout)
                && !result.requires_grad()
                && result.0.local.borrow().is_compact()
        };
        if let Some(spec) = self.spec().filter(|spec| !is_stored(spec)) {
            result = result.redistribute_to(spec.layout)?;
        }
        self.0.local.replace(result.local());
        if is_recording {
            self.0.source.replace(result.edge().map(|edge| edge.source));
        }
        Ok(())
    }

    /// Replaces this tensor by a function of it, which keeps the shape and does not widen the kind of dtype.
    pub fn apply_(&self, function: impl FnOnce(&Self) -> Result<Self>) -> Result<()> {
        self.overwrite("apply_", || function(self))
    }

    /// Adds `other`.
    pub fn add_<'a>(&'a self, other: impl Into<Operand<'a>>) -> Result<()> {
        self.add_scaled_(other, 1)
    }

    /// Adds `alpha * other`.
    pub fn add_scaled_<'a>(
        &'a self,
        other: impl Into<Operand<'a>>,
        alpha: impl Into<Scalar>,
    ) -> Result<()> {
        self.overwrite("add_", || self.add_scaled(other, alpha))
    }

    /// Multiplies by `other`.
    pub fn mul_<'a>(&'a self, other: impl Into<Operand<'a>>) -> Result<()> {
        self.overwrite("mul_", || self.mul(other))
    }

    /// As [`Tensor::clamp`].
    pub fn clamp_(&self, min: Option<Scalar>, max: Option<Scalar>) -> Result<()> {
        self.overwrite("clamp_", || self.clamp(min, max))
    }

    /// Sets every element to a number, or to the value of a tensor without dimensions.
    pub fn fill_<'a>(&self, value: impl Into<Operand<'a>>) -> Result<()> {
        match value.into() {
            Operand::Tensor(value) if value.ndim() > 0 => {
                Err(value.invalid("fill_", "the value cannot have dimensions"))
            }
            value => self.assign("fill_", value),
        }
    }

    /// Takes the values of `source`, broadcast and cast.
    pub fn copy_<'a>(&self, source: impl Into<Operand<'a>>) -> Result<()> {
        self.assign("copy_", source.into())
    }

    fn assign(&self, op: &'static str, source: Operand<'_>) -> Result<()> {
        self.overwrite(op, || {
            let source = match source {
                Operand::Tensor(source) => source.to(self.dtype())?,
                Operand::Number(number) => self.full_on_mesh(&[], number, self.dtype())?,
            };
            // The old values stay in the graph with a gradient of zero, as in PyTorch.
            Self::select(&self.full_on_mesh(&[], true.into(), crate::DType::Bool)?, &source, self)
        })
    }
}
