"""What a translated program calls besides PyTorch.

A repro.py gets the imports, functions and classes that it mentions, so keep nothing else at the top
level. A new name also goes into `TAKEN` in translate/spelling.rs.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import faulthandler  # noqa: F401
import functools
import gc
import math
import os
import resource  # noqa: F401
import sys
import tempfile  # noqa: F401
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from math import inf  # noqa: F401
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh  # noqa: F401
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard  # noqa: F401
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor  # noqa: F401
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint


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
    """This rank's local tensor for a `Partial(reduction)`. The ranks' differ, and reduce to `x`."""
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
    # Each rank's term of a `Partial` tensor gets the full gradient.
    grad_at = [Replicate() if each.is_partial() else each for each in x.placements]
    part = x.to_local(grad_placements=grad_at)
    return part, x.device_mesh, x.placements, grad_at, x.shape, x.stride()


def from_local(local: tuple[Any, ...]) -> DTensor:
    part, mesh, at, grad_at, shape, stride = local
    x = DTensor.from_local(part, mesh, at, shape=shape, stride=stride)
    if x.requires_grad:
        x.register_hook(lambda grad: grad.redistribute(mesh, grad_at))
    return x


def allclose(x: torch.Tensor, y: torch.Tensor, **tolerances: float) -> bool:
    """A replicated tensor may stand for a plain one, which `torch.allclose` needs."""
    if isinstance(x, DTensor) and all(at.is_replicate() for at in (*x.placements, *y.placements)):
        x, y = x.to_local(), y.to_local()
    return bool(torch.allclose(x, y, **tolerances))


class CausalSelfAttention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(dim, dim) for _ in range(4))
        self.kv_heads, self.head_size = heads, dim // heads

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (each(x) for each in (self.query, self.key, self.value))
        if not isinstance(query, DTensor):
            return self.output(self.attend(query, key, value))
        # As in torchtitan, each rank attends with its own heads, on plain tensors.
        mesh = query.device_mesh
        is_split = query.placements[0].is_shard(2) and self.kv_heads % mesh.size() == 0
        at = [Shard(2) if is_split else Replicate()]
        local_heads = (each.redistribute(mesh, at).to_local() for each in (query, key, value))
        return self.output(DTensor.from_local(self.attend(*local_heads), mesh, at))

    def attend(self, *projections: torch.Tensor) -> torch.Tensor:
        size = self.head_size
        heads = (
            each.unflatten(2, (each.shape[2] // size, size)).transpose(1, 2) for each in projections
        )
        attended = F.scaled_dot_product_attention(*self.prepare(*heads), is_causal=True)
        return attended.transpose(1, 2).reshape(projections[0].shape)

    def prepare(self, *heads: torch.Tensor) -> Sequence[torch.Tensor]:
        return heads


class RotaryAttention(CausalSelfAttention):
    def __init__(self, dim: int, heads: int, kv_heads: int, theta: float) -> None:
        super().__init__(dim, heads)
        self.kv_heads, self.group, self.theta = kv_heads, heads // kv_heads, theta
        widths = (dim, dim // self.group, dim // self.group, dim)
        self.query, self.key, self.value, self.output = (nn.Linear(dim, n, False) for n in widths)

    def prepare(self, *heads: torch.Tensor) -> Sequence[torch.Tensor]:
        query, key, value = heads
        shared = (each.repeat_interleave(self.group, 1) for each in (self.rotate(key), value))
        return self.rotate(query), *shared

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        half = self.head_size // 2
        positions, features = (torch.arange(n, dtype=torch.float64) for n in (x.shape[2], half))
        angles = torch.outer(positions, self.theta ** (-features / half)).repeat(1, 2)
        cos, sin = (each.to(x.device, torch.float32) for each in (angles.cos(), angles.sin()))
        wide = x.float()
        return (wide * cos + torch.cat([-wide[..., half:], wide[..., :half]], -1) * sin).to(x.dtype)


class LlamaBlock(nn.Module):
    def __init__(
        self, dim: int, heads: int, kv_heads: int, hidden: int, eps: float, theta: float
    ) -> None:
        super().__init__()
        self.norm1 = nn.RMSNorm(dim, eps)
        self.attention = RotaryAttention(dim, heads, kv_heads, theta)
        self.norm2 = nn.RMSNorm(dim, eps)
        self.gate, self.up = (nn.Linear(dim, hidden, False) for _ in range(2))
        self.down = nn.Linear(hidden, dim, False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norm1(x))
        normal = self.norm2(x)
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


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
    is_divided = False
    sharded: Sequence[nn.Parameter] = ()

    def start_from(self, weights: list[torch.Tensor], device: str) -> Net:
        for parameter, weight in zip(self.parameters(), weights):
            parameter.data = weight.to(device)
        return self

    def held(self) -> Sequence[nn.Parameter]:
        """The parameters, with tied ones repeated. Under FSDP, always the sharded ones."""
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


def recompute(net: nn.Sequential, layers: list[int]) -> nn.Sequential:
    """Checkpoints layers inside their hooks, like `checkpoint_wrapper` before `fully_shard`."""
    for layer in set(layers):
        net[layer].forward = functools.partial(checkpoint, net[layer].forward, use_reentrant=False)
    return net


def divide(net: nn.Sequential, factor: float) -> None:
    for module in net.modules():
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(factor)
            # gloo cannot scale while it sums.
            module.set_force_sum_reduction_for_comms(dist.get_backend() == "gloo")
    net.is_divided = True


def parallelize(
    net: Net, mesh: DeviceMesh, colwise: list[str], rowwise: list[str], sequence: bool = False
) -> None:
    """Activations stay DTensors, since uneven shards cannot be told from their local shapes."""
    at = Shard(-2) if sequence else Replicate()
    plan: dict[str, Any] = {name: ColwiseParallel(use_local_output=False) for name in colwise}
    for name in rowwise:
        plan[name] = RowwiseParallel(
            input_layouts=Replicate(), output_layouts=at, use_local_output=False
        )
    parallelize_module(net, mesh, plan)
    replicas: dict[nn.Parameter, nn.Parameter] = {}
    for name, module in net.named_modules():
        direct_parameters = dict(module.named_parameters(recurse=False))
        if isinstance(module, (nn.LayerNorm, nn.RMSNorm)):
            module.register_forward_pre_hook(lambda _, x: x[0].redistribute(mesh, [at]))
        elif direct_parameters and name not in rowwise:
            module.register_forward_pre_hook(lambda _, x: x[0].redistribute(mesh, [Replicate()]))
        for key, each in direct_parameters.items():
            if not isinstance(each, DTensor):
                replica = nn.Parameter(distribute_tensor(each.detach(), mesh), each.requires_grad)
                module.register_parameter(key, replicas.setdefault(each, replica))
    net.tensor_mesh = mesh


def scale_gradient(x: torch.Tensor, factor: float) -> torch.Tensor:
    if x.requires_grad and factor != 1:
        x.register_hook(lambda grad: grad * factor)
    return x


@functools.cache
def kept_parts() -> dict[int, dict[str, Callable[[], torch.Tensor]]]:
    return {}


def take_part(forward: int, name: str) -> torch.Tensor | None:
    """An activation that `showing` has kept, such as "2.query", or its gradient, "2.query.grad"."""
    part = kept_parts().get(forward, {}).pop(name, None)
    return part() if part else None


@contextlib.contextmanager
def showing(net: Net, forward: int | None, whole: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Keeps the activations between the parts of a net, and later their gradients.

    `whole` makes the global tensor of this rank's one. It runs only when the part is taken, so
    that no collective comes between the net's own.
    """
    if forward is None:
        yield
        return
    kept = kept_parts()[forward] = {}

    def keep(name: str, x: torch.Tensor, is_gradient: bool = False) -> None:
        key = f"{name}.grad" if is_gradient else name
        kept[key] = functools.partial(whole, x.detach().clone(), is_gradient)
        if x.requires_grad and not is_gradient:
            x.register_hook(lambda grad: keep(name, grad, True))

    inputs = {"output": "attended", "norm2": "residual", "down": "hidden"}
    with contextlib.ExitStack() as hooks:
        for path, module in net.named_modules():
            layer, *inner = path.split(".")
            name = inner[-1] if inner else "output"
            if inner and name in inputs:
                before = functools.partial(keep, f"{layer}.{inputs[name]}")
                hook = module.register_forward_pre_hook
                hooks.enter_context(hook(lambda _, x, f=before: f(x[0]), prepend=True))
            if path and (not inner or name in ("norm1", "query", "key", "value", "norm2")):
                after = functools.partial(keep, f"{layer}.{name}")
                hooks.enter_context(module.register_forward_hook(lambda _, x, y, f=after: f(y)))
        yield


