"""What a translated program calls besides PyTorch.

A repro.py gets the imports, functions and classes that it mentions, so keep nothing else at the top
level. A new name also goes into `TAKEN` in translate/spelling.rs.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import gc
import math
import os
import resource  # noqa: F401
import sys
import tempfile  # noqa: F401
from collections.abc import Sequence
from datetime import timedelta
from math import inf  # noqa: F401
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh  # noqa: F401
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # noqa: F401
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor  # noqa: F401
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def join(rank: int, ranks: int, folder: str, seconds: int = 30) -> None:
    # Saving a checkpoint would otherwise start CUDA in every rank.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(0, seconds), ranks, rank)


def join_on_gpu(rank: int, ranks: int, folder: str, seconds: int = 30) -> None:
    torch.cuda.set_device(rank % torch.cuda.device_count())
    # NCCL refuses two ranks on one GPU of one host.
    if ranks > torch.cuda.device_count():
        os.environ["NCCL_HOSTID"] = str(rank)
    dist.init_process_group("nccl", f"file://{folder}/store", timedelta(0, seconds), ranks, rank)


def distribute(whole: torch.Tensor, mesh: DeviceMesh, at: list[Any]) -> DTensor:
    return distribute_tensor(whole, mesh, at, src_data_rank=None)


def from_part(part: torch.Tensor, mesh: DeviceMesh, at: list[Any], shape: list[int]) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, at, shape=torch.Size(shape), stride=stride)


def as_parts(whole: torch.Tensor, mesh: DeviceMesh, at: list[Any]) -> DTensor:
    shards = [Replicate() if each.is_partial() else each for each in at]
    return from_part(distribute(whole, mesh, shards).to_local(), mesh, at, list(whole.shape))


def share(x: torch.Tensor, reduction: str, rank: int, ranks: int) -> torch.Tensor:
    """A rank's part of a pending reduction. The parts differ, and reduce to exactly `x`."""
    turn = (torch.arange(x.numel(), device=x.device).reshape(x.shape) + rank) % ranks
    if reduction in ("max", "min"):
        return x + (-turn if reduction == "max" else turn).to(x.dtype)
    extra = x.nan_to_num(0, 0, 0)
    part = torch.where(turn == 0, x + extra, -extra * (turn == 1))
    return part * ranks if reduction == "avg" else part


def weighted_sum(results: Any) -> torch.Tensor:
    """A loss that gives neighbouring elements different gradients."""
    terms = []
    for y in results if isinstance(results, (list, tuple)) else [results]:
        if y.requires_grad and y.is_floating_point():
            y = y.full_tensor() if isinstance(y, DTensor) else y
            weights = torch.arange(y.numel(), device=y.device).reshape(y.shape) % 7 + 1
            terms.append((y * weights).sum())
    return sum(terms[1:], terms[0])


def replicated(x: torch.Tensor, mesh: DeviceMesh) -> DTensor:
    whole = x.full_tensor() if isinstance(x, DTensor) else x.to(mesh.device_type)
    return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim)


def to_local(x: DTensor) -> tuple[Any, ...]:
    # Each part of a pending reduction takes the whole gradient.
    grad_at = [Replicate() if each.is_partial() else each for each in x.placements]
    part = x.to_local(grad_placements=grad_at)
    return part, x.device_mesh, x.placements, grad_at, x.shape, x.stride()


def from_local(local: tuple[Any, ...]) -> DTensor:
    part, mesh, at, grad_at, shape, stride = local
    x = DTensor.from_local(part, mesh, at, shape=shape, stride=stride)
    if x.requires_grad:
        x.register_hook(lambda grad: grad.redistribute(mesh, grad_at))
    return x


