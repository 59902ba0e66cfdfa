"""What `shardcheck watch` costs a job: watch_cost.py SHARDCHECK STEPS

The job is a Llama of 27 million parameters under DDP on two ranks. It runs alone and watched at the
same time, each on half of the cores, so that a busy host slows both alike.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def train(steps: int) -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.distributed.init_process_group("gloo")
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=1024, num_hidden_layers=8, **sizes))
    model = torch.nn.parallel.DistributedDataParallel(llama)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    data = torch.utils.data.TensorDataset(torch.randint(1024, (2 * steps, 64)))
    sampler: torch.utils.data.Sampler[int] = torch.utils.data.DistributedSampler(data)
    for (tokens,) in torch.utils.data.DataLoader(data, sampler=sampler):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.distributed.destroy_process_group()


def timed(command: list[str], cores: list[int]) -> float:
    settings = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    pinned, start = ["taskset", "-c", ",".join(map(str, cores))], time.perf_counter()
    subprocess.run([*pinned, *command], env=settings, check=True)
    return time.perf_counter() - start


def main(shardcheck: str, steps: str) -> None:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    job = [sys.executable, *torchrun, "--nproc-per-node", "2", __file__, "--train", steps]
    cores = sorted(os.sched_getaffinity(0))
    half = len(cores) // 2
    with tempfile.TemporaryDirectory() as out, ThreadPoolExecutor(2) as pool:
        commands = job, [shardcheck, "watch", "--out", out, "--", *job]
        alone, watched = pool.map(timed, commands, (cores[:half], cores[half : 2 * half]))
        files = Path(out).glob("samples/*/*.jsonl")
        records = (json.loads(line) for file in files for line in file.read_text().splitlines())
        checks = max(each["replicas"]["seconds_so_far"] for each in records if "replicas" in each)
    print(f"{alone:.1f} s alone, {watched:.1f} s watched: {watched / alone:.3f} times")
    print(f"the checks of replicas took {checks:.1f} s of that, or {checks / watched:.2%}")


if __name__ == "__main__":
    if sys.argv[1] == "--train":
        train(int(sys.argv[2]))
    else:
        main(*sys.argv[1:])
