"""How a run is asked of the server, and how its outcome comes back: one file beside the runs.

A file, so that asking needs no network, and so that a restarted server finds its unfinished run.
It also carries the exit status, which `flwr run` does not pass on.
"""

import json
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from fedgd import folder

JOB_FILE = "job.json"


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
