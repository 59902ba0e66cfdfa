"""Entries that see the complete adjoint of one tensor: probes at modules, and the job's hooks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from ... import sites
from ..layout import is_dtensor, local_of
from .adjoints import Adjoint
from .collectives import meet
from .entries import Entry
from .memory import View

if TYPE_CHECKING:
    from .reverse import Reversal

# A prime, so that a fold mixes the rows and the columns of a matrix.
FOLD = 31
# A factor on a gradient that is this near to 1 has no purpose, and is taken for a mistake.
SLIPS = 0.8, 1.25
# An adjoint is replaced by the job's gradient if they differ by at most this many times the noise.
MARGIN = 3


def fold(tensor: torch.Tensor) -> torch.Tensor:
    """A few sums of a tensor's elements. It is linear like a sketch, and much cheaper."""
    flat = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    flat, dtype = flat.reshape(-1), torch.promote_types(flat.dtype, torch.float32)
    rest = len(flat) % FOLD
    sums = flat[rest:].view(-1, FOLD).sum(0, dtype=dtype)
    sums[:rest] += flat[:rest]
    return sums


class Agreement(NamedTuple):
    """How the job's gradient compares with the tape's. The last two are shares of its norm."""

    scale: float
    error: float
    noise: float


def agreement(job: torch.Tensor, precise: torch.Tensor, rounded: torch.Tensor) -> Agreement | None:
    job, precise, rounded = (each.flatten().to(precise.dtype) for each in (job, precise, rounded))
    squares, size = float(precise @ precise), float(job.norm())
    if not squares:
        return Agreement(1.0, 1.0, 0.0) if size else None
    scale = float(job @ precise) / squares
    error = float((job - scale * precise).norm()) / size if size else 1.0
    return Agreement(scale, error, float((rounded - precise).norm()) / squares**0.5)


class Tap(Entry):
    """It runs just before the entry that wrote its tensor."""

    def __init__(self, view: View) -> None:
        super().__init__([])
        self.view, self.order = view, self.number
        self.number, self.segment = view.version.number + 0.5, view.version.segment
        view.version.taps.append(self)
        # A version refers to its taps, so they must not refer back.
        view.version = None


class Probe(Tap):
    """Compares the job's gradient of a module's output with the tape's, to locate a fault.

    At the boundary of a block in 16 bits, the reverse pass then goes on from the job's gradient if
    that is right. Otherwise rounding would add up over all the layers.
    """

    def __init__(self, view: View, tensor: torch.Tensor, module: str, restarts: bool) -> None:
        super().__init__(view)
        self.number -= 0.25
        self.module, self.restarts, self.site = module, restarts, sites.here()
        self.value = fold(local_of(tensor))
        self.shards = shards_of(tensor)
        self.job_fold: Any = None
        self.job: Any = None

    def receive(self, gradient: torch.Tensor) -> None:
        if shards_of(gradient) != self.shards or gradient.layout is not torch.strided:
            return
        local = local_of(gradient)
        if tuple(local.shape) == self.view.shape:
            self.job_fold = fold(local) + (0 if self.job_fold is None else self.job_fold)
            if self.restarts:
                local = local.to("cpu", copy=True)
                self.job = local if self.job is None else self.job + local

    def reverse(self, reversal: Reversal) -> None:
        adjoint = reversal.adjoints.read(self.view)
        if adjoint is not None and self.job_fold is not None:
            folds = [self.value, self.job_fold, *map(fold, adjoint)]
            reversal.activations.append((self, torch.stack([each.double() for each in folds])))
        if self.restarts:
            self.restart(reversal, adjoint)
        self.job = self.job_fold = None

    def restart(self, reversal: Reversal, adjoint: Adjoint | None) -> None:
        is_ready = adjoint is not None and self.job is not None
        group = reversal.copies_of(self.value if is_ready else None)
        if adjoint is None or not is_ready:
            return
        job, precise, rounded = self.job.to(adjoint.precise), adjoint.precise, adjoint.rounded
        if group is not None:
            # Each copy of an activation holds a part of its adjoint.
            mean = torch.stack([job, precise, rounded.to(job.dtype)])
            dist.all_reduce(mean, group=group)
            job, precise, rounded = mean / group.size()
        found = agreement(job, precise, rounded)
        epsilon = torch.finfo(self.view.dtype).eps
        if found and found.scale > 0 and found.error <= MARGIN * max(found.noise, epsilon / 4):
            # Only the direction is taken over. A wrong factor stays visible in earlier layers.
            job /= found.scale
            stretch = (rounded * precise).sum() / precise.square().sum()
            changes = Adjoint(job - precise, job * stretch - rounded)
            for flat, change in zip(adjoint, changes):
                flat.copy_(flat + change)


