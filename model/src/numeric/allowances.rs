//! The points on which correct runtimes differ.

/// What a runtime may do that the model otherwise refuses. The default allows nothing.
///
/// A runtime states its own, and [`Evaluator::allow`](crate::Evaluator::allow) applies them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allowances {
    /// Exactly at a bound of `clamp`, the gradient may be blocked as well as passed.
    pub either_slope_at_clamp_bound: bool,
    /// Each rank's part of a bfloat16 `vector_norm` may be rounded before the parts are combined.
    pub rounded_norm_parts: bool,
}
