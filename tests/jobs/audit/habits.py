"""Things that ordinary scripts do around their steps, which must not disturb an audit."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from data_parallel import Ddp, OneProcess
from net import VOCABULARY, cross_entropy
from torch import nn

from job import finds, passes


class Recurrent(OneProcess):
    """Truncated backpropagation through time."""

    class Language(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
            self.rnn, self.state = nn.LSTM(16, 16, 2, batch_first=True), None

        def forward(self, tokens):
            x, state = self.rnn(self.embed(tokens), self.state)
            self.state = tuple(each.detach() for each in state)
            return self.head(x)

    def build(self):
        return self.Language().to(self.device, self.dtype)


class EvaluatedBetweenSteps(OneProcess):
    def build(self):
        layers = nn.Embedding(VOCABULARY, 16), nn.BatchNorm1d(10), nn.Linear(16, VOCABULARY)
        return nn.Sequential(*layers).to(self.device, self.dtype)

    def step(self, step):
        super().step(step)
        with torch.no_grad():
            self.model(self.batch(9, 0)[0])
        self.losses = [self.loss(*self.batch(each, 0)).detach() for each in range(8)]


class TrainedOnAnotherThread(OneProcess):
    def train(self):
        ThreadPoolExecutor(1).submit(super().train).result()


def ignore(*_):
    pass


class SavedWithItsHooks(OneProcess):
    def step(self, step):
        self.model.head.register_full_backward_hook(ignore)
        super().step(step)
        torch.save(self.model, io.BytesIO())


class BatchedGradientsThroughAHook(OneProcess):
    def loss(self, tokens, labels):
        logits = self.model(tokens)
        logits.register_hook(ignore)
        each = logits.square().mean((1, 2))
        rows = torch.eye(len(each), device=self.device, dtype=self.dtype)
        torch.autograd.grad(each, self.model.head.weight, rows, True, is_grads_batched=True)
        return cross_entropy(logits, labels)


class RoundedWithItsOwnGenerator(OneProcess):
    """Calling the Function again must not advance the job's generator, or its count of calls."""

    class Noisy(torch.autograd.Function):
        calls = 0

        @staticmethod
        def forward(context, x, weight, generator):
            RoundedWithItsOwnGenerator.Noisy.calls += 1
            noise = torch.rand(x.shape, generator=generator).to(x)
            context.save_for_backward(rounded := (8 * x + noise).floor() / 8, weight)
            return rounded * weight

        @staticmethod
        def backward(context, gradient):
            rounded, weight = context.saved_tensors
            return gradient * weight, (gradient * rounded).sum((0, 1)), None

    expected, generator = passes("Noisy.backward"), None

    def loss(self, tokens, labels):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        logits = self.Noisy.apply(self.model(tokens), self.model.head.weight[:, 0], self.generator)
        return cross_entropy(logits, labels) * (1 + self.Noisy.calls)


class HeldNearACopy(OneProcess):
    """The copy requires gradients too, but it is another leaf."""

    def set_up(self):
        super().set_up()
        self.anchor = copy.deepcopy(self.model)

    def loss(self, tokens, labels):
        pairs = zip(self.model.parameters(), self.anchor.parameters())
        return super().loss(tokens, labels) + sum((a - b).square().sum() for a, b in pairs)


class AdversarialInputs(OneProcess):
    expected = passes("cleared before any step")

    def backward(self, tokens, labels, is_last):
        def loss(x):
            return cross_entropy(self.model.head(self.model.blocks[0](x)), labels)

        x = self.model.embed(tokens).detach().requires_grad_()
        loss(x).backward()
        self.model.zero_grad()
        loss(self.model.embed(tokens) + 0.1 * x.grad.sign()).backward()


class ClassWeights(Ddp):
    def loss(self, tokens, labels):
        weights = 1 + 29 * (torch.arange(VOCABULARY, device=self.device) < 3).float()
        return F.cross_entropy(self.model(tokens).flatten(0, 1).float(), labels.flatten(), weights)


class SmoothedAndUndivided(OneProcess):
    expected, micro_batches = finds("gradient-loss-undivided", "add up to 4"), 4

    def backward(self, tokens, labels, is_last):
        logits = self.model(tokens).flatten(0, 1).float()
        F.cross_entropy(logits, labels.flatten(), label_smoothing=0.1).backward()


class ClampedByHand(Ddp):
    def after_backward(self):
        for parameter in self.model.parameters():
            parameter.grad.data.clamp_(-0.001, 0.001)
