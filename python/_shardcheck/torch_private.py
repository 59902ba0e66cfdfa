"""Every private name of PyTorch that shardcheck uses. Other modules reach them through this one.

Importing this module does not import PyTorch, because the probe loads it into every Python process
of a job. `tests/test_torch_private.py` checks that each name exists in the installed PyTorch, and
that no other module spells one out.
"""

from __future__ import annotations

import importlib
import sys
from operator import attrgetter, methodcaller
from typing import Any, Callable

TESTED_VERSIONS = ("2.8", "2.10", "2.16")
# For each owner and name, the tested versions that lack it. An owner is a module's path or the name
# of a class. The empty name stands for the module itself.
ABSENT_IN: dict[tuple[str, str], tuple[str, ...]] = {}


def _name(owner: str, name: str, absent_in: tuple[str, ...] = ()) -> str:
    ABSENT_IN[owner, name] = absent_in
    return name


def _names(owner: str, names: str) -> tuple[str, ...]:
    return tuple(_name(owner, name) for name in names.split())


def _attribute(owner: str, name: str) -> Callable[[Any], Any]:
    return attrgetter(_name(owner, name))


def _method(owner: str, name: str) -> Callable[[Any], Any]:
    return methodcaller(_name(owner, name))


def _module(path: str, absent_in: tuple[str, ...] = ()) -> str:
    _name(path, "", absent_in)
    return path


def _global(path: str, name: str, absent_in: tuple[str, ...] = ()) -> Callable[[], Any]:
    get = attrgetter(_name(path, name, absent_in))
    return lambda: get(sys.modules.get(path) or importlib.import_module(path))


# Modules that are imported, awaited or looked for in a stack by their paths.
DYNAMO_EVAL_FRAME = _module("torch._dynamo.eval_frame")
DYNAMO_CONVERT = _module("torch._dynamo.convert_frame")
DYNAMO_OUTPUT_GRAPH = _module("torch._dynamo.output_graph")
DATALOADER_FETCH = _module("torch.utils.data._utils.fetch")
DTENSOR_SPEC = _module("torch.distributed.tensor._dtensor_spec")
SHARDING_PROP = _module("torch.distributed.tensor._sharding_prop")
FSDP_PARAM_GROUP = _module("torch.distributed.fsdp._fully_shard._fsdp_param_group")
LOCAL_TENSOR = _module("torch.distributed._local_tensor", absent_in=("2.8",))
TEST_UTILITIES = _module("torch.testing._internal.common_utils")
# The files of the wrappers that keep the compiler out of a function.
COMPILER_WRAPPER_FILES = tuple(
    path.replace(".", "/") + ".py" for path in (_module("torch._compile"), DYNAMO_EVAL_FRAME)
)
# PyTorch imports these on first use, which would cost every forked rank seconds.
# Any that is missing is skipped.
LAZY_MODULES = (
    _module("torch._dynamo"),
    _module("torch._subclasses.fake_impls"),
    _module("torch.distributed._functional_collectives_impl"),
    LOCAL_TENSOR,
    _module("torch.distributed.fsdp._fully_shard._fsdp_collectives"),
    _module("torch.distributed.tensor.debug"),
    _module("torch.fx.experimental.symbolic_shapes"),
    _module("torch.profiler._cupti_monitor", absent_in=TESTED_VERSIONS),
    _module("torch.testing._comparison"),
    _module("torch.utils._sympy.reference"),
    _module("torch.utils.serialization"),
)

