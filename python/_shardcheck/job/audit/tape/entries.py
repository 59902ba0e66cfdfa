"""The entries of the tape that stay on one rank: copies and ops, each with its derivative."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Callable

import torch

from .... import torch_private
from ...sites import Site
from .. import Unsupported, describe, precision
from .adjoints import Adjoint, precise_dtype
from .memory import View, numbers
from .schemas import Schema, mapped

if TYPE_CHECKING:
    from .reverse import Reversal
    from .values import Values

# Ops whose derivative jumps where an operand crosses zero or a limit.
KINKED = {"relu", "leaky_relu", "threshold", "abs", "hardtanh", "prelu_kernel"}
# Batch norm changes its running statistics, and cuDNN its bytes of random state, although their
# schemas do not say so.
LARGEST_STATISTIC = 1 << 16


class Entry:
    """Something that the job ran. Its `operands` are read, and its `outputs` are written."""

    name = ""
    site: Site | None = None

    def __init__(self, operands: list[View]) -> None:
        self.operands = operands
        self.outputs: list[Any] = []
        self.number: float = next(numbers)
        self.segment = 0

    def sources(self) -> list[View]:
        """The operands whose values `replay` needs."""
        return self.operands

    def replay(self, values: Values) -> list[Any]:
        """The values of the outputs."""
        raise NotImplementedError

    def reverse(self, reversal: Reversal) -> None:
        """Takes the adjoints of the outputs, and adds to those of the operands."""
        raise NotImplementedError


class Copy(Entry):
    """A copy or a cast."""

    name = "copy"
    # Whether the source was detached. Then the gradient passes only if the copy was sent on.
    is_detached = False
    # Whether it copies weights without autograd's knowledge.
    is_unseen = False

    def replay(self, values: Values) -> list[Any]:
        return [values.of(self.operands[0])]

    def reverse(self, reversal: Reversal) -> None:
        adjoint, source = reversal.adjoints.take(self.outputs[0]), self.operands[0]
        if adjoint is None or not reversal.wants(source, self):
            return
        if source.shape != self.outputs[0].shape:
            adjoint = adjoint.map(lambda each: each.sum_to_size(source.shape))
        if self.outputs[0].dtype.is_complex != source.dtype.is_complex:
            adjoint = adjoint.map(lambda each: each.real if each.is_complex() else each + 0j)
        reversal.add(source, adjoint, may_adopt=True)


class Op(Entry):
    """An `aten` op or a custom op. Autograd differentiates it alone, at the job's own operands."""

    # For an op in compiled code, how far the compiled values may be from those of the tape.
    drift: list[float] | None = None
    # False for an edit that autograd does not see, as `x.data.clamp_()`, which a gradient ignores.
    is_differentiated = True

    def __init__(self, schema: Schema, arguments: Any, operands: list[View]) -> None:
        super().__init__(operands)
        self.schema, self.arguments, self.name = schema, arguments, schema.name.rstrip("_")
        # The device and the state of the generator, if the op drew random numbers.
        self.random: tuple[torch.device, torch.Tensor] | None = None

    def replay(self, values: Values) -> list[Any]:
        return self.run(lambda view: self.value(view, values))

    def value(self, view: View, values: Values) -> torch.Tensor:
        value = values.of(view)
        is_state = view.numel() <= LARGEST_STATISTIC or view.dtype is torch.uint8
        may_change = not self.schema.is_aten or (is_state and not view.passes)
        return value.clone() if may_change and view.kept else value

    def run(self, tensor_for: Callable[[View], torch.Tensor], widens: bool = False) -> list[Any]:
        """Calls the op, and returns the tensors that correspond to `outputs`."""

        def argument(value: Any) -> Any:
            if not isinstance(value, View):
                is_narrow = isinstance(value, torch.dtype) and value.is_floating_point
                return precise_dtype(value) if widens and is_narrow else value
            if value.version is not None:
                return tensor_for(value)
            dtype = argument(value.dtype)
            device = value.buffer.storage.device
            return torch.empty_strided(value.shape, value.stride, dtype=dtype, device=device)

        positional, keywords = mapped(self.arguments, argument)
        # Attention under `no_grad`, as in a reentrant checkpoint, omits what its backward needs.
        for at, each in enumerate(self.schema.arguments[: len(positional)]):
            if each.name == "compute_log_sumexp" and torch.is_grad_enabled():
                positional[at] = True
        with self.same_random_numbers():
            return self.schema.call_on_copies(positional, keywords)

    @contextlib.contextmanager
    def same_random_numbers(self) -> Iterator[None]:
        if self.random is None:
            yield
            return
        device, state = self.random
        current = random_state(device)
        set_random_state(device, state)
        try:
            yield
        finally:
            set_random_state(device, current)

    def reverse(self, reversal: Reversal) -> None:
        wanted = [view for view in self.operands if reversal.wants(view, self)]
        if self.name == "cudnn_rnn" and self.schema.named(*self.arguments).get("dropout"):
            reversal.notes.gap = "the dropout of cuDNN's RNN cannot be repeated; try without it"
        if self.is_differentiated:
            incoming = [view and reversal.adjoints.take(view) for view in self.outputs]
            if wanted and any(incoming):
                reversal.add_all(wanted, self.derivative(reversal.values, wanted, incoming))

    def derivative(self, values: Values, wanted: list[View], incoming: list[Any]) -> list[Any]:
        dtypes = {view.dtype for view in [*self.operands, *self.outputs] if view}
        amplitude = precision.amplitude(dtypes)
        is_narrow = any(each.is_floating_point and each.itemsize < 4 for each in dtypes)
        # Another dtype may draw other random numbers, and a custom kernel may not support it.
        precise = None
        if is_narrow and self.schema.is_aten and self.random is None:
            with contextlib.suppress(RuntimeError, NotImplementedError):
                precise = self.graph(values, wanted, widens=True)([a and a[0] for a in incoming])
        try:
            as_job = self.graph(values, wanted, drift=max(self.drift or [0.0]))
            rounded = [adjoint and adjoint.rounded for adjoint in incoming]
            if precise is None:
                exact = self.graph(values, wanted) if self.drift else as_job
                precise = exact([adjoint and adjoint.precise for adjoint in incoming])
                # Both passes would round alike, so noise of the size of rounding is added.
                if "convolution" in self.name or self.name.endswith("mm"):
                    device = wanted[0].buffer.storage.device
                    amplitude = max(amplitude, precision.of_products(device, self.name))
                salt = int(self.number)
                rounded = [
                    each
                    if each is None
                    else precision.perturb(each.contiguous(), amplitude, 1, salt)
                    for each in rounded
                ]
            pairs = zip(precise, as_job(rounded))
        except (RuntimeError, NotImplementedError) as error:
            raise Unsupported(describe(error, f"differentiating {self.name}")) from error
        return [None if a is None or b is None else Adjoint(a, b) for a, b in pairs]

    def graph(
        self, values: Values, wanted: list[View], widens: bool = False, drift: float = 0.0
    ) -> Callable[[list[Any]], list[Any]]:
        """Runs the op under autograd, and returns the function from gradients to gradients."""
        leaves: dict[View, torch.Tensor] = {}

        def leaf(view: View) -> torch.Tensor:
            # An op may get one tensor twice, as in `x * x`.
            if view in leaves:
                return leaves[view]
            value = self.value(view, values)
            if widens and value.is_floating_point():
                value = value.to(precise_dtype(value.dtype))
            if drift and view.passes and view.version.moves < 0:
                value = precision.jittered(value, drift, int(self.number), self.name in KINKED)
            if view in wanted:
                leaves[view] = value = value.detach().requires_grad_()
            return value

        with torch.enable_grad():
            results = self.run(leaf, widens)
        return lambda incoming: backward(results, [leaves[view] for view in wanted], incoming)


def backward(results: list[Any], leaves: list[torch.Tensor], incoming: list[Any]) -> list[Any]:
    pairs = [
        (result, gradient.to(result.dtype).view(result.shape))
        for result, gradient in zip(results, incoming)
        if gradient is not None and result is not None and result.requires_grad
    ]
    if not pairs:
        return [None] * len(leaves)
    outputs, gradients = zip(*pairs)
    found = torch.autograd.grad(outputs, leaves, gradients, retain_graph=True, allow_unused=True)
    found = [
        each if each is None or not torch_private.is_zero_tensor(each) else None for each in found
    ]
    return [each.to_dense() if each is not None and each.is_sparse else each for each in found]


def random_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_random_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
