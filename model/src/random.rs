//! The data that a program creates. Random values depend only on the seed and the step.

use crate::diagnostic::{Diagnostic, Result, problem};
use crate::shape::numel;
use crate::{Checker, DType, Dense, Family, Instruction, Layer, Layout, Mesh, Net, Op};

/// SplitMix64.
pub(crate) struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(Self(seed).next())
    }

    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// A random integer from 0 up to but not including `bound`.
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.next()) * u128::from(bound)) >> 64) as u64
    }

    /// A random float between -1 and 1.
    pub fn uniform(&mut self) -> f64 {
        self.next() as i64 as f64 / (1u64 << 63) as f64
    }

    /// The sum of four uniform numbers, scaled to variance 1. It is a multiple of 2^-18, so that a
    /// product rounds in float32 while a mean over up to eight ranks does not.
    fn normal(&mut self) -> f64 {
        const ROOT_3_IN_16_BITS: i64 = 113_512;
        let bits = self.next();
        let sum: i64 = (0..4).map(|part| i64::from((bits >> (16 * part)) as u16)).sum();
        (((sum - 2 * 0xffff) * ROOT_3_IN_16_BITS) >> 14) as f64 / f64::from(1 << 18)
    }
}

/// A newly created tensor, split into one local tensor for each rank.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct LocalData {
    /// The global shape.
    pub shape: Vec<usize>,
    /// The layout that `at=` asks for.
    pub layout: Layout,
    /// The local tensor of each rank.
    pub parts: Vec<Dense>,
}

impl Instruction {
    /// The whole tensor that an op of [`Family::Create`] makes on this mesh.
    pub fn data(&self, mesh: &Mesh) -> Result<Dense> {
        let info = if self.op.family() == Family::Create {
            Checker::new(mesh).preview(self)?
        } else {
            None
        };
        let info = info.ok_or_else(|| self.not_a("tensor"))?;
        Ok(self.created(info.shape, info.dtype))
    }

    /// The tensor of [`data`](Self::data), split as `at=` asks. Every rank holds all of a plain tensor.
    pub fn local_data(&self, mesh: &Mesh) -> Result<LocalData> {
        self.split(mesh, self.data(mesh)?)
    }

    pub(crate) fn split(&self, mesh: &Mesh, whole: Dense) -> Result<LocalData> {
        let layout = match self.get("at") {
            Some(_) => Layout::new(self.placements(mesh, whole.shape.len())?),
            None => Layout::replicated(mesh),
        };
        let parts = layout.split(mesh, &whole, !self.random().next());
        Ok(LocalData { shape: whole.shape, layout, parts })
    }

    /// The float32 weights with which a `Sequential` starts, one for each of [`Net::parameters`].
    ///
    /// The weights are drawn as PyTorch draws them, except that under `random_norms` a norm starts near
    /// the identity rather than at it.
    pub fn initial_weights(&self) -> Result<Vec<Dense>> {
        if self.op != Op::Sequential {
            return Err(self.not_a("net"));
        }
        let net = Net::new(self).map_err(|error| error.at(self.position))?;
        let mut random = self.random();
        let (mut fan_in, mut is_norm) = (1, false);
        let weights = net.parameters.into_iter().map(|parameter| {
            let is_weight = parameter.spec.name == "weight";
            let shape = parameter.spec.shape;
            // A bias follows its weight, and shares its scale.
            if is_weight {
                (fan_in, is_norm) = (shape.get(1).copied().unwrap_or(16), shape.len() == 1);
            }
            let center = f64::from(is_weight && shape.len() == 1);
            let is_fixed = is_norm && !self.flag("random_norms");
            let bound = if is_fixed { 0.0 } else { (fan_in as f64).sqrt().recip() };
            let is_table = matches!(net.layers[parameter.layer], Layer::Embedding { .. });
            let mut draw =
                || if is_table { random.normal() } else { center + bound * random.uniform() };
            let values = (0..numel(&shape)).map(|_| DType::Float32.round(draw())).collect();
            Dense { shape, dtype: DType::Float32, values }
        });
        Ok(weights.collect())
    }

    pub(crate) fn created(&self, shape: Vec<usize>, dtype: DType) -> Dense {
        let count = numel(&shape);
        let mut random = self.random();
        let mut values: Vec<f64> = match self.op {
            Op::Tensor => {
                self.literal("data").values.iter().map(|number| number.to_f64()).collect()
            }
            Op::Randn => (0..count).map(|_| random.normal()).collect(),
            Op::Normal => {
                let [mean, std, outlier] =
                    ["mean", "std", "outlier"].map(|param| self.float(param));
                let row = shape.last().copied().unwrap_or(1);
                let is_last = |at: usize| f64::from((at + 1).is_multiple_of(row));
                (0..count).map(|at| mean + std * random.normal() + outlier * is_last(at)).collect()
            }
            Op::Rand => {
                // No value is 0, and none rounds up to 1.
                let levels = 1u64 << dtype.precision_bits().min(18);
                (0..count).map(|_| (1 + random.below(levels - 1)) as f64 / levels as f64).collect()
            }
            Op::Randint => {
                let (low, span) = (self.int("low"), self.int("high").abs_diff(self.int("low")));
                (0..count).map(|_| low as f64 + random.below(span) as f64).collect()
            }
            Op::Full => vec![self.float("fill_value"); count],
            _ => vec![self.float("s")],
        };
        values.iter_mut().for_each(|value| *value = dtype.round(*value));
        Dense { shape, dtype, values }
    }

    fn random(&self) -> Random {
        let seed = self.get("seed").map_or(0, |_| self.int("seed"));
        let step = self.step.filter(|_| self.get("varies").is_none() || self.flag("varies"));
        Random::new(Random::new(seed as u64).next() ^ step.unwrap_or(0))
    }

    fn not_a(&self, what: &str) -> Diagnostic {
        problem!(Language, "`{}` does not create a {what}", self.op.name()).at(self.position)
    }
}
