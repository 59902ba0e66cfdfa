//! Running out of memory ends the command with a message and a status, where Rust would abort.

use std::alloc::{GlobalAlloc, Layout};
use std::io::Write;

use shardcheck::Allocator;
use shardcheck::report::Status;

pub struct ExitingAllocator;

#[inline]
fn or_exit(block: *mut u8, bytes: usize) -> *mut u8 {
    if block.is_null() { exit(bytes) } else { block }
}

/// Exits without allocating, and without running a destructor that might.
#[cold]
fn exit(bytes: usize) -> ! {
    _ = writeln!(std::io::stderr(), "unchecked: out of memory: cannot allocate {bytes} bytes");
    signal_hook::low_level::exit(Status::Unchecked.exit_code().into())
}

// SAFETY: each call goes to `Allocator` with the caller's promises, and its result is unchanged.
unsafe impl GlobalAlloc for ExitingAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        or_exit(unsafe { Allocator.alloc(layout) }, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        or_exit(unsafe { Allocator.alloc_zeroed(layout) }, layout.size())
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { Allocator.dealloc(block, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: as above.
        or_exit(unsafe { Allocator.realloc(block, layout, new_size) }, new_size)
    }
}
