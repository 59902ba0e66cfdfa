"""Follows the copies from the optimizer's tensors to the weights that the forward reads."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .collectives import Collective
from .entries import Copy
from .memory import Kept, Storage, Version, View
from .values import is_gathered

# A longer chain of copies is not a weight's. A cache of keys and values makes one.
MOST_MOVES = 16


def roots_of(version: Version, forward_start: int) -> list[tuple[Version, Kept]] | None:
    """Keeps the memory from which a copy can be made again, or returns None to keep the copy.

    Keeping a gathered or cast weight would leave the whole model on each rank.
    """
    found: dict[Version, set[Version] | None] = {}

    def roots(current: Version) -> set[Version] | None:
        if current not in found:
            is_live = current.live_data() is not None and not is_gathered(current)
            is_parameter = current.buffer.storage.is_parameter
            # ZeRO-3's partitions are copies too, but they stay in place from step to step.
            is_old = is_live and current.number < forward_start
            is_source = current.moves <= 0 or is_parameter or is_old
            # A copy whose source is gone is as good as a source, such as a shard that FSDP pads.
            itself = {current} if is_live else set() if current.blank else None
            earlier = None if is_source else sources(current)
            found[current] = itself if earlier is None else earlier
        return found[current]

    def sources(current: Version) -> set[Version] | None:
        writes = [each for each in current.history(0, current.buffer.size) if not each.blank]
        if any(each.writer is None for each in writes):
            return None
        parts = [roots(view.version) for each in writes for view in each.writer.operands]
        return None if None in parts else {root for part in parts for root in part or ()}

    kept = sources(version)
    has_gather = any(map(is_gathered, [version, *found]))
    is_weight = has_gather or any(each.buffer.storage.is_parameter for each in found)
    # The two functions refer to each other, and through `found` to the tape.
    found.clear()
    if kept is None or not is_weight:
        return None
    for root in kept:
        root.buffer.storage.is_gathered |= has_gather
    return [(root, root.buffer.storage.keep()) for root in kept]


class Span(NamedTuple):
    """Elements of an optimizer's tensor that become those of a weight from `first` on."""

    storage: Storage
    # The offset in the storage, in elements.
    offset: int
    length: int
    first: int


def spans_of(
    view: View, start: int = 0, count: int | None = None, first: int = 0
) -> Iterator[Span]:
    """Traces elements of a view to this rank's part of the optimizer's tensors."""
    count = view.numel() if count is None else count
    if not view.is_contiguous() or count <= 0:
        return
    if view.buffer.storage.is_parameter:
        yield Span(view.buffer.storage, view.offset + start, count, first)
        return
    size, low = view.dtype.itemsize, view.offset + start
    for write in view.version.history(low * size, (low + count) * size):
        entry = write.writer
        is_gather = isinstance(entry, Collective)
        if not (is_gather or isinstance(entry, Copy)) or write.moves < 0:
            continue
        read_at, written_at = (entry.read_at, entry.written_at) if is_gather else ([0], [0])
        reads, writes = zip(entry.operands, read_at), zip(entry.outputs, written_at)
        for (source, read), (target, written) in itertools.product(reads, writes):
            if (target.start, target.dtype) != (write.start, view.dtype):
                continue
            # The source's first element lands at this offset of the target's buffer.
            landing = target.offset + read - written
            begin = max(low, target.offset, landing)
            end = min(low + count, target.offset + target.numel(), landing + source.numel())
            if target.is_contiguous():
                yield from spans_of(source, begin - landing, end - begin, first + begin - low)
