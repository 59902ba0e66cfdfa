"""Jobs that change after their first steps, under `--after`."""

import torch
from data_parallel import Ddp, Fsdp, NeverCleared
from net import cross_entropy
from tensor_parallel import Tp, TpHeadNorm

from job import cannot_tell, finds, passes

CHANGE = 6


class Later:
    flags, steps, dtypes = ("--after", str(CHANGE)), CHANGE + 4, ("float32",)


class UnwrappedLater(Later, Ddp):
    expected = finds("gradient-not-averaged", f"at step {CHANGE}")

    def step(self, step):
        self.net = self.model.module if step + 1 >= CHANGE else self.model
        super().step(step)

    def loss(self, tokens, labels):
        return cross_entropy(self.net(tokens), labels)


class UnwrappedLaterWithSgd(UnwrappedLater):
    def make_optimizers(self):
        return [torch.optim.SGD(self.model.parameters(), lr=0.1)]


class UnwrappedTooLateToSee(UnwrappedLater):
    expected, flags = passes(), ()


class FsdpLater(Later, Fsdp):
    dtypes = ("float32", "bfloat16")


class TpLater(Later, Tp):
    pass


class HookedLater(Later, TpHeadNorm):
    pass


class NeverClearedLater(Later, NeverCleared):
    expected = finds("gradient-not-cleared", "still holds")


class UnfrozenLater(Later, Ddp):
    """DDP reduces only the parameters that needed a gradient when it was built."""

    expected = finds("gradient-not-averaged", "embed.weight", f"at step {CHANGE}")

    def parallelize(self, model):
        model.embed.requires_grad_(False)
        return super().parallelize(model)

    def make_optimizers(self):
        return [torch.optim.SGD([it for it in self.model.parameters() if it.requires_grad], lr=0.1)]

    def step(self, step):
        if step + 1 == CHANGE:
            self.model.requires_grad_(True)
            self.optimizers = self.make_optimizers()
        super().step(step)


class CompiledLater(Later, Ddp):
    def parallelize(self, model):
        return torch.compile(super().parallelize(model), backend="aot_eager")


class EndsBeforeTheAudit(Later, Ddp):
    expected, steps = cannot_tell(f"ended before step {CHANGE}"), 3
