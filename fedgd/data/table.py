"""Raw rows, whatever they were read from, before any coding."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedgd.data.cells import POINT, Notation, fold, level, spell
from fedgd.errors import InputError, nearest

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Words:
    """A column of text, with each distinct cell stored once."""

    codes: NDArray[np.int32]
    """Each row's index into `words`."""
    words: tuple[str, ...]
    values: NDArray[np.float64]
    """Each word's number: NaN if the word means missing, inf if it is not a number."""

    @classmethod
    def indexed(
        cls, codes: NDArray[Any], cells: Iterable[object], notation: Notation = POINT
    ) -> Self:
        cells = list(cells)
        words = tuple(spell(cell) for cell in cells)
        values = [
            POINT.value(word) if isinstance(cell, float) else notation.value(word)
            for cell, word in zip(cells, words, strict=True)
        ]
        return cls(codes.astype(np.int32), words, np.array(values, np.float64))

    @classmethod
    def repeated(cls, word: str, rows: int) -> Self:
        return cls.indexed(np.zeros(rows, np.int32), [word])

    @classmethod
    def of(cls, cells: Iterable[object], notation: Notation = POINT) -> Self:
        # Floats stay floats, because a file's decimal comma does not apply to them.
        index: dict[object, int] = {}
        keys = (cell if isinstance(cell, float) and cell == cell else spell(cell) for cell in cells)
        codes = np.fromiter((index.setdefault(key, len(index)) for key in keys), np.int32)
        return cls.indexed(codes, index, notation)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Indices | Mask) -> Self:
        return replace(self, codes=self.codes[rows])

    def levels(self) -> list[str]:
        """Each word's category."""
        return [level(w, v) for w, v in zip(self.words, self.values.tolist(), strict=True)]

    def counts(self, rows: Mask | slice = slice(None)) -> Indices:
        """How many of these rows hold each word."""
        return np.bincount(self.codes[rows], minlength=len(self.words))

    def filled(self, rows: Mask | slice) -> Indices:
        """The same, but 0 for a word that means missing."""
        return self.counts(rows) * ~np.isnan(self.values)

    def first(self, chosen: NDArray[Any]) -> int | None:
        """The first row that holds one of the words that `chosen` marks."""
        rows = chosen[self.codes]
        return int(rows.argmax()) if rows.any() else None

    def at(self, row: int) -> str:
        return self.words[int(self.codes[row])]


Column = Words | NDArray[Any]
"""Text; or numbers as [rows], NaN where one is missing; or an array for each row."""


