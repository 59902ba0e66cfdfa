"""What the tape has learned during one step, besides the gradients themselves."""

from __future__ import annotations

from typing import Any

from ... import sites
from ...sites import Line, Site

MOST_ACTIVATIONS = 1200


class Notes:
    def __init__(self, communicating: dict[type, dict[Line, str]]) -> None:
        # For each Function whose backward runs collectives, the lines that do.
        self.communicating = communicating
        # Why a gradient that differs may be right, and why even one that agrees is not checked.
        self.doubt: str | None = None
        self.gap: str | None = None
        # The Functions, hooks and compiled code in the forward, each with its number on the tape.
        self.functions: list[tuple[int, type, Site]] = []
        self.hooks: list[tuple[int, Line, str]] = []
        self.culprits: dict[Line, str] = {}
        self.cuts: dict[Line, str] = {}
        self.warnings: dict[str, None] = {}
        self.terms: list[dict[str, Any]] = []
        # The comparisons at modules in the first reverse pass, and in the last.
        self.activations: list[list[dict[str, Any]]] = []
        self.lines: dict[tuple[Line, str], int] = {}

    def add_function(self, number: int, function: type, site: Site) -> None:
        self.functions.append((number, function, site))

    def add_cut(self, site: Site, name: str) -> None:
        label = f"autograd does not go back through this call of {name}"
        self.cuts.update(dict.fromkeys(site.lines(), label))

    def add_culprit(self, lines: list[Line], label: str) -> None:
        self.culprits.update(dict.fromkeys(lines, label))

    def add_intended(self, name: str, lines: list[Line]) -> None:
        text = "does not give the derivative of the forward; that was taken as intended"
        self.warnings[f"{located(name, lines)} {text}"] = None

    def add_opaque(self, name: str, lines: list[Line]) -> None:
        text = "was taken as right, because the tape cannot differentiate its forward"
        self.warnings[f"{located(name, lines)} {text}"] = None

    def add_activations(self, activations: list[dict[str, Any]]) -> None:
        if activations:
            self.activations[1:] = []
            self.activations.append(activations[:MOST_ACTIVATIONS])

    def index(self, line: Line, label: str) -> int:
        """The position of a line in the step's record, which holds each one once."""
        return self.lines.setdefault((line, label), len(self.lines))

    def indices(self, lines: dict[Line, str]) -> list[int]:
        return [self.index(line, label) for line, label in lines.items()]

    def suspects(self) -> list[tuple[float, Line, str]]:
        """The lines of the Functions and hooks, each with its number on the tape."""
        found = [(float(number), line, label) for number, line, label in self.hooks]
        for number, function, site in self.functions:
            name, sent = f"`{function.__name__}`", self.communicating.get(function, {})
            definition = sites.definition(function.backward)  # type: ignore[attr-defined]
            if definition:
                does = "communicates" if sent else "runs no collective"
                found.append((number, definition, f"the backward of {name} {does}"))
            found += [(number, line, f"its `{op}` runs here") for line, op in sent.items()]
            if definition or sent:
                found += [(number, line, f"{name} is applied here") for line in site.lines()[-1:]]
        return found


def located(name: str, lines: list[Line]) -> str:
    place = lines and sites.record(lines[0], "")
    return f"{name} at {place['file']}:{place['line']}" if place else name
