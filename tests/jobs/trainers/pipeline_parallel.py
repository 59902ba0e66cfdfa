"""A pipeline of two stages by hand, with the 1F1B schedule and an embedding that both stages hold.

The mistake: the last stage receives every micro-batch into one buffer and never clears its `.grad`,
so it sends back the sum of the gradients of all the step's micro-batches so far.
"""

import collections

import by_hand
import common
import gpt
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

FIRST, LAST = 0, 1
MICRO_BATCHES = 4
SHAPE = common.ROWS // MICRO_BATCHES, common.LENGTH, common.HIDDEN


class FirstStage(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = gpt.Embedding(common.VOCABULARY), gpt.Embedding(common.LENGTH)
        self.blocks = nn.Sequential(*(gpt.Block() for _ in range(common.LAYERS // 2)))

    def forward(self, tokens):
        return self.blocks(self.words(tokens) + self.positions(torch.arange(common.LENGTH)))


class LastStage(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(gpt.Block() for _ in range(common.LAYERS // 2)))
        self.norm, self.words = nn.LayerNorm(common.HIDDEN), gpt.Embedding(common.VOCABULARY)
        self.words.weight.shared = True

    def forward(self, x):
        return F.linear(self.norm(self.blocks(x)), self.words.weight)


def run_first(stage, micro_batches):
    """It stays one forward ahead of the last stage."""
    in_flight = collections.deque()

    def backward():
        output, sending = in_flight.popleft()
        sending.wait()
        grad = torch.empty_like(output)
        dist.recv(grad, LAST)
        output.backward(grad)

    for tokens in micro_batches:
        output = stage(tokens)
        in_flight.append((output, dist.isend(output.detach(), LAST)))
        if len(in_flight) > 1:
            backward()
    backward()


def run_last(stage, micro_batches, mistake):
    x, total = None, 0
    for tokens in micro_batches:
        if x is None or not mistake:
            x = torch.empty(SHAPE, dtype=stage.words.weight.dtype, requires_grad=True)
        dist.recv(x.detach(), FIRST)  # planted
        loss = gpt.cross_entropy(stage(x), common.labels_of(tokens)) / MICRO_BATCHES
        loss.backward()
        dist.send(x.grad, FIRST)  # planted
        total += loss.item()
    return total


def main():
    arguments = common.parser(__doc__).parse_args()
    rank, _ = by_hand.start()
    stage = (FirstStage if rank == FIRST else LastStage)().to(getattr(torch, arguments.dtype))
    dist.broadcast(stage.words.weight.data, FIRST)
    optimizer = by_hand.Optimizer(stage, lambda it: not getattr(it, "shared", False))
    for step in range(common.STEPS):
        micro_batches, loss = common.batch(step).chunk(MICRO_BATCHES), None
        if rank == FIRST:
            run_first(stage, micro_batches)
        else:
            loss = run_last(stage, micro_batches, arguments.mistake)
        dist.all_reduce(stage.words.weight.grad)
        common.log(step, loss, optimizer.step())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
