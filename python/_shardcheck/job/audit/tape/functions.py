"""Follows the job's `autograd.Function`s.

The tape records the ops inside one, and so has its true derivative. That is the only reading of a
Function that communicates, or that is PyTorch's own. The backward of any other may be untrue on
purpose, as those of a straight-through estimator and of gradient reversal are. Such a backward is
taken as it is, and the report says so. So is that of a kernel whose ops the tape cannot see.

The job's own backward is observed where that is enough. Calling the Function again is the last
resort, since it may have effects.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable

import torch

from ... import sites
from ..layout import local_of
from .collectives import Collective, Transfer
from .cuts import Scope
from .entries import Entry, Op
from .memory import (
    COMPUTED,
    Buffer,
    Version,
    View,
    inner_tensors,
    is_differentiable,
    is_tracked,
    is_wrapper,
    numbers,
    storage_of,
    view_of,
)
from .readings import Call, Rerun
from .schemas import tensors_in
from .taps import Change, fold

if TYPE_CHECKING:
    from .mode import Tape
    from .reverse import Reversal
    from .values import Values

# The class that `torch.compile` makes of the job's Function.
COMPILED = "ApplyTemplate"


class Application:
    """One call of a Function, from just before its forward to just after it."""

    def __init__(self, tape: Tape, function: Any, arguments: Any, keywords: Any) -> None:
        self.tape, self.recorder, self.function = tape, tape.recorder, function
        self.name = f"`{function.__name__}.backward`"
        self.tensors = [each for each in [*arguments, *keywords.values()] if torch.is_tensor(each)]
        runs_code = any(callable(a) and not isinstance(a, type) for a in arguments)
        runner = sites.code_of(function.forward) if runs_code else None
        self.scope = Scope(True, is_function=True, runner=runner)
        self.start, self.site = next(numbers), sites.here()
        self.definition = sites.definition(function.backward)
        is_foreign = sites.definition(function.forward) or function.__name__ == COMPILED
        self.is_open = bool(is_foreign) and not runs_code
        self.was_batch_norm = self.recorder.is_in_batch_norm
        self.recorder.is_in_batch_norm |= function.__name__ == "SyncBatchNorm"
        self.inputs = self.recorder.cuts.enter(self.scope, self.tensors)
        self.is_open &= len(self.inputs) == len(self.tensors)
        self.rerun = None
        if self.is_open and not any(map(is_wrapper, self.tensors)) and self.passes():
            for view in self.inputs:
                self.recorder.need_value(view)
            self.rerun = Rerun(function, (arguments, keywords), self.tensors, self.inputs)

    def passes(self) -> bool:
        return any(view.passes for view in self.inputs)

    def lines(self) -> list[sites.Line]:
        return [self.definition] if self.definition else self.site.lines()

    def leave(self) -> None:
        self.recorder.cuts.leave()
        self.recorder.is_in_batch_norm = self.was_batch_norm

    def finish(self, result: Any) -> None:
        outers = [each for each in tensors_in(result) if is_differentiable(each.dtype)]
        outputs = [t for each in outers for t in inner_tensors(each) if is_tracked(t)]
        self.tape.notes.add_function(self.start, self.function, self.site)
        node = next((each.grad_fn for each in outers if each.grad_fn is not None), None)
        if node is None and not self.recorder.cuts.scopes:
            for version in filter(None, (storage_of(each).version for each in outputs)):
                if version.is_active and version.number > self.start:
                    version.is_revived = True
                    self.tape.notes.add_cut(self.site, f"`{self.function.__name__}`")
        entries = self.scope.entries
        if not (self.is_open and self.passes() and len(outputs) == len(outers)):
            return
        if any(isinstance(each, (Collective, Transfer)) for each in entries):
            return
        versions = [view_of(each).version for each in outputs]
        is_opaque = self.scope.is_opaque or any(each.blank == "empty" for each in versions)
        is_opaque |= any(each.number == 0 for each in versions) and not self.returns_input(outputs)
        if is_opaque or any(isinstance(each, Op) for each in entries):
            self.add_call(node, tensors_in(result), is_opaque)
        elif node is not None:
            self.add_pass_through(node, outers, outputs)

    def returns_input(self, outputs: list[torch.Tensor]) -> bool:
        inputs = {view.buffer.storage for view in self.inputs}
        return all(storage_of(each) in inputs for each in outputs)

    def add_call(self, node: Any, results: list[torch.Tensor], is_opaque: bool) -> None:
        if self.rerun is None:
            return
        call = Call(self.rerun, Change(self.name, self.lines()), self.scope.entries, is_opaque)
        call.segment = self.recorder.segment
        for tensor in results:
            if not (is_tracked(tensor) and is_differentiable(tensor.dtype)):
                call.outputs.append(None)
                continue
            storage = storage_of(tensor)
            version = storage.current(tensor.dtype)
            if is_opaque:
                version = storage.version = Version(version.buffer, version)
                version.moves, version.is_active, version.number = COMPUTED, True, next(numbers)
            version.taps.append(call)
            call.outputs.append(View(tensor, version.buffer))
        call.number = next(numbers)
        if node is not None:
            call.numbers = [each.output_nr if each.grad_fn is node else None for each in results]
            watch_backward(self.tape, node, call.observe)

    def add_pass_through(self, node: Any, outers: list[Any], outputs: list[torch.Tensor]) -> None:
        unpaired, entries = dict(enumerate(self.inputs)), []
        for outer, tensor in zip(outers, outputs):
            alike = [at for at, view in unpaired.items() if view.shape == tuple(tensor.shape)]
            if not alike:
                return
            at = min(alike, key=lambda at: unpaired[at].buffer.storage is not storage_of(tensor))
            entries.append((at, unpaired.pop(at), outer, tensor))
        observed: list[tuple[PassThrough, int, int]] = []
        for at, given, outer, tensor in entries:
            if outer.grad_fn is not node:
                continue
            source = self.recorder.cuts.operand(tensor, True)
            source.passes, source.is_leaf = given.passes, given.is_leaf
            self.recorder.need_value(source)
            entry = PassThrough(self, source, {} if observed else unpaired)
            self.recorder.add(entry)
            version = Version(Buffer(source.buffer.storage, tensor.dtype))
            version.writer, version.number, version.segment = (
                entry,
                int(entry.number),
                entry.segment,
            )
            version.moves, version.is_active, version.is_replayable = COMPUTED, True, True
            entry.outputs.append(View(tensor, version.buffer))
            self.recorder.cuts.set_mark(tensor, None, alias=version)
            observed.append((entry, at, outer.output_nr))
        watch_backward(self.tape, node, functools.partial(observe_passing, observed))


def observe_passing(observed: list[tuple[PassThrough, int, int]], before: Any, after: Any) -> None:
    for entry, at, number in observed:
        if before[number] is not None and entry.operands[0].passes:
            entry.change.observe(before[number], after[at])
        entry.attached = {
            view: after[at].clone()
            for at, view in entry.others.items()
            if view.passes and after[at] is not None and after[at].shape == view.shape
        }


def watch_backward(tape: Tape, node: Any, observe: Callable[[Any, Any], None]) -> None:
    """Calls `observe` with the gradients of the node's outputs and with those of its inputs."""
    incoming: list[Any] = []

    def before(gradients: Any) -> None:
        if tape.is_on and tape.is_in_backward:
            with tape.observing():
                # The backward may change its argument in place.
                incoming[:] = [None if t is None else local_of(t).clone() for t in gradients]

    def after(gradients: Any, _: Any) -> None:
        if incoming:
            with tape.observing():
                observe(incoming, [None if t is None else local_of(t) for t in gradients])
            incoming.clear()

    node.register_prehook(before)
    node.register_hook(after)


