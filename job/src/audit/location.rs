//! Finds where in the backward the job's gradients leave the tape's, and the lines that run there.

use shardcheck_report::SourceLine;

use super::joined::JoinedStep;
use super::results::GradientError;
use super::tape_records::{Activation, Lines, Tape};

/// The stretch of the backward in which the first wrong gradient of an activation arises.
pub struct Location<'a> {
    tape: &'a Tape,
    /// From the loss backwards. `agreement` is the last that is right, and `mistake` the first wrong.
    activations: &'a [Activation],
    agreement: Option<usize>,
    mistake: usize,
    convention: Convention,
}

/// The tape starts from every rank's loss, so its gradient of an activation differs from a job's by
/// a factor that depends on how the job treats an all-reduce in the backward.
#[derive(Clone, Copy)]
enum Convention {
    /// The backward of an all-reduce is an all-reduce.
    Adjoint,
    /// It is the identity, as in Megatron and DTensor. The number is that of the copies of the loss.
    Identity(f64),
}

impl Activation {
    fn tolerance(&self) -> f64 {
        4.0 * self.noise + self.amplitude
    }

    fn has_scale(&self, scale: f64) -> bool {
        let is_near = (self.scale / scale - 1.0).abs() <= 2.0 * self.noise + self.amplitude;
        is_near && self.error <= self.tolerance()
    }
}

impl Convention {
    fn scale(self, activation: &Activation) -> f64 {
        match self {
            Self::Adjoint => 1.0,
            Self::Identity(losses) => f64::from(activation.copies) / losses,
        }
    }

    /// Copies of an activation may each hold a part of its gradient, until a reduction adds them.
    fn allows(self, activation: &Activation) -> bool {
        let is_partial =
            matches!(self, Self::Identity(losses) if activation.has_scale(1.0 / losses));
        is_partial || activation.has_scale(self.scale(activation))
    }
}

fn conventions(step: &JoinedStep) -> [Convention; 2] {
    let copies = step.tapes.iter().filter_map(|(_, tape)| tape.loss_copies).max().unwrap_or(1);
    [Convention::Adjoint, Convention::Identity(copies.into())]
}

pub fn of<'a>(step: &JoinedStep<'a>) -> Option<Location<'a>> {
    let passes = step.tapes.iter().flat_map(|&(_, tape)| {
        tape.activations.iter().filter_map(move |list| within(tape, list, conventions(step)))
    });
    // Earlier stages of a pipeline only inherit a wrong gradient, and never agree with the tape.
    passes.max_by_key(|location| location.agreement.is_some())
}

fn within<'a>(
    tape: &'a Tape,
    activations: &'a [Activation],
    conventions: [Convention; 2],
) -> Option<Location<'a>> {
    let [first, second] = conventions.map(|convention| {
        Some((activations.iter().position(|a| !convention.allows(a))?, convention))
    });
    let (first, second) = (first?, second?);
    let (mistake, convention) = if first.0 > second.0 { first } else { second };
    // A mistake can make one convention look like the other, so the stretch covers both.
    let (earliest, strictest) = if first.0 > second.0 { second } else { first };
    let from = if mistake - earliest <= 8 { (earliest, strictest) } else { (mistake, convention) };
    let agreement = activations[..from.0].iter().rposition(|a| a.has_scale(from.1.scale(a)));
    Some(Location { tape, activations, agreement, mistake, convention })
}

impl<'a> Location<'a> {
    pub fn note(&self) -> String {
        let wrong = &self.activations[self.mistake].module;
        let Some(right) = self.agreement.map(|at| &self.activations[at].module) else {
            return format!("the gradient is already wrong when it reaches the output of {wrong}");
        };
        let shared = right.split('.').zip(wrong.split('.')).take_while(|(a, b)| a == b);
        let shared = shared.map(|(word, _)| word).collect::<Vec<_>>().join(".");
        let is_container = |name: &str| self.activations.iter().all(|each| each.module != name);
        let module = if is_container(&shared) { right } else { &shared };
        format!(
            "the backward goes wrong in {module}: the gradient is right at the output of {right}, \
             and wrong at the output of {wrong}"
        )
    }

    /// The lines in the stretch, those nearest to the first wrong gradient first.
    pub fn lines(&self, step: &JoinedStep<'a>) -> Vec<&'a SourceLine> {
        let stretch = &self.activations[self.agreement.map_or(0, |at| at + 1)..=self.mistake];
        let suspects = stretch.iter().rev().flat_map(|each| self.tape.at(&each.suspects));
        let mut lines: Vec<_> = suspects.collect();
        match self.agreement {
            Some(at) if lines.is_empty() => lines.extend(self.tape.at(&self.activations[at].lines)),
            Some(_) => {}
            None => {
                lines.extend(of_all(step, |tape| &tape.edits).chain(of_all(step, |t| &t.backward)))
            }
        }
        lines
    }

    /// Each module's error, in the order of the forward.
    pub fn errors(&self, step: u64) -> Vec<GradientError> {
        let error = |activation: &Activation| {
            let excess = activation.scale / self.convention.scale(activation) - 1.0;
            let excess = if self.convention.allows(activation) { 0.0 } else { excess };
            let least = if self.convention.allows(activation) { 0.0 } else { 1.01 };
            GradientError {
                name: activation.module.clone(),
                step,
                norm: 1.0,
                error: excess.hypot(activation.error).max(least * activation.tolerance()).min(1e6),
                tolerance: activation.tolerance().min(1e6),
            }
        };
        self.activations.iter().rev().map(error).collect()
    }
}

/// The lines that all ranks' tapes have in one field.
pub fn of_all<'a>(
    step: &JoinedStep<'a>,
    field: fn(&Tape) -> &Lines,
) -> impl Iterator<Item = &'a SourceLine> {
    step.tapes.iter().flat_map(move |&(_, tape)| tape.at(field(tape)))
}
