"""https://github.com/deepspeedai/DeepSpeed/pull/7839

    torchrun --nproc-per-node 2 ds_zero0_stale_grads.py

Set DS_ACCELERATOR=cpu and LOCAL_SIZE=2. Faulty: deepspeed 0.18.5. Fixed: 0.18.6. Both on torch
2.8.0.
Mistake: in bfloat16 without ZeRO, gradients are never cleared between steps, and are divided by a
loss scale that was never applied.
Truth: against a one-process bfloat16 loop with float32 master weights, the weights are off by 44%
of their 6-step update in the faulty release, and by 1.9% in the fixed one. Both releases step AdamW
once on zero gradients at start-up, and so does that reference. Without that step the figures are
35% and 12%.
"""

import os

import deepspeed
import torch
from torch import nn

BATCH, MICRO = 16, 4
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, nothing is compiled
deepspeed.init_distributed("gloo")
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
inputs = torch.randn(6, BATCH, 16)
targets = inputs[..., :4].sin()
config = {
    "train_batch_size": BATCH,
    "train_micro_batch_size_per_gpu": MICRO,
    "gradient_clipping": 0.0,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 0},
}
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for xs, ys in zip(inputs, targets):
    for x, y in zip(xs.chunk(world)[rank].split(MICRO), ys.chunk(world)[rank].split(MICRO)):
        engine.backward(nn.functional.mse_loss(engine(x.bfloat16()).float(), y))
        engine.step()
torch.save(model.state_dict(), f"final{rank}.pt")