def shards_of(tensor: torch.Tensor) -> list[Any]:
    return [getattr(each, "dim", None) for each in tensor.placements] if is_dtensor(tensor) else []


def copies_in(groups: list[Any], value: torch.Tensor | None) -> Any:
    """The largest of these groups whose ranks all have this value, or None. All must call it."""
    message, found = None if value is None else value.nan_to_num().tolist(), None
    for group in groups:
        answers = meet(group, "copies", message)
        if message is not None and all(each == message for each in answers):
            found = group if found is None or group.size() > found.size() else found
    return found


class Change:
    """What a hook, or a Function that returns its input, did to a gradient."""

    def __init__(self, name: str, lines: list[sites.Line]) -> None:
        self.name, self.lines = name, lines
        # A number or a tensor, by which the tape multiplies its adjoint too.
        self.multiplier: Any = None
        # The factor, if it is one of `SLIPS`.
        self.slip: float | None = None
        self.adds = False

    def observe(self, before: torch.Tensor, after: torch.Tensor | None) -> None:
        self.multiplier = self.slip = None
        if after is None:
            self.multiplier = 0.0
        elif before.shape == after.shape and not torch.equal(before, after):
            epsilon = torch.finfo(before.dtype).eps
            before, after = before.float(), after.float()
            found = agreement(after, before, before)
            if found is None or not found.error > 2 * epsilon + 1e-6:
                factor = found.scale if found else 0.0
                is_slip = SLIPS[0] < factor < SLIPS[1]
                self.slip, self.multiplier = (factor, None) if is_slip else (None, factor)
            else:
                self.adds = bool(((before == 0) & (after != 0)).any())
                self.multiplier = (after / before).nan_to_num(0, 0, 0)

    def applied(self, adjoint: Adjoint, reversal: Reversal) -> Adjoint:
        if self.slip is not None:
            label = f"{self.name} multiplies the gradient by {self.slip:.3g}"
            reversal.notes.add_culprit(self.lines, label)
        if self.multiplier is None:
            return adjoint
        if self.adds:
            reversal.notes.doubt = f"{self.name} adds to a gradient"
        reversal.notes.add_intended(self.name, self.lines)
        return adjoint.map(lambda each: (each * self.multiplier).to(each.dtype))


class Hook(Tap):
    """A gradient hook of the job's that runs no collective. Its change is taken as intended."""

    def __init__(self, view: View, change: Change, is_on_output: bool = False) -> None:
        super().__init__(view)
        self.change, self.is_on_output = change, is_on_output

    def reverse(self, reversal: Reversal) -> None:
        adjoint = reversal.adjoints.take(self.view)
        factor = self.change.multiplier
        if adjoint is not None and self.is_on_output and isinstance(factor, float) and factor > 0:
            # A factor on a model's output scales the loss. DeepSpeed averages micro-batches so.
            if self.view.numel() > 1:
                reversal.output_factor = factor, self.change.lines
            reversal.adjoints.add(self.view, adjoint.map(lambda each: each * factor))
        elif adjoint is not None:
            reversal.adjoints.add(self.view, self.change.applied(adjoint, reversal))
