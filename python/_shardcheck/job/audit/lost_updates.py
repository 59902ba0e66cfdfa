"""Measures how much of an update is rounded away when weights are kept in 16 bits.

The step is taken again in float32, which gives the intended change. The share that is kept is the
projection of the real change onto it, so stochastic rounding keeps all of it on average.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from . import update
from .parameters import Parameter
from .update import OptimizerCopy

# Of each tensor, about this many elements are followed.
SAMPLE = 1 << 14


@dataclass
class Intention:
    """Some elements of a weight before a step, and the change that float32 would give them."""

    weight: torch.Tensor
    states: dict[str, torch.Tensor]
    # The change at the schedule's peak learning rate, and the present rate as a share of that.
    change_at_peak: torch.Tensor
    share_of_peak: float
    # How many elements each of these stands for.
    stride: int

    def outcome(self, optimizer: Any, parameter: Parameter) -> dict[str, float]:
        """Sums over the elements, which the command adds up over tensors and ranks."""
        tensor, ideal = parameter.tensor, self.change_at_peak
        intended = ideal * self.share_of_peak
        change = sample(parameter.local(tensor)) - self.weight
        residue = intended - change
        for key, state in shaped_states(optimizer, parameter).items():
            # Kahan summation keeps what was rounded away in a state, under one sign or the other.
            # The step in float32 may or may not have added what that state held before.
            carried = state, state - self.states.get(key, 0)
            misses = ((each - sign * residue).norm() for each in carried for sign in (1, -1))
            if min(misses) < residue.norm() / 2:
                change = intended
        rounded = (self.weight + ideal).to(tensor.dtype).double() - self.weight
        # Stochastic rounding moves an element by one unit in the last place, or not at all.
        unit = self.weight.abs() * torch.finfo(tensor.dtype).eps
        variance = intended.abs().pow(3) * (unit - intended.abs()).clamp(min=0) * self.stride
        sums = {
            "intended": intended * intended,
            "kept": intended * change,
            "variance": variance * (not update.is_builtin(optimizer)),
            "intended_at_peak": ideal * ideal,
            "kept_at_peak": ideal * rounded,
        }
        return {key: float(values.sum()) * self.stride for key, values in sums.items()}


def intentions_of(copy: OptimizerCopy) -> dict[Parameter, Intention]:
    narrow = [
        parameter
        for parameter, (weight, gradient, _) in copy.tensors.items()
        if gradient is not None and weight.is_floating_point() and weight.itemsize < 4
    ]
    found = {}
    # An optimizer that is written for 16 bits may refuse float32. Its loss is then not measured.
    with contextlib.suppress(Exception):
        stepped = copy.step(0, is_ideal=True) if narrow else {}
        for parameter in narrow:
            group = update.group_of(copy.optimizer, parameter.tensor)
            after, local = stepped[parameter][update.WEIGHT], parameter.local(parameter.tensor)
            after = parameter.region(parameter.tensor).select(after) if copy.is_whole else after
            found[parameter] = Intention(
                weight=sample(local),
                states=shaped_states(copy.optimizer, parameter),
                change_at_peak=sample(after) - sample(local),
                share_of_peak=float(group["lr"]) / (update.peak_rate(group) or 1),
                stride=stride_of(local),
            )
    return found


def shaped_states(optimizer: Any, parameter: Parameter) -> dict[str, torch.Tensor]:
    states = update.states(optimizer, parameter.tensor).items()
    alike = ((key, each) for key, each in states if each.shape == parameter.tensor.shape)
    return {key: sample(parameter.local(each)) for key, each in alike}


def stride_of(tensor: torch.Tensor) -> int:
    """It is odd, so that the sample is not a few columns of a matrix."""
    return int(tensor.numel() // SAMPLE) | 1


def sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1)[:: stride_of(tensor)].to("cpu", torch.float64, copy=True)
