"""Runs a recorded forward on the twin: once as it was, and then with perturbed weights.

The twin has the weights of only one block at a time, besides those outside the blocks. After each
block it goes on from the job's own output, so that rounding does not add up.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import itertools
import math
import warnings
from typing import Any

import torch

from ... import torch_private
from . import Unsupported, describe, nested, peers, pipeline, precision, sketch
from .calls import Output, RecordedForward, floats, measured
from .isolation import IsolationMode, unobserved
from .layout import Region, chunk_sizes, cut_dimension, full_tensor_of, is_dtensor, reduce_partial
from .models import Model, Slot
from .randomness import RandomState, preserved, replaying_masks
from .twin import Twin

# Models with fewer elements get more perturbed runs: each is cheap, and one alone says little.
SMALL_MODEL = 1 << 22
# An output that is further than this from the twin's may rightly be a part of a sum.
SAME_TENSOR = 0.25
replays = itertools.count()


def run(model: Model, has_loss: bool) -> list[dict[str, Any]]:
    """The records of the model's calls, or none if `model.no_twin` is set. All must call it."""
    topic, records, failure = f"twin/{next(replays)}", [], None
    try:
        with preserved(model.device), warnings.catch_warnings():
            # Checkpoints warn when nothing requires a gradient.
            warnings.simplefilter("ignore")
            for _, call in sorted(model.reached.items()):
                records.append(Replay(model, call, topic).run(has_loss))
    except peers.Released:
        raise
    except Exception as error:
        failure = describe(error, "the twin")
        peers.abandon(topic, failure)
    model.no_twin = next(filter(None, peers.exchange(failure)), None)
    return [] if model.no_twin else records


