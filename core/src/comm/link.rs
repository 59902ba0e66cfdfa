//! Collectives on arrays: a safe wrapper of a communicator, which also records the traffic.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::{CollectiveKind, Communicator, GroupTag, Peers, Signature};
use crate::Result;
use crate::device::{Array, Event, Stream, to_dims};
use crate::fault::Fault;

/// A collective that a rank took part in. See [`Rank::trace`](crate::Rank::trace).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Collective {
    /// Which collective this was.
    pub kind: CollectiveKind,
    /// The mesh axis along which the collective ran.
    pub axis: usize,
    /// The size of the larger of the send and receive buffers.
    pub bytes: usize,
    /// The FSDP group that the collective belonged to, if any.
    pub group: Option<Arc<str>>,
}

pub(crate) struct Link {
    pub communicator: Rc<dyn Communicator>,
    /// The collectives so far, while `Rank::trace` is running.
    pub trace: RefCell<Option<Vec<Collective>>>,
    /// The sizes of all collectives so far.
    pub total_bytes: Cell<u64>,
    /// The sizes of the mesh whose axes have been flattened, and those axes.
    pub flattened: RefCell<Option<(Vec<usize>, Range<usize>)>>,
    /// Each collective on a side stream holds a reference until it is finished.
    pending: Rc<()>,
}

/// An asynchronous collective on a side stream. Both buffers are held until the compute stream has
/// waited for the collective, so neither can be read too early or reused too soon.
pub(crate) struct Pending {
    result: Array,
    in_flight: Option<Box<InFlight>>,
    counted: Option<Rc<()>>,
}

struct InFlight {
    /// Everything that the side stream reads or writes.
    buffers: Vec<Array>,
    stream: Stream,
    done: Event,
}

impl InFlight {
    fn join(&self) -> Result<()> {
        self.buffers[0].pool().device.wait(Stream::Compute, &self.done)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        // If the wait fails, the device is broken, and its next call reports that.
        _ = self.join();
    }
}

impl Pending {
    /// Wraps an array that is already computed, as the input of a first collective.
    pub fn ready(send: &Array) -> Result<Self> {
        Ok(Self { result: send.contiguous()?, in_flight: None, counted: None })
    }

    /// The result, ready for work on the compute stream.
    pub fn finish(self) -> Array {
        drop(self.in_flight);
        if self.result.pool().faults.has(Fault::UnretiredCollective) {
            std::mem::forget(self.counted);
        }
        self.result
    }
}

impl Link {
    pub fn new(communicator: Rc<dyn Communicator>) -> Self {
        let (trace, total_bytes, flattened, pending) = Default::default();
        Self { communicator, trace, total_bytes, flattened, pending }
    }

    /// Collectives that were started on a side stream, and are not yet finished.
    pub fn pending(&self) -> usize {
        Rc::strong_count(&self.pending) - 1
    }

    /// Runs a collective on the compute stream. Where a member sends or receives a block per
    /// member, the first dimension counts them.
    pub fn run(&self, kind: CollectiveKind, peers: Peers, send: &Array) -> Result<Array> {
        Ok(self.then(Pending::ready(send)?, Stream::Compute, kind, peers, None)?.result)
    }

    /// Starts a collective of an FSDP group on a side stream.
    pub fn start(
        &self,
        send: &Array,
        stream: Stream,
        kind: CollectiveKind,
        peers: Peers,
        tag: &GroupTag,
    ) -> Result<Pending> {
        self.then(Pending::ready(send)?, stream, kind, peers, Some(tag))
    }

    /// Starts a collective on the result of `earlier`, on the same stream.
    pub fn then(
        &self,
        earlier: Pending,
        stream: Stream,
        kind: CollectiveKind,
        peers: Peers,
        tag: Option<&GroupTag>,
    ) -> Result<Pending> {
        let Pending { result: send, mut in_flight, mut counted } = earlier;
        let mut shape = to_dims(send.shape());
        if matches!(kind, CollectiveKind::ReduceScatter(_) | CollectiveKind::AllToAll) {
            assert_eq!(shape.remove(0), peers.size);
        }
        let (block_len, dtype) = (shape.iter().product(), send.dtype());
        if matches!(kind, CollectiveKind::AllGather | CollectiveKind::AllToAll) {
            shape.insert(0, peers.size);
        }
        if peers.size == 1 {
            return Ok(Pending { result: send.reshape(&shape)?, in_flight, counted });
        }

        let signature = Signature { kind, peers, block_len, dtype, tag: tag.cloned() };
        let result = Array::empty(send.pool(), &shape, dtype)?;
        assert!(send.len() == signature.send_len() && result.len() == signature.receive_len());
        let bytes = send.len().max(result.len()) * dtype.size_bytes();
        self.total_bytes.update(|total| total + bytes as u64);
        if let Some(trace) = self.trace.borrow_mut().as_mut() {
            let group = tag.map(|tag| Arc::clone(&tag.name));
            trace.push(Collective { kind, axis: peers.axis, bytes, group });
        }
        let device = &*send.pool().device;
        let (from, to) = (send.address()?, result.address()?);
        if stream != Stream::Compute {
            // The input comes from the compute stream, which also was the last to use `result`.
            let ready = device.record(Stream::Compute)?;
            device.wait(stream, &ready)?;
            if send.pool().faults.has(Fault::EventLeak) {
                std::mem::forget(ready);
            }
        }
        // SAFETY: the sizes were checked and `result` is fresh. On the compute stream a freed buffer
        // is reused only by later work; on a side stream `InFlight` holds both.
        let queued = unsafe { self.communicator.run(device, stream, &signature, from, to) };
        if stream != Stream::Compute {
            counted = Some(Rc::clone(&self.pending));
            let done = device.record(stream);
            // Where queued work is already done, as on the CPU, no buffer need be held.
            if !done.as_ref().is_ok_and(|done| done.point.is_none()) {
                let flight = in_flight.get_or_insert_with(|| {
                    Box::new(InFlight {
                        buffers: vec![send.clone()],
                        stream,
                        done: Event::default(),
                    })
                });
                assert_eq!(flight.stream, stream);
                flight.buffers.push(result.clone());
                flight.done = done?;
            }
        }
        queued.map(|()| Pending { result, in_flight, counted })
    }
}
