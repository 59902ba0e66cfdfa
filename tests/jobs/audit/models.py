"""What models are made of: dropout, recomputation, ties, meta tensors, compilation and more."""

import functools

import torch
import torch.nn.functional as F
from data_parallel import Ddp, Fsdp, Hsdp, OneProcess
from local_tensors import LocalTp
from net import VOCABULARY, WIDTH, Net, cross_entropy, initialize
from tensor_parallel import Sp, Tp, TpHeadNormUnreduced
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from job import Job, finds, passes

DROPOUT = (("dropout", 0.2),)


class FsdpDropout(Fsdp):
    net = DROPOUT

    def train(self):
        torch.manual_seed(self.rank)
        super().train()


class TpDropout(Tp):
    net = DROPOUT


class SpDropout(Sp):
    net, train = DROPOUT, lambda self: (torch.manual_seed(self.rank), Job.train(self))


class TpDropoutSeedsDiffer(LocalTp):
    """Every rank has the whole residual stream, so all must drop the same elements of it."""

    expected = finds("divergence-dropout", "blocks.0.dropout")
    net, train = DROPOUT, SpDropout.train


class Recomputed(FsdpDropout):
    def build(self):
        model = super().build()
        model.blocks[0] = checkpoint_wrapper(model.blocks[0])
        model.run_block = functools.partial(checkpoint, use_reentrant=True)
        return model


class RecomputedSelectively(TpDropout):
    """It saves the results of products by their order, which the probe's own must not enter."""

    def build(self):
        model = super().build()
        saved = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
        context = functools.partial(create_selective_checkpoint_contexts, saved)
        model.run_block = functools.partial(checkpoint, use_reentrant=False, context_fn=context)
        return model


class RecomputedWithOtherMasks(Ddp):
    expected = finds("gradient-differs", "blocks.*.mlp.down.weight")
    net = DROPOUT

    def build(self):
        model = super().build()
        model.run_block = functools.partial(
            checkpoint, use_reentrant=False, preserve_rng_state=False
        )
        return model


class RecomputedAfterFrozenEmbedding(OneProcess):
    """A reentrant checkpoint whose inputs need no gradient gives none to its weights."""

    expected = finds("gradient-missing", "blocks.*", line="self.run_block(")

    def build(self):
        model = super().build()
        model.embed.requires_grad_(False)
        model.run_block = functools.partial(checkpoint, use_reentrant=True)
        return model


class Tied(Fsdp):
    net = (("is_tied", True),)


class TiedThenSplit(Tp):
    expected = finds("metadata-untied", "embed.weight", "head.weight")
    net = Tied.net

    def root_plan(self):
        return {"head": super().root_plan()["head"]}


class Frozen(Fsdp):
    def build(self):
        model = super().build()
        model.embed.requires_grad_(False)
        model.blocks[0].attention.requires_grad_(False)
        return model


class UnfrozenAfterDdp(Ddp):
    expected = finds("gradient-not-averaged", "embed.weight")

    def parallelize(self, model):
        model.embed.requires_grad_(False)
        return super().parallelize(model).requires_grad_(True)


class Unused(Job):
    def parallelize(self, model):
        model.spare = nn.Linear(3, 3, device=self.device, dtype=self.dtype)
        return DistributedDataParallel(model, find_unused_parameters=True)


class HeadReplaced(OneProcess):
    def build(self):
        model = super().build()
        model.head = nn.Sequential(nn.ReLU(), nn.Linear(WIDTH, VOCABULARY)).to(
            self.device, self.dtype
        )
        model.norm.register_forward_hook(lambda _, __, output: 2 * output)
        return model


class HeadReplacedAfterOptimizer(OneProcess):
    expected = finds("gradient-unused", "head.weight")

    def set_up(self):
        super().set_up()
        self.model.head = nn.Linear(WIDTH, VOCABULARY, False, self.device, self.dtype)


class OnMeta(Fsdp):
    def build(self):
        with torch.device("meta"):
            return Net(**dict(self.net)).to(self.dtype)

    def parallelize(self, model):
        model = super().parallelize(model).to_empty(device=self.device)
        initialize(model)
        return model


