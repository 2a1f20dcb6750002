"""Where a file's rows begin, and what its columns are called."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fedgd.data.cells import fold
from fedgd.errors import InputError, nearest
from fedgd.scenario import Data

HEAD_ROWS = 1000
"""How many rows are looked at to lay a file out."""
_POSITION = re.compile(r"column\d+")


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    """One for each field of a row; "" for a field that is not read."""
    start: int
    """The index of the first row of data."""
    notes: tuple[str, ...]


def names_in(row: Sequence[str], data: Data) -> int:
    """How many of the columns that the scenario speaks of this row names."""
    return len({fold(name) for name in data.named} & {fold(cell) for cell in row})


def common_width(rows: Sequence[Sequence[str]]) -> int:
    return Counter(len(row) for row in rows if any(row)).most_common(1)[0][0]


def find_header(file: str, head: Sequence[Sequence[str]], data: Data) -> Header:
    """The header is the row that names the scenario's columns, under any sparser rows of title."""
    filled = [sum(map(bool, row)) for row in head]
    if not any(filled):
        raise InputError(f"{file} is empty")
    fullest = 0
    for index, row in enumerate(head):
        if filled[index] > fullest and _is_header(row, data):
            return Header(_checked(file, row), index + 1, _notes(file, head[:index], row))
        fullest = max(fullest, filled[index])

    width = common_width(head)
    start = next(i for i, count in enumerate(filled) if count > 1 or count == min(fullest, 2))
    start = start if width > 2 else next(i for i, count in enumerate(filled) if count)
    if data.columns is not None:
        count = len(data.columns)
        if count > width or any(any(row[count:]) for row in head[start:] if len(row) == width):
            raise InputError(f"{file} has {width} columns, but data.columns names {count}")
        names = (*data.columns, *[""] * (width - count))
    elif any(_POSITION.fullmatch(name) for name in data.named):
        names = tuple(f"column{i + 1}" for i in range(width))
    else:
        wanted, row = next(iter(data.named), ""), head[filled.index(fullest)]
        raise InputError(
            f"{file} has no column {wanted!r}; the nearest is {nearest(wanted, row)[:60]!r}."
            " If the file has no header, name its columns in data.columns, or call them"
            f" column1 to column{width}"
        )
    return Header(names, start, _notes(file, head[:start], ()))


def _is_header(row: Sequence[str], data: Data) -> bool:
    if data.columns is None:
        return names_in(row, data) > 0
    return {fold(cell) for cell in row if cell} == {fold(name) for name in data.columns}


def _checked(file: str, row: Sequence[str]) -> tuple[str, ...]:
    for name, count in Counter(filter(None, row)).items():
        if count > 1:
            raise InputError(f"{file} has {count} columns called {name!r}; rename all but one")
    return tuple(row)


def _notes(file: str, above: Sequence[Sequence[str]], header: Sequence[str]) -> tuple[str, ...]:
    notes = []
    if titles := sum(map(any, above)):
        notes.append(f"{file}: skipped {titles} row(s) of title above the table.")
    if unnamed := [str(i + 1) for i, name in enumerate(header) if not name and any(header[i:])]:
        notes.append(f"{file}: left out column {', '.join(unnamed)}, which has no name.")
    return tuple(notes)
