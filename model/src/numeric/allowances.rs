//! The points on which correct runtimes differ.

/// Behaviours that the model accepts only from a runtime that declares them. The default allows none.
///
/// A runtime lists these in its capabilities, and [`Evaluator::allow`](crate::Evaluator::allow) applies them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allowances {
    /// When the input equals a bound of `clamp`, the gradient may be either zero or passed through.
    pub either_slope_at_clamp_bound: bool,
    /// Each rank's part of a bfloat16 `vector_norm` may be rounded before the parts are combined.
    pub rounded_norm_parts: bool,
    /// The gradient of a bfloat16 `embedding` table, or of a `layer_norm`'s weight or bias, may be added up in
    /// bfloat16, one row of the input at a time.
    pub narrow_gradient_sums: bool,
}
