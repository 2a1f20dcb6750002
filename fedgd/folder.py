"""The run folder: made once, held by one run, written atomically, and read without running code."""

import contextlib
import csv
import io
import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedgd.errors import FedgdError, InputError

FORMAT = 1
SUMMARY, HISTORY, SCENARIO = "summary.json", "rounds.csv", "scenario.toml"
MODEL, CODING, REPORT = "model.safetensors", "coding.json", "report.html"
CHECKPOINT, LEDGER, LOCK = "checkpoint.safetensors", "ledger.jsonl", ".lock"
RESULTS = (SUMMARY, REPORT, HISTORY)
"""The files that state an ε. Those of an earlier stop would understate it."""
PART = ".part"
NOT_PRIVATE = "not_private"
"""In a private run's history, the column that names each row's values that are outside ε."""
_FORMULA = re.compile(r"(?![+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\Z)(\s*[=+@-]|[\t\r]).", re.DOTALL)


def refuse_if_used(folder: Path) -> None:
    names = {path.name for path in folder.glob("*") if path.suffix != PART} - {LOCK}
    if names:
        remedy = "add --resume to go on with it, or " if CHECKPOINT in names else ""
        raise InputError(
            f"{folder} already has files, which are kept; {remedy}choose another --out"
        )


@contextlib.contextmanager
def held(folder: Path, resume: bool) -> Iterator[None]:
    """Claim a folder that is new or empty, or one to resume, against all other runs."""
    from filelock import FileLock, Timeout

    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"another run is using {folder}") from None
    except OSError as error:
        raise InputError(f"cannot use {folder} as a run folder: {error.strerror}") from None
    try:
        if not (resume and (folder / SCENARIO).exists()):
            refuse_if_used(folder)
        yield
    finally:
        # Windows removes no file that is open, and there the release removes it.
        with contextlib.suppress(OSError):
            (folder / LOCK).unlink()
        lock.release()


def write(path: Path, content: str | bytes) -> None:
    """A reader finds the old file or the new one, never a part."""
    part = path.with_name(path.name + PART)
    try:
        with part.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            part.unlink()
        raise unwritable(path, error) from None


def unwritable(path: Path, error: OSError) -> FedgdError:
    return FedgdError(f"cannot write {path}: {error.strerror}. Mend that, then add --resume.")


def to_json(value: Any) -> str:
    return json.dumps(value, indent=1, allow_nan=False, ensure_ascii=False) + "\n"


def to_csv(columns: Mapping[str, Any], outside_epsilon: list[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*columns, *[NOT_PRIVATE] * bool(outside_epsilon)])
    for values in zip(*(column.tolist() for column in columns.values()), strict=True):
        cells = {
            name: "" if math.isnan(value) else repr(value).removesuffix(".0")
            for name, value in zip(columns, values, strict=True)
        }
        marked = " ".join(name for name in outside_epsilon if cells[name])
        writer.writerow(
            [*cells.values(), *[marked and f"outside epsilon: {marked}"] * bool(outside_epsilon)]
        )
    return text.getvalue()


def inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; after an apostrophe it is text."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def is_finished(folder: Path) -> bool:
    return (folder / SUMMARY).exists() and not (folder / CHECKPOINT).exists()


def remove(folder: Path, *names: str) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)


def read_summary(folder: Path) -> dict[str, Any]:
    if not (folder / SUMMARY).is_file():
        raise InputError(f"{folder} is not a run folder: it has no {SUMMARY}")
    try:
        summary: dict[str, Any] = json.loads((folder / SUMMARY).read_text(encoding="utf-8"))
        version = summary["format"]
    except ValueError, KeyError, TypeError:
        raise InputError(f"{folder / SUMMARY} is damaged, or was not written by fedgd") from None
    check_format(version, folder)
    return summary


def check_format(version: object, folder: Path) -> None:
    if version != FORMAT:
        raise InputError(f"{folder} has format {version}; this fedgd reads {FORMAT}. Upgrade it.")


def read_history(folder: Path) -> dict[str, Any]:
    import numpy as np

    try:
        with (folder / HISTORY).open(encoding="utf-8-sig", newline="") as file:
            names, *rows = csv.reader(file)
        return {
            name: np.array([float(row[index] or "nan") for row in rows])
            for index, name in enumerate(names)
            if name != NOT_PRIVATE
        }
    except OSError, ValueError, IndexError:
        raise InputError(f"{folder / HISTORY} is missing or damaged") from None


def unused(name: str) -> Path:
    """A path under runs/ that nothing has yet."""
    paths = (Path("runs", f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
    return next(path for path in paths if not path.exists())
