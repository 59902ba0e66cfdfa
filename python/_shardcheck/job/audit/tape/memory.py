"""The tape's picture of the job's memory.

A `Storage` stands for one of the job's live storages. Each write to it makes a `Version`, which
refers to the entry that wrote it, and a `View` is an operand: some elements of one version. Entries
refer only to earlier versions, so the tape has no cycles and is freed with the job's tensors, as
autograd's graph is.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .... import torch_private

# Entries are numbered in the order in which they ran.
numbers = itertools.count(1)
# The `moves` of a version that was computed, and not just copied.
COMPUTED = -1


class Kept:
    """The bytes of a storage, as an entry read them. They are copied only before a write."""

    __slots__ = ("__weakref__", "data")

    def __init__(self, data: Any) -> None:
        self.data = data


class Storage:
    """What the tape knows about one storage of the job."""

    def __init__(self, data: torch.UntypedStorage) -> None:
        key = id(data)
        self.reference = weakref.ref(data, lambda _: forget(key))
        self.device = data.device
        self.version: Version | None = None
        self.kept: Any = None
        # Whether an optimizer has held a tensor in it, and how many steps have changed it.
        self.is_parameter, self.steps = False, 0
        # For a parameter: whether a collective gathers it. At its first use, how many collectives
        # had run, and this rank's place in an all-to-all that had dispatched tokens to it.
        self.is_gathered = False
        # Whether autograd has seen the forward read it, which is not so for a master weight.
        self.is_read_directly = False
        self.first_use: tuple[int, int | None] | None = None
        # For a gradient: whether the job has read it since the backward, and how it was scaled.
        self.is_gradient = self.was_read = False
        self.scalings: list[tuple[int, int, int, float]] = []

    def data(self) -> torch.UntypedStorage | None:
        data = self.reference()
        if data is not None:
            # Older versions of PyTorch must be told that Python owns the object again.
            getattr(data, torch_private.FIX_WEAKREF, int)()
        return data

    def keep(self, on_host: bool = False) -> Kept:
        kept: Kept | None = self.kept and self.kept()
        if kept is None or kept.data is None:
            data: Any = self.data()
            kept = Kept(data.cpu() if on_host else data)
            self.kept = weakref.ref(kept)
        return kept

    def before_write(self, keeps_old_bytes: bool = True) -> None:
        kept, self.kept = self.kept and self.kept(), None
        if kept is not None and kept.data is not None and kept.data is self.data():
            old: Any = kept.data
            kept.data = old.clone() if keeps_old_bytes else None

    def current(self, dtype: torch.dtype) -> Version:
        if self.version is None:
            self.version = Version(Buffer(self, dtype))
        return self.version


storages: dict[int, Storage] = {}


def forget(key: int) -> None:
    # The table is gone if the interpreter is shutting down.
    storage = storages.pop(key, None) if storages else None
    if storage is not None:
        storage.version = None


def storage_of(tensor: torch.Tensor) -> Storage:
    data = tensor.untyped_storage()
    storage = storages.get(id(data))
    if storage is None:
        storage = storages[id(data)] = Storage(data)
    return storage


def known_storage(tensor: torch.Tensor) -> Storage | None:
    return storages.get(id(tensor.untyped_storage())) if is_tracked(tensor) else None


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a tensor holds others, as a DTensor holds its shard."""
    return hasattr(tensor, "__tensor_flatten__")


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    if not is_wrapper(tensor):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [each for part in parts if torch.is_tensor(part) for each in inner_tensors(part)]


def is_tracked(tensor: torch.Tensor) -> bool:
    """Whether a tensor is plain memory. Sparse, nested, fake and wrapper tensors are not."""
    return (
        tensor.layout is torch.strided
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not tensor.is_nested
        and torch_private.has_storage(tensor)
        and tensor.untyped_storage().device.type != "meta"
    )


def is_differentiable(dtype: torch.dtype) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


class Buffer:
    """A storage from one complete overwrite to the next. It has one adjoint for each element."""

    __slots__ = ("dtype", "is_continued", "is_sent", "size", "steps", "storage")

    def __init__(self, storage: Storage, dtype: torch.dtype) -> None:
        self.storage, self.steps = storage, storage.steps
        self.dtype = dtype.to_real() if dtype.is_complex else dtype
        # The number of bytes that views have touched.
        self.size = 0
        # Whether it was sent to another rank, and whether a backward started from it.
        self.is_sent = self.is_continued = False


