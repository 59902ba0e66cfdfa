//! The backward pass.

use std::collections::BinaryHeap;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::graph::{Body, Leaf};
use super::{Edge, Gradients, Node, Pass, Source};
use crate::layout::{Layout, Meta};
use crate::{Error, Placement, Result, Scalar, Tensor};

/// The settings of [`Tensor::backward_with`].
#[derive(Clone, Debug, Default)]
pub struct BackwardOptions {
    gradient: Option<Tensor>,
    skips_sync: bool,
    skips_all_reduce: bool,
}

impl BackwardOptions {
    /// The gradient to start from. Required for a tensor of more than one element.
    #[must_use]
    pub fn gradient(self, gradient: &Tensor) -> Self {
        Self { gradient: Some(gradient.detach()), ..self }
    }

    /// With `false`, FSDP keeps each rank's unsharded gradients and reduces nothing. The next
    /// backward that does synchronize adds them in.
    #[must_use]
    pub fn sync(self, sync: bool) -> Self {
        Self { skips_sync: !sync, ..self }
    }

    /// With `false`, HSDP reduce-scatters but defers the all-reduce across replicas to the next
    /// backward that does both. This holds one shard of gradients, whereas `sync(false)` holds
    /// unsharded gradients.
    #[must_use]
    pub fn all_reduce(self, all_reduce: bool) -> Self {
        Self { skips_all_reduce: !all_reduce, ..self }
    }
}

impl Pass {
    pub fn finish_reduction(&mut self) -> Result<()> {
        self.unfinished.take().map_or(Ok(()), |finish| finish())
    }

    /// Runs a nested backward through a graph that one of this pass's nodes has just recorded.
    pub fn descend(&mut self, output: &Tensor, grad: Tensor) -> Result<()> {
        let Some(edge) = output.edge() else { return Ok(()) };
        run(grad, &edge, take_graph(&edge.source)?, self)
    }
}

struct Task {
    sequence: u64,
    body: Body,
    outputs: Gradients,
}

/// Sums the gradients that one pass gives each leaf before adding them to its `.grad`, which may be
/// far larger and would round every addend. Each leaf maps to the number of edges still to come,
/// and the sum so far.
struct LeafSums(FxHashMap<*const Leaf, (usize, Option<Tensor>)>);

impl LeafSums {
    fn new(root: &Edge, tasks: &[Task]) -> Self {
        let mut leaves = FxHashMap::<_, (usize, _)>::default();
        for edge in tasks.iter().flat_map(|task| &task.body.inputs).flatten().chain([root]) {
            if let Source::Leaf(leaf) = &edge.source {
                leaves.entry(Rc::as_ptr(leaf)).or_default().0 += 1;
            }
        }
        Self(leaves)
    }

    fn add(&mut self, leaf: &Rc<Leaf>, grad: Option<Tensor>) -> Result<()> {
        let (awaited, sum) = self.0.get_mut(&Rc::as_ptr(leaf)).expect("every edge was counted");
        add_to(sum, grad)?;
        *awaited -= 1;
        sum.take_if(|_| *awaited == 0).map_or(Ok(()), |sum| leaf.accumulate(sum))
    }
}

fn add_to(sum: &mut Option<Tensor>, grad: Option<Tensor>) -> Result<()> {
    *sum = match (sum.take(), grad) {
        (Some(earlier), Some(grad)) => Some(earlier.add(&grad)?),
        (earlier, grad) => earlier.or(grad),
    };
    Ok(())
}

/// Takes every node behind `root` out of the graph, oldest first.
fn take_graph(root: &Source) -> Result<Vec<Task>> {
    let mut nodes = Vec::<Rc<Node>>::new();
    let mut unseen = BinaryHeap::from_iter(root.node().cloned());
    // Edges lead to older nodes, so all references to the newest node come up one after another.
    while let Some(node) = unseen.pop() {
        if nodes.last() != Some(&node) {
            match &*node.body.borrow() {
                Some(body) => {
                    let edges = body.inputs.iter().flatten();
                    edges.filter_map(|edge| edge.source.node()).for_each(|input| {
                        unseen.push(Rc::clone(input));
                    });
                }
                None => {
                    let reason = "an earlier backward has used part of this graph";
                    return Err(Error::invalid("backward", reason));
                }
            }
            nodes.push(node);
        }
    }
    let task = |node: &Rc<Node>| Task {
        sequence: node.sequence,
        body: node.body.take().expect("each node was seen to have its body"),
        outputs: Gradients::new(),
    };
    Ok(nodes.iter().rev().map(task).collect())
}