class Replay:
    def __init__(self, model: Model, call: RecordedForward, topic: str) -> None:
        self.model, self.call, self.topic = model, call, topic
        self.isolation = IsolationMode("its forward")
        self.amplitude, self.number = 0.0, 0
        self.lenders: dict[Slot, int] = {}
        # Each weight of the twin with the slots that share it, by the block that it belongs to.
        self.units: dict[str | None, list[tuple[torch.Tensor, list[Slot]]]] = {}
        self.weights: dict[Slot, torch.Tensor] = {}
        tied: dict[int, list[Slot]] = {}
        templates = model.template_slots()
        for slot, tensor in templates.items():
            is_own = slot in model.slots and not model.is_stage
            tied.setdefault(id(model.slots[slot] if is_own else tensor), []).append(slot)
        for slots in tied.values():
            blocks = {model.block_of(name) for name, _ in slots}
            weight = torch.nn.Parameter(torch.empty(0), requires_grad=False)
            self.units.setdefault(blocks.pop() if len(blocks) == 1 else None, []).append(
                (weight, slots)
            )
            self.weights.update(dict.fromkeys(slots, weight))

    def meet(self, step: str) -> None:
        """Waits for all ranks, before the collectives that gather something."""
        if set(peers.meet(list(range(peers.world_size())), step, self.topic)) != {step}:
            raise Unsupported("its ranks do not run the same blocks")

    def run(self, has_loss: bool) -> dict[str, Any]:
        call, model = self.call, self.model
        self.meet("begin")
        gather_call(call)
        if model.is_stage:
            self.lenders = pipeline.join(model, call, has_loss)
        batch = digest([sketch.sketch(t.detach()) for _, t in nested.tensors(call.arguments)])
        masks = []
        if any(peers.meet(list(range(peers.world_size())), bool(call.masks), self.topic)):
            own = batch, peers.rank(), [mask.kept.cpu() for mask in call.masks]
            masks = [each for each in peers.exchange_tensors(own, model.device) if each[0] == batch]
        is_small = sum(math.prod(each.shape) for each in model.parameters) < SMALL_MODEL
        self.run_once(masks)
        self.amplitude = model.amplitude = self.choose_amplitude()
        pairs = 3 if self.isolation.makes_choices() else 2 if is_small else 1
        pairs = max(peers.meet(list(range(peers.world_size())), pairs, self.topic))
        for self.number in range(1, 1 + 2 * pairs):
            self.run_once(masks)
        return call_record(call, batch)

    def choose_amplitude(self) -> float:
        name = "convolution" if "convolution" in self.isolation.operators else "mm"
        products = precision.of_products(self.model.device, name)
        return max(precision.amplitude(self.isolation.dtypes), products)

    def load(self, block: str | None, *_: Any) -> None:
        unit, model = self.units.get(block, []), self.model
        with (
            unobserved(),
            preserved(model.device),
            torch.autocast(model.device.type, enabled=False),
        ):
            self.meet(f"{self.number} {block}")
            slots = [slot for _, each in unit for slot in each if slot in model.slots]
            parameters = dict.fromkeys(model.slots[slot] for slot in slots)
            wholes = {p: p.whole(p.tensor).to(p.dtype) for p in parameters}
            own = {slot: wholes[model.slots[slot]] for slot in slots}
            wanted = [each for _, each in unit]
            if model.is_stage:
                found = pipeline.borrow(wanted, own, self.lenders, model.device)
            else:
                found = [own[each[0]] for each in wanted]
            for (weight, names), whole in zip(unit, found):
                data = whole.clone(memory_format=torch.contiguous_format)
                weight.data = precision.perturb(data, self.amplitude, self.number, str(names[0]))

    def unload(self, block: str | None, *_: Any) -> None:
        """A weight that is used outside its block then gives NaN, and the twin is not trusted."""
        for weight, slots in self.units.get(block, []):
            own = self.model.slots.get(slots[0])
            like = self.model.template_slots()[slots[0]] if own is None else own
            with unobserved():
                nothing = torch.full((), math.nan, device=self.model.device).to(like.dtype)
                weight.data = nothing.expand(like.shape)

    def run_once(self, masks: list[Any]) -> None:
        call, device = self.call, self.model.device
        twin = Twin(call, self.weights)
        counts: collections.Counter[str] = collections.Counter()
        for name, module in twin.modules.items():
            module.register_forward_hook(functools.partial(self.observe, name, counts))
            if name in self.units:
                module.register_forward_pre_hook(functools.partial(self.load, name), prepend=True)
                module.register_forward_hook(functools.partial(self.unload, name))
        for block in self.units:
            self.unload(block)
        self.load(None)
        if self.model.block_of(call.name) not in (None, call.name):
            self.load(self.model.block_of(call.name))
        is_cast = call.autocast is not None
        autocast = torch.autocast(device.type, call.autocast, is_cast, cache_enabled=False)
        call.random_before.restore()
        with autocast, self.dropout(masks):
            arguments, keywords = nested.mapped(call.arguments, self.placed)
            # The perturbed runs repeat the ops of the first, so they need no isolation.
            with self.isolation if self.number == 0 else contextlib.nullcontext():
                twin.modules[call.name](*arguments, **keywords)
        if self.number == 0:
            reason = why_inconclusive(call, twin, RandomState(device))
            call.why_inconclusive = call.why_inconclusive or reason

    def placed(self, argument: torch.Tensor) -> torch.Tensor:
        """DDP and FSDP move a forward's arguments to their device."""
        moves = self.model.fsdp or (self.model.ddp is not None and self.model.ddp.device_ids)
        return argument.to(self.model.device if moves else argument.device, copy=True)

    def dropout(self, masks: list[Any]) -> Any:
        if not self.call.masks:
            return contextlib.nullcontext()
        position = [rank for _, rank, _ in masks].index(peers.rank())
        return replaying_masks(self.call.masks, [each for _, _, each in masks], position)

    def observe(self, name: str, counts: Any, _: Any, __: Any, result: Any) -> None:
        call, number = self.call, counts[name]
        counts[name] += 1
        with unobserved():
            for path, tensor in floats(result):
                output = call.outputs.get((name, number, path))
                if output is not None:
                    if self.number == 0 and (name == call.name or name in self.model.blocks):
                        output.twin_whole = sketch.finite_sketch(tensor)
                    self.compare(output, tensor)
                    self.restart(output, tensor)

    def compare(self, output: Output, tensor: torch.Tensor) -> None:
        def values(sliced: Region | None) -> sketch.Sketch:
            if sliced is not None:
                return sketch.finite_sketch(sliced.select(tensor))
            return sketch.finite_sketch(output.region.select(tensor), output.region)

        if self.number == 0 and tensor.isnan().any() and not output.has_nan:
            reason = "the twin gives NaN, as it does if a block's weight is used outside the block"
            self.call.why_inconclusive = self.call.why_inconclusive or reason
        if self.number == 0 and tuple(tensor.shape) == output.region.shape:
            output.twin = values(None)
        elif self.number == 0 and not output.is_dtensor:
            options = [
                (values(sliced), sliced)
                for sliced in possible_slices(output.region.shape, tensor.shape)
            ]
            if options:
                nearest = min(options, key=lambda option: sketch.distance(option[0], output.job))
                output.twin, output.sliced = nearest
        elif (
            output.twin is not None
            and tuple(tensor.shape) == (output.sliced or output.region).shape
        ):
            output.noise = max(output.noise, sketch.distance(values(output.sliced), output.twin))

    def restart(self, output: Output, tensor: torch.Tensor) -> None:
        """Puts the job's output of a block in the place of the twin's."""
        region = output.sliced or output.region
        if self.number == 0 and output.value is not None and output.twin is not None:
            distance = sketch.distance(output.job, output.twin)
            output.is_restart = distance <= SAME_TENSOR * sketch.norm(output.twin)
        if output.is_restart and tuple(tensor.shape) == region.shape:
            value = output.value.to(tensor)
            is_held = region.embed(torch.ones_like(value, dtype=torch.bool))
            tensor.copy_(torch.where(is_held, region.embed(value), tensor))


