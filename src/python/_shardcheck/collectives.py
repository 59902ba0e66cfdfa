"""What a rank's process groups and PyTorch's flight recorder know of its collectives."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

# Gloo and NCCL have a recorder each.
DUMPS = ("_dump_fr_trace", "_dump_nccl_trace")
SIZE_SETTINGS = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
DEFAULT_ENTRIES = 2000
# Measured on 2.10 and 2.16: an entry in the ring's vector, what it owns, and a frame of its stack.
SLOT_BYTES, ENTRY_BYTES, FRAME_BYTES = 512, 200, 16
# A longer name keeps the buffer of the stream that made it.
LONGEST_INLINE_NAME, NAME_BYTES = 15, 560


def distributed() -> Any:
    """`torch.distributed` while this process is a rank of it, and otherwise None."""
    module = sys.modules.get("torch.distributed")
    with contextlib.suppress(AttributeError):
        return module if module and module.is_initialized() else None
    return None


def groups() -> dict[str, Any]:
    dist = distributed()
    named = list(dist.distributed_c10d._world.pg_names.items()) if dist else []
    return {name: group for group, name in named}


def begun() -> dict[str, int]:
    """How many collectives this rank has begun in each of its groups."""
    counts = {}
    for name, group in groups().items():
        # Not every backend counts.
        with contextlib.suppress(RuntimeError):
            counts[name] = group._get_sequence_number_for_group()
    return counts


def recorded(*, with_stacks: bool = False, only_pending: bool = False) -> list[dict[str, Any]]:
    """The recorder's entries, oldest first. On gloo it is off by default before PyTorch 2.16."""
    import pickle

    native = sys.modules["torch"]._C._distributed_c10d
    dumps = (getattr(native, name) for name in DUMPS if hasattr(native, name))
    dumped = (pickle.loads(dump(True, with_stacks, only_pending)) for dump in dumps)
    entries = (entry for each in dumped for entry in each.get("entries", []))
    return sorted(entries, key=lambda entry: entry["time_created_ns"])


class Ring:
    """The memory of the flight recorder, which takes hundreds of steps to fill."""

    def __init__(self) -> None:
        """Reading the stacks is slow, so it is done once, for the cost of a typical entry."""
        sizes = (os.environ.get(name, "") for name in SIZE_SETTINGS)
        self.capacity = next((int(it) for it in sizes if it.isdecimal()), DEFAULT_ENTRIES)
        is_filling = 0 < sum(begun().values()) < self.capacity
        entries = recorded(with_stacks=True) if is_filling else []
        latest = entries[len(entries) // 2 :]
        self.entry_bytes = sum(map(bytes_of, latest)) / len(latest) if latest else 0.0

    def size(self) -> int:
        entries = min(sum(begun().values()), self.capacity)
        return int(SLOT_BYTES * rounded_up(entries) + self.entry_bytes * entries)

    def share_filled(self) -> float:
        return min(sum(begun().values()) / self.capacity, 1.0) if self.entry_bytes else 1.0


def bytes_of(entry: dict[str, Any]) -> int:
    name = NAME_BYTES if len(entry["profiling_name"]) > LONGEST_INLINE_NAME else 0
    return ENTRY_BYTES + name + FRAME_BYTES * rounded_up(len(entry.get("frames", ())))


def rounded_up(length: int) -> int:
    """The capacity of a vector that has grown by doubling."""
    return 1 << (length - 1).bit_length() if length else 0
