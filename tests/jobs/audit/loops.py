"""What a loop does between the forward and the step: accumulation, precision, clipping, updates."""

import contextlib

import torch
import torch.distributed as dist
from data_parallel import Ddp, Fsdp, OneProcess
from tensor_parallel import Tp, TpHeadNorm
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.nn import utils

from job import cannot_tell, finds, local


class DdpAccumulates(Ddp):
    micro_batches = 2

    def backward(self, tokens, labels, is_last):
        with contextlib.nullcontext() if is_last else self.model.no_sync():
            super().backward(tokens, labels, is_last)


class DdpNeverSyncs(DdpAccumulates):
    expected = finds("gradient-not-averaged")

    def backward(self, tokens, labels, is_last):
        super().backward(tokens, labels, is_last=False)


class FsdpAccumulates(Fsdp):
    micro_batches = 2

    def backward(self, tokens, labels, is_last):
        self.model.set_requires_gradient_sync(is_last)
        super().backward(tokens, labels, is_last)


class ReducedAfterEachMicroBatch(Tp):
    """The hook sums the earlier micro-batches' gradient again."""

    expected = finds("gradient-differs", "blocks.*.attention.q_norm.weight")
    net, micro_batches = TpHeadNorm.net, 2

    def parallelize(self, model):
        for block in model.blocks:
            weight = block.attention.q_norm.weight
            weight.register_post_accumulate_grad_hook(lambda it: dist.all_reduce(it.grad))
        return super().parallelize(model)


class ClearedAfterEachMicroBatch(OneProcess):
    expected = finds("gradient-cleared", "1 of the 2", line="zero_grad()")
    micro_batches = 2

    def backward(self, tokens, labels, is_last):
        self.model.zero_grad()
        super().backward(tokens, labels, is_last)


class MixedPrecision(Fsdp):
    options = (("mp_policy", MixedPrecisionPolicy(torch.bfloat16, torch.float32)),)


class MixedPrecisionLeftUnsynced(MixedPrecision):
    expected = finds("gradient-missing", "blocks.1")

    def backward(self, tokens, labels, is_last):
        self.model.blocks[1].set_requires_gradient_sync(False)
        super().backward(tokens, labels, is_last)


class Autocast(Ddp):
    autocast = torch.bfloat16
    dtypes = ("float32",)

    def loss(self, tokens, labels):
        with torch.autocast(self.device.type, self.autocast):
            return super().loss(tokens, labels)


class AutocastAroundTheLoop(Autocast):
    """Autocast keeps its casts of the weights until it ends, so steps change nothing."""

    expected = finds("value-stale", "blocks.*.attention.q", "step 2")

    def train(self):
        with torch.autocast(self.device.type, self.autocast):
            super().train()


class Scaler(Autocast):
    autocast = torch.float16
    initial_scale = 2.0**10

    def set_up(self):
        super().set_up()
        self.scaler = torch.amp.GradScaler(
            self.device.type, self.initial_scale, backoff_factor=2**-8
        )

    def backward(self, tokens, labels, is_last):
        self.scaler.scale(self.loss(tokens, labels)).backward()

    def after_backward(self):
        self.scaler.unscale_(self.optimizers[0])
        utils.clip_grad_norm_(self.model.parameters(), 0.1)

    def update(self):
        self.scaler.step(self.optimizers[0])
        self.scaler.update()
        self.optimizers[0].zero_grad()


class ScalerOverflows(Scaler):
    initial_scale, steps = 2.0**30, 6


class ScalerFused(ScalerOverflows):
    def make_optimizers(self):
        return [torch.optim.AdamW(self.model.parameters(), lr=1e-2, fused=True)]

    def after_backward(self):
        pass


class ClippedWhileScaled(Scaler):
    expected = finds("gradient-clipped-while-scaled", "unscale_")

    def after_backward(self):
        utils.clip_grad_norm_(self.model.parameters(), 0.1)


