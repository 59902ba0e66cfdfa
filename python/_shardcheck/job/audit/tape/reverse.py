"""One reverse pass over the tape."""

from __future__ import annotations

import bisect
import collections
import copy
from collections.abc import Iterable
from typing import Any, Callable, NamedTuple

import torch

from ... import sites
from .. import precision
from .adjoints import Adjoint, Adjoints, dtypes_for
from .collectives import Collective, Send, Transfer, meet
from .entries import Entry, Op
from .losses import Loss
from .memory import Buffer, Storage, Version, View
from .notes import Notes
from .taps import Probe, Tap, agreement, copies_in
from .values import Values

UNSEEN = "the tape lacks a part of the forward, such as one on sparse tensors or on another thread"
DIFFERENT = "the tape's replay of the forward gives other values than the job had"


class Sink(NamedTuple):
    """A tensor of an optimizer, at which the reverse pass ends."""

    location: View
    # It gets the adjoint, and the site of the copy if the forward read one from before a step.
    receive: Callable[[Adjoint, sites.Site | None], None] | None


class Root(NamedTuple):
    """A tensor that a backward started from. It is a loss if its gradient is a number."""

    view: View
    gradient: Any
    number: int
    # The fold of its value, which tells whether other ranks have a copy.
    value: torch.Tensor

    def is_loss(self) -> bool:
        return isinstance(self.gradient, float)


