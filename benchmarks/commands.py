"""Whole commands, from start to exit, beside the imports that none of them can avoid.

python benchmarks/commands.py
"""

import statistics
import subprocess
import sys
import tempfile
import time

COMMANDS = {
    "import torch, flwr": ["-c", "import torch, flwr"],
    "fedgd --help": ["-m", "fedgd", "--help"],
    "fedgd list": ["-m", "fedgd", "list"],
    "fedgd plan": ["-m", "fedgd", "plan"],
    "fedgd plan, sampled": ["-m", "fedgd", "plan", "--set", "clients.batch=16"],
    "fedgd run": ["-m", "fedgd", "run"],
    "fedgd audit": ["-m", "fedgd", "audit"],
}


def main() -> None:
    seconds: dict[str, list[float]] = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(5):  # in turn, so that a slow spell of the machine falls on all alike
            for name, arguments in COMMANDS.items():
                start = time.perf_counter()
                subprocess.run(
                    [sys.executable, *arguments], cwd=folder, check=True, capture_output=True
                )
                seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name:22}{median:6.2f} s{median / medians['import torch, flwr']:6.2f}x")


if __name__ == "__main__":
    main()
