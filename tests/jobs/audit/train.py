"""Runs one of the jobs in this folder, alone or under torchrun. `suite.py` audits them all."""

import argparse

import data  # noqa: F401
import data_parallel  # noqa: F401
import derivatives  # noqa: F401
import habits  # noqa: F401
import later_steps  # noqa: F401
import local_tensors  # noqa: F401
import loops  # noqa: F401
import models  # noqa: F401
import rounding  # noqa: F401
import runs  # noqa: F401
import tensor_parallel  # noqa: F401
import weighting  # noqa: F401

from job import CASES

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES, metavar="CASE")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    CASES[arguments.case](arguments.device, arguments.dtype).run()
