"""Now and then under `watch`, writes a few numbers for each tensor that an optimizer has updated.

The command compares them between ranks, so the job gets no collective. They cost one pass over the
tensor, and no memory of its size.
"""

from __future__ import annotations

import functools
import gc
import random
import time
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from .. import torch_private
from . import digests, ranks
from .audit import update, wrappers
from .audit.isolation import unobserved
from .audit.layout import is_dtensor, is_partial, local_of

# A tensor is summed into this many columns, and those under random signs into this many numbers.
COLUMNS, WIDTH = 1021, 4
PER_DOUBLING, LONGEST_GAP = 4, 512
# Steps that are powers of two are always checked, so that all ranks have them. Others are checked
# while the checks have taken less than this share of the time, or less than a second.
TIME_SHARE = 0.01
# Gradients are compared only in the first checks of a tensor, to learn whether it has replicas.
CHECKS_WITH_GRADIENTS = 4


class ReplicaCheck:
    def __init__(self) -> None:
        self.started, self.seconds = time.monotonic(), 0.0
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.tensors: Any = WeakIdKeyDictionary()
        self.count = 0

    def is_due(self, step: int) -> bool:
        gap = min(max(2 ** (step.bit_length() - 1) // PER_DOUBLING, 1), LONGEST_GAP)
        is_affordable = self.seconds < max(1, TIME_SHARE * (time.monotonic() - self.started))
        return step & (step - 1) == 0 or (step % gap == 0 and is_affordable)

    def record(self, step: int) -> dict[str, Any]:
        started = time.monotonic()
        # One that wraps others may be in the middle of its step, before it shares the new weights.
        optimizers = [
            o for o in self.optimizers if update.innermost(o) is o and not update.is_container(o)
        ]
        found: dict[str, Any] = {
            "step": step,
            "attempt": ranks.attempt,
            "tensors": [],
            "settings": [],
        }
        with torch.no_grad(), unobserved():
            found["new"] = self.describe_new_tensors(optimizers)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    known = [(t, self.tensors[t]) for t in group["params"]]
                    measured = (each.measure(t, optimizer) for t, each in known)
                    found["tensors"] += filter(None, measured)
                    found["settings"] += [
                        [each.number, update.settings(group)] for _, each in known[:1]
                    ]
        self.seconds += time.monotonic() - started
        return {**found, "seconds_so_far": self.seconds}

    def describe_new_tensors(self, optimizers: list[Any]) -> list[dict[str, Any]]:
        new = {
            id(tensor): (f"{type(optimizer).__name__}'s parameter {at}", tensor)
            for optimizer in optimizers
            for at, tensor in enumerate(update.tensors_of(optimizer))
            if tensor not in self.tensors
        }
        names, wrapped = owners() if new else ({}, {})
        descriptions = []
        for key, (position, tensor) in new.items():
            watched = self.tensors[tensor] = Watched(self.count, wrapped.get(key))
            descriptions.append({"name": names.get(key, position), **watched.layout(tensor)})
            self.count += 1
        return descriptions


class Watched:
    """One tensor of an optimizer. It does not keep the tensor or its model alive."""

    def __init__(self, number: int, ddp: DistributedDataParallel | None) -> None:
        self.number = number
        self.ddp: Callable[[], Any] = (lambda: None) if ddp is None else weakref.ref(ddp)
        self.checks, self.may_have_replicas = 0, False

    def layout(self, tensor: torch.Tensor) -> dict[str, Any]:
        """`replicas` is the same on the ranks that PyTorch says hold the same elements."""
        ddp = self.ddp()
        holders = dist.get_process_group_ranks(ddp.process_group) if ddp else []
        size = ranks.world_size()
        self.may_have_replicas = size > 1
        if is_dtensor(tensor) and (coordinate := tensor.device_mesh.get_coordinate()):
            axes = zip(tensor.placements, coordinate)
            place = tuple(slice(None) if each.is_replicate() else at for each, at in axes)
            on_mesh = tensor.device_mesh.mesh[place].flatten().tolist()
            holders = on_mesh if len(on_mesh) > 1 else holders
            self.may_have_replicas &= len(on_mesh) > 1 or tensor.device_mesh.size() < size
        return {
            "replicas": digests.of(repr(sorted(holders))) if len(holders) > 1 else None,
            "epsilon": torch.finfo(tensor.dtype).eps,
        }

    def measure(self, tensor: torch.Tensor, optimizer: Any) -> dict[str, Any] | None:
        weight = folded(tensor)
        found: dict[str, Any] = {"number": self.number}
        if weight is None and bool(local_of(tensor).isnan().any()):
            return {**found, "is_nan": True}
        if weight is None or not self.may_have_replicas or self.is_local_on_purpose():
            return None
        self.checks += 1
        if self.checks <= CHECKS_WITH_GRADIENTS and tensor.grad is not None:
            found["gradient"] = folded(tensor.grad)
        # A state that is laid out otherwise may be a shard of a replicated weight's.
        states = {k: v for k, v in update.states(optimizer, tensor).items() if is_like(v, tensor)}
        states = {key: values for key, each in states.items() if (values := folded(each))}
        return {**found, "weight": weight, "states": states}

    def is_local_on_purpose(self) -> bool:
        """Whether DDP lets the replicas differ for a while, as under local SGD and `join`."""
        ddp = self.ddp()
        if ddp is None:
            return False
        is_local_sgd = "localSGD" in (wrappers.lossy_hook(ddp) or "")
        may_join = torch_private.ddp_join_config(ddp).enable
        return bool(is_local_sgd or may_join or not ddp.require_backward_grad_sync)


def is_like(state: torch.Tensor, tensor: torch.Tensor) -> bool:
    placements = [getattr(each, "placements", None) for each in (state, tensor)]
    return bool(state.shape == tensor.shape and placements[0] == placements[1])


def owners() -> tuple[dict[int, str], dict[int, DistributedDataParallel]]:
    """By id: each parameter's name in its largest module, and the DDP that reduces its gradient."""
    modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
    modules = [each for each in modules if "training" in vars(each)]
    children = {id(child) for each in modules for child in each.children()}
    roots = (wrappers.parameter_names(each) for each in modules if id(each) not in children)
    names = {key: name for each in sorted(roots, key=len) for key, name in each.items()}
    wrapped = {
        id(tensor): ddp
        for ddp in modules
        if isinstance(ddp, DistributedDataParallel)
        for name, tensor in ddp.module.named_parameters()
        if name not in ddp.parameters_to_ignore
    }
    return names, wrapped


def folded(tensor: torch.Tensor) -> list[float] | None:
    """A small sketch of this rank's elements. It is None if they are not all finite."""
    local = local_of(tensor)
    if local.layout != torch.strided or is_partial(tensor) or type(local) is not torch.Tensor:
        return None
    local = torch.view_as_real(local) if local.is_complex() else local
    # The elements are read in the order of memory, so that no layout needs a copy.
    order = sorted(range(local.ndim), key=local.stride, reverse=True)
    flat = local.permute(order).reshape(-1)
    rest = len(flat) % COLUMNS
    sums = flat[rest:].view(-1, COLUMNS).sum(0).to("cpu", torch.float64)
    sums[:rest] += flat[:rest].to("cpu", torch.float64)
    values = (signs() * sums).sum(1)
    return [float(f"{each:.9g}") for each in values.tolist()] if values.isfinite().all() else None


@functools.cache
def signs() -> torch.Tensor:
    draw = random.Random("shardcheck replicas").choices
    rows = [draw((-1.0, 1.0), k=COLUMNS) for _ in range(WIDTH)]
    return torch.tensor(rows, dtype=torch.float64, device="cpu")
