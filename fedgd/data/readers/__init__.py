"""From what a scenario names, a path, a pattern, a list or an object, to raw tables."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedgd.data.cells import POINT, listed_level, natural
from fedgd.data.memory import check_memory
from fedgd.data.readers.arrays import read_idx_folder, read_npz
from fedgd.data.readers.objects import clients_of, read_object
from fedgd.data.table import Column, Table, Words
from fedgd.errors import InputError, nearest
from fedgd.scenario.built_in import BUILT_IN
from fedgd.scenario.data import Data, InMemory

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_TOTAL = re.compile(r"(grand )?(total|sum)s?:?", re.IGNORECASE)


def read_tables(origin: object, data: Data, key: str, skip: object = None) -> list[Table]:
    """`key` names the origin in messages. A pattern passes over the files of the origin `skip`."""
    held: dict[str | None, object]
    if isinstance(origin, InMemory):
        clients = clients_of(origin.value)
        held = {None: origin.value} if clients is None else dict(clients.items())
    elif (paths := _paths(origin, key)) == [Path(str(origin))]:
        held = {None: paths[0]}
    else:
        skipped = {path.resolve() for path in _paths(skip, "data.test")}
        paths = [path for path in paths if path.resolve() not in skipped]
        held = dict(zip(_client_names(paths), paths, strict=True))
    if not held:
        raise InputError(f"{key} holds no clients")
    return [
        _tidied(replace(table, client=client), data)
        for client, rows in held.items()
        for table in (
            _read_path(Path(rows), data)
            if isinstance(rows, str | os.PathLike)
            else read_object(client or key, rows, data)
        )
    ]


def _paths(origin: object, key: str) -> list[Path]:
    if isinstance(origin, tuple):
        return [path for part in origin for path in _paths(part, key)]
    if not isinstance(origin, str):
        return []
    if origin.startswith(InMemory.PREFIX):
        raise InputError(f"{key} was a Python object, which is not saved; pass it again")
    if os.path.exists(origin):  # noqa: PTH110 (Path's raises on a name that is too long)
        return [Path(origin)]
    if matches := sorted(glob.glob(origin, recursive=True), key=natural):  # noqa: PTH207
        return [Path(match) for match in matches if not Path(match).name.startswith("~$")]
    path = Path(origin)
    beside = [Path(file).name for file in glob.glob(f"{glob.escape(str(path.parent))}/*")]  # noqa: PTH207
    hint = nearest(path.name, [*beside[:1000], *BUILT_IN])
    raise InputError(f"{key}: there is no file {origin}; the nearest name is {hint!r}")


def _client_names(paths: Sequence[Path]) -> list[str]:
    """The shortest that tell the files apart: their stems, their folders, or their paths."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("data.source lists the same file twice")
    stems = [Path(path.name.removesuffix(".gz")).stem for path in paths]
    choices = (stems, [path.parent.name for path in paths], [str(path) for path in paths])
    return next(names for names in choices if len(set(names)) == len(names))


def _read_path(path: Path, data: Data) -> list[Table]:
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            return read_idx_folder(path, data)
        path.open("rb").close()
        check_memory(path.stat().st_size, f"the rows of {path.name}")
        if suffix == ".npz":
            return read_npz(path, data)
        if suffix == ".npy":
            raise InputError(f"{path.name} holds one array; save x and y together with numpy.savez")
        if not data.named:
            raise InputError(f"give data.target: the column of {path.name} to predict")
        # Each reader is imported only when its format turns up.
        if suffix in _WORKBOOKS:
            from fedgd.data.readers.sheets import read_sheet as read
        elif suffix in (".parquet", ".pq"):
            from fedgd.data.readers.database import read_parquet as read
        else:
            from fedgd.data.readers.delimited import read_delimited as read
        return [read(path, data)]
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}") from None


def _tidied(table: Table, data: Data) -> Table:
    """With the scenario's spelling of names, and its missing values marked."""
    if not len(table):
        raise InputError(f"{table.name} has no rows")
    table = table.respelled(data.named)
    _check_repeated_header(table)
    if data.target is not None:
        _check_last_row(table, None if data.target in data.categories else data.target)
    if not data.missing:
        return table
    levels = {listed_level(value) for value in data.missing}
    numbers = [n for level in levels if np.isfinite(n := POINT.value(level))]

    def marked(column: Column) -> Column:
        if isinstance(column, Words):
            missing = [level in levels for level in column.levels()]
            return replace(column, values=np.where(missing, np.nan, column.values))
        return np.where(np.isin(column, numbers), np.nan, column) if column.ndim == 1 else column

    return replace(table, columns={name: marked(c) for name, c in table.columns.items()})


def _check_repeated_header(table: Table) -> None:
    """Files that were joined end to end keep their headers, which would pass for one more level."""
    texts = {name: column for name, column in table.columns.items() if isinstance(column, Words)}
    repeats = np.ones(len(table), np.bool_)
    for name, column in texts.items():
        repeats &= np.array([word == name for word in column.words])[column.codes]
    if len(texts) > 1 and repeats.any():
        raise InputError(f"{table.place(int(repeats.argmax()))} repeats the header; delete it")


def _check_last_row(table: Table, target: str | None) -> None:
    """A row of totals, or a label that lost its end, would pass for one more client or class."""
    for name, column in table.columns.items():
        if not isinstance(column, Words) or column.counts()[column.codes[-1]] > 1:
            continue
        word = column.at(-1)
        if _TOTAL.fullmatch(word):
            raise table.error(len(table) - 1, name, "this looks like a row of totals; delete it")
        if name == target and np.isinf(column.values[column.codes[-1]]):
            levels, stub = column.levels(), listed_level(word)
            whole = [level for level in levels if level.startswith(stub)]
            if len(whole) > 1 and whole.count(stub) == 1 and len(set(levels)) > 2:
                problem = f"{word[:60]!r} is only the start of a label. Is the file cut off?"
                raise table.error(len(table) - 1, name, problem)
