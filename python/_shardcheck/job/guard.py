"""Keeps the probe's errors away from the job, and detaches the probe from a process."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any, Callable

from . import folder

Function = Callable[..., Any]
# Shorter strings are not hidden: they are probably common words, and too short for tokens.
SHORTEST_SECRET = 8
# Whether the probe has detached, so that the process runs as it would without shardcheck.
is_detached = False
undo_steps: list[Callable[[], Any]] = []


def detach(reason: str | None = None) -> None:
    """Undoes every patch. With a reason, the report says that the job was not checked."""
    global is_detached
    if reason and not is_detached:
        with contextlib.suppress(Exception):
            folder.write("problem", reason)
    is_detached = True
    while undo_steps:
        with contextlib.suppress(Exception):
            undo_steps.pop()()


@contextlib.contextmanager
def guarded(activity: str) -> Iterator[None]:
    """An error in the block detaches the probe, and does not reach the job."""
    try:
        yield
    except Exception as error:
        detach(describe(error, activity))


def as_hook(hook: Function) -> Function:
    """Wraps a hook so that an error in it gives None, which PyTorch reads as "change nothing"."""

    def call(*arguments: Any) -> Any:
        with guarded(f"the hook {hook.__name__}()"):
            return hook(*arguments)

    return call


def describe(error: BaseException, activity: str) -> str:
    text = (str(error).strip().splitlines() or [""])[0]
    trace, place = error.__traceback__, ""
    while trace:
        filename = trace.tb_frame.f_code.co_filename
        if filename.startswith(folder.PROBE):
            place = f" at {os.path.basename(filename)}:{trace.tb_lineno}"
        trace = trace.tb_next
    return f"{activity} failed{place} with {type(error).__name__}: {without_secrets(text)[:300]}"


def without_secrets(text: str) -> str:
    """Hides the job's arguments and environment values in an error's text: they may be tokens."""
    import re

    values = {value for value in (*sys.argv[1:], *os.environ.values()) if not os.path.exists(value)}
    # A token may be a part of a URL, of JSON or of a shell's command.
    parts = {part for value in values for part in re.split(r"""[\s=:@,&;/"'{}]""", value)}
    suspects = values | {part for part in parts if not part.isalpha() or len(part) > 20}
    for value in sorted(suspects, key=len, reverse=True):
        if len(value) >= SHORTEST_SECRET:
            text = text.replace(value, "<hidden>")
    return text


def patch(owner: Any, name: str, replacement: Any) -> None:
    """Sets an attribute until the probe detaches."""
    # `getattr` would unwrap a method of a native class, which then could not be put back.
    original = vars(owner).get(name)

    def undo() -> None:
        # If someone else has patched on top of this patch, both stay in place.
        if vars(owner).get(name) is replacement:
            delattr(owner, name) if original is None else setattr(owner, name, original)

    setattr(owner, name, replacement)
    undo_steps.append(undo)


def surround(
    owner: Any, name: str, before: Function | None = None, after: Function | None = None
) -> Function:
    """Patches a function to call `before` and, if it returns, `after`, both with its arguments."""
    original = getattr(owner, name)

    def notify(listener: Function | None, arguments: Any, keywords: Any) -> None:
        if listener and not is_detached:
            with guarded(f"following {name}()"):
                listener(*arguments, **keywords)

    @functools.wraps(original)
    def surrounded(*arguments: Any, **keywords: Any) -> Any:
        notify(before, arguments, keywords)
        result = original(*arguments, **keywords)
        notify(after, arguments, keywords)
        return result

    patch(owner, name, surrounded)
    return surrounded


def keep_hook(handle: Any) -> None:
    """Makes one of PyTorch's global hooks a no-op when the probe detaches."""

    def disarm() -> None:
        # PyTorch may be in its loop over the hooks, which a removal would break.
        handle.hooks_dict_ref()[handle.id] = lambda *_: None

    undo_steps.append(disarm)
