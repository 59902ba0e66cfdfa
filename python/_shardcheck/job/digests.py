"""Short hashes of batches and random states, by which ranks and runs are compared."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Iterator
from typing import Any

import torch

from .audit import nested
from .audit.layout import local_of


def of(*parts: bytes | str) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return digest.hexdigest()


def bytes_of(tensor: torch.Tensor) -> bytes:
    """A plain tensor's elements. NumPy may be absent, and has no bfloat16."""
    data = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return ctypes.string_at(data.data_ptr(), data.numel() * data.itemsize) if data.numel() else b""


def dense_tensors(value: Any) -> Iterator[torch.Tensor]:
    """This rank's part of each tensor in `value`, as plain tensors."""
    for _, tensor in nested.tensors(value):
        local = local_of(tensor)
        local = local.coalesce() if local.is_sparse else local
        local = local.values() if local.is_nested or local.layout != torch.strided else local
        if type(local) is torch.Tensor and not local.is_meta:
            yield local


def of_tensors(value: Any) -> str:
    """The hash of the tensors in `value`. It is empty if there are none."""
    parts = [of(bytes_of(each)) for each in dense_tensors(value)]
    return of(*parts) if parts else ""