class CausalSelfAttention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(dim, dim) for _ in range(4))
        self.heads = heads

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        by_head = (*x.shape[:2], self.heads, x.shape[2] // self.heads)
        projections = (self.query, self.key, self.value)
        heads = (each(x).reshape(by_head).transpose(1, 2) for each in projections)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        return self.output(attended.transpose(1, 2).reshape(x.shape))


class TransformerBlock(nn.Module):
    def __init__(self, dim: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(dim)
        self.attention = CausalSelfAttention(dim, heads)
        self.norm2 = nn.LayerNorm(dim)
        self.up, self.down = nn.Linear(dim, hidden), nn.Linear(hidden, dim)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Net(nn.Sequential):
    tensor_mesh = None
    sharded: Sequence[nn.Parameter] = ()

    def start_from(self, weights: list[torch.Tensor], device: str) -> Net:
        for parameter, weight in zip(self.parameters(), weights):
            parameter.data = weight.to(device)
        return self

    def held(self) -> Sequence[nn.Parameter]:
        """Its parameters with repeats. FSDP's sharded ones, even while it has them gathered."""
        return self.sharded or [each for _, each in self.named_parameters(remove_duplicate=False)]

    def distinct(self) -> list[nn.Parameter]:
        return list(dict.fromkeys(self.held()))

    def forward(self, x: torch.Tensor, skip: Sequence[int] = ()) -> torch.Tensor:
        if self.tensor_mesh is not None:
            x = DTensor.from_local(x, self.tensor_mesh, [Replicate()])
        for position, layer in enumerate(self):
            x = x if position in skip else layer(x)
        return x if self.tensor_mesh is None else x.full_tensor()


@functools.cache
def reordered(mesh: DeviceMesh, *names: str) -> DeviceMesh:
    """FSDP wants its axes in order: replicas, shards, tensor parallelism."""
    ranks = mesh.mesh.permute([mesh.mesh_dim_names.index(name) for name in names])
    # A list has no strides, which PyTorch would take for the order of axes of size 1.
    return DeviceMesh(mesh.device_type, ranks.tolist(), mesh_dim_names=names)


def parallelize(net: Net, mesh: DeviceMesh, colwise: list[str], rowwise: list[str]) -> None:
    """Activations stay DTensors, since uneven shards cannot be told from their local shapes."""
    plan = {name: ColwiseParallel(use_local_output=False) for name in colwise}
    for name in rowwise:
        plan[name] = RowwiseParallel(input_layouts=Replicate(), use_local_output=False)
    parallelize_module(net, mesh, plan)
    replicas: dict[nn.Parameter, nn.Parameter] = {}
    for name, module in net.named_modules():
        own = dict(module.named_parameters(recurse=False))
        if own and name not in rowwise:
            module.register_forward_pre_hook(lambda _, x: x[0].redistribute(mesh, [Replicate()]))
        for key, each in own.items():
            if not isinstance(each, DTensor):
                replica = nn.Parameter(distribute_tensor(each.detach(), mesh), each.requires_grad)
                module.register_parameter(key, replicas.setdefault(each, replica))
    net.tensor_mesh = mesh


def scale_gradient(x: torch.Tensor, factor: float) -> torch.Tensor:
    if x.requires_grad and factor != 1:
        x.register_hook(lambda grad: grad * factor)
    return x


def forward(
    net: Net, x: DTensor, over: Sequence[str] = (), skip: Sequence[int] = (), grad: bool = True
) -> DTensor:
    """Runs the net on this rank's rows of the batch, which is split `over` these axes."""
    mesh, everywhere = x.device_mesh, [Replicate()] * x.device_mesh.ndim
    with torch.set_grad_enabled(grad):
        if over and x.ndim <= x.is_floating_point():
            y = forward(net, x.redistribute(mesh, everywhere).unsqueeze(0), over, skip, grad)
            return y.redistribute(mesh, everywhere).squeeze(0)
        at = [Shard(0) if name in over else Replicate() for name in mesh.mesh_dim_names]
        # FSDP averages the ranks' gradients, and those of the global loss are their sum.
        ranks = math.prod(mesh.size(axis) for axis, each in enumerate(at) if each.is_shard())
        rows = scale_gradient(x.redistribute(mesh, at).to_local(), 1 / ranks)
        y = scale_gradient(net(rows, skip), ranks).contiguous()
        return from_part(y, mesh, at, [x.shape[0], *y.shape[1:]] if over else y.shape)


def state(optimizer: torch.optim.Optimizer, index: int, key: str) -> torch.Tensor | None:
    return optimizer.state.get(optimizer.param_groups[0]["params"][index], {}).get(key)


def checkpoint(net: Net, optimizer: torch.optim.Optimizer | None) -> dict[str, torch.Tensor]:
    tensors = dict(net.state_dict())
    for index, parameter in enumerate(net.distinct()):
        for key, value in (optimizer.state.get(parameter, {}) if optimizer else {}).items():
            tensors[f"{key}:{index}"] = value
    return tensors


def save(folder: str, slot: int, net: Net, optimizer: torch.optim.Optimizer | None) -> None:
    dcp.save(checkpoint(net, optimizer), checkpoint_id=f"{folder}/{slot}")


def load(folder: str, slot: int, net: Net, optimizer: torch.optim.Optimizer | None) -> None:
    path = f"{folder}/{slot}"
    if optimizer:
        optimizer.state.clear()
        saved = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        for key, index in (name.split(":") for name in saved if ":" in name):
            parameter = net.distinct()[int(index)]
            step = torch.zeros((), device=parameter.device if optimizer.defaults["fused"] else None)
            optimizer.state[parameter][key] = step if key == "step" else torch.zeros_like(parameter)
    dcp.load(checkpoint(net, optimizer), checkpoint_id=path)


def forward_whole(
    net: Net,
    x: torch.Tensor,
    dtype: torch.dtype | None,
    skip: Sequence[int] = (),
    grad: bool = True,
) -> torch.Tensor:
    """The same on one device, with the casts of FSDP's `param_dtype`."""
    with torch.set_grad_enabled(grad):
        if dtype is None:
            return net(x, skip)
        cast = {name: each.to(dtype) for name, each in net.named_parameters()}
        x = x.to(dtype) if x.is_floating_point() else x
        return torch.func.functional_call(net, cast, (x, skip))


def check_value(x: torch.Tensor, index: list[int], expected: float, tolerance: float) -> None:
    actual = (x.full_tensor() if isinstance(x, DTensor) else x)[tuple(index)].item()
    is_right = actual == expected or abs(actual - expected) <= tolerance
    assert is_right, f"at {index}: expected {expected}, got {actual}"


def check_close(actual: Any, expected: Any, tolerance: float) -> None:
    if isinstance(actual, DTensor):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), actual._spec
        actual = actual.full_tensor()
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, equal_nan=True)


