"""Follows each pass of a DataLoader over its data, for `audit` and `watch`."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Callable

import torch

from .. import torch_private
from .guard import Function
from .patching import around


class Epoch:
    """One pass of a DataLoader. It is made just before the loader calls `iter` on its sampler."""

    def __init__(self, loader: Any, iterator: Any) -> None:
        self.iterator, dataset = weakref.ref(iterator), loader.dataset
        self.sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.has_started = False
        self.is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
        self.size: int | None = None
        # A dataset that is read by keys need not have a length.
        with contextlib.suppress(Exception):
            self.size = None if self.is_stream else len(dataset)
        # A job may make a new DataLoader for each epoch, so loaders are told apart by their data.
        self.key = type(dataset).__name__, self.size

    def note_start(self) -> None:
        """Called before the first index is asked for. A generator function begins to run then."""

    def note_indices(self, indices: list[int]) -> None:
        """Called for each batch that is asked for. With workers, that is before it is needed."""

    def note_batch(self, batch: Any) -> None:
        """Called for each batch that the job is given."""


def follow(
    begin: Callable[[Any, Any], Epoch], is_wanted: Callable[[], bool], with_batches: bool
) -> None:
    epochs: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()

    def reset(original: Function, iterator: Any, loader: Any, *rest: Any, **keywords: Any) -> Any:
        epochs[iterator] = begin(loader, iterator)
        return original(iterator, loader, *rest, **keywords)

    def next_index(original: Function, iterator: Any) -> Any:
        if (epoch := epochs.get(iterator)) is None:
            return original(iterator)
        if not epoch.has_started:
            epoch.has_started = True
            epoch.note_start()
        index = original(iterator)
        epoch.note_indices(indices_in(index))
        return index

    def next_batch(original: Function, iterator: Any) -> Any:
        batch = original(iterator)
        if iterator in epochs:
            epochs[iterator].note_batch(batch)
        return batch

    owner = torch_private.BaseDataLoaderIter
    for name in "__init__", torch_private.LOADER_RESET:
        around(owner, name, is_wanted, reset)
    around(owner, torch_private.LOADER_NEXT_INDEX, is_wanted, next_index)
    if with_batches:
        around(owner, "__next__", is_wanted, next_batch)


def indices_in(batch: Any) -> list[int]:
    """The indices that a sampler has yielded. It is empty if they are keys of another kind."""
    if type(batch) is list and all(type(each) is int for each in batch):
        return batch
    if hasattr(batch, "tolist"):
        return indices_in(batch.tolist())
    if isinstance(batch, (list, tuple, range)):
        return [index for each in batch for index in indices_in(each)]
    return [batch] if type(batch) is int else []


def is_sampler(value: Any) -> bool:
    is_named = "Sampler" in type(value).__name__ and any(
        hasattr(type(value), each) for each in ("__iter__", "__getitem__")
    )
    return is_named or isinstance(value, torch.utils.data.Sampler)


def samplers_in(sampler: Any, depth: int = 0) -> Iterator[Any]:
    """A sampler, and then those that it wraps."""
    yield sampler
    for value in getattr(sampler, "__dict__", {}).values() if depth < 8 else ():
        if is_sampler(value):
            yield from samplers_in(value, depth + 1)
