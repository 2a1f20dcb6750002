"""What an unfinished run keeps in its folder so that it can go on."""

import contextlib
import hashlib
import json
import os
import secrets
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from fedgd import folder
from fedgd.errors import InputError
from fedgd.randomness import Ints
from fedgd.scenario import Model, Scenario
from fedgd.scenario.files import to_toml

Parts = dict[str, dict[str, NDArray[Any]]]
FREE_TO_CHANGE = ("title", "deployment")


def save(path: Path, parts: Parts, notes: dict[str, Any]) -> None:
    arrays = {
        f"{part}/{name}": np.ascontiguousarray(array)
        for part, state in parts.items()
        for name, array in state.items()
    }
    metadata = {"fedgd": json.dumps({"format": folder.FORMAT, **notes})}
    folder.write(path / folder.CHECKPOINT, safetensors.numpy.save(arrays, metadata))


def load(path: Path) -> tuple[Parts, dict[str, Any]]:
    parts: Parts = {}
    try:
        with safetensors.safe_open(path / folder.CHECKPOINT, "numpy") as file:
            notes = json.loads(file.metadata()["fedgd"])
            for key in list(file.keys()):
                part, name = key.split("/")
                parts.setdefault(part, {})[name] = file.get_tensor(key).copy()
    except safetensors.SafetensorError, KeyError, TypeError, ValueError:
        raise InputError(f"{path / folder.CHECKPOINT} is damaged; the run cannot go on") from None
    folder.check_format(notes.get("format"), path)
    return parts, notes


def code_hash(model: Model) -> str:
    """Of the files that hold a user's own model and loss."""
    files = [file for file, _ in model.code_files.values()]
    return hashlib.sha256(b"".join(f.read_bytes() for f in files if f.is_file())).hexdigest()


def stored_scenario(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads((path / folder.SCENARIO).read_text(encoding="utf-8-sig"))
    except OSError, ValueError:
        raise InputError(f"there is no run to resume in {path}") from None


def begun(path: Path | None, resume: bool) -> Path | None:
    """The folder, if there is a run in it to go on with."""
    if resume and path is None:
        raise InputError("--resume needs --out, the folder to go on in")
    return path if resume and path and (path / folder.SCENARIO).exists() else None


def kept_seed(begun: Path | None) -> int | None:
    """For a run without privacy. Nothing is secret there, so scenario.toml can repeat it."""
    return stored_scenario(begun).get("seed") if begun else secrets.randbits(48)


def check_unchanged(path: Path, scenario: Scenario) -> None:
    before, now = flat(stored_scenario(path)), flat(tomllib.loads(to_toml(scenario)))
    changes = [
        f"{key} was {before.get(key, 'left out')} and is now {now.get(key, 'left out')}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key) and not key.startswith(FREE_TO_CHANGE)
    ]
    if changes:
        raise InputError(f"cannot resume {path} with a changed scenario: {'; '.join(changes[:3])}")


def flat(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted key."""
    found: dict[str, Any] = {}
    for key, value in values.items():
        found |= (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return found


class Ledger:
    """The rounds that a run has begun, each written before its requests go out.

    A run whose noise is secret cannot repeat a round without releasing it twice. After a crash it
    pays for every round here that its checkpoint lacks.
    """

    def __init__(self, path: Path, durable: bool) -> None:
        """`durable` waits for the disk, which outlasts a power cut as well as a killed process."""
        self._path, self._durable = path / folder.LEDGER, durable

    def after(self, round: int) -> Iterator[Ints | None]:
        """The cohort of each round begun after this one. None for everyone."""
        text = self._path.read_text() if self._path.exists() else ""
        for line in text.splitlines():
            # A line that was cut off was never followed by its requests.
            with contextlib.suppress(ValueError):
                begun, members = json.loads(line)
                if begun > round:
                    yield None if members is None else np.array(members, np.int64)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Ledger]:
        with self._path.open("ab", buffering=0) as self._file:
            yield self

    def begin(self, round: int, members: Ints | None) -> None:
        line = f"\n{json.dumps([round, None if members is None else members.tolist()])}".encode()
        try:
            while line:
                line = line[self._file.write(line) :]
            if self._durable:
                os.fsync(self._file.fileno())
        except OSError as error:
            raise folder.unwritable(self._path, error) from None
