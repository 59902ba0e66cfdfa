"""Talking to the other ranks.

Small messages go through the job's store, where a wait can end with an error. Only tensors go
through its process group, after the store has shown that every rank is there.
"""

from __future__ import annotations

import itertools
import json
import os
import time
from typing import Any

import torch
import torch.distributed as dist

from . import Unsupported

# The command makes this file if the job hangs while some ranks wait here for the others.
RELEASE_FILE = "release"
GAVE_UP = "shardcheck/gave-up"

rounds = itertools.count()


class Released(Unsupported):
    """The wait for the other ranks was called off."""


def is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def rank() -> int:
    return int(dist.get_rank()) if is_distributed() else 0


def world_size() -> int:
    return int(dist.get_world_size()) if is_distributed() else 1


def exchange(message: Any) -> list[Any]:
    """Every rank's message, by rank."""
    if world_size() == 1:
        return [message]
    store, number = dist.distributed_c10d._get_default_store(), next(rounds)
    keys = [f"shardcheck/{number}/{each}" for each in range(world_size())]
    store.set(keys[rank()], json.dumps(message))
    release, pause = os.path.join(os.environ["SHARDCHECK_FOLDER"], RELEASE_FILE), 0.001
    while not store.check(keys):
        if os.path.exists(release):
            raise Released("other ranks did not come to the same step")
        if store.check([GAVE_UP]):
            raise Unsupported("the probe gave up on another rank")
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return [json.loads(store.get(key)) for key in keys]


def leave() -> None:
    """Waits for all ranks. Rank 0 may be serving the store, so it goes last."""
    exchange(None)
    if world_size() > 1:
        store = dist.distributed_c10d._get_default_store()
        keys = [f"shardcheck/left/{each}" for each in range(1, world_size())]
        store.wait(keys) if rank() == 0 else store.set(keys[rank() - 1], "")


def give_up() -> None:
    if world_size() > 1:
        dist.distributed_c10d._get_default_store().set(GAVE_UP, "")


def exchange_tensors(message: Any, device: torch.device) -> list[Any]:
    """Every rank's message, which may hold tensors on the CPU."""
    messages = [message] * world_size()
    if world_size() > 1:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            dist.all_gather_object(messages, message)
    return messages


def concatenate(
    local: torch.Tensor, dim: int, sizes: list[int], holders: list[int]
) -> torch.Tensor:
    """The slabs of these sizes, each from the rank that holds it."""
    slabs = []
    for size, holder in zip(sizes, holders):
        shape = (*local.shape[:dim], size, *local.shape[dim + 1 :])
        slabs.append(local.contiguous() if holder == rank() else local.new_empty(shape))
        dist.broadcast(slabs[-1], holder)
    return torch.cat(slabs, dim)
