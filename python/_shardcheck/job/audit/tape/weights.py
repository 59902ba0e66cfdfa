"""Follows the copies from the optimizer's tensors to the weights that the forward reads."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .collectives import Collective
from .entries import Copy
from .memory import Kept, Storage, Version, View

# A longer chain of copies is not a weight's. A cache of keys and values makes one.
MOST_MOVES = 16


def roots_of(version: Version, forward_start: int) -> list[tuple[Version, Kept]] | None:
    """Keeps the memory from which a copy can be made again, or returns None to keep the copy.

    Keeping a gathered or cast weight would leave the whole model on each rank.
    """
    roots: dict[Version, None] = {}
    pending, seen, is_weight = [version], {version}, False
    while pending:
        current = pending.pop()
        storage = current.buffer.storage
        # ZeRO-3's partitions are copies too, but they stay in place from step to step.
        is_older = current is not version and current.number < forward_start
        is_older &= current.live_data() is not None and not isinstance(current.writer, Collective)
        if current.moves <= 0 or storage.is_parameter or is_older:
            if current is version or not (current.blank or current.live_data() is not None):
                return None
            roots.update({} if current.blank == "zeros" else {current: None})
            is_weight |= storage.is_parameter
            continue
        for write in current.history(0, current.buffer.size):
            if write.writer is None and not write.blank:
                return None
            is_weight |= isinstance(write.writer, Collective)
            sources = {view.version for view in write.writer.operands} if write.writer else set()
            pending += sources - seen
            seen |= sources
    return [(root, root.buffer.storage.keep()) for root in roots] if is_weight else None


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
