//! The verifier applied to the runtime.

mod audit;
mod beyond_the_language;
mod campaign;
mod catalogue;
mod cli;
mod compare;
mod cuda;
mod economy;
mod exhaustive;
mod faults;
mod hangs;
mod input;
mod layers;
mod ops;
mod own_runtime;
mod programs;
mod pytorch;
mod random;
mod released;
mod reports;
mod scratch;
mod scripts;
mod watch;

#[global_allocator]
static ALLOCATOR: shardcheck::Allocator = shardcheck::Allocator;
