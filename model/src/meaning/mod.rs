//! What each op means: its value and its gradient on one device.
//!
//! Primitives on [`Var`] know their own gradients. Everything else is composed of them.

pub(crate) mod convert;
pub(crate) mod layers;
pub(crate) mod neural;
pub(crate) mod number;
pub(crate) mod pointwise;
mod primitives;
pub(crate) mod rearrange;
pub(crate) mod reduce;
mod tape;

use rustc_hash::FxHashMap;
use std::ops::Deref;

pub(crate) use tape::{Recording, Source, Tape, Var};

use crate::diagnostic::Result;
use crate::numeric::Tensor;
use crate::ops::infer::Call;
use crate::{Name, TensorInfo};

/// Computes an op's result, which the caller reshapes. The only possible error is an index out of range.
pub(crate) type Meaning = for<'a> fn(&Inputs<'a>) -> Result<Var<'a>>;

/// A checked instruction with the values of its operands.
pub(crate) struct Inputs<'a> {
    pub call: Call<'a>,
    pub tensors: &'a FxHashMap<Name, Tensor>,
    pub tape: &'a Tape,
    /// The result's metadata, as the checker inferred it.
    pub result: &'a TensorInfo,
}

impl<'a> Deref for Inputs<'a> {
    type Target = Call<'a>;

    fn deref(&self) -> &Call<'a> {
        &self.call
    }
}

impl<'a> Inputs<'a> {
    fn var_named(&self, name: &str) -> Var<'a> {
        let source = self.named(name).node.filter(|_| self.result.requires_grad).map(Source::Node);
        self.tape.input(self.tensors[name].clone(), source)
    }

    pub fn var(&self, param: &str) -> Var<'a> {
        self.var_named(self.name(param))
    }

    fn opt_var(&self, param: &str) -> Option<Var<'a>> {
        self.opt_name(param).map(|name| self.var_named(name))
    }
}