def as_words(column: Column) -> Words:
    if isinstance(column, Words):
        return column
    distinct, codes = np.unique(column, return_inverse=True)
    values = np.where(np.isinf(distinct), np.inf, distinct).astype(np.float64)
    return Words(codes.astype(np.int32), tuple(map(spell, distinct.tolist())), values)


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    """The file or object, for messages."""
    columns: dict[str, Column]
    locate: Callable[[int], str] | None = None
    """A row's file and its number there."""
    notes: tuple[str, ...] = ()
    client: str | None = None
    """Whose rows these are, where each file or object is one client's."""
    is_test: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def place(self, row: int) -> str:
        return self.locate(row) if self.locate else f"{self.name}, row {row + 1}"

    def error(self, row: int, name: str, problem: str) -> InputError:
        return InputError(f"{self.place(row)}, column {name!r}: {problem}")

    def column(self, name: str) -> Column:
        if name not in self.columns:
            near = nearest(name, self.columns)
            raise InputError(f"{self.name} has no column {name!r}; the nearest is {near!r}")
        return self.columns[name]

    def words(self, name: str) -> Words:
        return as_words(self._flat(name))

    def numbers(self, name: str) -> NDArray[Any]:
        """The column as finite numbers, with NaN where one is missing."""
        column = self._flat(name)
        numbers = column.values[column.codes] if isinstance(column, Words) else column
        if (wrong := np.isinf(numbers)).any():
            row = int(wrong.argmax())
            word = column.at(row) if isinstance(column, Words) else spell(float(column[row]))
            remedy = (
                'say which mark is the decimal one, with data.decimal = "." or ","'
                if word[:1].isdigit() and ("," in word or "." in word)
                else "add it to data.missing, or list the column in data.categories or data.ignore"
            )
            raise self.error(row, name, f"{word[:60]!r} is not a number. Correct it, or {remedy}")
        return numbers

    def check_spellings(
        self,
        name: str,
        spellings: Sequence[str],
        counts: Indices,
        remedy: str,
        distinct: Container[str] = (),
    ) -> None:
        """Refuse two of the column's words that may be one, unless both are `distinct`."""
        totals = Counter[str]()
        for word, count in zip(spellings, counts.tolist(), strict=True):
            totals[word] += count
        commonest: dict[str, str] = {}
        for word, _ in (+totals).most_common():
            other = commonest.setdefault(fold(word).rstrip(". "), word)
            if other != word and not (word in distinct and other in distinct):
                row = self.words(name).first(np.array([each == word for each in spellings])) or 0
                problem = f"{word!r} and {other!r} differ only in case, spacing or a full stop"
                raise self.error(row, name, f"{problem}. {remedy}")

    def _flat(self, name: str) -> Column:
        column = self.column(name)
        if not isinstance(column, Words) and column.ndim > 1:
            raise InputError(
                f"{self.name}: {name!r} must have one value a row, not the shape {column.shape}"
            )
        return column

    def keeping(self, names: Iterable[str]) -> Table:
        return replace(self, columns={name: self.column(name) for name in names})

    def take(self, rows: Indices) -> Table:
        columns = {name: column[rows] for name, column in self.columns.items()}
        return replace(self, columns=columns, locate=lambda row: self.place(int(rows[row])))

    def respelled(self, names: Iterable[str]) -> Table:
        """With columns that differ from one of `names` only in case or spacing renamed to it."""
        names = list(names)
        exact = set(names)
        wanted = {fold(name): name for name in reversed(names) if name not in self.columns}
        columns = {
            name if name in exact else wanted.pop(fold(name), name): column
            for name, column in self.columns.items()
        }
        return replace(self, columns=columns)


def unreadable(path: Path, error: Exception) -> InputError:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return InputError(f"{path} cannot be read; it may be damaged or cut off ({cause})")


def stack(tables: Sequence[Table], name: str) -> Table:
    """One table below another. Columns are matched by name, in any order."""
    first = tables[0]
    if len(tables) == 1:
        return first
    tables = [table.respelled(first.columns) for table in tables]
    for table in tables:
        for has, lacks in ((first, table), (table, first)):
            if absent := [column for column in has.columns if column not in lacks.columns]:
                raise InputError(
                    f"{lacks.name} lacks the column {absent[0]!r}, which {has.name} has."
                    " Add it there, or put it in data.ignore"
                )
    starts = np.cumsum([0, *map(len, tables)])
    # The places alone are kept, so that the parts' columns can be freed.
    places = [table.keeping(()).place for table in tables]

    def locate(row: int) -> str:
        part = int(np.searchsorted(starts, row, "right")) - 1
        return places[part](row - int(starts[part]))

    columns = {column: _joined(column, tables) for column in first.columns}
    return Table(name, columns, locate, tuple(note for table in tables for note in table.notes))


def _joined(name: str, tables: Sequence[Table]) -> Column:
    parts = [table.columns[name] for table in tables]
    kinds = [
        "one value" if isinstance(p, Words) or p.ndim == 1 else f"{p.dtype} {p.shape[1:]}"
        for p in parts
    ]
    for table, kind in zip(tables, kinds, strict=True):
        if kind != kinds[0]:
            raise InputError(
                f"a row of {name!r} is {kinds[0]} in {tables[0].name} but {kind} in {table.name}"
            )
    arrays = [part for part in parts if not isinstance(part, Words)]
    if len(arrays) == len(parts):
        return np.concatenate(arrays)
    texts = [as_words(part) for part in parts]
    offsets = np.cumsum([0, *(len(text.words) for text in texts[:-1])], dtype=np.int32)
    return Words(
        np.concatenate([text.codes + offset for text, offset in zip(texts, offsets, strict=True)]),
        tuple(word for text in texts for word in text.words),
        np.concatenate([text.values for text in texts]),
    )
