"""Stack snapshots of a rank that may be hung, with the collectives that it has started."""

from __future__ import annotations

import linecache
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from .. import collectives, recorder, torch_private
from ..clock import ThreadClock, native_id
from . import folder, guard

# The name prefixes of native threads that move gloo's data or run a backward pass.
WORKERS = (b"gloo", b"pt_gloo", b"pt_autograd")
# A rank that uses less than this share of a CPU is idle. Gloo polls a little even then.
IDLE_SHARE = 0.05
# These files only pass the job's calls on, so a stack reads the same with and without `audit`.
FORWARDING_FILES = (
    "_shardcheck/job/patching.py",
    "_shardcheck/job/audit/tape_patches.py",
    "_shardcheck/job/audit/tape/mode.py",
    *torch_private.COMPILER_WRAPPER_FILES,
)
Place = tuple[FrameType, int]


class StackSampler:
    """Takes successive snapshots of one rank, to tell for how long it has not moved."""

    def __init__(self) -> None:
        self.clock = ThreadClock(WORKERS)
        self.position: Any = None
        self.since = self.busy_before = 0.0
        self.details: dict[str, Any] = {}

    def snapshot(self, thread: int) -> dict[str, Any]:
        places, now = stack_of(thread), time.time()
        natives = {native_id(each) for each in threading.enumerate() if each.ident == thread}
        busy = self.clock.seconds(natives)
        position = [(id(frame), frame.f_lasti) for frame, _ in places], collectives.begun()
        if position != self.position:
            self.position, self.since, self.busy_before = position, now, busy
            self.details = {"stack": frames(places)}
        elif "groups" not in self.details:
            self.details = describe(places)
        history = recorder.history() if self.since < now else []
        return {
            **self.details,
            "since": self.since,
            "at": now,
            "is_idle": busy - self.busy_before <= IDLE_SHARE * (now - self.since),
            "has_left": collectives.distributed() is None,
            "recent": history[-recorder.SMALL_ENTRIES :],
            "pending": next((each for each in history if each["is_pending"]), None),
        }


def exit_record() -> dict[str, Any]:
    """How the process is exiting, with the uncaught exception if there is one."""
    end: dict[str, Any] = {"at": time.time()}
    if error := getattr(sys, "last_value", None):
        places = list(traceback.walk_tb(error.__traceback__))[::-1]
        text = traceback.format_exception_only(type(error), error)[0].splitlines()[0]
        text = guard.without_secrets(text)[:500]
        end.update(error=text, stack=frames(places), module=fsdp_module(places))
        note_if_out_of_memory(error)
    return end


def note_if_out_of_memory(error: BaseException) -> bool:
    """Tells the command if the error is a failed allocation, on the CPU a `RuntimeError`."""
    is_oom = type(error).__name__.endswith("MemoryError") or "can't allocate memory" in str(error)
    if is_oom:
        folder.mark(folder.OUT_OF_MEMORY)
    return is_oom


def stack_of(thread: int) -> list[Place]:
    """A thread's frames, innermost first. On a GPU, backward continues on an autograd thread."""
    current = sys._current_frames()
    places = walk(current[thread]) if thread in current else []
    if places and places[0][0].f_code.co_name == torch_private.RUN_BACKWARD:
        pythons = {
            each.ident for each in threading.enumerate() if not each.name.startswith("Dummy")
        }
        for other in current.keys() - pythons:
            inner = list(traceback.walk_stack(current[other]))
            if folder.PROBE not in inner[-1][0].f_code.co_filename:
                return walk(current[other]) + places
    return places


def walk(innermost: FrameType) -> list[Place]:
    places = traceback.walk_stack(innermost)
    return [each for each in places if not each[0].f_code.co_filename.endswith(FORWARDING_FILES)]


def frames(places: Iterable[Place]) -> list[dict[str, Any]]:
    return [
        {
            "filename": frame.f_code.co_filename.removeprefix(os.getcwd() + os.sep),
            "line": line or 0,
            "name": frame.f_code.co_name,
            # The command needs source text only for the innermost frames, to recognize a wait.
            "code": linecache.getline(frame.f_code.co_filename, line or 0).strip()
            if at < 3
            else "",
        }
        for at, (frame, line) in enumerate(places)
    ]


def describe(places: list[Place]) -> dict[str, Any]:
    dist, begun, groups = collectives.distributed(), collectives.begun(), collectives.groups()
    details: dict[str, Any] = {"stack": frames(places), "module": fsdp_module(places), "groups": {}}
    if not dist or not places:
        return details
    for name, count in begun.items():
        ranks = dist.get_process_group_ranks(groups[name])
        details["groups"][name] = {"ranks": ranks, "begun": count}
    frame = places[0][0]
    variables = dict(frame.f_locals)
    if frame.f_code.co_filename.endswith("distributed_c10d.py") and "group" in variables:
        details["group"] = getattr(variables["group"] or dist.group.WORLD, "group_name", None)
    held = [*variables.values()]
    held += [
        each for container in held if type(container) in (list, tuple) for each in container[:64]
    ]
    details["holds_work"] = any(issubclass(type(value), dist.Work) for value in held)
    return details


def fsdp_module(places: list[Place]) -> str | None:
    """The name of the module whose parameters FSDP is communicating. The root's name is empty."""
    for frame, _ in places:
        if frame.f_code.co_filename.endswith(torch_private.file_of(torch_private.FSDP_PARAM_GROUP)):
            return getattr(frame.f_locals.get("self"), torch_private.FSDP_MODULE_FQN, None) or ""
    return None
