"""Audits the jobs of this folder, in their healthy forms and with their planted mistakes.

A healthy job must pass with every gradient compared. A mistake must give one finding, which names a
line that has the comment `# planted`. The packages are in ../trainer-requirements.txt.
"""

import argparse
import json
import os
import re
import runpy
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
sys.path.append(str(Path(__file__).resolve().parent.parent / "audit"))

import forked

FOLDER = Path(__file__).resolve().parent
MARK, MOST_LINES = "# planted", 8
DTYPES, WITH_FLOAT16 = ("float32", "bfloat16"), ("float32", "bfloat16", "float16")
NO_TWIN = ("--no-twin",)


class Job(NamedTuple):
    name: str
    script: str
    arguments: str = ""
    flags: tuple = ()
    dtypes: tuple = DTYPES
    ranks: int = 2


JOBS = [
    Job("ddp", "with_pytorch.py", "ddp"),
    Job("fsdp1", "with_pytorch.py", "fsdp1"),
    Job("fsdp1-orig", "with_pytorch.py", "fsdp1-orig"),
    Job("fsdp2", "with_pytorch.py", "fsdp2"),
    Job("deepspeed-zero1", "with_deepspeed.py", "zero1", dtypes=WITH_FLOAT16),
    Job("deepspeed-zero2", "with_deepspeed.py", "zero2", dtypes=WITH_FLOAT16),
    Job("deepspeed-zero3", "with_deepspeed.py", "zero3", dtypes=WITH_FLOAT16),
    Job("deepspeed-pipeline", "with_deepspeed.py", "pipeline", NO_TWIN, WITH_FLOAT16),
    Job("transformers-trainer", "with_transformers.py", "trainer"),
    Job("transformers-fsdp", "with_transformers.py", "fsdp"),
    Job("transformers-tp", "with_transformers.py", "tp"),
    Job("trl-sft", "with_trl.py", "sft"),
    Job("trl-dpo", "with_trl.py", "dpo"),
    Job("trl-grpo", "with_trl.py", "grpo"),
    Job("lightning", "with_lightning.py"),
    Job("titan-1f1b", "with_torchtitan.py", "1F1B", NO_TWIN),
    Job("titan-interleaved", "with_torchtitan.py", "Interleaved1F1B", NO_TWIN),
    Job("hand-tensor", "tensor_parallel.py", "", NO_TWIN),
    Job("hand-sequence", "tensor_parallel.py", "--sequence", NO_TWIN),
    Job("hand-expert", "expert_parallel.py", "", NO_TWIN),
    Job("hand-context-gather", "context_parallel.py", "gather", NO_TWIN),
    Job("hand-context-ring", "context_parallel.py", "ring", NO_TWIN),
    Job("hand-pipeline", "pipeline_parallel.py", "", NO_TWIN),
]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run_forked(job, command, shardcheck, out):
    """The exit status, and the report unless `shardcheck` is None."""
    import torch._dynamo  # noqa: F401 (optimizers import it, which would take each rank seconds)

    port = free_port()

    def rank():
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        sys.argv = command
        sys.stdout.reconfigure(line_buffering=True)
        runpy.run_path(command[0], run_name="__main__")

    if shardcheck is None:
        return forked.launch(job.ranks, rank, out / "log"), None
    return forked.audit(shardcheck, job.flags, job.ranks, rank, out)


def run_torchrun(job, command, shardcheck, out):
    """The exit status, and the report unless `shardcheck` is None."""
    audit = [shardcheck, "audit", "--json", "--out", out, *job.flags, "--"] if shardcheck else []
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(job.ranks)]
    with open(out / "log", "w") as log:
        done = subprocess.run(
            ["timeout", str(forked.TIMEOUT_SECONDS), *audit, *torchrun, *command],
            stdout=subprocess.PIPE if shardcheck else log,
            stderr=log,
        )
    return done.returncode, json.loads(done.stdout) if shardcheck else None


def flaws_of_healthy(status, report):
    if status != 0:
        yield f"the exit status is {status}, not 0"
    checks = report.get("audit", {}).get("checks", [])
    counts = next((it for it in checks if it["check"] == "gradients"), {})
    if not counts.get("agree") or counts["differ"] or counts["not_compared"]:
        yield f"not every gradient was compared and agrees: {counts}"


