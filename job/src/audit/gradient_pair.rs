//! One parameter's gradient in the job, paired with its gradient on the tape.

use super::joined::{JoinedStep, PerRank, Reference, Replica, error};
use super::records::{LocalShard, Parameter};
use super::sketch::Sketch;

pub struct Gradient<'a> {
    pub parameter: &'a PerRank<'a, Parameter>,
    /// The job's gradient before it was clipped.
    pub job: Vec<Replica>,
    /// The tape's gradient. [`Self::expect`] multiplies it by the factor that the job should have.
    pub right: Reference,
    /// The same, with the loss scale that the backward had.
    after_backward: Reference,
    /// The gradient that the optimizer was given in the previous step.
    pub previous: Option<Sketch>,
}

impl<'a> Gradient<'a> {
    /// `undoes_clip` divides the job's gradient by the factor that it was clipped with by hand.
    pub fn new(
        step: &JoinedStep,
        parameter: &'a PerRank<'a, Parameter>,
        undoes_clip: bool,
    ) -> Self {
        let job = parameter.gradients_with(|local| {
            let factor = if undoes_clip { local.hand_clip.recip() } else { 1.0 };
            let shard = local.unclipped()?;
            let (sketch, squares) = (shard.sketch * factor, shard.squares * factor * factor);
            Some(LocalShard { sketch, squares, ..shard.clone() })
        });
        let right = step.reference(parameter);
        Self { parameter, job, right, after_backward: right, previous: None }
    }

    pub fn name(&self) -> &'a str {
        self.parameter.name()
    }

    pub fn unscale(&mut self, loss_scale: f64) {
        self.right = self.right * loss_scale.recip();
    }

    pub fn expect(&mut self, factor: f64) {
        (self.right, self.after_backward) = (self.right * factor, self.after_backward * factor);
    }

    pub fn error(&self) -> f64 {
        error(&self.job, self.right.sketch)
    }

    /// Whether the job's gradient was right when the last backward ended.
    pub fn was_right(&self) -> bool {
        let job = self.parameter.gradients(|local| local.after_backward.as_ref());
        error(&job, self.after_backward.sketch) <= self.after_backward.tolerance
    }

    /// Whether every replica is this multiple of the right value.
    pub fn fits(&self, factor: f64) -> bool {
        error(&self.job, self.right.sketch * factor) <= factor.abs() * self.right.tolerance
    }

    /// Whether the tape's gradient is large enough to be told from rounding noise.
    pub fn is_significant(&self) -> bool {
        self.right.sketch.norm() > 2.0 * self.right.tolerance
    }

    pub fn factor(&self) -> f64 {
        self.job[0].sketch.factor(self.right.sketch)
    }

    /// Whether the job may have changed the gradient between its backward and its first clip or
    /// step. A master weight has no gradient yet when the backward ends.
    pub fn may_be_edited(&self) -> bool {
        self.parameter.any(|local| match (&local.after_backward, local.unclipped()) {
            (Some(before), Some(after)) => !before.sketch.is_same(after.sketch),
            (_, after) => after.is_some(),
        })
    }
}
