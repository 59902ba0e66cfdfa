"""A small DDP job that reads epochs, saves and resumes. Its argument names a mistake to make.

shardcheck resume -- torchrun --nproc-per-node 2 examples/whole_run.py scheduler
shardcheck audit  -- torchrun --nproc-per-node 2 examples/whole_run.py seeds
shardcheck audit  -- torchrun --nproc-per-node 2 examples/whole_run.py bfloat16
shardcheck watch  -- torchrun --nproc-per-node 2 examples/whole_run.py unwrapped

Without an argument it passes all three commands. It leaves checkpoint.pt in the working directory,
and resumes from that until it is removed.
"""

from __future__ import annotations

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

MISTAKE = sys.argv[-1]
EPOCHS, CHECKPOINT = 6, "checkpoint.pt"


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    dtype = torch.bfloat16 if MISTAKE == "bfloat16" else torch.float32
    inputs = torch.randn(256, 16, dtype=dtype)
    data = TensorDataset(inputs, inputs.sin())
    sampler = DistributedSampler(data, seed=dist.get_rank() if MISTAKE == "seeds" else 0)
    loader = DataLoader(data, batch_size=8, sampler=sampler)
    layers = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).to(dtype)
    model: nn.Module = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(layers.parameters(), lr=2e-5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 50, 1))

    first_epoch = 0
    if os.path.exists(CHECKPOINT):
        saved = torch.load(CHECKPOINT)
        layers.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        if MISTAKE != "scheduler":
            scheduler.load_state_dict(saved["scheduler"])
        first_epoch = saved["epoch"]

    for epoch in range(first_epoch, EPOCHS):
        sampler.set_epoch(epoch)
        for batch, targets in loader:
            nn.functional.mse_loss(model(batch), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        if epoch == 0 and dist.get_rank() == 0:
            state = {"model": layers.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "scheduler": scheduler.state_dict(), "epoch": 1}, CHECKPOINT)
        if epoch == 2 and MISTAKE == "unwrapped":
            # As for an evaluation, after which the wrapper is forgotten.
            model = layers
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
