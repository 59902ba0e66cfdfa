"""Runs torchtitan's trainer on its debug model, as a pipeline on two ranks.

The mistakes:
  1F1B             the gradients are clipped by the norm of this stage alone
  Interleaved1F1B  an autograd.Function for SiLU has a wrong backward
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "audit"))

import common
import mistakes
import titan
import torch


def clip_stage(parameters, max_norm, **_):
    return torch.nn.utils.clip_grad_norm_(parameters, max_norm)  # planted


def feed_forward(self, x):
    return self.w2(mistakes.SiluFunction.apply(self.w1(x)) * self.w3(x))  # planted


def plant(schedule):
    # These modules read the device when they are imported.
    titan.use_the_cpu()
    from torchtitan.distributed import utils
    from torchtitan.models.common.feed_forward import FeedForward

    if schedule == "1F1B":
        utils.clip_grad_norm_ = clip_stage
    else:
        FeedForward.forward = feed_forward


def main():
    parser = common.parser(__doc__)
    parser.add_argument("schedule", choices=["1F1B", "Interleaved1F1B"])
    arguments = parser.parse_args()
    sys.argv[1:] = [
        *("--parallelism.pipeline_parallel_degree", "2"),
        *("--parallelism.pipeline_parallel_schedule", arguments.schedule),
        *("--training.mixed_precision_param", arguments.dtype),
        *("--training.steps", str(common.STEPS), "--debug.seed", "0"),
    ]
    if arguments.mistake:
        plant(arguments.schedule)
    titan.main()


if __name__ == "__main__":
    main()
