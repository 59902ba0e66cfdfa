"""Runs `shardcheck audit` from a test.

```python
def test_training_is_right():
    shardcheck.audit(["torchrun", "--nproc-per-node", "2", "train.py"]).assert_passed()
```
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Union

__all__ = ["Report", "audit"]

PathLike = Union[str, "os.PathLike[str]"]


@dataclass(frozen=True, repr=False)
class Report:
    """The result of an audit."""

    status: int
    """The command's exit status: 0 for a pass, 1 for a finding, and 3 if something is unchecked."""
    json: dict[str, Any]
    """The whole of `report.json`."""
    out: Path
    """The folder with `report.html` and the records."""

    @property
    def findings(self) -> list[dict[str, Any]]:
        """The findings that `known` does not list, each with its `cause`, `message` and `lines`."""
        return [each for each in self.json["findings"] if not each["known"]]

    @property
    def problems(self) -> list[str]:
        """Why something could not be checked."""
        return list(self.json["problems"])

    def assert_passed(self) -> None:
        """Raises an `AssertionError` with the findings, unless everything was checked and right."""
        __tracebackhide__ = True
        if self.status != 0:
            raise AssertionError(str(self))

    def __str__(self) -> str:
        lines = [f"shardcheck audit: {self.json['verdict']}"]
        for finding in self.findings:
            headline, *notes = finding["message"].splitlines()
            lines += ["", f"error[{finding['cause']}]: {headline}"]
            for each in finding.get("lines", ()):
                place = f"{each['file']}:{each['line']}"
                lines += [f"  {place}: {each['label']}", f"      {each['text'].strip()}"]
            lines += [f"  = {note}" for note in notes]
        lines += [f"unchecked: {problem}" for problem in self.problems]
        return "\n".join([*lines, "", f"report: {self.out / 'report.html'}"])

    def __repr__(self) -> str:
        return f"<shardcheck.Report {self.json['verdict']} {[f['cause'] for f in self.findings]}>"


def audit(
    command: Sequence[PathLike],
    *,
    steps: int | None = None,
    after: int | None = None,
    twin: str | None = None,
    no_twin: bool = False,
    known: PathLike | None = None,
    out: PathLike | None = None,
    cwd: PathLike | None = None,
    env: Mapping[str, str] | None = None,
) -> Report:
    """Audits the first steps of a training command, and then ends it.

    The keywords are the flags of `shardcheck audit`, and the `cwd` and `env` of `subprocess.run`.
    Without `out`, the report goes to a new temporary folder, so that tests can run side by side.
    The job's output goes to standard error, which pytest shows when a test fails.
    """
    if isinstance(command, (str, os.PathLike)):
        raise TypeError(f"the command must be a list of words, such as {str(command).split()}")
    folder = Path(out or tempfile.mkdtemp(prefix="shardcheck-")).absolute()
    values = {
        "out": folder,
        "steps": steps,
        "after": after,
        "twin": twin,
        "known": known and Path(known).absolute(),
    }
    flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
    flags += ["--no-twin"] if no_twin else []
    words = [executable(), "audit", "--json", *flags, "--", *map(str, command)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, cwd=cwd, env=env) as process:
        try:
            output, _ = process.communicate()
        except BaseException:
            # Killing the command, as after a test's timeout, would leave the job running.
            process.terminate()
            process.communicate()
            raise
    if not output:
        status = process.returncode
        raise RuntimeError(f"shardcheck exited with {status} and no report; see its standard error")
    return Report(process.returncode, json.loads(output), folder)


def executable() -> str:
    """The command that was installed with this package, even if its folder is not on the path."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    found = shutil.which("shardcheck", path=os.pathsep.join(folders))
    if found is None:
        raise FileNotFoundError("the `shardcheck` command is neither beside Python nor on the path")
    return found
