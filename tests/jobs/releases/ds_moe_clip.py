"""https://github.com/deepspeedai/DeepSpeed/pull/8478

    torchrun --nproc-per-node 2 ds_moe_clip.py

Set DS_ACCELERATOR=cpu, LOCAL_SIZE=2 and TORCHDYNAMO_DISABLE=1. Faulty: deepspeed 0.19.0. Fixed:
0.20.4. Both on torch 2.16.0.
Mistake: float32 clipping takes the mean of the ranks' norms, although each rank holds different
experts.
Truth: against one process with all four experts, the weights are off by 28% of their 6-step update
in the faulty release, and by 8e-7 in the fixed one.
"""

import os

import deepspeed
import torch
from deepspeed.moe.layer import MoE
from torch import nn

BATCH, EXPERTS = 32, 4
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, nothing is compiled
deepspeed.init_distributed("gloo")
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(16, 16)
        expert = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))
        # Each expert has room for every token, so none is dropped.
        self.moe = MoE(
            16,
            expert,
            num_experts=EXPERTS,
            ep_size=world,
            capacity_factor=EXPERTS,
            use_rts=False,
        )

    def forward(self, x):
        return self.moe(self.embed(x))[0]


torch.manual_seed(0)
inputs = torch.randn(6, BATCH, 16)
model = Mixture()
if world == 1:
    torch.save(model.state_dict(), "initial.pt")
config = {"train_batch_size": BATCH, "gradient_clipping": 0.02}
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for batch in inputs:
    x = batch.chunk(world)[rank]
    engine.backward(nn.functional.mse_loss(engine(x), x.sin()))
    engine.step()
torch.save(model.state_dict(), f"final{rank}.pt")
