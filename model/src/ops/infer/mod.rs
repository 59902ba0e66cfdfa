//! Shape and dtype inference for each op.
//!
//! An error whose cause [binds runtimes](crate::Cause::binds_runtimes) must be one that PyTorch raises too.
//! Where PyTorch accepts a call and the language does not, the cause is `Language`.

pub(crate) mod create;
pub(crate) mod neural;
pub(crate) mod number;
pub(crate) mod pointwise;
pub(crate) mod rearrange;
pub(crate) mod reduce;

use std::ops::Deref;

use crate::diagnostic::{Result, require};
use crate::{Checker, DType, Instruction, Kind, Role, TensorInfo, Value};

pub(crate) struct Meta {
    pub shape: Vec<usize>,
    pub dtype: DType,
}

fn meta(shape: impl Into<Vec<usize>>, dtype: DType) -> Result<Meta> {
    Ok(Meta { shape: shape.into(), dtype })
}

/// An instruction with the checker that knows its operands. Its names are defined, and of the right kinds.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub instruction: &'a Instruction,
    pub checker: &'a Checker,
}

impl Deref for Call<'_> {
    type Target = Instruction;

    fn deref(&self) -> &Instruction {
        self.instruction
    }
}

impl<'a> Call<'a> {
    pub fn named(&self, name: &str) -> &'a TensorInfo {
        self.checker.tensor(name).expect("names are checked before inference")
    }

    pub fn info(&self, param: &str) -> &'a TensorInfo {
        self.named(self.name(param))
    }

    pub fn opt_info(&self, param: &str) -> Option<&'a TensorInfo> {
        self.opt_name(param).map(|name| self.named(name))
    }

    pub fn input(&self) -> &'a TensorInfo {
        self.info("input")
    }

    /// Every tensor that the instruction reads, in order.
    pub fn tensors(&self) -> impl Iterator<Item = &'a TensorInfo> {
        self.instruction.names_read().filter_map(|name| self.checker.tensor(name))
    }

    /// The input's dtype, or the `dtype` argument to which it is first cast.
    pub fn cast_dtype(&self) -> DType {
        self.requested_dtype().unwrap_or(self.input().dtype)
    }

    pub fn requested_dtype(&self) -> Option<DType> {
        self.get("dtype").and_then(|_| self.opt_dtype("dtype"))
    }

    /// The parameter of the second operand, which PyTorch names differently from op to op.
    pub fn second(&self) -> &'static str {
        self.op.spec().params[1].name
    }

    /// The dtype to which the operands of a pointwise op are promoted.
    ///
    /// Tensors with dimensions decide. 0-d tensors, and after them numbers, count only if their
    /// category (bool, integer, float) is higher.
    pub fn promoted_dtype(&self) -> DType {
        let mut by_priority = [None; 3];
        for (param, value) in self.arguments() {
            let (priority, dtype) = match value {
                _ if matches!(param.name, "condition" | "alpha") => continue,
                Value::Name(name) if self.named(name).role == Role::Number => {
                    (2, self.named(name).dtype)
                }
                Value::Name(name) => {
                    (usize::from(self.named(name).shape.is_empty()), self.named(name).dtype)
                }
                Value::Number(number) if matches!(param.kind, Kind::Operand | Kind::Number) => {
                    (2, number.dtype())
                }
                _ => continue,
            };
            by_priority[priority] = by_priority[priority].max(Some(dtype));
        }
        let outranks = |first: DType, later: DType| {
            if later.category() > first.category() { later } else { first }
        };
        by_priority.into_iter().flatten().reduce(outranks).unwrap_or(DType::Float32)
    }
}

fn floating(dtype: DType) -> Result<DType> {
    require!(dtype.is_float(), DType, "the input must be float32 or bfloat16, not {dtype}");
    Ok(dtype)
}

fn numeric(dtype: DType) -> Result<DType> {
    require!(dtype != DType::Bool, DType, "a bool operand is not supported");
    Ok(dtype)
}
