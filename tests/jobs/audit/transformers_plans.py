"""Audits the tensor-parallel plan of every causal model in transformers, at tiny sizes.

Each plan is audited on two ranks, and compared with an audit of one process. Then the same two runs
are made without shardcheck, and their weights and gradients compared element by element: that
must agree with the verdict.
"""

import argparse
import collections
import functools
import os
import re
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import forked
import torch
import torch._dynamo  # Optimizers import it, which would take each rank seconds.
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY, MOST_PARAMETERS = 64, 30_000_000
LOADED = "the loaded "
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size n_embd max_window_layers",
    48: "intermediate_size ffn_hidden_size intermediate_size_mlp dense_intermediate_size"
    " prefix_dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank"
    " kv_lora_rank expert_ffn_hidden_size moe_shared_expert_intermediate_size index_head_dim",
    8: "head_dim v_head_dim global_head_dim linear_key_head_dim linear_value_head_dim"
    " hidden_size_per_layer_input swa_head_dim",
    4: "num_attention_heads n_head rotary_dim num_experts num_local_experts n_routed_experts"
    " moe_num_experts qk_rope_head_dim qk_nope_head_dim linear_num_value_heads zero_expert_num",
    2: "num_hidden_layers n_layer num_key_value_heads num_experts_per_tok moe_k moe_topk"
    " linear_num_key_heads index_n_heads",
    1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
UNSET = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")


def shrunk(config_class):
    """Its configuration with the sizes above, in place of those that it has."""
    default = config_class()
    known = default.to_dict()
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    own = {name: size for name, size in sizes.items() if isinstance(known.get(name), int)}
    # These have no default.
    own.update({it: sizes[it] for it in UNSET if it in known and known[it] is None})
    if "kv_lora_rank" in own:
        # Latent attention has as many keys as queries, and rotates only a part of each head.
        own["num_key_value_heads"] = own["num_attention_heads"]
        own.pop("head_dim", None)
    for name, value in known.items():
        if "dropout" in name or name.endswith(("pdrop", "jitter_noise")):
            own[name] = 0.0
        elif isinstance(value, list) and len(value) == known.get("num_hidden_layers"):
            # One layer of each of the first two kinds.
            own[name] = [value[0], next((it for it in value if it != value[0]), value[0])]
    if isinstance(known.get("text_config"), dict):
        own["text_config"] = shrunk(type(default.text_config)).to_dict()
    return config_class(**own)


def has_plan(config_class):
    classes = [config_class, config_class.sub_configs.get("text_config")]
    return any(getattr(each, "base_model_tp_plan", None) for each in classes)


def save(name, folder):
    config = shrunk(CONFIG_MAPPING[name]).get_text_config()
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # A weight of zeros or ones can hide a mistake.
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def train(folder, steps, gradients=None):
    options = {}
    if int(os.environ["WORLD_SIZE"]) > 1:
        rank, rendezvous = int(os.environ["RANK"]), os.environ["RENDEZVOUS"]
        dist.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
        options["distributed_config"] = DistributedConfig(tp_size=2)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    for step in range(steps):
        tokens = torch.randint(
            2, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(step)
        )
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        if gradients:
            trained = [
                (name, it.grad) for name, it in model.named_parameters() if it.grad is not None
            ]
            trained += [(f"{LOADED}{name}", it.detach()) for name, it in model.named_parameters()]
            whole = {
                name: it.full_tensor() if isinstance(it, DTensor) else it for name, it in trained
            }
            torch.save({"loss": loss.detach(), **whole}, f"{gradients}-{os.environ['RANK']}.pt")
            return
        optimizer.step()
        optimizer.zero_grad()


def plain_difference(folder):
    """Without shardcheck: the tensor that differs most from one process's, and the loss's error."""
    for ranks in 1, 2:
        run = functools.partial(train, folder / "model", 1, folder / f"plain{ranks}")
        if forked.launch(ranks, run, folder / "plain.log"):
            return None
    right = torch.load(folder / "plain1-0.pt")
    floor = 1e-4 * max(it.norm() for name, it in right.items() if not name.startswith(LOADED))
    errors = collections.Counter()
    for rank in 0, 1:
        sharded = torch.load(folder / f"plain2-{rank}.pt")
        for name, each in right.items():
            error = (sharded.get(name, 0 * each) - each).norm() / max(each.norm(), floor)
            errors[name] = max(errors[name], float(error))
    # Weights that were loaded wrongly explain all else.
    loaded = [it for it in errors.most_common() if it[0].startswith(LOADED) and it[1] > 0]
    return *(loaded or errors.most_common())[0], errors["loss"]


def last_error(log):
    errors = re.findall(r"^(?:\[rank\d\]: )?([\w.]*(?:Error|Exception)\b.*)", log.read_text(), re.M)
    return errors[-1][:150] if errors else "it failed"


def sweep(name, folder, arguments):
    """Gives the outcome and its details."""
    folder.mkdir(parents=True, exist_ok=True)
    if forked.launch(1, functools.partial(save, name, folder / "model"), folder / "log"):
        return "not built", last_error(folder / "log")
    plain = plain_difference(folder)
    if plain is None:
        return "does not run", last_error(folder / "plain.log")
    run = functools.partial(train, folder / "model", arguments.steps)
    flags, shardcheck = ["--steps", str(arguments.steps)], arguments.shardcheck
    alone, sharded = (forked.audit(shardcheck, flags, it, run, folder / str(it)) for it in (1, 2))
    compared = forked.compare(shardcheck, folder / "1", folder / "2")
    statuses = [status for status, _ in (alone, sharded, compared)]
    reports = [report for _, report in (alone, sharded, compared)]
    texts = [it["message"] for report in reports for it in report["findings"][:1]]
    texts += [it for report in reports for it in report["problems"][:1]]
    tensor, error, loss_error = plain
    texts.append(
        f"without shardcheck, {tensor} is off by {error:.1e}, the loss by {loss_error:.1e}"
    )
    details = "\n".join(texts).replace("\n", "\n    ")
    is_wrong = error > 1e-2
    # A twin takes the job's weights, so only the comparison sees that they were loaded wrongly.
    if statuses == [0, int(is_wrong and not tensor.startswith(LOADED)), int(is_wrong)]:
        return ("faulty", details) if is_wrong else ("right", texts[-1])
    is_honest = statuses[0] != 1 and all(it in (3, int(is_wrong)) for it in statuses[1:])
    return "unchecked" if is_honest else "MISJUDGED", f"{statuses} {details}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="types of model, such as llama")
    parser.add_argument("--shardcheck", required=True, type=os.path.abspath)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--out", help="a folder in which to keep the reports")
    arguments = parser.parse_args()
    names = [it for it in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if has_plan(CONFIG_MAPPING[it])]
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names or names:
            # The ranks then need not import it.
            getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name], None)
            outcome, details = sweep(name, Path(arguments.out or scratch, name), arguments)
            outcomes[outcome] += 1
            print(f"{outcome:12} {name:24} {details}", flush=True)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    print(f"transformers {transformers.__version__} on PyTorch {torch.__version__}: {counts}")
    return 1 if outcomes["MISJUDGED"] or not outcomes["right"] else 0


if __name__ == "__main__":
    sys.exit(main())
