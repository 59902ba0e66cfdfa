//! The op table: for each op its parameters, what it gives, and what it means.

mod derived;
pub(crate) mod infer;
mod param;
mod table;

pub use derived::DerivedOp;
pub use param::{Absent, Kind, Param};
pub(crate) use table::APPROXIMATE;
pub use table::Op;

use crate::diagnostic::Result;
use crate::meaning::Meaning;
use infer::{Call, Meta};

/// A group of ops, as the reference lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Family {
    /// Makes a tensor from nothing.
    Create,
    /// Copies, casts or moves a tensor.
    Convert,
    /// Works element by element, with broadcasting.
    Pointwise,
    /// Changes its first argument, and gives nothing.
    InPlace,
    /// Works along dimensions.
    Reduction,
    /// Rearranges elements. Its result counts as a view.
    Shape,
    /// Products, normalizations and losses.
    Neural,
    /// Nets, optimizers, gradients and checkpoints.
    Training,
    /// `expect` and `del`.
    Program,
}

/// One entry of the op table.
#[derive(Debug)]
#[non_exhaustive]
pub struct OpSpec {
    /// Its name in programs.
    pub name: &'static str,
    /// One line about it.
    pub doc: &'static str,
    /// Its group.
    pub family: Family,
    /// Its parameters, in positional order.
    pub params: &'static [Param],
    pub(crate) rule: Rule,
}

/// How the checker and the evaluator treat an op.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rule {
    /// A function from tensors to a tensor.
    Function(Infer, Meaning, Keeps),
    /// A statement about the program's state, with code of its own in both.
    Statement,
}

pub(crate) type Infer = fn(&Call<'_>) -> Result<Meta>;

/// What an op's result holds on to, which no in-place op may then change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keeps {
    Nothing,
    /// It counts as a view of its operands.
    View,
    /// Its backward may need its operands.
    Operands,
    /// Its backward may need its operands and its result.
    Everything,
}

impl Op {
    /// Its name in programs.
    pub fn name(self) -> &'static str {
        self.spec().name
    }

    /// Its group.
    pub fn family(self) -> Family {
        self.spec().family
    }

    /// Whether it gives something that a name can hold.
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
