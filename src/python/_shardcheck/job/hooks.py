"""Finds the moments at which a watched process is sampled: its steps, its batches, or the clock.

It imports little, since every Python of the job loads it.
"""

from __future__ import annotations

import _thread
import functools
import os
import sys
import time
import weakref
from typing import TYPE_CHECKING, Any, Callable

from .imports import after_import
from .lookout import Lookout

if TYPE_CHECKING:
    from .sampler import Sampler


class Watcher:
    """One for each process. A fork starts anew."""

    def __init__(self, lookout: Lookout) -> None:
        self.lookout = lookout
        self.last_step = int(os.environ.get("SHARDCHECK_WATCH_STEPS", 0))
        self.reset()

    def reset(self) -> None:
        if getattr(self, "sampler", None):
            self.stop_tracing()
        self.lock = _thread.RLock()
        self.sampler: Sampler | None = None
        self.lead: Callable[[], Any] = lambda: None
        self.others: set[int] = set()
        self.steps = 0

    def sample_by(self, unit: str, worker: tuple[int, str] | None = None) -> Sampler:
        if self.sampler is None or self.sampler.unit != unit:
            from .sampler import Sampler

            self.stop_tracing()
            self.sampler = Sampler(unit, worker)
        return self.sampler

    def stop_tracing(self) -> None:
        if self.sampler:
            self.sampler.stop_tracing()

    def after_step(self, optimizer: Any, *_: Any) -> None:
        """Where several optimizers take turns, one of them sets the pace."""
        if self.lead() not in (None, optimizer) and id(optimizer) not in self.others:
            self.others.add(id(optimizer))
            return
        self.lead, self.others = weakref.ref(optimizer), set()
        self.steps += 1
        self.lookout.note_step()
        is_last = 0 < self.last_step <= self.steps
        with self.lock:
            self.sample_by("step").advance(is_last)
        if is_last:
            self.lookout.is_stopped = True
            raise SystemExit(0)

    def before_batch(self) -> None:
        worker = sys.modules["torch.utils.data"].get_worker_info()
        if worker:
            with self.lock:
                dataset = type(worker.dataset).__name__
                sampler = self.sample_by("batch", (worker.id, dataset))
                sampler.stride = worker.num_workers
                sampler.advance()

    def keep_time(self) -> None:
        while True:
            time.sleep(1)
            with self.lock:
                if self.sampler and self.sampler.unit != "second":
                    self.sampler.end_overdue_window()
                elif is_importing() or is_launcher():
                    self.stop_tracing()
                else:
                    self.sample_by("second").advance()


def is_importing() -> bool:
    frame: Any
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
                return True
            frame = frame.f_back
    return False


def is_launcher() -> bool:
    is_torchrun = "torch.distributed.launcher.api" in sys.modules and "RANK" not in os.environ
    helpers = ("from multiprocessing.resource_tracker", "from multiprocessing.forkserver")
    return is_torchrun or any(each in " ".join(getattr(sys, "orig_argv", [])) for each in helpers)


def preceded(function: Callable[..., Any], first: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def both(*arguments: Any, **keywords: Any) -> Any:
        first()
        return function(*arguments, **keywords)

    return both


def install(lookout: Lookout) -> None:
    watcher = Watcher(lookout)

    def patch_fetchers(module: Any) -> None:
        for fetcher in module._MapDatasetFetcher, module._IterableDatasetFetcher:
            fetcher.fetch = preceded(fetcher.fetch, watcher.before_batch)

    def patch_tracemalloc(module: Any) -> None:
        # The script's own tracing must not be ended with a window of ours.
        module.start = preceded(module.start, watcher.stop_tracing)

    def patch_optimizers(module: Any) -> None:
        # A compiled step must call the hook, and not trace it.
        hook = sys.modules["torch"]._disable_dynamo(lambda *given: watcher.after_step(*given))
        module.register_optimizer_step_post_hook(hook)

    waiting: dict[str, Callable[[Any], None]] = {
        "torch.optim.optimizer": patch_optimizers,
        "torch.utils.data._utils.fetch": patch_fetchers,
        "tracemalloc": patch_tracemalloc,
    }
    after_import(waiting)
    os.register_at_fork(after_in_child=watcher.reset)
    _thread.start_new_thread(watcher.keep_time, ())
