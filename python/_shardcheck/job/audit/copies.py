"""Decides which ranks hold copies of a parameter, and which hold different shards of it.

Copies share the sum of their gradients. The decision is made once, at the first audited step,
because copies that have drifted apart look like shards. It goes by placements and wrappers, then by
Megatron's attributes, and then by equal values that are not constant.
"""

from __future__ import annotations

import collections
from dataclasses import asdict, dataclass
from typing import Any

import torch

from . import peers, sketch
from .layout import is_dtensor
from .models import Model
from .parameters import Parameter

# Each rank normalizes over the whole of these modules' weights, so they are never sharded.
NORMS = (torch.nn.LayerNorm, torch.nn.RMSNorm)


@dataclass
class Holding:
    """What one rank knows about one of its parameters."""

    rank: int
    name: str
    shape: list[int]
    # The part of the tensor that it holds, where that is not described by a mesh.
    part: str
    # The ranks that PyTorch says hold the tensor together: its mesh, or the group of DDP.
    sharers: list[int]
    # Fingerprints. That of the gradient is None for zeros.
    value: Any
    gradient: Any
    is_constant: bool
    # Whether a plan or a supplied twin says how the model's parameters are sharded.
    has_plan: bool
    # Whether it is a piece of a flat buffer that could not be traced to a weight.
    is_untraced: bool
    is_gathered: bool
    # Megatron's `tensor_model_parallel`, if the model uses that attribute.
    is_marked: bool | None
    kind: str
    # At its first use: the number of collectives so far, and the rank's place among the experts.
    exchanges: int | None
    expert: int | None


def holding_of(parameter: Parameter, model: Model | None) -> Holding:
    tensor = parameter.tensor
    local = parameter.local(tensor)
    gradient = None if tensor.grad is None else sketch.sketch(parameter.local(tensor.grad))[:2]
    storage = parameter.location and parameter.location.buffer.storage
    exchanges, expert = (storage and storage.first_use) or (None, None)
    sharers = tensor.device_mesh.mesh.flatten().tolist() if is_dtensor(tensor) else []
    owner = model and model.modules.get(parameter.name.rpartition(":")[2].rpartition(".")[0])
    is_marked = getattr(tensor, "tensor_model_parallel", False) or not getattr(
        tensor, "allreduce", 1
    )
    is_placed = is_dtensor(tensor) or parameter.fragment is not None
    return Holding(
        rank=peers.rank(),
        name=parameter.name,
        shape=list(parameter.shape),
        part="" if is_dtensor(tensor) else parameter.region(tensor).part,
        sharers=sorted(sharers or parameter.sharers or [peers.rank()]),
        value=sketch.sketch(local)[:2],
        gradient=gradient if gradient and any(gradient) else None,
        is_constant=not local.numel() or bool((local == local.flatten()[0]).all()),
        has_plan=model is not None and (model.is_split or model.has_supplied_twin),
        is_untraced=parameter.fragment.model is None
        if parameter.fragment
        else model is not None and model.is_flat,
        is_gathered=bool(storage and storage.is_gathered) and not is_placed,
        is_marked=bool(is_marked) if model and model.has_marks and not parameter.fragment else None,
        kind="norm" if isinstance(owner, NORMS) else type(owner).__name__,
        exchanges=exchanges,
        expert=expert,
    )


