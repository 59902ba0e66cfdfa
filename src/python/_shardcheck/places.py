"""Source lines as a report names them."""

from __future__ import annotations

import os
import re
import sysconfig

OWN_FOLDER = os.path.dirname(os.path.dirname(__file__))
PACKAGES = re.compile(r".*/(site|dist)-packages/")


def place(filename: str, line: int) -> str:
    """A library's file goes by its path in the package, and the user's by the working directory."""
    short = PACKAGES.sub("", filename).removeprefix(sysconfig.get_path("stdlib") + os.sep)
    return f"{short.removeprefix(os.getcwd() + os.sep)}:{line}"


def is_users(filename: str) -> bool:
    starts = ("<", OWN_FOLDER, sysconfig.get_path("stdlib"))
    return not (PACKAGES.match(filename) or filename.startswith(starts))
