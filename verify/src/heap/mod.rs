//! Measures the heap of the runtime, apart from the verifier's own.
//!
//! Ranks that run as coroutines share a thread, so all state here is per thread: jobs on other
//! threads do not disturb a measurement. Only what happens inside [`in_runtime`] is counted.

mod profile;
mod sites;
mod spare;
mod trim;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr::NonNull;

pub(crate) use profile::Profiler;
pub use profile::quiet_heap_profiler;
pub(crate) use sites::Profile;
pub use sites::Sources;
pub use spare::keeping_spare_blocks;
pub(crate) use trim::release_free_pages;

struct Meter {
    in_runtime: Cell<bool>,
    profiling: Cell<bool>,
    bytes: Cell<i64>,
    allocations: Cell<u64>,
}

thread_local! {
    // It has no destructor, so the allocator can reach it at any point of a thread's life.
    static METER: Meter = const {
        Meter { in_runtime: Cell::new(false), profiling: Cell::new(false), bytes: Cell::new(0), allocations: Cell::new(0) }
    };
}

/// The global allocator that the heap checks need. Without it, the heap is reported as not measured.
///
/// It is the system allocator with a byte count per thread. It goes through dhat only on a thread
/// that is being profiled, because dhat takes a global lock even when idle.
///
/// ```
/// # use shardcheck_verify::heap as shardcheck;
/// #[global_allocator]
/// static ALLOCATOR: shardcheck::Allocator = shardcheck::Allocator;
/// # fn main() {}
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Allocator;

/// Which allocator a request must go through.
#[derive(PartialEq)]
enum Route {
    System,
    /// The runtime's request while dhat is profiling.
    Profiled,
    /// The verifier's request while dhat is profiling. dhat must not count it, but must still see
    /// every block that is freed.
    Beside,
}

#[inline]
fn count(change_bytes: i64) -> Route {
    METER.with(|meter| {
        if meter.in_runtime.get() {
            meter.bytes.set(meter.bytes.get().wrapping_add(change_bytes));
            meter.allocations.set(meter.allocations.get() + u64::from(change_bytes > 0));
        }
        match (meter.profiling.get(), meter.in_runtime.get()) {
            (false, _) => Route::System,
            (true, true) => Route::Profiled,
            (true, false) => Route::Beside,
        }
    })
}

// SAFETY: every block comes from `System` and returns to it, with one layout throughout, however
// often it was a spare; `dhat::Alloc` only keeps books around the same calls, and ignores blocks
// that it has not seen.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on unchanged.
        unsafe {
            if count(layout.size() as i64) == Route::Profiled {
                return dhat::Alloc.alloc(layout);
            }
            spare::take(layout).map_or_else(|| System.alloc(layout), NonNull::as_ptr)
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on unchanged, and a spare has this layout.
        unsafe {
            if count(layout.size() as i64) == Route::Profiled {
                return dhat::Alloc.alloc_zeroed(layout);
            }
            let spare = spare::take(layout).inspect(|block| block.write_bytes(0, layout.size()));
            spare.map_or_else(|| System.alloc_zeroed(layout), NonNull::as_ptr)
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on unchanged.
        unsafe {
            match count(-(layout.size() as i64)) {
                Route::System => spare::keep(block, layout),
                Route::Profiled | Route::Beside => dhat::Alloc.dealloc(block, layout),
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller promises a live block of `layout`, and a `new_size` that is valid with
        // its alignment. The copy stays within both blocks.
        unsafe {
            let new_layout = Layout::from_size_align_unchecked(new_size, layout.align());
            let route = count(new_size as i64 - layout.size() as i64);
            let moved = match route {
                Route::System => match spare::take(new_layout) {
                    Some(spare) => spare.as_ptr(),
                    None => return System.realloc(block, layout, new_size),
                },
                Route::Profiled => return dhat::Alloc.realloc(block, layout, new_size),
                // dhat would adopt a block that it reallocates.
                Route::Beside => System.alloc(new_layout),
            };
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(new_size));
                if route == Route::System {
                    spare::keep(block, layout);
                } else {
                    dhat::Alloc.dealloc(block, layout);
                }
            }
            moved
        }
    }
}

/// Counts what `work` allocates and frees on this thread as the runtime's.
pub fn in_runtime<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            METER.with(|meter| meter.in_runtime.set(self.0));
        }
    }
    let _restore = Restore(METER.with(|meter| meter.in_runtime.replace(true)));
    work()
}

/// Whether this thread is inside [`in_runtime`].
pub fn is_in_runtime() -> bool {
    METER.with(|meter| meter.in_runtime.get())
}

/// The runtime's live bytes on this thread, from an arbitrary origin. While dhat is profiling,
/// the figure is dhat's.
pub fn runtime_bytes() -> i64 {
    METER.with(|meter| {
        if meter.profiling.get() {
            dhat::HeapStats::get().curr_bytes as i64
        } else {
            meter.bytes.get()
        }
    })
}

/// How often the runtime has allocated or grown a block on this thread.
pub(crate) fn runtime_allocations() -> u64 {
    METER.with(|meter| meter.allocations.get())
}

/// Whether [`Allocator`] is the global allocator.
pub fn is_measured() -> bool {
    in_runtime(|| {
        // The optimizer assumes that allocating changes no variable, unless it cannot see the call.
        let read: fn() -> i64 = std::hint::black_box(runtime_bytes);
        let before = read();
        let _probe = std::hint::black_box(Box::new(0u8));
        read() != before
    })
}
