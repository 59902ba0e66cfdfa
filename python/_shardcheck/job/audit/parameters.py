"""A tensor that the job trains: how it is laid out, and what its gradient should be."""

from __future__ import annotations

import copy
import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ... import torch_private
from ..sites import Site
from . import peers, sketch
from .layout import (
    Region,
    cut_dimension,
    full_tensor_of,
    is_dtensor,
    local_of,
    reduce_partial,
    region_of,
)
from .sketch import Sketch
from .tape import memory
from .tape.adjoints import Adjoint
from .tape.collectives import Collective


@dataclass
class Slices:
    """The layout of a parameter sharded by hand: a plain tensor, sliced from a larger one."""

    region: Region
    dim: int
    sizes: list[int]
    holders: list[int]


class Fragment(NamedTuple):
    """Consecutive elements of a flat partition or a master weight that become one weight."""

    name: str
    model: str | None
    shape: tuple[int, ...]
    # Their offset in the storage, their number, and their offset in the flattened weight.
    offset: int
    length: int
    first: int


@dataclass
class Accumulation:
    """What has happened to a gradient since it was last cleared."""

    # The first backward pass that `.grad` still contains.
    first_pass: int = 0
    # For each backward pass, the tape's gradient and its deviation under the job's rounding.
    expected: dict[int, tuple[Sketch, Sketch]] = field(default_factory=dict)
    # The passes that were cleared just before, and whether the job had read their gradient.
    discarded: list[int] = field(default_factory=list)
    was_discarded_read: bool = False
    # Where the forward copied the weight, if it used a copy from before the last step.
    stale_at: Site | None = None
    after_backward: dict[str, Any] | None = None
    gradient_version: int = 0
    clips: list[dict[str, Any]] = field(default_factory=list)
    is_unscaled: bool = False
    # Why a gradient that differs from the tape's may still be right.
    why_inconclusive: str | None = None


