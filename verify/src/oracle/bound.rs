//! After every statement, each rank's census is within the model's bound.

use shardcheck_model::CensusBound;
use shardcheck_report::Kind;

use crate::contract::{Census, Measure, Reply};
use crate::finding::{Finding, Judgement};

/// The most that a rank may hold, given how full its cache is.
pub fn limits(bound: &CensusBound, census: &Census) -> Census {
    let tight = bound.given_cache_entries(census[Measure::CacheEntries]);
    Census::from_fn(|measure| match measure {
        Measure::Specs => tight.specs,
        Measure::SpecReferences => tight.spec_references,
        Measure::CacheEntries => bound.cache_entries,
        Measure::AutogradNodes => bound.autograd_nodes,
        Measure::BuffersInUse => bound.buffers_in_use,
        Measure::BytesInUse => bound.bytes_in_use,
        Measure::BuffersPooled => bound.buffers_pooled,
        Measure::BytesPooled => bound.bytes_pooled.unwrap_or(usize::MAX),
        Measure::Events | Measure::PendingCollectives => 0,
    })
}

pub fn check(bound: &CensusBound, replies: &[Reply]) -> Judgement {
    for (rank, Reply { census, .. }) in replies.iter().enumerate() {
        let limits = limits(bound, census);
        if let Some(measure) = Measure::ALL.into_iter().find(|&each| census[each] > limits[each]) {
            let (name, held, limit) = (measure.name(), census[measure], limits[measure]);
            let message = format!("rank {rank} holds more {name} than the program needs");
            return Err(Finding::new(Kind::Leak, message)
                .note(format!("{held} {name}, against a bound of {limit} after this statement"))
                .about(measure.topic()));
        }
    }
    check_counting(bound, replies)
}

/// Checks that the census counts at all. A count that is stuck at 0 is within any bound, and would
/// hide every leak.
fn check_counting(bound: &CensusBound, replies: &[Reply]) -> Judgement {
    let needed = [
        (Measure::Specs, bound.needs_spec),
        (Measure::SpecReferences, bound.needs_spec),
        (Measure::BuffersInUse, bound.needs_buffer),
        (Measure::BytesInUse, bound.needs_buffer),
    ];
    let is_zero = |measure: Measure| replies.iter().all(|reply| reply.census[measure] == 0);
    match needed.into_iter().find(|&(measure, is_needed)| is_needed && is_zero(measure)) {
        Some((measure, _)) => {
            let message =
                format!("no rank counts any {}, though a tensor is alive", measure.name());
            Err(Finding::new(Kind::Leak, message)
                .note("this census could not show a leak")
                .about(&format!("uncounted {}", measure.topic())))
        }
        None => Ok(()),
    }
}
