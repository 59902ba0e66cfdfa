"""Trains a tiny Llama under PyTorch's own wrappers, with accumulation and clipping.

The mistakes:
  ddp         a communication hook sums the gradients, and does not average them
  fsdp1       the gradients are clipped by the norm of this rank's shards
  fsdp1-orig  the loss is not divided by the number of micro-batches
  fsdp2       an autograd.Function for SiLU has a wrong backward
"""

import contextlib
import functools

import common
import mistakes
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from transformers.models.llama.modeling_llama import LlamaDecoderLayer


def sum_bucket(state, bucket):  # planted
    work = dist.all_reduce(bucket.buffer(), async_op=True)  # planted
    return work.get_future().then(lambda future: future.value()[0])


def ddp(model, dtype, mistake):
    model = nn.parallel.DistributedDataParallel(model)
    if mistake:
        model.register_comm_hook(None, sum_bucket)  # planted
    return model


def fsdp1(model, dtype, mistake, use_orig_params=False):
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=functools.partial(
            transformer_auto_wrap_policy, transformer_layer_cls={LlamaDecoderLayer}
        ),
        mixed_precision=fsdp.MixedPrecision(dtype, dtype) if dtype != torch.float32 else None,
        use_orig_params=use_orig_params,
        device_id=torch.device("cpu"),
    )


def fsdp2(model, dtype, mistake):
    if mistake:
        mistakes.use_wrong_silu(model)
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    policy = fsdp.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for module in *model.model.layers, model:
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


WRAPPERS = {
    "ddp": ddp,
    "fsdp1": fsdp1,
    "fsdp1-orig": functools.partial(fsdp1, use_orig_params=True),
    "fsdp2": fsdp2,
}


def main():
    parser = common.parser(__doc__)
    parser.add_argument("wrapper", choices=WRAPPERS)
    arguments = parser.parse_args()
    wrapper, mistake, dtype = arguments.wrapper, arguments.mistake, getattr(torch, arguments.dtype)
    dist.init_process_group("gloo")
    model = WRAPPERS[wrapper](common.llama(), dtype, mistake)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    is_ddp = wrapper == "ddp"
    for step in range(common.STEPS):
        for index, tokens in enumerate(common.own_rows(step).chunk(common.ACCUMULATION), 1):
            syncs = not is_ddp or index == common.ACCUMULATION
            with contextlib.nullcontext() if syncs else model.no_sync():
                with torch.autocast("cpu", enabled=is_ddp and dtype == torch.bfloat16):
                    loss = model(input_ids=tokens, labels=tokens).loss
                if mistake and wrapper == "fsdp1-orig":
                    loss.backward()  # planted
                else:
                    (loss / common.ACCUMULATION).backward()
        if mistake and wrapper == "fsdp1":
            norm = nn.utils.clip_grad_norm_(model.parameters(), common.MAX_NORM)  # planted
        elif wrapper.startswith("fsdp1"):
            norm = model.clip_grad_norm_(common.MAX_NORM)
        else:
            norm = nn.utils.clip_grad_norm_(model.parameters(), common.MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        common.log(step, loss.item(), norm.item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
