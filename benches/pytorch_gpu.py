"""Times the benchmarks of ci/gpu under PyTorch's FSDP2 on one rank, and prints one JSON object."""

import argparse
import json

import torch
import torch.distributed as dist
from steps import gpt_step, linear_step, median_ms
from torch.distributed.device_mesh import init_device_mesh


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

    deep_step = linear_step(mesh, layers=40, width=256, batch=4, loss=torch.sum)
    wide_step = linear_step(
        mesh, layers=7, width=wide, batch=3072, param_dtype=torch.bfloat16, loss=torch.mean
    )
    blocks, length = (12, 1024) if device == "cuda" else (1, 2)
    gpt2_step = gpt_step(
        mesh,
        vocabulary=50257,
        heads=12,
        blocks=blocks,
        batch=4,
        length=length,
        param_dtype=torch.bfloat16,
    )
    source = torch.ones(64 << 20, device=device)
    target = torch.empty_like(source)
    copies = 20 if device == "cuda" else 1
    copies_ms = median_ms(device, 19, lambda: [target.copy_(source) for _ in range(copies)])
    figures = {
        "version": torch.__version__,
        "fsdp_adamw_ms": median_ms(device, 100, deep_step),
        "wide_bf16_ms": median_ms(device, 50, wide_step),
        "gpt2_bf16_ms": median_ms(device, 25, gpt2_step),
        "copy_gb_per_s": copies * 2 * source.nbytes / copies_ms / 1e6,
    }
    print(json.dumps(figures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
