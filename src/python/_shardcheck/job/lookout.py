"""Notes where a rank stands once its steps have stopped, and how it ends. The command judges that.

It imports little, since every Python of the job loads it.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import faulthandler
import os
import time
from typing import Any

from ..collectives import distributed

VERSION = 1
SIGTERM = 15
# A rank that moves on leaves its last still look for a while, in case the job is being torn down.
KEPT_SECONDS = 10


class Lookout:
    """One for each process. It writes nothing unless the process is a rank or takes steps."""

    def __init__(self) -> None:
        self.folder = os.environ["SHARDCHECK_FOLDER"]
        self.stall = float(os.environ["SHARDCHECK_STALL"])
        # A rank's lock on this file shows that it lives, and text in it that SIGTERM ended it.
        self.life = os.open(os.devnull, os.O_WRONLY)
        faulthandler.register(SIGTERM, self.life, all_threads=False, chain=True)
        self.is_helper = False
        self.start()
        os.register_at_fork(after_in_child=self.after_fork)
        atexit.register(self.note_exit)

    def start(self) -> None:
        self.lock = _thread.RLock()
        self.stand: dict[str, Any] = {}
        self.steps, self.stepped_at, self.thread = 0, time.monotonic(), _thread.get_ident()
        self.is_stopped = False
        if not self.is_helper:
            _thread.start_new_thread(self.keep_watch, ())

    def after_fork(self) -> None:
        """A child of a rank, such as a DataLoader's worker, is no rank."""
        self.is_helper |= bool(self.stand) or distributed() is not None
        self.point_life_at(os.devnull)
        self.start()

    def point_life_at(self, path: str) -> None:
        file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        os.dup2(file, self.life, inheritable=False)
        os.close(file)

    def note_step(self) -> None:
        self.steps += 1
        self.stepped_at, self.thread = time.monotonic(), _thread.get_ident()
        if not self.stand:
            self.write()
        elif self.stand.get("look"):
            self.write(look=None)

    def keep_watch(self) -> None:
        observer, still_at = None, 0.0
        while True:
            time.sleep(min(1.0, self.stall / 8))
            # Nothing that goes wrong here may reach the job.
            with contextlib.suppress(Exception):
                if distributed() and not self.stand.get("is_distributed"):
                    self.write()
                steps, waited = self.steps, time.monotonic() - self.stepped_at
                if not self.stand or waited < self.stall / 2:
                    observer = None
                    continue
                from .stacks import Observer

                observer = observer or Observer()
                look = observer.look(self.thread)
                still_at = look["at"] if look["since"] < look["at"] else still_at
                is_kept = self.stand.get("look") and 0 < look["at"] - still_at < KEPT_SECONDS
                with self.lock:
                    if waited >= self.stall and steps == self.steps and not is_kept:
                        self.write(look={**look, "waited": waited})

    def note_exit(self) -> None:
        if self.stand:
            from .stacks import ending

            with contextlib.suppress(Exception):
                self.write(end={**ending(), "is_stopped": self.is_stopped})

    def write(self, **changes: Any) -> None:
        import fcntl
        import json

        if self.is_helper:
            return
        host, pid = os.uname().nodename, os.getpid()
        path = os.path.join(self.folder, f"{host}-{pid}")
        with self.lock, contextlib.suppress(OSError):
            if not self.stand:
                self.stand.update(
                    version=VERSION, pid=pid, rank=0, ranks=1, stall=self.stall, began=time.time()
                )
                self.point_life_at(f"{path}.life")
                with contextlib.suppress(OSError):
                    fcntl.flock(self.life, fcntl.LOCK_EX)
            if dist := distributed():
                self.stand.update(
                    is_distributed=True, rank=dist.get_rank(), ranks=dist.get_world_size()
                )
            self.stand.update(changes, host=host, steps=self.steps)
            with open(f"{path}.draft", "w") as file:
                json.dump(self.stand, file)
            os.replace(f"{path}.draft", f"{path}.stand")
