"""The folder through which the command and the probes on one machine communicate.

The crate `shardcheck-job` has the same file names in `folder.rs`, and their order in `ending.rs`.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any

# These are read at the start, since a job may change its environment.
PATH = os.environ["SHARDCHECK_FOLDER"]
COMMAND_ID = os.environ["SHARDCHECK_ID"]
SAVE_TIMEOUT_SECONDS = float(os.environ["SHARDCHECK_SAVE_TIMEOUT"])
PROBE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))

# The empty files that a rank makes.
HELD, AUDITED, OUT_OF_MEMORY = "held", "audited", "out-of-memory"
END_WANTED = "end-wanted"
# The empty files that the command makes.
ENDING, SAVED, ENDED, RELEASE = "ending", "saved", "ended", "release"


def has(name: str) -> bool:
    return os.path.exists(os.path.join(PATH, name))


def mark(name: str) -> None:
    with contextlib.suppress(OSError), open(os.path.join(PATH, name), "a"):
        pass


def is_in_use() -> bool:
    """Whether the command still runs. At its end it deletes the probe, but not the folder."""
    return os.path.exists(PROBE)


def process_path(extension: str) -> str:
    return os.path.join(PATH, f"{os.uname().nodename}-{os.getpid()}.{extension}")


def write(extension: str, value: Any) -> None:
    """Atomically replaces this process's JSON file with that extension."""
    import json

    draft = process_path(f"{extension}.draft")
    with contextlib.suppress(OSError):
        with open(draft, "w") as file:
            json.dump(value, file)
        os.replace(draft, process_path(extension))
