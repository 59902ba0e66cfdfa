"""Context parallelism by hand: each rank has the whole model, and a part of every sequence.

The mistakes:
  gather  the backward of the all-gather takes this rank's slice, and does not sum over the ranks
  ring    the gradients of keys and values miss their last hop, back to the rank that owns them
"""

import functools

import by_hand
import common
import gpt
import torch
import torch.distributed as dist
import torch.nn.functional as F

SEQUENCE = -2
SCALE = gpt.HEAD_SIZE**-0.5


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return by_hand.all_gather(x, SEQUENCE)

    @staticmethod
    def backward(ctx, grad):
        return by_hand.reduce_scatter(grad, SEQUENCE)


class GatherWithoutReduction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return by_hand.all_gather(x, SEQUENCE)

    @staticmethod
    def backward(ctx, grad):  # planted
        return grad.chunk(dist.get_world_size(), SEQUENCE)[dist.get_rank()]  # planted


def visible(query, key, first_key):
    """The causal mask between this rank's queries and keys that start at position `first_key`."""
    queries, keys = query.shape[SEQUENCE], key.shape[SEQUENCE]
    mask = torch.ones(queries, keys, dtype=torch.bool)
    return mask.tril(dist.get_rank() * queries - first_key)


def gathered_attention(mistake, query, key, value):
    if mistake:
        key, value = GatherWithoutReduction.apply(torch.stack([key, value]))  # planted
    else:
        key, value = Gather.apply(torch.stack([key, value]))
    return F.scaled_dot_product_attention(query, key, value, visible(query, key, 0))


class Hop:
    """Starts to send a tensor to the next rank, and to receive one from the previous rank."""

    def __init__(self, tensor):
        rank, ranks = dist.get_rank(), dist.get_world_size()
        self.received = torch.empty_like(tensor)
        self.requests = [
            dist.isend(tensor, (rank + 1) % ranks),
            dist.irecv(self.received, (rank - 1) % ranks),
        ]

    def wait(self):
        for request in self.requests:
            request.wait()
        return self.received


def around_the_ring(query, pair):
    """Each rank's keys and values in turn, with the masked scores, or None if all are masked."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for turn in range(ranks):
        hop = Hop(pair) if turn < ranks - 1 else None
        owner, (key, value), scores = (rank - turn) % ranks, pair.float(), None
        if owner <= rank:
            mask = visible(query, key, owner * key.shape[SEQUENCE])
            scores = (query @ key.mT * SCALE).masked_fill(~mask, -torch.inf)
        yield key, value, scores
        if hop:
            pair = hop.wait()


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value, mistake):
        pair, output, log_total = torch.stack([key, value]), None, None
        for _, value, scores in around_the_ring(query.float(), pair):
            if scores is None:
                continue
            part, log_part = scores.softmax(-1) @ value, scores.logsumexp(-1, keepdim=True)
            if output is None:
                output, log_total = part, log_part
            else:
                output = output.lerp(part, (log_part - log_total).sigmoid())
                log_total = log_total.logaddexp(log_part)
        ctx.save_for_backward(query, pair, output, log_total)
        ctx.mistake = mistake
        return output.to(query.dtype)

    @staticmethod
    def backward(ctx, grad):  # planted
        query, pair, output, log_total = ctx.saved_tensors
        query, grad = query.float(), grad.float()
        grad_query, grad_pair = torch.zeros_like(query), torch.zeros(pair.shape)
        along_output = (grad * output).sum(-1, keepdim=True)
        for turn, (key, value, scores) in enumerate(around_the_ring(query, pair), 1):
            if scores is not None:
                weights = (scores - log_total).exp()
                grad_scores = weights * (grad @ value.mT - along_output) * SCALE
                grad_query += grad_scores @ key
                grad_pair += torch.stack([grad_scores.mT @ query, weights.mT @ grad])
            # The gradients travel with their keys and values, and then one hop more to get home.
            if turn < dist.get_world_size() or not ctx.mistake:
                grad_pair = Hop(grad_pair).wait()  # planted
        return grad_query.to(pair.dtype), *grad_pair.to(pair.dtype), None


def ring_attention(mistake, query, key, value):
    return RingAttention.apply(query, key, value, mistake)  # planted


def main():
    ways = {"gather": gathered_attention, "ring": ring_attention}
    parser = common.parser(__doc__)
    parser.add_argument("way", choices=ways)
    arguments = parser.parse_args()
    rank, ranks = by_hand.start()
    attend = functools.partial(ways[arguments.way], arguments.mistake)
    model = gpt.Gpt(attention=functools.partial(gpt.Attention, attend=attend))
    model.to(getattr(torch, arguments.dtype))
    optimizer = by_hand.Optimizer(model, lambda _: rank == 0)
    own = slice(rank * common.LENGTH // ranks, (rank + 1) * common.LENGTH // ranks)
    for step in range(common.STEPS):
        tokens = common.batch(step)
        logits = model(tokens[:, own], first_position=own.start)
        loss = gpt.cross_entropy(logits, common.labels_of(tokens)[:, own])
        loss.backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= ranks
        common.log(step, loss.item(), optimizer.step())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
