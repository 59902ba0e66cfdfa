//! Device memory on the host, which knows who last touched each allocation. It bypasses the global
//! allocator, so that a heap profiler sees it no more than it sees a GPU's.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::BTreeMap;
use std::ops::Range;

use super::Checked;
use super::order::{Clock, Moment};
use crate::device::Address;
use crate::device::cuda::driver::Region;

/// As `cuMemAllocAsync` gives. As many bytes follow each allocation, so that an access just past its
/// end does not land in the next.
const ALIGNMENT: usize = 256;
const CAPACITY_BYTES: usize = 4 << 30;
/// Fresh memory reads as NaN or -1, not as the zero that would hide a missing write.
const POISON: u8 = 0xff;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

struct Allocation {
    bytes: usize,
    written: Moment,
    /// The last read of each stream since then.
    reads: Vec<Moment>,
}

fn layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes + ALIGNMENT, ALIGNMENT).expect("the capacity is small")
}

pub(super) fn pointer<T>(address: Address) -> *mut T {
    std::ptr::with_exposed_provenance_mut(address.0 as usize)
}

#[derive(Default)]
pub(super) struct Memory {
    allocations: BTreeMap<u64, Allocation>,
    used_bytes: usize,
}

impl Memory {
    /// Allocating counts as a write, since no stream may use the memory before that point.
    pub fn allocate(&mut self, bytes: usize, clock: &Clock) -> Option<Address> {
        if bytes > CAPACITY_BYTES - self.used_bytes {
            return None;
        }
        // SAFETY: the layout's size is not zero, and covers the bytes written.
        let start = unsafe {
            let start = std::ptr::NonNull::new(System.alloc(layout(bytes)))?;
            start.write_bytes(POISON, bytes);
            start.as_ptr().expose_provenance() as u64
        };
        self.allocations.insert(start, Allocation { bytes, written: clock.now(), reads: vec![] });
        self.used_bytes += bytes;
        Some(Address(start))
    }

    /// Freeing counts as a write, since the memory's next owner will make one.
    pub fn free(&mut self, address: Address, clock: &Clock) -> Checked<()> {
        let bytes = self.allocations.get(&address.0).ok_or("it is no allocation")?.bytes;
        let order = self.touch((address, bytes), Access::Write, clock);
        self.allocations.remove(&address.0);
        self.used_bytes -= bytes;
        // SAFETY: `allocate` made it with this layout, and no later access is admitted.
        unsafe { System.dealloc(pointer(address), layout(bytes)) };
        order.map(drop)
    }

    /// Checks that `region` lies in one allocation, which it returns, and that a GPU could not
    /// reorder this access with an earlier one to any part of that allocation.
    pub fn touch(&mut self, region: Region, access: Access, clock: &Clock) -> Checked<Range<u64>> {
        let (Address(first), bytes) = region;
        if bytes == 0 {
            return Ok(0..0);
        }
        let before = self.allocations.range_mut(..=first).next_back();
        let (&start, allocation) = before
            .filter(|(start, of)| (first - **start).saturating_add(bytes as u64) <= of.bytes as u64)
            .ok_or_else(|| format!("{bytes} bytes at {first:#x} are out of bounds"))?;
        let unordered = |problem: &str, earlier: &str, moment: Moment| {
            let (bytes, other) = (allocation.bytes, super::stream_name(moment.stream));
            format!("{problem}: no event orders it after {other} {earlier} these {bytes} bytes")
        };
        if !clock.known.includes(allocation.written) {
            return Err(unordered("use before ready", "wrote", allocation.written));
        }
        let now = clock.now();
        if access == Access::Read {
            allocation.reads.retain(|read| read.stream != now.stream);
            allocation.reads.push(now);
        } else if let Some(&read) = allocation.reads.iter().find(|r| !clock.known.includes(**r)) {
            return Err(unordered("reuse before done", "read", read));
        } else {
            allocation.reads.clear();
            allocation.written = now;
        }
        Ok(start..start + allocation.bytes as u64)
    }
}
