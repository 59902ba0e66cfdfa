//! Device meshes and placements, as in PyTorch's DTensor.

use std::fmt;

use crate::diagnostic::{Result, problem, require, suggestion};
use crate::limits::{MAX_AXES, MAX_RANKS};
use crate::syntax::Name;

/// One axis of a mesh, which PyTorch calls a mesh dimension.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Axis {
    /// The axis's name, such as `dp`.
    pub name: Name,
    /// The number of ranks along the axis.
    pub size: usize,
}

/// A grid of ranks, numbered in row-major order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Mesh {
    /// The axes, outermost first.
    pub axes: Vec<Axis>,
}

impl Mesh {
    /// A mesh of the given names and sizes.
    pub fn new<'a>(axes: impl IntoIterator<Item = (&'a str, usize)>) -> Self {
        Self {
            axes: axes.into_iter().map(|(name, size)| Axis { name: name.into(), size }).collect(),
        }
    }

    /// The number of ranks.
    #[inline]
    pub fn ranks(&self) -> usize {
        self.axes.iter().fold(1, |ranks, axis| ranks.saturating_mul(axis.size))
    }

    /// The difference between the ranks of two neighbours along `axis`.
    pub(crate) fn stride(&self, axis: usize) -> usize {
        self.axes[axis + 1..].iter().map(|inner| inner.size).product()
    }

    /// The position of `rank` along `axis`.
    pub fn coordinate(&self, rank: usize, axis: usize) -> usize {
        rank / self.stride(axis) % self.axes[axis].size
    }

    /// The index of the axis with this name.
    pub fn axis(&self, name: &str) -> Result<usize> {
        self.axes.iter().position(|axis| &*axis.name == name).ok_or_else(|| {
            let hint = suggestion(name, self.axes.iter().map(|axis| &*axis.name));
            problem!(Name, "the mesh has no axis {name:?}{hint}")
        })
    }

    /// Whether `names` are two or more adjacent axes of the mesh, in order.
    pub fn can_flatten(&self, names: &[Name]) -> bool {
        let has_the_names = |run: &[Axis]| run.iter().map(|axis| &axis.name).eq(names);
        names.len() > 1 && self.axes.windows(names.len()).any(has_the_names)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        require!(!self.axes.is_empty(), Argument, "a mesh needs an axis, as in `mesh(dp=2)`");
        require!(self.axes.len() <= MAX_AXES, Limit, "a mesh has at most {MAX_AXES} axes");
        for (index, axis) in self.axes.iter().enumerate() {
            require!(axis.size > 0, Argument, "axis `{}` needs at least one rank", axis.name);
            require!(self.axis(&axis.name)? == index, Argument, "axis `{}` is repeated", axis.name);
        }
        require!(self.ranks() <= MAX_RANKS, Limit, "a mesh has at most {MAX_RANKS} ranks");
        Ok(())
    }
}

/// The reduction that turns the ranks' parts of a `Partial` tensor into its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Reduction {
    /// The sum of the parts.
    Sum,
    /// The mean of the parts.
    Avg,
    /// The largest part.
    Max,
    /// The smallest part.
    Min,
}

impl Reduction {
    /// Every reduction.
    pub const ALL: [Self; 4] = [Self::Sum, Self::Avg, Self::Max, Self::Min];

    /// The reduction's name in programs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Avg => "avg",
            Self::Max => "max",
            Self::Min => "min",
        }
    }
}

/// How a tensor is distributed along one mesh axis. `Placement<i64>` is the written form, with negative dims.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Placement<Dim = usize> {
    /// Each rank holds a chunk of this dimension.
    Shard(Dim),
    /// Each rank holds the same values.
    Replicate,
    /// Each rank holds a part of every element, and an all-reduce would give the value.
    Partial(Reduction),
}

impl Placement<i64> {
    /// Checks the placement against a tensor of `ndim` dimensions, and wraps a negative dimension.
    pub fn resolve(self, ndim: usize) -> Result<Placement> {
        Ok(match self {
            Self::Shard(dim) => {
                let count = ndim as i64;
                require!(
                    (-count..count).contains(&dim),
                    Placement,
                    "{self} does not fit a {ndim}-d tensor"
                );
                Placement::Shard(dim.rem_euclid(count) as usize)
            }
            Self::Replicate => Placement::Replicate,
            Self::Partial(reduction) => Placement::Partial(reduction),
        })
    }
}

impl From<Placement> for Placement<i64> {
    fn from(placement: Placement) -> Self {
        match placement {
            Placement::Shard(dim) => Self::Shard(dim as i64),
            Placement::Replicate => Self::Replicate,
            Placement::Partial(reduction) => Self::Partial(reduction),
        }
    }
}

impl<Dim: fmt::Display> fmt::Display for Placement<Dim> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shard(dim) => write!(f, "Shard({dim})"),
            Self::Replicate => f.write_str("Replicate()"),
            Self::Partial(reduction) => write!(f, "Partial(\"{}\")", reduction.name()),
        }
    }
}
