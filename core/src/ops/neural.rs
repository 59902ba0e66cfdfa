//! Normalizations, attention and losses. Each is [fused](super::fused) where the dimensions that it
//! reduces are whole on the rank, and otherwise composed of other ops, which communicate only totals.

use super::fused::{self, Fused};
use super::reduce::ReduceDims;
use crate::device::kernel::Fold;
use crate::fault::Fault;
use crate::{DType, Placement, Result, Tensor};

/// How a loss combines its elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// The mean over the whole tensor, whatever each rank holds.
    #[default]
    Mean,
    /// The sum.
    Sum,
    /// No reduction: one loss per element.
    None,
}

/// The settings of [`Tensor::cross_entropy`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CrossEntropy {
    /// A weight for each class. A mean then divides by the targets' total weight.
    pub weight: Option<Tensor>,
    /// A target value that is ignored. -100 by default.
    pub ignore_index: i64,
    /// How the losses combine.
    pub reduction: Reduction,
    /// The mesh axis over which to split the classes. No rank then holds a whole row of logits.
    pub parallel_axis: Option<usize>,
}

impl Default for CrossEntropy {
    fn default() -> Self {
        Self { weight: None, ignore_index: -100, reduction: Reduction::Mean, parallel_axis: None }
    }
}

impl Tensor {
    /// These logits minus their maximum, for numerical stability. No gradient flows through the
    /// maximum.
    fn shifted(&self, over: &ReduceDims) -> Result<Self> {
        let logits = self.resolved()?;
        logits.sub(&over.fold(Fold::Max, &logits)?)
    }

    /// `normalize(self)`, unless there is no element. An empty tensor may have millions of rows,
    /// and each would get a total.
    fn unless_empty(&self, normalize: impl FnOnce(&Self) -> Result<Self>) -> Result<Self> {
        if self.numel() == 0 { self.neg() } else { normalize(self) }
    }

    /// `exp(self)`, scaled to sum to 1 along `dim`.
    pub fn softmax(&self, dim: isize) -> Result<Self> {
        let over = ReduceDims::new("softmax", self, &[dim], true)?;
        if let [dim] = over.dims[..]
            && self.can_fuse(&[dim])
        {
            return fused::Softmax { dim, is_log: false }.of(&[self]);
        }
        self.in_f32("softmax", |logits| {
            logits.unless_empty(|logits| {
                let powers = logits.shifted(&over)?.exp()?;
                powers.div(&over.sum(&powers)?.resolved()?)
            })
        })
    }

    /// The logarithm of [`Tensor::softmax`].
    pub fn log_softmax(&self, dim: isize) -> Result<Self> {
        let over = ReduceDims::new("log_softmax", self, &[dim], true)?;
        if let [dim] = over.dims[..]
            && self.can_fuse(&[dim])
        {
            return fused::Softmax { dim, is_log: true }.of(&[self]);
        }
        self.in_f32("log_softmax", |logits| {
            logits.unless_empty(|logits| {
                let shifted = logits.shifted(&over)?;
                shifted.sub(&over.sum(&shifted.exp()?)?.resolved()?.log()?)
            })
        })
    }

    /// `log(1 + exp(beta * self)) / beta`, or `self` where `beta * self` is above `threshold`.
    pub fn softplus(&self, beta: f64, threshold: f64) -> Result<Self> {
        self.in_f32("softplus", |input| {
            let input = input.resolved()?;
            let scaled = input.detach().mul(beta)?;
            // `log(1 + small)` loses the digits that the sum rounds away, and `small / (sum - 1)` restores them.
            let small = scaled.abs()?.neg()?.exp()?;
            let sum = small.add(1.0)?;
            let tail =
                Self::select(&sum.eq(1.0)?, &small, &sum.log()?.mul(&small.div(&sum.sub(1.0)?)?)?)?;
            let curve = scaled.relu()?.add(&tail)?.div(beta)?;
            let result = Self::select(&scaled.gt(threshold)?, &input.detach(), &curve)?;
            Ok(result.record([&input], crate::autograd::Keep::Inputs, move |ctx| {
                let scaled = ctx.input(0).mul(beta)?;
                Self::select(&scaled.gt(threshold)?, ctx.grad, &ctx.grad.mul(&scaled.sigmoid()?)?)
            }))
        })
    }

