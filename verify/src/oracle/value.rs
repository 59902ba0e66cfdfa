//! Tensors, parameters and optimizer state hold the model's values.

use shardcheck_model::{Evaluator, Instruction, Mesh, Mismatch, Subject};
use shardcheck_report::Kind;

use super::metadata::Assembled;
use crate::finding::{Finding, Judgement};

/// Compares a value with the model's. If it is accepted, the model continues from the target's
/// value, so that rounding errors do not add up.
pub fn check(model: &mut Evaluator, subject: &Subject, seen: Option<&Assembled>) -> Judgement {
    compare(Kind::Value, model, subject, seen)
}

pub(super) fn compare(
    kind: Kind,
    model: &mut Evaluator,
    subject: &Subject,
    seen: Option<&Assembled>,
) -> Judgement {
    let compared = model.compare(subject, seen.map(|seen| &seen.observed));
    compared.map_err(|mismatch| finding(kind, model.checker().mesh(), subject, seen, mismatch))
}

pub(super) fn finding(
    kind: Kind,
    mesh: &Mesh,
    subject: &Subject,
    seen: Option<&Assembled>,
    mismatch: Mismatch,
) -> Box<Finding> {
    let finding = match (&mismatch, seen) {
        (Mismatch::Value { index, .. } | Mismatch::Norm { index, .. }, Some(seen)) => {
            let holds = |&rank: &usize| {
                let region = seen.layout.region(mesh, &seen.observed.whole.shape, rank);
                region.iter().zip(index).all(|(range, position)| range.contains(position))
            };
            let (rank, ranks) = ((0..mesh.ranks()).find(holds).unwrap_or(0), mesh.ranks());
            let message = format!("{subject} differs from the model on rank {rank} of {ranks}");
            Finding::new(kind, message).note(&mismatch)
        }
        (Mismatch::Missing, _) => Finding::new(kind, format!("{subject} is missing")),
        (Mismatch::Unexpected, _) => Finding::new(kind, format!("{subject} should not exist")),
        _ => Finding::new(Kind::Metadata, format!("{subject} has the wrong shape or dtype"))
            .note(&mismatch),
    };
    finding.claiming(subject, Some(mismatch))
}

/// An `expect` statement holds for the target's value.
pub fn check_expectation(model: &Evaluator, instruction: &Instruction) -> Judgement {
    model.expect(instruction).map_err(|mismatch| {
        let kind = if matches!(mismatch, Mismatch::Metadata { .. }) {
            Kind::Metadata
        } else {
            Kind::Value
        };
        let message = format!("{} is not what the program expects", instruction.name("input"));
        Finding::new(kind, message)
            .note(mismatch)
            .note("the model agrees with the target, so look at the expectation first")
    })
}
