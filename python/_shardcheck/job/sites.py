"""Finds the lines of source that a finding points to."""

from __future__ import annotations

import functools
import linecache
import os
import sys
from typing import Any, NamedTuple

import torch

from .. import places

Line = tuple[str, int]
TORCH = os.path.dirname(torch.__file__) + os.sep
HIDDEN, LIBRARY, USER = range(3)


class Site(NamedTuple):
    """Where a call into PyTorch was made."""

    # The innermost line outside PyTorch, which may be a library's.
    caller: Line | None
    # The lines of the user's own code on the stack, from the inside out.
    user: tuple[Line, ...]
    # Whether the op is a part of `F.cross_entropy`, as the mixing of label smoothing is.
    is_in_criterion: bool = False

    def lines(self) -> list[Line]:
        """The caller, and the user's innermost line if that is a different one."""
        return list(dict.fromkeys(each for each in (self.caller, *self.user[:1]) if each))


@functools.cache
def owner_of(filename: str) -> int:
    if filename.startswith(TORCH):
        return HIDDEN
    if places.is_user_code(filename):
        return USER
    return LIBRARY if places.PACKAGES.match(filename) else HIDDEN


def here(ends_at: str = "") -> Site:
    """The current site. The stack is read up to the first function named `ends_at`."""
    caller, user, is_in_criterion = None, [], False
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name != ends_at:
        owner = owner_of(frame.f_code.co_filename)
        if owner != HIDDEN:
            line = frame.f_code.co_filename, frame.f_lineno
            caller = caller or line
            if owner == USER:
                user.append(line)
        is_in_criterion |= caller is None and frame.f_code.co_name == "cross_entropy"
        frame = frame.f_back
    return Site(caller, tuple(user), is_in_criterion)


def code_of(function: Any) -> Any:
    """The code of a function without its decorators, or None for a builtin."""
    while inner := getattr(function, "__wrapped__", None) or getattr(function, "func", None):
        function = inner
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def definition(function: Any) -> Line | None:
    """The `def` line of a function, unless it is PyTorch's own."""
    code = code_of(function)
    if code is None or owner_of(code.co_filename) == HIDDEN:
        return None
    number = code.co_firstlineno
    while linecache.getline(code.co_filename, number).lstrip().startswith("@"):
        number += 1
    return code.co_filename, number


def record(line: Line, label: str) -> dict[str, Any]:
    """A line in the form that the command reads."""
    return {
        "file": places.place(*line).rpartition(":")[0],
        "line": line[1],
        "text": linecache.getline(*line).rstrip()[:200],
        "label": label,
    }
