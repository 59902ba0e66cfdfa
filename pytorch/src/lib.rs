//! Checks PyTorch itself: whole programs through [`TorchTarget`], every op through [`ops`], and what a
//! new version changes through [`upgrade`]. [`reproducers`] drafts bug reports.

pub mod ops;
mod parallel;
pub mod reproducers;
mod target;
pub mod upgrade;

pub use target::{Torch, TorchTarget};
