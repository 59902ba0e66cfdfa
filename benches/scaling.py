"""How time and memory grow with ten times the layers, statements, steps and programs."""

from __future__ import annotations

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from machine import UNCHECKED, give_up

FACTOR = 10


class Series(NamedTuple):
    work: str
    size: int
    #: The command line for a size, where FILE stands for the program.
    command: str
    program: Callable[[int], str] = str


def training(layers: int) -> str:
    return f"""mesh(dp=2)
net = Sequential(Linear(32, 32), repeat={layers})
fully_shard(net, per_layer=True)
opt = AdamW(net, lr=1e-4, fused=True)
for i in range(20):
    x = randn([4, 32], at=[Shard(0)])
    y = forward(net, x)
    loss = sum(y)
    backward(loss)
    step(opt)
    zero_grad(opt)
"""


def chain(statements: int) -> str:
    """Every result stays alive, and one graph spans them all."""
    lines = ["mesh(dp=2)", "x0 = randn([8, 8], at=[Shard(0)], requires_grad=True)"]
    for index in range(statements):
        call = ["neg(x{})", "transpose(x{}, 0, 1)", "mul(x{}, -1)"][index % 3].format(index)
        lines.append(f"x{index + 1} = {call}")
    return "\n".join([*lines, f"loss = sum(x{statements})", "backward(loss)"])


SERIES = [
    Series("Layers, `bench`", 40, "bench FILE --steps 100", training),
    Series("Layers, `bench`", 400, "bench FILE --steps 100", training),
    Series("Layers, `leak`", 40, "leak FILE", training),
    Series("Layers, `run`", 40, "run FILE", training),
    Series("Statements, `run`", 2_000, "run FILE", chain),
    Series("Steps, `leak`", 10_000, "leak FILE --steps {}", lambda _: training(2)),
    Series("Programs, `check`", 5_000, "check --random-only --jobs 2 --cases {}"),
]


def measure(shardcheck: str, series: Series, size: int) -> tuple[float, float]:
    """Seconds, and the peak of resident MiB."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "FILE").write_text(series.program(size))
        command = [shardcheck, *series.command.format(size).split()]
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        # `run` does all its work even if a deep net's gradients vanish, which it calls unchecked.
        if process.returncode not in (0, UNCHECKED):
            give_up(command, f"exit status {process.returncode}")
        return time.perf_counter() - start, usage.ru_maxrss / 1024


def print_scaling(shardcheck: str, rounds: int) -> None:
    print("\n| What grows | From, to | Seconds | Ratio | Peak MiB | Ratio |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for series in SERIES:
        sizes = series.size, FACTOR * series.size
        runs = [[measure(shardcheck, series, size) for size in sizes] for _ in range(rounds)]
        cells = [series.work, "{:,}; {:,}".format(*sizes)]
        for figure in range(2):
            small, large = (statistics.median(run[at][figure] for run in runs) for at in range(2))
            cells += [f"{small:.3g}; {large:.3g}", f"{large / small:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
