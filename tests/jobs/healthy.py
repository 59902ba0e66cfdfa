"""Jobs whose memory is bounded, though caches and buffers fill. Start one with torchrun."""

import argparse
import collections
import functools
import os
import random
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

JOBS = {}
VOCABULARY, LENGTH = 128, 16


def job(function):
    JOBS[function.__name__] = function
    return function


class Texts(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        tokens = torch.randint(
            VOCABULARY, (LENGTH,), generator=torch.Generator().manual_seed(index)
        )
        return {"input_ids": tokens, "labels": tokens}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, use_cache=False, **sizes)
    )


def mlp():
    layers = nn.Embedding(VOCABULARY, 32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, VOCABULARY)
    return nn.Sequential(*layers)


def sharded(model, parts):
    dist.init_process_group("gloo")
    for part in (*parts, model):
        fully_shard(part)
    return model


def replicated(model):
    dist.init_process_group("gloo")
    return DistributedDataParallel(model)


def train(model, batches, after_step=lambda loss: None, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, **options)
    for _, tokens in zip(range(STEPS), batches):
        output = model(tokens)
        logits = getattr(output, "logits", output)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(loss)


def batches(lengths=(LENGTH,)):
    draw = random.Random(0)
    while True:
        yield torch.randint(VOCABULARY, (2, draw.choice(lengths)))


@job
def fsdp():
    model, losses = llama(), []
    train(sharded(model, model.model.layers), batches(), lambda loss: losses.append(loss.item()))


@job
def ddp():
    train(replicated(mlp()), batches())


@job
def tensor_parallel():
    from torch.distributed.tensor import init_device_mesh, parallel

    mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
    plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    train(parallel.parallelize_module(mlp(), mesh, plan), batches(), foreach=False)


@job
def varying_lengths():
    model = mlp()
    train(sharded(model, model[1::2]), batches(range(8, 72)))


@job
def workers():
    loader = DataLoader(Texts(), batch_size=2, num_workers=2, multiprocessing_context="fork")
    train(replicated(mlp()), (batch["input_ids"] for batch in loader))


@job
def compiled():
    train(torch.compile(replicated(mlp())), batches())


@job
def recent_losses():
    recent = collections.deque(maxlen=200)
    train(replicated(mlp()), batches(), lambda loss: recent.append(loss.detach()))


@job
def evaluates_and_saves():
    model, steps = replicated(mlp()), iter(range(STEPS))
    with tempfile.TemporaryDirectory() as folder:

        @torch.no_grad()
        def now_and_then(_):
            if next(steps) % 20 == 19:
                dist.all_reduce(model(next(batches([64]))).mean())
                torch.save(model.state_dict(), f"{folder}/model.pt")

        train(model, batches(), now_and_then)


@job
def trainer():
    from transformers import Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        arguments = functools.partial(TrainingArguments, folder, use_cpu=True, ddp_backend="gloo")
        settings = arguments(
            max_steps=STEPS, per_device_train_batch_size=2, logging_steps=50, disable_tqdm=True
        )
        Trainer(llama(), settings, train_dataset=Texts()).train()


@job
def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), llama()
    parts = model, torch.optim.AdamW(model.parameters()), DataLoader(Texts(), batch_size=2)
    model, optimizer, loader = accelerator.prepare(*parts)
    for _, batch in zip(range(2 * STEPS), loader):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("steps", type=int)
    arguments = parser.parse_args()
    STEPS = arguments.steps
    torch.manual_seed(0)
    JOBS[arguments.job]()
    dist.destroy_process_group()
