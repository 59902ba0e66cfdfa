"""What `shardcheck watch` costs a job on one rank: watch_cost.py SHARDCHECK STEPS [ROUNDS]

The job is tests/jobs/fsdp.py. Whole commands are timed, alone and watched by turns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

JOB = os.path.join(os.path.dirname(os.path.abspath(__file__)), "../tests/jobs/fsdp.py")
RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def run(command: list[str]) -> tuple[float, int]:
    settings = {**os.environ, **RANK, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=settings, capture_output=True)
        return time.perf_counter() - start, done.returncode


def main(shardcheck: str, steps: str, rounds: str = "3") -> None:
    job = [sys.executable, JOB, "--untraced", "--steps", steps]
    watched = [os.path.abspath(shardcheck), "watch", "--", *job]
    pairs = [(run(job), run(watched)) for _ in range(int(rounds))]
    alone, under = (statistics.median(seconds for seconds, _ in side) for side in zip(*pairs))
    statuses = sorted({(plain[1], watched[1]) for plain, watched in pairs})
    print(f"{alone:.1f} s alone, {under:.1f} s watched: {under / alone:.2f} times; {statuses=}")


if __name__ == "__main__":
    main(*sys.argv[1:])
