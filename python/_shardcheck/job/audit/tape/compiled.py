"""Puts code under `torch.compile` on the tape.

The compiled code really runs, and gives the job its values and gradients. Just before it, the graph
that Dynamo captured runs eagerly for the tape, on copies of its inputs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Callable

import torch
import torch.fx

from ... import sites
from .. import Unsupported, precision
from ..isolation import unobserved
from ..layout import local_of
from ..randomness import preserved
from .entries import Copy
from .memory import inner_tensors, is_differentiable, is_tracked, numbers
from .recorder import shares_memory
from .schemas import tensors_in

if TYPE_CHECKING:
    from .mode import Tape

# Higher-order ops that only call a graph, and the number of their arguments before its inputs.
WRAPPERS = {"tag_activation_checkpoint": 1, "wrap_activation_checkpoint": 1, "invoke_subgraph": 2}
RANDOM = "compiled code draws random numbers that the tape cannot repeat; try it without dropout"
# A relative difference above this is more than rounding, even over many layers in 16 bits.
LARGEST_DRIFT = 0.2


class Inlining(torch.fx.Interpreter):
    def call_function(self, target: Any, arguments: Any, keywords: Any) -> Any:
        skipped = WRAPPERS.get(getattr(target, "__name__", ""))
        if skipped is None:
            return super().call_function(target, arguments, keywords)
        return Inlining(arguments[0]).run(*arguments[skipped:])


def followed(tape: Tape, graph: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        if not tape.is_recording(starts=True):
            return compiled(*arguments)
        drift: list[float] = []
        eager = tape.safely(run_eagerly, tape, graph, arguments, drift)
        with tape.outside_forward():
            result = compiled(*arguments)
        if eager is not None:
            tape.safely(link, tape, eager, result, tensors_in(arguments), drift)
        return result

    return run


def run_eagerly(tape: Tape, graph: Any, arguments: Any, drift: list[float]) -> Any:
    changes_weights = "resize_storage_bytes" in graph.code
    if changes_weights or any(node.op == "call_module" for node in graph.graph.nodes):
        raise Unsupported("a compiled graph has effects that must not happen twice")
    tensors, recorder = tensors_in(arguments), tape.recorder
    device = tensors[0].device if tensors else torch.device("cpu")
    recorder.drift, recorder.has_drawn = drift, False
    try:
        with preserved(device), without_side_effects(), unobserved(), tape.as_only_mode():
            # The graph may change its inputs, as it does the statistics of a batch norm.
            copies = [
                each.clone()
                if torch.is_tensor(each) and not isinstance(each, torch.nn.Parameter)
                else each
                for each in arguments
            ]
            return Inlining(graph).run(*copies)
    finally:
        recorder.drift = None


@contextlib.contextmanager
def without_side_effects() -> Iterator[None]:
    """Keeps the eager run out of autocast's cache, and makes autograd save nothing for it."""
    was_cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        saving_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None)
        with torch.set_grad_enabled(torch.is_grad_enabled()), saving_nothing:
            yield
    finally:
        torch.set_autocast_cache_enabled(was_cached)


def link(tape: Tape, eager: Any, result: Any, inputs: list[Any], drift: list[float]) -> None:
    """Puts the compiled results on the tape as copies of the eager ones."""
    recorder, site, label = tape.recorder, sites.here(), "compiled code runs here"
    tape.notes.hooks += [(next(numbers), line, label) for line in {*site.lines(), *site.user[:2]}]
    recorder.edits.note_line(site, 2, label)
    inputs = [t for each in inputs for t in inner_tensors(each) if is_tracked(t)]
    for outer_source, outer in zip(tensors_in(eager), tensors_in(result)):
        for source, target in zip(inner_tensors(outer_source), inner_tensors(outer)):
            if not (is_tracked(target) and is_differentiable(target.dtype)):
                continue
            view = recorder.cuts.operand(source, outer_source.requires_grad)
            if not view.passes or shares_memory(target, inputs):
                continue
            entry = Copy([view])
            recorder.write(entry, target)
            recorder.add(entry)
            drift.append(distance(tape, local_of(outer_source), local_of(outer)))


def distance(tape: Tape, eager: torch.Tensor, compiled: torch.Tensor) -> float:
    if eager.shape != compiled.shape or torch.equal(eager, compiled):
        return 0.0
    amplitude = precision.amplitude([eager.dtype])
    eager, compiled = (each.nan_to_num(0, 0, 0).float() for each in (eager, compiled))
    share = float((eager - compiled).norm() / eager.norm().clamp(min=1e-30))
    if tape.recorder.has_drawn and share > amplitude:
        tape.notes.gap = RANDOM
    elif share > LARGEST_DRIFT:
        tape.notes.gap = f"a compiled forward differs from the eager one by {share:.0%}"
    return max(share, amplitude / 2)
