//! Optimizers and gradient clipping. State is sharded as its parameter is, and made on first use.

mod adamw;
mod clip;
mod sgd;

pub use adamw::{AdamW, Implementation};
pub use clip::clip_grad_norm;
pub use sgd::Sgd;

use rustc_hash::FxHashMap;

use crate::error::ensure;
use crate::nn::Parameter;
use crate::{Error, Result, Tensor};

/// Updates parameters from their gradients.
pub trait Optimizer {
    /// Updates each parameter that has a gradient.
    fn step(&mut self) -> Result<()>;

    /// Sets the learning rate of the steps that follow.
    fn set_lr(&mut self, lr: f64);

    /// The parameters that this optimizer trains, each once.
    fn parameters(&self) -> &[Parameter];

    /// The optimizer's state for `parameter`, under PyTorch's names. Empty before the parameter's
    /// first step.
    fn state(&self, parameter: &Parameter) -> Vec<(&'static str, Tensor)>;

    /// Replaces the state for `parameter` with a result of [`Optimizer::state`]. An empty slice
    /// clears the state.
    fn set_state(&mut self, parameter: &Parameter, state: &[(&str, Tensor)]) -> Result<()>;

    /// Clears all gradients, as PyTorch's `zero_grad(set_to_none=True)` does.
    fn zero_grad(&mut self) {
        self.parameters().iter().for_each(Parameter::clear_grad);
    }
}

/// Parameters, each with the state that an optimizer has for it so far.
struct States<S> {
    parameters: Vec<Parameter>,
    states: Vec<Option<S>>,
    /// The position of each parameter, by its id.
    positions: FxHashMap<usize, usize>,
}

impl<S> States<S> {
    fn new(parameters: impl IntoIterator<Item = Parameter>) -> Self {
        let parameters = crate::nn::distinct(parameters);
        let positions = parameters.iter().map(Parameter::id).zip(0..).collect();
        Self { states: parameters.iter().map(|_| None).collect(), parameters, positions }
    }

    fn position(&self, parameter: &Parameter) -> Result<usize> {
        let position = self.positions.get(&parameter.id()).copied();
        position.ok_or_else(|| {
            Error::invalid("optimizer", format!("the optimizer does not train {parameter:?}"))
        })
    }

    fn state(&self, parameter: &Parameter) -> Option<&S> {
        self.states[self.position(parameter).ok()?].as_ref()
    }

    /// The value, gradient and state of each parameter that has a gradient. Those parameters are
    /// marked as changed.
    fn due(&mut self) -> Result<impl Iterator<Item = Result<(Tensor, Tensor, &mut Option<S>)>>> {
        check_synchronized("step", &self.parameters)?;
        Ok(self.parameters.iter().zip(&mut self.states).filter_map(|(parameter, state)| {
            let grad = parameter.grad()?;
            parameter.mark_changed();
            Some(parameter.leaf().map(|value| (value, grad, state)))
        }))
    }
}

fn check_synchronized(op: &'static str, parameters: &[Parameter]) -> Result<()> {
    let are_reduced = !parameters.iter().any(Parameter::awaits_sync);
    ensure!(are_reduced, op, "gradients from a backward without sync are not reduced yet");
    Ok(())
}

/// Checks a setting that must be a finite number in `0..limit`.
fn check_setting(name: &str, value: f64, limit: f64) -> Result<()> {
    ensure!((0.0..limit).contains(&value), "step", "{name} must be in 0..{limit}, not {value}");
    Ok(())
}

/// The entries of `state` in the order of `names`, or `None` if it is empty.
fn named_state<'a, const N: usize>(
    state: &'a [(&str, Tensor)],
    names: [&str; N],
) -> Result<Option<[&'a Tensor; N]>> {
    if state.is_empty() {
        return Ok(None);
    }
    let found = names.iter().filter_map(|name| state.iter().find(|(own, _)| own == name));
    let tensors: Vec<&Tensor> = found.map(|(_, tensor)| tensor).collect();
    tensors.try_into().ok().filter(|_| state.len() == N).map(Some).ok_or_else(|| {
        let given: Vec<&str> = state.iter().map(|(name, _)| *name).collect();
        Error::invalid("optimizer", format!("expected the state {names:?}, not {given:?}"))
    })
}

/// A copy of `state` that is laid out as `parameter` is.
fn laid_out_as(parameter: &Parameter, state: &Tensor) -> Result<Tensor> {
    ensure!(
        state.shape() == parameter.shape(),
        "optimizer",
        "{state:?} does not fit {parameter:?}"
    );
    let copy = parameter.value()?;
    copy.copy_(&state.detach())?;
    Ok(copy)
}
