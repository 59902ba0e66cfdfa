"""Measures shardcheck beside PyTorch, alternating between them, and prints medians and ratios."""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

from machine import ROOT, Build, describe_machine, give_up, has_bfloat16_products, output
from scaling import print_scaling

PROGRAMS = 100
NATIVE_PASSES = 200


class Row(NamedTuple):
    """Both sides give milliseconds."""

    key: str
    work: str
    ours: Callable[[], float]
    theirs: Callable[[], float]
    target_ratio: float


class Sides:
    def __init__(self, python: str) -> None:
        self.python, self.build = python, Build()
        self.passing: list[str] = []

    def bench(self, program: str) -> float:
        report = json.loads(output(self.build.shardcheck, "bench", program, "--json"))
        return float(report["step_ms"])

    def over_mpi(self, program: str) -> float:
        return float(json.loads(output("ci/mpi", "bench", program))["step_ms"])

    def pytorch(self, work: str, ranks: int = 1) -> float:
        return float(output(self.python, "benches/pytorch_cpu.py", work, f"--ranks={ranks}"))

    def distilgpt2(self) -> float:
        text = output(self.build.distilgpt2, "--mesh", "dp=2")
        return statistics.median(float(ms) for ms in re.findall(r"(\d+) ms,", text)[1:])

    def programs(self, *flags: str) -> float:
        if not self.passing:
            cases = map(str, range(PROGRAMS))
            found = output(self.build.programs, "--python", self.python, "--select", *cases)
            self.passing = sorted(found.split(), key=int)
            print(f"{len(self.passing)} of {PROGRAMS} programs pass on PyTorch", file=sys.stderr)
        return float(output(self.build.programs, *flags, *self.passing))

    def rows(self) -> list[Row]:
        return [
            Row(
                "deep",
                "`fsdp-adamw` step, 1 rank",
                lambda: self.bench("fsdp-adamw"),
                lambda: self.pytorch("deep"),
                10,
            ),
            Row(
                "deep-unsharded",
                "The same, against PyTorch without FSDP",
                lambda: self.bench("fsdp-adamw"),
                lambda: self.pytorch("deep-unsharded"),
                1,
            ),
            Row(
                "deep-2",
                "`fsdp-adamw` step, 2 threads",
                lambda: self.bench("benches/fsdp-adamw-2.shard"),
                lambda: self.pytorch("deep", ranks=2),
                35,
            ),
            Row(
                "mpi",
                "`fsdp-adamw` step, 2 processes over MPI",
                lambda: self.over_mpi("benches/fsdp-adamw-2.shard"),
                lambda: self.pytorch("deep", ranks=2),
                10,
            ),
            Row(
                "wide",
                "Wide step, 1 rank",
                lambda: self.bench("benches/wide.shard"),
                lambda: self.pytorch("wide"),
                1.3,
            ),
            Row(
                "transformer-f32",
                "Transformer step, float32",
                lambda: self.bench("benches/transformer-f32.shard"),
                lambda: self.pytorch("transformer-f32"),
                1.25,
            ),
            Row(
                "transformer-bf16",
                "Transformer step, bfloat16",
                lambda: self.bench("benches/transformer-bf16.shard"),
                lambda: self.pytorch("transformer-bf16"),
                1.25,
            ),
            Row(
                "transformer-2",
                "Transformer step, 2 ranks against 2 threads",
                lambda: self.bench("benches/transformer-2.shard"),
                lambda: self.pytorch("transformer-2"),
                1.25,
            ),
            Row(
                "llama",
                "Llama step, float32",
                lambda: self.bench("benches/llama.shard"),
                lambda: self.pytorch("llama"),
                1.25,
            ),
            Row(
                "distilgpt2",
                "distilgpt2 step, 2 ranks",
                self.distilgpt2,
                lambda: self.pytorch("distilgpt2", ranks=2),
                1.5,
            ),
            Row(
                "add",
                "`add` of two 8x8 DTensors",
                lambda: float(output(self.build.add)),
                lambda: self.pytorch("add"),
                75,
            ),
            Row(
                "programs",
                "A random program, 2 jobs",
                lambda: self.programs(f"--passes={NATIVE_PASSES}"),
                lambda: self.programs("--python", self.python),
                500,
            ),
        ]


def duration(time_ms: float) -> str:
    for unit, scale in ("s", 1e-3), ("ms", 1.0), ("µs", 1e3):
        if time_ms * scale >= 1:
            return f"{time_ms * scale:.3g} {unit}"
    return f"{time_ms * 1e6:.3g} ns"


