"""The folders of a deployment: one for the server and one for each node. Each is self-contained."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from fedgd.errors import InputError
from fedgd.scenario.data import Data
from fedgd.scenario.deployment import Host, Port
from fedgd.scenario.section import Count, NonNegative, Positive, Section, Whole


class Terms(Section):
    """What a node's owner agrees to. With no keys at all, it is nothing."""

    epsilon: Positive | None = None
    """The budget of each of its clients, over all runs together."""
    delta: Annotated[float, Field(ge=1e-12, lt=1)] = 1e-5
    """The δ at which that budget is counted."""
    unit: Literal["record", "client"] = "client"
    """What the budget protects. A run that protects another unit is refused."""
    min_noise_multiplier: NonNegative = 0.0
    """A run with less noise than this is refused, whatever its ε."""
    central_noise: bool = False
    """Send un-noised values to a server that is trusted to add the noise."""
    no_privacy: bool = False
    """Take part in runs that promise no privacy."""
    budget_per_run: bool = False
    """Give each run the whole budget anew. Only for data that are public anyway."""


class Member(Section):
    name: str
    first_client: Whole
    clients: Count

    @property
    def hosted(self) -> range:
        return range(self.first_client, self.first_client + self.clients)


class Roster(Section):
    nodes: tuple[Member, ...]


class NodeSettings(Member):
    server: Host
    port: Port
    terms: Terms
    data: Data | None = None
    """The node's own table, and how it is coded. Left out: the folder holds coded rows."""


@dataclass(frozen=True)
class _Folder:
    path: Path

    @property
    def facts(self) -> Path:
        return self.path / "facts.json"

    @property
    def rows(self) -> Path:
        """A node's training rows, or the server's test rows."""
        return self.path / "rows.safetensors"

    @property
    def certificate(self) -> Path:
        return self.path / "keys" / "server.crt"

    @property
    def key(self) -> Path:
        return self.path / "keys" / "private.key"

    @property
    def app(self) -> Path:
        """The Flower app, and the source that the images are built from."""
        return self.path / "app"


class ServerFolder(_Folder):
    @property
    def scenario(self) -> Path:
        return self.path / "scenario.toml"

    @property
    def roster(self) -> Path:
        return self.path / "nodes.toml"

    @property
    def runs(self) -> Path:
        return self.path / "runs"

    @property
    def pulse(self) -> Path:
        """A server touches it for as long as it is up."""
        return self.runs / ".pulse"

    @property
    def reply_limit(self) -> Path:
        """Where a run tells the gate how many bytes a reply may have."""
        return self.runs / ".reply-limit"

    def log(self, run: str) -> Path:
        """A run's progress, and what its nodes did."""
        return self.runs / f"{run}.log"

    def public_key(self, node: str) -> Path:
        return self.path / "keys" / f"{node}.pub"

    def members(self) -> tuple[Member, ...]:
        return _read(Roster, self.roster).nodes


class NodeFolder(_Folder):
    @property
    def settings_file(self) -> Path:
        return self.path / "node.toml"

    @property
    def ledger(self) -> Path:
        return self.path / "ledger" / "ledger.sqlite"

    def settings(self) -> NodeSettings:
        return _read(NodeSettings, self.settings_file)


def _read[File: Section](kind: type[File], path: Path) -> File:
    try:
        return kind.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
