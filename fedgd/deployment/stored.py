"""What `fedgd deploy` stores in each folder: public facts, coded rows, and a model's files."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from fedgd.data.federation import Facts, Rows
from fedgd.errors import InputError
from fedgd.scenario import Scenario


def write_facts(path: Path, facts: Facts, coding: dict[str, Any], credit: str | None) -> None:
    values = {field.name: getattr(facts, field.name) for field in fields(facts)}
    values["sizes"] = facts.sizes.tolist()
    path.write_text(json.dumps({"facts": values, "coding": coding, "credit": credit}))


def read_facts(path: Path) -> tuple[Facts, dict[str, Any], str | None]:
    stored = json.loads(path.read_text())
    values: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in stored["facts"].items()
    }
    values["sizes"] = np.array(values["sizes"], np.int64)
    return Facts(**values), stored["coding"], stored["credit"]


def write_rows(path: Path, rows: Rows) -> None:
    path.write_bytes(save({"x": np.ascontiguousarray(rows.x), "y": np.ascontiguousarray(rows.y)}))


def read_rows(path: Path) -> Rows:
    return Rows(**load_file(path))


def code_files(scenario: Scenario) -> dict[str, tuple[Path, str]]:
    """For each key of [model] that names a function in a file: the file and the function."""
    found = {}
    for key, code in (("name", scenario.model.name), ("loss", scenario.model.loss)):
        if code is not None and not isinstance(code, str):
            raise InputError(
                f'a Python object cannot be deployed; give model.{key} as "file.py:name"'
            )
        file, _, function = (code or "").rpartition(":")
        if file:
            found[key] = Path(file), function
    if len({file.name for file, _ in found.values()}) < len({file for file, _ in found.values()}):
        raise InputError("the files of model.name and model.loss need different names")
    return found


def moved_model(scenario: Scenario, folder: Path) -> Scenario:
    """With its model's files taken from `folder`, where `fedgd deploy` puts copies."""
    moved = {
        key: f"{folder / file.name}:{name}" for key, (file, name) in code_files(scenario).items()
    }
    return scenario.model_copy(update={"model": scenario.model.model_copy(update=moved)})