/// Gives `grad` the shape and dtype of the tensor it belongs to, and drops the elements that this
/// rank does not hold of that tensor where that takes no communication.
fn conform(mut grad: Tensor, meta: &Meta) -> Result<Tensor> {
    if grad.shape() != meta.shape() {
        grad = grad.sum_to(meta.shape())?;
    }
    if grad.dtype() != meta.dtype() {
        grad = grad.to(meta.dtype())?;
    }
    match (grad.spec(), meta.spec()) {
        (Some(own), Some(spec)) if own.layout == spec.layout => Ok(grad),
        (Some(own), Some(spec)) => {
            let mut layout = own.layout;
            for axis in spec.layout.split_order() {
                if let (Placement::Replicate, shard @ Placement::Shard(_)) =
                    (layout.on(axis), spec.layout.on(axis))
                {
                    layout = layout.with(axis, shard);
                }
            }
            if layout == own.layout { Ok(grad) } else { grad.moved_to(layout) }
        }
        (Some(_), None) => grad.moved_to(Layout::REPLICATED)?.to_local(),
        (None, _) => Ok(grad),
    }
}

fn deliver(
    grad: Option<Tensor>,
    edge: &Edge,
    tasks: &mut [Task],
    leaf_sums: &mut LeafSums,
) -> Result<()> {
    let grad = grad.map(|grad| conform(grad, &edge.meta)).transpose()?;
    match (&edge.source, grad, edge.meta.spec()) {
        (Source::Leaf(leaf), Some(grad), Some(spec)) => {
            leaf_sums.add(leaf, Some(grad.stored_at(spec.layout.resolved())?))
        }
        (Source::Leaf(leaf), grad, _) => leaf_sums.add(leaf, grad),
        (Source::Node(..), None, _) => Ok(()),
        (Source::Node(node, output), grad, _) => {
            // Sequence numbers are distinct, so the node lies no further from the end than their difference.
            // That keeps the search in a long graph to the part that is in the processor's cache.
            let distance = tasks.last().map_or(0, |last| last.sequence - node.sequence);
            let first = tasks.len().saturating_sub(distance as usize + 1);
            let task = first + tasks[first..].partition_point(|task| task.sequence < node.sequence);
            let outputs = &mut tasks[task].outputs;
            while outputs.len() <= *output {
                outputs.push(None);
            }
            add_to(&mut outputs[*output], grad)
        }
    }
}

fn run(grad: Tensor, root: &Edge, mut tasks: Vec<Task>, pass: &mut Pass) -> Result<()> {
    let mut leaf_sums = LeafSums::new(root, &tasks);
    deliver(Some(grad), root, &mut tasks, &mut leaf_sums)?;
    while let Some(Task { mut body, outputs, .. }) = tasks.pop() {
        if body.backward.prefetch()? {
            for next in tasks.iter_mut().rev() {
                if next.body.backward.prefetch()? {
                    break;
                }
            }
        }
        let mut gradients = body.backward.run(outputs, &body.inputs, pass)?.into_iter();
        for edge in &body.inputs {
            if let (grad, Some(edge)) = (gradients.next().flatten(), edge) {
                deliver(grad, edge, &mut tasks, &mut leaf_sums)?;
            }
        }
    }
    Ok(())
}

impl Tensor {
    /// Adds the gradient of this one-element tensor to every leaf behind it, and frees the graph.
    pub fn backward(&self) -> Result<()> {
        self.backward_with(BackwardOptions::default())
    }

    /// As [`Tensor::backward`], with options.
    pub fn backward_with(&self, options: BackwardOptions) -> Result<()> {
        let edge = self
            .edge()
            .ok_or_else(|| self.invalid("backward", "the tensor does not require grad"))?;
        let grad = match options.gradient {
            Some(grad) if grad.shape() == self.shape() && grad.shares_mesh(self) => grad,
            Some(grad) => {
                return Err(self.invalid("backward", format!("{grad:?} cannot be its gradient")));
            }
            None if self.numel() == 1 => {
                self.full_on_mesh(self.shape(), Scalar::Int(1), self.dtype())?
            }
            None => {
                return Err(self.invalid("backward", "expected a gradient, or one element"));
            }
        };
        let tasks = take_graph(&edge.source)?;
        let tape = &self.rank().0.tape;
        let (sync, all_reduce) = (!options.skips_sync, !options.skips_all_reduce);
        let mut pass = Pass { sync, all_reduce, unfinished: None };
        tape.paused(|| {
            run(grad, &edge, tasks, &mut pass)?;
            if pass.sync {
                let postponed = tape.postponed.take();
                let mut alive = postponed.iter().filter_map(std::rc::Weak::upgrade);
                alive.try_for_each(|work| work.catch_up(&mut pass))?;
            }
            pass.finish_reduction()
        })
    }

    /// Whether both tensors are plain, or both are on the same mesh.
    fn shares_mesh(&self, other: &Self) -> bool {
        match (self.spec(), other.spec()) {
            (Some(own), Some(other)) => own.shares_mesh(other),
            (own, other) => own.is_none() && other.is_none(),
        }
    }
}
