"""What a sweep found: a record for each setting, as a table and as lines along one key."""

import csv
import io
import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import stdtrit

from fedgd import folder
from fedgd.errors import InputError
from fedgd.studies.settings import EPSILON, main_key

TABLE, RECORDS = "sweep.csv", "settings.jsonl"
PLANNED = (
    "epsilon", "delta", "noise_multiplier", "clip", "rounds_run", "step", "radius", "bound",
    "bound_on", "measured", "verdict",
)  # fmt: skip
SCORES = ("objective", "gap", "test_accuracy", "mean_client_accuracy", "test_r2", "train_accuracy")


@dataclass(frozen=True)
class Record:
    """One setting's result, in JSON's own types."""

    number: int
    labels: dict[str, str]
    asked: bool
    error: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    """What all repeats share: PLANNED, and what the report says of the data and the privacy."""
    scores: dict[str, list[float]] = field(default_factory=dict)
    """Those of SCORES that apply, for each repeat's final model."""
    curve: dict[str, list[float]] = field(default_factory=dict)
    """`round`, and the mean `gap` or `objective` of that round's iterates."""

    def mean(self, score: str) -> float:
        return float(np.mean(self.scores[score]))

    def margin(self, score: str) -> float:
        """Half the width of the mean's 95% confidence interval, by Student's t. 0 for one run."""
        values, count = self.scores[score], len(self.scores[score])
        if count == 1:
            return 0.0
        return float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(count))

    def append_to(self, path: Path) -> None:
        try:
            with (path / RECORDS).open("a") as file:
                file.write(f"\n{json.dumps({'format': folder.FORMAT, **vars(self)})}")
        except OSError as error:
            raise folder.unwritable(path / RECORDS, error) from None


def read_records(path: Path) -> dict[int, Record]:
    """By number. A line that a crash cut off is passed over, and its setting runs again."""
    records = {}
    text = (path / RECORDS).read_bytes() if (path / RECORDS).exists() else b""
    for line in text.splitlines():
        try:
            values = json.loads(line)
        except ValueError:
            continue
        try:
            folder.check_format(values.pop("format"), path)
            records[values["number"]] = Record(**values)
        except AttributeError, KeyError, TypeError:
            raise InputError(f"{path / RECORDS} is damaged, or was not written by fedgd") from None
    return records


@dataclass(frozen=True)
class Line:
    """The settings that differ only in the study's main key."""

    name: str
    """The values of the other keys. Empty if there are none."""
    points: list[Record]
    baseline: Record | None
    """At ε = ∞."""


@dataclass(frozen=True)
class Study:
    title: str | None
    records: list[Record]
    """In the order of the settings."""

    @property
    def keys(self) -> list[str]:
        return list(self.records[0].labels)

    @cached_property
    def key(self) -> str:
        """The one that runs along the figures."""
        return main_key({key: {r.labels[key] for r in self.records} for key in self.keys})

    @property
    def done(self) -> list[Record]:
        return [record for record in self.records if not record.error]

    @property
    def failed(self) -> list[Record]:
        return [record for record in self.records if record.error]

    @property
    def private(self) -> bool:
        return any(record.facts["epsilon"] is not None for record in self.done)

    def _first_shared(self, *scores: str) -> str | None:
        shared = (name for name in scores if all(name in record.scores for record in self.done))
        return next(shared, None)

    @cached_property
    def loss(self) -> str:
        """The gap wherever f* is known."""
        return self._first_shared("gap") or "objective"

    @cached_property
    def quality(self) -> str | None:
        return self._first_shared("mean_client_accuracy", *SCORES[2:])

    @cached_property
    def lines(self) -> list[Line]:
        others = [key for key in self.keys if key != self.key]
        groups: dict[str, list[Record]] = {}
        for record in self.done:
            groups.setdefault(describe(record, others), []).append(record)
        lines = []
        for name, records in groups.items():
            free = [r for r in records if self.key == EPSILON and self.position(r) == math.inf]
            points = [record for record in records if record not in free]
            points = sorted(points, key=self.position) if self.numeric else points
            noiseless = [record for record in free if record.facts["epsilon"] is None]
            lines.append(Line(name, points, noiseless[0] if noiseless else None))
        return [line for line in lines if line.points]

    @cached_property
    def numeric(self) -> bool:
        """Whether the main key's values can stand on an axis."""
        numbers = [_number(record.labels[self.key]) for record in self.done]
        return all(math.isfinite(x) or (x == math.inf and self.key == EPSILON) for x in numbers)

    @cached_property
    def categories(self) -> list[str]:
        return list(dict.fromkeys(record.labels[self.key] for record in self.done))

    def position(self, record: Record) -> float:
        text = record.labels[self.key]
        return _number(text) if self.numeric else self.categories.index(text)

    def rows(self) -> list[tuple[Record, dict[str, Any]]]:
        """One for each setting that was asked for and each repeat, without the varied keys."""
        baselines = {r.number: line.baseline for line in self.lines for r in line.points}
        compared = [self.loss, *filter(None, [self.quality])] if self.key == EPSILON else []
        rows = []
        for record in (record for record in self.records if record.asked):
            baseline = baselines.get(record.number)
            shared = {name: record.facts.get(name) for name in PLANNED}
            shared |= {f"baseline_{name}": baseline and baseline.mean(name) for name in compared}
            shared["error"] = record.error
            for repeat in range(len(record.scores.get("objective", [None]))):
                own = dict.fromkeys(SCORES) | {k: v[repeat] for k, v in record.scores.items()}
                rows.append((record, {"repeat": None if record.error else repeat, **own, **shared}))
        return rows

    def to_csv(self) -> str:
        text, rows = io.StringIO(), self.rows()
        writer = csv.writer(text, lineterminator="\n")
        mark = ["outside epsilon: the scores and measured and verdict"] * self.private
        header = [*self.keys, *rows[0][1], *[folder.NOT_PRIVATE] * self.private]
        writer.writerow(map(folder.inert, header))
        for record, row in rows:
            writer.writerow(map(folder.inert, [*record.labels.values(), *row.values(), *mark]))
        return text.getvalue()


def short(key: str) -> str:
    """As a figure names it."""
    names = {EPSILON: "ε", "clients.count": "clients", "model.name": "model", "data.source": "data"}
    return names.get(key) or key.rpartition(".")[2].replace("_", " ")


def describe(record: Record, keys: list[str] | None = None) -> str:
    keys = list(record.labels) if keys is None else keys
    return ", ".join(f"{short(key)} = {record.labels[key]}" for key in keys)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
