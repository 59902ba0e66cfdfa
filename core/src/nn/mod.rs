//! Layers and their parameters.
//!
//! A layer is built without a mesh and holds no data. Each rank makes its own shard of a parameter
//! when that is first needed, so a model may be far larger than one rank's memory.

mod init;
mod layers;
mod linear;
mod llama;
mod parameter;
mod recompute;
mod sequential;
mod transformer;

use std::rc::Rc;

pub use init::Init;
pub use layers::{Activation, Embedding, LayerNorm};
pub use linear::Linear;
pub use llama::{GroupedQueryAttention, LlamaBlock, RmsNorm};
pub use parameter::Parameter;
pub(crate) use parameter::{Claim, GatheredGuard};
pub use recompute::Recomputed;
pub use sequential::Sequential;
pub use transformer::{CausalSelfAttention, TransformerBlock};

use crate::{Mesh, Placement, Result, Tensor};

/// A function with parameters.
///
/// ```
/// use shardcheck_core::nn::{Linear, Module, Parameter, prefixed};
/// use shardcheck_core::{Result, Tensor};
///
/// struct Residual(Linear);
///
/// impl Module for Residual {
///     fn forward(&self, input: &Tensor) -> Result<Tensor> {
///         input.add(&self.0.forward(input)?)
///     }
///
///     fn named_parameters(&self) -> Vec<(String, Parameter)> {
///         prefixed([("inner", &self.0 as &dyn Module)])
///     }
/// }
///
/// assert_eq!(Residual(Linear::new(4, 4)).named_parameters()[0].0, "inner.weight");
/// ```
pub trait Module {
    /// Computes the output.
    fn forward(&self, input: &Tensor) -> Result<Tensor>;

    /// Every parameter with its path, in a fixed order. A tied parameter appears once per use.
    fn named_parameters(&self) -> Vec<(String, Parameter)>;

    /// Starts gathering what the next [`Module::forward`] needs, and says whether there is
    /// anything. A container calls this on the next child before it runs the current one.
    fn prefetch(&self) -> Result<bool> {
        Ok(false)
    }

    /// Releases what [`prefetch`](Self::prefetch) gathered, when the forward will not come.
    fn cancel_prefetch(&self) {}

    /// Every parameter, once.
    fn parameters(&self) -> Vec<Parameter> {
        parameter::distinct(self.named_parameters().into_iter().map(|(_, parameter)| parameter))
    }

    /// Replicates on `mesh` every parameter that is on no mesh yet. Otherwise the first forward
    /// does that, on its input's mesh.
    fn place(&self, mesh: &Mesh) -> Result<()> {
        self.parameters().iter().try_for_each(|parameter| parameter.place(mesh))
    }

    /// Makes the random initial values depend only on `seed` and each parameter's position. Without
    /// this call, the values depend on the order in which parameters are put on a mesh.
    fn seed(&self, seed: u64) {
        for (position, parameter) in (0..).zip(self.parameters()) {
            parameter.set_seed(crate::device::kernel::random_bits(seed, position));
        }
    }
}

pub(crate) use parameter::distinct;

/// The named parameters of `children`, each under its child's name.
pub fn prefixed<'a>(
    children: impl IntoIterator<Item = (impl std::fmt::Display, &'a dyn Module)>,
) -> Vec<(String, Parameter)> {
    let mut named = Vec::new();
    for (prefix, child) in children {
        let own = child.named_parameters().into_iter();
        named.extend(own.map(|(name, parameter)| (format!("{prefix}.{name}"), parameter)));
    }
    named
}

macro_rules! forward_module {
    ($($pointer:ident),*) => {$(
        impl<M: Module + ?Sized> Module for $pointer<M> {
            fn forward(&self, input: &Tensor) -> Result<Tensor> {
                (**self).forward(input)
            }

            fn named_parameters(&self) -> Vec<(String, Parameter)> {
                (**self).named_parameters()
            }

            fn prefetch(&self) -> Result<bool> {
                (**self).prefetch()
            }

            fn cancel_prefetch(&self) {
                (**self).cancel_prefetch();
            }
        }
    )*};
}
forward_module!(Box, Rc);

/// The named parameters of a layer with a weight and perhaps a bias.
fn weight_and_bias(weight: &Parameter, bias: Option<&Parameter>) -> Vec<(String, Parameter)> {
    let named = [("weight", weight)].into_iter().chain(bias.map(|bias| ("bias", bias)));
    named.map(|(name, parameter)| (name.to_owned(), parameter.clone())).collect()
}

/// The placement of an activation between tensor-parallel layers. The sequence is the next-to-last
/// dimension.
fn between_layers(activation: &Tensor, splits_sequence: bool) -> Placement {
    let sequence = activation.ndim().checked_sub(2).filter(|_| splits_sequence);
    sequence.map_or(Placement::Replicate, Placement::Shard)
}
