"""What `fedgd deploy` stores in each folder: public facts, coded rows, and a model's file."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from fedgd.data.federation import Facts, Rows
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


def model_file(scenario: Scenario) -> Path | None:
    """The Python file that defines the scenario's model, if one does."""
    file = (scenario.model.name or "").rpartition(":")[0]
    return Path(file) if file.endswith(".py") else None


def moved_model(scenario: Scenario, folder: Path) -> Scenario:
    """With its model's file taken from `folder`, where `fedgd deploy` puts a copy."""
    file = model_file(scenario)
    if file is None:
        return scenario
    name = f"{folder / file.name}:{str(scenario.model.name).rpartition(':')[2]}"
    return scenario.model_copy(update={"model": scenario.model.model_copy(update={"name": name})})
