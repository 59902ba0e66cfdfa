//! Reverse-mode differentiation of one statement.

use std::cell::{Cell, RefCell};
use std::ops::Deref;

use crate::check::graph::NodeId;
use crate::numeric::{Ball, Numerics, Tensor};
use crate::{DType, NetId, Part};

/// Where an input of a statement came from, and so where its gradient goes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Source {
    /// An earlier statement's result, or a leaf.
    Node(NodeId),
    Parameter(NetId, usize),
}

/// Maps the gradient of a result to the gradient of one operand.
type Pullback = Box<dyn Fn(&Tensor) -> Tensor>;

enum Entry {
    Input(Source),
    Computed(Vec<(usize, Pullback)>),
    /// An earlier entry, whose gradient the target may show.
    Part(usize, Part),
}

/// The primitives of a statement that gradients flow through, in the order in which they ran.
pub(crate) struct Tape {
    numerics: Cell<Numerics>,
    entries: RefCell<Vec<Entry>>,
}

/// A tensor that a tape tracks for autograd.
#[derive(Clone)]
pub(crate) struct Var<'t> {
    pub tensor: Tensor,
    pub tape: &'t Tape,
    /// The tensor's index on the tape, if it requires grad.
    entry: Option<usize>,
}

/// A finished tape, whose last entry is the statement's result.
pub(crate) struct Recording {
    entries: Vec<Entry>,
    numerics: Numerics,
}

impl Deref for Var<'_> {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}

impl Tape {
    pub fn new(numerics: Numerics) -> Self {
        Self { numerics: numerics.into(), entries: RefCell::default() }
    }

    pub fn numerics(&self) -> Numerics {
        self.numerics.get()
    }

    /// Runs steps, and later their backward, that no target rounds to bfloat16.
    pub fn in_float32<T>(&self, steps: impl FnOnce() -> T) -> T {
        let outer = self.numerics.replace(Numerics { is_bfloat16: false, ..self.numerics.get() });
        let result = steps();
        self.numerics.set(outer);
        result
    }

    pub fn input(&self, tensor: Tensor, source: Option<Source>) -> Var<'_> {
        Var { tensor, tape: self, entry: source.map(|source| self.push(Entry::Input(source))) }
    }

    pub fn constant(&self, tensor: Tensor) -> Var<'_> {
        self.input(tensor, None)
    }

    pub fn scalar(&self, ball: Ball, dtype: DType) -> Var<'_> {
        self.constant(Tensor::new(&[], dtype, [ball]))
    }

    /// Records the result of a primitive. `pullback` is called once for each operand that requires grad.
    pub fn record<'t, P: Fn(&Tensor) -> Tensor + 'static>(
        &'t self,
        tensor: Tensor,
        operands: &[&Var<'t>],
        pullback: impl Fn(usize) -> P,
    ) -> Var<'t> {
        let entries =
            operands.iter().map(|operand| operand.entry.filter(|_| tensor.dtype.is_float()));
        let edge = |(index, entry): (usize, Option<usize>)| {
            Some((entry?, Box::new(pullback(index)) as Pullback))
        };
        let edges: Vec<_> = entries.enumerate().filter_map(edge).collect();
        Var {
            tensor,
            tape: self,
            entry: (!edges.is_empty()).then(|| self.push(Entry::Computed(edges))),
        }
    }

    fn push(&self, entry: Entry) -> usize {
        let mut entries = self.entries.borrow_mut();
        entries.push(entry);
        entries.len() - 1
    }
}

impl<'t> Var<'t> {
    /// Records the result of a primitive with one operand.
    pub fn record_unary<P: Fn(&Tensor) -> Tensor + 'static>(
        &self,
        tensor: Tensor,
        pullback: impl Fn() -> P,
    ) -> Self {
        self.tape.record(tensor, &[self], |_| pullback())
    }

    /// This activation with the values from which to continue, marked so that its gradient is checked too.
    pub fn as_part(&self, tensor: Tensor, part: Part) -> Self {
        let entry = self.entry.map(|entry| self.tape.push(Entry::Part(entry, part)));
        Self { tensor: Tensor { estimated: false, ..tensor }, tape: self.tape, entry }
    }

    pub fn numerics(&self) -> Numerics {
        self.tape.numerics()
    }

    /// Ends the statement with this result.
    pub fn finish(self) -> (Tensor, Option<Recording>) {
        let recording = self.entry.map(|last| {
            let mut entries = self.tape.entries.take();
            entries.truncate(last + 1);
            Recording { entries, numerics: self.tape.numerics.get() }
        });
        (self.tensor, recording)
    }
}

impl Recording {
    /// Runs the tape backwards, and passes the gradient of each input to `deliver`. The gradient of each part goes
    /// through `settle`.
    pub fn backward(
        &self,
        gradient: Tensor,
        mut settle: impl FnMut(&Part, Tensor) -> Tensor,
        mut deliver: impl FnMut(Source, Tensor),
    ) {
        let estimated = gradient.estimated || self.numerics.estimates;
        let mut gradients = vec![None; self.entries.len() - 1];
        gradients.push(Some(gradient));
        for entry in self.entries.iter().rev() {
            let Some(gradient) = gradients.pop().flatten() else { continue };
            match entry {
                Entry::Input(source) => {
                    deliver(
                        *source,
                        Tensor { estimated, ..gradient }.partial_if(self.numerics.is_distributed()),
                    );
                }
                Entry::Part(operand, part) => {
                    let settled = settle(part, Tensor { estimated, ..gradient });
                    Tensor::accumulate(&mut gradients[*operand], settled, self.numerics);
                }
                Entry::Computed(edges) => {
                    for (operand, pullback) in edges {
                        Tensor::accumulate(
                            &mut gradients[*operand],
                            pullback(&gradient),
                            self.numerics,
                        );
                    }
                }
            }
        }
    }
}