def forward(
    net: Net,
    x: DTensor,
    over: Sequence[str] = (),
    skip: Sequence[int] = (),
    grad: bool = True,
    shown_as: int | None = None,
) -> DTensor:
    """Runs the net on this rank's rows of the batch, which is split `over` these axes."""
    mesh, everywhere = x.device_mesh, [Replicate()] * x.device_mesh.ndim
    with torch.set_grad_enabled(grad):
        if (over or net.tensor_mesh is not None) and x.ndim <= x.is_floating_point():
            y = forward(net, x.redistribute(mesh, everywhere).unsqueeze(0), over, skip, grad)
            return y.redistribute(mesh, everywhere).squeeze(0).clone()
        at = [Shard(0) if name in over else Replicate() for name in mesh.mesh_dim_names]
        # FSDP averages the ranks' gradients, and those of the global loss are their sum.
        ranks = math.prod(mesh.size(axis) for axis, each in enumerate(at) if each.is_shard())
        ranks = 1 if net.is_divided else ranks
        batch = x.shape[:1] if over else ()

        def whole(part: torch.Tensor, is_gradient: bool) -> DTensor:
            part = part.full_tensor() if isinstance(part, DTensor) else part
            part = part / ranks if is_gradient else part
            return from_part(part, mesh, at, [*batch, *part.shape[len(batch) :]])

        with showing(net, shown_as, whole):
            rows = net(scale_gradient(x.redistribute(mesh, at).to_local(), 1 / ranks), skip)
        shape = [*batch, *rows.shape[len(batch) :]]
        return wrap_output(rows, ranks, mesh, at, shape)


