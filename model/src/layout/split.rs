//! Splits a full tensor into the ranks' local tensors.

use std::ops::Range;

use super::{Layout, Stage, leading_bit, part_index, visit_runs};
use crate::numeric::SMALLEST_NORMAL;
use crate::random::Random;
use crate::shape::numel;
use crate::{DType, Dense, Mesh, Reduction};

impl Layout {
    /// Each rank's local tensor. Under `Partial` the parts are unequal and of both signs, so that a missing
    /// reduction shows, and they recombine exactly. `seed` picks them.
    ///
    /// # Panics
    /// If the layout does not [fit](Self::fits).
    pub fn split(&self, mesh: &Mesh, whole: &Dense, seed: u64) -> Vec<Dense> {
        let stages = self.stages(mesh);
        let mut random = Random::new(seed);
        let mut spread = None::<Vec<f64>>;
        for stage in stages.iter().rev() {
            let (values, count) = (spread.as_ref().unwrap_or(&whole.values), stage.parts(mesh));
            let mut parts = vec![0.0; values.len() * count];
            for (&value, parts) in values.iter().zip(parts.chunks_mut(count)) {
                stage.split(value, whole.dtype, parts, &mut random);
            }
            spread = Some(parts);
        }
        let count: usize = stages.iter().map(|stage| stage.parts(mesh)).product();
        let part = |rank| {
            let own = part_index(&stages, mesh, rank);
            let region = self.region(mesh, &whole.shape, rank);
            let shape: Vec<_> = region.iter().map(Range::len).collect();
            let mut values = Vec::with_capacity(numel(&shape));
            visit_runs(&whole.shape, &region, 0, &mut |run| match &spread {
                Some(parts) => values.extend(run.map(|element| parts[element * count + own])),
                None => values.extend_from_slice(&whole.values[run]),
            });
            Dense { shape, dtype: whole.dtype, values }
        };
        (0..mesh.ranks()).map(part).collect()
    }
}

impl Stage {
    fn split(&self, value: f64, dtype: DType, parts: &mut [f64], random: &mut Random) {
        if self.reduction == Reduction::Sum {
            addends(value, self.divisor, dtype, parts, random);
        } else {
            let away = if self.reduction == Reduction::Max { -1.0 } else { 1.0 };
            for part in &mut *parts {
                let loser =
                    dtype.round(value + away * (value.abs() + 2.0) * (1.5 + random.uniform()));
                let in_range = loser.abs() < 1e15 && dtype != DType::Bool;
                *part = if in_range { loser } else { value };
            }
            parts[0] = value;
        }
        parts.rotate_right(random.below(parts.len() as u64) as usize);
    }
}

/// Fills `parts` with addends whose sum is `value * divisor`.
///
/// All addends but the first are small multiples of a coarse unit, and together overshoot. The first has the
/// other sign and all of the value's low bits. So no subset's sum needs more bits than the total.
fn addends(value: f64, divisor: usize, dtype: DType, parts: &mut [f64], random: &mut Random) {
    let size = if value == 0.0 { 2.0 } else { value.abs() };
    let safe = if dtype.is_float() { SMALLEST_NORMAL * 1e8..1e35 } else { 0.0..1e13 };
    if !safe.contains(&size) || dtype == DType::Bool {
        parts.fill(0.0);
        parts[..divisor].fill(value);
        return;
    }
    let unit = (leading_bit(size) / 16.0).max(if dtype.is_float() { 0.0 } else { 1.0 });
    let sign = if value == 0.0 { random.uniform().signum() } else { value.signum() };
    let total = value * divisor as f64;
    let mut units = (total.abs() / unit) as u64 + 1 + random.below(15);
    parts[0] = total - sign * unit * units as f64;
    for left in (1..parts.len()).rev() {
        let fair = units / left as u64;
        let share = if left == 1 { units } else { (fair / 2 + random.below(fair + 2)).min(units) };
        parts[left] = sign * unit * share as f64 + 0.0;
        units -= share;
    }
    // With very many ranks the last share can outgrow bfloat16.
    if dtype.round(parts[1]) != parts[1] {
        parts.fill(0.0);
        parts[..divisor].fill(value);
    }
}
