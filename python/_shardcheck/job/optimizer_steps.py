"""Follows and counts the steps of a job's optimizers, for `audit` and `resume`."""

from __future__ import annotations

import sys
import traceback
from typing import Any, Callable

import torch
from torch.optim import optimizer as optimizers

from .. import torch_private
from . import guard
from .audit import update
from .audit.layout import local_of
from .guard import Function
from .patching import around

Listener = Callable[[Any], None]


def follow(
    before: Listener, again: Listener, after: Listener, is_wanted: Callable[[], bool]
) -> None:
    """Calls `before` once a step has its gradients, and `again` if it computes them once more.

    A `step` may call that of a base class. Only the outermost counts, unless its optimizer merely
    contains other optimizers.
    """
    wrapper = optimizers.Optimizer.profile_hook_step(int).__code__

    def is_outermost(optimizer: Any) -> bool:
        """Reads the stack, since a step that raises never runs its post hook."""
        frames = traceback.walk_stack(sys._getframe())
        stepping = [frame.f_locals["args"][0] for frame, _ in frames if frame.f_code is wrapper]
        depth = sum(not update.is_container(each) for each in stepping)
        return depth <= 1 and not update.is_container(optimizer)

    def before_step(optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not (is_wanted() and is_outermost(optimizer)):
            return None
        if callable(keywords.get("closure")):
            return arguments, {**keywords, "closure": followed(optimizer, keywords["closure"])}
        if len(arguments) > 1 and callable(arguments[1]):
            return (arguments[0], followed(optimizer, arguments[1]), *arguments[2:]), keywords
        before(optimizer)
        return None

    def followed(optimizer: Any, closure: Function) -> Function:
        """With a closure, the gradients exist only once the step has called it."""
        calls = 0

        def evaluate() -> Any:
            nonlocal calls
            loss, calls = closure(), calls + 1
            guard.as_hook(before if calls == 1 else again)(optimizer)
            return loss

        return evaluate

    def after_step(optimizer: Any, *_: Any) -> None:
        if is_wanted() and is_outermost(optimizer):
            after(optimizer)

    pre, post = (torch_private.disable_dynamo(guard.as_hook(f)) for f in (before_step, after_step))
    guard.keep_hook(optimizers.register_optimizer_step_pre_hook(pre))
    guard.keep_hook(optimizers.register_optimizer_step_post_hook(post))


class StepCounter:
    """Counts steps as the job's author does, with one for each round of its optimizers' steps.

    A job may have several optimizers, and DeepSpeed steps one once for each parameter group.
    """

    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        self.steps = 0
        # Optimizers and groups are known by the id of their first tensor. One begins each round.
        self.leader = 0
        self.followers: set[int] = set()
        self.seen: set[int] = set()
        self.is_after_backward = False
        for name in "backward", "grad":
            around(torch.autograd, name, is_wanted, self.backward)

    def backward(self, original: Function, *arguments: Any, **keywords: Any) -> Any:
        self.is_after_backward = True
        return original(*arguments, **keywords)

    def is_real(self, optimizer: torch.optim.Optimizer) -> bool:
        """False for a step that overflowed, or that only makes state, as `get_state_dict`'s."""
        is_after_backward, self.is_after_backward = self.is_after_backward, False
        return not has_overflowed(optimizer) and (
            is_after_backward or any(map(has_gradient, update.tensors_of(optimizer)))
        )

    def begins_step(self, optimizer: torch.optim.Optimizer) -> bool:
        key = id(next(iter(update.tensors_of(optimizer)), optimizer))
        # An optimizer that appears later has probably replaced another, as after an unfreezing.
        is_newcomer = key not in self.seen and self.steps != 1
        self.seen.add(key)
        if not (is_newcomer or key == self.leader or key in self.followers):
            self.followers.add(key)
            return False
        self.leader, self.followers = key, set()
        self.steps += 1
        return True


def has_gradient(tensor: torch.Tensor) -> bool:
    return tensor.grad is not None and bool(local_of(tensor.grad).any())


def has_overflowed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `GradScaler` found an overflow. It still calls a fused optimizer, which skips."""
    return getattr(optimizer, "found_inf", None) is not None and bool(optimizer.found_inf.item())