class OnMetaReplicasDiffer(OnMeta):
    expected = finds("divergence-weights", "since before step 1")
    mesh_shape, data_mesh = Hsdp.mesh_shape, Hsdp.data_mesh

    def parallelize(self, model):
        model = super().parallelize(model)
        torch.manual_seed(self.rank)
        model.head.weight.to_local().detach().normal_(0, 0.1)
        return model


class OnMetaUntied(Ddp):
    expected = finds("metadata-untied", "embed.weight", "head.weight")
    net, build = Tied.net, OnMeta.build

    def parallelize(self, model):
        for module in model.modules():
            module.to_empty(device=self.device, recurse=False)
        initialize(model)
        return super().parallelize(model)


class Compiled(Ddp):
    backend = "aot_eager"

    def parallelize(self, model):
        return torch.compile(super().parallelize(model), backend=self.backend)


class CompiledByInductor(Fsdp):
    def parallelize(self, model):
        for block in model.blocks:
            block.compile()
        return super().parallelize(model)


class CompiledHeadNormUnreduced(TpHeadNormUnreduced):
    def parallelize(self, model):
        for block in model.blocks:
            block.attention.q_norm = torch.compile(block.attention.q_norm, backend="aot_eager")
        return super().parallelize(model)


class CompiledWithItsLoss(OneProcess):
    def set_up(self):
        super().set_up()
        self.loss = torch.compile(self.loss, backend="aot_eager")


class LossAndLogits(Fsdp):
    def loss(self, tokens, labels):
        result = self.model(tokens, labels)
        result["loss"] *= 0.5
        return result["loss"] + 0.1 * result["logits"].float().logsumexp(-1).square().mean()


class WeightsInTheLoss(Ddp):
    def loss(self, tokens, labels):
        logits = self.model(tokens)
        logits /= 2
        return cross_entropy(logits, labels) + 0.1 * self.model.module.head.weight.square().sum()


class CalledInParts(OneProcess):
    def loss(self, tokens, labels):
        x = self.model.embed(tokens)
        for block in self.model.blocks:
            x = block(x)
        return cross_entropy(F.linear(self.model.norm(x), self.model.head.weight), labels)


class Experts(nn.Module):
    """It leaves its balancing loss in an attribute."""

    def __init__(self, _):
        super().__init__()
        self.router = nn.Linear(WIDTH, 4)
        self.experts = nn.Parameter(torch.randn(4, WIDTH, WIDTH) / WIDTH)

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        self.balance = scores.mean((0, 1)).square().sum()
        weights, chosen = scores.topk(2)
        return torch.einsum("btk,btkio,bti->bto", weights, self.experts[chosen], x)


class MixtureOfExperts(Ddp):
    net, dtypes = (("mlp", Experts),), ("float32",)

    def loss(self, tokens, labels):
        loss = super().loss(tokens, labels)
        return loss + sum(block.mlp.balance for block in self.model.module.blocks)


class Convolutional(Ddp):
    expected = passes("BatchNorm")
    dtypes = ("float32",)

    def build(self):
        layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(200, 1)).to(self.device, self.dtype)

    def loss(self, tokens, labels):
        images = torch.randn(
            4, 3, 12, 12, generator=torch.Generator().manual_seed(int(tokens.sum()))
        )
        return self.model(images.to(self.device, self.dtype)).square().mean()


class Adversarial(Job):
    def wrap_generator(self, generator):
        return DistributedDataParallel(generator)

    def set_up(self):
        def mlp(outputs):
            layers = nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, outputs))
            return layers.to(self.device, self.dtype)

        torch.manual_seed(0)
        self.model, self.critic = self.wrap_generator(mlp(10)), DistributedDataParallel(mlp(1))
        self.optimizers = [
            torch.optim.Adam(it.parameters(), 1e-2) for it in (self.critic, self.model)
        ]

    def step(self, step):
        noise, real = (it.to(self.dtype) / VOCABULARY for it in self.batch(step, 0))
        fake = self.model(noise)
        self.optimizers[0].zero_grad()
        F.softplus(-self.critic(real)).mean().backward()
        F.softplus(self.critic(fake.detach())).mean().backward()
        self.optimizers[0].step()
        self.optimizers[1].zero_grad()
        F.softplus(-self.critic(fake)).mean().backward()
        self.optimizers[1].step()


class AdversarialGeneratorUnwrapped(Adversarial):
    expected = finds("gradient-not-averaged", "*.weight")

    def wrap_generator(self, generator):
        return generator
