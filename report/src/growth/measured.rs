//! The memory figures of a measured loop, as reports store them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Account, PythonMemory, Rate, Trend, visible_period};
use crate::base::figures::Figure;

/// What a loop held and how that grew. Counts are those of the rank that holds the most.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measured {
    /// The steps that ran: more than the loop's count if it was too short to tell, and fewer if a
    /// leak was plain.
    pub steps: u64,
    /// Why the loop is bounded, if it is.
    pub steady_state: Option<SteadyState>,
    /// A leak that strikes less often than once in this many steps would not have shown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub visible_period: Option<u64>,
    /// The growth over the second half of the run.
    pub growth_per_step: Option<Growth>,
    /// Live specs after the last step.
    pub specs: Held,
    /// References to them.
    pub spec_references: Held,
    /// Entries of the propagation cache.
    pub cache_entries: Held,
    /// The growth of the heap as dhat saw it.
    pub profiled: Option<Profiled>,
    /// The lines of the runtime whose allocations grew, largest first.
    pub sites: Vec<Site>,
    /// The model's bound on each resource count after the first step, assuming a full cache.
    pub bounds: BTreeMap<String, usize>,
    /// The heap allocations of all ranks, over the second half of the run.
    pub allocations_per_step: Option<f64>,
    /// The sizes of the busiest rank's collectives, over the second half of the run.
    pub collective_bytes_per_step: Option<f64>,
    /// The peak of the profiled heap, with the buffers that lie in it. It needs a profile's file.
    pub peak_heap_bytes: Option<u64>,
    /// All sites of that profile, the largest at the peak first.
    pub heap_sites: Vec<HeapSite>,
    /// The counts over the steps.
    pub series: Series,
    /// The memory of a PyTorch process. Such a process has no bounds, and none of the figures from
    /// dhat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub python: Option<PythonMemory>,
}

/// A count and its bound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    /// The count.
    pub live: usize,
    /// The most that the model allows.
    pub bound: usize,
}

/// A window of steps under dhat.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profiled {
    /// The steps that had run at its start.
    pub from_step: u64,
    /// The steps that had run at its end.
    pub to_step: u64,
    /// The growth of the heap over it, without tensor buffers.
    pub heap_bytes_per_step: f64,
}

/// How fast each count's peak rose over the last window, on the rank where it is largest. A peak
/// that fell gives 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Growth {
    /// Live specs.
    pub specs: f64,
    /// References to them.
    pub spec_references: f64,
    /// The heap of all ranks, without tensor buffers. `None` if it was not measured.
    pub heap_bytes: Option<f64>,
    /// Autograd nodes.
    pub autograd_nodes: f64,
    /// Buffers that tensors hold.
    pub buffers_in_use: f64,
    /// Entries of the propagation cache.
    pub cache_entries: f64,
}

/// Why a loop is bounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum SteadyState {
    /// The runtime's bookkeeping returned to an earlier state, and so will keep returning to it.
    Recurs {
        /// The steps after which it first had that state.
        step: u64,
        /// The steps between returns.
        period: u64,
    },
    /// No state was seen twice, but no count rose over the last half of the run.
    LevelsOff {
        /// The steps after which nothing rose.
        step: u64,
    },
}

impl Measured {
    /// The notes of a Python process's leak: what grows, what holds it, and where it is allocated.
    /// The functions that allocate it go into the finding's key.
    pub fn describe_growth(&self, key: &mut crate::Key) -> Vec<String> {
        const MOST_NAMED: usize = 5;
        let Some(memory) = &self.python else { return Vec::new() };
        key.evidence = self.sites.iter().map(Site::to_string).chain(memory.remarks()).collect();
        let mut notes =
            Vec::from_iter(memory.growth_phrase().map(|growth| format!("per step: {growth}")));
        let (sites, mut remarks) = (self.sites.iter().take(MOST_NAMED), memory.remarks());
        notes.extend(remarks.drain(..memory.holders.len()));
        notes.extend(sites.map(Site::to_string).chain(remarks));
        notes
    }

    /// The container or the allocation site that accounts for the most bytes, for a finding's
    /// headline.
    pub fn largest_cause(&self) -> Option<Suspect<'_>> {
        const LEAST_SHARE: f64 = 0.1;
        let memory = self.python.as_ref()?;
        // A kept tensor may keep a graph, which neither its holder nor its site is charged with.
        let total =
            self.growth_per_step?.heap_bytes.filter(|_| memory.rate(Account::Tensors) == 0.0);
        let least = LEAST_SHARE * total.unwrap_or(0.0);
        let holder = memory
            .holders
            .first()
            .filter(|holder| holder.bytes_per_step.is_none_or(|bytes| bytes >= least));
        let site = self.sites.first().filter(|site| site.bytes_per_step >= least);
        // Prefer the container: it is what the user must change, while a site only made its items.
        let outweighs = |holder: &&Rate| {
            site.zip(holder.bytes_per_step)
                .is_none_or(|(site, held)| 2.0 * held >= site.bytes_per_step)
        };
        holder.filter(outweighs).map(Suspect::Holder).or(site.map(Suspect::Site))
    }
}

