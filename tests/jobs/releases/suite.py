"""Audits jobs that meet a fault in a real release of a library, and again with the fault fixed.

Each script's docstring has the public report, and the error that was measured without shardcheck.
The releases are installed into folders of their own, on top of a Python that has PyTorch.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).absolute().parent
DEEPSPEED = "hjson msgpack ninja psutil py-cpuinfo pydantic pydantic-core einops tqdm packaging"
VARIABLES = {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
# These need PyTorch, which pip would install once more.
WITHOUT_DEPENDENCIES = ("deepspeed", "accelerate", "trl", "lightning", "torchmetrics")


@dataclass
class Case:
    script: str
    torch: str
    # The start of the cause that the faulty form must get.
    cause: str
    # For the faulty form and for the fixed one.
    packages: tuple = ("", "")
    arguments: tuple = ("", "")
    ranks: int = 2
    flags: tuple = ()


def deepspeed(*versions):
    return tuple(f"deepspeed=={it} setuptools {DEEPSPEED}" for it in versions)


TRL = "transformers==4.48.1 accelerate==1.3.0 datasets==4.1.1 rich psutil"
LIGHTNING = "torchmetrics lightning-utilities pyyaml tqdm packaging"
CASES = [
    Case("ds_zero1_last_micro", "2_8", "gradient-differs", deepspeed("0.18.9", "0.19.0")),
    Case("ds_zero0_stale_grads", "2_8", "gradient-differs", deepspeed("0.18.5", "0.18.6")),
    Case(
        "ds_moe_clip",
        "2_16",
        "gradient-clipping",
        deepspeed("0.19.0", "0.20.4"),
        flags=("--no-twin",),
    ),
    Case(
        "hf_token_mean",
        "2_8",
        "gradient-loss-mean-of-means",
        (
            "transformers==4.45.2 accelerate==1.0.1 psutil",
            "transformers==4.56.1 accelerate==1.10.1 psutil",
        ),
    ),
    Case(
        "hf_expert_router",
        "2_16",
        "gradient-differs",
        tuple(f"transformers=={it} huggingface_hub==1.31.0" for it in ("5.17.0", "5.18.0")),
    ),
    Case(
        "trl_dpo_accumulation",
        "2_8",
        "gradient-loss-undivided",
        (f"trl==0.13.0 {TRL}", f"trl==0.14.0 {TRL}"),
    ),
    Case(
        "lightning_static_graph",
        "2_8",
        "gradient-not-averaged",
        (f"lightning==2.5.5 {LIGHTNING}", f"lightning==2.6.0 {LIGHTNING}"),
    ),
    Case(
        "pipeline_zero_bubble_ddp",
        "2_8",
        "gradient-not-averaged",
        arguments=("zero-bubble", "1f1b"),
        ranks=4,
        flags=("--no-twin",),
    ),
    Case("compile_budget_dropout", "2_10", "gradient-differs", arguments=("0", "1")),
]


def installed(python, packages, root):
    """The folders that have these packages."""
    bare = [it for it in packages if it.startswith(WITHOUT_DEPENDENCIES)]
    folders = []
    for flags, wanted in (["--no-deps"], bare), ([], [it for it in packages if it not in bare]):
        folder = root / hashlib.sha256(repr((python, wanted)).encode()).hexdigest()[:12]
        if wanted and not folder.exists():
            pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
            draft = folder.with_suffix(".draft")
            subprocess.run([*pip, "--upgrade", "--target", draft, *flags, *wanted], check=True)
            draft.rename(folder)
        folders += [str(folder)] if wanted else []
    return folders


def check(case, is_fixed, arguments):
    python = os.environ[f"TORCH_{case.torch}_PYTHON"]
    folders = installed(python, case.packages[is_fixed].split(), arguments.packages)
    job = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    job += ["--nproc-per-node", str(case.ranks), FOLDER / f"{case.script}.py"]
    variables = {**os.environ, **VARIABLES, "PYTHONPATH": os.pathsep.join(folders)}
    variables.update({"TORCHDYNAMO_DISABLE": "1"} if case.script == "ds_moe_clip" else {})
    audit = [arguments.shardcheck, "audit", "--json", *case.flags, "--"]
    with tempfile.TemporaryDirectory() as scratch:
        command = [*audit, *job, *case.arguments[is_fixed].split()]
        done = subprocess.run(command, cwd=scratch, env=variables, capture_output=True, text=True)
    report = json.loads(done.stdout)
    causes = [it["cause"] for it in report["findings"]]
    is_found = done.returncode == 1 and len(causes) == 1 and causes[0].startswith(case.cause)
    is_right = done.returncode == 0 if is_fixed else is_found
    form = "fixed" if is_fixed else "faulty"
    print(
        f"{'ok' if is_right else 'FAILED':6} {case.script:26} {form:6} {report['verdict']}", *causes
    )
    if not is_right:
        print(*report["problems"], *done.stderr.splitlines()[-15:], sep="\n")
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="scripts, without `.py`")
    parser.add_argument("--shardcheck", required=True, type=os.path.abspath)
    parser.add_argument("--packages", required=True, type=lambda it: Path(it).absolute())
    arguments = parser.parse_args()
    cases = [it for it in CASES if not arguments.names or it.script in arguments.names]
    outcomes = [check(case, is_fixed, arguments) for case in cases for is_fixed in (False, True)]
    print(f"{sum(outcomes)} of {len(outcomes)} as expected")
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