class Job:
    """All ranks' holdings. Every rank makes the same decisions from them."""

    def __init__(self, ranks: list[Any], is_divided: bool) -> None:
        self.is_divided = is_divided
        self.holdings = [[Holding(**each) for each in holdings] for holdings, _, _ in ranks]
        self.by_name = [{each.name: each for each in holdings} for holdings in self.holdings]
        self.stages = stages_of([neighbours for _, neighbours, _ in ranks])
        self.undecided: set[str] = set()
        # A DTensor is judged as a whole, since one of its shards may be empty or constant.
        on_mesh = [(rank, name) for rank, (_, _, names) in enumerate(ranks) for name in names]
        wholes = [self.whole(self.by_name[rank][name]) for rank, name in on_mesh]
        for (rank, name), whole in zip(on_mesh, wholes):
            vars(self.by_name[rank][name]).update(whole)

    def whole(self, holding: Holding) -> dict[str, Any]:
        parts = [self.by_name[rank].get(holding.name, holding) for rank in holding.sharers]
        gradients = [each.gradient for each in parts]
        return {
            "value": [each.value for each in parts],
            "gradient": gradients if any(gradients) else None,
            "is_constant": all(each.is_constant for each in parts),
        }

    def are_copies(self, a: Holding, b: Holding) -> bool:
        if b.rank in a.sharers:
            return a.name == b.name
        if a.shape != b.shape or a.is_untraced or b.is_untraced:
            return a.shape == b.shape and a.value == b.value and not a.is_constant
        is_synchronized = a.gradient is not None and a.gradient == b.gradient
        if self.stages[a.rank] != self.stages[b.rank]:
            # Stages that were built from one seed have equal values in different layers.
            is_tied = (a.kind == "Embedding") != (b.kind == "Embedding")
            return a.value == b.value and not a.is_constant and (is_synchronized or is_tied)
        if a.name != b.name:
            return False
        are_experts = None not in (a.expert, b.expert) and a.expert != b.expert
        if (are_experts or a.is_marked) and self.is_divided and a.value != b.value:
            return False
        if are_experts and a.is_constant:
            return self.are_constant_copies(a, b)
        if is_synchronized or not (self.is_divided or a.is_gathered):
            return True
        if are_experts:
            return False
        if a.has_plan or a.is_marked is False:
            return True
        if a.value != b.value or not a.is_constant:
            return bool(a.value == b.value)
        return self.are_constant_copies(a, b)

    def are_constant_copies(self, a: Holding, b: Holding) -> bool:
        """A bias of zeros is equal on all ranks whether or not it is sharded."""
        if a.kind == "norm" and not (a.is_marked or a.is_gathered):
            return True
        theirs = self.by_name[b.rank]
        telling = [h for h in self.holdings[a.rank] if not h.is_constant and h.name in theirs]
        sharded = [h for h in telling if not self.are_copies(h, theirs[h.name])]
        module = a.name.rpartition(".")[0]
        siblings = [each for each in telling if each.name.rpartition(".")[0] == module]
        if a.is_marked or a.is_gathered:
            return not any(each in sharded for each in siblings or telling)
        if siblings and a.exchanges is not None:
            # A bias that is added after its layer's all-reduce is whole.
            return not any(each in sharded and each.exchanges == a.exchanges for each in siblings)
        if sharded:
            self.undecided.add(a.name)
        return True

    def classes(self) -> list[list[Holding]]:
        """The holdings that are copies of each other, or parts of copies of one DTensor."""
        found: list[list[Holding]] = []
        candidates: dict[Any, list[list[Holding]]] = collections.defaultdict(list)
        for holding in (each for holdings in self.holdings for each in holdings):
            keys = [(holding.name, holding.part)]
            keys += [] if holding.is_constant else [(repr(holding.value), holding.part)]
            groups = (group for key in keys for group in candidates[key])
            group = next((g for g in groups if any(self.joins(h, holding) for h in g)), None)
            if group is None:
                found.append(group := [])
                for key in keys:
                    candidates[key].append(group)
            group.append(holding)
        return found

    def joins(self, member: Holding, holding: Holding) -> bool:
        return member.rank != holding.rank and self.are_copies(member, holding)


def stages_of(neighbours: list[list[int]]) -> list[int]:
    """Each rank's position among the ranks that form one pipeline with it."""
    stages = []
    for rank in range(len(neighbours)):
        line, pending = {rank}, [rank]
        for each in pending:
            pending += set(neighbours[each]) - line
            line.update(neighbours[each])
        stages.append(sorted(line).index(rank))
    return stages


def place(
    parameters: dict[Parameter, Model | None], neighbours: set[int], is_divided: bool
) -> None:
    """Sets the scope of each parameter that has none. All ranks must call it."""
    if not any(peers.exchange(any(each.scope is None for each in parameters))):
        return
    own = [asdict(holding_of(parameter, model)) for parameter, model in parameters.items()]
    on_mesh = [each.name for each in parameters if is_dtensor(each.tensor)]
    job = Job(peers.exchange([own, sorted(neighbours), on_mesh]), is_divided)
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    parts: collections.Counter[tuple[str, str]] = collections.Counter()
    placed = {}
    for group in job.classes():
        name, part = group[0].name, group[0].part
        scope = str(counts[name, part])
        counts[name, part] += 1
        parts[name, scope] += 1
        placed.update({id(each): (name, scope) for each in group})
    for parameter, holding in zip(parameters, job.holdings[peers.rank()]):
        if parameter.scope is None:
            parameter.name, parameter.scope = key = placed[id(holding)]
            parameter.parts, parameter.may_be_sharded = parts[key], holding.name in job.undecided
