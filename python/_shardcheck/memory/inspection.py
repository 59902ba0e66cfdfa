"""Explains the growth between two moments: where it was allocated, and what holds it."""

from __future__ import annotations

import _tracemalloc
import collections
import contextlib
import gc
import marshal
import os
import sys
from typing import Any

from ..places import PACKAGE_ROOT, Stack, key_frames, site_of
from . import census, graphs, holders

# Enough to reach the user's line from inside an optimizer's dispatch.
FRAMES = 32
MOST_NAMED = 8
# The references that counting adds: the list of all objects, and `getrefcount`'s argument.
COUNTING_REFERENCES = 2
RANK = os.path.join(os.path.dirname(os.path.dirname(__file__)), "target", "rank.py")


class GrowthInspection:
    """Compares a walk of all objects at its creation with one at `finish`. Collect before each."""

    def __init__(self) -> None:
        # A first call fills caches of the standard library, which must not count as growth.
        walk([])
        self.is_traced = self.owns_tracing = False
        self.marked = b""
        with census.live_objects() as objects:
            # As bytes, the probe's notes are no objects that the next walk would count.
            self.before = marshal.dumps(walk(objects))
            self.lengths = holders.ContainerLengths(objects)
            self.graph_ends = marshal.dumps(set(graphs.ends(objects)))

    def trace(self) -> None:
        """Starts tracemalloc. Call `mark` a step later, once per-step objects are traced."""
        self.is_traced, self.owns_tracing = True, not _tracemalloc.is_tracing()
        if self.owns_tracing:
            _tracemalloc.start(FRAMES)

    def mark(self) -> None:
        self.marked = marshal.dumps(dict(live_bytes_by_stack()))

    def end_tracing(self) -> None:
        """Stops tracing. Call it before `finish`, whose walk is ten times slower when traced."""
        if self.marked:
            risen = live_bytes_by_stack() - collections.Counter(marshal.loads(self.marked))
            self.marked = marshal.dumps(dict(risen))
        self.close()

    def close(self) -> None:
        if self.owns_tracing:
            _tracemalloc.stop()
        self.owns_tracing = False

    def finish(self) -> dict[str, Any]:
        """What grew: the allocation sites since `mark`, and everything else since the start."""
        with census.live_objects() as objects:
            counts, *now = walk(objects)
            containers = self.lengths.grown(objects)
            grown_graphs = graphs.grown(marshal.loads(self.graph_ends), objects)
        first, *before = marshal.loads(self.before)
        types, native = (
            collections.Counter(a) - collections.Counter(b) for a, b in zip(now, before)
        )
        stacks = collections.Counter(marshal.loads(self.marked) if self.marked else {})
        return {
            "counts": {
                key: (count, count - first.get(key, count)) for key, count in counts.items()
            },
            "sites": [site_of(stack, size) for stack, size in stacks.most_common(MOST_NAMED)],
            "types": types.most_common(MOST_NAMED),
            "native": native.most_common(MOST_NAMED),
            "containers": containers,
            "graphs": grown_graphs,
        }


def walk(objects: list[Any]) -> tuple[dict[str, int], dict[str, int], dict[str, int]]:
    """The counts, the objects of each type, and the references to them that no object holds."""
    kinds = collections.Counter(map(type, objects))
    counts = {**census.count_specs(objects), **census.count_tensors(objects, kinds)}
    return counts, by_name(kinds), by_name(unexplained_references(objects))


def live_bytes_by_stack() -> collections.Counter[Stack]:
    """The traced bytes still alive, by allocating line and nearest line of the user's code."""
    census.collect()
    whole: dict[Any, int] = {}
    # `tracemalloc.Snapshot` would wrap each of a million traces in objects.
    for trace in _tracemalloc._get_traces():
        whole[trace[2]] = whole.get(trace[2], 0) + trace[1]
    stacks: collections.Counter[Stack] = collections.Counter()
    for stack, size in whole.items():
        lines = key_frames(stack)
        # A script's own tracing may keep one frame only, which for the probe may be contextlib's.
        is_shardchecks = lines[0][0].startswith((PACKAGE_ROOT, contextlib.__file__))
        # Whatever a rank allocates outside the lines of the program serves the verifier.
        files = {each[0] for each in stack}
        is_shardchecks |= RANK in files and "<program>" not in files
        if not (is_shardchecks or __file__ in files):
            stacks[lines] += size
    return stacks


def by_name(counts: collections.Counter[type]) -> dict[str, int]:
    names: dict[str, int] = {}
    for kind, count in counts.items():
        names[kind.__qualname__] = names.get(kind.__qualname__, 0) + count
    return names


def unexplained_references(objects: list[Any]) -> collections.Counter[type]:
    """By type, the references that come from no object. If they grow, native code holds them."""
    counts: collections.Counter[type] = collections.Counter()
    for kind, references in zip(map(type, objects), map(sys.getrefcount, objects)):
        counts[kind] += references - COUNTING_REFERENCES
    counts.subtract(
        collections.Counter(map(type, filter(gc.is_tracked, gc.get_referents(*objects))))
    )
    # A class is held by each of its instances.
    return collections.Counter(
        {kind: n for kind, n in counts.items() if not issubclass(kind, type)}
    )
