"""Decides where the true gradient stops.

It stops where the job's code says so: at `detach`, under `no_grad`, and at a tensor that requires
no gradient. It does not stop at a collective or at a checkpoint merely because autograd loses the
trail there, since those are the mistakes to be found.

Inside an `autograd.Function`, and under a DTensor, autograd's flags say nothing. There the tape
follows what depends on the operands that the gradient flows to.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ... import sites
from .memory import Version, View, inner_tensors, is_differentiable, is_tracked, storage_of

MODULE = torch.nn.modules.module.__file__


class Mark(NamedTuple):
    """What is known about a tensor and its views, while their storage has this version."""

    version: Version
    passes: bool | None
    # The version that stands for it, if an `autograd.Function` returned it unchanged.
    alias: Version | None = None
    # Whether a parallel plan detached it, which a model on one device would not have done.
    is_revived: bool = False


@dataclass
class Scope:
    """A running `autograd.Function`, or an op on tensors that wrap others."""

    is_recording: bool
    is_function: bool
    # For a Function that runs the model's code, as a reentrant checkpoint does: its own `forward`.
    runner: Any = None
    # Whether the results are active without autograd knowing it.
    revives: bool = False
    # The number of `no_grad` blocks that the model's code has entered inside it.
    no_grads: int = 0
    # The marks that its operands had outside it.
    outer_marks: list[tuple[torch.Tensor, Mark | None]] = field(default_factory=list)
    entries: list[Any] = field(default_factory=list)
    # Whether a kernel that the dispatcher does not see has run in it, as Triton's are.
    is_opaque: bool = False


class Cuts:
    def __init__(self) -> None:
        self.marks: Any = WeakIdKeyDictionary()
        self.scopes: list[Scope] = []
        # Whether a plan has parallelized the model, and the lines at which its hooks detach.
        self.has_plan = False
        self.detached_by_plan: dict[sites.Site, None] = {}

    def is_recording(self) -> bool:
        if not self.scopes:
            return bool(torch.is_grad_enabled())
        return self.scopes[-1].is_recording and not self.scopes[-1].no_grads

    def function(self) -> Scope | None:
        return next((scope for scope in reversed(self.scopes) if scope.is_function), None)

    def mark_of(self, tensor: torch.Tensor, version: Version) -> Mark | None:
        mark: Mark | None = self.marks.get(tensor)
        return mark if mark is not None and mark.version is version else None

    def operand(self, tensor: torch.Tensor, requires_grad: bool | None = None) -> View:
        """The view of a tensor that is being read. `requires_grad` is that of its wrapper."""
        version = storage_of(tensor).current(tensor.dtype)
        mark = self.mark_of(tensor, version)
        version = mark.alias if mark and mark.alias else version
        view = View(tensor, version.buffer, version)
        if not (is_differentiable(tensor.dtype) and self.is_recording()):
            return view
        is_cut = mark is not None and mark.passes is False
        if requires_grad or (tensor.requires_grad and not (requires_grad is False and is_cut)):
            view.passes = True
            view.is_leaf = is_cut and version.moves < 0 and not version.is_revived
        elif self.scopes:
            view.passes = not is_cut and (version.is_active or bool(mark and mark.passes))
        else:
            view.passes = not is_cut and (version.is_revived or bool(mark and mark.is_revived))
        return view

    def enter(self, scope: Scope, operands: list[torch.Tensor]) -> list[View]:
        """Opens a scope, and returns the views of its operands."""
        views, is_known_to_autograd = [], False
        for outer in operands:
            for tensor in filter(is_tracked, inner_tensors(outer)):
                view = self.operand(tensor, outer.requires_grad)
                views.append(view)
                is_known_to_autograd |= view.passes and outer.requires_grad
                if view.passes != (tensor.requires_grad or view.version.is_active):
                    scope.outer_marks.append((tensor, self.marks.get(tensor)))
                    self.set_mark(tensor, view.passes)
        scope.revives = not is_known_to_autograd and all(each.revives for each in self.scopes)
        self.scopes.append(scope)
        return views

    def leave(self) -> None:
        scope = self.scopes.pop()
        for tensor, mark in reversed(scope.outer_marks):
            self.marks[tensor] = mark
        if self.scopes:
            self.scopes[-1].entries += scope.entries
            self.scopes[-1].is_opaque |= scope.is_opaque and not scope.is_function

    def set_mark(self, tensor: torch.Tensor, passes: bool | None, alias: Any = None) -> None:
        version = storage_of(tensor).current(tensor.dtype)
        old = self.mark_of(tensor, version)
        self.marks[tensor] = Mark(version, passes, alias or (old and old.alias))

    def note_view(self, source: torch.Tensor, results: list[torch.Tensor], detaches: bool) -> None:
        version = storage_of(source).version
        mark = version and self.mark_of(source, version)
        if detaches:
            # Before 2.10, one `detach` in a hook dispatches two.
            is_cut = self.is_models_own_call() and not (mark and mark.is_revived and is_in_hook())
            if not is_cut and source.requires_grad and not mark:
                mark = Mark(storage_of(source).current(source.dtype), True)
            elif is_cut and version and (mark or version.is_active):
                mark = Mark(version, False, mark and mark.alias)
        for result in results if mark else ():
            self.marks[result] = mark

    def note_detached(self, source: torch.Tensor, result: torch.Tensor) -> None:
        """A `detach` in a hook of a parallel plan does not cut."""
        if self.has_plan and not self.scopes and source.grad_fn is not None and is_in_hook():
            self.detached_by_plan[sites.here()] = None
            for tensor in filter(is_tracked, inner_tensors(result)):
                version = storage_of(tensor).current(tensor.dtype)
                self.marks[tensor] = Mark(version, None, is_revived=True)

    def is_models_own_call(self) -> bool:
        """Whether a `detach` or a `no_grad` cuts. A Function uses them for its own plumbing."""
        scope = self.function()
        if scope is None or scope.runner is None:
            return scope is None
        frame: Any = sys._getframe(1)
        while frame and frame.f_code is not scope.runner:
            if sites.owner_of(frame.f_code.co_filename) != sites.HIDDEN:
                # The Function's own `forward` must be further up, or it has returned.
                return any(each is scope.runner for each in codes_from(frame))
            frame = frame.f_back
        return False


def is_in_hook() -> bool:
    """Whether the innermost call of a module is running one of the job's hooks."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_back.f_code.co_filename != MODULE:
        frame = frame.f_back
    hook = frame.f_back and frame.f_back.f_locals.get("hook")
    return sites.definition(hook) is not None and sites.code_of(hook) is frame.f_code


def codes_from(frame: Any) -> Any:
    while frame:
        yield frame.f_code
        frame = frame.f_back
