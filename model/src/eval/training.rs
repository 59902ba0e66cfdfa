//! Evaluates the training statements: backward, clipping, optimizer steps and checkpoints.

use std::collections::BTreeMap;

use super::optimize::update;
use super::{Evaluator, OptimizerState, Weights};
use crate::diagnostic::Result;
use crate::meaning::Source;
use crate::numeric::{Ball, Numerics, Tensor, functions};
use crate::{DType, Instruction, Name, Net, NetId, Op, OptimizerKind, Part, Subject};

const CHECKED: &str = "the checker has accepted the instruction";

/// The net or optimizer that a statement created, to be stored under the assigned name.
pub(super) enum Created {
    Nothing,
    Net(Weights),
    Optimizer(OptimizerState),
}

impl Evaluator {
    /// Carries out a training statement that the checker has accepted but not yet applied.
    pub(super) fn train(&mut self, instruction: &Instruction) -> Result<Created> {
        let net = instruction.names_read().find_map(|name| self.checker.net_id(name));
        match (instruction.op, net) {
            (Op::Sequential, _) => {
                let values: Vec<Tensor> =
                    instruction.initial_weights()?.iter().map(Tensor::stored).collect();
                let none = vec![None; values.len()];
                return Ok(Created::Net(Weights {
                    values,
                    gradients: none.clone(),
                    unsynchronized: none,
                }));
            }
            (Op::Sgd | Op::AdamW, Some(net)) => {
                return Ok(Created::Optimizer(vec![Vec::new(); self.nets[&net].values.len()]));
            }
            (Op::Backward, _) => self.backward(instruction),
            (Op::ClipGradNorm, Some(net)) => self.clip(net, instruction.float("max_norm")),
            (Op::Step, Some(net)) => self.step(net, instruction.name("optimizer")),
            (Op::ZeroGrad, Some(net)) => {
                let weights = self.weights(net);
                weights.gradients.fill(None);
                weights.unsynchronized.fill(None);
            }
            (Op::Save, Some(net)) => {
                let state =
                    instruction.opt_name("optimizer").map(|name| self.optimizers[name].clone());
                self.checkpoints.insert(
                    instruction.int("slot"),
                    (self.nets[&net].values.clone(), state.unwrap_or_default()),
                );
            }
            (Op::Load, Some(net)) => {
                let (values, state) = self.checkpoints[&instruction.int("slot")].clone();
                self.weights(net).values = values;
                self.optimizers
                    .extend(instruction.opt_name("optimizer").map(|name| (name.clone(), state)));
            }
            _ => {}
        }
        Ok(Created::Nothing)
    }

    pub(super) fn store(&mut self, name: &Name, created: Created) {
        match created {
            Created::Nothing => {}
            Created::Net(weights) => {
                drop(self.nets.insert(self.checker.net_id(name).expect(CHECKED), weights))
            }
            Created::Optimizer(state) => drop(self.optimizers.insert(name.clone(), state)),
        }
    }

    fn weights(&mut self, net: NetId) -> &mut Weights {
        self.nets.get_mut(&net).expect(CHECKED)
    }

    fn backward(&mut self, instruction: &Instruction) {
        let numerics = self.numerics;
        let output = self.checker.tensor(instruction.name("input")).expect(CHECKED);
        let seed = match instruction.opt_name("gradient") {
            Some(name) => self.tensors[name].clone(),
            None => Tensor::new(&output.shape, output.dtype, [Ball::ONE]),
        };
        // A node's parents have smaller ids, so the node with the largest id has received all its gradients.
        let mut frontier = BTreeMap::from([(output.node.expect(CHECKED), Some(seed))]);
        while let Some((node, Some(gradient))) = frontier.pop_last() {
            let Some(recording) = self.recordings.get(&node) else {
                // The target may redistribute a leaf's gradient to the leaf's placements, which can round.
                let rounding = numerics.gradient_rounding(gradient.dtype);
                let gradient =
                    gradient.map(|ball| rounding.apply(ball)).partial_if(numerics.is_distributed());
                Tensor::accumulate(
                    self.leaf_gradients.entry(node).or_default(),
                    gradient,
                    numerics,
                );
                continue;
            };
            let settle = |part: &Part, gradient| match self.parts.borrow_mut().as_mut() {
                Some(parts) => parts.settle(Subject::PartGradient(part.clone()), gradient),
                None => gradient,
            };
            recording.backward(gradient, settle, |source, gradient| {
                let (net, index) = match source {
                    Source::Node(parent) => {
                        return Tensor::accumulate(
                            frontier.entry(parent).or_default(),
                            gradient,
                            numerics,
                        );
                    }
                    Source::Parameter(net, index) => (net, index),
                };
                let (weights, net) =
                    (self.nets.get_mut(&net).expect(CHECKED), &self.checker.nets[&net]);
                let defers = net.defers(instruction);
                let so_far =
                    &mut if defers { &mut weights.unsynchronized } else { &mut weights.gradients }
                        [index];
                Tensor::accumulate(so_far, reduced(gradient, net, numerics), numerics);
                // Unsynchronized gradients may be accumulated in `reduce_dtype`.
                if let Some(total) = so_far.as_mut().filter(|_| defers) {
                    *total = narrowed(total.clone(), net, numerics);
                }
            });
        }
        let due = self.nets.iter_mut().filter(|(id, _)| !self.checker.nets[id].defers(instruction));
        for (_, Weights { gradients, unsynchronized, .. }) in due {
            for (so_far, deferred) in gradients.iter_mut().zip(unsynchronized) {
                deferred
                    .take()
                    .into_iter()
                    .for_each(|gradient| Tensor::accumulate(so_far, gradient, numerics));
            }
        }
    }

