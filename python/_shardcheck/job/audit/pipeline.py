"""Turns a call of a pipeline's stage into a call of the whole model, which `--twin` supplies.

Each rank replays the first stage's arguments. It borrows the other stages' weights one block at a
time, and compares the outputs of its own modules.
"""

from __future__ import annotations

from typing import Any

import torch

from . import Unsupported, nested, peers
from .calls import RecordedForward
from .models import Model, Slot
from .wrappers import joined


def join(model: Model, call: RecordedForward, has_loss: bool) -> dict[Slot, int]:
    """Rewrites the call, and returns the rank that lends each weight. All ranks must call it."""
    inputs = [tensor.requires_grad for _, tensor in nested.tensors(call.arguments)]
    arguments = None if any(inputs) else nested.mapped(call.arguments, lambda t: t.detach().cpu())
    own = frozenset(model.slots), arguments, inputs.count(False)
    stages = peers.exchange_tensors(own, model.device)
    # The nth rank of each stage belongs to the nth data-parallel replica.
    by_slots: dict[frozenset[Slot], list[int]] = {}
    for rank, (slots, _, _) in enumerate(stages):
        by_slots.setdefault(slots, []).append(rank)
    alike = by_slots[own[0]]
    if any(len(ranks) != len(alike) for ranks in by_slots.values()):
        raise Unsupported("its stages have different numbers of ranks")
    line = [stages[ranks[alike.index(peers.rank())]] for ranks in by_slots.values()]
    firsts = [stage for stage in line if stage[1] is not None]
    if len(firsts) != 1:
        raise Unsupported("its ranks do not form one pipeline")
    model.stages = len(line)
    call.arguments = nested.mapped(firsts[0][1], lambda tensor: tensor.to(model.device))
    if not has_loss:
        call.outputs = {key: out for key, out in call.outputs.items() if key[0] != call.name}
    if any(constants > firsts[0][2] for _, _, constants in line):
        call.why_inconclusive = "a later pipeline stage gets data that the first does not"
    return {slot: ranks[0] for slots, ranks in reversed(by_slots.items()) for slot in slots}


def borrow(
    wanted: list[list[Slot]], own: dict[Slot, torch.Tensor], lenders: dict[Slot, int], device: Any
) -> list[torch.Tensor]:
    """The weight for each group of tied slots, this rank's own if it has one. All must call it."""
    lent = {slot: weight.cpu() for slot, weight in own.items() if lenders[slot] == peers.rank()}
    borrowed = {k: v for each in peers.exchange_tensors(lent, device) for k, v in each.items()}
    found = []
    for slots in wanted:
        weights = [source[slot] for source in (own, borrowed) for slot in slots if slot in source]
        if not weights:
            raise Unsupported(f"only the twin has the parameter {joined(*slots[0])}")
        found.append(weights[0].to(device))
    return found
