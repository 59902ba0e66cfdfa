//! When a rank or an allocation fails, every other rank finishes or hears of it, and all is released.
//!
//! Nothing needs a timer: a target reports ranks that can never go on as diverged.

use super::teardown;
use crate::finding::{Finding, Judgement, Kind};
use crate::target::{Exit, FailureKind, Manner, Mishap};

pub fn check(mishap: Mishap, exits: &[Exit]) -> Judgement {
    use FailureKind::{Divergence, Error, OutOfMemory, Panic, Rejection};
    let (event, unexpected): (_, &[_]) = match mishap {
        Mishap::Memory { bytes } => (
            format!("buffers were limited to {bytes} bytes"),
            &[Panic, Error, Rejection, Divergence],
        ),
        // Those who wait for a rank that has left are told that they diverged.
        Mishap::Quit { rank, manner: Manner::Leave, .. } => {
            (format!("rank {rank} was made to leave"), &[Panic, Error, Rejection, OutOfMemory])
        }
        Mishap::Quit { rank, manner, .. } => {
            let verb = if manner == Manner::Panic { "panic" } else { "fail" };
            (
                format!("rank {rank} was made to {verb}"),
                &[Panic, Error, Rejection, OutOfMemory, Divergence],
            )
        }
    };
    if let Some((rank, failure)) = Exit::first(exits, unexpected) {
        let message = format!("rank {rank} failed in a way of its own after {event}");
        return Err(Finding::new(Kind::Crash, message)
            .note(&failure.message)
            .about("after failure"));
    }
    teardown::check(exits).map_err(|finding| finding.note(event))
}
