"""Chooses between the true derivative of a Function that computes and its own backward."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from .. import Unsupported, describe, nested, precision
from ..isolation import IsolationMode
from ..randomness import RandomState, preserved
from .adjoints import Adjoint, Adjoints, precise_dtype
from .entries import Entry, backward
from .memory import View, is_differentiable
from .schemas import tensors_in
from .taps import Change, agreement, fold

if TYPE_CHECKING:
    from .reverse import Reversal
    from .values import Values

# Ops that are flat on a whole range. A backward that ignores this is a known technique.
STEPS = {"round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside", "bernoulli", "relu"}
STEPS |= {"clamp", "clamp_min", "clamp_max", "maximum", "minimum", "hardtanh", "topk", "sort"}
# A backward that multiplies some element by more than this probably mixes the elements.
LARGEST_MULTIPLIER = 10


class Rerun:
    """Calls a Function again, on copies of its arguments."""

    def __init__(self, function: Any, given: Any, tensors: list[Any], inputs: list[View]) -> None:
        self.function, self.inputs = function, inputs
        views = dict(zip(map(id, tensors), inputs))
        self.positional = [views.get(id(each), each) for each in given[0]]
        self.keywords = {key: views.get(id(each), each) for key, each in given[1].items()}
        self.others = [*self.positional, *self.keywords.values()]
        generators = (each for each in self.others if isinstance(each, torch.Generator))
        self.generators = {each: each.get_state() for each in generators}
        self.random = RandomState(device := tensors[0].device)
        is_autocast = torch.is_autocast_enabled(device.type)
        self.autocast = device.type, torch.get_autocast_dtype(device.type), is_autocast

    @contextlib.contextmanager
    def keeping_attributes(self) -> Iterator[None]:
        """Undoes what the Function assigns to its class or to the objects that it is given."""
        owners = [self.function, *(each for each in self.others if hasattr(each, "__dict__"))]
        before = [(owner, dict(vars(owner))) for owner in owners]
        try:
            yield
        finally:
            for owner, attributes in before:
                for name, value in attributes.items():
                    if vars(owner).get(name) is not value:
                        setattr(owner, name, value)

    def gradients(self, values: Values, incoming: list[Any]) -> tuple[Any, dict[View, Any]]:
        """The folds of the results, and the gradients of the inputs."""
        leaves: dict[View, torch.Tensor] = {}

        def argument(value: Any) -> Any:
            if isinstance(value, torch.Generator):
                return torch.Generator(value.device).set_state(self.generators[value])
            if not isinstance(value, View):
                return nested.mapped(value, lambda tensor: tensor.detach().clone())
            if value.passes and value not in leaves:
                leaves[value] = values.of(value).detach().requires_grad_()
            return (leaves[value] if value.passes else values.of(value)).clone()

        isolation = IsolationMode(self.function.__name__, writes_only_its_own=True)
        with (
            preserved(self.random.device),
            self.keeping_attributes(),
            torch.enable_grad(),
            isolation,
        ):
            positional = [argument(each) for each in self.positional]
            keywords = {key: argument(each) for key, each in self.keywords.items()}
            self.random.restore()
            with torch.autocast(*self.autocast, cache_enabled=False):
                results = tensors_in(self.function.apply(*positional, **keywords))
            folds = [fold(each.detach()).nan_to_num() for each in results]
            copies = [each if each is None else each.clone() for each in incoming]
            return folds, dict(zip(leaves, backward(results, list(leaves.values()), copies)))


class Call(Entry):
    """A Function that computes. It runs before the entries inside it, which give the derivative."""

    def __init__(self, rerun: Rerun, change: Change, inner: list[Any], is_opaque: bool) -> None:
        super().__init__(rerun.inputs)
        self.rerun, self.change, self.inner, self.is_opaque = rerun, change, list(inner), is_opaque
        active = [each for each in inner if any(view.passes for view in each.operands)]
        is_discrete = any(
            not any(view and is_differentiable(view.dtype) for view in each.outputs)
            for each in active
        )
        # `x * 1.0` is another way to return the input.
        self.is_product = [each.name for each in active] == ["mul"]
        self.has_steps = is_discrete or any(each.name in STEPS for each in active)
        # For each output, its number in the autograd node.
        self.numbers: list[int | None] = []
        # The folds of the job's own gradients, of the outputs and of the inputs.
        self.observed: tuple[list[Any], list[Any]] | None = None
        # Whether `change` describes the backward, as one factor for each element.
        self.is_elementwise = False

    def observe(self, before: list[Any], after: list[Any]) -> None:
        incoming = [None if number is None else before[number] for number in self.numbers]
        first, second = ([t if t is None else fold(t) for t in each] for each in (incoming, after))
        self.observed = first, second
        given = [each for each in incoming if each is not None]
        passed = [each for view, each in zip(self.operands, after) if view.passes]
        is_pair = (
            len(given) == len(passed) == 1 and getattr(passed[0], "shape", 0) == given[0].shape
        )
        if is_pair and not self.is_opaque and (self.has_steps or self.is_product):
            self.change.observe(given[0], passed[0])
            factors = torch.as_tensor(
                self.change.multiplier if self.change.multiplier is not None else 1
            )
            is_bounded = factors.ndim == 0 or bool(factors.abs().max() <= LARGEST_MULTIPLIER)
            self.is_elementwise = is_bounded and not self.change.adds

    def reverse(self, reversal: Reversal) -> None:
        incoming = [view and reversal.adjoints.read(view) for view in self.outputs]
        name, lines, notes = self.change.name, self.change.lines, reversal.notes
        if not any(incoming):
            return
        if self.rerun.function in notes.communicating:
            if self.is_opaque:
                notes.gap = f"{name} communicates, and the tape cannot see its forward"
            return
        true = None
        if not self.is_opaque:
            with contextlib.suppress(Unsupported):
                true = reversal.through(self.inner, self.outputs, incoming)
        if true is None:
            return self.take_own(reversal, incoming, is_needed=True)
        difference = self.difference(incoming, true)
        if difference == 0:
            return
        if self.is_elementwise and (self.has_steps or self.returns_input(reversal.values)):
            self.take_observed(reversal)
        elif self.has_steps or self.lacks_a_path(true):
            self.take_own(reversal, incoming, is_needed=False)
        elif difference is not None:
            label = f"{name} is off by about {difference:.0%} from the derivative of its forward"
            notes.add_culprit(lines, label)

    def take_observed(self, reversal: Reversal) -> None:
        if self.change.slip is None:
            reversal.notes.add_intended(self.change.name, self.change.lines)
        source = next(view for view in self.operands if view.passes)
        for adjoint in filter(None, (v and reversal.adjoints.take(v) for v in self.outputs)):
            if reversal.wants(source, self):
                reversal.add(source, self.change.applied(adjoint, reversal))

    def difference(self, incoming: list[Any], true: Adjoints) -> float | None:
        """How far the job's backward was from the true derivative: 0 if rounding explains it.

        It is None if the job's incoming gradient was not the tape's, so that nothing can be said.
        """
        if self.observed is None:
            return None
        amplitude, scale = precision.amplitude(view.dtype for view in self.operands), 1.0
        for job, adjoint in zip(self.observed[0], incoming):
            found = None if job is None or not adjoint else agreement(job, *adjoint.map(fold))
            if found and not found.error <= 4 * found.noise + amplitude:
                return None
            scale = found.scale if found else scale
        worst = 0.0
        for job, view in zip(self.observed[1], self.operands):
            adjoint = true.read(view) if view.passes else None
            if view.passes and job is not None:
                precise, rounded = adjoint.map(fold) if adjoint else (0 * job, 0 * job)
                error, size = float((job / scale - precise).norm()), float(precise.norm())
                if error > 4 * float((rounded - precise).norm()) + 2 * amplitude * size:
                    worst = max(worst, error / (size or error))
        return worst

    def returns_input(self, values: Values) -> bool:
        [entry] = [each for each in self.inner if any(view.passes for view in each.operands)]
        source = next(view for view in self.operands if view.passes)
        return bool(torch.equal(entry.replay(values)[0], values.of(source)))

    def lacks_a_path(self, true: Adjoints) -> bool:
        """Whether the backward gave a gradient to an input that the results do not depend on."""
        given = zip(self.observed[1] if self.observed else (), self.operands)
        adjoints = [
            true.read(view) for job, view in given if view.passes and job is not None and job.any()
        ]
        return any(each is None or not each.precise.any() for each in adjoints)

    def take_own(self, reversal: Reversal, incoming: list[Any], is_needed: bool) -> None:
        """Uses the Function's backward. It `is_needed` if the true derivative is not known."""
        name, lines, notes = self.change.name, self.change.lines, reversal.notes
        amplitude = precision.amplitude(view.dtype for view in self.operands)
        perturbed = [
            each and precision.perturb(each.rounded.contiguous().clone(), amplitude / 2, 1, 0)
            for each in incoming
        ]
        try:
            results, first = self.rerun.gradients(
                reversal.values, [a and a.precise for a in incoming]
            )
            again, second = self.rerun.gradients(reversal.values, perturbed)
            if not all((a - b).norm() <= amplitude * a.norm() for a, b in zip(results, again)):
                raise Unsupported("it gives other results each time")
        except Exception as error:
            reason = f"{name} may not be a derivative, and {describe(error, 'calling it again')}"
            notes.doubt, notes.gap = reason, reason if is_needed else notes.gap
            return
        (notes.add_opaque if is_needed else notes.add_intended)(name, lines)
        for view in filter(None, self.outputs):
            reversal.adjoints.take(view)
        for view, gradient in first.items():
            if gradient is not None and reversal.wants(view, self):
                reversal.add(view, Adjoint(gradient.to(precise_dtype(view.dtype)), second[view]))
