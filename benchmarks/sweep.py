"""A whole study against the default run, each as one command: python benchmarks/sweep.py"""

import statistics
import subprocess
import sys
import tempfile
import time

COMMANDS = {
    "default run": ["run"],
    "8 ε × 20 repeats × 1000 rounds": [
        "sweep", "--over", "privacy.epsilon=0.25,0.5,1,2,4,8,16,32",
        "--set", "repeats=20", "--set", "rounds=1000",
    ],
}  # fmt: skip


def seconds(arguments):
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        command = [sys.executable, "-m", "fedgd", *arguments, "--out", out]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started


if __name__ == "__main__":
    turns = [[seconds(arguments) for arguments in COMMANDS.values()] for _ in range(3)]
    run, sweep = map(statistics.median, zip(*turns, strict=True))
    for name, median in zip(COMMANDS, (run, sweep), strict=True):
        print(f"{name}: {median:.2f} s")
    print(f"ratio {sweep / run:.2f}; the target is at most 2")
