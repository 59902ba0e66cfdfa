"""Shows the tape what no dispatch mode sees: Functions, hooks, resizing and compiled code."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from ... import torch_private
from .. import guard, patching, sites
from ..guard import Function
from ..imports import after_import
from .auditor import Auditor
from .tape import collectives, compiled, functions, memory
from .tape.mode import Tape


def install(auditor: Auditor) -> None:
    follow_collectives(auditor)
    follow_functions(auditor)
    follow_hooks(auditor)
    follow_resizing(auditor)
    follow_compiler(auditor)


def around(owner: Any, name: str, auditor: Auditor, follow: Function) -> Function:
    return patching.around(owner, name, lambda: auditor.is_listening, follow)


def from_the_start(owner: Any, name: str, auditor: Auditor, follow: Function) -> Function:
    """Like `around`, and also before the audited steps, for what the job sets up only once."""
    return patching.around(
        owner, name, lambda: auditor.is_waiting_to_start or auditor.is_listening, follow
    )


def follow_collectives(auditor: Auditor) -> None:
    def transfer(original: Function, *arguments: Any, **keywords: Any) -> Any:
        auditor.tape.start()
        return original(*arguments, **keywords)

    if not dist.is_available():
        return
    original = dist.Work.wait

    def wait(*arguments: Any, **keywords: Any) -> Any:
        """Gloo finishes some collectives here, with a copy that is not the job's."""
        state = auditor.tape.state
        was_hidden, state.is_hidden = state.is_hidden, True
        try:
            return original(*arguments, **keywords)
        finally:
            state.is_hidden = was_hidden

    def reduce(original: Function, *arguments: Any, **keywords: Any) -> Any:
        options = [*arguments, *keywords.values()][-1]
        reduction = getattr(options, "reduceOp", options)
        collectives.running.reduction = int(getattr(reduction, "op", 0))
        try:
            return original(*arguments, **keywords)
        finally:
            collectives.running.reduction = 0

    for name in torch_private.REDUCING_METHODS if torch.__version__ < "2.10" else ():
        around(dist.ProcessGroup, name, auditor, reduce)
    patching.hide_from_compiler(wait.__code__)
    guard.patch(dist.Work, "wait", wait)
    for name in "send", "recv":
        around(dist.ProcessGroup, name, auditor, transfer)


