use super::{Optimizer, States, check_setting, laid_out_as, named_state};
use crate::nn::Parameter;
use crate::{Result, Tensor};

const MOMENTUM: &str = "momentum_buffer";

/// Stochastic gradient descent, as `torch.optim.SGD`.
pub struct Sgd {
    slots: States<Tensor>,
    lr: f64,
    momentum: f64,
    weight_decay: f64,
}

impl Sgd {
    /// An optimizer without momentum or weight decay.
    pub fn new(parameters: impl IntoIterator<Item = Parameter>, lr: f64) -> Self {
        Self { slots: States::new(parameters), lr, momentum: 0.0, weight_decay: 0.0 }
    }

    /// The momentum factor.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// The L2 penalty: this multiple of a parameter is added to its gradient.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

impl Optimizer for Sgd {
    fn step(&mut self) -> Result<()> {
        let Self { lr, momentum, weight_decay, .. } = *self;
        for (name, value) in [("lr", lr), ("momentum", momentum), ("weight_decay", weight_decay)] {
            check_setting(name, value, f64::INFINITY)?;
        }
        for due in self.slots.due()? {
            let (value, mut direction, velocity) = due?;
            value.rank().no_grad(|| {
                if weight_decay != 0.0 {
                    direction = direction.add_scaled(&value, weight_decay)?;
                }
                if momentum != 0.0 {
                    direction = match velocity {
                        Some(last) => direction.add_scaled(&*last, momentum)?,
                        // A gradient may be a view, which would keep all of its base alive.
                        None => direction.copy()?,
                    };
                    *velocity = Some(direction.clone());
                }
                value.add_scaled_(&direction, -lr)
            })?;
        }
        Ok(())
    }

    fn set_lr(&mut self, lr: f64) {
        self.lr = lr;
    }

    fn parameters(&self) -> &[Parameter] {
        &self.slots.parameters
    }

    fn state(&self, parameter: &Parameter) -> Vec<(&'static str, Tensor)> {
        self.slots
            .state(parameter)
            .map(|velocity| (MOMENTUM, velocity.detach()))
            .into_iter()
            .collect()
    }

    fn set_state(&mut self, parameter: &Parameter, state: &[(&str, Tensor)]) -> Result<()> {
        let position = self.slots.position(parameter)?;
        let velocity = named_state(state, [MOMENTUM])?.map(|[own]| laid_out_as(parameter, own));
        self.slots.states[position] = velocity.transpose()?;
        Ok(())
    }
}
