"""The state that a checkpoint must restore, as sketches and hashes. It runs no collective."""

from __future__ import annotations

import contextlib
import copy
import gc
import random
import sys
import warnings
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ... import torch_private
from .. import digests
from ..audit import Unsupported, precision, sketch, update, wrappers
from ..audit.layout import is_partial, local_of, region_of

# A schedule is compared over this many of its next steps.
FORECAST_STEPS = 10_000
# Of a batch, this many rows are hashed one by one, for runs that divide it differently.
MOST_ROWS = 256


def random_states() -> dict[str, str]:
    """A hash of each global generator, by its name in reports."""
    found = {
        "PyTorch's CPU generator": digests.of(digests.bytes_of(torch.get_rng_state())),
        "Python's `random`": digests.of(repr(random.getstate()[1])),
    }
    if torch.cuda.is_initialized():
        found["PyTorch's CUDA generator"] = digests.of(digests.bytes_of(torch.cuda.get_rng_state()))
    if (numpy := sys.modules.get("numpy.random")) and hasattr(numpy, "get_state"):
        _, keys, position, *_ = numpy.get_state()
        found["NumPy's generator"] = digests.of(keys.tobytes(), str(position))
    return found


def batch(arguments: Any) -> dict[str, Any]:
    """Integers must be equal. Floats may come from a model that rounds differently in each run."""
    tensors = list(digests.dense_tensors(arguments))
    floats = [each for each in tensors if each.is_floating_point() or each.is_complex()]
    others = [each for each in tensors if not (each.is_floating_point() or each.is_complex())]
    total = sketch.zero()
    for each in floats:
        values = sketch.finite_sketch(each)
        total = sketch.add(total, values, 1 / (sketch.norm(values) or 1))
    first = next((each for each in tensors if each.ndim), None)
    rows = first[:MOST_ROWS].cpu() if first is not None else ()
    return {
        "exact": digests.of(digests.of_tensors(others), *(str(each.shape) for each in tensors)),
        "floats": [float(f"{each:.6g}") for each in total] if floats else None,
        "rows": [digests.of(digests.bytes_of(without_padding(each)))[:10] for each in rows],
    }


def without_padding(row: torch.Tensor) -> torch.Tensor:
    """A row of tokens without the runs at its ends, since its padding depends on its neighbours."""
    if row.ndim != 1 or row.is_floating_point():
        return row
    _, counts = row.unique_consecutive(return_counts=True)
    return row[int(counts[0]) : len(row) - int(counts[-1])] if len(counts) > 4 else row


def tensors(
    optimizer: Any, models: dict[str, torch.nn.Module], names: dict[int, str]
) -> list[dict[str, Any]]:
    """The models' weights and buffers, and the optimizer's weights, states and gradients.

    `names` has the weights that an earlier optimizer's call has recorded, and gets the others.
    """
    found: list[dict[str, Any]] = []

    def add(kind: str, name: str, tensor: Any, state: str = "") -> None:
        if not torch.is_tensor(tensor) or tensor.is_meta or is_partial(tensor):
            return
        with contextlib.suppress(Unsupported):
            local, region = local_of(tensor), region_of(tensor)
            piece = sketch.piece(local, region)
            if not sketch.is_finite(piece["sketch"]):
                piece = sketch.piece(local.nan_to_num(0, 0, 0), region)
            record = {"kind": kind, "name": name, "state": state, "shape": list(tensor.shape)}
            epsilon = precision.epsilon(tensor.dtype)
            found.append({**record, "epsilon": epsilon, "piece": piece})

    for prefix, model in models.items():
        for path, (*_, module) in wrappers.named_modules(model).items():
            for key, tensor in torch_private.parameters(module).items():
                if id(tensor) not in names:
                    name = names[id(tensor)] = prefix + wrappers.joined(path, key)
                    add("weight", name, tensor)
            for key, tensor in torch_private.buffers(module).items():
                if key not in torch_private.unsaved_buffers(module):
                    add("buffer", prefix + wrappers.joined(path, key), tensor)
    for at, tensor in enumerate(update.tensors_of(optimizer)):
        name = names.get(id(tensor), f"{type(optimizer).__name__}'s parameter {at}")
        if id(tensor) not in names:
            add("weight", name, tensor)
        add("gradient", name, tensor.grad)
        for key, value in update.states(optimizer, tensor).items():
            add("state", name, value, key)
    return found


