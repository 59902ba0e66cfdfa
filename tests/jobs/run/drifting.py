"""Jobs whose replicas, weights or epochs go wrong late, for `watch`."""

import contextlib

import torch
import torch.distributed as dist
from case import Case, dataset, network
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from job import finds, passes

MISTAKE = 21


class Replicated(Case):
    command, ranks, expected = ("watch", "--threshold", "4096"), (2,), passes("replicas: 6")
    epochs, workers, dtype = 4, 0, torch.float32

    def parallelize(self, model):
        return DistributedDataParallel(model)

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=1e-2)

    def make_loader(self):
        data = dataset()
        workers = {"num_workers": self.workers, "persistent_workers": self.workers > 0}
        return DataLoader(data, 40 // self.size // 4, sampler=DistributedSampler(data), **workers)

    def begin_epoch(self, epoch):
        self.loader.sampler.set_epoch(epoch)

    def backward(self, inputs, targets):
        nn.functional.mse_loss(self.model(inputs), targets).backward()

    def after_step(self):
        pass

    def run(self):
        self.join_ranks()
        self.model = self.parallelize(network().to(self.dtype))
        self.optimizer, self.loader, self.step = self.make_optimizer(), self.make_loader(), 0
        for epoch in range(self.epochs):
            self.begin_epoch(epoch)
            for batch in self.loader:
                self.step += 1
                self.backward(*(it.to(self.dtype) for it in batch))
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.after_step()
        dist.barrier()


class Unwrapped(Replicated):
    expected = finds("divergence-weights", "differ at step 24", "at step 20, the sample before")

    def after_step(self):
        self.model = self.model.module if self.step + 1 == MISTAKE else self.model


class UnwrappedInBfloat16(Unwrapped):
    expected, dtype = finds("divergence-", "at step 24"), torch.bfloat16


class NeverReduced(Replicated):
    expected = finds("divergence-weights", "at step 1", "the first step that was sampled")

    def parallelize(self, model):
        self.wrapper = super().parallelize(model)
        return model


class ReducedByHand(Replicated):
    def parallelize(self, model):
        return model

    def reduced(self):
        return self.model.parameters()

    def backward(self, inputs, targets):
        super().backward(inputs, targets)
        for parameter in self.reduced():
            dist.all_reduce(parameter.grad)


class NoLongerReducedByHand(ReducedByHand):
    expected = finds("divergence-weights-4.bias", "the replicas of 4.bias differ at step 24")

    def reduced(self):
        return list(self.model.parameters())[: -1 if self.step >= MISTAKE else None]


class DriftsByRounding(ReducedByHand):
    def backward(self, inputs, targets):
        super().backward(inputs, targets)
        for parameter in self.model.parameters() if self.step > 4 else ():
            parameter.grad *= 1 + self.rank * 1e-6 * torch.randn_like(parameter)


class OwnExperts(ReducedByHand):
    """The last layer starts equal on all ranks, and is each rank's own."""

    expected = passes("replicas: 4")

    def reduced(self):
        return list(self.model.parameters())[:-2]


class StateResetOnOneRank(Replicated):
    expected = finds("divergence-states", "differs between replicas at step 24", "exp_avg")

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0)

    def after_step(self):
        if self.step == MISTAKE and self.rank == 0:
            self.optimizer.state.clear()


class Sharded(Replicated):
    expected = passes()

    def parallelize(self, model):
        return fully_shard(model)


class ScheduledOnOneRank(Sharded):
    expected = finds("divergence-settings-lr", "at step 24", "0.001 on rank 0 and 0.01 on rank 1")

    def after_step(self):
        if self.step == MISTAKE and self.rank == 0:
            self.optimizer.param_groups[0]["lr"] = 1e-3


class HybridSharded(Replicated):
    ranks = (4,)

    def parallelize(self, model):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        return fully_shard(model, mesh=mesh)


class HybridShardedNoLongerReduced(HybridSharded):
    expected = finds("divergence-weights", "at step 24", "rank 2", "rank 0")

    def after_step(self):
        if self.step == MISTAKE and self.rank >= 2:
            self.model[4].weight.detach().to_local().mul_(1.5)


class WithZeroRedundancy(Replicated):
    expected = passes()

    def make_optimizer(self):
        return ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.AdamW, lr=1e-2)


class LocalSgd(Replicated):
    expected = passes()

    def run(self):
        with contextlib.ExitStack() as self.contexts:
            super().run()

    def parallelize(self, model):
        model = super().parallelize(model)
        self.contexts.enter_context(model.no_sync())
        return model


class BecomesNan(Sharded):
    expected = finds("value-nan", "at step 24", "at step 20, the sample before")

    def backward(self, inputs, targets):
        super().backward(inputs / (self.step != MISTAKE), targets)


class NoSetEpoch(Replicated):
    expected = finds("data-same-order", "epoch 2", "set_epoch", line="for batch in self.loader")

    def begin_epoch(self, epoch):
        pass


class NoSetEpochWithWorkers(NoSetEpoch):
    workers = 2


class SetEpochWithWorkers(Replicated):
    workers = 2


class NewLoaderEachEpoch(NoSetEpoch):
    def begin_epoch(self, epoch):
        self.loader = self.make_loader()


class SeededEachEpoch(NoSetEpoch):
    expected = finds("data-same-order", "RandomSampler", "seeded alike")

    def make_loader(self):
        return DataLoader(dataset(80), 5, shuffle=True)

    def begin_epoch(self, epoch):
        torch.manual_seed(self.rank)


class InOrderOnPurpose(NoSetEpoch):
    expected = passes()

    def make_loader(self):
        return DataLoader(dataset(), 5, sampler=DistributedSampler(dataset(), shuffle=False))


class EvaluatedInOneOrder(Replicated):
    def after_step(self):
        data = dataset(64)
        with torch.no_grad():
            for inputs, _ in DataLoader(data, 8, sampler=DistributedSampler(data)):
                self.model(inputs)
