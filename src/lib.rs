//! Finds leaks, wrong gradients and hangs in sharded training.
//!
//! A [`Verifier`] runs a program on a target and on a single-device model, one statement at a time,
//! and hands what the ranks hold to the oracles. A [`Search`] does that for random programs, and
//! shrinks what it finds.
//!
//! ```
//! use shardcheck::{Fault, Kind, Options, Verifier};
//! use shardcheck_model::Program;
//!
//! let program = Program::parse("mesh(dp=2)\nx = tensor([1.0, 2.0, 6.0], at=[Shard(0)])\ny = mean(x)")?;
//! let mut options = Options::default();
//! assert!(Verifier::new(options.clone()).verify(&program).passed());
//!
//! options.fault = Some(Fault::MeanByLocalSize);
//! let outcome = Verifier::new(options).verify(&program);
//! assert_eq!(outcome.finding().map(|finding| finding.kind), Some(Kind::Value));
//! # Ok::<(), shardcheck_model::Diagnostic>(())
//! ```

#[cfg(not(unix))]
compile_error!("the verifier needs Unix; shardcheck-core and shardcheck-model do not");

mod arguments;
pub mod campaign;
pub mod coverage;
mod excerpt;
mod figures;
mod finding;
pub mod generate;
mod heap;
mod known;
mod leak;
mod memory;
mod options;
mod oracle;
mod outcome;
mod process;
mod python;
mod pytorch;
pub mod report;
mod runner;
mod runtime;
mod search;
pub mod shrink;
mod source;
pub mod strategy;
mod target;
mod verifier;
pub mod watch;

pub use finding::{Case, Finding, Kind};
pub use heap::{Allocator, HeapSite, Site, quiet_heap_profiler};
pub use known::Known;
pub use leak::{Held, LeakOutcome, Measured, Profiled};
pub use memory::{Account, Balance, PythonMemory, Rate, Trend};
pub use options::{Extras, Interrupt, Options, TargetKind};
pub use oracle::steady::{Growth, SteadyState};
pub use outcome::{Outcome, Verdict};
pub use pytorch::Repro;
pub use runner::bench::Timing;
pub use runner::timeline::{RankSeries, Series};
pub use search::{Search, Searched};
pub use shardcheck_core::Fault;
pub use source::{Source, SourceError};
pub use target::native::{Job, quiet_runtime_panics};
pub use target::torch::Torch;
pub use verifier::Verifier;
