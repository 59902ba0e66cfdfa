"""The private names in `torch_private` exist, and no other module spells one out."""

import ast
import importlib
import re
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import ConstantLR, SequentialLR

from _shardcheck import torch_private
from _shardcheck.job.audit import wrappers

PACKAGE = Path(torch_private.__file__).parent
VERSION = ".".join(torch.__version__.split(".")[:2])
# Names with an underscore that belong to Python, ctypes, Ray, Hugging Face or shardcheck.
NOT_PYTORCHS = {
    *("_thread", "_tracemalloc", "_get_traces", "_current_frames", "_getframe", "_exit", "_make"),
    *("_asdict", "_shardcheck"),
    *("_clear_internal_caches", "_clear_type_cache", "_PyObject_DebugMallocStats"),
    *("_CFuncPtr", "_FuncPtr", "_process_worker", "_try_wait", "_wait"),
    *("_private", "_original_forward", "_fingerprint", "_shardcheck_on_replay"),
}
# Strings that only look like a private name: two suffixes, and a file of `concurrent.futures`.
NOT_NAMES = {"_hook", "_hooks", "concurrent/futures/_base.py"}


class Same(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()


@pytest.fixture(scope="module")
def instances():
    """One object of each class that owns a private name, in the state in which we read it."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    sharded = fully_shard(torch.nn.Linear(2, 2), mesh=mesh)
    sharded(torch.ones(2))
    [group] = wrappers.fsdp_groups(sharded)
    plain, dtensor = torch.nn.Linear(2, 2), DTensor.from_local(torch.ones(2), mesh)
    optimizer = torch.optim.SGD(plain.parameters())
    found = {
        "Tensor": torch.ones(2),
        "OpOverload": torch.ops.aten.add.Tensor,
        "Node": torch.nn.functional.mse_loss(plain.bias, torch.ones(2)).grad_fn,
        "FunctionNode": Same.apply(plain.bias).grad_fn,
        "FullyShardedDataParallel": FullyShardedDataParallel(
            torch.nn.Linear(2, 2), device_id=torch.device("cpu")
        ),
        "autocast": torch.autocast("cpu"),
        "Module": plain,
        "OptimizedModule": torch.compile(plain, backend="eager"),
        "ActivationWrapper": checkpoint_wrapper(plain),
        "DistributedDataParallel": torch.nn.parallel.DistributedDataParallel(plain),
        "Optimizer": optimizer,
        "SequentialLR": SequentialLR(optimizer, [ConstantLR(optimizer)], []),
        "DataLoaderIter": iter(torch.utils.data.DataLoader([0])),
        "FSDPModule": sharded,
        "FSDPState": wrappers.fsdp_state(sharded),
        "FSDPParamGroup": group,
        "FSDPParam": group.fsdp_params[0],
        "DTensor": dtensor,
        "DTensorSpec": torch_private.spec(dtensor),
        "DeviceMesh": mesh,
        "ShardingPropagator": torch_private.sharding_propagator,
        "ProcessGroup": dist.group.WORLD,
        # `torch.ops` makes up any namespace that it is asked for, so list the registered ones.
        "torch.ops": type(
            "Namespaces",
            (),
            {name.partition("::")[0]: None for name in torch._C._dispatch_get_all_op_names()},
        ),
    }
    if exists(torch_private.LOCAL_TENSOR, "", {}):
        from torch.distributed._local_tensor import LocalIntNode, LocalTensor

        found["LocalTensor"] = LocalTensor({0: torch.ones(2), 1: torch.ones(2)})
        found["LocalIntNode"] = LocalIntNode({0: 1, 1: 2})
    yield found
    dist.destroy_process_group()


def exists(owner, name, instances):
    if owner.startswith("torch.testing._internal.common_"):
        # Importing the op database takes seconds and changes global settings, so read its source.
        source = (Path(torch.__file__).parents[1] / torch_private.file_of(owner)).read_text()
        return not name or bool(re.search(rf"^(def )?{name}\b", source, re.MULTILINE))
    try:
        value = instances[owner] if owner in instances else importlib.import_module(owner)
        if name:
            attrgetter(name)(value)
    except (ImportError, AttributeError):
        return False
    return True


@pytest.mark.parametrize(("owner", "name"), torch_private.ABSENT_IN)
def test_the_private_name_exists(owner, name, instances):
    absent_in = torch_private.ABSENT_IN[owner, name]
    if name == torch_private.DUMP_NCCL_TRACE and not dist.is_nccl_available():
        pytest.skip("this build has no NCCL")
    if absent_in and VERSION not in torch_private.TESTED_VERSIONS:
        pytest.skip("the name is optional, and this version is not a tested one")
    assert exists(owner, name, instances) == (VERSION not in absent_in)


def private_names(source):
    """In attributes, imports and strings that are not prose."""
    words = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            words.append(node.attr)
        elif isinstance(node, ast.alias):
            words.append(node.name)
        elif isinstance(node, ast.ImportFrom):
            words.append(node.module or "")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words += [node.value] if " " not in node.value and node.value not in NOT_NAMES else []
    parts = {part for word in words for part in re.split(r"[./]", word)}
    return {part for part in parts if re.match(r"_[A-Za-z]", part)} - NOT_PYTORCHS


def test_the_search_finds_each_way_to_name_one():
    source = "import torch._a\nfrom torch._b import _c\nx._d\ngetattr(x, '_e')\nx.__class__"
    assert private_names(source) == {"_a", "_b", "_c", "_d", "_e"}


def test_no_other_module_names_one():
    found = {
        path.relative_to(PACKAGE).as_posix(): private_names(path.read_text())
        for path in PACKAGE.rglob("*.py")
    }
    del found["torch_private.py"]
    assert found.pop("target/support.py") <= {name for _, name in torch_private.ABSENT_IN}
    assert {path: names for path, names in found.items() if names} == {}


def test_every_use_of_the_module_is_defined_there():
    sources = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    used = set(re.findall(r"\btorch_private\.(?!py\b)(\w+)", sources))
    assert used - vars(torch_private).keys() - torch_private._GLOBALS.keys() == set()


def test_a_missing_name_fails_only_when_it_is_read(monkeypatch):
    monkeypatch.delattr(sys.modules["torch"], "_disable_dynamo")
    with pytest.raises(AttributeError, match="_disable_dynamo"):
        _ = torch_private.disable_dynamo
