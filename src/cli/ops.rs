//! The commands that sweep PyTorch's ops, on one version or on two, and that write up its known faults.

use crate::{TargetKind, Torch};
use shardcheck_pytorch::ops::{self, DEFAULT_TIME, Event, OpsError, SweepSettings};
use shardcheck_pytorch::reproducers::{self, ReproducerSettings};
use shardcheck_pytorch::upgrade::{self, UpgradeSettings};
use shardcheck_report::{Report, Results};

use super::args::{self, Ops, PyTorch, Reproducers, Upgrade};
use super::console;
use super::context::{Context, print_problems};
use super::refusal::Refusal;

impl Context {
    pub fn ops(&self, ops: &Ops, pytorch: &PyTorch) -> Result<u8, Refusal> {
        self.refuse_other_targets(pytorch)?;
        self.prepare_out()?;
        let settings = SweepSettings {
            torch: self.options.torch.clone(),
            out: self.out.clone(),
            names: ops.names.clone(),
            files: ops.files.clone(),
            time: ops.time.or(ops.cases.is_none().then_some(DEFAULT_TIME)),
            cases: ops.cases,
            seed: self.options.seed,
            jobs: args::jobs(ops.jobs),
            known: self.known.clone(),
            recalled: ops.recall.findings()?,
            interrupt: self.options.interrupt.clone(),
        };
        self.sweep("cases", |listen| ops::run(&settings, listen))
    }

    pub fn upgrade(&self, upgrade: &Upgrade, pytorch: &PyTorch) -> Result<u8, Refusal> {
        self.refuse_other_targets(pytorch)?;
        if pytorch.python.is_some() {
            return Err(Refusal::Usage(
                "upgrade takes its two Pythons as arguments, and no --python",
            ));
        }
        self.prepare_out()?;
        let [old, new] = [&upgrade.old_python, &upgrade.new_python]
            .map(|python| pytorch.configured(Torch::new(python)));
        let settings = UpgradeSettings {
            old,
            new,
            out: self.out.clone(),
            time: upgrade.time.unwrap_or(DEFAULT_TIME),
            job: upgrade.job.clone(),
            seed: self.options.seed,
            jobs: args::jobs(upgrade.jobs),
            known: self.known.clone(),
            interrupt: self.options.interrupt.clone(),
        };
        self.sweep("inputs", |listen| upgrade::run(&settings, listen))
    }

    pub fn reproducers(&self, chosen: &Reproducers, pytorch: &PyTorch) -> Result<u8, Refusal> {
        self.refuse_other_targets(pytorch)?;
        self.prepare_out()?;
        let settings = ReproducerSettings {
            torch: self.options.torch.clone(),
            out: self.out.clone(),
            names: chosen.names.clone(),
            jobs: args::jobs(chosen.jobs),
            interrupt: self.options.interrupt.clone(),
        };
        self.sweep("faults", |listen| reproducers::run(&settings, listen))
    }

    fn sweep<R: Results>(
        &self,
        unit: &str,
        run: impl FnOnce(&(dyn Fn(Event<'_>) + Sync)) -> Result<Report<R>, OpsError>,
    ) -> Result<u8, Refusal> {
        let bar = console::progress("PyTorch", unit, None);
        let mut report = run(&|event| match event {
            Event::Progress(count) => bar.set_position(count),
            Event::Found(finding) => bar.suspend(|| self.announce(finding)),
        })?;
        drop(bar);
        print_problems(&report);
        report.seconds = self.start.elapsed().as_secs_f64();
        let page = self.save(&mut report);
        Ok(self.summarize(&report, page.as_deref()))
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
