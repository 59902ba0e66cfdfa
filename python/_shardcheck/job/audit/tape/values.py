"""Recomputes the values that the job's forward had, one segment of the tape at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from .. import Unsupported
from .memory import Buffer, Kept, Version, View

LOST = "a tensor that the forward read was freed or changed before the backward ended"


class Values:
    def __init__(self) -> None:
        self.known: dict[Any, torch.UntypedStorage] = {}
        # The results of each entry that has been run again.
        self.results: dict[Any, list[Any]] = {}
        self.written: dict[Any, list[Version]] = {}

    def clear(self) -> None:
        self.known.clear()
        self.results.clear()
        self.written.clear()

    def forget(self, entry: Any) -> None:
        """Frees what an entry wrote, once it has been reversed. Only later entries read that."""
        self.results.pop(entry, None)
        for version in self.written.pop(entry, ()):
            self.known.pop(version, None)

    def of(self, view: View) -> torch.Tensor:
        """An operand's value. It may share memory with the job, and must not be changed."""
        return view.on(self.data(view))

    def data(self, view: View) -> torch.UntypedStorage:
        if view.kept is None:
            return self.of_version(view.version)
        if view.kept not in self.known:
            self.known[view.kept] = kept_data(view.kept, view.buffer, view.end)
        return self.known[view.kept]

    def prepare(self, versions: Iterable[Version]) -> None:
        """Gathers these weights in the order of the forward, which is the same on all ranks."""
        for version in sorted(versions, key=lambda each: each.number):
            self.of_version(version)

    def of_version(self, version: Version) -> torch.UntypedStorage:
        if version not in self.known:
            # A backend may hold the result of a recent collective on some ranks only, and all ranks
            # must gather again alike.
            is_reliable = version.is_persistent or not is_gathered(version)
            if version.roots is None:
                self.compute(version)
            elif is_reliable and (data := version.live_data()) is not None:
                self.known[version] = data
            else:
                # The copies on the way to a gathered weight are as large as it, so they are freed.
                copies = Values()
                copies.known = {
                    root: kept_data(kept, root.buffer, 0) for root, kept in version.roots
                }
                shared = {key: data for key, data in self.known.items() if is_gathered(key)}
                copies.known.update(shared)
                copies.compute(version)
                self.known.update({k: data for k, data in copies.known.items() if is_gathered(k)})
                self.known[version] = copies.known[version]
        return self.known[version]

    def compute(self, wanted: Version) -> None:
        """Computes a version and what it needs, without recursion, since a block may be long."""
        pending = [wanted]
        while pending:
            version = pending[-1]
            data = self.known.get(version)
            if data is None:
                writes = self.writes_of(version)
                views = [view for each in writes for view in each.writer.sources()]
                views += [writes[-1].base] if writes and writes[-1].base else []
                needed = [v.version for v in views if not v.kept and v.version.roots is None]
                needed = [each for each in needed if each not in self.known]
                if needed:
                    pending += needed
                    continue
                data = self.replay(version, writes)
            self.known[pending.pop()] = data
            self.written.setdefault(version.writer, []).append(version)

    def writes_of(self, version: Version) -> list[Version]:
        """The writes to apply together, last first. Many copies into one buffer need one clone."""
        if version.blank:
            return []
        if version.moves > 0:
            history = version.history(0, version.buffer.size)
            return [each for each in history if each.writer is not None]
        if version.writer is None:
            raise Unsupported(LOST)
        return [version]

    def replay(self, version: Version, writes: list[Version]) -> torch.UntypedStorage:
        buffer = version.buffer
        base = writes[-1].base if writes else None
        data = None if base is None else self.data(base).clone()
        for write in reversed(writes):
            if write.writer not in self.results:
                self.results[write.writer] = write.writer.replay(self)
            for view, result in zip(write.writer.outputs, self.results[write.writer]):
                if view is None or view.buffer is not buffer:
                    continue
                if data is None and len(writes) == 1 and has_layout(result, view):
                    return result.untyped_storage()
                if data is None:
                    data = zeros(buffer)
                if data.nbytes() < buffer.size:
                    data.resize_(buffer.size)
                view.on(data).copy_(result)
        return zeros(buffer) if data is None else data


def is_gathered(key: Any) -> bool:
    writes = key.history(0, key.buffer.size) if isinstance(key, Version) else ()
    return any(hasattr(each.writer, "group") for each in writes)


def zeros(buffer: Buffer) -> torch.UntypedStorage:
    device = buffer.storage.device
    return torch.zeros(buffer.size, dtype=torch.uint8, device=device).untyped_storage()


def has_layout(result: torch.Tensor, view: View) -> bool:
    layout = tuple(result.shape), result.stride(), result.storage_offset(), result.dtype
    return (
        layout == (view.shape, view.stride, view.offset, view.dtype)
        and result.device == view.buffer.storage.device
        and result.untyped_storage().nbytes() >= view.buffer.size
        and not (result.is_conj() or view.is_conjugate)
    )


def kept_data(kept: Kept, buffer: Buffer, size: int) -> torch.UntypedStorage:
    if kept.data is None or kept.data.nbytes() < size:
        raise Unsupported(LOST)
    device = buffer.storage.device
    return kept.data if kept.data.device == device else kept.data.to(device=device)
