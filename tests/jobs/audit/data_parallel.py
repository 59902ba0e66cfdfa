"""One process, DDP, averaging by hand, FSDP2 and HSDP."""

import torch
import torch.distributed as dist
from net import cross_entropy
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from job import Job, finds


class OneProcess(Job):
    mesh_shape = ()


class NeverCleared(OneProcess):
    expected = finds("gradient-not-cleared", "still holds", "step 2")

    def update(self):
        self.optimizers[0].step()


class ClearedBeforeStep(OneProcess):
    expected = finds("gradient-missing", "no gradient")

    def update(self):
        self.optimizers[0].zero_grad()
        self.optimizers[0].step()


class Ddp(Job):
    def parallelize(self, model):
        return DistributedDataParallel(model)


class DdpBypassed(Ddp):
    expected = finds("gradient-not-averaged", "its own batch", line="loss.backward()")

    def loss(self, tokens, labels):
        return cross_entropy(self.model.module(tokens), labels)


class DdpHookSums(Ddp):
    expected = finds("gradient-factor", "2 times the right value", line="dist.all_reduce(")

    def parallelize(self, model):
        def add_up(_, bucket):
            work = dist.all_reduce(bucket.buffer(), async_op=True)
            return work.get_future().then(lambda done: done.value()[0])

        model = super().parallelize(model)
        model.register_comm_hook(None, add_up)
        return model


class DdpAveragedTwice(Ddp):
    expected = finds("gradient-factor", "1/2 of the right value", line="/= self.dp_size")

    def after_backward(self):
        for parameter in self.model.parameters():
            parameter.grad /= self.dp_size


class DdpSameBatch(Ddp):
    expected = finds("data-same-samples", "ranks 0 and 1", line="backward()")

    def batch(self, step, micro_batch):
        self.dp_rank = 0
        return super().batch(step, micro_batch)


class DdpWithZero(Ddp):
    def make_optimizers(self):
        return [ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.AdamW, lr=1e-2)]


class ByHand(Job):
    divisor = 2

    def after_backward(self):
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= self.divisor


class ByHandSums(ByHand):
    expected = finds("gradient-factor", "2 times the right value")
    divisor = 1


class ByHandSumsDividedLoss(ByHand):
    divisor = 1

    def loss(self, tokens, labels):
        return super().loss(tokens, labels) / self.dp_size


class ByHandSeedsDiffer(ByHand):
    expected = finds("divergence-weights", "since before step 1")

    def seed(self):
        return self.rank


def avoid_gloos_average(module):
    """On PyTorch 2.8 it is a sum (pytorch/pytorch#162338), which the audit rightly finds."""
    if torch.__version__ < "2.9":
        module.set_force_sum_reduction_for_comms(True)


class Fsdp(Job):
    options = ()

    def data_mesh(self):
        return self.mesh["dp"]

    def parallelize(self, model):
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=self.data_mesh(), **dict(self.options))
            avoid_gloos_average(module)
        return model


class FsdpOffloaded(Fsdp):
    options = (("offload_policy", CPUOffloadPolicy(pin_memory=False)),)


class FsdpToldToSum(Fsdp):
    def parallelize(self, model):
        model = super().parallelize(model)
        for module in [*model.blocks, model]:
            module.set_gradient_divide_factor(1.0)
            if hasattr(module, "set_force_sum_reduction_for_comms"):
                module.set_force_sum_reduction_for_comms(True)
        return model


class FsdpWithoutRoot(Job):
    expected = finds("gradient-not-averaged", "embed.weight")

    def parallelize(self, model):
        for block in model.blocks:
            avoid_gloos_average(fully_shard(block, mesh=self.mesh))
        return model

    def make_optimizers(self):
        return [torch.optim.AdamW(self.model.parameters(), lr=1e-2, foreach=False)]


class FsdpAfterOptimizer(Fsdp):
    expected = finds("gradient-unused", "no optimizer")

    def set_up(self):
        torch.manual_seed(0)
        self.model = self.build()
        self.optimizers = self.make_optimizers()
        self.parallelize(self.model)


class FsdpScheduledOnRankZero(Fsdp):
    expected = finds("divergence-settings", "lr", "step 2")

    def update(self):
        super().update()
        if self.rank == 0:
            self.optimizers[0].param_groups[0]["lr"] /= 2


class Hsdp(Fsdp):
    mesh_shape = (("replicate", 2), ("shard", 2))

    def data_mesh(self):
        return self.mesh


class HsdpOnShardAxisOnly(Hsdp):
    expected = finds("gradient-not-averaged")

    def data_mesh(self):
        return self.mesh["shard"]
