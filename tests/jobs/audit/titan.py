"""Runs torchtitan's own trainer on its debug model, on the CPU. Start it with torchrun.

torchtitan expects a GPU, and a tokenizer and data from its repository, so this supplies stand-ins.
Its arguments go to torchtitan, such as `--parallelism.tensor_parallel_degree 2`.
"""

import functools
import json
import os
import sys
import tempfile
import types
from pathlib import Path

import tokenizers
import torch
from torch.distributed.fsdp import FSDPModule


@functools.cache
def use_the_cpu():
    from torchtitan.tools import utils

    module = types.ModuleType("cpu")
    vars(module).update(vars(torch.cpu))
    module.get_device_name = lambda *_: "cpu"
    module.get_device_properties = lambda *_: types.SimpleNamespace(total_memory=1 << 30)
    module.memory_stats = lambda *_: {}
    module.empty_cache = module.reset_peak_memory_stats = lambda: None
    utils.device_type, utils.device_module = "cpu", module
    torch.distributed.barrier = lambda barrier=torch.distributed.barrier, **_: barrier()

    # Gloo cannot scale while it reduces.
    def divide(module, factor, set_factor=FSDPModule.set_gradient_divide_factor):
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = divide

    from torchtitan.models import llama3
    from torchtitan.models.common.attention import ScaledDotProductAttention

    # Flex attention has no backward on the CPU.
    llama3.get_attention_config = lambda _: ScaledDotProductAttention.Config()


def write_assets(folder):
    """The text is this folder's own code."""
    texts = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
    (folder / "data").mkdir()
    (folder / "data/train.json").write_text("\n".join(json.dumps({"text": it}) for it in texts))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, 256, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def main():
    use_the_cpu()
    from torchtitan import train

    with tempfile.TemporaryDirectory() as folder:
        write_assets(Path(folder))
        os.environ["HF_DATASETS_CACHE"] = folder
        sys.argv[1:1] = [
            *("--module", "llama3", "--config", "llama3_debugmodel"),
            *("--hf_assets_path", folder, "--dump_folder", folder),
            *("--dataloader.dataset_path", f"{folder}/data", "--training.disable_cuda_graphs"),
            *("--training.seq_len", "32", "--training.local_batch_size", "2"),
        ]
        train.main()


if __name__ == "__main__":
    main()
