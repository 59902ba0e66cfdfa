"""Remembers what each module looked like before it was sharded, by hooks on its construction."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.utils.weak import WeakIdKeyDictionary

from ... import torch_private
from .. import guard
from ..guard import as_hook
from .layout import is_dtensor


@dataclass
class ModuleOrigin:
    # The shape that each parameter had at first.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # Parameters that were one object have the same token.
    ties: dict[str, object] = field(default_factory=dict)
    # Integer attributes as the constructor left them, such as a count of heads.
    sizes: dict[str, int] = field(default_factory=dict)
    # The attributes that were set to a process group or a mesh after construction.
    groups: set[str] = field(default_factory=set)
    # The ids of the hooks that a constructor registered, which belong to the model.
    constructor_hooks: set[int] = field(default_factory=set)
    parents: list[weakref.ref[torch.nn.Module]] = field(default_factory=list)


origins: Any = WeakIdKeyDictionary()
tokens: Any = WeakIdKeyDictionary()
owners: Any = WeakIdKeyDictionary()


def follow_registrations() -> None:
    guard.keep_hook(modules.register_module_parameter_registration_hook(as_hook(note_parameter)))
    guard.keep_hook(modules.register_module_module_registration_hook(as_hook(note_child)))


def origin(module: torch.nn.Module) -> ModuleOrigin:
    found: ModuleOrigin = origins.get(module) or origins.setdefault(module, ModuleOrigin())
    return found


def note_parameter(module: torch.nn.Module, name: str, parameter: Any) -> None:
    if parameter is None or torch.nn.parameter.is_lazy(parameter):
        return
    record, owners[parameter] = origin(module), weakref.ref(module)
    if name not in record.shapes or is_constructing():
        record.shapes[name] = tuple(parameter.shape)
    # Replacing a parameter by a DTensor should keep its ties. Any other assignment unties it on
    # purpose.
    is_sharding = is_dtensor(parameter) and parameter not in tokens and name in record.ties
    tie = record.ties[name] if is_sharding else object()
    record.ties[name] = tokens.setdefault(parameter, tie)


def note_child(parent: torch.nn.Module, _: str, child: torch.nn.Module | None) -> None:
    if child is not None:
        origin(child).parents.append(weakref.ref(parent))


def note_size(module: torch.nn.Module, name: str, old: int) -> None:
    if not is_constructing():
        origin(module).sizes.setdefault(name, old)


def note_group(module: torch.nn.Module, name: str) -> None:
    if not is_constructing():
        origin(module).groups.add(name)


def note_hook(module: torch.nn.Module, handle: Any) -> None:
    if is_constructing():
        origin(module).constructor_hooks.add(handle.id)


def owner(parameter: torch.Tensor) -> Any:
    """The module that the parameter was last registered in, or None."""
    return owners[parameter]() if parameter in owners else None


def is_constructing() -> bool:
    frame: Any = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            return True
        frame = frame.f_back
    return False


def outermost(module: torch.nn.Module) -> torch.nn.Module:
    """The root of the module tree that contains this module."""
    seen = {id(module)}
    while True:
        parents = (reference() for reference in origin(module).parents)
        holders = (
            parent
            for parent in parents
            if parent is not None
            and id(parent) not in seen
            and any(child is module for child in torch_private.submodules(parent).values())
        )
        holder = next(holders, None)
        if holder is None:
            return module
        seen.add(id(holder))
        module = holder
