//! What the training statements do to values.

use std::collections::BTreeMap;

use super::optimize::update;
use super::{Evaluator, OptimizerState, Weights};
use crate::diagnostic::Result;
use crate::meaning::Source;
use crate::numeric::{Ball, Tensor, functions};
use crate::{DType, Instruction, Name, NetId, Op};

const CHECKED: &str = "the checker has accepted the instruction";

/// What a statement made for its target to hold, other than a tensor.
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
        let (machine, sync) = (self.machine, instruction.flag("sync"));
        let output = self.checker.tensor(instruction.name("input")).expect(CHECKED);
        let seed = match instruction.opt_name("gradient") {
            Some(name) => self.tensors[name].clone(),
            None => Tensor::new(&output.shape, output.dtype, [Ball::ONE]),
        };
        // A node's parents have smaller ids, so the last is always complete.
        let mut frontier = BTreeMap::from([(output.node.expect(CHECKED), Some(seed))]);
        while let Some((node, Some(gradient))) = frontier.pop_last() {
            let Some(recording) = self.recordings.get(&node) else {
                // The target may move a leaf's gradient to the leaf's placements.
                let rounding = machine.gradient_rounding(gradient.dtype);
                let gradient =
                    gradient.map(|ball| rounding.apply(ball)).pending_if(machine.is_distributed());
                Tensor::accumulate(self.leaf_gradients.entry(node).or_default(), gradient, machine);
                continue;
            };
            recording.backward(gradient, |source, gradient| {
                let so_far = match source {
                    Source::Node(parent) => frontier.entry(parent).or_default(),
                    Source::Parameter(net, index) => {
                        let weights = self.nets.get_mut(&net).expect(CHECKED);
                        let deferred = !sync && self.checker.nets[&net].fsdp.is_some();
                        &mut (if deferred {
                            &mut weights.unsynchronized
                        } else {
                            &mut weights.gradients
                        })[index]
                    }
                };
                Tensor::accumulate(so_far, gradient, machine);
            });
        }
        for Weights { gradients, unsynchronized, .. } in self.nets.values_mut().filter(|_| sync) {
            for (so_far, deferred) in gradients.iter_mut().zip(unsynchronized) {
                deferred
                    .take()
                    .into_iter()
                    .for_each(|gradient| Tensor::accumulate(so_far, gradient, machine));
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
                .fold(Ball::ZERO, |sum, ball| sum + ball.settled() * ball.settled());
            self.machine.summation(DType::Float32, gradient.data.len()).apply(squares)
        };
        let squares =
            self.machine.sum(DType::Float32, &gradients.clone().map(total).collect::<Vec<_>>());
        let norm =
            self.machine.rounding(DType::Float32, false).apply(functions::root(squares, 2.0));
        Tensor {
            estimated: gradients.into_iter().any(|gradient| gradient.estimated),
            ..Tensor::new(&[], DType::Float32, [norm])
        }
    }

    fn clip(&mut self, net: NetId, max_norm: f64) {
        let (machine, norm) = (self.machine, self.gradient_norm(net).data[0]);
        let ratio = Ball::exact(max_norm.min(1e30)) * (norm + Ball::exact(1e-6)).recip();
        let scale = machine.rounding(DType::Float32, false).apply(ratio).min(Ball::ONE);
        for gradient in self.weights(net).gradients.iter_mut().flatten() {
            let rounding = machine.rounding(DType::Float32, gradient.pending);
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
                    self.machine,
                );
            }
        }
    }
}
