"""Keeps track of the job's optimizers, and of the steps that each has taken."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch

from .update import tensors_of

# The job is ended once any optimizer has taken this many times the requested number of steps, even
# if other optimizers are behind.
MOST_STEPS_FACTOR = 8


@dataclass(eq=False)
class Series:
    """The steps of one optimizer on one set of tensors. DeepSpeed steps each group by itself."""

    optimizer: torch.optim.Optimizer
    tensors: list[torch.Tensor]
    # Series are numbered in the order of their first steps.
    index: int
    steps: int = 0
    # 1 if the first step is not judged, as when the tape could not reach the tensors in it.
    skipped: int = 0
    # Under `--after`: the job's steps before the first recorded one, and whether that is unjudged.
    early_steps: int = 0
    has_lead_in: bool = False


class Optimizers:
    def __init__(self, last_step: int) -> None:
        self.last_step = last_step
        self.created: list[weakref.ref[torch.optim.Optimizer]] = []
        self.series: list[Series] = []
        # The number of times that some optimizer stepped after a new backward.
        self.rounds, self.last_pass = 0, -1

    def live(self) -> list[torch.optim.Optimizer]:
        optimizers = (reference() for reference in self.created)
        return [each for each in optimizers if each is not None]

    def tensors(self) -> list[tuple[torch.optim.Optimizer, list[torch.Tensor]]]:
        """What each optimizer holds now, and what it held in earlier steps."""
        held = [(each, tensors_of(each)) for each in self.live()]
        return [(each.optimizer, each.tensors) for each in self.series] + held

    def series_of(self, optimizer: torch.optim.Optimizer) -> Series:
        tensors = tensors_of(optimizer)
        for each in self.series:
            is_same = not tensors or any(tensor is tensors[0] for tensor in each.tensors)
            if each.optimizer is optimizer and is_same:
                each.tensors = tensors
                return each
        self.series.append(Series(optimizer, tensors, len(self.series)))
        return self.series[-1]

    def count_step(self, series: Series, passes: int) -> None:
        series.steps += 1
        self.rounds += passes != self.last_pass
        self.last_pass = passes

    def is_audited(self, series: Series) -> bool:
        return series.steps >= self.last_step + series.skipped

    def is_replaced(self, series: Series) -> bool:
        """Whether another optimizer took over its tensors just as the audit began."""
        later = {id(tensor) for each in self.series[series.index + 1 :] for tensor in each.tensors}
        return (
            series.has_lead_in and series.steps == 1 and later.issuperset(map(id, series.tensors))
        )

    def has_run_too_long(self, series: Series) -> bool:
        most = MOST_STEPS_FACTOR * self.last_step
        return series.steps >= most or self.rounds >= MOST_STEPS_FACTOR * most

    def unstepped(self, trained: set[int]) -> list[torch.optim.Optimizer]:
        """The optimizers that hold some of the `trained` tensors, which no step has used."""
        trained = trained - {id(tensor) for each in self.series for tensor in each.tensors}
        return [each for each in self.live() if trained.intersection(map(id, tensors_of(each)))]
