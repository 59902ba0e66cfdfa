"""Plans that use plain tensors and collectives of their own, and pipelines."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from net import HIDDEN, WIDTH, Mlp, Net, cross_entropy
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from job import Job, cannot_tell, finds, passes


class Reduce(torch.autograd.Function):
    """An all-reduce in the forward, in the backward, in both or in neither."""

    @staticmethod
    def forward(context, x, in_forward, in_backward):
        context.in_backward = in_backward
        return reduced(x) if in_forward else x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return reduced(gradient) if context.in_backward else gradient, None, None


def reduced(x):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x)
    return x


def own_slab(parameter, dim):
    return nn.Parameter(
        parameter.detach().chunk(dist.get_world_size(), dim)[dist.get_rank()].clone()
    )


class LocalTp(Job):
    mesh_shape = (("tp", 2),)
    reduces_input_gradient, reduces_output_gradient = True, False

    def parallelize(self, model):
        for block in model.blocks:
            up, down = block.mlp.up, block.mlp.down
            up.weight, up.bias = own_slab(up.weight, 0), own_slab(up.bias, 0)
            down.weight = own_slab(down.weight, 1)
            up.register_forward_pre_hook(
                lambda _, inputs: Reduce.apply(inputs[0], False, self.reduces_input_gradient)
            )
            down.forward = lambda x, down=down: self.row_parallel(down, x)
        return model

    def row_parallel(self, layer, x):
        part = F.linear(x, layer.weight)
        return Reduce.apply(part, True, self.reduces_output_gradient) + layer.bias


class LocalTpInputGradientUnreduced(LocalTp):
    expected = finds("gradient-unreduced", "blocks.1.norm2.weight", line="def backward")
    reduces_input_gradient = False


class LocalTpReducedInBackwardToo(LocalTp):
    """`torch.distributed.nn.all_reduce` does this."""

    expected = finds("gradient-factor", "blocks.1.mlp", "2 times the right", line="def backward")
    reduces_output_gradient = True


class LossOverOwnTokens(LocalTp):
    """Each rank takes the loss of its own tokens, so the logits' gradients must be summed."""

    sums = True

    def parallelize(self, model):
        model.head.register_forward_hook(
            lambda _, __, logits: Reduce.apply(logits, False, self.sums)
        )
        return super().parallelize(model)

    def loss(self, tokens, labels):
        logits, labels = (it.chunk(2, 1)[self.rank] for it in (self.model(tokens), labels))
        return cross_entropy(logits, labels) / 2


class LossOverOwnTokensUnsummed(LossOverOwnTokens):
    expected = finds("gradient-unreduced", "all-reduce is missing")
    sums = False


class ScaledMlp(Mlp):
    rank = 0

    def forward(self, x):
        return super().forward(x) * (1 + self.rank if self.up.weight.shape[0] == HIDDEN else 1)


class PlanLeftInTheTwin(LocalTp):
    """Its module acts on a setting of the plan's that the twin cannot tell from the model's."""

    expected = cannot_tell("other outputs on each rank")
    net = (("mlp", ScaledMlp),)

    def parallelize(self, model):
        for block in model.blocks:
            block.mlp.rank = self.rank
        return super().parallelize(model)


class ShardedMlp(nn.Module):
    adds_bias_on_each_rank = False

    def __init__(self, _):
        super().__init__()
        up, down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN // 2), nn.Linear(HIDDEN // 2, WIDTH)
        self.up.weight, self.up.bias = own_slab(up.weight, 0), own_slab(up.bias, 0)
        self.down.weight, self.down.bias = own_slab(down.weight, 1), down.bias

    def forward(self, x):
        hidden = F.gelu(self.up(Reduce.apply(x, False, True)))
        if self.adds_bias_on_each_rank:
            return Reduce.apply(self.down(hidden), True, False)
        return Reduce.apply(F.linear(hidden, self.down.weight), True, False) + self.down.bias


class BiasedMlp(ShardedMlp):
    adds_bias_on_each_rank = True


def whole_net():
    return Net()


class ShardedByHand(Job):
    expected = cannot_tell("gradients, updates and replicas are right", "--twin", "--no-twin")
    mesh_shape = (("tp", 2),)
    net = (("mlp", ShardedMlp),)


class ShardedByHandWithTwin(Job):
    mesh_shape = ShardedByHand.mesh_shape
    net = ShardedByHand.net
    flags = ("--twin", "local_tensors:whole_net")


class ShardedByHandBiasOnEachRank(ShardedByHandWithTwin):
    expected = finds("value-output", "blocks.0.mlp")
    net = (("mlp", BiasedMlp),)


class WrongTwin(ShardedByHandWithTwin):
    expected = cannot_tell("local_tensors:absent", "AttributeError")
    flags = ("--twin", "local_tensors:absent")


class Stages(nn.Module):
    """A model from which each stage of a pipeline deletes the other's layers."""

    def __init__(self):
        super().__init__()
        net = Net()
        self.embed, self.norm, self.head = net.embed, net.norm, net.head
        self.blocks = nn.ModuleDict({str(index): it for index, it in enumerate(net.blocks)})

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for block in self.blocks.values():
            x = block(x)
        return self.head(self.norm(x)) if self.head else x


class Pipeline(Job):
    expected = cannot_tell("pipeline", "--twin")
    mesh_shape = (("pp", 2),)

    def build(self):
        self.dp_rank, self.dp_size = 0, 1
        model = Stages().to(self.device, self.dtype)
        del model.blocks[str(1 - self.rank)]
        if self.rank == 0:
            model.norm = model.head = None
        else:
            model.embed = None
        return model

    def parallelize(self, model):
        stage = PipelineStage(model, self.rank, 2, self.device)
        self.schedule = ScheduleGPipe(stage, 2, loss_fn=cross_entropy, scale_grads=True)
        return model

    def backward(self, tokens, labels, is_last):
        self.schedule.step(tokens) if self.rank == 0 else self.schedule.step(target=labels)


class PipelineWithoutOutputs(Pipeline):
    expected, flags = passes(), ("--no-twin",)


class PipelineWithTwin(Pipeline):
    expected = passes()
    flags = ("--twin", "local_tensors:Stages")


class PipelineLayerOnBothStages(PipelineWithTwin):
    """The second stage runs the first one's last layer again."""

    expected = finds("value-output")

    def build(self):
        model = super().build()
        if self.rank == 1:
            torch.manual_seed(self.seed())
            first = Stages().blocks["0"].to(self.device, self.dtype)
            model.blocks = nn.ModuleDict({"0": first, **model.blocks})
        return model


class TooLarge(Job):
    """It claims to share its machine's memory with a billion other ranks, and needs no more."""

    mesh_shape, devices = (), ("cpu",)

    def set_up(self):
        os.environ["LOCAL_WORLD_SIZE"] = str(10**9)
        super().set_up()
