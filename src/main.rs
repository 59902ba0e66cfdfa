//! The `shardcheck` command.

mod allocator;

#[global_allocator]
static ALLOCATOR: allocator::ExitingAllocator = allocator::ExitingAllocator;

fn main() -> std::process::ExitCode {
    shardcheck::main()
}