    /// The last dimensions, after checking that they and the weights have `shape`.
    fn normalized_dims(
        &self,
        op: &'static str,
        shape: &[usize],
        weights: [Option<&Self>; 2],
    ) -> Result<(Vec<isize>, ReduceDims)> {
        if shape.is_empty() || !self.shape().ends_with(shape) {
            return Err(self.invalid(op, format_args!("the shape must end in {shape:?}")));
        }
        if let Some(misfit) = weights.into_iter().flatten().find(|own| own.shape() != shape) {
            return Err(misfit.invalid(op, format_args!("weight and bias must be {shape:?}")));
        }
        let dims: Vec<isize> = (-(shape.len() as isize)..0).collect();
        ReduceDims::new(op, self, &dims, true).map(|over| (dims, over))
    }

    /// Divides the last dimensions, which are `shape`, by their root mean square, then applies `weight`.
    pub fn rms_norm(&self, shape: &[usize], weight: Option<&Self>, eps: f64) -> Result<Self> {
        let (_, over) = self.normalized_dims("rms_norm", shape, [weight, None])?;
        self.in_f32("rms_norm", |input| {
            let normal = input.resolved()?.unless_empty(|input| {
                input.div(&over.mean(&input.mul(input)?)?.add(eps)?.sqrt()?)
            })?;
            weight.map_or(Ok(normal.clone()), |weight| normal.mul(weight))
        })
    }

    /// Scales the last dimensions, which are `shape`, to mean 0 and variance 1, then applies
    /// `weight` and `bias`.
    pub fn layer_norm(
        &self,
        shape: &[usize],
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        let (dims, over) = self.normalized_dims("layer_norm", shape, [weight, bias])?;
        if self.can_fuse(&over.dims) {
            let widened = |own: Option<&Self>| own.map(|own| own.to(DType::F32)).transpose();
            let (weight, bias) = (widened(weight)?, widened(bias)?);
            let (dims, has_weight, eps) = (shape.len(), weight.is_some(), eps as f32);
            let inputs: Vec<_> = [self].into_iter().chain(&weight).chain(&bias).collect();
            return fused::LayerNorm { dims, has_weight, eps }.of(&inputs);
        }
        self.in_f32("layer_norm", |input| {
            let mut output = input.resolved()?.unless_empty(|input| {
                let centred = input.sub(&over.mean(input)?)?;
                if input.rank().0.faults.has(Fault::LocalVariance) && centred.spec().is_some() {
                    let own = centred.to_local()?;
                    let variance = own.mul(&own)?.mean(&dims, true)?;
                    return centred.with_local(&own.div(&variance.add(eps)?.sqrt()?)?);
                }
                let deviation = over.mean(&centred.mul(&centred)?)?.add(eps)?.sqrt()?;
                centred.div(&deviation)
            })?;
            if let Some(weight) = weight {
                output = output.mul(weight)?;
            }
            bias.map_or(Ok(output.clone()), |bias| output.add(bias))
        })
    }

    /// Scaled dot-product attention of these queries, `[..., time, width]`. If `causal`, a query sees
    /// no later key.
    pub fn attention(&self, keys: &Self, values: &Self, causal: bool) -> Result<Self> {
        let width = self.shape().last().map_or(1.0, |&width| width as f64);
        self.scaled_attention(keys, values, causal, width.sqrt().recip())
    }

