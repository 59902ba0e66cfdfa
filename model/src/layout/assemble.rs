//! Assembles the ranks' local tensors into the full tensor.

use super::{Layout, Stage, leading_bit, part_index, visit_runs};
use crate::numeric::{Ball, Numerics, Rounding};
use crate::shape::numel;
use crate::{DType, Dense, Mesh, Placement, Reduction};

/// A target's tensor, assembled from its local tensors without any collective.
#[derive(Clone, Debug, PartialEq)]
pub struct Observed {
    /// The full tensor, with `Partial` placements reduced in `f64`.
    pub whole: Dense,
    /// For a partial sum, each value with the magnitude of its parts and the rounding error of adding them.
    pub(crate) partial: Option<Vec<Ball>>,
}

impl From<Dense> for Observed {
    /// Wraps a tensor that needs no assembly.
    fn from(whole: Dense) -> Self {
        Self { whole, partial: None }
    }
}

/// Why the ranks' local tensors do not form one tensor.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its fields are")]
pub enum LayoutError {
    #[error("{layout:?} does not fit the mesh and a shape of {shape:?}")]
    Misfit { layout: Layout, shape: Vec<usize> },
    #[error("{got} parts were read from {expected} ranks")]
    PartCount { expected: usize, got: usize },
    #[error(
        "rank {rank} holds {elements} elements of shape {got:?}, where its layout gives it {expected:?}"
    )]
    LocalShape { rank: usize, expected: Vec<usize>, got: Vec<usize>, elements: usize },
    #[error("rank {rank} holds {got}, and rank 0 holds {expected}")]
    LocalDType { rank: usize, expected: DType, got: DType },
    #[error(
        "replicas differ at local element {index}: rank {rank} holds {got}, and rank {other} holds {expected}"
    )]
    Replica { rank: usize, other: usize, index: usize, expected: f64, got: f64 },
}

impl Layout {
    /// Assembles a tensor of the given global shape from `parts`, the local tensor of each rank.
    pub fn assemble(
        &self,
        mesh: &Mesh,
        shape: &[usize],
        parts: &[Dense],
    ) -> Result<Observed, LayoutError> {
        self.check_parts(mesh, shape, parts)?;
        let dtype = parts[0].dtype;
        let stages = self.stages(mesh);
        let count: usize = stages.iter().map(|stage| stage.parts(mesh)).product();
        let mut values = vec![0.0; numel(shape) * count];
        for (rank, part) in parts.iter().enumerate() {
            let other = self.first_replica(mesh, rank);
            if other != rank {
                same_replica(parts, rank, other)?;
                continue;
            }
            let own = part_index(&stages, mesh, rank);
            let mut rest = &part.values[..];
            visit_runs(shape, &self.region(mesh, shape, rank), 0, &mut |run| {
                let local;
                (local, rest) = rest.split_at(run.len());
                if count == 1 {
                    values[run].copy_from_slice(local);
                } else {
                    run.zip(local).for_each(|(at, &value)| values[at * count + own] = value);
                }
            });
        }
        let whole = |values| Dense { shape: shape.to_vec(), dtype, values };
        if stages.is_empty() {
            return Ok(whole(values).into());
        }
        let mut balls: Vec<Ball> =
            values.into_iter().map(|value| Ball::stored(value, dtype)).collect();
        let rounding = Numerics::new(mesh).rounding(dtype, true);
        for stage in &stages {
            balls = balls
                .chunks(stage.parts(mesh))
                .map(|parts| stage.combine(parts, dtype, rounding))
                .collect();
        }
        let whole = whole(balls.iter().map(|ball| ball.value).collect());
        Ok(Observed {
            whole,
            partial: stages.iter().any(|stage| stage.reduction == Reduction::Sum).then_some(balls),
        })
    }

    fn check_parts(
        &self,
        mesh: &Mesh,
        shape: &[usize],
        parts: &[Dense],
    ) -> Result<(), LayoutError> {
        if !self.fits(mesh, shape.len()) {
            return Err(LayoutError::Misfit { layout: self.clone(), shape: shape.to_vec() });
        }
        if parts.len() != mesh.ranks() {
            return Err(LayoutError::PartCount { expected: mesh.ranks(), got: parts.len() });
        }
        for (rank, part) in parts.iter().enumerate() {
            let elements = part.values.len();
            let is_expected = self.local_sizes(mesh, shape, rank).eq(part.shape.iter().copied());
            if !is_expected || elements != numel(&part.shape) {
                return Err(LayoutError::LocalShape {
                    rank,
                    expected: self.local_shape(mesh, shape, rank),
                    got: part.shape.clone(),
                    elements,
                });
            }
            if part.dtype != parts[0].dtype {
                return Err(LayoutError::LocalDType {
                    rank,
                    expected: parts[0].dtype,
                    got: part.dtype,
                });
            }
        }
        Ok(())
    }

