"""Recognizes an endless loop in PyTorch's sharding propagation, without waiting for a timeout.

Propagation is a pure function of the op and its specs. So if one of its frames leaves a state and
comes back to it, at the same instruction with the same variables, it will do so for ever.
"""

from __future__ import annotations

import dis
import io
import itertools
import pickle
import sys
import time
from types import FrameType
from typing import Any

import torch

from ..places import place

PROPAGATION = "propagate_op_sharding_non_cached"
# The first samples find the frame that stays, and the others look for a state that recurs in it.
STACK_SAMPLES, STATE_SAMPLES = 8, 32
SAMPLE_SECONDS = 0.001


def endless_loop(thread: int) -> dict[str, str] | None:
    """The function in which this other thread loops for ever, and its place, if it does so."""
    staying = propagating_frames(thread)
    for _ in range(STACK_SAMPLES):
        if not staying:
            return None
        time.sleep(SAMPLE_SECONDS)
        now = propagating_frames(thread)
        staying = [frame for frame in staying if frame in now]
    if not (staying and has_recurring_state(staying[-1], thread)):
        return None
    code = staying[-1].f_code
    return {"function": code.co_name, "place": place(code.co_filename, code.co_firstlineno)}


def propagating_frames(thread: int) -> list[FrameType]:
    """The thread's frames from sharding propagation inwards."""
    frames, frame = [], sys._current_frames().get(thread)
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return list(itertools.dropwhile(lambda each: each.f_code.co_name != PROPAGATION, frames[::-1]))


def has_recurring_state(frame: FrameType, thread: int) -> bool:
    code = list(dis.get_instructions(frame.f_code))
    # A `for` loop keeps its position in an iterator, which is not among the variables.
    for_loops = [range(each.offset, each.argval) for each in code if each.opname == "FOR_ITER"]
    jumps = {each.offset for each in code if "JUMP" in each.opname}
    states: list[tuple[int, bytes]] = []
    for _ in range(STATE_SAMPLES):
        start = cpu_seconds(thread)
        time.sleep(SAMPLE_SECONDS)
        instruction, variables = frame.f_lasti, dict(frame.f_locals)
        has_run = cpu_seconds(thread) - start > SAMPLE_SECONDS
        if frame not in propagating_frames(thread):
            return False
        if any(instruction in loop for loop in for_loops):
            continue
        try:
            Snapshot(data := io.BytesIO()).dump(variables)
        except Exception:
            return False
        state = (instruction, data.getvalue())
        # Equal samples in a row may be of one long call, but a jump takes no time.
        is_new_visit = state not in states[-1:] or (instruction in jumps and has_run)
        if is_new_visit and state in states:
            return True
        states.append(state)
    return False


def cpu_seconds(thread: int) -> float:
    if sys.platform != "linux":
        return time.process_time()
    return time.clock_gettime(time.pthread_getcpuclockid(thread))


class Snapshot(pickle.Pickler):
    """Writes objects with all their contents. It refuses tensors, since reading one runs ops."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            raise pickle.PicklingError("a tensor")
        return NotImplemented
