//! A runtime of your own under the verifier: float32 tensors of `ndarray`, sharded over one axis.
//!
//! `cargo run --example ndarray_runtime -- check` checks it. With `MISTAKE=mean` it computes a wrong
//! mean, and with `MISTAKE=leak` it leaks a spec for each scalar operand.

mod autograd;
mod sharded;
mod target;

use std::process::ExitCode;

use target::{Mistake, Ndarray};

#[global_allocator]
static ALLOCATOR: shardcheck::Allocator = shardcheck::Allocator;

fn main() -> ExitCode {
    let mistake = match std::env::var("MISTAKE").as_deref() {
        Err(_) | Ok("") => None,
        Ok("mean") => Some(Mistake::Mean),
        Ok("leak") => Some(Mistake::Leak),
        Ok(other) => {
            eprintln!("MISTAKE is `mean` or `leak`, not `{other}`");
            return ExitCode::from(2);
        }
    };
    shardcheck::main_with_target(Ndarray { mistake })
}
