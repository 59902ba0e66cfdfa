"""Checks jobs whose ranks are forked from this interpreter, which has imported PyTorch already.

`shardcheck` is given a command that only hands its environment over and waits for a status.
The ranks take that environment and run its `sitecustomize`, as a new interpreter would.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

HAND_OVER = (
    'export STATUS="$0/$$" && mkfifo "$STATUS" && env -0 >"$0/new" && mv "$0/new" "$0/environment"'
    ' && read -r s <"$STATUS"; exit $s'
)
TIMEOUT_SECONDS = 600


def audit(shardcheck, flags, ranks, function, out):
    return check(shardcheck, ["audit", *flags], [(ranks, function)], out)


def check(shardcheck, words, runs, out):
    """The exit status and the report. The ranks' output goes to `out`/log.

    `runs` has the number of ranks and their function for each time that the command starts the job.
    """
    out = Path(out).absolute()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        command = [shardcheck, *words, "--json", "--out", out, "--", "sh", "-c", HAND_OVER, folder]
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE)
        handed, pipes = Path(folder, "environment"), []
        for ranks, function in runs:
            while not handed.exists() and process.poll() is None:
                time.sleep(0.005)
            if not handed.exists():
                break
            environment = dict(it.split("=", 1) for it in handed.read_text().split("\0") if it)
            handed.unlink()
            status = launch(ranks, function, out / "log", environment)
            # The command is gone if it has ended the job, so opening must not wait for a reader.
            pipes.append(os.open(environment["STATUS"], os.O_RDWR))
            os.write(pipes[-1], f"{status}\n".encode())
        _, errors = process.communicate()
        for pipe in pipes:
            os.close(pipe)
        output.seek(0)
        report = output.read()
    if not report:
        raise RuntimeError(f"shardcheck failed: {errors.decode()}")
    return process.returncode, json.loads(report)


def compare(shardcheck, first, second):
    done = subprocess.run([shardcheck, "compare", "--json", first, second], capture_output=True)
    return done.returncode, json.loads(done.stdout)


def launch(ranks, function, log, environment=None):
    """Runs `function` on each rank, and gives 0 if all succeed. One that fails ends the others."""
    Path(log).write_text("")
    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as folder:
        children = set()
        for rank in range(ranks):
            child = os.fork()
            if child == 0:
                os.environ.update(environment or {}, RENDEZVOUS=f"file://{folder}/store")
                os._exit(run_rank(rank, ranks, function, log, environment is not None))
            children.add(child)
        return wait_for(children)


def run_rank(rank, ranks, function, log, is_audited):
    status = 1
    try:
        signal.alarm(TIMEOUT_SECONDS)
        file = os.open(log, os.O_WRONLY | os.O_APPEND)
        os.dup2(file, 1)
        os.dup2(file, 2)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        if is_audited:
            sys.path.insert(0, os.environ["PYTHONPATH"].split(os.pathsep)[0])
            sys.modules.pop("sitecustomize", None)
            importlib.import_module("sitecustomize")
        function()
        status = 0
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    return status


def wait_for(children):
    failed = 0
    while children:
        time.sleep(0.01)
        for child in list(children):
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                children.remove(child)
                failed |= status != 0
        for child in children if failed else ():
            os.kill(child, signal.SIGKILL)
    return int(failed)
