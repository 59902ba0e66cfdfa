"""Under `watch`, records the order of each training epoch whose sampler is meant to shuffle."""

from __future__ import annotations

import collections
import functools
from typing import Any, Callable

import torch

from . import loaders, sites

# An epoch's order is known by this many of its first samples, which are never equal by chance.
FIRST_SAMPLES = 12
# Later epochs of a loader are recorded only if they repeat the one before.
MOST_RECORDED = 8


class Epochs:
    def __init__(self, steps: Callable[[], int], write: Callable[[dict[str, Any]], None]) -> None:
        self.steps, self.write = steps, write
        self.counts: collections.Counter[Any] = collections.Counter()
        self.last_orders: dict[Any, list[int]] = {}
        self.repeating: set[Any] = set()

    def follow(self) -> None:
        loaders.follow(functools.partial(Epoch, self), lambda: True, with_batches=False)

    def record(self, epoch: Epoch) -> None:
        key = epoch.key
        self.counts[key] += 1
        is_repeated, self.last_orders[key] = self.last_orders.get(key) == epoch.order, epoch.order
        if key not in self.repeating and (is_repeated or self.counts[key] <= MOST_RECORDED):
            self.write(
                {
                    "dataset": key[0],
                    "size": key[1],
                    "number": self.counts[key],
                    "step": epoch.first_step + 1,
                    "is_repeated": is_repeated,
                    "sampler": epoch.shuffler,
                    "has_set_epoch": epoch.has_set_epoch,
                    "lines": [sites.record(each, "the epoch begins here") for each in epoch.lines],
                }
            )
        self.repeating.update([key] if is_repeated else [])


class Epoch(loaders.Epoch):
    def __init__(self, epochs: Epochs, loader: Any, iterator: Any) -> None:
        super().__init__(loader, iterator)
        samplers = list(loaders.samplers_in(self.sampler))
        shuffler = next(filter(shuffles, samplers), None)
        self.epochs, self.is_open = epochs, shuffler is not None
        self.shuffler, self.has_set_epoch = type(shuffler).__name__, hasattr(shuffler, "set_epoch")
        self.lines = sites.here().lines() if self.is_open else []
        self.first_step = self.last_step = epochs.steps()
        self.order: list[int] = []
        self.steps_with_batches = 0

    def note_indices(self, indices: list[int]) -> None:
        if not self.is_open:
            return
        self.order = (self.order + indices)[:FIRST_SAMPLES]
        step = self.epochs.steps()
        self.steps_with_batches += step != self.last_step
        self.last_step = step
        # A loader for evaluation gives its batches between two steps, or only in some steps.
        is_training = 2 * self.steps_with_batches > max(step - self.first_step, 2)
        if is_training and len(self.order) == FIRST_SAMPLES:
            self.is_open = False
            self.epochs.record(self)


def shuffles(sampler: Any) -> bool:
    kinds = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")
    is_random = isinstance(sampler, tuple(getattr(torch.utils.data, kind) for kind in kinds))
    return is_random or getattr(sampler, "__dict__", {}).get("shuffle") is True
