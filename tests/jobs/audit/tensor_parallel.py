"""Tensor and sequence parallelism with DTensor, alone and under FSDP."""

import torch
import torch.distributed as dist
from data_parallel import Fsdp
from net import VOCABULARY, GatedMlp, cross_entropy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from job import Job, finds, local, passes


class Tp(Job):
    mesh_shape = (("tp", 2),)

    def block_plan(self):
        columns = ("attention.q", "attention.k", "attention.v", "mlp.up")
        plan = {name: ColwiseParallel() for name in columns}
        return {**plan, "attention.out": RowwiseParallel(), "mlp.down": RowwiseParallel()}

    def root_plan(self):
        return {
            "embed": RowwiseParallel(input_layouts=Replicate()),
            "head": ColwiseParallel(output_layouts=Replicate()),
        }

    def parallelize(self, model):
        mesh = self.mesh["tp"]
        for block in model.blocks:
            block.attention.heads //= mesh.size()
            parallelize_module(block, mesh, self.block_plan())
        return parallelize_module(model, mesh, self.root_plan())

    def make_optimizers(self):
        return [torch.optim.AdamW(self.model.parameters(), lr=1e-2, foreach=False)]

    def reduce_gradients(self, word):
        for name, parameter in self.model.named_parameters():
            if word in name:
                dist.all_reduce(local(parameter.grad), group=self.mesh["tp"].get_group())


class TpHeadNorm(Tp):
    net = (("normalizes_heads", True),)

    def after_backward(self):
        self.reduce_gradients("q_norm")


class TpHeadNormUnreduced(Tp):
    """A norm over each head sees only this rank's heads."""

    expected = finds(
        "gradient-unreduced", "blocks.*.attention.q_norm.weight", "all-reduce is missing"
    )
    net = TpHeadNorm.net


class TpPackedColumns(Tp):
    """Cutting a fused gate and value in two gives one rank all the gates."""

    expected = finds("value-output", "blocks.0.mlp")
    net = (("mlp", GatedMlp),)


class TpOutputLeftPartial(Tp):
    expected = finds("value-output", "blocks.0.mlp", "all-reduce is missing")

    def block_plan(self):
        return {**super().block_plan(), "mlp.down": RowwiseParallel(output_layouts=Partial())}


class TpBatchesDiffer(Tp):
    expected = finds("data-peers-differ", "different batches")

    def batch(self, step, micro_batch):
        return super().batch(step + 100 * self.rank, micro_batch)


class Sp(Tp):
    def block_plan(self):
        gathered = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
        return {
            **super().block_plan(),
            **{name: self.norm_style() for name in ("norm1", "norm2") if self.norm_style()},
            "attention": PrepareModuleInput(**gathered),
            "mlp": PrepareModuleInput(**gathered),
            "attention.out": RowwiseParallel(output_layouts=Shard(1)),
            "mlp.down": RowwiseParallel(output_layouts=Shard(1)),
        }

    def norm_style(self):
        return SequenceParallel()

    def root_plan(self):
        return {
            "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "norm": SequenceParallel(),
            "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        }


class SpNormsUnreduced(Sp):
    """A plain norm sees only this rank's part of the sequence."""

    expected = finds("gradient-unreduced", "blocks.*.norm1.weight", "all-reduce is missing")

    def norm_style(self):
        return None


class FsdpOverTp(Sp):
    mesh_shape = (("dp", 2), ("tp", 2))
    options = ()
    data_mesh = Fsdp.data_mesh

    def parallelize(self, model):
        return Fsdp.parallelize(self, super().parallelize(model))

    def after_backward(self):
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)


class FsdpOverTpReducedTwice(FsdpOverTp):
    expected = finds("gradient-factor", "2 times the right value, which is the size of", "`tp`")

    def after_backward(self):
        self.reduce_gradients("norm1")


class LossParallel(Tp):
    def root_plan(self):
        return {**super().root_plan(), "head": ColwiseParallel(use_local_output=False)}

    def backward(self, tokens, labels, is_last):
        with loss_parallel():
            super().backward(tokens, labels, is_last)


class LossParallelInForward(LossParallel):
    def loss(self, tokens, labels):
        return self.model(tokens, labels)["loss"]


class LossOverLocalLogits(Tp):
    """Each rank takes the softmax over its own part of the vocabulary."""

    expected = finds("value-output", ".loss")

    def root_plan(self):
        return {**super().root_plan(), "head": ColwiseParallel()}

    def loss(self, tokens, labels):
        return self.model(tokens, labels % (VOCABULARY // 2))["loss"]


class LogitsGatheredByTheLoss(LossOverLocalLogits):
    expected = passes()

    def loss(self, tokens, labels):
        logits = DTensor.from_local(self.model(tokens), self.mesh, [Shard(2)])
        return cross_entropy(logits.full_tensor(), labels)
