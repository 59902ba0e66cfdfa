"""Collectives and point-to-point transfers as entries of the tape, each with its true adjoint."""

from __future__ import annotations

import itertools
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from .... import torch_private
from .. import Unsupported, peers
from .adjoints import Adjoint, dtypes_for
from .entries import Entry
from .memory import View
from .schemas import Schema, tensors_in

if TYPE_CHECKING:
    from .reverse import Reversal
    from .values import Values

TOPIC = "tape"
REDUCTIONS = {0: "sum", 1: "avg"}
GATHERS = ("all_gather", "broadcast")
Placed = tuple[torch.Tensor, int]


class Running(threading.local):
    """The reduction of the collective that Python is calling, which ops hide before 2.10."""

    reduction = 0


running = Running()


@dataclass
class Exchange:
    """A collective as a linear map.

    Each rank adds its `inputs` to one vector of `length` elements, at their offsets, and reads its
    `outputs` from that vector. So the adjoint is the same map with inputs and outputs swapped. An
    all-to-all has instead one input and one output for each rank.
    """

    kind: str
    inputs: list[Placed]
    outputs: list[Placed]
    length: int = 0
    factor: float = 1.0


def group_of(given: dict[str, Any]) -> Any:
    group = given.get("process_group", given.get("group_name"))
    if isinstance(group, str):
        return torch_private.resolve_process_group(group)
    return group if isinstance(group, dist.ProcessGroup) else dist.ProcessGroup.unbox(group)


