//! What a loop held, and how that grew.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Growth, HeapSite, PythonMemory, Series, Site, SteadyState, Verdict};

/// The answer of [`Verifier::leak`](crate::Verifier::leak).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LeakOutcome {
    /// A pass means that the loop is bounded.
    pub verdict: Verdict,
    /// The figures behind it.
    pub measured: Measured,
}

/// What a loop held and how that grew. Counts are those of the rank that holds the most.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Measured {
    /// The steps that ran: more than the loop's count if it was too short to tell, and fewer if a
    /// leak was plain.
    pub steps: u64,
    /// Why the loop is bounded, if it is.
    pub steady_state: Option<SteadyState>,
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
    /// The model's bound on each count of the census after the first step, if the cache were full.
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
    /// What a process of PyTorch held. It has no bounds, and none of the figures from dhat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub python: Option<PythonMemory>,
}

/// A count and its bound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Held {
    /// The count.
    pub live: usize,
    /// The most that the model allows.
    pub bound: usize,
}

/// A window of steps under dhat.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Profiled {
    /// The steps before it.
    pub from_step: u64,
    /// The steps at its end.
    pub to_step: u64,
    /// The growth of the heap over it, without tensor buffers.
    pub heap_bytes_per_step: f64,
}
