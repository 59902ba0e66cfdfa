"""A model of the job: its modules and parameters, named as if no wrapper such as DDP were there."""

from __future__ import annotations

import collections
import os
import sys
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from ... import torch_private
from . import Unsupported, peers, supplied, wrappers
from .layout import cut_dimension, is_dtensor
from .origins import origin
from .parameters import Parameter, find_slices
from .randomness import preserved
from .wrappers import joined, named_modules

if TYPE_CHECKING:
    from .calls import RecordedForward

Slot = tuple[str, str]


def blocks_of(modules: dict[str, torch.nn.Module]) -> set[str]:
    """The outermost numbered modules, such as `layers.3`, that are not mere stacks of others."""
    numbered = [name for name in modules if name.rpartition(".")[2].isdecimal()]
    kinds = collections.Counter((n.rpartition(".")[0], type(modules[n])) for n in numbered)
    blocks: set[str] = set()
    for name in numbered:
        module, is_repeated = modules[name], kinds[name.rpartition(".")[0], type(modules[name])] > 1
        is_stack = isinstance(module, (torch.nn.ModuleList, torch.nn.ModuleDict)) or (
            isinstance(module, torch.nn.Sequential) and not is_repeated
        )
        is_inner = any(name.startswith(f"{each}.") for each in blocks)
        if not (is_stack or is_inner) and (is_repeated or any(True for _ in module.parameters())):
            blocks.add(name)
    return blocks


