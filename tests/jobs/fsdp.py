"""Forty Linear layers under fully_shard with fused AdamW, in a script that runs tracemalloc."""

import argparse
import tracemalloc

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor._dispatch import OpDispatcher

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--share-specs", action="store_true")
arguments = parser.parse_args()

if arguments.share_specs:
    make_spec, specs = OpDispatcher._try_replicate_spec_for_scalar_tensor, {}

    def shared_spec(self, op, tensor, mesh):
        key = (mesh, tensor.shape, tensor.dtype)
        if key not in specs:
            specs[key] = make_spec(self, op, tensor, mesh)
        return specs[key]

    OpDispatcher._try_replicate_spec_for_scalar_tensor = shared_spec

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
net = nn.Sequential(*(nn.Linear(256, 256) for _ in range(40)))
for layer in net:
    fully_shard(layer, mesh=mesh)
fully_shard(net, mesh=mesh)
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)

tracemalloc.start()
marker = bytearray(1_234_567)
for _ in range(arguments.steps):
    net(torch.randn(4, 256)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

sizes = (trace.size for trace in tracemalloc.take_snapshot().traces)
assert any(0 <= size - len(marker) < 100 for size in sizes), "the script's own traces are gone"
dist.destroy_process_group()
