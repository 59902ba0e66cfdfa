//! Finds leaks, wrong gradients and hangs in sharded training.

pub mod coverage;
pub mod generate;
pub mod shrink;
pub mod strategy;
