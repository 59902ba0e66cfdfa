"""Holds the adjoint of each buffer during a reverse pass."""

from __future__ import annotations

from typing import Callable, NamedTuple

import torch

from .memory import Buffer, View


class Adjoint(NamedTuple):
    """One gradient, computed twice."""

    # In float32, or in float64 for a job that uses it.
    precise: torch.Tensor
    # With the rounding of the job's own backward.
    rounded: torch.Tensor

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Adjoint:
        return Adjoint(function(self.precise), function(self.rounded))


def precise_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_complex or dtype is torch.float64 else torch.float32


def dtypes_for(dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """The dtypes of an adjoint. That of float16 is stored wider, so that sums cannot overflow."""
    return precise_dtype(dtype), dtype if dtype is torch.bfloat16 else precise_dtype(dtype)


class Adjoints:
    def __init__(self) -> None:
        self.buffers: dict[Buffer, Adjoint] = {}

    def read(self, view: View) -> Adjoint | None:
        flat = self.buffers.get(view.buffer)
        return flat and flat.map(lambda each: selected(each, view))

    def take(self, view: View) -> Adjoint | None:
        """Reads the adjoint of what an entry wrote. What the write replaced gets none of it."""
        adjoint = self.read(view)
        if adjoint is None or view.is_whole():
            self.buffers.pop(view.buffer, None)
            return adjoint
        adjoint = adjoint.map(torch.clone)
        for flat in self.buffers[view.buffer]:
            elements(flat, view).zero_()
        return adjoint

    def add(self, view: View, adjoint: Adjoint, may_adopt: bool = False) -> None:
        """`may_adopt` allows the adjoint's own memory to be used, if it has the view's layout."""
        buffer = view.buffer
        if view.start == view.end:
            return
        dtypes, length = dtypes_for(buffer.dtype), -(-buffer.size // buffer.dtype.itemsize)
        if (
            buffer not in self.buffers
            and view.dtype is buffer.dtype
            and view.is_whole()
            and not view.is_negated
        ):
            flats = (laid_out(a, view, b, may_adopt) for a, b in zip(adjoint, dtypes))
            self.buffers[buffer] = Adjoint(*flats)
            return
        if buffer not in self.buffers:
            device = buffer.storage.device
            zeros = (torch.zeros(length, dtype=each, device=device) for each in dtypes)
            self.buffers[buffer] = Adjoint(*zeros)
        for flat, values in zip(self.buffers[buffer], adjoint):
            accumulate(flat, view, values.to(flat.device))


def laid_out(values: torch.Tensor, view: View, dtype: torch.dtype, may_adopt: bool) -> torch.Tensor:
    """The flat memory of `values`, in the layout of a view that covers its buffer."""
    device = view.buffer.storage.device
    has_layout = all(n == 1 or a == b for n, a, b in zip(view.shape, view.stride, values.stride()))
    if not (may_adopt and has_layout and values.dtype is dtype and values.device == device):
        values = torch.empty_strided(view.shape, view.stride, dtype=dtype, device=device).copy_(
            values
        )
    return values.as_strided((view.numel(),), (1,))


def elements(flat: torch.Tensor, view: View) -> torch.Tensor:
    """The elements of a flat adjoint that belong to a view.

    FSDP gathers weights of several dtypes as bytes. An element's adjoint then stays with its first
    byte, and a view of bytes is contiguous.
    """
    unit, size, first = view.buffer.dtype.itemsize, view.dtype.itemsize, flat.storage_offset()
    if view.start == view.end:
        return flat.new_zeros((*view.shape, 2) if view.dtype.is_complex else view.shape)
    if size < unit:
        return flat[view.start // unit : view.end // unit]
    shape, stride = view.shape, tuple(each * size // unit for each in view.stride)
    if view.dtype.is_complex:
        shape, stride = (*shape, 2), (*stride, size // unit // 2)
    return flat.as_strided(shape, stride, first + view.start // unit)


def selected(flat: torch.Tensor, view: View) -> torch.Tensor:
    values, ratio = elements(flat, view), view.buffer.dtype.itemsize // view.dtype.itemsize
    if ratio > 1 and view.start < view.end:
        return torch.nn.functional.pad(values[:, None], (0, ratio - 1)).view(view.shape)
    if view.dtype.is_complex:
        values = torch.complex(values[..., 0], values[..., 1])
    return view.signed(values)


def accumulate(flat: torch.Tensor, view: View, values: torch.Tensor) -> None:
    target, ratio = elements(flat, view), view.buffer.dtype.itemsize // view.dtype.itemsize
    values = view.signed(values)
    if view.dtype.is_complex:
        values = torch.view_as_real(values.resolve_conj())
    elif ratio > 1:
        values = values.reshape(-1, ratio)[:, 0]
    if not view.overlaps():
        target.add_(values)
        return
    for dim, stride in enumerate(view.stride):
        if stride == 0:
            target, values = target.narrow(dim, 0, 1), values.sum(dim, keepdim=True)
    positions = elements(torch.arange(len(flat), device=flat.device), view)
    positions = positions[tuple(slice(size) for size in target.shape)]
    flat.index_add_(0, positions.flatten(), values.flatten().to(flat.dtype))
