//! A loop's bookkeeping stops growing: it recurs if the shapes repeat, and levels off if they do not.
//!
//! The steps are cut into windows, each twice as long as the one before, and each count is reduced
//! to its peak in the window. A table that is resized once raises the peak in one window only.

use std::hash::{Hash, Hasher};

use rustc_hash::{FxHashMap, FxHasher};
use shardcheck_model::Repetition;
use shardcheck_report::Kind;
use shardcheck_report::base::figures::Figure;
use shardcheck_report::growth::{Growth, Rule, SteadyState, Trend, Window};

use crate::contract::{Census, Measure, Response};
use crate::finding::Finding;

/// Growth is a leak once it has persisted over this many windows.
const PERSISTENT_WINDOWS: usize = 3;
/// A graph may span 32 steps, and grows until then.
const MIN_STEPS_FOR_LEAK: u64 = 64;
/// Periods after which a state that has stopped growing is no longer expected to recur.
const PERIODS_AWAITED: u64 = 64;
/// States remembered while looking for one that recurs.
const MAX_STATES: usize = 4096;
/// A generous size for the pool's record of one buffer, with the slack of its container.
const BYTES_PER_POOL_RECORD: i64 = 64;

/// What the windows so far say about a loop.
pub enum Assessment {
    Steady(SteadyState),
    Leaking(Box<Finding>),
    /// Undecided for this reason. More steps may decide it.
    Open(&'static str),
}

/// The peaks over the steps up to `end`, since the window before.
#[derive(Clone, Copy, Default)]
struct Peaks {
    end: u64,
    peak: Census,
    heap_bytes: Option<i64>,
}

/// A count of the census, or the heap.
type Quantity = Option<Measure>;

/// The peaks of a loop's counts in each window. It takes constant memory, plus one window each time
/// the steps double.
pub struct History {
    repetition: Option<Repetition>,
    ranks: usize,
    open: Peaks,
    closed: Vec<Peaks>,
    states: FxHashMap<u64, u64>,
    recurrence: Option<(u64, u64)>,
}

impl History {
    pub fn new(repetition: Option<Repetition>, ranks: usize) -> Self {
        let (open, closed, states) = Default::default();
        Self { repetition, ranks, open, closed, states, recurrence: None }
    }

    /// Whether the state after this many steps could be one that recurs.
    pub fn wants_fingerprint(&self, steps: u64) -> bool {
        let in_cycle =
            |cycle: Repetition| steps >= cycle.first_step && steps.is_multiple_of(cycle.period);
        self.recurrence.is_none() && self.repetition.is_some_and(in_cycle)
    }

    /// Records the state after `steps` steps.
    pub fn record(&mut self, steps: u64, response: &Response) {
        let Peaks { peak, heap_bytes, .. } = self.open;
        let peak = response.replies.iter().fold(peak, |peak, reply| peak.max(reply.census));
        self.open = Peaks { end: steps, peak, heap_bytes: heap_bytes.max(response.heap_bytes) };
        // Equal counts alone do not show that a state recurs.
        let has_fingerprint = response.replies.iter().any(|reply| reply.fingerprint != 0);
        if self.wants_fingerprint(steps) && has_fingerprint {
            let mut hasher = FxHasher::default();
            for reply in &response.replies {
                (reply.fingerprint, reply.census).hash(&mut hasher);
            }
            if self.states.len() == MAX_STATES {
                self.states.clear();
            }
            let earlier = self.states.insert(hasher.finish(), steps);
            self.recurrence = earlier.map(|earlier| (earlier, steps - earlier));
        }
    }

    pub fn close_window(&mut self) {
        self.closed.push(std::mem::take(&mut self.open));
    }

    /// The first and last step of the last window, and the growth per step over it.
    pub fn growth(&self) -> Option<(u64, u64, Growth)> {
        let [before, last] = self.closed.last_chunk()?;
        let per_step = |rise: i64| rise.max(0) as f64 / (last.end - before.end) as f64;
        let of = |measure| per_step(rise(before, last, Some(measure)));
        let growth = Growth {
            specs: of(Measure::Specs),
            spec_references: of(Measure::SpecReferences),
            heap_bytes: last.heap_bytes.map(|_| per_step(rise(before, last, None))),
            autograd_nodes: of(Measure::AutogradNodes),
            buffers_in_use: of(Measure::BuffersInUse),
            cache_entries: of(Measure::CacheEntries),
        };
        Some((before.end, last.end, growth))
    }