# Functions, classes and objects. Each is an attribute of this module, which imports its PyTorch
# module when it is read, and no earlier.
_C10D, _DISPATCH = "torch.distributed.distributed_c10d", "torch.utils._python_dispatch"
_GLOBALS = {
    "AsyncCollectiveTensor": _global(
        "torch.distributed._functional_collectives", "AsyncCollectiveTensor"
    ),
    "BaseDataLoaderIter": _global("torch.utils.data.dataloader", "_BaseDataLoaderIter"),
    "BatchNorm": _global("torch.nn.modules.batchnorm", "_BatchNorm"),
    "DisableAutocast": _global("torch", "_C._DisableAutocast"),
    "DisableTorchFunction": _global("torch", "_C.DisableTorchFunction"),
    "DTensorSpec": _global(DTENSOR_SPEC, "DTensorSpec"),
    "FakeStore": _global("torch.testing._internal.distributed.fake_pg", "FakeStore"),
    "HigherOrderOperator": _global("torch._ops", "HigherOrderOperator"),
    "LocalTensor": _global(LOCAL_TENSOR, "LocalTensor", absent_in=("2.8",)),
    "LocalTensorMode": _global(LOCAL_TENSOR, "LocalTensorMode", absent_in=("2.8",)),
    "TensorMeta": _global(DTENSOR_SPEC, "TensorMeta"),
    "TorchDispatchMode": _global(_DISPATCH, "TorchDispatchMode"),
    "count_modes": _global("torch", "_C._len_torch_dispatch_stack"),
    "current_autograd_node": _global("torch", "_C._current_autograd_node"),
    "current_graph_task_id": _global("torch", "_C._current_graph_task_id"),
    "custom_op_handlers": _global(
        "torch.distributed.tensor", "DTensor._op_dispatcher._custom_op_handlers"
    ),
    "disable_current_modes": _global(_DISPATCH, "_disable_current_modes"),
    "disable_dynamo": _global("torch", "_disable_dynamo"),
    "dtensor_dispatch": _global("torch.distributed.tensor", "_dispatch"),
    "get_default_store": _global(_C10D, "_get_default_store"),
    "get_eval_frame_callback": _global("torch", "_C._dynamo.eval_frame.get_eval_frame_callback"),
    "has_storage": _global("torch", "_C._has_storage"),
    "native_c10d": _global("torch", "_C._distributed_c10d"),
    "op_db": _global("torch.testing._internal.common_methods_invocations", "op_db"),
    "pop_mode": _global(_DISPATCH, "_pop_mode"),
    "push_mode": _global(_DISPATCH, "_push_mode"),
    "resolve_process_group": _global(_C10D, "_resolve_process_group"),
    "process_group_names": _global(_C10D, "_world.pg_names"),
    "sharding_propagator": _global(
        "torch.distributed.tensor", "DTensor._op_dispatcher.sharding_propagator"
    ),
    "top_saved_tensors_hooks": _global("torch", "_C._autograd._top_saved_tensors_default_hooks"),
    "storage_id": _global("torch", "_C._storage_id"),
    **{
        name: _global("torch.utils._pytree", name)
        for name in (
            "keystr",
            "tree_flatten",
            "tree_flatten_with_path",
            "tree_leaves",
            "tree_unflatten",
        )
    },
}


def __getattr__(name: str) -> Any:
    if name not in _GLOBALS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # The tape reads some of these for every op.
    value = _GLOBALS[name]()
    if name in ("current_graph_task_id", "has_storage"):
        globals()[name] = value
    return value


def file_of(path: str) -> str:
    """How the file name of the module at `path` ends."""
    return path.replace(".", "/") + ".py"


# Tensors, ops and autograd.
view_base = _attribute("Tensor", "_base")
is_view = _method("Tensor", "_is_view")
is_zero_tensor = _method("Tensor", "_is_zerotensor")
version_counter = _attribute("Tensor", "_version")
FIX_WEAKREF = _name("torch", "UntypedStorage._fix_weakref").rpartition(".")[2]
OP_NAME, OP_SCHEMA = _names("OpOverload", "_opname _schema")
op_schema = attrgetter(OP_SCHEMA)
sequence_nr = _method("Node", "_sequence_nr")
input_metadata = _attribute("Node", "_input_metadata")
FORWARD_CLASS = _name("FunctionNode", "_forward_cls")
RUN_BACKWARD = _name("torch.autograd.graph", "_engine_run_backward")
is_autocast_enabled = _attribute("autocast", "_enabled")
DYNAMO_COMPILE = _name(DYNAMO_CONVERT, "_compile")