class Reversal:
    def __init__(self, sinks: dict[Storage, list[Sink]], notes: Notes, linked: set[str]) -> None:
        """`linked` has the keys of the transfers whose adjoints go back to the sender."""
        self.sinks, self.notes, self.linked = sinks, notes, linked
        self.adjoints, self.values = Adjoints(), Values()
        self.entries: set[Entry] = set()
        self.versions: set[Version] = set()
        # For each buffer that needs an adjoint, the number of the last entry to be reversed that
        # uses it.
        self.last_use: dict[Buffer, float] = {}
        # The job's own values of what an entry wrote, against which its replay is checked.
        self.kept: dict[Entry, View] = {}
        self.groups: list[Any] = []
        self.activations: list[tuple[Probe, torch.Tensor]] = []
        # The number of ranks that hold a copy of this rank's loss.
        self.loss_copies: int | None = None
        self.dtypes: set[torch.dtype] = set()
        # The factor that a hook puts on the gradient of the model's output, and the hook's line.
        self.output_factor: tuple[float, list[sites.Line]] = 1.0, []
        self.is_inner = False

    def flows(self, view: View, entry: Entry | None) -> bool:
        if view.is_leaf and not view.buffer.is_continued:
            return False
        # The model trains this weight itself, so a copy of it is another leaf, such as a teacher's.
        storage = view.buffer.storage
        if (
            getattr(entry, "is_unseen", False)
            and storage.is_read_directly
            and not storage.is_gathered
        ):
            return False
        is_detached = getattr(entry, "is_detached", False)
        return view.passes and (not is_detached or entry.outputs[0].buffer.is_sent)  # type: ignore[union-attr]

    def wants(self, view: View, entry: Entry) -> bool:
        return self.flows(view, entry) and (self.is_inner or view.buffer in self.last_use)

    def collect(self, starts: Iterable[tuple[View, Entry | None]]) -> None:
        """Finds the entries that the gradient reaches from these operands."""
        pending = list(starts)
        while pending:
            view, reader = pending.pop()
            if not self.flows(view, reader):
                continue
            if view.is_unseen:
                self.notes.doubt = UNSEEN
            is_sink = view.buffer.storage in self.sinks
            for version in [view.version] if is_sink else view.history():
                self.versions.add(version)
                found = version.taps + ([] if is_sink or not version.writer else [version.writer])
                for entry in found:
                    self.note_use(view.buffer, entry.number)
                    if entry not in self.entries:
                        self.entries.add(entry)
                        pending += [(each, entry) for each in entry.operands]
                if view.kept and version is view.version and version.is_replayable:
                    self.kept[version.writer] = view
            if is_sink:
                self.note_use(view.buffer, reader.number if reader else float("inf"))
                ends = (sink.location.end for sink in self.sinks[view.buffer.storage])
                view.buffer.size = max(view.buffer.size, *ends)

    def note_use(self, buffer: Buffer, number: float) -> None:
        self.last_use[buffer] = min(number, self.last_use.get(buffer, number))

    def add(self, view: View, adjoint: Adjoint, may_adopt: bool = False) -> None:
        self.adjoints.add(view, adjoint, may_adopt)

    def add_all(self, views: list[View], adjoints: list[Any]) -> None:
        """Adds an op's results. Autograd may return one tensor for several operands."""
        memory = [id(t.untyped_storage()) for each in adjoints if each for t in each]
        for view, adjoint in zip(views, adjoints):
            if adjoint is not None:
                self.add(
                    view, adjoint, all(memory.count(id(t.untyped_storage())) == 1 for t in adjoint)
                )

    def add_given(self, view: View, gradient: torch.Tensor, value: torch.Tensor) -> None:
        """Adds a gradient that the job supplied. The tape starts from every copy of the loss."""
        group = self.copies_of(value)
        copies = group.size() if group else 1
        factor = (self.loss_copies or copies) / copies
        self.add(view, Adjoint(*(gradient.to(each) * factor for each in dtypes_for(view.dtype))))

    def copies_of(self, value: torch.Tensor | None) -> Any:
        return copies_in(self.groups, value)

    def through(self, entries: list[Entry], outputs: list[Any], incoming: list[Any]) -> Adjoints:
        """Reverses the entries inside a Function by themselves."""
        inner = copy.copy(self)
        inner.adjoints, inner.is_inner = Adjoints(), True
        for view, adjoint in zip(outputs, incoming):
            if adjoint is not None:
                inner.add(view, adjoint)
        for entry in reversed(entries):
            entry.reverse(inner)
        return inner.adjoints

    def run(self, roots: list[Root], transfers: list[Any], loss_copies: int | None) -> None:
        losses = [root for root in roots if root.is_loss()]
        linked = [each for each in transfers if each.key in self.linked]
        self.entries.update(linked)
        self.collect([(root.view, None) for root in losses])
        self.collect((each.operands[0], each) for each in linked if isinstance(each, Send))
        # A pipeline continues the backward from what a stage sent, which the tape has done itself.
        given = [r for r in roots if not r.is_loss() and r.view.version not in self.versions]
        self.collect([(root.view, None) for root in given])
        exchanges = (e for e in self.entries if isinstance(e, Collective) and not e.is_of_weights)
        groups = {each.group.group_name: each.group for each in exchanges if each.group.size() > 1}
        self.groups = [groups[name] for name in sorted(groups)]
        self.loss_copies = loss_copies
        if losses and self.groups:
            group = self.copies_of(losses[-1].value)
            self.loss_copies = group.size() if group else 1
        for root in losses:
            self.add(root.view, Adjoint(*(torch.full(root.view.shape, root.gradient),) * 2))
        for root in given:
            self.add_given(root.view, root.gradient, root.value)
        followed = [Loss(root.view, root.number, root.gradient) for root in losses]
        self.reverse_all(followed)
        self.notes.terms += [term for loss in followed for term in loss.records(self)]
        self.notes.add_activations(self.compare_activations())

    def reverse_all(self, losses: list[Loss]) -> None:
        measured: dict[Entry, Loss] = {entry: loss for loss in losses for entry in loss.entries()}
        done: dict[float, list[Buffer]] = collections.defaultdict(list)
        for buffer, number in self.last_use.items():
            done[number].append(buffer)
        gathered: dict[int, set[Version]] = collections.defaultdict(set)
        for entry in self.entries:
            if isinstance(entry, Op):
                gathered[entry.segment] |= {v.version for v in entry.operands if v.version.roots}
                self.dtypes |= {view.dtype for view in entry.operands if view.passes}
        ordered = sorted(self.entries, key=lambda e: (e.number, getattr(e, "order", 0)))
        segment = None
        while ordered:
            entry = ordered.pop()
            if entry.segment != segment and not isinstance(entry, (Tap, Transfer)):
                segment = entry.segment
                self.values.clear()
                self.values.prepare(gathered.pop(segment, ()))
            if entry in self.kept:
                self.check_replay(self.kept.pop(entry))
            if entry in measured:
                measured[entry].measure(entry, self)  # type: ignore[arg-type]
            entry.reverse(self)
            self.values.forget(entry)
            if not ordered or ordered[-1].number != entry.number:
                for buffer in done.pop(entry.number, ()):
                    self.finish(buffer, entry)
        for buffer in list(self.adjoints.buffers):
            self.finish(buffer, None)
        self.values.clear()

    def check_replay(self, view: View) -> None:
        job = self.values.of(view)
        replayed = view.on(self.values.of_version(view.version))
        if not torch.equal(job, replayed):
            job, replayed = (each.nan_to_num(0, 0, 0).abs().float() for each in (job, replayed))
            if (job - replayed).norm() > precision.amplitude([view.dtype]) * job.norm():
                self.notes.doubt = DIFFERENT

    def finish(self, buffer: Buffer, reader: Entry | None) -> None:
        """Frees a complete adjoint, after giving it to the optimizer's tensors in its buffer."""
        storage = buffer.storage
        for sink in self.sinks.get(storage, ()) if buffer in self.adjoints.buffers else ():
            view = copy.copy(sink.location)
            view.buffer = buffer
            is_stale = buffer.steps < storage.steps and reader is not None
            site = (getattr(reader, "site", None) or sites.here()) if is_stale else None
            adjoint = self.adjoints.read(view)
            if sink.receive and adjoint:
                sink.receive(adjoint, site)
        self.adjoints.buffers.pop(buffer, None)

    def release(self) -> None:
        """Frees the values that were kept, as autograd does after a backward."""
        for entry in self.entries:
            for view in entry.operands:
                if not view.buffer.storage.is_parameter:
                    view.kept = None

    def compare_activations(self) -> list[dict[str, Any]]:
        """The job's gradient against the tape's at each probe, from the loss backwards."""
        counts: collections.Counter[str] = collections.Counter()
        keys = []
        for probe, _ in self.activations:
            counts[probe.module] += 1
            keys.append(f"{probe.module} {counts[probe.module]}")
        own = {key: folds.nan_to_num().tolist() for key, (_, folds) in zip(keys, self.activations)}
        answers = [meet(group, "activations", own) for group in self.groups]
        suspects = self.notes.suspects()
        for entry in self.entries:
            if isinstance(entry, (Collective, Transfer)) and entry.site:
                label = f"the forward runs `{entry.name}` here"
                suspects += [(entry.number, line, label) for line in entry.site.lines()[-1:]]
        suspects.sort()
        found, numbers, end = [], [each[0] for each in suspects], len(suspects)
        for key, (probe, _) in zip(keys, self.activations):
            copies = [own[key]]
            for ranks in answers:
                if len(ranks) > len(copies) and all(
                    r.get(key, [0])[0] == own[key][0] for r in ranks
                ):
                    copies = [each[key] for each in ranks]
            compared = agreement(*torch.tensor(copies, dtype=torch.float64).mean(0)[1:])
            if compared is None:
                continue
            start = bisect.bisect_left(numbers, probe.number - 1)
            between = dict.fromkeys(self.notes.index(*each[1:]) for each in suspects[start:end])
            site, end = probe.site or sites.Site(None, ()), start
            label = f"the job calls `{probe.module}` here"
            found.append(
                {
                    "module": probe.module,
                    **compared._asdict(),
                    "amplitude": precision.amplitude(self.dtypes),
                    "copies": len(copies),
                    "suspects": list(between),
                    "lines": [self.notes.index(line, label) for line in site.lines()[:1]],
                }
            )
        return found