    /// The steps of the last window. A leak of this period strikes in it, whatever its phase.
    pub fn visible_period(&self) -> Option<u64> {
        self.closed.last_chunk().map(|[before, last]| last.end - before.end)
    }

    /// The end of the first window of at least `min_steps` from which on the heap never rose.
    pub fn first_flat_window(&self, min_steps: u64) -> Option<u64> {
        let pairs = self.closed.array_windows().rev();
        let flat = pairs.take_while(|[before, last]| {
            rise(before, last, None) <= 0 && last.end - before.end >= min_steps
        });
        flat.last().map(|[_, last]| last.end)
    }

    /// The quantities that must stop growing. Where shapes never repeat, tensors and the pool may
    /// grow with them, within the bound.
    fn quantities(&self) -> impl Iterator<Item = Quantity> {
        let follows_shapes = |measure: &Measure| {
            matches!(measure, Measure::BytesInUse | Measure::BuffersPooled | Measure::BytesPooled)
        };
        let measures = Measure::ALL.into_iter();
        measures
            .filter(move |each| self.repetition.is_some() || !follows_shapes(each))
            .map(Some)
            .chain([None])
    }

    /// The part of a rise that a cache or a pool on the way to its limit cannot account for.
    fn unexplained(&self, before: &Peaks, last: &Peaks, quantity: Quantity) -> i64 {
        let fills = |measure| self.repetition.is_none() && rise(before, last, Some(measure)) > 0;
        if fills(Measure::CacheEntries) {
            return 0;
        }
        let records = (last.peak[Measure::BuffersPooled] * self.ranks) as i64;
        let is_pool = quantity.is_none() && fills(Measure::BuffersPooled);
        rise(before, last, quantity) - if is_pool { records * BYTES_PER_POOL_RECORD } else { 0 }
    }

    fn persists(&self, quantity: Quantity) -> bool {
        let Some(windows) = self.closed.last_chunk::<{ PERSISTENT_WINDOWS + 1 }>() else {
            return false;
        };
        let rises: [Window; PERSISTENT_WINDOWS] = std::array::from_fn(|at| {
            let (before, last) = (&windows[at], &windows[at + 1]);
            Window { steps: last.end - before.end, rise: self.unexplained(before, last, quantity) }
        });
        let settled = self.repetition.map_or(0, |cycle| cycle.first_step + 2 * cycle.period);
        windows[0].end >= settled
            && windows[PERSISTENT_WINDOWS].end >= MIN_STEPS_FOR_LEAK
            && Rule::EXACT.judge(&rises) == Trend::Growing
    }

    /// What the closed windows show.
    pub fn assess(&self) -> Assessment {
        let Some([before, last]) = self.closed.last_chunk() else {
            return Assessment::Open("there are too few steps");
        };
        if let Some(quantity) = self.quantities().find(|&quantity| self.persists(quantity)) {
            let name = quantity.map_or("heap bytes", Measure::name);
            let rate = Figure(rise(before, last, quantity) as f64 / (last.end - before.end) as f64);
            let finding = Finding::new(Kind::Leak, format!("{name} grow by {rate} per step"));
            let note = format!("the growth has not slowed by step {}", last.end);
            return Assessment::Leaking(
                finding.note(note).about(quantity.map_or(name, Measure::topic)),
            );
        }
        if rise(before, last, Some(Measure::CacheEntries)) > 0 {
            return Assessment::Open("the cache is still filling");
        }
        if self.quantities().any(|quantity| rise(before, last, quantity) > 0) {
            return Assessment::Open("something grew over the last steps, but not steadily");
        }
        match (self.recurrence, self.repetition) {
            (Some((step, period)), _) if step + period <= before.end => {
                Assessment::Steady(SteadyState::Recurs { step, period })
            }
            (_, Some(cycle)) if last.end < PERIODS_AWAITED * cycle.period => {
                Assessment::Open("the state has not recurred yet")
            }
            _ => Assessment::Steady(SteadyState::LevelsOff { step: before.end }),
        }
    }
}

fn rise(before: &Peaks, last: &Peaks, quantity: Quantity) -> i64 {
    let peak = |window: &Peaks| match quantity {
        Some(measure) => window.peak[measure] as i64,
        None => window.heap_bytes.unwrap_or(0),
    };
    peak(last) - peak(before)
}
