"""Pairs of jobs for `shardcheck compare`."""

import torch
import torch.distributed.checkpoint as checkpoint
from data_parallel import Ddp, Fsdp, OneProcess
from loops import DdpAccumulates
from net import cross_entropy
from tensor_parallel import Tp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from job import finds, passes


class Saves(Fsdp):
    def step(self, step):
        super().step(step)
        if step == 0:
            model, optimizer = get_state_dict(self.model, self.optimizers)
            checkpoint.save({"model": model, "optimizer": optimizer}, checkpoint_id="checkpoint")


class Resumes(Ddp):
    first = 1

    def restore(self, model, optimizer):
        set_state_dict(
            self.model, self.optimizers, model_state_dict=model, optim_state_dict=optimizer
        )

    def train(self):
        model, optimizer = get_state_dict(self.model, self.optimizers)
        checkpoint.load({"model": model, "optimizer": optimizer}, checkpoint_id="checkpoint")
        self.restore(model, optimizer)
        super().train(self.first)


class ResumesWithoutMoments(Resumes):
    def restore(self, model, optimizer):
        optimizer["state"]["head.weight"]["exp_avg"].zero_()
        super().restore(model, optimizer)


class ResumesAtAnotherBatch(Resumes):
    def batch(self, step, micro_batch):
        return super().batch(step - 1, micro_batch)


class LoadedTransposed(Fsdp):
    def build(self):
        model = super().build()
        weight = model.blocks[1].attention.v.weight
        weight.data = weight.data.T.contiguous()
        return model


class AccumulatesWithoutDividing(DdpAccumulates):
    expected = finds("gradient-loss-undivided", "add up to 2", line="loss.backward()")

    def loss(self, tokens, labels):
        return super().loss(tokens, labels) * self.micro_batches


class Padded(OneProcess):
    """Later sequences have fewer labels, so a mean of the ranks' means is not the mean."""

    def loss(self, tokens, labels):
        first = self.dp_rank * len(labels)
        lengths = 10 - torch.arange(first, first + len(labels), device=self.device)
        is_padding = torch.arange(labels.shape[1], device=self.device) >= lengths[:, None]
        return cross_entropy(self.model(tokens), labels.masked_fill(is_padding, -100))


class PaddedMeanOfMeans(Ddp):
    expected = finds("gradient-loss-mean-of-means", "18 to 34", line="F.cross_entropy(")
    loss = Padded.loss


class AnotherRate(Fsdp):
    def make_optimizers(self):
        return [torch.optim.AdamW(self.model.parameters(), lr=2e-2)]


# A pair runs in one folder, in order.
PAIRS = [
    (OneProcess, Fsdp, passes()),
    (OneProcess, Tp, passes()),
    (OneProcess, DdpAccumulates, passes()),
    (Saves, Resumes, passes()),
    (Saves, ResumesWithoutMoments, finds("value-state", "exp_avg", "head.weight", "step 2")),
    (Saves, ResumesAtAnotherBatch, finds("gradient-runs", "step 2")),
    (OneProcess, LoadedTransposed, finds("value-weights", "blocks.1.attention.v.weight", "step 1")),
    (OneProcess, AccumulatesWithoutDividing, finds("gradient-runs", "2 times", "step 1")),
    (Padded, PaddedMeanOfMeans, finds("gradient-runs", "step 1")),
    (OneProcess, AnotherRate, finds("value-settings", "lr", "step 1")),
]
ONLY_IN_PAIRS = {Resumes, ResumesWithoutMoments, ResumesAtAnotherBatch}
