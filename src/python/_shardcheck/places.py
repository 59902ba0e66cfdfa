"""Source lines as a report names them."""

from __future__ import annotations

import os
import re
import sysconfig

OWN_FOLDER = os.path.dirname(os.path.dirname(__file__))
# Asking for it loads a large module, which must be over before the first count.
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
PACKAGES = re.compile(r".*/(site|dist)-packages/")


def place(filename: str, line: int) -> str:
    """A library's file goes by its path in the package, and the user's by the working directory."""
    short = PACKAGES.sub("", filename).removeprefix(STANDARD_LIBRARY + os.sep)
    return f"{short.removeprefix(os.getcwd() + os.sep)}:{line}"


def is_users(filename: str) -> bool:
    starts = ("<", OWN_FOLDER, STANDARD_LIBRARY)
    return not (PACKAGES.match(filename) or filename.startswith(starts))
