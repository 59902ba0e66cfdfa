"""https://github.com/Lightning-AI/pytorch-lightning/issues/18086

    torchrun --nproc-per-node 2 lightning_static_graph.py

Faulty: lightning 2.5.5. Fixed: 2.6.0. Both on torch 2.8.0.
Mistake: with manual optimization and static_graph=True, DDP's first all-reduce is never started,
and the replicas train apart.
Truth: against one process, the weights are off by 33% of their 6-step update in the faulty release,
and the replicas are 66% apart. The fixed one is off by 2e-7, with equal replicas.
"""

import os

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH = 16


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.net = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        x, y = batch
        optimizer = self.optimizers()
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(self(x), y)
        self.manual_backward(loss)
        optimizer.step()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)


world = int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
model = Regressor()
inputs = torch.randn(6, BATCH, 16).flatten(0, 1)
data = TensorDataset(inputs, inputs[:, :4].sin())
sampler = torch.utils.data.DistributedSampler(data, world, int(os.environ["RANK"]), shuffle=False)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=world,
    strategy=DDPStrategy(static_graph=True),
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(model, DataLoader(data, batch_size=BATCH // world, sampler=sampler))
torch.save(model.net.state_dict(), f"final{trainer.global_rank}.pt")
