"""Jobs that save and resume under a trainer, with DataLoader workers and dropout.

Each is run as it is, and with a planted loss of the scheduler, the moments, the random state and
the place in the data.
"""

import os

os.environ.update(DS_ACCELERATOR="cpu", ACCELERATE_TORCH_DEVICE="cpu", ACCELERATE_USE_CPU="1")

import accelerate
import deepspeed
import lightning
import torch
import transformers
from case import Case, dataset, network, warm_up
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, DistributedSampler

from job import finds, passes

STEPS, SAVE = 12, 4
PLANTED = {
    "Scheduler": finds("resume-learning-rate"),
    "Moments": finds("resume-optimizer-state", "from zero"),
    "RandomState": finds("resume-random-state"),
    "PlaceInData": finds("resume-batches"),
}


class UnderTrainer(Case, is_abstract=True):
    expected = passes("weights: same", "optimizer-state: same", "batches: same", "gradients: same")
    loses, dropout = None, 0.2


def with_planted_losses(healthy):
    for name, expected in PLANTED.items():
        type(f"{healthy.__name__}Loses{name}", (healthy,), {"loses": name, "expected": expected})
    return healthy


def zero_moments(states):
    for state in states.values():
        state["exp_avg"].zero_(), state["exp_avg_sq"].zero_()


class Regression(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.net = network(dropout)

    def forward(self, inputs, labels):
        return {"loss": nn.functional.mse_loss(self.net(inputs), labels)}


@with_planted_losses
class Trainer(UnderTrainer):
    def run(self):
        rows = [{"inputs": inputs, "labels": labels} for inputs, labels in dataset()]
        settings = transformers.TrainingArguments(
            "output",
            max_steps=STEPS,
            save_steps=SAVE,
            warmup_steps=10,
            learning_rate=1e-2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            dataloader_num_workers=1,
            ignore_data_skip=self.loses == "PlaceInData",
            use_cpu=True,
            ddp_backend="gloo",
            report_to="none",
            disable_tqdm=True,
        )
        case = self

        class Losing(transformers.Trainer):
            def _load_rng_state(self, checkpoint):
                if case.loses != "RandomState":
                    super()._load_rng_state(checkpoint)

            def _load_optimizer_and_scheduler(self, checkpoint):
                fresh = self.lr_scheduler.state_dict()
                super()._load_optimizer_and_scheduler(checkpoint)
                if case.loses == "Scheduler":
                    self.lr_scheduler.load_state_dict(fresh)
                if case.loses == "Moments":
                    zero_moments(self.optimizer.state)

        trainer = Losing(Regression(self.dropout), settings, train_dataset=rows)
        trainer.train(resume_from_checkpoint=self.is_second_run)


@with_planted_losses
class Accelerate(UnderTrainer):
    def loader(self):
        return DataLoader(dataset(), 4, shuffle=True, num_workers=1, generator=torch.Generator())

    def run(self):
        seedable = accelerate.DataLoaderConfiguration(use_seedable_sampler=True, data_seed=3)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=seedable)
        model = Regression(self.dropout)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        parts = model, optimizer, self.loader(), LambdaLR(optimizer, lambda step: warm_up(step / 2))
        model, optimizer, loader, scheduler = accelerator.prepare(*parts)
        accelerate.utils.set_seed(5, device_specific=True)
        step, fresh = 0, (scheduler.state_dict(), torch.get_rng_state())
        if os.path.exists("checkpoint"):
            accelerator.load_state("checkpoint")
            step = SAVE
            if self.loses != "PlaceInData":
                loader = accelerator.skip_first_batches(loader, SAVE)
            if self.loses == "Scheduler":
                scheduler.load_state_dict(fresh[0])
            if self.loses == "Moments":
                zero_moments(optimizer.state)
            if self.loses == "RandomState":
                torch.set_rng_state(fresh[1])
        for batch in loader:
            accelerator.backward(model(*batch)["loss"])
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            step += 1
            if step == SAVE:
                accelerator.save_state("checkpoint")


class AccelerateWithPlainLoader(Accelerate):
    """`iter(loader)` draws its workers' seed from the generator that `load_state` has just set."""

    expected = finds("resume-random-state", "iter(loader)")

    def loader(self):
        return DataLoader(dataset(), 4, num_workers=1)


class AccelerateWithPlainLoaderWithoutDropout(AccelerateWithPlainLoader):
    expected, dropout = UnderTrainer.expected, 0.0


