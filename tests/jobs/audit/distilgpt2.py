"""Fine-tunes distilgpt2 under FSDP2 with someone else's trainer. Start it with torchrun."""

import argparse
import os
import tempfile

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

NAME = "distilbert/distilgpt2"
LENGTH = 32


def examples():
    """The text is this folder's own code."""
    folder = os.path.dirname(os.path.abspath(__file__))
    with open(os.path.join(folder, "job.py")) as file:
        tokens = AutoTokenizer.from_pretrained(NAME)(file.read(), verbose=False)["input_ids"]
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
    return [{"input_ids": row, "labels": row} for row in rows]


def with_trainer(model, arguments, folder):
    settings = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_steps=4,
        bf16=arguments.bf16,
        use_cpu=arguments.device == "cpu",
        fsdp=True,
        fsdp_config={"version": 2, "transformer_layer_cls_to_wrap": ["GPT2Block"]},
        accelerator_config={"use_configured_state": True},
        save_strategy="no",
        report_to="none",
    )
    Trainer(model, settings, train_dataset=examples()).train()


def with_accelerate(model, arguments, _):
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["GPT2Block"],
    )
    accelerator = Accelerator(
        cpu=arguments.device == "cpu",
        fsdp_plugin=plugin,
        gradient_accumulation_steps=2,
        mixed_precision="bf16" if arguments.bf16 else "no",
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    loader = torch.utils.data.DataLoader(examples())
    model, optimizer, loader = accelerator.prepare(model.train(), optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def require_fsdp(block, _):
    assert isinstance(block, FSDPModule), "the trainer has not sharded the model"


def main():
    trainers = {"trainer": with_trainer, "accelerate": with_accelerate}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=trainers)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--bf16", action="store_true")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        # Accelerate ignores FSDP on the CPU, though nothing in it needs a GPU.
        PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
    elif int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
        # NCCL lets ranks share a GPU only if it takes them for different machines.
        os.environ.update(
            NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK="0"
        )
    PartialState(cpu=arguments.device == "cpu")
    with tempfile.TemporaryDirectory() as folder:
        model = AutoModelForCausalLM.from_pretrained(NAME)
        model.transformer.h[0].register_forward_pre_hook(require_fsdp)
        trainers[arguments.trainer](model, arguments, folder)


if __name__ == "__main__":
    main()
