"""Mistakes in a Llama's own code, which can be made under any trainer."""

import torch
import torch.distributed as dist
from torch import nn


class SiluFunction(torch.autograd.Function):
    """The backward lacks the product rule's second term."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):  # planted
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid()  # planted


class Silu(nn.Module):
    def forward(self, x):
        return SiluFunction.apply(x)  # planted


def use_wrong_silu(model):
    for layer in model.model.layers:
        layer.mlp.act_fn = Silu()


class SoftCapFunction(torch.autograd.Function):
    """Bounds the logits by `cap * tanh(x / cap)`. The backward forgets to square the tanh."""

    @staticmethod
    def forward(ctx, x, cap):
        squashed = (x / cap).tanh()
        ctx.save_for_backward(squashed)
        return cap * squashed

    @staticmethod
    def backward(ctx, grad):  # planted
        (squashed,) = ctx.saved_tensors
        return grad * (1 - squashed), None  # planted


def use_wrong_soft_cap(model):
    def cap(module, inputs, logits):
        return SoftCapFunction.apply(logits, 3.0)  # planted

    model.lm_head.register_forward_hook(cap)


def average_activation_gradient(module):
    """Averages the gradient of the module's output over ranks, although each has other rows."""

    def average(grad):  # planted
        grad = grad.contiguous().clone()
        dist.all_reduce(grad)  # planted
        return grad / dist.get_world_size()

    def attach(module, inputs, output):
        if output.requires_grad:
            output.register_hook(average)  # planted

    module.register_forward_hook(attach)
