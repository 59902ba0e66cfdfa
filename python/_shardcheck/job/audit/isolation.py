"""Isolates the job from its own code when the probe runs that again on copies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ... import torch_private
from ...torch_private import TorchDispatchMode
from . import Unsupported, nested
from .layout import local_of

CHOICES = {"topk", "sort", "argsort", "argmax", "argmin"}


class IsolationMode(TorchDispatchMode):
    """Rejects collectives, which would reach other ranks, and records the ops and dtypes."""

    supports_higher_order_operators = True

    def __init__(
        self,
        subject: str,
        protected: Iterable[torch.Tensor] = (),
        writes_only_its_own: bool = False,
    ) -> None:
        """`subject` starts the error messages. Writes to `protected` tensors are rejected."""
        super().__init__()
        self.subject = subject
        self.protected = set(map(storage_of, protected))
        # The storages that were made under this mode, if no others may be written.
        self.own: set[int] | None = set() if writes_only_its_own else None
        self.dtypes: set[torch.dtype] = set()
        self.operators: set[str] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A function such as flex attention works only if it stays compiled."""
        return True

    def __torch_dispatch__(
        self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = getattr(operator, torch_private.OP_NAME, "")
        if getattr(operator, "namespace", None) in torch_private.COLLECTIVE_NAMESPACES:
            raise Unsupported(f"{self.subject} has collectives of its own ({name.strip('_')})")
        is_guarded = self.protected or self.own is not None
        targets = set(written(operator, arguments, keywords or {})) if is_guarded else set()
        if self.protected & targets:
            raise Unsupported(f"{self.subject} keeps tensors outside its groups and its state")
        if self.own is not None and targets - self.own:
            raise Unsupported(f"{self.subject} changes a tensor that it was not given")
        result = operator(*arguments, **(keywords or {}))
        if self.own is not None and not getattr(operator, "is_view", False):
            self.own.update(storage_of(tensor) for _, tensor in nested.tensors(result))
        self.operators.add(name)
        if isinstance(result, torch.Tensor):
            self.dtypes.add(result.dtype)
        return result

    def makes_choices(self) -> bool:
        """Whether an op such as `topk` ran. Rounding can flip its choice, as of experts."""
        return bool(self.operators & CHOICES)


def storage_of(tensor: torch.Tensor) -> int:
    with unobserved():
        return id(tensor) if tensor.is_sparse else int(torch_private.storage_id(local_of(tensor)))


def written(operator: Any, arguments: Any, keywords: dict[str, Any]) -> Iterator[int]:
    """The storages that an op is about to change."""
    schema = getattr(operator, torch_private.OP_SCHEMA, None)
    for at, each in enumerate(getattr(schema, "arguments", ())):
        if each.alias_info and each.alias_info.is_write:
            value = arguments[at] if at < len(arguments) else keywords.get(each.name)
            yield from (storage_of(tensor) for _, tensor in nested.tensors(value))


def unobserved() -> Any:
    """Hides the probe's ops from dispatch modes. Selective checkpointing would save them."""
    return torch_private.disable_current_modes()