class Model:
    def __init__(self, name: str, root: torch.nn.Module, prefix: str) -> None:
        """`prefix` starts the names of its parameters."""
        self.name, self.prefix = name, prefix
        self.layers = named_modules(root)
        self.modules = {name: layers[-1] for name, layers in self.layers.items()}
        self.names = {id(module): name for name, module in self.modules.items()}
        self.blocks, self.previous_block = blocks_of(self.modules), ""
        everything = [layer for layers in self.layers.values() for layer in layers]
        self.is_compiled = any(map(wrappers.is_compiled, everything))
        self.ddp = next(
            (layer for layer in everything if wrappers.is_a(layer, "DistributedDataParallel")), None
        )
        self.fsdp = [group for layer in everything for group in wrappers.fsdp_groups(layer)]
        self.slots: dict[Slot, Parameter] = {}
        self.parameters: list[Parameter] = []
        # The modules that the twin is copied from.
        self.template, self.twin_blocks = self.modules, self.blocks
        # Whether ranks divide a forward between them, as tensor parallelism does and FSDP does not.
        self.is_split = False
        # Whether the supplied twin has parameters that other stages of a pipeline hold.
        self.is_stage = False
        self.stages = 1
        self.no_twin: str | None = None
        self.leaves_twin_out = bool(os.environ.get("SHARDCHECK_AUDIT_NO_TWIN"))
        # Whether its parameters are pieces of flat buffers between steps, as in FSDP1 and ZeRO-3.
        self.is_flat = any(wrappers.is_a(each, "FullyShardedDataParallel") for each in everything)
        self.is_flat |= any(hasattr(each, "ds_id") for each in root.parameters())
        self.has_flat_or_master_weights = self.is_flat
        # The modules whose weights have been traced to the optimizers' tensors in this step.
        self.traced: set[str] = set()
        self.has_marks = any(hasattr(each, "tensor_model_parallel") for each in root.parameters())
        # The relative size of the perturbation in the twin's last replay.
        self.amplitude = 0.0
        # Since the last step: a hash of each forward's arguments, and for each module that the job
        # calls, the last recording that a backward has reached.
        self.batches: list[str] = []
        self.reached: dict[str, RecordedForward] = {}

    def adopt_parameters(self, known: dict[int, Parameter]) -> None:
        """Finds the model's parameters. `known` has those of all models, which may share some."""
        in_fsdp = {
            (id(m), key): (group, each)
            for group in self.fsdp
            for each in group.fsdp_params
            for m, key in wrappers.fsdp_slots(each)
        }
        for name, module in self.modules.items():
            for key, tensor in torch_private.parameters(module).items():
                if tensor is None:
                    continue
                group, managed = in_fsdp.get((id(module), key), (None, None))
                # Loading may have replaced the shard, which FSDP notices only in its first forward.
                if managed and managed.sharded_state.name != "SHARDED":
                    tensor = managed.sharded_param
                self.is_split |= managed.is_dtensor if managed else is_dtensor(tensor)
                fresh = Parameter(self.prefix + joined(name, key), tensor, self.name)
                parameter = self.slots[name, key] = known.setdefault(id(tensor), fresh)
                if parameter.model is None:
                    parameter.name, parameter.model = fresh.name, fresh.model
                if managed:
                    parameter.managed = managed
                    divisor = group.gradient_divide_factor
                    parameter.asked_factor = group.mesh_info.mesh.size() / divisor if divisor else 1
                elif self.ddp is not None and not self.is_ignored_by_ddp(joined(name, key)):
                    parameter.sharers = dist.get_process_group_ranks(self.ddp.process_group)
        self.parameters = list(dict.fromkeys(self.slots.values()))

    def is_ignored_by_ddp(self, name: str) -> bool:
        return name in getattr(self.ddp, "parameters_to_ignore", ())

    def block_of(self, name: str) -> str | None:
        return next((b for b in self.twin_blocks if f"{name}.".startswith(f"{b}.")), None)

    def is_replayed(self) -> bool:
        is_divided = self.is_split or self.has_supplied_twin
        return is_divided and not (self.no_twin or self.leaves_twin_out)

    def prepare_twin(self) -> None:
        """Builds what `--twin` names, and finds the parameters that were sharded by hand."""
        try:
            if self.is_flat:
                raise Unsupported("its parameters are flattened, as by FSDP1 or ZeRO-3")
            if specification := os.environ.get("SHARDCHECK_AUDIT_TWIN"):
                with preserved(self.device):
                    template = supplied.build(specification, self.modules[""])
                if template is not None:
                    self.use_template(template)
            self.find_layouts()
        except Unsupported as refusal:
            self.no_twin = str(refusal)
            if peers.rank() == 0 and not self.is_flat:
                print(f"shardcheck: {self.name} gets no twin: {refusal}", file=sys.stderr)

    def use_template(self, whole: torch.nn.Module) -> None:
        """Makes the twin a copy of the unsharded model that `--twin` supplied."""
        self.template = {name: layers[-1] for name, layers in named_modules(whole).items()}
        self.twin_blocks = blocks_of(self.template)
        theirs = self.template_slots()
        for slot in sorted(self.slots.keys() - theirs.keys()):
            raise Unsupported(f"the twin lacks the job's parameter {joined(*slot)}")
        self.is_stage = len(theirs) > len(self.slots)

    def template_slots(self) -> dict[Slot, torch.Tensor]:
        return {
            (name, key): t
            for name, m in self.template.items()
            for key, t in torch_private.parameters(m).items()
            if t is not None
        }

    def find_layouts(self) -> None:
        """Finds the plain parameters that were sharded by hand, as slices of larger ones."""
        wholes = {parameter: self.whole_shape(slot) for slot, parameter in self.slots.items()}
        cut = [
            (p, whole)
            for p, whole in wholes.items()
            if not is_dtensor(p.tensor) and cut_dimension(p.tensor.shape, whole) is not None
        ]
        if cut and peers.world_size() > 1:
            find_slices(cut)
        self.is_split |= any(parameter.slices for parameter in self.parameters)
        for parameter, whole in wholes.items():
            if self.has_supplied_twin and parameter.shape != whole:
                raise Unsupported(
                    f"{parameter.name} is {list(whole)} in the twin, and the job's"
                    f" {list(parameter.shape)} is not a slice of that"
                )

    def whole_shape(self, slot: Slot) -> tuple[int, ...]:
        name, key = slot
        if self.has_supplied_twin:
            return tuple(torch_private.parameters(self.template[name])[key].shape)
        return origin(self.modules[name]).shapes.get(key, self.slots[slot].shape)

    @property
    def has_supplied_twin(self) -> bool:
        return self.template is not self.modules

    @property
    def device(self) -> torch.device:
        """The device on which the model's forward computes."""
        return self.device_of(self.parameters[0])

    def device_of(self, parameter: Parameter) -> torch.device:
        tensor = parameter.tensor
        if is_dtensor(tensor) and tensor.device.type != tensor.device_mesh.device_type:
            return torch.empty(0, device=tensor.device_mesh.device_type).device
        return tensor.device

    def lossy_hook(self) -> str | None:
        name = self.ddp is not None and wrappers.lossy_hook(self.ddp)
        return f"DDP's {name} approximates the gradients on purpose" if name else None

    def reduction_dtypes(self) -> set[torch.dtype]:
        managed = (each for group in self.fsdp for each in group.fsdp_params)
        return {each.mp_policy.reduce_dtype for each in managed} - {None}

    def broken_ties(self) -> list[list[str]]:
        """The groups of trained parameters that were tied at construction, and no longer are."""
        built: dict[int, dict[Parameter, None]] = {}
        for (name, key), parameter in self.slots.items():
            if self.has_supplied_twin and not self.no_twin:
                tie = torch_private.parameters(self.template[name])[key]
            else:
                tie = origin(self.modules[name]).ties.get(key, parameter)
            if parameter.tensor.requires_grad and not self.is_flat:
                built.setdefault(id(tie), {})[parameter] = None
        return [[each.name for each in group] for group in built.values() if len(group) > 1]

    def axes(self) -> dict[str, int]:
        """The size of each mesh axis, by name. Parameters sharded by hand count as `tp`."""
        axes: dict[str, int] = {}
        for parameter in self.parameters:
            if parameter.slices:
                axes["tp"] = len(parameter.slices.sizes)
            elif is_dtensor(parameter.tensor):
                mesh = parameter.tensor.device_mesh
                axes.update(zip(mesh.mesh_dim_names or (), mesh.shape))
        return axes

    def data_parallel_size(self) -> int:
        if self.fsdp:
            return max(int(group.mesh_info.mesh.size()) for group in self.fsdp)
        sizes = [
            each.tensor.device_mesh.size() for each in self.parameters if is_dtensor(each.tensor)
        ]
        sizes += [len(each.slices.sizes) for each in self.parameters if each.slices]
        return peers.world_size() // self.stages // int(max(sizes, default=1))

    def has_batch_statistics(self) -> bool:
        local = (m for m in self.modules.values() if not isinstance(m, torch.nn.SyncBatchNorm))
        return any(isinstance(m, torch_private.BatchNorm) and m.training for m in local)
