"""Estimates how far rounding can move a result, by perturbing its inputs."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterable

import torch

# The largest relative change that a perturbation makes. For 16-bit types it is one ULP. For wider
# ones it is 64 ULPs, which also covers the rounding of long sums.
AMPLITUDES = {
    torch.float64: 2.0**-46,
    torch.complex128: 2.0**-46,
    torch.float32: 2.0**-17,
    torch.complex64: 2.0**-17,
}
TF32 = 2.0**-10
# A prime, so that the pattern does not repeat with the rows of a matrix.
PERIOD = 32_749


def epsilon(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).eps) if dtype.is_floating_point or dtype.is_complex else 0.0


def amplitude(dtypes: Iterable[torch.dtype]) -> float:
    """The relative size of a perturbation, for a computation that uses all these dtypes."""
    return max((AMPLITUDES.get(dtype, epsilon(dtype)) for dtype in dtypes), default=0.0)


def of_products(device: torch.device, operator: str) -> float:
    """The rounding of TF32, if float32 products use it here. Convolutions do by default."""
    backends = [torch.backends.cuda.matmul] if device.type == "cuda" else []
    if backends and "convolution" in operator:
        backends.append(getattr(torch.backends.cudnn, "conv", torch.backends.cudnn))
    for backend in backends:
        try:
            setting = backend.fp32_precision
        except (AttributeError, RuntimeError):
            setting = "tf32" if backend.allow_tf32 else "ieee"
        if setting == "tf32":
            return TF32
    return 0.0


def perturb(tensor: torch.Tensor, amplitude: float, run: int, salt: object) -> torch.Tensor:
    """Perturbs a contiguous tensor in place, except in run 0. Runs 1 and 2 are opposite, and so on.

    One of two opposite runs crosses any kink, such as a ReLU's, that rounding could have crossed.
    """
    if run == 0 or not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    signed = amplitude if run % 2 else -amplitude
    offset = random.Random(f"{salt} {(run - 1) // 2}").randrange(PERIOD)
    wide = torch.float64 if epsilon(tensor.dtype) < 1e-10 else torch.float32
    factors = 1 + signed * pattern(tensor.device)[offset : offset + PERIOD].to(wide)
    flat = tensor.view(-1)
    rest = len(flat) % PERIOD
    flat[rest:].view(-1, PERIOD).mul_(factors)
    flat[:rest].mul_(factors[:rest])
    return tensor


def jittered(tensor: torch.Tensor, amplitude: float, salt: int, crosses_zero: bool) -> torch.Tensor:
    """A perturbed copy. With `crosses_zero`, small elements move as far as typical ones do."""
    copy = tensor.clone(memory_format=torch.contiguous_format)
    if not (crosses_zero and tensor.is_floating_point()):
        return perturb(copy, amplitude, 1, salt)
    noise = perturb(torch.ones_like(copy, dtype=torch.float32), amplitude, 1, salt) - 1
    return copy + (noise * tensor.nan_to_num(0, 0, 0).abs().mean()).to(copy.dtype)


@functools.cache
def pattern(device: torch.device) -> torch.Tensor:
    draw = random.Random("shardcheck perturbation").uniform
    return torch.tensor(
        [draw(-1, 1) for _ in range(PERIOD)] * 2, dtype=torch.float32, device=device
    )
