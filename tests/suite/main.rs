//! The verifier applied to the runtime.

mod cuda;
mod programs;

#[global_allocator]
static ALLOCATOR: shardcheck::Allocator = shardcheck::Allocator;
