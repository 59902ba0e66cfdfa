"""Coordinates the probes of a distributed job through the job's own key-value store.

A wait on the store can be abandoned, and a collective cannot. So the store is used to confirm that
every rank has the probe, before any rank waits for another.
"""

from __future__ import annotations

import os
import sys
import time
from typing import Any, Callable

from .. import collectives, recorder, torch_private
from . import folder, guard
from .imports import after_import

# A rank signs in as `init_process_group` returns, long before any rank takes a step.
SIGN_IN_SECONDS = 5
# The id that all machines use for this run: the command id of the first rank to sign in.
run: str | None = None
# It differs between the restarts of a job, and between the jobs that one command starts.
attempt: str | None = None
signed_store: Any = None


def follow_process_groups(on_sign_in: Callable[[], None]) -> None:
    def before(backend: Any = None, *_: Any, **__: Any) -> None:
        # Under gloo, a stack shows which collective a rank waits in. NCCL is asynchronous, so there
        # only the flight recorder does.
        if backend != "gloo":
            recorder.turn_on()

    def after(*_: Any, **__: Any) -> None:
        if collectives.distributed():
            sign_in()
            on_sign_in()

    def patch(module: Any) -> None:
        patched = guard.surround(module, "init_process_group", before, after)
        if hasattr(package := sys.modules["torch.distributed"], "init_process_group"):
            guard.patch(package, "init_process_group", patched)

    after_import({"torch.distributed.distributed_c10d": patch})


def rank() -> int:
    dist = collectives.distributed()
    return int(dist.get_rank()) if dist else 0


def world_size() -> int:
    dist = collectives.distributed()
    return int(dist.get_world_size()) if dist else 1


def store() -> Any:
    return torch_private.get_default_store()


def key(name: str) -> str:
    """The store key for `name`. It differs per restart, which torchrun's store outlives."""
    return f"shardcheck/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"


def keys(name: str) -> list[str]:
    """The store keys for `name`, one for each rank."""
    return [key(f"{name}/{each}") for each in range(world_size())]


def sign_in() -> None:
    global run, attempt, signed_store
    if world_size() > 1 and signed_store != id(store()):
        signed_store = id(store())
        run = store().compare_set(key("run"), "", folder.COMMAND_ID).decode()
        attempt = store().compare_set(key("attempt"), "", str(time.time_ns())).decode()
        arrive("probe")
        guard.undo_steps.append(lambda: store().set(key("left"), ""))


def arrive(name: str) -> None:
    store().set(key(f"{name}/{rank()}"), "")


def have_all_arrived(name: str, deadline: float) -> bool:
    """Waits until every rank has called `arrive(name)`, or `time.monotonic()` passes `deadline`."""
    while not store().check(keys(name)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def require_all() -> None:
    """Detaches the probe unless every rank has it. All ranks that have it decide alike."""
    if world_size() == 1:
        return
    sign_in()
    have_all_arrived("probe", time.monotonic() + SIGN_IN_SECONDS)
    absent = [str(at) for at, each in enumerate(keys("probe")) if not store().check([each])][:8]
    verdict = f"it is missing from rank {', '.join(absent)}" if absent else "all"
    verdict = store().compare_set(key("complete"), "", verdict).decode()
    if verdict != "all":
        guard.detach(verdict)
    elif store().check([key("left")]):
        guard.detach("it has been detached from another rank")
