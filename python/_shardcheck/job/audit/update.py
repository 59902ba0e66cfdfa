"""Predicts an optimizer's step by taking it on plain copies of its tensors."""

from __future__ import annotations

import collections
import copy
import math
from collections.abc import Iterator
from typing import Any

import torch

from . import Unsupported, nested, precision, sketch
from .isolation import IsolationMode
from .layout import Region, is_dtensor
from .parameters import Parameter
from .randomness import preserved

# These optimizers update each element independently, so they can be predicted from one shard.
ELEMENTWISE = {
    *("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
}
WEIGHT = "weight"
# Any other optimizer is copied with all its parameters whole, if they have at most these elements.
MOST_GATHERED = 1 << 26
ALONE = "the optimizer was copied one tensor at a time, and may use statistics of all of them"
# For a parameter's weight and each of its states: the expected sketch and its rounding noise.
Prediction = dict[str, dict[str, Any]]


def innermost(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """The optimizer that does the work. ZeRO steps an inner one on this rank's parameters."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, torch.optim.Optimizer) else optimizer


def is_container(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer steps others, as torchtitan's does. Those are audited instead."""
    values = [value for key, value in vars(optimizer).items() if key != "optim"]
    groups = (
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, (list, tuple))
        else [value]
        for value in values
    )
    return any(isinstance(each, torch.optim.Optimizer) for group in groups for each in group)


def tensors_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def states(optimizer: torch.optim.Optimizer, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    held = optimizer.state.get(tensor, {}).items()
    return {
        str(key): value for key, value in held if isinstance(value, torch.Tensor) and key != "step"
    }


def settings(group: dict[str, Any]) -> dict[str, float]:
    """The numbers of a parameter group, such as its learning rate."""
    found = {}
    for key, value in group.items():
        is_several = isinstance(value, (tuple, list)) and key != "params"
        for index, each in enumerate(value if is_several else [value]):
            is_scalar = isinstance(each, torch.Tensor) and each.numel() == 1
            if is_scalar or type(each) in (int, float):
                found[f"{key}[{index}]" if is_several else key] = float(each)
    return found


def peak_rate(group: dict[str, Any]) -> float:
    """A group's highest learning rate, as far as PyTorch's schedulers have noted it."""
    return max(float(group.get(key) or 0) for key in ("lr", "initial_lr", "max_lr"))


def group_of(optimizer: torch.optim.Optimizer, tensor: torch.Tensor) -> dict[str, Any]:
    groups = optimizer.param_groups
    return next((g for g in groups if any(each is tensor for each in g["params"])), {})


def copies_of(
    optimizer: torch.optim.Optimizer, parameters: list[Parameter]
) -> Iterator[OptimizerCopy]:
    """Copies of the optimizer that cover these parameters between them."""
    if hasattr(optimizer, "__del__"):
        raise Unsupported(f"{type(optimizer).__name__} keeps state outside Python")
    is_elementwise = is_builtin(optimizer) and type(optimizer).__name__ in ELEMENTWISE
    is_small = sum(math.prod(each.shape) for each in parameters) <= MOST_GATHERED
    if not is_elementwise and is_small and not any(each.fragment for each in parameters):
        yield OptimizerCopy(optimizer, parameters, is_whole=True, runs=3, doubt=None)
        return
    # One at a time, so that the copies take little memory.
    runs, doubt = (1, None) if is_elementwise else (3, ALONE)
    for each in parameters:
        is_whole = not each.fragment and (not is_elementwise or is_irregular(optimizer, each))
        yield OptimizerCopy(optimizer, [each], is_whole, runs, doubt)


def is_builtin(optimizer: torch.optim.Optimizer) -> bool:
    return bool(type(optimizer).__module__.startswith("torch.optim."))


def is_irregular(optimizer: torch.optim.Optimizer, parameter: Parameter) -> bool:
    """Whether a parameter's gradient or optimizer state has other placements than the parameter."""
    tensor = parameter.tensor
    others = [tensor.grad, *states(optimizer, tensor).values()]
    return any(
        is_dtensor(other) and other.placements != getattr(tensor, "placements", ())
        for other in others
    )


class OptimizerCopy:
    """Some of an optimizer's parameters with their gradients and states, as plain tensors."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        parameters: list[Parameter],
        is_whole: bool,
        runs: int,
        doubt: str | None,
    ) -> None:
        """`doubt` says why an update that differs from the prediction may still be right."""
        self.optimizer, self.is_whole, self.runs, self.doubt = optimizer, is_whole, runs, doubt
        # A copy of a custom optimizer may still refer to the job's tensors, and must not write to
        # them.
        held = [] if is_builtin(optimizer) else [t for _, t in nested.tensors(vars(optimizer))]
        self.isolation = IsolationMode(
            "the optimizer", held + [t.grad for t in held if t.is_leaf and t.grad is not None]
        )
        self.tensors = {}
        for parameter in parameters:
            tensor = parameter.tensor
            state = optimizer.state.get(tensor, {}).items()
            self.tensors[parameter] = (
                self.plain(parameter, tensor),
                self.plain(parameter, tensor.grad),
                {key: self.plain(parameter, value) for key, value in state},
            )

    def plain(self, parameter: Parameter, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return parameter.whole(value) if self.is_whole else parameter.local(value)

    def predict(self) -> dict[Parameter, Prediction]:
        """Steps the copy. Further runs perturb the gradients, to measure rounding noise."""
        predictions: dict[Parameter, Prediction] = {parameter: {} for parameter in self.tensors}
        for run in range(self.runs):
            for parameter, results in self.step(run).items():
                for key, result in results.items():
                    values = self.measure(parameter, result)
                    first = predictions[parameter].setdefault(key, {"sketch": values, "noise": 0.0})
                    first["noise"] = max(first["noise"], sketch.distance(values, first["sketch"]))
        return predictions

    def measure(self, parameter: Parameter, result: torch.Tensor) -> sketch.Sketch:
        """Sketches a result. One with the parameter's shape is cut to this rank's region."""
        region = parameter.region(parameter.tensor)
        if result.shape != self.tensors[parameter][0].shape:
            return sketch.sketch(result, Region.whole(result.shape))
        return sketch.sketch(region.select(result) if self.is_whole else result, region)

    def step(self, run: int, is_ideal: bool = False) -> dict[Parameter, dict[str, torch.Tensor]]:
        """With `is_ideal`, the step is taken in float32 and at the schedule's peak rate."""

        def clone(value: Any) -> Any:
            is_narrow = torch.is_tensor(value) and value.is_floating_point() and value.itemsize < 4
            if is_ideal and is_narrow:
                return value.float()
            return value.clone() if torch.is_tensor(value) else copy.deepcopy(value)

        twin = object.__new__(type(self.optimizer))
        for key, value in vars(self.optimizer).items():
            # A scheduler replaces `step` with a function that steps the job's optimizer.
            if key != "step":
                vars(twin)[key] = type(value)() if key.endswith("_hooks") else copy.copy(value)
        twin.state, weights = collections.defaultdict(dict), {}
        for salt, (parameter, (weight, gradient, state)) in enumerate(self.tensors.items()):
            copied = weights[id(parameter.tensor)] = torch.nn.Parameter(clone(weight))
            if gradient is not None:
                copied.grad = clone(gradient)
            if gradient is not None and run > 0 and not gradient.is_sparse:
                amplitude = precision.amplitude(self.isolation.dtypes | {gradient.dtype})
                copied.grad = precision.perturb(copied.grad.contiguous(), amplitude, run, salt)
            twin.state[copied] = {key: clone(value) for key, value in state.items()}
        groups = (
            {
                **group,
                "params": [
                    weights[id(tensor)] for tensor in group["params"] if id(tensor) in weights
                ],
            }
            for group in self.optimizer.param_groups
        )
        twin.param_groups = [group for group in groups if group["params"]]
        for group in twin.param_groups if is_ideal else ():
            group["lr"] = peak_rate(group)
        device = next(iter(weights.values())).device
        with preserved(device), self.isolation:
            twin.step()
        stepped = {parameter: weights[id(parameter.tensor)] for parameter in self.tensors}
        return {
            p: {WEIGHT: copied.detach(), **states(twin, copied)} for p, copied in stepped.items()
        }
