use super::{Module, Parameter, prefixed};
use crate::fault::Fault;
use crate::{Result, Tensor};

/// Layers applied in order, and named by position. While one runs, the next FSDP group gathers.
#[derive(Default)]
pub struct Sequential {
    layers: Vec<Box<dyn Module>>,
}

impl Sequential {
    /// A sequence without layers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a layer.
    #[must_use]
    pub fn push(mut self, layer: impl Module + 'static) -> Self {
        self.layers.push(Box::new(layer));
        self
    }

    /// A forward that leaves out the layers at the positions in `skip`.
    pub fn forward_skipping(&self, input: &Tensor, skip: &[usize]) -> Result<Tensor> {
        let output = self.run(input, skip);
        output.inspect_err(|_| self.layers.iter().for_each(|layer| layer.cancel_prefetch()))
    }

    fn run(&self, input: &Tensor, skip: &[usize]) -> Result<Tensor> {
        let used = self.layers.iter().enumerate().filter(|(position, _)| !skip.contains(position));
        let rank = input.rank();
        if rank.0.faults.has(Fault::SwappedGroups) && rank.index() % 2 == 1 {
            used.clone().rev().try_for_each(|(_, layer)| layer.prefetch().map(drop))?;
        }
        let mut ahead = used.clone();
        let mut prefetch_next = || -> Result<Option<usize>> {
            for (position, layer) in ahead.by_ref() {
                if layer.prefetch()? {
                    return Ok(Some(position));
                }
            }
            Ok(None)
        };
        let mut next_group = prefetch_next()?;
        let mut output = input.clone();
        for (position, layer) in used {
            if next_group == Some(position) {
                next_group = prefetch_next()?;
            }
            output = layer.forward(&output)?;
        }
        Ok(output)
    }
}

impl<M: Module + 'static> FromIterator<M> for Sequential {
    fn from_iter<I: IntoIterator<Item = M>>(layers: I) -> Self {
        layers.into_iter().fold(Self::new(), Self::push)
    }
}

impl Module for Sequential {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        self.forward_skipping(input, &[])
    }

    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        prefixed(self.layers.iter().map(|layer| &**layer).enumerate())
    }
}
