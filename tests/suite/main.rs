//! The verifier applied to the runtime.

mod beyond_the_language;
mod campaign;
mod cli;
mod compare;
mod cuda;
mod desk;
mod economy;
mod exhaustive;
mod faults;
mod input;
mod layers;
mod own_runtime;
mod programs;
mod pytorch;
mod random;
mod released;
mod reports;
mod scripts;

mod watch;

#[global_allocator]
static ALLOCATOR: shardcheck::Allocator = shardcheck::Allocator;