def flaws_of_mistake(status, report):
    findings = report["findings"]
    if status != 1:
        yield f"the exit status is {status}, not 1"
    if len(findings) != 1:
        yield f"there are {len(findings)} findings, not 1"
    for finding in findings[:1]:
        lines = finding.get("lines", [])
        if len(lines) > MOST_LINES:
            yield f"the finding names {len(lines)} lines, which is over {MOST_LINES}"
        if not any(MARK in it["text"] for it in lines):
            yield "the finding names no planted line"


def figures(report):
    gradients = report.get("audit", {}).get("gradients", [])
    tolerances = [
        it["tolerance"] / it["norm"] for it in gradients if it["tolerance"] and it["norm"]
    ]
    shares = [(it["error"] or 0) / it["tolerance"] for it in gradients if it["tolerance"]]
    median = f"{statistics.median(tolerances):.1e}" if tolerances else "-"
    largest = f"{max(shares):.3g}" if shares else "-"
    return (
        f"{report['verdict']:9} {len(gradients):3} gradients,"
        f" tolerance/norm {median:>7}, error/tolerance {largest}"
    )


def details(report):
    for finding in report["findings"]:
        yield finding["message"]
        yield from (f"  {it['file']}:{it['line']}: {it['text']}" for it in finding.get("lines", []))
    yield from report["problems"]


def check(job, dtype, form, arguments):
    """Prints one run's outcome, and gives whether it was as expected."""
    name, start = f"{job.name} {dtype} {form}", time.time()
    out = Path(name.replace(" ", "-")).absolute()
    out.mkdir(exist_ok=True)
    (out / "log").write_text("")
    command = [str(FOLDER / job.script), *job.arguments.split(), "--dtype", dtype]
    command += ["--mistake"] if form == "mistake" else []
    run = run_torchrun if arguments.torchrun else run_forked
    try:
        status, report = run(job, command, None if arguments.plain else arguments.shardcheck, out)
    except (RuntimeError, json.JSONDecodeError) as error:
        flaws, report = [f"there is no report: {error}"], None
    else:
        if arguments.plain:
            flaws = [f"the job's exit status is {status}"] if status else []
        else:
            judge = flaws_of_mistake if form == "mistake" else flaws_of_healthy
            flaws = list(judge(status, report))
    outcome, seconds = "FAILED" if flaws else "ok", time.time() - start
    print(f"{outcome:6} {name:38} {seconds:5.1f} s {figures(report) if report else ''}".rstrip())
    if flaws:
        tail = (out / "log").read_text(errors="replace").splitlines()[-15:]
        for text in *flaws, *(details(report) if report else ()), *tail:
            print("    " + text.replace("\n", "\n    "))
    sys.stdout.flush()
    return not flaws


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="patterns of jobs, such as 'deepspeed-.*'")
    parser.add_argument("--shardcheck", type=os.path.abspath)
    parser.add_argument(
        "--dtype", choices=WITH_FLOAT16, action="append", help="float16 runs only if it is named"
    )
    parser.add_argument("--only", choices=["healthy", "mistake"])
    parser.add_argument("--out", help="a folder in which to keep the reports and logs")
    parser.add_argument("--torchrun", action="store_true", help="start the ranks with torchrun")
    parser.add_argument("--plain", action="store_true", help="run the jobs without shardcheck")
    arguments = parser.parse_intermixed_args()
    if not arguments.shardcheck and not arguments.plain:
        parser.error("give --shardcheck or --plain")
    runs = [
        (job, dtype, form)
        for job in JOBS
        if any(re.fullmatch(it, job.name) for it in arguments.names or [".*"])
        for dtype in job.dtypes
        if dtype in (arguments.dtype or DTYPES)
        for form in ([arguments.only] if arguments.only else ["healthy", "mistake"])
    ]
    with tempfile.TemporaryDirectory() as scratch:
        os.makedirs(arguments.out or scratch, exist_ok=True)
        os.chdir(arguments.out or scratch)
        right = sum(check(*run, arguments) for run in runs)
    print(f"{right} of {len(runs)} as expected")
    return 0 if runs and right == len(runs) else 1


if __name__ == "__main__":
    sys.exit(main())
