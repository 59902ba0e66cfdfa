"""Finds the first `aten` op that goes wrong on DTensors, and the rule that PyTorch chose for it.

Each op is repeated on the whole tensors. The op under way is kept in a file, which outlasts a hang.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import torch_private
from ..placements import traits_of
from ..places import place
from ..torch_private import (
    TorchDispatchMode,
    dtensor_dispatch,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
)
from .ranks import Ranks, ShardMismatch, describe
from .reference import UNINITIALIZED, Inconclusive, Reference

RULE_TABLES = ("op_single_dim_strategy_funcs", "op_strategy_funcs", "op_to_rules")


class Blame(TorchDispatchMode):
    def __init__(self, path: str) -> None:
        super().__init__()
        self.path, self.is_settled = path, False
        self.record: dict[str, Any] = {}
        # The operands that were redistributed for the current op: old spec, new spec, new local
        # tensor.
        self.moves: list[tuple[Any, Any, torch.Tensor]] = []
        # A view of a redistributed operand is right until something is written through it.
        self.copied_view: dict[str, Any] | None = None

    def note(self, **facts: Any) -> None:
        self.record.update(facts)
        with open(self.path + "~", "w") as file:
            json.dump(self.record, file)
        os.replace(self.path + "~", self.path)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves, tree = tree_flatten((args, kwargs))
        operands = [each for each in leaves if isinstance(each, DTensor)]
        if self.is_settled or not operands:
            return op(*args, **kwargs)
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        specs = [torch_private.spec(each) for each in operands]
        self.record, self.moves = {}, []
        self.record["has_handler"] = op in torch_private.custom_op_handlers
        self.record["has_plain"] = any(t.numel() > 1 and type(t) is torch.Tensor for t in tensors)
        self.note(op=str(op), rule=rule_of(op), step="op", state="begun", **facts_of(specs, []))
        inputs = full_tensors_of(tensors)
        if inputs is None:
            self.note(state="right")
            return op(*args, **kwargs)
        with self.noting_moves(specs):
            result = op(*args, **kwargs)
        written = [each for each in written_by(op, args, kwargs) if isinstance(each, DTensor)]

        def plain(inputs: list[torch.Tensor]) -> list[Any]:
            remaining = iter(inputs)
            filled = [next(remaining) if isinstance(x, torch.Tensor) else x for x in leaves]
            args, kwargs = tree_unflatten(filled, tree)
            return [*tree_leaves(op(*args, **kwargs)), *written_by(op, args, kwargs)]

        results = [*tree_leaves(result), *written_by(op, args, kwargs)]
        placed = [list(each.placements) for each in results if isinstance(each, DTensor)]
        self.record["results"] = list(dict.fromkeys(map(str, placed)))
        is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in str(op)
        has_values = not (is_random or op.__name__.startswith(UNINITIALIZED))
        has_out = any(each.is_out for each in torch_private.op_schema(op).arguments)
        outs = [at for at, t in enumerate(tensors) if has_out and id(t) in map(id, written)]
        reference = functools.partial(Reference, plain, inputs, outs)
        step = functools.partial(
            self.faulty_step, written, dict(zip(map(id, operands), specs)), has_out
        )
        # Random values cannot be compared, but an in-place draw into a redistributed copy is always
        # lost.
        is_lost = is_random and step() == "inplace"
        if is_lost or not is_right(reference, results, operands[0].device_mesh, has_values):
            self.settle(step())
            return result
        self.note(state="right")
        if op.is_view and self.has_moved(specs[0]):
            self.copied_view = self.copied_view or dict(self.record)
        return result

    def settle(self, step: str) -> None:
        self.is_settled = True
        self.note(step=step, state="wrong")

    @contextlib.contextmanager
    def noting_moves(self, specs: list[Any]) -> Iterator[None]:
        redistribute = dtensor_dispatch.redistribute_local_tensor

        def noted(part: torch.Tensor, old: Any, new: Any, *args: Any, **kwargs: Any) -> Any:
            moved = redistribute(part, old, new, *args, **kwargs)
            if old.placements != new.placements:
                self.moves.append((old, new, moved))
                self.note(**facts_of(specs, self.moves))
            return moved

        dtensor_dispatch.redistribute_local_tensor = noted
        try:
            yield
        finally:
            dtensor_dispatch.redistribute_local_tensor = redistribute

    def has_moved(self, spec: Any) -> bool:
        return any(old == spec for old, _, _ in self.moves)

    def faulty_step(self, written: list[DTensor], before: dict[int, Any], has_out: bool) -> str:
        """Which part of dispatch is at fault: the op's rule, or DTensor's code around it."""
        for old, new, moved in self.moves:
            if moved.dtype != old.tensor_meta.dtype:
                self.record.update(facts_of([old], [(old, new, moved)]))
                return "redistribution"
        for each in written:
            old = before[id(each)]
            if self.has_moved(old) or old.placements != each.placements:
                return "out" if has_out else "inplace"
        return "op"


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    with Blame(path) as blame:
        yield
    if blame.copied_view and not blame.is_settled:
        blame.record = blame.copied_view
        blame.note(step="view", state="wrong")


def wholes_of(values: list[Any], mesh: Any) -> list[Any]:
    """`Ranks.wholes`, in one exchange for each mesh. What is no DTensor counts as on `mesh`."""
    meshes = [getattr(each, "device_mesh", mesh) for each in values]
    found = {
        own: iter(Ranks(own).wholes([each for each, on in zip(values, meshes) if on == own]))
        for own in dict.fromkeys(meshes)
    }
    return [next(found[own]) for own in meshes]


def full_tensors_of(tensors: list[torch.Tensor]) -> list[torch.Tensor] | None:
    """Plain copies of the tensors, or None if the shards of one do not fit together."""
    wholes = wholes_of([each for each in tensors if isinstance(each, DTensor)], None)
    if any(isinstance(each, ShardMismatch) for each in wholes):
        return None
    return [
        wholes.pop(0)[0].to(each.device) if isinstance(each, DTensor) else each.detach().clone()
        for each in tensors
    ]


def is_right(
    referee: Callable[[], Reference], results: list[Any], mesh: Any, has_values: bool
) -> bool:
    wholes = wholes_of(results, mesh)
    if any(isinstance(each, ShardMismatch) for each in wholes):
        return False
    try:
        with torch.random.fork_rng([]):
            reference = referee()
    except Exception:
        return True
    if len(wholes) != len(reference.results):
        return False
    for index, expected in enumerate(reference.results):
        for got in wholes[index] if expected is not None else ():
            if got is None:
                continue
            wanted, other = torch.as_tensor(expected), torch.as_tensor(got)
            if (wanted.shape, wanted.dtype) != (other.shape, other.dtype):
                return False
            with contextlib.suppress(Inconclusive):
                if has_values and reference.worst(index, got):
                    return False
    return True


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    arguments = torch_private.op_schema(op).arguments
    given = {**dict(zip((each.name for each in arguments), args)), **kwargs}
    names = [arg.name for arg in arguments if arg.alias_info and arg.alias_info.is_write]
    # The schema of batch norm does not declare that it updates its statistics.
    names += ["running_mean", "running_var"] if given.get("training") else []
    return list(tree_leaves([given[name] for name in names if given.get(name) is not None]))


def facts_of(specs: list[Any], moves: list[tuple[Any, Any, Any]]) -> dict[str, Any]:
    """Describes the operands' placements, before and after the rule's redistribution."""
    operands, traits, rest = [], set(), list(moves)
    for spec in specs:
        move = next((each for each in rest if each[0] == spec), None)
        rest = [each for each in rest if each is not move]
        at = move[1].placements if move else spec.placements
        text = f"{describe(spec.tensor_meta.dtype, spec.shape)} at {list(spec.placements)}"
        operands.append(f"{text}, moved to {list(at)}" if move else text)
        traits |= traits_of(spec, at)
    return {"operands": operands, "traits": sorted(traits)}


def rule_of(op: Any) -> str | None:
    """The name and source location of the op's sharding rule."""
    tables = [getattr(torch_private.sharding_propagator, name, {}) for name in RULE_TABLES]
    tables.insert(0, torch_private.custom_op_handlers)
    rule: Any = next((table[op] for table in tables if op in table), None)
    while hasattr(rule, "func"):
        rule = rule.func
    code = getattr(rule, "__code__", None)
    return code and f"{code.co_name} at {place(code.co_filename, code.co_firstlineno)}"
