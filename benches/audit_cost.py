"""What `shardcheck audit` costs distilgpt2 under FSDP2 on two ranks: audit_cost.py SHARDCHECK

The job runs alone and then audited. Its first step, which also builds things, is left out.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

STEPS, BATCH, LENGTH = 4, 4, 128


def train(folder: str) -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    for module in (*model.transformer.h, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    seconds = []
    for _ in range(STEPS):
        start, tokens = time.perf_counter(), torch.randint(50_000, (BATCH, LENGTH))
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    figures = {
        "seconds": statistics.median(seconds[1:]),
        "peak": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        "parameters": 4 * sum(each.numel() for each in model.parameters()),
    }
    with open(f"{folder}/{dist.get_rank()}.json", "w") as file:
        json.dump(figures, file)
    dist.destroy_process_group()


def measure(prefix: list[str]) -> tuple[float, int, int]:
    """The slower rank's step, both ranks' peak memory together, and the parameters' bytes."""
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    with tempfile.TemporaryDirectory() as folder:
        job = [sys.executable, *torchrun.split(), os.path.abspath(__file__), folder]
        subprocess.run([*prefix, *job], check=True, cwd=folder)
        ranks = []
        for rank in 0, 1:
            with open(f"{folder}/{rank}.json") as file:
                ranks.append(json.load(file))
    peak = sum(each["peak"] for each in ranks)
    return max(each["seconds"] for each in ranks), peak, ranks[0]["parameters"]


def main(shardcheck: str) -> None:
    plain_s, plain_peak, parameters = measure([])
    # With more steps than the job has, it lives to write its figures.
    audited_s, peak, _ = measure([os.path.abspath(shardcheck), "audit", "--steps", "9", "--"])
    print(
        f"a step: {plain_s:.2f} s alone, {audited_s:.2f} s audited: {audited_s / plain_s:.1f} times"
    )
    extra = peak - plain_peak
    print(f"extra memory: {extra / 2**20:.0f} MiB, {extra / parameters:.1f} times the parameters")


if __name__ == "__main__":
    train(sys.argv[1]) if "RANK" in os.environ else main(sys.argv[1])
