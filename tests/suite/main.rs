//! The verifier applied to the runtime.

mod campaign;
mod cli;
mod compare;
mod cuda;
mod desk;
mod economy;
mod exhaustive;
mod faults;
mod input;
mod programs;
mod pytorch;
mod random;
mod reports;
mod scripts;
mod unsayable;
mod watch;

#[global_allocator]
static ALLOCATOR: shardcheck::Allocator = shardcheck::Allocator;