    /// The lowest rank whose local tensor must equal that of `rank`.
    fn first_replica(&self, mesh: &Mesh, rank: usize) -> usize {
        let replicated =
            (0..mesh.axes.len()).filter(|&axis| self.placements[axis] == Placement::Replicate);
        rank - replicated.map(|axis| mesh.coordinate(rank, axis) * mesh.stride(axis)).sum::<usize>()
    }
}

fn same_replica(parts: &[Dense], rank: usize, other: usize) -> Result<(), LayoutError> {
    let (own, others) = (&parts[rank].values, &parts[other].values);
    // Unlike a search, this loop is vectorized.
    if own.iter().zip(others).fold(true, |are_equal, (a, b)| are_equal & (a == b)) {
        return Ok(());
    }
    match own.iter().zip(others).position(|(a, b)| a != b && !(a.is_nan() && b.is_nan())) {
        Some(index) => Err(LayoutError::Replica {
            rank,
            other,
            index,
            expected: others[index],
            got: own[index],
        }),
        None => Ok(()),
    }
}

impl Stage {
    fn combine(&self, parts: &[Ball], dtype: DType, rounding: Rounding) -> Ball {
        let winner = |a: &&Ball, b: &&Ball| a.value.total_cmp(&b.value);
        let winner = match self.reduction {
            Reduction::Max => parts.iter().max_by(winner),
            Reduction::Min => parts.iter().min_by(winner),
            Reduction::Sum | Reduction::Avg => return self.add(parts, dtype, rounding),
        };
        let Some(&winner) = winner.filter(|_| parts.iter().all(|part| !part.value.is_nan())) else {
            return Ball::unknown(f64::NAN);
        };
        // An empty shard's part is infinite and cannot win. A part that is itself a sum may overtake the winner
        // through its rounding error.
        let rivals = parts
            .iter()
            .filter(|part| part.is_known() && (part.mass > part.value.abs() || part.radius > 0.0));
        rivals.fold(winner, |ball, rival| Ball {
            radius: ball.radius.max(rival.radius),
            mass: ball.mass.max(rival.mass),
            ..ball
        })
    }

    fn add(&self, parts: &[Ball], dtype: DType, rounding: Rounding) -> Ball {
        let sum = parts.iter().fold(Ball::ZERO, |sum, &part| sum + part);
        let divisor = self.divisor as f64;
        let mean = Ball {
            value: sum.value / divisor,
            radius: sum.radius / divisor,
            mass: sum.mass / divisor,
        };
        if !rounding.apply(sum).is_known() {
            Ball::unknown(mean.value)
        } else if dtype == DType::Bool {
            Ball::exact(f64::from(sum.value != 0.0))
        } else if sum.radius > 0.0 || !adds_exactly(parts, dtype) {
            rounding.apply(mean)
        } else if self.divisor.is_power_of_two() && sum.value.abs() > 1e-30 {
            mean
        } else {
            // Only dividing rounds, which leaves a zero exact.
            let divided =
                rounding.apply(if self.axes.len() == 1 || self.divisor.is_power_of_two() {
                    mean.resolved()
                } else {
                    mean
                });
            Ball { mass: mean.mass, ..divided }
        }
    }
}

/// Whether every sum of some of the parts is exact in the dtype, so that no order of adding rounds.
fn adds_exactly(parts: &[Ball], dtype: DType) -> bool {
    // The largest multiple of a value's lowest bit that the dtype still holds.
    let multiples = (1u64 << dtype.precision_bits()) as f64;
    let ceiling = |value: f64| {
        let bits_below_leading = 52 - (value.to_bits() | 1 << 52).trailing_zeros();
        let lowest_bit = leading_bit(value) / (1i64 << bits_below_leading) as f64;
        if value == 0.0 { f64::INFINITY } else { lowest_bit * multiples }
    };
    let values = || parts.iter().map(|part| part.value).enumerate();
    let (mut finest, mut fine, mut fine_ceiling) = (0, 0.0, f64::INFINITY);
    for (index, value) in values() {
        if ceiling(value) < fine_ceiling {
            (finest, fine, fine_ceiling) = (index, value, ceiling(value));
        }
    }
    let (mut high, mut low, mut coarse_ceiling) = (0.0, 0.0, f64::INFINITY);
    for (_, value) in values().filter(|&(index, _)| index != finest) {
        high += value.max(0.0);
        low += value.min(0.0);
        coarse_ceiling = coarse_ceiling.min(ceiling(value));
    }
    f64::max(high, -low) <= coarse_ceiling && f64::max(fine + high, -(fine + low)) <= fine_ceiling
}
