"""Prints PyTorch's milliseconds for one row of ci/bench, with a process per rank over gloo."""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from steps import distilgpt2_step, gpt_step, linear_step, median_ms
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

REFERENCE = Path(__file__).parent.parent / "core/examples/distilgpt2/reference.json"
ADDS_PER_SAMPLE = 1000


def deep(mesh: DeviceMesh, *, is_sharded: bool = True) -> float:
    step = linear_step(mesh, layers=40, width=256, batch=4, loss=torch.sum, is_sharded=is_sharded)
    return median_ms("cpu", 50, step)


def wide(mesh: DeviceMesh) -> float:
    return median_ms("cpu", 25, linear_step(mesh, layers=8, width=1024, batch=256, loss=torch.mean))


def transformer(mesh: DeviceMesh, param_dtype: torch.dtype | None) -> float:
    step = gpt_step(
        mesh, vocabulary=4096, heads=4, blocks=4, batch=2, length=512, param_dtype=param_dtype
    )
    return median_ms("cpu", 12, step)


def distilgpt2(mesh: DeviceMesh) -> float:
    sentences = json.loads(REFERENCE.read_text())["token_ids"]
    return median_ms("cpu", 5, distilgpt2_step(mesh, sentences))


def add(mesh: DeviceMesh) -> float:
    a, b = (distribute_tensor(torch.randn(8, 8), mesh, [Shard(0)]) for _ in range(2))

    def sample() -> None:
        for _ in range(ADDS_PER_SAMPLE):
            torch.add(a, b)

    return median_ms("cpu", 50, sample) / ADDS_PER_SAMPLE


WORK: dict[str, Callable[[DeviceMesh], float]] = {
    "deep": deep,
    "deep-unsharded": lambda mesh: deep(mesh, is_sharded=False),
    "wide": wide,
    "transformer-f32": lambda mesh: transformer(mesh, None),
    "transformer-bf16": lambda mesh: transformer(mesh, torch.bfloat16),
    "distilgpt2": distilgpt2,
    "add": add,
}


def run_rank(rank: int, ranks: int, work: str, folder: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dist.FileStore(f"{folder}/store", ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    time_ms = WORK[work](init_device_mesh("cpu", (ranks,)))
    if rank == 0:
        print(time_ms)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORK)
    parser.add_argument("--ranks", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        each = (arguments.ranks, arguments.work, folder)
        torch.multiprocessing.start_processes(run_rank, each, arguments.ranks, start_method="fork")


if __name__ == "__main__":
    main()
