"""Trains a tiny GPT under Lightning's DDP strategy, with accumulation and clipping.

The mistake: the loss is averaged over the ranks in place, for the log. Autograd sees the division
and not the all-reduce, so the gradients are divided by the number of ranks twice.
"""

import common
import gpt
import lightning
import torch
import torch.distributed as dist


class LanguageModel(lightning.LightningModule):
    def __init__(self, mistake):
        super().__init__()
        self.net, self.mistake = gpt.Gpt(), mistake

    def training_step(self, tokens):
        loss = gpt.cross_entropy(self.net(tokens), common.labels_of(tokens))
        if self.mistake:
            dist.all_reduce(loss)  # planted
            loss = loss / self.trainer.world_size  # planted
        self.log("loss", loss, sync_dist=not self.mistake)
        return loss

    def on_before_optimizer_step(self, optimizer):
        norm = torch.nn.utils.get_total_norm([it.grad for it in self.parameters()])
        common.log(self.global_step, self.trainer.callback_metrics["loss"], norm)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main():
    arguments = common.parser(__doc__).parse_args()
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        precision="bf16-mixed" if arguments.dtype == "bfloat16" else "32-true",
        max_steps=common.STEPS,
        accumulate_grad_batches=common.ACCUMULATION,
        gradient_clip_val=common.MAX_NORM,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    loader = torch.utils.data.DataLoader(common.all_rows(), batch_size=2)
    trainer.fit(LanguageModel(arguments.mistake), loader)


if __name__ == "__main__":
    main()
