//! Parameter initialization.

use std::ops::Range;
use std::rc::Rc;

use crate::device::Array;
use crate::device::kernel::Pattern;
use crate::error::ensure;
use crate::layout::{Region, Spec};
use crate::tensor::create::select_region;
use crate::{Rank, Result, Tensor};

type Reader = dyn Fn(&[Range<usize>]) -> Result<Vec<f32>>;

#[derive(Clone)]
enum Kind {
    Constant(f32),
    Uniform(f32),
    Normal(f32),
    Values(Rc<Vec<f32>>),
    Read(Rc<Reader>),
}

/// A parameter's initial values, which never depend on how the parameter is sharded.
#[derive(Clone)]
pub struct Init(Kind);

impl Init {
    /// `value` everywhere.
    pub fn constant(value: f32) -> Self {
        Self(Kind::Constant(value))
    }

    /// Uniform between `-bound` and `bound`.
    pub fn uniform(bound: f32) -> Self {
        Self(Kind::Uniform(bound))
    }

    /// Normal around 0.
    pub fn normal(std: f32) -> Self {
        Self(Kind::Normal(std))
    }

    /// All values, in row-major order.
    pub fn values(values: Vec<f32>) -> Self {
        Self(Kind::Values(Rc::new(values)))
    }

    /// Whatever `read` gives, in row-major order, when asked for this rank's indices of each
    /// dimension.
    pub fn read(read: impl Fn(&[Range<usize>]) -> Result<Vec<f32>> + 'static) -> Self {
        Self(Kind::Read(Rc::new(read)))
    }

    pub(super) fn make(&self, rank: &Rank, spec: Spec, seed: u64) -> Result<Tensor> {
        let shape = spec.shape;
        let upload =
            |values: &[f32], region: &Region| Ok(rank.tensor(values, &region.shape)?.local());
        match &self.0 {
            &Kind::Uniform(high) => {
                rank.generate(&spec, Pattern::Uniform { seed, low: -high, high })
            }
            &Kind::Normal(std) => rank.generate(&spec, Pattern::Normal { seed, std }),
            &Kind::Constant(value) => rank.create(spec, |region| {
                Array::full(&rank.0.pool, &region.shape, crate::DType::F32, value.into())
            }),
            Kind::Values(values) => {
                let fits = values.len() == shape.iter().product::<usize>();
                ensure!(fits, "init", "{} values do not make {shape:?}", values.len());
                rank.create(spec, |region| upload(&select_region(values, &shape, region), region))
            }
            Kind::Read(read) => rank.create(spec, |region| {
                upload(&read(&region.ranges().collect::<Vec<_>>())?, region)
            }),
        }
    }
}
