"""https://github.com/pytorch/pytorch/issues/190758

    torchrun --nproc-per-node 2 compile_budget_dropout.py 0|1

The argument is activation_memory_budget. Faulty: 0 on torch 2.10.0. No fixed release is known; the
control is 1 on the same release.
Mistake: to save memory, the compiled backward recomputes dropout, and draws another mask than the
forward used.
Truth: against one eager process with the same seeds, the weights are off by 18% of their 6-step
update with budget 0, and by 1e-7 with budget 1. The replicas stay equal in both.
"""

import sys

import torch
import torch._functorch.config
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BATCH = 16
torch._functorch.config.activation_memory_budget = float(sys.argv[1])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 4))
inputs = torch.randn(6, BATCH, 16)
# aot_eager has Inductor's partitioner, and needs no C++ build.
model = DistributedDataParallel(torch.compile(net, backend="aot_eager"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
for step, batch in enumerate(inputs):
    torch.manual_seed(step * world + rank)  # each rank and step has its own dropout mask
    x = batch.chunk(world)[rank]
    nn.functional.mse_loss(model(x), x[:, :4].sin()).backward()
    optimizer.step()
    optimizer.zero_grad()
torch.save(net.state_dict(), f"final{rank}.pt")
dist.destroy_process_group()