class NeverUnscaled(Scaler):
    expected = finds("gradient-still-scaled", "1,024")

    def after_backward(self):
        pass

    def update(self):
        Ddp.update(self)


class Clipped(Fsdp):
    def after_backward(self):
        utils.clip_grad_norm_(self.model.parameters(), 0.1)


class ClippedByLargestElement(Ddp):
    def after_backward(self):
        utils.clip_grad_norm_(self.model.parameters(), 0.001, "inf")


class ClippedByValue(Ddp):
    def after_backward(self):
        utils.clip_grad_value_(self.model.parameters(), 0.001)


class ClippedByLocalNorm(Fsdp):
    expected = finds("gradient-clipping", "its own shards", line="clip_grads_with_norm_")

    def after_backward(self):
        norm = utils.get_total_norm([local(it.grad) for it in self.model.parameters()])
        utils.clip_grads_with_norm_(self.model.parameters(), 0.1, norm, foreach=False)


class ClippedByHand(Fsdp):
    def total(self, squares):
        dist.all_reduce(squares)
        return squares

    def after_backward(self):
        gradients = [local(it.grad) for it in self.model.parameters()]
        norm = self.total(sum(it.float().square().sum() for it in gradients)).sqrt()
        for gradient in gradients:
            gradient.mul_((0.1 / norm).clamp(max=1))


class ClippedByHandOnEachRank(ClippedByHand):
    expected = finds("gradient-factor-by-rank", "rank 0", "rank 1")

    def total(self, squares):
        return squares


class GradientsMaskedByHand(OneProcess):
    expected = cannot_tell("head.weight", "the job changes")

    def after_backward(self):
        self.model.head.weight.grad[::2] = 0


class Normalized(torch.optim.Optimizer):
    """Moves each matrix by a fixed length, so its update depends on the whole gradient."""

    def __init__(self, parameters, length):
        super().__init__(parameters, {"lr": 0.1})
        self.length = length

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            local(parameter).sub_(local(parameter.grad) * (1.0 / self.length(parameter.grad)))


def whole_norm(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).float().norm()


class TwoOptimizers(Fsdp):
    length = staticmethod(whole_norm)

    def make_optimizers(self):
        matrices = [it for it in self.model.parameters() if it.ndim == 2]
        others = [it for it in self.model.parameters() if it.ndim != 2]
        return [Normalized(matrices, self.length), torch.optim.SGD(others, 0.1, momentum=0.9)]


class UpdateNormalizedByShard(TwoOptimizers):
    expected = finds("value-update", "Normalized")
    length = staticmethod(lambda tensor: local(tensor).float().norm())


class Container(torch.optim.Optimizer):
    def __init__(self, parameters, optimizers):
        super().__init__(parameters, {})
        self.optimizers = optimizers

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


class OptimizersInAContainer(TwoOptimizers):
    def make_optimizers(self):
        return [Container(self.model.parameters(), super().make_optimizers())]


class OwnMomentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.pairs = [(it, torch.zeros_like(it)) for it in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        for parameter, momentum in self.pairs:
            parameter.sub_(momentum.mul_(0.9).add_(parameter.grad), alpha=0.1)


class OptimizerWithItsOwnTensors(Ddp):
    """A copy of this optimizer would step the job's weights a second time."""

    expected = cannot_tell("keeps tensors outside")

    def make_optimizers(self):
        return [OwnMomentum(self.model.parameters())]


class StepWithClosure(Ddp):
    def step(self, step):
        def closure():
            self.optimizers[0].zero_grad()
            self.backward(*self.batch(step, 0), True)

        self.optimizers[0].step(closure)


class AveragedOnRankZero(Ddp):
    """Rank 0 swaps in other weights, as for an evaluation, and does not swap them back."""

    expected = finds("divergence-weights", "since before step 2")

    def update(self):
        super().update()
        if self.rank == 0:
            self.model.module.head.weight.data.mul_(0.9)
