//! The op table, which gives each op's parameters, its shape and dtype inference, and its value.

pub(crate) mod infer;
mod param;
mod table;

pub use param::{Absent, Kind, Param};
pub(crate) use table::APPROXIMATE;
pub use table::Op;

use crate::diagnostic::Result;
use crate::meaning::Meaning;
use infer::{Call, Meta};

/// A group of ops. Each has a section in `docs/ops.md`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Family {
    /// Creates a tensor without a tensor operand.
    Create,
    /// Copies, casts or moves a tensor.
    Convert,
    /// Works element by element, with broadcasting.
    Pointwise,
    /// Changes its first argument, and returns nothing.
    InPlace,
    /// Works along dimensions.
    Reduction,
    /// Rearranges elements. Its result counts as a view.
    Shape,
    /// Products, normalizations and losses.
    Neural,
    /// Gives a Python number, which pointwise ops take as an operand.
    Number,
    /// Nets, optimizers, gradients and checkpoints.
    Training,
    /// `expect` and `del`.
    Program,
}

/// One entry of the op table.
#[derive(Debug)]
#[non_exhaustive]
pub struct OpSpec {
    /// The op's name in programs.
    pub name: &'static str,
    /// A one-line description, for `docs/ops.md`.
    pub doc: &'static str,
    /// The op's family.
    pub family: Family,
    /// The op's parameters, in positional order.
    pub params: &'static [Param],
    pub(crate) rule: Rule,
}

/// How the checker and the evaluator treat an op.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rule {
    /// A function from tensors to a tensor.
    Function(Infer, Meaning, Keeps),
    /// A statement that changes the program's state. The checker and the evaluator each have code for it.
    Statement,
}

pub(crate) type Infer = fn(&Call<'_>) -> Result<Meta>;

/// The tensors that an op's result keeps, as a view or for its backward. No in-place op may change them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keeps {
    Nothing,
    /// The result counts as a view of the operands.
    View,
    /// The backward may need the operands.
    Operands,
    /// The backward may need the operands and the result.
    Everything,
}

impl Op {
    /// The op's name in programs.
    pub fn name(self) -> &'static str {
        self.spec().name
    }

    /// The op's family.
    pub fn family(self) -> Family {
        self.spec().family
    }

    /// The op that an in-place op such as `add_` applies, and for any other op that op itself.
    pub fn out_of_place(self) -> Self {
        let stem = self.name().strip_suffix('_').filter(|_| self.family() == Family::InPlace);
        stem.and_then(Self::from_name).unwrap_or(self)
    }

    /// Whether the op returns something that can be assigned.
    pub fn has_result(self) -> bool {
        match self.spec().rule {
            Rule::Function(..) => self.family() != Family::InPlace,
            Rule::Statement => {
                matches!(
                    self,
                    Self::Sequential
                        | Self::Sgd
                        | Self::AdamW
                        | Self::Forward
                        | Self::ClipGradNorm
                        | Self::Grad
                )
            }
        }
    }
}
