//! The command that sweeps PyTorch's ops.

use shardcheck::TargetKind;
use shardcheck::ops::{self, DEFAULT_TIME, Event, Plan};

use super::args::{self, Ops, PyTorch};
use super::console;
use super::context::{Context, Refusal};

impl Context {
    pub fn ops(&mut self, ops: &Ops, pytorch: &PyTorch) -> Result<(), Refusal> {
        self.refuse_other_targets(pytorch)?;
        self.prepare_out()?;
        let mut plan = Plan::new(self.options.torch.clone(), self.out.clone());
        (plan.names, plan.files) = (ops.names.clone(), ops.files.clone());
        (plan.time, plan.cases) =
            (ops.time.or(ops.cases.is_none().then_some(DEFAULT_TIME)), ops.cases);
        (plan.seed, plan.jobs, plan.known) =
            (self.options.seed, args::jobs(ops.jobs), self.known.clone());
        (plan.recalled, plan.interrupt) = (ops.recall.findings()?, self.options.interrupt.clone());
        let bar = console::progress("ops", "cases", None);
        let report = ops::run(&plan, &|event| match event {
            Event::Progress(cases) => bar.set_position(cases),
            Event::Found(finding) => bar.suspend(|| self.announce(finding)),
            _ => {}
        })?;
        drop(bar);
        self.conclude(report);
        Ok(())
    }

    fn refuse_other_targets(&self, pytorch: &PyTorch) -> Result<(), Refusal> {
        let is_other = !matches!(self.options.target, TargetKind::Native | TargetKind::Torch);
        if is_other || pytorch.plain || self.options.fault.is_some() {
            return Err(Refusal::Usage(
                "this checks PyTorch's DTensors, and takes no --plain, --inject or other --target; --device cuda chooses GPUs",
            ));
        }
        Ok(())
    }
}