class Version:
    """A buffer after one write, which changed at most the bytes from `start` to `end`."""

    __slots__ = (
        *("base", "blank", "buffer", "covers", "end", "is_active", "is_replayable", "is_revived"),
        *(
            "is_persistent",
            "moves",
            "number",
            "previous",
            "roots",
            "segment",
            "start",
            "taps",
            "writer",
        ),
    )

    def __init__(self, buffer: Buffer, previous: Version | None = None) -> None:
        self.buffer, self.previous = buffer, previous
        # The entry that wrote it, or None if the write is not on the tape.
        self.writer: Any = None
        self.number = self.segment = self.start = 0
        self.end = 1 << 62
        # Whether the write replaced all those bytes, so that no gradient reaches the earlier ones.
        self.covers = False
        # Whether it depends on something that requires a gradient.
        self.is_active = False
        # Whether it is active although autograd does not know, as after `dist.all_gather`.
        self.is_revived = False
        # How many copies lie between it and memory that the tape did not compute, as a weight is.
        self.moves = 0
        # "empty" or "zeros" for new memory.
        self.blank: str | None = None
        self.is_replayable = False
        # The previous version's bytes, if replaying this write needs them.
        self.base: View | None = None
        # For a copy of weights, the bytes from which it can be made again.
        self.roots: list[tuple[Version, Kept]] | None = None
        # Whether it was made before the forward that reads it, as ZeRO's flat buffer of weights is.
        self.is_persistent = False
        # Entries that see or change this version's complete adjoint, as a gradient hook does.
        self.taps: list[Any] = []

    def history(self, start: int, end: int) -> Iterator[Version]:
        """The versions whose writes show in these bytes, from the last to the first."""
        version: Version | None = self
        missing = [(start, end)] if start < end else []
        if not missing:
            # An empty operand has no bytes, but its writer may be a collective that others wait in.
            yield self
        while version is not None and missing:
            first, last = version.start, version.end
            if any(first < high and low < last for low, high in missing):
                yield version
                if version.covers:
                    parts = (((a, min(b, first)), (max(a, last), b)) for a, b in missing)
                    missing = [(a, b) for pair in parts for a, b in pair if a < b]
            version = version.previous

    def live_data(self) -> torch.UntypedStorage | None:
        """The job's own storage, if it still holds this version. FSDP frees one by resizing it."""
        storage = self.buffer.storage
        data = storage.data() if storage.version is self else None
        return data if data is not None and data.nbytes() >= self.buffer.size else None


class View:
    """The elements of a buffer that a tensor covers. An operand also has a version of it."""

    __slots__ = (
        "__weakref__",
        *("buffer", "dtype", "end", "is_conjugate", "is_leaf", "is_negated", "is_unseen", "kept"),
        *("offset", "passes", "shape", "start", "stride", "version"),
    )

    def __init__(self, tensor: torch.Tensor, buffer: Buffer, version: Any = None) -> None:
        self.buffer, self.version, self.dtype = buffer, version, tensor.dtype
        self.shape, self.stride = tuple(tensor.shape), tensor.stride()
        self.offset = tensor.storage_offset()
        self.is_conjugate, self.is_negated = tensor.is_conj(), tensor.is_neg()
        self.start, self.end = byte_range(tensor)
        buffer.size = max(buffer.size, self.end)
        self.kept: Kept | None = None
        # Whether the gradient flows to this operand.
        self.passes = False
        # Whether it is an activation that the job made a leaf, by `detach().requires_grad_()`.
        self.is_leaf = False
        # Whether autograd has a history for it that the tape lacks.
        self.is_unseen = False

    def numel(self) -> int:
        return math.prod(self.shape)

    def history(self) -> Iterator[Version]:
        return self.version.history(self.start, self.end)  # type: ignore[no-any-return]

    def is_dense(self) -> bool:
        """Whether it has each element of its bytes exactly once."""
        return not self.overlaps() and self.numel() * self.dtype.itemsize == self.end - self.start

    def is_whole(self) -> bool:
        return self.start == 0 and self.end == self.buffer.size and self.is_dense()

    def is_contiguous(self) -> bool:
        strides = [stride for size, stride in zip(self.shape, self.stride) if size > 1]
        return self.is_dense() and strides == sorted(strides, reverse=True)

    def overlaps(self) -> bool:
        """Whether two of its elements may share memory, as those of an expanded tensor do."""
        reach = 0
        for stride, size in sorted(zip(self.stride, self.shape)):
            if size > 1 and stride <= reach:
                return True
            reach += stride * max(size - 1, 0)
        return False

    def on(self, data: torch.UntypedStorage) -> torch.Tensor:
        """The tensor with this layout in `data`."""
        tensor = torch.empty(0, dtype=self.dtype, device=data.device)
        if self.start == self.end:
            return tensor.new_empty(self.shape)
        tensor.set_(data, self.offset, self.shape, self.stride)
        return self.signed(tensor)

    def signed(self, tensor: torch.Tensor) -> torch.Tensor:
        """Applies what PyTorch keeps as flags, for `x.conj()` and for its imaginary part."""
        tensor = tensor.conj() if self.is_conjugate else tensor
        return -tensor if self.is_negated else tensor


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    if tensor.numel() == 0:
        return 0, 0
    first, size = tensor.storage_offset(), tensor.element_size()
    last = first + sum((count - 1) * step for count, step in zip(tensor.shape, tensor.stride()))
    return first * size, (last + 1) * size


def view_of(tensor: torch.Tensor) -> View:
    """A tensor as it is now."""
    version = storage_of(tensor).current(tensor.dtype)
    return View(tensor, version.buffer, version)
