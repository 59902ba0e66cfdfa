//! Refuses text whose meaning rests on two names sharing an object.
//!
//! In PyTorch, `g = w.grad` is the gradient itself, and `w -= step` also changes `w.detach()`. Our statements
//! copy instead. So a name that PyTorch would change along with another may not be read afterwards.

use std::collections::BTreeSet;

use super::Lowering;
use super::value::Value;
use crate::diagnostic::{Diagnostic, Result, problem, require};
use crate::{Checker, Name};

/// A change that PyTorch makes to a tensor, and for which we assign its name a new leaf.
#[derive(Clone, Copy)]
pub(super) enum Change {
    Values,
    ZeroGradient,
    DropGradient,
    RequiresGrad,
}

impl Change {
    /// Whether the tensor `other` would notice that PyTorch changes the tensor `name` in this way.
    fn reaches(self, checker: &Checker, name: &Name, other: &Name) -> bool {
        let (Some(changed), Some(other)) =
            (checker.tensor(name), checker.tensor(other).filter(|_| other != name))
        else {
            return false;
        };
        let shares_memory = other.sharing.memory == changed.sharing.memory;
        let is_same_object = shares_memory && (other.sharing.is_alias || changed.sharing.is_alias);
        let is_gradient = changed.node.is_some() && other.sharing.gradient_of == changed.node;
        let is_in_graph = changed.node.zip(other.node).is_some_and(|(leaf, node)| {
            checker.graph.is_shared(leaf) && checker.graph.reached_from(node).contains(&leaf)
        });
        is_same_object
            || is_in_graph
            || match self {
                Self::Values => shares_memory || is_gradient,
                Self::ZeroGradient => is_gradient,
                Self::DropGradient => false,
                Self::RequiresGrad => shares_memory && other.bases.contains(&changed.storage),
            }
    }

    fn refusal(self, name: &Name, other: &Name) -> Diagnostic {
        let what = match self {
            Self::Values => "values",
            Self::ZeroGradient | Self::DropGradient => "gradient",
            Self::RequiresGrad => "`requires_grad`",
        };
        problem!(
            Syntax,
            "`{other}` is not supported after a change to the {what} of `{name}`, whose memory, gradient or graph it shares"
        )
    }
}

/// Something that must be true of a tensor for our statements to mean what the text does.
pub(super) enum Claim {
    /// It is not a `.grad` to which a later backward has added.
    IsCurrent,
    /// It is no `.grad`.
    IsNoGradient,
    /// It is not a second name for a tensor that requires grad, which a statement can only give a view of.
    IsNoAlias,
    /// The change reaches none of these tensors.
    ReachesNoneOf(Change, BTreeSet<Name>),
}

impl Claim {
    pub fn verify(&self, checker: &Checker, name: &Name) -> Result<()> {
        let Some(tensor) = checker.tensor(name) else { return Ok(()) };
        match self {
            Self::IsCurrent => {
                require!(
                    !tensor.sharing.is_stale,
                    Syntax,
                    "`{name}` is not supported here: it is a `.grad` that a later backward has added to, so clone it"
                );
            }
            Self::IsNoGradient => {
                require!(
                    tensor.sharing.gradient_of.is_none(),
                    Syntax,
                    "changing a gradient is not supported, except by `.grad.zero_()`"
                );
            }
            Self::IsNoAlias => {
                require!(
                    !(tensor.sharing.is_alias && tensor.requires_grad),
                    Syntax,
                    "this is not supported on `{name}`, which is a second name for another tensor"
                );
            }
            Self::ReachesNoneOf(change, others) => {
                if let Some(other) =
                    others.iter().find(|other| change.reaches(checker, name, other))
                {
                    return Err(change.refusal(name, other));
                }
            }
        }
        Ok(())
    }
}

impl Lowering<'_> {
    /// Called whenever the text reads a name.
    pub(super) fn require_current(&mut self, name: &Name) {
        if self.reads_grad {
            self.claim(name, Claim::IsCurrent);
        }
    }

    /// Poisons the names that the change would reach in PyTorch.
    pub(super) fn before_change(&mut self, name: &Name, change: Change) -> Result<()> {
        if self.fresh.contains(name) {
            return Ok(());
        }
        let mut readable: BTreeSet<_> =
            self.names.values().flat_map(Value::held).cloned().collect();
        self.add_size(readable.len() / 8)?;
        let reached = |checker: &Checker| {
            Vec::from_iter(
                readable.iter().filter(|other| change.reaches(checker, name, other)).cloned(),
            )
        };
        let reached: BTreeSet<_> =
            self.sample(name, reached)?.into_iter().flat_map(|(_, names)| names).collect();
        for (holder, value) in &mut self.names {
            if value.held().any(|held| reached.contains(held)) {
                *value = Value::Refused(change.refusal(name, holder));
            }
        }
        // A later step may tie more names to this tensor than the first does.
        if self.step().is_some() {
            readable.retain(|other| !reached.contains(other));
            self.claim(name, Claim::ReachesNoneOf(change, readable));
        }
        Ok(())
    }
}
