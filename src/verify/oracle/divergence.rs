//! Ranks take the same path: they meet in the same collectives, and refuse the same statements.

use crate::contract::{Exit, FailureKind, Reply};
use crate::finding::{Finding, Judgement, Kind};

/// A valid statement is not refused by only some ranks.
pub fn check_replies(replies: &[Reply]) -> Judgement {
    let accepted = replies.iter().position(|reply| reply.rejection.is_none());
    let refused = replies
        .iter()
        .enumerate()
        .find_map(|(rank, reply)| Some(rank).zip(reply.rejection.as_ref()));
    match (accepted, refused) {
        (Some(accepted), Some((refused, reason))) => {
            let message = format!("rank {refused} refused a statement that rank {accepted} ran");
            Err(Finding::new(Kind::Divergence, message).note(reason))
        }
        _ => Ok(()),
    }
}

/// No rank was left waiting.
pub fn check_exits(exits: &[Exit]) -> Judgement {
    if let Some((rank, failure)) = Exit::first(exits, &[FailureKind::Rejection]) {
        let message = format!("rank {rank} refused a statement while others waited for it");
        return Err(Finding::new(Kind::Divergence, message).note(&failure.message));
    }
    match Exit::first(exits, &[FailureKind::Divergence, FailureKind::Peer]) {
        Some((_, failure)) => {
            Err(Finding::new(Kind::Divergence, "the ranks' collectives differ")
                .note(&failure.message))
        }
        None => Ok(()),
    }
}
