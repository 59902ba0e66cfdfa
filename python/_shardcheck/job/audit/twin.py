"""The twin: a copy of a model's module tree, with full weights and without parallelism.

No constructor runs. Each module is copied with the attributes that it had when the job called it,
so a replaced head, an adapter or a changed setting is in the twin too.
"""

from __future__ import annotations

import functools
import re
import sys
import types
from typing import Any

import torch

from ... import places, torch_private
from . import Unsupported, nested, peers, wrappers
from .calls import RecordedForward, attributes
from .layout import is_dtensor
from .models import Slot
from .origins import origin

PARALLEL = re.compile("distributed|parallel")
DATA_PARALLEL = re.compile(r"torch\.distributed\.(fsdp|_composable)\b")


class Twin:
    def __init__(self, call: RecordedForward, weights: dict[Slot, torch.Tensor]) -> None:
        self.call, self.model = call, call.model
        # The modules with a hook or a replaced `forward` that the twin leaves out.
        self.altered: list[str] = []
        sources = {
            name: source for name, source in self.model.template.items() if call.covers(name)
        }
        self.modules: dict[str, Any] = {
            name: object.__new__(wrappers.original_class(source))
            for name, source in sources.items()
        }
        self.copies: dict[int, Any] = {
            id(p.tensor): weights[slot] for slot, p in self.model.slots.items()
        }
        self.copies.update({id(sources[name]): module for name, module in self.modules.items()})
        for name, module in self.modules.items():
            self.fill(name, module, sources[name], weights)
            for layer in self.model.layers.get(name, []):
                cast_as_fsdp_does(module, wrappers.fsdp_state(layer))

    def fill(
        self,
        name: str,
        module: torch.nn.Module,
        source: torch.nn.Module,
        weights: dict[Slot, torch.Tensor],
    ) -> None:
        recorded = self.call.attributes.get(name)
        if self.model.has_supplied_twin:
            state = self.supplied_state(source, recorded)
        else:
            state = self.without_plan(name, source, dict(recorded or {}))
        state.pop(torch_private.COMPILED_CALL, None)
        copied = {
            key: self.copied(value)
            for key, value in state.items()
            if key != torch_private.PARAMETERS
        }
        copied[torch_private.PARAMETERS] = {
            key: None if value is None else weights[name, key]
            for key, value in torch_private.parameters(source).items()
        }
        vars(module).update(copied)

    def supplied_state(self, source: torch.nn.Module, recorded: Any) -> dict[str, Any]:
        state = attributes(source)
        state["training"] = (recorded or self.call.attributes[self.call.name])["training"]
        for key, buffer in state[torch_private.BUFFERS].items():
            jobs = recorded[torch_private.BUFFERS].get(key) if recorded else None
            is_alike = buffer is not None and jobs is not None and buffer.shape == jobs.shape
            if buffer is not None:
                state[torch_private.BUFFERS][key] = (
                    jobs if is_alike else buffer.to(self.model.device)
                )
        return state

    def without_plan(
        self, name: str, source: torch.nn.Module, state: dict[str, Any]
    ) -> dict[str, Any]:
        built, is_split = origin(source), self.model.is_split
        # Tensor parallelism divides sizes such as the number of heads by its ranks. Restore them.
        for key, old in built.sizes.items() if is_split else ():
            new = state.get(key)
            if type(new) is int and 0 < new < old and peers.world_size() * new % old == 0:
                state[key] = old
        state.update(dict.fromkeys(built.groups if is_split else ()))
        forward = state.get("_original_forward", state.get("forward"))
        if is_plain_method(forward, source) and (not is_split or "_original_forward" in state):
            state["forward"] = forward
        elif state.pop("forward", None) is not None:
            self.altered.append(name)
        for kind in torch_private.MODULE_HOOKS:
            hooks = state[kind]
            kept = {
                key
                for key, hook in hooks.items()
                if key in built.constructor_hooks or self.keeps(hook)
            }
            left_out = [defining_module(hook) for key, hook in hooks.items() if key not in kept]
            if not all(map(DATA_PARALLEL.match, left_out)):
                self.altered.append(name)
            state[kind] = type(hooks)((key, hook) for key, hook in hooks.items() if key in kept)
        return state

    def keeps(self, hook: Any) -> bool:
        """Whether the twin keeps a hook. Under tensor parallelism, it drops the user's."""
        module = defining_module(hook)
        file = getattr(sys.modules.get(module), "__file__", None)
        is_user_code = file is None or places.is_user_code(file)
        return not PARALLEL.search(module) and not (is_user_code and self.model.is_split)

    def copied(self, value: Any) -> Any:
        """A copy of an attribute, with the twin's modules and weights in place of the job's."""
        if isinstance(value, torch.nn.Module):
            return self.copies.get(id(wrappers.unwrapped(value)), value)
        if isinstance(value, torch.Tensor):
            if is_dtensor(value) and id(value) not in self.copies:
                raise Unsupported("a module keeps a DTensor in an attribute")
            return self.copies[id(value)] if id(value) in self.copies else value.detach().clone()
        if isinstance(value, types.MethodType) and id(value.__self__) in self.copies:
            return types.MethodType(value.__func__, self.copies[id(value.__self__)])
        if type(value) is functools.partial:
            function, arguments = self.copied(value.func), self.copied(value.args)
            return functools.partial(function, *arguments, **self.copied(value.keywords))
        if type(value) in (list, tuple, set):
            return type(value)(map(self.copied, value))
        if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
            result = value.copy()
            result.update({key: self.copied(each) for key, each in value.items()})
            return result
        return value


def is_plain_method(function: Any, module: torch.nn.Module) -> bool:
    """Whether a `forward` can be rebound to the twin. A closure would use the job's module."""
    is_bound = isinstance(function, types.MethodType) and function.__self__ is module
    is_classes = is_bound and function.__func__ is wrappers.original_class(module).forward  # type: ignore[attr-defined]
    return is_classes or (is_bound and not getattr(function.__func__, "__closure__", None))


def defining_module(hook: Any) -> str:
    """The name of the Python module that defines a hook."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    return getattr(hook, "__module__", None) or type(hook).__module__


def cast_as_fsdp_does(module: torch.nn.Module, state: Any) -> None:
    def cast(value: Any, dtype: torch.dtype) -> Any:
        return nested.mapped(
            value, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor
        )

    policy = state and torch_private.fsdp_mp_policy(state)
    if policy and policy.cast_forward_inputs and policy.param_dtype:
        module.register_forward_pre_hook(
            lambda _, *arguments: cast(arguments, policy.param_dtype),
            prepend=True,
            with_kwargs=True,
        )
    if policy and policy.output_dtype:
        module.register_forward_hook(lambda _, __, result: cast(result, policy.output_dtype))
