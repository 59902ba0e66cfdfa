"""Follows the job's calls of its modules, to give the tape its blocks and its names."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any, Callable

import torch

from ... import torch_private
from .. import digests
from . import wrappers
from .calls import RecordedForward, floats
from .models import Model
from .parameters import Fragment
from .tape import memory
from .tape.weights import spans_of
from .wrappers import joined

if TYPE_CHECKING:
    from .auditor import Auditor

ATTENTION = torch.nn.functional.scaled_dot_product_attention


class Forwards:
    def __init__(self, auditor: Auditor) -> None:
        self.auditor, self.tape, self.recorder = auditor, auditor.tape, auditor.tape.recorder
        # The recording of the running forward, if it is to be replayed on a twin.
        self.call: RecordedForward | None = None
        # By storage and offset, the parts of the optimizers' tensors whose weights are known.
        self.fragments: dict[memory.Storage, dict[int, Fragment]] = {}

    def forward(self, run: Callable[[], Any], module: torch.nn.Module, arguments: Any) -> Any:
        if self.recorder.module_depth:
            is_own_thread = self.tape.is_own_thread() and not wrappers.is_in_backward()
            return self.inner(run, module, arguments) if is_own_thread else run()
        if wrappers.is_in_backward():
            return run()
        if not self.recorder.cuts.is_recording():
            self.auditor.data.note_forward(is_training=False)
            return run()
        model = None
        with self.auditor.working():
            model = self.begin(module, arguments)
        if model is None or self.auditor.has_given_up:
            return run()
        self.recorder.module_depth += 1
        try:
            with self.call.recording() if self.call else contextlib.nullcontext():
                result = self.auditor.run_for_job(lambda: self.inner(run, module, arguments))
            with self.auditor.working():
                nodes = (each.grad_fn for _, each in floats(result, enters_objects=True))
                self.recorder.note_results([each for each in nodes if each is not None])
                if self.call is not None:
                    self.call.finish(result)
            return result
        finally:
            self.recorder.module_depth -= 1
            self.call = None

    def begin(self, module: torch.nn.Module, arguments: Any) -> Model | None:
        model = self.auditor.model_of(module)
        if model is None or not self.auditor.begin_forward():
            return None
        if torch.nn.functional.scaled_dot_product_attention is not ATTENTION:
            self.recorder.is_divided = True
            model.no_twin = model.no_twin or "attention is replaced, as under context parallelism"
        self.recorder.cuts.has_plan |= model.is_split
        if model.is_replayed():
            self.call = RecordedForward(model, module, arguments)
        self.auditor.data.note_forward(is_training=True)
        model.batches.append(digests.of_tensors(arguments))
        return model

    def inner(self, run: Callable[[], Any], module: torch.nn.Module, arguments: Any) -> Any:
        model = next((each for each in self.auditor.models if id(module) in each.names), None)
        if model is None:
            return run()
        name, recorder, call = model.names[id(module)], self.recorder, self.call
        is_block, start = name in model.blocks, next(memory.numbers)
        call = call if call is not None and call.model is model else None
        if is_block:
            recorder.end_segment()
            self.probe(arguments, model.previous_block, 0, True)
        if model.has_flat_or_master_weights and name not in model.traced:
            recorder.before_compute = functools.partial(self.name_fragments, model, name)
        if call is not None:
            call.stack.append(name)
        recorder.block_depth += is_block
        recorder.inner_depth += 1
        dispatching = recorder.dispatching
        try:
            result = run()
        finally:
            recorder.block_depth -= is_block
            recorder.inner_depth -= 1
            recorder.before_compute = None
            if call is not None:
                call.stack.pop()
        self.probe(result, name or model.name, start, is_block)
        if is_block:
            recorder.end_segment()
            # A block may have an odd number of all-to-alls, and still leaves no tokens dispatched.
            model.previous_block, recorder.dispatching = name, dispatching
        if call is not None and name != call.name:
            with self.auditor.working():
                call.note_result(name, result)
        return result

    def probe(self, value: Any, name: str, since: int, is_block: bool) -> None:
        """A block's input is probed too: under a reentrant checkpoint its output has no node."""
        if name and self.tape.is_recording():
            tensors = (each for _, each in floats(value) if each.grad_fn is not None)
            if (tensor := next(tensors, None)) is not None:
                self.tape.safely(self.tape.probe, tensor, name, since, is_block)

    def name_fragments(self, model: Model, name: str) -> None:
        """Traces a module's weights, which are in place now, back to the optimizer's tensors."""
        # A weight may be used without a call of its module, so the first op traces all that it can.
        for each in [name] if model.traced else model.modules:
            self.trace(model, each)
        model.traced.add(name)

    def trace(self, model: Model, name: str) -> None:
        module = model.modules[name]
        for key, tensor in {**vars(module), **torch_private.parameters(module)}.items():
            storage = memory.known_storage(tensor) if torch.is_tensor(tensor) else None
            if not (storage and storage.version and storage.version.moves > 0):
                continue
            if key == torch_private.FLAT_PARAM or storage.is_parameter:
                continue
            weight = model.prefix + joined(name, key)
            for span in spans_of(memory.view_of(tensor)):
                fragment = Fragment(weight, model.name, tuple(tensor.shape), *span[1:])
                self.fragments.setdefault(span.storage, {}).setdefault(span.offset, fragment)
