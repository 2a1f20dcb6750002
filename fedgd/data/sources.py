"""Finding what a scenario names, and reading it into one table with its clients and its split."""

import glob
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fedgd.data.arrays import IDX_LABELS, TARGET, read_idx_folder, read_npz
from fedgd.data.cells import BY_CELL, POINT, fold, listed_level, spell
from fedgd.data.memory import check_memory
from fedgd.data.objects import clients_of, read_object
from fedgd.data.table import Column, Indices, Mask, Table, Words, stack
from fedgd.errors import InputError, nearest
from fedgd.scenario.built_in import BUILT_IN
from fedgd.scenario.data import Data, InMemory

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
SPLITS = {"train": False, "training": False, "test": True, "testing": True}
_TOTAL = re.compile(r"(grand )?(total|sum)s?:?", re.IGNORECASE)
NAMELESS = "(none)"
"""The client of rows whose client column is empty."""


@dataclass(frozen=True, eq=False)
class Source:
    """Every row, with what its origin says of it."""

    table: Table
    target: str
    test: Mask | None = None
    """Which rows are for testing, if the data say."""
    owners: Words | None = None
    """Each row's client, if the data say. "" for a test row of no client's."""
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Ranges and categories that are public constants of the origin."""
    credit: str | None = None

    def take(self, rows: Indices) -> "Source":
        return replace(
            self,
            table=self.table.take(rows),
            test=None if self.test is None else self.test[rows],
            owners=None if self.owners is None else self.owners[rows],
        )

    def without(self, names: Collection[str]) -> "Source":
        columns = {name: column for name, column in self.table.columns.items() if name not in names}
        return replace(self, table=replace(self.table, columns=columns))


@dataclass(frozen=True, eq=False)
class Part:
    """The rows of one file or object."""

    table: Table
    client: str | None
    is_test: bool


def read_source(data: Data, private: bool) -> Source:
    if private and data.decimal is None:
        data = data.model_copy(update={"decimal": BY_CELL})
    tests = [] if data.test is None else read_parts(data.test, data, "data.test")
    parts = read_parts(data.source, data, "data.source", _paths(data.test) if tests else [])
    if any(part.is_test for part in parts) and (tests or data.test_fraction or data.split_column):
        raise InputError(
            f"{parts[0].table.name} brings its own test rows;"
            " leave out data.test, data.test_fraction and data.split_column"
        )
    source = assemble([*parts, *(replace(part, is_test=True) for part in tests)], data)
    if private and isinstance(data.source, str) and Path(data.source).is_dir():
        return replace(source, categories={source.target: IDX_LABELS})
    return source


def read_parts(origin: object, data: Data, key: str, skip: Sequence[Path] = ()) -> list[Part]:
    """Read a path, a pattern, a list of paths or an object. `key` names it in messages."""
    found: list[tuple[str | None, tuple[Table, Table | None]]]
    if isinstance(origin, InMemory):
        if (clients := clients_of(origin.value)) is None:
            found = [(None, read_object(key, origin.value, data))]
        else:
            found = [(name, _read_client(name, rows, data)) for name, rows in clients.items()]
    else:
        paths = _paths(origin, key)
        several = isinstance(origin, tuple) or paths != [Path(str(origin))]
        if several:  # a pattern may match the test file too
            skipped = {path.resolve() for path in skip}
            paths = [path for path in paths if path.resolve() not in skipped]
        names = _client_names(paths) if several else [None]
        found = [(name, _read_path(path, data)) for name, path in zip(names, paths, strict=True)]
    if not found:
        raise InputError(f"{key} holds no clients")
    return [
        Part(_tidied(table, data), client, is_test)
        for client, tables in found
        for is_test, table in zip((False, True), tables, strict=True)
        if table is not None
    ]


def _paths(origin: object, key: str = "data.test") -> list[Path]:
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


def natural(name: str) -> list[str | int]:
    """A sort key under which site2 comes before site10."""
    return [int(p) if i % 2 else p for i, p in enumerate(re.split(r"([0-9]{1,18})", name))]


def _client_names(paths: Sequence[Path]) -> Sequence[str | None]:
    """The shortest that tell the files apart: their stems, their folders, or their paths."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("data.source lists the same file twice")
    stems = [Path(path.name.removesuffix(".gz")).stem for path in paths]
    choices = (stems, [path.parent.name for path in paths], [str(path) for path in paths])
    return next(names for names in choices if len(set(names)) == len(names))


def _read_client(name: str, rows: object, data: Data) -> tuple[Table, Table | None]:
    if isinstance(rows, str | os.PathLike):
        return _read_path(Path(rows), data)
    return read_object(name, rows, data)


def _read_path(path: Path, data: Data) -> tuple[Table, Table | None]:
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
            from fedgd.data.sheets import read_sheet as read
        elif suffix in (".parquet", ".pq"):
            from fedgd.data.database import read_parquet as read
        else:
            from fedgd.data.delimited import read_delimited as read
        return read(path, data), None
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


def assemble(parts: Sequence[Part], data: Data) -> Source:
    """Stack the parts, and take the client and split columns out of the features."""
    first = parts[0].table
    target = data.target or TARGET
    if data.target is None and TARGET not in first.columns:
        raise InputError(f"give data.target: the column of {first.name} to predict")
    present = {name for part in parts for name in part.table.columns}
    for name in data.ignore:
        if name not in present:
            first.column(name)
    tables, owners, tests = [], [], []
    for part in parts:
        table = part.table
        table.column(target)
        owners.append(Table(table.name, {"": _owners(part, data)}))
        if data.split_column is None or part.is_test:
            tests.append(np.full(len(table), part.is_test))
        else:
            tests.append(marked_test(table, data.split_column))
        kept = {k: v for k, v in table.columns.items() if k == target or k not in data.roles}
        tables.append(replace(table, columns=kept))
    is_split = data.split_column is not None or any(part.is_test for part in parts)
    has_clients = data.client_column is not None or parts[0].client is not None
    return Source(
        stack(tables, first.name if len(tables) == 1 else "the data"),
        target,
        np.concatenate(tests) if is_split else None,
        stack(owners, "").words("") if has_clients else None,
    )


def _owners(part: Part, data: Data) -> Words:
    table, name = part.table, data.client_column
    if name is not None and (name in table.columns or not part.is_test):
        column = table.words(name)
        return replace(column, words=tuple(_client(word) for word in column.words))
    return Words.repeated(spell(part.client), len(table))


def _client(word: str) -> str:
    return re.sub(r"^(\d+)\.0+$", r"\1", word) or NAMELESS


def marked_test(table: Table, name: str) -> Mask:
    column = table.words(name)
    kinds = [SPLITS.get(fold(level)) for level in column.levels()]
    if (row := column.first(np.array([kind is None for kind in kinds]))) is not None:
        raise table.error(row, name, f'{column.at(row)[:60]!r} is neither "train" nor "test"')
    return np.array(kinds, np.bool_)[column.codes]
