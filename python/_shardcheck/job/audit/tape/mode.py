"""The tape as the rest of the audit sees it: a dispatch mode, and the passes that reverse it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch.utils.weak import TensorWeakRef

from .... import torch_private
from ... import graphs, sites
from ...stacks import note_if_out_of_memory
from .. import describe, peers, wrappers
from ..isolation import unobserved
from ..layout import is_dtensor, local_of, region_of
from . import collectives, memory
from .collectives import Receive, Send
from .cuts import Scope
from .memory import Storage, inner_tensors, is_tracked, is_wrapper, numbers, view_of
from .notes import Notes
from .recorder import Recorder
from .reverse import Reversal, Root, Sink
from .schemas import schema_of, tensors_in
from .taps import Change, Hook, Probe, fold


class Mode(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, a dispatch mode turns `torch.compile` off."""
        return True


def dispatch(mode: Mode, operator: Any, types: Any, given: Any = (), keywords: Any = None) -> Any:
    tape = mode.tape
    result = tape.dispatch(operator, types, given, keywords or {})
    is_detach = operator is torch.ops.aten.detach.default and result is not NotImplemented
    if is_detach and tape.recorder.cuts.has_plan and tape.is_recording():
        tape.safely(tape.recorder.cuts.note_detached, given[0], result)
    return result


Mode.__torch_dispatch__ = torch_private.disable_dynamo(dispatch)


class State(threading.local):
    # Whether the probe itself is running on this thread.
    is_hidden = False
    # Whether the next op is one on wrappers that the mode has already seen.
    is_unwrapping = False
    # Before 2.10, the `detach` that saves a tensor for autograd calls `detach` again.
    is_detaching = False


