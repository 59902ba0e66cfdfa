"""Small updates of weights that are kept in bfloat16, and the remedies."""

import torch
from data_parallel import Fsdp, OneProcess
from torch.optim.lr_scheduler import LambdaLR

from job import finds, passes

SMALL = 1e-5


class SmallUpdates(Fsdp):
    expected = finds("value-rounded-away", "% of AdamW's update", line="optimizer.step()")
    dtypes = ("bfloat16",)

    def make_optimizers(self):
        return [torch.optim.AdamW(self.model.parameters(), lr=SMALL)]


class SmallUpdatesInFloat32(SmallUpdates):
    expected, dtypes = passes(), ("float32",)


class WarmsUp(OneProcess):
    dtypes, peak = ("bfloat16",), 1e-2

    def make_optimizers(self):
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=self.peak)
        self.scheduler = LambdaLR(optimizer, lambda step: step / 10_000)
        return [optimizer]

    def update(self):
        super().update()
        self.scheduler.step()


class WarmsUpToSmallUpdates(WarmsUp):
    expected, peak = SmallUpdates.expected, SMALL


class WarmsUpByHand(OneProcess):
    expected, dtypes = passes("still rising", "--after"), ("bfloat16",)

    def step(self, step):
        self.optimizers[0].param_groups[0]["lr"] = (step + 1) * 1e-6
        super().step(step)


class SignDescent(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": SMALL})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                self.add(weight, -group["lr"] * weight.grad.sign())

    def add(self, weight, change):
        weight += change


class Kahan(SignDescent):
    def add(self, weight, change):
        carry = self.state[weight].setdefault("carry", torch.zeros_like(weight))
        carry += change
        before = weight.clone()
        weight += carry
        carry += before - weight


class Stochastic(SignDescent):
    def add(self, weight, change):
        bits = (weight.float() + change).view(torch.int32)
        bits += torch.randint_like(bits, 1 << 16)
        weight.copy_((bits & -(1 << 16)).view(torch.float32))


class RoundedToNearest(OneProcess):
    expected = finds("value-rounded-away", "SignDescent's update")
    dtypes, optimizer = ("bfloat16",), SignDescent

    def make_optimizers(self):
        return [self.optimizer(self.model.parameters())]


class KahanSummation(RoundedToNearest):
    expected, optimizer = passes(), Kahan


class StochasticRounding(RoundedToNearest):
    expected, optimizer = passes(), Stochastic