def check_kind(actual: Any, expected: Any) -> None:
    def kind(x: Any) -> Any:
        if isinstance(x, (list, tuple)):
            return [kind(each) for each in x]
        return (x.dtype, x.shape) if isinstance(x, torch.Tensor) else type(x)

    assert kind(actual) == kind(expected), f"expected {kind(expected)}, got {kind(actual)}"


def check_independent(draws: list[DTensor]) -> None:
    """No two ranks with different shards drew the same numbers every time."""
    axes = [axis for axis, each in enumerate(draws[0].placements) if each.is_shard()]
    shard = tuple(draws[0].device_mesh.get_local_rank(axis) for axis in axes)
    drawn: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(drawn, (shard, repr([each.to_local().tolist() for each in draws])))
    numbers = [text for text in dict(drawn).values() if any(map(str.isdigit, text))]
    assert len(set(numbers)) == len(numbers), "shards repeat each other's random numbers"


def check_type(x: torch.Tensor, shape: list[int], dtype: torch.dtype) -> None:
    assert (list(x.shape), x.dtype) == (shape, dtype), f"it is {x.dtype}{list(x.shape)}"


def check_parts(x: DTensor) -> None:
    """The ranks' parts have the shape and dtype that `x` claims, and make one tensor."""
    at = [Replicate() if each.is_partial() else each for each in x.placements]
    due = distribute_tensor(torch.empty(x.shape), x.device_mesh, at, src_data_rank=None).to_local()
    part = x.to_local()
    assert part.shape == due.shape or part.numel() == due.numel() == 0, f"{part.shape}, {due.shape}"
    assert part.dtype == x.dtype, f"it claims to be {x.dtype}, and holds {part.dtype}"
    wholes = [None] * dist.get_world_size()
    dist.all_gather_object(wholes, repr((x.placements, x.full_tensor().tolist())))
    assert len(set(wholes)) == 1, f"the ranks disagree: {wholes}"


def live_specs() -> list[Any]:
    gc.collect()
    return [each for each in gc.get_objects() if type(each).__name__ == "DTensorSpec"]


def allocated_blocks() -> int:
    gc.collect()
    return sys.getallocatedblocks()


def container_items() -> int:
    gc.collect()
    kinds = (list, dict, set, collections.deque)
    return sum(len(each) for each in gc.get_objects() if type(each) in kinds)


def malloc_bytes() -> int:
    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    counts = mallinfo().counts
    # The mapped bytes, and those in use in the arenas.
    return int(counts[4] + counts[7])
