//! Whether a count goes on growing.
//!
//! The first quarter of a run is its warm-up, and the rest is cut into two windows. A leak raises the
//! count in both, about as fast in the second as in the first.

use serde::{Deserialize, Serialize};

/// Below a half, since a rare leak may strike twice in one window and once in the next. The
/// windows differ in length, so both the rate and the rise must fall this far.
const SLOWED: f64 = 0.45;
/// A count has levelled off once it has rested this many times as long as it ever did while rising.
const LONG_REST: u64 = 2;

/// The course of a count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Trend {
    /// There are too few samples.
    Unknown,
    /// It has stopped rising.
    Flat,
    /// It rose in the last window only.
    RoseLately,
    /// It rose in both windows, but much less in the last.
    Slowing,
    /// It rose in both windows, and has not slowed.
    Growing,
}

/// The indices of the samples at which the two windows start, and at which the second ends.
fn windows(steps: &[u64]) -> Option<[usize; 3]> {
    let last = steps.len().checked_sub(1)?;
    let first = steps.iter().position(|&step| step >= steps[last] / 4)?;
    let centre = steps[first].midpoint(steps[last]);
    let middle = (first + 1..last).min_by_key(|&at| steps[at].abs_diff(centre))?;
    (steps[first] < steps[middle] && steps[middle] < steps[last]).then_some([first, middle, last])
}

/// The longest period of a leak that strikes in both windows, whatever its phase.
pub(crate) fn visible_period(steps: &[u64]) -> Option<u64> {
    let [first, middle, last] = windows(steps)?.map(|at| steps[at]);
    Some((middle - first).min(last - middle))
}

impl Trend {
    /// With the rise per step. A window's rise counts as none if it is within `noise`, or within the
    /// count's own falls.
    pub(crate) fn of(steps: &[u64], values: &[i64], noise: i64) -> (Self, f64) {
        let Some([first, middle, last]) = windows(steps) else { return (Self::Unknown, 0.0) };
        let rise = |from: usize, to: usize| values[to].saturating_sub(values[from]);
        let noise = (first..last).map(|at| rise(at + 1, at)).fold(noise, i64::max);
        let rate = |from, to| rise(from, to) as f64 / (steps[to] - steps[from]) as f64;
        let (early, late) = (rate(first, middle), rate(middle, last));
        if rise(middle, last) <= noise {
            (Self::Flat, 0.0)
        } else if rise(first, middle) <= noise {
            (Self::RoseLately, late)
        } else if has_levelled_off(&steps[first..], &values[first..]) {
            (Self::Flat, 0.0)
        } else if late < SLOWED * early
            && (rise(middle, last) as f64) < SLOWED * rise(first, middle) as f64
        {
            (Self::Slowing, late)
        } else {
            (Self::Growing, late.min(rate(first, last)))
        }
    }

    pub(crate) fn words(self) -> &'static str {
        match self {
            Self::Unknown => "too few samples",
            Self::Flat => "flat",
            Self::RoseLately => "rose lately",
            Self::Slowing => "slowing",
            Self::Growing => "growing",
        }
    }
}

/// As a cache does that fills up within the last window.
fn has_levelled_off(steps: &[u64], values: &[i64]) -> bool {
    let (mut peak, mut peak_step, mut longest_rest) = (values[0], steps[0], 0);
    for (&step, &value) in steps.iter().zip(values) {
        if value > peak {
            longest_rest = longest_rest.max(step - peak_step);
            (peak, peak_step) = (value, step);
        }
    }
    steps[steps.len() - 1] - peak_step >= LONG_REST * longest_rest
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(count: impl Fn(i64) -> i64, noise: i64) -> (Trend, f64) {
        let steps: Vec<u64> = (1..=20).map(|sample| sample * 100).collect();
        Trend::of(&steps, &steps.iter().map(|&step| count(step as i64)).collect::<Vec<_>>(), noise)
    }

    #[test]
    fn a_steady_leak_has_its_exact_rate_whatever_the_warm_up_did() {
        assert_eq!(judge(|step| 80 * step + step.min(300) * 1000, 0), (Trend::Growing, 80.0));
    }

    #[test]
    fn a_leak_every_500_steps_grows_in_any_phase() {
        for phase in (0..500).step_by(50) {
            assert_eq!(judge(|step| (step + phase) / 500, 0).0, Trend::Growing, "phase {phase}");
        }
    }

    #[test]
    fn a_cache_that_has_filled_is_flat_even_if_it_filled_late() {
        for size in [100, 1000, 1400, 1800] {
            assert_eq!(judge(|step| step.min(size), 0), (Trend::Flat, 0.0), "size {size}");
        }
    }

    #[test]
    fn other_courses_are_no_leak() {
        assert_eq!(judge(|step| i64::from(step > 1500) << 20, 0).0, Trend::RoseLately);
        assert_eq!(judge(|step| -1_000_000 / step, 0).0, Trend::Slowing);
        assert_eq!(judge(|step| step / 10, 100).0, Trend::Flat);
        assert_eq!(judge(|step| step / 10 + 500 * (step / 100 % 2), 0).0, Trend::Flat);
        assert_eq!(Trend::of(&[1, 2], &[0, 9], 0).0, Trend::Unknown);
    }
}
