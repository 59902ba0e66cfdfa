//! Translates the ops that compute a tensor from others, or change one in place.

use shardcheck_model::{
    Absent, DType, Family, Instruction, Op, Operand, Param, Role, TensorInfo, Value,
};

use super::{Call, Translator, call, list, quoted, spelling};

/// Whether an in-place op cannot run on one rank's rows of a net's output.
pub(super) fn needs_whole_tensor(op: Op) -> bool {
    matches!(op, Op::TrilInPlace | Op::TriuInPlace | Op::MaskedFillInPlace)
}

/// Whether PyTorch's fused attention would multiply the minus infinity of its mask by zero or less.
pub(super) fn scales_its_mask(op: &Instruction) -> bool {
    op.op == Op::Attention
        && op.flag("is_causal")
        && op.opt_float("scale").is_some_and(|scale| scale <= 0.0)
}

impl Translator {
    pub(super) fn function(&self, op: Call<'_>, result: &TensorInfo) -> String {
        use Op::*;
        let name = op.op.name();
        let [in_torch, in_functional] = ["torch", "F"].map(|module| format!("{module}.{name}"));
        let is_number = |param| match op.operand(param) {
            Operand::Number(_) => true,
            Operand::Tensor(name) => {
                self.checker.tensor(name).is_some_and(|info| info.role == Role::Number)
            }
        };
        let method =
            || call(&format!("{}.{name}", op.argument("input")), arguments(op).into_iter().skip(1));
        match op.op {
            Redistribute | FullTensor | ToLocal | FromLocal if self.is_plain => {
                op.argument("input")
            }
            FullTensor => format!("replicated({}, mesh)", op.argument("input")),
            Redistribute => {
                let at = list(op.written_placements(self.checker.mesh()));
                format!("{}.redistribute(mesh, {at})", op.argument("input"))
            }
            ToLocal | FromLocal => call(name, arguments(op)),
            Detach if !op.keywords(["requires_grad"]).is_empty() => {
                format!(
                    "{}.detach().requires_grad_({})",
                    op.argument("input"),
                    op.argument("requires_grad")
                )
            }
            _ if op.op.family() == Family::InPlace
                && self.outputs.contains(op.name("input"))
                && !needs_whole_tensor(op.op) =>
            {
                let mut arguments = arguments(op);
                arguments.insert(1, quoted(name));
                format!("{} = {}", op.argument("input"), call("change_output", arguments))
            }
            CrossEntropy if let Some(axis) = op.opt_string("parallel") => {
                let mut arguments = arguments_without(op, Some("parallel"));
                if self.is_plain {
                    return call(&in_functional, arguments);
                }
                arguments.push(format!("axis={}", quoted(axis)));
                call("parallel_cross_entropy", arguments)
            }
            _ if op.op.family() == Family::InPlace => method(),
            Clone | Detach | To | Contiguous | Expand | View | MaskedFill | Item => method(),
            Index => format!("{}[{}]", op.argument("input"), op.argument("indices")),
            Slice => call("torch.ops.aten.slice", arguments(op)),
            Split | Chunk | Unbind => {
                let mut arguments = arguments(op);
                // `part` is the last of the required arguments.
                let part = arguments.remove(if op.op == Unbind { 1 } else { 2 });
                if op.op == Split && op.ints("split_size").len() == 1 {
                    arguments[1] = arguments[1].replace(['[', ']'], "");
                }
                format!("{}[{part}]", call(&in_torch, arguments))
            }
            MaxIndices | MinIndices => {
                call(&format!("torch.{}", &name[..3]), arguments(op)) + ".indices"
            }
            Allclose => call(name, arguments(op)),
            Number => match op.opt_string("operator") {
                None => op.argument("input"),
                Some("abs") => call("abs", [op.argument("input")]),
                Some(operator) => {
                    format!("({}) {operator} ({})", op.argument("input"), op.argument("other"))
                }
            },
            Gt | Lt | Ge | Le | Eq | Ne if is_number("input") => {
                let mirrored = match op.op {
                    Gt => Lt,
                    Lt => Gt,
                    Ge => Le,
                    Le => Ge,
                    symmetric => symmetric,
                };
                call(&format!("torch.{}", mirrored.name()), arguments(op).into_iter().rev())
            }
            // PyTorch's `maximum` and `minimum` take no Python numbers.
            Maximum | Minimum => {
                let dtype = spelling::dtype(result.dtype);
                let operand = |param| match op.argument(param) {
                    number if is_number(param) => format!("torch.tensor({number}, dtype={dtype})"),
                    tensor => tensor,
                };
                call(&in_torch, ["input", "other"].map(operand))
            }
            Max | Min if op.opt_int("dim").is_some() => call(&in_torch, arguments(op)) + ".values",
            // PyTorch's reductions take no `keepdim` without a `dim`.
            Max | Min | Prod | Sum | Mean | All | Any if op.opt_ints("dim").is_none() => {
                let arguments = arguments_without(op, Some("keepdim"));
                let kept = op.flag("keepdim").then(|| format!(".reshape({})", list(&result.shape)));
                call(&in_torch, arguments) + &kept.unwrap_or_default()
            }
            VectorNorm => call("torch.linalg.vector_norm", arguments(op)),
            Gelu | Silu | Softplus | Linear | Embedding | LayerNorm | RmsNorm | Attention
            | CrossEntropy | MseLoss | L1Loss => call(&in_functional, arguments(op)),
            _ => call(&in_torch, arguments(op)),
        }
    }
}

/// The call's arguments: the required ones by position, and then by keyword those that differ from
/// their default.
fn arguments(op: Call<'_>) -> Vec<String> {
    arguments_without(op, None)
}

/// [`arguments`], but for one optional parameter that PyTorch's function does not take here.
fn arguments_without(op: Call<'_>, left_out: Option<&str>) -> Vec<String> {
    let (required, optional): (Vec<&Param>, Vec<&Param>) =
        op.op.spec().params.iter().partition(|param| param.absent == Absent::Required);
    let names = optional.iter().map(|param| param.name).filter(|&name| Some(name) != left_out);
    let keywords = names.filter_map(|name| {
        let keyword = op.keywords([name]).pop()?;
        // `dim=1` and `dim=[1]` are different overloads, and people write the first.
        let is_one_dim =
            name == "dim" && matches!(op.get(name), Some(Value::Ints(dims)) if dims.len() == 1);
        Some(if is_one_dim { keyword.replace(['[', ']'], "") } else { keyword })
    });
    let mut arguments: Vec<_> =
        required.iter().map(|param| op.argument(param.name)).chain(keywords).collect();
    // Autograd cannot record a reduction that casts to an integer.
    if op.op.family() == Family::Reduction && op.get("dtype") == Some(&Value::DType(DType::Int64)) {
        arguments[0] += ".detach()";
    }
    // PyTorch 2.16 rounds a mean's result, where the language and older versions round its input.
    if op.op == Op::Mean && op.opt_dtype("dtype") == Some(DType::BFloat16) {
        arguments[0] += ".bfloat16()";
    }
    arguments
}