def print_row(row: Row, rounds: int) -> None:
    pairs = [(row.ours(), row.theirs()) for _ in range(rounds)]
    ours, theirs = (statistics.median(side) for side in zip(*pairs))
    ratio = theirs / ours
    cells = [row.work, duration(ours), duration(theirs), f"{ratio:.{2 if ratio < 10 else 0}f}"]
    target = f"{row.target_ratio:g}, {verdict(ratio >= row.target_ratio)}"
    print(f"| {' | '.join(cells)} | {target} |", flush=True)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def print_peak_memory(build: Build) -> None:
    def peak_mib(length: int) -> float:
        flags = f"--vocabulary=4096 --heads=4 --blocks=4 --batch=2 --steps=2 --time={length}"
        report = json.loads(output(build.transformer_step, *flags.split()))
        return float(report["peak_bytes"] / 2**20)

    short, long = peak_mib(512), peak_mib(4096)
    print(
        f"\nThe transformer's peak: {short:.0f} MiB at a sequence of 512 and {long:.0f} at 4,096, "
        f"{long / short:.1f} times; at most 9, {verdict(long <= 9 * short)}",
        flush=True,
    )


def print_search_rate(commands: list[str], label: str, flags: list[str], rounds: int) -> None:
    """`commands` are this build, and perhaps an earlier one, which take turns."""

    def rate(command: str) -> float:
        fixed = ["--random-only", "--keep-going", "--jobs=2", "--out=target/bench-out", "--json"]
        # A search of PyTorch has findings, and so exits with 1.
        run = subprocess.run([command, "check", *fixed, *flags], capture_output=True, check=False)
        if run.returncode > 1:
            give_up([command, *flags], run.stderr.decode())
        report = json.loads(run.stdout)
        if findings := report["findings"]:
            roots = {finding["root"] for finding in findings if "root" in finding}
            print(f"\n{command}: {len(findings)} findings, of {len(roots)} root causes", flush=True)
            print(*sorted(roots), file=sys.stderr)
        return float(report["programs"] / report["seconds"])

    turns = [[rate(command) for command in commands] for _ in range(rounds)]
    ours, *earlier = (statistics.median(side) for side in zip(*turns))
    ratio = "".join(f", {ours / other:.2f} times the earlier {other:,.1f}" for other in earlier)
    print(f"\n{label}: {ours:,.1f} programs a second{ratio}", flush=True)


def print_fuzzing_rate() -> None:
    flags = "-seed=1 -max_total_time=60 -len_control=0 -max_len=1024 -print_final_stats=1"
    command = f"SANITIZER=none ci/fuzz looping {flags} -entropic_scale_per_exec_time=1 2>&1"
    [rate] = re.findall(r"average_exec_per_sec: +(\d+)", output("bash", "-c", command))
    print(f"\nThe `looping` fuzz target: {rate} programs a second", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="ci/bench", description=__doc__)
    parser.add_argument("--python", required=True, metavar="PATH", help="a Python with PyTorch")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", nargs="+", metavar="KEY", help="such as: deep wide search")
    parser.add_argument(
        "--earlier", type=os.path.abspath, metavar="PATH", help="a build to compare searches with"
    )
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    # It may be relative to where the user is.
    python = os.path.abspath(arguments.python) if os.sep in arguments.python else arguments.python
    os.chdir(ROOT)
    version = output(python, "-c", "import torch; print(torch.__version__)").strip()
    sides = Sides(python)
    keys = [*(row.key for row in sides.rows()), "memory", "products"]
    keys += ["search", "search-torch", "looping", "allocations", "scaling"]
    chosen = arguments.only or keys
    if not set(chosen) <= set(keys):
        parser.error(f"--only takes: {' '.join(keys)}")

    print(f"{describe_machine()}; PyTorch {version}; medians of {arguments.rounds} rounds\n")
    print("| Work | shardcheck | PyTorch | Ratio | Target |\n| --- | ---: | ---: | ---: | --- |")
    for row in sides.rows():
        if row.key not in chosen:
            continue
        # Without such instructions a step takes PyTorch many seconds, and the ratio says nothing.
        if row.key == "transformer-bf16" and not has_bfloat16_products():
            print(f"| {row.work} | | | | not measured: this processor has no bfloat16 products |")
        else:
            print_row(row, arguments.rounds)
    if "memory" in chosen:
        print_peak_memory(sides.build)
    if "products" in chosen:
        crate = ["--manifest-path=benches/products/Cargo.toml", "--target-dir=target"]
        print("", output("cargo", "run", "--release", "--locked", *crate), sep="\n", flush=True)
    commands = [sides.build.shardcheck, *filter(None, [arguments.earlier])]
    if "search" in chosen:
        print_search_rate(commands, "`check --random-only`", ["--cases=10000"], arguments.rounds)
    if "search-torch" in chosen:
        flags = ["--target=torch", f"--python={python}", "--time=10m"]
        print_search_rate(commands, "The same on PyTorch", flags, rounds=1)
    if "looping" in chosen:
        print_fuzzing_rate()
    if "allocations" in chosen:
        log = output(sides.build.allocations, "--nocapture")
        print("", *re.findall("warm step: .*", log), sep="\n")
    if "scaling" in chosen:
        print_scaling(sides.build.shardcheck, arguments.rounds)


if __name__ == "__main__":
    main()
