"""Which elements of a tensor a rank holds."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import torch

from ... import torch_private
from . import Unsupported


@dataclass(frozen=True, eq=False)
class Region:
    """The elements that a rank holds: its global indices along each dimension, or None for all."""

    shape: tuple[int, ...]
    indices: tuple[torch.Tensor | None, ...]
    # Ranks with equal `part` hold the same elements. The full tensor has `parts` different ones.
    part: str = ""
    parts: int = 1
    # If set, the rank holds consecutive elements of the flattened tensor, from this one on.
    first: int | None = None

    @staticmethod
    def whole(shape: Any) -> Region:
        return Region(tuple(shape), (None,) * len(shape))

    @staticmethod
    def slice_of(shape: Any, dim: int, sizes: list[int], index: int) -> Region:
        """The slice at `index`, when `dim` is split into consecutive slices of these sizes."""
        start = sum(sizes[:index])
        held = torch.arange(start, start + sizes[index], device="cpu")
        indices = tuple(held if each == dim else None for each in range(len(shape)))
        return Region(tuple(shape), indices, str(index), len(sizes))

    def positions(self, first: int, end: int) -> range | torch.Tensor:
        """The global positions of the held elements, with the dimensions `first..end` flattened."""
        if all(each is None for each in self.indices[first:end]):
            return range(math.prod(self.shape[first:end]))
        flat = torch.zeros(1, dtype=torch.int64, device="cpu")
        for size, held in zip(self.shape[first:end], self.indices[first:end]):
            along = torch.arange(size, device="cpu") if held is None else held
            flat = (flat[:, None] * size + along).flatten()
        return flat

    def select(self, whole: torch.Tensor) -> torch.Tensor:
        for dim, held in enumerate(self.indices):
            whole = whole if held is None else whole.index_select(dim, held.to(whole.device))
        return whole

    def embed(self, local: torch.Tensor) -> torch.Tensor:
        """The full tensor that equals `local` in this region and is zero elsewhere."""
        for dim, held in enumerate(self.indices):
            if held is not None:
                shape = (*local.shape[:dim], self.shape[dim], *local.shape[dim + 1 :])
                local = local.new_zeros(shape).index_copy_(dim, held.to(local.device), local)
        return local


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_partial(tensor: torch.Tensor) -> bool:
    return is_dtensor(tensor) and any(each.is_partial() for each in tensor.placements)


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's detached local tensor, after waiting for any collective that fills it."""
    local = torch_private.local_shard(tensor) if is_dtensor(tensor) else tensor
    return (local.trigger_wait() if hasattr(local, "trigger_wait") else local).detach()


def full_tensor_of(tensor: torch.Tensor) -> torch.Tensor:
    """The full tensor, detached. For a DTensor, every rank of its mesh must call this."""
    if not is_dtensor(tensor):
        return local_of(tensor)
    if not any(hasattr(each, "split_factor") for each in tensor.placements):
        return local_of(on_mesh(tensor).full_tensor())
    # PyTorch 2.8 puts uneven strided shards together in the wrong order.
    tensor = on_mesh(reduce_partial(tensor))
    region = region_of(tensor)
    sizes = [
        size if held is None else len(held) for size, held in zip(region.shape, region.indices)
    ]
    whole = region.embed(local_of(tensor).reshape(sizes)).clone(
        memory_format=torch.contiguous_format
    )
    for axis, each in enumerate(tensor.placements):
        if hasattr(each, "dim"):
            torch.distributed.all_reduce(whole, group=tensor.device_mesh.get_group(axis))
    return whole


def reduce_partial(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with each `Partial` placement reduced to `Replicate`, which takes a collective."""
    if not is_partial(tensor):
        return tensor
    replicate = sys.modules["torch.distributed.tensor"].Replicate()
    placements = [replicate if each.is_partial() else each for each in tensor.placements]
    return on_mesh(tensor).redistribute(placements=placements)


def on_mesh(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor on its mesh's device. NCCL cannot reach a shard that FSDP has offloaded."""
    device_type = tensor.device_mesh.device_type
    return tensor.detach() if tensor.device.type == device_type else tensor.detach().to(device_type)


def region_of(tensor: torch.Tensor) -> Region:
    if not is_dtensor(tensor):
        return Region.whole(tensor.shape)
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise Unsupported("a DTensor's mesh leaves out a rank that holds it")
    cuts = [
        ShardedAxis(each.dim % len(shape), mesh.size(axis), coordinate[axis], each)
        for axis, each in enumerate(tensor.placements)
        if hasattr(each, "dim") and mesh.size(axis) > 1
    ]
    indices = tuple(
        indices_held(size, [cut for cut in cuts if cut.dim == dim])
        for dim, size in enumerate(shape)
    )
    sizes = tuple(size if held is None else len(held) for size, held in zip(shape, indices))
    local = torch_private.local_shard(tensor)
    if sizes != tuple(local.shape) and local.numel() > 0:
        raise Unsupported(f"a shard does not have the shape that {tensor.placements} gives it")
    part = ",".join(str(cut.index) for cut in cuts)
    return Region(shape, indices, part, math.prod(cut.count for cut in cuts))


@dataclass
class ShardedAxis:
    """One mesh axis that shards a dimension."""

    dim: int
    count: int
    index: int
    placement: Any


def indices_held(size: int, cuts: list[ShardedAxis]) -> torch.Tensor | None:
    """This rank's indices along a dimension that these mesh axes shard, or None for all."""
    if not cuts:
        return None
    indices = torch.arange(size, device="cpu")
    postponed: list[ShardedAxis] = []
    for at, cut in enumerate(cuts):
        split_factor = int(getattr(cut.placement, "split_factor", 1))
        later = math.prod(each.count for each in cuts[at + 1 :])
        if split_factor > 1 and split_factor % later == 0 and later > 1:
            # FSDP's `_StridedShard` splits the shard that tensor parallelism left, so it is applied
            # last.
            postponed.insert(0, cut)
        else:
            blocks = [chunk(indices, split_factor, block) for block in range(split_factor)]
            indices = torch.cat([chunk(block, cut.count, cut.index) for block in blocks])
    for cut in postponed:
        indices = chunk(indices, cut.count, cut.index)
    return indices


def chunk(indices: torch.Tensor, count: int, index: int) -> torch.Tensor:
    length = -(-len(indices) // count)
    return indices[index * length : (index + 1) * length]


def chunk_sizes(size: int, count: int) -> list[int]:
    length = -(-size // count)
    return [max(0, min(length, size - index * length)) for index in range(count)]


def cut_dimension(local: Any, whole: Any) -> int | None:
    """The dimension in which shape `local` is smaller than `whole`, if they differ in no other."""
    if len(local) != len(whole):
        return None
    differing = [dim for dim in range(len(whole)) if local[dim] != whole[dim]]
    is_cut = len(differing) == 1 and local[differing[0]] < whole[differing[0]]
    return differing[0] if is_cut else None
