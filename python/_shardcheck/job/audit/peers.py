"""Communication between the probes of different ranks.

Messages go through the job's store, where a wait can be abandoned. Tensors go through its process
groups only after the store has shown that every rank of the group has arrived.
"""

from __future__ import annotations

import collections
import io
import json
import time
import zlib
from typing import Any

import torch
import torch.distributed as dist

from .. import folder, guard, ranks
from ..ranks import rank, world_size
from . import Unsupported

__all__ = ["rank", "world_size"]

# The topic of the exchanges between all ranks. Abandoning it ends the audit.
AUDIT = "audit"
# The store refuses values of more than 8 MB.
LARGEST_VALUE = 1 << 22
rounds: collections.Counter[str] = collections.Counter()


class Released(Unsupported):
    """The command told this rank to stop waiting for the others."""


def exchange(message: Any) -> list[Any]:
    """Sends a JSON message, and returns every rank's in rank order. All ranks must call it."""
    return meet(list(range(world_size())), message, AUDIT)


def meet(members: list[int], message: Any, topic: str) -> list[Any]:
    """Like `exchange`, between these ranks. It raises if any rank abandons the topic."""
    if len(members) == 1:
        return [message]
    if not rounds:
        ranks.require_all()
    if guard.is_detached:
        raise Unsupported("not every rank has the probe")
    series = topic if topic == AUDIT else f"{topic}/{zlib.crc32(repr(members).encode())}"
    keys = {each: ranks.key(f"{series}/{rounds[series]}/{each}") for each in members}
    rounds[series] += 1
    store = ranks.store()
    store.set(keys[rank()], json.dumps(message))
    wait_for(keys, topic)
    return [json.loads(store.get(key)) for key in keys.values()]


def wait_for(keys: dict[int, str], topic: str) -> None:
    """Waits until each of these ranks has set its key."""
    store, pause = ranks.store(), 0.0001
    while not store.check(list(keys.values())):
        time.sleep(pause)
        pause = min(1.5 * pause, 0.02)
        if pause < 0.005:
            continue
        # The command makes this file if the job hangs while some ranks wait here for the others.
        if folder.has(folder.RELEASE):
            raise Released("other ranks did not reach the same step")
        for name in {AUDIT, topic}:
            if store.check([ranks.key(f"abandoned/{name}")]):
                raise Unsupported(store.get(ranks.key(f"abandoned/{name}")).decode())
        for each, key in keys.items() if topic != AUDIT else ():
            has_gone_on = store.check([ranks.key(f"{AUDIT}/{rounds[AUDIT]}/{each}")])
            if has_gone_on and not store.check([key]):
                raise Unsupported("the ranks' backward passes do not match each other")


def abandon(topic: str, reason: str) -> None:
    """Tells the other ranks not to wait for this one."""
    if world_size() > 1:
        ranks.store().compare_set(ranks.key(f"abandoned/{topic}"), "", reason)


def give_up() -> None:
    abandon(AUDIT, "the probe gave up on another rank")


def post(name: str, tensors: list[torch.Tensor] | None) -> None:
    """Leaves CPU tensors for the rank that calls `collect` with this name. It does not wait."""
    torch.serialization.save(tensors, file := io.BytesIO())
    data, store = file.getvalue(), ranks.store()
    starts = range(0, len(data), LARGEST_VALUE)
    for number, start in enumerate(starts):
        store.set(ranks.key(f"post/{name}/{number}"), data[start : start + LARGEST_VALUE])
    store.set(ranks.key(f"post/{name}"), str(len(starts)))


def collect(name: str, sender: int, topic: str) -> Any:
    store, data = ranks.store(), []
    wait_for({sender: ranks.key(f"post/{name}")}, topic)
    for number in range(int(store.get(ranks.key(f"post/{name}")))):
        data.append(store.get(key := ranks.key(f"post/{name}/{number}")))
        store.set(key, "")
    return torch.serialization.load(io.BytesIO(b"".join(data)), weights_only=True)


def exchange_tensors(message: Any, device: torch.device) -> list[Any]:
    """Like `exchange`, but through a collective, for messages that hold CPU tensors."""
    messages = [message] * world_size()
    if world_size() > 1:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            dist.all_gather_object(messages, message)
    return messages


def concatenate(
    local: torch.Tensor, dim: int, sizes: list[int], holders: list[int]
) -> torch.Tensor:
    """Joins slices of these sizes along `dim`, each broadcast from its rank in `holders`."""
    pieces = []
    for size, holder in zip(sizes, holders):
        shape = (*local.shape[:dim], size, *local.shape[dim + 1 :])
        pieces.append(local.contiguous() if holder == rank() else local.new_empty(shape))
        dist.broadcast(pieces[-1], holder)
    return torch.cat(pieces, dim)
