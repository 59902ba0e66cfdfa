"""https://github.com/huggingface/transformers/issues/48687

    torchrun --nproc-per-node 2 hf_expert_router.py

Faulty: transformers 5.17.0. Fixed: 5.18.0. Both on torch 2.16.0.
Mistake: under expert parallelism, batched_mm runs a local expert in place of each remote one. Its
output has weight zero, so the loss is right, but it reaches the router's gradient.
Truth: against one process, the weights are off by 12% of their 6-step update (the routers by 79%)
in the faulty release, and are equal in the fixed one.
"""

import torch
import torch.distributed as dist
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.distributed import DistributedConfig

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
batches = torch.randint(1, 64, (6, 4, 16))
config = Qwen3MoeConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    moe_intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    num_experts=4,
    num_experts_per_tok=2,
    norm_topk_prob=True,
    initializer_range=0.1,
    use_cache=False,
)
Qwen3MoeForCausalLM(config).save_pretrained("initial")  # only rank 0 writes
dist.barrier()
parallel = DistributedConfig(tp_size=world, enable_expert_parallel=True) if world > 1 else None
model = Qwen3MoeForCausalLM.from_pretrained(
    "initial",
    experts_implementation="batched_mm",
    distributed_config=parallel,
).train()
if world == 1:
    torch.save(model.state_dict(), "initial.pt")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for ids in batches:
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
weights = model.state_dict().items()
whole = {name: w.full_tensor() if hasattr(w, "full_tensor") else w for name, w in weights}
torch.save(whole, f"final{rank}.pt")
dist.destroy_process_group()
