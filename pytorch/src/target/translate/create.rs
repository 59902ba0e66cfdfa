//! Translates the ops that create tensors.

use shardcheck_model::{DType, Dense, Op, Placement, Reduction, TensorInfo};
use shardcheck_verify::contract::Data;

use super::{Call, Translator, Untranslatable, Values, call, list, spelling};

impl Translator {
    pub(super) fn create(
        &mut self,
        op: Call<'_>,
        data: &Data,
        result: &TensorInfo,
    ) -> Result<String, Untranslatable> {
        let Data::Tensor(data) = data else { return Err("a new tensor has no data".to_owned()) };
        let at = &data.layout.placements;
        let partials = at.iter().filter_map(|placement| match placement {
            Placement::Partial(Reduction::Avg) => Some(Reduction::Sum),
            Placement::Partial(reduction) => Some(*reduction),
            _ => None,
        });
        let partials: Vec<_> = partials.collect();
        let placed = |made: String| vec![made, "mesh".to_owned(), list(at)];
        let mut made = if self.is_plain || op.op == Op::ScalarTensor {
            self.whole(op, result)?
        } else if partials.is_empty() {
            call("distribute", placed(self.whole(op, result)?))
        } else if partials.iter().any(|&each| each != partials[0]) {
            return Err("PyTorch gives no order to pending reductions of mixed kinds".to_owned());
        } else if self.values == Values::Random {
            call("as_parts", placed(self.whole(op, result)?))
        } else {
            let part = self.elements(data.parts.clone());
            call("from_part", [placed(part), vec![list(&data.shape)]].concat())
        };
        if let Some(flag) = op.get("requires_grad").and(op.changing("requires_grad")) {
            made += &format!(".requires_grad_({flag})");
        } else if result.requires_grad {
            made += ".requires_grad_()";
        }
        Ok(made)
    }

    fn whole(&mut self, op: Call<'_>, result: &TensorInfo) -> Result<String, Untranslatable> {
        let (callee, params): (_, &[_]) = match op.op {
            Op::Randn if self.values == Values::Random => ("torch.randn", &["size"]),
            Op::Rand if self.values == Values::Random => ("torch.rand", &["size"]),
            Op::Normal if self.values == Values::Random => {
                ("torch.normal", &["mean", "std", "size"])
            }
            Op::Randint if self.values == Values::Random => {
                ("torch.randint", &["low", "high", "size"])
            }
            Op::Full if self.values == Values::Random => ("torch.full", &["size", "fill_value"]),
            Op::ScalarTensor if self.values == Values::Random => ("torch.tensor", &["s"]),
            _ => {
                let whole = op.data(self.checker.mesh()).map_err(|mistake| mistake.message)?;
                return Ok(self.elements(vec![whole]));
            }
        };
        let is_default = op.op == Op::Randn && result.dtype == DType::Float32;
        let dtype = (!is_default).then(|| format!("dtype={}", spelling::dtype(result.dtype)));
        Ok(call(callee, params.iter().map(|param| op.argument(param)).chain(dtype)))
    }

    /// An expression for these values: one tensor for all ranks, or one for each rank.
    pub(super) fn elements(&mut self, tensors: Vec<Dense>) -> String {
        match (self.values, &tensors[..]) {
            (Values::Given, _) => {
                self.given.push(tensors);
                format!("given[{}]", self.given.len() - 1)
            }
            (_, [whole]) => spelling::tensor(whole),
            _ => format!("{}[rank]", list(tensors.iter().map(spelling::tensor))),
        }
    }
}
