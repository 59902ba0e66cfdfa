//! Exactly the gradients that the model has exist, and hold its values.

use shardcheck_model::{Evaluator, Mesh, Mismatch, Subject};
use shardcheck_report::Kind;

use super::metadata::Assembled;
use super::value;
use crate::finding::{Finding, Judgement};

pub fn covers(subject: &Subject) -> bool {
    matches!(
        subject,
        Subject::LeafGradient(_) | Subject::ParameterGradient { .. } | Subject::PartGradient(_)
    )
}

/// The finding for a wrong activation inside a net, or its wrong gradient.
pub fn of_part(
    mesh: &Mesh,
    subject: &Subject,
    seen: Option<&Assembled>,
    mismatch: Mismatch,
) -> Box<Finding> {
    if covers(subject) {
        value::finding(Kind::Gradient, mesh, subject, seen, mismatch).about("activation")
    } else {
        value::finding(Kind::Value, mesh, subject, seen, mismatch)
    }
}

pub fn check(model: &mut Evaluator, subject: &Subject, seen: Option<&Assembled>) -> Judgement {
    // Nearly all wrong gradients show at a `backward`, so naming the cause after the op would put
    // them all in one group.
    let topic = match (subject, seen) {
        (Subject::LeafGradient(_), Some(_)) => "leaf",
        (Subject::LeafGradient(_), None) => "leaf missing",
        (_, Some(_)) => "parameter",
        (_, None) => "parameter missing",
    };
    value::compare(Kind::Gradient, model, subject, seen).map_err(|finding| finding.about(topic))
}
