"""A deployment's real programs, as processes on loopback. Each is stopped by its own id."""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from fedgd.deployment.jobs import Job
from fedgd.deployment.services import is_listening
from fedgd.deployment.writing import deploy
from fedgd.scenario.files import load_scenario, to_toml

PATIENCE = 240
"""Seconds. Generous, for a busy machine: nothing waits this long unless it has failed."""


PORTS = iter(range(20000, 30000))
"""Below the range that outgoing connections take their ports from, and above Ray's."""


def free_ports():
    return (port for port in PORTS if not is_listening(port))


def until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def charged(node_folder):
    """How many releases a node's ledger holds, read without fedgd."""
    path = Path(node_folder, "ledger", "ledger.sqlite")
    try:
        with contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as ledger:
            rows = ledger.execute("SELECT counts FROM releases").fetchall()
    except sqlite3.OperationalError:
        return 0
    return sum(int(np.frombuffer(counts, "<i8").sum()) for (counts,) in rows)


def family(pid):
    """A process and its descendants. Flower starts some of them in sessions of their own."""
    found = [pid]
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += [each for child in listing.read_text().split() for each in family(int(child))]
    return found


def signal_family(process, number):
    for pid in family(process.pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def kill_family(process):
    if process.poll() is None:
        signal_family(process, signal.SIGSTOP)  # so that none starts a child meanwhile
        signal_family(process, signal.SIGKILL)
    process.wait()


class Federation(contextlib.AbstractContextManager):
    def __init__(self, root, scenario, settings=None, nodes=None):
        self._ports = free_ports()
        self.port, self.stream_port, self.superlink_port = (next(self._ports) for _ in range(3))
        where = {"host": "127.0.0.1", "port": self.port, "stream_port": self.stream_port}
        where |= {"timeout": float(PATIENCE), "wait": float(PATIENCE)}
        settings = {f"deployment.{key}": value for key, value in where.items()} | (settings or {})
        self.root, self.server = Path(root), Path(root, "server")
        self.nodes = deploy(scenario, root, settings, nodes=nodes)
        self.processes, self._deployed = {}, load_scenario(self.server / "scenario.toml")

    def scenario(self, settings):
        """The text of the scenario that was deployed, with these changes."""
        return to_toml(load_scenario(self._deployed, settings))

    def _start(self, name, *arguments):
        command = [sys.executable, "-m", "fedgd.deployment", *map(str, arguments)]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        environment |= {"FLWR_HOME": str(self.root / f"home-{name}")}
        with (self.root / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                command, stdout=log, stderr=log, env=environment
            )

    def start_server(self):
        opened = self.log("server").count("Nodes can join")
        local = ("--listen", "127.0.0.1", "--local-port", self.superlink_port)
        self._start("server", "server", self.server, *local)
        until(lambda: self.log("server").count("Nodes can join") > opened)

    def start_nodes(self, *names):
        for name in names or self.nodes:
            self.start_node(name, self.nodes[name])

    def start_node(self, name, folder):
        self._start(name, "node", folder, "--local-port", next(self._ports))

    def ask(self, *options):
        """Ask for a run, and return its folder once the request is made."""
        before = Job.latest(self.server / "runs")
        self._start("run", "run", self.server, *options)
        until(lambda: Job.latest(self.server / "runs") != before)
        return self.server / "runs" / Job.latest(self.server / "runs").run

    def outcome(self):
        """The exit status of the command that asked, and the run's last words."""
        return self.processes["run"].wait(PATIENCE), Job.latest(self.server / "runs").message

    def run(self, settings=None):
        if settings:
            (self.server / "scenario.toml").write_text(self.scenario(settings))
        folder = self.ask("--new")
        status, message = self.outcome()
        assert status == 0, message + self.log("server")[-3000:]
        return folder

    def log(self, name):
        path = self.root / f"{name}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def signal(self, name, number):
        signal_family(self.processes[name], number)

    def stop(self, name):
        self.processes[name].terminate()
        self.processes[name].wait(PATIENCE)

    def kill(self, name):
        kill_family(self.processes[name])

    def __exit__(self, failure, *_):
        for name in self.processes:
            self.kill(name)
        for path in sorted(self.root.glob("*.log")) if failure else ():
            print(f"--- {path.name}\n{path.read_text(errors='replace')[-5000:]}")


def weights(folder):
    parts = load_file(folder / "model.safetensors")
    return np.concatenate([parts[key].ravel() for key in sorted(parts)])


def summary(folder):
    return json.loads((folder / "summary.json").read_text())
