"""Decides when `watch` samples a process: at optimizer steps, at batches, or every second.

This module imports little, since every Python process of the job loads it.
"""

from __future__ import annotations

import _thread
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any, Callable

from .. import torch_private
from ..memory import inherited
from . import graphs, guard, ranks, threads
from .imports import after_import
from .stall_monitor import StallMonitor

if TYPE_CHECKING:
    from .sampler import Sampler

# A process whose main thread is in one of these files and functions is a launcher: it only waits
# for its children.
LAUNCHING_FILES = (
    "/subprocess.py",
    "/popen_fork.py",
    "/multiprocessing/spawn.py",
    "/_private/worker.py",
)
LAUNCHING_NAMES = ("wait", "_wait", "_try_wait", "communicate", "join", "poll", "get_objects")


class Watcher:
    """Triggers the sampler of one process. A forked child starts afresh."""

    def __init__(self, monitor: StallMonitor) -> None:
        self.monitor = monitor
        self.last_step = int(os.environ.get("SHARDCHECK_WATCH_STEPS", 0))
        self.sampler: Sampler | None = None
        self.reset()

    def reset(self) -> None:
        self.stop_tracing()
        self.lock = _thread.RLock()
        self.sampler = None
        self.counted_optimizer: Callable[[], Any] = lambda: None
        self.others: set[int] = set()
        self.steps = 0

    def after_fork(self) -> None:
        if not guard.is_detached:
            with guard.guarded("following a fork"):
                inherited.hide_from_collector()
                self.reset()

    def sample_by(self, unit: str, worker: tuple[int, str] | None = None) -> Sampler:
        if self.sampler is None or self.sampler.unit != unit:
            from .sampler import Sampler

            self.stop_tracing()
            self.sampler = Sampler(unit, worker)
        return self.sampler

    def stop_tracing(self, *_: Any) -> None:
        if self.sampler:
            self.sampler.stop_tracing()

    def after_step(self, optimizer: Any, *_: Any) -> None:
        with guard.guarded("following an optimizer's step"):
            if graphs.capturing:
                graphs.defer_to_replays(lambda: self.after_step(optimizer))
            elif self.is_counted(optimizer):
                self.count_step(optimizer)
            elif self.sampler and self.sampler.replicas:
                self.sampler.replicas.optimizers.add(optimizer)

    def is_counted(self, optimizer: Any) -> bool:
        """Whether this optimizer's step counts. Of several that take turns, only one is counted."""
        if self.counted_optimizer() not in (None, optimizer) and id(optimizer) not in self.others:
            self.others.add(id(optimizer))
            return False
        self.counted_optimizer, self.others = weakref.ref(optimizer), set()
        return True

    def count_step(self, optimizer: Any) -> None:
        self.steps += 1
        self.monitor.note_step()
        is_last = 0 < self.last_step <= self.steps
        with self.lock:
            sampler = self.sample_by("step")
            assert sampler.replicas
            sampler.replicas.optimizers.add(optimizer)
            sampler.advance(is_last)
        if is_last:
            from .ending import hold

            # A rank without the probe cannot be paused, and would run its error handling when the
            # others are killed.
            ranks.require_all()
            if not guard.is_detached:
                hold(self.monitor)

    def before_batch(self, *_: Any, **__: Any) -> None:
        worker = sys.modules["torch.utils.data"].get_worker_info()
        if worker:
            with self.lock:
                dataset = type(worker.dataset).__name__
                sampler = self.sample_by("batch", (worker.id, dataset))
                sampler.stride = worker.num_workers
                sampler.advance()

    def note_epoch(self, record: dict[str, Any]) -> None:
        if self.sampler:
            self.sampler.write({"epoch": record})

    def each_second(self) -> None:
        # Do not block: the training thread may fork while holding this lock, and a fork waits for
        # this thread.
        if graphs.capturing or not self.lock.acquire(blocking=False):
            return
        try:
            if self.sampler and self.sampler.unit != "second":
                self.sampler.end_overdue_window()
            elif threads.is_importing() or is_launcher(self.monitor.thread):
                self.stop_tracing()
            else:
                self.sample_by("second").advance()
        finally:
            self.lock.release()


def is_launcher(main_thread: int) -> bool:
    is_torchrun = "torch.distributed.launcher.api" in sys.modules and "RANK" not in os.environ
    helpers = ("from multiprocessing.resource_tracker", "from multiprocessing.forkserver")
    if is_torchrun or any(each in " ".join(getattr(sys, "orig_argv", [])) for each in helpers):
        return True
    frame = sys._current_frames().get(main_thread)
    while frame:
        code = frame.f_code
        if code.co_filename.endswith(LAUNCHING_FILES) and code.co_name in LAUNCHING_NAMES:
            return True
        frame = frame.f_back
    return False


def install(monitor: StallMonitor) -> None:
    watcher = Watcher(monitor)

    def patch_fetchers(module: Any) -> None:
        for name in torch_private.FETCHERS:
            guard.surround(getattr(module, name), "fetch", before=watcher.before_batch)

    def patch_tracemalloc(module: Any) -> None:
        # Stop the probe's tracing first, or its end would also stop the tracing that the job
        # starts.
        guard.surround(module, "start", before=watcher.stop_tracing)

    def patch_optimizers(module: Any) -> None:
        # A compiled step must call the hook, and not trace it.
        hook = torch_private.disable_dynamo(lambda *given: watcher.after_step(*given))
        guard.keep_hook(module.register_optimizer_step_post_hook(hook))

    def patch_loaders(_: Any) -> None:
        from .epochs import Epochs

        Epochs(lambda: watcher.steps, watcher.note_epoch).follow()

    guard.undo_steps.append(watcher.stop_tracing)
    waiting: dict[str, Callable[[Any], None]] = {
        "torch": patch_loaders,
        "torch.optim.optimizer": patch_optimizers,
        torch_private.DATALOADER_FETCH: patch_fetchers,
        "tracemalloc": patch_tracemalloc,
    }
    after_import(waiting)
    os.register_at_fork(after_in_child=watcher.after_fork)
    threads.repeat(watcher.each_second, 1)