class PassThrough(Entry):
    """A Function that returns its input. Its backward is observed, and never called again.

    Its result gets a buffer of its own, since other code may read the input directly.
    """

    def __init__(self, application: Application, source: View, others: dict[int, View]) -> None:
        super().__init__([source, *others.values()])
        self.function, self.others = application.function, others
        self.change = Change(application.name, application.lines())
        # The gradients that the backward gave to inputs that the result does not depend on, as it
        # does to attach an auxiliary loss.
        self.attached: dict[View, torch.Tensor] = {}

    def sources(self) -> list[View]:
        return self.operands[:1]

    def replay(self, values: Values) -> list[Any]:
        return [values.of(self.operands[0])]

    def reverse(self, reversal: Reversal) -> None:
        adjoint, source = reversal.adjoints.take(self.outputs[0]), self.operands[0]
        is_own = self.function not in reversal.notes.communicating
        if adjoint is not None and reversal.wants(source, self):
            reversal.add(source, self.change.applied(adjoint, reversal) if is_own else adjoint)
        for view, gradient in self.attached.items() if is_own else ():
            reversal.notes.add_intended(self.change.name, self.change.lines)
            reversal.add_given(view, gradient, fold(gradient))
        self.attached = {}


def apply(tape: Tape, run: Callable[[], Any], function: Any, arguments: Any, keywords: Any) -> Any:
    application = tape.safely(Application, tape, function, arguments, keywords)
    if application is None:
        return run()
    try:
        result = run()
    finally:
        application.leave()
    tape.safely(application.finish, result)
    return result
