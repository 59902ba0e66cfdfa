"""Audits the right and the wrong jobs of this folder, and checks each verdict."""

import argparse
import os
import re
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import forked
import torch
import torch._dynamo  # Optimizers import it, which would take each rank seconds.
import train  # noqa: F401
from runs import ONLY_IN_PAIRS, PAIRS

from job import CASES


def flaws(expected, status, report):
    findings = report["findings"]
    if status != expected.status:
        yield f"the exit status is {status}, not {expected.status}"
    elif findings and not findings[0]["cause"].startswith(expected.cause):
        yield f"the first cause is {findings[0]['cause']}, not {expected.cause}"
    elif len(findings) > 1:
        yield f"one mistake gives {len(findings)} findings"
    elif expected.line and not any(
        expected.line in it["text"] for it in findings[0].get("lines", [])
    ):
        yield f"it points to no line with {expected.line!r}"
    warnings = report.get("audit", {}).get("warnings", [])
    texts = {0: warnings, 1: [it["message"] for it in findings[:1]], 3: report["problems"]}
    text = "\n".join(texts[expected.status])
    yield from (f"it does not say {word!r}" for word in expected.words if word not in text)
    if status == 0 and warnings and not expected.words:
        yield "it warns"
    yield from (it for it in report["problems"] if re.match("the job on|rank .* probe", it))


class Suite:
    def __init__(self, arguments):
        self.arguments, self.failures, self.runs = arguments, 0, 0

    def function(self, case, dtype):
        return lambda: case(self.arguments.device, dtype).run()

    def audit(self, case, dtype, out, *flags):
        shardcheck, function = self.arguments.shardcheck, self.function(case, dtype)
        return forked.audit(shardcheck, [*case.flags, *flags], case.ranks(), function, out)

    def check(self, name, found, report, start, logs):
        found = list(found)
        self.runs += 1
        self.failures += bool(found)
        errors = report.get("audit", {}).get("gradients", [])
        shares = [it["error"] / it["tolerance"] for it in errors if it["tolerance"]]
        sizes = sorted(it["tolerance"] / it["norm"] for it in errors if it["norm"]) or [0]
        share = f"{max(shares):9.2f} of {sizes[len(sizes) // 2]:8.3%}" if shares else " " * 21
        causes = " ".join(it["cause"] for it in report["findings"][:1])
        verdict, seconds = "FAILED" if found else "ok", time.time() - start
        print(f"{verdict:6} {name:48} {seconds:5.1f} s {share} {report['verdict']} {causes}")
        if found or self.arguments.verbose:
            texts = [it["message"] for it in report["findings"]] + report["problems"]
            lines = [line for it in report["findings"] for line in it.get("lines", [])]
            texts += [f"{it['line']}: {it['text'].strip()} <- {it['label']}" for it in lines]
            texts += report.get("audit", {}).get("warnings", [])
            tails = [line for log in logs if found for line in log.read_text().splitlines()[-12:]]
            print("\n".join(found + texts + tails).replace("\n", "\n    ").join(["    ", ""]))

    def job(self, case, dtype):
        start, out = time.time(), Path(f"{case.__name__}-{dtype}")
        status, report = self.audit(case, dtype, out)
        said = "\n".join(report["audit"].get("epochs", []))
        lacking = [f"it does not say {it!r}, but {said!r}" for it in case.facts if it not in said]
        self.check(
            f"{case.__name__} {dtype}",
            [*flaws(case.expected, status, report), *lacking],
            report,
            start,
            [out / "log"],
        )

    def unchanged(self, case, dtype):
        """The job keeps running after the audit, so that it prints its weights."""
        start, out = time.time(), Path(f"{case.__name__}-{dtype}-unchanged")
        _, report = self.audit(case, dtype, out, "--keep-running")
        forked.launch(case.ranks(), self.function(case, dtype), out / "plain")
        logs = [out / "log", out / "plain"]
        audited, plain = (sorted(re.findall("weights of .*", it.read_text())) for it in logs)
        is_same = audited == plain and len(plain) == case.ranks()
        found = [] if is_same and report["programs"] > 0 else ["the audit changes its weights"]
        self.check(f"{case.__name__} {dtype} unchanged", found, report, start, logs)

    def pair(self, first, second, expected, dtype):
        start = time.time()
        outs = [Path(f"{case.__name__}-{dtype}") for case in (first, second)]
        statuses = [self.audit(case, dtype, out)[0] for case, out in zip((first, second), outs)]
        status, report = forked.compare(self.arguments.shardcheck, *outs)
        is_off = statuses != [case.expected.status for case in (first, second)]
        found = [
            *flaws(expected, status, report),
            *(["an audit has another status"] if is_off else []),
        ]
        name = f"{first.__name__}/{second.__name__} {dtype}"
        self.check(name, found, report, start, [out / "log" for out in outs])

    def run(self):
        def is_wanted(name):
            return not self.arguments.names or any(
                re.fullmatch(it, name) for it in self.arguments.names
            )

        for dtype in self.arguments.dtype or ["float32", "bfloat16"]:
            for name, case in CASES.items():
                if dtype not in case.dtypes or self.arguments.device not in case.devices:
                    continue
                if case in ONLY_IN_PAIRS or not is_wanted(name):
                    continue
                if not self.arguments.unchanged:
                    self.job(case, dtype)
                elif case.expected.status != 1:
                    self.unchanged(case, dtype)
            for first, second, expected in [] if self.arguments.unchanged else PAIRS:
                if is_wanted(f"{first.__name__}/{second.__name__}"):
                    self.pair(first, second, expected, dtype)
        right = self.runs - self.failures
        print(f"{right} of {self.runs} as expected, on PyTorch {torch.__version__}")
        return 1 if self.failures or not self.runs else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="patterns of jobs, or of pairs such as 'Saves/.*'")
    parser.add_argument("--shardcheck", required=True, type=os.path.abspath)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], action="append")
    parser.add_argument(
        "--unchanged", action="store_true", help="check that weights keep their bits"
    )
    parser.add_argument("--out", help="a folder in which to keep the reports")
    parser.add_argument("--verbose", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.makedirs(arguments.out or scratch, exist_ok=True)
        os.chdir(arguments.out or scratch)
        return Suite(arguments).run()


if __name__ == "__main__":
    sys.exit(main())
