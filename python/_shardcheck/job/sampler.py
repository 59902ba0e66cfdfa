"""Samples the memory of a watched process, and writes each sample as a line of JSON.

A sample only queries the allocators. Once those show growth, all objects are walked to explain it.
"""

from __future__ import annotations

import array
import collections
import gc
import json
import os
import sys
import time
from typing import Any

from .. import collectives, recorder
from ..memory import allocators, census, device, inherited
from ..memory.inspection import GrowthInspection
from ..memory.native import NativeSearch
from . import folder

VERSION = 1
# The counts of memory that the job holds. The others describe the allocators' caches.
HELD = ("python", "malloc", "device_tensors")
# Growth is investigated if it is steady and above these bytes per step, or in total above these
# bytes.
STEADY_BYTES = {"python": 48, "malloc": 1024, "device_tensors": 0}
RISE_BYTES = {"python": 16 << 10, "malloc": 128 << 10, "device_tensors": 0}
# Malloc's own caches fill by about this much, divided by the steps so far, in each step.
WARM_UP_BYTES = 64 << 10
# The relative error of the estimate of the flight recorder's size.
RING_ERROR = 0.15
FIRST_SUSPECTED = {"step": 8, "batch": 8, "second": 5}
# The search for native leaks starts later, so that a short job has enough samples for a verdict.
FIRST_NATIVE = {"step": 16, "batch": 16, "second": 5}
# Before this step, a one-off rise is treated as warm-up.
FIRST_RARE = 64
# A traced window has lead steps, in which the job replaces its untraced objects, then measured
# steps.
LEAD_STEPS, TRACED_STEPS = 1, 4
# The steps after a window in which the job frees what tracing made it keep.
SETTLING_STEPS = 2
OVERDUE_SECONDS, OVERDUE_STEPS = 10, 30
# Explained growth is investigated again only while the probe has used less than this share of the
# time.
TIME_SHARE = 0.02
MOST_SAMPLES = 512


