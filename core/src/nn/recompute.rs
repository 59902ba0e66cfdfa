//! Activation checkpointing: a module that keeps only its input, and runs again in the backward.

use std::cell::RefCell;
use std::rc::Rc;

use smallvec::smallvec;

use super::{GatheredGuard, Module, Parameter};
use crate::autograd::{Backward, Edge, Edges, Gradients, Node, Pass, Source};
use crate::error::ensure;
use crate::fault::Fault;
use crate::{Result, Tensor};

/// Trades a second forward of a module for the memory of its activations.
///
/// Wrap the module in `Recomputed` first and in [`fully_shard`](crate::fully_shard) second. The
/// recomputation then needs no extra all-gather.
///
/// ```
/// use shardcheck_core::nn::{Module, Recomputed, TransformerBlock};
/// use shardcheck_core::{DType, FsdpOptions, Placement::Shard, fully_shard, launch};
///
/// launch(2, |rank| {
///     let mesh = rank.mesh([("dp", 2)])?;
///     let block = Recomputed::new(TransformerBlock::new(8, 2, 16));
///     let net = fully_shard(block, &mesh, FsdpOptions::default())?;
///     let output = net.forward(&mesh.randn(&[4, 5, 8], DType::F32, 0, &[Shard(0)])?)?;
///     assert_eq!(rank.census().autograd_nodes, 2);
///     output.sum_all()?.backward()
/// })?;
/// # Ok::<(), shardcheck_core::Error>(())
/// ```
pub struct Recomputed<M> {
    module: Rc<M>,
    /// Set only by the injected fault `RecomputeLastInput`.
    latest_input: Rc<RefCell<Option<Tensor>>>,
}

impl<M> Recomputed<M> {
    /// Wraps a module whose forward gives the same result each time.
    pub fn new(module: M) -> Self {
        Self { module: Rc::new(module), latest_input: Rc::default() }
    }
}

/// The node that reruns the module in the backward. The node's inputs are the module's input, and
/// then the parameters that FSDP had gathered.
struct Rerun<M> {
    module: Rc<M>,
    input: Tensor,
    gathered: Vec<(Parameter, Tensor)>,
    parameters: Vec<Parameter>,
    version: u64,
    latest_input: Rc<RefCell<Option<Tensor>>>,
    _kept_by_fault: Option<Tensor>,
}

/// The node that stands in for the inputs of a rerun, and collects their gradients without
/// redistributing them.
struct Collect(Rc<RefCell<Gradients>>);

fn version(parameters: &[Parameter]) -> u64 {
    parameters.iter().map(|parameter| parameter.0.version.get()).sum()
}

impl<M: Module + 'static> Module for Recomputed<M> {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let (context, parameters) = (&input.rank().0, self.module.parameters());
        let trains =
            input.requires_grad() || parameters.iter().any(|parameter| !parameter.is_frozen());
        if !(trains && context.tape.is_recording()) {
            return self.module.forward(input);
        }
        let keeps_graph = context.faults.has(Fault::RecomputeKeepsGraph);
        let output = context.tape.recording_if(keeps_graph, || self.module.forward(input))?;
        if context.faults.has(Fault::RecomputeLastInput) {
            self.latest_input.replace(Some(input.detach()));
        }
        let (mut edges, mut gathered): (Edges, _) = (smallvec![input.edge()], Vec::new());
        for parameter in &parameters {
            if let Some(whole) = parameter.gathered() {
                edges.push(whole.edge());
                gathered.push((parameter.clone(), whole.detach()));
            }
        }
        let rerun = Rerun {
            module: Rc::clone(&self.module),
            input: input.detach(),
            gathered,
            version: version(&parameters),
            parameters,
            latest_input: Rc::clone(&self.latest_input),
            _kept_by_fault: keeps_graph.then(|| output.clone()),
        };
        Ok(output.detach().with_source(Source::Node(Node::new(&context.tape, edges, rerun), 0)))
    }

    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        self.module.named_parameters()
    }

    fn prefetch(&self) -> Result<bool> {
        self.module.prefetch()
    }

    fn cancel_prefetch(&self) {
        self.module.cancel_prefetch();
    }
}

impl<M: Module> Backward for Rerun<M> {
    fn run(
        self: Box<Self>,
        outputs: Gradients,
        inputs: &[Option<Edge>],
        pass: &mut Pass,
    ) -> Result<Gradients> {
        let Some(Some(grad)) = outputs.into_iter().next() else { return Ok(Gradients::new()) };
        let is_unchanged = version(&self.parameters) == self.version;
        ensure!(is_unchanged, "backward", "a recomputed module changed since its forward");
        let (tape, collected) = (&self.input.rank().0.tape, Rc::default());
        let node = Node::new(tape, smallvec![], Collect(Rc::clone(&collected)));
        let stand_in = |index: usize, tensor: &Tensor| match inputs[index] {
            Some(_) => tensor.detach().with_source(Source::Node(Rc::clone(&node), index)),
            None => tensor.detach(),
        };
        let latest =
            self.latest_input.borrow().clone().filter(|input| input.shape() == self.input.shape());
        let input = stand_in(0, latest.as_ref().unwrap_or(&self.input));
        let mut guard = GatheredGuard::default();
        for ((parameter, whole), index) in self.gathered.iter().zip(1..) {
            guard.lend(parameter, stand_in(index, whole));
        }
        let output = tape.recording_if(true, || self.module.forward(&input))?;
        drop(guard);
        pass.descend(&output, grad)?;
        Ok(collected.take())
    }
}

impl Backward for Collect {
    fn run(
        self: Box<Self>,
        outputs: Gradients,
        _: &[Option<Edge>],
        _: &mut Pass,
    ) -> Result<Gradients> {
        self.0.replace(outputs);
        Ok(Gradients::new())
    }
}
