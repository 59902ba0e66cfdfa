"""Shortcuts for screening runs, whose failures are confirmed again without the shortcuts.

Two thirds of a program's time go into sharding propagation for new ops, which is the same on every
rank. Here one rank does it for all, and gets result shapes from zeros instead of fake tensors.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import pickle
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import torch
from torch.distributed.device_mesh import DeviceMesh

from .. import torch_private
from ..torch_private import DTensorSpec, TensorMeta
from .observe import name

MOST_ELEMENTS = 10_000
# The cache has this many files. Each holds the latest result whose key hashes to it.
FILES = 1 << 14
# A rank waits for another's result for longer than a screened line may take. It polls, because the
# verifier takes ranks that use no processor time for hung.
WAITS, WAIT_SECONDS = 5000, 0.002
PROPAGATOR = torch_private.sharding_propagator
Derive = Callable[[Any], Any]


@contextlib.contextmanager
def screening(folder: str, *, keeps_fakes: bool) -> Iterator[None]:
    """Turns the shortcuts on. All ranks of all worlds share `folder` as their cache."""
    meta = getattr(PROPAGATOR, torch_private.PROPAGATE_META)
    sharding = PROPAGATOR.propagate_op_sharding_non_cached
    stem = os.path.join(folder, "fake" if keeps_fakes else "zeros")
    cuts = {"propagate_op_sharding_non_cached": lambda schema: shared(schema, sharding, stem)}
    if not keeps_fakes:
        cuts[torch_private.PROPAGATE_META] = lambda schema: on_zeros(schema, meta)
    vars(PROPAGATOR).update(cuts)
    try:
        yield
    finally:
        for method in cuts:
            delattr(PROPAGATOR, method)


def shared(schema: Any, derive: Derive, stem: str) -> Any:
    meshes: list[DeviceMesh] = []
    try:
        key = repr(
            spelled([str(schema.op), schema.args_schema, [*schema.kwargs_schema.items()]], meshes)
        )
    except ValueError:
        return derive(schema)
    # The results for these ops depend on the rank's local shape, so they cannot be shared.
    if schema.op in PROPAGATOR.op_to_shape_and_stride_idx or schema.op in PROPAGATOR.op_to_rules:
        return derive(schema)
    outside = [*meshes, schema.op, schema.schema_info]
    path = f"{stem}-{zlib.crc32(key.encode()) % FILES}.derived"
    with open(os.open(path, os.O_RDWR | os.O_CREAT), "r+b") as file:
        if not lock(file):
            return derive(schema)
        with contextlib.suppress(Exception):
            if file.readline() == key.encode() + b"\n":
                return Reader(file, outside).load()
        sharding = derive(schema)
        with contextlib.suppress(Exception):
            Writer(data := io.BytesIO(), outside).dump(sharding)
            file.seek(0)
            file.write(key.encode() + b"\n" + data.getvalue())
        return sharding


def lock(file: BinaryIO) -> bool:
    for _ in range(WAITS):
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(WAIT_SECONDS)
    return False


def spelled(argument: Any, meshes: list[DeviceMesh]) -> Any:
    """The argument's part of a cache key. Its device meshes are appended to `meshes`."""
    if isinstance(argument, (list, tuple)):
        return [spelled(each, meshes) for each in argument]
    if isinstance(argument, torch.Tensor):
        raise ValueError(argument)
    if not isinstance(argument, DTensorSpec):
        return argument
    meshes.append(argument.mesh)
    mesh = (meshes.index(argument.mesh), argument.mesh.shape)
    return mesh, named(argument), argument.tensor_meta, getattr(argument, "shard_order", None)


def named(spec: DTensorSpec) -> list[Any]:
    """The spec's placements. Raises for those with state, such as an embedding's mask."""
    if None in (names := list(map(name, spec.placements))):
        raise ValueError(spec)
    return names


class Writer(pickle.Pickler):
    """Pickles the `outside` objects, such as meshes, by index, since each rank has its own."""

    def __init__(self, file: BinaryIO, outside: list[Any]) -> None:
        super().__init__(file)
        self.outside = outside
        self.places = {id(each): at for at, each in enumerate(outside) if each is not None}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is DTensorSpec:
            named(value)
            # The cached hash depends on the mesh's, which differs between processes.
            vars(value)[torch_private.SPEC_HASH] = None
        return (
            self.outside.index(value) if type(value) is DeviceMesh else self.places.get(id(value))
        )


class Reader(pickle.Unpickler):
    def __init__(self, file: BinaryIO, outside: list[Any]) -> None:
        super().__init__(file)
        self.outside = outside

    def persistent_load(self, place: int) -> Any:
        return self.outside[place]


def on_zeros(schema: Any, derive: Derive) -> Any:
    if torch.Tag.nondeterministic_seeded not in schema.op.tags:
        # On an error, fall back to PyTorch's propagation, whose message shows whether the op is
        # unsupported.
        with contextlib.suppress(Exception), torch.no_grad():
            keywords = {key: zeros(each) for key, each in schema.kwargs_schema.items()}
            return meta_of(schema.op(*zeros(schema.args_schema), **keywords))
    return derive(schema)


def zeros(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        return list(map(zeros, argument))
    if isinstance(argument, torch.Tensor):
        return argument.clone()
    if not isinstance(argument, DTensorSpec):
        return argument
    shape, stride, dtype = argument.tensor_meta
    # Fake tensors have faults of their own where there are no elements.
    if not 0 < shape.numel() <= MOST_ELEMENTS:
        raise ValueError(shape)
    return torch.empty_strided(shape, stride, dtype=dtype).zero_()


def meta_of(result: Any) -> Any:
    if isinstance(result, (list, tuple)):
        return type(result)(map(meta_of, result))
    is_tensor = isinstance(result, torch.Tensor)
    return TensorMeta(result.shape, result.stride(), result.dtype) if is_tensor else None
