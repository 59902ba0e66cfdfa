"""Trains a tiny Llama with TRL's trainers, under DDP and with accumulation.

The mistakes:
  sft   the loss is divided by the number of micro-batches, although it is a share of the step's
  dpo   an autograd.Function for SiLU has a wrong backward
  grpo  a hook averages an activation's gradient over the ranks
"""

import os
import tempfile

# Nothing is downloaded, and TRL must not report its use.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import common
import mistakes
import tokenizers
import torch.distributed as dist
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import PreTrainedTokenizerFast

WORDS = ["<pad>", "<eos>", *(f"w{index}" for index in range(2, common.VOCABULARY))]


def tokenizer():
    words = tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>")


def text(tokens):
    return "".join(f" {WORDS[token]}" for token in tokens)


class DividingTrainer(trl.SFTTrainer):
    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        return loss / self.args.gradient_accumulation_steps  # planted


def sft(settings, mistake):
    rows = [{"text": text(row[: 4 + row[0] % 12])} for row in common.all_rows()]
    return (DividingTrainer if mistake else trl.SFTTrainer)(
        common.llama(),
        args=trl.SFTConfig(**settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer(),
        peft_config=LoraConfig(r=4, lora_dropout=0.05, task_type="CAUSAL_LM"),
    )


def dpo(settings, mistake):
    rows = [
        {
            "prompt": text(row[:4]),
            "chosen": text(row[4 : 6 + row[0] % 5]),
            "rejected": text(row[10:]),
        }
        for row in common.all_rows()
    ]
    model = common.llama()
    if mistake:
        mistakes.use_wrong_silu(model)
    return trl.DPOTrainer(
        model,
        ref_model=common.llama(),
        args=trl.DPOConfig(**settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer(),
    )


def high_tokens(completion_ids, **_):
    """A reward that differs between nearly any two completions, so advantages are not zero."""
    return [sum(tokens) / len(tokens) / common.VOCABULARY for tokens in completion_ids]


def grpo(settings, mistake):
    model = common.llama()
    if mistake:
        mistakes.average_activation_gradient(model.model.layers[-1].mlp)
    # No completion ends early, since the mistake needs activations of one shape on all ranks.
    lengths = {"max_completion_length": 6, "generation_kwargs": {"min_new_tokens": 6}}
    return trl.GRPOTrainer(
        model,
        reward_funcs=high_tokens,
        args=trl.GRPOConfig(**settings, **lengths, num_generations=4),
        train_dataset=Dataset.from_list([{"prompt": text(row[:4])} for row in common.all_rows()]),
        processing_class=tokenizer(),
    )


def main():
    methods = {"sft": sft, "dpo": dpo, "grpo": grpo}
    parser = common.parser(__doc__)
    parser.add_argument("method", choices=methods)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "max_steps": common.STEPS,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": common.ACCUMULATION,
            "learning_rate": 1e-3,
            "bf16": arguments.dtype == "bfloat16",
            "use_cpu": True,
            "ddp_backend": "gloo",
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        methods[arguments.method](settings, arguments.mistake).train()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
