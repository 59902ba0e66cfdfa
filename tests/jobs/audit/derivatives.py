"""Where gradients stop, and backwards that are not the derivative, by mistake or on purpose."""

import functools

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from data_parallel import Ddp, Fsdp, OneProcess
from local_tensors import Reduce, ShardedMlp
from net import HIDDEN, WIDTH, Mlp, cross_entropy
from tensor_parallel import Tp
from torch import nn
from torch.utils.checkpoint import checkpoint

from job import Job, cannot_tell, finds, passes


def activated_by(function):
    """An MLP with this activation."""

    class Activated(Mlp):
        def forward(self, x):
            return self.down(function(self.up(x)))

    return (("mlp", Activated),)


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context, gradient):
        [x] = context.saved_tensors
        return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class SiluWithoutSecondTerm(Silu):
    @staticmethod
    def backward(context, gradient):  # the wrong formula
        return gradient * context.saved_tensors[0].sigmoid()


class Round(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return (4 * x).round() / 4

    @staticmethod
    def backward(_, gradient):
        return gradient


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):  # scales
        return gradient * context.factor, None


class Attach(torch.autograd.Function):
    """Gives an auxiliary loss a gradient without returning it."""

    @staticmethod
    def forward(context, x, loss):
        context.like = loss.detach()
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient, torch.ones_like(context.like)


class HiddenKernel(torch.autograd.Function):
    """It fills its result by a route that the dispatcher does not see, as a Triton kernel does."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        result = torch.empty_like(x)
        with torch.utils._python_dispatch._disable_current_modes():
            result.copy_(x.tanh())
        return result

    @staticmethod
    def backward(context, gradient):
        return gradient * (1 - context.saved_tensors[0].tanh() ** 2)


class OwnBackward(Ddp):
    net = activated_by(lambda x: Silu.apply(x))


class WrongBackward(Ddp):
    expected = finds("gradient-", "blocks.1.mlp", line="the wrong formula")
    net = activated_by(lambda x: SiluWithoutSecondTerm.apply(x))


class StraightThrough(Ddp):
    expected = passes("Round.backward", "taken as intended")
    net = activated_by(lambda x: Round.apply(x))


class StraightThroughByDetach(OneProcess):
    net = activated_by(lambda x: x + (x.round() - x).detach())


class ClampedBehindAutograd(OneProcess):
    net = activated_by(lambda x: (x.data.clamp_(-0.3, 0.3), x)[1])


class GradientReversal(Ddp):
    """The features also go on directly, where their gradient is not reversed."""

    expected = passes("Scale.backward")
    net = activated_by(lambda x: x.tanh() + Scale.apply(x, -0.5).sin())


class AuxiliaryLossAttached(Fsdp):
    expected = passes("Attach.backward")
    net = activated_by(lambda x: Attach.apply(x.tanh(), x.float().square().mean()))


class OpaqueKernel(OneProcess):
    expected = passes("HiddenKernel.backward", "taken as right")
    net = activated_by(lambda x: HiddenKernel.apply(x))


class MaskedByHooks(Ddp):
    expected = passes("gradient hook")

    def build(self):
        model = super().build()
        is_kept = torch.arange(WIDTH, device=self.device) % 2
        model.head.weight.register_hook(lambda gradient: gradient * is_kept)
        model.blocks[0].register_forward_hook(
            lambda _, __, x: x.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3)) and None
        )
        return model


class ActivationScaledByAHook(Ddp):
    expected = finds("gradient-", "blocks.0", line="1.03 * gradient")

    def build(self):
        def scale(_, __, x):
            x.register_hook(lambda gradient: 1.03 * gradient)

        model = super().build()
        model.blocks[0].register_forward_hook(scale)
        return model


class ActivationScaledByAFunction(Fsdp):
    expected = finds("gradient-", "blocks.1.mlp", line="scales")
    net = activated_by(lambda x: Scale.apply(F.gelu(x), 1.03))


class WholeGradientScaled(Fsdp):
    expected = finds("gradient-factor", "1.03 times", line="*= 1.03")

    def after_backward(self):
        for parameter in self.model.parameters():
            parameter.grad *= 1.03


class CompiledWrongBackward(OneProcess):
    """Only the compiled backward is wrong, so the job would pass if it ran eagerly."""

    expected = finds("gradient-", "blocks.1.mlp", line="self.mlp(")

    def parallelize(self, model):
        from torch._dynamo.backends.common import aot_autograd

        def spoil(graph, _):
            for node in graph.graph.nodes:
                if node.target is torch.ops.aten.gelu_backward.default:
                    node.target, node.kwargs = torch.ops.aten.mul.Tensor, {}
            graph.recompile()
            return graph

        backend = aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=spoil)
        model.blocks[1].mlp.compile(backend=backend)
        return model


class CompiledStraightThrough(OneProcess):
    expected, net = passes("taken as intended"), StraightThrough.net

    def parallelize(self, model):
        return torch.compile(model, backend="aot_eager")


class CompiledWithDropout(OneProcess):
    expected = cannot_tell("without dropout")
    net, dtypes = (("dropout", 0.2),), ("float32",)

    def parallelize(self, model):
        model.blocks[0].mlp.compile()
        return model


class CompiledWithCheckpoints(Tp):
    def parallelize(self, model):
        model.run_block = functools.partial(checkpoint, use_reentrant=False)
        return torch.compile(super().parallelize(model), backend="aot_eager")


class DetachedByThePlan(Tp):
    expected = finds("gradient-missing", "blocks.1.mlp", line="x.detach()")

    def parallelize(self, model):
        model = super().parallelize(model)
        model.blocks[1].mlp.register_forward_hook(lambda _, __, x: x.detach())
        return model


class Contrastive(Ddp):
    def gather(self, features):
        return differentiable.all_gather(features)

    def loss(self, tokens, labels):
        first, second = (self.model(each).mean(1).float() for each in (tokens, labels))
        scores = first @ torch.cat(self.gather(second)).T
        pairs = torch.arange(len(first), device=self.device) + self.rank * len(first)
        return F.cross_entropy(scores, pairs)


class ContrastiveWithPlainGather(Contrastive):
    expected = finds("gradient-", line="dist.all_gather(")

    def gather(self, features):
        parts = [torch.empty_like(features) for _ in range(self.dp_size)]
        dist.all_gather(parts, features)
        parts[self.rank] = features
        return parts


class ContrastiveWithFixedKeys(Contrastive):
    def gather(self, features):
        return ContrastiveWithPlainGather.gather(self, features.detach())


class CutsInAReentrantCheckpoint(Ddp):
    """The norm is detached, as in DoRA, and the target is computed without gradients."""

    class Cutting(Mlp):
        def forward(self, x):
            with torch.no_grad():
                target = self.up(x).tanh()
            weight = self.up.weight / self.up.weight.norm(dim=1, keepdim=True).detach()
            return self.down(F.linear(x, weight, self.up.bias) - target)

    net = (("mlp", Cutting),)

    def build(self):
        model = super().build()
        model.run_block = functools.partial(checkpoint, use_reentrant=True)
        return model


class FunctionGivenATarget(OneProcess):
    class Distance(torch.autograd.Function):
        @staticmethod
        def forward(context, x, target):
            context.save_for_backward(x - target)
            return (x - target).square().mean()

        @staticmethod
        def backward(context, gradient):
            [difference] = context.saved_tensors
            return 2 * gradient * difference / difference.numel(), None

    def loss(self, tokens, labels):
        logits = self.model(tokens).float()
        return self.Distance.apply(logits, logits.detach().roll(1, 0))


class GradientPenalty(OneProcess):
    def loss(self, tokens, labels):
        model, x = self.model, self.model.embed(tokens)
        score = model.head(model.norm(x + model.blocks[0].mlp(x))).float().tanh().sum()
        [slope] = torch.autograd.grad(score, x, create_graph=True)
        return super().loss(tokens, labels) + (slope.float().norm(dim=-1) - 1).square().mean()


class BackwardInTwoParts(Tp):
    """The head's backward runs first, and the rest goes on from it, as for a chunked loss."""

    def backward(self, tokens, labels, is_last):
        model, x = self.model, self.model.embed(tokens)
        for block in model.blocks:
            x = block(x)
        leaf = x.detach().requires_grad_()
        cross_entropy(model.head(model.norm(leaf)), labels).backward()
        x.backward(leaf.grad)

    flags = ("--no-twin",)


