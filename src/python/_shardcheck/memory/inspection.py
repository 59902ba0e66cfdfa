"""Explains the growth between two moments: where it was allocated, and what holds it."""

from __future__ import annotations

import _tracemalloc
import collections
import gc
import sys
from typing import Any

from ..places import OWN_FOLDER, is_users, place
from . import holders
from .census import collect, live_objects

# Enough to reach the user's line from inside an optimizer's dispatch.
FRAMES = 32
MOST_NAMED = 8
# From the list of all objects, and `getrefcount`'s argument.
OWN_REFERENCES = 2


class Inspection:
    """Call `mark` a few steps later, once what each step replaces has been traced."""

    def __init__(self) -> None:
        # A first call fills caches of the standard library, which must not count as growth.
        unexplained_references([])
        self.unexplained, self.types, self.sites = (collections.Counter[str]() for _ in range(3))
        # A walk over all objects takes ten times as long while allocations are traced.
        with live_objects() as objects:
            self.unexplained.update(unexplained_references(objects))
            self.types.update(count_types(objects))
            self.lengths = holders.Lengths(objects)
        self.owns_tracing = not _tracemalloc.is_tracing()
        if self.owns_tracing:
            _tracemalloc.start(FRAMES)

    def mark(self) -> None:
        self.sites.update(live_bytes_by_site())

    def close(self) -> None:
        if self.owns_tracing:
            _tracemalloc.stop()
        self.owns_tracing = False

    def finish(self) -> dict[str, Any]:
        """The rise of the sites since `mark`, and of all else since the start."""
        sites = (live_bytes_by_site() - self.sites).most_common(MOST_NAMED)
        self.close()
        with live_objects() as objects:
            native = unexplained_references(objects) - self.unexplained
            types = count_types(objects) - self.types
            containers = self.lengths.grown(objects)
        return {
            "sites": [(site.split("\n"), size) for site, size in sites],
            "types": types.most_common(MOST_NAMED),
            "native": native.most_common(MOST_NAMED),
            "containers": containers,
        }


def live_bytes_by_site() -> collections.Counter[str]:
    """A site is the allocating line, and the nearest line of the user's if that is another."""
    collect()
    by_stack: collections.Counter[Any] = collections.Counter()
    # `tracemalloc.Snapshot` would wrap each of a million traces in objects.
    for trace in _tracemalloc._get_traces():
        by_stack[trace[2]] += trace[1]
    sites: collections.Counter[tuple[tuple[str, int], ...]] = collections.Counter()
    users: dict[str, bool] = {}
    for stack, size in by_stack.items():
        for filename, _ in stack:
            if filename not in users:
                users[filename] = is_users(filename)
        # Generated code, such as a dataclass's `__init__`, has no file to look at.
        inner = next((each for each in stack if not each[0].startswith("<")), stack[0])
        outer = next((each for each in stack if users[each[0]]), inner)
        if not (inner[0].startswith(OWN_FOLDER) or any(each[0] == __file__ for each in stack)):
            sites[inner, outer] += size
    files = {filename: place(filename, 0)[:-1] for filename in users}
    named: collections.Counter[str] = collections.Counter()
    for lines, size in sites.items():
        named["\n".join(f"{files[name]}{line}" for name, line in dict.fromkeys(lines))] += size
    return named


def count_types(objects: list[Any]) -> collections.Counter[str]:
    names: collections.Counter[str] = collections.Counter()
    for kind, count in collections.Counter(map(type, objects)).items():
        names[kind.__qualname__] += count
    return names


def unexplained_references(objects: list[Any]) -> collections.Counter[str]:
    """By type, the references that come from no object. If they grow, native code holds them."""
    counts: collections.Counter[type] = collections.Counter()
    for kind, references in zip(map(type, objects), map(sys.getrefcount, objects)):
        counts[kind] += references - OWN_REFERENCES
    counts.subtract(
        collections.Counter(map(type, filter(gc.is_tracked, gc.get_referents(*objects))))
    )
    names: collections.Counter[str] = collections.Counter()
    for kind, count in counts.items():
        # A class is held by each of its instances.
        if not issubclass(kind, type):
            names[kind.__qualname__] += count
    return names
