"""The probe of `shardcheck resume`, which runs a job twice. The command compares the two runs.

A `recorder` writes the `state` of the training at each optimizer step. In the first run it goes on
until some steps after the first of the job's `checkpoints`, and in the second it takes as many.
`files` keeps the job from overwriting a checkpoint that was there before, and notes what it loads.
"""

import importlib

from ..imports import after_import
from ..stall_monitor import StallMonitor


def install(monitor: StallMonitor) -> None:
    """Every Python process of the job guards the files. Only those that import PyTorch record."""
    files = importlib.import_module(".files", __name__).Files(monitor)
    after_import(
        {"torch": lambda _: importlib.import_module(".recorder", __name__).install(monitor, files)}
    )