def wrap_output(
    rows: torch.Tensor, ranks: int, mesh: DeviceMesh, at: list[Any], shape: Any
) -> DTensor:
    scaled = scale_gradient(rows.clone(memory_format=torch.contiguous_format), ranks)
    y = from_part(scaled, mesh, at, shape)
    y.origin = rows, ranks
    return y


def change_output(y: DTensor, method: str, *operands: Any, **keywords: Any) -> DTensor:
    """Runs an in-place op on the plain tensor that the net returned, which has FSDP's hook."""
    if not hasattr(y, "origin"):
        return getattr(y, method)(*operands, **keywords)
    (rows, ranks), mesh = y.origin, y.device_mesh

    def own_rows(x: Any) -> Any:
        if not isinstance(x, DTensor):
            return x
        whole = x.redistribute(mesh, [Replicate()] * mesh.ndim).expand(y.shape)
        return scale_gradient(whole.redistribute(mesh, y.placements).to_local(), 1 / ranks)

    fills = method == "fill_" and isinstance(operands[0], DTensor)
    getattr(rows, "copy_" if fills else method)(*map(own_rows, operands), **keywords)
    return wrap_output(rows, ranks, mesh, list(y.placements), y.shape)


class ParallelLoss(torch.autograd.Function):
    """Enables `loss_parallel` for one loss and its backward, and for nothing else in the graph."""

    @staticmethod
    def forward(ctx: Any, logits: DTensor, loss: Callable[[DTensor], DTensor]) -> DTensor:
        with torch.enable_grad(), loss_parallel():
            ctx.logits = logits.detach().requires_grad_()
            ctx.loss = loss(ctx.logits)
        return ctx.loss.detach()

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None]:
        with loss_parallel():
            return torch.autograd.grad(ctx.loss, ctx.logits, grad)[0], None


def parallel_cross_entropy(x: DTensor, target: DTensor, axis: str, **options: Any) -> DTensor:
    axis_mesh = x.device_mesh[axis]
    logits = DTensor.from_local(x.full_tensor(), axis_mesh).redistribute(
        axis_mesh, [Shard(min(x.ndim - 1, 1))]
    )
    if "weight" in options:
        options["weight"] = replicated(options["weight"], axis_mesh)
    loss = functools.partial(F.cross_entropy, target=replicated(target, axis_mesh), **options)
    return replicated(ParallelLoss.apply(logits, loss), x.device_mesh)


def state(optimizer: torch.optim.Optimizer, index: int, key: str) -> torch.Tensor | None:
    return optimizer.state.get(optimizer.param_groups[0]["params"][index], {}).get(key)