    /// As [`attention`](Self::attention), with the scores times `scale` in place of `1 / sqrt(width)`.
    pub fn scaled_attention(
        &self,
        keys: &Self,
        values: &Self,
        causal: bool,
        scale: f64,
    ) -> Result<Self> {
        if let Some(misfit) =
            [self, keys, values].iter().find(|own| own.ndim() < 2 || own.dtype() != self.dtype())
        {
            return Err(misfit.invalid("attention", "all three need two dimensions and one dtype"));
        }
        let (time, width) = (self.ndim() - 2, self.ndim() - 1);
        // Shapes that do not match go to the unfused ops, which broadcast or name the wrong sizes.
        let fits = self.shape()[..time] == keys.shape()[..keys.ndim() - 2]
            && keys.shape()[width] == self.shape()[width]
            && keys.shape()[..width] == values.shape()[..values.ndim() - 1];
        if fits
            && self.can_fuse(&[width])
            && keys.can_fuse(&[time, width])
            && values.can_fuse(&[time])
        {
            return fused::Attention { causal, scale: scale as f32 }.of(&[self, keys, values]);
        }
        self.in_f32("attention", |queries| {
            let scores = queries.matmul(&keys.to(DType::F32)?.transpose(-1, -2)?)?;
            let mut scores = scores.mul(scale)?;
            if causal {
                scores = Self::select(&scores.above_diagonal(0)?, f64::NEG_INFINITY, &scores)?;
            }
            scores.softmax(-1)?.matmul(&values.to(DType::F32)?)
        })
    }

    /// The loss of these logits against `target` classes. The classes are dimension 1, or the only
    /// dimension. A target out of range is an error at the next read from the device.
    pub fn cross_entropy(&self, target: &Self, options: CrossEntropy) -> Result<Self> {
        let dim = usize::from(self.ndim() > 1);
        let others =
            self.shape().iter().enumerate().filter(|&(own, _)| own != dim).map(|(_, size)| size);
        if self.ndim() == 0 || target.dtype() != DType::I64 || !others.eq(target.shape()) {
            return Err(
                self.invalid("cross_entropy", format_args!("{target:?} cannot be its classes"))
            );
        }
        let classes = self.shape()[dim];
        let class_weights = match options.weight {
            Some(weight) if weight.shape() == [classes] => weight.to(DType::F32)?,
            Some(weight) => {
                return Err(weight.invalid("cross_entropy", format!("it needs {classes} weights")));
            }
            None => self.full_on_mesh(&[classes], 1.into(), DType::F32)?,
        };
        let (logits, target) = match options.parallel_axis {
            Some(axis) => (
                &self.redistribute_axis(axis, Placement::Shard(dim))?,
                &target.redistribute_axis(axis, Placement::Replicate)?,
            ),
            None => (self, target),
        };
        logits.check_float("cross_entropy")?;
        let is_ignored = target.eq(options.ignore_index)?;
        let target = Self::select(&is_ignored, 0, target)?.resolved()?;
        // This lookup also checks that the targets are in range.
        let weights = target.embedding(&class_weights.unsqueeze(-1)?)?.squeeze(Some(&[-1]))?;
        let weights = Self::select(&is_ignored, 0, &weights)?;
        let losses = if logits.can_fuse(&[dim]) {
            fused::CrossEntropy { dim }.of(&[logits, &target])?
        } else {
            logits.to(DType::F32)?.composed_losses(&target, dim, options.parallel_axis.is_some())?
        };
        let losses = Self::select(&is_ignored, 0, &losses.mul(&weights)?)?;
        let loss = match options.reduction {
            Reduction::Mean => losses.sum_all()?.div(&weights.sum_all()?.resolved()?)?,
            Reduction::Sum => losses.sum_all()?,
            Reduction::None => losses,
        };
        loss.to(self.dtype())
    }

    /// Minus the `log_softmax` along `dim` of these logits, at each `target`.
    fn composed_losses(&self, target: &Self, dim: usize, is_parallel: bool) -> Result<Self> {
        let is_target = target.unsqueeze(dim as isize)?.eq(&self.positions(dim)?)?;
        let likelihoods = if is_parallel && self.rank().0.faults.has(Fault::LocalLogSoftmax) {
            self.with_local(&self.to_local()?.log_softmax(dim as isize)?)?
        } else {
            self.log_softmax(dim as isize)?
        };
        Self::select(&is_target, &likelihoods, 0)?.sum(&[dim as isize], false)?.neg()
    }

    /// The squared difference from `target`.
    pub fn mse_loss(&self, target: &Self, reduction: Reduction) -> Result<Self> {
        self.in_f32("mse_loss", |input| {
            let difference = input.sub(&target.to(DType::F32)?)?.resolved()?;
            let squares = difference.mul(&difference)?;
            match reduction {
                Reduction::Mean => squares.mean_all(),
                Reduction::Sum => squares.sum_all(),
                Reduction::None => Ok(squares),
            }
        })
    }
}
