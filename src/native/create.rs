//! The ops that create tensors.

use shardcheck_core::{Placement, Result, Tensor, bf16};
use shardcheck_model::{DType, Instruction, Op};
use shardcheck_verify::contract::{Data, Work};

use super::convert;
use super::executor::Executor;

/// Evaluates `$make` with `$typed` bound to the values as a slice of the dtype's element type.
macro_rules! with_elements {
    ($dtype:expr, $values:expr, |$typed:ident| $make:expr) => {
        match $dtype {
            DType::Bool => with_elements!(@ $values, |value| value != 0.0, $typed, $make),
            DType::Int64 => with_elements!(@ $values, |value| value as i64, $typed, $make),
            DType::BFloat16 => with_elements!(@ $values, |value| bf16::from_f32(value as f32), $typed, $make),
            DType::Float32 => with_elements!(@ $values, |value| value as f32, $typed, $make),
        }
    };
    (@ $values:expr, $narrow:expr, $typed:ident, $make:expr) => {{
        let $typed = &$values.map($narrow).collect::<Vec<_>>()[..];
        $make
    }};
}

impl Executor<'_> {
    /// Creates a tensor. Random values and the parts of a `Partial` tensor come from the verifier, so
    /// that the model has the same ones. All else uses the runtime's own constructors.
    pub(super) fn create(&self, Work { instruction, data }: &Work) -> Result<Tensor> {
        let rank = self.mesh.rank();
        if instruction.op == Op::ScalarTensor {
            let dtype = convert::dtype(instruction.dtype("dtype"));
            return rank.scalar(convert::scalar(instruction.number("s")), dtype);
        }
        let shape = match instruction.op {
            Op::Tensor => instruction.literal("data").shape.clone(),
            _ => convert::all_unsigned(instruction.ints("size"))?,
        };
        let at = convert::placements(instruction, self.axes, shape.len())?;
        let needs_data = matches!(instruction.op, Op::Randn | Op::Normal | Op::Rand | Op::Randint)
            || at.iter().any(|placement| matches!(placement, Placement::Partial(_)));
        let tensor = match data {
            Data::Tensor(data) if needs_data => {
                let part = &data.parts[rank.index()];
                let values = part.values.iter().copied();
                let local =
                    with_elements!(part.dtype, values, |typed| rank.tensor(typed, &part.shape))?;
                self.mesh.from_local(&local, &shape, &at)?
            }
            _ => self.construct(instruction, &shape, &at)?,
        };
        if instruction.flag("requires_grad") { tensor.requiring_grad() } else { Ok(tensor) }
    }

    /// Creates a tensor with the runtime's constructors. Random ops only get here with invalid
    /// arguments, for which the verifier has no data.
    fn construct(
        &self,
        instruction: &Instruction,
        shape: &[usize],
        at: &[Placement],
    ) -> Result<Tensor> {
        let dtype = instruction.opt_dtype("dtype");
        match instruction.op {
            Op::Tensor => {
                let literal = instruction.literal("data");
                let values = literal.values.iter().map(|number| number.to_f64());
                let dtype = dtype.unwrap_or_else(|| literal.dtype());
                with_elements!(dtype, values, |typed| self.mesh.tensor(typed, shape, at))
            }
            Op::Full => {
                let value = instruction.number("fill_value");
                let dtype = convert::dtype(dtype.unwrap_or(value.dtype()));
                self.mesh.full(shape, convert::scalar(value), dtype, at)
            }
            Op::Randint => {
                let (low, high) = (instruction.int("low"), instruction.int("high"));
                let dtype = convert::dtype(instruction.dtype("dtype"));
                self.mesh.randint(low, high, shape, 0, at)?.to(dtype)
            }
            _ => self.mesh.randn(shape, convert::dtype(instruction.dtype("dtype")), 0, at),
        }
    }
}
