//! Numbers that know how far a correct target may be from them. `docs/model.md` derives the bounds.

mod allowances;
mod ball;
pub(crate) mod functions;
mod machine;
mod product;
mod tensor;

pub use allowances::Allowances;
pub(crate) use ball::Ball;
pub(crate) use machine::{FLOAT32_UNIT, Machine, SMALLEST_NORMAL, unit};
pub(crate) use tensor::Tensor;
