"""A fork server: it imports PyTorch once, and forks every rank from that state.

It runs no tensor op and starts no thread, so a fork of it is as good as a new interpreter.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import shutil
import signal
import socket
import sys
import warnings
from typing import Any, NoReturn

from .. import torch_private
from ..memory import census
from . import reproducer, wire

OLDEST = (2, 8)
MOST_LINKS = 128


def main(folder: str, device: str) -> NoReturn:
    link = socket.socket(fileno=0)
    worlds: dict[str, list[int]] = {}

    def end(*_: object) -> NoReturn:
        for process in itertools.chain([os.getpid()], *worlds.values()):
            tidy_after(process)
        shutil.rmtree(folder, ignore_errors=True)
        # This process leads the process group of all ranks, so this kills them too.
        os.killpg(0, signal.SIGKILL)
        os._exit(1)

    signal.signal(signal.SIGTERM, end)
    warnings.simplefilter("ignore")
    try:
        greeting = load(device)
    except Exception as error:
        greeting = {"problem": f"{type(error).__name__}: {error}"}
    with contextlib.suppress(EOFError, OSError):
        wire.send(link, greeting)
        serve(link, device, worlds)
    end()


def load(device: str) -> dict[str, Any]:
    import torch

    version = str(torch.__version__)
    if tuple(int(number) for number in version.split(".")[:2]) < OLDEST:
        return {"problem": f"its PyTorch is {version}, and the oldest that works is 2.8"}
    if not torch.distributed.is_available():
        return {"problem": f"its PyTorch {version} was built without torch.distributed"}
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    if device == "cuda" and not (gpus and torch.distributed.is_nccl_available()):
        return {"problem": f"its PyTorch {version} finds no GPU, or has no NCCL"}
    importlib.import_module(".rank", __package__)
    for name in torch_private.LAZY_MODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    # A collection in a fork would otherwise write to, and so copy, every page of the heap.
    census.freeze()
    return {
        "torch": version,
        "python": sys.version.split()[0],
        "support": reproducer.defined(),
        # Simulated ranks take extra processes, which a GPU has no room for.
        "simulates": device == "cpu" and torch_private.LOCAL_TENSOR in sys.modules,
    }


def serve(link: socket.socket, device: str, worlds: dict[str, list[int]]) -> NoReturn:
    killed: list[int] = []
    while True:
        _, descriptors, _, _ = socket.recv_fds(link, 1, MOST_LINKS)
        order, _ = wire.receive(link)
        if "code" in order:
            wire.send(link, reproducer.needed_by(order["code"]))
        elif descriptors:
            worlds[order["world"]] = fork(order, descriptors, device)
        else:
            for process in worlds.pop(order["world"], []):
                # The rank has not been reaped, so its pid cannot have been reused.
                os.kill(process, signal.SIGKILL)
                tidy_after(process)
                killed.append(process)
        killed = [process for process in killed if os.waitpid(process, os.WNOHANG)[0] == 0]


def tidy_after(process: int) -> None:
    """LLVM's OpenMP leaves a file behind for each process that is killed."""
    with contextlib.suppress(OSError):
        os.remove(f"/dev/shm/__KMP_REGISTERED_LIB_{process}_{os.getuid()}")


def fork(order: dict[str, Any], descriptors: list[int], device: str) -> list[int]:
    """Forks one rank for each two descriptors. If a fork fails, the verifier sees them close."""
    from . import rank

    processes, size = [], len(descriptors) // 2
    with contextlib.suppress(OSError):
        for index in range(size):
            process = os.fork()
            if process == 0:
                links = descriptors[2 * index : 2 * index + 2]
                for other in {0, *descriptors} - set(links):
                    os.close(other)
                rank.main(order, index, device, links)
            processes.append(process)
    for descriptor in descriptors:
        os.close(descriptor)
    return processes
