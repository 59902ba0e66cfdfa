//! Reading a module's activations and their gradients, without changing the graph.

use std::rc::Rc;

use super::graph::Body;
use super::{Backward, Edge, Gradients, Pass, Source};
use crate::{Rank, Result, Tensor};

/// Is called with the name and the value of each activation inside a block.
pub(crate) type Observer = Rc<dyn Fn(&'static str, &Tensor) -> Result<()>>;

/// A node's backward, preceded by a hook on the gradient of one of its outputs.
struct Hooked<F> {
    inner: Box<dyn Backward>,
    output: usize,
    hook: F,
}

impl<F: FnOnce(&Tensor) -> Result<()>> Backward for Hooked<F> {
    fn run(
        self: Box<Self>,
        outputs: Gradients,
        inputs: &[Option<Edge>],
        pass: &mut Pass,
    ) -> Result<Gradients> {
        if let Some(Some(gradient)) = outputs.get(self.output) {
            (self.hook)(gradient)?;
        }
        self.inner.run(outputs, inputs, pass)
    }

    fn prefetch(&mut self) -> Result<bool> {
        self.inner.prefetch()
    }
}

impl Tensor {
    /// Calls `hook` with this tensor's whole gradient, when a backward reaches it. The hook of a leaf,
    /// or of a tensor that needs no gradient, is never called.
    pub fn on_gradient(&self, hook: impl FnOnce(&Self) -> Result<()> + 'static) {
        if let Some(Source::Node(node, output)) = &*self.0.source.borrow()
            && let Some(Body { inputs, backward: inner }) = node.body.take()
        {
            let backward = Box::new(Hooked { inner, output: *output, hook });
            node.body.replace(Some(Body { inputs, backward }));
        }
    }

    /// Shows this activation to the rank's observer, if it has one.
    pub(crate) fn shown(self, name: &'static str) -> Result<Self> {
        let observer = self.rank().0.tape.observer.borrow().clone();
        observer.map_or(Ok(()), |observe| observe(name, &self)).map(|()| self)
    }
}

impl Rank {
    /// Runs `body`, and calls `observe` with the activations inside its attention layers and blocks:
    /// `norm1`, `query`, `key`, `value`, `attended`, `residual`, `norm2` and `hidden`.
    pub fn observing<T>(
        &self,
        observe: impl Fn(&'static str, &Tensor) -> Result<()> + 'static,
        body: impl FnOnce() -> T,
    ) -> T {
        let outer = self.0.tape.observer.replace(Some(Rc::new(observe)));
        let result = body();
        self.0.tape.observer.replace(outer);
        result
    }
}