def step_count(optimizer: Any) -> float:
    """The optimizer's own count of steps, on which Adam's bias correction depends."""
    holders = [optimizer.state.get(each, {}) for each in update.tensors_of(optimizer)]
    counts = (each.get("step") for each in [*holders, *optimizer.param_groups])
    return max((float(each) for each in counts if each is not None), default=0.0)


def has_history(optimizer: Any) -> bool:
    """Whether the optimizer has taken real steps. One that only made its state has only zeros."""
    held = (update.states(optimizer, each) for each in update.tensors_of(optimizer))
    moments = (each.get(key) for each in held for key in ("exp_avg", "momentum_buffer"))
    return step_count(optimizer) > 1 or any(
        each is not None and bool(local_of(each).any()) for each in moments
    )


def schedules(optimizer: Any) -> list[dict[str, Any]]:
    """Where each of the optimizer's schedulers stands, and which rates it will give."""
    kinds = (LRScheduler, ReduceLROnPlateau)
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    found = [each for each in found if is_over(vars(each).get("optimizer"), optimizer)]
    inner = {id(part) for each in found for part in within(each)[1:]}
    records = (
        {"name": type(each).__name__, "position": each.last_epoch, "forecast": forecast(each)}
        for each in found
        if id(each) not in inner
    )
    return sorted(records, key=lambda each: (each["name"], -each["position"]))


def is_over(outer: Any, optimizer: Any) -> bool:
    """Whether `outer` is this optimizer, or a trainer's wrapper of it."""
    return outer is not None and (
        outer is optimizer or is_over(vars(outer).get("optimizer"), optimizer)
    )


def forecast(scheduler: Any) -> list[float] | None:
    """The sum of the coming learning rates, after each power of two of the scheduler's steps."""
    if isinstance(scheduler, ReduceLROnPlateau):
        return [min(max(float(scheduler.best), -1e300), 1e300), float(scheduler.num_bad_epochs)]
    # Another library's scheduler may change more than its optimizer when it steps.
    if not all(type(each).step.__module__ == LRScheduler.__module__ for each in within(scheduler)):
        return None
    groups: list[dict[str, Any]] = [
        {key: float(v) if torch.is_tensor(v) else v for key, v in group.items()} | {"params": []}
        for group in scheduler.optimizer.param_groups
    ]
    stand_in = torch.optim.SGD.__new__(torch.optim.SGD)
    vars(stand_in).update(param_groups=groups, defaults=scheduler.optimizer.defaults)
    sums, total = [], 0.0
    # A schedule may raise at its end, which is then a part of the forecast.
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        twin = scheduler_on(scheduler, stand_in)
        for step in range(1, FORECAST_STEPS + 1):
            twin.step()
            total += sum(float(group["lr"]) for group in groups)
            sums += [total] if step & (step - 1) == 0 else []
    return [*sums, total] if sums else None


def within(scheduler: Any) -> list[Any]:
    """A scheduler and those that it is made of."""
    parts = getattr(scheduler, torch_private.INNER_SCHEDULERS, ())
    return [scheduler, *(each for part in parts for each in within(part))]


def scheduler_on(scheduler: Any, optimizer: Any) -> Any:
    """A copy of a scheduler that sets the rates of another optimizer."""
    twin = copy.copy(scheduler)
    if parts := getattr(scheduler, torch_private.INNER_SCHEDULERS, ()):
        vars(twin)[torch_private.INNER_SCHEDULERS] = [scheduler_on(p, optimizer) for p in parts]
    twin.optimizer = optimizer
    return twin


def loss_scales(scalers: list[Any], models: dict[str, torch.nn.Module]) -> dict[str, float]:
    found = {}
    for scaler in scalers[:1]:
        held = scaler.state_dict()
        found = {"loss scale": held["scale"]} if held else {}
        for key in (key for key in held if key.endswith("growth_tracker")):
            found["count of steps since the loss scale changed"] = held[key]
    for engine in (each for each in models.values() if wrappers.is_a(each, "DeepSpeedEngine")):
        found["loss scale"] = getattr(engine.optimizer, "cur_scale", 1.0)
    return {key: float(value) for key, value in found.items()}
