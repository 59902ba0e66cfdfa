//! Shows the verifier the activations inside a net, and their gradients, when a request asks for them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use shardcheck_core::nn::{Module, Parameter, Recomputed};
use shardcheck_core::{Result, Tensor};
use shardcheck_model::{Part, Subject};
use shardcheck_verify::contract::{Observation, ObservedShard};

use super::convert;

/// What one rank has seen during the current request. It holds no tensor, so no census changes.
#[derive(Default)]
pub struct Parts {
    /// The forward that this request runs, if it asks for activations.
    forward: Cell<Option<u64>>,
    wants_gradients: Cell<bool>,
    /// The forward whose layer the backward has just reached, and may now recompute.
    recomputed: Cell<Option<(u64, usize)>>,
    seen: RefCell<Vec<(Subject, ObservedShard)>>,
}

impl Parts {
    pub fn begin(&self, subjects: &[Subject]) {
        // The parts come first among the subjects.
        let first = subjects.first();
        self.forward.set(if let Some(Subject::Part(part)) = first {
            Some(part.forward)
        } else {
            None
        });
        self.wants_gradients.set(matches!(first, Some(Subject::PartGradient(_))));
        self.recomputed.set(None);
        self.seen.take();
    }

    pub fn take(&self, subject: &Subject) -> Observation {
        let mut seen = self.seen.borrow_mut();
        let found = seen.iter().position(|(own, _)| own == subject);
        found.map_or(Observation::Absent, |at| Observation::Held(seen.swap_remove(at).1))
    }

    fn show(self: &Rc<Self>, part: Part, tensor: &Tensor) -> Result<()> {
        if self.forward.get().is_some() {
            self.seen.borrow_mut().push((Subject::Part(part.clone()), convert::shard(tensor)?));
        }
        let parts = Rc::clone(self);
        tensor.on_gradient(move |gradient| {
            if parts.wants_gradients.get() {
                if &*part.name == "output" {
                    parts.recomputed.set(Some((part.forward, part.layer)));
                }
                parts
                    .seen
                    .borrow_mut()
                    .push((Subject::PartGradient(part), convert::shard(gradient)?));
            }
            Ok(())
        });
        Ok(())
    }

    /// Wraps the layer at this position. A recomputed layer's inner parts get their gradients in its
    /// second run, and its output in the first, so each has a wrapper on its own side of `Recomputed`.
    pub fn wrap(
        self: &Rc<Self>,
        module: Box<dyn Module>,
        layer: usize,
        recomputes: bool,
    ) -> Box<dyn Module> {
        let shown = |module, is_outer| Shown { module, layer, is_outer, parts: Rc::clone(self) };
        let inner = shown(module, false);
        Box::new(shown(
            if recomputes { Box::new(Recomputed::new(inner)) } else { Box::new(inner) },
            true,
        ))
    }
}

struct Shown {
    module: Box<dyn Module>,
    layer: usize,
    /// Whether this wrapper shows the layer's output, and not its inner parts.
    is_outer: bool,
    parts: Rc<Parts>,
}

impl Module for Shown {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let (layer, parts) = (self.layer, &self.parts);
        let again =
            parts.recomputed.get().filter(|(_, own)| *own == layer).map(|(forward, _)| forward);
        let Some(forward) = parts.forward.get().or(again) else {
            return self.module.forward(input);
        };
        let parts = Rc::clone(parts);
        let show = move |name: &str, tensor: &Tensor| {
            parts.show(Part { forward, layer, name: name.into() }, tensor)
        };
        if self.is_outer {
            self.module.forward(input).and_then(|output| show("output", &output).map(|()| output))
        } else {
            input.rank().observing(show, || self.module.forward(input))
        }
    }

    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        self.module.named_parameters()
    }
}
