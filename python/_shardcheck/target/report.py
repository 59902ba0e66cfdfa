"""What PyTorch's bug template asks for: the reproducer's traceback, and `collect_env`."""

from __future__ import annotations

import linecache
import traceback
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import CheckpointException

from ..places import PACKAGES

SCRIPT = "repro.py"


def environment() -> str:
    from torch.utils import collect_env

    return str(collect_env.get_pretty_env_info())


def run_script(text: str, rank: int, folder: str) -> None:
    """Runs the `main` of a reproducer on this rank, and writes its traceback to `folder`."""
    linecache.cache[SCRIPT] = (len(text), None, text.splitlines(keepends=True), SCRIPT)
    names: dict[str, Any] = {"__name__": "repro"}
    exec(compile(text, SCRIPT, "exec", dont_inherit=True), names)
    # This rank has joined its process group already.
    names["join"] = names["join_on_gpu"] = lambda *_: None
    try:
        names["main"](rank, folder)
    except (Exception, CheckpointException) as error:
        below_this_frame = error.__traceback__ and error.__traceback__.tb_next
        lines = "".join(traceback.format_exception(type(error), error, below_this_frame))
        # The report is public, and a path may hold a user's name.
        short = [PACKAGES.sub('  File "', line) for line in lines.splitlines()]
        Path(folder, f"{rank}.traceback").write_text("\n".join(short))
        raise
