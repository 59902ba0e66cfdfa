//! The library's front: it picks the target that the options name, and hands it to a judge.

#[cfg(test)]
mod canaries;
mod options;
mod search;
mod verifier;

pub use options::{Options, TargetKind};
pub use search::{Search, Searched};
pub use verifier::Verifier;
