"""How a run is asked of the server, and how its outcome comes back: one file beside the runs.

A file, so that asking needs no network, and so that a restarted server finds its unfinished run.
It also carries the exit status, which `flwr run` does not pass on.
"""

import json
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from fedgd import folder
from fedgd.deployment.folders import ServerFolder
from fedgd.errors import FedgdError, InputError

log = logging.getLogger(__name__)

JOB_FILE = "job.json"
PULSE_SECONDS = 0.5
START_SECONDS, RESTART_SECONDS = 15, 120
"""How long `run` waits for a sign of the server: at first, and during the run."""


def new_run_name() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}"


@dataclass(frozen=True)
class Job:
    run: str
    """The name of its run folder."""
    status: int | None = None
    """fedgd's exit status, once it has ended."""
    message: str = ""
    resumable: bool = False

    @classmethod
    def latest(cls, runs: Path) -> Self | None:
        try:
            return cls(**json.loads((runs / JOB_FILE).read_text()))
        except FileNotFoundError:
            return None

    def save(self, runs: Path) -> None:
        folder.write(runs / JOB_FILE, json.dumps(asdict(self)))


@contextmanager
def pulsing(server: ServerFolder) -> Iterator[None]:
    """Show `ask_for_run` that a server is up."""
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(PULSE_SECONDS):
            with suppress(OSError):
                server.pulse.touch()

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _is_up(server: ServerFolder, patience: float) -> bool:
    """It looks for a change, since a file's time may come from another machine's clock."""

    def latest() -> int:
        return server.pulse.stat().st_mtime_ns if server.pulse.exists() else 0

    before, deadline = latest(), time.monotonic() + patience
    while latest() == before and time.monotonic() < deadline:
        time.sleep(0.1)
    return latest() != before


def ask_for_run(server: ServerFolder, new: bool) -> Job:
    """Follow the run that is on, or resume one that stopped, or start one. Wait for its end."""
    start = "`docker compose up -d server` or `python -m fedgd.deployment server FOLDER`"
    if not _is_up(server, START_SECONDS):
        raise FedgdError(f"No server is up. Start it with {start}, or see why it ended in its log.")
    job = latest = Job.latest(server.runs)
    if new and job and job.status is None:
        raise InputError(
            f"The run {job.run} is still on. Leave out --new to follow it, or end it first with "
            "`flwr stop` on the server."
        )
    if job is None or job.status is not None:
        job = Job(job.run if job and job.resumable and not new else new_run_name())
    with server.log(job.run).open("a+", encoding="utf-8", errors="replace") as progress:
        if job != latest:
            job.save(server.runs)
        log.info("The server has the run %s. Ctrl-C leaves it running.", job.run)
        while job.status is None:
            up = _is_up(server, RESTART_SECONDS)
            job = Job.latest(server.runs) or job
            for line in progress.read().splitlines():
                log.info("%s", line)
            if job.status is None and not up:
                raise FedgdError(f"The server has gone. It resumes the run when you use {start}.")
    return job
