//! A rank's device, such that the host never reads what a mismatched or aborted collective made.

use super::Nccl;
use crate::Result;
use crate::device::kernel::Kernel;
use crate::device::{Address, Device, Event, Stream};

#[deny(clippy::missing_trait_methods, reason = "a default would bypass the device")]
impl Device for Nccl {
    unsafe fn download(&self, from: Address, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise. If a peer never comes, the watchdog's abort ends the wait.
        let mut download = || unsafe { self.device.download(from, to) };
        if !self.has_communicated.get() {
            return download();
        }
        let read = self.teams.waiting(download);
        // Only now: a kernel may have ended because this rank or a peer aborted.
        self.teams.inspect()?;
        self.channel()?.confirm()?;
        read
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.device.allocate(bytes)
    }

    unsafe fn free(&self, address: Address, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.device.free(address, bytes) }
    }

    unsafe fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.device.upload(to, from) }
    }

    unsafe fn launch(&self, stream: Stream, kernel: &Kernel<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.device.launch(stream, kernel) }
    }

    fn scratch_bytes(&self, kernel: &Kernel<'_>) -> usize {
        self.device.scratch_bytes(kernel)
    }

    fn scores_per_tile(&self) -> usize {
        self.device.scores_per_tile()
    }

    fn events(&self) -> usize {
        self.device.events()
    }

    fn record(&self, stream: Stream) -> Result<Event> {
        self.device.record(stream)
    }

    fn wait(&self, stream: Stream, event: &Event) -> Result<()> {
        self.device.wait(stream, event)
    }
}
