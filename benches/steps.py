"""The training steps of the benchmarks as a PyTorch user would write them, and how they are timed.

As in `shardcheck bench`, a step ends when the device has finished it, and the figure is the median
after a warm-up.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional

MAX_WARM_UP_STEPS = 10


def median_ms(device: str, steps: int, step: Callable[[], object]) -> float:
    times_ms = []
    for _ in range(steps):
        start = time.perf_counter()
        step()
        if device == "cuda":
            torch.cuda.synchronize()
        times_ms.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times_ms[min(steps // 5, MAX_WARM_UP_STEPS) :])


def linear_step(
    mesh: DeviceMesh,
    *,
    layers: int,
    width: int,
    batch: int,
    loss: Callable[[Tensor], Tensor],
    param_dtype: torch.dtype | None = None,
    is_sharded: bool = True,
) -> Callable[[], None]:
    """`batch` is each rank's."""
    net = nn.Sequential(*(nn.Linear(width, width, device=mesh.device_type) for _ in range(layers)))
    policy = MixedPrecisionPolicy(param_dtype=param_dtype, reduce_dtype=torch.float32)
    for module in [*net, net] if is_sharded else []:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)
    inputs = torch.randn(batch, width, device=mesh.device_type)

    def step() -> None:
        loss(net(inputs)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class Block(nn.Module):
    def __init__(self, width: int, heads: int, gelu: str = "tanh") -> None:
        super().__init__()
        self.heads, self.gelu = heads, gelu
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.project(self.norm1(x)).unflatten(-1, (3, self.heads, -1))
        mixed = functional.scaled_dot_product_attention(
            *heads.permute(2, 0, 3, 1, 4), is_causal=True
        )
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate=self.gelu))


class LlamaBlock(nn.Module):
    """With one projection for queries, keys and values, and one for the gate and its input."""

    def __init__(self, width: int, heads: int, kv_heads: int, hidden: int, length: int) -> None:
        super().__init__()
        self.heads, size = [heads, kv_heads, kv_heads], width // heads
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.project = nn.Linear(width, sum(self.heads) * size, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.gate_and_up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        rates = 1e4 ** (-torch.arange(0, size, 2) / size)
        angles = torch.outer(torch.arange(length), rates).repeat(1, 2)
        self.cos, self.sin = angles.cos(), angles.sin()

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        heads = self.project(self.norm1(x)).unflatten(-1, (sum(self.heads), -1)).transpose(1, 2)
        query, key, value = heads.split(self.heads, 1)
        mixed = functional.scaled_dot_product_attention(
            self.rotate(query), self.rotate(key), value, is_causal=True, enable_gqa=True
        )
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.norm2(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


def unsharded_step(*, is_llama: bool, dtype: torch.dtype, is_compiled: bool) -> Callable[[], None]:
    """The step of transformer-f32.shard or llama.shard in one process, without FSDP.

    In bfloat16 the weights, their gradients and the optimizer stay float32, as ours do.
    """
    vocabulary, width, length = 4096, 256, 512
    blocks = [
        LlamaBlock(width, 4, 2, 704, length) if is_llama else Block(width, 4, gelu="none")
        for _ in range(4)
    ]
    norm = nn.RMSNorm(width, 1e-5) if is_llama else nn.LayerNorm(width)
    head = nn.Linear(width, vocabulary, bias=not is_llama)
    net = nn.Sequential(nn.Embedding(vocabulary, width), *blocks, norm, head)
    tokens, targets = torch.randint(vocabulary, (2, 2, length))
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)

    def loss() -> Tensor:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            return functional.cross_entropy(net(tokens).flatten(0, 1), targets.flatten())

    forward = torch.compile(loss, fullgraph=True) if is_compiled else loss

    def step() -> None:
        forward().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def gpt_step(
    mesh: DeviceMesh,
    *,
    vocabulary: int,
    heads: int,
    blocks: int,
    batch: int,
    length: int,
    param_dtype: torch.dtype | None,
) -> Callable[[], None]:
    """The step of transformer-f32.shard and of the transformer_step example."""
    width = 64 * heads
    with torch.device(mesh.device_type):
        net = nn.Sequential(
            nn.Embedding(vocabulary, width),
            *(Block(width, heads, gelu="none") for _ in range(blocks)),
            nn.LayerNorm(width),
            nn.Linear(width, vocabulary),
        )
        tokens, targets = torch.randint(vocabulary, (2, batch, length))
    policy = MixedPrecisionPolicy(param_dtype=param_dtype, reduce_dtype=torch.float32)
    for module in [*net, net]:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        functional.cross_entropy(net(tokens).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class DistilGpt2(nn.Module):
    """Its shapes, with GPT-2's initial weights. The values do not change the time of a step."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50257, 768), nn.Embedding(1024, 768)
        self.blocks = nn.Sequential(*(Block(768, 12) for _ in range(6)))
        self.norm = nn.LayerNorm(768)
        for table in self.tokens, self.positions:
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        embedded = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        return functional.linear(self.norm(self.blocks(embedded)), self.tokens.weight)


def distilgpt2_step(mesh: DeviceMesh, sentences: list[list[int]]) -> Callable[[], None]:
    """The step of the distilgpt2 example. `sentences` is the global batch."""
    net = DistilGpt2()
    for module in [*net.blocks, net]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)
    batch = torch.tensor(sentences).chunk(mesh.size())[mesh.get_rank()]

    def step() -> None:
        logits = net(batch[:, :-1])
        functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step
