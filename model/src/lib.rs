//! The `.shard` language and what every program means.
//!
//! The crate is pure: no I/O, threads, `unsafe` or caches, and no code in common with the runtime
//! that it judges. Text becomes a [`Program`]; each [`Statement`] is bound, at a loop step, to an
//! [`Instruction`]; and a [`Checker`] follows the instructions without computing any value.
//!
//! ```
//! use shardcheck_model::{Checker, Program};
//!
//! let program = Program::parse("mesh(dp=2)\nx = randn([5, 3], at=[Shard(0)])\ny = sum(x, dim=0)")?;
//! let mut checker = Checker::new(&program.mesh);
//! for instruction in program.instructions(0) {
//!     checker.apply(&instruction?)?;
//! }
//! assert_eq!(checker.tensor("y").unwrap().shape, [3]);
//! # Ok::<(), shardcheck_model::Diagnostic>(())
//! ```

#![forbid(unsafe_code)]

mod bind;
mod check;
mod diagnostic;
mod instruction;
mod layer;
pub mod limits;
mod mesh;
mod ops;
mod period;
mod shape;
mod syntax;
mod types;
mod validate;

pub use bind::Step;
pub use check::{
    Checker, Entity, Fsdp, Net, NetId, Optimizer, OptimizerKind, Parameter, Role, TensorInfo,
};
pub use diagnostic::{Cause, Diagnostic, Position};
pub use instruction::{Instruction, Literal, Operand, Value};
pub use layer::{Layer, LayerKind, ParameterSpec};
pub use mesh::{Axis, Mesh, Placement, Reduction};
pub use ops::{Absent, Family, Kind, Op, OpSpec, Param};
pub use period::Repetition;
pub use syntax::{Argument, BinaryOp, Expr, Loop, Name, Program, RuntimeLimits, Statement};
pub use types::{DType, Number};
