//! The nodes and leaves of a graph.

use std::cell::{Cell, RefCell};
use std::cmp::Ordering;
use std::rc::Rc;

use smallvec::SmallVec;

use super::Tape;
use crate::layout::Meta;
use crate::{Result, Tensor};

/// A gradient, or none, for each input or each output of a node.
pub(crate) type Gradients = SmallVec<[Option<Tensor>; 2]>;

pub(crate) type Edges = SmallVec<[Option<Edge>; 2]>;

/// The state that the nodes of one backward pass share.
pub(crate) struct Pass {
    pub sync: bool,
    pub all_reduce: bool,
    /// Completes the gradient reduction in flight. It is called as late as possible, so that the
    /// reduction overlaps with later nodes.
    pub unfinished: Option<Box<dyn FnOnce() -> Result<()>>>,
}

/// What a node does in a backward pass.
pub(crate) trait Backward {
    /// Turns gradients of the outputs into gradients for the inputs that have an edge. The results
    /// may still have a broadcast shape or another dtype. `outputs` ends with the last output that
    /// has a gradient.
    fn run(
        self: Box<Self>,
        outputs: Gradients,
        inputs: &[Option<Edge>],
        pass: &mut Pass,
    ) -> Result<Gradients>;

    /// Starts communication that `run` will need, and says whether there is any.
    fn prefetch(&mut self) -> Result<bool> {
        Ok(false)
    }
}

/// Where the gradient of a tensor goes.
#[derive(Clone)]
pub(crate) enum Source {
    Leaf(Rc<Leaf>),
    /// A node, and the index of the node's output that the tensor is.
    Node(Rc<Node>, usize),
}

impl Source {
    pub fn node(&self) -> Option<&Rc<Node>> {
        if let Self::Node(node, _) = self { Some(node) } else { None }
    }
}

/// An input that needs a gradient.
pub(crate) struct Edge {
    pub source: Source,
    pub meta: Meta,
}

#[derive(Default)]
pub(crate) struct Leaf {
    pub grad: RefCell<Option<Tensor>>,
}

impl Leaf {
    /// Adds a gradient that already has the leaf's layout.
    pub fn accumulate(&self, grad: Tensor) -> Result<()> {
        let total = match &*self.grad.borrow() {
            Some(earlier) => earlier.add(&grad)?,
            None => grad,
        };
        self.grad.replace(Some(total));
        Ok(())
    }
}

pub(super) struct Body {
    pub inputs: Edges,
    pub backward: Box<dyn Backward>,
}

pub(crate) struct Node {
    /// The node's creation number. Descending order is topological, and the same on every rank.
    pub(super) sequence: u64,
    /// `None` once a backward has used the node.
    pub(super) body: RefCell<Option<Body>>,
    alive: Rc<Cell<usize>>,
}

impl Node {
    pub fn new(tape: &Tape, inputs: Edges, backward: impl Backward + 'static) -> Rc<Self> {
        let sequence = tape.nodes_created.replace(tape.nodes_created.get() + 1);
        tape.nodes_alive.set(tape.nodes_alive.get() + 1);
        let body = RefCell::new(Some(Body { inputs, backward: Box::new(backward) }));
        Rc::new(Self { sequence, body, alive: Rc::clone(&tape.nodes_alive) })
    }

    fn take_inputs(&mut self) -> impl Iterator<Item = Rc<Self>> + use<> {
        let edges = self.body.get_mut().take().into_iter().flat_map(|body| body.inputs).flatten();
        edges.filter_map(|edge| match edge.source {
            Source::Node(node, _) => Some(node),
            Source::Leaf(_) => None,
        })
    }
}

/// The nodes of a rank are ordered by their age, the oldest first.
impl Ord for Node {
    fn cmp(&self, other: &Self) -> Ordering {
        self.sequence.cmp(&other.sequence)
    }
}

impl PartialOrd for Node {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        self.sequence == other.sequence
    }
}

impl Eq for Node {}

impl Drop for Node {
    /// Frees the nodes behind this one in a loop, since a long chain would overflow the stack.
    fn drop(&mut self) {
        self.alive.set(self.alive.get() - 1);
        if self.body.get_mut().is_none() {
            return;
        }
        let mut orphans: SmallVec<[_; 8]> = self.take_inputs().collect();
        while let Some(node) = orphans.pop() {
            if let Some(mut node) = Rc::into_inner(node) {
                orphans.extend(node.take_inputs());
            }
        }
    }
}

impl Tensor {
    /// A new leaf with these values, which collects a gradient in each backward.
    pub fn requiring_grad(&self) -> Result<Self> {
        if !self.dtype().is_float() {
            return Err(
                self.invalid("requiring_grad", "only floating-point tensors have gradients")
            );
        }
        Ok(self.detach().with_source(Source::Leaf(Rc::default())))
    }

    /// Whether a backward would compute a gradient for this tensor.
    pub fn requires_grad(&self) -> bool {
        self.0.source.borrow().is_some()
    }

    /// The gradient that this leaf has collected. The gradient has the leaf's placements, with
    /// `Replicate` in place of `Partial`.
    pub fn grad(&self) -> Option<Self> {
        self.leaf()?.grad.borrow().as_ref().map(Self::detach)
    }

    /// Clears the gradient that this leaf has collected.
    pub(crate) fn clear_grad(&self) {
        self.leaf().inspect(|leaf| _ = leaf.grad.take());
    }

    pub(crate) fn leaf(&self) -> Option<Rc<Leaf>> {
        match self.0.source.borrow().as_ref()? {
            Source::Leaf(leaf) => Some(Rc::clone(leaf)),
            Source::Node(..) => None,
        }
    }

    pub(crate) fn edge(&self) -> Option<Edge> {
        Some(Edge { source: self.0.source.borrow().clone()?, meta: self.0.meta.clone() })
    }

    pub(crate) fn with_source(self, source: Source) -> Self {
        self.0.source.replace(Some(source));
        self
    }
}
