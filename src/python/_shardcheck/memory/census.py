"""Counts what a process holds. The keys are those of the verifier's accounts."""

from __future__ import annotations

import _tracemalloc
import collections
import contextlib
import ctypes
import functools
import gc
import itertools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

# Their sizes are read without running anybody's code.
SIZED = {bytes, bytearray, str, int, float, list, tuple, dict, set, frozenset, collections.deque}
# Most references come from these, and lead to no data.
CODE = (types.FunctionType, types.BuiltinFunctionType, types.GetSetDescriptorType, type)
# Python's own allocator serves blocks up to this size, and malloc the rest.
LARGEST_POOLED_BYTES = 512
# The references that `getrefcount` sees from two lists and its own argument.
OWN_REFERENCES = 3
MOST_UNTRACKED_LEVELS = 4


def collect() -> None:
    # Every DataLoader with workers fills this with dead entries for its first 128 batches.
    shared = getattr(sys.modules.get("torch.multiprocessing.reductions"), "shared_cache", None)
    if shared:
        with shared.lock:
            shared.free_dead_references()
    # A script that turned the collector off really keeps its garbage.
    if gc.isenabled():
        gc.collect()


@contextlib.contextmanager
def live_objects() -> Iterator[list[Any]]:
    """No other thread runs meanwhile, since a tuple that it is building must not be seen."""
    collect()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    objects = gc.get_objects()
    try:
        yield objects
    finally:
        objects.clear()
        sys.setswitchinterval(interval)


def of_types(objects: list[Any], kinds: set[type]) -> list[Any]:
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


def count_briefly() -> dict[str, int]:
    with live_objects() as objects:
        counts = count_specs(objects)
    return {**counts, "python_blocks": sys.getallocatedblocks(), "resident": resident_bytes()}


def count_fully() -> dict[str, int]:
    """The sizes do not overlap, and those of the host add up to `resident`."""
    with live_objects() as objects:
        counts = count_process()
        kinds = collections.Counter(map(type, objects))
        counts.update(count_specs(objects), **count_tensors(objects, kinds))
        counts["python"], python_in_malloc = count_bytes(objects, kinds)
    if "malloc" in counts:
        counts["malloc"] -= python_in_malloc + counts.get("cpu_tensors", 0)
    parts = ("python", "cpu_tensors", "pinned_tensors", "malloc", "malloc_retained")
    counts["unexplained"] = counts["resident"] - sum(counts.get(part, 0) for part in parts)
    return counts


def count_specs(objects: list[Any]) -> dict[str, int]:
    module = sys.modules.get("torch.distributed.tensor._dtensor_spec")
    specs = of_types(objects, {getattr(module, "DTensorSpec", type(None))})
    return {
        "specs": len(specs),
        "spec_references": sum(map(sys.getrefcount, specs)) - OWN_REFERENCES * len(specs),
    }


def resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


class MallocInfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


@functools.cache
def mallinfo() -> Any:
    """Only glibc has it, from 2.33 on."""
    function = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if function:
        function.restype = MallocInfo
    return function


def count_process() -> dict[str, int]:
    """Without the books of a script's own tracemalloc."""
    books = _tracemalloc.get_tracemalloc_memory()
    counts = {"resident": resident_bytes() - books}
    if mallinfo():
        info = mallinfo()()
        counts.update(malloc=info.uordblks + info.hblkhd - books, malloc_retained=info.fordblks)
    return counts


def count_bytes(objects: list[Any], kinds: collections.Counter[type]) -> tuple[int, int]:
    """Of tracked objects and the numbers, text and buffers they hold; and malloc's part of it."""
    sized = {*SIZED, getattr(sys.modules.get("numpy"), "ndarray", bytes)}
    holders = of_types(objects, {kind for kind in kinds if not issubclass(kind, CODE)})
    found = of_types(holders, sized)
    for _ in range(MOST_UNTRACKED_LEVELS):
        leaves = list(itertools.filterfalse(gc.is_tracked, gc.get_referents(*holders)))
        leaves = of_types(list(dict(zip(map(id, leaves), leaves)).values()), sized)
        found += leaves
        holders = of_types(leaves, {tuple, dict})
    sizes = list(map(sys.getsizeof, found))
    others = sum(kind.__basicsize__ * count for kind, count in kinds.items() if kind not in SIZED)
    large = sum(filter(LARGEST_POOLED_BYTES.__lt__, sizes))
    return sum(sizes) + others, large


def count_tensors(objects: list[Any], kinds: collections.Counter[type]) -> dict[str, int]:
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "optim"):
        return {}
    # A subclass with a dispatcher of its own, such as DTensor, only wraps tensors that are counted.
    plain: set[Any] = {kind for kind in kinds if issubclass(kind, torch.Tensor)}
    plain = {kind for kind in plain if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__}
    tensors, has_gpu = of_types(objects, plain), torch.cuda.is_initialized()
    # The current GPU is the sampling thread's, and may not be the rank's. Asking opens none.
    gpus = range(torch.cuda.device_count() if has_gpu else 0)
    storages: dict[int, tuple[bool, int]] = {}
    with torch._C.DisableTorchFunction():
        for tensor in tensors:
            # Sparse and some other tensors have no storage.
            with contextlib.suppress(RuntimeError):
                if tensor.is_cpu:
                    storage = tensor.untyped_storage()
                    storages[storage.data_ptr()] = has_gpu and tensor.is_pinned(), storage.nbytes()
    return {
        "tensors": len(tensors),
        "cpu_tensors": sum(size for is_pinned, size in storages.values() if not is_pinned),
        "pinned_tensors": sum(size for is_pinned, size in storages.values() if is_pinned),
        "device_tensors": sum(map(torch.cuda.memory_allocated, gpus)),
    }
