"""Encodes and decodes the tensors that a rank exchanges with the verifier."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .. import torch_private

FLOAT64_BYTES = 8
NUMBER_DTYPES = {bool: "bool", int: "int64", float: "float32"}
LINEAR = {"sum", "avg"}


def decode(described: list[dict[str, Any]], elements: bytearray, device: str) -> list[torch.Tensor]:
    tensors, offset = [], 0
    for each in described:
        tensor = torch.empty(each["shape"], dtype=getattr(torch, each["dtype"]), device=device)
        if count := math.prod(each["shape"]):
            tensor.copy_(window(elements, offset, each["shape"]))
        tensors.append(tensor)
        offset += count * FLOAT64_BYTES
    return tensors


def encode(tensor: torch.Tensor, elements: bytearray) -> dict[str, Any]:
    """Describes a plain tensor, and appends its elements."""
    if tensor.numel():
        buffer = bytearray(tensor.numel() * FLOAT64_BYTES)
        window(buffer, 0, tensor.shape).copy_(tensor)
        elements += buffer
    return {"shape": tensor.shape, "dtype": str(tensor.dtype).removeprefix("torch.")}


def window(elements: bytearray, offset: int, shape: list[int]) -> torch.Tensor:
    flat = torch.frombuffer(elements, dtype=torch.float64, count=math.prod(shape), offset=offset)
    return flat.view(shape)


def describe_shard(
    tensor: torch.Tensor | float | None, elements: bytearray
) -> dict[str, Any] | None:
    """Describes this rank's shard of a tensor, and appends its values to `elements`."""
    if tensor is None:
        return None
    if not isinstance(tensor, torch.Tensor):
        # A Python number counts as a replicated 0-d tensor, and keeps all its digits.
        encode(torch.tensor(float(tensor), dtype=torch.float64), elements)
        kind = {"shape": [], "dtype": NUMBER_DTYPES[type(tensor)]}
        return {"whole": kind, "part": kind, "placements": [], "unnamed": []}
    with torch.no_grad():
        part, placements = local_part(tensor) if isinstance(tensor, DTensor) else (tensor, [])
        described = encode(part, elements)
    return {
        "whole": {"shape": tensor.shape, "dtype": str(tensor.dtype).removeprefix("torch.")},
        "part": described,
        "placements": placements,
        "unnamed": unnamed(tensor) if isinstance(tensor, DTensor) else [],
    }


def local_part(tensor: DTensor) -> tuple[torch.Tensor, list[tuple[str, Any]]]:
    """The local tensor and its placements by axis name.

    Placements that programs cannot express are first redistributed, on a copy.
    """
    mesh, at, part = tensor.device_mesh, tensor.placements, tensor.to_local()
    partial_ops = {each.reduce_op for each in at if each.is_partial()}
    # Only PyTorch knows in which order it reduces `Partial("sum")` and `Partial("max")` together.
    is_unordered = len(partial_ops) > 1 and not partial_ops <= LINEAR
    if is_unordered or None in map(name, at):
        # `Partial("sum")` is kept where possible, since the size of its terms decides the
        # tolerance.
        is_linear = partial_ops <= LINEAR and all(name(each) for each in at if each.is_partial())
        kept = [each if is_linear and each.is_partial() else Replicate() for each in at]
        part, at = redistributed_copy(tensor, kept), kept
    return part, list(zip(mesh.mesh_dim_names, map(name, at)))


def redistributed_copy(tensor: DTensor, at: list[Any]) -> torch.Tensor:
    """The local tensor of a copy that is redistributed to `at`. The original is not changed."""
    local = torch_private.local_shard(tensor).detach().clone()
    copy = DTensor(local, torch_private.spec(tensor), requires_grad=False)
    # An embedding's placement holds a mask, which is used up by resolving it.
    masks = [vars(each.mask_buffer) for each in tensor.placements if hasattr(each, "mask_buffer")]
    unused = [dict(mask) for mask in masks]
    part = copy.redistribute(tensor.device_mesh, at).to_local()
    for mask, state in zip(masks, unused):
        mask.update(state)
    return part


def unnamed(tensor: DTensor) -> list[str]:
    """The names of the tensor's placements that programs cannot express."""
    kinds = ((type(each).__name__, each) for each in tensor.placements if name(each) is None)
    return [f"Partial({each.reduce_op})" if kind == "Partial" else kind for kind, each in kinds]


def name(placement: Any) -> Any:
    """A placement in the verifier's JSON form, or None if programs cannot express it."""
    if type(placement) is Replicate:
        return "Replicate"
    if type(placement) is Shard:
        return {"Shard": placement.dim}
    if type(placement) is Partial and placement.reduce_op in (*LINEAR, "max", "min"):
        return {"Partial": placement.reduce_op.title()}
    return None
