"""Finds the means and sums that a loss is made of, and the weight that each has in it."""

from __future__ import annotations

import collections
import math
from typing import TYPE_CHECKING, Any

from ... import sites
from .collectives import Collective
from .entries import Copy, Entry, Op
from .functions import PassThrough
from .memory import View

if TYPE_CHECKING:
    from .reverse import Reversal

LINEAR = {"add", "sub", "rsub", "neg", "mul", "div", "stack", "cat", "nan_to_num"}
PLAIN = {"sum": "sum", "nansum": "sum", "mean": "mean"}
# The values of a loss function's `reduction` argument.
REDUCTIONS = {1: "mean", 2: "sum"}
MOST_TERMS = 64
NOWHERE = sites.Site(None, ())


def writer_of(view: View) -> Any:
    return next((each.writer for each in view.history() if each.writer is not None), None)


class Loss:
    """One scalar that a backward started from.

    Its graph is walked first. The numbers are read as the reverse pass reaches each op, since only
    then are its operands at hand.
    """

    def __init__(self, root: View, number: int, seed: float) -> None:
        self.number, self.seed = number, seed
        # Each reduction, with the ops that scale it on the way to the root.
        self.terms: dict[Op, list[Op]] = {}
        self.measured: dict[Entry, Any] = {}
        pending: list[tuple[View, list[Op]]] = [(root, [])]
        for view, scalings in pending:
            entry = writer_of(view)
            passing = [each for each in getattr(entry, "operands", ()) if each.passes]
            if not passing or len(pending) > 16 * MOST_TERMS:
                continue
            if isinstance(entry, (Copy, Collective, PassThrough)):
                pending.append((passing[0], scalings))
            elif not isinstance(entry, Op):
                continue
            elif entry.name in ("mul", "div"):
                if passing == entry.operands[:1] or (entry.name == "mul" and len(passing) == 1):
                    pending.append((passing[0], [*scalings, entry]))
            elif entry.name in LINEAR:
                pending += [(each, scalings) for each in passing]
            elif entry.name in PLAIN and holds_losses(passing[0]):
                pending.append((passing[0], [*scalings, entry]))
            elif reduction_of(entry) and len(self.terms) < MOST_TERMS:
                self.terms.setdefault(entry, scalings)

    def entries(self) -> set[Op]:
        return {*self.terms, *(each for scalings in self.terms.values() for each in scalings)}

    def measure(self, entry: Op, reversal: Reversal) -> None:
        values = reversal.values
        if entry not in self.terms:
            self.measured[entry] = factor_of(entry, reversal)
            return
        adjoint, source = reversal.adjoints.read(entry.outputs[0]), entry.operands[0]
        if adjoint is None or adjoint.precise.numel() != 1 or adjoint.precise.is_complex():
            return
        results = entry.replay(values)
        count: float = source.numel()
        if entry.name.startswith("nll_loss"):
            # Its second result is no count if the classes have weights.
            given = entry.schema.named(*entry.arguments)
            count = int((values.of(given["target"]) != given["ignore_index"]).sum())
        elif reduction_of(entry) == "sum":
            count = int(values.of(mask_of(source) or source).count_nonzero())
        self.measured[entry] = count, float(adjoint.precise), float(results[0])

    def records(self, reversal: Reversal) -> list[dict[str, Any]]:
        found, occurrences = [], collections.Counter[Any]()
        for entry in sorted(self.terms.keys() & self.measured.keys(), key=lambda op: op.number):
            site, kind = entry.site or NOWHERE, reduction_of(entry)
            # Label smoothing adds a second term, and both together are the criterion's mean.
            if site.is_in_criterion and entry.name in PLAIN:
                continue
            count, weight, value = self.measured[entry]
            smoothing = (
                each for each in self.terms[entry] if (each.site or NOWHERE).is_in_criterion
            )
            weight /= math.prod(self.measured.get(each) or 1 for each in smoothing)
            labels = dict.fromkeys(site.lines(), f"the loss is a {kind} here")
            line = site.caller and sites.record(site.caller, "")
            found.append(
                {
                    "place": f"{entry.name} {line['file']}:{line['line']}" if line else entry.name,
                    "callers": [number for _, number in site.user],
                    "occurrence": occurrences[site.caller],
                    "pass": self.number,
                    "reduction": kind,
                    "is_criterion": entry.name not in PLAIN,
                    "is_of_tokens": entry.name.startswith("nll_loss") or kind == "sum",
                    "count": count,
                    "weight": weight * reversal.output_factor[0],
                    "value": value,
                    "factors": self.factors(entry, reversal),
                    "lines": reversal.notes.indices(labels),
                }
            )
            occurrences[site.caller] += 1
        return found

    def factors(self, term: Op, reversal: Reversal) -> list[dict[str, Any]]:
        """Each has its value, whether it is a division, and its lines from the inside out."""
        late, hook = reversal.output_factor
        found: list[tuple[Any, bool, list[sites.Line]]] = [
            (late, True, hook),
            (self.seed, False, []),
        ]
        for scaling in self.terms[term]:
            site = scaling.site or NOWHERE
            if not site.is_in_criterion:
                found.append((self.measured.get(scaling), scaling.name != "mul", site.lines()))
        records = []
        for value, is_division, lines in (each for each in found if each[0] not in (None, 0, 1)):
            verb = f"divided by {1 / value:g}" if is_division else f"multiplied by {value:g}"
            records.append(
                {
                    "value": value,
                    "is_division": is_division,
                    "is_users": not lines or sites.owner_of(lines[0][0]) == sites.USER,
                    "lines": reversal.notes.indices(
                        dict.fromkeys(lines, f"the loss is {verb} here")
                    ),
                }
            )
        return records


def holds_losses(view: View) -> bool:
    """Whether a tensor is one loss, or several that were stacked."""
    entry = writer_of(view)
    is_stack = isinstance(entry, Op) and entry.name in ("stack", "cat")
    # A mean over a batch of one sequence is still a mean over sequences.
    is_scalar = view.numel() == 1 and (
        isinstance(entry, (Copy, Collective)) or not entry or not entry.outputs[0].shape
    )
    return is_scalar or (is_stack and all(each.numel() == 1 for each in entry.operands))


def reduction_of(entry: Op) -> str | None:
    if not entry.outputs or entry.outputs[0] is None or entry.outputs[0].numel() != 1:
        return None
    if entry.name in PLAIN:
        return PLAIN[entry.name]
    default = next((a.default_value for a in entry.schema.arguments if a.name == "reduction"), None)
    reduction = entry.schema.named(*entry.arguments).get("reduction", default)
    return REDUCTIONS.get(reduction) if isinstance(reduction, int) else None


def mask_of(view: View) -> View | None:
    """The constant that a tensor was multiplied by, as losses are by a mask of padding."""
    entry = writer_of(view)
    operands = entry.operands if isinstance(entry, Op) and entry.name == "mul" else []
    return next((v for v in operands if not v.passes and v.numel() == view.numel()), None)


def factor_of(entry: Op, reversal: Reversal) -> float | None:
    if entry.name in PLAIN:
        return 1 / entry.operands[0].numel() if entry.name == "mean" else None
    given = entry.arguments[0][:2]
    other = next((each for each in given if not (isinstance(each, View) and each.passes)), None)
    if isinstance(other, View):
        other = reversal.values.of(other).item() if other.numel() == 1 else None
    if not isinstance(other, (int, float)) or not other:
        return None
    return float(other) if entry.name == "mul" else 1 / other
