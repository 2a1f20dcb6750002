"""Telling the user what coding did to the rows."""

from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from fedgd.data.cells import listing
from fedgd.data.coding import Category, Classes, Coding, Feature, Number, match
from fedgd.data.federation import Rows
from fedgd.data.sources import NAMELESS, Source
from fedgd.data.table import Table
from fedgd.errors import count
from fedgd.scenario import Scenario
from fedgd.scenario.data import EVERY_COLUMN

PUBLIC_NOTES = ("Values are clamped to their ranges, and unlisted levels count as missing.",)
"""The rules alone: how often each applied depends on the rows, which ε does not cover."""


def cell_notes(
    table: Table, columns: Iterable[Feature | Classes], ranged: Container[str]
) -> list[str]:
    """How many cells were filled or not known, and how many of the `ranged` columns' clamped."""
    missing, clamped, unlisted = (dict[str, Any]() for _ in range(3))
    for feature in columns:
        name = feature.name
        if isinstance(feature, Number):
            values = table.numbers(name)
            missing[name] = np.count_nonzero(np.isnan(values))
            if feature.range is not None and name in ranged:
                low, high = np.array(feature.range)
                clamped[name] = np.count_nonzero((values < low) | (values > high))
        elif isinstance(feature, Category):
            column = table.words(name)
            counts = column.counts() * (match(column, feature.levels) < 0)
            missing[name] = int(counts[np.isnan(column.values)].sum())
            unlisted[name] = int(counts.sum()) - missing[name]
    return [
        f"{verb} {count(sum(counts.values()), noun)}{rest},"
        f" in {listing([name for name, cells in counts.items() if cells])}."
        for verb, noun, rest, counts in (
            ("Filled", "missing value", "", missing),
            ("Clamped", "value", " to the range", clamped),
            ("Took", "value", " of no known category for missing", unlisted),
        )
        if any(counts.values())
    ]


def coding_notes(
    scenario: Scenario, source: Source, coding: Coding, train: Rows, test: Rows
) -> list[str]:
    table, data, own = source.table, source.data, scenario.data.ranges
    ranged = table.columns if EVERY_COLUMN in own else own
    notes = cell_notes(table, (*coding.features, coding.target), ranged)
    if isinstance(coding.target, Classes):
        labels, name = coding.target.labels, coding.target.name
        if not (data.positive or name in data.categories):
            notes.append(f"Predicting {name!r} as {len(labels)} classes: {listing(labels)}.")
        if unseen := np.setdiff1d(test.y, train.y).tolist():
            names = listing([labels[i] for i in unseen])
            notes.append(f"Only test rows have the label {names}, so the model cannot learn it.")
    elif scenario.model.name is None and source.target not in data.ranges:
        notes.append(f"Predicting {source.target!r} as a number.")
    if source.owners is not None and (unknown := {NAMELESS, "?"} & set(source.owners.words)):
        notes.append(f"Rows with no client form one of their own: {listing(sorted(unknown))}.")
    return notes
