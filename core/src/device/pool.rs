//! Owns every buffer of a rank, and keeps a limited number of freed ones for reuse.

use std::cell::{Cell, RefCell};
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use super::free_list::{Block, FreeList, size_class};
use super::{Address, Device};
use crate::fault::{Fault, Faults};
use crate::{Census, Error, Limits, Result};

#[derive(Default)]
struct State {
    free: FreeList,
    bytes_pooled: usize,
    buffers_in_use: usize,
    bytes_in_use: usize,
    peak_bytes_in_use: usize,
}

pub(crate) struct Pool {
    pub device: Rc<dyn Device>,
    pub faults: Faults,
    limits: Limits,
    state: RefCell<State>,
}

impl Pool {
    pub fn new(device: Rc<dyn Device>, limits: Limits, faults: Faults) -> Rc<Self> {
        Rc::new(Self { device, faults, limits, state: RefCell::default() })
    }

    fn take(&self, bytes: usize) -> Result<Block> {
        if bytes == 0 {
            return Ok(Block { address: Address(0), bytes });
        }
        let Some(bytes) = size_class(bytes) else { return Err(Error::OutOfMemory { bytes }) };
        let state = &mut *self.state.borrow_mut();
        let block = match state.free.take_newest(bytes) {
            Some(block) => {
                state.bytes_pooled -= bytes;
                block
            }
            None => Block { address: self.allocate(state, bytes)?, bytes },
        };
        state.buffers_in_use += 1;
        state.bytes_in_use += bytes;
        state.peak_bytes_in_use = state.peak_bytes_in_use.max(state.bytes_in_use);
        Ok(block)
    }

    #[inline(never)]
    fn allocate(&self, state: &mut State, bytes: usize) -> Result<Address> {
        if let Some(limit) = self.limits.memory_bytes {
            let room = limit.checked_sub(state.bytes_in_use.saturating_add(bytes));
            self.trim(state, usize::MAX, room.ok_or(Error::OutOfMemory { bytes })?);
        }
        self.device.allocate(bytes).or_else(|_| {
            self.trim(state, 0, 0);
            self.device.allocate(bytes)
        })
    }

    fn give_back(&self, block: Block) {
        if block.bytes == 0 {
            return;
        }
        let state = &mut *self.state.borrow_mut();
        state.buffers_in_use -= 1;
        state.bytes_in_use -= block.bytes;
        state.bytes_pooled += block.bytes;
        state.free.add(block);
        if !self.faults.has(Fault::UnboundedPool) {
            self.trim(state, self.limits.pool_buffers, self.limits.pool_bytes);
        }
    }

    fn trim(&self, state: &mut State, most_buffers: usize, most_bytes: usize) {
        while (state.free.len() > most_buffers || state.bytes_pooled > most_bytes)
            && let Some(block) = state.free.take_oldest()
        {
            state.bytes_pooled -= block.bytes;
            // SAFETY: the block came from this device, and no buffer refers to a pooled block.
            unsafe { self.device.free(block.address, block.bytes) };
        }
    }

    /// Frees every pooled buffer.
    pub fn clear(&self) {
        self.trim(&mut self.state.borrow_mut(), 0, 0);
    }

    pub fn count(&self, census: &mut Census) {
        let state = self.state.borrow();
        census.buffers_in_use = state.buffers_in_use;
        census.bytes_in_use = state.bytes_in_use;
        census.peak_bytes_in_use = state.peak_bytes_in_use;
        census.buffers_pooled = state.free.len();
        census.bytes_pooled = state.bytes_pooled;
        census.events = self.device.events();
    }

    pub fn fingerprint(&self, hasher: &mut impl Hasher) {
        self.state.borrow().free.sizes().for_each(|bytes| bytes.hash(hasher));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.clear();
    }
}

/// Device memory on loan from the pool. FSDP gives the memory back while views of it live on, and
/// takes new memory before they are read again.
pub(super) struct Buffer {
    pub pool: Rc<Pool>,
    pub bytes: usize,
    block: Cell<Option<Block>>,
}

impl Buffer {
    pub fn new(pool: &Rc<Pool>, bytes: usize) -> Result<Self> {
        Ok(Self { block: Cell::new(Some(pool.take(bytes)?)), pool: Rc::clone(pool), bytes })
    }

    #[inline]
    pub fn address(&self) -> Result<Address> {
        let released = || {
            let reason = "a gathered parameter, or a view of one, is used after FSDP released it";
            Error::invalid("fully_shard", reason)
        };
        self.block.get().map(|block| block.address).ok_or_else(released)
    }

    pub fn release(&self) {
        if let Some(block) = self.block.take() {
            self.pool.give_back(block);
        }
    }

    /// Backs a released buffer with memory of unspecified content.
    pub fn restore(&self) -> Result<()> {
        if self.block.get().is_none() {
            self.block.set(Some(self.pool.take(self.bytes)?));
        }
        Ok(())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.release();
    }
}
