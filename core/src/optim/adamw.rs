use super::{Optimizer, States, check_setting, laid_out_as, named_state};
use crate::device::Array;
use crate::device::kernel::AdamWSettings;
use crate::dispatch::Key;
use crate::dispatch::rule::{Linearity, Primitive, Rule, labels};
use crate::layout::Meta;
use crate::nn::Parameter;
use crate::{DType, Result, Tensor};

const STATE: [&str; 3] = ["exp_avg", "exp_avg_sq", "step"];
/// The fused update takes this many parameters at a time, whose handles then stay in the processor's cache.
const FUSED_PARAMETERS: usize = 128;

/// How [`AdamW`] runs its update. All give the same result, up to rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Implementation {
    /// One kernel for many parameters, which passes over each once.
    #[default]
    Fused,
    /// Tensor ops, each stage over all parameters before the next.
    Foreach,
    /// Tensor ops, one parameter at a time.
    PerParameter,
}

/// Adam with decoupled weight decay, as `torch.optim.AdamW`.
pub struct AdamW {
    slots: States<State>,
    settings: AdamWSettings,
    implementation: Implementation,
}

struct State {
    mean: Tensor,
    square: Tensor,
    /// A plain scalar on the device, as in PyTorch.
    step: Tensor,
    /// The same count, so that the host need not wait for the device to learn it.
    steps_taken: f64,
}

impl State {
    /// Reshards the moments to match a parameter that was sharded since the last step. The fused
    /// kernel would otherwise update only this rank's part of moments that count as replicated.
    fn follow(&mut self, value: &Tensor) -> Result<()> {
        let layout = |tensor: &Tensor| tensor.spec().map(|spec| spec.layout);
        if let Some(wanted) = layout(value)
            && layout(&self.mean) != Some(wanted)
        {
            (self.mean, self.square) =
                (self.mean.stored_at(wanted)?, self.square.stored_at(wanted)?);
        }
        Ok(())
    }
}

struct Update<'a> {
    value: Tensor,
    grad: Tensor,
    state: &'a mut State,
}

/// The sharding rule of the fused update, which is pointwise in four tensors and also takes a scalar.
#[derive(Hash)]
struct FusedUpdate;

impl Primitive for FusedUpdate {
    fn name(&self) -> &'static str {
        "fused AdamW"
    }

    fn rule(&self, inputs: &[&Meta]) -> Result<Rule, String> {
        let rule = Rule::new(inputs[0].shape(), DType::F32, Linearity::No);
        Ok(rule.inputs(inputs.iter().map(|input| labels(input.shape().len()))))
    }
}

