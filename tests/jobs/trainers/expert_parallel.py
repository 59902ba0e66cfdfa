"""Expert parallelism by hand: each rank has its own rows and experts. A token goes to two experts.

The mistake: the experts' gradients are averaged over the ranks like all others, although each rank
has different experts.
"""

import by_hand
import common
import gpt
import torch
import torch.distributed as dist
from torch import nn

EXPERTS, TOP = 4, 2


def all_to_all(rows, sent, received):
    output = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(output, rows.contiguous(), received, sent)
    return output


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, sent, received):
        ctx.splits = received, sent
        return all_to_all(rows, sent, received)

    @staticmethod
    def backward(ctx, grad):
        return all_to_all(grad, *ctx.splits), None, None


class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(common.HIDDEN, EXPERTS, bias=False)
        seed = int(torch.randint(1 << 30, ()))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed + dist.get_rank())
            self.experts = nn.ModuleList(gpt.Mlp() for _ in range(EXPERTS // dist.get_world_size()))
        for parameter in self.experts.parameters():
            parameter.allreduce = False

    def forward(self, x):
        tokens, ranks = x.flatten(0, 1), dist.get_world_size()
        gates, choices = self.router(tokens).float().softmax(-1).topk(TOP)
        order = choices.flatten().argsort(stable=True)
        outgoing = choices.flatten().bincount(minlength=EXPERTS)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing)
        sent, received = (it.view(ranks, -1).sum(1).tolist() for it in (outgoing, incoming))
        # The rows arrive sorted by the rank that sent them, and then by expert.
        pieces = AllToAll.apply(tokens[order // TOP], sent, received).split(incoming.tolist())
        results = [expert(rows) for expert, rows in zip(list(self.experts) * ranks, pieces)]
        returned = AllToAll.apply(torch.cat(results), received, sent)
        weighted = returned * gates.flatten()[order, None].to(x.dtype)
        return torch.zeros_like(tokens).index_add(0, order // TOP, weighted).view_as(x)


def is_expert(parameter):
    return not getattr(parameter, "allreduce", True)


def main():
    arguments = common.parser(__doc__).parse_args()
    rank, ranks = by_hand.start()
    model = gpt.Gpt(mlp=MixtureOfExperts).to(getattr(torch, arguments.dtype))
    optimizer = by_hand.Optimizer(model, lambda it: is_expert(it) or rank == 0)
    for step in range(common.STEPS):
        tokens = common.own_rows(step)
        loss = gpt.cross_entropy(model(tokens), common.labels_of(tokens))
        loss.backward()
        for parameter in model.parameters():
            # An expert has already received the gradients of all ranks' tokens.
            if arguments.mistake or not is_expert(parameter):
                dist.all_reduce(parameter.grad)  # planted
            parameter.grad /= ranks
        common.log(step, loss.item(), optimizer.step())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
