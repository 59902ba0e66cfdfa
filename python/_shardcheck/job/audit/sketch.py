"""A sketch: a few numbers that summarize a tensor, however it is sharded.

It is the tensor's dot product with WIDTH fixed patterns of signs, keyed by global position. It is
linear: the sketches of shards add up to that of the whole, and that of a difference is the
difference of two sketches. Its root mean square estimates the tensor's norm.
"""

from __future__ import annotations

import functools
import math
import random
from typing import Any

import torch

from .layout import Region

Sketch = list[float]

WIDTH = 32
# The signs of a position beyond this are the product of one row from each of two tables.
TABLE_ROWS = 4096
# How many elements are converted to float64 at a time. On the CPU, they should fit its cache.
BLOCK = {"cpu": 1 << 17}
DEVICE_BLOCK = 1 << 23


def measure(local: torch.Tensor, region: Region | None = None) -> tuple[Sketch, float]:
    """The sketch and squared norm of the tensor that is `local` in `region` and zero elsewhere."""
    region = region or Region.whole(local.shape)
    if local.numel() == 0:
        return zero(), 0.0
    local = local.to_dense() if local.is_sparse else local
    if local.is_complex():
        local = torch.view_as_real(local.resolve_conj())
        first = None if region.first is None else 2 * region.first
        region = Region((*region.shape, 2), (*region.indices, None), first=first)
    cut = squarest_cut(region.shape)
    rows, columns = region.positions(0, cut), region.positions(cut, len(region.shape))
    if region.first is not None:
        top, before = divmod(region.first, len(columns))
        after = -(before + local.numel()) % len(columns)
        if before or after:
            local = torch.nn.functional.pad(local.reshape(-1), (before, after))
        rows = range(top, top + local.numel() // len(columns))
    matrix = local.reshape(len(rows), len(columns))
    right = signs(columns, "column", local.device)
    total = torch.zeros(WIDTH + 1, dtype=torch.float64, device=local.device)
    height = max(1, BLOCK.get(local.device.type, DEVICE_BLOCK) // max(len(columns), WIDTH))
    for start in range(0, len(rows), height):
        block = matrix[start : start + height].double()
        left = signs(rows[start : start + height], "row", local.device)
        total[:WIDTH] += (block @ right).mul_(left).sum(0)
        total[WIDTH] += torch.dot(block.flatten(), block.flatten())
    *values, squares = total.tolist()
    return values, squares


def sketch(local: torch.Tensor, region: Region | None = None) -> Sketch:
    return measure(local, region)[0]


def finite_sketch(local: torch.Tensor, region: Region | None = None) -> Sketch:
    """A sketch that counts infinities and NaNs as zero, since activations use `-inf` as a mask."""
    values = sketch(local, region)
    return values if is_finite(values) else sketch(local.nan_to_num(0, 0, 0), region)


def piece(local: torch.Tensor, region: Region) -> dict[str, Any]:
    """The record of one rank's shard, in the form that the command reads."""
    values, squares = measure(local, region)
    return {"part": region.part, "parts": region.parts, "sketch": values, "squares": squares}


def zero() -> Sketch:
    return [0.0] * WIDTH


def add(first: Sketch, second: Sketch, factor: float = 1.0) -> Sketch:
    return [a + factor * b for a, b in zip(first, second)]


def norm(values: Sketch) -> float:
    return math.sqrt(sum(each * each for each in values) / WIDTH)


def distance(first: Sketch, second: Sketch) -> float:
    return norm(add(first, second, -1.0))


def is_finite(values: Sketch) -> bool:
    return math.isfinite(sum(values))


def squarest_cut(shape: tuple[int, ...]) -> int:
    """Where to split the dimensions into rows and columns for the squarest matrix.

    Rows are processed in blocks, so a tie gives more rows.
    """
    cuts = range(len(shape), -1, -1)
    return min(cuts, key=lambda cut: math.prod(shape[:cut]) + math.prod(shape[cut:]))


def signs(positions: range | torch.Tensor, side: str, device: torch.device) -> torch.Tensor:
    low, high = tables(side, device)
    if isinstance(positions, range):
        if positions.stop <= TABLE_ROWS:
            return low[positions.start : positions.stop]
        positions = torch.arange(positions.start, positions.stop, device=device)
    positions = positions.to(device)
    return low[positions % TABLE_ROWS] * high[positions // TABLE_ROWS % TABLE_ROWS]


@functools.cache
def tables(side: str, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Two tables of random signs. Python's generator makes them equal on every PyTorch version."""
    draw = random.Random(f"shardcheck {side}").getrandbits
    words = torch.tensor([draw(WIDTH) for _ in range(2 * TABLE_ROWS)], device="cpu")
    bits = (words[:, None] >> torch.arange(WIDTH, device="cpu")) & 1
    low, high = (2.0 * bits.double() - 1.0).to(device).split(TABLE_ROWS)
    high[0] = 1.0
    return low, high
