"""Looks through DDP, FSDP, DeepSpeed, `torch.compile` and checkpointing to the module inside."""

from __future__ import annotations

import re
from typing import Any

import torch

from ... import torch_private

WRAPPED = {
    "DistributedDataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": torch_private.FSDP1_MODULE,
    "OptimizedModule": torch_private.COMPILED_MODULE,
    "ActivationWrapper": torch_private.CHECKPOINTED_MODULE,
}


def is_a(value: Any, name: str) -> bool:
    """Like `isinstance`, but by class name, since importing some of these classes takes seconds."""
    return any(each.__name__ == name for each in type(value).__mro__)


def layers(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The module's wrappers from the outside in, and last the module itself."""
    inner = next((WRAPPED[c.__name__] for c in type(module).__mro__ if c.__name__ in WRAPPED), None)
    wrapped = torch_private.submodules(module).get(inner)
    return [module] if wrapped is None else [module, *layers(wrapped)]


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    return layers(module)[-1]


def named_modules(root: torch.nn.Module) -> dict[str, list[torch.nn.Module]]:
    """By name, each module's wrappers and then the module. A shared module gets its first name."""
    found: dict[str, list[torch.nn.Module]] = {}
    seen: set[int] = set()

    def visit(name: str, module: torch.nn.Module) -> None:
        stack = layers(module)
        if id(stack[-1]) not in seen:
            seen.add(id(stack[-1]))
            found[name] = stack
            for key, child in torch_private.submodules(stack[-1]).items():
                if child is not None:
                    visit(joined(name, key), child)

    visit("", root)
    return found


def joined(module: str, attribute: str) -> str:
    return f"{module}.{attribute}" if module else attribute


def parameter_names(root: torch.nn.Module) -> dict[int, str]:
    """Each parameter's first name, by its id."""
    found: dict[int, str] = {}
    for name, stack in named_modules(root).items():
        for key, tensor in torch_private.parameters(stack[-1]).items():
            found.setdefault(id(tensor), joined(name, key))
    return found


def original_class(module: torch.nn.Module) -> type:
    """The module's class before `fully_shard` or `replicate` swapped in a subclass."""
    mixins = {"FSDPModule", "DDP"}
    classes = type(module).__mro__
    return next(c for c in classes if not mixins & {each.__name__ for each in c.__mro__})


def is_compiled(module: torch.nn.Module) -> bool:
    return (
        is_a(module, "OptimizedModule") or getattr(module, torch_private.COMPILED_CALL) is not None
    )


def fsdp_state(module: torch.nn.Module) -> Any:
    return torch_private.fsdp_state(module) if is_a(module, "FSDPModule") else None


def fsdp_groups(module: torch.nn.Module) -> list[Any]:
    state = fsdp_state(module)
    if state is None:
        return []
    if hasattr(state, torch_private.FSDP_PARAM_GROUPS):
        return list(getattr(state, torch_private.FSDP_PARAM_GROUPS))
    group = torch_private.fsdp_param_group(state)
    return [group] if group else []


def fsdp_slots(parameter: Any) -> list[tuple[torch.nn.Module, str]]:
    """The modules and attribute names under which an `FSDPParam`'s parameter is registered."""
    info = torch_private.fsdp_module_info(parameter)
    return [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names)]


def lossy_hook(ddp: torch.nn.Module) -> str | None:
    """The name of DDP's communication hook, if it is one of PyTorch's that give no exact mean."""
    hooks = (hook for hook, _ in getattr(ddp, torch_private.DDP_COMM_HOOKS, []))
    names = (getattr(hook, "__name__", "") for hook in hooks)
    return next((name for name in names if re.search("powerSGD|quantization|localSGD", name)), None)


def is_in_backward() -> bool:
    return bool(torch_private.current_graph_task_id() != -1)
