"""What `fedgd deploy` stores in each folder: public facts, coded rows, and a model's files."""

import hashlib
import json
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from fedgd.checkpoint import code_hash
from fedgd.data.federation import Facts, Federation, Rows
from fedgd.errors import InputError
from fedgd.scenario import Scenario


def write_facts(path: Path, scenario: Scenario, federation: Federation) -> None:
    facts = federation.facts
    values = {field.name: getattr(facts, field.name) for field in fields(facts)}
    stored = {
        "facts": values | {"sizes": facts.sizes.tolist()},
        "coding": federation.coding,
        "credit": federation.credit,
        "read_off_rows": not (scenario.privacy or scenario.deployment.nodes or facts.public),
        "settings": _data_settings(scenario),
    }
    path.write_text(json.dumps(stored))


def read_facts(path: Path, scenario: Scenario) -> tuple[Facts, dict[str, Any], str | None]:
    """The facts, the coding and the credit, if they may be used for this scenario."""
    stored = json.loads(path.read_text())
    if scenario.privacy and stored["read_off_rows"]:
        raise InputError(
            "this deployment was written without [privacy], so its scaling and categories were "
            "read off the rows and no ε can hold. Deploy the private scenario anew"
        )
    for key, value in _data_settings(scenario).items():
        if stored["settings"].get(key) != value:
            raise InputError(f"{key} was fixed when the rows were dealt; deploy anew to change it")
    values: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in stored["facts"].items()
    }
    values["sizes"] = np.array(values["sizes"], np.int64)
    return Facts(**values), stored["coding"], stored["credit"]


def _data_settings(scenario: Scenario) -> dict[str, Any]:
    data = scenario.data.model_dump(mode="json", exclude={"source", "test"})
    dealing = {f"clients.{key}": value for key, value in scenario.clients.dealing.items()}
    return {f"data.{key}": value for key, value in data.items()} | dealing


def shared_digest(facts: Path, scenario: Scenario) -> str:
    """Of what server and nodes each keep a copy of: the facts, the model's code, and fedgd."""
    parts = [version("fedgd").encode(), code_hash(scenario.model).encode(), facts.read_bytes()]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


def write_rows(path: Path, rows: Rows) -> None:
    path.touch(0o600)
    path.write_bytes(save({"x": np.ascontiguousarray(rows.x), "y": np.ascontiguousarray(rows.y)}))


def read_rows(path: Path) -> Rows:
    return Rows(**load_file(path))


def moved_model(scenario: Scenario, folder: Path) -> Scenario:
    """With its model's files taken from `folder`, where `fedgd deploy` puts copies."""
    files = scenario.model.code_files
    moved = {key: f"{folder / file.name}:{name}" for key, (file, name) in files.items()}
    return scenario.model_copy(update={"model": scenario.model.model_copy(update=moved)})
