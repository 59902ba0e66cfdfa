//! Finds leaks, wrong gradients and hangs in sharded training.
//!
//! A [`Verifier`] runs a program on a target and on a single-device model, one statement at a time,
//! and hands what the ranks hold to the oracles. A [`Search`] does that for random programs, and
//! shrinks what it finds. A target is one of those built in, or [your own](contract).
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

pub mod campaign;
mod cli;
mod native;
mod options;
pub mod report;
mod source;

pub use cli::{main, main_with_target};
pub use native::{Job, quiet_runtime_panics};
pub use options::{Options, TargetKind};
pub use shardcheck_core::Fault;
pub use shardcheck_model as model;
pub use shardcheck_pytorch::Torch;
pub use shardcheck_report::base::interrupt::Interrupt;
pub use shardcheck_report::growth::Measured;
pub use shardcheck_report::{Kind, Known, Repro};
pub use shardcheck_verify::finding::{Case, Finding, LeakOutcome, Outcome, Verdict};
pub use shardcheck_verify::heap::Allocator;
pub use shardcheck_verify::program::{generate, shrink, strategy};
pub use shardcheck_verify::{Extras, Search, Searched, Verifier, contract};
pub use source::{Source, SourceError};

/// Makes a doctest of every Rust block in the user docs.
#[cfg(doctest)]
mod docs {
    macro_rules! pages {
        ($($name:ident: $file:literal),* $(,)?) => {
            $(#[doc = include_str!(concat!("../docs/", $file))] mod $name {})*
        };
    }
    pages! {
        generator: "generator.md",
        multi_machine: "multi-machine.md",
        own_runtime: "own-runtime.md",
        runtime: "runtime.md",
    }
}
