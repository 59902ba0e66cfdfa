"""What the tape needs to know about an op: what it writes, and whether it only moves data."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from .... import torch_private

Pair = tuple[torch.Tensor, torch.Tensor]
# Ops that return their operand's memory, although their schemas do not say so.
ALIASING = {"wait_tensor", "wait_tensors", "wrap_tensor_autograd", "unsafe_view", "set_"}
ALIASING |= {"unsafe_split", "unsafe_split_with_sizes", "record_stream", "lift_fresh"}
BLANKS = {
    **dict.fromkeys(["empty", "empty_like", "empty_strided", "empty_permuted"], "empty"),
    **dict.fromkeys(["new_empty", "new_empty_strided"], "empty"),
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros"], "zeros"),
}
# In-place ops that do not read what they replace.
OVERWRITING = {"fill_", "zero_", "bernoulli_", "uniform_", "normal_", "random_", "exponential_"}


class Schema:
    def __init__(self, operator: Any) -> None:
        self.operator = operator
        # A higher-order op, such as flex attention, has no schema.
        schema = getattr(operator, torch_private.OP_SCHEMA, None)
        name: str = getattr(operator, torch_private.OP_NAME, None) or operator.name()
        self.name = name.lstrip("_")
        self.arguments = list(getattr(schema, "arguments", ()))
        namespace, tags = getattr(operator, "namespace", ""), getattr(operator, "tags", ())
        self.is_aten = namespace == "aten"
        self.is_view = bool(getattr(operator, "is_view", False)) or self.name in ALIASING
        self.is_view |= torch.Tag.inplace_view in tags or namespace in ("prim", "profiler")
        self.is_collective = not self.is_view and (
            namespace in torch_private.COLLECTIVE_NAMESPACES or self.name == "shard_dim_alltoall"
        )
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.blank = BLANKS.get(self.name) if self.is_aten else None
        self.written = [
            (at, each.name)
            for at, each in enumerate(self.arguments)
            if each.alias_info and each.alias_info.is_write
        ]
        self.outs = [each.name for each in self.arguments if each.is_out]
        self.copies = COPIES.get(self.name)

    def named(self, positional: Any, keywords: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip((each.name for each in self.arguments), positional)), **keywords}

    def targets(self, positional: Any, keywords: dict[str, Any]) -> list[torch.Tensor]:
        """The operands that the op changes."""
        return tensors_in(
            [positional[at] if at < len(positional) else keywords.get(n) for at, n in self.written]
        )

    def overwrites(self) -> bool:
        return bool(self.outs) or self.name in OVERWRITING

    def results(self, targets: list[torch.Tensor], result: Any) -> list[torch.Tensor]:
        """Everything that the op wrote: the changed operands, and then its new tensors."""
        return targets + [t for t in tensors_in(result) if not any(t is each for each in targets)]

    def call_on_copies(self, positional: list[Any], keywords: dict[str, Any]) -> list[Any]:
        """Calls the op without changing its operands. `out=` forms have no derivative."""
        if self.outs:
            functional = {key: value for key, value in keywords.items() if key not in self.outs}
            return tensors_in(self.operator.overloadpacket(*positional, **functional))
        for at, name in self.written:
            holder, key = (positional, at) if at < len(positional) else (keywords, name)
            holder[key] = mapped(holder[key], cloned)  # type: ignore[index]
        result = self.operator(*positional, **keywords)
        return self.results(self.targets(positional, keywords), result)


schema_of: Callable[[Any], Schema] = functools.cache(Schema)


def cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """Applies a function to everything in an op's arguments."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([mapped(each, function) for each in value])
    if kind is dict:
        return {key: mapped(each, function) for key, each in value.items()}
    return function(value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    is_nested = isinstance(value, (list, tuple))
    return [tensor for each in value for tensor in tensors_in(each)] if is_nested else []


def concatenated(given: Any, keywords: dict[str, Any], result: Any) -> list[Pair] | None:
    parts = [each for each in given[0] if each.numel()]
    dim = given[1] if len(given) > 1 else keywords.get("dim", 0)
    return list(zip(parts, result.split([each.shape[dim] for each in parts], dim))) if parts else []


def padded(given: Any, keywords: dict[str, Any], result: Any) -> list[Pair] | None:
    source, amounts, *value = given
    if any(value) or keywords.get("value") or min(amounts, default=0) < 0:
        return None
    for dim, before in enumerate(amounts[::2], 1):
        result = result.narrow(-dim, before, source.shape[-dim])
    return [(source, result)]


def copied_in(given: Any, _: dict[str, Any], result: Any) -> list[Pair] | None:
    """FSDP2's copy of its shards into the input of an all-gather."""
    return list(zip(given[0], result[0].split([each.numel() for each in given[0]])))


def split_out(given: Any, keywords: dict[str, Any], _: Any) -> list[Pair] | None:
    dim = given[2] if len(given) > 2 else keywords.get("dim", 0)
    return list(zip(given[0].split(given[1], dim), keywords["out"])) if "out" in keywords else None


def copied_out(given: Any, *_: Any) -> list[Pair] | None:
    """FSDP2's copy out of an all-gather, for weights that may be sharded on any dimension."""
    targets, source, sizes, outer_sizes, ranks = given
    return [
        (part.unflatten(1, (outer, -1)).transpose(0, 1), target.view(outer, ranks, -1))
        for part, target, outer in zip(source.view(ranks, -1).split(sizes, 1), targets, outer_sizes)
        if target.numel()
    ]


# For each op that only moves data: its sources and their destinations, or None if this call does
# more. Weights move by these ops, many of which have no derivative.
COPIES: dict[str, Callable[[Any, dict[str, Any], Any], list[Pair] | None]] = {
    "copy_": lambda given, *_: [(given[1], given[0])] if torch.is_tensor(given[1]) else None,
    "foreach_copy_": lambda given, *_: list(zip(given[1], given[0])),
    "to_copy": lambda given, _, result: [(given[0], result)],
    "clone": lambda given, _, result: [(given[0], result)],
    "cat": concatenated,
    "constant_pad_nd": padded,
    "all_gather_copy_in": copied_in,
    "split_with_sizes_copy": split_out,
    "all_gather_copy_out_": copied_out,
}