class Sampler:
    def __init__(self, unit: str, worker: tuple[int, str] | None) -> None:
        self.unit, self.count = unit, 0
        # The number of batches that the DataLoader yields for each batch of this worker.
        self.stride = 1
        self.history = SampleHistory()
        self.ring: recorder.RingMemory | None = None
        self.shapes: Any = None
        self.replicas: Any = None
        if unit == "step":
            from .replicas import ReplicaCheck

            self.replicas = ReplicaCheck()
        # What the probe's own work has added to each count.
        self.overhead: collections.Counter[str] = collections.Counter()
        self.started = self.advanced_at = time.monotonic()
        self.probe_seconds = 0.0
        self.last: dict[str, int] = {}
        # Whether the job leaves garbage that only a full collection frees.
        self.collects = False
        # Whether malloc grows by more than the traced sites explain.
        self.is_unlocated = False
        self.inspection: GrowthInspection | None = None
        self.native: NativeSearch | None = None
        self.began_at = self.settles_at = self.collected_at = self.explained_rate = 0
        # A DataLoader's workers in later epochs get the same file name, and so are not sampled.
        stem = f"{os.getppid()}-{worker[0]}-{worker[1]}" if worker else f"{os.getpid()}-{unit}"
        self.path = os.path.join(folder.PATH, f"{os.uname().nodename}-{stem}.jsonl")
        self.is_active = not os.path.exists(self.path)
        process = {"version": VERSION, "unit": unit, "pid": os.getpid(), **place_in_job()}
        torch = getattr(sys.modules.get("torch"), "__version__", None)
        self.write({"process": {**process, "worker": worker and worker[0], "torch": torch}})

    def write(self, record: dict[str, Any]) -> None:
        try:
            self.is_active &= folder.is_in_use()
            if self.is_active:
                with open(self.path, "a") as file:
                    file.write(json.dumps(record) + "\n")
        except OSError:
            self.is_active = False

    def advance(self, is_last: bool = False) -> None:
        """Counts one step, batch or second, and samples when due. No error reaches the job."""
        self.count += 1
        started = time.monotonic()
        try:
            if self.is_active:
                self.check_replicas(is_last)
                self.take_what_is_due(is_last)
                self.advanced_at = time.monotonic()
                self.probe_seconds += self.advanced_at - started
        except Exception as error:
            self.stop_tracing()
            self.write({"problem": f"{type(error).__name__}: {error}"})
            self.is_active = False

    def check_replicas(self, is_last: bool) -> None:
        if self.replicas and (is_last or self.replicas.is_due(self.count)):
            self.write({"replicas": self.replicas.record(self.count)})

    def take_what_is_due(self, is_last: bool) -> None:
        if self.is_busy_with_window(is_last):
            return
        if self.settles_at:
            self.settles_at = 0
            self.subtract_overhead()
        elif not is_last and self.count % self.gap():
            return
        self.sample()
        if self.inspection and (is_last or self.count >= 2 * self.began_at):
            self.finish_inspection()
            self.subtract_overhead()
        if is_last:
            return
        if not self.is_unlocated:
            self.look_into_growth()
        elif self.count >= FIRST_NATIVE[self.unit]:
            self.native, self.is_unlocated = NativeSearch(), False
            self.native.start()

    def is_busy_with_window(self, is_last: bool) -> bool:
        """Advances the current window of traced steps, if any. No sample is taken during one."""
        if self.inspection and self.inspection.is_traced:
            if self.count == self.began_at + LEAD_STEPS and not is_last:
                self.inspection.mark()
            if self.count == self.began_at + LEAD_STEPS + TRACED_STEPS or is_last:
                self.finish_inspection()
            self.settles_at = self.count + SETTLING_STEPS
        elif self.native:
            if self.native.advance() or is_last:
                self.native.stop()
                self.write({"native": self.native.finish(self.stride)})
                self.native = None
            self.settles_at = self.count + SETTLING_STEPS
        return self.count < self.settles_at and not is_last

    def gap(self) -> int:
        """The steps between samples. It grows with the run, so the cost per step tends to zero."""
        per_doubling, least = 8, 1
        if self.collects and self.unit != "second":
            # A full collection takes a tenth of a second.
            is_hurried = self.count < 128 and not self.history.steady_rate()
            per_doubling, least = (2, 4) if is_hurried else (4, 2)
        return int(max(least, 2 ** (self.count.bit_length() - 1) // per_doubling))

    def sample(self) -> None:
        if self.unit == "step" and self.count == 2:
            from .shapes import ShapeCounter

            self.shapes, self.ring = ShapeCounter(), recorder.RingMemory()
        if self.ring:
            self.ring.update()
        if self.collects:
            gc.collect()
        counts = self.last = self.counts()
        on_host = (
            size for key, size in counts.items() if key not in ("resident", *device.ACCOUNTS)
        )
        counts = {**counts, "unexplained": counts["resident"] - sum(on_host)}
        self.history.add(self.count, counts)
        self.write({"counts": [self.count * self.stride, counts]})
        if self.ring:
            filling = {"shapes": self.shapes.count, "ring": self.ring.share_filled}
            self.write({"filling": [self.count, filling]})

    def counts(self) -> dict[str, int]:
        measured = allocators.count()
        # What the probe freed stays resident. Once the job has reused it, it is the job's.
        reused = max(self.overhead["malloc_retained"] - measured.get("malloc_retained", 0), 0)
        self.overhead.subtract({"malloc_retained": reused, "resident": reused})
        counts = {key: value - self.overhead[key] for key, value in measured.items()}
        if self.ring and self.ring.lengths and "malloc" in counts:
            counts["flight_recorder"] = self.ring.size()
            counts["malloc"] -= counts["flight_recorder"]
        return counts

    def look_into_growth(self) -> None:
        if self.count < max(FIRST_SUSPECTED[self.unit], 2 * self.began_at, self.collected_at + 3):
            return
        rate = self.history.steady_rate()
        if rate:
            is_new = not rate / 2 <= self.explained_rate <= rate * 2
            if not is_new and self.probe_seconds > TIME_SHARE * (time.monotonic() - self.started):
                return
        elif self.inspection or self.count < FIRST_RARE or not self.history.has_risen():
            return
        # Collect garbage before the walk, unless every sample already does.
        if not self.collects and self.has_left_garbage(rate):
            # What the first collection finds may be from the job's start.
            is_recurring, self.collected_at = self.collected_at > 0, self.count
            if is_recurring:
                self.collects, self.history = True, SampleHistory()
                self.write({"garbage": self.count * self.stride})
                self.sample()
            return
        inherited.show_to_walks()
        self.inspection, self.began_at, self.explained_rate = GrowthInspection(), self.count, rate
        self.inspection.trace() if rate else self.subtract_overhead()

    def has_left_garbage(self, rate: int) -> bool:
        """Collects garbage, and tells whether that freed over half of the recent growth."""
        found, freed = census.collect(), held(self.last) - held(self.counts())
        rise = rate * (self.count - self.collected_at) if rate else self.history.rise()
        self.subtract_overhead()
        return found > 0 and 2 * freed > rise

    def finish_inspection(self) -> None:
        assert self.inspection
        inspection, self.inspection = self.inspection, None
        steps = self.count - self.began_at
        inspection.end_tracing() if inspection.is_traced else census.collect()
        explanation = {**inspection.finish(), "step": self.count * self.stride}
        if not inspection.is_traced:
            return self.write({"held": [steps * self.stride, explanation]})
        spans = [max(steps - LEAD_STEPS, 1) * self.stride, steps * self.stride]
        self.write({"traced": [spans, explanation]})
        # Python's objects and the tensors have their sites already.
        traced = sum(site[1] for site in explanation["sites"]) / TRACED_STEPS
        has_tensors = explanation["counts"].get("tensors", (0, 0))[1] > 0
        self.is_unlocated = self.history.steady_rate(["malloc"]) > 2 * traced and not has_tensors

    def subtract_overhead(self) -> None:
        """Notes what the probe has allocated since the last sample, to subtract it from later ones.

        In traced steps, the job's allocations cannot be told from the probe's. The job is assumed
        to have grown at its usual rate during those few steps.
        """
        if self.ring:
            self.ring.update()
        if self.collects:
            gc.collect()
        steps = self.count - self.history.last_count()
        for key, value in self.counts().items():
            pace = self.history.pace(key) if key in HELD else 0
            if key not in ("flight_recorder", "device_cached", "device_other"):
                self.overhead[key] += value - self.last.get(key, value) - int(pace * steps)

    def end_overdue_window(self) -> None:
        """Stops tracing if the next step is late, so that it does not slow down an evaluation."""
        typical = (self.advanced_at - self.started) / max(self.count, 1)
        if time.monotonic() - self.advanced_at > max(OVERDUE_SECONDS, OVERDUE_STEPS * typical):
            self.stop_tracing()

    def stop_tracing(self) -> None:
        if self.native or (self.inspection and self.inspection.is_traced):
            self.settles_at, self.explained_rate = self.count + SETTLING_STEPS, 0
        if self.inspection and self.inspection.is_traced:
            self.inspection.close()
            self.inspection = None
        if self.native:
            self.native.stop()
        self.native = None


class SampleHistory:
    """The samples so far, in preallocated arrays so that they do not count as growth."""

    def __init__(self) -> None:
        keys = ("count", "flight_recorder", *HELD)
        self.columns = {key: array.array("q", bytes(8 * MOST_SAMPLES)) for key in keys}
        self.length = 0

    def add(self, count: int, counts: dict[str, int]) -> None:
        for key, column in self.columns.items():
            column[self.length] = count if key == "count" else counts.get(key, 0)
        self.length += 1

    def rises(self, key: str) -> list[tuple[float, int]]:
        """The rise and the steps between consecutive samples, in the run's second half."""
        counts, values, ring = (
            self.columns[column] for column in ("count", key, "flight_recorder")
        )
        error = RING_ERROR if key == "malloc" else 0
        return [
            (
                values[at] - values[at - 1] - error * (ring[at] - ring[at - 1]),
                counts[at] - counts[at - 1],
            )
            for at in range(1, self.length)
            if 2 * counts[at - 1] >= counts[self.length - 1]
        ]

    def last_count(self) -> int:
        return self.columns["count"][self.length - 1]

    def pace(self, key: str) -> float:
        """The median rise per step of one count."""
        rates = sorted(rise / steps for rise, steps in self.rises(key))
        return max(rates[(len(rates) - 1) // 2], 0) if len(rates) >= 2 else 0

    def steady_rate(self, keys: Any = HELD) -> int:
        """The total bytes per step of the counts that rise steadily and fast enough to matter."""
        return int(sum(self.pace(key) for key in keys if self.is_steady(key)))

    def is_steady(self, key: str) -> bool:
        rates = sorted(rise / steps for rise, steps in self.rises(key))
        if key != "malloc" or len(rates) < 2:
            return self.pace(key) > STEADY_BYTES[key]
        return rates[len(rates) // 4] > max(STEADY_BYTES[key], WARM_UP_BYTES / self.last_count())

    def rise(self, keys: Any = HELD) -> float:
        return sum(rise for key in keys for rise, _ in self.rises(key))

    def has_risen(self) -> bool:
        return any(self.rise([key]) > RISE_BYTES[key] for key in HELD)


def held(counts: dict[str, int]) -> int:
    return sum(counts.get(key, 0) for key in HELD)


def place_in_job() -> dict[str, int | None]:
    if dist := collectives.distributed():
        return {"rank": dist.get_rank(), "ranks": dist.get_world_size()}
    given = {"rank": os.environ.get("RANK", ""), "ranks": os.environ.get("WORLD_SIZE", "")}
    return {key: int(text) if text.isdecimal() else None for key, text in given.items()}
