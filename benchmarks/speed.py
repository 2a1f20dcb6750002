"""W1-W5 through fedgd's public API, beside the peers, and what scale, skew and the observer cost.

    python benchmarks/speed.py [PART ...] [--peers FOLDER] [--pfl PYTHON] [--device cuda]

The parts are W1 to W5, accuracy, observer, skew and population. FOLDER holds the peers' scripts:
torch_loop.py, opacus_peer.py, pfl_peer.py and limit.py, each of which takes a workload's name and
prints one line of JSON. PYTHON is an interpreter with pfl, which cannot share fedgd's environment.
With a device, the loop and Opacus are given --device too, and pfl and the limit are left out.
W1-W4 need Debian's dataset-fashion-mnist. The methods take turns, each in a process of its own, and
each figure is the best of the turns, in milliseconds a round. Use an idle machine.
"""

import argparse
import json
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
WORKLOADS = ("W1", "W2", "W3", "W4", "W5")
NOISE_LEVELS = [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0]


def standardised_table():
    """W5's rows as the peers code them, so that accuracies compare."""
    from sklearn.datasets import load_breast_cancer

    x, y = load_breast_cancer(return_X_y=True)
    source = ((x - x.mean(0)) / x.std(0), y)
    return {"data.source": source, "data.scale": "none", "data.categories": {"y": [0, 1]}}


def dealt(sizes):
    """Random images, in clients of these sizes who all take part."""
    rng = np.random.default_rng(0)
    source = [(rng.random((n, 1, 28, 28), np.float32), rng.integers(10, size=n)) for n in sizes]
    data = {"source": source, "test_fraction": 0.0, "categories": {"y": list(range(10))}}
    return {"data": data, "clients.count": None, "clients.per_round": None}


def population(clients):
    rng = np.random.default_rng(0)
    source = (rng.uniform(-1, 1, (10 * clients, 30)), rng.integers(2, size=10 * clients))
    return {
        "data": {"source": source, "test_fraction": 0.0},
        "clients": {"count": clients, "per_round": 1000},
        "privacy": None,
        "noise.scale": 0.1,
        "repeats": 1,
        "rounds": 500,
    }


def skewed_sizes():
    """200 clients of 1 to 5,000 rows, by a power law, with 60 rows on average."""
    sizes = np.maximum(1, 5000 / np.arange(1, 201) ** 1.53).astype(int)
    sizes[1:101] += (12_000 - sizes.sum()) // 100
    return sizes


VARIANTS = {
    "": dict,
    "unclipped": lambda: {"privacy": None, "noise.scale": 0.02},
    "observed": lambda: {"observe_every": None, "rounds": 100},
    "unobserved": lambda: {"rounds": 100},
    "dense": lambda: dealt([6000] * 10),
    "equal": lambda: dealt([60] * 200) | {"rounds": 15},
    "skewed": lambda: dealt(skewed_sizes()) | {"rounds": 15},
    "10000": lambda: population(10_000),
    "100000": lambda: population(100_000),
}


def measure(workload, variant, device):
    """Runs in its own process, and prints what a peer's script would."""
    import fedgd

    scenario, changes = HERE / f"{workload}.toml", VARIANTS[variant]() | {"device": device}
    result = fedgd.run(scenario, changes)
    seconds, accuracy = (
        result.summary["seconds_per_round"],
        result.summary["final"]["test_accuracy"],
    )
    if "observed" in variant:  # The mean, in which every look counts.
        seconds = float(result.history["seconds"].iloc[3:].mean())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )
    if (workload, variant) == ("W5", ""):
        over = {"privacy.noise_multiplier": NOISE_LEVELS}
        changes |= standardised_table() | {"repeats": 20}
        accuracy = fedgd.sweep(scenario, over, changes)["train_accuracy"].mean()
    print(json.dumps({"seconds_per_round": seconds, "test_accuracy": accuracy, "peak_gb": peak}))


def accuracies(seeds=10):
    """A peer's figure is one run, so this gives the spread that one run has."""
    import fedgd

    for workload in WORKLOADS[:4]:
        runs = (
            fedgd.run(HERE / f"{workload}.toml", {"seed": seed, "data.seed": seed})
            for seed in range(seeds)
        )
        found = [run.summary["final"]["test_accuracy"] for run in runs]
        print(f"{workload}: mean {np.mean(found):.3f}, from {min(found):.3f} to {max(found):.3f}")


def peers(workload, options):
    if options.peers is None:
        return {}

    elsewhere = ["--device", options.device] * (options.device != "cpu")

    def script(name, *more):
        return [sys.executable, "-B", options.peers / f"{name}.py", workload, *more, *elsewhere]

    found = {"torch loop": script("torch_loop", *["--runs", "16"] * (workload == "W5"))}
    if workload in ("W3", "W5"):
        found["Opacus"] = script("opacus_peer", *["--runs", "1"] * (workload == "W5"))
    elif options.pfl and not elsewhere:
        two = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
        rest = [options.peers / "pfl_peer.py", workload, "--threads", "1"]
        found["pfl, two processes"] = [options.pfl, "-B", *two, *rest]
    return found if elsewhere else found | {"limit": script("limit")}


def compare(part, commands, turns):
    """Prints each command's best turn, and its time over that of the first."""
    best = {}
    for _ in range(turns):
        for name, command in commands.items():
            done = subprocess.run(command, capture_output=True, text=True)
            # Not the exit status: pfl's workers sometimes abort as they shut down.
            lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
            if not lines:
                sys.exit(f"{name} failed on {part}:\n{done.stderr}")
            found = json.loads(lines[-1])
            best[name] = min(best.get(name, found), found, key=lambda f: f["seconds_per_round"])
    first = next(iter(best.values()))["seconds_per_round"]
    for name, found in best.items():
        seconds = found["seconds_per_round"]
        extras = [
            f"{v:.3f}" if (v := found.get(key)) else "" for key in ("test_accuracy", "peak_gb")
        ]
        cells = [part, name, f"{1e3 * seconds:.4g}", f"{seconds / first:.3g}", *extras]
        print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=[*WORKLOADS, "observer", "skew", "population"])
    parser.add_argument("--peers", type=Path, metavar="FOLDER")
    parser.add_argument("--pfl", metavar="PYTHON")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure, options.device)

    def ours(*which):
        return [sys.executable, __file__, "--device", options.device, "--measure", *which]

    parts = {w: {"fedgd": ours(w, "")} | peers(w, options) for w in WORKLOADS}
    parts["W3"]["fedgd, rows without zeros"] = ours("W3", "dense")
    parts["W5"]["fedgd, unclipped"] = ours("W5", "unclipped")
    for w in WORKLOADS:
        parts[f"observer {w}"] = {name: ours(w, name) for name in ("unobserved", "observed")}
    for w in ("W1", "W2"):
        parts[f"skew {w}"] = {name: ours(w, name) for name in ("equal", "skewed")}
    parts["population"] = {f"{n} clients": ours("W5", n) for n in ("10000", "100000")}
    print(
        "| part | method | ms a round | over the first | accuracy | peak GB |\n" + "|---" * 6 + "|"
    )
    for part, commands in parts.items():
        if part in options.parts or part.split()[0] in options.parts:
            compare(part, commands, options.turns)
    if "accuracy" in options.parts:
        accuracies()


if __name__ == "__main__":
    main()