# Modules, their wrappers, optimizers and data loaders.
MODULES, PARAMETERS, BUFFERS = _names("Module", "_modules _parameters _buffers")
submodules, parameters, buffers = attrgetter(MODULES), attrgetter(PARAMETERS), attrgetter(BUFFERS)
MODULE_HOOKS = _names(
    "Module", "_forward_pre_hooks _forward_hooks _backward_pre_hooks _backward_hooks"
)
COMPILED_CALL = _name("Module", "_compiled_call_impl")
COMPILED_MODULE = _name("OptimizedModule", "_orig_mod")
CHECKPOINTED_MODULE = _name("ActivationWrapper", "_checkpoint_wrapped_module")
DDP_COMM_HOOKS = _name("DistributedDataParallel", "_comm_hooks")
ddp_join_config = _attribute("DistributedDataParallel", "_join_config")
OPTIMIZER_HOOKS = _names("Optimizer", "_optimizer_step_pre_hooks _optimizer_step_post_hooks")
unsaved_buffers = _attribute("Module", "_non_persistent_buffers_set")
INNER_SCHEDULERS = _name("SequentialLR", "_schedulers")
LOADER_RESET, LOADER_NEXT_INDEX = _names("DataLoaderIter", "_reset _next_index")
FETCHERS = _names(DATALOADER_FETCH, "_MapDatasetFetcher _IterableDatasetFetcher")

# FSDP1 and FSDP2.
FSDP1_MODULE = _name("FullyShardedDataParallel", "_fsdp_wrapped_module")
FLAT_PARAM = _name("FullyShardedDataParallel", "_flat_param")
fsdp_state = _method("FSDPModule", "_get_fsdp_state")
fsdp_mp_policy = _attribute("FSDPState", "_mp_policy")
fsdp_param_group = _attribute("FSDPState", "_fsdp_param_group")
FSDP_PARAM_GROUPS = _name("FSDPState", "_fsdp_param_groups", absent_in=("2.8", "2.10"))
FSDP_MODULE_FQN = _name("FSDPParamGroup", "_module_fqn")
fsdp_module_info = _attribute("FSDPParam", "_module_info")

# DTensor. `target/support.py` is pasted into reproducers, so it spells `_spec` out itself.
local_shard = _attribute("DTensor", "_local_tensor")
spec = _attribute("DTensor", "_spec")
flatten_mesh = _method("DeviceMesh", "_flatten")
SPEC_HASH = _name("DTensorSpec", "_hash")
PROPAGATE_META = _name("ShardingPropagator", "_propagate_tensor_meta_non_cached")
SIMULATED_TENSORS = _name("LocalTensor", "_local_tensors", absent_in=("2.8",))
SIMULATED_INTS = _name("LocalIntNode", "_local_ints", absent_in=("2.8",))

# Process groups and the flight recorder. Only builds with NCCL have `_dump_nccl_trace`.
collective_count = _method("ProcessGroup", "_get_sequence_number_for_group")
REDUCING_METHODS = _names(
    "ProcessGroup",
    "allreduce allreduce_coalesced reduce reduce_scatter _reduce_scatter_base "
    "reduce_scatter_tensor_coalesced",
)
device_types = _attribute("ProcessGroup", "_device_types")
backend_getter = _attribute("ProcessGroup", "_get_backend")
dump_flight_recorder = _attribute("torch._C._distributed_c10d", "_dump_fr_trace")
DUMP_NCCL_TRACE = _name("torch._C._distributed_c10d", "_dump_nccl_trace")
COLLECTIVE_NAMESPACES = _names(
    "torch.ops", "c10d c10d_functional _c10d_functional _c10d_functional_autograd"
)

# These have no underscore, but belong to private modules or classes. Their users spell them out.
_names(DYNAMO_EVAL_FRAME, "skip_code")
_names(TEST_UTILITIES, "extract_test_fn")
_names("torch.distributed.tensor._dispatch", "redistribute_local_tensor")
_names(
    "ShardingPropagator",
    "propagate_op_sharding_non_cached op_strategy_funcs op_to_rules op_to_shape_and_stride_idx",
)
_names("FSDPParamGroup", "fsdp_params gradient_divide_factor mesh_info")
_names("FSDPParam", "sharded_param sharded_state is_dtensor mp_policy param_dtype")