    /// The 2-norm of all of a net's gradients.
    pub(super) fn gradient_norm(&self, net: NetId) -> Tensor {
        let gradients = self.nets[&net].gradients.iter().flatten();
        let total = |gradient: &Tensor| {
            let squares = gradient
                .data
                .iter()
                .fold(Ball::ZERO, |sum, ball| sum + ball.resolved() * ball.resolved());
            self.numerics.summation(DType::Float32, gradient.data.len()).apply(squares)
        };
        let squares =
            self.numerics.sum(DType::Float32, &gradients.clone().map(total).collect::<Vec<_>>());
        let norm =
            self.numerics.rounding(DType::Float32, false).apply(functions::root(squares, 2.0));
        Tensor {
            estimated: gradients.into_iter().any(|gradient| gradient.estimated),
            ..Tensor::new(&[], DType::Float32, [norm])
        }
    }

    fn clip(&mut self, net: NetId, max_norm: f64) {
        let (numerics, norm) = (self.numerics, self.gradient_norm(net).data[0]);
        let ratio = Ball::exact(max_norm.min(1e30)) * (norm + Ball::exact(1e-6)).recip();
        let scale = numerics.rounding(DType::Float32, false).apply(ratio).min(Ball::ONE);
        for gradient in self.weights(net).gradients.iter_mut().flatten() {
            let rounding = numerics.rounding(DType::Float32, gradient.partial);
            *gradient = gradient.map(|ball| rounding.apply(ball * scale));
        }
    }

    fn step(&mut self, net: NetId, name: &Name) {
        let optimizer = self.checker.optimizer(name).expect(CHECKED);
        let weights = self.nets.get_mut(&net).expect(CHECKED);
        let state = self.optimizers.get_mut(name).expect(CHECKED);
        for (index, gradient) in weights.gradients.iter().enumerate() {
            if let Some(gradient) = gradient {
                update(
                    optimizer,
                    index,
                    &mut weights.values[index],
                    gradient,
                    &mut state[index],
                    self.numerics,
                );
                if let OptimizerKind::AdamW { .. } = optimizer.kind {
                    let count = Ball::stored((optimizer.steps[index] + 1) as f64, DType::Float32);
                    state[index].push(Tensor::new(&[], DType::Float32, [count]));
                }
            }
        }
    }
}

/// A parameter's gradient after FSDP's reduction, with its `reduce_dtype` and `divide_factor`.
fn reduced(gradient: Tensor, net: &Net, numerics: Numerics) -> Tensor {
    let gradient = narrowed(gradient, net, numerics);
    let Some(factor) = net.fsdp.and_then(|fsdp| fsdp.divide_factor) else { return gradient };
    let rounding = numerics.gradient_rounding(DType::Float32);
    narrowed(gradient.map(|ball| rounding.apply(ball * Ball::exact(factor).recip())), net, numerics)
}

fn narrowed(gradient: Tensor, net: &Net, numerics: Numerics) -> Tensor {
    if net.fsdp.is_none_or(|fsdp| fsdp.reduce_dtype == DType::Float32) {
        return gradient;
    }
    let numerics = Numerics { estimates: gradient.estimated, ..numerics };
    let rounding = numerics.rounding(DType::BFloat16, true);
    gradient.map(|ball| rounding.apply(ball))
}
