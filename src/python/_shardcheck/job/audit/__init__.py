"""The probe of `shardcheck audit`. It measures a job and its unsharded twin, and judges nothing.

`patches` ties an `Auditor` into PyTorch. The auditor records each outermost forward (`calls`) and
the gradients that reach it (`graph`). At an optimizer's step it replays them (`replay`) on a copy
of the model without shards (`twin`), predicts the update (`update`), and writes a `sketch` of every
tensor. Sketches add up across ranks, so the command needs only the ranks' files.
"""

import importlib
from typing import Any

from ..imports import after_import


def install() -> None:
    """A Python that never imports PyTorch pays nothing."""

    def patches() -> Any:
        return importlib.import_module(".patches", __name__)

    after_import(
        {
            "torch": lambda _: patches().install(),
            "torch._dynamo.eval_frame": lambda module: patches().hide_from_compiler(module),
        }
    )


class Unsupported(Exception):
    """Something cannot be compared. The message completes "it was not compared, because ..."."""


def describe(error: BaseException, subject: str) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    text = (str(error).strip().splitlines() or [""])[0]
    return f"{subject} failed with {type(error).__name__}: {text[:300]}"
