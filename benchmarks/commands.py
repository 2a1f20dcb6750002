"""Whole commands, from start to exit, beside the imports that none of them can avoid.

python benchmarks/commands.py [--turns N] [default] [others] [table]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

FLOOR = "import torch, flwr"
STUDY = "--over privacy.epsilon=0.25,0.5,1,2,4,8,16,32 --set repeats=20 --set rounds=1000"
PARTS = {
    "default": ("--help", "list", "plan", "plan --set clients.batch=16", "run"),
    "others": ("audit", f"sweep {STUDY}", "deploy containers --out project"),
    "table": (
        "init table.csv --target x0",
        "run table.toml --out table",
        "report table",
        "predict table table.csv",
    ),
}


def measure(arguments, folder):
    """Seconds, and the peak memory in GB."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=[*PARTS])
    parser.add_argument("--turns", type=int, default=3)
    asked = parser.parse_args()
    chosen = {FLOOR: ["-c", FLOOR]}
    chosen |= {c: ["-m", "fedgd", *c.split()] for part in asked.parts for c in PARTS[part]}
    rows, header = np.random.default_rng(0).random((10_000, 10)), "x0,x1,x2,x3,x4,x5,x6,x7,x8,x9"
    turns = []
    for _ in range(asked.turns):  # in turn, so that a slow spell of the machine falls on all alike
        with tempfile.TemporaryDirectory() as folder:
            np.savetxt(Path(folder, "table.csv"), rows, "%.4f", ",", header=header, comments="")
            turns.append({name: measure(arguments, folder) for name, arguments in chosen.items()})
    seconds = {name: statistics.median(turn[name][0] for turn in turns) for name in chosen}
    for name, median in seconds.items():
        print(f"{median:6.2f} s{median / seconds[FLOOR]:6.2f}x{turns[0][name][1]:6.2f} GB  {name}")


if __name__ == "__main__":
    main()
