"""Time per round with real SuperLink and SuperNode processes, and on Ray.

    python benchmarks/deployment.py stream
    python benchmarks/deployment.py ray [--peer SCRIPT]

`stream` runs one private scenario (4 nodes, 7,850 parameters, every ledger synced in every round)
over the stream and over Flower's own messages. `ray` runs W1, beside a SCRIPT that takes "W1" and
prints {"seconds_per_round": ...}. Both need Debian's dataset-fashion-mnist. The exit status is 1
if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import fedgd

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests" / "deployment"))

from federation import Federation, summary  # noqa: E402

SILOS = {
    "clients": {"count": 4, "batch": 64},
    "privacy": {"noise_multiplier": 1.0, "clip": 1.0},
}


def deployed_seconds(transport: str, rounds: int) -> float:
    settings = SILOS | {"rounds": rounds, "deployment.transport": transport}
    with (
        tempfile.TemporaryDirectory() as root,
        Federation(root, HERE / "W1.toml", settings) as site,
    ):
        site.start_server()
        site.start_nodes()
        found = summary(site.run())
    assert not found["faults"], found["faults"]
    return found["seconds_per_round"]


def compare(name: str, ours: float, other: str, theirs: float, target: float) -> bool:
    print(f"{name}: {ours * 1e3:.2f} ms a round; {other}: {theirs * 1e3:,.0f} ms")
    print(f"{theirs / ours:,.0f}x, for a target of {target}x")
    return theirs / ours >= target


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", choices=["stream", "ray"])
    parser.add_argument("--peer", type=Path)
    options = parser.parse_args()
    if options.path == "stream":
        streamed, stock = deployed_seconds("stream", 1000), deployed_seconds("messages", 6)
        return compare("stream", streamed, "Flower's messages", stock, 300)
    ours = fedgd.run(HERE / "W1.toml", engine="ray").summary["seconds_per_round"]
    if options.peer is None:
        print(f"Ray: {ours * 1e3:.2f} ms a round")
        return True
    printed = subprocess.check_output([sys.executable, options.peer, "W1"], text=True)
    theirs = json.loads(printed.splitlines()[-1])["seconds_per_round"]
    return compare("Ray", ours, options.peer.name, theirs, 5)


if __name__ == "__main__":
    sys.exit(not main())
