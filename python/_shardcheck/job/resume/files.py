"""Stops a job before it harms an older checkpoint, and notes the checkpoint that it reads.

Python's audit events show every file that Python itself opens, renames or removes. `torch.save` and
safetensors write from native code, so `checkpoints` calls `before_write` for them.
"""

from __future__ import annotations

import _thread
import contextlib
import math
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, Callable, NoReturn

from .. import ending, folder, guard
from ..stall_monitor import StallMonitor

WEIGHTS = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp|bin|pth\.tar)$|/\.metadata$")
# Once the job trains, these are taken for parts of a checkpoint too. Before, they may be caches.
PARTS = re.compile(
    r"\.(pkl|pickle|npz|npy|msgpack|h5|tar)$|/[^/]*(latest|checkpoint|ckpt)[^/]*$"
    r"|(checkpoint|ckpt|step|iter|epoch)[-_=]?\d+[^/]*/[^/]*$",
    re.IGNORECASE,
)
NEVER = re.compile(
    r"^/(proc|sys|dev)/(?!shm)|/(\.cache/(torch_|huggingface/(datasets|hub))|\.triton/|torchinductor)"
    r"|\.(log|lock|pyc?|csv)$"
)
MOST_READS = 16


class Files:
    def __init__(self, monitor: StallMonitor) -> None:
        self.monitor = monitor
        # When the command began. For the second run, also when the first took its first step.
        self.began_at = float(os.environ["SHARDCHECK_RESUME_BEGAN"])
        self.trained_at = float(os.environ.get("SHARDCHECK_RESUME_TRAINED") or "inf")
        self.is_training = False
        # The lines at which each file of a checkpoint was read.
        self.reads: dict[str, Any] = {}
        self.lines: Callable[[], list[Any]] = list
        sys.addaudithook(self.hook)

    def hook(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.rename", "os.remove", "shutil.rmtree") or guard.is_detached:
            return
        # An audit hook's error would reach the job, and so would one about a file that has gone.
        with contextlib.suppress(Exception):
            if event == "open":
                self.before_open(arguments[0], arguments[2])
            elif event == "os.rename":
                self.before_write(arguments[0], "move")
                self.before_write(arguments[1], "overwrite")
            elif arguments[-1] in (None, -1):
                self.before_write(arguments[0], "delete")

    def before_open(self, path: Any, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_RDWR):
            self.note_read(path)
        elif flags & os.O_TRUNC:
            self.before_write(os.path.realpath(path), "overwrite")

    def before_write(self, path: Any, verb: str, is_checkpoint: bool = False) -> None:
        """Does not return if the path has a checkpoint from before the command began."""
        for file in files_under(path):
            is_kept = (
                is_checkpoint or WEIGHTS.search(file) or (self.is_training and PARTS.search(file))
            )
            if is_kept and not NEVER.search(file) and os.lstat(file).st_mtime < self.began_at:
                self.refuse(file, verb)

    def note_read(self, path: Any, is_checkpoint: bool = False) -> None:
        """Notes a file that the first run wrote while it trained, if it may be a checkpoint."""
        if self.trained_at == math.inf or self.is_training or os.path.isdir(path):
            return
        for file in files_under(path) if len(self.reads) < MOST_READS else ():
            is_part = is_checkpoint or WEIGHTS.search(file) or PARTS.search(file)
            is_new = is_part and not NEVER.search(file) and file not in self.reads
            # A file's time may be rounded down to a second.
            if is_new and os.stat(file).st_mtime > max(self.trained_at - 1, self.began_at):
                self.reads[file] = self.lines()
                folder.write(
                    "loaded", [{"path": shown(p), "lines": at} for p, at in self.reads.items()]
                )

    def refuse(self, file: str, verb: str) -> NoReturn:
        """Holds this thread until the command has killed the job."""
        try:
            folder.write("refused", {"path": shown(file), "verb": verb})
            self.monitor.held_thread = _thread.get_ident()
            folder.mark(folder.END_WANTED)
            ending.wait_for(folder.ENDED, self.monitor.stall + ending.ANSWER_SECONDS)
        finally:
            ending.kill_job()


def files_under(path: Any) -> Iterator[str]:
    if not isinstance(path, (str, bytes, os.PathLike)):
        return
    path = os.path.abspath(os.fsdecode(path))
    if path.startswith(folder.PATH) or not os.path.lexists(path):
        return
    if os.path.islink(path) or not os.path.isdir(path):
        yield path
    else:
        yield from (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)


def shown(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
