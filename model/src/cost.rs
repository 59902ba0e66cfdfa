//! A rough estimate of what computing a program's values takes, so that too large a one is refused at once.

use crate::census::inner_elements;
use crate::diagnostic::{Result, problem};
use crate::limits::{MAX_HELD_ELEMENTS, MAX_WORK};
use crate::ops::infer::Call;
use crate::shape::numel;
use crate::{Checker, Entity, Family, Instruction, Net, Op, TensorInfo};

/// What any instruction costs, in element operations.
const OVERHEAD: u64 = 256;
/// A recording holds about one element for this many bytes of what the runtime's graph may hold.
const GRAPH_BYTES_PER_ELEMENT: usize = 64;

#[derive(Default)]
pub(crate) struct Cost {
    work: u64,
}

impl Cost {
    /// Applies an instruction that runs `repeats` times, unless it is too costly.
    pub fn apply(
        &mut self,
        checker: &mut Checker,
        instruction: &Instruction,
        repeats: u64,
    ) -> Result<()> {
        let plan = checker.plan(instruction)?;
        let (work, scratch) = demands(&Call { instruction, checker }, plan.result());
        checker.commit(instruction, plan);
        self.work = self.work.saturating_add(work.saturating_add(OVERHEAD).saturating_mul(repeats));
        let held = held_elements(checker) + scratch;
        let error = if held > MAX_HELD_ELEMENTS {
            problem!(
                Limit,
                "the model would hold {held} elements, over the limit of {MAX_HELD_ELEMENTS}"
            )
        } else if self.work > MAX_WORK {
            problem!(Limit, "computing the values would take over {MAX_WORK} operations")
        } else {
            return Ok(());
        };
        Err(error.at(instruction.position).within(instruction.op.name(), instruction.step))
    }
}

fn weights(net: &Net) -> usize {
    net.parameters.iter().map(|parameter| numel(&parameter.spec.shape)).sum()
}

/// The operations of an instruction with its backward, and the elements that it holds in passing.
fn demands(call: &Call<'_>, result: Option<&TensorInfo>) -> (u64, usize) {
    let weights = call.names_read().find_map(|name| call.checker.net(name)).map_or(0, weights);
    let Some(result) = result else { return (weights as u64, 0) };
    let sizes = call.tensors().chain([result]).map(|tensor| numel(&tensor.shape));
    let elements = sizes.fold(inner_elements(call, result), usize::max);
    let width = |tensor: &TensorInfo| tensor.shape.last().map_or(1, |&size| size.max(1));
    let work = match call.op {
        Op::Forward => weights * (numel(&result.shape) / width(result)),
        Op::Matmul | Op::Linear => {
            numel(&result.shape) * call.tensors().take(1).map(width).sum::<usize>()
        }
        Op::Attention => elements * width(result),
        _ => elements + weights,
    };
    let copies = if matches!(call.op.family(), Family::Reduction | Family::Neural) { 4 } else { 1 };
    (work as u64 * if result.requires_grad { 3 } else { 1 }, copies * elements)
}

fn held_elements(checker: &Checker) -> usize {
    let named = checker.names().map(|(name, entity)| match entity {
        Entity::Tensor(info) => numel(&info.shape) * (1 + usize::from(info.is_leaf)),
        Entity::Optimizer(optimizer) => {
            checker.net(name).map_or(0, weights) * optimizer.kind.state_tensors()
        }
        Entity::Net(_) => 0,
    });
    let with_gradients = checker.nets.values().map(|net| 2 * weights(net));
    let recorded =
        checker.graph.histories().map(|history| history.holding.bytes / GRAPH_BYTES_PER_ELEMENT);
    named.chain(with_gradients).chain(recorded).sum()
}
