//! Numbers with error bounds, which say how far off a correct target may be. `docs/model.md` derives the bounds.
//!
//! A *partial sum* is a tensor placed `Partial("sum")` or `Partial("avg")`: each rank holds a part of every
//! element, and the all-reduce is still to come.

mod allowances;
mod ball;
pub(crate) mod functions;
mod product;
mod rounding;
mod tensor;

pub use allowances::Allowances;
pub(crate) use ball::Ball;
pub(crate) use rounding::{FLOAT32_UNIT, Numerics, Rounding, SMALLEST_NORMAL, unit};
pub(crate) use tensor::Tensor;
