//! The tensors that can be read from a target, and after which instructions to compare each.

use std::fmt;

use super::Evaluator;
use crate::numeric::Tensor;
use crate::{Checker, Entity, Family, Instruction, Name, NetId, Op, OptimizerKind, Part, Role};

/// A tensor to read from a target. A parameter is given by its index in [`Net::parameters`](crate::Net::parameters).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the fields are named for what they hold")]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Subject {
    /// A distributed tensor, or a number, which counts as a replicated 0-d tensor.
    Tensor(Name),
    /// The gradient of a leaf, which may be missing.
    LeafGradient(Name),
    /// A parameter.
    Parameter { net: Name, index: usize },
    /// A parameter's synchronized gradient, which may be missing.
    ParameterGradient { net: Name, index: usize },
    /// Optimizer state, which is missing before the parameter's first step. Slot 0 is the momentum or the first
    /// moment, 1 the second moment, and 2 AdamW's [step count](Evaluator::observe_step_counts).
    OptimizerState { optimizer: Name, index: usize, slot: usize },
    /// An activation inside a net, in the forward that has just run.
    Part(Part),
    /// The gradient of such an activation, in the backward that has just run.
    PartGradient(Part),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(name) => f.write_str(name),
            Self::Part(Part { layer, name, .. }) => write!(f, "`{name}` of layer {layer}"),
            Self::PartGradient(part) => write!(f, "the gradient of {}", Self::Part(part.clone())),
            Self::LeafGradient(name) => write!(f, "the gradient of {name}"),
            Self::Parameter { net, index } => write!(f, "parameter {index} of {net}"),
            Self::ParameterGradient { net, index } => {
                write!(f, "the gradient of parameter {index} of {net}")
            }
            Self::OptimizerState { optimizer, index, slot: 2 } => {
                write!(f, "the step count of {optimizer} for parameter {index}")
            }
            Self::OptimizerState { optimizer, index, slot } => {
                write!(f, "state {slot} of {optimizer} for parameter {index}")
            }
        }
    }
}

impl Evaluator {
    pub(super) fn subject(&self, subject: &Subject) -> Option<&Tensor> {
        let weights = |net: &str| self.nets.get(&self.checker.net_id(net)?);
        match subject {
            Subject::Part(_) | Subject::PartGradient(_) => None,
            Subject::Tensor(name) => self.tensors.get(name),
            Subject::LeafGradient(name) => {
                self.leaf_gradients.get(&self.checker.tensor(name)?.node?)?.as_ref()
            }
            Subject::Parameter { net, index } => weights(net)?.values.get(*index),
            Subject::ParameterGradient { net, index } => {
                weights(net)?.gradients.get(*index)?.as_ref()
            }
            Subject::OptimizerState { optimizer, index, slot } => {
                self.optimizers.get(optimizer)?.get(*index)?.get(*slot)
            }
        }
    }

    pub(super) fn subject_mut(&mut self, subject: &Subject) -> Option<&mut Tensor> {
        let Self { checker, nets, .. } = self;
        match subject {
            Subject::Part(_) | Subject::PartGradient(_) => None,
            Subject::Tensor(name) => self.tensors.get_mut(name),
            Subject::LeafGradient(name) => {
                self.leaf_gradients.get_mut(&checker.tensor(name)?.node?)?.as_mut()
            }
            Subject::Parameter { net, index } => {
                nets.get_mut(&checker.net_id(net)?)?.values.get_mut(*index)
            }
            Subject::ParameterGradient { net, index } => {
                nets.get_mut(&checker.net_id(net)?)?.gradients.get_mut(*index)?.as_mut()
            }
            Subject::OptimizerState { optimizer, index, slot } => {
                self.optimizers.get_mut(optimizer)?.get_mut(*index)?.get_mut(*slot)
            }
        }
    }
}

/// The subjects to compare after an instruction, which the checker has applied.
pub(super) fn after(
    checker: &Checker,
    instruction: &Instruction,
    has_step_counts: bool,
) -> Vec<Subject> {
    let parameters =
        |id| each_parameter(checker, id, |net, index| Subject::Parameter { net, index });
    let gradients =
        |id| each_parameter(checker, id, |net, index| Subject::ParameterGradient { net, index });
    let net =
        instruction.names_read().chain(&instruction.target).find_map(|name| checker.net_id(name));
    let is_observable = |name: &&Name| {
        checker
            .tensor(name)
            .is_some_and(|info| matches!(info.role, Role::Distributed | Role::Number))
    };
    let mut subjects =
        Vec::from_iter(instruction.written().filter(is_observable).cloned().map(Subject::Tensor));
    let leaves = checker.tensors().filter(|(_, info)| info.is_leaf);
    let leaves = leaves.map(|(name, _)| Subject::LeafGradient(name.clone()));
    match instruction.op {
        Op::Backward => {
            subjects.extend(leaves);
            checker.nets.keys().for_each(|&id| subjects.extend(gradients(Some(id))));
        }
        Op::Sequential | Op::Tie | Op::Parallelize | Op::FullyShard => {
            subjects.extend(parameters(net))
        }
        Op::ClipGradNorm | Op::ZeroGrad => subjects.extend(gradients(net)),
        Op::Step | Op::Save | Op::Load => {
            subjects.extend(parameters(net));
            if instruction.op != Op::Step {
                subjects.extend(gradients(net));
            }
            let optimizer = instruction.opt_name("optimizer").into_iter();
            subjects.extend(optimizer.flat_map(|name| state_of(checker, name, has_step_counts)));
        }
        // Compare all other tensors too: an in-place op must not change them, whatever storage the target shares.
        op if op.family() == Family::InPlace => {
            let others = checker.tensors().filter(|(name, info)| {
                info.role == Role::Distributed && Some(*name) != instruction.written()
            });
            subjects.extend(others.map(|(name, _)| Subject::Tensor(name.clone())).chain(leaves));
        }
        _ => {}
    }
    subjects
}

/// One subject for each parameter of a net, or none if no name holds the net any more.
fn each_parameter(
    checker: &Checker,
    id: Option<NetId>,
    subject: impl Fn(Name, usize) -> Subject,
) -> Vec<Subject> {
    let mut named = checker.names.nets_and_optimizers();
    let named = named.find(|(_, entity)| matches!(entity, Entity::Net(own) if Some(*own) == id));
    let Some((name, net)) = named.and_then(|(name, _)| Some((name, checker.net(name)?))) else {
        return Vec::new();
    };
    net.distinct().map(|(index, _)| subject(name.clone(), index)).collect()
}

fn state_of(checker: &Checker, name: &Name, has_step_counts: bool) -> Vec<Subject> {
    let (Some(optimizer), Some(net)) = (checker.optimizer(name), checker.net(name)) else {
        return Vec::new();
    };
    let has_count = has_step_counts && matches!(optimizer.kind, OptimizerKind::AdamW { .. });
    let count = optimizer.kind.state_tensors() + usize::from(has_count);
    let slots = |index| (0..count).map(move |slot| (index, slot));
    let subject = |(index, slot)| Subject::OptimizerState { optimizer: name.clone(), index, slot };
    net.distinct().flat_map(|(index, _)| slots(index)).map(subject).collect()
}
