//! A rough estimate of a program's memory and time, so that an oversized program is refused before it runs.

use crate::census::inner_elements;
use crate::diagnostic::{Result, problem};
use crate::limits::{MAX_HELD_ELEMENTS, MAX_MESH_ELEMENTS, MAX_WORK};
use crate::ops::infer::Call;
use crate::shape::numel;
use crate::{Checker, Family, Instruction, Net, Op, TensorInfo};

/// The fixed cost of an instruction, in element operations.
const OVERHEAD: u64 = 256;

#[derive(Default)]
pub(crate) struct Cost {
    work: u64,
}

impl Cost {
    /// Applies an instruction that runs `repeats` times, and fails if the program is now over a limit.
    pub fn apply(
        &mut self,
        checker: &mut Checker,
        instruction: &Instruction,
        repeats: u64,
    ) -> Result<()> {
        let effect = checker.plan(instruction)?;
        let (work, scratch) = demands(&Call { instruction, checker }, effect.result());
        checker.commit(instruction, effect);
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
        Err(instruction.locate(error))
    }
}

/// The element operations of an instruction and its backward, and the temporary elements that it needs.
fn demands(call: &Call<'_>, result: Option<&TensorInfo>) -> (u64, usize) {
    let weights =
        call.names_read().find_map(|name| call.checker.net(name)).map_or(0, Net::elements);
    let Some(result) = result else { return (weights as u64, 0) };
    let sizes = call.tensors().chain([result]).map(|tensor| numel(&tensor.shape));
    let elements = sizes.fold(inner_elements(call, result), usize::max);
    let width = |tensor: &TensorInfo| tensor.shape.last().map_or(1, |&size| size.max(1));
    let work = match call.op {
        Op::Forward => weights * (numel(&result.shape) / width(result)),
        Op::Matmul | Op::Mm | Op::Bmm | Op::Mv | Op::Dot | Op::Linear => {
            numel(&result.shape) * call.tensors().take(1).map(width).sum::<usize>()
        }
        Op::Attention => elements * width(result),
        _ => elements + weights,
    };
    let copies = if matches!(call.op.family(), Family::Reduction | Family::Neural) { 4 } else { 1 };
    (work as u64 * if result.requires_grad { 3 } else { 1 }, copies * elements)
}

/// The elements of the nets with their gradients and their optimizers' state.
fn trained_elements(checker: &Checker, copies: impl Fn(&Net) -> usize) -> usize {
    let states = checker.names.nets_and_optimizers().filter_map(|(name, _)| {
        Some((checker.optimizer(name)?.kind.state_tensors(), checker.net(name)?))
    });
    let with_gradients = checker.nets.values().map(|net| (2, net));
    states.chain(with_gradients).map(|(tensors, net)| tensors * net.elements() * copies(net)).sum()
}

fn held_elements(checker: &Checker) -> usize {
    (checker.names.tensor_footprint() + checker.graph.footprint()).model_elements
        + trained_elements(checker, |_| 1)
}

/// Refuses the instruction that was just applied, if the ranks would now hold too much.
pub(crate) fn check_mesh_elements(checker: &Checker, instruction: &Instruction) -> Result<()> {
    let (mesh, ranks) = (checker.mesh(), checker.mesh().ranks());
    let copies = |net: &Net| match net.fsdp {
        Some(fsdp) => ranks / mesh.axes[fsdp.shard_axis].size,
        // An unused net has no data yet, and may still be sharded.
        None if !net.in_use => 1,
        None => ranks,
    };
    let held =
        ranks * checker.names.tensor_footprint().model_elements + trained_elements(checker, copies);
    if held <= MAX_MESH_ELEMENTS {
        return Ok(());
    }
    let error = problem!(
        Limit,
        "the ranks would hold {held} elements, over the limit of {MAX_MESH_ELEMENTS}"
    );
    Err(instruction.locate(error))
}