impl PythonMemory {
    /// Converts the accounts to the figures of a loop. `heap_bytes` is the growth per step.
    pub fn measured(self, heap_bytes: f64) -> Measured {
        let held = |account| {
            let last = self.balance(account).and_then(|balance| balance.values.last());
            Held { live: last.map_or(0, |&live| live.max(0) as usize), bound: 0 }
        };
        let growth = Growth {
            specs: self.rate(Account::Specs),
            spec_references: self.rate(Account::SpecReferences),
            heap_bytes: Some(heap_bytes),
            ..Growth::default()
        };
        let has_trend = self.accounts.iter().any(|balance| balance.trend != Trend::Unknown);
        Measured {
            steps: self.steps.last().copied().unwrap_or(0),
            growth_per_step: has_trend.then_some(growth),
            specs: held(Account::Specs),
            spec_references: held(Account::SpecReferences),
            visible_period: visible_period(&self.steps),
            python: Some(self),
            ..Measured::default()
        }
    }
}

/// The likeliest source of a leak. It displays as the end of a headline.
#[derive(Clone, Copy, PartialEq)]
pub enum Suspect<'a> {
    /// A container that keeps growing.
    Holder(&'a Rate),
    /// A line whose allocations keep growing.
    Site(&'a Site),
}

impl fmt::Display for Suspect<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Holder(holder) => write!(f, "it is held by {}", holder.name),
            Self::Site(Site { location, function, callers, .. }) => {
                write!(f, "most is allocated at {location}")?;
                function.iter().try_for_each(|function| write!(f, " in {function}()"))?;
                callers.iter().try_for_each(|caller| write!(f, ", called from {caller}"))
            }
        }
    }
}

impl Growth {
    /// All rates in the order of the fields, with 0 for a heap that was not measured.
    pub fn rates(&self) -> [f64; 6] {
        let Self { specs, spec_references, autograd_nodes, buffers_in_use, .. } = *self;
        let heap = self.heap_bytes.unwrap_or(0.0);
        [specs, spec_references, heap, autograd_nodes, buffers_in_use, self.cache_entries]
    }

    /// Whether anything grows.
    pub fn is_any(&self) -> bool {
        self.rates().iter().any(|&rate| rate > 0.0)
    }
}

impl fmt::Display for Growth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = [
            (self.specs, "spec", "specs"),
            (self.spec_references, "reference", "references"),
            (self.autograd_nodes, "autograd node", "autograd nodes"),
            (self.buffers_in_use, "buffer", "buffers"),
            (self.cache_entries, "cache entry", "cache entries"),
            (self.heap_bytes.unwrap_or(0.0), "heap byte", "heap bytes"),
        ];
        let growing = counts.into_iter().filter(|(rate, ..)| *rate != 0.0);
        let named = growing.map(|(rate, one, many)| {
            format!("{} {}", Figure(rate), if rate == 1.0 { one } else { many })
        });
        let named: Vec<_> = named.collect();
        f.write_str(&if named.is_empty() { "none".to_owned() } else { named.join(", ") })?;
        f.write_str(if self.heap_bytes.is_none() { ", heap not measured" } else { "" })
    }
}

impl fmt::Display for SteadyState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Recurs { step, period } => {
                write!(f, "recurs from step {step} with period {period}")
            }
            Self::LevelsOff { step } => write!(f, "levels off by step {step}"),
        }
    }
}

/// Samples of a loop, taken while the ranks are idle between steps. All lists have the same length.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Series {
    /// The steps that had run.
    pub steps: Vec<u64>,
    /// The heap of all ranks beyond what it was after the first step, without tensor buffers. It is
    /// empty if the heap was not measured.
    pub heap_bytes: Vec<i64>,
    /// The heap allocations of all ranks in the sampled step. It is empty when `heap_bytes` is.
    pub allocations: Vec<u64>,
    /// What each rank held.
    pub ranks: Vec<RankSeries>,
}

/// One rank's part of a [`Series`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankSeries {
    /// Live specs.
    pub specs: Vec<usize>,
    /// References to them.
    pub spec_references: Vec<usize>,
    /// The model's bound on both.
    pub bound: Vec<usize>,
    /// The bytes of the device's buffers, in use or pooled.
    pub device_bytes: Vec<usize>,
}

/// A line of the runtime whose allocations grew.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Site {
    /// The line, as `core/src/file.rs:12`.
    pub location: String,
    /// The lines of the runtime that called it, innermost first.
    pub callers: Vec<String>,
    /// The Python function around the line.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub function: Option<String>,
    /// The growth of its live bytes per step.
    pub bytes_per_step: f64,
}

/// A line of the runtime that allocates. A tensor's buffer counts for the line that asked for it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeapSite {
    /// The line, as `core/src/file.rs:12`.
    pub location: String,
    /// The function around it.
    pub function: String,
    /// Its live bytes when the whole heap was at its peak.
    pub peak_bytes: u64,
    /// Its allocations over the whole profile.
    pub allocations: u64,
    /// Those bytes by the features of the runtime that the call came through, such as FSDP.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub peak_bytes_by_callers: BTreeMap<String, u64>,
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = Figure(self.bytes_per_step);
        write!(f, "{bytes} bytes per step allocated at {}", self.location)?;
        self.function.iter().try_for_each(|function| write!(f, " in {function}()"))?;
        self.callers.iter().try_for_each(|caller| write!(f, "\n      called from {caller}"))
    }
}
