"""All the rows of a scenario as one table, with their clients and their split."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedgd.data.cells import BY_CELL, fold, spell
from fedgd.data.readers import read_tables
from fedgd.data.readers.arrays import IDX_LABELS, TARGET
from fedgd.data.table import Indices, Mask, Table, Words, stack
from fedgd.errors import InputError
from fedgd.scenario import Data

SPLITS = {"train": False, "training": False, "test": True, "testing": True}
NAMELESS = "(none)"
"""The client of rows whose client column is empty."""


@dataclass(frozen=True, eq=False)
class Source:
    table: Table
    """The features and the target."""
    data: Data
    """The scenario's, with any ranges and categories that are public constants of the origin."""
    test: Mask | None = None
    """Which rows are for testing, if the data say."""
    owners: Words | None = None
    """Each row's client, if the data say. "" for a test row of no client's."""

    @property
    def target(self) -> str:
        return self.data.target or TARGET

    def take(self, rows: Indices) -> Source:
        test = None if self.test is None else self.test[rows]
        owners = None if self.owners is None else self.owners[rows]
        return Source(self.table.take(rows), self.data, test, owners)

    def without(self, names: Collection[str]) -> Source:
        kept = (name for name in self.table.columns if name not in names)
        return replace(self, table=self.table.keeping(kept))


def read_source(data: Data, private: bool) -> Source:
    if private and data.decimal is None:
        data = data.model_copy(update={"decimal": BY_CELL})
    tests = [] if data.test is None else read_tables(data.test, data, "data.test")
    tables = read_tables(data.source, data, "data.source", skip=data.test)
    if any(t.is_test for t in tables) and (tests or data.test_fraction or data.split_column):
        raise InputError(
            f"{tables[0].name} brings its own test rows;"
            " leave out data.test, data.test_fraction and data.split_column"
        )
    if private and isinstance(data.source, str) and Path(data.source).is_dir():
        data = data.with_defaults({}, {data.target or TARGET: IDX_LABELS})
    return assemble([*tables, *(replace(table, is_test=True) for table in tests)], data)


def assemble(tables: Sequence[Table], data: Data) -> Source:
    """Stack the tables, and take the client and split columns out of the features."""
    first, target = tables[0], data.target or TARGET
    if data.target is None and TARGET not in first.columns:
        raise InputError(f"give data.target: the column of {first.name} to predict")
    for name in data.ignore:
        if not any(name in table.columns for table in tables):
            first.column(name)
    for table in tables:
        table.column(target)
    owners = test = None
    if data.client_column is not None or first.client is not None:
        owners = _owners(tables, data)
    if data.split_column is not None or any(table.is_test for table in tables):
        test = np.concatenate([marked_test(table, data.split_column) for table in tables])
    others = set(data.roles) - {target}
    kept = [t.keeping(name for name in t.columns if name not in others) for t in tables]
    return Source(stack(kept, "the data"), data, test, owners)


def _owners(tables: Sequence[Table], data: Data) -> Words:
    name = data.client_column

    def named(table: Table) -> Words:
        if name is None or (table.is_test and name not in table.columns):
            return Words.repeated(spell(table.client), len(table))
        column = table.words(name)
        words = (re.sub(r"^(\d+)\.0+$", r"\1", word) or NAMELESS for word in column.words)
        return replace(column, words=tuple(words))

    whole = stack([replace(table, columns={name or "": named(table)}) for table in tables], "")
    owners = whole.words(name or "")
    if name is not None:  # one client under two names would be protected as two
        remedy = "Spell each client one way, or list both in data.categories if they are two"
        listed = {*map(spell, data.categories.get(name, ()))}
        whole.check_spellings(name, owners.words, owners.filled(slice(None)), remedy, listed)
    return owners


def marked_test(table: Table, name: str | None) -> Mask:
    """Which of its rows are for testing, by the column of this name if there is one."""
    if name is None or table.is_test:
        return np.full(len(table), table.is_test)
    column = table.words(name)
    kinds = [SPLITS.get(fold(level)) for level in column.levels()]
    if (row := column.first(np.array([kind is None for kind in kinds]))) is not None:
        raise table.error(row, name, f'{column.at(row)[:60]!r} is neither "train" nor "test"')
    return np.array(kinds, np.bool_)[column.codes]
