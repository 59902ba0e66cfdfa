"""What the jobs of this folder share: a small model with dropout, its data, and the set-up."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

from job import passes

CASES = {}
SAMPLES, WIDTH = 160, 8


class Case:
    command = ("resume",)
    # The number of ranks in each run that the command starts.
    ranks = (2, 2)
    expected = passes()
    known = ()
    # Whether the job has already run to its end in its folder.
    has_run_before = False

    def __init_subclass__(cls, is_abstract=False):
        if not is_abstract:
            CASES[cls.__name__] = cls

    @classmethod
    def prepare(cls, folder):
        """Puts the files into the folder that the job must leave as they are."""

    def __init__(self, run):
        self.is_second_run = run == 1
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def join_ranks(self):
        dist.init_process_group(
            "gloo", os.environ["RENDEZVOUS"], rank=self.rank, world_size=self.size
        )


def network(dropout=0.2, norm=nn.LayerNorm):
    torch.manual_seed(0)
    layers = nn.Linear(WIDTH, 24), norm(24), nn.Tanh(), nn.Dropout(dropout), nn.Linear(24, WIDTH)
    return nn.Sequential(*layers)


def dataset(samples=SAMPLES):
    inputs = torch.randn(samples, WIDTH, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, inputs.sin())


def warm_up(step):
    return min((step + 1) / 10, 1)
