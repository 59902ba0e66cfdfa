"""A recording of one outermost forward of the job, with everything that its twin needs."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ... import torch_private
from .. import sites
from . import Unsupported, nested, sketch, wrappers
from .layout import Region, is_dtensor, is_partial, local_of, region_of
from .models import Model
from .randomness import Mask, RandomState, recording_masks
from .sketch import Sketch

# A module's name, the number of its call within the forward, and a path into its result.
Key = tuple[str, int, str]


@dataclass
class Output:
    """A tensor that a module returned in the job, and what the twin returned there."""

    region: Region
    job: Sketch
    is_dtensor: bool
    has_nan: bool
    site: sites.Site
    # For a block's output: the tensor itself, and whether the twin went on from it.
    value: Any = None
    is_restart: bool = False
    twin: Sketch | None = None
    # For a block or the whole model: the twin's full tensor, which all ranks must agree on.
    twin_whole: Sketch | None = None
    noise: float = 0.0
    # If the job's plain tensor is smaller than the twin's, the slice of the twin's that it matches.
    sliced: Region | None = None


class RecordedForward:
    def __init__(self, model: Model, module: torch.nn.Module, arguments: Any) -> None:
        self.model, self.name = model, model.names[id(wrappers.unwrapped(module))]
        self.arguments = nested.mapped(arguments, detached_copy)
        self.attributes = {
            name: attributes(each) for name, each in model.modules.items() if self.covers(name)
        }
        self.random_before = self.random_after = RandomState(model.device)
        self.autocast = autocast_dtype(module, model.device.type)
        self.outputs: dict[Key, Output] = {}
        # Results with a `Partial` placement. Sketching them takes a collective, so it is postponed.
        self.partial_outputs: dict[Key, torch.Tensor] = {}
        self.masks: list[Mask] = []
        # The paths of the results that a backward has reached.
        self.reached: set[str] = set()
        # Why a difference from the twin would not prove the job wrong.
        self.why_inconclusive: str | None = None
        self.counts: collections.Counter[str] = collections.Counter()
        self.stack = [self.name]

    def covers(self, name: str) -> bool:
        return not self.name or name == self.name or name.startswith(f"{self.name}.")

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        keeps_masks = self.model.is_split and not self.model.is_compiled
        masks = recording_masks(self.masks, lambda: self.stack[-1])
        with masks if keeps_masks else contextlib.nullcontext():
            yield
        self.random_after = RandomState(self.model.device)

    def note_result(self, name: str, result: Any) -> None:
        """Sketches a module's result immediately, since the job may later change it in place."""
        is_root = name == self.name
        number = self.counts[name]
        self.counts[name] += 1
        for path, tensor in floats(result):
            if is_partial(tensor):
                if is_root:
                    self.partial_outputs[name, number, path] = tensor.detach().clone()
                continue
            with contextlib.suppress(Unsupported):
                output = self.outputs[name, number, path] = measured(tensor)
                if name in self.model.blocks and tensor.requires_grad and not is_root:
                    output.value = local_of(tensor).to("cpu", copy=True)

    def finish(self, result: Any) -> None:
        """Only the graph refers to the recording from now on, until a backward reaches it."""
        self.note_result(self.name, result)
        for path, tensor in floats(result, enters_objects=True):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(functools.partial(self.note_reached, path))

    def note_reached(self, path: str, _: Any) -> None:
        """Of a step's micro-batches, the last one is replayed."""
        self.reached.add(path)
        self.model.reached[self.name] = self


def measured(tensor: torch.Tensor) -> Output:
    region, local = region_of(tensor), local_of(tensor)
    values = sketch.sketch(local, region)
    has_nan = not sketch.is_finite(values) and bool(local.isnan().any())
    values = values if sketch.is_finite(values) else sketch.finite_sketch(local, region)
    return Output(region, values, is_dtensor(tensor), has_nan, sites.here())


def floats(result: Any, enters_objects: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    for path, tensor in nested.tensors(result, enters_objects):
        if (tensor.is_floating_point() or tensor.is_complex()) and not tensor.is_nested:
            yield path, tensor


def detached_copy(tensor: torch.Tensor) -> torch.Tensor:
    data = tensor.detach() if is_dtensor(tensor) else local_of(tensor)
    return data.clone().requires_grad_(tensor.requires_grad)


def attributes(module: torch.nn.Module) -> dict[str, Any]:
    """A copy of a module's attributes before a forward, which may change buffers in place."""
    state = {}
    for key, value in vars(module).items():
        if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
            value = value.detach().clone()
        state[key] = copy.copy(value) if isinstance(value, (list, dict, set)) else value
    buffers = torch_private.buffers(module).items()
    state[torch_private.BUFFERS] = {
        key: b if b is None else b.detach().clone() for key, b in buffers
    }
    return state


def autocast_dtype(module: torch.nn.Module, device_type: str) -> torch.dtype | None:
    """The dtype of the autocast that applies to this forward, if any.

    Accelerate enables autocast by wrapping `forward`. The twin drops that wrapper, so it is
    searched.
    """
    forwards = [vars(layer).get("forward") for layer in wrappers.layers(module)]
    for _ in range(8):
        for each in forwards:
            if isinstance(each, torch.autocast) and each.device == device_type:
                return each.fast_dtype if torch_private.is_autocast_enabled(each) else None
        forwards = [inner for each in forwards for inner in wrapped_by(each)]
    is_on = torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def wrapped_by(function: Any) -> list[Any]:
    if not callable(function) or isinstance(function, (torch.nn.Module, type)):
        return []
    inner = [getattr(function, key, None) for key in ("__func__", "__wrapped__")]
    with contextlib.suppress(ValueError):
        inner += [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    return inner
