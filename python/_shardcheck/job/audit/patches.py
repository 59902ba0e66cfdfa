"""Hooks the auditor into PyTorch. It is imported only after the job has imported PyTorch."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.graph import GradientEdge
from torch.nn import Module
from torch.optim import optimizer as optimizers

from ... import torch_private
from .. import guard, optimizer_steps, sites
from ..guard import Function
from ..imports import after_import
from ..stall_monitor import StallMonitor
from . import dispatched, origins, tape_patches, wrappers
from .auditor import Auditor, Backward
from .tape_patches import around, from_the_start


def install(monitor: StallMonitor) -> None:
    auditor = Auditor(monitor)
    note_origins(auditor)
    follow_forwards(auditor)
    follow_backwards(auditor)
    follow_clipping(auditor)
    follow_scalers(auditor)
    follow_steps(auditor)
    auditor.data.follow(lambda: not (auditor.is_busy or auditor.has_given_up))
    tape_patches.install(auditor)
    follow = functools.partial(dispatched.follow, is_wanted=lambda: auditor.is_listening)
    after_import({torch_private.SHARDING_PROP: follow})


def note_origins(auditor: Auditor) -> None:
    def set_attribute(original: Function, module: Module, name: str, value: Any) -> None:
        old = vars(module).get(name)
        if type(old) is int and type(value) is int and value != old:
            origins.note_size(module, name, old)
        elif old is None and (
            wrappers.is_a(value, "ProcessGroup") or wrappers.is_a(value, "DeviceMesh")
        ):
            origins.note_group(module, name)
        original(module, name, value)

    def register_hook(original: Function, module: Module, *rest: Any, **keywords: Any) -> Any:
        handle = original(module, *rest, **keywords)
        origins.note_hook(module, handle)
        return handle

    origins.follow_registrations()
    from_the_start(Module, "__setattr__", auditor, set_attribute)
    for kind in "forward_pre", "forward", "full_backward_pre", "full_backward":
        from_the_start(Module, f"register_{kind}_hook", auditor, register_hook)


def follow_forwards(auditor: Auditor) -> None:
    def call(original: Function, module: Module, /, *arguments: Any, **keywords: Any) -> Any:
        run = functools.partial(original, module, *arguments, **keywords)
        return auditor.forwards.forward(run, module, (arguments, keywords))

    around(Module, "__call__", auditor, call)


def follow_backwards(auditor: Auditor) -> None:
    def listed(value: Any) -> list[Any]:
        values = value.values() if isinstance(value, dict) else value
        return [value] if isinstance(value, (torch.Tensor, GradientEdge)) else list(values)

    def call_of(original: Function, arguments: Any, keywords: Any) -> tuple[Function, Backward]:
        bound = inspect.signature(original).bind(*arguments, **keywords)
        given = bound.arguments
        # Any of these may be an iterator, which can be read only once.
        for name, value in given.items():
            given[name] = list(value) if isinstance(value, Iterator) else value
        roots = listed(given.get("tensors", given.get("outputs")))
        gradients = given.get("grad_tensors", given.get("grad_outputs"))
        call = Backward(
            roots,
            [None] * len(roots) if gradients is None else listed(gradients),
            None if given.get("inputs") is None else set(map(id, listed(given["inputs"]))),
            bool(given.get("retain_graph")),
            bool(given.get("create_graph")),
        )
        return functools.partial(original, *bound.args, **bound.kwargs), call

    def backward(original: Function, *arguments: Any, **keywords: Any) -> None:
        run, call = call_of(original, arguments, keywords)
        auditor.backward(run, call) if call.roots else run()

    def grad(original: Function, *arguments: Any, **keywords: Any) -> Any:
        (run, call), tape = call_of(original, arguments, keywords), auditor.tape
        if not tape.is_forward() or tape.recorder.cuts.scopes:
            return run()
        if tape.is_postponed() and not call.creates_graph:
            auditor.note_split_backward(call.roots, call.gradients)
        with tape.during_backward(call.creates_graph, is_of_step=False):
            return run()

    def zero_grad(original: Function, *arguments: Any, **keywords: Any) -> Any:
        auditor.last_clearing_site = sites.here()
        return original(*arguments, **keywords)

    around(torch.autograd, "backward", auditor, backward)
    around(torch.autograd, "grad", auditor, grad)
    for owner in Module, optimizers.Optimizer:
        around(owner, "zero_grad", auditor, zero_grad)


def follow_clipping(auditor: Auditor) -> None:
    # The order of the last norm that `get_total_norm` took, for `clip_grads_with_norm_`.
    orders = [2.0]

    def total_norm(original: Function, *arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(original).bind(*arguments, **keywords).arguments
        orders[0] = float(given.get("norm_type", 2.0))
        return original(*arguments, **keywords)

    def clip(original: Function, *arguments: Any, **keywords: Any) -> Any:
        bound = inspect.signature(original).bind(*arguments, **keywords)
        given = bound.arguments
        tensors = given["parameters"]
        tensors = given["parameters"] = [tensors] if torch.is_tensor(tensors) else list(tensors)
        run = functools.partial(original, *bound.args, **bound.kwargs)
        if "clip_value" in given:
            return auditor.clip(run, tensors, float(given["clip_value"]), None)
        order = orders[0] if "total_norm" in given else float(given.get("norm_type", 2.0))
        return auditor.clip(run, tensors, float(given["max_norm"]), order)

    utilities = torch.nn.utils
    around(utilities, "get_total_norm", auditor, total_norm)
    around(utilities, "clip_grads_with_norm_", auditor, clip)
    for name in "clip_grad_norm_", "clip_grad_value_":
        guard.patch(utilities.clip_grad, name, around(utilities, name, auditor, clip))


def follow_scalers(auditor: Auditor) -> None:
    def scale(original: Function, scaler: Any, *arguments: Any, **keywords: Any) -> Any:
        result = original(scaler, *arguments, **keywords)
        auditor.loss_scale = float(scaler.get_scale())
        return result

    def unscale(original: Function, scaler: Any, optimizer: Any) -> None:
        original(scaler, optimizer)
        auditor.note_unscaled(optimizer)

    around(torch.amp.GradScaler, "scale", auditor, scale)
    around(torch.amp.GradScaler, "unscale_", auditor, unscale)


def follow_steps(auditor: Auditor) -> None:
    def initialize(original: Function, optimizer: Any, *arguments: Any, **keywords: Any) -> None:
        original(optimizer, *arguments, **keywords)
        auditor.optimizers.created.append(weakref.ref(optimizer))
        # A job may gather weights or receive a tensor before it calls any module.
        if not auditor.is_waiting_to_start:
            auditor.tape.start()

    def before(optimizer: Any) -> None:
        auditor.count_step(optimizer)
        if auditor.is_listening:
            auditor.before_step(optimizer)

    def again(_: Any) -> None:
        if auditor.step is not None:
            auditor.step.no_update = "the optimizer evaluates its closure several times"

    from_the_start(optimizers.Optimizer, "__init__", auditor, initialize)
    optimizer_steps.follow(before, again, auditor.after_step, lambda: not auditor.is_busy)
