"""What runs in each container: Flower's own programs, started safely."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import tomli_w

from fedgd.deployment.folders import NodeFolder, ServerFolder
from fedgd.deployment.gate import gate_server
from fedgd.deployment.jobs import Job, pulsing
from fedgd.errors import FedgdError, InputError
from fedgd.scenario.files import load_scenario

log = logging.getLogger(__name__)

NO_CONTACTS = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
QUIET_AND_PROMPT = {
    "FLWR_LOG_LEVEL": "WARNING",
    "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25",
    # Threads that spin while they wait for a message would starve nodes on the same machine.
    "OMP_WAIT_POLICY": "passive",
}
LAUNCHES = 3
"""How often a run is launched again after its ServerApp died without a word."""


class Flower:
    """Flower's programs, with their own home folder and no contact with anyone else."""

    def __init__(self, home: Path, environment: dict[str, str]) -> None:
        # They start one another by name.
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
        self.home = Path(os.environ.get("FLWR_HOME", home))
        fixed = {"PATH": path, "FLWR_HOME": str(self.home)}
        self.environment = QUIET_AND_PROMPT | os.environ | NO_CONTACTS | fixed | environment

    @contextmanager
    def running(self, *command: object) -> Iterator[subprocess.Popen[bytes]]:
        with subprocess.Popen(list(map(str, command)), env=self.environment) as child:
            try:
                yield child
            finally:
                child.terminate()

    def call(self, *command: object) -> str:
        words = ["flwr", *map(str, command)]
        done = subprocess.run(words, env=self.environment, capture_output=True, text=True)
        if done.returncode:
            raise FedgdError(f"`{' '.join(words)}` failed: {done.stdout}{done.stderr}")
        return done.stdout


@contextmanager
def _flower(key: Path, **environment: str) -> Iterator[Flower]:
    if not os.access(key, os.R_OK):
        raise InputError(
            f"Cannot read {key}. If the folder was copied from another machine, set FEDGD_USER "
            "in its .env to the uid:gid of its new owner."
        )
    # As an exception, SIGTERM lets the children be stopped, so that they sign off with Flower.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        yield Flower(Path(home), environment)


def serve_node(folder: NodeFolder, local_port: int) -> None:
    settings = folder.settings()
    with _flower(folder.key) as flower:
        config = flower.home / "node-config.toml"
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text(
            tomli_w.dumps({"folder": str(folder.path), "server-host": settings.server})
        )
        while True:
            log.info("Node %s joins %s:%d", settings.name, settings.server, settings.port)
            with flower.running(
                "flower-supernode",
                *("--superlink", f"{settings.server}:{settings.port}"),
                *("--root-certificates", folder.certificate),
                *("--auth-supernode-private-key", folder.key),
                *("--node-config", config),
                *("--port", local_port),
            ) as supernode:
                supernode.wait()
            # A SuperNode exits when its server restarts, and is refused for up to a minute after
            # a crash of its own. Both pass.
            time.sleep(2)


def serve(folder: ServerFolder, listen: str, local_port: int) -> None:
    """Run the SuperLink behind its gate, and carry out each job, until either of them ends."""
    port = load_scenario(folder.scenario).deployment.port
    with (
        _flower(folder.key, FEDGD_SERVER=str(folder.path), FEDGD_LISTEN=listen) as flower,
        pulsing(folder),
        # Its state is in memory on purpose: the checkpoint and the ledgers hold all that matters.
        flower.running(
            "flower-superlink",
            *("--host", "127.0.0.1", "--port", local_port),
            *("--ssl-ca-certfile", folder.certificate, "--ssl-certfile", folder.certificate),
            *("--ssl-keyfile", folder.key),
            "--enable-supernode-auth",
        ) as superlink,
    ):
        while superlink.poll() is None and not is_listening(local_port):
            time.sleep(0.1)
        _register_nodes(flower, folder, local_port)
        gate = gate_server(folder, local_port, listen, port)
        door = threading.Thread(target=gate.run, daemon=True)
        door.start()
        # For the health check, since the scenario may be edited while the server is up.
        (flower.home / "port").write_text(str(port))
        log.info("Nodes can join on port %d", port)

        def pause() -> None:
            if superlink.poll() is not None or not door.is_alive():
                raise FedgdError(
                    "The SuperLink or its gate has stopped. A restart resumes the run."
                )
            time.sleep(0.2)

        while True:
            pause()
            job = Job.latest(folder.runs)
            if job and job.status is None:
                _launch(flower, folder, job, pause)


def _launch(flower: Flower, folder: ServerFolder, job: Job, pause: Callable[[], None]) -> None:
    """The ServerApp records the job's outcome, unless it is stopped or dies."""
    message = "The ServerApp keeps dying. See the server's log."
    for _ in range(LAUNCHES):
        # With --stream it prints the ServerApp's lines, and lasts as long as the run.
        with flower.running("flwr", "run", folder.app, "-c", f"out='{job.run}'", "--stream") as run:
            while run.poll() is None:
                pause()
        pause()
        if Job.latest(folder.runs) != job:
            return
        runs = json.loads(flower.call("ls", "--format", "json"))["runs"]
        if runs and max(runs, key=lambda run: run["pending-at"])["status"] == "finished:stopped":
            message = "The run was stopped with `flwr stop`."
            break
    Job(job.run, 1, message, resumable=True).save(folder.runs)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _register_nodes(flower: Flower, folder: ServerFolder, local_port: int) -> None:
    link = {"address": f"127.0.0.1:{local_port}", "root-certificates": str(folder.certificate)}
    flower.home.mkdir(parents=True, exist_ok=True)
    connections = {"superlink": {"default": "server", "server": link}}
    (flower.home / "config.toml").write_text(tomli_w.dumps(connections))

    def register(name: str) -> None:
        flower.call("supernode", "register", folder.public_key(name), "--name", name)

    with ThreadPoolExecutor(os.process_cpu_count()) as threads:
        list(threads.map(register, [member.name for member in folder.members()]))
