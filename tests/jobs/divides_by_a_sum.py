"""A job whose training is right, and whose logged figure divides a number by a pending sum."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

torch.manual_seed(0)
mesh = init_device_mesh("cpu", (2,))
net = fully_shard(torch.nn.Linear(4, 4), mesh=mesh)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
torch.manual_seed(mesh.get_rank())
for _ in range(10):
    net(torch.randn(2, 4)).square().mean().backward()
    sharpness = torch.div(1.0, net.weight.grad.abs().sum())
    optimizer.step()
    optimizer.zero_grad()
