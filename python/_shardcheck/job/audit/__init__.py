"""The probe of `shardcheck audit`. It measures a job, and the command judges the measurements.

`patches` hooks an `Auditor` into PyTorch. It records the job's `forwards` on a `tape`, and reverses
that after each backward, which gives the true gradient of each of the optimizer's `parameters`. At
an optimizer's step (`steps`) it works out which ranks hold `copies`, replays a divided forward on
an unsharded `twin`, predicts the `update`, and writes a `sketch` of every tensor. Sketches add up
across ranks, so the command needs only the ranks' files.
"""

import importlib

from .. import guard
from ..imports import after_import
from ..stall_monitor import StallMonitor


def install(monitor: StallMonitor) -> None:
    """Patches PyTorch once the job imports it, so that other Python processes pay nothing."""
    after_import(
        {"torch": lambda _: importlib.import_module(".patches", __name__).install(monitor)}
    )


class Unsupported(Exception):
    """Something cannot be compared. The message completes "it was not compared, because ..."."""


def describe(error: BaseException, subject: str) -> str:
    return str(error) if isinstance(error, Unsupported) else guard.describe(error, subject)
