"""Records the state of the training at each optimizer step, and ends the job after the last."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from .. import ending, graphs, guard, optimizer_steps, patching, ranks, sites
from ..audit import calls, nested, origins, peers, precision, update, wrappers
from ..audit.isolation import unobserved
from ..guard import Function
from ..journal import Journal
from ..stall_monitor import StallMonitor
from . import checkpoints, state
from .files import Files, shown

VERSION = 1
# The steps that are compared, unless the job saves more often or the user asks for another number.
STEPS = 3
# Tensors are recorded from the first save on, and in the first steps. Steps as short as those of a
# test may pass before another thread begins to save.
EARLY_STEPS = 8
# A second run that repeats old batches or rates is recognized within this many first steps.
REMEMBERED_STEPS, STEPS_WITH_ROWS = 2000, 64


class Forward:
    """An outermost call of a trainable module. It counts once a backward has reached it."""

    def __init__(self, module: Module, arguments: Any) -> None:
        self.module, self.random = module, state.random_states()
        # A tensor that needs a gradient is another module's output, or another stage's.
        inputs = [each for _, each in nested.tensors(arguments) if not each.requires_grad]
        self.batch = state.batch(inputs)
        kinds = ("cuda", "cpu") if torch.cuda.is_initialized() else ("cpu",)
        self.dtypes = {calls.autocast_dtype(module, kind) or torch.float64 for kind in kinds}
        self.is_reached = False

    def finish(self, result: Any) -> None:
        for _, tensor in calls.floats(result, enters_objects=True):
            self.dtypes.add(tensor.dtype)
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self.note_reached)

    def note_reached(self, _: Any) -> None:
        self.is_reached = True


class Recorder:
    def __init__(self, monitor: StallMonitor, files: Files) -> None:
        self.monitor, self.files, self.journal = monitor, files, Journal(VERSION)
        self.counter = optimizer_steps.StepCounter(lambda: True)
        self.is_first_run = os.environ["SHARDCHECK_RESUME_RUN"] == "first"
        self.asked_steps, self.told_save, self.calls_in_step = (
            int(os.environ[f"SHARDCHECK_RESUME_{name}"]) for name in ("STEPS", "SAVE", "CALLS")
        )
        self.last_step = None if self.is_first_run else self.asked_steps
        # The step after which this rank first saved, and the optimizers' steps in this round.
        self.saved_after: int | None = None
        self.calls = 0
        self.is_in_real_step = False
        self.forwards: list[Forward] = []
        self.local = threading.local()
        self.scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        # The names of the weights that this step has recorded, by their ids.
        self.names: dict[int, str] = {}
        self.random_before: dict[str, str] = {}
        # What tells a checkpoint from other saved data.
        self.weight_names: set[str] = set()
        self.storages: set[int] = set()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with torch.no_grad(), unobserved():
            yield

    def is_listening(self) -> bool:
        is_inner = getattr(self.local, "is_in_forward", False)
        return not (is_inner or graphs.capturing or wrappers.is_in_backward())

    def forward(self, original: Function, module: Module, /, *given: Any, **keywords: Any) -> Any:
        forward = None
        # Another rank may have saved just now, so no forward can be left out.
        if torch.is_grad_enabled() and is_trainable(module):
            with self.working():
                forward = Forward(module, (given, keywords))
        self.local.is_in_forward = True
        try:
            result = original(module, *given, **keywords)
        finally:
            self.local.is_in_forward = False
        if forward is not None:
            forward.finish(result)
            self.forwards.append(forward)
        return result

    def note_save(self, saved: Any, path: Any) -> None:
        steps = self.counter.steps
        if steps and checkpoints.is_checkpoint(saved, self.weight_names, self.storages):
            self.saved_after = self.saved_after or steps
            name = shown(os.path.abspath(path)) if isinstance(path, (str, os.PathLike)) else None
            lines = lines_here("the checkpoint is saved here")
            self.journal.write("save", {"step": steps, "path": name, "lines": lines})

    def before_step(self, optimizer: Any) -> None:
        if graphs.capturing:
            return guard.detach("the job captures its step in a CUDA graph; turn CUDA graphs off")
        with self.working():
            self.is_in_real_step = self.counter.is_real(optimizer)
            if self.is_in_real_step:
                if self.counter.begins_step(optimizer):
                    self.begin_step(optimizer)
                self.record_call(optimizer)

    def begin_step(self, optimizer: Any) -> None:
        step, self.files.is_training = self.counter.steps, True
        self.calls_in_step, self.calls = self.calls or self.calls_in_step, 0
        self.names = {}
        if self.last_step is not None:
            return self.end() if step > self.last_step else None
        has_resumed = step == 1 and state.has_history(update.innermost(optimizer))
        saved_after = self.told_save or self.saved_after
        # Often only one rank saves, and all must stop after the same step.
        others = peers.exchange([saved_after, has_resumed])
        if any(has_resumed for _, has_resumed in others):
            self.journal.write("resumed", state.step_count(update.innermost(optimizer)))
            self.end()
        first = min((each for each, _ in others if each and each < step), default=None)
        if first is not None:
            # A job that saves every n steps is ended just before its second save.
            self.last_step = max(first + (self.asked_steps or min(STEPS, first)), step)
            self.journal.write("saved", first)

    def record_call(self, outer: Any) -> None:
        step, optimizer = self.counter.steps, update.innermost(outer)
        forwards, self.forwards = [each for each in self.forwards if each.is_reached], []
        models = named([origins.outermost(each.module) for each in forwards])
        is_whole = self.last_step is not None or step <= EARLY_STEPS
        self.calls += 1
        if not (is_whole or step <= REMEMBERED_STEPS):
            return
        keeps_rows = is_whole or step <= STEPS_WITH_ROWS
        record = {
            "step": step,
            "at": time.time(),
            "optimizer": type(optimizer).__name__,
            "settings": [update.settings(group) for group in outer.param_groups],
            "batches": [each.batch | ({} if keeps_rows else {"rows": []}) for each in forwards],
        }
        if is_whole:
            # A forecast takes a moment, and only that of the first step after a save is compared.
            forecasts = self.last_step is not None if self.is_first_run else step == 1
            now = state.random_states()
            record["state"] = {
                "tensors": state.tensors(optimizer, models, self.names),
                "count": state.step_count(optimizer),
                "schedules": state.schedules(outer) if forecasts else [],
                "scales": state.loss_scales(list(self.scalers), models),
                "random": [self.random_before, forwards[0].random if forwards else now, now],
                "amplitude": precision.amplitude(d for each in forwards for d in each.dtypes),
            }
        self.journal.write("call", record)
        if step == 1:
            names = (n for each in models.values() for n in wrappers.parameter_names(each).values())
            self.weight_names.update(map(checkpoints.last_word, names))
            self.storages.update(
                filter(None, map(checkpoints.address, update.tensors_of(optimizer)))
            )

    def after_step(self, _: Any) -> None:
        self.monitor.note_step()
        if self.is_in_real_step:
            self.random_before = state.random_states()
            if self.counter.steps == self.last_step and self.calls >= self.calls_in_step:
                self.end()

    def end(self) -> None:
        # A rank without the probe cannot be paused, and would run its error handling when the
        # others are killed.
        ranks.require_all()
        if not guard.is_detached:
            ending.hold(self.monitor)


def is_trainable(module: Module) -> bool:
    return any(each.requires_grad for each in module.parameters())


def named(modules: list[Module]) -> dict[str, Module]:
    """The different models, by the prefix of their tensors' names. The first has none."""
    models = enumerate({id(each): each for each in modules}.values())
    kinds = ((at, wrappers.original_class(wrappers.unwrapped(each)), each) for at, each in models)
    return {f"{kind.__name__}#{at + 1}:" if at else "": each for at, kind, each in kinds}


def lines_here(label: str) -> list[dict[str, Any]]:
    return [sites.record(each, label) for each in sites.here().lines()]


def install(monitor: StallMonitor, files: Files) -> None:
    recorder = Recorder(monitor, files)
    files.lines = lambda: lines_here("the checkpoint is loaded here")
    patching.hide_from_compiler(Files.hook.__code__)
    origins.follow_registrations()
    patching.around(Module, "__call__", recorder.is_listening, recorder.forward)
    guard.surround(
        torch.amp.GradScaler, "scale", lambda scaler, *_, **__: recorder.scalers.add(scaler)
    )
    checkpoints.follow(files, recorder.note_save)
    optimizer_steps.follow(recorder.before_step, lambda _: None, recorder.after_step, lambda: True)
