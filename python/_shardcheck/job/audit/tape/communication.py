"""Puts the job's collectives, sends and receives on the tape."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ... import sites
from .. import peers
from . import collectives
from .collectives import Collective, Exchange, Receive, Send
from .memory import View, is_differentiable, is_tracked, storage_of
from .schemas import Schema, tensors_in

if TYPE_CHECKING:
    from .recorder import Finish, Recorder


def begin(
    recorder: Recorder, schema: Schema, given: Any, keywords: Any, is_forward: bool
) -> Finish | None:
    named, tensors = schema.named(given, keywords), tensors_in((given, keywords))
    targets = collectives.targets_of(schema, given, keywords)
    recorder.before_writes(targets)
    has_group = "process_group" in named or "group_name" in named
    if not (has_group and tensors and all(map(is_tracked, tensors))):
        return lambda _: recorder.note_unrecorded(targets)
    if schema.name in ("send", "recv_", "isend", "irecv"):
        return lambda _: note_transfer(recorder, schema.name, named, tensors[0], is_forward)
    is_recording = is_forward and recorder.cuts.is_recording()
    # A split of an operand inherits its marks only through this table.
    passing = {
        storage_of(t): t for t in tensors if is_recording and recorder.cuts.operand(t).passes
    }

    def finish(result: Any) -> None:
        group, dtype = collectives.group_of(named), tensors[0].dtype
        is_data = is_differentiable(dtype) or dtype is torch.uint8
        exchanges = collectives.exchanges_of(schema, named, result) if is_data else []
        recorded = [
            note_exchange(recorder, each, group, passing, is_recording) for each in exchanges
        ]
        if not exchanges:
            recorder.note_unrecorded(targets)
            for storage in passing.keys() & set(map(storage_of, targets)):
                storage.version = None
        if is_differentiable(dtype) and not any(recorded):
            recorder.edits.note_collective(schema.name.strip("_"), tensors, is_forward)

    return finish


def note_exchange(
    recorder: Recorder, exchange: Exchange, group: Any, passing: Any, is_recording: bool
) -> bool:
    views = []
    for tensor, _ in exchange.inputs:
        whole = passing.get(storage_of(tensor))
        version = recorder.cuts.operand(tensor if whole is None else whole).version
        views.append(View(tensor, version.buffer, version))
        views[-1].passes = whole is not None
    targets = [tensor for tensor, _ in exchange.outputs]
    is_active = any(view.passes for view in views)
    # Only the root of a broadcast knows what it sends, so every rank assumes an activation.
    is_rooted = exchange.kind in ("broadcast", "scatter") and recorder.forward_start > 0
    is_float = is_differentiable([*targets, *views][0].dtype)
    is_active |= is_rooted and is_recording and is_float and recorder.module_depth > 0
    is_of_weights = exchange.kind in collectives.GATHERS and all(map(recorder.is_weight, views))
    is_of_weights &= not (is_rooted and is_active) and (exchange.kind != "broadcast" or is_rooted)
    if not (is_active or is_of_weights):
        recorder.note_unrecorded(targets)
        return False
    for view in views:
        recorder.note_read(view.version)
    entry = Collective(exchange, group, views)
    entry.is_of_weights = is_of_weights
    recorder.add(entry)
    for tensor in targets:
        version = recorder.write(entry, tensor)
        version.is_active |= is_active
        version.is_revived |= is_active and not recorder.cuts.scopes
        if is_of_weights:
            version.moves = 1 + max((view.version.moves for view in views), default=0)
    for view in views:
        view.passes |= is_of_weights
    if not is_of_weights:
        note_activation_exchange(recorder, entry, targets)
    return True


def note_activation_exchange(
    recorder: Recorder, entry: Collective, targets: list[torch.Tensor]
) -> None:
    entry.site = sites.here()
    if entry.group.size() > 1:
        recorder.exchanges += 1
        is_all_to_all = entry.name == "all_to_all"
        if is_all_to_all:
            recorder.dispatching = None if recorder.dispatching else entry.group
        # Gathering a matrix of features, as a contrastive loss does, divides only the batch.
        is_matrix = all(each.ndim <= 2 for each in targets) and not recorder.block_depth
        is_of_batch = recorder.is_in_batch_norm or (is_matrix and not is_all_to_all)
        recorder.is_divided |= recorder.module_depth > 0 and not is_of_batch
        if not recorder.is_in_batch_norm and (
            recorder.module_depth or any(each.ndim for each in targets)
        ):
            recorder.partners.update(dist.get_process_group_ranks(entry.group))
        if (
            entry.name == "all_reduce"
            and recorder.module_depth
            and not is_of_batch
            and all(each.ndim > 1 for each in targets)
        ):
            recorder.summed_with.update(dist.get_process_group_ranks(entry.group))


def note_transfer(
    recorder: Recorder, name: str, given: Any, tensor: torch.Tensor, is_forward: bool
) -> None:
    is_send = name.endswith("send")
    peer = dist.get_global_rank(collectives.group_of(given), given["dst" if is_send else "src"])
    route = f"{peers.rank()}-{peer}" if is_send else f"{peer}-{peers.rank()}"
    route += f"/{given['tag']}/{tensor.numel() * tensor.itemsize}"
    recorder.transfer_counts[route] += 1
    key, is_in_module = f"{route}/{recorder.transfer_counts[route]}", recorder.module_depth > 0
    if not (is_forward and is_differentiable(tensor.dtype)):
        recorder.edits.note_collective(name.strip("_"), [tensor], is_forward)
        return recorder.note_unrecorded([] if is_send else [tensor])
    recorder.partners.add(peer)
    entry: Send | Receive
    if is_send:
        view = recorder.cuts.operand(tensor)
        recorder.note_read(view.version)
        entry = Send(key, peer, is_in_module, [view])
        # A pipeline detaches what it sends, and its gradient still has to come back.
        is_detached = getattr(view.version.writer, "is_detached", False)
        view.passes = view.version.is_active or tensor.requires_grad or is_detached
        view.is_leaf, view.buffer.is_sent = False, True
        if not view.passes:
            recorder.edits.note_collective("send", [tensor], is_forward)
    else:
        entry = Receive(key, peer, is_in_module, [])
        version = recorder.write(entry, tensor)
        version.is_active = version.is_revived = True
    entry.site = sites.here()
    recorder.add(entry)
    recorder.transfers.append(entry)
