"""A rank's file of records, one line of JSON each."""

from __future__ import annotations

import json
import math
import os
from typing import Any

import torch

from . import folder, ranks


class Journal:
    def __init__(self, version: int) -> None:
        self.version = version
        self.path: str | None = None

    def write(self, kind: str, record: Any) -> None:
        """Appends a record. The first call creates the file, once the process knows its rank."""
        lines = [{kind: record}]
        if self.path is None:
            name = f"rank-{ranks.rank()}-{os.uname().nodename}-{os.getpid()}.jsonl"
            self.path = os.path.join(folder.PATH, name)
            process = {"version": self.version, "rank": ranks.rank(), "ranks": ranks.world_size()}
            lines.insert(0, {"process": {**process, "torch": torch.__version__}})
        with open(self.path, "a") as file:
            file.writelines(json.dumps(finite(line)) + "\n" for line in lines)


def finite(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
