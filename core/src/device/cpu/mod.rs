//! The host as a device. Kernels run at once on the calling thread, so it has no streams, and events are only counted.

mod adamw;
mod elements;
mod generate;
mod map;
mod math;
mod matmul;
mod reduce;
mod rows;
mod table;

use std::alloc::Layout;
use std::cell::Cell;

use super::kernel::Kernel;
use super::{Address, Device, Event, Events, Stream};
use crate::fault::Faults;
use crate::{Error, Result};

const ALIGNMENT: usize = 64;

pub(crate) struct Cpu {
    /// The widest instruction set of this processor, chosen at run time.
    arch: pulp::Arch,
    index_out_of_range: Cell<bool>,
    events: Events,
    faults: Faults,
}

impl Cpu {
    pub fn new(faults: Faults) -> Self {
        Self {
            arch: pulp::Arch::new(),
            index_out_of_range: Cell::new(false),
            events: Events::default(),
            faults,
        }
    }
}

fn pointer<T>(address: Address) -> *mut T {
    std::ptr::with_exposed_provenance_mut(address.0 as usize)
}

/// # Safety
/// `len` elements at `address` lie in a live allocation that nothing writes during `'a`.
pub(crate) unsafe fn slice<'a, T>(address: Address, len: usize) -> &'a [T] {
    // SAFETY: the caller upholds the safety contract. An empty buffer's address is null, so it is
    // not used.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(pointer(address), len) } }
}

/// # Safety
/// `len` elements at `address` lie in a live allocation that nothing else uses during `'a`.
pub(crate) unsafe fn slice_mut<'a, T>(address: Address, len: usize) -> &'a mut [T] {
    if len == 0 {
        return &mut [];
    }
    // SAFETY: the caller upholds this function's safety contract.
    unsafe { std::slice::from_raw_parts_mut(pointer(address), len) }
}

impl Device for Cpu {
    fn allocate(&self, bytes: usize) -> Result<Address> {
        let layout = Layout::from_size_align(bytes, ALIGNMENT).ok().filter(|_| bytes > 0);
        // SAFETY: the size is not zero. Zeroing makes every later read one of initialized memory.
        let memory = layout.map(|layout| unsafe { std::alloc::alloc_zeroed(layout) });
        match memory.filter(|memory| !memory.is_null()) {
            Some(memory) => Ok(Address(memory.expose_provenance() as u64)),
            None => Err(Error::OutOfMemory { bytes }),
        }
    }

    unsafe fn free(&self, address: Address, bytes: usize) {
        // SAFETY: `allocate` made this allocation with this layout, which it found valid.
        unsafe {
            let layout = Layout::from_size_align_unchecked(bytes, ALIGNMENT);
            std::alloc::dealloc(pointer(address), layout);
        }
    }

    unsafe fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the caller upholds the safety contract; device memory is never lent to the host
        // as a slice.
        unsafe { slice_mut(to, from.len()) }.copy_from_slice(from);
        Ok(())
    }

    unsafe fn download(&self, from: Address, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller upholds the safety contract; no kernel runs meanwhile.
        to.copy_from_slice(unsafe { slice(from, to.len()) });
        if self.index_out_of_range.take() { Err(Error::IndexOutOfRange) } else { Ok(()) }
    }

    unsafe fn launch(&self, _: Stream, kernel: &Kernel<'_>) -> Result<()> {
        let flag = &self.index_out_of_range;
        // SAFETY: each kernel needs just what the caller guarantees.
        unsafe {
            match kernel {
                Kernel::Map(map) => map::run(self.arch, map, self.faults),
                Kernel::Reduce(fold, lanes) => reduce::fold(self.arch, *fold, lanes, self.faults),
                Kernel::Cumsum(lanes) => reduce::cumsum(lanes),
                Kernel::Matmul(product) => matmul::run(self.arch, product, self.faults),
                Kernel::Rows(rows) => rows::run(self.arch, rows, self.faults),
                Kernel::Lookup(table) => table::lookup(table, flag),
                Kernel::ScatterAdd(table) => table::scatter_add(table, flag),
                Kernel::Generate(generate) => generate::run(generate),
                Kernel::AdamW(settings, items) => adamw::run(self.arch, settings, items),
            }
        }
        Ok(())
    }

    fn scratch_bytes(&self, kernel: &Kernel<'_>) -> usize {
        match kernel {
            Kernel::Matmul(product) => matmul::scratch_bytes(product),
            Kernel::Rows(rows) => rows::scratch_bytes(rows),
            _ => 0,
        }
    }

    fn scores_per_tile(&self) -> usize {
        // This many scores, with their gradients, stay in the L2 cache.
        1 << 16
    }

    fn record(&self, _: Stream) -> Result<Event> {
        Ok(self.events.make(None))
    }

    fn wait(&self, _: Stream, _: &Event) -> Result<()> {
        Ok(())
    }

    fn events(&self) -> usize {
        self.events.live()
    }
}
