//! The verifier applied to the runtime.

mod cli;
mod cuda;
mod exhaustive;
mod faults;
mod programs;
mod random;

#[global_allocator]
static ALLOCATOR: shardcheck::Allocator = shardcheck::Allocator;
