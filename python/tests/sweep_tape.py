"""Compares the tape's gradients with autograd's, on the samples of PyTorch's op database.

ci/audit ops [OP...]
"""

import collections
import itertools
import os
import sys
import warnings

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# The probe reads these when it is imported.
os.environ.update(SHARDCHECK_FOLDER="", SHARDCHECK_ID="", SHARDCHECK_SAVE_TIMEOUT="1")

import torch

from _shardcheck.job.audit.tape import memory, schemas
from _shardcheck.job.audit.tape.mode import Tape
from _shardcheck.job.audit.tape.reverse import Sink
from _shardcheck.ops import database

SAMPLES = 6
# Their results depend on uninitialized memory.
SKIPPED = ("empty", "as_strided", "resize")


def outcome(op, sample):
    """Each operand is computed from a leaf, so that the op reads activations."""
    leaves, found, tape = [], {}, Tape()

    def operand(value):
        if not (torch.is_tensor(value) and value.requires_grad and value.layout is torch.strided):
            return value
        with tape.observing():
            leaves.append(value.detach().clone().requires_grad_())
        return leaves[-1] * 1

    tape.start()
    try:
        first, rest, keywords = schemas.mapped([sample.input, sample.args, sample.kwargs], operand)
        results = [t for t in schemas.tensors_in(op(first, *rest, **keywords)) if t.requires_grad]
        results = [t.abs() if t.is_complex() else t for t in results if t.layout is torch.strided]
        if not results:
            return "no gradient"
        loss = sum((each * torch.randn_like(each)).sum() for each in results)
        with tape.observing():
            roots, sinks = tape.roots([loss], [None], 0), {}
            for view, leaf in zip(map(memory.view_of, leaves), leaves):
                receive = lambda adjoint, _, leaf=leaf: found.update({leaf: adjoint.precise})  # noqa: E731
                sinks[view.buffer.storage] = [Sink(view, receive)]
        loss.backward()
        with tape.observing():
            tape.reverse(roots, sinks, keeps=False)
    except Exception:
        return "does not run"
    finally:
        tape.stop()
    if tape.failure or tape.notes.gap:
        return f"unchecked: {tape.failure or tape.notes.gap}"
    for leaf in leaves:
        ours, theirs = (
            torch.zeros_like(leaf) if t is None else t for t in (found.get(leaf), leaf.grad)
        )
        if theirs.isfinite().all() and not (ours - theirs).norm() <= 1e-4 * theirs.norm() + 1e-5:
            return f"unchecked: {tape.notes.doubt}" if tape.notes.doubt else "WRONG"
    return "right"


def main(names):
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for op in database.entries().values():
        is_wanted = op.name in names if names else not any(each in op.name for each in SKIPPED)
        if not (is_wanted and op.supports_autograd and torch.float32 in op.supported_dtypes("cpu")):
            continue
        torch.manual_seed(0)
        samples = list(itertools.islice(op.sample_inputs("cpu", torch.float32, True), 10 * SAMPLES))
        outcomes = [outcome(op, each) for each in samples[:: max(1, len(samples) // SAMPLES)]]
        counts.update(each.partition(":")[0] for each in outcomes)
        for each in sorted(set(outcomes) - {"right", "no gradient", "does not run"}):
            print(f"{op.name} {op.variant_test_name}: {each}", flush=True)
    print(dict(counts))
    return 1 if counts["WRONG"] or not counts["right"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
