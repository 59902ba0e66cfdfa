//! The `shardcheck` command.

mod cli;

#[global_allocator]
static ALLOCATOR: shardcheck::Allocator = shardcheck::Allocator;

fn main() -> std::process::ExitCode {
    cli::main()
}