fn fused(settings: &AdamWSettings, updates: &[Update<'_>]) -> Result<()> {
    let mut items = Vec::with_capacity(updates.len());
    for Update { value, grad, state: State { mean, square, step, .. } } in updates {
        let mut locals = [
            value.local_for_writing()?,
            grad.local().contiguous()?,
            mean.local_for_writing()?,
            square.local_for_writing()?,
            step.local_for_writing()?,
        ];
        let metas = [value, grad, mean, square, step].map(|tensor| &tensor.0.meta);
        let dispatcher = &value.rank().0.dispatcher;
        let key = &mut Key::of(&FusedUpdate, metas.len());
        dispatcher.align(&*dispatcher.decide((&FusedUpdate, key), &metas)?, &mut locals)?;
        items.push(locals);
    }
    Array::adamw(*settings, &items)
}

type Stage = fn(&AdamWSettings, &Update<'_>) -> Result<()>;

const STAGES: [Stage; 4] = [
    |_, Update { state, .. }| state.step.add_(1),
    |&AdamWSettings { beta1, .. }, Update { grad, state, .. }| {
        state.mean.mul_(beta1)?;
        state.mean.add_scaled_(grad, 1.0 - beta1)
    },
    |&AdamWSettings { beta2, .. }, Update { grad, state, .. }| {
        state.square.mul_(beta2)?;
        state.square.add_scaled_(&grad.mul(grad)?, 1.0 - beta2)
    },
    |settings, Update { value, state, .. }| {
        let correction = |beta: f64| 1.0 - beta.powf(state.steps_taken);
        let root = state.square.sqrt()?.div(correction(settings.beta2).sqrt())?;
        let direction = state.mean.div(&root.add(settings.eps)?)?;
        value.mul_(1.0 - settings.lr * settings.weight_decay)?;
        value.add_scaled_(&direction, -settings.lr / correction(settings.beta1))
    },
];

fn by_stages(settings: &AdamWSettings, updates: &[Update<'_>]) -> Result<()> {
    let run = |stage: &Stage, update: &Update<'_>| {
        update.value.rank().no_grad(|| stage(settings, update))
    };
    STAGES.iter().try_for_each(|stage| updates.iter().try_for_each(|update| run(stage, update)))
}

impl AdamW {
    /// A fused optimizer with betas of 0.9 and 0.999, an `eps` of 1e-8 and a weight decay of 0.01.
    pub fn new(parameters: impl IntoIterator<Item = Parameter>, lr: f64) -> Self {
        let settings =
            AdamWSettings { lr, beta1: 0.9, beta2: 0.999, eps: 1e-8, weight_decay: 0.01 };
        Self { slots: States::new(parameters), settings, implementation: Implementation::Fused }
    }

    /// The decay rates of the running averages of the gradient and of its square.
    #[must_use]
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { settings: AdamWSettings { beta1, beta2, ..self.settings }, ..self }
    }

    /// What is added to the denominator.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { settings: AdamWSettings { eps, ..self.settings }, ..self }
    }

    /// The decoupled weight decay: each step multiplies the parameters by `1 - lr * weight_decay`.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { settings: AdamWSettings { weight_decay, ..self.settings }, ..self }
    }

    /// Chooses how the update runs.
    #[must_use]
    pub fn implementation(self, implementation: Implementation) -> Self {
        Self { implementation, ..self }
    }
}

impl Optimizer for AdamW {
    fn step(&mut self) -> Result<()> {
        let settings = &self.settings;
        check_setting("lr", settings.lr, f64::INFINITY)?;
        check_setting("beta1", settings.beta1, 1.0)?;
        check_setting("beta2", settings.beta2, 1.0)?;
        check_setting("eps", settings.eps, f64::INFINITY)?;
        check_setting("weight_decay", settings.weight_decay, f64::INFINITY)?;

        let together = match self.implementation {
            Implementation::Fused => FUSED_PARAMETERS,
            Implementation::Foreach => self.slots.parameters.len(),
            Implementation::PerParameter => 1,
        };
        let apply = if self.implementation == Implementation::Fused { fused } else { by_stages };
        let mut updates = Vec::with_capacity(together.min(self.slots.parameters.len()));
        for due in self.slots.due()? {
            let (value, grad, slot) = due?;
            let state = match slot {
                Some(state) => state,
                None => slot.insert(State {
                    mean: value.zeros_like()?,
                    square: value.zeros_like()?,
                    step: value.rank().scalar(0, DType::F32)?,
                    steps_taken: 0.0,
                }),
            };
            state.follow(&value)?;
            state.steps_taken += 1.0;
            updates.push(Update { value, grad, state });
            if updates.len() == together {
                apply(settings, &updates)?;
                updates.clear();
            }
        }
        apply(settings, &updates)
    }

    fn set_lr(&mut self, lr: f64) {
        self.settings.lr = lr;
    }

    fn parameters(&self) -> &[Parameter] {
        &self.slots.parameters
    }

    fn state(&self, parameter: &Parameter) -> Vec<(&'static str, Tensor)> {
        let tensors = self
            .slots
            .state(parameter)
            .into_iter()
            .flat_map(|own| [&own.mean, &own.square, &own.step]);
        STATE.into_iter().zip(tensors.map(Tensor::detach)).collect()
    }

    fn set_state(&mut self, parameter: &Parameter, state: &[(&str, Tensor)]) -> Result<()> {
        let position = self.slots.position(parameter)?;
        let restore = |[mean, square, step]: [&Tensor; 3]| {
            let steps_taken = step.item::<f32>()?;
            Ok(State {
                mean: laid_out_as(parameter, mean)?,
                square: laid_out_as(parameter, square)?,
                step: mean.rank().scalar(steps_taken, DType::F32)?,
                steps_taken: steps_taken.into(),
            })
        };
        self.slots.states[position] = named_state(state, STATE)?.map(restore).transpose()?;
        Ok(())
    }
}