class Module(lightning.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.model, self.case = Regression(case.dropout), case

    def training_step(self, batch):
        return self.model(*batch)["loss"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        schedule = {"scheduler": LambdaLR(optimizer, warm_up), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def train_dataloader(self):
        sampler = DistributedSampler(data := dataset(8 * SAVE))
        if self.case.sets_epoch:
            sampler.set_epoch(self.global_step // SAVE)
        return DataLoader(data, 4, sampler=sampler, num_workers=1, generator=torch.Generator())

    def on_save_checkpoint(self, checkpoint):
        if self.case.keeps_random_state:
            checkpoint["random"] = self.all_gather(torch.get_rng_state())

    def on_load_checkpoint(self, checkpoint):
        self.random = checkpoint.get("random") if self.case.loses != "RandomState" else None
        if self.case.loses == "Scheduler":
            checkpoint["lr_schedulers"] = []
        if self.case.loses == "Moments":
            zero_moments(checkpoint["optimizer_states"][0]["state"])

    def on_train_batch_start(self, *_):
        if (random := vars(self).pop("random", None)) is not None:
            torch.set_rng_state(random[self.global_rank].clone())


@with_planted_losses
class Lightning(UnderTrainer):
    """It saves after an epoch's last batch, and works around the three faults below."""

    keeps_random_state, sets_epoch, interval = True, True, SAVE

    def run(self):
        lightning.seed_everything(0)
        interval = SAVE - 1 if self.loses == "PlaceInData" else self.interval
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_steps=STEPS,
            logger=False,
            enable_progress_bar=False,
            callbacks=[ModelCheckpoint("output", save_last=True, every_n_train_steps=interval)],
        )
        trainer.fit(Module(self), ckpt_path="last")


class LightningWithItsOwnEpochs(Lightning):
    """Workers start before the sampler's epoch is set: Lightning-AI/pytorch-lightning#21938."""

    expected, sets_epoch = finds("resume-batches", "step 5 reads the batch of step 1"), False


class LightningAtEpochEnd(Lightning):
    """After a checkpoint from the end of an epoch, the next epoch stops after its first batch."""

    expected, interval = finds("resume-batches", "step 6"), None


class LightningWithoutRandomState(Lightning):
    """Lightning itself saves no random state."""

    expected, keeps_random_state = finds("resume-random-state"), False


class LightningWithoutDropout(LightningWithoutRandomState):
    expected, dropout = UnderTrainer.expected, 0.0


@with_planted_losses
class DeepSpeed(UnderTrainer):
    """DeepSpeed saves neither the random state nor the place in the data, so the script does."""

    stage, dtype = 2, torch.bfloat16

    def run(self):
        os.environ["LOCAL_SIZE"] = str(self.size)
        # DeepSpeed would spend minutes compiling its own collectives for shared memory.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("gloo")
        model = Regression(self.dropout)
        groups = [{"params": [it for it in model.parameters() if it.ndim == n]} for n in (1, 2)]
        optimizer = torch.optim.AdamW(groups, lr=1e-2)
        buckets = {"reduce_bucket_size": 8192, "allgather_bucket_size": 8192}
        engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=optimizer,
            lr_scheduler=LambdaLR(optimizer, warm_up),
            config={
                "train_micro_batch_size_per_gpu": 4,
                "bf16": {"enabled": self.dtype == torch.bfloat16},
                "zero_optimization": {"stage": self.stage, **buckets},
            },
        )
        torch.manual_seed(100 + self.rank)
        if os.path.exists("checkpoint"):
            _, own = engine.load_checkpoint(
                "checkpoint", load_lr_scheduler_states=self.loses != "Scheduler"
            )
            if self.loses == "Moments":
                zero_moments(optimizer.state)
            if self.loses != "RandomState":
                torch.set_rng_state(own["random"][self.rank])
        skipped = 0 if self.loses == "PlaceInData" else 4 * engine.global_steps
        indices = list(DistributedSampler(dataset()))[skipped:]
        for batch in DataLoader(
            dataset(), 4, sampler=indices, num_workers=1, generator=torch.Generator()
        ):
            engine.backward(engine(*(it.to(self.dtype) for it in batch))["loss"])
            engine.step()
            if engine.global_steps == SAVE:
                states = [None] * self.size
                torch.distributed.all_gather_object(states, torch.get_rng_state())
                engine.save_checkpoint("checkpoint", client_state={"random": states})


class DeepSpeedZero1(DeepSpeed):
    stage, dtype = 1, torch.float32


class DeepSpeedZero3(DeepSpeed):
    stage = 3
