"""One rank: it runs the lines of Python that the verifier sends, and reports the results."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import linecache
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from .. import collectives, torch_private
from ..clock import ThreadClock, native_id
from ..memory import census
from ..memory.inspection import GrowthInspection
from ..ops import database
from ..ops.trial import Trial
from . import blame, errors, observe, report, screen, support, wire
from .endless import endless_loop
from .ranks import Ranks, SimulatedRanks, simulate

PR_SET_PDEATHSIG = 1
# The verifier detects a hang long before this.
COLLECTIVE_TIMEOUT_SECONDS = 600
# A high threshold for automatic garbage collection. Explicit ones run between programs and before
# counts.
YOUNG_OBJECTS = 100_000


def main(order: dict[str, Any], index: int, device: str, descriptors: list[int]) -> NoReturn:
    folder = order["world"]
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            share_cores_in_turn()
        work, watch = (socket.socket(fileno=descriptor) for descriptor in descriptors)
        log = os.open(os.path.join(folder, f"{index}.log"), os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 2)
        os.dup2(log, 1)
        faulthandler.enable(all_threads=False)
        logging.disable(logging.WARNING)
        gc.set_threshold(YOUNG_OBJECTS)
        # PyTorch notes a stack for every shape that it derives, and would check its files.
        linecache.checkcache = lambda filename=None: None
        Rank(folder, index, order["ranks"], device, order["is_simulated"]).serve(work, watch)
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def share_cores_in_turn() -> None:
    """Keeps a thread that wakes from preempting the running one. Later threads inherit this.

    gloo's event thread spins while another thread holds a connection's lock. With more ranks than
    cores, it would preempt that very thread, and then spin for its whole time slice.
    """
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class Rank:
    def __init__(self, folder: str, index: int, size: int, device: str, is_simulated: bool) -> None:
        if is_simulated:
            simulate(size)
        else:
            join = support.join_on_gpu if device == "cuda" else support.join
            join(index, size, folder, COLLECTIVE_TIMEOUT_SECONDS)
        self.device, self.ranks = device, SimulatedRanks if is_simulated else Ranks
        self.blame_file = os.path.join(folder, f"{index}.blame")
        self.constants: dict[str, Any] = {"rank": index, "folder": folder, "device": device}
        self.meshes: dict[tuple[Any, ...], Any] = {}
        self.names: dict[str, Any] = {}
        self.inspection: GrowthInspection | None = None
        self.lines_run = 0
        self.has_warned = False
        warnings.showwarning = self.note_warning
        warnings.simplefilter("always", UserWarning)

    def note_warning(
        self, message: object, category: type, filename: str, *_: Any, **__: Any
    ) -> None:
        """Records a warning about a call of the program, and none about one of PyTorch."""
        self.has_warned |= filename in ("<program>", "<case>")

    def serve(self, work: socket.socket, watch: socket.socket) -> NoReturn:
        threading.Thread(target=self.answer_watcher, args=[watch], daemon=True).start()
        wire.send(work, {})
        while True:
            wire.send(work, *self.reply(*wire.receive(work)))

    def answer_watcher(self, watch: socket.socket) -> None:
        """Says how far the rank has come, even while it waits in a collective."""
        # The threads of gloo, NCCL and the driver do not count, since they poll while a rank hangs.
        clock = ThreadClock((b"pt_autograd",))
        while watch.recv(1):
            pythons = set(map(native_id, threading.enumerate())) - {threading.get_native_id()}
            progress = {"lines": self.lines_run, "busy": clock.seconds(pythons)}
            loop = endless_loop(threading.main_thread().ident or 0)
            wire.send(watch, {"collectives": collectives.begun(), "endless": loop, **progress})
        os._exit(1)

    def reply(self, request: dict[str, Any], elements: bytearray) -> tuple[dict[str, Any], bytes]:
        reply: dict[str, Any] = {}
        seen = bytearray()
        self.has_warned = False
        try:
            if "program" in request:
                self.begin(**request["program"])
            self.names["given"] = observe.decode(request["given"], elements, self.device)
            with contextlib.suppress(FileNotFoundError):
                os.remove(self.blame_file)
            if "task" in request:
                reply["result"] = self.run_task(request, seen)
            else:
                with self.mode(request):
                    reply["seconds"] = self.run(request)
            subjects = (eval(subject, self.names) for subject in request["subjects"])
            reply["observations"] = [observe.describe_shard(each, seen) for each in subjects]
        except (Exception, dist.checkpoint.CheckpointException) as error:
            reply["error"] = errors.describe(error)
        self.names["given"] = None
        if request["probe"]:
            reply.update(self.probe(request["probe"]))
        reply["warned"] = self.has_warned
        reply["collectives"] = collectives.begun()
        return reply, bytes(seen)

    def begin(self, axes: list[str], sizes: list[int], flattened: list[str]) -> None:
        self.names.clear()
        support.kept_parts().clear()
        # What earlier programs left would only slow the census down.
        if self.meshes:
            gc.collect()
            gc.freeze()
        else:
            # Only a process's first program is surveyed.
            census.freeze()
        key = (*axes, *sizes)
        if key not in self.meshes:
            self.meshes[key] = init_device_mesh(self.device, sizes, mesh_dim_names=tuple(axes))
        if flattened:
            torch_private.flatten_mesh(self.meshes[key][tuple(flattened)])
        self.names.update(vars(support), mesh=self.meshes[key], **self.constants)

    @contextlib.contextmanager
    def mode(self, request: dict[str, Any]) -> Iterator[None]:
        with contextlib.ExitStack() as modes:
            if request["screens"]:
                folder = os.path.dirname(self.constants["folder"])
                modes.enter_context(screen.screening(folder, keeps_fakes=request["keeps_fakes"]))
            if request["blames"]:
                modes.enter_context(blame.blaming(self.blame_file))
            yield

    def run_task(self, request: dict[str, Any], elements: bytearray) -> Any:
        """Runs a request for a bug report, or one of the op sweep."""
        [(kind, task)] = request["task"].items()
        if kind == "environment":
            return report.environment()
        if kind == "script":
            return report.run_script(task, self.constants["rank"], self.constants["folder"])
        if kind == "names":
            return list(database.entries())
        if kind == "samples":
            return database.samples(task["name"], task["seed"], self.device, elements)
        trial = Trial(task, self.names["given"], self.ranks(self.names["mesh"]))
        return trial.run(lambda: self.mode(request))

    def run(self, request: dict[str, Any]) -> float:
        lines = [compile(line, "<program>", "exec") for line in request["lines"]]
        if request["timed"]:
            dist.barrier()
        start = time.perf_counter()
        for line in lines:
            exec(line, self.names)
            self.lines_run += 1
        if request["timed"] and self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def probe(self, kind: str) -> dict[str, Any]:
        if kind == "count":
            return {"counts": census.quick_count()}
        if kind == "survey":
            return {"counts": census.survey()}
        if self.inspection is None:
            census.thaw()
            census.collect()
            self.inspection = GrowthInspection()
            self.inspection.trace()
        elif kind == "mark":
            self.inspection.mark()
        else:
            self.inspection.end_tracing()
            return {"explanation": self.inspection.finish()}
        return {}
