"""Drafting a scenario from a look at the rows: what `fedgd init` decides."""

import math
import re
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import Any

import numpy as np

from fedgd.data.cells import POINT, fold, listing, spell
from fedgd.data.coding import Category, Classes, Coding, Number
from fedgd.data.inference import FEW_LEVELS, holds_numbers
from fedgd.data.loading import federate, labelled
from fedgd.data.sources import SPLITS, marked_test, read_source
from fedgd.data.table import Table, Words
from fedgd.errors import InputError, count
from fedgd.scenario import Scenario
from fedgd.scenario.built_in import built_in_name

_L2 = 1e-4
"""A penalty too slight to cost accuracy, which makes sure that there is an optimum."""
_ID_NAME = re.compile(
    r"(^|[\W_])(?i:id|no|nr|number|index|key|unnamed: \d+)$|[a-z]I[dD]$|^(?i:id)[\W_]"
)
_CLIENT_NAME = re.compile(r"(client|hospital|site|cent(er|re)|clinic|silo|user)([ _]?id)?", re.I)


@dataclass(frozen=True)
class Draft:
    scenario: Scenario
    notes: tuple[str, ...]
    """What was assumed, in sentences."""
    likely_client_column: str | None


def draft(scenario: Scenario) -> Draft:
    """The scenario with its task, ranges, categories and ignored columns filled in."""
    if name := built_in_name(scenario.data.source):
        raise InputError(f"{name} is built in and needs no draft: set data.source to its name")
    data = scenario.data
    source, notes = read_source(data, private=False), []
    changes: dict[str, Any] = {"target": source.target}
    free = [
        name
        for name, column in source.table.columns.items()
        if name not in (source.target, *data.named)
        and (isinstance(column, Words) or column.ndim == 1)
    ]
    split = next((name for name in free if _is_split(source.table, name)), None)
    if split is not None and source.test is None and data.test_fraction is None:
        source = replace(source, test=marked_test(source.table, split)).without([split])
        changes["split_column"] = split
        notes.append(f"{split!r} says which rows are for testing.")
        free.remove(split)
    if ids := [name for name in free if _is_id(source.table, name)]:
        source = source.without(ids)
        notes.append(f"Left out {listing(ids)}: whole numbers that look like ids.")

    # Loading checks every row, so what is written is known to run.
    plain = scenario.model_copy(update={"privacy": None})
    federation = federate(plain, source)
    coding = Coding.model_validate(federation.coding)
    if labelled(plain, source)[1]:
        changes["unlabelled"] = "drop"
    ranges, categories = _declarations(coding)
    changes |= {
        "ignore": (*data.ignore, *ids, *coding.left_out),
        "ranges": ranges | data.ranges,
        "categories": categories | data.categories,
        "drafted": bool({*ranges, *categories} - {*data.ranges, *data.categories}),
    }
    notes += federation.notes
    clients = [name for name in free if _CLIENT_NAME.fullmatch(name) and source.owners is None]
    if clients:
        notes.append(f"If {clients[0]!r} names the clients, make it data.client_column.")
    facts = federation.facts
    how = "dealt at random to" if source.owners is None else "held by"
    summary = (
        f"{len(federation.train):,} training rows of {math.prod(facts.shape):,} features,"
        f" {how} {count(len(facts.clients), 'client')}, and {len(federation.test):,} test rows."
    )
    model = scenario.model
    if model.name is None:
        model = model.model_copy(update={"name": _loss(coding), "l2": model.l2 or _L2})
    drafted = scenario.model_copy(update={"data": data.model_copy(update=changes), "model": model})
    return Draft(drafted, (summary, *notes), next(iter(clients), None))


def _loss(coding: Coding) -> str:
    if coding.labels is None:
        return "least-squares"
    return "logistic" if len(coding.labels) == 2 else "softmax"


def _is_split(table: Table, name: str) -> bool:
    column = table.columns[name]
    kinds = {SPLITS.get(fold(w)) for w in column.words} if isinstance(column, Words) else set()
    return kinds == {True, False}


def _is_id(table: Table, name: str) -> bool:
    """Whole numbers that mostly differ, and are named like ids, count the rows, or are long."""
    if not holds_numbers(table, name):
        return False
    values = table.numbers(name).astype(np.float64, copy=False)
    if len(values) < 5 or not (values == np.round(values)).all():
        return False
    distinct = len(np.unique(values))
    if _ID_NAME.search(name):
        return 2 * distinct > len(values)
    if len(values) <= FEW_LEVELS or distinct < 0.9 * len(values):
        return False
    low, high = float(values.min()), float(values.max())
    counts_rows = distinct == len(values) and high - low < 1.2 * len(values)
    # Amounts, such as prices, come in all sizes. Serial numbers crowd under a few prefixes.
    near = np.diff(np.sort(values)) < 10 if high - low < 1e18 else np.zeros(1)
    return counts_rows or bool(low >= 1e5 and high - low > 1e3 * len(values) and near.mean() > 0.2)


def _declarations(coding: Coding) -> tuple[dict[str, Any], dict[str, Any]]:
    ranges, categories = {}, {}
    for column in (*coding.features, coding.target):
        if isinstance(column, Category | Classes):
            categories[column.name] = tuple(map(_value, column.levels))
        elif isinstance(column, Number) and column.range is not None:
            ranges[column.name] = _rounded(*column.range)
    return ranges, categories


def _value(level: str) -> str | int:
    number = POINT.value(level)
    return (
        int(number)
        if number.is_integer() and spell(number) == level and abs(number) < 2**53
        else level
    )


def _rounded(low: float, high: float) -> tuple[float, float]:
    """Widened to the second digit of its width, as a person would state it."""
    start, end = Decimal(repr(low)), Decimal(repr(high))
    if start == end:
        return low, high
    unit = Decimal(10) ** ((end - start).adjusted() - 1)
    wide = (
        float((start / unit).to_integral_value(ROUND_FLOOR) * unit),
        float((end / unit).to_integral_value(ROUND_CEILING) * unit),
    )
    return wide if all(map(math.isfinite, wide)) else (low, high)
