"""Puts the job's ops and collectives on the tape."""

from __future__ import annotations

import collections
import weakref
from typing import Any, Callable

import torch

from .... import torch_private
from ... import sites
from .. import wrappers
from . import communication
from .collectives import Receive, Send
from .cuts import Cuts
from .edits import Edits
from .entries import Copy, Entry, Op, random_state
from .memory import (
    COMPUTED,
    Buffer,
    Storage,
    Version,
    View,
    byte_range,
    is_differentiable,
    is_tracked,
    known_storage,
    numbers,
    storage_of,
    view_of,
)
from .schemas import Schema, mapped, tensors_in
from .weights import MOST_MOVES, roots_of

# Outside the model's blocks, and in compiled code, a segment ends after this many entries.
LONGEST_SEGMENT = 160
# A job may drop a model's results and use only what a hook has captured, so a few forwards stay.
MOST_DROPPED = 4
Finish = Callable[[Any], None]


class Forward:
    """One outermost forward, and the ops that follow it."""

    def __init__(self) -> None:
        # The operands whose values are kept.
        self.keeping: weakref.WeakSet[View] = weakref.WeakSet()
        # It is dead once the job has dropped the forward's autograd graph.
        self.graph: Callable[[], Any] | None = None


class Recorder:
    """`begin` is called before each op on plain tensors, and what it returns after the op."""

    def __init__(self) -> None:
        self.cuts, self.edits = Cuts(), Edits()
        # A segment is the part of the tape that is recomputed together: usually one block.
        self.segment = self.segment_length = 0
        # The running calls of a model with its wrappers, of the model's own modules, and of blocks.
        self.module_depth = self.inner_depth = self.block_depth = 0
        # The number at which the outermost running forward, or the last one, began.
        self.forward_start = 0
        self.forwards = [Forward()]
        # Called before the next op that computes, by when a module's weights have been gathered.
        self.before_compute: Callable[[], None] | None = None
        # Set while compiled code is run again eagerly: see `Op.drift`.
        self.drift: list[float] | None = None
        # Whether an op has drawn random numbers: in that eager run, and in the whole audit.
        self.has_drawn = self.has_any_draws = False
        # While a DTensor embedding runs: the rows of the table that this rank holds.
        self.embedded_rows: torch.Tensor | None = None
        self.transfers: list[Send | Receive] = []
        self.transfer_counts: collections.Counter[str] = collections.Counter()
        # How many collectives have exchanged activations, and the all-to-all that is not undone.
        self.exchanges = 0
        self.dispatching: Any = None
        # Whether ranks divide more than the batch, as the collectives so far show.
        self.is_divided = False
        self.is_in_batch_norm = False
        # The ranks of the pipeline stages next to this one.
        self.neighbours: set[int] = set()
        # The ranks with which this one exchanges activations, and so shares a forward.
        self.partners: set[int] = set()
        # Those with which it all-reduces a block's activations, as tensor parallelism does.
        self.summed_with: set[int] = set()

    def begin_forward(self) -> None:
        """Frees what was kept for old forwards whose graphs the job has dropped.

        A detached loss that the job still holds would otherwise keep its whole forward.
        """
        self.forward_start = next(numbers)
        dropped = [
            each for each in self.forwards if each.graph is not None and each.graph() is None
        ]
        for each in [] if self.transfers else dropped[:-MOST_DROPPED]:
            self.forwards.remove(each)
            for view in each.keeping:
                view.kept = view.kept if view.buffer.storage.is_parameter else None
        self.forwards = [each for each in self.forwards if each.keeping] + [Forward()]

    def note_results(self, nodes: list[Any]) -> None:
        """Ties the forward that has just ended to the autograd nodes of its results."""
        if nodes:
            token = Forward()
            self.forwards[-1].graph = weakref.ref(token)
            for node in nodes:
                node.metadata.setdefault("shardcheck", []).append(token)

    def end_segment(self) -> None:
        self.segment, self.segment_length = self.segment + 1, 0

    def begin(self, schema: Schema, given: Any, keywords: Any, is_forward: bool) -> Finish | None:
        """`is_forward` is false in a backward, where only the copies of weights are recorded."""
        if schema.is_collective:
            return communication.begin(self, schema, given, keywords, is_forward)
        if schema.blank:
            return lambda result: self.note_blank(result, schema.blank)
        targets = schema.targets(given, keywords) if schema.written else []
        is_recording = is_forward and self.cuts.is_recording()
        if not (is_recording or targets or schema.copies or is_forward):
            return None
        tensors = tensors_in((given, keywords))
        if not all(map(is_tracked, tensors)):
            self.before_writes(targets)
            return lambda _: self.note_unrecorded(targets)
        operands = self.operands_of(schema, tensors, targets) if is_recording else {}
        is_active = any(view.passes for view in operands.values())
        if schema.copies and self.is_plain_copy(schema, given, operands, targets):
            self.before_writes(targets)
            return lambda result: self.note_copies(schema, given, keywords, result, is_recording)
        if is_active or (is_recording and self.module_depth and self.is_local(targets)):
            return self.begin_op(schema, given, keywords, operands, targets)
        if is_forward and targets:
            self.edits.before_op(schema, given)
        self.before_writes(targets)

        def finish(result: Any) -> None:
            self.note_unrecorded(targets)
            if is_forward:
                self.edits.note_op(schema, given, tensors, targets, result)

        return finish

    def operands_of(self, schema: Schema, tensors: Any, targets: Any) -> dict[int, View]:
        unread = set(map(id, targets)) if schema.outs else ()
        operands = {id(each): self.cuts.operand(each) for each in tensors if id(each) not in unread}
        for tensor in tensors:
            view = operands.get(id(tensor))
            if view and view.passes and view.buffer.storage.is_parameter:
                view.buffer.storage.is_read_directly |= self.module_depth > 0
            elif view and tensor.requires_grad and tensor.is_leaf and not self.cuts.scopes:
                self.edits.differentiates_inputs |= not isinstance(tensor, torch.nn.Parameter)
            if view and tensor.grad_fn is not None and view.passes and not view.version.is_active:
                base = torch_private.view_base(tensor) if torch_private.is_view(tensor) else tensor
                is_weight = view.buffer.storage.is_parameter or view.version.moves > 0
                view.is_unseen = not is_weight and base.grad_fn is not None
        return operands

    def is_plain_copy(self, schema: Schema, given: Any, operands: Any, targets: Any) -> bool:
        """Whether an op becomes `Copy` entries. On activations, only clones and casts do."""
        if schema.name in ("clone", "to_copy"):
            return True
        storages = (known_storage(each) for each in tensors_in([given, targets]))
        return not any(each and each.version and each.version.moves < 0 for each in storages)

    def is_local(self, targets: list[torch.Tensor]) -> bool:
        """Whether these tensors were made in this segment, so that a change can be replayed."""
        versions = (storage_of(each).version for each in targets)
        return all(each and each.number and each.segment == self.segment for each in versions)

    def before_writes(self, targets: list[torch.Tensor]) -> None:
        for storage in filter(None, map(known_storage, targets)):
            storage.before_write()

    def note_blank(self, tensor: torch.Tensor, kind: str | None) -> None:
        if is_tracked(tensor):
            storage = storage_of(tensor)
            storage.before_write()
            version = storage.version = Version(Buffer(storage, tensor.dtype))
            version.blank, version.number, version.segment = kind, next(numbers), self.segment

    def note_unrecorded(self, targets: list[torch.Tensor]) -> None:
        """Notes writes that are not on the tape. A gradient passes through them unchanged."""
        for tensor in targets:
            storage = known_storage(tensor)
            old = storage.version if storage else None
            if storage is None or old is None:
                continue
            if storage.is_parameter or (old.writer is None and old.previous is None):
                storage.version = None
                continue
            # Of many such writes in a row, only one is remembered.
            is_repeated = old.writer is None and not old.taps
            version = storage.version = Version(old.buffer, old.previous if is_repeated else old)
            version.is_active, version.is_revived = old.is_active, old.is_revived
            version.moves, version.number = min(old.moves, 1), next(numbers)
            if not is_repeated:
                version.start, version.end = byte_range(tensor)

    def need_value(self, view: View) -> None:
        """Makes sure that the reverse pass can get an operand's value."""
        version, storage = view.version, view.buffer.storage
        self.note_read(version)
        if storage.is_parameter:
            self.note_use(storage)
        if version.blank == "empty" and self.cuts.scopes and view.start < view.end:
            self.cuts.scopes[-1].is_opaque = True
        if version.blank == "zeros" or (version.is_replayable and version.segment == self.segment):
            return
        if version.moves > 0 and version.roots is None and not storage.is_parameter:
            version.roots = roots_of(version, self.forward_start)
            version.is_persistent = version.number < self.forward_start
            for root, _ in version.roots or ():
                self.note_use(root.buffer.storage)
        if version.roots is None:
            view.kept = storage.keep(on_host=version.moves < 0 and storage.device.type != "cpu")
            self.forwards[-1].keeping.add(view)

    def note_read(self, version: Version) -> None:
        if isinstance(version.writer, Receive) and not version.writer.is_read:
            version.writer.is_read = True
            version.writer.number = version.number = next(numbers)

    def note_use(self, storage: Storage) -> None:
        if storage.first_use is None:
            storage.first_use = self.exchanges, self.dispatching and self.dispatching.rank()

    def add(self, entry: Entry) -> None:
        entry.segment = self.segment
        self.segment_length += 1
        if self.cuts.scopes:
            self.cuts.scopes[-1].entries.append(entry)

    def write(self, entry: Entry, tensor: torch.Tensor, covers: bool = True) -> Version:
        """Makes the version that an entry has written, which becomes its next output."""
        storage = storage_of(tensor)
        old = storage.current(tensor.dtype)
        view = View(tensor, old.buffer)
        covers = covers and view.is_dense()
        is_whole = covers and view.start == 0 and view.end >= tensor.untyped_storage().nbytes()
        if is_whole:
            view = View(tensor, Buffer(storage, tensor.dtype))
        version = storage.version = Version(view.buffer, None if is_whole else old)
        version.writer, version.number, version.segment = entry, int(entry.number), self.segment
        version.start, version.end, version.covers = view.start, view.end, covers
        version.moves = COMPUTED
        version.is_active = not is_whole and old.is_active
        version.is_revived = not is_whole and old.is_revived
        if is_differentiable(tensor.dtype) and any(each.passes for each in entry.operands):
            version.is_active = True
        entry.outputs.append(view)
        return version

    def make_replayable(self, version: Version, is_new: bool) -> None:
        old = version.previous
        if is_new or old is None or old.blank:
            version.is_replayable = True
        elif old.is_replayable and old.segment == self.segment:
            version.is_replayable, version.base = True, whole_view(version.writer.outputs[-1], old)

    def revives(self, tensors: list[torch.Tensor], operands: list[View]) -> bool:
        if not any(view.passes for view in operands):
            return False
        # PyTorch resolves such a view below autograd, into a copy that requires no gradient.
        if any(view.is_conjugate or view.is_negated for view in operands):
            return True
        if self.cuts.scopes:
            return self.cuts.scopes[-1].revives and self.cuts.function() is None
        return not any(each.requires_grad for each in tensors)

    def begin_op(
        self, schema: Schema, given: Any, keywords: Any, operands: dict[int, View], targets: Any
    ) -> Finish:
        if (call := self.before_compute) is not None:
            self.before_compute = None
            call()
        is_long = self.segment_length > LONGEST_SEGMENT
        if is_long and (self.drift is not None or not (self.block_depth or self.cuts.scopes)):
            self.end_segment()
        unread = set(map(id, targets)) if schema.overwrites() else ()
        views = [view for key, view in operands.items() if key not in unread]
        for view in views:
            self.need_value(view)

        def argument(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return None if isinstance(value, torch.Generator) else value
            is_read = id(value) not in unread
            return operands[id(value)] if is_read else View(value, view_of(value).buffer)

        entry = Op(schema, mapped([list(given), keywords], argument), views)
        if schema.name == "embedding" and self.embedded_rows is not None:
            localize_padding(entry.arguments[0], self.embedded_rows)
        entry.drift = self.drift
        tensors = tensors_in((given, keywords))
        # `x.zero_()` cuts the gradient of an activation, and `x.data.zero_()` does not.
        covers = entry.is_differentiated = any(view.passes for view in operands.values())
        revives = self.revives(tensors, views)
        before = self.random_state_for(schema, tensors, keywords)
        self.before_writes(targets)

        def finish(result: Any) -> None:
            if before is not None:
                generator = keywords.get("generator")
                after = generator.get_state() if generator else random_state(before[0])
                entry.random = None if torch.equal(before[1], after) else before
                self.has_drawn |= entry.random is not None
                self.has_any_draws |= self.has_drawn
            self.add(entry)
            results = schema.results(targets, result)
            for at, tensor in enumerate(results):
                if not is_tracked(tensor):
                    entry.outputs.append(None)
                    continue
                is_new = at >= len(targets)
                version = self.write(entry, tensor, covers or is_new)
                version.is_revived |= revives
                self.make_replayable(version, is_new and not shares_memory(tensor, tensors))
            if covers and results and results[0].numel() == 1:
                entry.site = sites.here()

        return finish

    def random_state_for(self, schema: Schema, tensors: Any, keywords: Any) -> Any:
        if not schema.is_random:
            return None
        generator = keywords.get("generator")
        device = keywords.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        if device.type == "meta":
            return None
        return device, generator.get_state() if generator else random_state(device)

    def note_copies(
        self, schema: Schema, given: Any, keywords: Any, result: Any, is_recording: bool
    ) -> None:
        assert schema.copies is not None
        is_plain = all(map(is_tracked, tensors_in(result)))
        pairs = schema.copies(given, keywords, result) if is_plain else None
        if pairs is None:
            return self.note_unrecorded(schema.targets(given, keywords))
        if not schema.written:
            for tensor in tensors_in(result):
                storage = storage_of(tensor)
                if storage.version is None and not shares_memory(tensor, tensors_in(given)):
                    self.note_blank(tensor, "zeros")
        for source, target in pairs:
            if not wrappers.is_in_backward():
                storage_of(source).was_read = True
            self.edits.note_copy(source, target)
            view = self.cuts.operand(source) if is_recording else view_of(source)
            self.note_copy(view, source, target, is_recording)

    def note_copy(
        self, view: View, source: torch.Tensor, target: torch.Tensor, is_recording: bool
    ) -> None:
        old = view.version
        if self.is_weight(view) and not storage_of(target).is_parameter:
            if not (is_differentiable(target.dtype) or target.dtype is view.dtype):
                return self.note_unrecorded([target])
            entry: Copy = Copy([view])
            revives = self.revives([source], [view])
            version = self.write(entry, target)
            entry.is_unseen = not view.passes
            view.passes, version.moves = True, old.moves + 1
            if view.buffer.storage.is_parameter and is_recording:
                entry.site = sites.here()
            version.is_revived |= revives
        elif view.passes or (is_recording and self.module_depth and old.is_replayable):
            self.need_value(view)
            entry = Copy([view])
            version = self.write(entry, target)
            version.is_revived |= self.revives([source], [view])
            self.make_replayable(version, is_new=True)
        elif old.is_active and is_differentiable(target.dtype):
            entry = Copy([view])
            self.write(entry, target)
            view.passes = entry.is_detached = True
        else:
            return self.note_unrecorded([target])
        self.add(entry)

    def is_weight(self, view: View) -> bool:
        """Whether a view may hold weights: floats, or their bytes, that were at most copied."""
        is_data = is_differentiable(view.dtype) or view.dtype is torch.uint8
        return is_data and 0 <= view.version.moves < MOST_MOVES


def localize_padding(arguments: list[Any], rows: torch.Tensor) -> None:
    """DTensor passes the global `padding_idx` to each shard, where it names another row."""
    if len(arguments) > 2 and arguments[0].shape[0] == len(rows):
        arguments[2] = next(iter((rows == arguments[2]).nonzero().flatten().tolist()), -1)


def whole_view(like: View, version: Version) -> View:
    """An operand that stands for a whole version."""
    view = View(torch.empty(0, dtype=like.dtype), like.buffer, version)
    view.end = like.buffer.size
    return view


def shares_memory(tensor: torch.Tensor, others: list[torch.Tensor]) -> bool:
    data = tensor.untyped_storage()
    return any(data is each.untyped_storage() for each in others)
