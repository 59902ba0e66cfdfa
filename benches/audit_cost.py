"""What `shardcheck audit` costs under FSDP2 on two ranks: audit_cost.py SHARDCHECK [MODEL...]

Each job runs alone and then audited. Its first step, which also builds things, is left out of the
time. The peak is the largest resident memory of a rank, and is also given without what the rank
held before it built the model: the interpreter and the libraries.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

STEPS = 3
# The shape of each model's batch on a rank.
MODELS = {"distilgpt2": (4, 128), "llama": (2, 256), "llama-checkpointed": (2, 256)}


def build(name: str) -> tuple[Any, Any]:
    """The model and its blocks. The Llama is on the meta device, so no rank holds all of it."""
    import torch
    from torch.distributed._composable import checkpoint
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    if name == "distilgpt2":
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        return model.train(), model.transformer.h
    config = LlamaConfig(
        vocab_size=4096,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=24,
        num_attention_heads=6,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    if name.endswith("checkpointed"):
        for block in model.model.layers:
            checkpoint(block)
    return model.train(), model.model.layers


def resident(field: str) -> int:
    with open("/proc/self/status") as file:
        return next(1024 * int(line.split()[1]) for line in file if line.startswith(field))


def train(folder: str, name: str) -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaForCausalLM  # noqa: F401

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    idle = resident("VmRSS")
    model, blocks = build(name)
    for module in (*blocks, model):
        fully_shard(module)
    if name != "distilgpt2":
        model.to_empty(device="cpu")
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
        for parameter in model.parameters():
            parameter.to_local().detach().normal_(float(parameter.ndim == 1), 0.02)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        tokens = torch.randint(model.config.vocab_size, MODELS[name])
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    figures = {"seconds": statistics.median(seconds[1:]), "peak": resident("VmHWM"), "idle": idle}
    with open(f"{folder}/{dist.get_rank()}.json", "w") as file:
        json.dump(figures, file)
    dist.destroy_process_group()


def measure(prefix: list[str], name: str) -> dict[str, Any]:
    """The figures of the slowest and of the largest rank."""
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    with tempfile.TemporaryDirectory() as folder:
        job = [sys.executable, *torchrun.split(), os.path.abspath(__file__), folder, name]
        subprocess.run([*prefix, *job], check=True, cwd=folder)
        ranks = []
        for rank in 0, 1:
            with open(f"{folder}/{rank}.json") as file:
                ranks.append(json.load(file))
    return {key: max(each[key] for each in ranks) for key in ranks[0]}


def main(shardcheck: str, names: list[str]) -> None:
    audit = [os.path.abspath(shardcheck), "audit", "--steps", str(STEPS), "--keep-running", "--"]
    for name in names or MODELS:
        plain, audited = measure([], name), measure(audit, name)
        seconds, peaks = ([each[key] for each in (plain, audited)] for key in ("seconds", "peak"))
        own = [each["peak"] - each["idle"] for each in (plain, audited)]
        print(
            f"{name}: a step takes {seconds[0]:.2f} s alone and {seconds[1]:.2f} s audited, "
            f"{seconds[1] / seconds[0]:.1f} times; a rank's peak is {peaks[0] >> 20} and "
            f"{peaks[1] >> 20} MiB, {peaks[1] / peaks[0]:.2f} times, or {own[1] / own[0]:.2f} "
            "times without the libraries",
            flush=True,
        )


if __name__ == "__main__":
    train(*sys.argv[1:]) if "RANK" in os.environ else main(sys.argv[1], sys.argv[2:])
