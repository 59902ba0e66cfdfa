//! The `.shard` language and what every program means.
//!
//! This crate is the reference that a *target*, the runtime under test, is compared with. It is pure: no I/O,
//! threads, `unsafe` or caches, and no code in common with any target.
//!
//! Text is parsed into a [`Program`]. Each [`Statement`] is bound, at a loop step, to an [`Instruction`]. A
//! [`Checker`] infers the instructions' shapes and dtypes, and an [`Evaluator`] computes their values.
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
mod census;
mod check;
mod cost;
mod dense;
mod diagnostic;
mod eval;
mod instruction;
mod layer;
mod layout;
pub mod limits;
mod meaning;
mod mesh;
mod numeric;
mod ops;
mod period;
mod random;
mod shape;
mod syntax;
mod traffic;
mod types;
mod validate;

pub use bind::Step;
pub use census::CensusBound;
pub use check::{
    Checker, Entity, Fsdp, Net, NetId, Optimizer, OptimizerKind, Parameter, Role, TensorInfo,
};
pub use dense::Dense;
pub use diagnostic::{Cause, Diagnostic, Position};
pub use eval::{Counts, Evaluator, Mismatch, Part, Subject};
pub use instruction::{Instruction, Literal, Operand, Value};
pub use layer::{Layer, LayerKind, ParameterSpec};
pub use layout::{Layout, LayoutError, Observed};
pub use mesh::{Axis, Mesh, Placement, Reduction};
pub use numeric::Allowances;
pub use ops::infer::rearrange::Slice;
pub use ops::{Absent, Family, Kind, Op, OpSpec, Param};
pub use period::Repetition;
pub use random::LocalData;
pub use syntax::{
    Argument, BinaryOp, Expr, Loop, Name, Program, RuntimeLimits, SourceMap, Spelling, Statement,
};
pub use traffic::{Collective, CollectiveKind};
pub use types::{DType, Number};