class ComplexRotation(OneProcess):
    @staticmethod
    def rotate(x):
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        angles = torch.arange(HIDDEN // 2, device=x.device).float()
        turns = torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(pairs * turns.conj()).flatten(-2).type_as(x)

    net = activated_by(rotate.__func__)


class OverlappingWindows(OneProcess):
    net = activated_by(lambda x: F.pad(x, (1, 1)).unfold(-1, 3, 1).tanh().sum(-1))


class ShardedBiasOfZeros(Job):
    class Zeroed(ShardedMlp):
        def __init__(self, dropout):
            super().__init__(dropout)
            nn.init.zeros_(self.up.bias)
            nn.init.zeros_(self.down.bias)

    mesh_shape, net, flags = (("tp", 2),), (("mlp", Zeroed),), ("--no-twin",)


class ConstantOfUnknownLayout(Job):
    """Its scale of ones may be each rank's own, or one that lacks an all-reduce."""

    class Scaled(ShardedMlp):
        def __init__(self, dropout):
            super().__init__(dropout)
            self.scale = nn.Parameter(torch.ones(HIDDEN // 2))

        def forward(self, x):
            hidden = F.gelu(self.up(Reduce.apply(x, False, True))) * self.scale
            return Reduce.apply(F.linear(hidden, self.down.weight), True, False)

    expected = cannot_tell("copies or shards", "mlp.scale")
    mesh_shape, net, flags = (("tp", 2),), (("mlp", Scaled),), ("--no-twin",)