class Tape:
    def __init__(self) -> None:
        self.recorder, self.mode, self.state = Recorder(), Mode(self), State()
        self.notes = Notes(self.recorder.edits.communicating)
        # The thread that runs the job's forward, once the tape has started on it.
        self.thread: int | None = None
        self.is_on = False
        # Why the tape has stopped, if it has failed.
        self.failure: str | None = None
        self.is_outside_forward = self.is_in_backward = self.creates_graph = False
        # The roots that wait for the step, in a job that sends tensors from rank to rank.
        self.postponed: list[Root] = []
        self.loss_copies: int | None = None
        self.dtypes: set[torch.dtype] = set()
        os.register_at_fork(after_in_child=self.after_fork)

    def start(self) -> None:
        """Puts the mode under all others, whose `with` blocks may end before the audit does."""
        # A job may make its optimizer on one thread, and train on another.
        may_move = self.is_on and not (self.recorder.forward_start or self.is_own_thread())
        if self.thread is None or may_move:
            self.thread, self.is_on = threading.get_ident(), True
            with unobserved():
                torch_private.push_mode(self.mode)

    def after_fork(self) -> None:
        """A DataLoader worker runs without the mode. A forked rank starts the tape again."""
        was_on = self.is_on or self.thread is None
        self.stop()
        self.thread = None if was_on else self.thread

    def stop(self) -> None:
        """Frees the tape. A mode that cannot be removed from here passes every op on."""
        self.is_on, self.postponed = False, []
        self.recorder.transfers = []
        for storage in list(memory.storages.values()):
            storage.version = None
        if self.is_own_thread() and not (wrappers.is_in_backward() or self.recorder.cuts.scopes):
            modes = [torch_private.pop_mode() for _ in range(torch_private.count_modes())]
            for mode in reversed(modes):
                if mode is not self.mode:
                    torch_private.push_mode(mode)
        self.thread = self.thread or 0

    def fail(self, error: Exception) -> None:
        """Stops the tape on all ranks. The checks that need no tape go on."""
        note_if_out_of_memory(error)
        self.failure = self.failure or describe(error, "the tape")
        self.is_on, self.postponed = False, []
        with contextlib.suppress(Exception):
            peers.abandon(collectives.TOPIC, self.failure)

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Keeps the probe's own ops off the tape."""
        was_hidden, self.state.is_hidden = self.state.is_hidden, True
        try:
            yield
        finally:
            self.state.is_hidden = was_hidden

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Wraps the tape's work in a hook. An error in it does not reach the job."""
        try:
            with self.hidden(), unobserved(), torch.no_grad():
                yield
        except Exception as error:
            self.fail(error)

    def safely(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the tape's own code in the forward, and returns None if it fails."""
        try:
            with self.hidden(), unobserved():
                return function(*arguments)
        except Exception as error:
            self.fail(error)
            return None

    @contextlib.contextmanager
    def as_only_mode(self) -> Iterator[None]:
        """Records the ops of a block within the probe's own work."""
        self.state.is_hidden = False
        torch_private.push_mode(self.mode)
        try:
            yield
        finally:
            torch_private.pop_mode()
            self.state.is_hidden = True

    @contextlib.contextmanager
    def outside_forward(self) -> Iterator[None]:
        was_outside, self.is_outside_forward = self.is_outside_forward, True
        try:
            yield
        finally:
            self.is_outside_forward = was_outside

    def is_forward(self) -> bool:
        if not self.is_on or self.state.is_hidden or self.is_outside_forward:
            return False
        if wrappers.is_in_backward():
            # The backward of a gradient penalty is a part of the loss.
            return self.creates_graph and bool(torch.is_grad_enabled())
        return self.is_own_thread()

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self.thread

    @contextlib.contextmanager
    def during_backward(self, creates_graph: bool, is_of_step: bool = True) -> Iterator[None]:
        """`is_of_step` is false for `torch.autograd.grad`, whose results are not accumulated."""
        if is_of_step:
            self.recorder.edits.passes += 1
            self.recorder.edits.start_pass()
        before = self.is_in_backward, self.creates_graph
        self.is_in_backward, self.creates_graph = is_of_step, creates_graph
        try:
            yield
        finally:
            self.is_in_backward, self.creates_graph = before

    def is_recording(self, starts: bool = False) -> bool:
        if starts and torch.is_grad_enabled() and not wrappers.is_in_backward():
            self.start()
        return self.is_forward() and self.recorder.cuts.is_recording()

    def dispatch(self, operator: Any, types: Any, given: Any, keywords: Any) -> Any:
        if self.state.is_unwrapping:
            self.state.is_unwrapping = False
            return NotImplemented
        if not self.is_on or self.state.is_hidden or graphs.capturing:
            return operator(*given, **keywords)
        if any(map(is_wrapper, types)):
            return self.unwrap(operator, given, keywords) if self.is_recording() else NotImplemented
        finish = None
        try:
            schema = schema_of(operator)
            if not schema.is_view:
                finish = self.recorder.begin(schema, given, keywords, self.is_forward())
        except Exception as error:
            self.fail(error)
        result = operator(*given, **keywords)
        try:
            if finish is not None:
                finish(result)
            elif self.is_on and schema.is_view and self.is_forward():
                self.note_view(schema.name, given, result)
        except Exception as error:
            self.fail(error)
        return result

    def note_view(self, name: str, given: Any, result: Any) -> None:
        source = given[0] if given else None
        if torch.is_tensor(source) and is_tracked(source) and not wrappers.is_in_backward():
            results = [each for each in tensors_in(result) if each is not source]
            self.recorder.cuts.note_view(source, results, name == "detach")

    def unwrap(self, operator: Any, given: Any, keywords: Any) -> Any:
        """Runs an op on wrappers, such as DTensors, so that the ops on their contents are seen."""
        cuts = self.recorder.cuts
        if self.state.is_detaching:
            return NotImplemented
        try:
            if schema_of(operator).name == "embedding":
                self.recorder.embedded_rows = region_of(given[0]).indices[0]
            cuts.enter(Scope(True, is_function=False), tensors_in((given, keywords)))
        except Exception as error:
            self.fail(error)
            return NotImplemented
        torch_private.push_mode(self.mode)
        self.state.is_unwrapping = True
        self.state.is_detaching = operator is torch.ops.aten.detach.default
        try:
            return operator(*given, **keywords)
        finally:
            self.state.is_unwrapping = self.state.is_detaching = False
            self.recorder.embedded_rows = None
            torch_private.pop_mode()
            cuts.leave()

    def probe(self, tensor: torch.Tensor, module: str, since: int, is_block: bool) -> None:
        """Compares the gradient of a tensor that was computed after the entry `since`."""
        node, [local, *others] = tensor.grad_fn, inner_tensors(tensor)
        if node is None or others or not is_tracked(local) or local.is_complex():
            return
        view = self.recorder.cuts.operand(local, True)
        version = view.version
        if version.moves >= 0 or version.number <= since or view.overlaps():
            return
        # Experts are called only if they get tokens, so their ranks cannot compare notes.
        restarts = is_block and self.is_narrow(local) and self.recorder.dispatching is None
        for each in version.taps:
            if isinstance(each, Probe) and each.view.shape == view.shape:
                each.restarts |= restarts
                return
        probe, number = Probe(view, tensor, module, restarts), tensor.output_nr

        def receive(gradients: Any) -> None:
            if self.is_on and self.is_in_backward and gradients[number] is not None:
                with self.observing():
                    probe.receive(gradients[number])

        node.register_prehook(receive)

    def is_narrow(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.itemsize < 4 or torch.is_autocast_enabled(tensor.device.type))

    def hook(self, tensor: torch.Tensor, hook: Any, line: sites.Line) -> Callable[[Any], Any]:
        """Wraps a gradient hook of the job's, to see what it changes."""
        change, edits = Change("the gradient hook", [line]), self.recorder.edits
        [local, *_], is_leaf = inner_tensors(tensor), tensor.is_leaf
        leaf = TensorWeakRef(tensor) if is_leaf else None
        if not is_leaf and self.is_recording():
            self.safely(self.add_hook, local, change)

        def call(gradient: Any) -> Any:
            before, collectives_before = None, edits.collectives
            if self.is_on and self.is_in_backward and torch.is_tensor(gradient):
                with self.observing():
                    is_plain = is_tracked(inner_tensors(gradient)[0])
                    before = local_of(gradient).clone() if is_plain else None
            if before is None:
                return hook(gradient)
            result = hook(gradient)
            with self.observing():
                if edits.collectives == collectives_before:
                    change.observe(before, local_of(gradient if result is None else result))
                if leaf is not None:
                    self.note_leaf_hook(leaf(), change, line)
            return result

        del tensor, local
        return call

    def add_hook(self, tensor: torch.Tensor, change: Change) -> None:
        if is_tracked(tensor):
            Hook(self.recorder.cuts.operand(tensor, True), change, not self.recorder.inner_depth)
            self.notes.hooks.append((next(numbers), change.lines[0], "this gradient hook runs"))

    def note_leaf_hook(self, leaf: Any, change: Change, line: sites.Line) -> None:
        self.recorder.edits.note_line(sites.Site(line, ()), 1, "this gradient hook runs")
        view = view_of(local_of(leaf))
        if not any(getattr(each, "change", None) is change for each in view.version.taps):
            Hook(view, change)

    def roots(self, tensors: list[Any], gradients: list[Any], number: int) -> list[Root]:
        found = []
        for tensor, gradient in zip(tensors, gradients):
            # A pipeline passes the edge of a tensor that it has sent.
            if not (torch.is_tensor(tensor) and is_tracked(local := inner_tensors(tensor)[0])):
                continue
            view = self.recorder.cuts.operand(local, True)
            view.passes, view.is_leaf = True, False
            if gradient is None or tensor.numel() == 1:
                seed: Any = 1.0 if gradient is None else float(local_of(gradient))
                for axis, each in enumerate(tensor.placements if is_dtensor(tensor) else ()):
                    # The ranks' parts add up to one loss, where copies would add up to several.
                    seed *= (
                        tensor.device_mesh.size(axis)
                        if getattr(each, "reduce_op", "") == "sum"
                        else 1
                    )
            elif tuple(local_of(gradient).shape) == view.shape:
                seed, view.buffer.is_continued = (
                    local_of(gradient).clone(),
                    bool(self.is_postponed()),
                )
            else:
                continue
            found.append(Root(view, seed, number, fold(local_of(tensor))))
        return found

    def is_postponed(self) -> bool:
        """Whether the reverse pass must wait for the step, at which all ranks meet."""
        return bool(self.recorder.transfers)

    def reverse(self, roots: list[Root], sinks: dict[Storage, list[Sink]], keeps: bool) -> None:
        self.run(Reversal(sinks, self.notes, set()), roots, [], keeps)

    def reverse_postponed(self, sinks: dict[Storage, list[Sink]]) -> None:
        """All ranks must call it."""
        transfers, self.recorder.transfers = self.recorder.transfers, []
        roots, self.postponed = self.postponed, []
        sent = [t.key for t in transfers if isinstance(t, Send) and t.operands[0].passes]
        read = [t.key for t in transfers if isinstance(t, Receive) and t.is_read]
        ranks = peers.exchange([sent, read])
        linked = set.intersection(*({key for each in ranks for key in each[at]} for at in (0, 1)))
        self.recorder.is_divided |= bool(linked)
        between_stages = {t.peer for t in transfers if t.key in linked and not t.is_in_module}
        self.recorder.neighbours |= between_stages
        if self.is_on and (transfers or roots):
            self.run(Reversal(sinks, self.notes, linked), roots, transfers, False)

    def run(self, reversal: Reversal, roots: list[Root], transfers: Any, keeps: bool) -> None:
        try:
            with without_the_jobs_contexts():
                reversal.run(roots, transfers, self.loss_copies)
            self.loss_copies, self.dtypes = reversal.loss_copies, self.dtypes | reversal.dtypes
            if not keeps:
                reversal.release()
        except peers.Released:
            raise
        except Exception as error:
            self.fail(error)
        self.recorder.end_segment()

    def start_step(self) -> None:
        self.notes = Notes(self.recorder.edits.communicating)
        self.recorder.edits.start_step()


@contextlib.contextmanager
def without_the_jobs_contexts() -> Iterator[None]:
    """The job may call `backward` under autocast, or under hooks that offload saved tensors."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_private.DisableAutocast())
        stack.enter_context(torch_private.DisableTorchFunction())
        if torch_private.top_saved_tensors_hooks(True) is not None:
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda each: each)
            stack.enter_context(hooks)
        yield
