"""What the benchmarks share: the release build, and running its programs."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent
# The exit status of shardcheck, and so of a benchmark, that says that there is no verdict.
UNCHECKED = 3
TARGETS = """--bin=shardcheck --bench=add --bench=programs --example=distilgpt2
    --example=transformer_step --test=allocations"""


def give_up(command: Sequence[str], reason: object) -> NoReturn:
    print(f"error: {shlex.join(command)}: {reason}", file=sys.stderr)
    sys.exit(UNCHECKED)


def output(*command: str) -> str:
    """Ends the benchmark if the command fails."""
    try:
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        give_up(command, error)


def cpu_info() -> str:
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else ""


def has_bfloat16_products() -> bool:
    return re.search(r"\b(amx_bf16|avx512_bf16)\b", cpu_info()) is not None


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", cpu_info())
    return f"{model[1] if model else 'An unknown processor'}, {os.cpu_count()} cores"


class Build:
    """The paths of the programs, which one cargo command builds so that they share their crates."""

    def __init__(self) -> None:
        flags = ["--release", "--locked", "--message-format=json-render-diagnostics"]
        messages = map(json.loads, output("cargo", "build", *flags, *TARGETS.split()).splitlines())
        paths = {it["target"]["name"]: it["executable"] for it in messages if it.get("executable")}
        self.shardcheck: str = paths["shardcheck"]
        self.add: str = paths["add"]
        self.programs: str = paths["programs"]
        self.distilgpt2: str = paths["distilgpt2"]
        self.transformer_step: str = paths["transformer_step"]
        self.allocations: str = paths["allocations"]
