"""What the jobs of this folder share: their arguments, their data and a tiny Llama."""

import argparse

import torch
import torch.distributed as dist

STEPS, ACCUMULATION = 6, 2
VOCABULARY, HIDDEN, HEADS, LAYERS = 64, 32, 4, 2
ROWS, LENGTH = 8, 16
MAX_NORM = 1.0
IGNORED = -100


def parser(description, dtypes=("float32", "bfloat16")):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dtype", choices=dtypes, default="float32")
    parser.add_argument("--mistake", action="store_true", help="make the planted mistake")
    return parser


def batch(step):
    """All tokens of one optimizer step. They are the same on every rank."""
    generator = torch.Generator().manual_seed(step)
    return torch.randint(2, VOCABULARY, (ROWS, LENGTH), generator=generator)


def labels_of(tokens):
    """The next token at each position. The last position predicts the first token."""
    return tokens.roll(-1, dims=1)


def own_rows(step):
    """This rank's part of a step's batch, under data parallelism."""
    return batch(step).chunk(dist.get_world_size())[dist.get_rank()]


def all_rows():
    """The rows of all steps, for trainers that divide the data themselves."""
    return torch.cat([batch(step) for step in range(STEPS)])


def llama():
    """Its weights are large enough that the gradient's norm is over MAX_NORM, so clipping acts."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=2 * HIDDEN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS // 2,
        max_position_embeddings=4 * LENGTH,
        initializer_range=0.15,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
        use_cache=False,
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config)


def log(step, loss, norm=None):
    values = {"loss": loss, "norm": norm}
    texts = [f"{name} {float(it):.4f}" for name, it in values.items() if it is not None]
    # One write keeps the ranks' lines apart.
    print(f"rank {dist.get_rank()} step {step}: {', '.join(texts)}\n", end="")