@dataclass(eq=False)
class Parameter:
    name: str
    tensor: torch.Tensor
    # The name of its model, if it has one.
    model: str | None = None
    slices: Slices | None = None
    # Set if this stands for only a part of `tensor`, which then has `fragments`.
    fragment: Fragment | None = None
    fragments: list[Parameter] = field(default_factory=list)
    # The `FSDPParam` that manages the parameter, if any.
    managed: Any = None
    # The ranks over which DDP replicates the parameter.
    sharers: list[int] | None = None
    # The gradient that FSDP was configured to give, as a multiple of the mean over ranks.
    asked_factor: float = 1.0
    # Where its local elements lie between steps.
    location: Any = None
    # Ranks with the same name and scope hold parts or copies of one tensor. `copies` sets these.
    scope: str | None = None
    parts: int = 1
    may_be_sharded: bool = False
    has_had_gradient: bool = False
    # Its gradient in a first step that was not judged, which shows if that was never cleared.
    skipped_gradient: dict[str, Any] | None = None
    gradient_storage: memory.Storage | None = None
    gradient: Accumulation = field(default_factory=Accumulation)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.fragment:
            return self.fragment.shape
        return self.slices.region.shape if self.slices else tuple(self.tensor.shape)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the forward sees. FSDP decides it during its first forward."""
        asked = self.managed and self.managed.mp_policy.param_dtype
        return getattr(self.managed, "param_dtype", asked) or self.tensor.dtype

    def members(self) -> list[Parameter]:
        """What is compared in its place. FSDP1 leaves some parameters empty on a rank."""
        return self.fragments or ([self] if is_dtensor(self.tensor) or self.tensor.numel() else [])

    def locate(self) -> memory.Storage | None:
        """Updates `location`, unless FSDP1 has put the gathered weights in the tensor's place."""
        local = memory.inner_tensors(self.tensor)[0]
        if memory.is_tracked(local):
            view = memory.view_of(local)
            is_gathered = any(isinstance(each.writer, Collective) for each in view.history())
            is_swapped = is_gathered or (self.location and self.location.dtype != view.dtype)
            if self.location is None or not is_swapped:
                self.location, view.version = view, None
                view.buffer.storage.is_gathered |= self.managed is not None
        storage: memory.Storage | None = self.location and self.location.buffer.storage
        return storage

    def divide(self, fragments: list[Fragment]) -> None:
        """Splits a flat tensor into the weights that its elements become."""
        location, found = self.location, []
        start, end = location.offset, location.offset + location.numel()
        inside = (f for f in fragments if start <= f.offset and f.offset + f.length <= end)
        for fragment in sorted(inside, key=lambda each: each.offset):
            if fragment.offset >= start:
                found += [*self.unnamed(start, fragment.offset), fragment]
                start = fragment.offset + fragment.length
        found += self.unnamed(start, end) if found else []
        known = {each.fragment: each for each in self.fragments}
        if location.is_contiguous() and found != list(known):
            first_pass = (self.fragments or [self])[0].gradient.first_pass
            self.fragments = [known.get(each) or self.part(each, first_pass) for each in found]

    def unnamed(self, start: int, end: int) -> list[Fragment]:
        """Elements that no module was seen to use, such as padding."""
        name = f"{self.name}[{start - self.location.offset}:{end - self.location.offset}]"
        return [Fragment(name, None, (end - start,), start, end - start, 0)] if start < end else []

    def part(self, fragment: Fragment, first_pass: int) -> Parameter:
        location = copy.copy(self.location)
        location.shape, location.stride, location.offset = (fragment.length,), (1,), fragment.offset
        size = location.dtype.itemsize
        location.start, location.end = (
            fragment.offset * size,
            (fragment.offset + fragment.length) * size,
        )
        return Parameter(
            fragment.name,
            self.tensor,
            fragment.model,
            fragment=fragment,
            location=location,
            gradient=Accumulation(first_pass),
        )

    def is_slice(self, tensor: torch.Tensor) -> bool:
        return bool(self.slices or self.fragment) and tensor.shape == self.tensor.shape

    def region(self, tensor: torch.Tensor) -> Region:
        """This rank's region of `tensor`: the parameter, its gradient or an optimizer state."""
        if self.fragment and self.is_slice(tensor):
            first, whole = self.fragment.first, Region.whole(self.fragment.shape)
            part = str(first) if self.fragment.length < math.prod(whole.shape) else ""
            return dataclasses.replace(whole, part=part, parts=self.parts, first=first)
        return self.slices.region if self.slices and self.is_slice(tensor) else region_of(tensor)

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's elements of the parameter, its gradient or an optimizer state."""
        local = local_of(reduce_partial(tensor))
        if self.fragment is None or not self.is_slice(tensor):
            return local
        start = self.fragment.offset - self.tensor.storage_offset()
        return local.reshape(-1)[start : start + self.fragment.length]

    def piece(self, tensor: torch.Tensor | None) -> dict[str, Any] | None:
        if tensor is None:
            return None
        tensor = reduce_partial(tensor)
        return sketch.piece(self.local(tensor), self.region(tensor))

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.slices and self.is_slice(tensor):
            slices = self.slices
            return peers.concatenate(local_of(tensor), slices.dim, slices.sizes, slices.holders)
        return full_tensor_of(tensor)

    def is_in_place(self) -> bool:
        """Whether the tensor is as the optimizer sees it, and not gathered by FSDP1."""
        local = memory.inner_tensors(self.tensor)[0]
        return self.location is None or memory.known_storage(local) is self.location.buffer.storage

    def before_backward(self, number: int) -> None:
        """Forgets earlier backward passes if the job has zeroed the gradient since."""
        state, gradient = self.gradient, self.tensor.grad
        if state.after_backward is None:
            return
        if gradient is not None:
            was_written = torch_private.version_counter(gradient) != state.gradient_version
            if not (was_written or state.after_backward["squares"]) or local_of(gradient).any():
                return
        was_read = self.gradient_storage is not None and self.gradient_storage.was_read
        self.gradient = Accumulation(number, discarded=[*state.discarded, *state.expected])
        self.gradient.was_discarded_read = was_read or state.was_discarded_read

    def note_backward(self) -> None:
        state, gradient = self.gradient, self.tensor.grad if self.is_in_place() else None
        state.after_backward = self.piece(gradient)
        self.has_had_gradient |= gradient is not None
        state.gradient_version = 0 if gradient is None else torch_private.version_counter(gradient)
        local = None if gradient is None else memory.inner_tensors(gradient)[0]
        if local is not None and memory.is_tracked(local):
            storage = self.gradient_storage = memory.storage_of(local)
            storage.is_gradient, storage.was_read = True, False
        if state.clips:
            state.clips, state.why_inconclusive = [], "it is clipped between backward passes"

    def expect(self, number: int, adjoint: Adjoint, stale_at: Site | None) -> None:
        state, region = self.gradient, self.region(self.tensor) if not self.fragment else None
        if self.fragment:
            region = dataclasses.replace(Region.whole(self.shape), first=self.fragment.first)
        precise, rounded = (sketch.sketch(each, region) for each in adjoint)
        total, deviation = state.expected.get(number, (sketch.zero(), sketch.zero()))
        deviation = sketch.add(deviation, sketch.add(rounded, precise, -1.0))
        state.expected[number] = sketch.add(total, precise), deviation
        state.stale_at = state.stale_at or (stale_at if any(precise) else None)

    def tape_gradient(self, rounding: float) -> dict[str, Any] | None:
        """This rank's term of the true gradient. `rounding` is that of one sum of gradients."""
        state = self.gradient
        passes = [each for number, each in state.expected.items() if number >= state.first_pass]
        if not passes:
            return None
        total, deviation = ([sum(values) for values in zip(*each)] for each in zip(*passes))
        return {
            "sketch": total,
            "deviations": [[float(f"{each:.3g}") for each in deviation]],
            "magnitude": math.sqrt(sum(sketch.norm(each) ** 2 for each, _ in passes)),
            "rounding": rounding,
        }


def find_slices(cut: list[tuple[Parameter, tuple[int, ...]]]) -> None:
    """Works out which slice of each hand-sharded parameter this rank holds. All ranks must call it.

    Ranks with equal values hold the same slice, and slices are assumed to follow rank order. Values
    can be equal by chance, as in a bias of zeros, so the groupings of other parameters are tried
    too.
    """
    facts = {p.name: (list(p.tensor.shape), sketch.sketch(local_of(p.tensor))[0]) for p, _ in cut}
    ranks = peers.exchange(facts)
    shared = [(p, whole) for p, whole in cut if all(p.name in each for each in ranks)]
    groupings = {p.name: grouping([each[p.name] for each in ranks]) for p, _ in shared}
    for parameter, whole in shared:
        dim = cut_dimension(parameter.tensor.shape, whole)
        assert dim is not None
        for slice_of in [groupings[parameter.name], *groupings.values(), list(range(len(ranks)))]:
            holders = [slice_of.index(sliced) for sliced in range(max(slice_of) + 1)]
            sizes = [ranks[holder][parameter.name][0][dim] for holder in holders]
            if sum(sizes) == whole[dim]:
                region = Region.slice_of(whole, dim, sizes, slice_of[peers.rank()])
                parameter.slices = Slices(region, dim, sizes, holders)
                break


def grouping(values: list[Any]) -> list[int]:
    """Gives equal values the same number, counting in order of first occurrence."""
    numbers: dict[str, int] = {}
    return [numbers.setdefault(repr(value), len(numbers)) for value in values]
