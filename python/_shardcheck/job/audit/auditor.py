"""Records one process's backward passes, gradient clipping and optimizer steps."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import torch

from .. import ending, folder, graphs, guard, ranks, sites
from ..journal import Journal
from ..optimizer_steps import StepCounter, has_gradient, has_overflowed
from ..stacks import note_if_out_of_memory
from ..stall_monitor import StallMonitor
from . import describe, dispatched, origins, peers, wrappers
from .data import Data
from .forwards import Forwards
from .isolation import unobserved
from .models import Model
from .optimizers import Optimizers, Series
from .parameters import Accumulation, Parameter
from .steps import StepRecord, clip_record
from .tape import memory
from .tape.mode import Tape
from .tape.reverse import Sink
from .update import tensors_of

VERSION = 2
STEPS_AFTER_RELEASE = 2
CLIPS = "the gradients are clipped here"


class Backward(NamedTuple):
    """The arguments of one call of `torch.autograd.backward`."""

    roots: list[Any]
    gradients: list[Any]
    # The ids of the tensors in `inputs`, if that argument was given.
    inputs: set[int] | None
    retains_graph: bool
    creates_graph: bool


class Auditor:
    def __init__(self, monitor: StallMonitor) -> None:
        self.monitor, self.journal, self.tape = monitor, Journal(VERSION), Tape()
        self.forwards, self.data = Forwards(self), Data(self.tape)
        self.tape.recorder.edits.before_clamp = self.note_clamp
        self.optimizers = Optimizers(int(os.environ["SHARDCHECK_AUDIT_STEPS"]))
        # The step before the first audited one is recorded too, but not judged. The tape then has
        # the copies and the forwards that the first audited step inherits.
        self.lead_in_step = int(os.environ.get("SHARDCHECK_AUDIT_AFTER", 1)) - 1
        self.is_waiting_to_start = self.lead_in_step > 1
        self.counter = StepCounter(lambda: not self.is_busy) if self.lead_in_step else None
        self.keeps_running = bool(os.environ.get("SHARDCHECK_AUDIT_KEEP_RUNNING"))
        self.models: list[Model] = []
        self.parameters: dict[int, Parameter] = {}
        self.step: StepRecord | None = None
        self.passes = self.clips = 0
        # The backward passes that began at a loss, and those that some step has used.
        self.loss_passes: list[int] = []
        self.used_passes: set[int] = set()
        # The last calls of `backward`, and of `zero_grad` before a backward.
        self.backward_site = self.clearing_site = self.last_clearing_site = sites.Site(None, ())
        self.loss_scale = 1.0
        self.has_stepped = self.is_state_only_step = False
        self.marked: set[memory.Storage] = set()
        # True while the probe works, so that its own calls into PyTorch are not recorded.
        self.is_busy = False
        self.has_given_up = self.has_ended = False
        self.pid = os.getpid()
        atexit.register(self.note_exit)
        guard.undo_steps.append(self.leave)

    @property
    def is_listening(self) -> bool:
        if self.is_waiting_to_start:
            return False
        if graphs.capturing:
            self.give_up(
                "the job captures a CUDA graph, whose replays show no ops; turn CUDA graphs off"
            )
        return not (self.is_busy or self.has_given_up)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Wraps the probe's work. An error in it stops the audit, and does not reach the job."""
        self.is_busy, failure = True, None
        try:
            with torch.no_grad(), unobserved(), self.tape.hidden():
                yield
        except Exception as error:
            if isinstance(error, peers.Released):
                # The job must go on, to show whether it hangs by itself.
                self.optimizers.last_step += STEPS_AFTER_RELEASE
            note_if_out_of_memory(error)
            failure = describe(error, "the probe")
        finally:
            self.is_busy = False
        if failure:
            self.give_up(failure)

    def give_up(self, reason: str) -> None:
        """Stops auditing and frees the probe's tensors. From now on, steps are only counted."""
        if not self.has_given_up:
            self.has_given_up = True
            self.forget_tensors()
            with contextlib.suppress(Exception):
                peers.give_up()
            with contextlib.suppress(Exception):
                self.journal.write("problem", reason)

    def forget_tensors(self) -> None:
        self.tape.stop()
        self.models, self.parameters, self.step = [], {}, None

    def leave(self) -> None:
        """Called when the probe detaches. Tells the other ranks not to wait for this one."""
        if not (self.has_ended or self.has_given_up):
            with contextlib.suppress(Exception):
                peers.give_up()
        self.has_given_up = self.has_ended = True
        self.forget_tensors()
        self.optimizers.series = []

    def run_for_job(self, run: Callable[[], Any]) -> Any:
        """Runs the job's code, and notes an out-of-memory error even if the job then catches it.

        The probe's copies may have caused the error.
        """
        try:
            return run()
        except Exception as error:
            if note_if_out_of_memory(error):
                self.give_up("the job ran out of memory")
            raise

    def begin_forward(self) -> bool:
        """Returns whether the forward that begins is on the tape's thread."""
        if not self.monitor.status:
            self.monitor.write()
        self.tape.start()
        if not self.tape.is_own_thread():
            return False
        if self.has_stepped:
            self.has_stepped = False
            self.tape.start_step()
            for model in self.models:
                model.traced.clear()
        self.tape.recorder.begin_forward()
        self.locate_parameters()
        return True

    def model_of(self, module: torch.nn.Module) -> Model | None:
        core = wrappers.unwrapped(module)
        known = next((model for model in self.models if id(core) in model.names), None)
        if known is not None:
            return known
        tensors = list(core.parameters())
        if any(torch.nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors):
            return None
        if not any(each.requires_grad for each in tensors):
            return None
        root = origins.outermost(module)
        name = wrappers.original_class(wrappers.unwrapped(root)).__name__
        namesakes = sum(other.name.partition("#")[0] == name for other in self.models)
        name = f"{name}#{namesakes + 1}" if namesakes else name
        model = Model(name, root, f"{name}:" if self.models else "")
        model.adopt_parameters(self.parameters)
        self.models.append(model)
        model.prepare_twin()
        return model

    def locate_parameters(self) -> list[Parameter]:
        """Tells the tape where the optimizers' tensors lie, and returns their parameters."""
        held = self.optimizers.tensors()
        found = list(dict.fromkeys(p for pair in held for p in self.parameters_of(*pair)))
        storages = {storage for each in found if (storage := each.locate())}
        for storage in self.marked ^ storages:
            storage.is_parameter = storage in storages
        self.marked = storages
        has_others = any(each.model is None for each in found)
        for model in self.models:
            model.has_flat_or_master_weights = model.is_flat or has_others
        return found

    def sinks(self, number: int, inputs: set[int] | None) -> dict[memory.Storage, list[Sink]]:
        """The optimizers' tensors, which take their gradients of the backward pass `number`."""
        # A compiled function may call a model without any module's call being seen.
        for tensor in (t for _, tensors in self.optimizers.tensors() for t in tensors):
            if not self.models and (owner := origins.owner(tensor)) is not None:
                self.model_of(owner)
        found: dict[memory.Storage, list[Sink]] = {}
        for parameter in self.locate_parameters():
            if parameter.location is None:
                continue
            storage = parameter.location.buffer.storage
            parameter.divide(list(self.forwards.fragments.get(storage, {}).values()))
            is_left_out = (
                inputs is not None and parameter.model and id(parameter.tensor) not in inputs
            )
            for each in parameter.fragments or [parameter]:
                receive = functools.partial(each.expect, number)
                found.setdefault(storage, []).append(
                    Sink(each.location, None if is_left_out else receive)
                )
        return found

    def members(self) -> list[Parameter]:
        return [each for p in self.parameters.values() for each in p.fragments or [p]]

    def backward(self, run: Callable[[], None], call: Backward) -> None:
        tape, number = self.tape, self.passes
        if wrappers.is_in_backward() or tape.recorder.cuts.scopes:
            return run()
        roots = []
        with self.working():
            self.backward_site = sites.here()
            for parameter in self.members():
                parameter.before_backward(number)
            if any(
                each.gradient.first_pass == number
                for each in self.members()
                if each.gradient.discarded
            ):
                self.clearing_site = self.last_clearing_site
            roots = tape.roots(call.roots, call.gradients, number)
        with tape.during_backward(call.creates_graph):
            self.run_for_job(run)
        self.passes += 1
        with self.working():
            self.loss_passes += [number for root in roots if root.is_loss()]
            sinks = self.sinks(number, call.inputs)
            if tape.is_postponed():
                tape.postponed += roots
            elif tape.is_on:
                tape.reverse(roots, sinks, call.retains_graph or call.creates_graph)
            for parameter in self.members():
                parameter.note_backward()

    def note_split_backward(self, roots: list[Any], gradients: list[Any]) -> None:
        """Some pipeline schedules take the loss's gradients with `torch.autograd.grad`."""
        tape = self.tape
        with self.working():
            known = {each.view.version for each in tape.postponed}
            for root in tape.roots(roots, gradients, self.passes):
                if root.is_loss() and root.view.version not in known:
                    tape.postponed.append(root)
                    self.loss_passes.append(self.passes)
                    self.passes += 1

    def clip(
        self, run: Callable[[], Any], tensors: list[torch.Tensor], limit: float, order: float | None
    ) -> Any:
        """Records gradients before and after clipping. `order` is None for clipping by value."""
        records = {}
        with self.working():
            self.clips += 1
            site = sites.here()
            known = (self.parameters.get(id(each)) for each in tensors if each.grad is not None)
            for parameter in (each for whole in known if whole for each in whole.members()):
                record = records[parameter] = clip_record(parameter, self.clips, limit, order)
                record["lines"] = self.tape.notes.indices(dict.fromkeys(site.lines(), CLIPS))
        # PyTorch's clipping functions call each other, and only the outermost is recorded.
        was_busy, self.is_busy = self.is_busy, True
        try:
            with self.tape.outside_forward():
                result = run()
        finally:
            self.is_busy = was_busy
        with self.working():
            for parameter, record in records.items():
                after = parameter.piece(parameter.tensor.grad)
                parameter.gradient.clips.append({**record, "members": len(records), "after": after})
        return result

    def note_clamp(self, gradient: torch.Tensor, limit: float) -> None:
        """Records `p.grad.clamp_(-limit, limit)` as the clipping by value that it is."""
        storage, place = memory.storage_of(gradient), memory.byte_range(gradient)
        self.clips += 1
        for parameter in (each for each in self.members() if each.gradient_storage is storage):
            own = parameter.tensor.grad
            if own is not None and memory.byte_range(memory.inner_tensors(own)[0]) == place:
                with self.working():
                    record = clip_record(parameter, self.clips, limit, None)
                    parameter.gradient.clips.append(
                        {**record, "members": 1, "after": record["clamped"]}
                    )

    def note_unscaled(self, optimizer: torch.optim.Optimizer) -> None:
        with self.working():
            for parameter in self.members_of(optimizer):
                parameter.gradient.is_unscaled = True

    def count_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.counter and not graphs.capturing and self.counter.is_real(optimizer):
            self.counter.begins_step(optimizer)

    def after_early_step(self) -> None:
        self.monitor.note_step()
        if self.counter and self.counter.steps + 1 >= self.lead_in_step:
            self.is_waiting_to_start = False
            self.tape.start()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        with self.working():
            if has_overflowed(optimizer):
                return
            if self.only_makes_state(optimizer):
                self.is_state_only_step = True
                return
            series = self.optimizers.series_of(optimizer)
            if self.counter and not series.steps:
                series.early_steps = self.counter.steps - 1
                series.has_lead_in = self.counter.steps <= self.lead_in_step
            # A stage may have run its backward by `torch.autograd.grad` alone.
            self.passes += self.tape.is_postponed()
            self.tape.reverse_postponed(self.sinks(self.passes - 1, None))
            members = self.members_of(optimizer)
            if not self.optimizers.is_audited(series):
                self.step = StepRecord(self, series, members)
            for parameter in members:
                self.used_passes.update(parameter.gradient.expected)
            for storage in self.storages_of(members):
                storage.before_write(keeps_old_bytes=False)

    def only_makes_state(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether this step only makes state, as those of `get_state_dict` and DeepSpeed do."""
        if any(each.gradient.after_backward for each in self.members_of(optimizer)):
            return False
        if all(group.get("lr", 1) == 0 for group in optimizer.param_groups):
            return not any(each.gradient.expected for each in self.members_of(optimizer)) and (
                not any(has_gradient(each) for each in tensors_of(optimizer))
            )
        gradients = [each for each in tensors_of(optimizer) if each.grad is not None]
        return self.passes == 0 and bool(gradients) and not any(map(has_gradient, gradients))

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if graphs.capturing:
            self.is_waiting_to_start = False
            graphs.defer_to_replays(lambda: self.after_step(optimizer))
            return
        if self.is_waiting_to_start:
            return self.after_early_step()
        step, self.step = self.step, None
        self.monitor.note_step()
        if self.is_state_only_step:
            self.is_state_only_step = False
            return
        if has_overflowed(optimizer):
            return
        series = self.optimizers.series_of(optimizer)
        self.optimizers.count_step(series, self.passes)
        self.has_stepped = True
        if not self.has_given_up:
            with self.working():
                self.finish_step(series, step)
        if guard.is_detached:
            return
        is_over = self.optimizers.is_audited(series) and (
            self.has_given_up or not self.is_waiting()
        )
        if is_over or self.optimizers.has_run_too_long(series):
            self.end()

    def finish_step(self, series: Series, step: StepRecord | None) -> None:
        self.tape.start()
        self.locate_parameters()
        members = self.members_of(series.optimizer)
        # The step may have evaluated its closure again.
        for parameter in members:
            parameter.gradient = Accumulation(self.passes)
        for storage in self.storages_of(members):
            storage.version, storage.steps = None, storage.steps + 1
        if step is not None and not step.is_skipped:
            self.journal.write("step", {**step.finish(), "ops": sorted(dispatched.OPS)})

    def storages_of(self, members: list[Parameter]) -> set[memory.Storage]:
        return {each.location.buffer.storage for each in members if each.location}

    def unstepped(self) -> list[torch.optim.Optimizer]:
        trained = {id(each.tensor) for each in self.members() if each.has_had_gradient}
        return self.optimizers.unstepped(trained)

    def is_waiting(self) -> bool:
        """Whether an optimizer has steps left to audit, or gradients that no step has used."""
        series = (each for each in self.optimizers.series if not self.optimizers.is_replaced(each))
        return not all(map(self.optimizers.is_audited, series)) or bool(self.unstepped())

    def end(self) -> None:
        self.write_end()
        if self.keeps_running:
            guard.detach()
            folder.mark(folder.AUDITED)
            return
        # A rank without the probe cannot be paused, and would run its error handling when the
        # others are killed.
        ranks.require_all()
        if not guard.is_detached:
            ending.hold(self.monitor)

    def write_end(self) -> None:
        never = [type(each).__name__ for each in self.unstepped()]
        loaders = []
        if not self.has_given_up:
            with self.working():
                loaders = self.data.records()
        self.has_given_up = self.has_ended = True
        # If the disk is full, the missing record keeps the audit from passing.
        with contextlib.suppress(OSError):
            self.journal.write("end", {"never_stepped": never, "loaders": loaders})

    def note_exit(self) -> None:
        """A job may end by itself while one of its optimizers has steps still to be audited."""
        with contextlib.suppress(Exception):
            if self.journal.path and not self.has_ended and os.getpid() == self.pid:
                self.write_end()
            self.tape.stop()

    def parameters_of(self, optimizer: Any, tensors: list[torch.Tensor]) -> list[Parameter]:
        """An optimizer's parameters. One that is in no model is named after its position."""
        for tensor in tensors:
            if id(tensor) not in self.parameters:
                count = sum(each.model is None for each in self.parameters.values())
                name = f"{type(optimizer).__name__}'s parameter {count}"
                self.parameters[id(tensor)] = Parameter(name, tensor)
        return list(dict.fromkeys(self.parameters[id(each)] for each in tensors))

    def members_of(self, optimizer: torch.optim.Optimizer) -> list[Parameter]:
        wholes = self.parameters_of(optimizer, tensors_of(optimizer))
        return [each for whole in wholes for each in whole.members()]
