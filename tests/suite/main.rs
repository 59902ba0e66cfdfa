//! The verifier applied to the runtime.

mod cuda;
mod cli;
mod programs;

#[global_allocator]
static ALLOCATOR: shardcheck::Allocator = shardcheck::Allocator;
