"""Takes the samples of a watched process, and writes each as a line of JSON at once."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Any

from ..memory import census, holders
from ..memory.inspection import Inspection

VERSION = 1
FIRST_TRACED = {"step": 16, "batch": 16, "second": 4}
MOST_TRACED = 10
# Only growth beyond this is worth explaining.
NOISE = {"specs": 0, "spec_references": 0, "tensors": 0, "python": 2048}


def gap(count: int, unit: str) -> int:
    """Samples thin out as the run goes on, so their cost per step falls toward nothing."""
    per_doubling = 2 if count < 128 else 4 if count < 512 else 8
    return max(1 if unit == "second" else 4, 2 ** (count.bit_length() - 1) // per_doubling)


class Sampler:
    def __init__(self, unit: str, worker: tuple[int, str] | None) -> None:
        self.unit, self.count = unit, 0
        # The loader's batches for each of this worker's.
        self.stride = 1
        self.last: dict[str, int] = {}
        self.lengths, self.lengths_at = holders.Lengths([]), 0
        self.inspection: Inspection | None = None
        self.began_at = self.mark_at = self.finish_at = 0
        # A loader's workers of later epochs have the same name, and are left alone.
        own = f"{os.getppid()}-{worker[0]}-{worker[1]}" if worker else f"{os.getpid()}-{unit}"
        folder = os.environ.get("SHARDCHECK_WATCH", os.devnull)
        self.path = os.path.join(folder, f"{os.uname().nodename}-{own}.jsonl")
        self.is_active = not os.path.exists(self.path)
        process = {"version": VERSION, "unit": unit, "pid": os.getpid(), "rank": rank()}
        self.write({"process": {**process, "worker": worker and worker[0]}})

    def write(self, record: dict[str, Any]) -> None:
        try:
            if self.is_active:
                with open(self.path, "a") as file:
                    file.write(json.dumps(record) + "\n")
        except OSError:
            self.is_active = False

    def advance(self, is_last: bool = False) -> None:
        """Nothing that goes wrong here may reach the script."""
        self.count += 1
        try:
            if self.is_active:
                self.take_what_is_due(is_last)
        except Exception as error:
            self.stop_tracing()
            self.write({"problem": f"{type(error).__name__}: {error}"})
            self.is_active = False

    def take_what_is_due(self, is_last: bool) -> None:
        if self.inspection and self.count == self.mark_at:
            self.inspection.mark()
        elif (
            self.inspection
            and self.count > self.mark_at
            and (self.count == self.finish_at or is_last)
        ):
            explanation, self.inspection = self.inspection.finish(), None
            steps = [(self.count - start) * self.stride for start in (self.mark_at, self.began_at)]
            self.write({"traced": [steps, explanation]})
        if is_last or self.count % gap(self.count, self.unit) == 0:
            self.sample(is_last)

    def sample(self, is_last: bool) -> None:
        has_doubled = self.count & (self.count - 1) == 0
        if not self.lengths_at:
            # Their megabyte must be in every sample, or it would be growth.
            with census.live_objects() as objects:
                self.lengths, self.lengths_at = holders.Lengths(objects), self.count
        counts = census.count_fully()
        self.write({"counts": [self.count * self.stride, counts]})
        if not has_doubled:
            return
        has_grown = any(
            counts.get(key, 0) > self.last.get(key, 0) + it for key, it in NOISE.items()
        )
        self.last = counts
        if self.count < FIRST_TRACED[self.unit]:
            return
        # What grows too rarely for a traced window still shows over half of the run.
        with census.live_objects() as objects:
            grown = self.lengths.grown(objects) if has_grown else []
            self.lengths = holders.Lengths(objects)
        self.write({"held": [(self.count - self.lengths_at) * self.stride, {"containers": grown}]})
        self.lengths_at = self.count
        if not has_grown:
            # It outdates the windows of the warm-up.
            self.write({"traced": [[1, 1], {}]})
        elif not is_last and self.inspection is None:
            length = min(max(gap(self.count, self.unit) - 1, 2), MOST_TRACED)
            self.mark_at, self.finish_at = self.count + 1 + length // 5, self.count + length
            self.began_at, self.inspection = self.count, Inspection()

    def stop_tracing(self) -> None:
        if self.inspection:
            self.inspection.close()
        self.inspection = None


def rank() -> int | None:
    with contextlib.suppress(KeyError, AttributeError, ValueError, RuntimeError):
        return int(sys.modules["torch.distributed"].get_rank())
    own = os.environ.get("RANK", "")
    return int(own) if own.isdecimal() else None