def plain_state(net: Net, optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    """The state from `state_dict()`, under the keys that `get_state_dict` would use."""
    weights, names = net.state_dict(), [name for name, _ in net.named_parameters()]
    optim_state = optimizer.state_dict()["state"] if optimizer else {}
    return {"model": weights, "optim": {names[index]: each for index, each in optim_state.items()}}


def save(
    folder: str,
    slot: int,
    net: Net,
    optimizer: torch.optim.Optimizer | None,
    is_plain: bool = False,
) -> None:
    if is_plain:
        saved = plain_state(net, optimizer)
    elif optimizer:
        weights, optim_state = get_state_dict(net, optimizer)
        saved = {"model": weights, "optim": optim_state["state"]}
    else:
        saved = {"model": get_model_state_dict(net)}
    dcp.save(saved, checkpoint_id=f"{folder}/{slot}")


def load(
    folder: str,
    slot: int,
    net: Net,
    optimizer: torch.optim.Optimizer | None,
    is_plain: bool = False,
) -> None:
    """The optimizer keeps its own settings, which a program's checkpoint does not hold."""
    path = f"{folder}/{slot}"
    if is_plain:
        weights, names = net.state_dict(), [name for name, _ in net.named_parameters()]
        keys = dcp.FileSystemReader(path).read_metadata().state_dict_metadata if optimizer else {}
        optim_state = collections.defaultdict[str, Any](dict)
        for stem, _, key in (each.rpartition(".") for each in keys if each.startswith("optim.")):
            name = stem.removeprefix("optim.")
            optim_state[name][key] = (
                torch.zeros(()) if key == "step" else torch.zeros_like(weights[name])
            )
        dcp.load({"model": weights, "optim": optim_state}, checkpoint_id=path)
        net.load_state_dict(weights)
        if optimizer:
            by_index = {names.index(name): each for name, each in optim_state.items()}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": by_index})
    elif optimizer:
        weights, optim_state = get_state_dict(net, optimizer)
        dcp.load({"model": weights, "optim": optim_state["state"]}, checkpoint_id=path)
        set_state_dict(net, optimizer, model_state_dict=weights, optim_state_dict=optim_state)
    else:
        weights = get_model_state_dict(net)
        dcp.load({"model": weights}, checkpoint_id=path)
        set_model_state_dict(net, weights)


def divide_whole(net: Net, factor: float) -> None:
    for parameter in net.parameters():
        scale_gradient(parameter, 1 / factor)


def forward_whole(
    net: Net,
    x: torch.Tensor,
    dtype: torch.dtype | None,
    skip: Sequence[int] = (),
    grad: bool = True,
    shown_as: int | None = None,
) -> torch.Tensor:
    """Runs the net on one device, with the casts that FSDP's `param_dtype` would make."""
    with torch.set_grad_enabled(grad), showing(net, shown_as, lambda part, _: part):
        if dtype is None:
            return net(x, skip)
        cast = {name: each.to(dtype) for name, each in net.named_parameters()}
        x = x.to(dtype) if x.is_floating_point() else x
        return torch.func.functional_call(net, cast, (x, skip))


def check_value(x: Any, index: list[int], expected: float, tolerance: float) -> None:
    whole = x.full_tensor() if isinstance(x, DTensor) else x
    actual = whole[tuple(index)].item() if isinstance(whole, torch.Tensor) else whole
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
    """Asserts that no two ranks with different shards drew the same numbers every time."""
    axes = [axis for axis, each in enumerate(draws[0].placements) if each.is_shard()]
    shard = tuple(draws[0].device_mesh.get_local_rank(axis) for axis in axes)
    drawn: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(drawn, (shard, repr([each.to_local().tolist() for each in draws])))
    numbers = [text for text in dict(drawn).values() if any(map(str.isdigit, text))]
    assert len(set(numbers)) == len(numbers), "shards repeat each other's random numbers"


def check_type(x: torch.Tensor, shape: list[int], dtype: torch.dtype) -> None:
    assert (list(x.shape), x.dtype) == (shape, dtype), f"it is {x.dtype}{list(x.shape)}"


def check_parts(x: Any) -> None:
    """Asserts that the local shards have the shape and dtype that `x` claims, and ranks agree."""
    if isinstance(x, DTensor):
        at = [Replicate() if each.is_partial() else each for each in x.placements]
        due, part = distribute(torch.empty(x.shape), x.device_mesh, at).to_local(), x.to_local()
        is_empty = part.numel() == due.numel() == 0
        assert part.shape == due.shape or is_empty, f"{part.shape}, {due.shape}"
        assert part.dtype == x.dtype, f"it claims to be {x.dtype}, and holds {part.dtype}"
        x = x.placements, x.full_tensor().tolist()
    wholes = [None] * dist.get_world_size()
    dist.all_gather_object(wholes, repr(x))
    assert len(set(wholes)) == 1, f"the ranks disagree: {wholes}"


def live_specs() -> list[Any]:
    gc.collect()
    return [each for each in gc.get_objects() if type(each).__name__ == "DTensorSpec"]


def items_in(owner: str, attribute: str) -> int:
    """The items that the class of this name and its instances hold in this attribute."""
    kinds = (
        (each, each if issubclass(type(each), type) else type(each)) for each in gc.get_objects()
    )
    held = [vars(each).get(attribute, ()) for each, kind in kinds if kind.__name__ == owner]
    return sum(map(len, held))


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
