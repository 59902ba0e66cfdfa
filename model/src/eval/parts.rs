//! Checks a deep net one part at a time.
//!
//! An error bound grows with every layer, until it would admit a gross error. So the target shows the
//! activations between a net's parts, and their gradients. Each is compared, and the model continues from it.

use std::collections::HashMap;

use super::compare::judge;
use super::{Counts, Evaluator, Mismatch, Subject};
use crate::diagnostic::Result;
use crate::meaning::layers;
use crate::numeric::Tensor;
use crate::{DType, Instruction, Layer, Name, Net, Observed, Op};

/// An activation of one forward of a net.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Part {
    /// Tells the forward from the program's others: it is the [serial](crate::Checker::serial) before it.
    pub forward: u64,
    /// The layer's position.
    pub layer: usize,
    /// One of the layer's [parts](Layer::parts).
    pub name: Name,
}

/// What the target has shown of the present instruction's parts, and how that compares.
#[derive(Default)]
pub(crate) struct Parts {
    observed: HashMap<Subject, Observed>,
    counts: Counts,
    mismatch: Option<(Subject, Mismatch)>,
}

impl Parts {
    /// Returns the target's tensor if it has shown one that is right, and otherwise the model's.
    pub fn settle(&mut self, subject: Subject, expected: Tensor) -> Tensor {
        let Some(observed) = self.observed.get(&subject).filter(|_| self.mismatch.is_none()) else {
            return expected;
        };
        match judge(&expected, observed, &mut self.counts) {
            Ok(_) => observed.tensor(),
            Err(mismatch) => {
                self.mismatch = Some((subject, mismatch));
                expected
            }
        }
    }
}

fn parts_of(net: &Net, ran: &[usize], forward: u64) -> Vec<Part> {
    let of_layer = |&layer: &usize| {
        net.layers[layer].parts().iter().map(move |&name| Part {
            forward,
            layer,
            name: name.into(),
        })
    };
    ran.iter().flat_map(of_layer).collect()
}

impl Evaluator {
    /// The parts to read after a forward or a backward of a deep net, followed by the subjects that
    /// [`apply`](Self::apply) would return. It is `None` for any other instruction, and for an invalid one.
    pub fn subjects_with_parts(&self, instruction: &Instruction) -> Option<Vec<Subject>> {
        let mut subjects: Vec<_> = match instruction.op {
            Op::Forward if !instruction.ranks_diverge() => self.activations(instruction)?,
            Op::Backward if !self.checked_by_parts.is_empty() => {
                let reached = self
                    .checker
                    .graph
                    .reached_from(self.checker.tensor(instruction.name("input"))?.node?);
                let of_node = |&node: &u64| {
                    let pass = self.checker.graph[node].history()?.pass.as_ref()?;
                    Some(parts_of(&self.checker.nets[&pass.net], &pass.layers, node))
                };
                let forwards = reached.iter().filter(|node| self.checked_by_parts.contains(node));
                forwards.filter_map(of_node).flatten().map(Subject::PartGradient).collect()
            }
            _ => return None,
        };
        let mut after = (!subjects.is_empty() || instruction.op == Op::Forward)
            .then(|| self.checker.clone())?;
        after.apply(instruction).ok()?;
        subjects.extend(super::subjects::after(&after, instruction, self.has_step_counts));
        Some(subjects)
    }

    /// The last layer's output is left out, since that is the statement's result.
    fn activations(&self, forward: &Instruction) -> Option<Vec<Subject>> {
        let (net, input) =
            (self.checker.net(forward.name("net"))?, self.tensors.get(forward.name("input"))?);
        let ran = net.layers_except(forward.ints("skip")).ok()?;
        let is_narrow = [net.compute_dtype(), input.dtype].contains(&DType::BFloat16);
        let has_bad_index = matches!(net.layers[ran[0]], Layer::Embedding { rows, .. }
            if input.data.iter().any(|index| !(0.0..rows as f64).contains(&index.value)));
        let mut parts = (layers::is_deep(net, &ran, is_narrow) && !has_bad_index)
            .then(|| parts_of(net, &ran, self.checker.serial()))?;
        parts.pop();
        Some(parts.into_iter().map(Subject::Part).collect())
    }

    /// Applies an instruction that has [parts](Self::subjects_with_parts), given those that the target has
    /// shown. Returns the first of them that is wrong. The other subjects are then compared as usual.
    pub fn apply_by_parts(
        &mut self,
        instruction: &Instruction,
        observed: impl IntoIterator<Item = (Subject, Observed)>,
    ) -> Result<Option<(Subject, Mismatch)>> {
        let (serial, observed) = (self.checker.serial(), observed.into_iter().collect());
        self.parts.replace(Some(Parts { observed, ..Parts::default() }));
        let applied = self.apply(instruction);
        let Parts { counts, mismatch, .. } = self.parts.take().unwrap_or_default();
        self.counts.checked += counts.checked;
        self.counts.unchecked += counts.unchecked;
        self.checked_by_parts.extend(self.recordings.contains_key(&serial).then_some(serial));
        applied.map(|_| mismatch)
    }
}
