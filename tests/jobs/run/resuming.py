"""Jobs that save and resume by hand, each losing one part of its state or none."""

import itertools
import os
import pickle
import random
import shutil
import threading

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from case import Case, dataset, network, warm_up
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

from job import cannot_tell, finds, passes

BATCH = 8


class Resumes(Case):
    expected = passes("weights: same", "random-state: same", "batches: same", "updates: same")
    steps, saves_at, workers, dropout, norm = 12, (4,), 0, 0.2, nn.LayerNorm
    # The parts of the checkpoint that are not loaded.
    loses = ()

    def parallelize(self, model):
        return DistributedDataParallel(model)

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=1e-2)

    def make_scheduler(self):
        return lr_scheduler.LambdaLR(self.optimizer, warm_up)

    def parts(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def path(self, rank=None):
        return f"checkpoint-{self.rank if rank is None else rank}.pt"

    def write(self, state):
        torch.save(state, self.path())

    def read(self):
        return torch.load(self.path()) if os.path.exists(self.path()) else None

    def state(self):
        state = {name: part.state_dict() for name, part in self.parts().items()}
        return {**state, "step": self.step, "random": torch.get_rng_state()}

    def restore(self, state):
        for name, part in self.parts().items():
            if name not in self.loses:
                part.load_state_dict(state[name])

    def batches(self, skipped):
        data = self.dataset()
        indices = list(DistributedSampler(data))[skipped * BATCH // self.size :]
        size, generator = BATCH // self.size, torch.Generator()
        return iter(
            DataLoader(data, size, sampler=indices, num_workers=self.workers, generator=generator)
        )

    def dataset(self):
        return dataset()

    def loss(self, inputs, targets):
        return nn.functional.mse_loss(self.model(inputs), targets)

    def train_on(self, batch):
        self.loss(*batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def after_step(self):
        if self.step in self.saves_at:
            self.write(self.state())

    def run(self):
        self.join_ranks()
        self.model = self.parallelize(network(self.dropout, self.norm))
        self.optimizer = self.make_optimizer()
        self.scheduler, self.step = self.make_scheduler(), 0
        torch.manual_seed(100 + self.rank)
        if state := self.read():
            self.restore(state)
            self.step = state["step"]
            if "random" not in self.loses:
                torch.set_rng_state(state["random"])
        for batch in itertools.islice(
            self.batches(0 if "data" in self.loses else self.step), self.steps - self.step
        ):
            self.train_on(batch)
            self.scheduler.step()
            self.step += 1
            self.after_step()
        dist.barrier()


class WithWorkers(Resumes):
    workers = 2


class SavesEveryStep(Resumes):
    expected, saves_at = passes("gradients: same"), range(100)


class SavesTwiceInTheComparedSteps(Resumes):
    command, saves_at = ("resume", "--steps", "5"), (3, 6)


class SavesLate(Resumes):
    steps, saves_at = 20, (15,)


class LosesWeights(Resumes):
    expected = finds("resume-weights", "from their initial values", line="torch.load(")
    loses = ("model",)


class LosesOneLayer(Resumes):
    expected = finds("resume-weights", "the weights of 4.bias and 4.weight", line="torch.save(")

    def restore(self, state):
        state["model"].update({k: v for k, v in self.model.state_dict().items() if ".4." in k})
        super().restore(state)


class SavesHalfPrecision(Resumes):
    expected = finds("resume-weights", "only roughly")

    def write(self, state):
        super().write({**state, "model": {k: v.bfloat16() for k, v in state["model"].items()}})


class LosesMoments(Resumes):
    expected, loses = (
        finds("resume-optimizer-state", "AdamW's state starts again from zero"),
        ("optimizer",),
    )


class LosesStepCount(Resumes):
    expected = finds("resume-step-count", "from 0, and not from 4")

    def restore(self, state):
        for each in state["optimizer"]["state"].values():
            each["step"].zero_()
        super().restore(state)


class LosesScheduler(Resumes):
    expected, loses = finds("resume-learning-rate", "starts again from its warm-up"), ("scheduler",)


class LosesSchedulerAndSavesEveryStep(LosesScheduler):
    expected, saves_at = finds("resume-learning-rate", "will leave its schedule"), range(100)


class LosesLateDecay(LosesScheduler):
    expected = finds("resume-learning-rate", "StepLR is not restored", "step 0, and not from 4")

    def make_scheduler(self):
        return lr_scheduler.StepLR(self.optimizer, 300)


class LosesConstantSchedule(LosesScheduler):
    expected = passes("learning-rate: same")

    def make_scheduler(self):
        return lr_scheduler.LambdaLR(self.optimizer, lambda _: 1)


class SequenceOfSchedulers(Resumes):
    def make_scheduler(self):
        first = lr_scheduler.LinearLR(self.optimizer, 0.1, total_iters=6)
        then = lr_scheduler.CosineAnnealingLR(self.optimizer, 50)
        return lr_scheduler.SequentialLR(self.optimizer, [first, then], [6])


class OneCycle(Resumes):
    def make_scheduler(self):
        return lr_scheduler.OneCycleLR(self.optimizer, 0.01, total_steps=40)


class LosesWeightDecay(Resumes):
    expected = finds("resume-settings", "weight_decay is not restored")

    def restore(self, state):
        super().restore(state)
        self.optimizer.param_groups[0]["weight_decay"] = 0.1


class LosesRandomState(Resumes):
    expected, loses = finds("resume-random-state", "starts again from its seed"), ("random",)


class LosesUnusedRandomState(LosesRandomState):
    expected, dropout = passes("random-state: unused"), 0.0

    def loss(self, inputs, targets):
        # A layer drop of zero draws numbers that change nothing.
        return super().loss(inputs, targets) * (torch.rand([]) + random.random() >= 0)


class LosesPythonsRandomState(Resumes):
    expected = finds("resume-random-state", "Python's `random`")

    def loss(self, inputs, targets):
        return super().loss(inputs, targets) * (1 + random.random())


class LoadsRankZero(Resumes):
    expected = finds("resume-random-state", "rank 1 has rank 0's random state")

    def read(self):
        return torch.load(self.path(0)) if os.path.exists(self.path(0)) else None


class LosesPlaceInData(Resumes):
    expected, loses = finds("resume-batches", "step 5 reads the batch of step 1"), ("data",)


class LosesPlaceBehindAKnownCause(LosesPlaceInData):
    loses, known = ("data", "scheduler"), ("resume-learning-rate",)


class Augmented(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        inputs, targets = super().__getitem__(index)
        return inputs + torch.randn_like(inputs), targets


class AugmentsInTheRank(Resumes):
    def dataset(self):
        return Augmented(*dataset().tensors)


class AugmentsAndLosesRandomState(AugmentsInTheRank):
    expected, loses, dropout = LosesRandomState.expected, ("random",), 0.0


class AugmentsInWorkers(AugmentsInTheRank):
    expected, workers = finds("resume-batches", "another batch", "workers"), 2


class WithBatchNorm(Resumes):
    expected, norm = passes("buffers: same"), nn.BatchNorm1d


class LosesBuffers(WithBatchNorm):
    expected = finds("resume-buffers", "are not restored")

    def restore(self, state):
        state["model"].update(dict(self.model.named_buffers()))
        super().restore(state)


class LosesLossWeight(Resumes):
    expected, calls = finds("resume-gradients", "the gradients of step 5"), 0

    def loss(self, inputs, targets):
        self.calls += 1
        return super().loss(inputs, targets) * self.calls


class WithScaler(Resumes):
    expected = passes("loss-scale: same")

    def make_optimizer(self):
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
        return super().make_optimizer()

    def parts(self):
        return {**super().parts(), "scaler": self.scaler}

    def train_on(self, batch):
        self.scaler.scale(self.loss(*batch)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


class LosesScale(WithScaler):
    expected, loses = finds("resume-loss-scale", "it is 4, and was 8"), ("scaler",)


class TwoOptimizers(Resumes):
    def make_optimizer(self):
        *early, last = self.model.parameters()
        self.second = torch.optim.SGD([last], lr=0.1, momentum=0.9)
        return torch.optim.AdamW(early, lr=1e-2)

    def parts(self):
        return {**super().parts(), "second": self.second}

    def train_on(self, batch):
        super().train_on(batch)
        self.second.step()
        self.second.zero_grad()


class LosesSecondOptimizer(TwoOptimizers):
    expected, loses = finds("resume-optimizer-state", "SGD's state of 4.bias"), ("second",)


class WithZero(Resumes):
    def make_optimizer(self):
        return ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.AdamW, lr=1e-2)

    def parts(self):
        return {**super().parts(), "optimizer": self.optimizer.optim}

    def restore(self, state):
        super().restore(state)
        self.optimizer.param_groups[0]["lr"] = self.scheduler.get_last_lr()[0]


class EvaluatesWithGradients(Resumes):
    def after_step(self):
        super().after_step()
        self.model.eval().module(torch.ones(2, 8))
        self.model.train()


class SavesMetricsFirst(Resumes):
    def after_step(self):
        torch.save({"losses": torch.ones(500)}, f"metrics-{self.rank}.pt")
        super().after_step()


class SavesOnAThread(Resumes):
    def write(self, state):
        saver = threading.Thread(
            target=torch.save, args=(pickle.loads(pickle.dumps(state)), self.path())
        )
        saver.start()


class Pickles(Resumes):
    expected = cannot_tell("was not seen to save", "--save")

    def write(self, state):
        with open(self.path(), "wb") as file:
            pickle.dump(state, file)

    def read(self):
        if os.path.exists(self.path()):
            with open(self.path(), "rb") as file:
                return pickle.load(file)


class PicklesAtAGivenStep(Pickles):
    expected, command = Resumes.expected, ("resume", "--save", "4")


class NeverLoads(Resumes):
    expected = cannot_tell("did not load the checkpoint", "--then")

    def read(self):
        return None


class SavesOnlyAtTheEnd(Resumes):
    expected, saves_at = cannot_tell("no step after its checkpoint of step 12"), (12,)


class FailsToLoad(Resumes):
    expected = finds("resume-crash", "checkpoint-", line="torch.load(")

    def restore(self, state):
        self.model.module.load_state_dict(state["model"])


class HasResumedAlready(Resumes):
    expected, has_run_before = cannot_tell("had already resumed", "of step 4"), True


class WouldOverwrite(NeverLoads):
    expected, has_run_before = cannot_tell("before it could overwrite checkpoint-"), True


class WouldReplace(WouldOverwrite):
    def write(self, state):
        torch.save(state, f"draft-{self.rank}")
        os.replace(f"draft-{self.rank}", self.path())


class WouldRotate(Resumes):
    expected = cannot_tell("before it could delete old/step-90/model.pt")

    @classmethod
    def prepare(cls, folder):
        (folder / "old/step-90").mkdir(parents=True)
        (folder / "old/step-90/model.pt").write_text("weights")

    def write(self, state):
        super().write(state)
        shutil.rmtree("old/step-90") if self.rank == 0 else None


class Distributed(Resumes):
    def parallelize(self, model):
        return fully_shard(model)

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        # A rank that the checkpoint does not have keeps its own random state.
        own = {f"random-{self.rank}": torch.get_rng_state()}
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": self.scheduler.state_dict(),
            "step": self.step,
            **own,
        }

    def write(self, state):
        dcp.save(state, checkpoint_id="checkpoint")

    def read(self):
        if not os.path.exists("checkpoint/.metadata"):
            return None
        state = self.state()
        dcp.load(
            state,
            checkpoint_id="checkpoint",
            planner=dcp.DefaultLoadPlanner(allow_partial_load=True),
        )
        return {**state, "random": state[f"random-{self.rank}"]}

    def restore(self, state):
        if "moments" in self.loses:
            for each in state["optimizer"]["state"].values():
                each["exp_avg"].zero_(), each["exp_avg_sq"].zero_()
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        if "scheduler" not in self.loses:
            self.scheduler.load_state_dict(state["scheduler"])


class DistributedWithWorkers(Distributed):
    workers = 2


class DistributedWithSgd(Distributed):
    """Without state, `get_state_dict` takes a step of its own at each save."""

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1)

    def restore(self, state):
        self.model.load_state_dict(state["model"])
        self.scheduler.load_state_dict(state["scheduler"])
        self.optimizer.param_groups[0]["lr"] = state["optimizer"]["param_groups"][0]["lr"]


class DistributedInTheBackground(Distributed):
    def write(self, state):
        self.saving = dcp.async_save(
            state, checkpoint_id="checkpoint", process_group=dist.new_group()
        )


class DistributedLosesScheduler(DistributedWithWorkers):
    expected, loses = LosesScheduler.expected, ("scheduler",)


class DistributedLosesMoments(DistributedWithWorkers):
    expected, loses = LosesMoments.expected, ("moments",)


class DistributedLosesRandomState(DistributedWithWorkers):
    expected, loses = LosesRandomState.expected, ("random",)


class DistributedLosesPlaceInData(DistributedWithWorkers):
    expected, loses = LosesPlaceInData.expected, ("data",)


class DistributedWouldOverwrite(Distributed):
    expected, has_run_before = cannot_tell("before it could overwrite checkpoint/"), True

    def read(self):
        return None


class OnMoreRanks(Distributed):
    expected = passes("optimizer-state: same", "batches: same", "gradients: same", "updates: same")
    ranks, dropout = (2, 4), 0.0


class OnFewerRanksWithDropout(Distributed):
    expected, ranks = passes("batches: same", "gradients: not-compared"), (2, 1)


class OnFewerRanksLosesMoments(OnFewerRanksWithDropout):
    expected, loses = LosesMoments.expected, ("moments",)


class OnFewerRanksLosesPlaceInData(OnFewerRanksWithDropout):
    expected, loses = finds("resume-batches", "samples of step 1 again"), ("data",)