def follow_functions(auditor: Auditor) -> None:
    tape, original = auditor.tape, vars(torch.autograd.Function)["apply"]
    follow = torch_private.disable_dynamo(functions.apply)
    is_recording = torch_private.disable_dynamo(lambda: tape.is_recording())

    def apply(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        run = original.__get__(None, function)
        if torch.compiler.is_compiling() or not (tape.is_on and is_recording()):
            return run(*arguments, **keywords)
        call = functools.partial(run, *arguments, **keywords)
        return follow(tape, call, function, arguments, keywords)

    def no_grad(step: int, *_: Any) -> None:
        cuts = tape.recorder.cuts
        scope = cuts.function()
        if scope and tape.is_forward() and cuts.is_models_own_call():
            scope.no_grads += step

    def note_kernel(*_: Any, **__: Any) -> None:
        for scope in filter(None, [tape.recorder.cuts.function()]):
            scope.is_opaque = True

    def patch_triton(module: Any) -> None:
        guard.surround(module.JITFunction, "run", note_kernel)

    patching.hide_from_compiler(apply.__code__)
    guard.patch(torch.autograd.Function, "apply", classmethod(apply))
    for name, step in ("__enter__", 1), ("__exit__", -1):
        notify = functools.partial(no_grad, step)
        patching.around(
            torch.no_grad, name, lambda: bool(tape.recorder.cuts.scopes), followed_by(notify)
        )
    after_import({"triton.runtime.jit": patch_triton})


def followed_by(notify: Function) -> Function:
    def follow(original: Function, *arguments: Any) -> Any:
        result = original(*arguments)
        notify()
        return result

    return follow


class ModuleHook:
    """A module's backward hook. Pickled or copied with its module, it is the job's own again."""

    def __init__(self, tape: Tape, hook: Any) -> None:
        self.tape, self.hook = tape, hook

    def __call__(self, *arguments: Any) -> Any:
        result = self.hook(*arguments)
        if result is not None:
            self.tape.notes.doubt = "a module's backward hook may change gradients on purpose"
        return result

    def __reduce__(self) -> Any:
        return operator.getitem, ((self.hook,), 0)


def follow_hooks(auditor: Auditor) -> None:
    """Follows the gradient hooks of the job and its libraries. PyTorch's own change nothing."""
    tape, edits = auditor.tape, auditor.tape.recorder.edits

    def register(original: Function, tensor: torch.Tensor, hook: Any) -> Any:
        line = sites.definition(hook) if tensor.is_leaf or auditor.is_listening else None
        return original(tensor, hook if line is None else tape.hook(tensor, hook, line))

    def register_after(original: Function, tensor: torch.Tensor, hook: Any) -> Any:
        line = sites.definition(hook)

        def call(leaf: torch.Tensor) -> Any:
            gradient, before = leaf.grad, edits.collectives
            version = None if gradient is None else torch_private.version_counter(gradient)
            result, parameter = hook(leaf), auditor.parameters.get(id(leaf))
            is_local = leaf.grad is not None and before == edits.collectives
            is_same = leaf.grad is gradient and is_local
            if (
                parameter
                and is_local
                and not (is_same and version == torch_private.version_counter(gradient))
            ):
                parameter.gradient.why_inconclusive = "a hook of the job changes its gradient"
            return result

        return original(tensor, hook if line is None else call)

    def register_on_module(
        original: Function, module: Module, hook: Any, *rest: Any, **keywords: Any
    ) -> Any:
        is_pytorchs = sites.definition(hook) is None
        return original(module, hook if is_pytorchs else ModuleHook(tape, hook), *rest, **keywords)

    from_the_start(torch.Tensor, "register_hook", auditor, register)
    from_the_start(torch.Tensor, "register_post_accumulate_grad_hook", auditor, register_after)
    for name in "register_full_backward_hook", "register_full_backward_pre_hook":
        from_the_start(Module, name, auditor, register_on_module)


def follow_resizing(auditor: Auditor) -> None:
    """FSDP frees a storage by resizing it, which no dispatch mode sees."""

    def resize(original: Function, data: torch.UntypedStorage, size: int) -> Any:
        storage = memory.storages.get(id(data))
        if storage is not None and size < data.nbytes():
            auditor.tape.safely(storage.before_write)
            storage.version = None
        return original(data, size)

    around(torch.UntypedStorage, "resize_", auditor, resize)


def follow_compiler(auditor: Auditor) -> None:
    tape = auditor.tape

    def patch_backend(module: Any) -> None:
        original = module.OutputGraph.call_user_compiler

        def call_user_compiler(output: Any, graph: Any, *arguments: Any, **keywords: Any) -> Any:
            result = original(output, graph, *arguments, **keywords)
            return result if output.export else compiled.followed(tape, graph, result)

        guard.patch(module.OutputGraph, "call_user_compiler", call_user_compiler)

    def add_rule(operator: Any, *_: Any, **__: Any) -> None:
        """PyTorch 2.8 refuses a higher-order op under any mode that it has no rule for."""

        def rule(mode: Any, *given: Any, **keywords: Any) -> Any:
            return mode.__torch_dispatch__(operator, (), given, keywords)

        operator.python_key_table.setdefault(type(tape.mode), rule)

    if not hasattr(torch_private.TorchDispatchMode, "supports_higher_order_operators"):
        operators = torch_private.HigherOrderOperator
        patching.hide_from_compiler(guard.surround(operators, "dispatch", add_rule).__code__)

    def patch_tracing(module: Any) -> None:
        original = getattr(module, torch_private.DYNAMO_COMPILE)

        def compile_frame(*arguments: Any, **keywords: Any) -> Any:
            with tape.hidden():
                return original(*arguments, **keywords)

        guard.patch(module, torch_private.DYNAMO_COMPILE, compile_frame)

    after_import(
        {
            torch_private.DYNAMO_OUTPUT_GRAPH: patch_backend,
            torch_private.DYNAMO_CONVERT: patch_tracing,
        }
    )
