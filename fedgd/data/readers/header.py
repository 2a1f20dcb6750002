"""Where a file's rows begin, and what its columns are called."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from fedgd.data.cells import POINT, fold
from fedgd.errors import InputError, count, nearest
from fedgd.scenario import Data

HEAD_ROWS = 1000
"""How many rows are looked at to lay a file out."""
POSITION = re.compile(r"column([1-9]\d{0,5})", re.ASCII)
"""What the columns of a file without a header are called."""


class WidthError(InputError):
    """A file without a header has another number of columns than the scenario names."""


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    """One for each field of a row; "" for a field that is not read."""
    start: int
    """The index of the first row of data."""
    notes: tuple[str, ...]

    def read(self, data: Data) -> list[int]:
        """The fields that are not ignored."""
        ignored = {fold(name) for name in data.ignore}
        return [i for i, name in enumerate(self.names) if name and fold(name) not in ignored]

    def cells(self, head: Sequence[Sequence[str]], data: Data) -> list[str]:
        """Of those fields, in the first rows of data."""
        fields = self.read(data)
        return [row[i] for row in head[self.start :] for i in fields if i < len(row)]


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
    fullest, typical = 0, median(filter(None, filled))
    for index, row in enumerate(head):
        if filled[index] > max(fullest, typical / 2) and _is_header(row, data):
            return Header(_checked(file, row), index + 1, _notes(file, head[:index], row))
        fullest = max(fullest, filled[index])

    width = common_width(head)
    # With no header, only a lone cell above a wider table is taken for a title.
    start = next(i for i, cells in enumerate(filled) if cells > (fullest > 2))
    if data.columns is not None:
        given = len(data.columns)
        if given > width or any(any(row[given:]) for row in head[start:] if len(row) == width):
            raise WidthError(f"{file} has {width} columns, but data.columns names {given}")
        names = (*data.columns, *[""] * (width - given))
    elif any(POSITION.fullmatch(name) for name in data.named):
        names = tuple(f"column{i + 1}" for i in range(width))
    else:
        wanted, row = next(iter(data.named), ""), head[filled.index(fullest)]
        problem = f"{file} has no column {wanted!r}; the nearest is {nearest(wanted, row)[:60]!r}"
        remedy = (
            ". If the file has no header, name its columns in data.columns, or call them"
            f" column1 to column{width}"
        )
        is_near = difflib.get_close_matches(wanted, row, cutoff=0.8)
        raise InputError(problem if is_near else problem + remedy)
    return Header(names, start, _notes(file, head[:start], ()))


def _is_header(row: Sequence[str], data: Data) -> bool:
    if data.columns is not None:
        return 2 * len({*map(fold, row)} & {*map(fold, data.columns)}) > len(data.columns)
    if names_in([cell for cell in row if math.isinf(POINT.value(cell))], data):
        return True
    # A row of data may hold a number that is also a name. Headers count up, as 0, 1, 2 or years.
    numbers = [value for cell in row if math.isfinite(value := POINT.value(cell))]
    counts_up = all(a < b and b.is_integer() for a, b in pairwise([-1.0, *numbers]))
    return counts_up and names_in(row, data) > 0


def _checked(file: str, row: Sequence[str]) -> tuple[str, ...]:
    row = [re.sub(r"^'(.+)'$", r"\1", name) for name in row]
    for name, uses in Counter(filter(None, row)).items():
        if uses > 1:
            raise InputError(f"{file} has {uses} columns called {name!r}; rename all but one")
    return tuple(row)


def _notes(file: str, above: Sequence[Sequence[str]], header: Sequence[str]) -> tuple[str, ...]:
    notes = []
    if titles := sum(map(any, above)):
        notes.append(f"{file}: skipped {count(titles, 'row')} of title above the table.")
    if unnamed := [str(i + 1) for i, name in enumerate(header) if not name and any(header[i:])]:
        notes.append(f"{file}: left out column {', '.join(unnamed)}, which has no name.")
    return tuple(notes)
