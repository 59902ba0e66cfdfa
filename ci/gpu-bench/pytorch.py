"""Times the benchmarks of ci/gpu under PyTorch's FSDP2 on one rank, and prints one JSON object.

As in `shardcheck bench`, a step ends when the device has finished it, and the figure is the median
after ten steps of warm-up.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

WARM_UP_STEPS = 10


def median_ms(device: str, steps: int, step: Callable[[], object]) -> float:
    times_ms = []
    for _ in range(steps):
        start = time.perf_counter()
        step()
        if device == "cuda":
            torch.cuda.synchronize()
        times_ms.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times_ms[WARM_UP_STEPS:])


def training_step(
    mesh: DeviceMesh,
    *,
    layers: int,
    width: int,
    batch: int,
    param_dtype: torch.dtype | None,
    loss: Callable[[Tensor], Tensor],
) -> Callable[[], None]:
    net = nn.Sequential(*(nn.Linear(width, width, device=mesh.device_type) for _ in range(layers)))
    policy = MixedPrecisionPolicy(param_dtype=param_dtype, reduce_dtype=torch.float32)
    for module in [*net, net]:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)
    inputs = torch.randn(batch, width, device=mesh.device_type)

    def step() -> None:
        loss(net(inputs)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries this script without a GPU")
    parser.add_argument("--wide", type=int, default=2048, help="the wide step's width")
    arguments = parser.parse_args()
    device, wide = arguments.device, arguments.wide
    if device == "cuda":
        torch.cuda.set_device(0)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh(device, (1,))

    deep_step = training_step(mesh, layers=40, width=256, batch=4, param_dtype=None, loss=torch.sum)
    wide_step = training_step(
        mesh, layers=7, width=wide, batch=3072, param_dtype=torch.bfloat16, loss=torch.mean
    )
    source = torch.ones(64 << 20, device=device)
    target = torch.empty_like(source)
    copies = 20 if device == "cuda" else 1
    copies_ms = median_ms(device, 19, lambda: [target.copy_(source) for _ in range(copies)])
    figures = {
        "version": torch.__version__,
        "fsdp_adamw_ms": median_ms(device, 100, deep_step),
        "wide_bf16_ms": median_ms(device, 50, wide_step),
        "copy_gb_per_s": copies * 2 * source.nbytes / copies_ms / 1e6,
    }
    print(json.dumps(figures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
