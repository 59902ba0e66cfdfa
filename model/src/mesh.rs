//! Meshes of ranks, and how a tensor lies along one axis.

use std::fmt;

use crate::diagnostic::{Result, problem, require, suggestion};
use crate::limits::{MAX_AXES, MAX_RANKS};
use crate::syntax::Name;

/// One axis of a mesh.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Axis {
    /// Its name, such as `dp`.
    pub name: Name,
    /// The ranks along it.
    pub size: usize,
}

/// A grid of ranks, numbered in row-major order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Mesh {
    /// Its axes, outermost first.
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
    pub fn ranks(&self) -> usize {
        self.axes.iter().fold(1, |ranks, axis| ranks.saturating_mul(axis.size))
    }

    /// How far apart the numbers of two neighbours along `axis` are.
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

    /// Whether these are two or more of its axes, side by side and in order.
    pub fn can_flatten(&self, names: &[Name]) -> bool {
        let are_they = |run: &[Axis]| run.iter().map(|axis| &axis.name).eq(names);
        names.len() > 1 && self.axes.windows(names.len()).any(are_they)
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

/// How the parts of a pending reduction combine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their mean.
    Avg,
    /// The largest.
    Max,
    /// The smallest.
    Min,
}

impl Reduction {
    /// Every reduction.
    pub const ALL: [Self; 4] = [Self::Sum, Self::Avg, Self::Max, Self::Min];

    /// Its name in programs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Avg => "avg",
            Self::Max => "max",
            Self::Min => "min",
        }
    }
}

/// How a tensor lies along one mesh axis. As written, `Placement<i64>`, the dimension may be negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Placement<Dim = usize> {
    /// Each rank holds a chunk of this dimension.
    Shard(Dim),
    /// Each rank holds the same.
    Replicate,
    /// Each rank holds a part of every element.
    Partial(Reduction),
}

impl Placement<i64> {
    /// The placement on a tensor of `ndim` dimensions, counted from the front.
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