def targets_of(schema: Schema, positional: Any, keywords: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a collective fills. The schemas of the `c10d` ops do not mark them."""
    if schema.operator.namespace != "c10d":
        return schema.targets(positional, keywords)
    return [] if schema.name in ("send", "barrier") else tensors_in(positional[0])


def in_order(tensors: list[torch.Tensor]) -> list[Placed]:
    offsets = itertools.accumulate((each.numel() for each in tensors), initial=0)
    return list(zip(tensors, offsets))


def exchanges_of(schema: Schema, given: dict[str, Any], result: Any) -> list[Exchange]:
    group, name = group_of(given), schema.name.replace("_", "")
    size, rank = group.size(), group.rank()
    reduction = given.get("reduce_op", "sum")
    if not isinstance(reduction, str):
        reduction = REDUCTIONS.get(
            reduction.op() if hasattr(reduction, "op") else running.reduction
        )
    if reduction not in ("sum", "avg"):
        # A maximum only steadies a softmax, and its derivative cancels.
        return []
    factor = 1 / size if reduction == "avg" else 1.0
    first, second = [*given.values(), None][:2]
    inputs: Any
    outputs: Any
    if schema.operator.namespace != "c10d":
        outputs, inputs = result, first
    else:
        outputs, inputs = first, second if isinstance(second, (list, torch.Tensor)) else first
    outputs, inputs = ([each] if torch.is_tensor(each) else each for each in (outputs, inputs))
    if "alltoall" in name:
        return [all_to_all(name, given, inputs, outputs, size)]
    is_root = rank == given.get("root_rank", given.get("src", given.get("dst")))
    if name == "allgathercoalesced":
        outputs = [list(each) for each in zip(*outputs)]
    found = []
    source: Any
    for output, source in itertools.zip_longest(outputs, inputs):
        written, read = in_order(tensors_in(output)), in_order(tensors_in(source))
        if name.startswith(("allgather", "gather")):
            kind = "all_gather" if name.startswith("all") else "gather"
            count = source.numel()
            offset = written[rank][1] if len(written) == size else rank * count
            length = sum(each.numel() for each, _ in written) if kind != "gather" else size * count
            written = written if is_root or kind != "gather" else []
            found.append(Exchange(kind, [(source, offset)], written, length))
        elif name.startswith(("reducescatter", "scatter")):
            kind, count = "scatter" if name == "scatter" else "reduce_scatter", output.numel()
            offset = read[rank][1] if len(read) == size else rank * count
            length = size * count if kind == "scatter" else sum(each.numel() for each, _ in read)
            read = read if is_root or kind != "scatter" else []
            found.append(Exchange(kind, read, [(output, offset)], length, factor))
        elif name == "broadcast":
            found.append(Exchange(name, read if is_root else [], written, output.numel()))
        elif name == "reduce":
            found.append(Exchange(name, read, written if is_root else [], source.numel(), factor))
        elif name.startswith("allreduce"):
            found.append(Exchange("all_reduce", read, written, source.numel(), factor))
    return found


def all_to_all(name: str, given: dict[str, Any], inputs: Any, outputs: Any, size: int) -> Exchange:
    def pieces(tensor: torch.Tensor, sizes: Any, dim: int = 0) -> Any:
        return tensor.split(list(sizes) if sizes else [tensor.shape[dim] // size] * size, dim)

    if name == "sharddimalltoall":
        inputs = pieces(inputs[0], None, given["shard_dim"])
        outputs = pieces(outputs[0], None, given["gather_dim"])
    elif name != "alltoall":
        inputs = pieces(inputs[0], given["input_split_sizes"])
        outputs = pieces(outputs[0], given["output_split_sizes"])
    return Exchange("all_to_all", in_order(inputs), in_order(outputs))


def meet(group: Any, step: str, message: Any = None) -> list[Any]:
    """Waits for the group's other ranks, which must be at the same step of their reverse passes."""
    answers = peers.meet(dist.get_process_group_ranks(group), [step, message], TOPIC)
    steps = sorted({other for other, _ in answers})
    if len(steps) > 1:
        reached = " and ".join(f"`{each}`" for each in steps)
        raise Unsupported(f"the ranks' tapes differ, and at one point they have {reached}")
    return [each for _, each in answers]


class Collective(Entry):
    def __init__(self, exchange: Exchange, group: Any, operands: list[View]) -> None:
        super().__init__(operands)
        self.name, self.group = exchange.kind, group
        self.length, self.factor = exchange.length, exchange.factor
        self.read_at = [offset for _, offset in exchange.inputs]
        self.written_at = [offset for _, offset in exchange.outputs]
        # Whether it gathers weights, and does not exchange activations.
        self.is_of_weights = False

    def replay(self, values: Values) -> list[Any]:
        meet(self.group, f"{self.name} {self.length} again")
        sources = [values.of(view) for view in self.operands]
        dtype, views = self.outputs[0].dtype, self.outputs
        if self.name != "all_gather" or len({view.numel() for view in views}) > 1:
            return self.summed(sources, self.read_at, views, self.written_at, dtype)
        vector = sources[0].new_empty(self.length)
        dist.all_gather(
            list(vector.view(self.group.size(), -1)), sources[0].flatten().contiguous(), self.group
        )
        return [part.view(view.shape) for part, view in zip(vector.chunk(len(views)), views)]

    def reverse(self, reversal: Reversal) -> None:
        incoming = [reversal.adjoints.take(view) for view in self.outputs]
        if not any(meet(self.group, f"{self.name} {self.length}", any(incoming))):
            return
        both = []
        for at, dtype in enumerate(dtypes_for([*self.outputs, *self.operands][0].dtype)):
            parts = [adjoint and adjoint[at] for adjoint in incoming]
            if self.name == "all_to_all":
                both.append(self.sent_back(parts, dtype))
            else:
                both.append(self.summed(parts, self.written_at, self.operands, self.read_at, dtype))
        for view, pair in zip(self.operands, zip(*both)):
            if reversal.wants(view, self):
                reversal.add(view, Adjoint(*pair), may_adopt=view.numel() == self.length)

    def device(self) -> torch.device:
        return [*self.outputs, *self.operands][0].buffer.storage.device

    def summed(
        self, parts: list[Any], offsets: list[int], views: list[View], at: list[int], dtype: Any
    ) -> list[torch.Tensor]:
        present = [(part, offset) for part, offset in zip(parts, offsets) if part is not None]
        if len(present) == 1 and present[0][0].numel() == self.length and views is self.operands:
            vector = present[0][0].to(dtype).reshape(-1).contiguous()
        else:
            vector = torch.zeros(self.length, dtype=dtype, device=self.device())
            for part, offset in present:
                vector[offset : offset + part.numel()].view(part.shape).copy_(part)
        dist.all_reduce(vector, group=self.group)
        if self.factor != 1:
            vector *= self.factor
        return [vector[a : a + view.numel()].view(view.shape) for view, a in zip(views, at)]

    def sent_back(self, parts: list[Any], dtype: torch.dtype) -> list[torch.Tensor]:
        sent, received = ([v.numel() for v in each] for each in (self.outputs, self.operands))
        source = torch.zeros(sum(sent), dtype=dtype, device=self.device())
        for part, piece in zip(parts, source.split(sent)):
            if part is not None:
                piece.view(part.shape).copy_(part)
        target = source.new_empty(sum(received))
        dist.all_to_all_single(target, source, received, sent, group=self.group)
        return [each.view(view.shape) for each, view in zip(target.split(received), self.operands)]


class Transfer(Entry):
    """A send or a receive. Its `key` is the same on both ranks.

    The adjoint goes through the job's store. Posting it never blocks, so the reverse pass cannot
    deadlock, whatever order the job's schedule had.
    """

    def __init__(self, key: str, peer: int, is_in_module: bool, operands: list[View]) -> None:
        super().__init__(operands)
        self.key, self.peer, self.is_in_module = key, peer, is_in_module


class Send(Transfer):
    name = "send"

    def reverse(self, reversal: Reversal) -> None:
        view, adjoint = self.operands[0], peers.collect(self.key, self.peer, TOPIC)
        if adjoint is not None:
            reversal.add(view, Adjoint(*adjoint).map(lambda each: each.view(view.shape)))


class Receive(Transfer):
    name = "receive"
    # It takes its place on the tape when it is first read. It may have been posted much earlier.
    is_read = False

    def reverse(self, reversal: Reversal) -> None:
        adjoint = reversal.adjoints.take(self.outputs[0])
        if self.key in reversal.linked:
            peers.post(self.key, adjoint and [each.cpu().contiguous() for each in adjoint])
