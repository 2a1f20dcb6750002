"""A scenario: one frozen, validated value that says everything about a run."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import Field, model_validator

from fedgd.scenario.data import Data, plain
from fedgd.scenario.deployment import Deployment
from fedgd.scenario.noise import Noise, Privacy
from fedgd.scenario.section import Count, Section, Whole
from fedgd.scenario.sweep import Sweep
from fedgd.scenario.training import Clients, Model, Server

__all__ = [
    "Clients",
    "Data",
    "Deployment",
    "Model",
    "Noise",
    "Privacy",
    "Scenario",
    "Server",
    "Sweep",
]

MAX_ROUNDS = 1_000_000
MAX_REPEATS = 100_000


class Scenario(Section):
    title: str | None = None
    """One line for `fedgd list` and the report."""
    rounds: Literal["auto"] | Annotated[Count, Field(le=MAX_ROUNDS)] = 300
    """How many rounds to run. "auto" chooses from the privacy budget."""
    repeats: Annotated[Count, Field(le=MAX_REPEATS)] | None = None
    """Independent runs on the same data and start. Left out: 10 if a verdict needs them, else 1."""
    seed: Whole | None = None
    """Fixes every draw. Left out: fresh entropy, which a private run needs and never stores."""
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] = "cpu"
    """Where clients compute: "cpu" or "cuda"."""
    observe_every: Whole | None = None
    """Rounds between looks at the true loss; 0: at the end only. Left out: chosen by their cost."""

    data: Data
    clients: Clients = Clients()
    model: Model = Model()
    noise: Noise | None = None
    privacy: Privacy | None = None
    server: Server = Server()
    deployment: Deployment = Deployment()
    sweep: Sweep | None = None

    @model_validator(mode="before")
    @classmethod
    def _source_of_listed_nodes(cls, values: Any) -> Any:
        """Listed nodes bring their own files, so such a scenario needs no data.source."""
        match values:
            case {"deployment": {"nodes": [_, *_]}, "data": {**data}} if "source" not in data:
                return {**values, "data": {"source": "the nodes' own files", **data}}
        return values

    def __str__(self) -> str:
        """The keys that differ from their defaults, as TOML."""
        return tomli_w.dumps(plain(self.model_dump(exclude_defaults=True)))

    def anchored(self, folder: Path) -> Self:
        tables = {key: value.anchored(folder) for key, value in self if isinstance(value, Section)}
        if self.deployment.nodes:  # then data.source is only a name
            tables["data"] = tables["data"].model_copy(update={"source": self.data.source})
        return self.model_copy(update=tables)
