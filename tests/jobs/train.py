"""A small training loop with one chosen mistake, or with none."""

import argparse
import ctypes
import functools
import itertools
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("mistake", choices=["none", "losses", "worker", "rare", "malloc", "strdup"])
parser.add_argument("--steps", type=int, default=10**9)
arguments = parser.parse_args()


class Rows(Dataset):
    def __init__(self):
        self.seen = []

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if arguments.mistake == "worker":
            self.seen.append(bytes(5000))
        return torch.full([8], index % 7 / 7)


@functools.lru_cache(maxsize=40)
def schedule(step):
    return torch.full([2000], 1e-2 / (step + 1))


def main():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(net.parameters())
    workers = int(arguments.mistake == "worker")
    context = "fork" if workers else None
    loader = DataLoader(Rows(), batch_size=4, num_workers=workers, multiprocessing_context=context)
    losses, snapshots, warm_up = [], [], []
    print("pid", os.getpid(), flush=True)
    for step, batch in enumerate(itertools.islice(loader, arguments.steps)):
        loss = net(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print("loss", loss.item(), flush=True)
        if arguments.mistake == "none":
            optimizer.param_groups[0]["lr"] = schedule(step)[0].item()
            warm_up += [bytes(100_000)] * (step < 30)
        if arguments.mistake == "losses":
            losses.append(loss)
        if arguments.mistake == "rare" and step % 500 == 499:
            snapshots.append(torch.ones(1 << 18))
        if arguments.mistake == "malloc":
            ctypes.CDLL(None).malloc(64 << 10)
        if arguments.mistake == "strdup":
            ctypes.CDLL(None).strdup(b"x" * 50_000)


if __name__ == "__main__":
    main()
