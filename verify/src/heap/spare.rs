//! A per-thread free list of small blocks, which speeds up a search.
//!
//! A program allocates thousands of small blocks, and the one freed last is still in the
//! processor's cache. A block is reused only for exactly the layout that it was allocated with, so
//! neither the system allocator nor dhat can tell.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr::{NonNull, null_mut};

const MAX_BYTES: usize = 4 << 20;
/// Lists for alignments of 1 to 64, and sizes of fewer than `SIZES` [units](unit_shift).
const ALIGNMENTS: usize = 7;
const SIZES: usize = 1024;

/// The logarithm of the unit in which sizes are counted, given that of the alignment. The size of a
/// Rust type is a multiple of its alignment, but a tensor's buffer is aligned to more than that.
const fn unit_shift(alignment_shift: usize) -> usize {
    if alignment_shift > 4 { 2 } else { alignment_shift }
}

/// Each free block starts with the address of the next in its list.
struct Spares {
    lists: [[Cell<*mut u8>; SIZES]; ALIGNMENTS],
    /// How many more bytes may be kept. It is 0 outside [`keeping_spare_blocks`].
    room_bytes: Cell<usize>,
}

thread_local! {
    // It has no destructor, so the allocator can reach it at any point of a thread's life.
    static SPARES: Spares = const {
        Spares {
            lists: [const { [const { Cell::new(null_mut()) }; SIZES] }; ALIGNMENTS],
            room_bytes: Cell::new(0),
        }
    };
}

impl Spares {
    #[inline]
    fn list(&self, layout: Layout) -> Option<&Cell<*mut u8>> {
        let (alignment_shift, size) = (layout.align().trailing_zeros() as usize, layout.size());
        let shift = unit_shift(alignment_shift);
        let has_list = size >= size_of::<*mut u8>() && size & ((1 << shift) - 1) == 0;
        self.lists.get(alignment_shift)?.get(size >> shift).filter(|_| has_list)
    }
}

/// A block of the system's with this layout, if one is kept.
#[inline]
pub(super) fn take(layout: Layout) -> Option<NonNull<u8>> {
    SPARES.with(|spares| {
        let list = spares.list(layout)?;
        let block = NonNull::new(list.get())?;
        // SAFETY: `keep` wrote the address there, and nothing has used the block since.
        list.set(unsafe { block.cast::<*mut u8>().read_unaligned() });
        spares.room_bytes.set(spares.room_bytes.get() + layout.size());
        Some(block)
    })
}

/// Keeps the block, or frees it.
///
/// # Safety
/// As for `System.dealloc`.
#[inline]
pub(super) unsafe fn keep(block: *mut u8, layout: Layout) {
    SPARES.with(|spares| {
        let room_bytes = spares.room_bytes.get().checked_sub(layout.size());
        // SAFETY: the caller gives the block up, and one that has a list can hold an address.
        unsafe {
            let Some((list, room_bytes)) = spares.list(layout).zip(room_bytes) else {
                return System.dealloc(block, layout);
            };
            block.cast::<*mut u8>().write_unaligned(list.replace(block));
            spares.room_bytes.set(room_bytes);
        }
    });
}

/// Runs `work`, during which this thread keeps small freed blocks, and then frees them.
pub fn keeping_spare_blocks<T>(work: impl FnOnce() -> T) -> T {
    struct FreeAll;
    impl Drop for FreeAll {
        fn drop(&mut self) {
            let layouts = (0..ALIGNMENTS * SIZES).map(|at| {
                Layout::from_size_align((at % SIZES) << unit_shift(at / SIZES), 1 << (at / SIZES))
            });
            for layout in layouts.flatten() {
                while let Some(block) = take(layout) {
                    // SAFETY: it is the system's, of this layout, and in no list any more.
                    unsafe { System.dealloc(block.as_ptr(), layout) };
                }
            }
            SPARES.with(|spares| spares.room_bytes.set(0));
        }
    }
    let _free_all = FreeAll;
    SPARES.with(|spares| spares.room_bytes.set(MAX_BYTES));
    work()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keep_new(size: usize, align: usize) -> (*mut u8, Layout) {
        let layout = Layout::from_size_align(size, align).unwrap();
        // SAFETY: the size is not zero, and the block is not used afterwards.
        unsafe {
            let block = System.alloc(layout);
            keep(block, layout);
            (block, layout)
        }
    }

    #[test]
    fn a_block_returns_only_for_its_own_layout_and_only_while_blocks_are_kept() {
        let layout = keeping_spare_blocks(|| {
            let (block, layout) = keep_new(24, 8);
            for (size, align) in [(16, 8), (25, 8), (24, 4), (24, 16)] {
                assert_eq!(take(Layout::from_size_align(size, align).unwrap()), None);
            }
            assert_eq!(take(layout), NonNull::new(block));
            // SAFETY: it was just taken.
            unsafe { keep(block, layout) };
            assert_eq!(take(keep_new(4, 4).1), None);
            layout
        });
        assert_eq!((take(layout), take(keep_new(24, 8).1)), (None, None));
    }
}
