"""Replacing PyTorch's functions, in a way that `torch.compile` does not see."""

from __future__ import annotations

import functools
from typing import Any, Callable, cast

import torch

from .imports import after_import

Function = Callable[..., Any]
is_in_compiled_code = torch._C._dynamo.eval_frame.get_eval_frame_callback


def around(owner: Any, name: str, is_wanted: Callable[[], bool], follow: Function) -> Function:
    """Replaces a function by `follow(original, ...)`, except in compiled code."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def followed(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or is_in_compiled_code() or not is_wanted():
            return original(*arguments, **keywords)
        return follow(original, *arguments, **keywords)

    hide_from_compiler(cast(Any, followed).__code__)
    setattr(owner, name, followed)
    return followed


@functools.cache
def hide_from_compiler(code: Any) -> None:
    after_import({"torch._dynamo.eval_frame": lambda module: module.skip_code(code)})
