"""Trains under DeepSpeed, with accumulation and clipping: a tiny Llama by ZeRO, or a pipeline.

The mistakes:
  zero1     the loss is divided by the number of micro-batches, which the engine does again
  zero2     a hook averages an activation's gradient over the ranks
  zero3     an autograd.Function that bounds the logits has a wrong backward
  pipeline  the loss is a mean within each micro-batch, and their numbers of labels differ

DeepSpeed accepts float16 only on a CPU for which oneDNN has float16 kernels.
"""

import os

os.environ.setdefault("DS_ACCELERATOR", "cpu")
os.environ.setdefault("LOCAL_SIZE", os.environ.get("WORLD_SIZE", "1"))

import common
import deepspeed
import gpt
import mistakes
import torch
import torch.nn.functional as F
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import nn

# The default buckets take gigabytes.
BUCKETS = {"reduce_bucket_size": 8192, "allgather_bucket_size": 8192}
# The number of labels in each row of a step, for the pipeline.
LABELS = [2, 4, 16, 14, 5, 7, 12, 16]


def configuration(dtype, **rest):
    return {
        "train_batch_size": common.ROWS,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": common.MAX_NORM,
        "bf16": {"enabled": dtype == "bfloat16"},
        # From the default scale, the first steps would overflow and be skipped.
        "fp16": {"enabled": dtype == "float16", "initial_scale_power": 8},
        **rest,
    }


def zero(stage, dtype, mistake):
    model = common.llama()
    if mistake and stage == 2:
        mistakes.average_activation_gradient(model.model.layers[-1].mlp)
    if mistake and stage == 3:
        mistakes.use_wrong_soft_cap(model)
    groups = [
        {"params": [it for it in model.parameters() if it.ndim > 1], "weight_decay": 0.1},
        {"params": [it for it in model.parameters() if it.ndim == 1], "weight_decay": 0.0},
    ]
    settings = {"stage": stage, **BUCKETS}
    if stage == 3:
        # By default, parameters as small as these would all stay gathered.
        settings["stage3_param_persistence_threshold"] = common.HIDDEN
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(groups if stage > 1 else model.parameters(), lr=1e-3),
        config=configuration(dtype, zero_optimization=settings),
    )
    for step in range(common.STEPS):
        for tokens in common.own_rows(step).split(engine.train_micro_batch_size_per_gpu()):
            loss = engine(input_ids=tokens, labels=tokens).loss
            if mistake and stage == 1:
                engine.backward(loss / engine.gradient_accumulation_steps())  # planted
            else:
                engine.backward(loss)
            engine.step()
        common.log(step, loss.item(), engine.get_global_grad_norm())


def padded_rows():
    """Each step has the same number of labels, which is spread unevenly over its micro-batches."""
    for index, tokens in enumerate(common.all_rows()):
        labels = common.labels_of(tokens[None])[0]
        labels[LABELS[index % common.ROWS] :] = common.IGNORED
        yield tokens, labels


def mean_over_step(logits, labels):
    """The engine averages over the micro-batches, so divide by their mean number of labels."""
    total = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
    return total / (sum(LABELS) * len(labels) / common.ROWS)


def mean_over_micro_batch(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())  # planted


def unembed(embedding, hidden):
    return F.linear(hidden, embedding.weight)


def pipeline(dtype, mistake, without_zero):
    layers = [
        TiedLayerSpec("words", gpt.Embedding, common.VOCABULARY),
        *(LayerSpec(gpt.Block) for _ in range(common.LAYERS)),
        LayerSpec(nn.LayerNorm, common.HIDDEN),
        TiedLayerSpec("words", gpt.Embedding, common.VOCABULARY, forward_fn=unembed),
    ]
    model = PipelineModule(
        layers,
        num_stages=2,
        loss_fn=mean_over_micro_batch if mistake else mean_over_step,
        partition_method="type:Block",
        seed_layers=True,
        seed_fn=torch.manual_seed,
    )
    # In float32 without ZeRO, DeepSpeed 0.20.4 clips by the norm of the first stage alone.
    stage = 1 if dtype == "float32" and not without_zero else 0
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-3),
        config=configuration(dtype, zero_optimization={"stage": stage, **BUCKETS}),
    )
    micro_batches = iter(torch.utils.data.DataLoader(list(padded_rows()), batch_size=2))
    for step in range(common.STEPS):
        loss = engine.train_batch(micro_batches)
        common.log(step, loss.item(), engine.get_global_grad_norm())


def main():
    parser = common.parser(__doc__, ["float32", "bfloat16", "float16"])
    parser.add_argument("way", choices=["zero1", "zero2", "zero3", "pipeline"])
    parser.add_argument("--without-zero", action="store_true", help="for the pipeline in float32")
    arguments = parser.parse_args()
    # DeepSpeed would spend minutes compiling its own collectives for shared memory.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    if arguments.way == "pipeline":
        pipeline(arguments.dtype, arguments.mistake, arguments.without_zero)
    else:
        zero(int(arguments.way[-1]), arguments.dtype, arguments.mistake)


if __name__ == "__main__":
    main()
