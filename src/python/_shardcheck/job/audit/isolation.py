"""The conditions under which a twin runs: alone, without recomputation, and observed."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.checkpoint as checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from . import Unsupported

COLLECTIVES = {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"}
CHOICES = {"topk", "sort", "argsort", "argmax", "argmin"}
GENERATORS = ("_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl")


class Alone(TorchDispatchMode):
    """Refuses collectives, which would reach the job's other ranks, and notes what else runs."""

    supports_higher_order_operators = True

    def __init__(self, subject: str) -> None:
        super().__init__()
        self.subject = subject
        self.dtypes: set[torch.dtype] = set()
        self.operators: set[str] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A function such as flex attention works only if it stays compiled."""
        return True

    def __torch_dispatch__(
        self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = getattr(operator, "_opname", "")
        if getattr(operator, "namespace", None) in COLLECTIVES:
            raise Unsupported(f"{self.subject} has collectives of its own ({name.strip('_')})")
        result = operator(*arguments, **(keywords or {}))
        self.operators.add(name)
        if isinstance(result, torch.Tensor):
            self.dtypes.add(result.dtype)
        return result

    def makes_choices(self) -> bool:
        """A choice, as of experts, can fall the other way by rounding and change much."""
        return bool(self.operators & CHOICES)


@contextlib.contextmanager
def without_recomputation() -> Iterator[None]:
    """The twin must not share the mistakes of the job's checkpoints."""

    def nothing(*_: Any, **__: Any) -> Iterator[None]:
        yield

    class Direct:
        @staticmethod
        def apply(function: Any, _: bool, *arguments: Any) -> Any:
            return function(*arguments)

    replaced = {"CheckpointFunction": Direct, **dict.fromkeys(GENERATORS, nothing)}
    originals = {name: vars(checkpoint)[name] for name in replaced if name in vars(checkpoint)}
    vars(checkpoint).update({name: replaced[name] for name in originals})
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        vars(checkpoint).update(originals)


def check_leaves(outputs: list[torch.Tensor], allowed: set[int]) -> None:
    """A closure in a module may still refer to the job's weights, which the twin cannot follow."""
    nodes = [each.grad_fn for each in outputs if each.grad_fn is not None]
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, torch.nn.Parameter) and id(leaf) not in allowed:
            raise Unsupported("its forward reaches a parameter by another way than its modules")
        fresh = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= fresh
        nodes.extend(fresh)
