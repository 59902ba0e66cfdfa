//! A sketch is 32 numbers that stand for a tensor. `sketch.py` computes them. It is linear: the
//! sketches of shards add up to that of the full tensor.

use std::iter::Sum;
use std::ops::{Add, Mul, Sub};

use serde::{Deserialize, Deserializer};

const WIDTH: usize = 32;

/// A tensor's dot products with fixed vectors of random signs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "[Option<f64>; WIDTH]")]
pub struct Sketch([f64; WIDTH]);

/// What one rank holds of a tensor. Ranks with the same `part` hold the same elements.
#[derive(Clone, Deserialize)]
pub struct LocalShard {
    pub part: String,
    pub parts: usize,
    pub sketch: Sketch,
    #[serde(deserialize_with = "real")]
    pub squares: f64,
}

/// Reads a number. The probe writes one that is not finite as `null`.
pub fn real<'a, D: Deserializer<'a>>(deserializer: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(f64::NAN))
}

impl From<[Option<f64>; WIDTH]> for Sketch {
    fn from(values: [Option<f64>; WIDTH]) -> Self {
        Self(values.map(|value| value.unwrap_or(f64::NAN)))
    }
}

impl Sketch {
    fn dot(self, other: Self) -> f64 {
        self.0.iter().zip(other.0).map(|(a, b)| a * b).sum::<f64>() / WIDTH as f64
    }

    /// An estimate of the tensor's norm.
    pub fn norm(self) -> f64 {
        self.dot(self).sqrt()
    }

    pub fn is_finite(self) -> bool {
        self.norm().is_finite()
    }

    /// An estimate of the norm of the tensors' difference. It is infinite, never NaN, if either is
    /// not finite.
    pub fn distance(self, other: Self) -> f64 {
        Some((self - other).norm()).filter(|norm| !norm.is_nan()).unwrap_or(f64::INFINITY)
    }

    /// Whether the tensors are the same but for the rounding of the sketches themselves.
    pub fn is_same(self, other: Self) -> bool {
        self.distance(other) <= 1e-12 * self.norm()
    }

    /// The multiple of `other` that is nearest to this one.
    pub fn factor(self, other: Self) -> f64 {
        self.dot(other) / other.dot(other)
    }

    pub fn mean(all: impl ExactSizeIterator<Item = Self>) -> Self {
        let count = all.len().max(1);
        all.sum::<Self>() * (1.0 / count as f64)
    }
}

impl Add for Sketch {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] + other.0[at]))
    }
}

impl Sub for Sketch {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] - other.0[at]))
    }
}

impl Mul<f64> for Sketch {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self(self.0.map(|value| value * factor))
    }
}

impl Sum for Sketch {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Add::add)
    }
}

/// A tensor may differ from the twin's by this many times as much as a perturbation moves that.
pub const TWIN_MARGIN: f64 = 4.0;

/// With few elements the measured noise may be small by chance, so a margin is wider.
pub fn widened(margin: f64, elements: f64) -> f64 {
    margin * (1.0 + 4.0 / elements.max(1.0))
}
