//! The primitive behind every pointwise op, and casts.

use std::hash::{Hash, Hasher};

use arrayvec::ArrayVec;

use crate::autograd::Keep;
use crate::device::kernel::MapOp;
use crate::device::{Array, Input};
use crate::dispatch::rule::{
    Function, Linearity, LocalCall, Primitive, Rule, broadcast, broadcast_labels,
};
use crate::error::ensure;
use crate::fault::{Fault, Faults};
use crate::layout::Meta;
use crate::{DType, Operand, Result, Scalar, Tensor};

struct Elementwise {
    name: &'static str,
    op: MapOp,
    dtype: DType,
    /// For each operand, its value if it is a number.
    numbers: ArrayVec<Option<Scalar>, 3>,
    faults: Faults,
}

impl Elementwise {
    /// Whether operand `index` is a tensor or zero: only those can be added to each rank's part of
    /// a `Partial(Sum)` tensor.
    fn is_splittable(&self, index: usize) -> bool {
        self.numbers[index].is_none_or(|number| number.to_f32() == 0.0)
    }

    fn linear(&self, first: DType) -> Linearity {
        match self.op {
            _ if self.dtype == DType::Bool && self.op != MapOp::Copy => Linearity::No,
            MapOp::Copy if first == self.dtype => Linearity::Always,
            // Integer parts may cancel exactly, which they no longer do once each is rounded.
            MapOp::Copy if self.dtype.is_float() && first.is_float() => Linearity::Jointly,
            MapOp::Neg => Linearity::Jointly,
            MapOp::Relu if self.faults.has(Fault::NonlinearOnPartial) => Linearity::Jointly,
            MapOp::AddScaled if self.is_splittable(0) && self.is_splittable(1) => {
                Linearity::Jointly
            }
            MapOp::Mul => Linearity::InEach,
            MapOp::Div if self.numbers[0].is_none() => Linearity::InFirst,
            MapOp::Select if self.is_splittable(1) && self.is_splittable(2) => Linearity::InRest,
            _ => Linearity::No,
        }
    }
}

impl Hash for Elementwise {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let kind = |index: usize| {
            u32::from(self.numbers[index].is_some()) + 2 * u32::from(self.is_splittable(index))
        };
        let kinds = (0..self.numbers.len()).fold(0, |kinds, index| 4 * kinds + kind(index));
        hasher.write_u32(kinds << 16 | (self.op as u32) << 8 | self.dtype as u32);
        if self.faults.has(Fault::ScalarKeyLeak) {
            self.numbers.iter().flatten().for_each(|number| number.to_f32().to_bits().hash(hasher));
        }
    }
}

impl Primitive for Elementwise {
    fn name(&self) -> &'static str {
        self.name
    }

    fn rule(&self, inputs: &[&Meta]) -> Result<Rule, String> {
        let shape = broadcast(inputs.iter().map(|input| input.shape()))?;
        let rule = Rule::new(&shape, self.dtype, self.linear(inputs[0].dtype()));
        Ok(rule.inputs(inputs.iter().map(|input| broadcast_labels(input.shape(), &shape))))
    }

    fn has_number(&self) -> bool {
        self.numbers.iter().any(Option::is_some)
    }
}

impl Function for Elementwise {
    fn run(&self, call: &LocalCall<'_>) -> Result<Array> {
        let (mut arrays, mut inputs) = (call.inputs.iter().copied(), ArrayVec::<_, 3>::new());
        for number in &self.numbers {
            inputs.extend(number.map(Input::Number).or_else(|| arrays.next().map(Input::Array)));
        }
        let out = Array::empty(call.inputs[0].pool(), &call.output.shape, call.dtype)?;
        out.assign(self.op, &inputs)?;
        Ok(out)
    }
}

/// Applies `op` to up to three operands as they are. The result has no history.
pub(super) fn map(
    name: &'static str,
    op: MapOp,
    operands: &[Operand<'_>],
    dtype: DType,
) -> Result<Tensor> {
    let (mut tensors, mut numbers) = (ArrayVec::<&Tensor, 3>::new(), ArrayVec::new());
    for operand in operands {
        match *operand {
            Operand::Tensor(tensor) => {
                tensors.push(tensor);
                numbers.push(None);
            }
            Operand::Number(number) => numbers.push(Some(number)),
        }
    }
    ensure!(!tensors.is_empty(), name, "one of its operands must be a tensor");
    let faults = tensors[0].rank().0.faults;
    Tensor::call(&Elementwise { name, op, dtype, numbers, faults }, &tensors)
}

/// PyTorch's result type: a tensor without dimensions, and after it a number, counts only if it is
/// of a higher category than all that come before.
pub(super) fn promote(operands: &[Operand<'_>]) -> DType {
    let precedence = |operand: &Operand<'_>| match operand {
        Operand::Tensor(tensor) if tensor.ndim() > 0 => 2,
        Operand::Tensor(_) => 1,
        Operand::Number(_) => 0,
    };
    if let [first, rest @ ..] = operands
        && rest.iter().all(|other| other.dtype() == first.dtype())
    {
        return first.dtype();
    }
    let ranked =
        operands.iter().map(|each| (each.dtype().category(), precedence(each), each.dtype()));
    ranked.max().map_or(DType::F32, |(.., dtype)| dtype)
}

/// Calls `body` with each tensor among `operands` cast to `dtype`.
pub(super) fn with_casts<const N: usize>(
    operands: [Operand<'_>; N],
    dtype: DType,
    body: impl FnOnce([Operand<'_>; N]) -> Result<Tensor>,
) -> Result<Tensor> {
    if operands.iter().all(|operand| operand.tensor().is_none_or(|tensor| tensor.dtype() == dtype))
    {
        return body(operands);
    }
    let mut casts = [const { None }; N];
    for (cast, operand) in casts.iter_mut().zip(operands) {
        let other = operand.tensor().filter(|tensor| tensor.dtype() != dtype);
        *cast = other.map(|tensor| tensor.to(dtype)).transpose()?;
    }
    body(std::array::from_fn(|at| casts[at].as_ref().map_or(operands[at], Operand::Tensor)))
}

impl Tensor {
    fn cast(&self, name: &'static str, dtype: DType) -> Result<Self> {
        let cast = map(name, MapOp::Copy, &[self.into()], dtype)?;
        Ok(cast.record([self], Keep::Nothing, |ctx| Ok(ctx.grad.clone())))
    }

    /// This tensor if it has `dtype`, else a cast. Floats become integers by truncation.
    pub fn to(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() { Ok(self.clone()) } else { self.cast("to", dtype) }
    }

    /// An independent copy, through which gradients flow: PyTorch's `clone`.
    pub fn copy(&self) -> Result<Self> {
        self.cast("clone", self.dtype())
    }
}
