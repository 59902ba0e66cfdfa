//! Reverse-mode differentiation of distributed tensors.
//!
//! A gradient is an ordinary tensor with its single-device meaning, in whatever layout the backward
//! formulas leave it, so the formulas need no knowledge of sharding. Edges point only to older
//! nodes and saved tensors have no history, so a graph has no cycles and dies with its last tensor.

mod engine;
mod graph;
mod hooks;
mod record;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

pub use engine::BackwardOptions;
pub(crate) use graph::{Backward, Edge, Edges, Gradients, Node, Pass, Source};
pub(crate) use record::Keep;

use crate::Result;

/// A gradient reduction that a backward with `sync(false)` deferred to the next synchronizing backward.
pub(crate) trait Postponed {
    fn catch_up(self: Rc<Self>, pass: &mut Pass) -> Result<()>;
}

/// A rank's autograd state.
#[derive(Default)]
pub(crate) struct Tape {
    is_paused: Cell<bool>,
    nodes_created: Cell<u64>,
    nodes_alive: Rc<Cell<usize>>,
    postponed: RefCell<Vec<Weak<dyn Postponed>>>,
    observer: RefCell<Option<hooks::Observer>>,
}

impl Tape {
    pub fn is_recording(&self) -> bool {
        !self.is_paused.get()
    }

    pub fn live_nodes(&self) -> usize {
        self.nodes_alive.get()
    }

    pub fn paused<T>(&self, body: impl FnOnce() -> T) -> T {
        self.recording_if(false, body)
    }

    pub fn recording_if<T>(&self, records: bool, body: impl FnOnce() -> T) -> T {
        struct Resume<'a>(&'a Tape, bool);
        impl Drop for Resume<'_> {
            fn drop(&mut self) {
                self.0.is_paused.set(self.1);
            }
        }
        let _resume = Resume(self, self.is_paused.replace(!records));
        body()
    }

    pub fn postpone(&self, work: Weak<dyn Postponed>) {
        let mut postponed = self.postponed.borrow_mut();
        postponed.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&work));
        postponed.push(work);
    }
}
