"""The [clients], [model] and [server] tables: who computes what, and how the server steps."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from fedgd.scenario.data import InMemory
from fedgd.scenario.section import Count, NonNegative, Positive, PositiveOrInfinite, Section, Share

ScheduleName = Literal["constant", "1/sqrt(t)", "1/t", "2/(t+1)"]
NETWORKS = ("mlp", "cnn")


class Clients(Section):
    count: Count | None = None
    """How many clients the rows are dealt to. Left out: those that the data name, or else 10."""
    partition: Literal["iid", "dirichlet", "shards", "quantity"] = "iid"
    """How rows are dealt. No row is dropped and no client is left empty."""
    alpha: Positive = 0.5
    """The concentration of "dirichlet" (labels) and "quantity" (sizes). Smaller is more uneven."""
    shards: Count = 2
    """How many runs of label-sorted rows each client gets under "shards"."""
    weights: Literal["rows", "equal"] | None = None
    """Each client's share of the objective. Left out: "rows"; "equal" under client privacy."""
    per_round: Count | None = None
    """Clients in a round: the mean number under "poisson". Left out: everyone."""
    sampling: Literal["poisson", "fixed"] = "poisson"
    """Whether each client joins by its own coin, or exactly `per_round` are drawn."""
    dropout: Share = 0.0
    """The chance that a sampled client sends nothing."""
    batch: Count | None = None
    """Rows in a client's batch. Left out, or more than a client has: all its rows."""
    batching: Literal["fixed", "replacement", "poisson"] | None = None
    """How a batch is drawn. Left out: "fixed" (no replacement); "poisson" under record privacy."""
    local_steps: Count = 1
    """Steps that a client takes before it answers. More than one is FedAvg."""
    local_epochs: Count | None = None
    """Passes over a client's rows before it answers, in place of `local_steps`."""
    local_step_size: Positive | None = None
    """The size of a local step."""
    proximal: NonNegative = 0.0
    """FedProx's coefficient: local steps also descend (proximal/2)‖w − the server's w‖²."""

    @property
    def trains_locally(self) -> bool:
        """Whether a message is the change made by local steps, not a gradient."""
        return self.local_steps > 1 or self.local_epochs is not None

    @property
    def dealing(self) -> dict[str, Any]:
        """The keys that decide who holds which row."""
        return self.model_dump(include={"count", "partition", "alpha", "shards"})

    @model_validator(mode="after")
    def _check_local_steps(self) -> Self:
        if self.local_steps > 1 and self.local_epochs is not None:
            raise ValueError("give local_steps or local_epochs, not both")
        if self.trains_locally and self.local_step_size is None:
            raise ValueError("local steps need clients.local_step_size, such as 0.1")
        return self


def _code(value: object) -> Any:
    if not (isinstance(value, str) or callable(value)):
        raise ValueError("give a name in quotes or, from Python, a torch module or a function")
    return value


Code = Annotated[str | Callable[..., Any], PlainValidator(_code, json_schema_input_type=str)]
Widths = Annotated[tuple[Annotated[Count, Field(le=1_000_000)], ...], Field(max_length=1000)]


class Model(Section):
    name: Code | None = None
    """least-squares, logistic, softmax, hinge, huber, sigmoid, mlp, cnn or "my_file.py:build"."""
    l2: NonNegative = 0.0
    """λ in the penalty (λ/2)‖w‖², which includes the intercept."""
    intercept: bool | None = None
    """Whether a linear model has an intercept. Left out: yes, except on the quadratic."""
    threshold: Positive = 1.0
    """Where Huber's loss turns from quadratic to linear."""
    hidden: Widths | None = None
    """The widths of the hidden dense layers. Left out: [128] in the mlp, [32] in the cnn."""
    channels: Widths | None = None
    """The channels of the cnn's convolutions. Left out: [16, 32]."""
    activation: Literal["relu", "tanh", "gelu"] | None = None
    """Left out: "relu" in the mlp, "tanh" in the cnn."""
    loss: Code | None = None
    """A network's loss: one of torch.nn, or "my_file.py:function". Left out: by the target."""

    @property
    def is_network(self) -> bool:
        if not isinstance(self.name, str):
            return self.name is not None
        return self.name in NETWORKS or ":" in self.name or self.name.startswith(InMemory.PREFIX)

    @property
    def code_files(self) -> dict[str, tuple[Path, str]]:
        """For each key that names a function in a file: the file and the function."""
        codes = {"name": self.name, "loss": self.loss}
        parts = {key: code.rpartition(":") for key, code in codes.items() if isinstance(code, str)}
        return {key: (Path(file), name) for key, (file, _, name) in parts.items() if file}

    @model_validator(mode="after")
    def _check_network_keys(self) -> Self:
        built_in = self.name in NETWORKS, 'name = "mlp" or "cnn"'
        uses = {
            "hidden": built_in,
            "activation": built_in,
            "channels": (self.name == "cnn", 'name = "cnn"'),
            "loss": (self.is_network, "a network; a linear model's loss is its name"),
            "intercept": (not self.is_network, "a linear model"),
        }
        for key, (fits, what) in uses.items():
            if getattr(self, key) is not None and not fits:
                raise ValueError(f"{key} is only for {what}")
        return self

    def anchored(self, folder: Path) -> Self:
        def anchor(code: Any) -> Any:
            if not isinstance(code, str) or ":" not in code:
                return code
            return str(folder.absolute() / os.path.expanduser(code))  # noqa: PTH111 (never raises)

        return self.model_copy(update={"name": anchor(self.name), "loss": anchor(self.loss)})


class Server(Section):
    optimizer: Literal["gd", "momentum", "adam"] = "gd"
    """How the server turns the aggregate into a step. Only "gd" has a bound."""
    momentum: Share = 0.9
    """The decay of the running mean under "momentum" and "adam"."""
    step: Literal["auto", "1/M", "1/(2M)"] | Positive = "auto"
    """The first step size η. "auto" takes the rule of the best bound that applies."""
    schedule: ScheduleName | None = None
    """The factor on η in round t. Left out: that of the best bound, or "constant"."""
    radius: Literal["auto"] | PositiveOrInfinite = "auto"
    """Project onto this ball; inf is none. "auto" has a ball only where a bound needs one."""
