"""What the jobs in Megatron's style share: collectives, and an optimizer with master weights.

As in Megatron, attributes of a parameter say how it is divided: `tensor_model_parallel` and
`partition_dim` for a shard, `sequence_parallel` for a copy that sees a part of the sequence,
`allreduce = False` for an expert, and `shared` for the second copy of a tied embedding.
"""

import common
import torch
import torch.distributed as dist


def start():
    """Gives the rank and the number of ranks."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    return dist.get_rank(), dist.get_world_size()


def all_reduce(tensor):
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def all_gather(tensor, dim):
    parts = [tensor.new_empty(tensor.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts, dim)


def reduce_scatter(tensor, dim):
    whole = tensor.transpose(0, dim).contiguous()
    part = whole.new_empty(len(whole) // dist.get_world_size(), *whole.shape[1:])
    dist.reduce_scatter_tensor(part, whole)
    return part.transpose(0, dim).contiguous()


class Optimizer:
    """AdamW with clipping. For a model in bfloat16 it steps master weights in float32.

    `is_counted` says whether this rank adds a parameter to the gradient's norm. It must hold on
    exactly one of the ranks that have a copy.
    """

    def __init__(self, model, is_counted):
        self.model, self.masters = model, {}
        for parameter in model.parameters():
            master = parameter
            if parameter.dtype != torch.float32:
                master = parameter.detach().float().requires_grad_()
                vars(master).update(vars(parameter))
            self.masters[parameter] = master
        self.counted = [master for it, master in self.masters.items() if is_counted(it)]
        self.adam = torch.optim.AdamW(self.masters.values(), lr=1e-3)

    @torch.no_grad()
    def step(self):
        """Also clears the gradients, and gives the norm that they had."""
        copies = [(it, master) for it, master in self.masters.items() if master is not it]
        for parameter, master in copies:
            master.grad = parameter.grad.float()
        squares = sum((it.grad.square().sum() for it in self.counted), torch.zeros(()))
        norm = all_reduce(squares).sqrt()
        factor = (common.MAX_NORM / (norm + 1e-6)).clamp(max=1)
        for master in self.masters.values():
            master.grad.mul_(factor)
        self.adam.step()
        for parameter, master in copies:
            parameter.copy_(master)
        self.adam.zero_grad()
        self.model.zero_grad()
        return norm
