"""A training job, of which each case changes a few methods.

torchrun --nproc-per-node 2 tests/jobs/audit/train.py CASE [--dtype bfloat16] [--device cuda]
"""

import hashlib
import math
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from net import VOCABULARY, Net, cross_entropy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

CASES = {}
BATCH, LENGTH = 8, 10


@dataclass
class Expected:
    status: int
    # The start of the leading finding's cause.
    cause: str = ""
    words: tuple = ()
    # Text in one of the source lines that the finding points to.
    line: str = ""


def passes(*warning):
    return Expected(0, words=warning)


def finds(cause, *words, line=""):
    return Expected(1, cause, words, line)


def cannot_tell(*words):
    return Expected(3, words=words)


class Job:
    mesh_shape = (("dp", 2),)
    expected = passes()
    # Words in what the report says of the epochs.
    facts = ()
    # The flags of `shardcheck audit`.
    flags = ()
    net = ()
    micro_batches = 1
    steps = 4
    devices = ("cpu", "cuda")
    dtypes = ("float32", "bfloat16")

    def __init_subclass__(cls):
        CASES[cls.__name__] = cls

    @classmethod
    def ranks(cls):
        return math.prod(size for _, size in cls.mesh_shape)

    def __init__(self, device, dtype):
        self.dtype, self.rank = getattr(torch, dtype), int(os.environ.get("RANK", 0))
        self.device = torch.device("cpu")
        if device == "cuda":
            self.device = torch.device("cuda", self.rank % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
            if self.ranks() > torch.cuda.device_count():
                # NCCL lets ranks share a GPU only if it takes them for different machines.
                os.environ.update(NCCL_HOSTID=f"rank{self.rank}", NCCL_SOCKET_IFNAME="lo")
        self.dp_rank, self.dp_size = 0, 1
        if self.mesh_shape:
            backend = "nccl" if device == "cuda" else "gloo"
            rendezvous = os.environ.get("RENDEZVOUS", "env://")
            dist.init_process_group(backend, rendezvous, rank=self.rank, world_size=self.ranks())
            names, sizes = zip(*self.mesh_shape)
            self.mesh = init_device_mesh(device, sizes, mesh_dim_names=names)
            tp_size = dict(self.mesh_shape).get("tp", 1)
            self.dp_rank, self.dp_size = self.rank // tp_size, self.ranks() // tp_size

    def seed(self):
        return 0

    def build(self):
        return Net(**dict(self.net)).to(self.device, self.dtype)

    def parallelize(self, model):
        return model

    def make_optimizers(self):
        return [torch.optim.AdamW(self.model.parameters(), lr=1e-2)]

    def batch(self, step, micro_batch):
        """This rank's part of a global batch that does not depend on the mesh."""
        generator = torch.Generator().manual_seed(step)
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)
        own = tokens.chunk(self.dp_size)[self.dp_rank].chunk(self.micro_batches)[micro_batch]
        return own[:, :-1].contiguous().to(self.device), own[:, 1:].contiguous().to(self.device)

    def loss(self, tokens, labels):
        return cross_entropy(self.model(tokens), labels)

    def backward(self, tokens, labels, is_last):
        loss = self.loss(tokens, labels)
        if self.micro_batches > 1:
            loss /= self.micro_batches
        loss.backward()

    def after_backward(self):
        pass

    def update(self):
        for optimizer in self.optimizers:
            optimizer.step()
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def step(self, step):
        for index in range(self.micro_batches):
            self.backward(*self.batch(step, index), index == self.micro_batches - 1)
        self.after_backward()
        self.update()

    def set_up(self):
        torch.manual_seed(self.seed())
        self.model = self.parallelize(self.build())
        self.optimizers = self.make_optimizers()

    def train(self, first=0):
        for step in range(first, self.steps):
            self.step(step)

    def run(self):
        self.set_up()
        self.train()
        digest = hashlib.sha256()
        for parameter in self.model.parameters():
            digest.update(repr(local(parameter).tolist()).encode())
        print(f"weights of rank {self.rank}: {digest.hexdigest()}\n", end="", flush=True)
        if self.mesh_shape:
            dist.barrier()
            dist.destroy_process_group()


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
