"""Records the audits in this folder, which `tests/suite/audit_records.rs` judges without Python.

    python tests/data/audit-judges/record.py PATH/TO/shardcheck

The jobs are those of `tests/jobs/audit`, with a model of four parameters to keep the records small.
"""

import json
import os
import shutil
import socket
import sys
import tempfile
from collections import OrderedDict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parents[2] / "jobs/audit"))
os.environ.setdefault("OMP_NUM_THREADS", "1")

import data_parallel
import forked
import local_tensors
import loops
import runs
import tensor_parallel
import torch
import torch._dynamo  # Optimizers import it, which would take each rank seconds.
import weighting
from net import VOCABULARY
from torch import nn
from torch.distributed.tensor import Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

HERE = Path(__file__).absolute().parent


class Small:
    """Replaces a job's model, and replaces AdamW with an optimizer that has no state."""

    learning_rate = 0.5

    def build(self):
        layers = OrderedDict(
            embed=nn.Embedding(VOCABULARY, 6),
            up=nn.Linear(6, 8, bias=False),
            activation=nn.PReLU(),
            head=nn.Linear(8, VOCABULARY, bias=False),
        )
        model = nn.Sequential(layers)
        model.blocks = []
        return model

    def make_optimizers(self):
        return [torch.optim.SGD(self.model.parameters(), self.learning_rate, foreach=False)]


class TpUnreduced(tensor_parallel.Tp):
    """The activation's weight sees only this rank's columns, so it needs an all-reduce."""

    head_output = None

    def root_plan(self):
        return {"up": ColwiseParallel(), "head": RowwiseParallel(output_layouts=self.head_output)}

    def parallelize(self, model):
        return parallelize_module(model, self.mesh["tp"], self.root_plan())


class Tp(TpUnreduced):
    def after_backward(self):
        self.reduce_gradients("activation")


class TpOutputLeftPartial(Tp):
    head_output = Partial()


class LossDoubled(data_parallel.OneProcess):
    def loss(self, tokens, labels):
        return 2 * super().loss(tokens, labels)


class ActivationScaled(data_parallel.Ddp):
    def parallelize(self, model):
        def scale(_, __, x):
            x.register_hook(lambda gradient: 1.1 * gradient)

        model.activation.register_forward_hook(scale)
        return super().parallelize(model)


class WithoutTwin(data_parallel.Job):
    mesh_shape = (("tp", 2),)

    def parallelize(self, model):
        model.activation.forward = lambda x: local_tensors.Reduce.apply(x.tanh(), True, True) / 2
        model.activation.weight.requires_grad_(False)
        return model


def normalized_by_shard(job):
    return [loops.Normalized(job.model.parameters(), loops.UpdateNormalizedByShard.length)]


# Each folder's job, its steps, and the attributes that it overrides.
JOBS = {
    "one-process": (data_parallel.OneProcess, 2, {}),
    "other-learning-rate": (data_parallel.OneProcess, 1, {"learning_rate": 0.25}),
    "loss-doubled": (LossDoubled, 1, {}),
    "never-cleared": (data_parallel.NeverCleared, 2, {}),
    "cleared-before-step": (data_parallel.ClearedBeforeStep, 1, {}),
    "fsdp": (data_parallel.Fsdp, 2, {}),
    "ddp-bypassed": (data_parallel.DdpBypassed, 1, {}),
    "ddp-hook-sums": (data_parallel.DdpHookSums, 1, {}),
    "scheduled-on-rank-zero": (data_parallel.FsdpScheduledOnRankZero, 2, {}),
    "tp": (Tp, 1, {}),
    "tp-unreduced": (TpUnreduced, 1, {}),
    "tp-output-left-partial": (TpOutputLeftPartial, 1, {}),
    "clipped": (loops.Clipped, 1, {}),
    "clipped-by-local-norm": (loops.ClippedByLocalNorm, 1, {}),
    "clipped-by-hand": (loops.ClippedByHand, 1, {}),
    "clipped-without-a-shard": (weighting.ClippedByHandWithOneShardLeftOut, 1, {}),
    "activation-scaled": (ActivationScaled, 1, {}),
    "without-twin": (WithoutTwin, 1, {}),
    "mean-of-means": (runs.PaddedMeanOfMeans, 1, {}),
    "undivided": (runs.AccumulatesWithoutDividing, 1, {}),
    "divided-twice": (weighting.DividedTwice, 1, {}),
    "halved": (weighting.HalvedByTheUser, 1, {}),
    "update-by-shard": (data_parallel.Fsdp, 1, {"make_optimizers": normalized_by_shard}),
}


def store(machine, target):
    """Copies the records without the host's name, and without paths of the machine."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    host = socket.gethostname()
    job = json.loads((machine / "job.json").read_text())
    run, lengths = job["run"], {}
    for journal in machine.glob("*.jsonl"):
        records = [json.loads(line) for line in journal.read_text().splitlines()]
        text = "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records)
        text = text.replace(f"{HERE.parents[2]}/", "")
        name = journal.name.replace(host, "node")
        lengths[name] = (target / name).write_text(text)
    job.update(command="python train.py", host="node")
    run.update(host="node", id=run["id"].replace(host, "node"), journal_bytes=lengths)
    for key in ("shared_ids", "reported_ids"):
        run[key] = [run_id.replace(host, "node") for run_id in run[key]]
    (target / "job.json").write_text(json.dumps(job) + "\n")


def record(shardcheck, name, base, steps, overrides):
    job = type(base.__name__, (Small, base), overrides)
    flags = ["--steps", str(steps)]
    with tempfile.TemporaryDirectory() as out:
        _, report = forked.audit(
            shardcheck, flags, job.ranks(), lambda: job("cpu", "float32").run(), out
        )
        [machine] = Path(out, "audit").iterdir()
        store(machine, HERE / name / "audit/node")
    causes = [finding["cause"] for finding in report["findings"]]
    print(name, report["verdict"], *causes, *report["problems"])


if __name__ == "__main__":
    for name, description in JOBS.items():
        record(sys.argv[1], name, *description)
