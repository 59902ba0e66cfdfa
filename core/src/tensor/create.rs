//! New tensors. Each rank makes only its own part, and none communicates.

use crate::device::Array;
use crate::device::kernel::Pattern;
use crate::dispatch::{check_shape, redistribute};
use crate::error::ensure;
use crate::layout::{Layout, Meta, Region, Spec, SpecData, runs};
use crate::{DType, Element, Error, Mesh, Placement, Rank, Result, Scalar, Tensor};

fn check_values<T>(values: &[T], shape: &[usize]) -> Result<()> {
    check_shape(shape).map_err(|reason| Error::invalid("tensor", reason))?;
    let (given, needed) = (values.len(), shape.iter().product::<usize>());
    ensure!(given == needed, "tensor", "a shape of {shape:?} needs {needed} values, not {given}");
    Ok(())
}

/// The elements of `region`, from all `values` of a tensor of `shape`.
pub(crate) fn select_region<T: Copy>(values: &[T], shape: &[usize], region: &Region) -> Vec<T> {
    let mut selected = Vec::with_capacity(region.shape.iter().product());
    runs(shape, &region.ranges().collect::<Vec<_>>()).for_each(|run| selected.extend(&values[run]));
    selected
}

impl Rank {
    /// A plain tensor of `values` in row-major order.
    pub fn tensor<T: Element>(&self, values: &[T], shape: &[usize]) -> Result<Tensor> {
        check_values(values, shape)?;
        Ok(Tensor::plain(self, self.upload(values, shape)?))
    }

    /// A plain tensor without dimensions.
    pub fn scalar(&self, value: impl Into<Scalar>, dtype: DType) -> Result<Tensor> {
        Ok(Tensor::plain(self, Array::full(&self.0.pool, &[], dtype, value.into())?))
    }

    pub(crate) fn upload<T: Element>(&self, values: &[T], shape: &[usize]) -> Result<Array> {
        Array::upload(&self.0.pool, shape, T::DTYPE, bytemuck::cast_slice(values))
    }

    /// The tensor of `spec` whose true values in this rank's region are those that `make` gives.
    pub(crate) fn create(
        &self,
        spec: Spec,
        make: impl FnOnce(&Region) -> Result<Array>,
    ) -> Result<Tensor> {
        let resolved = spec.with_layout(spec.layout.resolved());
        let local = redistribute(self.link(), make(spec.region())?, &resolved, spec.layout)?;
        Ok(Tensor::new(self, Meta::Distributed(spec), local))
    }

    pub(crate) fn generate(&self, spec: &Spec, pattern: Pattern) -> Result<Tensor> {
        self.create(spec.clone(), |region| {
            let local = Array::empty(&self.0.pool, &region.shape, spec.dtype)?;
            local.generate(pattern, &spec.shape, &region.offsets)?;
            Ok(local)
        })
    }
}

impl Mesh {
    pub(crate) fn spec(
        &self,
        op: &'static str,
        shape: &[usize],
        dtype: DType,
        at: &[Placement],
    ) -> Result<Spec> {
        check_shape(shape).map_err(|reason| Error::invalid(op, reason))?;
        let layout = Layout::checked(op, &self.grid, (shape, dtype), at)?;
        Ok(self.rank.0.dispatcher.specs.intern(SpecData::new(self.grid, shape, dtype, layout)))
    }

    /// A tensor of `values` in row-major order, which must be the same on every rank.
    pub fn tensor<T: Element>(
        &self,
        values: &[T],
        shape: &[usize],
        at: &[Placement],
    ) -> Result<Tensor> {
        check_values(values, shape)?;
        self.rank.create(self.spec("tensor", shape, T::DTYPE, at)?, |region| {
            self.rank.upload(&select_region(values, shape, region), &region.shape)
        })
    }

    /// A tensor that is `value` everywhere.
    pub fn full(
        &self,
        shape: &[usize],
        value: impl Into<Scalar>,
        dtype: DType,
        at: &[Placement],
    ) -> Result<Tensor> {
        let make =
            |region: &Region| Array::full(&self.rank.0.pool, &region.shape, dtype, value.into());
        self.rank.create(self.spec("full", shape, dtype, at)?, make)
    }

    /// Standard normal values, which depend on `seed` but not on the mesh or the placements.
    pub fn randn(
        &self,
        shape: &[usize],
        dtype: DType,
        seed: u64,
        at: &[Placement],
    ) -> Result<Tensor> {
        ensure!(dtype.is_float(), "randn", "expected a floating-point dtype, not {dtype}");
        self.rank
            .generate(&self.spec("randn", shape, dtype, at)?, Pattern::Normal { seed, std: 1.0 })
    }

    /// Integers in `low..high`, which depend on `seed` but not on the mesh or the placements.
    pub fn randint(
        &self,
        low: i64,
        high: i64,
        shape: &[usize],
        seed: u64,
        at: &[Placement],
    ) -> Result<Tensor> {
        ensure!(low < high, "randint", "the range {low}..{high} is empty");
        let pattern = Pattern::Integer { seed, low, span: high.abs_diff(low) };
        self.rank.generate(&self.spec("randint", shape, DType::I64, at)?, pattern)
    }
}

impl Tensor {
    /// Wraps `whole` as a tensor that is replicated on this tensor's mesh, or plain if this tensor is.
    pub(crate) fn replicated(&self, whole: Array) -> Self {
        let Some(spec) = self.spec() else { return Self::plain(self.rank(), whole) };
        let data = SpecData::new(spec.grid, whole.shape(), whole.dtype(), Layout::REPLICATED);
        Self::new(
            self.rank(),
            Meta::Distributed(self.rank().0.dispatcher.specs.intern(data)),
            whole,
        )
    }

    pub(crate) fn full_on_mesh(
        &self,
        shape: &[usize],
        value: Scalar,
        dtype: DType,
    ) -> Result<Self> {
        Ok(self.replicated(Array::full(&self.rank().0.pool, &[], dtype, value)?.expand(shape)))
    }

    /// The indices along `dim`, shaped to broadcast against this tensor.
    pub(crate) fn positions(&self, dim: usize) -> Result<Self> {
        let mut shape = Region::whole(&self.shape()[dim..]).shape;
        shape[1..].fill(1);
        // A mask over an empty tensor must cost nothing, however long its other dimensions are.
        if self.shape().contains(&0) {
            shape = Region::whole(self.shape()).shape;
        }
        let positions = Array::empty(&self.rank().0.pool, &shape, DType::I64)?;
        positions.generate(Pattern::Position, &shape, &Region::whole(&shape).offsets)?;
        Ok(self.replicated(positions))
    }

    /// Zeros of this tensor's shape, dtype and placements.
    pub fn zeros_like(&self) -> Result<Self> {
        let zeros = Array::zeros(&self.rank().0.pool, self.local_shape(), self.dtype())?;
        Ok(Self::new(self.rank(), self.0.meta.clone(), zeros))
    }
}
