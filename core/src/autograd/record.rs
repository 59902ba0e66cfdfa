//! Records an op in the autograd graph.

use smallvec::SmallVec;

use super::{Backward, Edge, Gradients, Node, Pass, Source};
use crate::fault::Fault;
use crate::{Operand, Result, Scalar, Tensor};

/// Which tensors an op saves for its backward.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Keep {
    Nothing,
    Inputs,
    Output,
    Both,
}

enum Saved {
    Tensor(Tensor),
    Number(Scalar),
}

/// The arguments of a backward formula, which computes the gradient of input `index` from `grad`.
pub(crate) struct BackwardCtx<'a> {
    pub grad: &'a Tensor,
    pub index: usize,
    /// The shape of input `index`.
    pub shape: &'a [usize],
    /// The inputs, then the output, as far as they were saved.
    saved: &'a [Saved],
}

impl BackwardCtx<'_> {
    pub fn operand(&self, index: usize) -> Operand<'_> {
        match &self.saved[index] {
            Saved::Tensor(tensor) => Operand::Tensor(tensor),
            Saved::Number(number) => Operand::Number(*number),
        }
    }

    pub fn input(&self, index: usize) -> &Tensor {
        self.operand(index).tensor().expect("the op takes a tensor there")
    }

    pub fn output(&self) -> &Tensor {
        self.input(self.saved.len() - 1)
    }
}

struct Formula<F> {
    saved: SmallVec<[Saved; 3]>,
    formula: F,
}

impl<F: Fn(&Tensor, &[Saved], &[Option<Edge>]) -> Result<Gradients>> Backward for Formula<F> {
    fn run(
        self: Box<Self>,
        outputs: Gradients,
        inputs: &[Option<Edge>],
        _: &mut Pass,
    ) -> Result<Gradients> {
        let Some(Some(grad)) = outputs.first() else { return Ok(Gradients::new()) };
        (self.formula)(grad, &self.saved, inputs)
    }
}

impl Tensor {
    /// Makes this new tensor the result of an op on `inputs`, if any of them needs a gradient.
    pub(crate) fn record<'a, I: Into<Operand<'a>>>(
        self,
        inputs: impl IntoIterator<Item = I, IntoIter: Clone>,
        keep: Keep,
        formula: impl Fn(&BackwardCtx<'_>) -> Result<Self> + 'static,
    ) -> Self {
        self.record_node(inputs, keep, move |grad, saved, edges| {
            let gradient = |index, edge: &Edge| {
                formula(&BackwardCtx { grad, index, shape: edge.meta.shape(), saved })
            };
            let mut gradients = Gradients::new();
            for (index, edge) in edges.iter().enumerate() {
                gradients.push(edge.as_ref().map(|edge| gradient(index, edge)).transpose()?);
            }
            Ok(gradients)
        })
    }

    /// As [`Tensor::record`], for a formula that reads the inputs and gives all their gradients at once.
    pub(crate) fn record_jointly<'a, I: Into<Operand<'a>>>(
        self,
        inputs: impl IntoIterator<Item = I, IntoIter: Clone>,
        formula: impl Fn(&BackwardCtx<'_>) -> Result<Gradients> + 'static,
    ) -> Self {
        self.record_node(inputs, Keep::Inputs, move |grad, saved, _| {
            formula(&BackwardCtx { grad, index: 0, shape: &[], saved })
        })
    }

    fn record_node<'a, I: Into<Operand<'a>>>(
        self,
        inputs: impl IntoIterator<Item = I, IntoIter: Clone>,
        keep: Keep,
        formula: impl Fn(&Self, &[Saved], &[Option<Edge>]) -> Result<Gradients> + 'static,
    ) -> Self {
        let context = &self.rank().0;
        let inputs = inputs.into_iter().map(Into::into);
        let is_needed = inputs.clone().filter_map(Operand::tensor).any(Self::requires_grad);
        if !(is_needed && context.tape.is_recording() && self.dtype().is_float()) {
            return self;
        }
        let mut saved = SmallVec::new();
        if matches!(keep, Keep::Inputs | Keep::Both) {
            saved.extend(inputs.clone().map(|input| match input {
                Operand::Tensor(tensor) => Saved::Tensor(tensor.detach()),
                Operand::Number(number) => Saved::Number(number),
            }));
        }
        if matches!(keep, Keep::Output | Keep::Both) {
            let is_cycle = context.faults.has(Fault::AutogradCycle);
            saved.push(Saved::Tensor(if is_cycle { self.clone() } else { self.detach() }));
        }
        let edges = inputs.map(|input| input.tensor()?.edge()).collect();
        let node = Node::new(&context.tape, edges, Formula { saved, formula });
        self.with_source(Source::Node(node, 0))
    }
}
