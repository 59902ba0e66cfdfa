//! The verifier applied to the runtime.

mod audit;
mod audit_records;
mod beyond_the_language;
mod campaign;
mod canaries;
mod catalogue;
mod cli;
mod compare;
mod cuda;
mod economy;
mod ending;
mod exhaustive;
mod false_passes;
mod faults;
mod hangs;
mod input;
mod like_nccl;
mod ops;
mod own_runtime;
mod programs;
mod python_meaning;
mod pytorch;
mod random;
mod released;
mod reports;
mod resume;
mod scratch;
mod scripts;
mod tasks;
mod user_files;
mod watch;

#[global_allocator]
static ALLOCATOR: shardcheck::Allocator = shardcheck::Allocator;
