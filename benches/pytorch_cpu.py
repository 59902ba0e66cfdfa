"""Prints PyTorch's milliseconds for one row of ci/bench, with a process per rank over gloo."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from steps import distilgpt2_step, linear_step, median_ms, unsharded_step
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

REFERENCE = Path(__file__).parent.parent / "core/examples/distilgpt2/reference.json"
ADDS_PER_SAMPLE = 1000


def deep(mesh: DeviceMesh, *, is_sharded: bool = True) -> float:
    step = linear_step(mesh, layers=40, width=256, batch=4, loss=torch.sum, is_sharded=is_sharded)
    return median_ms("cpu", 50, step)


def wide(mesh: DeviceMesh) -> float:
    return median_ms("cpu", 25, linear_step(mesh, layers=8, width=1024, batch=256, loss=torch.mean))


def fastest(
    *, is_llama: bool = False, dtype: torch.dtype = torch.float32, threads: int = 1
) -> float:
    """The faster of eager and compiled PyTorch, without FSDP."""
    torch.set_num_threads(threads)
    eager, compiled = (
        median_ms(
            "cpu", 12, unsharded_step(is_llama=is_llama, dtype=dtype, is_compiled=is_compiled)
        )
        for is_compiled in (False, True)
    )
    print(f"eager {eager:.1f} ms, compiled {compiled:.1f} ms", file=sys.stderr)
    return min(eager, compiled)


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
    "transformer-f32": lambda _: fastest(),
    "transformer-bf16": lambda _: fastest(dtype=torch.bfloat16),
    "transformer-2": lambda _: fastest(threads=2),
    "llama": lambda _: fastest(is_llama=True),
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
