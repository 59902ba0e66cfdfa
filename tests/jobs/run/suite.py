"""Runs the jobs of this folder under `resume` or `watch`, and checks each verdict.

Those under a trainer run only with --trainers. Their packages are in ../trainer-requirements.txt.
"""

import argparse
import functools
import os
import re
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
sys.path.append(str(Path(__file__).resolve().parent.parent / "audit"))

import drifting  # noqa: F401
import forked
import resuming  # noqa: F401
import torch
import torch._dynamo  # Optimizers import it, which would take each rank seconds.
from case import CASES


def flaws(case, status, report):
    findings, expected = [it for it in report["findings"] if not it["known"]], case.expected
    if status != expected.status:
        yield f"the exit status is {status}, not {expected.status}"
    elif findings and not findings[0]["cause"].startswith(expected.cause):
        yield f"the first cause is {findings[0]['cause']}, not {expected.cause}"
    elif len(findings) > 1:
        yield f"one mistake gives {len(findings)} findings"
    elif expected.line and all(expected.line not in it["text"] for it in findings[0]["lines"]):
        yield f"it points to no line with {expected.line!r}"
    text = "\n".join(details(report))
    yield from (f"it does not say {word!r}" for word in expected.words if word not in text)


def details(report):
    yield from (it["message"] for it in report["findings"])
    yield from report["problems"] + report.get("notes", [])
    yield from (": ".join(it) for it in report.get("resume", {}).get("parts", []))
    yield from (f"replicas: {it['tensors']}" for it in [report.get("replicas")] if it)


def start(case, folder, run, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.chdir(folder)
    sys.stdout.reconfigure(line_buffering=True)
    case(run).run()


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def check(case, arguments):
    began, folder = time.time(), Path(case.__name__).absolute()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    runs = [
        (ranks, functools.partial(start, case, folder, run, free_port()))
        for run, ranks in enumerate(case.ranks)
    ]
    if case.has_run_before:
        forked.launch(*runs[0], folder / "earlier")
    case.prepare(folder)
    before = {it: it.read_bytes() for it in folder.rglob("*") if it.is_file()}
    (folder / "known").write_text("\n".join(case.known))
    words = [*case.command, "--known", folder / "known"]
    status, report = forked.check(arguments.shardcheck, words, runs, folder / "out")
    found = list(flaws(case, status, report))
    found += [
        f"{it} was changed" for it in before if not it.exists() or it.read_bytes() != before[it]
    ]
    causes = " ".join(it["cause"] for it in report["findings"])
    outcome, seconds = "FAILED" if found else "ok", time.time() - began
    print(f"{outcome:6} {case.__name__:36} {seconds:5.1f} s {report['verdict']} {causes}")
    if found or arguments.verbose:
        tail = (folder / "out/log").read_text(errors="replace").splitlines()[-12:] if found else []
        for text in *found, *details(report), *tail:
            print("    " + text.replace("\n", "\n    "))
    return not found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="patterns of jobs")
    parser.add_argument("--shardcheck", required=True, type=os.path.abspath)
    parser.add_argument("--trainers", action="store_true", help="run the jobs under trainers")
    parser.add_argument("--out", help="a folder in which to keep the reports and checkpoints")
    parser.add_argument("--verbose", action="store_true")
    arguments = parser.parse_intermixed_args()
    if arguments.trainers:
        CASES.clear()
        import trainers  # noqa: F401
    names = [it for it in CASES if any(re.fullmatch(p, it) for p in arguments.names or [".*"])]
    with tempfile.TemporaryDirectory() as scratch:
        os.makedirs(arguments.out or scratch, exist_ok=True)
        os.chdir(arguments.out or scratch)
        right = sum(check(CASES[name], arguments) for name in names)
    print(f"{right} of {len(names)} as expected, on PyTorch {torch.__version__}")
    return 0 if names and right == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