def gather_call(call: RecordedForward) -> None:
    def whole(tensor: torch.Tensor) -> torch.Tensor:
        is_leaf = tensor.requires_grad
        return full_tensor_of(tensor).requires_grad_(is_leaf) if is_dtensor(tensor) else tensor

    call.arguments = nested.mapped(call.arguments, whole)
    for state in call.attributes.values():
        state[torch_private.BUFFERS] = nested.mapped(state[torch_private.BUFFERS], whole)
    for mask in call.masks:
        mask.kept = whole(mask.kept)
    while call.partial_outputs:
        key, tensor = call.partial_outputs.popitem()
        call.outputs[key] = measured(reduce_partial(tensor))


def possible_slices(local: tuple[int, ...], whole: torch.Size) -> list[Region]:
    """Every slice of shape `local` that an even split of shape `whole` over ranks could give."""
    dim = cut_dimension(local, whole)
    if dim is None:
        return []
    counts = [each for each in range(2, peers.world_size() + 1) if peers.world_size() % each == 0]
    return [
        Region.slice_of(whole, dim, sizes, index)
        for sizes in (chunk_sizes(whole[dim], count) for count in counts)
        for index, size in enumerate(sizes)
        if size == local[dim]
    ]


def why_inconclusive(call: RecordedForward, twin: Twin, after: RandomState) -> str | None:
    model = call.model
    has_drawn = not after.has_same_draws(call.random_before)
    is_alike = after.has_same_draws(call.random_after) and not model.is_split
    if has_drawn and (model.is_compiled or not is_alike):
        return "its forward draws random numbers that cannot be replayed; try it without dropout"
    if twin.altered and not model.is_split:
        name = twin.altered[0] or model.name
        return f"the twin lacks a hook or a replaced forward of {name}; supply one with --twin"
    if call.name and model.is_split:
        return f"{call.name} is called outside its model's forward, perhaps on a shard"
    return None


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def call_record(call: RecordedForward, batch: str) -> dict[str, Any]:
    outputs = [
        {
            "module": name,
            "call": number,
            "path": path,
            "is_reached": name == call.name and path in call.reached,
            "is_restart": output.is_restart,
            "is_slab": output.sliced is not None,
            "elements": math.prod(output.region.shape),
            "job": output.job,
            "twin": output.twin,
            "twin_whole": output.twin_whole,
            "noise": output.noise,
            "lines": output.site.lines()[:1],
        }
        for (name, number, path), output in call.outputs.items()
    ]
    masks = [
        (mask.module, digest(sketch.sketch(mask.kept))) for mask in call.masks if mask.is_whole
    ]
    return {
        "module": call.name,
        "batch": batch,
        "doubt": call.why_inconclusive,
        "outputs": outputs,
        "masks": masks,
    }
