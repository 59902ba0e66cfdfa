"""Tensor parallelism by hand, with a vocabulary-parallel embedding and cross entropy.

The mistakes:
  by default   the input of a column-parallel linear gets no all-reduce in the backward
  --sequence   that all-reduce is kept, although the gather's backward has summed already
"""

import functools

import by_hand
import common
import gpt
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

SEQUENCE = 1


class CopyToRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):  # planted
        return by_hand.all_reduce(grad)  # planted


class CopyWithoutReduction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):  # planted
        return grad  # planted


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return by_hand.all_reduce(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


class GatherSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return by_hand.all_gather(x, SEQUENCE)

    @staticmethod
    def backward(ctx, grad):
        return by_hand.reduce_scatter(grad, SEQUENCE)


class SumAndScatterSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return by_hand.reduce_scatter(x, SEQUENCE)

    @staticmethod
    def backward(ctx, grad):
        return by_hand.all_gather(grad, SEQUENCE)


class VocabularyParallelCrossEntropy(torch.autograd.Function):
    """Each token's loss, from this rank's columns of the logits."""

    @staticmethod
    def forward(ctx, logits, labels):
        largest = logits.amax(-1, keepdim=True)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        shifted = logits - largest
        index, is_here = own_words(labels.unsqueeze(-1))
        of_label = by_hand.all_reduce(shifted.gather(-1, index) * is_here)
        exponentials = shifted.exp()
        total = by_hand.all_reduce(exponentials.sum(-1, keepdim=True))
        ctx.save_for_backward(exponentials / total, index, is_here)
        return (total.log() - of_label).squeeze(-1)

    @staticmethod
    def backward(ctx, grad):
        softmax, index, is_here = ctx.saved_tensors
        return softmax.scatter_add(-1, index, -is_here.to(softmax)) * grad.unsqueeze(-1), None


def own_words(tokens):
    """Each token's row in this rank's part of the vocabulary, and whether it is there at all."""
    size = common.VOCABULARY // dist.get_world_size()
    return tokens % size, tokens // size == dist.get_rank()


def shard(values, dim):
    parameter = nn.Parameter(values)
    parameter.tensor_model_parallel, parameter.partition_dim = True, dim
    return parameter


def is_shard(parameter):
    return getattr(parameter, "tensor_model_parallel", False)


class Region:
    """How activations enter and leave the part of a layer that the ranks divide."""

    def __init__(self, has_sequence_parallelism, mistake):
        self.has_sequence_parallelism, self.mistake = has_sequence_parallelism, mistake
        self.generator = torch.Generator().manual_seed(1 + dist.get_rank())

    def weight(self, *shape, dim):
        local = list(shape)
        local[dim] //= dist.get_world_size()
        return shard(torch.randn(local, generator=self.generator) * shape[1] ** -0.5, dim)

    def enter(self, x):
        if self.has_sequence_parallelism:
            x = GatherSequence.apply(x)
            if self.mistake:
                x = CopyToRanks.apply(x)  # planted
            return x
        if self.mistake:
            return CopyWithoutReduction.apply(x)  # planted
        return CopyToRanks.apply(x)

    def leave(self, x):
        return (SumAndScatterSequence if self.has_sequence_parallelism else SumOverRanks).apply(x)


class ColumnParallelLinear(nn.Module):
    def __init__(self, region, inputs, outputs):
        super().__init__()
        self.region, self.weight = region, region.weight(outputs, inputs, dim=0)
        self.bias = shard(torch.zeros(len(self.weight)), dim=0)

    def forward(self, x):
        return F.linear(self.region.enter(x), self.weight, self.bias)


class RowParallelLinear(nn.Module):
    def __init__(self, region, inputs, outputs):
        super().__init__()
        self.region, self.weight = region, region.weight(outputs, inputs, dim=1)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return self.region.leave(F.linear(x, self.weight)) + self.bias


class VocabularyParallelEmbedding(nn.Module):
    def __init__(self, region):
        super().__init__()
        self.region, self.weight = region, region.weight(common.VOCABULARY, common.HIDDEN, dim=0)

    def forward(self, tokens):
        index, is_here = own_words(tokens)
        return self.region.leave(F.embedding(index, self.weight) * is_here.unsqueeze(-1))


class ParallelGpt(nn.Module):
    def __init__(self, region):
        super().__init__()
        linears = [
            functools.partial(it, region) for it in (ColumnParallelLinear, RowParallelLinear)
        ]
        parts = [functools.partial(it, *linears) for it in (gpt.Attention, gpt.Mlp)]
        self.region, self.words = region, VocabularyParallelEmbedding(region)
        self.positions = gpt.Embedding(common.LENGTH)
        self.blocks = nn.Sequential(*(gpt.Block(*parts) for _ in range(common.LAYERS)))
        self.norm = nn.LayerNorm(common.HIDDEN)

    def forward(self, tokens):
        positions = torch.arange(common.LENGTH)
        if self.region.has_sequence_parallelism:
            positions = positions.chunk(dist.get_world_size())[dist.get_rank()]
        x = self.blocks(self.words(tokens) + self.positions(positions))
        return F.linear(self.region.enter(self.norm(x)), self.words.weight)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--sequence", action="store_true", help="add sequence parallelism")
    arguments = parser.parse_args()
    rank, _ = by_hand.start()
    region = Region(arguments.sequence, arguments.mistake)
    model = ParallelGpt(region).to(getattr(torch, arguments.dtype))
    for parameter in model.parameters():
        parameter.sequence_parallel = arguments.sequence and not is_shard(parameter)
    optimizer = by_hand.Optimizer(model, lambda it: is_shard(it) or rank == 0)
    for step in range(common.STEPS):
        for tokens in common.batch(step).chunk(common.ACCUMULATION):
            logits = model(tokens).float()
            loss = VocabularyParallelCrossEntropy.apply(logits, common.labels_of(tokens)).mean()
            (loss / common.ACCUMULATION).backward()
        for parameter in model.parameters():
            if parameter.sequence_parallel:
                dist.all_reduce(parameter.grad)
        common.log(step, loss.item(), optimizer.step())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
