"""https://github.com/huggingface/trl/pull/2615

    torchrun --nproc-per-node 2 trl_dpo_accumulation.py

Faulty: trl 0.13.0. Fixed: 0.14.0. Both with transformers 4.48.1 and accelerate 1.3.0, on torch
2.8.0.
Mistake: the Trainer expects the loss to be normalised over the whole step, but DPO returns a mean
per micro-batch, so the two micro-batches are summed.
Truth: against one process with one whole batch (MICRO=8), the weights are off by 102% of their
6-step update in the faulty release, and by 7e-7 in the fixed one.
"""

import copy
import os

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer

BATCH, MICRO = 8, int(os.environ.get("MICRO", "2"))
world = int(os.environ.get("WORLD_SIZE", "1"))
words = ["<pad>", "<eos>", *(f"w{i}" for i in range(62))]
backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")
torch.manual_seed(0)


def sentence(low, high):
    return " ".join(words[i] for i in torch.randint(low, high, (8,)))


pairs = [
    {"prompt": sentence(2, 64), "chosen": sentence(2, 44), "rejected": sentence(22, 64)}
    for _ in range(64)
]
config = LlamaConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    use_cache=False,
    pad_token_id=0,
    eos_token_id=1,
)
model = LlamaForCausalLM(config)
args = DPOConfig(
    "output",
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    report_to="none",
    save_strategy="no",
    disable_tqdm=True,
    max_steps=6,
    logging_steps=1,
    per_device_train_batch_size=MICRO,
    gradient_accumulation_steps=BATCH // (MICRO * world),
    optim="sgd",
    learning_rate=0.1,
    max_grad_norm=0.0,
    ddp_find_unused_parameters=False,
)
trainer = DPOTrainer(
    model=model,
    ref_model=copy.deepcopy(model),
    args=args,
    train_dataset=Dataset.from_list(pairs),
    processing_class=tokenizer,
)
if trainer.is_world_process_zero():
    torch.save(model.state_dict(), "initial.pt")
trainer.train()
torch.save(model.state_dict(), f"final{args.process_index}.pt")
