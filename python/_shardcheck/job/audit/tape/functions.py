"""Follows the job's `autograd.Function`s.

The tape records the ops inside one, and so has its true derivative. That is the only reading of a
Function that communicates, or that is PyTorch's own. The backward of any other may be untrue on
purpose, as those of a straight-through estimator and of gradient reversal are. Such a backward is
taken as it is, and the report says so. So is that of a kernel whose ops the tape cannot see.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Callable

import torch

from .. import Unsupported, describe, nested, precision
from ..isolation import IsolationMode
from ..layout import local_of
from ..randomness import RandomState, preserved
from . import sites
from .adjoints import Adjoint, Adjoints, precise_dtype
from .collectives import Collective, Transfer
from .cuts import Scope
from .entries import Entry, Op, backward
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
from .schemas import tensors_in
from .taps import Change, fold

if TYPE_CHECKING:
    from .mode import Tape
    from .reverse import Reversal
    from .values import Values

# Ops that are flat on a whole range. A backward that ignores this is a known technique.
STEPS = {"round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside", "bernoulli", "relu"}
STEPS |= {"clamp", "clamp_min", "clamp_max", "maximum", "minimum", "hardtanh", "topk", "sort"}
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
            self.add_call(tensors_in(result), is_opaque)
        elif node is not None:
            self.add_pass_through(node, outers, outputs)

    def returns_input(self, outputs: list[torch.Tensor]) -> bool:
        inputs = {view.buffer.storage for view in self.inputs}
        return all(storage_of(each) in inputs for each in outputs)

    def add_call(self, results: list[torch.Tensor], is_opaque: bool) -> None:
        if self.rerun is None:
            return
        call = Call(self, self.rerun, is_opaque)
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
        watch_backward(self.tape, node, observed)


def watch_backward(tape: Tape, node: Any, observed: list[tuple[PassThrough, int, int]]) -> None:
    incoming: list[Any] = []

    def before(gradients: Any) -> None:
        with tape.observing():
            # The backward may change its argument in place.
            incoming[:] = [each if each is None else local_of(each).clone() for each in gradients]

    def after(gradients: Any, _: Any) -> None:
        with tape.observing():
            local: list[Any] = [each if each is None else local_of(each) for each in gradients]
            for entry, at, number in observed:
                if incoming[number] is not None and entry.operands[0].passes:
                    entry.change.observe(incoming[number], local[at])
                entry.attached = {
                    view: local[at].clone()
                    for at, view in entry.others.items()
                    if view.passes and local[at] is not None and local[at].shape == view.shape
                }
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


class Rerun:
    """Calls a Function again, on copies of its arguments."""

    def __init__(self, function: Any, given: Any, tensors: list[Any], inputs: list[View]) -> None:
        self.function, self.inputs = function, inputs
        views = dict(zip(map(id, tensors), inputs))
        self.positional = [views.get(id(each), each) for each in given[0]]
        self.keywords = {key: views.get(id(each), each) for key, each in given[1].items()}
        self.random = RandomState(device := tensors[0].device)
        is_autocast = torch.is_autocast_enabled(device.type)
        self.autocast = device.type, torch.get_autocast_dtype(device.type), is_autocast

    def gradients(self, values: Values, incoming: list[Any]) -> dict[View, Any]:
        leaves: dict[View, torch.Tensor] = {}

        def argument(value: Any) -> Any:
            if not isinstance(value, View):
                return nested.mapped(value, lambda tensor: tensor.detach().clone())
            if value.passes and value not in leaves:
                leaves[value] = values.of(value).detach().requires_grad_()
            return (leaves[value] if value.passes else values.of(value)).clone()

        isolation = IsolationMode(self.function.__name__, writes_only_its_own=True)
        with preserved(self.random.device), torch.enable_grad(), isolation:
            positional = [argument(each) for each in self.positional]
            keywords = {key: argument(each) for key, each in self.keywords.items()}
            self.random.restore()
            with torch.autocast(*self.autocast, cache_enabled=False):
                results = tensors_in(self.function.apply(*positional, **keywords))
            copies = [each if each is None else each.clone() for each in incoming]
            return dict(zip(leaves, backward(results, list(leaves.values()), copies)))


class Call(Entry):
    """A Function that computes. It chooses between the true derivative and its own backward."""

    def __init__(self, application: Application, rerun: Rerun, is_opaque: bool) -> None:
        super().__init__(application.inputs)
        self.rerun, self.is_opaque, self.segment = rerun, is_opaque, application.recorder.segment
        self.name, self.lines = application.name, application.lines()
        self.inner = list(application.scope.entries)

    def reverse(self, reversal: Reversal) -> None:
        incoming = [view and reversal.adjoints.read(view) for view in self.outputs]
        if not any(incoming):
            return
        try:
            if self.rerun.function in reversal.notes.communicating:
                raise Unsupported(f"{self.name} communicates")
            own = self.own(reversal, incoming)
        except Exception as error:
            if self.is_opaque:
                reason = describe(error, "calling it again")
                reversal.notes.gap = f"the tape cannot see the kernel of {self.name}, and {reason}"
            return
        true = None
        if not self.is_opaque:
            with contextlib.suppress(Unsupported):
                true = reversal.through(self.inner, self.outputs, incoming)
        if true is None:
            reversal.notes.add_opaque(self.name, self.lines)
            self.take_over(reversal, own, own)
        elif (difference := self.difference(own, true)) is None:
            self.take_over(reversal, true, own)
        elif self.is_untrue_on_purpose(reversal.values, own, true):
            reversal.notes.add_intended(self.name, self.lines)
            self.take_over(reversal, own, own)
        else:
            label = f"{self.name} is off by {difference:.1%} from the derivative of its forward"
            reversal.notes.add_culprit(self.lines, label)

    def own(self, reversal: Reversal, incoming: list[Any]) -> Adjoints:
        amplitude = precision.amplitude(view.dtype for view in self.operands)
        perturbed = [
            each and precision.perturb(each.rounded.contiguous().clone(), amplitude / 2, 1, 0)
            for each in incoming
        ]
        first = self.rerun.gradients(reversal.values, [each and each.precise for each in incoming])
        second, adjoints = self.rerun.gradients(reversal.values, perturbed), Adjoints()
        for view, gradient in first.items():
            if gradient is not None:
                adjoints.add(view, Adjoint(gradient.to(precise_dtype(view.dtype)), second[view]))
        return adjoints

    def pairs(self, own: Adjoints, true: Adjoints) -> list[tuple[Any, Any]]:
        return [(own.read(view), true.read(view)) for view in self.operands if view.passes]

    def difference(self, own: Adjoints, true: Adjoints) -> float | None:
        """The largest relative difference between the two readings, unless rounding explains it."""
        amplitude, found = precision.amplitude(view.dtype for view in self.operands), []
        for pair in self.pairs(own, true):
            first, second = (each.precise if each else torch.zeros(()) for each in pair)
            noise = sum(float((each.precise - each.rounded).norm()) for each in pair if each)
            size, distance = float(second.norm()), float((first - second).norm())
            if distance > 2 * noise + amplitude * size:
                found.append(distance / (size or distance))
        return max(found, default=None)

    def is_untrue_on_purpose(self, values: Values, own: Adjoints, true: Adjoints) -> bool:
        active = [each for each in self.inner if any(view.passes for view in each.operands)]
        for entry in active:
            is_discrete = not any(view and is_differentiable(view.dtype) for view in entry.outputs)
            if is_discrete or entry.name in STEPS:
                return True
        pairs = self.pairs(own, true)
        if any(a is not None and (b is None or not b.precise.any()) for a, b in pairs):
            return True
        # `x * 1.0` is another way to return the input.
        if len(pairs) != 1 or not all(pairs[0]) or [each.name for each in active] != ["mul"]:
            return False
        change, source = Change(self.name, self.lines), next(v for v in self.operands if v.passes)
        change.observe(pairs[0][1].precise.to(source.dtype), pairs[0][0].precise.to(source.dtype))
        return change.slip is None and torch.equal(active[0].replay(values)[0], values.of(source))

    def take_over(self, reversal: Reversal, precise: Adjoints, rounded: Adjoints) -> None:
        for view in filter(None, self.outputs):
            reversal.adjoints.take(view)
        for view in self.operands:
            first = precise.take(view) if reversal.wants(view, self) else None
            second = first if rounded is precise else rounded.take(view)
            if first is not None:
                reversal.add(view, Adjoint(first.precise, (second or first).rounded))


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
