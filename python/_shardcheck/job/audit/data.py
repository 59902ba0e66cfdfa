"""Records which samples the DataLoaders that feed the training give this rank."""

from __future__ import annotations

import functools
import itertools
import sys
from typing import TYPE_CHECKING, Any, Callable

import torch

from .. import digests, loaders, sites
from . import describe, nested
from .isolation import unobserved
from .samplers import SamplerCopy

if TYPE_CHECKING:
    from .tape.mode import Tape

# Of each epoch, this many batches are hashed, or one more than there are workers.
FIRST_BATCHES = 4
# A collection with at least this many items is taken for a dataset's contents.
LEAST_CONTENT = 16
HASHED_ITEMS, HASHED_ELEMENTS, DEEPEST = 8, 1024, 5


class Epoch(loaders.Epoch):
    def __init__(self, data: Data, loader: Any, iterator: Any) -> None:
        super().__init__(loader, iterator)
        self.data, self.site = data, sites.here()
        self.dataset, self.workers = loader.dataset, loader.num_workers
        self.indices: list[list[int]] = []
        self.batches: list[str] = []
        # A sampler may shuffle in `iter` or at its first index, so it is copied before each.
        self.copies: list[SamplerCopy] = []
        self.why_no_epoch = (
            "an `IterableDataset` has no sampler" if self.is_stream else "it has no length"
        )
        self.note_start()

    def note_start(self) -> None:
        try:
            with self.data.tape.hidden(), unobserved():
                self.copies += (
                    [] if self.size is None else [SamplerCopy(self.sampler, self.dataset)]
                )
        except Exception as error:
            self.why_no_epoch = describe(error, "copying its sampler")

    def note_indices(self, indices: list[int]) -> None:
        if len(self.indices) < FIRST_BATCHES:
            self.indices.append(list(indices))

    def note_batch(self, batch: Any) -> None:
        if len(self.batches) < max(FIRST_BATCHES, self.workers + 1):
            with self.data.tape.hidden(), unobserved():
                self.batches.append(digests.of_tensors(batch))
        self.data.latest = self.data.fresh[self.key] = self

    def record(self) -> dict[str, Any]:
        contents: list[str] = []
        has_contents = self.size is not None and hash_contents(self.dataset, contents, 0)
        epoch = None
        while self.copies and epoch is None:
            try:
                epoch = self.copies.pop().epoch(self.indices)
            except Exception as error:
                self.why_no_epoch = describe(error, "a copy of its sampler")
        return {
            "dataset": self.key[0],
            "size": self.size,
            "contents": digests.of(*contents) if has_contents else None,
            "workers": self.workers if self.is_stream else 0,
            "batches": self.batches,
            "epoch": epoch,
            "why_no_epoch": None if epoch else self.why_no_epoch,
            "lines": [
                sites.record(each, "the batches are read here") for each in self.site.lines()
            ],
        }


class Data:
    """Tells the loaders that feed the training from those for evaluation, by what follows them."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        # The loaders that have given a batch since the last training forward, and the last of them.
        self.fresh: dict[Any, Epoch] = {}
        self.latest: Epoch | None = None
        self.training: dict[Any, Epoch] = {}
        # The loaders whose batches have gone into a forward without gradients.
        self.evaluating: set[Any] = set()

    def follow(self, is_wanted: Callable[[], bool]) -> None:
        loaders.follow(functools.partial(Epoch, self), is_wanted, with_batches=True)

    def note_forward(self, is_training: bool) -> None:
        if not is_training:
            self.evaluating.update([self.latest.key] if self.latest else [])
        else:
            for key, epoch in list(self.fresh.items()):
                # A loader whose iterator is gone was only looked at, unless it ran to its end.
                if epoch.iterator() is not None or (epoch is self.latest and epoch.batches[1:]):
                    self.training.setdefault(key, epoch)
            self.fresh = {}
        self.latest = None

    def records(self) -> list[dict[str, Any]]:
        chosen = [epoch for key, epoch in self.training.items() if key not in self.evaluating]
        # A job may generate from a batch, or show it to a teacher, before it trains on it.
        is_only_one = not chosen and len(self.training) == 1
        return [each.record() for each in (self.training.values() if is_only_one else chosen)]


def hash_contents(value: Any, hashes: list[str], depth: int) -> bool:
    """Hashes a dataset's attributes, and returns whether those include samples or their names.

    Ranks with equal hashes have the same dataset. Reading a sample instead could open files that
    the job's workers must not inherit.
    """
    numpy = sys.modules.get("numpy")
    if torch.is_tensor(value):
        start = value[:HASHED_ELEMENTS].flatten()[:HASHED_ELEMENTS] if value.ndim else value
        hashes += [str(value.shape), digests.of_tensors(start)]
        return bool(value.numel() >= LEAST_CONTENT)
    if numpy and isinstance(value, numpy.ndarray):
        hashes += [str(value.shape), repr(value.flat[:HASHED_ELEMENTS].tolist())]
        return bool(value.size >= LEAST_CONTENT)
    if isinstance(value, (str, bytes, int, float, range)) or hasattr(value, "__fspath__"):
        hashes.append(repr(value)[:HASHED_ELEMENTS])
        return False
    if isinstance(value, dict):
        items = list(itertools.islice(value.items(), HASHED_ITEMS))
    else:
        is_list = isinstance(value, (list, tuple))
        items = list(enumerate(value[:HASHED_ITEMS])) if is_list else nested.children(value, True)
    items = items if depth < DEEPEST else []
    found = [hash_contents(item, hashes, depth + 1) for _, item in items[: 8 * HASHED_ITEMS]]
    is_long = isinstance(value, (list, tuple)) and len(value) >= LEAST_CONTENT
    # A dataset of Hugging Face keeps a hash of its contents.
    return is_long or any(found) or any(key == "_fingerprint" for key, _ in items)
