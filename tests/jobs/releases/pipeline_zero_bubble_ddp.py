"""https://github.com/pytorch/pytorch/issues/144530

    torchrun --nproc-per-node 4 pipeline_zero_bubble_ddp.py zero-bubble|1f1b

Faulty: zero-bubble on torch 2.8.0. No fixed release is known; the control is 1f1b on the same
release.
Mistake: the zero-bubble schedule computes weight gradients with autograd.grad, which skips DDP's
hooks, so a stage's replicas do not average them.
Truth: against one process, each rank's weights are off by 87 to 98% of their 6-step update under
zero-bubble, and the first rank's replica is 193% away. Under 1f1b they are off by 3e-6 at most,
with equal replicas.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import (
    PipelineStage,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
)
from torch.nn.parallel import DistributedDataParallel

SCHEDULES = {"zero-bubble": ScheduleInterleavedZeroBubble, "1f1b": ScheduleInterleaved1F1B}
BATCH, STAGES, MICRO_BATCHES = 16, 4, 4
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "pp"))
dp, pp = mesh["dp"], mesh["pp"]
torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)) for _ in range(STAGES)]
inputs = torch.randn(6, BATCH, 16)
mine = range(pp.get_local_rank(), STAGES, pp.size())
micro = BATCH // (dp.size() * MICRO_BATCHES)
stages = [
    PipelineStage(
        DistributedDataParallel(blocks[i], process_group=dp.get_group()),
        i,
        STAGES,
        torch.device("cpu"),
        group=pp.get_group(),
        input_args=torch.empty(micro, 16, requires_grad=i > 0),
        output_args=torch.empty(micro, 16, requires_grad=True),
    )
    for i in mine
]
schedule = SCHEDULES[sys.argv[1]](stages, MICRO_BATCHES, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.SGD([p for i in mine for p in blocks[i].parameters()], lr=0.2)
for batch in inputs:
    x = batch.chunk(dp.size())[dp.get_local_rank()]
    if pp.get_local_rank() == 0:
        schedule.step(x)
    else:
        schedule.step(target=x.sin())
    optimizer.step()
    optimizer.zero_grad()
weights = {f"{i}.{name}": w for i in mine for name, w in blocks[i].state_dict().items()}
torch.save(weights, f"final{dist.get_rank()}.pt")
dist.destroy_process_group()
