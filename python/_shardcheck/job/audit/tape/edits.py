"""Follows what the job does to its gradients between the backward and the step."""

from __future__ import annotations

import collections
import math
from typing import Any, Callable

import torch

from .... import torch_private
from ... import sites
from .memory import byte_range, is_tracked, known_storage, storage_of
from .schemas import Schema, tensors_in

SCALINGS = {"mul": 1, "foreach_mul": 1, "div": -1, "foreach_div": -1}
ORDERED_NORMS = {"linalg_vector_norm", "norm", "foreach_norm"}
NORMS = {*ORDERED_NORMS, "sum", "dot", "vdot"}
# Norms that are not Euclidean are made with these.
OTHER_NORMS = {"abs", "max", "amax", "foreach_max"}
CLEARING = {"zero_", "foreach_zero_"}
FINITENESS = {"isnan", "isinf", "isfinite"}
MOST_LINES, MOST_SCALARS = 24, 12


class Edits:
    def __init__(self) -> None:
        # The number of backward passes that have begun.
        self.passes = 0
        # The lines that changed gradients or sent them, each with a rank for its suspicion.
        self.lines: dict[sites.Line, tuple[int, str]] = {}
        # The classes of the Functions whose backward communicates, with the lines that do.
        self.communicating: dict[type, dict[sites.Line, str]] = {}
        self.collectives = 0
        # The machine epsilon of the narrowest dtype in which gradients were sent.
        self.sent_epsilon = 0.0
        # The last backward whose gradients the job found not to be finite.
        self.overflowed = -1
        # Whether the forward has an input that requires a gradient, as in adversarial training.
        self.differentiates_inputs = False
        # Called with a gradient and a limit, before the job clamps the one to the other.
        self.before_clamp: Callable[[torch.Tensor, float], None] = lambda *_: None
        self.start_pass()

    def start_pass(self) -> None:
        self.has_norm = self.has_other_norm = False
        # The last numbers that were computed before the gradients were clipped by hand.
        self.scalars: collections.deque[torch.Tensor] = collections.deque(maxlen=MOST_SCALARS)
        self.clip_site: sites.Site | None = None

    def start_step(self) -> None:
        self.lines = {}

    def note_line(self, site: sites.Site, rank: int, label: str) -> None:
        for line in site.lines():
            if len(self.lines) < MOST_LINES and self.lines.get(line, (math.inf,))[0] > rank:
                self.lines[line] = rank, label

    def note_collective(self, name: str, tensors: list[torch.Tensor], is_forward: bool) -> None:
        self.collectives += 1
        if not (self.passes and tensors[0].is_floating_point()):
            return
        name = name.replace("allreduce", "all_reduce").replace("allgather", "all_gather")
        site = sites.here(ends_at=torch_private.RUN_BACKWARD)
        is_large = tensors[0].numel() > 1
        if is_large:
            self.sent_epsilon = max(self.sent_epsilon, torch.finfo(tensors[0].dtype).eps)
        else:
            # A rank that holds only copies adds nothing to the norm, and just receives it.
            self.has_norm = True
            self.note_scalars(tensors[:1])
        function = getattr(torch_private.current_autograd_node(), torch_private.FORWARD_CLASS, None)
        if function is not None:
            lines = self.communicating.setdefault(function, {})
            lines.update(dict.fromkeys(site.lines()[:1], name))
        elif is_large:
            storage = known_storage(tensors[0])
            is_direct = not is_forward or (storage is not None and storage.is_gradient)
            self.note_line(site, 0 if is_direct else 2, f"`{name}` is called here")

    def note_scalars(self, results: list[torch.Tensor]) -> None:
        if self.clip_site is None:
            self.scalars.extend(t for t in results if t.numel() == 1 and t.is_floating_point())

    def before_op(self, schema: Schema, given: Any) -> None:
        if schema.name == "clamp_" and len(given) == 3 and isinstance(given[2], (int, float)):
            storage = known_storage(given[0])
            if storage and storage.is_gradient and given[1] == -given[2]:
                self.before_clamp(given[0], float(given[2]))

    def note_op(self, schema: Schema, given: Any, tensors: Any, targets: Any, result: Any) -> None:
        if not (self.passes and tensors):
            return
        name, is_large = schema.name, tensors[0].numel() > 1
        gradients = [each for each in map(known_storage, tensors) if each and each.is_gradient]
        if name not in CLEARING:
            for storage in gradients:
                storage.was_read = True
            if any(known_storage(each) in gradients for each in targets):
                self.note_line(sites.here(), 1, f"`{name}` changes a gradient here")
        if name in FINITENESS and is_large:
            if bool((~result if name == "isfinite" else result).any()):
                self.overflowed = self.passes - 1
        elif name == "local_scalar_dense":
            if isinstance(result, float) and not math.isfinite(result):
                self.overflowed = self.passes - 1
        elif name.rstrip("_") in SCALINGS and self.has_norm and (is_large or targets or gradients):
            is_gradient = is_large or bool(gradients)
            results = targets or tensors_in(result)
            self.note_scaling(SCALINGS[name.rstrip("_")], given, results, is_gradient)
        elif tensors[0].is_floating_point():
            self.has_norm |= is_large and (name in NORMS or name in OTHER_NORMS)
            order = given[1] if name in ORDERED_NORMS and len(given) > 1 else 2
            self.has_other_norm |= is_large and (name in OTHER_NORMS or order not in (2, None))
            if not targets or name in ("sqrt_", "pow_"):
                self.note_scalars([t.clone() for t in tensors_in(result) if t.numel() == 1])

    def note_scaling(self, power: int, given: Any, results: list[Any], is_gradient: bool) -> None:
        """Notes a multiplication that may be a clip, because it does not divide by a count."""
        other = given[1]
        if isinstance(other, list) or (torch.is_tensor(other) and other.numel() != 1):
            return
        factor = float(other) ** power if float(other) else 0.0
        is_exact = not torch.is_tensor(other) or other.itemsize >= 4
        is_clip = 0 < factor < 1 and not (is_exact and is_whole(1 / factor))
        if is_clip and is_gradient and self.clip_site is None:
            self.clip_site = sites.here()
        for source, target in zip(tensors_in(given[0]), results):
            if target is not source:
                self.note_copy(source, target)
            if is_clip and is_tracked(target):
                storage_of(target).scalings.append((self.passes, *byte_range(target), factor))

    def note_copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        if self.clip_site is not None and (factor := self.clip_factor(source)) != 1:
            storage_of(target).scalings.append((self.passes, *byte_range(target), factor))

    def clip_factor(self, gradient: torch.Tensor) -> float:
        """The factor by which the job has clipped a gradient by hand since the last backward."""
        storage, (start, end) = known_storage(gradient), byte_range(gradient)
        return math.prod(
            factor
            for passes, low, high, factor in (storage.scalings if storage else ())
            if passes == self.passes and low <= start and end <= high
        )


def is_whole(number: float) -> bool:
    """Whether it is a count or a loss scale. A large number may be near a whole one by chance."""
    is_near = abs(number - round(number)) <= 2e-7 * number
    return is_near and (number <= 4096 or math.log2(round(number)).is_integer())
