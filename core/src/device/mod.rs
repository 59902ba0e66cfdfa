//! Buffers and kernels behind one trait.
//!
//! Work is queued on streams, and the host sees device memory only through [`Device::download`].
//! Everything runs on [`Stream::Compute`] except collectives, which may run beside it. Whoever
//! starts a collective keeps its buffers until the compute stream has waited for it, so the pool
//! can hand a freed buffer straight to the next kernel.

mod array;
mod attention;
mod compute;
pub(crate) mod cpu;
pub(crate) mod cuda;
mod free_list;
pub(crate) mod kernel;
mod pool;
mod product;
mod rows;

use std::any::Any;
use std::sync::Arc;

pub(crate) use array::{Array, WeakArray};
pub(crate) use attention::Attention;
pub(crate) use compute::Input;
pub(crate) use pool::Pool;

use crate::Result;
use kernel::Kernel;

/// The most dimensions of an array. Tensors have one less, which leaves room to split one by rank.
pub(crate) const MAX_DIMS: usize = 6;

/// One size, offset or index per dimension.
pub(crate) type Dims = tinyvec::ArrayVec<[usize; MAX_DIMS]>;

/// `sizes`, followed by `padding`. Every op copies several shapes, and a copy of a fixed length
/// needs neither a loop nor a call.
#[inline]
fn padded(sizes: &[usize], padding: usize) -> [usize; MAX_DIMS] {
    assert!(sizes.len() <= MAX_DIMS);
    std::array::from_fn(|dim| sizes.get(dim).copied().unwrap_or(padding))
}

/// A copy of `sizes`.
#[inline]
pub(crate) fn to_dims(sizes: &[usize]) -> Dims {
    Dims::from_array_len(padded(sizes, 0), sizes.len())
}

/// A byte address in device memory. Zero for an empty buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Address(pub u64);

impl Address {
    pub fn offset(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

/// A queue of device work. Work on one stream runs in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    Compute,
    /// FSDP's all-gathers.
    Gather,
    /// FSDP's gradient reductions.
    Reduce,
}

/// A point in a stream, which any rank of the process may wait for.
#[derive(Clone, Default)]
pub(crate) struct Event {
    /// The driver's event. `None` on the CPU, where work is done by the time it is queued.
    pub point: Option<Arc<dyn Any + Send + Sync>>,
    _counted: Option<Arc<()>>,
}

impl Event {
    /// Prepares the event to be sent to peers. When they drop it depends on the schedule, so it
    /// stops counting towards this device's live events now.
    pub fn handed_over(self) -> Self {
        Self { _counted: None, ..self }
    }
}

/// Makes a device's events, and counts those that are alive.
#[derive(Default)]
pub(crate) struct Events(Arc<()>);

impl Events {
    pub fn make(&self, point: Option<Arc<dyn Any + Send + Sync>>) -> Event {
        Event { point, _counted: Some(Arc::clone(&self.0)) }
    }

    pub fn live(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

/// One rank's access to a device.
pub(crate) trait Device {
    /// Returns `bytes > 0` bytes of unspecified content, aligned to at least 64.
    fn allocate(&self, bytes: usize) -> Result<Address>;

    /// Frees an allocation once the work queued on the compute stream is done.
    ///
    /// # Safety
    /// `address` and `bytes` are those of a live allocation, and no later work uses it.
    unsafe fn free(&self, address: Address, bytes: usize);

    /// Queues a copy from the host on the compute stream. `from` is free again on return.
    ///
    /// # Safety
    /// `from.len()` bytes at `to` lie in a live allocation.
    unsafe fn upload(&self, to: Address, from: &[u8]) -> Result<()>;

    /// Waits for the compute stream and copies to the host. Reports, once, an index that an
    /// earlier kernel found out of range. `to` may be empty.
    ///
    /// # Safety
    /// `to.len()` bytes at `from` lie in a live allocation.
    unsafe fn download(&self, from: Address, to: &mut [u8]) -> Result<()>;

    /// Queues a kernel. The kernel's output is never empty, except for items of [`Kernel::AdamW`].
    /// Only [`Kernel::Map`] is ever queued on another stream than the compute stream.
    ///
    /// # Safety
    /// Every element that the kernel describes lies in a live allocation. An output overlaps an
    /// input only where the kernel says that it may.
    unsafe fn launch(&self, stream: Stream, kernel: &Kernel<'_>) -> Result<()>;

    /// The memory that `kernel` needs to work in, if it has a field for some.
    fn scratch_bytes(&self, kernel: &Kernel<'_>) -> usize;

    /// How many of attention's scores are best worked on at once.
    fn scores_per_tile(&self) -> usize;

    /// Marks the work queued on `stream` so far.
    fn record(&self, stream: Stream) -> Result<Event>;

    /// Holds later work on `stream` back until `event` is reached. The host does not wait.
    fn wait(&self, stream: Stream, event: &Event) -> Result<()>;

    /// The number of this device's events that are still alive, not counting those that it always
    /// keeps.
    fn events(&self) -> usize;
}
