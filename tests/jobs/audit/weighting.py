"""The weights of tokens in the loss, and what happens to gradients before the step."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from data_parallel import ByHand, Ddp, DdpHookSums, Fsdp, OneProcess
from loops import ClippedByHand, DdpAccumulates, MixedPrecision
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn import utils

from job import Job, cannot_tell, finds, passes


class DividedTwice(DdpAccumulates):
    expected = finds("gradient-loss-divided-twice", "0.5", line="/ self.micro_batches")

    def loss(self, tokens, labels):
        return super().loss(tokens, labels) / self.micro_batches


class HalvedByTheUser(DdpAccumulates):
    def loss(self, tokens, labels):
        return super().loss(tokens, labels) / 2


class TokenMean(Ddp):
    """Each token of the global batch has the same weight, however many a rank has."""

    def token_losses(self, tokens, labels):
        first = self.dp_rank * len(labels)
        lengths = 10 - torch.arange(first, first + len(labels), device=self.device)
        mask = torch.arange(labels.shape[1], device=self.device) < lengths[:, None]
        logits = self.model(tokens).float().transpose(1, 2)
        return F.cross_entropy(logits, labels, reduction="none") * mask, mask

    def ranks_factor(self):
        return self.dp_size

    def loss(self, tokens, labels):
        losses, mask = self.token_losses(tokens, labels)
        dist.all_reduce(count := mask.sum())
        return losses.sum() / count * self.ranks_factor()


class TokenMeanAveragedAgain(TokenMean):
    expected = finds("gradient-loss-ranks", "0.5", line="/ count")

    def ranks_factor(self):
        return 1


class MaskedMeanOfMeans(TokenMean):
    expected = finds("gradient-loss-mean-of-means", "18 to 34 tokens", line="mask.sum()")

    def loss(self, tokens, labels):
        losses, mask = self.token_losses(tokens, labels)
        return losses.sum() / mask.sum()


class MeanOverEachSequence(TokenMean):
    """With one sequence in each micro-batch, this looks most like a mean of means."""

    micro_batches = 4

    def loss(self, tokens, labels):
        losses, mask = self.token_losses(tokens, labels)
        return (losses.sum(-1) / mask.sum(-1)).mean()


class GradientsDividedByTheTokens(TokenMean):
    def loss(self, tokens, labels):
        losses, mask = self.token_losses(tokens, labels)
        dist.all_reduce(count := mask.sum().float())
        self.factor = self.dp_size / count
        return losses.sum()

    def after_backward(self):
        utils.get_total_norm([each.grad for each in self.model.parameters()])
        for parameter in self.model.parameters():
            parameter.grad *= self.factor


class SummedThenClipped(DdpHookSums):
    def after_backward(self):
        utils.clip_grad_norm_(self.model.parameters(), 0.1)


class SummedThenClippedByHand(DdpHookSums):
    after_backward = ClippedByHand.after_backward

    def total(self, squares):
        return squares


class ClippedByHandWithOneShardLeftOut(ClippedByHand):
    expected = finds("gradient-clipping", "never computed", line="gradient.mul_(")

    def total(self, squares):
        return super().total(squares if self.rank == 0 else 0 * squares)


class EachTensorClippedByHand(Ddp):
    def after_backward(self):
        for parameter in self.model.parameters():
            parameter.grad.mul_((0.01 / parameter.grad.float().norm()).clamp(max=1))


class SentInFloat16(Ddp):
    dtypes = ("float32",)

    def parallelize(self, model):
        model = super().parallelize(model)
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return model


class PowerSgd(Ddp):
    expected, dtypes = cannot_tell("powerSGD_hook"), ("float32",)

    def parallelize(self, model):
        model = super().parallelize(model)
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return model


class SharpnessAware(OneProcess):
    """The first backward only moves the weights, and the step uses the second."""

    expected = passes("cleared before any step")

    def backward(self, tokens, labels, is_last):
        super().backward(tokens, labels, is_last)
        moves = [0.05 * each.grad for each in self.model.parameters()]
        with torch.no_grad():
            torch._foreach_add_(list(self.model.parameters()), moves)
        self.model.zero_grad()
        super().backward(tokens, labels, is_last)
        with torch.no_grad():
            torch._foreach_sub_(list(self.model.parameters()), moves)


class MasterWeights(ByHand):
    """A model in float16 with one flat master copy, and a loss scale that overflows at first."""

    dtypes, steps, scale = ("float32",), 7, 2.0**30

    def build(self):
        return super().build().half()

    def make_optimizers(self):
        self.master = utils.parameters_to_vector(self.model.parameters()).detach().float()
        return [torch.optim.AdamW([self.master.requires_grad_()], lr=1e-3)]

    def loss(self, tokens, labels):
        return super().loss(tokens, labels) * self.scale

    def unscale(self):
        self.master.grad /= self.scale

    @torch.no_grad()
    def update(self):
        parameters = list(self.model.parameters())
        self.master.grad = utils.parameters_to_vector(each.grad for each in parameters).float()
        if self.master.grad.isfinite().all():
            self.unscale()
            self.optimizers[0].step()
            sizes = [each.numel() for each in parameters]
            for parameter, part in zip(parameters, self.master.split(sizes)):
                parameter.copy_(part.view_as(parameter))
        else:
            self.scale /= 2**20
        self.master.grad = None
        self.model.zero_grad()


class MasterWeightsLeftScaled(MasterWeights):
    expected = finds("gradient-still-scaled", "1,024", line=".step()")

    def unscale(self):
        pass


class Fsdp1(Job):
    micro_batches = 2

    def parallelize(self, model):
        for index, block in enumerate(model.blocks):
            model.blocks[index] = FullyShardedDataParallel(block, device_id=self.device)
        return FullyShardedDataParallel(model, device_id=self.device)

    def backward(self, tokens, labels, is_last):
        if is_last:
            return super().backward(tokens, labels, is_last)
        with self.model.no_sync():
            super().backward(tokens, labels, is_last)


class GatheredAsBytes(Fsdp):
    """FSDP gathers a block as bytes if its frozen weights have another dtype."""

    dtypes = ("float32",)

    def build(self):
        model = super().build()
        for block in model.blocks:
            frozen = torch.ones(3, dtype=torch.bfloat16, device=self.device)
            block.norm1.spare = torch.nn.Parameter(frozen, requires_grad=False)
        return model


class GatheredAhead(MixedPrecision):
    """The weights stay gathered from one micro-batch to the next."""

    micro_batches = 2

    def backward(self, tokens, labels, is_last):
        self.model.unshard()
        self.model.set_modules_to_forward_prefetch(list(self.model.blocks))
        self.model.set_reshard_after_backward(is_last)
        super().backward(tokens, labels, is_last)
