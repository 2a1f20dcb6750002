"""Raw rows, whatever they were read from, before any coding."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgd.errors import InputError, nearest

Indices = NDArray[np.int64]


def spell(value: object) -> str:
    """One spelling for each value, so that 1, 1.0 and "1.0" are the same level."""
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else repr(value)
    return str(value)


@dataclass(frozen=True, eq=False)
class Words:
    """A column of text: each row's index into `words`, or −1 where the value is missing."""

    codes: NDArray[np.int32]
    words: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.codes)

    def indices(self, levels: Iterable[str]) -> NDArray[np.int32]:
        """Each row's index into `levels`, or −1."""
        index = {level: i for i, level in enumerate(levels)}
        return np.array([*(index.get(w, -1) for w in self.words), -1], np.int32)[self.codes]


Column = Words | NDArray[Any]
"""Text, or numbers as [rows] with NaN where one is missing."""


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    columns: dict[str, Column]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def column(self, name: str) -> Column:
        if name not in self.columns:
            raise InputError(
                f"{self.name} has no column {name!r}; nearest: {nearest(name, self.columns)!r}"
            )
        return self.columns[name]

    def words(self, name: str) -> Words:
        column = self.column(name)
        if isinstance(column, Words):
            return column
        values, codes = np.unique(column, return_inverse=True)
        return Words(codes.astype(np.int32), tuple(spell(v) for v in values.tolist()))

    def numbers(self, name: str) -> NDArray[Any]:
        column = self.column(name)
        if isinstance(column, Words):
            raise InputError(f"{self.name}: column {name!r} holds text, not numbers")
        return column


@dataclass(frozen=True, eq=False)
class Source:
    """A table with what its origin says of it."""

    table: Table
    target: str
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)
    credit: str | None = None
