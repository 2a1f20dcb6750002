"""The verb `predict`: a run's model and coding, applied to new rows."""

import csv
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import safetensors.torch
from numpy.typing import NDArray
from torch import Tensor

from fedgd import checkpoint, folder
from fedgd.data.cells import POINT, spell
from fedgd.data.coding import Classes, Coding
from fedgd.data.loading import facts_of
from fedgd.data.new_rows import read_new_rows
from fedgd.data.notes import cell_notes
from fedgd.data.table import Words
from fedgd.errors import InputError
from fedgd.models import build_model
from fedgd.result import Result
from fedgd.scenario.files import as_values, load_scenario

Run = Result | str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Predictions:
    values: NDArray[Any]
    """One for each row, in order: an index into `labels`, or a number in the target's units."""
    labels: tuple[str, ...] | None
    marks: dict[str, Words]
    """The columns that say which row it is, such as an id."""
    notes: list[str]

    def write(self, file: TextIO) -> None:
        columns = [_cells(column.words, column.codes) for column in self.marks.values()]
        answers = self.values.tolist() if self.labels is None else _cells(self.labels, self.values)
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*map(folder.inert, self.marks), "prediction"])
        writer.writerows(zip(*columns, answers, strict=True))


def _cells(words: tuple[str, ...], codes: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.array([folder.inert(word) for word in words], object)[codes])


def predict(run: Run, data: Any, set: Mapping[str, Any] | None = None) -> NDArray[Any]:
    """Each new row's label, or its number in the target's units. `run` is a result or a folder.

    `data` is anything that data.source takes, a row as a dict or Series, or a list of such rows.
    `set` overrides keys: how to read the rows, and a model of your own, which a folder cannot
    supply.
    """
    rows = data if isinstance(data, list) and data else [data]
    if all(map(_is_row, rows)):
        import pandas

        if odd := {str(key) for row in rows for key in {*row.keys()} ^ {*rows[0].keys()}}:
            raise InputError(f"only some rows have {min(odd)!r}; give None where it is missing")
        data = pandas.DataFrame([dict(row) for row in rows])
    found = predictions(run, data, set or {})
    return found.values if found.labels is None else _typed(found.labels)[found.values]


def _is_row(value: Any) -> bool:
    """Whether it maps columns to cells. A dict of paths names each client's file instead."""
    if not hasattr(value, "items") or hasattr(value, "columns"):
        return False
    cells = [cell for _, cell in value.items()]
    paths = all(isinstance(c, str | os.PathLike) and os.path.isfile(c) for c in cells)  # noqa: PTH113
    return not paths and all(not hasattr(c, "__len__") or isinstance(c, str) for c in cells)


def _typed(labels: tuple[str, ...]) -> NDArray[Any]:
    """The labels as the numbers or truth values that they were, if all of them were."""
    if labels == ("false", "true"):
        return np.array([False, True])
    numbers = [POINT.value(label) for label in labels]
    if not all(map(math.isfinite, numbers)) or tuple(map(spell, numbers)) != labels:
        return np.array(labels)
    whole = all(number.is_integer() and abs(number) < 2**53 for number in numbers)
    return np.array(numbers, np.int64 if whole else np.float64)


def predictions(run: Run, data: Any, overrides: Mapping[str, Any]) -> Predictions:
    coding = _open_coding(run)
    tables, state = _open_model(run, overrides)
    # How a file is written is its own affair; what its columns mean is the run's.
    own = dict.fromkeys(("data.test", "data.separator", "data.decimal", "data.sheet"))
    scenario = load_scenario(tables, {**own, "data.source": data, **overrides})
    table = read_new_rows(scenario.data, coding)
    x = coding.x(table)
    model = build_model(scenario, facts_of(coding, ("",), np.ones(1, np.int64)))
    try:
        w = model.restore(state)
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:300]
        raise InputError(f"the saved weights do not fit this model: {detail}") from None
    found = model.predict(w[None], x)[0]
    values = found if isinstance(coding.target, Classes) else coding.target.decode(found)
    features = {feature.name for feature in coding.features}
    marks = {name: table.words(name) for name in table.columns if name not in features}
    notes = [*table.notes, *cell_notes(table, coding.features, features)]
    return Predictions(values, coding.labels, marks, notes)


def _open_coding(run: Run) -> Coding:
    try:
        if isinstance(run, Result):
            saved = run.coding
        else:
            folder.read_summary(Path(run))
            saved = json.loads(Path(run, folder.CODING).read_text(encoding="utf-8"))
        coding = Coding.model_validate(saved) if saved else None
    except InputError:
        raise
    except OSError, ValueError:
        raise InputError(f"{run}: {folder.CODING} is missing or damaged") from None
    if coding is None:
        raise InputError("this run was on the synthetic quadratic, which has no rows to predict")
    return coding


def _open_model(run: Run, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The run's [data] and [model] tables, and its weights."""
    if isinstance(run, Result):
        tables = {"data": as_values(run.scenario.data), "model": as_values(run.scenario.model)}
        return tables, run.model.state_dict()
    stored = checkpoint.stored_scenario(Path(run))
    tables = {name: stored.get(name, {}) for name in ("data", "model")}
    if not all(isinstance(table, dict) for table in tables.values()):
        raise InputError(f"{run}: {folder.SCENARIO} is damaged")
    for key, value in tables["model"].items():
        is_code = isinstance(value, str) and (":" in value or value.startswith("<"))
        if is_code and f"model.{key}" not in overrides:
            raise InputError(
                f"the run's model.{key} is your own code ({value}), and opening a run folder never"
                f" runs code. If you trust it, name it again: --set model.{key}=FILE.py:NAME"
            )
    try:
        return tables, safetensors.torch.load_file(Path(run, folder.MODEL))
    except OSError, safetensors.SafetensorError:
        raise InputError(f"{run}: {folder.MODEL} is missing or damaged") from None
