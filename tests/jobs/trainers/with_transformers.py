"""Trains a tiny Llama with the Trainer of transformers, or under transformers' own FSDP or TP.

The mistakes:
  trainer  compute_loss takes a mean within each micro-batch, and their numbers of labels differ
  fsdp     clipping by hand takes the norm of this rank's shards
  tp       a hook all-reduces the gradients of the norms' weights, which are already whole
"""

import tempfile

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig


class MeanOfMeansTrainer(Trainer):
    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:]
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels.flatten())  # planted
        return (loss, outputs) if return_outputs else loss


def pad(rows):
    tokens = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = tokens.masked_fill(tokens == 0, common.IGNORED)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def with_trainer(arguments, folder):
    lengths = [3, common.LENGTH, 4, 6, common.LENGTH - 1]
    rows = [
        {"input_ids": tokens[: lengths[index % len(lengths)]]}
        for index, tokens in enumerate(common.all_rows())
    ]
    settings = TrainingArguments(
        folder,
        max_steps=common.STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=common.ACCUMULATION,
        learning_rate=1e-3,
        bf16=arguments.dtype == "bfloat16",
        use_cpu=True,
        ddp_backend="gloo",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = MeanOfMeansTrainer if arguments.mistake else Trainer
    trainer(common.llama(), settings, data_collator=pad, train_dataset=rows).train()


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def clip_by_hand(parameters):
    grads = [local(it.grad) for it in parameters]
    norm = torch.stack([it.norm() for it in grads]).norm()  # planted
    for grad in grads:
        grad.mul_((common.MAX_NORM / norm).clamp(max=1))  # planted
    return norm


def with_fsdp(arguments, folder):
    config = DistributedConfig(
        fsdp_size=dist.get_world_size(), fsdp_mixed_precision=arguments.dtype == "bfloat16"
    )
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(common.STEPS):
        tokens = common.own_rows(step)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        if arguments.mistake:
            norm = clip_by_hand(model.parameters())  # planted
        else:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), common.MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        common.log(step, loss.item(), norm.item())


def sum_over_ranks(grad):  # planted
    grad = grad.clone()
    dist.all_reduce(local(grad))  # planted
    return grad


def with_tp(arguments, folder):
    config = DistributedConfig(tp_size=dist.get_world_size())
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, arguments.dtype), distributed_config=config
    ).train()
    if arguments.mistake:
        for layer in model.model.layers:
            layer.input_layernorm.weight.register_hook(sum_over_ranks)  # planted
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(common.STEPS):
        tokens = common.batch(step)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        common.log(step, loss.item())


def main():
    ways = {"trainer": with_trainer, "fsdp": with_fsdp, "tp": with_tp}
    parser = common.parser(__doc__)
    parser.add_argument("way", choices=ways)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.way != "trainer":
            # Once there is a process group, only rank 0 would save, and each has its own folder.
            common.llama().save_pretrained(folder)
            dist.init_process_group("gloo")
        ways[arguments.way](arguments, folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
