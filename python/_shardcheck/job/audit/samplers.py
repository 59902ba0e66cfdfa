"""Works out the samples of a rank's epoch by running a copy of its sampler."""

from __future__ import annotations

import array
import copy
import random
import re
import sys
import time
import types
from typing import Any

import torch

from .. import digests
from ..loaders import indices_in, is_sampler, samplers_in
from . import Unsupported
from .isolation import IsolationMode
from .randomness import RandomState, preserved

CPU = torch.device("cpu")
MOST_SAMPLES, MOST_SECONDS = 20_000_000, 30
# Of a larger dataset, only the indices that a stride divides are recorded. The strides are primes,
# so that they favour no rank's share.
MOST_RECORDED, STRIDES = 1 << 16, (1, 17, 101, 307)
# These samplers are meant to give every sample once, over all ranks.
COMPLETE = {
    *("BatchSampler", "DistributedSampler", "RandomSampler", "SequentialSampler"),
    *("BatchSamplerShard", "SeedableRandomSampler", "LengthGroupedSampler"),
    *("DistributedLengthGroupedSampler", "DistributedSamplerWrapper", "DatasetSamplerWrapper"),
}
# A sampler with such a word in its name or in an attribute that is set repeats samples on purpose.
REPEATING = re.compile("replacement|weight|repeat|repetition|balance|oversampl", re.IGNORECASE)
SHARDING = ("num_replicas", "num_processes", "world_size")
SHARED = (str, bytes, int, float, range, type, types.FunctionType, torch.device, torch.dtype)


class Sealed:
    """Stands for an object that the copy of a sampler must not call or change."""

    def __init__(self, value: Any) -> None:
        self.sealed_name = type(value).__name__
        self.sealed_length = len(value) if hasattr(value, "__len__") else None

    def __len__(self) -> int:
        return self.__getattr__("") if self.sealed_length is None else self.sealed_length

    def __getattr__(self, _: Any) -> Any:
        raise Unsupported(f"its sampler uses a `{self.sealed_name}`, which a copy must not touch")

    __getitem__ = __call__ = __getattr__


class SamplerCopy:
    """A sampler and the random generators, as they were when an epoch began."""

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self.size, self.random = len(dataset), RandomState(CPU)
        if self.size > MOST_SAMPLES:
            raise Unsupported(f"its dataset has over {MOST_SAMPLES:,} samples")
        if not (is_sampler(sampler) or isinstance(sampler, (list, tuple, range))):
            raise Unsupported(f"its sampler is a `{type(sampler).__name__}`")
        self.sampler = copied(sampler, {id(dataset): Sealed(dataset)})

    def epoch(self, first_batches: list[list[int]]) -> dict[str, Any]:
        """The record of the epoch. `first_batches` are those that the job's sampler really gave."""
        indices, batch_size = array.array("q"), 0
        deadline = time.monotonic() + MOST_SECONDS
        given = [index for batch in first_batches for index in batch]
        with preserved(CPU), IsolationMode("its sampler"):
            self.random.restore()
            for batch in map(indices_in, self.sampler):
                indices.extend(batch)
                batch_size = max(batch_size, len(batch))
                if len(indices) > 64 * self.size + 1024 or len(indices) > 2 * MOST_SAMPLES:
                    raise Unsupported("its sampler does not end")
                if time.monotonic() > deadline:
                    raise Unsupported(f"its sampler takes over {MOST_SECONDS} s")
        if not given or indices[: len(given)].tolist() != given:
            raise Unsupported("a copy of its sampler does not give the indices that it gave")
        if not 0 <= min(indices) <= max(indices) < self.size:
            raise Unsupported("its sampler gives indices outside the dataset")
        stride = next(each for each in STRIDES if self.size <= each * MOST_RECORDED)
        samplers = list(samplers_in(self.sampler))
        return {
            "order": digests.of(indices.tobytes()),
            "batch_size": batch_size,
            "stride": stride,
            "samples": [each for each in indices if each % stride == 0],
            "sharded_by": [type(each).__name__ for each in samplers if is_sharding(each)],
            "is_complete": all(is_complete(each, self.size) for each in samplers),
            "repeats_on_purpose": any(map(is_repeating, samplers)),
        }


def copied(value: Any, copies: dict[int, Any]) -> Any:
    """A copy that shares nothing with the job that running a sampler could change."""
    numpy = sys.modules.get("numpy")
    arrays = (numpy.ndarray, numpy.generic, numpy.random.Generator) if numpy else ()
    generators = (random.Random, *((numpy.random.RandomState,) if numpy else ()))
    if id(value) in copies:
        return copies[id(value)]
    if value is None or isinstance(value, SHARED):
        return value
    if isinstance(value, torch.Generator):
        result = torch.Generator(value.device).set_state(value.get_state())
    elif torch.is_tensor(value):
        result = value.detach().clone()
    elif isinstance(value, (*arrays, *generators, set)):
        result = copy.deepcopy(value)
    elif type(value) in (list, tuple):
        result = type(value)(copied(each, copies) for each in value)
    elif isinstance(value, dict):
        result = copy.copy(value)
        result.update({key: copied(each, copies) for key, each in value.items()})
    elif is_sampler(value):
        result = copies[id(value)] = object.__new__(type(value))
        vars(result).update({key: copied(each, copies) for key, each in vars(value).items()})
    else:
        result = Sealed(value)
    return copies.setdefault(id(value), result)


def attributes(sampler: Any) -> dict[str, Any]:
    return dict(getattr(sampler, "__dict__", {}))


def is_sharding(sampler: Any) -> bool:
    counts = map(attributes(sampler).get, SHARDING)
    return any(type(each) is int and each > 1 for each in counts)


def is_complete(sampler: Any, size: int) -> bool:
    is_subset = isinstance(sampler, torch.utils.data.RandomSampler) and sampler.num_samples != size
    return type(sampler).__name__.lstrip("_") in COMPLETE and not is_subset


def is_repeating(sampler: Any) -> bool:
    is_set = {
        key: value is not None and value is not False and not (type(value) is int and value <= 1)
        for key, value in attributes(sampler).items()
    }
    return any(map(REPEATING.search, [type(sampler).__name__, *filter(is_set.get, is_set)]))
